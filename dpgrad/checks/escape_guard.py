"""Taps give parameters no gradient. So one that has any was used past them, and no rule saw that use."""

from dpgrad import torch_private
from dpgrad.checks.followed import FollowedBatch
from dpgrad.checks.matching import FOREIGN, Mismatch
from dpgrad.distributed.topology import Topology, local_part

_CAUSES = (
    "Either its .grad was set by hand or left over: call optimizer.zero_grad() before each batch. Or it is "
    "used outside the model's forward() where it meets no row of the private loader's batch, as in a penalty "
    "or in a factor of the mean loss, or in a custom autograd function, or under a reentrant checkpoint. "
    "Apply a factor to each record's loss, and average last. Move the others into a module's forward. "
    "A penalty on the weights needs no records, so add its gradient "
    "after the noise, which is exact. For a pull toward fixed weights, as in FedProx: "
    "`optimizer.attach_step_hook(lambda o: [p.grad.add_(p.detach() - w, alpha=mu) for p, w in zip(o.params, "
    "anchors)])`. For a pull toward zero, the optimizer's weight_decay does the same."
)


def fault_in(batch: FollowedBatch, *, zeros_pass: bool = False) -> str | None:
    """Why the batch's forms are not all of its gradient, or may not be used."""
    topology = batch.topology
    if batch.rows == 0:  # No plan can be made from no records, so autograd may have left zeros.
        for parameter in topology.parameters:
            parameter.grad = None
    if fault := gradient_in(topology, zeros_pass=zeros_pass):
        return fault
    if isinstance(batch.match, Mismatch):
        return batch.match.reason
    return FOREIGN if batch.microbatch and batch.microbatch.logical_batch.is_released else batch.refusal


def gradient_in(topology: Topology, *, zeros_pass: bool = False) -> str | None:
    for name, parameter in zip(topology.names, topology.parameters, strict=True):
        if parameter.grad is not None and (not zeros_pass or local_part(parameter.grad).any()):
            return f"`{name}` received a gradient that belongs to no record. {_CAUSES}"
    return None


def hook_in(batch: FollowedBatch) -> str | None:
    for index in batch.indices:
        hooks = torch_private.gradient_hooks(batch.topology.parameters[index])
        if hooks and any(not getattr(hook, "__module__", "").startswith("dpgrad.") for hook in hooks):
            return (
                f"`{batch.topology.names[index]}` has a hook on its gradient, which would never run, because "
                "backward gives it none. Remove it, and change or read the noised gradient instead, as in "
                "`optimizer.attach_step_hook(lambda _: weight.grad[0].zero_())`."
            )
    return None

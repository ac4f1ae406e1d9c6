"""Two backward passes inside the user's one: the first takes the norms, and the second the weighted sums.

No form outlives its layer's backward, so the memory that activation checkpointing saves stays saved.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from dpgrad import torch_private
from dpgrad.distributed.tensor_parallel import Summand
from dpgrad.distributed.topology import local_part
from dpgrad.errors import require_choice
from dpgrad.forms import Form
from dpgrad.grad_sample import trees
from dpgrad.grad_sample.call import Call
from dpgrad.grad_sample.shared import Shared
from dpgrad.grad_sample.tracker import Tracker

if TYPE_CHECKING:
    from dpgrad.grad_sample.clipped_sum import ClippedSum

STRATEGIES = ("auto", "one_pass", "two_pass")
# Forms smaller than this are always held.
_NEGLIGIBLE_BYTES = 128 << 20


class Chooser:
    def __init__(self, strategy: str, tracker: Tracker) -> None:
        require_choice("strategy", strategy, STRATEGIES)
        self.strategy, self.tracker = strategy, tracker
        self._first_choice: bool | None = None

    def two_passes(self, call: Call, arguments: Any) -> bool:
        if self.tracker.dense or any(tensor.requires_grad for tensor in trees.tensors(arguments)):
            return False  # The first pass would send its gradient on to whatever made those inputs.
        if self.strategy != "auto":
            return self.strategy == "two_pass"
        topology = self.tracker.topology
        if self._first_choice is not None and topology.size > 1 and not topology.in_lockstep:
            return self._first_choice  # Under DDP, the ranks need not come to a new plan together.
        if call.plan.two_passes is None:
            call.plan.two_passes = bool(topology.best(self._is_costly(call), None)[0])
        self._first_choice = call.plan.two_passes
        return call.plan.two_passes

    def _is_costly(self, call: Call) -> bool:
        """Whether the forms would outweigh what the plain step holds: its activations and gradients."""
        plan, parameters = call.plan, self.tracker.topology.parameters
        rows = self.tracker.largest_batch or plan.rows
        gradients = sum(local_part(parameters[index].detach()).nbytes for index in plan.indices)
        return rows * plan.held_bytes > max(1.25 * rows * plan.saved_bytes + gradients, _NEGLIGIBLE_BYTES)


def gated(total: "ClippedSum", call: Call, output: Any) -> Any:
    """The output, cut from the model's graph by a node that runs the passes itself."""
    found = {id(t): t for t in trees.tensors(output) if not isinstance(t, Shared) and t.grad_fn is not None}
    if not found:
        return output
    edges = [get_gradient_edge(tensor) for tensor in found.values()]
    cut = _Gate.apply(call.anchor, (total, call, edges), *(tensor.detach() for tensor in found.values()))
    by_id = dict(zip(found, cut, strict=True))
    return trees.with_tensors(lambda tensor: by_id.get(id(tensor), tensor), output)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, state: Any, *outputs: Tensor) -> tuple[Tensor, ...]:
        ctx.state = state
        ctx.set_materialize_grads(False)
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        if ctx.state is None:
            raise RuntimeError("Trying to backward through the graph a second time; pass retain_graph=True.")
        total, call, edges = ctx.state
        pairs = [
            (edge, gradient) for edge, gradient in zip(edges, gradients, strict=True) if gradient is not None
        ]
        edges, seeds, batch = [pair[0] for pair in pairs], [pair[1] for pair in pairs], call.batch
        keep = torch_private.keeps_graph()
        # Where more gradient may follow for these records, or the step will be refused, the forms are held.
        pending = [other for other in total.tracker.reached if other is not batch]
        if keep or batch.calls > 1 or batch.reached or batch.unmatched or pending:
            torch.autograd.backward(edges, seeds, retain_graph=keep)
        else:
            _run_twice(total, call, lambda: torch.autograd.backward(edges, seeds, retain_graph=True))
        ctx.state = ctx.state if keep else None
        return (None,) * (len(gradients) + 2)


def _run_twice(total: "ClippedSum", call: Call, backward: Any) -> None:
    batch, topology = call.batch, call.structure.topology
    emitted: set[int] = set()

    def measure(index: int, form: Form) -> None:
        form = form._cheapest()
        if index in batch.measured:
            batch.refuse(
                f"`{topology.names[index]}` is used more often than in the first batch, and its first use "
                'was dropped already. Pass strategy="one_pass".'
            )
        elif call.plan.uses[index] != 1 or isinstance(form, Summand):  # The cross terms need all its forms.
            batch.hold(index, form)
        else:
            batch.measured[index] = batch.measure_now(form)

    def emit(index: int, form: Form) -> None:
        if index not in emitted:
            emitted.add(index)
            # The same kind of form as was measured: another would round in another way.
            total.add({index: batch.held.pop(index, []) or [form._cheapest()]}, weights)

    state = _random_state(topology.device)
    try:
        batch.receiver = measure
        backward()
        sums, weights = total.begin(batch, last=batch.ticket is not None and batch.ticket.last)
        for index in set(batch.indices) - batch.held.keys() - batch.measured.keys():
            emitted.add(index)
            sums.done(index)
        batch.receiver = emit
        backward()
        sums.end()
    finally:
        batch.receiver = None
    if state != _random_state(topology.device):
        batch.refuse(
            "The backward pass draws random numbers, so its two runs differ and the norms do not bound the "
            'sum. Checkpoint with preserve_rng_state=True, or pass strategy="one_pass".'
        )


def _random_state(device: torch.device) -> list[bytes]:
    with torch_private.real_tensors():
        states = [torch.get_rng_state()]
        if device.type not in ("cpu", "meta"):
            states.append(torch.get_device_module(device).get_rng_state(device))
        return [state.numpy().tobytes() for state in states]

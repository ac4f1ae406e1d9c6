"""Whether the tensor from which backward starts is a sum of per-record terms, and what to say if not."""

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from dpgrad import torch_private
from dpgrad.checks.flow import constants, weights
from dpgrad.checks.flow.follower import between_outputs
from dpgrad.checks.flow.owners import COUPLED, LOST
from dpgrad.checks.flow.places import Place
from dpgrad.checks.flow.scope import Verdict
from dpgrad.checks.flow.trace import Cause, Past, Trace

WITHIN_RECORDS = "`loss = ((losses * mask).sum(1) / mask.sum(1).clamp(min=1)).mean()`"
REMEDY = (
    "Compute one loss for each record from that record alone, apply any root, clamp or nan_to_num to those, "
    f"and average last. For losses and a mask of shape [records, tokens]: {WITHIN_RECORDS}. Terms that "
    "compare records, such as in-batch negatives, have to go, or to take what they compare from within the "
    "record."
)
IN_COLLATE = (
    "Let collate_fn only pad and stack. Transform each record by itself, with statistics from public data, "
    "as in `default_collate([transform(item) for item in items])`."
)
_BENT = (
    "a softmax, a maximum or a deviation takes in padded positions, so a record's gradient may depend on how "
    "far it was padded. Fill them with -inf first, or compute it from masked sums"
)


def outside_weights(backward: Place) -> str:
    return (
        f"A parameter outside the private model learns from the records: {backward} gave it a gradient that "
        "is neither clipped nor noised. Put it in the model and use it in forward(), or freeze it with "
        "`requires_grad_(False)`."
    )


def on(loss: Tensor, trace: Trace, start: Place) -> Verdict:
    scope, memory = trace.scope, trace.scope.memory
    assert memory is not None
    if trace.worst == COUPLED and trace.cause and (scope.rows > 1 or trace.cause.is_foreign):
        return Verdict(refusal(trace.cause))
    if trace.worst == LOST:
        assert trace.cause is not None
        return Verdict(unproven=f"the records were lost at {trace.cause.place}")
    found = weights.judged(trace.terms, scope, memory, start) if scope.rows > 1 else Verdict()
    own_backward = (n for n in between_outputs(loss.grad_fn) if isinstance(n, BackwardCFunction))
    if (node := next((n for n in own_backward if not torch_private.is_ddp_sink(n)), None)) is not None:
        return found._replace(unproven=f"`{node.name()}` has a backward of its own")
    if Past.BENT in trace.past:
        return found._replace(unproven=_BENT)
    return found._replace(unproven=found.unproven or constants.changed_outside(scope))


def refusal(cause: Cause) -> str:
    place, pool = cause.place, cause.pool
    if cause.kind == "padding":
        return (
            "The loss depends on how far a record was padded, which the batch's longest record decides: "
            f"{place} counts the padding. Average over each record's own positions: {WITHIN_RECORDS}."
        )
    if cause.kind == "collate":
        return f"The loss couples the records: {pool or place}. {IN_COLLATE}"
    if cause.kind == "weights":
        return outside_weights(pool or place)
    if cause.kind == "batches":
        return (
            f"The loss keeps state between batches: {pool or place} takes a value of an earlier one, so one "
            "record changes the gradients of later ones. Put a constant in its place, as in "
            "`loss = losses.mean() / 2.0`, or a schedule that goes by `optimizer.steps`."
        )
    if cause.kind == "parameter":
        return (
            f"The loss couples the records: in {place}, a parameter that the model returned meets a mean "
            "over the batch, so its gradient is no record's own. Apply it to each record's loss, and average "
            "last: `loss = (losses * torch.exp(-log_scale) + log_scale).mean()`."
        )
    if pool is not None:
        same_line = pool[1:] == place[1:]
        source = f"`{pool.operation}` on that line" if same_line else str(pool)
        what = f"{place} uses a value that {source} took from several records"
    elif cause.kind == "count":
        what = f"{place} divides by a count over the whole batch"
    else:
        what = f"{place} combines several records"
    return f"The loss couples the records: {what}. So one record changes the others' gradients. {REMEDY}"

"""Rules for the operators of `torch.distributed`, which bring in the records of other ranks."""

import torch.distributed as dist

from dpgrad.checks.flow import owners as own
from dpgrad.checks.flow.operation import Operation
from dpgrad.checks.flow.owners import TOTAL
from dpgrad.checks.flow.trace import Cause, Trace
from dpgrad.checks.flow.weights import UNIT

_IN_PLACE = ("allreduce", "allreduce_coalesced", "broadcast", "reduce")


def received(op: Operation) -> list[Trace | None]:
    """No gradient passes through it. So it may shift the loss, as a total may, and do nothing else."""
    ranks, before = op.scope.ranks, [op.trace(out) if op.name in _IN_PLACE else None for out in op.outputs]
    if ranks == 1 and op.name in _IN_PLACE:  # Any other rank has the same records.
        return before
    if not 1 < ranks == dist.get_world_size():  # Its group may be one of tensor parallelism.
        return sent(op)
    found: list[Trace | None] = []
    for out, old in zip(op.outputs, before, strict=True):
        if old is not None and old.worst < TOTAL and out.requires_grad:
            found.append(old)
        else:
            codes, cause = own.everywhere(TOTAL, out.ndim), Cause(op.place(), kind="ranks")
            found.append(Trace(op.scope, codes, old.terms if old else UNIT, cause))
    return found


def sent(op: Operation) -> list[Trace | None]:
    """What comes back for it may hold any rank's records."""
    op.scope.leave(op.place(), {})
    if op.scope.ranks == 1:
        return [op.trace(out) or op.lost(out.ndim) for out in op.outputs]
    op.scope.from_others, cause = op.place(), Cause(op.place(), kind="ranks")
    return [
        op.trace(out) if op.name == "send" else Trace(op.scope, own.everywhere(TOTAL, out.ndim), UNIT, cause)
        for out in op.outputs
    ]

"""Whose each target of one of torch's mean losses is, so that the loss can be taken per record."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpgrad.checks.flow import owners as own
from dpgrad.checks.flow import places, weights
from dpgrad.checks.flow.follower import Follower
from dpgrad.checks.flow.owners import LOST, NOBODY, TOTAL, Owners
from dpgrad.checks.flow.trace import Cause, Past, Trace, set_trace, trace_of
from dpgrad.grad_sample import mean_losses
from dpgrad.grad_sample.mean_losses import RECORDS_FIRST, TIME_FIRST, Arrangement


def traced(arguments: dict[str, Any]) -> Trace | None:
    """Whose each target's loss is, where that is known."""
    scores, target = arguments["input"], arguments["target"]
    dim = min(1, scores.ndim - 1)
    parts: list[tuple[Trace, Owners]] = []
    for tensor in (scores, target):
        if (trace := trace_of(tensor)) is not None and not (
            tensor is target and parts and trace.worst == own.LOST
        ):
            whole = tensor.ndim == scores.ndim
            parts.append(
                (trace, own.folded(trace.owners, [dim], linear=False).squeeze(dim) if whole else trace.owners)
            )
    parts = [part for part in parts if part[0].scope is parts[0][0].scope]
    parts = [part for part in parts if part[0].worst != own.LOST] or parts
    if not parts:
        return None
    cells: Owners = own.added(parts[0][1], parts[-1][1])
    return Trace(parts[0][0].scope, np.asarray(cells), ragged=any(trace.ragged for trace, _ in parts))


def arrangement_of(trace: Trace, shape: tuple[int, ...]) -> Arrangement | None:
    """None unless each target is one record's, and they are those of the whole microbatch."""
    rows = trace.scope.rows
    if not trace.is_clean or (trace.owners == NOBODY).any():
        return None
    records = np.broadcast_to(trace.owners >> 1, shape).reshape(-1)
    if not trace.ragged and len(own.rows_in(trace.owners)) < rows:
        return None
    if len(records) and len(records) % rows == 0 and not trace.ragged:
        for name, grid in (
            (RECORDS_FIRST, records.reshape(rows, -1)),
            (TIME_FIRST, records.reshape(-1, rows).T),
        ):
            if (grid == grid[:, :1]).all():
                return name
    return records


def _order(trace: Trace, arrangement: Arrangement, shape: tuple[int, ...]) -> list[int]:
    """The records, as the arrangement takes them."""
    if not isinstance(arrangement, str):
        return list(range(trace.scope.rows))
    records, rows = np.broadcast_to(trace.owners >> 1, shape).reshape(-1), trace.scope.rows
    return (records[:: len(records) // rows] if arrangement == RECORDS_FIRST else records[:rows]).tolist()


def mean_by_record(follower: Follower, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    arguments = mean_losses.arguments_of(func, args, kwargs)
    if arguments is None or not (torch.is_grad_enabled() and arguments["input"].requires_grad):
        return None
    cells = traced(arguments)
    if cells is None or (memory := cells.scope.memory) is None:
        return None
    scope, place = cells.scope, places.here(func.__name__)
    arrangement = arrangement_of(cells, mean_losses.targets_shape(arguments))
    if scope.rows > 1:  # In a microbatch of one, a loop over the records would look like the whole.
        memory.note(("partial", place), arrangement is None)
    if arrangement is None or memory.recall(("partial", place)):
        return None
    given = [arguments[key] for key in ("input", "target", "weight") if arguments.get(key) is not None]
    parts, past = [trace_of(tensor) for tensor in given], Past.NOTHING
    with follower.standing(aside=True):
        order = _order(cells, arrangement, mean_losses.targets_shape(arguments)) if scope.metered else None
        loss = mean_losses.per_record(
            follower.standing(aside=False)(func), arguments, scope.rows, arrangement, order=order
        )
    for part in filter(None, parts):
        past |= part.past
    worst = min((part for part in parts if part), key=lambda part: part.worst)
    terms, code, cause = (
        weights.pooled(weights.UNIT, place, mean=True),
        TOTAL * (scope.rows > 1),
        Cause(place),
    )
    if any(part.scope is not scope for part in parts if part):
        code, cause = own.COUPLED, Cause(place, kind="batches")
    elif not worst.is_clean and worst.cause is not None:
        code, cause = LOST if worst.worst == LOST else own.COUPLED, worst.cause
        if worst.worst == TOTAL:
            cause = Cause(place, cause.place, cause.kind if cause.is_foreign else "")
    elif parts[0] is None:
        code = LOST
    set_trace(loss, Trace(scope, own.everywhere(code, 0), terms, cause, past=past))
    return loss

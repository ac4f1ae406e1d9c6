"""torch's mean losses over classes, taken per record.

They divide by the number, or the weight, of the whole batch's targets. So one record would scale the others'
gradients. Here a record's term is the mean over its own targets, and class weights stay out of the divisor.
"""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from dpgrad.flow import owners as own
from dpgrad.flow.owners import NOBODY, Owners
from dpgrad.flow.trace import Trace, trace_of

_SIGNATURES = {function: inspect.signature(function) for function in (F.cross_entropy, F.nll_loss)}
FUNCTIONS = tuple(_SIGNATURES)

# Which record each target belongs to: the records follow each other, or take turns, or as an array says.
RECORDS_FIRST, TIME_FIRST = "records first", "time first"
Arrangement = str | NDArray[np.int32]


def arguments_of(function: Any, args: Any, kwargs: Any) -> dict[str, Any] | None:
    """The call's arguments by name, if it takes a mean."""
    named = dict(zip(_SIGNATURES[function].parameters, args, strict=False)) | kwargs
    size_average, reduce = named.pop("size_average", None), named.pop("reduce", None)
    if size_average is None and reduce is None:
        return named if named.get("reduction", "mean") == "mean" else None
    return named if size_average is not False and reduce is not False else None


def targets_shape(arguments: dict[str, Any]) -> tuple[int, ...]:
    shape = tuple(arguments["input"].shape)
    return shape[:1] + shape[2:] if len(shape) > 1 else ()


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


def per_record(
    function: Callable[..., Tensor],
    arguments: dict[str, Any],
    rows: int,
    arrangement: Arrangement,
    *,
    in_trial: bool = False,
) -> Tensor:
    """The mean over the records of each one's own mean."""
    target, weight = arguments["target"], arguments.get("weight")
    soft = target.is_floating_point()
    if soft:
        counted = target.new_ones(targets_shape(arguments), dtype=torch.bool)
    else:
        counted = target != arguments.get("ignore_index", -100)
    counts_B = _by_record(counted.long(), rows, arrangement)
    # Where it costs nothing to ask, a loss that this would not change stays the same to the bit.
    free = not (in_trial or torch.compiler.is_compiling()) and type(target) is Tensor and target.is_cpu
    if free and counts_B.min() == counts_B.max() > 0 and (soft or weight is None or (weight == 1).all()):
        return function(**arguments)
    losses = function(**{**arguments, "reduction": "none"})
    sums_B = _by_record(losses.to(torch.promote_types(losses.dtype, torch.float32)), rows, arrangement)
    return (sums_B / counts_B.clamp(min=1)).mean().to(losses.dtype)


def _by_record(values: Tensor, rows: int, arrangement: Arrangement) -> Tensor:
    if isinstance(arrangement, str):
        first = arrangement == RECORDS_FIRST
        return values.reshape(rows, -1).sum(1) if first else values.reshape(-1, rows).sum(0)
    records = torch.from_numpy(arrangement.astype(np.int64)).to(values.device)
    return values.new_zeros(rows).index_add(0, records, values.flatten())

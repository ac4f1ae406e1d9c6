"""Marks the pools of a loss outside the model, by the traces. `grad_sample/pools.py` says what for."""

from typing import Any

import numpy as np
import torch

from dpgrad import torch_private
from dpgrad.checks.flow import owners as own
from dpgrad.checks.flow.owners import NOBODY, TOTAL
from dpgrad.checks.flow.trace import Past, Trace, trace_of
from dpgrad.grad_sample import pools
from dpgrad.grad_sample.pools import Summands


def note(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
    """After a call that may be a sum. The follower is on."""
    made = trace_of(result) if isinstance(result, torch.Tensor) else None
    if made is None or not (scope := made.scope).metered:
        return
    of_one = scope.rows > 1 and not result.ndim and made.is_clean  # As of a chunk that has one record.
    pooled = result.requires_grad and (made.worst == TOTAL or scope.rows == 1 or of_one)
    if not (pooled or scope.tries_padding):
        return
    summands = pools.summands_of(func, args, kwargs, result)
    if summands is None or not (trace := trace_of(summands.values)) or not trace.is_clean:
        return
    if scope.tries_padding and _counts_padding(summands, trace):
        made.past |= Past.COUNTS_PADDING
    if pooled and trace.scope is scope:
        pools.mark(result, summands, trace.owners >> 1, scope.rows, of_one=of_one)


def constant_in(name: str, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | float | None:
    """Before a sum or a difference: what it adds to a scalar of the records, if that is nobody's."""
    with torch_private.without_torch_function(), torch_private.without_dispatch_modes():
        if (found := pools.offset_of(name, args, kwargs)) is None:
            return None
        sign, value = found
        if not isinstance(value, torch.Tensor):
            return sign * value if isinstance(value, (int, float)) else None
        trace = trace_of(value)
        return sign * value.reshape(()) if trace is None or (trace.owners == NOBODY).all() else None


def _counts_padding(summands: Summands, trace: Trace) -> bool:
    """Padding without a gradient may still have a value, and the other records decide how much there is."""
    if not own.mixes_padding(trace.owners, summands.dims):
        return False
    with torch_private.without_torch_function(), torch_private.without_dispatch_modes():
        padding = torch.from_numpy(np.array(own.is_padding(trace.owners)))
        return bool((summands.values.detach().nan_to_num().ne(0) & padding.to(summands.values.device)).any())

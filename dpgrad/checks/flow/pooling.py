"""Marks the pools of a loss outside the model, by the traces. `grad_sample/pools.py` says what for."""

from typing import Any

import numpy as np
import torch

from dpgrad import torch_private
from dpgrad.checks.flow import owners as own
from dpgrad.checks.flow.owners import TOTAL
from dpgrad.checks.flow.trace import Trace, trace_of
from dpgrad.grad_sample import pools
from dpgrad.grad_sample.pools import Summands


def note(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
    """After a call that may be a sum. The follower is on."""
    made = trace_of(result) if isinstance(result, torch.Tensor) else None
    if made is None or not (scope := made.scope).metered:
        return
    pooled = made.worst == TOTAL or scope.rows == 1
    if not (pooled or scope.tries_padding):
        return
    summands = pools.summands_of(func, args, kwargs, result)
    if summands is None or not (trace := trace_of(summands.values)) or not trace.is_clean:
        return
    if scope.tries_padding and _counts_padding(summands, trace):
        scope.padding_counts = True
    if pooled and trace.scope is scope:
        pools.mark(result, summands, trace.owners >> 1, scope.rows)


def _counts_padding(summands: Summands, trace: Trace) -> bool:
    """Padding without a gradient may still have a value, and the other records decide how much there is."""
    if not own.mixes_padding(trace.owners, summands.dims):
        return False
    with torch_private.without_torch_function(), torch_private.without_dispatch_modes():
        padding = torch.from_numpy(np.array((trace.owners > 0) & (trace.owners & 1 == 1)))
        return bool((summands.values.detach().nan_to_num().ne(0) & padding.to(summands.values.device)).any())

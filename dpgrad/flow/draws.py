"""Random draws outside the model: which are made secret, and how long their rows stay alike in law."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpgrad.flow.by_place import differs_by_record
from dpgrad.flow.scope import Scope
from dpgrad.flow.trace import is_exchangeable


def is_secret(args: Any, kwargs: dict[str, Any], scope: Scope, *, traced: bool, in_loop: bool) -> bool:
    """Whether a draw may have values for each record. Others stay the program's own.

    A generator of the user's may be there to give the same values each time, so a multiple is not enough.
    """
    if traced or isinstance(args[0], torch.nn.Parameter):
        return traced
    shapes = (value.shape if isinstance(value, Tensor) else value for value in args)
    shapes = (shape for shape in shapes if isinstance(shape, (tuple, list)))
    if any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values())):
        return scope.rows_read is not None and any(tuple(shape[:1]) == (scope.rows,) for shape in shapes)
    sizes = (size for shape in shapes for size in shape[:2] if type(size) is int)
    return scope.owned or (in_loop and scope.rows_read is not None) or any(n % scope.rows == 0 for n in sizes)


def from_global_generator(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args = [None if isinstance(value, torch.Generator) else value for value in args]
    return func(*args, **{**kwargs, "generator": None} if "generator" in kwargs else kwargs)


def are_exchangeable(name: str, parameters: list[Tensor], out: Tensor, rows: int) -> bool:
    """For secret draws with these tensors as their `parameters`."""
    if name == "randperm":
        return len(out) != rows
    return _gains_no_order([t for t in parameters if name != "multinomial" or t.ndim > 1], out)


def stay_exchangeable(
    name: str, arguments: Any, tensors: list[Tensor], out: Tensor, rows: int, *, pointwise: bool
) -> bool:
    """For an operator that takes draws, and nothing of the records."""
    along_rows = type(arguments.get("dim")) is int and out.ndim > 0 and arguments["dim"] % out.ndim == 0
    if name == "cat" and along_rows:  # As antithetic draws are, they may be joined from halves.
        return all(len(t) % rows == 0 or (len(t) == 1 and is_exchangeable(t)) for t in tensors)
    if name in ("sort", "cumsum") and along_rows:
        return len(out) != rows
    return not pointwise or _gains_no_order(tensors, out)


def _gains_no_order(tensors: list[Tensor], out: Tensor) -> bool:
    beside = (t for t in tensors if t.ndim == out.ndim > 0 and len(t) == len(out) > 1)
    return not any(differs_by_record(t, 0, np.arange(len(t), dtype=np.int32)) for t in beside)

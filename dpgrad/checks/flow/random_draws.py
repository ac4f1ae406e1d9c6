"""Random draws outside the model: which are made secret, and how long their rows stay alike in law."""

import contextlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpgrad.checks.flow import places
from dpgrad.checks.flow.by_place import differs_by_record
from dpgrad.checks.flow.scope import Scope
from dpgrad.checks.flow.trace import is_exchangeable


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


def seeded_in_secret(scope: Scope, name: str) -> contextlib.AbstractContextManager[Any]:
    """A checkpoint draws again from the state that it began with, which is secret only in an owned loss."""
    if not places.in_checkpoint():
        return scope.program.secret_seeds("operator")
    if not scope.owned:
        scope.unproven = f"{places.here(name)} draws inside a checkpoint, which needs the program's own seed"
    return contextlib.nullcontext()


def from_global_generator(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args = [None if isinstance(value, torch.Generator) else value for value in args]
    return func(*args, **{**kwargs, "generator": None} if "generator" in kwargs else kwargs)


def are_exchangeable(name: str, parameters: list[Tensor], out: Tensor, rows: int) -> bool:
    """For secret draws with these tensors as their `parameters`."""
    if name == "randperm":
        return len(out) != rows
    if name == "multinomial":  # Its parameter's last dimension has the classes.
        return not any(t.ndim > 1 and _differs(t, 0) for t in parameters)
    return _gains_no_order(parameters, out, rows)


def stay_exchangeable(
    name: str, arguments: Any, tensors: list[Tensor], out: Tensor, rows: int, *, pointwise: bool
) -> bool:
    """For an operator that takes draws, and nothing of the records."""
    along = _dim_of_rows(out, rows)
    dim = arguments["dim"] % out.ndim if type(arguments.get("dim")) is int and out.ndim else None
    if name == "cat" and dim == 0:  # As antithetic draws are, they may be joined from halves.
        return all(len(t) % rows == 0 or (len(t) == 1 and is_exchangeable(t)) for t in tensors)
    if name in ("sort", "cumsum") and dim == along:
        return out.shape[along] != rows
    return not pointwise or _gains_no_order(tensors, out, rows)


def _dim_of_rows(draws: Tensor, rows: int) -> int:
    return draws.shape.index(rows) if rows in draws.shape else 0


def _gains_no_order(tensors: list[Tensor], out: Tensor, rows: int) -> bool:
    dim = _dim_of_rows(out, rows) - out.ndim  # From the end, as tensors broadcast.
    beside = (t for t in tensors if t.ndim >= -dim > 0 and t.shape[dim] == out.shape[dim] > 1)
    return not any(_differs(t, dim) for t in beside)


def _differs(tensor: Tensor, dim: int) -> bool:
    return differs_by_record(tensor, dim, np.arange(tensor.shape[dim], dtype=np.int32))

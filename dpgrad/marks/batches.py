"""Puts marks and traces on the tensors of a collated batch."""

import weakref
from collections import OrderedDict, UserDict
from typing import Any

import torch
from torch import Tensor

from dpgrad import flow, trees
from dpgrad.flow import owners
from dpgrad.flow.places import Place
from dpgrad.flow.scope import Escape
from dpgrad.marks.following import Mark
from dpgrad.marks.tensors import Marked, traced, unmarked
from dpgrad.mechanism.sampling import Microbatch

_MOST_PATHS = 1024
_scopes: "weakref.WeakKeyDictionary[Microbatch, flow.Scope]" = weakref.WeakKeyDictionary()
_microbatches: "weakref.WeakKeyDictionary[flow.Scope, weakref.ref[Microbatch]]" = weakref.WeakKeyDictionary()


def scope_of(microbatch: Microbatch) -> flow.Scope:
    if microbatch not in _scopes:
        _scopes[microbatch] = scope = flow.Scope(microbatch.rows, microbatch.ranks)
        _microbatches[scope] = weakref.ref(microbatch)
    return _scopes[microbatch]


def microbatch_of(scope: flow.Scope) -> Microbatch | None:
    """None if no loader made it, or if it is long gone."""
    return _microbatches[scope]() if scope in _microbatches else None


class Marker:
    """Another dimension may be as long as the microbatch by chance, so it remembers where the rows were."""

    def __init__(self, *, batch_first: bool = True) -> None:
        self._batch_first = batch_first
        self._dims: dict[tuple[Any, ...], set[int]] = {}  # By path: those that always had that length.

    def marked(
        self, node: Any, microbatch: Microbatch, path: tuple[Any, ...] = (), *, in_place: bool = False
    ) -> Any:
        """A tensor may be the data set's own, so an alias is marked, if its container can be rebuilt."""
        if type(node) in (Tensor, Marked):
            return self._tensor(node, microbatch, path, in_place=in_place)
        in_place = in_place or not (
            type(node) in (dict, list, tuple, OrderedDict) or isinstance(node, UserDict)
        )
        parts = trees.children(node) or {}
        if not isinstance(node, (list, tuple)) or len(node) not in (
            microbatch.rows,
            len(microbatch.declared or ()),
        ):
            scope_of(microbatch).escapes += [
                _escape(key, part) for key, part in parts.items() if _is_number(part)
            ]
        new = {
            key: self.marked(part, microbatch, (*path, key), in_place=in_place) for key, part in parts.items()
        }
        return trees.changed(node, {key: part for key, part in new.items() if part is not parts[key]})

    def _tensor(
        self, tensor: Tensor, microbatch: Microbatch, path: tuple[Any, ...], *, in_place: bool
    ) -> Tensor:
        if tensor.is_nested or tensor.layout != torch.strided:
            return tensor if tensor.is_nested else self._sparse(tensor, microbatch, in_place=in_place)
        plain, order = tensor.as_subclass(Tensor), tuple(range(microbatch.rows))
        dim, declared = min(int(not self._batch_first), plain.ndim - 1), microbatch.declared
        if declared is not None and plain.ndim and plain.shape[dim] == len(declared):
            codes = _with_padding(owners.along(declared, plain.shape, dim), plain, dim, microbatch, path)
            return traced(tensor if in_place else plain, flow.Trace(scope_of(microbatch), codes))
        dims = _fitting_dims(plain, microbatch)
        dims = [1] if path in microbatch.second and 1 in dims else dims
        if path in self._dims or len(self._dims) < _MOST_PATHS:
            self._dims[path] = always = self._dims.get(path, set(dims)).intersection(dims)
        else:
            always = set(dims)
        if not dims:
            return tensor
        dim, trace = min(always or dims), None
        # A wrong trace would get an honest loss refused. Without one, the outputs' traces still check it.
        if microbatch.rows == 1 or len(always) == 1 or (always and self._batch_first):
            codes = _with_padding(owners.along(order, plain.shape, dim), plain, dim, microbatch, path)
            trace = flow.Trace(scope_of(microbatch), codes)
        return traced(tensor if in_place else plain, trace, Mark(microbatch, order, dim))

    def _sparse(self, tensor: Tensor, microbatch: Microbatch, *, in_place: bool) -> Tensor:
        """It can have no alias, so a copy gets the trace."""
        order, dim = microbatch.declared or range(microbatch.rows), int(not self._batch_first)
        if tensor.shape[dim : dim + 1] != (len(order),):
            return tensor
        trace = flow.Trace(scope_of(microbatch), owners.along(order, tensor.shape, dim))
        return traced(tensor if in_place else unmarked(tensor).clone(), trace)


def _fitting_dims(tensor: Tensor, microbatch: Microbatch) -> list[int]:
    """Those that are as long as the microbatch, and along which any padding repeats the rows."""
    rows, real = microbatch.rows, max(microbatch.real, 1)
    dims = [dim for dim, size in enumerate(tensor.shape) if size == rows]
    if len(dims) > 1 and real < rows:
        return [
            d
            for d in dims
            if torch.equal(tensor.narrow(d, real, rows - real), tensor.narrow(d, 0, rows - real))
        ] or dims
    return dims


def _with_padding(
    codes: owners.Owners, tensor: Tensor, rows_dim: int, microbatch: Microbatch, path: tuple[Any, ...]
) -> owners.Owners:
    """Another field's tensor gets a code for each position, which says that none is this padding."""
    rows = len(microbatch.declared or range(microbatch.rows))
    for padding in (microbatch.paddings or ()) if tensor.shape[rows_dim] == rows else ():
        dim, count = dict(padding.holders).get(path), padding.count
        if path in padding.spared:
            wide = [each for each, size in enumerate(tensor.shape) if padding.width - size in (0, 1)]
            codes = owners.spread(codes, tensor.shape, [each for each in wide if each != rows_dim][:1])
        elif dim is not None and dim != rows_dim:
            codes = owners.padded(
                codes, tensor.shape, rows_dim, padding.row, rows, dim, count, left=padding.left
            )
    return codes


def _is_number(part: Any) -> bool:
    return type(part) in (int, float) or (type(part) is Tensor and part.ndim == 0 and part.is_cpu)


def _escape(key: Any, number: Any) -> Escape:
    return Escape(float(number), Place(f"collate_fn, as the batch's entry `{key}`,", "", 0), "count")

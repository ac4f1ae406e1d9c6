"""Rules for the operators that move entries: views, joins, and reading or writing by an index.

Only an index into a dimension of rows is ever read, which waits for its device.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dpgrad.checks.flow import owners as own
from dpgrad.checks.flow import weights
from dpgrad.checks.flow.arithmetic import summed
from dpgrad.checks.flow.operation import Operation, rule_for
from dpgrad.checks.flow.owners import COUPLED, LOST, NOBODY, TOTAL, Owners
from dpgrad.checks.flow.places import Expression
from dpgrad.checks.flow.trace import Cause, Past, Trace, is_exchangeable

_MASKS = (torch.bool, torch.uint8)


@rule_for("view _unsafe_view _reshape_alias squeeze unsqueeze")
def regrouped(op: Operation) -> Trace:
    trace = op.traces[id(op.first)]
    if op.first is op.out:  # In place, so the old shape is gone.
        sizes = iter(size for size in trace.owners.shape if size > 1)
        wanted = next(sizes, None)
        shape = []
        for size in op.out.shape:
            shape.append(size if size == wanted else 1)
            wanted = next(sizes, None) if size == wanted else wanted
        return op.moved(trace.owners.reshape(shape))
    return op.moved(own.reshaped(trace.owners, op.first.shape, op.out.shape))


@rule_for("permute transpose t")
def permuted(op: Operation) -> Trace:
    owners = op.owners(op.first)
    if op.name == "transpose" and owners.ndim:
        return op.moved(owners.swapaxes(op["dim0"], op["dim1"]))
    return op.moved(owners.transpose(op["dims"]))


@rule_for("expand view_as_real view_as_complex unfold diag_embed")
def with_other_dimensions(op: Operation) -> Trace:
    owners, ndim = op.owners(op.first), op.out.ndim
    if op.name == "expand":
        return op.moved(own.widened(owners, ndim))
    if op.name == "view_as_complex":
        return op.moved(own.folded(owners, [ndim], linear=True)[..., 0])
    if op.name != "view_as_real":
        owners = own.folded(
            owners, op.dims(op["dimension"] if op.name == "unfold" else -1, ndim - 1), linear=True
        )
    return op.moved(owners[..., None])


def _part(op: Operation, dim: int, index: slice | int) -> Trace:
    source = op.traces[id(op.first)]
    owners = source.owners
    if owners.shape[dim] == 1:
        return op.moved(owners if isinstance(index, slice) else owners.squeeze(dim))
    op.scope.rearranged = True
    part = np.asarray(owners[(slice(None),) * dim + (index,)])
    if source.sorted_by and isinstance(index, slice) and len(own.rows_in(part)) < len(own.rows_in(owners)):
        code = COUPLED if op.first.requires_grad else LOST  # The hardest examples, or an expert's tokens.
        return op.result(own.everywhere(code, part.ndim), cause=Cause(op.place(), source.sorted_by))
    return op.moved(part, past=_past_of(op, source, part))


def _past_of(op: Operation, source: Trace | None, part: Owners) -> Past:
    """A part that no record's values chose is by place, unless it takes the same share of each."""
    if source is None:
        return Past.NOTHING
    whole = own.shares(source.owners)
    if Past.BY_PLACE not in source.past:
        op.scope.own_shares.add(whole)
    return Past.NOTHING if own.shares(part) in (whole, ()) else Past.BY_PLACE


@rule_for("slice select")
def sliced(op: Operation) -> Trace:
    index = op["index"] if op.name == "select" else slice(op["start"], op["end"], op["step"])
    return _part(op, op["dim"] % op.first.ndim, index)


@rule_for("split split_with_sizes unsafe_split unsafe_split_with_sizes unbind")
def divided(op: Operation) -> list[Trace | None]:
    dim = op["dim"] % op.first.ndim
    if dim in op.traces[id(op.first)].records_along:  # Python can count the parts.
        op.scope.read_rows(Expression("its parts"), op.place())
    elif op.asked != "chunk" and len(op.outputs) > 1 and dim in own.padded_dims(op.owners(op.first)):
        op.scope.counts[len(op.outputs)] = f"{op.place()} made a number of parts that goes by the padding"
        op.scope.program.left = op.scope.program.left or op.place()
    if op.name == "unbind":
        return [_part(op, dim, index) for index in range(len(op.outputs))]
    ends = [0, *itertools.accumulate(out.shape[dim] for out in op.outputs)]
    return [_part(op, dim, slice(*pair)) for pair in itertools.pairwise(ends)]


@rule_for("diagonal diagonal_copy")
def diagonal(op: Operation) -> Trace:
    dims = op.dims([op["dim1"], op["dim2"]], op.first.ndim)
    owners = own.spread(op.owners(op.first), op.first.shape, dims)
    return op.moved(own.compact(owners.diagonal(op["offset"], *dims)))


@rule_for("flip roll rot90 repeat")
def reordered(op: Operation) -> Trace:
    owners = op.owners(op.first, op.out.ndim)
    if op.name == "flip":
        return op.moved(np.flip(owners, op["dims"]))
    if op.name == "rot90":
        return op.moved(np.rot90(owners, op["k"], op["dims"]))
    if op.name == "repeat":
        counts = [1 if size == 1 else count for size, count in zip(owners.shape, op["repeats"], strict=True)]
        return op.moved(np.tile(owners, counts))
    if op["dims"]:
        return op.moved(np.roll(owners, op["shifts"], op["dims"]))
    return op.moved(np.roll(np.broadcast_to(owners, op.out.shape), op["shifts"]))


@rule_for("as_strided")
def framed(op: Operation) -> Trace:
    """Only frames within each entry of the first dimension, as `stft` takes them."""
    source, out = op.first, op.out
    span = sum((size - 1) * stride for size, stride in zip(out.shape[1:], out.stride()[1:], strict=True))
    alike = all(of(out) == of(source) for of in (len, Tensor.storage_offset, lambda t: t.stride(0)))
    if not (alike and source.is_contiguous() and span < source.stride(0)):
        return op.lost(out.ndim)
    owners = own.folded(op.owners(source), range(1, source.ndim), linear=True)
    return op.moved(owners.reshape(-1, *(1,) * (out.ndim - 1)))


@rule_for("constant_pad_nd")
def padded(op: Operation) -> Trace:
    owners, sizes = op.owners(op.first), op["pad"]
    for dim, before, after in zip(range(owners.ndim - 1, -1, -1), sizes[::2], sizes[1::2], strict=False):
        if owners.shape[dim] > 1:
            places = np.arange(-before, owners.shape[dim] + after)
            inside = (places >= 0) & (places < owners.shape[dim])
            filler = np.full_like(owners.take([0], dim), NOBODY)
            owners = np.concatenate([owners, filler], dim).take(np.where(inside, places, -1), dim)
    return op.moved(owners)


@rule_for("cat stack")
def joined(op: Operation) -> Trace:
    ndim, stacks = op.out.ndim, op.name == "stack"
    dim = op["dim"] % ndim
    tensors = [tensor for tensor in op["tensors"] if stacks or tensor.ndim == ndim]
    parts = [np.expand_dims(op.owners(t), dim) if stacks else op.owners(t) for t in tensors]
    terms = summed(op, tensors)[1]
    across = np.broadcast_shapes(*((*part.shape[:dim], 1, *part.shape[dim + 1 :]) for part in parts))
    if math.prod(across) > 1 and all(part.shape[dim] == 1 for part in parts):
        met = functools.reduce(own.added, parts)
        if met.min() >= NOBODY:  # Side by side, as features are.
            return op.result(met, terms)
    lengths = [1 if stacks else tensor.shape[dim] for tensor in tensors]
    shapes = [(*across[:dim], length, *across[dim + 1 :]) for length in lengths]
    return op.result(np.concatenate(list(map(np.broadcast_to, parts, shapes)), dim), terms)


@rule_for("_pack_padded_sequence")
def packed(op: Operation) -> list[Trace | None]:
    owners = own.spread(op.owners(op.first), op.first.shape, [0, 1])
    owners = owners.swapaxes(0, 1) if op["batch_first"] else owners
    data = np.concatenate([owners[step, :rows] for step, rows in enumerate(op.outputs[1].tolist())])
    op.scope.picked_tokens = True
    return [op.result(data, ragged=True), None]


def _values(index: Tensor) -> NDArray[Any]:
    return index.cpu().numpy()


def _picked(
    op: Operation, source: Tensor, values: Owners, by: Owners, *, complete: bool, **flags: Any
) -> Trace:
    """The trace of `values` that an index with the owners `by` has picked: all of them, if `complete`."""
    trace = op.trace(source)
    terms = weights.UNIT if trace is None else trace.terms
    if by.min(initial=NOBODY) in (TOTAL, COUPLED) and (trace is None or trace.is_clean):
        if complete:  # Sorting moves records, and does not mix them.
            return op.result(values, terms, sorted_by=op.place(), **flags)
        if not (trace and source.requires_grad):  # A mixture of experts picks like this, and puts it back.
            return op.lost(values.ndim)
    return op.result(own.multiplied(values, own.bent(by)), terms, **flags)


def _covers(values: Owners, whole: Owners) -> bool:
    counts = np.bincount(values[values >= 0] >> 1)
    counts = counts[counts > 0]
    return len(counts) == len(own.rows_in(whole)) > 1 and bool((counts == counts[0]).all())


def _indexed(op: Operation, source: Tensor, indices: Sequence[Tensor | None]) -> Trace:
    """As `source[indices]`, where None stands for a whole dimension."""
    owners, arrays, bys, dim, ragged = op.owners(source), [], [], 0, False
    dims: list[int] = []
    for index in indices:
        width = index.ndim if index is not None and index.dtype in _MASKS else 1
        if index is not None:
            dims += range(dim, dim + width)
        dim += width
    given = [index for index in indices if index is not None]
    if all(owners.shape[dim] == 1 for dim in dims) and not any(index.dtype in _MASKS for index in given):
        bys = [op.owners(index) for index in given]
        rank = max(by.ndim for by in bys)
        arrays = [np.zeros((1,) * rank, np.int64)] * len(dims)
    else:
        for index in given:
            if index.dtype in _MASKS:
                places = _values(index).nonzero()
                arrays += places
                bys.append(np.broadcast_to(op.owners(index), index.shape)[places])
                ragged |= op.owners(index).size > 1 or is_exchangeable(index)
                op.scope.picked_tokens |= index.numel() > op.scope.rows
            else:
                arrays.append(_values(index))
                bys.append(op.owners(index))
        owners, op.scope.rearranged = own.spread(owners, source.shape, dims), True
    by_dim = dict(zip(dims, arrays, strict=True))
    values = np.asarray(owners[tuple(by_dim.get(dim, slice(None)) for dim in range(source.ndim))])
    rank = op.out.ndim - (source.ndim - len(dims))
    before = dims[0] if dims == list(range(dims[0], dims[-1] + 1)) else 0
    by = own.widened(functools.reduce(own.added, bys), rank)
    by = by.reshape((1,) * before + by.shape + (1,) * (op.out.ndim - rank - before))
    if ragged:
        return _picked(op, source, own.widened(values, by.ndim), by, complete=False, ragged=True)
    past = _past_of(op, op.trace(source), values) if by.max(initial=NOBODY) < 0 else Past.NOTHING
    return _picked(op, source, own.widened(values, by.ndim), by, complete=_covers(values, owners), past=past)


def indices_of(op: Operation) -> Iterator[tuple[int, Tensor]]:
    """Those by which an operator reads or writes, each with its dimension. Masks are left out."""
    if op["index"] is not None:
        yield op["dim"] % op.first.ndim, op["index"]
    dim = 0
    for index in op["indices"] if isinstance(op["indices"], (list, tuple)) else ():
        is_mask = index is not None and index.dtype in _MASKS
        if index is not None and not is_mask:
            yield dim, index
        dim += index.ndim if is_mask else 1


@rule_for("index _unsafe_index index_select embedding masked_select")
def read(op: Operation) -> Trace:
    if op.name == "index_select":
        return _indexed(op, op.first, [None] * (op["dim"] % op.first.ndim) + [op["index"]])
    if op.name == "masked_select":
        return _indexed(op, op.first, [op["mask"]]) if op["mask"].shape == op.first.shape else op.lost(1)
    return _indexed(op, op.first, [op["indices"]] if op.name == "embedding" else op["indices"])


def _gathered(op: Operation, dim: int, index: Tensor) -> Owners:
    owners = op.owners(op.first)
    owners = owners[tuple(slice(None) if d == dim else slice(size) for d, size in enumerate(index.shape))]
    op.scope.rearranged |= owners.shape[dim] > 1
    return owners if owners.shape[dim] == 1 else np.take_along_axis(owners, _values(index), dim)


@rule_for("gather")
def gathered(op: Operation) -> Trace:
    values = _gathered(op, op["dim"] % op.first.ndim, op["index"])
    return _picked(
        op, op.first, values, op.owners(op["index"]), complete=_covers(values, op.owners(op.first))
    )


@rule_for("sort")
def in_order(op: Operation) -> list[Trace | None]:
    dim = op["dim"] % op.first.ndim
    order = op.result(own.folded(op.owners(op.first), [dim], linear=False))
    if order.is_clean or not op.traces[id(op.first)].is_clean:
        return [order, order]
    return [op.result(_gathered(op, dim, op.outputs[1]), sorted_by=op.place()), order]


@rule_for("repeat_interleave")
def repeats(op: Operation) -> Trace:
    """The index by which each entry is repeated as often as the first argument says."""
    owners = np.broadcast_to(op.owners(op.first), op.first.shape)[_values(op.out)]
    return op.result(own.bent(owners), ragged=True)


@rule_for("nonzero")
def positions(op: Operation) -> Trace:
    owners = np.broadcast_to(op.owners(op.first), op.first.shape)[tuple(_values(op.out).T)]
    several = op.owners(op.first).size > 1
    op.scope.picked_tokens |= op.first.numel() > op.scope.rows
    return op.result(own.bent(owners)[:, None], ragged=several)


def _scattered(
    op: Operation, shape: Sequence[int], places: tuple[Any, ...], values: Owners, overwrites: bool
) -> Owners:
    """The first argument's owners, with those of the values added at these places."""
    op.scope.rearranged = True
    high = np.broadcast_to(op.owners(op.first), shape).copy()
    if overwrites:
        high[places] = NOBODY
    low = np.where(high == NOBODY, np.iinfo(np.int32).max, high)
    np.maximum.at(high, places, values)
    np.minimum.at(low, places, np.where(values == NOBODY, np.iinfo(np.int32).max, values))
    return own.added(np.where(low == np.iinfo(np.int32).max, NOBODY, low), high)


def _after_write(op: Operation, owners: Owners, values: Any, indices: Sequence[Any]) -> Trace:
    by = [trace for index in indices if (trace := op.trace(index))]
    if any(not trace.is_clean for trace in by):
        return op.lost(op.out.ndim)
    terms, target = summed(op, [op.first, values])[1] or weights.UNIT, op.trace(op.first)
    if op["reduce"] not in (None, "add", "sum"):
        owners = own.bent(owners)
    return op.result(owners, terms, ragged=bool(target and target.ragged))


@rule_for("scatter scatter_add scatter_reduce")
def scattered(op: Operation) -> Trace:
    dim, index, source, target = op["dim"] % op.first.ndim, op["index"], op["src"], op.owners(op.first)
    values = op.owners(source, index.ndim)[tuple(slice(size) for size in index.shape)]
    crosses = values.shape[dim] > 1 or op.owners(index).shape[dim] > 1 or target.shape[dim] > 1
    if (trace := op.trace(index)) and not trace.is_clean:
        return op.lost(op.out.ndim)
    values = own.multiplied(values, op.owners(index))
    if not crosses:
        return _after_write(op, own.added(target, values), source, [index])
    places = list(np.indices(index.shape, sparse=True))
    places[dim] = _values(index)
    overwrites = op.name == "scatter" and op["reduce"] is None
    owners = _scattered(op, op.first.shape, tuple(places), np.broadcast_to(values, index.shape), overwrites)
    return _after_write(op, own.compact(owners), source, [index])


def written_part(op: Operation) -> Trace:
    """The trace of the entries that an operator of the next rule writes to."""
    indices = op["indices"] or [None] * (op["dim"] % op.first.ndim) + [op["index"]]
    return _indexed(
        dataclasses.replace(op, outputs=[op.first[tuple(slice(None) if i is None else i for i in indices)]]),
        op.first,
        indices,
    )


@rule_for("index_add index_copy index_fill index_put _index_put_impl")
def written(op: Operation) -> Trace:
    indices: list[Any]
    if op["indices"] is None:
        indices, values = [None] * (op["dim"] % op.first.ndim) + [op["index"]], op["source"]
    else:
        indices, values = op["indices"], op["values"]
    target, ndim = op.owners(op.first), op.first.ndim
    if len(indices) == 1 and indices[0].dtype in _MASKS and (values is None or values.numel() == 1):
        mask = op.owners(indices[0])
        mask = own.bent(mask.reshape(mask.shape + (1,) * (ndim - mask.ndim)))
        owners = own.multiplied(own.added(target, op.owners(values, ndim)), mask)
        return op.result(owners, summed(op, [op.first, values])[1] or weights.UNIT)
    places: list[Any] = []
    bys = []
    for index in indices:
        if index is None:
            places.append(slice(None))
        elif index.dtype in _MASKS:
            places += (found := _values(index).nonzero())
            bys.append(np.broadcast_to(op.owners(index), index.shape)[found])
        else:
            places.append(_values(index))
            bys.append(op.owners(index))
    dims = [dim for dim, place in enumerate(places) if not isinstance(place, slice)]
    by = functools.reduce(own.added, bys)
    if not op.trace(values) and (by == NOBODY).all():
        return op.moved(target)
    if dims != list(range(dims[0], dims[-1] + 1)):
        return op.lost(ndim)
    rank = len(np.broadcast_shapes(*(places[dim].shape for dim in dims)))
    after = ndim - 1 - dims[-1]
    by = own.widened(by, rank).reshape(own.widened(by, rank).shape + (1,) * after)
    new = own.multiplied(op.owners(values, dims[0] + rank + after), by)
    outer = [*new.shape[: dims[0]], *[1] * len(dims), *new.shape[new.ndim - after :]]
    shape = [op.first.shape[d] if d in dims else max(target.shape[d], outer[d]) for d in range(ndim)]
    overwrites = op.name in ("index_copy", "index_put", "_index_put_impl") and not op["accumulate"]
    return _after_write(
        op, own.compact(_scattered(op, shape, tuple(places), new, overwrites)), values, indices
    )

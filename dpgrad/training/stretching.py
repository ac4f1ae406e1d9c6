"""Finds out whether the collate function pads a record to the length of the others, and by how much.

Records that were padded beforehand, or to a fixed length, have their padding whoever else is drawn.
"""

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from dpgrad import trees
from dpgrad.mechanism.sampling import Padding
from dpgrad.training import row_order

Path = tuple[Any, ...]
_Sizes = dict[Path, dict[int, tuple[int, int]]]  # Each dimension's, alone and among the others.


class Measuring:
    """Gives a batch, its rows, and the shortest record's padding. For that it collates that record alone.

    `batches` gives the first two, and says whether some record has several rows.
    """

    def __init__(
        self, batches: Callable[[list[Any]], tuple[Any, int, bool]], collate: Callable[[list[Any]], Any]
    ) -> None:
        self._batches, self._collate = batches, collate
        self._may_pad = collate is not default_collate
        self._shapes: list[set[int]] | None = None  # The sizes of the last batch's tensors.
        self._stretches = False  # Whether they have changed, other than by the rows.
        self._padded = False  # Whether padding was ever found. Until then, it may crop instead.

    def __call__(self, items: list[Any]) -> tuple[Any, int, tuple[Padding, ...] | None]:
        if not self._may_pad or not isinstance(items, list):
            return *self._batches(items)[:2], ()
        sizes = [_size(item) for item in items]
        # The trials come first, because the real batch may be a buffer. Records of one size may be paths.
        tried = [min(sizes)] if min(sizes) < max(sizes) or (self._stretches and len(items) > 1) else []
        tried += [max(sizes)] if self._stretches and not self._padded and min(sizes) < max(sizes) else []
        trials = [_tensors(row_order.alone(self._collate, items[sizes.index(size)])) for size in tried]
        batch, rows, several = self._batches(items)
        tensors = _tensors(batch)
        shapes = [{*tensor.shape, rows} - {rows} for tensor in tensors.values()]
        changed = any(
            len(a) == len(b) and a != b for a, b in zip(shapes, self._shapes or shapes, strict=False)
        )
        self._shapes, self._stretches = shapes, self._stretches or changed
        if self._stretches and not all(trials):  # It fails on a record alone, so nothing shows why.
            return batch, rows, None
        found = [_paddings(_lined_up(alone, tensors, rows), tensors, rows, several) for alone in trials]
        self._padded |= any(found)
        return batch, rows, None if None in found else next(iter(found), ())


def _tensors(batch: Any) -> dict[Path, Tensor]:
    pairs = zip(trees.paths(batch), trees.leaves(batch), strict=True)
    found = ((path, tensor) for path, leaf in pairs for tensor in trees.tensors(leaf))
    return {path: tensor for path, tensor in found if tensor.layout == torch.strided and not tensor.is_nested}


def _size(item: Any) -> int:
    if isinstance(item, (Tensor, np.ndarray)):
        return int(np.prod(item.shape))
    if isinstance(item, (str, bytes)) or (
        isinstance(item, list) and item and isinstance(item[0], (int, float))
    ):
        return len(item)
    parts = trees.children(item)
    return 0 if parts is None else sum(map(_size, parts.values()))


def _lined_up(alone: dict[Path, Tensor], together: dict[Path, Tensor], rows: int) -> dict[Path, Tensor]:
    """A record's own tensors, under the batch's paths and with the batch's dimensions."""
    if len(alone) == len(together) and alone.keys() != together.keys():  # The keys may name the records.
        alone = dict(zip(together, alone.values(), strict=True))
    return {
        path: _unsqueezed(alone[path], many.shape, rows)
        for path, many in together.items()
        if path in alone and alone[path].ndim <= many.ndim
    }


def _unsqueezed(one: Tensor, shape: torch.Size, rows: int) -> Tensor:
    """Puts back the dimensions that `squeeze` takes from a batch of one, where they fit best."""

    def misfit(view: Tensor) -> tuple[bool, int]:
        pairs = list(zip(view.shape, shape, strict=True))
        return (1, rows) not in pairs, sum(own != full for own, full in pairs)

    lost = itertools.combinations(range(len(shape)), len(shape) - one.ndim)
    return min((functools.reduce(torch.unsqueeze, dims, one) for dims in lost), key=misfit)


def _paddings(
    alone: dict[Path, Tensor], together: dict[Path, Tensor], rows: int, several: bool
) -> tuple[Padding, ...] | None:
    """For each width, the row and side at which most tensors hold the record, beside one repeated value."""
    found: dict[tuple[int, int], dict[Padding, list[float]]] = {}
    sizes: _Sizes = {}
    for path, one in alone.items():
        many = together[path]
        dims = [dim for dim in range(one.ndim) if one.shape[dim] != many.shape[dim]]
        first = next((d for d in dims if many.shape[d] == rows and (several or one.shape[d] == 1)), None)
        if first is None:
            continue
        dims.remove(first)
        one = one.narrow(first, 0, 1)
        sizes[path] = {dim: (one.shape[dim], many.shape[dim]) for dim in range(one.ndim) if dim != first}
        for dim in dims:
            found.setdefault((one.shape[dim], many.shape[dim]), defaultdict(list))
        for padding, value in _candidates(one, many, first, dims):
            found[padding.width - padding.count, padding.width][padding].append(value)
    if not all(found.values()):
        return None
    best = (max(values.items(), key=lambda pair: len(pair[1])) for values in found.values())
    added = {path: many.shape for path, many in together.items() if path not in alone}
    return tuple(
        _placed(dataclasses.replace(one, values=tuple(values)), sizes, added) for one, values in best
    )


def _placed(padding: Padding, sizes: _Sizes, added: dict[Path, torch.Size]) -> Padding:
    """Another field may be as wide, or one less, while the record has another length in it.

    `added` are the tensors that a record alone has not, such as a mask that is only made for padding.
    """
    holders = {path for path, shape in added.items() if shape[padding.dim :][:1] == (padding.width,)}
    spared = set()
    for path, pairs in sizes.items():
        counts = [full - own for own, full in pairs.values() if padding.width - full in (0, 1)]
        if pairs.get(padding.dim) == (padding.width - padding.count, padding.width):
            holders.add(path)
        elif counts and padding.count not in counts:
            spared.add(path)
    return dataclasses.replace(padding, holders=frozenset(holders), spared=frozenset(spared))


def _candidates(one: Tensor, many: Tensor, first: int, dims: list[int]) -> Iterator[tuple[Padding, float]]:
    """`first` is the dimension of the rows, and `dims` are the others in which the two differ."""
    if not dims or not all(0 < one.shape[dim] < many.shape[dim] for dim in dims):
        return

    def by_row(tensor: Tensor) -> Tensor:
        return tensor.movedim(first, 0).flatten(1)

    for left in (False, True):
        own, dim = many, dims[0]
        for each in dims:
            own = own.narrow(each, many.shape[each] - one.shape[each] if left else 0, one.shape[each])
        rest = by_row(many.narrow(dim, 0 if left else one.shape[dim], many.shape[dim] - one.shape[dim]))
        fits_B = (
            by_row(own == one).all(1) & (rest == rest[:, :1]).all(1) & (by_row(one) != rest[:, :1]).any(1)
        )
        for row, dim in itertools.product(fits_B.nonzero()[:, 0].tolist(), dims):
            yield (
                Padding(row, many.shape[dim] - one.shape[dim], many.shape[dim], dim, left),
                rest[row, 0].item(),
            )

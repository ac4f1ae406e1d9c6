"""Finds out whether the collate function pads a record to the length of the others, and by how much.

Records that were padded beforehand, or to a fixed length, have their padding whoever else is drawn.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from dpgrad import trees
from dpgrad.mechanism.sampling import Padding
from dpgrad.training import placing, row_order

Path = tuple[Any, ...]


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
        sizes, count = [_size(item) for item in items], len(items)
        # The trials come first, because the real batch may be a buffer. Records of one size may be paths.
        tried = [min(sizes)] if min(sizes) < max(sizes) or (self._stretches and count > 1) else []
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
        found = [placing.paddings(alone, tensors, rows, count, several) for alone in trials]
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

"""Pads a batch after it was collated, so that the padding is last whatever the collate function does."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpgrad import trees

# Where a batch has its rows: along this dimension, nowhere, or as the layouts of its parts say.
_Layout = int | dict[Any, "_Layout"] | None


class _NoRows(Exception):
    """A part of the batch grows with the records, but has no one entry for each."""


class Collator:
    """Gives the batch and its number of rows. With `rows`, copies of the last row fill it up to that many."""

    def __init__(self, collate: Callable[[list[Any]], Any], rows: int | None) -> None:
        self._collate, self._rows = collate, rows
        self._layout: _Layout = None

    def __call__(self, items: list[Any]) -> tuple[Any, int]:
        if self._rows is None or len(items) == self._rows:
            return self._collate(items), len(items)
        spare = copy.copy(items[0])  # A collate function may take its items apart.
        batch, count = self._collate(items), len(items)
        for fresh in (self._layout is None, True):
            try:
                if fresh:
                    two, three = (self._collate([copy.copy(spare) for _ in range(n)]) for n in (2, 3))
                    self._layout = _layout_of(two, three)
                return _padded(batch, self._layout, count, self._rows), self._rows
            except _NoRows:
                self._layout = None
        warnings.warn(
            "pad_batches has no effect on these batches, because they do not hold one row for each record. "
            "Collate into tensors with a dimension for the records, or drop pad_batches.",
            stacklevel=2,
        )
        return batch, count


def _layout_of(two: Any, three: Any) -> _Layout:
    """From batches of two and of three copies of one record: what grows holds the rows."""
    if isinstance(two, (Tensor, np.ndarray)):
        sizes = list(zip(two.shape, three.shape, strict=False))
        if two.shape != three.shape and ((2, 3) not in sizes or two.ndim != three.ndim):
            raise _NoRows
        return sizes.index((2, 3)) if (2, 3) in sizes else None
    if type(two) in (list, tuple) and (len(two), len(three)) == (2, 3):
        return 0
    parts, others = trees.children(two), trees.children(three)
    if parts is None or others is None:
        if isinstance(two, (bool, float, str, bytes, type(None))) or (isinstance(two, int) and two == three):
            return None
        raise _NoRows
    if parts.keys() != others.keys():
        raise _NoRows
    return {key: _layout_of(part, others[key]) for key, part in parts.items()}


def _padded(batch: Any, layout: _Layout, count: int, rows: int) -> Any:
    if layout is None:
        return batch
    if isinstance(layout, dict):
        parts = trees.children(batch)
        if parts is None or parts.keys() != layout.keys():
            raise _NoRows
        return trees.changed(
            batch, {key: _padded(part, layout[key], count, rows) for key, part in parts.items()}
        )
    index = [*range(count), *[count - 1] * (rows - count)]
    if type(batch) in (list, tuple) and len(batch) == count:
        return type(batch)(batch[row] for row in index)
    if not isinstance(batch, (Tensor, np.ndarray)) or batch.shape[layout : layout + 1] != (count,):
        raise _NoRows
    if isinstance(batch, np.ndarray):
        return batch.take(index, layout)
    return batch.index_select(layout, torch.tensor(index, device=batch.device))

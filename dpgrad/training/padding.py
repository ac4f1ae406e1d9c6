"""Pads a batch after it was collated, so that the padding is last whatever the collate function does."""

import contextlib
import copy
import warnings
from collections.abc import Callable, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from dpgrad import trees

# Where a batch has its rows: along this dimension, nowhere, or as the layouts of its parts say.
_Layout = int | dict[Any, "_Layout"] | None
_COUNT = -1  # The layout of a number that says how many rows there are.


class _NoRows(Exception):
    """A part of the batch grows with the records, but has no one entry for each."""


class Collator:
    """Gives the batch and its number of rows. With `rows`, its rows are repeated in turn up to that many."""

    def __init__(self, collate: Callable[[list[Any]], Any], rows: int | None) -> None:
        self._collate, self._rows = collate, rows
        self._layout: _Layout = None

    def __call__(self, items: list[Any]) -> tuple[Any, int]:
        count = len(items)
        if self._rows is None or count == self._rows:
            return self._collate(items), count
        # The trial comes first, because a collate function may write each batch into the same buffer. It gets
        # copies, because it may take its items apart.
        if self._layout is None:
            with contextlib.suppress(_NoRows):
                two, three = (self._collate([copy.copy(items[0]) for _ in range(n)]) for n in (2, 3))
                self._layout = _layout_of(two, three)
        batch = self._collate(items)
        if self._layout is not None and _fits(batch, self._layout, count):
            return _padded(batch, self._layout, [row % count for row in range(self._rows)]), self._rows
        self._layout = None  # The next batch gets a trial of its own.
        warnings.warn(
            "pad_batches has no effect on these batches, because they do not hold one row for each record. "
            "Collate into tensors with a dimension for the records, or drop pad_batches.",
            stacklevel=2,
        )
        return batch, count


def _parts(node: Any) -> dict[Any, Any] | None:
    found = trees.children(node)
    own = found is None and not callable(node) and not isinstance(node, (Tensor, PackedSequence))
    return dict(vars(node)) if own and hasattr(node, "__dict__") else found


def _layout_of(two: Any, three: Any) -> _Layout:
    """From batches of two and of three copies of one record: what grows holds the rows."""
    if two is three:
        return None
    if isinstance(two, (Tensor, np.ndarray)):
        sizes = list(zip(two.shape, three.shape, strict=False))
        if two.shape != three.shape and ((2, 3) not in sizes or two.ndim != three.ndim):
            raise _NoRows
        return sizes.index((2, 3)) if (2, 3) in sizes else None
    if type(two) in (list, tuple) and (len(two), len(three)) == (2, 3):
        return 0
    if isinstance(two, (int, float, str, bytes, torch.device)):
        return _COUNT if (two, three) == (2, 3) else None
    parts, others = _parts(two), _parts(three)
    if parts is None or others is None or parts.keys() != others.keys():
        raise _NoRows
    layouts = {key: _layout_of(part, others[key]) for key, part in parts.items()}
    return layouts if any(layout is not None for layout in layouts.values()) else None


def _fits(batch: Any, layout: _Layout, count: int) -> bool:
    if isinstance(layout, dict):
        parts = _parts(batch) or {}
        return parts.keys() == layout.keys() and all(_fits(parts[key], layout[key], count) for key in parts)
    if layout is None or layout == _COUNT:
        return True
    if isinstance(batch, (Tensor, np.ndarray)):
        return batch.shape[layout : layout + 1] == (count,)
    return type(batch) in (list, tuple) and len(batch) == count


def _padded(batch: Any, layout: _Layout, index: list[int]) -> Any:
    if layout is None:
        return batch
    if layout == _COUNT:
        return len(index)
    if isinstance(layout, dict):
        new = {key: _padded(part, layout[key], index) for key, part in (_parts(batch) or {}).items()}
        if isinstance(batch, tuple):
            padded = tuple.__new__(type(batch), new.values())
            getattr(padded, "__dict__", {}).update(getattr(batch, "__dict__", {}))
            return padded
        for key, part in new.items():  # In place, because a class of the user's may not bear copying.
            if isinstance(batch, (list, MutableMapping)):
                batch[key] = part
            else:
                object.__setattr__(batch, key, part)
        return batch
    if isinstance(batch, Tensor):
        rows = torch.tensor(index, device=batch.device)
        if batch.layout in (torch.sparse_csr, torch.sparse_csc):
            return batch.to_sparse_coo().index_select(layout, rows).to_sparse(layout=batch.layout)
        return batch.index_select(layout, rows)
    return (
        batch.take(index, layout)
        if isinstance(batch, np.ndarray)
        else type(batch)(batch[row] for row in index)
    )

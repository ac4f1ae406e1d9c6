"""Finds out whether the collate function pads a record to the length of the others, and by how much.

Records that were padded beforehand, or to a fixed length, have their padding whoever else is drawn.
"""

import contextlib
import copy
import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from dpgrad import trees
from dpgrad.grad_sample.probe.repeatable import undisturbed
from dpgrad.mechanism.sampling import Padding


class Measuring:
    """Gives what `batches` gives, and the shortest record's padding. For that it collates it alone."""

    def __init__(
        self, batches: Callable[[list[Any]], tuple[Any, int]], collate: Callable[[list[Any]], Any]
    ) -> None:
        self._batches, self._collate = batches, collate
        self._may_pad = collate is not default_collate

    def __call__(self, items: list[Any]) -> tuple[Any, int, Padding | None]:
        sizes = [_size(item) for item in items] if self._may_pad else [0]
        alone = None
        if min(sizes) < max(sizes):  # The trial comes first, because the real batch may be a buffer.
            with contextlib.suppress(Exception), undisturbed(torch.device("cpu")):
                trial = self._collate([copy.deepcopy(items[sizes.index(min(sizes))])])
                alone = [tensor.clone() for tensor in trees.tensors(trial)]
        batch, rows = self._batches(items)
        return batch, rows, None if alone is None else _padding(alone, trees.tensors(batch), rows)


def _size(item: Any) -> int:
    if isinstance(item, (Tensor, np.ndarray)):
        return int(np.prod(item.shape))
    if isinstance(item, (str, bytes)) or (
        isinstance(item, list) and item and isinstance(item[0], (int, float))
    ):
        return len(item)
    parts = trees.children(item)
    return 0 if parts is None else sum(map(_size, parts.values()))


def _padding(alone: list[Tensor], together: list[Tensor], rows: int) -> Padding | None:
    """The row and the side at which most tensors hold the record, beside one repeated value."""
    values: dict[Padding, list[float]] = defaultdict(list)
    for one, many in zip(alone, together, strict=False):
        if one.ndim == many.ndim and many.layout == torch.strided:
            for padding, value in _candidates(one, many, rows):
                values[padding].append(value)
    best = max(values, key=lambda padding: len(values[padding]), default=None)
    return best and dataclasses.replace(best, values=tuple(values[best]))


def _candidates(one: Tensor, many: Tensor, rows: int) -> Iterator[tuple[Padding, float]]:
    differing = [dim for dim in range(one.ndim) if one.shape[dim] != many.shape[dim]]
    for first, dim in itertools.permutations(differing) if len(differing) == 2 else ():
        length, width = one.shape[dim], many.shape[dim]
        if (one.shape[first], many.shape[first]) != (1, rows) or not 0 < length < width:
            continue
        for left in (False, True):
            same = many.narrow(dim, width - length if left else 0, length) == one
            rest = many.narrow(dim, 0 if left else length, width - length).movedim(first, 0).reshape(rows, -1)
            fits_B = same.movedim(first, 0).reshape(rows, -1).all(1) & (rest == rest[:, :1]).all(1)
            fits_B &= (one.select(dim, 0 if left else -1).reshape(1, -1) != rest[:, :1]).any(1)
            for row in fits_B.nonzero()[:, 0].tolist():
                yield Padding(row, width - length, width, dim, left), rest[row, 0].item()

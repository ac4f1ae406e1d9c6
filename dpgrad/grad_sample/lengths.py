"""Padding to the length of a batch's longest record, and taking it off again.

The other records decide how much of it a record gets, so it must not change that record's gradient.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpgrad import trees
from dpgrad.mechanism.sampling import Padding


class Trimmed(NamedTuple):
    """By path: the dimension along which each output shrank without the padding, and by how much."""

    padding: Padding
    dims: dict[tuple[Any, ...], tuple[int, int]]


def without(padding: Padding, arguments: Any, rows_dim: int) -> Iterator[Any]:
    """The padded record's arguments without its padding, in the ways that might be meant, likeliest first.

    A tensor may be as wide by chance, as a translation's labels may. So those go first that hold the padding.
    """
    for everything in (False, True):
        shorter = trees.with_tensors(functools.partial(_cut, padding, rows_dim, everything), arguments)
        if shorter is not arguments:
            yield shorter


def _cut(padding: Padding, rows_dim: int, everything: bool, tensor: Tensor) -> Tensor:
    dims = [dim for dim in range(tensor.ndim) if dim != rows_dim or (tensor.ndim == 1 and everything)]
    exact = [dim for dim in dims if tensor.shape[dim] == padding.width]
    found = exact or [dim for dim in dims if tensor.shape[dim] == padding.width - 1]  # Shifted, to predict.
    count = padding.count - (not exact and not padding.left)
    if (
        tensor.is_floating_point() and tensor.ndim < 4
    ):  # Otherwise it may be a mask, with the positions twice.
        found = [padding.dim] if padding.dim in found else found[:1]
    for dim in found if count else ():
        size = tensor.shape[dim] - count
        cut = tensor.narrow(dim, 0 if padding.left else size, count).unique()
        if everything or (len(cut) == 1 and (cut.dtype == torch.bool or cut.item() in padding.values)):
            tensor = tensor.narrow(dim, count if padding.left else 0, size).contiguous()
    return tensor


def by_mask(batch: Any) -> list[Padding]:
    """Each row's padding, the most first, if the batch has a mask of attention that one row fills."""
    for path, leaf in zip(trees.paths(batch), trees.leaves(batch), strict=True):
        if isinstance(leaf, Tensor) and leaf.ndim == 2 and path[-1:] in (("attention_mask",), ("mask",)):
            kept_BT, wide = leaf != 0, [t for t in trees.tensors(batch) if t.shape[:2] == leaf.shape]
            lengths, width = kept_BT.sum(1).tolist(), leaf.shape[1]
            rows = {length: row for row, length in enumerate(lengths) if 0 < length < width == max(lengths)}
            found = (_of_row(rows[length], length, kept_BT, wide) for length in sorted(rows))
            return [padding for padding in found if padding is not None]
    return []


def _of_row(row: int, length: int, kept_BT: Tensor, wide: list[Tensor]) -> Padding | None:
    kept, width = kept_BT[row], kept_BT.shape[1]
    left = not bool(kept[0])
    if not (kept[width - length :] if left else kept[:length]).all():
        return None
    fillers = (tensor[row][~kept].unique().tolist() for tensor in wide)
    return Padding(row, width - length, width, 1, left, tuple(one[0] for one in fillers if len(one) == 1))

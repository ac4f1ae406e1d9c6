"""Padding to the length of a batch's longest record, and taking it off again.

The other records decide how much of it a record gets, so it must not change that record's gradient.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpgrad import trees
from dpgrad.mechanism.sampling import Padding


class Trimmed(NamedTuple):
    """What a record's run without its padding has shown."""

    padding: Padding
    # By path: the dimension along which each output shrank, and by how much.
    dims: dict[tuple[Any, ...], tuple[int, int]]
    unproven: str | None = None  # Why the run proves nothing.


def without(padding: Padding, arguments: Any, rows_dim: int, *, seen: bool = False) -> Iterator[Any]:
    """The padded record's arguments without its padding, in the ways that might be meant, likeliest first.

    A tensor may be as wide by chance, as a translation's labels may. So those go first that hold the padding.
    `seen` says that some argument is known to.
    """
    yield from _ways(padding, arguments, rows_dim, seen)
    # A mask that the loop made from another field's lengths may be padded just as far in this record.
    for path, leaf in zip(trees.paths(arguments), trees.leaves(arguments), strict=True):
        if padding.spared and path not in padding.spared and getattr(leaf, "dtype", None) is torch.bool:
            yield from _ways(replace(padding, spared=padding.spared | {path}), arguments, rows_dim, seen)


def _ways(padding: Padding, arguments: Any, rows_dim: int, seen: bool) -> Iterator[Any]:
    tests: list[Callable[[Tensor], bool]] = [
        lambda values: len(values) == 1 and (values.dtype == torch.bool or values.item() in padding.values),
        lambda values: len(values) == 1,  # The loop may have transformed it.
        lambda _: True,  # Position ids run on.
    ]
    found, leaves = seen, list(zip(trees.paths(arguments), trees.leaves(arguments), strict=True))
    for number, holds_padding in enumerate(tests):
        cut = functools.partial(_cut, padding, rows_dim, holds_padding)
        parts = (leaf if path in padding.spared else trees.with_tensors(cut, leaf) for path, leaf in leaves)
        shorter = trees.rebuilt(arguments, parts)
        if shorter is not arguments and (found or number == 0 or (number == 1 and padding.count > 1)):
            found = True
            yield shorter


def _cut(padding: Padding, rows_dim: int, holds_padding: Callable[[Tensor], bool], tensor: Tensor) -> Tensor:
    dims = [dim for dim in range(tensor.ndim) if dim != rows_dim or (tensor.ndim == 1 and len(tensor) > 2)]
    exact = [dim for dim in dims if tensor.shape[dim] == padding.width]
    found = exact or [dim for dim in dims if tensor.shape[dim] == padding.width - 1]  # Shifted, to predict.
    count = padding.count - (not exact and not padding.left)
    # Features may be as many as the positions. A mask has the positions twice.
    if tensor.is_floating_point() and not (tensor.ndim == 4 and tensor.shape[1] == 1 and padding.dim == 1):
        found = [padding.dim] if padding.dim in found else found[:1]
    for dim in found if count else ():
        size = tensor.shape[dim] - count
        if padding.spared and tensor.dtype == torch.bool and (span := padding.count + 1) <= tensor.shape[dim]:
            further = tensor.narrow(dim, 0 if padding.left else -span, span)
            if len(further.unique()) == 1:  # Another field's mask, which the loop made from its lengths.
                continue
        if size > 0 and holds_padding(tensor.narrow(dim, 0 if padding.left else size, count).unique()):
            tensor = tensor.narrow(dim, count if padding.left else 0, size).contiguous()
    return tensor


def _named(batch: Any) -> dict[str, Tensor]:
    pairs = zip(trees.paths(batch), trees.leaves(batch), strict=True)
    return {str(path[-1]): leaf for path, leaf in pairs if path and isinstance(leaf, Tensor)}


def mask_in(batch: Any) -> Tensor | None:
    named = _named(batch)
    mask = named.get("attention_mask", named.get("mask"))
    return mask if mask is not None and mask.ndim == 2 else None


def by_mask(batch: Any) -> list[Padding]:
    """Each row's padding, the most first, if the batch has a mask of attention that one row fills."""
    named, mask = _named(batch), mask_in(batch)
    if mask is None:
        return []
    kept_BT, width = mask != 0, mask.shape[1]
    # Labels may be another text's, and as wide by chance.
    wide = (tensor for name, tensor in named.items() if tensor.shape[:2] == mask.shape and name != "labels")
    fillers = (tensor[~kept_BT].unique().tolist() for tensor in wide)
    values, lengths = (-100, *(one[0] for one in fillers if len(one) == 1)), kept_BT.sum(1).tolist()
    rows = {length: row for row, length in enumerate(lengths) if 0 < length < width == max(lengths)}
    found = []
    for length, row in sorted(rows.items()):
        left = not bool(kept_BT[row, 0])
        if (kept_BT[row, width - length :] if left else kept_BT[row, :length]).all():
            found.append(Padding(row, width - length, width, 1, left, values))
    return found

"""Whose each entry of a tensor is: an array of codes that broadcasts to the tensor's shape.

A code of 0 or more says that the entry depends on one record of the microbatch alone. It is twice that
record's number, plus 1 at a position that only pads it to the length of another. This package calls a record
a row, also where the loop has made several rows of it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Owners = NDArray[np.int32]

NOBODY = -1  # A constant.
TOTAL = -2  # A sum of terms that each depend on one row. Its gradient is still the records' own.
LOST = -3
COUPLED = -4  # Any other function of several rows.

_HIGH = np.int32(np.iinfo(np.int32).max)


def everywhere(code: int, ndim: int) -> Owners:
    return np.full((1,) * ndim, code, np.int32)


def along(order: Sequence[int], shape: Sequence[int], dim: int, *, time_first: bool = False) -> Owners:
    """For a tensor with these rows along `dim`. Each row's entries are adjacent, unless `time_first`."""
    codes, each = 2 * np.asarray(order, np.int32), shape[dim] // len(order)
    codes = np.tile(codes, each) if time_first else np.repeat(codes, each)
    return codes.reshape([-1 if place == dim else 1 for place in range(len(shape))])


def padded(
    owners: Owners,
    shape: Sequence[int],
    rows_dim: int,
    row: int,
    rows: int,
    dim: int,
    count: int,
    *,
    left: bool,
) -> Owners:
    """With `count` positions along `dim` as padding, in one of the `rows`. It may be their own dimension."""
    each, index = shape[rows_dim] // rows, [slice(None)] * len(shape)
    start, stop = (row * each, (row + 1) * each) if dim == rows_dim else (0, shape[dim])
    index[rows_dim] = slice(row * each, (row + 1) * each)
    index[dim] = slice(start, start + count) if left else slice(stop - count, stop)
    owners = spread(owners, shape, [dim]).copy()
    owners[tuple(index)] |= 1
    return owners


def packed(order: NDArray[Any], sorted_indices: Any, batch_sizes: Any, ndim: int) -> Owners:
    """For the data of a `PackedSequence` whose sequences have these records."""
    rows = order if sorted_indices is None else order[sorted_indices.tolist()]
    codes = 2 * np.concatenate([rows[:count] for count in batch_sizes.tolist()]).astype(np.int32)
    return codes.reshape(-1, *[1] * (ndim - 1))


def padded_dims(owners: Owners) -> list[int]:
    """Those along which a record has both positions of its own and padding."""
    real, padding = (owners >= 0) & (owners & 1 == 0), (owners >= 0) & (owners & 1 == 1)
    return [
        dim
        for dim, size in enumerate(owners.shape)
        if size > 1
        and (real.any(dim) & padding.any(dim) & (folded(owners, [dim], linear=True).squeeze(dim) >= 0)).any()
    ]


def is_padding(owners: Owners) -> NDArray[np.bool_]:
    return (owners > 0) & (owners & 1 == 1)


def mixes_padding(owners: Owners, dims: Sequence[int]) -> bool:
    """Whether padding meets other entries along `dims`."""
    padding = is_padding(owners)
    return bool(padding.any() and (padding.any(tuple(dims)) & ~padding.all(tuple(dims))).any())


def widened(owners: Owners, ndim: int) -> Owners:
    """With dimensions added in front, as broadcasting adds them."""
    return owners if owners.ndim == ndim else owners.reshape((1,) * (ndim - owners.ndim) + owners.shape)


def spread(owners: Owners, shape: Sequence[int], dims: Sequence[int]) -> Owners:
    """With the tensor's full size along `dims`."""
    return np.broadcast_to(owners, [shape[d] if d in dims else size for d, size in enumerate(owners.shape)])


def compact(owners: Owners) -> Owners:
    for dim, size in enumerate(owners.shape):
        if size > 1 and ((first := owners.take([0], dim)) == owners).all():
            owners = first
    return owners


def bent(owners: Owners) -> Owners:
    """After a function that is not linear."""
    return np.where(owners == TOTAL, np.int32(COUPLED), owners)


def folded(owners: Owners, dims: Sequence[int], *, linear: bool) -> Owners:
    """After the entries along `dims` have met. Those dimensions are kept, with size 1."""
    axes = tuple(dim for dim in dims if owners.shape[dim] != 1)
    if not axes:
        return owners if linear else bent(owners)
    low = np.where(owners == NOBODY, _HIGH, owners).min(axes, keepdims=True, initial=_HIGH)
    high = owners.max(axes, keepdims=True, initial=NOBODY)
    codes = np.where(low == _HIGH, NOBODY, np.where((low < 0) | (low >> 1 == high >> 1), low, TOTAL))
    return codes.astype(np.int32) if linear else bent(codes.astype(np.int32))


def added(first: Owners, second: Owners) -> Owners:
    if first is second:
        return first
    low, high = np.minimum(first, second), np.maximum(first, second)
    met = np.where(low < NOBODY, low, np.where((low == NOBODY) | (low >> 1 == high >> 1), high, TOTAL))
    return met.astype(np.int32)


def multiplied(first: Owners, second: Owners) -> Owners:
    """A constant factor keeps a total linear."""
    met = added(first, second)
    return np.where((first == NOBODY) | (second == NOBODY), met, bent(met))


def rows_in(owners: Owners) -> NDArray[np.int32]:
    """The rows that own an entry."""
    return np.unique(owners[owners >= 0] >> 1)


def shares(owners: Owners) -> tuple[int, ...]:
    """The rows' numbers of entries, in their lowest terms."""
    counts = np.bincount(owners[owners >= 0] >> 1)
    return tuple((counts // max(np.gcd.reduce(counts), 1)).tolist())


def reshaped(owners: Owners, old: Sequence[int], new: Sequence[int]) -> Owners:
    """After a tensor's entries were regrouped in order, from the shape `old` to `new`."""
    if owners.size == 1:
        return owners.reshape((1,) * len(new))
    if 0 in old:
        return everywhere(NOBODY, len(new))
    full, result, i, j = list(owners.shape), [1] * len(new), 0, 0
    while i < len(old) and j < len(new):  # Each turn takes the fewest dimensions of equal size on both sides.
        first, start, left, right = i, j, old[i], new[j]
        i, j = i + 1, j + 1
        while left != right:
            if left < right:
                left, i = left * old[i], i + 1
            else:
                right, j = right * new[j], j + 1
        varying = [dim for dim in range(first, i) if owners.shape[dim] > 1]
        if varying:
            full[first:i], result[start:j] = old[first:i], new[start:j]
    regrouped = np.broadcast_to(owners, full).reshape(result)
    return compact(regrouped) if len(new) > len(old) else regrouped

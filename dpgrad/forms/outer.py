"""Gradients that are sums of outer products, measured without being built (the ghost norm)."""

import contextlib
import contextvars
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dpgrad.forms.base import DenseForm, Form, Weights
from dpgrad.forms.products import lengths, on_tensor_cores, product, wide, widen

# No Gram temporary is larger than [B, _TILE, _TILE].
_TILE = 512

_last_gram: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("last_gram", default=None)


@contextlib.contextmanager
def shared_grams(cache: list[Any]) -> Iterator[None]:
    """Let consecutive forms with one right factor (q, k and v; gate and up) share its Gram matrix."""
    token = _last_gram.set(cache)
    try:
        yield
    finally:
        _last_gram.reset(token)


class OuterForm(Form):
    """Record b's gradient is the sum over t of the outer product of `left[b, t]` and `right[b, t]`.

    `left` is `[B, ..., P]` and `right` is `[B, ..., D]`, with the same dimensions between. The
    parameter is `[P, D]`, or any `shape` with that many elements.
    """

    def __init__(self, left: Tensor, right: Tensor, shape: Sequence[int] | None = None) -> None:
        if left.ndim < 2 or left.shape[:-1] != right.shape[:-1]:
            raise ValueError(
                f"OuterForm needs factors [B, ..., P] and [B, ..., D], but got {list(left.shape)} and "
                f"{list(right.shape)}."
            )
        self._left, self._right = positions(left), positions(right)
        self._shape = tuple(shape or (left.shape[-1], right.shape[-1]))

    def dense(self) -> Tensor:
        return product(self._left.mT, self._right).view(len(self._left), *self._shape)

    def _measure(self) -> tuple[Tensor, Tensor]:
        count = self._left.shape[1]
        if count <= 1:
            norms_B = (lengths(self._left) * lengths(self._right)).sum(1)
            return norms_B.square(), norms_B
        left = self._left if on_tensor_cores(self._left, self._left) else widen(self._left)
        right_blocks = self._right_blocks()
        squares_B = magnitudes_B = torch.zeros((), dtype=wide(left.dtype), device=left.device)
        for (terms_BTS, on_diagonal), (right_BTS, _) in zip(_gram_blocks(left), right_blocks, strict=True):
            terms_BTS.mul_(right_BTS)
            squares_B = squares_B + 2 * terms_BTS.sum((1, 2))  # The blocks above the diagonal mirror these.
            if on_diagonal:
                own_BTT = terms_BTS[:, :, -terms_BTS.shape[1] :]
                squares_B = squares_B - own_BTT.sum((1, 2))
                magnitudes_B = magnitudes_B + own_BTT.diagonal(dim1=1, dim2=2).sqrt().sum(1)
        return squares_B, magnitudes_B

    def _right_blocks(self) -> Iterable[tuple[Tensor, bool]]:
        right, cache = self._right, _last_gram.get()
        blocks = _gram_blocks(right if on_tensor_cores(right, right) else widen(right))
        if cache is None or right.shape[1] > _TILE:
            return blocks
        if not (cache and _same(cache[0], right)):
            cache[:] = right, list(blocks)
        return cache[1]

    def _add_to(self, out: Tensor, weights: Weights, *, overwrite: bool) -> None:
        left, right = self._left, self._right
        out_PD = out.view(left.shape[2], right.shape[2])
        if left.shape[2] > right.shape[2]:  # Scale the smaller factor.
            left, right, out_PD = right, left, out_PD.T
        scaled_PN, other_ND = weights.times(left).flatten(0, 1).T, weights.cleaned(right).flatten(0, 1)
        if on_tensor_cores(left, right):
            # Rounding the scaled factor to bfloat16 would release another gradient than was measured.
            high_PN = scaled_PN.bfloat16()
            total_PD = product(high_PN[None], other_ND[None])[0]
            total_PD += product((scaled_PN - high_PN).bfloat16()[None], other_ND[None])[0]
            (out_PD.copy_ if overwrite else out_PD.add_)(total_PD)
        else:
            out_PD.addmm_(scaled_PN.to(out.dtype), other_ND.to(out.dtype), beta=0 if overwrite else 1)

    def _grouped(self, size: int) -> Form:
        left, right = (factor.unflatten(0, (-1, size)) for factor in self._held())
        return OuterForm(left, right, self._shape)

    def _cheapest(self) -> Form:
        _, count, rows = self._left.shape
        columns = self._right.shape[2]
        return DenseForm(self.dense()) if dense_is_cheaper(count, rows, columns) else self

    def _held(self) -> tuple[Tensor, ...]:
        return self._left, self._right


def dense_is_cheaper(count: int, rows: int, columns: int) -> bool:
    """Whether to build a `[rows, columns]` gradient from `count` positions, or keep the factors.

    Building it takes the place of the weighted sum's product, so it costs only its bytes: about as much
    time for each value as 256 multiplications in a Gram matrix. The smaller form is taken, unless the Gram
    matrices would cost more time, and the dense form is at most a quarter larger.
    """
    return count * (rows + columns) * min(max(count / 256, 1), 1.25) > rows * columns


def positions(tensor: Tensor) -> Tensor:
    """`[B, ..., D]` as `[B, T, D]`."""
    return tensor[:, None] if tensor.ndim == 2 else tensor.flatten(1, -2)


def _same(first: Tensor, second: Tensor) -> bool:
    places = [(t.storage_offset(), t.shape, t.stride(), t.dtype) for t in (first, second)]
    return first.untyped_storage() is second.untyped_storage() and places[0] == places[1]


def _gram_blocks(factor_BTD: Tensor) -> Iterator[tuple[Tensor, bool]]:
    """Blocks that cover the lower half of the Gram matrices, and whether each ends on the diagonal."""
    count = factor_BTD.shape[1]
    # Narrow strips skip more of the upper half, but keep neither an accelerator nor the cache busy.
    strips = min(count // 32, 4) if factor_BTD.is_cpu else 1
    height = min(-(-count // (8 * max(strips, 1))) * 8, _TILE)
    for start in range(0, count, height):
        stop = min(start + height, count)
        for end in range(stop, 0, -_TILE):
            yield product(factor_BTD[:, start:stop], factor_BTD[:, max(end - _TILE, 0) : end].mT), end == stop

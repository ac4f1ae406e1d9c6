"""Gradients that are sums of outer products, measured without being built (the ghost norm)."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from dpgrad.forms.base import DenseForm, Form, Weights
from dpgrad.forms.products import lengths, on_tensor_cores, product, widen

# No Gram temporary is larger than [B, _TILE, _TILE].
_TILE = 512

_last_gram: contextvars.ContextVar[list[Tensor] | None] = contextvars.ContextVar("last_gram", default=None)


@contextlib.contextmanager
def shared_grams(cache: list[Tensor]) -> Iterator[None]:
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
        if count <= _TILE:
            return _totals(_gram(self._left).mul_(self._right_gram()))
        tiles = list(zip(self._left.split(_TILE, 1), self._right.split(_TILE, 1), strict=True))
        squares, magnitudes = [], []
        for index, (left, right) in enumerate(tiles):
            square_B, magnitude_B = _totals(_gram(left).mul_(_gram(right)))
            for other_left, other_right in tiles[:index]:  # The blocks above the diagonal mirror these.
                block_BTS = product(left, other_left.mT).mul_(product(right, other_right.mT))
                square_B = square_B + 2 * block_BTS.sum((1, 2))
            squares.append(square_B)
            magnitudes.append(magnitude_B)
        return torch.stack(squares).sum(0), torch.stack(magnitudes).sum(0)

    def _right_gram(self) -> Tensor:
        cache = _last_gram.get()
        if cache is None:
            return _gram(self._right)
        if not (cache and cache[0] is self._right):
            cache[:] = self._right, _gram(self._right)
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
    """Whether to build a `[rows, columns]` gradient from `count` positions, or keep the factors."""
    return count * (rows + columns) > rows * columns


def positions(tensor: Tensor) -> Tensor:
    """`[B, ..., D]` as `[B, T, D]`."""
    return tensor[:, None] if tensor.ndim == 2 else tensor.flatten(1, -2)


def _gram(factor_BTD: Tensor) -> Tensor:
    if not on_tensor_cores(factor_BTD, factor_BTD):
        factor_BTD = widen(factor_BTD)
    return product(factor_BTD, factor_BTD.mT)


def _totals(terms_BTT: Tensor) -> tuple[Tensor, Tensor]:
    return terms_BTT.sum((1, 2)), terms_BTT.diagonal(dim1=1, dim2=2).sqrt().sum(1)

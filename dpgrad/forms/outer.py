"""Gradients that are sums of outer products, measured without being built (the ghost norm)."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dpgrad.forms import ghost
from dpgrad.forms.base import (
    EVERY_ROW,
    BuiltForm,
    DenseForm,
    Form,
    Term,
    dense_forms,
    in_runs,
    sketched,
    twins,
)
from dpgrad.forms.products import ROUNDING, is_aligned, lengths, on_tensor_cores, signs, underflow_losses
from dpgrad.forms.sums import Tensors, Weights, add_outer, built, built_thin
from dpgrad.kernels import on_gpu


class OuterForm(Form):
    """Record b's gradient is the sum over t of the outer product of `left[b, t]` and `right[b, t]`.

    Args:
        left: `[B, ..., P]`.
        right: `[B, ..., D]`, with the same dimensions between.
        shape: The parameter's, if it is not `[P, D]`. It must have as many elements.
    """

    _meets_rows = True

    def __init__(self, left: Tensor, right: Tensor, shape: Sequence[int] | None = None) -> None:
        left_shape, right_shape = tuple(left.shape), tuple(right.shape)
        if len(left_shape) < 2 or left_shape[:-1] != right_shape[:-1]:
            raise ValueError(
                f"OuterForm needs factors [B, ..., P] and [B, ..., D], but got {list(left.shape)} and "
                f"{list(right.shape)}."
            )
        self._left, self._right = positions(left), positions(right)
        self.shape = tuple(shape or (left_shape[-1], right_shape[-1]))

    @functools.cached_property
    def _group(self) -> Any:  # type: ignore[override]
        left, right = self._left, self._right
        if not (on_gpu(left) and is_aligned(left) and is_aligned(right)):
            return None  # Unaligned factors are copied for the kernels, and so go one at a time.
        sizes = *left.shape, *right.shape, *left.stride(), *right.stride()
        return *sizes, left.dtype, right.dtype, left.device

    def dense(self) -> Tensor:
        return self._built().dense()

    def _built(self) -> DenseForm:
        values, lengths_BK = built(self._left, self._right)
        if values.shape[1:] != self.shape:
            values = values.view(len(values), *self.shape)
        return DenseForm(values) if lengths_BK is None else BuiltForm(values, lengths_BK)

    def _measure(self) -> tuple[Tensor, Tensor]:
        squares_1B, magnitudes_1B = self._measure_all([self])
        return squares_1B[0], magnitudes_1B[0]

    def _measure_all(self, forms: Sequence["OuterForm"]) -> tuple[Tensor, Tensor]:
        if self._left.shape[1] > 1:
            return ghost.ghost_norms([form._left for form in forms], [form._right for form in forms])
        own_2LBT = torch.stack([torch.stack([lengths(f) for f in form._held()]) for form in forms], 1)
        norms_LB, widest = own_2LBT.prod(0).sum(2), max(self._left.shape[2], self._right.shape[2])
        losses_LB = underflow_losses(own_2LBT.sum((0, 3)), widest, norms_LB.dtype)
        return norms_LB.square(), (norms_LB.square() + losses_LB / ROUNDING).sqrt()

    def _add_to(self, out: Tensor, weights: Weights, *, overwrite: bool) -> None:
        self._add_all([Term(self, out, weights, overwrite)])

    def _add_all(self, terms: Sequence[Term]) -> None:
        forms, outs, weights, (overwrite, *_) = zip(*terms, strict=True)
        add_outer(outs, [form._left for form in forms], [form._right for form in forms], weights, overwrite)

    def _grouped(self, size: int, rows: slice | Tensor = EVERY_ROW) -> Form:
        left, right = (in_runs(factor, size, rows) for factor in self._held())
        return OuterForm(left, right, self.shape)

    def _cheapest(self) -> Form:
        return self._built() if self._is_dearer() else self

    def _is_dearer(self) -> bool:
        (_, count, rows), columns = self._left.shape, self._right.shape[2]
        return dense_is_cheaper(count, rows, columns, tensor_cores=on_tensor_cores(self._left, self._right))

    def _sketch(self) -> Tensor:
        return sketched(self._left @ signs(self._left.shape[2], self._left, 0), self._right)

    def _held(self) -> tuple[Tensor, Tensor]:
        return self._left, self._right


def outer_forms(lefts: Tensors, rights: Tensors) -> list[Form]:
    """The cheapest forms of L layers, whose factors have equal layouts."""
    if lefts[0].ndim != 3:
        lefts, rights = ([positions(factor) for factor in side] for side in (lefts, rights))
    first = OuterForm(lefts[0], rights[0])
    if not first._is_dearer():
        return twins(
            first, [{"_left": left, "_right": right} for left, right in zip(lefts, rights, strict=True)]
        )
    if (values_LBPD := built_thin(lefts, rights)) is not None:
        return dense_forms(values_LBPD)
    return [OuterForm(left, right)._built() for left, right in zip(lefts, rights, strict=True)]


def dense_is_cheaper(count: int, rows: int, columns: int, *, tensor_cores: bool = False) -> bool:
    """Whether to build a `[rows, columns]` gradient from `count` positions, or keep the factors.

    Building it takes the place of the weighted sum's product, so it costs only its bytes: about as much
    time for each value as 256 multiplications in a Gram matrix, or 1,200 on tensor cores, where the factors
    also take half the bytes. The smaller form is taken, unless the Gram matrices would cost more time, and
    the dense form has at most a quarter more values.
    """
    speed, size = (1200, 0.5) if tensor_cores else (256, 1)
    return count * (rows + columns) * min(max(count / speed, size), 1.25) > rows * columns


def positions(tensor: Tensor) -> Tensor:
    """`[B, ..., D]` as `[B, T, D]`."""
    dims = tensor.ndim
    return tensor if dims == 3 else tensor[:, None] if dims == 2 else tensor.flatten(1, -2)

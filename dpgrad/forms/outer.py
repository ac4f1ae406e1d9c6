"""Gradients that are sums of outer products, measured without being built (the ghost norm)."""

from collections.abc import Sequence

from torch import Tensor

from dpgrad.forms import ghost
from dpgrad.forms.base import BuiltForm, DenseForm, Form
from dpgrad.forms.products import is_aligned, lengths, on_tensor_cores
from dpgrad.forms.sums import Weights, add_outer, built, suits_kernels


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
        return self._built().dense()

    def _built(self) -> DenseForm:
        values_BPD, squares_B = built(self._left, self._right)
        values = values_BPD.view(len(values_BPD), *self._shape)
        return DenseForm(values) if squares_B is None else BuiltForm(values, squares_B)

    def _measure(self) -> tuple[Tensor, Tensor]:
        left, right = self._held()
        if left.shape[1] <= 1:
            norms_B = (lengths(left) * lengths(right)).sum(1)
            return norms_B.square(), norms_B
        found = ghost.GHOST_NORMS.attempt(left, [(left, right)]) if suits_kernels(left, right) else None
        return ghost.measured(left, right) if found is None else found[0]

    def _launch_group(self) -> object:
        factors = self._held()  # Unaligned ones would be copied, and so are measured one at a time.
        if suits_kernels(*factors) and all(map(is_aligned, factors)) and ghost.GHOST_NORMS.serves(*factors):
            return tuple((factor.shape, factor.stride(), factor.device) for factor in factors)
        return None

    def _add_to(self, out: Tensor, weights: Weights, *, overwrite: bool) -> None:
        add_outer(out.view(self._left.shape[2], self._right.shape[2]), *self._held(), weights, overwrite)

    def _grouped(self, size: int) -> Form:
        left, right = (factor.unflatten(0, (-1, size)) for factor in self._held())
        return OuterForm(left, right, self._shape)

    def _cheapest(self) -> Form:
        _, count, rows = self._left.shape
        columns = self._right.shape[2]
        cheaper = dense_is_cheaper(count, rows, columns, tensor_cores=on_tensor_cores(*self._held()))
        return self._built() if cheaper else self

    def _held(self) -> tuple[Tensor, Tensor]:
        return self._left, self._right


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
    return tensor[:, None] if tensor.ndim == 2 else tensor.flatten(1, -2)

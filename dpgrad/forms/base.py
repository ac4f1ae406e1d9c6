"""What every form can do, and the form that is not factored at all."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from dpgrad.forms.products import lengths, widen


class Weights(NamedTuple):
    """One factor per record. Unless `finite` is set, records of weight 0 may hold NaN or inf."""

    values_B: Tensor
    finite: bool = False

    def cleaned(self, tensor: Tensor) -> Tensor:
        return tensor if self.finite else tensor.nan_to_num(0.0, 0.0, 0.0)

    def times(self, tensor_BTD: Tensor) -> Tensor:
        return self.cleaned(tensor_BTD * self.values_B[:, None, None])


class Form(ABC):
    """The gradients of B records for one parameter."""

    _measured: tuple[Tensor, Tensor] | None = None

    @abstractmethod
    def dense(self) -> Tensor:
        """The gradients as one tensor `[B, *shape]`."""

    def squared_norms(self) -> Tensor:
        """Each record's squared Euclidean norm, `[B]`."""
        return self._measures()[0]

    def _measures(self) -> tuple[Tensor, Tensor]:
        if self._measured is None:
            self._measured = self._measure()
        return self._measured

    def _measure(self) -> tuple[Tensor, Tensor]:
        """The squared norms, and the norms that the records would have if no terms cancelled."""
        flat_BN = _flat(self.dense())
        # Blocks keep the float32 sum of millions of squares accurate.
        block = 4096 if flat_BN.shape[1] % 4096 == 0 else 64 if flat_BN.shape[1] % 64 == 0 else 1
        parts = lengths(flat_BN.unflatten(1, (-1, block))) if block > 1 else flat_BN
        squares_B = parts.square().sum(1)
        return squares_B, squares_B.sqrt()

    def _inner(self, other: "Form") -> Tensor:
        """Each record's inner product with its gradient in `other`."""
        return (_flat(self.dense()) * _flat(other.dense())).sum(1)

    def _add_to(self, out: Tensor, weights: Weights, *, overwrite: bool) -> None:
        """Add the weighted sum over records to the contiguous `out`, or write it there."""
        flat_BN = weights.cleaned(_flat(self.dense())).to(out.dtype)
        out.view(1, -1).addmm_(weights.values_B.to(out.dtype)[None], flat_BN, beta=0 if overwrite else 1)

    def _grouped(self, size: int) -> "Form":
        """The form in which each run of `size` rows is one record."""
        return DenseForm(self.dense().unflatten(0, (-1, size)).sum(1))

    def _cheapest(self) -> "Form":
        """An equal form that costs least to measure, hold and sum."""
        return self

    @abstractmethod
    def _held(self) -> tuple[Tensor, ...]:
        """The tensors that the form keeps alive."""


class DenseForm(Form):
    """Per-record gradients written out, `[B, *shape]`."""

    def __init__(self, values: Tensor) -> None:
        self._values = widen(values)

    def dense(self) -> Tensor:
        return self._values

    def _held(self) -> tuple[Tensor, ...]:
        return (self._values,)


def _flat(values: torch.Tensor) -> Tensor:
    return values.flatten(1) if values.ndim > 1 else values[:, None]

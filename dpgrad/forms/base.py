"""What every form can do, and the form that is not factored at all."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from dpgrad.forms.products import widen
from dpgrad.forms.sums import Weights, add_dense, squared_lengths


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
        """The squared norms, and the magnitudes: upper bounds on the norms that also bound their rounding.

        A magnitude is about the norm that the record would have if no terms cancelled. See `ROUNDING`.
        """
        squares_B = self._squares()
        return squares_B, squares_B.sqrt()

    def _squares(self) -> Tensor:
        return squared_lengths(flat(self.dense()))

    def _inner(self, other: "Form") -> tuple[Tensor, Tensor | float]:
        """Each record's inner product with its gradient in `other`.

        With it come the machine epsilons that it can lose, beyond what the two magnitudes allow for.
        """
        return (flat(self.dense()) * flat(other.dense())).sum(1), 0.0

    def _add_to(self, out: Tensor, weights: Weights, *, overwrite: bool) -> None:
        """Add the weighted sum over records to the contiguous `out`, or write it there."""
        add_dense(out.view(-1), flat(self.dense()), weights, overwrite)

    def _grouped(self, size: int) -> "Form":
        """The form in which each run of `size` rows is one record."""
        return DenseForm(self.dense().unflatten(0, (-1, size)).sum(1))

    def _cheapest(self) -> "Form":
        """An equal form that costs least to measure, hold and sum."""
        return self

    def _launch_group(self) -> object:
        """Equal for forms that one kernel launch can measure together. None if there is no such kernel."""
        return None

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


class BuiltForm(DenseForm):
    """Dense gradients whose squared norms were taken as they were built."""

    def __init__(self, values: Tensor, squares_B: Tensor) -> None:
        super().__init__(values)
        self._squares_B = squares_B

    def _squares(self) -> Tensor:
        return self._squares_B


def flat(values: torch.Tensor) -> Tensor:
    return values.flatten(1) if values.ndim > 1 else values[:, None]

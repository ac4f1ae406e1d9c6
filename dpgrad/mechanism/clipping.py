"""From per-record norms to the factors that bound each record's influence.

Tensor names carry their shape: L parameters, B records. Whatever the style, a record's gradients,
times its factors, have a norm of at most `bound` over all parameters together.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dpgrad.distributed import Topology
from dpgrad.errors import PrivacyError, require_choice, require_number
from dpgrad.forms.products import ROUNDING

STYLES = ("flat", "per_layer", "automatic", "adaptive")

# Bu et al. 2023, "Automatic Clipping", divide by the norm plus this constant.
_STABILITY = 0.01


def safe_norms(squares: Tensor, squared_magnitudes: Tensor) -> Tensor:
    """Norms that the true ones do not exceed, even where rounding ate the squares."""
    return (squares.clamp(min=0) + ROUNDING * torch.finfo(squares.dtype).eps * squared_magnitudes).sqrt()


def clip_factors(
    style: str, bound: float, shares_L: Tensor | None, squares_LB: Tensor, squared_magnitudes_LB: Tensor
) -> tuple[Tensor, Tensor]:
    """The factors `[L, B]` and the total norms `[B]`. A record that holds NaN or inf gets zeros.

    `shares_L` has a norm of at most 1, and splits the bound between the parameters for "per_layer".
    """
    norms_B = safe_norms(squares_LB.sum(0), squared_magnitudes_LB.sum(0))
    if shares_L is not None:
        norms_LB = safe_norms(squares_LB, squared_magnitudes_LB)
        factors = (bound * shares_L[:, None] / norms_LB).clamp(max=1)
    elif style == "automatic":
        factors = bound / (norms_B + _STABILITY)
    else:
        factors = (bound / norms_B).clamp(max=1)
    return torch.where(norms_B.isfinite(), factors, 0).expand_as(squares_LB), norms_B


@dataclass(frozen=True)
class AdaptiveBound:
    """Moves the bound toward a quantile of the norms (Andrew et al. 2021, Algorithm 1 and Theorem 1).

    Each record votes +1/2 if it is not clipped and -1/2 if it is. The noised total of the votes and
    the noised gradient together are one Gaussian mechanism with the accounted noise multiplier.
    """

    target_unclipped_quantile: float = 0.5
    clipbound_learning_rate: float = 0.2
    min_clipbound: float = 1e-8
    max_clipbound: float = 1e8
    unclipped_num_std: float | None = None

    def __post_init__(self) -> None:
        require_number("target_unclipped_quantile", self.target_unclipped_quantile, zero=True, at_most=1)
        require_number("clipbound_learning_rate", self.clipbound_learning_rate)
        require_number("max_clipbound", self.max_clipbound)
        require_number("min_clipbound", self.min_clipbound, at_most=self.max_clipbound)
        if self.unclipped_num_std is not None:
            require_number("unclipped_num_std", self.unclipped_num_std)

    def split_noise(self, multiplier: float, batch_size: float) -> tuple[float, float]:
        """The gradient's noise multiplier and the votes' standard deviation."""
        if multiplier == 0:
            return 0.0, self.unclipped_num_std or 0.0
        votes_std = self.unclipped_num_std or max(batch_size / 20, multiplier)
        if 2 * votes_std <= multiplier:
            raise ValueError(
                f"unclipped_num_std={votes_std:g} would spend the whole step's privacy on the count. "
                f"Set it above half the noise multiplier ({multiplier / 2:g})."
            )
        return (multiplier**-2 - (2 * votes_std) ** -2) ** -0.5, votes_std

    def updated(self, bound: float, noised_votes: float, batch_size: float) -> float:
        unclipped = min(max(0.5 + noised_votes / batch_size, -1.0), 2.0)
        bound *= math.exp(-self.clipbound_learning_rate * (unclipped - self.target_unclipped_quantile))
        return min(max(bound, self.min_clipbound), self.max_clipbound)


@dataclass(frozen=True)
class Clipping:
    """A sum keeps the value with which it began, so its clipping and its noise read the same bound."""

    style: str
    bound: float = 1.0
    shares: dict[int, float] | None = None  # Of the bound, by parameter, if the user gave them.
    adaptive: AdaptiveBound | None = None

    @classmethod
    def named(cls, style: str, **adaptive: float) -> "Clipping":
        if adaptive and style != "adaptive":
            raise TypeError(f"Unexpected keyword argument {next(iter(adaptive))!r} for clipping={style!r}.")
        require_choice("clipping", style, STYLES)
        return cls(style, adaptive=AdaptiveBound(**adaptive) if style == "adaptive" else None)

    def with_bound(self, max_grad_norm: float | Sequence[float], indices: list[int]) -> "Clipping":
        """`max_grad_norm` is one number, or one for each of the trainable parameters in `indices`."""
        if not isinstance(max_grad_norm, (list, tuple)):
            return replace(self, bound=require_number("max_grad_norm", max_grad_norm))
        if self.style != "per_layer":
            raise ValueError('A list as max_grad_norm needs clipping="per_layer". Pass that, or one number.')
        bounds = [require_number("each max_grad_norm", bound) for bound in max_grad_norm]
        total = require_number("the norm of max_grad_norm", math.hypot(*bounds))
        if len(bounds) != len(indices):
            raise ValueError(
                f"max_grad_norm lists {len(bounds)} bounds, but the model has {len(indices)} trainable "
                "parameters. Give one for each, in the order of model.parameters()."
            )
        return replace(self, bound=total, shares={i: b / total for i, b in zip(indices, bounds, strict=True)})

    def factors(
        self, topology: Topology, indices: list[int], among: int, measures_2LB: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`clip_factors`, from the squared norms and magnitudes of `indices`, `among` so many parameters."""
        shares_L = self._shares(topology, indices, among, measures_2LB) if self.style == "per_layer" else None
        return clip_factors(self.style, self.bound, shares_L, *measures_2LB)

    def _shares(self, topology: Topology, indices: list[int], among: int, like: Tensor) -> Tensor:
        if self.shares is None:
            return like.new_full((len(indices),), among**-0.5)
        if missing := set(indices) - self.shares.keys():
            raise PrivacyError(
                f"`{topology.names[min(missing)]}` is trainable, but max_grad_norm has no bound for it. Set "
                "optimizer.max_grad_norm to a list with one bound for each trainable parameter."
            )
        shares = torch.tensor([self.shares[index] for index in indices], dtype=like.dtype, device="cpu")
        return shares.to(like.device, non_blocking=True)

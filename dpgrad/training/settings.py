"""The settings of a run."""

import dataclasses

from dpgrad.errors import require_number
from dpgrad.mechanism.clipping import Clipping
from dpgrad.training.privacy_state import Progress


@dataclasses.dataclass(frozen=True)
class Settings:
    """What the user may change between steps. A value that exists is valid."""

    noise_multiplier: float
    clipping: Clipping
    expected_batch_size: float | None
    is_mean: bool

    def __post_init__(self) -> None:
        size, adaptive = self.expected_batch_size, self.clipping.adaptive
        if size is not None or self.is_mean or adaptive is not None:
            object.__setattr__(self, "expected_batch_size", require_number("expected_batch_size", size))
        multiplier = require_number("noise_multiplier", self.noise_multiplier, zero=True)
        object.__setattr__(self, "noise_multiplier", multiplier)
        if adaptive is not None:
            adaptive.split_noise(multiplier, self.expected_batch_size or 1)

    def as_saved(self, progress: Progress) -> "Settings":
        shares = progress.shares if self.clipping.style == "per_layer" else None
        clipping = dataclasses.replace(self.clipping, bound=progress.max_grad_norm, shares=shares)
        return dataclasses.replace(self, noise_multiplier=progress.noise_multiplier, clipping=clipping)

    @property
    def divisor(self) -> float:
        return (self.expected_batch_size or 1) if self.is_mean else 1

"""Planning banded noise: amplified BandMF (Choquette-Choo et al. 2023), with a Toeplitz strategy.

The strategy c has b entries and unit norm. Step t gets the noise y_t, where Σ_j c_j·y_{t-j} is a fresh normal
value. So the noised sums, filtered by c, are the sums filtered by c plus independent noise. A unit can be
drawn only at every b-th step, so its filtered gradients never overlap, and each has at most the bound as its
norm. One cycle of b steps therefore costs one ordinary step, at b times the sampling rate.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from dpgrad.accounting.base import Floats, supposing
from dpgrad.accounting.calibration import get_noise_multiplier
from dpgrad.accounting.history import HistoryEntry
from dpgrad.accounting.registry import create_accountant

# The share of the target that a banded run leaves. After a resume in its last cycle, that pays for the rest.
RESERVE = 0.002
# The most that "auto" tries. Each step reads all the buffers, and the search takes steps times bands.
_MOST_BANDS, _MOST_WORK = 256, 8_000_000
LONGEST_RUN = _MOST_WORK // 2


@dataclass(frozen=True)
class Goal:
    """To take `steps` more, of `rate` of the units on average, and with `history` to spend `epsilon`."""

    epsilon: float
    delta: float
    rate: float
    steps: int
    accountant: str = "pld"
    history: Sequence[HistoryEntry] = ()
    # By bands.
    _runs: dict[int, HistoryEntry] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def most_bands(self) -> int:
        return math.floor(round(1 / self.rate, 9))

    @property
    def is_down_to_reserve(self) -> bool:
        spent = supposing(create_accountant(self.accountant), list(self.history)).get_epsilon(self.delta)
        return spent > self.epsilon * (1 - 1.5 * RESERVE)

    def run(self, bands: int) -> HistoryEntry:
        """The entry of the history that meets the goal with so many bands."""
        if bands in self._runs:
            return self._runs[bands]
        rate, cycles = min(bands * self.rate, 1.0), math.ceil(self.steps / bands)
        noise_multiplier = get_noise_multiplier(
            target_epsilon=self.epsilon * (1 - RESERVE) if bands > 1 else self.epsilon,
            target_delta=self.delta,
            sample_rate=rate,
            steps=cycles,
            accountant=self.accountant,
            history=self.history,
        )
        return self._runs.setdefault(bands, (noise_multiplier, rate, cycles))

    def error(self, bands: int) -> float:
        """The root mean square of the noise in the running sums, in units of the bound."""
        squares, _ = _mean_square(np.array(strategy(bands, self.steps)), self.steps)
        return self.run(bands)[0] * math.sqrt(squares)

    def bands_for(self, wanted: int | str, most: float = math.inf) -> int:
        """`"auto"` is the power of two with the least error, up to `most`."""
        if self.is_down_to_reserve:
            return 1
        if isinstance(wanted, int):
            return min(wanted, self.steps)
        most = min(most, self.most_bands, self.steps, _MOST_BANDS, _MOST_WORK / self.steps)
        errors, bands = {1: self.error(1) if most >= 2 else 0.0}, 2
        while bands <= most:
            errors[bands] = self.error(bands)
            if errors[bands] > 1.1 * min(errors.values()):  # It falls, and then rises.
                break
            bands *= 2
        return min(errors, key=errors.__getitem__)


@functools.lru_cache(maxsize=32)
def strategy(bands: int, steps: int) -> tuple[float, ...]:
    """The c with the least error over so many steps. The guarantee needs only that its norm is 1."""
    if bands == 1:
        return (1.0,)
    from scipy import optimize

    def objective(rest: Floats) -> tuple[float, Floats]:
        entries = np.concatenate([[1], rest])
        with np.errstate(all="ignore"):
            (squares, slopes), norm = _mean_square(entries, steps), entries @ entries
            if not (np.isfinite(slopes).all() and math.isfinite(squares)):  # The filter is unstable there.
                return 1e3, np.zeros_like(rest)
            return math.log(squares * norm), (slopes / squares + 2 * entries / norm)[1:]

    start = np.cumprod(1 - 0.5 / np.arange(1, bands))
    found = optimize.minimize(objective, start, jac=True, method="L-BFGS-B", options={"maxiter": 250})
    entries = np.concatenate([[1], found.x])
    return tuple((entries / np.linalg.norm(entries)).tolist())


def _mean_square(entries: Floats, steps: int) -> tuple[float, Floats]:
    """Of the running sums of y, and its gradient by c."""
    from scipy import signal  # It is slow to import, and most runs have no bands.

    sums = signal.lfilter([1], entries, np.ones(steps))  # How much of one fresh value is in each later sum.
    weighted = sums * np.arange(steps, 0, -1) / steps
    again = signal.lfilter([1], entries, sums)
    slopes = [-2 * weighted[lag:] @ again[: max(steps - lag, 0)] for lag in range(len(entries))]
    return float(weighted @ sums), np.array(slopes)

"""The noise with which a run meets its budget, and the error that this leaves, for each kind of noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from dpgrad.accounting.bands import deviation_of, error_of, strategy
from dpgrad.accounting.base import supposing
from dpgrad.accounting.calibration import get_noise_multiplier
from dpgrad.accounting.history import HistoryEntry, steps_per_epoch
from dpgrad.accounting.registry import create_accountant
from dpgrad.accounting.window import WIDEST, Window, tuned_window

# The share of the target that correlated noise leaves. After a resume in its last cycle, that pays the rest.
RESERVE = 0.002
# The most that "auto" tries. Each step reads all the buffers, and the search takes steps times bands.
_MOST_BANDS, _MOST_WORK = 256, 8_000_000
LONGEST_RUN = _MOST_WORK // 2
USUAL_WINDOW = 4
SHARE_OF_MEMORY = 0.25  # Of what is free, that bands may take unasked. The activations come later.
BYTES_TO_TRAIN = 16  # For each parameter: itself, its gradient and Adam's two moments, in float32.


def bands_that_fit(parameters: float, memory: float) -> int:
    free = max(memory - BYTES_TO_TRAIN * parameters, 0)
    return 1 + math.floor(SHARE_OF_MEMORY * free / (4 * parameters))


@dataclass(frozen=True)
class Goal:
    """To take `steps` more, of `rate` of the units on average, and with `history` to spend `epsilon`."""

    epsilon: float
    delta: float
    rate: float
    steps: int
    accountant: str = "pld"
    history: Sequence[HistoryEntry] = ()
    _runs: dict[object, HistoryEntry] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def most_bands(self) -> int:
        return math.floor(round(1 / self.rate, 9))

    @property
    def is_down_to_reserve(self) -> bool:
        spent = supposing(create_accountant(self.accountant), list(self.history)).get_epsilon(self.delta)
        return spent > self.epsilon * (1 - 1.5 * RESERVE)

    def run(self, bands: int) -> HistoryEntry:
        """The entry of the history that meets the goal with so many bands."""
        return self._in_cycles(bands, min(bands * self.rate, 1.0), RESERVE if bands > 1 else 0)

    def windowed_run(self) -> HistoryEntry:
        """The same with a window of any size. A cycle is an epoch."""
        return self._in_cycles(steps_per_epoch(self.rate), 1.0, RESERVE)

    def _in_cycles(self, length: int, rate: float, reserve: float) -> HistoryEntry:
        if (key := (length, rate, reserve)) not in self._runs:
            cycles = math.ceil(self.steps / length)
            noise_multiplier = get_noise_multiplier(
                target_epsilon=self.epsilon * (1 - reserve),
                target_delta=self.delta,
                sample_rate=rate,
                steps=cycles,
                accountant=self.accountant,
                history=self.history,
            )
            self._runs[key] = noise_multiplier, rate, cycles
        return self._runs[key]

    def require_window(self, name: str, size: int) -> None:
        if size > WIDEST:
            raise ValueError(
                f"{name} must be at most {WIDEST}, since each step draws its noise that many times, but is "
                f"{size}. Most of the gain comes by 16."
            )
        if self.steps > LONGEST_RUN:
            raise ValueError(f"{name} is for runs of at most {LONGEST_RUN:,} steps. Use a larger batch.")

    def window(self, size: int) -> Window:
        return tuned_window(size, steps_per_epoch(self.rate), self.steps)

    def window_error(self, size: int) -> float:
        """As `error`, for batches of the goal's size: an epoch's bins may be a little smaller."""
        window = self.window(size)
        return self.windowed_run()[0] * window.error * window.bins * self.rate

    def error(self, bands: int) -> float:
        """The root mean square of the noise in the running sums, in units of the bound."""
        return self.run(bands)[0] * error_of(strategy(bands, self.steps), self.steps)

    def deviation(self, bands: int) -> float:
        """That of the noise in a late step."""
        return self.run(bands)[0] * deviation_of(strategy(bands, self.steps), self.steps)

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

"""The sum of many steps' losses, by FFT (Koskela et al. 2020), with every error counted against us.

An FFT's round-off is absolute, and would drown the small probabilities that decide a small delta. So the
masses are first tilted by `exp(tilt * loss)`, which commutes with summing and lifts the part that matters.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import fft

from dpgrad.accounting.losses import Floats, Losses

_UNIT = 2.0**-53
_OUTSIDE = 1e-15  # The tilted probability that may lie beyond each end of the FFT's window.
_RUNGS = 4  # Tilts come from a ladder with so many rungs to a doubling.


@dataclass(frozen=True)
class Curve:
    """An upper bound on delta at each epsilon, for one direction."""

    start: int
    spacing: float
    tilted: Floats
    tilt: float
    log_scale: float
    weights: Floats  # What a tilted mass adds to delta, by its distance above epsilon.
    error: float  # A bound on the error of `tilted @ weights`.
    infinite: float

    def _at(self, index: int) -> float:
        above = self.tilted[index + 1 :]
        tilted = float(above @ self.weights[: len(above)]) + self.error
        return min(self._untilted(tilted, (self.start + index) * self.spacing) + self.infinite, 1.0)

    def _untilted(self, mass: float, loss: float) -> float:
        return math.exp(min(math.log(mass) + self.log_scale - self.tilt * loss, 0))

    def slack(self, epsilon: float) -> float:
        """How much of `delta(epsilon)` is only there to cover numerical error."""
        return self._untilted(self.error, epsilon) if epsilon >= self.start * self.spacing else 1.0

    def delta(self, epsilon: float) -> float:
        """Delta is convex in exp(epsilon), so the chord between two grid points bounds it."""
        position = epsilon / self.spacing - self.start
        if position < 0:
            return 1 - (1 - self._at(0)) * math.exp(position * self.spacing)
        if position >= len(self.tilted) - 1:
            return min(self.slack(epsilon) + self.infinite, 1.0)
        index = math.floor(position)
        beyond = (position - index) * self.spacing
        share = math.exp(beyond - self.spacing) * math.expm1(-beyond) / math.expm1(-self.spacing)
        return (1 - share) * self._at(index) + share * self._at(index + 1)

    def epsilon(self, delta: float) -> float:
        low, high = 0, len(self.tilted) - 1
        if self._at(high) > delta:
            return math.inf
        if self._at(low) <= delta:
            return max(self.start * self.spacing + math.log1p(-delta) - math.log1p(-self._at(low)), 0.0)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if self._at(middle) <= delta else (middle, high)
        rest = min((delta - self._at(high)) / (self._at(low) - self._at(high)), 1 - _UNIT)
        return max((self.start + high) * self.spacing + math.log1p(rest * math.expm1(-self.spacing)), 0.0)


class Sum:
    """The total loss of `counts[i]` independent steps of each of `parts[i]`."""

    def __init__(self, parts: Sequence[Losses], counts: Sequence[int], spacing: float) -> None:
        self._counts, self._spacing = counts, spacing
        self.infinite = sum(count * part.infinite for part, count in zip(parts, counts, strict=True))
        self._sizes = np.array([np.count_nonzero(part.masses) for part in parts])
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._knots = np.concatenate([part.knots[part.masses > 0] for part in parts])
        self._logs = np.log(np.concatenate([part.masses[part.masses > 0] for part in parts]))
        self._cumulants: dict[float, float] = {}

    def _log_moments(self, tilt: float) -> Floats:
        logs = self._logs + tilt * self._spacing * self._knots
        peaks = np.maximum.reduceat(logs, self._starts)
        logs -= np.repeat(peaks, self._sizes)
        return peaks + np.log(np.add.reduceat(np.exp(logs.clip(min=-100)), self._starts))

    def _cumulant(self, tilt: float) -> float:
        """The log of the mean of `exp(tilt * loss)`, over finite losses."""
        if tilt not in self._cumulants:
            self._cumulants[tilt] = float(self._log_moments(tilt) @ np.array(self._counts, dtype=np.float64))
        return self._cumulants[tilt]

    def _rung(self, rung: int) -> float:
        return 2 ** (-rung / _RUNGS + 3) / self._spacing

    def _best_rung(self, cost: Callable[[float], float]) -> int:
        """Where on the ladder a cost with a single valley is least. Any rung would give a valid bound."""
        low, high = 0, 32 * _RUNGS - 1
        while low < high:
            middle = (low + high) // 2
            if cost(self._rung(middle)) <= cost(self._rung(middle + 1)):
                high = middle
            else:
                low = middle + 1
        return low

    def quantile(self, tail: float, *, tilt: float = 0.0, side: int = 1) -> float:
        """Chernoff's bound: a loss beyond which, on `side`, the tilted finite losses have at most `tail`."""
        base = (self._cumulant(tilt) if tilt else 0.0) + math.log(tail)

        def reach(step: float) -> float:
            return (self._cumulant(tilt + side * step) - base) / step

        return side * reach(self._rung(self._best_rung(reach)))

    def tilt_for(self, epsilon: float, gain: float) -> float:
        """The least tilt that shrinks errors at `epsilon` by the factor `gain`, or else the best one.

        More tilt than needed would only widen the window.
        """
        if gain >= 1:
            return 0.0

        def log_gain(tilt: float) -> float:
            return self._cumulant(tilt) - tilt * epsilon

        low, high = self._best_rung(log_gain), 32 * _RUNGS
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if log_gain(self._rung(middle)) <= math.log(gain) else (low, middle)
        return self._rung(low)

    def window(self, tilt: float) -> tuple[int, int]:
        """The first grid point that the FFT must hold, and how many."""
        low, high = (self.quantile(_OUTSIDE, tilt=tilt, side=side) / self._spacing for side in (-1, 1))
        start = math.floor(low) - 1
        return start, max(math.ceil(high) - start + 2, 16)

    def curve(self, tilt: float) -> Curve:
        start, size = self.window(tilt)
        size = fft.next_fast_len(size, real=True)
        logs = self._logs + tilt * self._spacing * self._knots
        masses = np.exp(logs - np.repeat(self._log_moments(tilt), self._sizes))
        parts = zip(np.split(self._knots, self._starts[1:]), np.split(masses, self._starts[1:]), strict=True)
        tilted, origin, round_off = _convolve(list(parts), self._counts, size)
        gaps = np.arange(1, size) * self._spacing
        weights = -np.expm1(-gaps) * np.exp(-(tilt * gaps).clip(max=300))
        # Mass that wraps around only adds to delta where it lands. Where it left the top, it is missing.
        error = round_off * float(np.linalg.norm(weights)) + 2 * _OUTSIDE
        # Each step's masses are themselves rounded, by a small share of their value.
        cumulant = self._cumulant(tilt)
        log_scale = cumulant + 1e-9 + 16 * _UNIT * (sum(self._counts) + abs(cumulant))
        tilted = np.roll(tilted.clip(min=0), (origin - start) % size)
        return Curve(start, self._spacing, tilted, tilt, log_scale, weights, error, self.infinite)


def _convolve(
    parts: Sequence[tuple[np.ndarray, Floats]], counts: Sequence[int], size: int
) -> tuple[Floats, int, float]:
    """The circular convolution, the grid point of its first entry, and a bound on its error's 2-norm.

    A high power of a spectrum multiplies the spectrum's error. So what is transformed is each part's tail
    sums, which by summation by parts give `spectrum - 1` with an error that vanishes at low frequencies.
    """
    accuracy = 8 * _UNIT * math.log2(size)  # Of an FFT: Higham 2002, Theorem 24.2.
    angles = np.arange(size // 2 + 1) * (2 * math.pi / size)
    chords = 2 * np.sin(angles / 2)
    turns = -(chords**2) / 2 - 1j * np.sin(angles)
    log_size, phase, drift = np.zeros((3, len(angles)))
    origin, live = 0, len(angles)
    for (knots, masses), count in zip(parts, counts, strict=True):
        centre = round(float(masses @ knots))
        origin += count * centre
        tails, weight = _tail_sums(knots - centre, masses, size)
        change = fft.rfft(tails)[:live] * turns[:live]
        x, y = change.real, change.imag
        error = chords[:live] * (accuracy * weight) + 1e-30
        square = np.maximum((1 + x) ** 2 + y * y, error**2)
        excess = x * (2 + x) + y * y
        logs = np.where(excess > -0.5, np.log1p(excess.clip(min=-0.5)), np.log(square))
        log_size[:live] += count / 2 * logs
        phase[:live] += count * np.arctan2(y, 1 + x)
        drift[:live] += count * np.log1p(2 * error / np.sqrt(square))
        # No later factor is above 1, so a frequency that has died out stays so.
        live = int(np.flatnonzero(log_size[:live] + drift[:live] > -70)[-1]) + 1
    log_size, phase, drift = log_size[:live], phase[:live], drift[:live]
    drift += accuracy * (1 + np.abs(phase) + np.abs(log_size))
    errors = np.exp((log_size + drift).clip(max=50)) * -np.expm1(-drift)
    round_off = math.sqrt(2 / size) * float(np.linalg.norm(errors)) + math.exp(-70)
    return fft.irfft(np.exp(log_size + 1j * phase), size), origin, round_off


def _tail_sums(knots: np.ndarray, masses: Floats, size: int) -> tuple[Floats, float]:
    """P(K > j) at each j from 0 up and -P(K <= j) below, wrapped to `size`; and the sum of their sizes."""
    split = int(np.searchsorted(knots, 0))
    below = np.repeat(np.cumsum(masses[:split]), np.diff(knots[:split], append=0))
    above = np.repeat(np.cumsum(masses[split:][::-1])[::-1], np.diff(knots[split:], prepend=0))
    tails = np.zeros(size)
    for offset in range(0, len(above), size):
        piece = above[offset : offset + size]
        tails[: len(piece)] += piece
    for end in range(len(below), 0, -size):
        piece = below[max(end - size, 0) : end]
        tails[size - len(piece) :] -= piece
    return tails, float(masses @ np.abs(knots))

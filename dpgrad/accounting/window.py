"""Planning a noise window: correlated noise whose strategy has a banded inverse.

Step t gets the noise Σ_j d_j·z_{t-j} over p weights d, where each z is a fresh normal value. Let c be the
series 1 / d. The noised sums, filtered by c, are the sums filtered by c plus the independent z. A unit is
in every b-th step, so the worst that it can add to those is v = Σ_k |c| delayed by k·b steps, in bounds. The
run is one Gaussian mechanism with the sensitivity ‖v‖. No amplification by sampling is claimed.

The weights are scaled so that ‖v‖² is at most k over the first k cycles of b steps. One cycle therefore costs
one ordinary step at rate 1.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np

from dpgrad.accounting.base import Floats

WIDEST = 256  # Each step draws its noise so many times.
_MOST_WORK = 4_000_000  # The weights are tuned for at most this many steps times the window.


@dataclass(frozen=True)
class Window:
    """`weights` are scaled for cycles of `bins` steps, and for at most `steps` in one correlation."""

    weights: tuple[float, ...]
    bins: int
    steps: int

    @property
    def error(self) -> float:
        """The root mean square of the noise in the running sums, at a noise multiplier of 1."""
        return math.sqrt(_mean_square(np.cumsum(self.weights), self.steps)[0])


@functools.lru_cache(maxsize=32)
def tuned_window(size: int, bins: int, steps: int) -> Window:
    """The weights with the least error. The guarantee needs only their scale."""
    size = min(size, steps)
    weights = np.diff(_best_sums(size, bins, min(steps, _MOST_WORK // size)), prepend=0)
    return Window(tuple((weights * _sensitivity(weights, bins, steps)).tolist()), bins, steps)


def _sensitivity(weights: Floats, bins: int, steps: int) -> float:
    """That of one cycle, as the highest mean over the first k."""
    inverse = _inverse(weights, steps)
    squares = np.square(_worst_case(inverse, bins)).sum(1).cumsum()
    # The noise is drawn with weights that are rounded to float32, which moves c by at most this share.
    rounding = 2.0**-22 * np.abs(weights).sum() * np.abs(inverse).sum()
    return math.sqrt((squares / np.arange(1, len(squares) + 1)).max()) * (1 + rounding)


def _inverse(weights: Floats, steps: int) -> Floats:
    return _filtered(np.eye(1, steps)[0], weights)


def _filtered(series: Floats, weights: Floats) -> Floats:
    from scipy import signal  # It is slow to import, and most runs have no window.

    return signal.lfilter([1], weights, series)


def _worst_case(inverse: Floats, bins: int) -> Floats:
    """v, with a row for each cycle. It is 0 beyond the last step."""
    steps, width = len(inverse), min(bins, len(inverse))
    worst = np.pad(np.abs(inverse), (0, -steps % width)).reshape(-1, width).cumsum(0)
    worst.ravel()[steps:] = 0
    return worst


def _mean_square(sums: Floats, steps: int) -> tuple[float, Floats]:
    """Of the running sums of the noise, and its gradient. `sums` are the running sums of the weights."""
    counts = np.arange(steps, steps - len(sums), -1.0)
    counts[-1] *= (counts[-1] + 1) / 2  # The last of them stays in every later sum.
    return float(counts @ sums**2) / steps, 2 * counts * sums / steps


def _best_sums(size: int, bins: int, steps: int) -> Floats:
    """Goes by the logs of the weights' running sums, whose last one may be a thousandth of the first."""
    from scipy import optimize

    def objective(logs: Floats) -> tuple[float, Floats]:
        with np.errstate(all="ignore"):
            sums = np.exp(np.concatenate([[0], logs]))
            weights = np.diff(sums, prepend=0)
            inverse = _inverse(weights, steps)
            worst = _worst_case(inverse, bins)
            by_inverse = np.sign(inverse) * 2 * worst[::-1].cumsum(0)[::-1].ravel()[:steps]
            again = _filtered(inverse, weights)
            by_weights = np.array([-by_inverse[lag:] @ again[: steps - lag] for lag in range(size)])
            (squares, slopes), norm = _mean_square(sums, steps), float(np.square(worst).sum())
            slopes = (slopes / squares - np.diff(by_weights, append=0) / norm) * sums
            if not (np.isfinite(slopes).all() and math.isfinite(norm)):  # The filter is unstable there.
                return 1e3, np.zeros_like(logs)
            return math.log(squares * norm), slopes[1:]

    if size == 1:
        return np.ones(1)
    # The first terms of (1 - x) to some power.
    starts = (np.log1p(-power / np.arange(1, size)).cumsum() for power in 1 - np.geomspace(0.9, 1e-3, 12))
    start = min(starts, key=lambda logs: objective(logs)[0])
    found = optimize.minimize(objective, start, jac=True, method="L-BFGS-B", options={"maxiter": 250})
    return np.exp(np.concatenate([[0], found.x]))

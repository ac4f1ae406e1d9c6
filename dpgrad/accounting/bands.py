"""Planning banded noise: amplified BandMF (Choquette-Choo et al. 2023), with a Toeplitz strategy.

The strategy c has b entries and unit norm. Step t gets the noise y_t, where Σ_j c_j·y_{t-j} is a fresh normal
value. So the noised sums, filtered by c, are the sums filtered by c plus independent noise. A unit can be
drawn only at every b-th step, so its filtered gradients never overlap, and each has at most the bound as its
norm. One cycle of b steps therefore costs one ordinary step, at b times the sampling rate.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from dpgrad.accounting.base import Floats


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


def error_of(entries: Sequence[float], steps: int) -> float:
    """The root mean square of the running sums of y."""
    return math.sqrt((steps + 1) / 2 if len(entries) == 1 else _mean_square(np.array(entries), steps)[0])


def deviation_of(entries: Sequence[float], steps: int) -> float:
    """That of the last y."""
    if len(entries) == 1:
        return 1.0
    from scipy import signal

    return float(np.linalg.norm(signal.lfilter([1], entries, np.eye(1, steps)[0])))


def _mean_square(entries: Floats, steps: int) -> tuple[float, Floats]:
    """Of the running sums of y, and its gradient by c."""
    from scipy import signal  # It is slow to import, and most runs have no bands.

    sums = signal.lfilter([1], entries, np.ones(steps))  # How much of one fresh value is in each later sum.
    weighted = sums * np.arange(steps, 0, -1) / steps
    again = signal.lfilter([1], entries, sums)
    slopes = [-2 * weighted[lag:] @ again[: max(steps - lag, 0)] for lag in range(len(entries))]
    return float(weighted @ sums), np.array(slopes)

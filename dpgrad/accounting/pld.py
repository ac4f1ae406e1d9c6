"""Privacy loss distributions: discretised by Doroshenko et al. 2022 ("Connect the Dots"), composed by FFT."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import fft, special

_SPACING = 1e-4
_MOST_POINTS = 1 << 22


def _deltas(sigma: float, rate: float, losses: NDArray[np.float64]) -> NDArray[np.float64]:
    """One step's delta at each epsilon in `losses`, for removing a record."""
    excess = np.expm1(losses) + rate
    with np.errstate(divide="ignore", invalid="ignore"):
        plain = np.log(excess / rate)
        tail = special.ndtr(0.5 / sigma - sigma * plain) - np.exp(
            plain + special.log_ndtr(-0.5 / sigma - sigma * plain)
        )
    return np.where(excess > 0, rate * tail, -np.expm1(losses))


def _step(sigma: float, rate: float, spacing: float) -> tuple[int, NDArray[np.float64], float]:
    """The index of the first loss on the grid, the probability of each, and that of an infinite loss."""
    reach = (9.5 * sigma + 0.5) / sigma**2
    low, high = np.log1p(rate * np.expm1([-min(reach, 30), min(reach, 700)]))
    start = math.floor(low / spacing)
    losses = np.arange(start, math.ceil(high / spacing) + 1) * spacing
    deltas = _deltas(sigma, rate, losses)
    slopes = np.diff(deltas) / math.expm1(spacing)
    masses = np.append(slopes, 0) - np.insert(slopes * math.exp(spacing), 0, deltas[0] - 1)
    return start, masses.clip(min=0), float(deltas[-1])


def epsilon(history: Sequence[tuple[float, float, int]], delta: float, ceiling: float) -> float:
    """`ceiling` is a known upper bound on the result; it sets the width of the grid."""
    spacing = max(_SPACING, 8 * ceiling / _MOST_POINTS)
    size = fft.next_fast_len(int((8 * ceiling + 16) / spacing), real=True)
    results = []
    for adding in (False, True):
        spectrum, infinite = np.ones(size // 2 + 1, complex), 0.0
        for sigma, rate, steps in history:
            start, masses, lost = _step(sigma, rate, spacing)
            indices = np.arange(start, start + len(masses))
            if adding:
                masses, indices = masses * np.exp(-indices * spacing), -indices
                lost = max(1 - masses.sum(), 0)
            inside = indices < size // 2
            infinite += steps * (lost + masses[~inside].sum())
            spectrum *= fft.rfft(np.bincount(indices[inside] % size, masses[inside], size)) ** steps
        masses = fft.irfft(spectrum, size)[: size // 2].clip(min=0)
        results.append(_solve(masses, np.arange(len(masses)) * spacing, delta - infinite))
    return max(results)


def _solve(masses: NDArray[np.float64], losses: NDArray[np.float64], delta: float) -> float:
    if delta <= 0:
        return math.inf
    above = np.cumsum(masses[::-1])[::-1]
    discounted = np.cumsum((masses * np.exp(-losses))[::-1])[::-1]
    over = np.flatnonzero(above - np.exp(losses.clip(max=700)) * discounted > delta)
    return math.log((above[over[-1] + 1] - delta) / discounted[over[-1] + 1]) if len(over) else 0.0

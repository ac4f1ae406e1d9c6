"""Rényi accounting (Mironov, Talwar and Zhang 2019), converted by Balle et al. 2020, Theorem 21."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import special

from dpgrad.accounting.history import HistoryEntry

Floats = NDArray[np.float64]
Orders = tuple[float, ...]

ORDERS: Orders = (*(1 + tenths / 10 for tenths in range(1, 100)), *range(11, 64), 128, 256, 512, 1024)

_MOST_TERMS = 20_000


def epsilon(runs: Sequence[HistoryEntry], delta: float, orders: Orders = ORDERS) -> tuple[float, float]:
    """The least epsilon that any of `orders` gives, and that order."""
    alphas = np.array(orders)
    bounds = (_total(runs, orders) - math.log(delta) - np.log(alphas)) / (alphas - 1) + np.log1p(-1 / alphas)
    best = int(np.argmin(bounds))
    return max(float(bounds[best]), 0.0), float(orders[best])


def deltas(runs: Sequence[HistoryEntry], epsilons: Floats) -> Floats:
    alphas = np.array(ORDERS)
    with np.errstate(over="ignore"):
        slack = np.log1p(-1 / alphas) - np.minimum(epsilons, 1e300)[:, None]
        logs = _total(runs, ORDERS) + (alphas - 1) * slack - np.log(alphas)
    return np.exp(logs.min(axis=1).clip(-700, 0))


def _total(runs: Sequence[HistoryEntry], orders: Orders) -> Floats:
    return sum(
        (steps * _log_moments(sigma, rate, orders) for sigma, rate, steps in runs), np.zeros(len(orders))
    )


@functools.lru_cache(maxsize=4096)
def _log_moments(sigma: float, rate: float, orders: Orders) -> Floats:
    """`order - 1` times one step's Rényi divergence. Removing a record is the worse direction."""
    alphas = np.array(orders, dtype=np.float64)
    if sigma < 1e-100:
        return np.full(len(alphas), np.inf)
    sigma = min(sigma, 1e100)
    plain = alphas * (alphas - 1) / (2 * sigma**2)
    if rate == 1:
        return plain
    # Convexity gives a bound that stands in where a sum would need too many terms.
    moments = np.logaddexp(math.log1p(-rate), math.log(rate) + plain) + 1e-15
    whole = (alphas == np.floor(alphas)) & (alphas <= _MOST_TERMS)
    if whole.any():
        moments[whole] = _binomial_sum(sigma, rate, tuple(alphas[whole].tolist()))
    stride = min(sigma, 1) / 2
    between = ~whole & ((alphas / sigma + 20) / stride <= _MOST_TERMS)
    if between.any():
        moments[between] = _integral(sigma, rate, alphas[between], stride)
    return moments * (1 + 1e-10)


@functools.lru_cache(maxsize=8)
def _binomial_terms(orders: Orders) -> tuple[Floats, Floats, Floats, NDArray[np.int64]]:
    counts = np.array(orders, dtype=np.int64) - 1
    hits = np.concatenate([np.arange(2, order + 1, dtype=np.float64) for order in orders])
    misses = np.repeat(orders, counts) - hits
    ways = special.gammaln(hits + misses + 1) - special.gammaln(hits + 1) - special.gammaln(misses + 1)
    return hits, misses, ways, counts


def _binomial_sum(sigma: float, rate: float, orders: Orders) -> Floats:
    """The moment less 1 is a sum of positive terms, so it stays accurate however small it is."""
    hits, misses, ways, counts = _binomial_terms(orders)
    plain = hits * (hits - 1) / (2 * sigma**2)
    terms = ways + hits * math.log(rate) + misses * math.log1p(-rate) + plain + np.log(-np.expm1(-plain))
    starts = np.cumsum(counts) - counts
    peaks = np.maximum.reduceat(terms, starts)
    sums = np.add.reduceat(np.exp((terms - np.repeat(peaks, counts)).clip(min=-100)), starts)
    return np.logaddexp(0, peaks + np.log(sums))


def _integral(sigma: float, rate: float, alphas: Floats, stride: float) -> Floats:
    """The trapezoid rule. The integrand is analytic in a strip, so at this stride only rounding is left."""
    z = np.arange(math.floor(-10 / stride), (alphas.max() / sigma + 10) / stride) * stride
    losses = np.logaddexp(math.log1p(-rate), math.log(rate) + z / sigma - 0.5 / sigma**2)
    terms = alphas[:, None] * losses - z**2 / 2
    peaks = terms.max(axis=1)
    sums = np.exp((terms - peaks[:, None]).clip(min=-100)).sum(axis=1)
    return peaks + np.log(sums * stride / math.sqrt(2 * math.pi)) + 4e-15

"""Rényi accounting (Mironov, Talwar and Zhang 2019), converted by Balle et al. 2020, Theorem 21."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import special

from dpgrad.accounting.history import HistoryEntry, is_search, searches_in

Floats = NDArray[np.float64]
Orders = tuple[float, ...]

ORDERS: Orders = (*(1 + tenths / 10 for tenths in range(1, 100)), *range(11, 64), 128, 256, 512, 1024)

_MOST_TERMS, _SERIES_TERMS = 20_000, 1000


def epsilon(runs: Sequence[HistoryEntry], delta: float, orders: Orders = ORDERS) -> tuple[float, float]:
    """The least epsilon that any of `orders` gives, and that order."""
    alphas = np.array(orders)
    bounds = (_total(runs, orders) - math.log(delta) - np.log(alphas)) / (alphas - 1) + np.log1p(-1 / alphas)
    best = int(np.argmin(bounds))
    return max(float(bounds[best]), 0.0), float(orders[best])


def deltas(runs: Sequence[HistoryEntry], epsilons: Floats) -> Floats:
    return _deltas(_total(runs, ORDERS), epsilons)


def _deltas(moments: Floats, epsilons: Floats) -> Floats:
    alphas = np.array(ORDERS)
    with np.errstate(over="ignore"):
        slack = np.log1p(-1 / alphas) - np.minimum(epsilons, 1e300)[:, None]
        logs = moments + (alphas - 1) * slack - np.log(alphas)
    return np.exp(logs.min(axis=1).clip(-700, 0))


def _total(runs: Sequence[HistoryEntry], orders: Orders) -> Floats:
    searches = searches_in(runs)
    of_step = _series_bound if searches else _log_moments

    def of_steps(orders: Orders) -> Floats:
        parts = (run[2] * of_step(run[0], run[1], orders) for run in runs if not is_search(run))
        return sum(parts, np.zeros(len(orders)))

    return of_steps(orders) + sum(n * _selection(of_steps(ORDERS), mean, orders) for _, mean, n in searches)


def _selection(moments: Floats, trials: float, orders: Orders) -> Floats:
    """What the best of a Poisson number of tries adds to the log moments (Papernot and Steinke 2022).

    That is their Theorem 6, with the mean number of tries given that there is one. `moments` are one try's,
    at `ORDERS`. They may have other steps too, which only raises it.
    """
    alphas = np.array(orders, dtype=np.float64)
    variation = math.sqrt(-math.expm1(-moments[0] / (ORDERS[0] - 1)))  # By Bretagnolle and Huber.
    bounds = np.minimum(_deltas(moments, np.log1p(1 / (alphas - 1))), variation)
    return (alphas - 1) * trials * bounds + math.log(trials / -math.expm1(-trials))


@functools.lru_cache(maxsize=4096)
def _series_bound(sigma: float, rate: float, orders: Orders) -> Floats:
    """At least `_log_moments`: at fractional orders, the paper's two series with every term taken positive.

    dp-accounting goes by that bound, and a search is sensitive to it. So someone who checks a search's
    epsilon there finds no more than was reported. An order whose series does not settle is left out.
    """
    moments, alphas = _log_moments(sigma, rate, orders).copy(), np.array(orders, dtype=np.float64)
    if rate == 1 or not 1e-100 <= sigma <= 1e100 or not (between := alphas != np.floor(alphas)).any():
        return moments
    alpha, lower = alphas[between, None], np.arange(float(_SERIES_TERMS))
    ways = special.gammaln(alpha + 1) - special.gammaln(lower + 1) - special.gammaln(alpha - lower + 1)
    crossing = sigma**2 * math.log(1 / rate - 1) + 0.5
    terms = ways + np.array(
        [
            hits * math.log(rate)
            + (alpha - hits) * math.log1p(-rate)
            + hits * (hits - 1) / (2 * sigma**2)
            + special.log_ndtr(side * (crossing - hits) / sigma)
            for hits, side in ((lower, 1), (alpha - lower, -1))
        ]
    )
    sums = special.logsumexp(terms, axis=(0, 2))
    settled = terms[..., -1].max(0) < sums - 30
    moments[between] = np.where(settled, np.maximum(sums, moments[between]), np.inf)
    return moments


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

"""Rényi accounting (Mironov, Talwar and Zhang 2019), converted by Balle et al. 2020, Theorem 21."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special

ORDERS = np.array([*(1 + np.arange(1, 100) / 10), *range(11, 64), 128, 256, 512, 1024])


def _log_moment(sigma: float, rate: float, order: float) -> float:
    if rate == 1:
        return order * (order - 1) / (2 * sigma**2)
    whole = order == int(order)
    i = np.arange(int(order) + 1 if whole else 2000)
    j = order - i
    binomials = special.gammaln(order + 1) - special.gammaln(i + 1) - special.gammaln(j + 1)
    first = binomials + i * math.log(rate) + j * math.log1p(-rate) + (i * i - i) / (2 * sigma**2)
    if whole:
        return float(special.logsumexp(first))
    split = sigma**2 * math.log(1 / rate - 1) + 0.5
    second = binomials + j * math.log(rate) + i * math.log1p(-rate) + (j * j - j) / (2 * sigma**2)
    terms = np.logaddexp(
        first + special.log_ndtr((split - i) / sigma), second + special.log_ndtr((j - split) / sigma)
    )
    return float(special.logsumexp(terms, b=special.gammasgn(j + 1)))


def epsilon(history: Sequence[tuple[float, float, int]], delta: float) -> float:
    divergences = sum(
        steps * np.array([_log_moment(sigma, rate, order) for order in ORDERS])
        for sigma, rate, steps in history
    ) / (ORDERS - 1)
    bounds = divergences + np.log1p(-1 / ORDERS) - np.log(delta * ORDERS) / (ORDERS - 1)
    return max(float(np.min(bounds)), 0.0)

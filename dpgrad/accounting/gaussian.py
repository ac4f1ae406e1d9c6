"""The exact privacy curve of the Gaussian mechanism without sampling (Balle and Wang 2018, Theorem 8).

`mu` is the sensitivity over the noise's standard deviation. Steps compose by adding their `mu ** 2`.
"""

import math

from scipy import special

_ROUNDING = 2e-15


def delta(mu: float, epsilon: float) -> float:
    present = float(special.log_ndtr(mu / 2 - epsilon / mu))
    if present < -700:
        return math.exp(-700)
    absent = float(special.log_ndtr(-mu / 2 - epsilon / mu))
    slack = _ROUNDING * (1 + epsilon - present - absent)
    share = -math.expm1(min(epsilon + absent - present, 0) - slack)
    return min(math.exp(present) * share * (1 + 1e-12), 1.0)


def epsilon(mu: float, target: float, ceiling: float) -> float:
    """The least epsilon with delta at most `target`. `ceiling` is one that is known to hold."""
    if delta(mu, 0) <= target:
        return 0.0
    low, high = 0.0, ceiling
    while high - low > 1e-13 * high:
        middle = (low + high) / 2
        low, high = (low, middle) if delta(mu, middle) <= target else (middle, high)
    return high * (1 + 1e-12)

"""One step's privacy loss for a group of units, on the grid of `losses`.

Of k units, a step draws j with the binomial probability w_j, and at worst their gradients all point one way.
So its output is P = Σ w_j N(j, sigma²) with the group, and Q = N(0, sigma²) without it (Ganesh 2024, "Tight
Group-Level DP Guarantees for DP-SGD with Sampling via Mixture of Gaussians Mechanisms").

Outputs are in standard deviations here. The loss log(P / Q) is convex in the output, and never falls.
"""

import math

import numpy as np
from scipy import special

from dpgrad.accounting import losses
from dpgrad.accounting.losses import NORMAL_POINTS, NORMAL_WEIGHTS, Floats, Losses

_LOG_NEGLIGIBLE, _MOST_MEANS = -120.0, 256


class Group:
    """Has the functions of `losses`, for `size` units."""

    def __init__(self, size: int) -> None:
        self._size = size

    def _mixture(self, sigma: float, rate: float) -> tuple[Floats, Floats]:
        """P's means and log weights. Weight only ever moves to a larger mean, which overstates the loss."""
        size = self._size
        if rate == 1:
            return np.array([size / sigma]), np.zeros(1)
        drawn = np.arange(size + 1.0)
        logs = -np.log(size + 1.0) - special.betaln(drawn + 1, size - drawn + 1)
        logs += drawn * math.log(rate) + (size - drawn) * math.log1p(-rate)
        likely = np.flatnonzero(logs > _LOG_NEGLIGIBLE)
        ends = np.union1d(likely[:: -(-len(likely) // _MOST_MEANS)], [likely[-1], size])
        logs = np.logaddexp.reduceat(logs, np.concatenate([[0], ends[:-1] + 1]))
        return ends / sigma, logs - special.logsumexp(logs)

    def divergence(self, sigma: float, rate: float) -> float:
        means, logs = self._mixture(sigma, rate)
        points, weights = NORMAL_POINTS[::8], NORMAL_WEIGHTS[::8] / NORMAL_WEIGHTS[::8].sum()
        each = [weights @ _loss(mean + points, means, logs)[0] for mean in means]
        return abs(float(np.exp(logs) @ each))

    def span(self, sigma: float, rate: float, tail: float) -> tuple[float, float]:
        means, logs = self._mixture(sigma, rate)
        shares = np.exp(np.minimum(math.log(tail / 2 / len(means)) - logs, 0))
        highest = (means - special.ndtri(shares)).max(initial=0)
        # The lower end is that of Q, under which the loss of adding the group is taken.
        low, high = _loss(np.array([special.ndtri(tail / 2), highest]), means, logs)[0]
        return float(low), float(high)

    def discretise(
        self, sigma: float, rate: float, bounds: tuple[float, float], spacing: float, bits: int
    ) -> tuple[Losses, Losses]:
        means, logs = self._mixture(sigma, rate)
        knots = losses.knots_over(bounds, spacing, bits)
        values = knots.astype(np.float64) * spacing
        edges = np.concatenate([[-np.inf], _outputs(values, means, logs), [np.inf]])
        absent = losses.log_bins(edges)
        bins = [log + losses.log_bins(edges - mean) for mean, log in zip(means, logs, strict=True)]
        total = np.exp(bins).sum(0)
        # Rounding in this difference is counted as surplus, which moves mass up.
        surplus = total[1:] * (1 + 1e-12) - np.exp(values + absent[1:])
        return losses.shared_out(knots, values, total, surplus, math.exp(absent[0]))


def _loss(outputs: Floats, means: Floats, logs: Floats) -> tuple[Floats, Floats]:
    """The loss at each output, and its slope."""
    terms = logs + means * (outputs[:, None] - means / 2)
    loss = special.logsumexp(terms, axis=1)
    return loss, np.exp(terms - loss[:, None]) @ means


def _outputs(values: Floats, means: Floats, logs: Floats) -> Floats:
    """The output that has each loss, and -inf for a loss that is too low to occur."""
    outputs, targets = np.full(len(values), -np.inf), values
    possible = np.ones(len(values), bool)
    if means[0] == 0:  # Its term is constant. Without it, the slope is never small.
        possible = values > logs[0]
        targets = values[possible] + np.log(-np.expm1(logs[0] - values[possible]))
        means, logs = means[1:], logs[1:]
    # Each term alone reaches the target right of the root, from where Newton's method cannot overshoot.
    found = ((targets[:, None] - logs) / means + means / 2).min(1)
    for _ in range(100):
        loss, slope = _loss(found, means, logs)
        found -= (loss - targets) / slope
        if (np.abs(loss - targets) <= 1e-11 * (1 + np.abs(targets))).all():
            break
    outputs[possible] = found
    return outputs

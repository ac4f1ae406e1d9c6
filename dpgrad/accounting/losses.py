"""One step's privacy loss, as a distribution on a grid that can only overstate it.

A step's output is P = (1 - rate) N(0, sigma²) + rate N(1, sigma²) with the record, and Q = N(0, sigma²)
without it. The loss is log(P / Q) under P for removing the record, and log(Q / P) under Q for adding it.

The outputs between two neighbouring knots are shared between those two so that both P and Q keep their
mass. The real pair is then a post-processing of the discrete one, and so every composition of discrete
pairs bounds the real composition (Doroshenko et al. 2022, "Connect the Dots").
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import special

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

NORMAL_POINTS = np.linspace(-12, 12, 481)
NORMAL_WEIGHTS = special.softmax(-(NORMAL_POINTS**2) / 2)


@dataclass(frozen=True)
class Losses:
    """The loss is `knots[i]` grid spacings with probability `masses[i]`, and infinite with `infinite`."""

    knots: Integers
    masses: Floats
    infinite: float


def divergence(sigma: float, rate: float) -> float:
    """About the mean loss of removing a record. It only sets the scale of the grid."""
    absent = _loss(NORMAL_POINTS / sigma - 0.5 / sigma**2, rate)
    present = _loss(NORMAL_POINTS / sigma + 0.5 / sigma**2, rate)
    return abs(float(NORMAL_WEIGHTS @ ((1 - rate) * absent + rate * present)))


def span(sigma: float, rate: float, tail: float) -> tuple[float, float]:
    """Losses below and above which lies a probability of about `tail` at most."""
    far = -float(special.ndtri(tail / 2))
    far_if_drawn = -float(special.ndtri(min(tail / 2 / rate, 0.5)))
    middle = 0.5 / sigma**2
    lowest = (middle if rate == 1 else -middle) - far / sigma
    highest = max(far / sigma - middle, far_if_drawn / sigma + middle)
    low, high = _loss(np.array([lowest, highest]), rate)
    return float(low), float(high)


def discretise(
    sigma: float, rate: float, bounds: tuple[float, float], spacing: float, bits: int
) -> tuple[Losses, Losses]:
    """The losses of removing and of adding a record, on knots that cover `bounds`."""
    knots = knots_over(bounds, spacing, bits)
    losses = knots.astype(np.float64) * spacing
    plain = _plain_loss(losses, rate)
    # Bins 0 and -1 are the two tails. `absent` and `present` are the bins' log masses under each normal.
    edges = np.concatenate([[-np.inf], sigma * plain, [np.inf]])
    absent, present = log_bins(edges + 0.5 / sigma), log_bins(edges - 0.5 / sigma)
    total = (1 - rate) * np.exp(absent) + rate * np.exp(present)
    # `surplus` is P - exp(loss) Q of the bin above each knot, in a form in which 1 - rate has cancelled.
    surplus = rate * (np.exp(present[1:]) - np.exp(plain + absent[1:]))
    impossible = np.isneginf(plain)
    surplus[impossible] -= (np.expm1(losses[impossible]) + rate) * np.exp(absent[1:][impossible])
    removing, adding = shared_out(knots, losses, total, surplus, math.exp(absent[0]))
    return (removing, removing) if rate == 1 else (removing, adding)  # At rate 1 the pair is symmetric.


def shared_out(
    knots: Integers, losses: Floats, total: Floats, surplus: Floats, below: float
) -> tuple[Losses, Losses]:
    """Both directions, from P's mass in each bin, the surplus above each knot, and Q's mass below all."""
    raised = np.clip(surplus / -np.expm1(-np.diff(losses, append=np.inf)), 0, total[1:])
    masses = total[1:] - raised
    masses[1:] += raised[:-1]
    masses[0] += total[0]
    removing = Losses(knots, masses, float(raised[-1]))
    return removing, Losses(-knots[::-1], (masses * np.exp(-losses))[::-1], below)


def knots_over(bounds: tuple[float, float], spacing: float, bits: int) -> Integers:
    return _knots(math.floor(bounds[0] / spacing), math.floor(bounds[1] / spacing) + 1, bits)


def _knots(low: int, high: int, bits: int) -> Integers:
    """The whole numbers of at most `bits` significant bits that cover `low` to `high`.

    So a long tail needs few knots, and those of a grid twice as fine include these.
    """
    doublings = max(max(-low, high).bit_length() - bits + 1, 1)
    octave = np.arange(1 << (bits - 1), 1 << bits)
    positive = np.concatenate(
        [np.arange(1, octave[0]), (octave << np.arange(doublings + 1)[:, None]).ravel()]
    )
    every = np.concatenate([-positive[::-1], [0], positive])
    return every[np.searchsorted(every, low, "right") - 1 : np.searchsorted(every, high) + 1]


def _loss(plain: Floats, rate: float) -> Floats:
    """The loss of an output whose loss without sampling is `plain`."""
    if rate == 1:
        return plain
    near = np.log1p(rate * np.expm1(plain.clip(max=500)))
    return np.where(plain < 500, near, np.logaddexp(math.log1p(-rate), math.log(rate) + plain))


def _plain_loss(losses: Floats, rate: float) -> Floats:
    """The inverse of `_loss`, and -inf for losses that are too low to occur."""
    if rate == 1:
        return losses
    with np.errstate(divide="ignore"):
        near = np.log1p((np.expm1(losses.clip(max=50)) / rate).clip(min=-1))
    return np.where(losses < 50, near, losses - math.log(rate))


def log_bins(edges: Floats) -> Floats:
    """The log of the standard normal's mass between neighbouring edges, accurate in both tails."""
    tails = special.log_ndtr(-np.abs(edges))
    larger, smaller = np.maximum(tails[:-1], tails[1:]), np.minimum(tails[:-1], tails[1:])
    with np.errstate(divide="ignore", invalid="ignore"):
        logs = np.where(edges[:-1] < edges[1:], larger + np.log(-np.expm1(smaller - larger)), -np.inf)
    for middle in np.flatnonzero((edges[:-1] < 0) & (edges[1:] > 0)):
        logs[middle] = math.log(special.erf(np.abs(edges[middle : middle + 2]) / math.sqrt(2)).sum() / 2)
    return logs

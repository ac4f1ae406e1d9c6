"""A lower bound on epsilon from one training run (Steinke, Nasr and Jagielski 2023, Corollary 5.4).

A fair coin put each canary in the data or left it out. Those with the highest scores are guessed to be in,
and those with the lowest to be out. Privacy limits how many guesses can be right.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import optimize, special, stats

from dpgrad.accounting.base import Floats
from dpgrad.errors import require_count, require_number

_FEWEST_GUESSES = 8  # Fewer can show nothing at a usual confidence, and would only add to the correction.
_MOST_EPSILON = 30.0  # More would take over e^30 right guesses to show.


@dataclass(frozen=True)
class Audit:
    """What `audit` found.

    Attributes:
        epsilon: The run's true epsilon is at least this. A low bound proves nothing.
        delta: The delta at which it holds.
        confidence: The probability with which it holds.
        canaries: How many there were.
        guesses: How many of them were guessed at.
        correct: How many of those guesses were right.
    """

    epsilon: float
    delta: float
    confidence: float
    canaries: int
    guesses: int
    correct: int


def audit(
    member_scores: Any,
    other_scores: Any,
    *,
    delta: float,
    confidence: float = 0.95,
    guesses: int | None = None,
) -> Audit:
    """Bound epsilon from below, by how well scores tell the canaries that were trained on from the others.

    A fair coin must have put each canary in the data or left it out. See docs/audits.md.

    Args:
        member_scores: One for each canary that was in the data. A higher score must speak for membership,
            as a negated loss does.
        other_scores: One for each canary that was left out.
        delta: The delta at which the bound is to hold.
        confidence: The probability with which it is to hold.
        guesses: How many canaries to guess at, half with the highest scores and half with the lowest. Fix it
            before you see the scores. By default several numbers are tried, which share the chance of error.

    Returns:
        An `Audit`.

    Example:
        >>> import dpgrad
        >>> dpgrad.audit(range(100, 200), range(100), delta=1e-5).epsilon > 3
        True
    """
    members, others = _scores("member_scores", member_scores), _scores("other_scores", other_scores)
    delta, confidence = require_number("delta", delta, zero=True), require_number("confidence", confidence)
    for name, value in (("delta", delta), ("confidence", confidence)):
        if value >= 1:
            raise ValueError(f"{name} is a probability and must be below 1, but is {value:g}.")
    canaries = len(members) + len(others)
    if guesses is not None and require_count("guesses", guesses) > canaries:
        raise ValueError(f"guesses must be at most the {canaries} canaries, but is {guesses}.")
    trials = _trials(canaries) if guesses is None else [(guesses - guesses // 2, guesses // 2)]
    right_in, right_out = _right_from_top(members, others), _right_from_top(-others, -members)
    counts = [(int(high + low), int(right_in[high] + right_out[low])) for high, low in trials]
    error = (1 - confidence) / len(trials)
    epsilon, made, correct = max((_bound(canaries, *count, delta, error), *count) for count in counts)
    # If one side is larger, guessing it is right more often. That is no leak.
    head_start = abs(math.log(len(members) / len(others)))
    return Audit(max(epsilon - head_start, 0.0), delta, confidence, canaries, made, correct)


def _scores(name: str, given: Any) -> Floats:
    if isinstance(given, Mapping):
        raise ValueError(f"{name} is a dict, whose keys would be taken for the scores. Pass its values().")
    try:  # `tolist` also reads a tensor that has a gradient, or lies on a GPU.
        scores = np.array(given.tolist() if hasattr(given, "tolist") else list(given), dtype=np.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} must be a list of numbers, one for each canary: {error}") from None
    if scores.ndim != 1 or not scores.size:
        raise ValueError(
            f"{name} must hold one number for each of at least one canary, but has the shape {scores.shape}."
        )
    if np.isnan(scores).any():
        raise ValueError(f"{name} holds NaN, which has no rank. Give every canary a score.")
    return scores


def _trials(canaries: int) -> list[tuple[int, int]]:
    """How many to guess in, and how many out. No score has a say in this."""
    sides = [canaries // 2]
    while sides[-1] >= 2 * _FEWEST_GUESSES:
        sides.append(sides[-1] // 2)
    return [trial for side in sides for trial in ((side, side), (side, 0), (0, side))]


def _right_from_top(wanted: Floats, unwanted: Floats) -> np.ndarray:
    """Entry k counts the `wanted` among the k highest scores. In a tie, the wrong guesses come first."""
    order = np.argsort(-np.concatenate([unwanted, wanted]), kind="stable")
    return np.concatenate([[0], np.cumsum(order >= len(unwanted))])


def _bound(canaries: int, guesses: int, correct: int, delta: float, error: float) -> float:
    """The epsilon below which so many right guesses have a chance of at most `error`."""

    def excess(epsilon: float) -> float:
        right = special.expit(epsilon)
        # Delta can lift a count that fell short by i, with a chance of 2 * canaries * delta / i.
        short = np.cumsum(stats.binom.pmf(np.arange(correct - 1, -1, -1), guesses, right))
        lifted = 2 * canaries * delta * np.max(short / np.arange(1, correct + 1), initial=0)
        return float(stats.binom.sf(correct - 1, guesses, right) + lifted - error)

    return 0.0 if excess(0) >= 0 else float(optimize.brentq(excess, 0, _MOST_EPSILON, xtol=1e-9))

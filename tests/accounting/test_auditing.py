import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dpgrad


def scores_with(canaries, guesses, correct):
    """Half are members, and so many of the guesses at the two ends are right."""
    side, wrong = guesses // 2, guesses - correct
    top = [1] * (side - wrong // 2) + [0] * (wrong // 2)
    bottom = [0] * (side - (wrong - wrong // 2)) + [1] * (wrong - wrong // 2)
    members = canaries // 2 - sum(top + bottom)
    is_member = np.array(bottom + [1] * members + [0] * (canaries - guesses - members) + top, dtype=bool)
    return np.flatnonzero(is_member), np.flatnonzero(~is_member)


@pytest.mark.parametrize(
    ("canaries", "guesses", "correct", "delta", "epsilon"),
    [(1000, 100, 75, 1e-4, 0.6730), (1000, 100, 95, 1e-5, 2.1652), (100000, 1510, 1439, 1e-5, 2.6759)],
)
def test_reference_bounds(canaries, guesses, correct, delta, epsilon):
    result = dpgrad.audit(*scores_with(canaries, guesses, correct), delta=delta, guesses=guesses)
    assert (result.canaries, result.guesses, result.correct) == (canaries, guesses, correct)
    assert result.epsilon == pytest.approx(epsilon, abs=1e-4)


def test_all_right_has_a_closed_form():
    right = 0.05 ** (1 / 200)
    result = dpgrad.audit([1] * 100, [0] * 100, delta=0, guesses=200)
    assert result.epsilon == pytest.approx(math.log(right / (1 - right)))


def test_searching_costs_some_of_the_bound():
    scores = np.ones(100), np.zeros(100)
    searched, fixed = (dpgrad.audit(*scores, delta=1e-5, guesses=n).epsilon for n in (None, 200))
    assert 0.8 * fixed < searched < 0.95 * fixed


@pytest.mark.parametrize(("true", "share"), [(0, 0.5), (1, 0.5), (0, 0.1)])
def test_the_bound_is_wrong_no_more_often_than_its_confidence_allows(true, share):
    """The Laplace mechanism has exactly this epsilon, at every threshold in its tails."""
    chance, found = np.random.default_rng(0), []
    for _ in range(100):
        included = chance.random(400) < share
        scores = true * included + chance.laplace(size=400)
        found.append(dpgrad.audit(scores[included], scores[~included], delta=0, confidence=0.8).epsilon)
    assert np.mean(np.array(found) > true) <= 0.2 and np.median(found) >= 0.5 * true


@pytest.mark.parametrize("sizes", [(500, 500), (900, 100), (100, 900), (1, 1)])
def test_equal_scores_show_nothing(sizes):
    assert dpgrad.audit(*map(np.ones, sizes), delta=1e-5).epsilon == 0


@given(*[st.lists(st.integers(low, low + 5), min_size=20, max_size=40) for low in (4, 0)])
def test_only_the_ranks_matter(members, others):
    result = dpgrad.audit(members, others, delta=1e-5)
    moved = torch.tensor(members[::-1], dtype=torch.float64, requires_grad=True).exp()
    assert dpgrad.audit(moved, map(math.exp, others), delta=1e-5).canaries == result.canaries
    assert dpgrad.audit(3 * moved.log().round(), [3 * x for x in others], delta=1e-5) == result
    assert 0 <= dpgrad.audit(members, others, delta=1e-2, confidence=0.99).epsilon <= result.epsilon


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"member_scores": []}, "at least one canary"),
        ({"other_scores": [[1, 2]]}, "other_scores.*shape"),
        ({"other_scores": [1, math.nan]}, "NaN"),
        ({"member_scores": None}, "list of numbers"),
        ({"member_scores": {7: 0.0}}, "values"),
        ({"delta": 1}, "delta is a probability"),
        ({"confidence": 95}, "confidence is a probability"),
        ({"guesses": 5}, "at most the 4"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(ValueError, match=message):
        dpgrad.audit(**{"member_scores": [1, 2], "other_scores": [0, 1], "delta": 1e-5} | changes)

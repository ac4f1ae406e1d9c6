import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg

from dpgrad.accounting.goal import Goal
from dpgrad.accounting.window import tuned_window


@pytest.mark.parametrize(
    ("epochs", "epsilon", "errors"),
    [
        (1, 8, [12.49, 3.72, 3.03, 2.45]),
        (4, 8, [15.05, 7.44, 6.06, 4.96]),
        (16, 8, [20.11, 15.09, 12.90, 11.86]),
        (4, 2, [22.12, 25.43, 20.70, 16.93]),
    ],
)
def test_the_errors_are_the_reference_ones(epochs, epsilon, errors):
    """Those spend all of epsilon, and a run leaves 0.2% of it for a resume."""
    goal = Goal(epsilon, 1e-6, epochs / 2048, 2048)
    assert [goal.error(1), *map(goal.window_error, (2, 4, 16))] == pytest.approx(errors, rel=0.004)


@given(st.integers(2, 9), st.integers(1, 20), st.integers(1, 60))
def test_no_bin_and_no_first_steps_cost_more_than_their_epochs(size, bins, steps):
    window = tuned_window(size, bins, steps)
    noise = linalg.toeplitz(np.pad(window.weights, (0, steps))[:steps], np.zeros(steps))
    filtered = np.abs(np.linalg.inv(noise))
    shares = [
        np.square(filtered[:taken, first:taken:bins].sum(1)).sum() / -(-taken // bins)
        for taken in range(1, steps + 1)
        for first in range(min(bins, taken))
    ]
    assert 0.999 < max(shares) <= 1
    assert window.error == pytest.approx(np.sqrt(np.square(noise.cumsum(0)).sum() / steps))

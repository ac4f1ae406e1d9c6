import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg

from dpgrad.accounting.bands import strategy
from dpgrad.accounting.goal import Goal
from dpgrad.cli import main


@pytest.mark.parametrize(
    ("epochs", "epsilon", "independent", "eight", "best", "bands"),
    [
        (1, 1, (18.97, 0.5925), 8.987, (6.112, 1.1822), 64),
        (1, 8, (11.74, 0.3666), 4.995, (2.363, 0.6314), 256),
        (8, 8, (16.23, 0.5071), 8.040, (5.953, 1.1514), 64),
        (64, 1, (171.5, 5.3591), 175.9, (171.4, 7.5436), 2),
    ],
)
def test_reference_errors(epochs, epsilon, independent, eight, best, bands):
    goal = Goal(epsilon, 1e-5, epochs / 2048, 2048)
    # What 2 bands gain in the last row is less than their reserve costs.
    assert goal.bands_for("auto") == (1 if epochs == 64 else bands)
    found = goal.error(1), goal.run(1)[0], goal.error(8), goal.error(bands), goal.run(bands)[0]
    assert found == pytest.approx((*independent, eight, *best), rel=5e-3)


def dense_error(entries, steps):
    matrix = linalg.toeplitz(np.pad(entries, (0, steps - len(entries))), np.zeros(steps))
    return np.linalg.norm(np.linalg.inv(matrix).cumsum(0)) * np.linalg.norm(entries)


@given(st.integers(2, 12), st.integers(0, 60), st.integers(0, 100))
def test_no_nearby_strategy_is_better(bands, more, seed):
    entries, steps = np.array(strategy(bands, bands + more)), bands + more
    assert len(entries) == bands and np.linalg.norm(entries) == pytest.approx(1, abs=1e-12)
    nearby = entries + 0.01 * np.random.default_rng(seed).normal(size=bands)
    assert dense_error(entries, steps) <= dense_error(nearby, steps) * (1 + 1e-6)


def test_auto_keeps_to_the_memory_and_the_groups():
    assert [Goal(8, 1e-5, 1 / 64, 64).bands_for("auto", most) for most in (0.5, 3, 9)] == [1, 2, 8]
    assert Goal(8, 1e-5, 0.6, 64).bands_for("auto") == 1


def test_calibrate_shows_the_gain_and_the_memory(capsys):
    run = ["calibrate", "--epsilon", "8", "--sample-rate", str(1 / 256), "--steps", "2048"]
    for memory, words in {
        "1100": ["--noise-bands 64", "37%", "252 GB"],
        "80": ["--noise-bands 4,", "12 GB"],
        "16": ["No bands fit"],
    }.items():
        assert main([*run, "--parameters", "1e9", *["--memory", memory] * (memory != "16")]) == 0
        said = capsys.readouterr().out
        assert all(word in said for word in words)
    assert main([*run, "--noise-bands", "64", "--parameters", "1e9", "--memory", "80"]) == 0
    assert "Only 5 would fit" in capsys.readouterr().out
    assert main([*run, "--noise-bands", "8", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["history"][0][1:] == [1 / 32, 256] and result["banded"]["error"] == pytest.approx(
        8.04, 1e-3
    )
    assert main([*run, "--noise-bands", "257"]) == 1 and "at most 256" in capsys.readouterr().err

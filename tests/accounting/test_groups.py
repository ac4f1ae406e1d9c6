"""What a run gives to someone who owns several units."""

import math

import numpy as np
import pytest
import torch
from dp_accounting.pld import privacy_loss_distribution
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import dpgrad
from dpgrad.accounting import pld
from dpgrad.accounting.base import supposing
from tests.support import reference


def after(*history, kind="pld"):
    return supposing(dpgrad.create_accountant(kind), list(history))


# dp-accounting 0.6.0 gives the last figure on a grid of 1e-3, and the one before it on a grid of 1e-4.
@pytest.mark.parametrize("kind", ["pld", "rdp"])
@pytest.mark.parametrize(
    ("sigma", "size", "fine", "coarse"),
    [(2, 2, 1.332577, 1.3335), (2, 4, 2.893390, 2.8939), (4, 8, 2.685886, 2.6865)],
)
def test_known_figures(sigma, size, fine, coarse, kind):
    assert fine <= after((sigma, 0.01, 1000), kind=kind).get_epsilon(1e-5, group_size=size) <= coarse * 1.005


def test_a_history_of_several_settings_agrees_with_dp_accounting():
    history, total = [(3.0, 0.2, 10), (6.0, 0.05, 40)], None
    for sigma, rate, steps in history:
        weights = stats.binom.pmf(range(4), 3, rate)
        part = privacy_loss_distribution.from_mixture_gaussian_mechanism(
            sigma, range(4), weights, value_discretization_interval=1e-3
        ).self_compose(steps)
        total = part if total is None else total.compose(part)
    assert after(*history).get_epsilon(1e-6, 3) == pytest.approx(total.get_epsilon_for_delta(1e-6), rel=1e-3)


@given(st.floats(0.5, 20), st.floats(1e-3, 0.99), st.integers(2, 12))
def test_one_step_is_bounded_tightly_in_both_directions(sigma, rate, size):
    epsilon, x = (
        after((sigma, rate, 1)).get_epsilon(1e-4, size),
        np.linspace(-9 * sigma, size + 9 * sigma, 40001),
    )
    absent = stats.norm.pdf(x, 0, sigma)
    present = sum(stats.binom.pmf(j, size, rate) * stats.norm.pdf(x, j, sigma) for j in range(size + 1))

    def delta(at):
        pairs = ((present, absent), (absent, present))
        return max(np.maximum(p - math.exp(at) * q, 0).sum() * (x[1] - x[0]) for p, q in pairs)

    assert delta(epsilon) <= 1e-4 * (1 + 1e-3)
    assert epsilon == 0 or delta(0.99 * epsilon - 1e-4) > 1e-4


@given(st.floats(0.6, 10), st.floats(1e-4, 1), st.integers(1, 5000), st.integers(2, 300))
def test_it_grows_with_the_group_from_one_units_figure(sigma, rate, steps, size):
    run = after((sigma, rate, steps))
    assert pld.group_epsilon(run.history, 1e-5, 1) == pytest.approx(run.get_epsilon(1e-5), rel=2e-3, abs=1e-6)
    assert run.get_epsilon(1e-5) <= run.get_epsilon(1e-5, size) <= run.get_epsilon(1e-5, 2 * size)


def test_the_edges():
    assert after((8.0, 1.0, 10)).get_epsilon(1e-5, 4) == pytest.approx(
        after((2.0, 1.0, 10)).get_epsilon(1e-5)
    )
    mixed = after((8.0, 1.0, 10), (1e6, 0.1, 1)).get_epsilon(1e-5, 4)
    assert mixed == pytest.approx(after((2.0, 1.0, 10)).get_epsilon(1e-5), rel=2e-3)
    assert (after().get_epsilon(1e-5, 4), after((0.0, 0.1, 1)).get_epsilon(1e-5, 4)) == (0, math.inf)
    for size in (0, 1.5, True, 10**7):
        with pytest.raises(ValueError, match="group_size"):
            after((1.0, 0.1, 1)).get_epsilon(1e-5, group_size=size)


def test_the_engine_gives_it():
    engine, batch = dpgrad.PrivacyEngine(), {"x": torch.randn(10, 2)}
    made = reference.made_private(
        torch.nn.Linear(2, 1), batch, batch_size=2, engine=engine, noise_multiplier=2.0
    )
    reference.run_epoch(*made, lambda m, b: m(b["x"]).mean())
    assert engine.get_epsilon(1e-5, group_size=3) == after((2.0, 0.2, 5)).get_epsilon(1e-5, 3)

"""DPGRAD_GRID_POINTS=300 runs the seeded grid at length."""

import math
import os

import dp_accounting
import numpy as np
import pytest
from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism

import dpgrad


def spent(*history, kind=dpgrad.PLDAccountant):
    accountant = kind()
    accountant.history = list(history)
    return accountant


def grid_point(seed):
    """Half of the points have little noise, where the tails are heavy. One in twenty has rate 1."""
    low, high = np.log([[0.3, 1e-6, 1, 1e-10], [50 if seed % 2 else 1.5, 2, 1e6, 1e-2]])
    sigma, rate, steps, delta = np.exp(np.random.default_rng(seed).uniform(low, high)).tolist()
    return sigma, min(rate, 1.0), int(steps), delta


POINTS = int(os.environ.get("DPGRAD_GRID_POINTS", "6"))


def peer_epsilon(sigma, rate, steps, delta, spacing, pessimistic=True):
    step = from_gaussian_mechanism(
        sigma,
        sampling_prob=rate,
        value_discretization_interval=spacing,
        pessimistic_estimate=pessimistic,
        use_connect_dots=pessimistic,
    )
    return step.self_compose(steps).get_epsilon_for_delta(delta)


@pytest.mark.parametrize("seed", range(POINTS))
def test_epsilon_is_as_tight_as_the_pessimistic_estimate(seed):
    sigma, rate, steps, delta = grid_point(seed)
    delta = max(delta, 1e-13 * steps)  # The peer's round-off is near 1e-16 a step, and goes either way.
    epsilon = spent((sigma, rate, steps)).get_epsilon(delta)
    spacing = 1e-4 * max(epsilon / 60, 1)  # Its default, unless that needs too much memory.
    assert 0 <= epsilon <= peer_epsilon(sigma, rate, steps, delta, spacing) * 1.002 + 0.001


@pytest.mark.parametrize("seed", range(POINTS))
def test_epsilon_is_never_below_the_optimistic_estimate(seed):
    sigma, rate, steps, delta = grid_point(seed)
    steps = round(steps ** (1 / 3))  # The estimate loses half a spacing a step, and is soon just 0.
    epsilon = spent((sigma, rate, steps)).get_epsilon(delta)
    assert peer_epsilon(sigma, rate, steps, delta, 5e-4 / sigma**2, pessimistic=False) <= epsilon


def test_where_the_peers_default_grid_is_coarse_a_finer_one_agrees():
    run = (8.5, 5e-4, 160_000)
    assert spent(run).get_epsilon(1e-6) == pytest.approx(peer_epsilon(*run, 1e-6, spacing=2e-6), rel=1e-3)


@pytest.mark.parametrize("seed", range(POINTS + 12))
def test_epsilon_is_monotone_in_each_setting(seed):
    sigma, rate, steps, delta = grid_point(seed)
    epsilon = spent((sigma, rate, steps)).get_epsilon(delta)
    factor = (1.001, 1.02, 1.5)[seed % 3]
    assert spent((sigma / factor, rate, steps)).get_epsilon(delta) >= epsilon
    assert spent((sigma, min(rate * factor, 1), steps)).get_epsilon(delta) >= epsilon
    assert spent((sigma, rate, math.ceil(steps * factor))).get_epsilon(delta) >= epsilon
    assert spent((sigma, rate, steps)).get_epsilon(delta / factor) >= epsilon


@pytest.mark.parametrize(
    ("sigma", "rate", "steps", "delta", "rdp", "pld"),
    [
        (10, 4096 / 50000, 875, 1e-5, 0.988, 0.903),
        (21.1, 16384 / 50000, 250, 1e-5, 0.998, 0.912),
        (2.5, 16384 / 1281167, 71589, 8e-7, 7.927, 7.440),
    ],
)
def test_the_settings_of_de_et_al(sigma, rate, steps, delta, rdp, pld):
    run = (sigma, rate, steps)
    assert spent(run, kind=dpgrad.RDPAccountant).get_epsilon(delta) == pytest.approx(rdp, abs=1e-3)
    assert spent(run).get_epsilon(delta) == pytest.approx(pld, abs=1e-3)


def test_a_mixed_history_matches():
    history = [(1.1, 0.01, 300), (8.0, 1.0, 3), (2.0, 0.2, 7), (1.1, 0.01, 200), (9.0, 1.0, 1)]
    pld, rdp = dp_accounting.pld.PLDAccountant(), dp_accounting.rdp.RdpAccountant()
    for sigma, rate, steps in history:
        for peer in (pld, rdp):
            peer.compose(
                dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(sigma)), steps
            )
    for ours, peer in [(spent(*history), pld), (spent(*history, kind=dpgrad.RDPAccountant), rdp)]:
        assert ours.get_epsilon(1e-6) == pytest.approx(peer.get_epsilon(1e-6), rel=5e-4)
        assert ours.get_delta(1.5) == pytest.approx(peer.get_delta(1.5), rel=5e-3)


@pytest.mark.parametrize(
    "history",
    [
        [(0.45, 0.014, 73)],
        [(0.5, 0.1, 100)],
        [(0.6, 0.001, 2000)],
        [(1.0, 256 / 60000, 14100)],
        [(1.0, 0.5, 20)],
        [(5.0, 0.2, 200), (9.0, 1.0, 1)],
        [(3.0, 1.0, 1)],
        [(50.0, 0.01, 100)],
    ],
    ids=str,
)
def test_a_search_agrees_and_is_never_below(history):
    one = dp_accounting.ComposedDpEvent(
        [
            dp_accounting.SelfComposedDpEvent(
                dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(sigma)), steps
            )
            for sigma, rate, steps in history
        ]
    )
    for trials in (3, 5, 10, 100):
        peer = dp_accounting.rdp.RdpAccountant()
        peer.compose(dp_accounting.dp_event.RepeatAndSelectDpEvent(one, trials, math.inf))
        for delta, kind in [(1e-5, dpgrad.PLDAccountant), (1e-9, dpgrad.RDPAccountant)]:
            ours = spent((0, trials, 1), *history, kind=kind).get_epsilon(delta)
            assert 1 - 1e-7 <= ours / peer.get_epsilon(delta) <= 1.01

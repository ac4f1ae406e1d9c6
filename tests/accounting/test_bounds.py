"""The numerics against values computed in 50-digit arithmetic, and at extreme settings."""

import itertools
import math
import random

import mpmath
import numpy as np
import pytest
from scipy import stats

import dpgrad
from dpgrad.accounting import losses, rdp
from dpgrad.accounting.composition import Sum
from dpgrad.accounting.history import grouped

pytestmark = pytest.mark.filterwarnings("error")


def spent(*history, kind=dpgrad.PLDAccountant):
    accountant = kind()
    accountant.history = list(history)
    return accountant


@mpmath.workdps(50)
def exact_delta(sigma, rate, epsilon, adding=False):
    """Of one step."""
    sigma, rate, odds = mpmath.mpf(sigma), mpmath.mpf(rate), mpmath.exp(epsilon)
    ratio = ((1 / odds if adding else odds) - 1 + rate) / rate
    if ratio <= 0:
        return 0
    edge, side = sigma**2 * mpmath.log(ratio) + 0.5, 1 if adding else -1
    absent = mpmath.ncdf(side * edge / sigma)
    present = (1 - rate) * absent + rate * mpmath.ncdf(side * (edge - 1) / sigma)
    return absent - odds * present if adding else present - odds * absent


@pytest.mark.parametrize("rate", [1, 1 - 1e-15], ids=["closed form", "by FFT"])
@pytest.mark.parametrize(
    ("sigma", "steps", "delta"),
    [(0.3, 1, 1e-10), (0.3, 10**6, 1e-2), (1, 30, 1e-5), (50, 1, 1e-3), (50, 10**4, 1e-10), (5, 100, 1e-40)],
)
def test_never_below_the_exact_value_without_sampling(sigma, rate, steps, delta):
    accountant = spent((sigma, rate, steps))
    epsilon, whole = accountant.get_epsilon(delta), sigma / math.sqrt(steps)
    assert exact_delta(whole, 1, epsilon) <= delta < exact_delta(whole, 1, epsilon / 1.001)
    assert exact_delta(whole, 1, epsilon) <= accountant.get_delta(epsilon) <= 1.01 * delta


@pytest.mark.parametrize("delta", [1e-7, 1e-10, 1e-25])
@pytest.mark.parametrize(("sigma", "rate"), [(0.3, 1e-6), (0.5, 1e-3), (0.3, 0.9), (1, 0.1), (50, 0.5)])
def test_one_sampled_step_is_a_tight_bound(sigma, rate, delta):
    epsilon = spent((sigma, rate, 1)).get_epsilon(delta)
    assert exact_delta(sigma, rate, epsilon) <= delta < exact_delta(sigma, rate, epsilon / 1.002 - 0.001)


def test_many_tiny_steps_reach_the_central_limit():
    sigma, rate, steps = 21, 2.5e-6, 90_000
    whole = 1 / (rate * math.sqrt(steps * math.expm1(sigma**-2)))
    epsilon = spent((sigma, rate, steps)).get_epsilon(1e-6)
    assert exact_delta(whole, 1, epsilon * 1.001) < 1e-6 < exact_delta(whole, 1, epsilon / 1.001)


def test_a_long_run_with_heavy_tails_is_just_above_a_real_attack():
    """The attack accuses when any output is above a threshold, nearly the best if one step decides."""
    sigma, rate, steps = 0.42, 7.4e-6, 800_000
    thresholds = np.linspace(2, 5, 3001)
    absent = stats.norm.sf(thresholds / sigma)
    present = (1 - rate) * absent + rate * stats.norm.sf((thresholds - 1) / sigma)
    accused, found = (-np.expm1(steps * np.log1p(-chance)) for chance in (absent, present))
    attained = math.log(np.max((found - 1e-10) / accused))
    assert attained <= spent((sigma, rate, steps)).get_epsilon(1e-10) <= 1.01 * attained


@pytest.mark.parametrize("spacing", [2.0**-10, 0.25, 4.0])
@pytest.mark.parametrize("tail", [1e-3, 1e-20])
@pytest.mark.parametrize("adding", [False, True])
def test_any_grid_cut_and_tilt_bound_both_directions(adding, tail, spacing):
    part = losses.discretise(0.7, 0.6, losses.span(0.7, 0.6, tail), spacing, 9)[adding]
    assert part.masses.sum() + part.infinite == pytest.approx(1, abs=tail + 1e-14)
    for tilt in (0.0, 3.0):
        curve = Sum([part], [1], spacing).curve(tilt)
        for epsilon in (0, 0.1, 0.5, 0.9, 3, 30):
            exact = exact_delta(0.7, 0.6, epsilon, adding)
            assert curve.delta(epsilon) >= exact
            # No loss is raised by more than the gap between two knots.
            later = epsilon + max(spacing, epsilon / 128)
            assert curve.delta(later) <= exact * (1 + 1e-8) + 2 * (tail + curve.slack(later - spacing))


@pytest.mark.parametrize("tilt", [0.0, 0.3])
def test_round_off_is_covered_where_it_is_all_that_an_fft_returns(tilt):
    steps, spacing = 10**6, 2.0**-5
    coin = losses.Losses(np.array([-1, 1]), np.array([0.5, 0.5]), 0.0)
    curve = Sum([coin], [steps], spacing).curve(tilt)
    heads = np.arange(steps // 2, steps // 2 + 10_000)
    masses, loss = stats.binom.pmf(heads, steps, 0.5), (2 * heads - steps) * spacing
    for epsilon in range(0, 400, 20):
        exact = masses @ -np.expm1((epsilon - loss).clip(max=0))
        assert exact <= curve.delta(epsilon) <= exact * (1 + 1e-6) + 2 * curve.slack(epsilon)


@pytest.mark.parametrize(
    ("sigma", "rate", "order"), [(0.3, 0.01, 1.1), (1, 0.5, 4.5), (20, 1e-3, 7), (0.6, 0.9, 3)]
)
def test_renyi_moments(sigma, rate, order):
    def integrand(x):
        return mpmath.npdf(x, 0, sigma) * (1 - rate + rate * mpmath.exp((x - 0.5) / sigma**2)) ** order

    with mpmath.workdps(30):
        sigma, rate = mpmath.mpf(sigma), mpmath.mpf(rate)
        exact = mpmath.log(mpmath.quad(integrand, mpmath.linspace(-14 * sigma, order + 14 * sigma, 15)))
    assert exact <= rdp._log_moments(float(sigma), float(rate), (order,))[0] <= exact * (1 + 1e-9)


@pytest.mark.parametrize("kind", [dpgrad.PLDAccountant, dpgrad.RDPAccountant])
def test_a_large_delta_gives_zero_and_not_a_negative_epsilon(kind):
    assert spent((10, 0.001, 10), kind=kind).get_epsilon(0.1) == 0


def test_a_tiny_delta_stays_below_the_renyi_bound():
    run = (1, 0.001, 10**5)
    ceiling = spent(run, kind=dpgrad.RDPAccountant).get_epsilon(1e-12)
    assert ceiling == pytest.approx(3.23, abs=0.005)
    assert spent(run).get_epsilon(1e-10) < spent(run).get_epsilon(1e-12) < 0.91 * ceiling


EXTREMES = itertools.product(
    [0, 1e-300, 1e-4, 0.02, 1, 1e8, 1e300],
    [5e-324, 1e-9, 0.5, 1 - 1e-16, 1],
    [1, 10**9, 10**15],
    [5e-324, 1e-200, 1e-5, 1 - 1e-16],
)


@pytest.mark.parametrize(("sigma", "rate", "steps", "delta"), random.Random(0).sample(list(EXTREMES), 40))
def test_extreme_settings_answer(sigma, rate, steps, delta):
    ours, ceiling = spent((sigma, rate, steps)), spent((sigma, rate, steps), kind=dpgrad.RDPAccountant)
    assert 0 <= ours.get_epsilon(delta) <= ceiling.get_epsilon(delta)
    assert 0 <= ours.get_delta(1) <= ceiling.get_delta(1) <= 1


def test_two_thousand_settings():
    history = [(3 + i / 2000, 0.02 + i * 1e-6, 1) for i in range(2000)]
    blocks = [history[start : start + 100] for start in range(0, 2000, 100)]
    least = spent(*[(block[-1][0], block[0][1], 100) for block in blocks]).get_epsilon(1e-5)
    most = spent(*[(block[0][0], block[-1][1], 100) for block in blocks]).get_epsilon(1e-5)
    assert least < spent(*history).get_epsilon(1e-5) < most < 1.03 * least


def test_merging_settings_only_overstates():
    history = [(1 + i / 200, 0.01 + i * 1e-5, 2) for i in range(200)]
    merged = grouped(history, 16)
    assert len(merged) <= 16
    assert sum(steps for _, _, steps in merged) == 400
    exact, rounded = (spent(*runs, kind=dpgrad.RDPAccountant).get_epsilon(1e-5) for runs in (history, merged))
    assert exact < rounded < 1.3 * exact


@pytest.mark.parametrize("rate", [1, 1 - 1e-12])
def test_the_tradeoff_curve_of_a_gaussian(rate):
    false_positives = np.array([0, 1e-6, 1e-3, 0.05, 0.3, 0.9, 1])
    exact = stats.norm.cdf(stats.norm.isf(false_positives) - 1)
    curve = spent((4, rate, 16)).get_tradeoff_curve(false_positives)
    looser = spent((4, rate, 16), kind=dpgrad.RDPAccountant).get_tradeoff_curve(false_positives)
    assert np.all((exact - 2e-4 <= curve) & (curve <= exact) & (looser <= exact))


def test_no_threshold_attack_beats_the_curve_of_a_sampled_step():
    thresholds = np.linspace(-3, 5, 30)
    accused = stats.norm.sf(thresholds)
    missed = 0.7 * stats.norm.cdf(thresholds) + 0.3 * stats.norm.cdf(thresholds - 1)
    accountant = spent((1, 0.3, 1))
    assert np.all(accountant.get_tradeoff_curve(accused) <= missed)
    assert np.all(accountant.get_tradeoff_curve(missed) <= accused)
    assert accountant.get_tradeoff_curve(accused[15:]) == pytest.approx(missed[15:], abs=1e-4)

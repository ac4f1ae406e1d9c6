import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dpgrad
from dpgrad.accounting.base import supposing
from dpgrad.accounting.budget import Budget

PLAN = {"target_epsilon": 2, "target_delta": 1e-5, "sample_rate": 0.03}


def epsilon_of(history, delta=1e-5, accountant="pld"):
    return supposing(dpgrad.create_accountant(accountant), history).get_epsilon(delta)


def between(low, high):
    return st.floats(math.log(low), math.log(high)).map(math.exp)


class Counting(dpgrad.PLDAccountant):
    def __init__(self):
        super().__init__()
        self.questions = []

    def get_epsilon(self, delta):
        self.questions.append(len(self.history))
        return super().get_epsilon(delta)


def train(accountant, budget, setting):
    """Steps until one is refused, and returns that one."""
    while budget.allows(accountant, *(step := setting(len(accountant)))):
        accountant.step(noise_multiplier=step[0], sample_rate=step[1])
    return (*step, 1)


@settings(max_examples=15)
@given(
    between(0.05, 50),
    between(1e-10, 1e-5),
    between(1e-4, 1),
    between(1, 1e5).map(round),
    st.sampled_from(["pld", "rdp"]),
)
def test_calibration_spends_nearly_all_and_never_more(epsilon, delta, rate, steps, accountant):
    sigma = dpgrad.get_noise_multiplier(
        target_epsilon=epsilon, target_delta=delta, sample_rate=rate, steps=steps, accountant=accountant
    )
    assert 0.995 * epsilon <= epsilon_of([(sigma, rate, steps)], delta, accountant) <= epsilon


@pytest.mark.parametrize(
    ("rate", "epochs", "steps"), [(0.64, 3, 6), (1 / 49, 1, 49), (0.1, 0.25, 3), (1, 2, 2)]
)
def test_an_epoch_is_the_loaders(rate, epochs, steps):
    plan = PLAN | {"sample_rate": rate}
    assert dpgrad.get_noise_multiplier(**plan, epochs=epochs) == dpgrad.get_noise_multiplier(
        **plan, steps=steps
    )


def test_calibration_counts_what_was_spent():
    before = [(1.5, 0.02, 200)]
    sigma = dpgrad.get_noise_multiplier(**PLAN, steps=100, history=before, epsilon_tolerance=1e-6)
    assert 2 - 1e-6 <= epsilon_of([*before, (sigma, 0.03, 100)]) <= 2
    with pytest.raises(ValueError, match="spent already"):
        dpgrad.get_noise_multiplier(**PLAN, steps=100, history=[(0.5, 0.5, 100)])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target_epsilon": math.nan}, "target_epsilon"),
        ({"target_epsilon": 0}, "target_epsilon"),
        ({"target_delta": 1}, "target_delta"),
        ({"sample_rate": 1.5}, "sample_rate"),
        ({"steps": 0}, "steps"),
        ({"steps": 10**400}, "steps"),
        ({"steps": None}, "exactly one"),
        ({"epochs": 1}, "exactly one"),
        ({"steps": None, "epochs": 1e308}, "steps"),
        ({"sample_rate": 1e-7}, "protects no record"),
        ({"epsilon_tolerance": -1}, "epsilon_tolerance"),
        ({"target_epsilon": 1e-4, "accountant": "rdp"}, "No noise multiplier"),
    ],
)
def test_bad_plans_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        dpgrad.get_noise_multiplier(**PLAN | {"steps": 10} | change)


def test_unknown_arguments_raise():
    with pytest.raises(TypeError, match="stepz"):
        dpgrad.get_noise_multiplier(**PLAN, steps=10, stepz=10)


@pytest.mark.parametrize(("rate", "steps"), [(1, 1), (0.3, 7), (1e-3, 300), (256 / 60000, 14063)])
@pytest.mark.parametrize("before", [[], [(2.0, 0.01, 40), (3.0, 0.01, 1)]])
def test_a_budget_allows_exactly_the_planned_steps(rate, steps, before):
    sigma = dpgrad.get_noise_multiplier(**PLAN | {"sample_rate": rate}, steps=steps, history=before)
    accountant = Counting()
    accountant.history = [list(run) for run in before]
    train(accountant, Budget(2, 1e-5), lambda _: (sigma, rate))
    assert accountant.history == [*before, (sigma, rate, steps)]
    assert len(accountant.questions) < 40


@pytest.mark.parametrize(
    "setting",
    [
        lambda step: (4 * 0.999**step, 0.1),
        lambda step: (3 + step / 500, 0.1),
        lambda step: (3 + step % 2, 0.1),
        lambda step: (4 * 0.9 ** (step // 50), 0.1),
        lambda step: (4, 0.05 + step / 2000),
        lambda step: (4 if step < 30 else 0.5, 0.1),
    ],
    ids=["falling", "rising", "alternating", "staircase", "growing batches", "cliff"],
)
def test_a_budget_under_a_schedule_stops_at_the_right_step(setting):
    accountant = Counting()
    refused = train(accountant, Budget(1.5, 1e-5), setting)
    assert epsilon_of(accountant.history) <= 1.5 < epsilon_of([*accountant.history, refused])
    assert len(accountant.questions) < 45


def test_a_budget_notices_a_changed_history():
    budget, accountant = Budget(2, 1e-5), supposing(dpgrad.PLDAccountant(), [(5, 0.01, 3), (4, 0.01, 10)])
    start = list(accountant.history)
    for changed in (
        [(0.5, 0.5, 3), (4, 0.01, 10)],
        [(5, 0.01, 3), (0.5, 0.5, 10)],
        [(5, 0.01, 3), (4, 0.01, 10**6)],
        [*start, (0.5, 0.5, 1)],
        [(0.5, 0.5, 1)],
    ):
        accountant.history[:] = start
        assert budget.allows(accountant, 4, 0.01)
        assert not budget.allows(accountant, 0, 0.01)
        assert budget.allows(accountant, 4, 0.01)
        accountant.history[:] = changed
        assert not budget.allows(accountant, 4, 0.01)
        assert accountant.history == changed


@pytest.mark.parametrize(("epsilon", "delta"), [(math.nan, 1e-5), (0, 1e-5), (1, 0), (1, 1)])
def test_bad_budgets_are_refused(epsilon, delta):
    with pytest.raises(ValueError, match="must be"):
        Budget(epsilon, delta)

import itertools
import math
import sys

import pytest
import torch

import dpgrad
from dpgrad.accounting.budget import Budget
from dpgrad.mechanism.ledger import Ledger
from tests.support.runs import Run, network

SCHEDULES = {
    "ExponentialNoise": ({"gamma": 0.5}, [2, 1, 0.5, 0.25, 0.125]),
    "StepNoise": ({"step_size": 2, "gamma": 3}, [2, 2, 6, 6, 18]),
    "LambdaNoise": ({"noise_lambda": lambda n: n + 2}, [4, 6, 8, 10, 12]),
    "ExponentialGradClip": ({"gamma": 0.5}, [2, 1, 0.5, 0.25, 0.125]),
    "StepGradClip": ({"step_size": 2, "gamma": 3}, [2, 2, 6, 6, 18]),
    "LambdaGradClip": ({"scheduler_function": lambda n: n + 2}, [4, 6, 8, 10, 12]),
}


def scheduled(name, library=dpgrad):
    run = Run(noise_multiplier=2, max_grad_norm=2)
    setting = "noise_multiplier" if "Noise" in name else "max_grad_norm"
    schedule = getattr(library, name)(run.optimizer, **SCHEDULES[name][0])
    return run, schedule, lambda: getattr(run.optimizer, setting)


@pytest.mark.parametrize("name", SCHEDULES)
def test_each_step_has_the_scheduled_value(name):
    (run, schedule, value), seen = scheduled(name), []
    run.train(5, lambda: (seen.append(value()), schedule.step()))
    assert seen == SCHEDULES[name][1]
    assert [s for s, _, steps in run.history for _ in range(steps)] == (seen if "Noise" in name else [2] * 5)


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_saved_state_goes_on_also_one_of_opacus(name):
    import opacus.schedulers

    for library in (dpgrad, opacus.schedulers):
        (_, first, _), (_, second, value) = scheduled(name, library), scheduled(name)
        for _ in range(3):
            first.step()
        second.load_state_dict(first.state_dict())
        assert [value(), second.step() or value()] == SCHEDULES[name][1][3:]


def test_a_schedule_scales_per_layer_bounds_together():
    run = Run(clipping="per_layer", max_grad_norm=[1e-3, 2e-3, 3e-3, 4e-3], noise_multiplier=0)
    dpgrad.ExponentialGradClip(run.optimizer, gamma=0.5).step()
    batch = next(batch for batch in run.loader if len(batch[0]) > 1)
    run.backward([0 * rows + 3 for rows in batch])  # Equal records, whose sum is clipped whole.
    run.optimizer.step()
    norms = [p.grad.norm().item() * 5 / len(batch[0]) for p in run.model.parameters()]
    assert norms == pytest.approx([0.5e-3, 1e-3, 1.5e-3, 2e-3])


def lines_run_by(work):
    """Of the accounting and the ledger."""
    lines = itertools.count()

    def trace(frame, *_):
        if "accounting" in frame.f_code.co_filename or frame.f_code.co_filename.endswith("ledger.py"):
            next(lines)
            return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(earlier)
    return next(lines)


def test_a_scheduled_step_takes_no_more_work_after_a_long_history():
    work = []
    for steps in (100, 2000):
        run = Run(target_epsilon=50, steps=5000)
        schedule = dpgrad.ExponentialNoise(run.optimizer, gamma=1.0001)
        for _ in range(steps):
            run.engine.accountant.step(noise_multiplier=run.optimizer.noise_multiplier, sample_rate=0.25)
            schedule.step()
        run.train(4, schedule.step)
        work.append(lines_run_by(lambda: run.train(4, schedule.step)))  # noqa: B023
    assert 0 < work[1] <= work[0]


@pytest.mark.parametrize("steps", [300, 1200])
def test_a_schedule_uses_its_budget_up_with_few_questions_about_its_whole_history(steps):
    sizes = []

    class Counting(dpgrad.RDPAccountant):
        def get_epsilon(self, delta):
            sizes.append(len(self.history))
            return super().get_epsilon(delta, alphas=range(2, 20))

    ledger = Ledger(Counting())
    ledger.budget, sigma = Budget(3, 1e-5), 0.1 * steps**0.5
    while ledger.allows(sigma := sigma * 0.9 ** (1 / steps), 0.06):
        ledger.spend("run", sigma, 0.06)
    assert ledger.steps > steps / 2 and len(sizes) < 45 and sum(size > 66 for size in sizes) <= 3
    assert ledger.accountant.get_epsilon(1e-5) <= 3
    ledger.spend("run", sigma, 0.06)
    assert ledger.accountant.get_epsilon(1e-5) > 3


def test_bad_schedules_are_refused():
    optimizer = Run().optimizer
    with pytest.raises(ValueError, match="make_private returned"):
        dpgrad.ExponentialNoise(torch.optim.SGD(network().parameters()), gamma=0.5)
    with pytest.raises(ValueError, match="gamma"):
        dpgrad.ExponentialGradClip(optimizer, gamma=math.nan)
    with pytest.raises(ValueError, match="step_size"):
        dpgrad.StepNoise(optimizer, step_size=0, gamma=0.5)
    with pytest.raises(ValueError, match="not that of a StepNoise"):
        dpgrad.StepNoise(optimizer, step_size=1, gamma=0.5).load_state_dict({"last_epoch": 3})
    schedule = dpgrad.LambdaNoise(optimizer, noise_lambda=lambda n: 1 - 2 * n)
    with pytest.raises(ValueError, match="noise_multiplier"):
        schedule.step()
    assert (optimizer.noise_multiplier, schedule.last_epoch) == (1, 0)

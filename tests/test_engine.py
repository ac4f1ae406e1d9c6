"""Budgets, reports, and the settings that are refused or warned of."""

import json
import math
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import dpgrad
from tests.support.runs import DELTA, Run, dataset, network


@pytest.mark.parametrize("accountant", ["pld", "rdp"])
@pytest.mark.parametrize(("plan", "steps"), [({"epochs": 2}, 8), ({"epochs": 0.3}, 2), ({"steps": 5}, 5)])
def test_pitfall_training_past_the_plan(accountant, plan, steps):
    run = Run(engine=dpgrad.PrivacyEngine(accountant=accountant), target_epsilon=1, **plan).train(steps)
    weights, state = run.weights, run.state()
    for _ in range(2):
        with pytest.raises(dpgrad.PrivacyError, match="budget"):
            run.train(1)
    assert torch.equal(run.weights, weights) and all(p.grad is None for p in run.model.parameters())
    assert run.state()["param_groups"] == state["param_groups"]
    assert 0.995 <= run.engine.get_epsilon(DELTA) <= 1


def test_lowering_the_noise_cannot_overspend():
    run = Run(target_epsilon=2, steps=20).train(2)
    with pytest.raises(dpgrad.PrivacyError, match="budget"):
        run.train(18, dpgrad.ExponentialNoise(run.optimizer, gamma=0.8).step)
    run.optimizer.noise_multiplier = 0
    with pytest.raises(dpgrad.PrivacyError, match="budget"):
        run.train(1)
    assert run.engine.get_epsilon(DELTA) <= 2


def test_a_second_target_covers_the_first_run():
    first = Run(target_epsilon=1, steps=3).train(3)
    with pytest.raises(ValueError, match="spent already"):
        Run(engine=first.engine, target_epsilon=0.5, steps=3)
    second = Run(engine=first.engine, model=first.model, optimizer=first.optimizer, target_epsilon=2, steps=4)
    assert 1.99 <= second.train(4).engine.report()["epsilon"] <= 2
    with pytest.raises(dpgrad.PrivacyError, match="latest make_private"):
        first.train(1)


def test_two_models_of_one_engine_share_neither_draws_nor_noise():
    options = {"seed": 0, "loader": DataLoader(dataset(200), 50), "noise_multiplier": 1e9}
    one = Run(**options)
    other = Run(engine=one.engine, **options)
    one.train(1), other.train(1)
    assert one.draws != other.draws and (one.gradients[0] - other.gradients[0]).norm() > 1e6
    assert one.history == [(1e9, 0.25, 2)]


def test_the_report_says_what_was_done():
    run = Run(noise_multiplier=2.0, clipping="automatic")
    assert run.engine.report(DELTA)["epsilon"] == 0
    run.train(2).optimizer.max_grad_norm = 0.5
    run.train(1).model.to_standard_module()
    report = json.loads(json.dumps(run.engine.report(DELTA, unit="patient"), allow_nan=False))
    expected = {
        "epsilon": run.engine.get_epsilon(DELTA),
        "delta": DELTA,
        "unit": "patient",
        "neighbouring_relation": "add_or_remove",
        "sampling": "poisson",
        "clipping": "automatic",
        "max_grad_norm": 0.5,
        "dataset_size": 20,
        "history": [[2.0, 0.25, 3]],
        "secure_mode": False,
        "budget": None,
    }
    assert {key: report[key] for key in expected} == expected and report["not_covered"]
    assert pickle.loads(pickle.dumps(run.engine)).report(DELTA, unit="patient") == report
    with pytest.raises(ValueError, match="Pass delta"):
        run.engine.report()
    with pytest.raises(ValueError, match="make_private first"):
        dpgrad.PrivacyEngine().report(DELTA)


def test_no_noise_gives_no_guarantee():
    assert Run(noise_multiplier=0).train(1).engine.get_epsilon(DELTA) == math.inf


def test_pitfall_fixed_batches_are_accounted_as_poisson():
    with pytest.warns(UserWarning, match="no amplification"):
        run = Run(poisson_sampling=False, target_epsilon=2, epochs=1).train(4)
    assert run.draws == [list(range(start, start + 5)) for start in range(0, 20, 5)]
    assert [entry[1:] for entry in run.history] == [(1.0, 4)]
    assert run.engine.report()["neighbouring_relation"] == "zero_out"
    assert Run(engine=run.engine).engine.report()["neighbouring_relation"] == "zero_out"


def test_a_delta_of_one_in_n_draws_a_warning():
    with pytest.warns(UserWarning, match="1/N"):
        run = Run(target_epsilon=1, target_delta=1 / 20, steps=1)
    for ask in (run.engine.get_epsilon, run.engine.report):
        with pytest.warns(UserWarning, match="1/N"):
            ask(0.1)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            ask(0.04)


_BAD = [math.nan, math.inf, -1, "1", None]
_TARGET = {"target_epsilon": 1, "steps": 2}


@pytest.mark.parametrize(
    ("name", "values", "others"),
    [
        ("noise_multiplier", _BAD, {}),
        ("max_grad_norm", [*_BAD, 0, [1.0] * 4], {}),
        ("max_grad_norm", [[1.0], [1, 1, 1, math.nan], []], {"clipping": "per_layer"}),
        ("max_physical_batch_size", [0, -1, 1.5], {}),
        ("pad_batches", [True], {}),
        ("clipping", ["other"], {}),
        ("strategy", ["other"], {}),
        ("loss_reduction", ["none"], {}),
        ("poisson_sampling", ["no", None], {}),
        ("unclipped_num_std", [math.nan, 0.5], {"clipping": "adaptive"}),
        ("target_unclipped_quantile", [math.nan, 1.5], {"clipping": "adaptive"}),
        ("target_epsilon", [*_BAD, 0], _TARGET),
        ("target_delta", [*_BAD, 0, 1.5], _TARGET),
        ("steps", [*_BAD, 0, 1.5], _TARGET),
        ("epochs", [*_BAD, 0], {"target_epsilon": 1}),
        ("epochs", [1], _TARGET),
    ],
)
def test_a_bad_setting_is_named_and_leaves_the_model_plain(name, values, others):
    for value in values:
        model = network()
        with pytest.raises(ValueError, match=name):
            Run(model=model, **{**others, name: value})
        model(torch.ones(2, 3).double()).sum().backward()
        assert all(p.grad is not None for p in model.parameters())


@pytest.mark.parametrize("options", [{"noise_multipler": 1}, {"noise_multiplier": 1, **_TARGET}])
def test_an_unknown_argument_raises(options):
    with pytest.raises(TypeError, match="noise_multip"):
        Run(**options)


def test_validation_without_wrapping():
    engine, model = dpgrad.PrivacyEngine(), nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    assert not engine.is_compatible(module=model)
    model = engine.get_compatible_module(model)
    assert engine.is_compatible(module=model, data_loader=DataLoader(dataset(), 5))
    with pytest.raises(dpgrad.PrivacyError, match="LBFGS"):
        engine.validate(module=model, optimizer=torch.optim.LBFGS(model.parameters()))

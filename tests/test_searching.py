import copy
import gc
import io
import json
import math
import pickle
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader

import dpgrad
from dpgrad import searching
from dpgrad.distributed import hosts
from dpgrad.mechanism.randomness import Randomness
from dpgrad.training import correlation
from tests.support import reference
from tests.support.ranks import run_on_ranks

EPSILON, DELTA = 6.0, 1e-5
RECORDS = torch.linspace(0.5, 1, 400)[:, None]


def loss(model, batch):
    return (model(batch) - batch).square().mean()


def untrained():
    nn.init.zeros_((model := nn.Linear(1, 1, bias=False)).weight)
    return model


def fit(engine, lr=0.5, *, model=None, size=200, stop=None, epsilon=EPSILON, **options):
    model = untrained() if model is None else model
    model, optimizer, _ = engine.make_private_with_epsilon(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=lr),
        data_loader=DataLoader(RECORDS, size),
        target_epsilon=epsilon,
        target_delta=DELTA,
        epochs=1,
        max_grad_norm=1.0,
        **options,
    )
    for update in optimizer.updates(loss):
        if update.step == stop:
            break
    return model


def public(model):
    with torch.no_grad():
        return loss(model, torch.ones(1, 1))


def searched(train, candidates=(0,), picks=(0, 0), **options):
    with mock.patch.object(searching, "_drawn", lambda *_: picks):
        return dpgrad.search(train, candidates, **{"minimize": True, "public_score": True} | options)


def by_rate(lr, engine, **options):
    return (model := fit(engine, lr, **options)), public(model)


@pytest.mark.filterwarnings("ignore:The model brings")
def test_one_epsilon_covers_the_search_and_goes_with_the_weights():
    best = searched(by_rate, [1e-3, 0.7, 40], [0, 2, 1, 0])
    report = best.engine.report()
    assert (
        best.candidate == 0.7
        and best.score == public(best.model)
        and type(best.engine) is dpgrad.PrivacyEngine
    )
    assert 0.995 * EPSILON < best.epsilon == report["epsilon"] <= EPSILON
    assert (report["searches"], report["steps"], report["sample_rate"]) == ([5], 2, 0.5)
    assert report["loss_checked"] and not report["warnings"]
    alone = dpgrad.RDPAccountant()
    alone.history = [(report["noise_multiplier"], 0.5, 2)]
    assert alone.get_epsilon(DELTA) < 0.75 * EPSILON

    best.engine.save_checkpoint(path=(file := io.BytesIO()), module=best.model)
    plain = best.model.to_standard_module()
    (loaded := nn.Linear(1, 1, bias=False)).load_state_dict(plain.state_dict())
    roads = [
        lambda engine: engine.account_for(json.loads(json.dumps(report))),
        lambda engine: engine.account_for(loaded),
        lambda engine: engine.accountant.compose(best.engine.accountant.state_dict()),
        lambda engine: engine.load_checkpoint(
            path=io.BytesIO(file.getvalue()), module=nn.Linear(1, 1, bias=False)
        ),
    ]
    for road in roads:
        road(engine := dpgrad.PrivacyEngine())
        assert engine.get_epsilon(DELTA) == best.epsilon
    assert pickle.loads(pickle.dumps(best.engine)).get_epsilon(DELTA) == best.epsilon
    fit(engine := dpgrad.PrivacyEngine(), model=pickle.loads(pickle.dumps(plain)), epsilon=8)
    assert 7.96 < engine.get_epsilon(DELTA) <= 8 and engine.report()["searches"] == [5]
    with pytest.raises(dpgrad.PrivacyError, match="no group epsilon"):
        best.engine.get_epsilon(DELTA, group_size=2)


def test_an_accountant_that_knows_no_searches_errs_safely():
    class Concentrated(dpgrad.IAccountant):
        def get_epsilon(self, delta):
            return sum(steps / sigma**2 if sigma else math.inf for sigma, _, steps in self.history)

    (own := Concentrated()).compose(searched(by_rate, [0.5]).engine.accountant)
    assert own.get_epsilon(DELTA) == math.inf


def test_nothing_that_is_kept_shows_the_number_of_trials():
    def kept(picks):
        best = searched(by_rate, [0.5], picks)
        report, state = best.engine.report(), best.engine._ledger.saved()
        return report | {"runs": sorted(report["runs"].values())}, state | {"by_optimizer": None}

    assert kept([0]) == kept([0, 0, 0])


def test_the_losers_are_freed():
    made = []

    def train(lr, engine):
        made.append(weakref.ref(model := untrained()))
        return by_rate(lr, engine, model=model)

    best = searched(train, [1e-3, 0.7], [0, 1, 0])
    gc.collect()
    assert [model() is not None for model in made] == [False, True, False] and best.candidate == 0.7


def test_the_number_of_trials_is_poisson_and_the_picks_are_uniform():
    draws = [searching._drawn(3, 4, Randomness(seed.to_bytes(32), secure=False)) for seed in range(3000)]
    found = np.bincount(np.minimum([len(picks) for picks in draws], 9), minlength=10)
    chances = np.append(stats.poisson.pmf(range(1, 9), 4), stats.poisson.sf(8, 4))
    assert not found[0] and stats.chisquare(found[1:], 3000 * chances / chances.sum()).pvalue > 1e-3
    assert stats.chisquare(np.bincount(np.concatenate(draws))).pvalue > 1e-3


@pytest.mark.parametrize(("minimize", "winner"), [(True, -1.0), (False, 2.0)])
def test_nan_loses(minimize, winner):
    best = searched(
        lambda score, engine: (fit(engine), score), [math.nan, 2.0, -1.0], [0, 1, 2, 0], minimize=minimize
    )
    assert best.score == winner


@pytest.mark.parametrize("noise", [{}, {"noise_window": 2}, {"noise_bands": 2}], ids=str)
def test_a_score_with_noise_is_inside_the_budget(noise):
    def train(lr, engine):
        model = fit(engine, lr, evaluations=1, **noise)
        return model, engine.evaluate(loss, DataLoader(RECORDS[::2]), module=model)

    best = searched(train, [1e-3, 0.7], [0, 1], public_score=False)
    assert best.candidate == 0.7 and 0.995 * EPSILON < best.epsilon <= EPSILON
    assert best.engine.report()["evaluations"] == 1


def test_a_winner_that_stopped_early_pays_for_the_whole_plan():
    def train(stop, engine):
        (other := nn.Linear(1, 1, bias=False)).load_state_dict(
            fit(engine, size=100, stop=stop, evaluations=1).to_standard_module().state_dict()
        )
        return copy.deepcopy(other), stop

    best = searched(train, [1, 4], [0, 1])
    assert best.engine.report()["steps"] == 1 and 0.995 * EPSILON < best.epsilon <= EPSILON
    (later := dpgrad.PrivacyEngine()).account_for(best.model)
    assert later.get_epsilon(DELTA) == best.epsilon


def test_candidates_that_plan_other_steps_are_refused_before_they_train():
    trained = []

    def train(size, engine):
        trained.append(fit(engine, size=size))
        return trained[-1], 0.0

    with pytest.raises(dpgrad.PrivacyError, match="plan different steps"):
        searched(train, [200, 100], [0, 1])
    assert len(trained) == 1


def with_the_same_model(_, engine, shared):
    return fit(engine, model=shared), 0.0


def with_the_same_parameter(_, engine, shared):
    (model := nn.Linear(1, 1, bias=False)).weight = shared.weight
    return fit(engine, model=model), 0.0


def with_another_engine(_, engine, shared):
    return fit(dpgrad.PrivacyEngine()), 0.0


def with_another_model(_, engine, shared):
    fit(engine)
    return shared, 0.0


def with_a_seed(_, engine, shared):
    return fit(engine, noise_generator=torch.Generator().manual_seed(0)), 0.0


def with_two_stages(_, engine, shared):
    fit(engine, epsilon=1)
    return fit(engine), 0.0


def with_a_stage_before(_, engine, shared):
    return fit(engine, model=fit(dpgrad.PrivacyEngine(), epsilon=1).to_standard_module()), 0.0


def with_a_stage_after(_, engine, shared):
    return fit(dpgrad.PrivacyEngine(), model=fit(engine).to_standard_module(), epsilon=9), 0.0


def with_no_budget(_, engine, shared):
    optimizer = torch.optim.SGD(shared.parameters())
    engine.make_private(
        module=shared,
        optimizer=optimizer,
        data_loader=DataLoader(RECORDS),
        noise_multiplier=1,
        max_grad_norm=1,
    )


def with_an_unplanned_evaluation(_, engine, shared):
    model = fit(engine)
    return model, engine.evaluate(loss, DataLoader(RECORDS[:9]), module=model, target_epsilon=9)


@pytest.mark.filterwarnings("ignore:The model brings")
@pytest.mark.parametrize(
    ("train", "message"),
    [
        (with_the_same_model, "earlier trial"),
        (with_another_engine, "engine that it is given"),
        (with_another_model, "engine that it is given"),
        (with_a_seed, "share their noise"),
        (with_two_stages, "only once"),
        (with_a_stage_before, "different histories"),
        (with_a_stage_after, "other steps than it had planned"),
        (with_no_budget, "make_private_with_epsilon"),
        (with_an_unplanned_evaluation, "planned 0 evaluations"),
        (with_the_same_parameter, "earlier trial"),
    ],
)
def test_trials_that_the_theorem_does_not_cover_are_refused(train, message):
    shared = nn.Linear(1, 1, bias=False)
    with pytest.raises(dpgrad.PrivacyError, match=message):
        searched(lambda candidate, engine: train(candidate, engine, shared))


@pytest.mark.parametrize("shared", [torch.zeros(1, 1), np.zeros((1, 1), np.float32)], ids=type)
def test_a_new_model_over_the_callers_memory_trains_a_copy(shared):
    def train(lr, engine):
        (model := untrained()).load_state_dict({"weight": torch.as_tensor(shared)}, assign=True)
        return by_rate(lr, engine, model=model)

    best = searched(train, [0.7, 40], [0, 1])
    assert not shared.any() and best.score == public(best.model)


def test_a_trials_step_equals_the_loop_over_single_records():
    """Without its noise. The weights were moved to memory of their own, and the bound clips every record."""
    start = nn.Sequential(nn.Linear(1, 3), nn.Tanh(), nn.Linear(3, 1)).double()
    nn.init.constant_(start[2].bias, 5)
    each = reference.record_gradients(start, lambda model, b: loss(model, b["x"]), {"x": RECORDS.double()})

    def train(_, engine):
        _, optimizer, _ = engine.make_private_with_epsilon(
            module=(plain := copy.deepcopy(start)),
            optimizer=torch.optim.SGD(plain.parameters(), lr=1),
            data_loader=DataLoader(RECORDS.double(), len(RECORDS)),
            target_epsilon=EPSILON,
            target_delta=DELTA,
            steps=1,
            max_grad_norm=0.5,
        )
        list(optimizer.updates(loss))
        return plain, 0.0

    with mock.patch("dpgrad.mechanism.noise.add_noise"):
        trained = dict(searched(train).model.named_parameters())
    moves = {name: (p - trained[name]).detach() * len(RECORDS) for name, p in start.named_parameters()}
    reference.assert_close(moves, reference.clipped_sum(each, 0.5))


def test_the_programs_seed_shows_no_trials_place():
    def first_weights(picks):
        torch.manual_seed(0)
        found = []
        searched(
            lambda _, engine: (fit(engine), found.append((float(torch.rand(())), np.random.rand())) or 0),
            picks=picks,
        )
        return found, torch.rand(())

    (one, after_one), (two, after_two) = first_weights([0]), first_weights([0, 0])
    assert len({value for pair in one + two for value in pair}) == 6 and after_one == after_two


def test_a_model_that_gives_nan_loses_to_a_poor_one():
    def train(weight, engine):
        nn.init.constant_(next((model := fit(engine, evaluations=1)).parameters()), weight)
        return model, engine.evaluate(loss, DataLoader(RECORDS[::2]), module=model, bounds=(0, 0.8))

    assert searched(train, [math.nan, 0.0], [0, 1], public_score=False).candidate == 0


def test_the_bands_do_not_go_by_the_memory_that_a_winner_holds(monkeypatch):
    monkeypatch.setattr(correlation, "free_bytes", mock.Mock(side_effect=[10**9, 16]))
    best = searched(lambda lr, engine: by_rate(lr, engine, size=25, noise_bands="auto"), [0.1])
    assert best.engine.report()["noise_bands"] == 4


def test_a_score_without_noise_needs_the_users_word():
    with pytest.raises(dpgrad.PrivacyError, match="public_score=True"):
        searched(by_rate, [0.5], public_score=False)


@pytest.mark.filterwarnings("ignore:The model brings")
def test_a_search_from_tuned_weights_counts_them():
    tuned = fit(dpgrad.PrivacyEngine(), epsilon=1).to_standard_module()
    best = searched(lambda lr, engine: by_rate(lr, engine, model=copy.deepcopy(tuned)), [0.5])
    assert best.engine.report()["steps"] == 4 and 0.995 * EPSILON < best.epsilon <= EPSILON


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"candidates": []}, "empty"),
        ({"candidates": {"lr": [1, 2]}}, "list its points"),
        ({"trials": 1}, "3 or more"),
        ({"trials": math.nan}, "finite"),
        ({"minimize": "loss"}, "minimize"),
        ({"train": lambda _, engine: 0.5}, "the model and its score, but gave: float"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dpgrad.search(**{"train": by_rate, "candidates": [1]} | arguments)


def search_on_ranks():
    tried = []

    def train(lr, engine):
        tried.append(lr)
        model = fit(engine, lr, model=nn.parallel.DistributedDataParallel(nn.Linear(1, 1, bias=False)))
        return model, lr * (-1) ** dist.get_rank()

    with mock.patch.object(hosts, "dist", wraps=dist) as spy:
        spy.group = dist.group
        dpgrad.search(train, [0.1], trials=3, public_score=True)
        tried.clear()
        best = dpgrad.search(train, [0.1, 0.2, 0.3], trials=6, public_score=True)
    spy.new_group.assert_called_once_with(backend="gloo")
    assert all(call.kwargs["group"] is not None for call in spy.broadcast_object_list.call_args_list)
    dist.all_gather_object(everyones := [None, None], (tried, best.candidate))
    assert everyones[0] == everyones[1] == (tried, max(tried))


def test_all_ranks_try_the_same_and_keep_the_same():
    run_on_ranks(search_on_ranks, 2)

"""Loops that drop draws, train nothing, or take a microbatch for an update."""

import contextlib
import itertools
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import dpgrad
from dpgrad import PrivacyError
from tests.support.census import Census, counter, records
from tests.support.runs import network

STRATEGIES = ["one_pass", "two_pass"]


@contextlib.contextmanager
def no_warning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert not [str(warning.message) for warning in caught]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_new_iterator_for_each_step_is_refused_with_microbatches(strategy):
    run = Census(max_physical_batch_size=6, strategy=strategy)
    with pytest.raises(PrivacyError, match="left after 1 of its 2 microbatches"):
        for _ in range(100):
            run.step(next(iter(run.loader)))
    assert run.members == Census().train(25).members[: len(run.members)]  # No draw was passed over.
    assert len(run.train().members) == run.accounted


def test_a_new_iterator_for_each_step_works_without_microbatches():
    run = Census()
    with no_warning():
        for _ in range(8):
            run.step(next(iter(run.loader)))
    assert run.members == Census().train(2).members


def up_to_its_length(loader):
    return itertools.islice(loader, len(loader))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_loop_that_stops_at_the_loaders_length_is_warned_and_then_refused(strategy):
    run = Census(batch_size=20, max_physical_batch_size=4, strategy=strategy)
    with pytest.warns(UserWarning, match="made no update"):
        run.train(1, up_to_its_length)
    with pytest.raises(PrivacyError, match=r"len\(loader\)"):
        run.train(1, up_to_its_length)
    assert run.accounted == 0


@pytest.mark.filterwarnings("ignore:With poisson_sampling=False")
def test_it_is_warned_even_if_it_happens_to_stop_after_an_update():
    run = Census(batch_size=10, max_physical_batch_size=5, poisson_sampling=False)
    with pytest.warns(UserWarning, match="only 1 of them"):
        run.train(1, up_to_its_length)


def test_an_unfinished_draw_is_reported_when_the_model_is_unwrapped():
    run = Census(batch_size=20, max_physical_batch_size=4)
    run.step(next(iter(run.loader)))
    with pytest.warns(UserWarning, match="made no update"):
        run.model.to_standard_module()


def test_leaving_after_an_update_and_looking_at_norms_are_fine():
    run = Census(batch_size=10, max_physical_batch_size=3)
    with no_warning():
        for batch in itertools.islice(run.loader, 5):
            run.backward(batch)
            assert run.model.per_sample_gradient_norms.max() == 100
        for steps in (1, 2, 3):
            for batch in run.loader:
                run.step(batch)
                if run.optimizer.steps == steps:
                    break
    assert run.accounted == 3


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("batch_size", [2, 20])  # Within a pass over the loader, and from pass to pass.
def test_gradients_that_are_thrown_away_are_refused(strategy, batch_size):
    run = Census(batch_size=batch_size, strategy=strategy)
    with pytest.raises(PrivacyError, match="thrown away"):
        for number, batch in enumerate(batch for _ in range(8) for batch in run.loader):
            run.optimizer.zero_grad()
            run.backward(batch)
            if number % 4 == 3:
                run.optimizer.step()


@pytest.mark.parametrize("large", [True, False])
def test_choosing_draws_by_their_size_is_refused_even_if_it_leaves_no_gap(large):
    run, passes = Census(), []
    with no_warning(), pytest.raises(PrivacyError, match="chooses them by their size"):
        for _ in range(500):
            batch = next(
                passes.append(iter(run.loader)) or passes[-1]
            )  # One that ends would hand its draw on.
            if len(batch) > 6 if large else len(batch) < 4:
                run.step(batch)
    assert run.accounted < 40


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("case", ["the original", "a new one on public batches", "with a closure"])
def test_a_plain_optimizer_is_refused(case, strategy):
    run = Census(strategy=strategy)
    public = "public" in case
    plain = torch.optim.Adam(run.model.parameters()) if public else run.plain
    batch = torch.stack(records(20)[:3]) if public else next(iter(run.loader))
    with pytest.raises(PrivacyError, match="plain optimizer.*to_standard_module"):
        if case == "with a closure":
            plain.step(lambda: run.backward(batch))
        run.backward(batch)
        plain.step()
    assert torch.equal(run.model.weight, counter().weight) and len(run.train().members) == 4


def test_a_plain_optimizer_does_not_step_on_a_gradient_that_escaped():
    run = Census()
    batch = next(iter(run.loader))
    (run.model(batch).sum() + (batch @ run.model.weight.T).sum()).backward()
    with pytest.raises(PrivacyError, match="plain optimizer"):
        run.plain.step()
    assert torch.equal(run.model.weight, counter().weight)


def test_plain_optimizers_that_have_gradients_to_use_are_left_alone():
    run, other = Census(), nn.Linear(2, 2)
    with no_warning():
        for batch in run.loader:
            run.backward(batch)
            other(torch.ones(2)).sum().backward()
            torch.optim.SGD(other.parameters()).step()
            assert run.optimizer.pre_step()
            run.plain.step()
    assert torch.equal(run.model.weight, Census().train().model.weight)


def test_a_plain_optimizer_on_a_grad_sample_module_is_warned_unless_it_has_gradients():
    model = dpgrad.GradSampleModule(nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters())
    model(torch.ones(3, 2)).mean().backward()
    with pytest.warns(UserWarning, match="trained nothing"):
        optimizer.step()
    for parameter in model.parameters():
        parameter.grad = parameter.grad_sample.mean(0)
    with no_warning():
        optimizer.step()


@pytest.mark.parametrize("public", [False, True])
def test_forms_that_no_step_can_use_are_not_kept(public):
    run, batches = Census(batch_size=1), []
    for batch in torch.stack(records(20)).split(1) if public else run.loader:
        run.backward(batch.expand(17, -1) if public else batch)
        batches.append(weakref.ref(run.model._tracker.latest))
    assert sum(bool(batch() and batch().held) for batch in batches) <= 2
    with pytest.raises(PrivacyError, match="did not yield" if public else "several batches"):
        run.optimizer.step()


SCHEDULES = {
    "learning rate": lambda run: torch.optim.lr_scheduler.LinearLR(run.optimizer, total_iters=50),
    "noise multiplier": lambda run: dpgrad.ExponentialNoise(run.optimizer, gamma=0.99),
    "clipping bound": lambda run: dpgrad.ExponentialGradClip(run.optimizer, gamma=0.99),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_scheduler_that_steps_on_each_microbatch_is_refused(name):
    run = Census(batch_size=10, max_physical_batch_size=2)
    schedule = SCHEDULES[name](run)
    with no_warning():
        for batch in run.loader:
            steps = run.optimizer.steps
            run.step(batch)
            if run.optimizer.steps > steps:
                schedule.step()
    with pytest.raises(PrivacyError, match=f"{name} changed between the microbatches"):
        for batch in run.loader:
            run.step(batch)
            schedule.step()
    assert run.accounted == 2


def test_a_module_that_holds_the_wrapper_loads_its_own_state():
    def holder(model):
        return nn.ModuleDict({"head": nn.Linear(1, 1), "inner": nn.Sequential(model)})

    source, target = holder(dpgrad.GradSampleModule(network())), holder(dpgrad.GradSampleModule(network()))
    for parameter in source.parameters():
        nn.init.normal_(parameter)
    state = source.state_dict()
    assert state.keys() == holder(network()).state_dict().keys()
    target.load_state_dict(state)
    assert all(map(torch.equal, target.parameters(), source.parameters()))
    state["inner.0.other"] = state.pop("inner.0.2.bias")
    assert target.load_state_dict(state, strict=False) == (["inner.0.2.bias"], ["inner.0.other"])


def test_the_loaders_batch_size_is_the_expected_logical_batch():
    run = Census(max_physical_batch_size=2)
    split = dpgrad.wrap_data_loader(data_loader=run.loader, max_batch_size=1, optimizer=run.optimizer)
    loaders = run.loader, split, dpgrad.DPDataLoader(records(50), sample_rate=0.1)
    assert [repr(loader.batch_size) for loader in loaders] == ["5"] * 3
    assert isinstance(run.loader, DataLoader) and len(run.loader.dataset) == 20

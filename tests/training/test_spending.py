"""What was spent stays with the model, and no secret leaves the process."""

import copy
import io
import multiprocessing
import pickle

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import dpgrad
from dpgrad import PrivacyError
from tests.support.census import SIGMA, Census, records
from tests.support.runs import Run, network

pytestmark = pytest.mark.filterwarnings("ignore:The model brings")


def by_hand(model, **options):
    return dpgrad.DPOptimizer(
        torch.optim.SGD(model.parameters(), 0.1),
        **{"noise_multiplier": SIGMA, "max_grad_norm": 1.0, "expected_batch_size": 5, **options},
        loss_reduction=model._tracker.loss_reduction,
    )


def test_a_new_optimizer_on_a_private_model_is_accounted():
    run = Census(max_physical_batch_size=4, pad_batches=True).train()
    earlier = run.optimizer
    run.use(by_hand(run.model, noise_multiplier=2 * SIGMA, generator=torch.Generator().manual_seed(0)))
    assert run.train().members == Census().train(2).members
    assert run.engine.accountant.history == [(SIGMA, 0.25, 4), (2 * SIGMA, 0.25, 4)]
    assert torch.pdist(nn.functional.normalize(torch.stack(run.noise))).min() > 0.5
    with pytest.raises(PrivacyError, match="another optimizer"):
        earlier.step()


def test_a_new_optimizer_keeps_to_the_budget():
    run = Run(target_epsilon=1, steps=2).train(2)
    run.optimizer = by_hand(run.model)
    with pytest.raises(PrivacyError, match="budget"):
        run.train(1)


def test_a_model_that_is_wrapped_again_by_hand_is_accounted_without_amplification():
    run = Census(max_physical_batch_size=15, pad_batches=True).train()
    run.model = dpgrad.GradSampleModule(run.model.to_standard_module(), loss_reduction="sum")
    run.use(by_hand(run.model))
    assert run.train().members == Census().train(2).members
    assert run.engine.accountant.history == [(SIGMA, 0.25, 4), (SIGMA, 1.0, 4)]


def reloaded(model):
    stream = io.BytesIO()
    torch.save(model, stream)
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


NEXT_MODELS = {
    "itself": lambda model: model,
    "unwrapped": lambda model: model.to_standard_module(),
    "fixed": dpgrad.ModuleValidator.fix,
    "pickled": reloaded,
    "unwrapped and pickled": lambda model: reloaded(model.to_standard_module()),
    "a part of another": lambda model: nn.Sequential(model._module[0], nn.Linear(4, 2).double()),
}


@pytest.mark.parametrize("how", NEXT_MODELS)
def test_a_new_engine_goes_on_from_what_the_model_has_spent(how):
    first = Run(target_epsilon=3, steps=3).train(3)
    with pytest.warns(UserWarning, match="brings 3 private steps"):
        second = Run(model=NEXT_MODELS[how](first.model), noise_multiplier=2.0).train(2)
    assert second.history == [*first.history, (2.0, 0.25, 2)] and len(first.engine.accountant) == 3
    assert Run(engine=first.engine, model=second.model).history == second.history


def test_a_frozen_part_has_spent_nothing_until_it_is_trained():
    backbone = nn.Linear(3, 3).double().requires_grad_(False)

    def with_new_head():
        model = nn.Sequential(backbone, nn.Linear(3, 2).double())
        return Run(model=model, optimizer=torch.optim.SGD(model[1].parameters()))

    def epoch(run):
        for batch in run.loader:
            run.backward(batch)
            run.optimizer.step()

    epoch(with_new_head())
    second = with_new_head()
    assert second.history == []
    backbone.requires_grad_()
    epoch(second)
    assert with_new_head().history == [(1.0, 0.25, 4)]


def test_a_notebook_cell_that_is_run_again():
    run = Run(seed=0).train(10)
    for steps in (20, 30):
        earlier, run = run, Run(seed=0, model=run.model, optimizer=run.optimizer, loader=run.loader).train(10)
        assert run.history == [(1.0, 0.25, steps)] and run.draws != earlier.draws


def test_a_target_that_the_model_has_used_up_is_refused_by_its_cause():
    first = Run(target_epsilon=1, steps=3).train(3)
    with pytest.raises(PrivacyError, match="brings 3 private steps"):
        Run(model=first.model, target_epsilon=0.9, steps=3)
    assert 1.99 < Run(model=first.model, target_epsilon=2, steps=3).train(3).engine.report()["epsilon"] <= 2


def test_a_checkpoint_and_a_model_that_know_the_same_steps_count_them_once(tmp_path):
    first = Run().train(3)
    path = first.save(tmp_path / "c.pt")
    assert Run(model=first.train(1).model).load(path).history == [(1.0, 0.25, 4)]
    dpgrad.PrivacyEngine().load_checkpoint(path=path, module=(model := network()))
    dpgrad.PrivacyEngine().save_checkpoint(path=path, module=model)
    assert Run(model=model).history == Run().load(path).history == [(1.0, 0.25, 3)]


def test_an_unwrapped_model_is_pickled_without_dpgrad():
    assert b"dpgrad" not in pickle.dumps(Run(grad_sample_mode="hooks").train(1).model.to_standard_module())


def in_a_fork(work):
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()

    def child():
        try:
            results.put(work())
        except Exception as error:
            results.put(repr(error))

    process = context.Process(target=child)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    return results.get()


def flat_noise(run):
    return torch.stack(run.noise).flatten().tolist()


@pytest.mark.parametrize("seed", [None, 0])
def test_a_forked_process_has_its_own_noise_and_draws(seed):
    run = Census(seed=seed)
    found = [in_a_fork(lambda: (flat_noise(run.train()), run.members)) for _ in range(2)]
    noise, members = zip(*found, (flat_noise(run.train()), run.members), strict=True)
    assert len({value for values in noise for value in values}) == 3 * 4 * 64
    assert len(set(map(str, members))) == 3


def test_a_forked_process_steps_neither_on_its_parents_draw_nor_on_its_weights():
    run = Census()
    batch = next(iter(run.loader))
    assert "in this process" in in_a_fork(lambda: run.step(batch))
    run.model.share_memory()
    assert "shares the weights" in in_a_fork(run.train)


@pytest.mark.parametrize("stepped", [False, True])
def test_no_pickle_holds_a_records_gradient_or_the_key(stepped):
    secret = 1234.56789
    loader = DataLoader([secret * record / 100 for record in records(20)], 20)
    run = Census(loader=loader, grad_sample_mode="hooks")
    run.backward(next(iter(run.loader)))
    if stepped:
        run.optimizer.step()
    leak = run.model.weight.grad_sample.max().numpy().tobytes()
    key = run.optimizer._run.source.randomness._key
    parts = run.model, run.model._module, list(run.model.parameters()), run.plain, run.engine
    for part in (*parts, copy.deepcopy(run.model), run.model.state_dict(keep_vars=True)):
        stream = io.BytesIO()
        torch.save(part, stream)
        assert leak not in stream.getvalue() and key not in stream.getvalue()
    assert leak in pickle.dumps(run.model.weight.grad_sample)  # Whoever asks for them gets them.
    for part in (run.optimizer, run.loader, run.loader.batch_sampler):
        with pytest.raises((TypeError, AttributeError), match="(?i)pickle"):
            pickle.dumps(part)


def test_a_copy_of_the_loader_repeats_no_draw():
    run = Census()
    loader, run.loader = run.loader, copy.deepcopy(run.loader)
    assert run.train().train(1, lambda _: loader).members == Census().train(2).members

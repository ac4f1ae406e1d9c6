"""Nothing is lost on resume, nothing is counted twice, and a bad file changes nothing."""

import io
import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

import dpgrad
from dpgrad.accounting.report import read_report
from tests.support import layouts
from tests.support.loops import told
from tests.support.ranks import run_on_ranks
from tests.support.runs import DELTA, Run, dataset, network, spending

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format_1"


def reloaded(state):
    stream = io.BytesIO()
    torch.save(state, stream)
    stream.seek(0)
    return torch.load(stream, weights_only=True)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"clipping": "adaptive"},
        {"clipping": "per_layer", "max_grad_norm": [0.1, 0.2, 0.3, 0.4]},
        {"max_physical_batch_size": 2},
        {"poisson_sampling": False, "loader": DataLoader(dataset(), 5, shuffle=True)},
        {"loader": DataLoader(dataset(), 5, num_workers=1)},
    ],
    ids=lambda options: "+".join(options),
)
@pytest.mark.parametrize("stop", [4, 6])
@pytest.mark.filterwarnings("ignore:With poisson_sampling=False")
def test_a_resumed_seeded_run_equals_the_unbroken_one(tmp_path, options, stop):
    whole = Run(seed=0, **options).train(11)
    first = Run(seed=0, **options).train(stop)
    second = Run(seed=0, **options).load(first.save(tmp_path / "c.pt")).train(11 - stop)
    assert first.draws + second.draws == whole.draws
    assert torch.equal(second.weights, whole.weights)
    assert spending(second.engine.report(DELTA)) == spending(whole.engine.report(DELTA))


def test_the_epoch_goes_on_where_it_stopped(tmp_path):
    run = Run().load(Run().train(5).save(tmp_path / "c.pt"))
    assert [len(list(run.loader)) for _ in range(2)] == [3, 4]


def test_schedulers_and_own_entries_come_back_from_a_file_object():
    def started():
        run = Run(seed=0)
        schedulers = {
            "noise_scheduler": dpgrad.LambdaNoise(run.optimizer, noise_lambda=lambda n: 1 + n / 10),
            "grad_clip_scheduler": dpgrad.StepGradClip(run.optimizer, step_size=2, gamma=0.5),
            "lr_scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(run.optimizer, 8),
        }
        return run, schedulers, lambda: [scheduler.step() for scheduler in schedulers.values()]

    (whole, _, tick), (first, saved, first_step), (second, loaded, second_tick) = [started() for _ in "abc"]
    stream, own = io.BytesIO(), {"epoch": 7}
    first.train(3, first_step).save(stream, checkpoint_dict=own, **saved)
    stream.seek(0)
    entries = second.engine.load_checkpoint(
        path=stream, module=second.model, optimizer=second.optimizer, **loaded
    )
    assert entries["epoch"] == 7 and own == {"epoch": 7}
    assert torch.equal(second.train(5, second_tick).weights, whole.train(8, tick).weights)
    assert second.history == whole.history and len(whole.history) == 8


def test_the_budget_is_restored(tmp_path):
    run = Run().load(Run(target_epsilon=3, steps=6).train(4).save(tmp_path / "c.pt")).train(2)
    with pytest.raises(dpgrad.PrivacyError, match="budget"):
        run.train(1)
    assert 2.98 < run.engine.report()["epsilon"] <= 3


def test_a_budget_asked_for_at_the_resume_wins(tmp_path):
    path = Run(target_epsilon=3, steps=6).train(4).save(tmp_path / "c.pt")
    with pytest.raises(dpgrad.PrivacyError, match="budget"):
        Run(target_epsilon=1, steps=6).load(path).train(1)
    assert Run(target_epsilon=5, steps=6).load(path).train(4).engine.report()["budget"]["epsilon"] == 5


def test_loading_before_make_private(tmp_path):
    path = Run(seed=0).train(3).save(tmp_path / "c.pt")
    engine, model = dpgrad.PrivacyEngine(accountant="rdp"), network()
    optimizer = torch.optim.Adam(model.parameters())
    engine.load_checkpoint(path=path, module=model, optimizer=optimizer)
    assert engine.report(DELTA)["steps"] == 3
    run = Run(seed=0, engine=engine, model=model, optimizer=optimizer).train(3)
    assert torch.equal(run.weights, Run(seed=0).train(6).weights)
    assert run.history == [(1.0, 0.25, 6)]


def test_pitfall_epsilon_restarts_from_an_optimizer_state():
    first = Run().train(3)
    first.optimizer.noise_multiplier, first.optimizer.max_grad_norm = 2.0, 0.5
    state = reloaded(first.train(2).state())
    after = Run()
    after.optimizer.load_state_dict(state)
    assert (after.optimizer.noise_multiplier, after.optimizer.max_grad_norm) == (2.0, 0.5)
    model = network()
    plain = torch.optim.Adam(model.parameters())
    plain.load_state_dict(state)
    before = Run(model=model, optimizer=plain)
    for run in (after, before):
        assert run.history == [(1.0, 0.25, 3), (2.0, 0.25, 2)] and run.optimizer.steps == 5


def test_a_plain_optimizer_state_loads_and_lowers_nothing():
    run = Run().train(2)
    run.optimizer.load_state_dict(torch.optim.Adam(network().parameters(), 0.5).state_dict())
    assert run.optimizer.param_groups[0]["lr"] == 0.5
    assert run.train(1).history == [(1.0, 0.25, 3)]


def test_the_key_is_never_saved(tmp_path):
    run = Run().train(1)
    data, key = run.save(tmp_path / "c.pt").read_bytes(), run.optimizer._run.source.randomness._key
    with pytest.raises(TypeError, match="state_dict"):
        torch.save(run.optimizer, io.BytesIO())
    assert key not in data and key.hex().encode() not in data
    one, other = (Run().load(tmp_path / "c.pt").train(1) for _ in range(2))
    assert not torch.equal(one.weights, other.weights)


@given(st.lists(st.tuples(st.sampled_from(["step", "save", "load"]), st.integers(0, 2), st.integers(0, 99))))
def test_any_order_of_loads_counts_each_known_step_once(actions):
    runs, known, saved = [Run() for _ in range(3)], [set() for _ in range(3)], []
    for number, (action, who, pick) in enumerate(actions):
        if action == "step":
            runs[who].optimizer.noise_multiplier = 1.0 + pick % 2
            runs[who].train(1)
            known[who].add((number, 1.0 + pick % 2))
        elif action == "save":
            saved.append((runs[who].state(), set(known[who])))
        elif saved:
            state, steps = saved[pick % len(saved)]
            runs[who].optimizer.load_state_dict(state)
            known[who] |= steps
        counted = [sigma for sigma, _, steps in runs[who].history for _ in range(steps)]
        assert sorted(counted) == sorted(sigma for _, sigma in known[who])


@pytest.mark.parametrize("accountant_first", [True, False])
def test_loading_the_accountant_as_well_counts_once(accountant_first):
    first, run = Run().train(3), Run()
    loads = [
        lambda: run.engine.accountant.load_state_dict(first.engine.accountant.state_dict()),
        lambda: run.optimizer.load_state_dict(first.state()),
    ]
    for load in loads if accountant_first else reversed(loads):
        load()
    assert run.history == [(1.0, 0.25, 3)]


@pytest.mark.parametrize("way", ["rollback", "weights_only", "accountant_only", "second_run"])
def test_pitfall_a_seeded_generator_repeats_itself_on_resume(tmp_path, way):
    options = {"seed": 0, "noise_multiplier": 1e9, "loader": DataLoader(dataset(200), 50)}
    first = Run(**options)
    start = first.save(tmp_path / "start.pt")
    first.train(3).save(tmp_path / "c.pt")
    draws, gradients = list(first.draws), list(first.gradients)
    run = first if way == "rollback" else Run(engine=first.engine if way == "second_run" else None, **options)
    if way == "rollback":
        run.load(start)
    elif way == "weights_only":
        run.engine.load_checkpoint(path=tmp_path / "c.pt", module=run.model)
    elif way == "accountant_only":
        run.engine.accountant.load_state_dict(first.engine.accountant.state_dict())
    run.train(3)
    assert len({tuple(draw) for draw in draws + run.draws[-3:]}) == 6
    assert torch.pdist(torch.stack(gradients + run.gradients[-3:])).min() > 1e6
    assert run.history == [(1e9, 0.25, 6)]


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torch_distributed_checkpoint_carries_the_privacy_state(tmp_path, flatten):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    first, second = Run(seed=0).train(3), Run(seed=0)
    dcp.save(get_optimizer_state_dict(first.model, first.optimizer, options=options), checkpoint_id=tmp_path)
    state = get_optimizer_state_dict(second.model, second.optimizer, options=options)
    assert second.history == []
    dcp.load(state, checkpoint_id=tmp_path)
    set_optimizer_state_dict(second.model, second.optimizer, state, options=options)
    second.model.load_state_dict(first.model.state_dict())
    assert torch.equal(second.train(2).weights, first.train(2).weights)
    assert second.history == [(1.0, 0.25, 5)]


def edited(change):
    def damage(path):
        content = torch.load(path, weights_only=True)
        change(content)
        torch.save(content, path)

    return damage


def with_privacy_state(old, new):
    return edited(lambda content: content.update(privacy_state=content["privacy_state"].replace(old, new)))


def flip_a_weight(path):
    weight = torch.load(path, weights_only=True)["module_state_dict"]["0.weight"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weight, weight[::-1]))


DAMAGE = {
    "empty": (lambda path: path.write_bytes(b""), "truncated"),
    "truncated": (lambda path: path.write_bytes(path.read_bytes()[:-200]), "truncated"),
    "flipped": (flip_a_weight, "damaged"),
    "text": (lambda path: path.write_text("hello"), "no checkpoint"),
    "plain weights": (lambda path: torch.save(network().state_dict(), path), "no checkpoint"),
    "a tensor": (lambda path: torch.save(torch.ones(2), path), "no checkpoint"),
    "an object": (edited(lambda content: content.update(mine=Path())), "weights_only"),
    "newer": (edited(lambda content: content.update(dpgrad_format_version=2)), "version 2"),
    "newer state": (with_privacy_state('"format_version": 1', '"format_version": 2'), "version 2"),
    "negative steps": (with_privacy_state("0.25, 3]", "0.25, -3]"), "damaged"),
    "no history": (edited(lambda content: content.pop("privacy_state")), "privacy history"),
    "other model": (lambda path: Run(model=network(5)).train(1).save(path), "another model"),
    "lacks a weight": (edited(lambda content: content["module_state_dict"].popitem()), "lacks `2.bias`"),
    "other optimizer": (edited(lambda content: content["dpgrad_classes"].update(optimizer="SGD")), "SGD"),
    "other groups": (
        edited(lambda content: content["optimizer_state_dict"]["param_groups"][0]["params"].pop()),
        "groups",
    ),
    "bad optimizer state": (
        edited(lambda content: content["optimizer_state_dict"]["param_groups"][0].update(dpgrad_privacy="{")),
        "damaged",
    ),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_bad_checkpoint_is_named_and_changes_nothing(tmp_path, kind):
    (damage, message), first, run = DAMAGE[kind], Run().train(3), Run().train(1)
    schedule = dpgrad.ExponentialNoise(first.optimizer, gamma=0.5)
    schedule.step()
    damage(first.save(tmp_path / "c.pt", noise_scheduler=schedule))
    schedule = dpgrad.ExponentialNoise(run.optimizer, gamma=0.9)
    weights, state, scheduled = run.weights, run.state(), schedule.state_dict()
    with pytest.raises(ValueError, match=message):
        run.load(tmp_path / "c.pt", noise_scheduler=schedule)
    assert torch.equal(run.weights, weights) and schedule.state_dict() == scheduled
    assert run.state()["param_groups"] == state["param_groups"]
    torch.testing.assert_close(run.state()["state"], state["state"], rtol=0, atol=0)


def test_a_failed_save_keeps_the_last_checkpoint(tmp_path):
    run = Run().train(1)
    run.save(tmp_path / "c.pt")
    with pytest.raises(Exception, match="(?i)pickle|local object"):
        run.train(1).save(tmp_path / "c.pt", checkpoint_dict={"unsavable": lambda: None})
    assert [path.name for path in tmp_path.iterdir()] == ["c.pt"]
    assert Run().load(tmp_path / "c.pt").history == [(1.0, 0.25, 1)]


def test_weights_are_not_saved_with_another_engines_history(tmp_path):
    with pytest.raises(dpgrad.PrivacyError, match="does not account"):
        dpgrad.PrivacyEngine().save_checkpoint(path=tmp_path / "c.pt", module=(run := Run().train(1)).model)
    run.engine.save_checkpoint(path=tmp_path / "c.pt", module=run.model)
    with pytest.warns(UserWarning, match="no state for the optimizer"):
        assert Run().load(tmp_path / "c.pt").history == run.history


def test_secure_mode_is_claimed_only_if_every_step_had_it(tmp_path):
    def secure():
        return Run(engine=dpgrad.PrivacyEngine(accountant="rdp", secure_mode=True))

    for first, claimed in [(secure(), True), (Run(), False)]:
        run = secure().load(first.train(1).save(tmp_path / "c.pt"))
        assert run.train(1).engine.report(DELTA)["secure_mode"] is claimed


@pytest.mark.filterwarnings("ignore")
def test_a_checkpoint_of_opacus_loads(tmp_path):
    import opacus

    engine, model = opacus.PrivacyEngine(), network()
    model, optimizer, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.Adam(model.parameters(), 0.02),
        data_loader=DataLoader(dataset(), 10),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
    )
    schedule = opacus.schedulers.ExponentialNoise(optimizer, gamma=0.5)
    for _, inputs, targets in loader:
        optimizer.zero_grad()
        (model(inputs) - targets).square().mean().backward()
        optimizer.step()
        schedule.step()
    engine.save_checkpoint(
        path=tmp_path / "c.pt", module=model, optimizer=optimizer, noise_scheduler=schedule
    )
    run = Run()
    ours = dpgrad.ExponentialNoise(run.optimizer, gamma=0.5)
    for _ in range(2):
        run.load(tmp_path / "c.pt", noise_scheduler=ours)
    assert torch.equal(run.weights, torch.nn.utils.parameters_to_vector(model.parameters()))
    assert run.optimizer.param_groups[0]["lr"] == 0.02 and run.optimizer.steps == 2
    assert run.train(1).history == [*engine.accountant.history, (0.25, 0.25, 1)]


@pytest.mark.parametrize("name", ["checkpoint.pt", "sharded"])
def test_stored_checkpoints_of_format_1(name):
    """Each holds 3 of 5 steps toward epsilon 3, and privacy.json is their report."""
    stored = json.loads((FIXTURES / "privacy.json").read_text())
    run = Run(engine=dpgrad.PrivacyEngine()).load(FIXTURES / name)
    weights = torch.load(FIXTURES / "checkpoint.pt", weights_only=True)["module_state_dict"]
    torch.testing.assert_close(run.model.state_dict(), weights)
    report = run.engine.report()
    assert report["epsilon"] == pytest.approx(read_report(FIXTURES / "privacy.json")["epsilon"], rel=2e-3)
    for key in ("delta", "history", "budget", "max_grad_norm", "dataset_size", "sampling"):
        assert report[key] == stored[key]
    assert len(list(run.loader)) == 1 and run.train(1).optimizer.steps == 4


def tensor_parallel(model):
    return parallelize_module(model, layouts.everyone(), {"0": ColwiseParallel(), "2": RowwiseParallel()})


def noiseless(model=None):
    """The noise is named by shard, so only without it do different layouts take the same steps."""
    model = model or network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01, foreach=False)
    return Run(seed=0, model=model, optimizer=optimizer, noise_multiplier=0.0)


def resume_on_ranks(folder):
    folder, expected = Path(folder), noiseless().train(4).weights
    ways = {"fsdp": dpgrad.shard, "ddp": layouts.ddp, "tensor": tensor_parallel}
    for name, parallelise in ways.items():
        run = noiseless(parallelise(network()))
        for _ in range(2):
            run.train(1).save(folder / name)
    dist.barrier()
    assert len(list((folder / "fsdp" / "checkpoint.pt.shards").iterdir())) == 1
    for source in [*ways, "one"]:
        for parallelise in ways.values():
            run = noiseless(parallelise(network())).load(folder / source).train(2)
            torch.testing.assert_close(run.weights, expected)
            assert run.history == [(0.0, 0.25, 4)]

    whole, first, second = (Run(seed=0, model=dpgrad.shard(network())) for _ in range(3))
    first.train(3).save(folder / "one")  # In the place of a single file.
    assert torch.equal(second.load(folder / "one").train(2).weights, whole.train(5).weights)
    assert first.load(folder / "one").history == [(1.0, 0.25, 3)]

    with pytest.raises(Exception, match="(?i)pickle|local object"):  # After the shards, on one rank only.
        second.save(folder / "one", checkpoint_dict={"unsavable": lambda: None})
    assert torch.equal(second.load(folder / "one").weights, first.weights)
    with pytest.raises(ValueError, match="file object"):
        second.save(io.BytesIO())

    if dist.get_rank() == 0:
        shutil.copytree(folder / "fsdp", folder / "cut")
        shard = max((folder / "cut").rglob("*.distcp"))
        shard.write_bytes(shard.read_bytes()[:-100])
    dist.barrier()
    weights = whole.weights
    with pytest.raises(ValueError, match="missing or damaged"):
        whole.load(folder / "cut")
    assert torch.equal(whole.weights, weights) and whole.history == [(1.0, 0.25, 5)]


def test_resuming_in_another_layout_and_on_another_number_of_ranks(tmp_path):
    noiseless().train(2).save(tmp_path / "one")
    run_on_ranks(resume_on_ranks, 2, str(tmp_path))
    for source in ("fsdp", "ddp", "tensor"):
        run = noiseless().load(tmp_path / source).train(2)
        torch.testing.assert_close(run.weights, noiseless().train(4).weights)
        assert Run().load(run.save(tmp_path / source)).history == [(0.0, 0.25, 4)]
    assert [path.name for path in (tmp_path / "fsdp").iterdir()] == ["checkpoint.pt"]


@pytest.mark.parametrize(
    "options", [{}, {"target_epsilon": 8, "steps": 8, "noise_bands": 2}], ids=["plain", "banded"]
)
@pytest.mark.parametrize("batch_size", [5, 4])
def test_a_resume_at_another_sampling_rate_is_pointed_out(tmp_path, options, batch_size):
    path = Run(**options).train(2).save(tmp_path / "c.pt")
    with told() as messages:
        Run(loader=DataLoader(dataset(), batch_size), **options).load(path)
    assert any("a batch of 4 out of 20" in message for message in messages) == (batch_size == 4)
    assert any("sampling rate" in message for message in messages) == (batch_size == 4)

"""`optimizer.updates` gives each unit the gradient of the loss on that unit alone."""

import copy
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, default_collate

import dpgrad
from dpgrad import PrivacyError
from dpgrad.mechanism import release
from tests.checks.flow.test_losses import UNFOLLOWED
from tests.checks.test_lengths import padder, texts
from tests.support import losses, models, reference, units
from tests.support.census import Census
from tests.support.loops import (
    ALONE,
    PLAIN,
    UPDATES,
    Program,
    as_alone,
    assert_as_alone,
    classifier,
    cross_entropy,
    table,
    told,
)
from tests.support.losses import COUPLING, HONEST, batch_of, model_for, of_model
from tests.support.runs import flat


def records_of(batch):
    return reference.loader_over(batch).dataset


def through_numpy(model, batch):
    weights = torch.from_numpy(1.0 + batch["y"].numpy())
    return (F.cross_entropy(model(batch["x"]), batch["y"], reduction="none") * weights).mean()


def seeded(loop, loss_fn=cross_entropy, **options):
    options = {"noise_multiplier": 1.0, "max_grad_norm": 1.0, "batch_size": 8, "lr": 0.1} | options
    if options.get("clipping") == "adaptive":
        options["unclipped_num_std"] = 2.0
    program = Program(loop, noise_generator=torch.Generator().manual_seed(0), **options)
    return program.train(loss_fn, 2)


@pytest.fixture
def free_metrics(monkeypatch):
    """Otherwise `updates` pays for them with a little more noise on the gradient."""
    monkeypatch.setattr(release, "MORE_NOISE", 1.0)


def assert_same_run(first, second):
    assert first.engine.accountant.history == second.engine.accountant.history
    torch.testing.assert_close(torch.stack(first.sums), torch.stack(second.sums))
    torch.testing.assert_close(flat(first.model.parameters()), flat(second.model.parameters()))


OPTIONS = [
    {},
    {"max_physical_batch_size": 3},
    {"max_physical_batch_size": 1},
    {"max_physical_batch_size": 5, "pad_batches": True},
    {"strategy": "two_pass", "max_physical_batch_size": 4},
    {"grad_sample_mode": "hooks"},
    {"clipping": "per_layer"},
    {"clipping": "per_layer", "strategy": "two_pass"},
    {"clipping": "automatic"},
    {"clipping": "adaptive"},
    {"batch_size": 1},  # Many draws are empty.
    {"user_ids": [row % 12 for row in range(32)], "max_records_per_user": 3, "batch_size": 4},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_it_makes_the_plain_loops_updates(options, free_metrics):
    with told() as messages:
        assert_same_run(seeded(UPDATES, **options), seeded(PLAIN, **options))
    assert not [message for message in messages if ALONE in message]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_one_unit_at_a_time_makes_the_same_updates_and_says_so_once(options, free_metrics):
    def followed(model, batch):
        return (F.cross_entropy(model(batch["x"]), batch["y"], reduction="none") * (1 + batch["y"])).mean()

    with told() as messages:
        alone = seeded(UPDATES, through_numpy, **options)
    assert_same_run(alone, seeded(PLAIN, followed, **options))
    (message,) = [message for message in messages if ALONE in message]
    assert "slower" in message and "test_step.py" in message and "torch's own operations" in message


def into_a_buffer():
    """NumPy's writes do not count as changes in place."""
    buffer = np.zeros((32, 5))
    return lambda x: torch.from_numpy(np.multiply(x.numpy(), 1, out=buffer[: len(x)]))


def test_a_collate_function_may_reuse_its_buffer():
    buffered = into_a_buffer()

    def collate(items):
        batch = default_collate(items)
        return batch | {"x": buffered(batch["x"])}

    assert_as_alone(UPDATES, cross_entropy, collate=collate)


def test_a_loss_may_reuse_its_buffer():
    buffered, records = into_a_buffer(), table(8)
    with told():
        program = Program(UPDATES, records).train(
            lambda m, b: cross_entropy(m, b | {"x": buffered(b["x"])}), 4
        )
    torch.testing.assert_close(program.sums, [as_alone(classifier(), cross_entropy, records)] * 4)


def test_a_loss_may_begin_with_zero_grad():
    assert_as_alone(UPDATES, lambda model, batch: model.zero_grad() or cross_entropy(model, batch))


def test_it_makes_the_plain_loops_updates_under_banded_noise(free_metrics):
    def trained(owned):
        model, engine = classifier(), dpgrad.PrivacyEngine()
        made = engine.make_private_with_epsilon(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), 0.1),
            data_loader=DataLoader(table(), 4),
            **{"target_epsilon": 8, "target_delta": 1e-3, "epochs": 2, "max_grad_norm": 1.0},
            noise_bands=4,
            max_physical_batch_size=3,
            noise_generator=torch.Generator().manual_seed(0),
        )
        for _ in range(2):
            list(made[1].updates(cross_entropy)) if owned else reference.run_epoch(*made, cross_entropy)
        return flat(model.parameters()), engine.get_epsilon(1e-3)

    torch.testing.assert_close(trained(True), trained(False))


def test_it_yields_once_for_each_update_while_the_noised_gradient_is_there():
    program, steps = Program(UPDATES, batch_size=8, max_physical_batch_size=2, noise_multiplier=1.0), []
    for _ in range(2):
        for update in program.optimizer.updates(cross_entropy):
            steps.append(update.step)
            assert torch.equal(8 * flat(p.grad for p in program.model.parameters()), program.sums[-1])
    assert steps == list(range(1, 9)) and len(program.engine.accountant) == 8


def test_the_body_may_evaluate_and_a_loop_may_be_left_and_begun_again():
    run = Census(max_physical_batch_size=2)
    for _ in range(6):
        for _ in itertools.islice(run.optimizer.updates(lambda model, batch: model(batch).sum()), 2):
            with torch.no_grad():
                assert run.model(torch.ones(3, 84).double()).mean().item() < 1e6
    assert run.accounted == 12 and all(counts.max() <= 1 for counts in run.counts)


def test_an_interruption_loses_no_draw():
    run, interruptions = Census(max_physical_batch_size=2), [KeyboardInterrupt]

    def loss(model, batch):
        if run.accounted == 2 and interruptions:
            raise interruptions.pop()
        return model(batch).sum()

    with pytest.raises(KeyboardInterrupt):
        list(run.optimizer.updates(loss))
    done = run.accounted
    list(run.optimizer.updates(loss))
    assert 0 < done < run.accounted and run.members[: done + 1] == Census().train().members[: done + 1]


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_loss_equals_the_reference(name):
    messages = assert_as_alone(UPDATES, of_model(HONEST[name]), records_of(batch_of()), model_for())
    assert not [message for message in messages if ALONE in message]


@pytest.mark.parametrize("name", UNFOLLOWED)
def test_a_loss_that_cannot_be_followed_equals_the_reference(name):
    messages = assert_as_alone(UPDATES, of_model(UNFOLLOWED[name]), records_of(batch_of()), model_for())
    assert len([message for message in messages if ALONE in message]) == 1


@pytest.mark.parametrize("name", COUPLING)
def test_a_coupling_loss_is_refused_or_taken_on_each_unit_alone(name):
    loss, records, model = of_model(COUPLING[name]), records_of(batch_of()), model_for()
    try:
        with told():
            program = Program(UPDATES, records, copy.deepcopy(model)).train(loss)
    except PrivacyError as refusal:
        assert "`loss = " in str(refusal)
    else:
        torch.testing.assert_close(program.sums, [as_alone(model, loss, records)])


def test_a_loss_that_is_shown_to_couple_is_refused_even_if_vouched_for():
    program = Program(UPDATES, records_of(batch_of()), model_for(), trust_loss=True)
    with pytest.raises(PrivacyError, match=r"`div` at .*losses\.py.*`loss = "):
        program.train(of_model(losses.token_mean))
    assert not program.sums and program.epsilon == 0


@pytest.mark.parametrize("options", [{}, {"max_physical_batch_size": 2}], ids=str)
def test_a_llama_on_padded_text_runs_in_whole_microbatches(options):
    items, model = texts(), models.one_block()
    assert not assert_as_alone(UPDATES, models.own_loss, items, model, collate=padder(), **options)


def test_text_that_the_loss_tokenises_and_pads_is_exact():
    def loss(model, batch):
        return models.own_loss(model, padder()([torch.tensor(ids) for ids in batch]))

    model, items = models.one_block(), texts()
    expected = Program(PLAIN, items, copy.deepcopy(model), collate=padder()).train(models.own_loss)
    with told():
        found = Program(UPDATES, [ids.tolist() for ids in items], model, collate=list).train(loss)
    torch.testing.assert_close(found.sums, expected.sums)


def test_a_users_records_run_together_where_the_loss_cannot_be_followed():
    model, records = classifier(), table(12)
    gradients = reference.record_gradients(model, through_numpy, torch.utils.data.default_collate(records))
    expected = flat(reference.clipped_sum(units.user_gradients(gradients, units.IDS), 0.5).values())
    users = {"user_ids": units.IDS, "max_records_per_user": 4, "batch_size": len(set(units.IDS))}
    with pytest.warns(UserWarning, match=ALONE):
        program = Program(UPDATES, records, model, max_grad_norm=0.5, **users).train(through_numpy)
    torch.testing.assert_close(program.sums, [expected])


def counting():
    calls = itertools.count(1)
    return lambda model, batch: cross_entropy(model, batch) * (1 + next(calls) % 5)


def running_mean_in_python():
    state = {"mean": 1.0}

    def loss(model, batch):
        value = cross_entropy(model, batch)
        state["mean"] = 0.5 * state["mean"] + 0.5 * value.item()
        return value / state["mean"]

    return loss


def running_mean_in_a_tensor():
    mean = torch.ones((), dtype=torch.float64)

    def loss(model, batch):
        value = cross_entropy(model, batch)
        mean.lerp_(value.detach(), 0.5)
        return value / mean.clone()

    return loss


def memory_bank():
    bank = [torch.zeros(1, 3).double()]

    def loss(model, batch):
        scores, last = model(batch["x"]), bank[-1]
        bank.append(scores.detach()[:1])
        return (scores - last).square().mean()

    return loss


@pytest.mark.parametrize("rows", [None, 1])
@pytest.mark.parametrize("make", [counting, running_mean_in_python, running_mean_in_a_tensor, memory_bank])
def test_a_loss_that_keeps_state_is_refused(make, rows):
    program = Program(UPDATES, max_physical_batch_size=rows)
    with told(), pytest.raises(PrivacyError, match="keeps state|couples the records|other batches"):
        program.train(make())
    assert not program.sums


def test_logging_and_a_weight_that_changes_between_updates_run_in_whole_microbatches():
    logged, weight = [], 0.9

    def loss(model, batch):
        value = cross_entropy(model, batch)
        logged.append(value.item())
        return weight * value + (1 - weight) * model(batch["x"]).square().mean()

    program = Program(UPDATES, batch_size=4)
    with told() as messages:
        for update in program.optimizer.updates(loss):
            weight = 1 / (1 + update.step)
    assert len(program.sums) == 8 and not messages


def running_out_above(rows, seen, error=torch.OutOfMemoryError, in_backward=False):
    def fail(*_):
        raise error("out of memory")

    def loss(model, batch):
        seen.append(len(batch["x"]))
        value = cross_entropy(model, batch)
        if seen[-1] > rows:
            value.register_hook(fail) if in_backward else fail()
        return value

    return loss


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("options", [{}, {"max_physical_batch_size": 6, "pad_batches": True}], ids=str)
def test_out_of_memory_it_takes_smaller_microbatches_and_makes_the_same_updates(options, in_backward):
    seen = []
    with pytest.warns(UserWarning, match="ran out of memory"):
        found = seeded(UPDATES, running_out_above(3, seen, in_backward=in_backward), **options)
    assert_same_run(found, seeded(UPDATES, **options))
    assert 1 < max(seen[-10:]) <= 3


def test_a_unit_that_does_not_fit_alone_raises_torchs_own_error():
    program = Program(UPDATES)
    with told(), pytest.raises(torch.OutOfMemoryError):
        program.train(running_out_above(0, []))
    assert program.epsilon == 0 and len(program.train().sums) == 1


def test_batches_are_moved_to_the_models_device():
    devices = set()

    def loss(model, batch):
        devices.add(batch["x"].device.type)
        raise StopAsyncIteration

    with pytest.raises(StopAsyncIteration):
        Program(UPDATES, model=nn.Linear(5, 3, device="meta")).train(loss)
    assert devices == {"meta"}


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (lambda m, b: m(b["x"]), r"shape \[32, 3\]"),
        (lambda m, b: cross_entropy(m, b).item(), "gave a float"),
        (lambda m, b: cross_entropy(m, b).detach(), "without a gradient"),
        (lambda m, b: None, "gave a NoneType"),
        (nn.CrossEntropyLoss(), r"loss_fn\(model, batch\)"),
        (torch.ones(()), r"loss_fn\(model, batch\)"),
    ],
)
def test_what_is_no_loss_is_named(loss_fn, message):
    program = Program(UPDATES)
    with pytest.raises(TypeError, match=message):
        program.train(loss_fn)
    assert len(program.train().sums) == 1


def test_an_optimizer_without_a_private_loader_says_where_to_get_one():
    model = dpgrad.GradSampleModule(classifier())
    optimizer = dpgrad.DPOptimizer(
        torch.optim.SGD(model.parameters(), 0.1), noise_multiplier=1, max_grad_norm=1, expected_batch_size=4
    )
    with pytest.raises((TypeError, ValueError, PrivacyError), match="make_private"):
        next(optimizer.updates(cross_entropy))

"""Each update's loss and clipped share: the units' own, bounded, and with noise that is accounted."""

import copy
import math
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, default_collate

import dpgrad
from dpgrad.mechanism import metrics
from dpgrad.mechanism.randomness import Randomness
from dpgrad.training.loader import BatchStream
from dpgrad.training.optimizer import run_behind
from tests.support import layouts, loops, models, reference
from tests.support.loops import UPDATES, Program, cross_entropy, told
from tests.support.ranks import run_on_ranks
from tests.support.tiny import Net

RECORDS = loops.table(8)[:-1]


def each_loss(model, batch):
    return F.cross_entropy(model(batch["x"]), batch["y"], reduction="none")


def reordered(model, batch):
    order = torch.randperm(len(batch["y"]))
    return cross_entropy(model, {key: values[order] for key, values in batch.items()})


def two_terms(model, batch):
    scores = model(batch["x"])
    loss = F.cross_entropy(scores, batch["y"]) / 2
    loss -= 0.1 * scores.square().mean(0).sum()
    return loss


LOSSES = {
    "cross-entropy": cross_entropy,
    "a mean": lambda model, batch: each_loss(model, batch).mean(),
    "a sum over the rows' number": lambda model, batch: each_loss(model, batch).sum() / len(batch["y"]),
    "a mean of roots of means": lambda model, batch: model(batch["x"]).square().mean(1).sqrt().mean(),
    "mse": lambda model, batch: nn.MSELoss()(model(batch["x"]), batch["x"][:, :3]),
    "kl": lambda m, b: F.kl_div(m(b["x"]).log_softmax(1), b["x"][:, :3].softmax(1), reduction="batchmean"),
    "time first": lambda model, batch: model(batch["x"]).T.flatten().abs().mean(),
    "a stack": lambda model, batch: torch.stack([row.square().sum() for row in model(batch["x"])]).mean(),
    "reordered": reordered,
    "two terms": two_terms,
    "one minus a mean": lambda model, batch: 1 - model(batch["x"]).tanh().mean(),
    "constants on the way": lambda model, batch: torch.tensor(2.0) - 3 * (cross_entropy(model, batch) - 0.5),
    "Python's sum": lambda model, batch: sum([cross_entropy(model, batch), torch.ones(())]),
    "added to a tensor": lambda model, batch: torch.ones((), dtype=torch.float64).add_(
        cross_entropy(model, batch)
    ),
    "from zero": lambda model, batch: sum(F.cross_entropy(model(batch["x"]), batch["y"]) for _ in range(1)),
}


def with_own_loss(loss_fn):
    return Net(lambda s, x, y: loss_fn(s.inner, {"x": x, "y": y}), inner=loops.classifier())


def own(model, batch):
    return model(batch["x"], batch["y"])


def tallied(program, loss_fn, epochs=2):
    """The last update, and the units' losses that it was made from."""
    with mock.patch.object(metrics.Meter, "noised", autospec=True, side_effect=metrics.Meter.noised) as spy:
        *_, update = (update for _ in range(epochs) for update in program.optimizer.updates(loss_fn))
    return update, torch.cat(spy.call_args.args[1].losses).double()


def assert_the_units_own(model, loss_fn, records=RECORDS, tolerance=1e-6, *, ids=None, **options):
    alone = [loss_fn(model, (options.get("collate") or default_collate)([one])).item() for one in records]
    users = ids or range(len(records))
    expected = [np.mean([x for x, u in zip(alone, users, strict=True) if u == user]) for user in set(users)]
    if ids:
        options |= {"user_ids": ids, "max_records_per_user": 3, "batch_size": len(set(ids))}
    program = Program(UPDATES, records, copy.deepcopy(model), **options)
    update, found = tallied(program, loss_fn, 1)
    assert found.sort().values.tolist() == pytest.approx(sorted(expected), rel=tolerance, abs=tolerance)
    assert update.loss == pytest.approx(np.mean(expected), rel=tolerance, abs=tolerance)


@pytest.mark.parametrize("limit", [None, 2])
@pytest.mark.parametrize("name", LOSSES)
def test_each_units_loss_is_that_of_the_unit_alone(name, limit):
    assert_the_units_own(loops.classifier(), LOSSES[name], max_physical_batch_size=limit)


@pytest.mark.parametrize("name", ["cross-entropy", "a mean", "mse", "two terms", "from zero"])
def test_so_is_a_loss_inside_the_model(name):
    assert_the_units_own(with_own_loss(LOSSES[name]), own, max_physical_batch_size=4)


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": "two_pass"},
        {"clipping": "per_layer", "strategy": "two_pass"},
        {"max_physical_batch_size": 1},
        {"max_physical_batch_size": 4, "pad_batches": True},
        {"ids": [0, 1, 0, 2, 1, 0, 3]},
    ],
    ids=str,
)
@pytest.mark.parametrize("inside", [False, True])
def test_speed_settings_and_users(options, inside):
    loss_fn = LOSSES["two terms"]
    assert_the_units_own(
        *((with_own_loss(loss_fn), own) if inside else (loops.classifier(), loss_fn)), **options
    )


@pytest.mark.parametrize("ids", [None, [0, 1, 0, 2, 1, 0, 3]])
def test_a_summed_loss_and_one_that_runs_a_unit_at_a_time(ids):
    def through_numpy(model, batch):
        return each_loss(model, batch | {"y": torch.from_numpy(batch["y"].numpy().copy())}).sum()

    for loss_fn in (lambda model, batch: each_loss(model, batch).sum(), through_numpy):
        with told():
            assert_the_units_own(loops.classifier(), loss_fn, ids=ids, loss_reduction="sum")


@pytest.mark.parametrize("loss_fn", [models.own_loss, dpgrad.lm_loss])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_language_model(loss_fn, dtype):
    records = reference.loader_over(models.tokens()).dataset
    assert_the_units_own(
        models.one_block().to(dtype), loss_fn, records, 1e-5 if dtype == torch.float32 else 0.02
    )


def test_a_regression_head():
    model = models.bert("AutoModelForSequenceClassification", num_labels=1, num_hidden_layers=1)
    records = reference.loader_over(models.tokens() | {"labels": torch.randn(5).double()}).dataset
    assert_the_units_own(model, models.own_loss, records)


@pytest.mark.parametrize("inside", [False, True])
def test_a_later_term_without_a_gradient_leaves_the_loss_unknown_for_good(inside):
    def loss_fn(model, batch):
        return cross_entropy(model, batch) + batch["x"].abs().mean()

    program = Program(UPDATES, RECORDS, with_own_loss(loss_fn) if inside else None)
    loss_fn = own if inside else loss_fn
    with told():
        (first,) = program.optimizer.updates(loss_fn)
        with mock.patch.object(BatchStream, "limit", 1):  # As after a lack of memory.
            (second,) = program.optimizer.updates(loss_fn)
        assert math.isnan(first.loss) and math.isnan(second.loss)


def padded(items):
    return nn.utils.rnn.pad_sequence(items, batch_first=True)


ON_PADDING = {
    "nothing": lambda scores, ids: (scores - ids).square().sum(1),
    "a value": lambda scores, ids: (scores - 1).square().sum(1),
    "a term without a gradient": lambda scores, ids: scores.sum(1) + ids.double().exp().sum(1),
    "a count that is not used": lambda scores, ids: [(ids == 0).sum(1), scores.sum(1)][1],
}


@pytest.mark.parametrize("name", ON_PADDING)
def test_padding_that_has_a_value_makes_units_run_alone(name):
    def loss_fn(model, ids):
        return ON_PADDING[name](model(ids)[..., 0] * (ids > 0), ids).mean() / 100

    records = [torch.randint(1, 5, (length,)) for length in (2, 3, 9)]
    with told() as messages:
        assert_the_units_own(nn.Embedding(5, 1), loss_fn, records, collate=padded)
    assert ("takes in padded positions" in str(messages)) == (
        name in ("a value", "a term without a gradient")
    )


def test_inside_a_model_such_padding_is_refused():
    def forward(s, ids):
        return ON_PADDING["a value"](s.inner(ids)[..., 0] * (ids > 0), ids).mean()

    records = [torch.randint(1, 5, (length,)) for length in (2, 3, 9)]
    program = Program(UPDATES, records, Net(forward, inner=nn.Embedding(5, 1)), collate=padded)
    with pytest.raises(dpgrad.PrivacyError, match="how far that is padded"):
        next(program.optimizer.updates(lambda model, ids: model(ids)))


def test_a_loss_that_cannot_be_taken_apart_trains_and_says_so_when_it_is_read():
    def loss_fn(model, batch):
        losses = each_loss(model, batch)
        return losses.mean() + losses @ torch.ones_like(losses) / len(losses)

    program = Program(UPDATES, RECORDS)
    (update,) = program.optimizer.updates(loss_fn)
    assert update.clipped_share == 1
    with pytest.warns(UserWarning, match=r"losses.mean\(\)"):
        assert math.isnan(update.loss)


@pytest.mark.parametrize("clipping", ["flat", "per_layer", "automatic"])
def test_the_clipped_share(clipping):
    gradients = reference.record_gradients(loops.classifier(), cross_entropy, default_collate(RECORDS))
    norms = reference.norms_of(gradients)
    if clipping == "per_layer":
        norms = 2 * torch.stack([reference.norms_of({"": g}) for g in gradients.values()]).amax(0)
    options = {"max_grad_norm": norms.sort().values[1:3].mean().item(), "max_physical_batch_size": 3}
    program = Program(UPDATES, RECORDS, clipping=clipping, strategy="two_pass", **options)
    assert [update.clipped_share for update in program.optimizer.updates(cross_entropy)] == [
        pytest.approx(5 / 7)
    ]


@settings(max_examples=40)
@given(st.lists(st.floats(width=32), min_size=1, max_size=6), st.floats(width=32), st.booleans())
def test_one_unit_moves_each_sum_by_its_bound_at_most(losses, loss, clipped):
    def sums(losses, marks):
        topology = mock.Mock(device=torch.device("cpu"), total=mock.Mock(side_effect=torch.clone))
        tally = metrics.UnitMetrics([torch.tensor(losses)], [torch.tensor(marks)])
        metrics.Meter().noised(tally, topology, (0, 1.0, Randomness(bytes(32), secure=False)), 4)
        return topology.total.call_args.args[0]

    marks = [True] * len(losses)
    moved = (sums([*losses, loss], [*marks, clipped]) - sums(losses, marks)).abs()
    assert (moved <= torch.tensor(metrics._BOUNDS) + 1e-12).all()


def noise_of(steps=300, *, bands=1, **options):
    """Each step's noise in units of what one unit can move: on the gradient, and on the other sums."""
    model, engine = nn.Linear(3000, 1, bias=False).double(), dpgrad.PrivacyEngine(accountant="rdp")
    loader = DataLoader(torch.zeros(16, 1).double().expand(16, 3000), 4)
    _, optimizer, _ = engine.make_private_with_epsilon(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0),
        data_loader=loader,
        **{"target_epsilon": 50, "target_delta": 1e-5, "steps": 4, "max_grad_norm": 1.0} | options,
        noise_bands=bands,
    )
    run, calls, gradients = run_behind(optimizer), [], []
    bound, noised = optimizer.max_grad_norm, metrics.Meter.noised
    with mock.patch.object(metrics.Meter, "noised", lambda *given: calls.append(given[1:]) or noised(*given)):
        for _ in optimizer.updates(lambda model, x: model(x).mean()):
            gradients.append(4 * model.weight.grad[0] / bound)
            bound = optimizer.max_grad_norm
    # Three values a step are too few to measure. So the last step's call is made again, with other streams.
    tally, topology, (_, multiplier, randomness), size = calls[-1]
    assert [call[2][0] for call in calls] == list(range(len(calls))) and multiplier == calls[0][2][1]
    sums = []
    with mock.patch.object(topology, "total", lambda raw: sums.append((raw.clone(), raw)) or raw):
        for stream in range(steps * 5):
            metrics.Meter().noised(tally, topology, (stream, multiplier, randomness), size)
    others = torch.stack([size * after - raw for raw, after in sums]) / torch.tensor([1, 1, 0.5])
    return torch.stack(gradients), others, run, engine.accountant.history[0][0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"user_ids": [0, 1, 2, 3, 4, 5, 6, 7] * 2, "max_records_per_user": 2},
        {"clipping": "adaptive"},
        {"bands": 2},
    ],
    ids=["records", "users", "adaptive", "bands"],
)
def test_the_gradient_and_the_metrics_together_cost_what_is_accounted(options):
    gradients, others, run, accounted = noise_of(**options)
    if run.correlation is not None:  # Filtered by the strategy, the noise is independent.
        first, second = run.correlation.strategy
        gradients = first * gradients[1:] + second * gradients[:-1]
    on_gradient, on_metrics = gradients.var().item() ** -1, (others.var(0) ** -1).sum().item()
    adaptive = run.settings.clipping.adaptive  # test_optimizer.py measures the noise of its votes.
    on_votes = (2 * adaptive.split_noise(accounted, 4)[1]) ** -2 if adaptive else 0
    left = accounted**-2 - on_votes
    assert on_gradient == pytest.approx(0.934 * left, rel=0.05)
    assert on_metrics == pytest.approx(0.066 * left, rel=0.12)
    assert (on_gradient + on_metrics + on_votes) * accounted**2 <= 1.05  # The sampling error is 0.015.
    assert torch.corrcoef(others.T).triu(1).abs().max() < 0.12


def test_the_gradient_has_that_much_more_noise_than_in_a_plain_loop():
    seeded = (
        {"noise_multiplier": 1e6, "noise_generator": torch.Generator().manual_seed(1)} for _ in range(2)
    )
    plain, owned = (Program(loop, **next(seeded)).train().sums[0] for loop in (loops.PLAIN, UPDATES))
    ratio = (owned.norm() / plain.norm()).item()
    assert ratio <= 1.035 and ratio**-2 + sum(metrics._SHARES) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("scale", [1, 1e-3, 1e3])
def test_the_mean_of_ten_is_near_the_truth(scale):
    """At batch 256 and epsilon 8, for losses that are as skewed as a classifier's."""
    losses, model = scale * torch.empty(4672, 1).exponential_(), nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    _, optimizer, _ = dpgrad.PrivacyEngine().make_private_with_epsilon(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0),
        data_loader=DataLoader(losses, 256),
        target_epsilon=8,
        target_delta=1e-5,
        epochs=2,
        max_grad_norm=1.0,
    )
    found = [update.loss for _ in range(2) for update in optimizer.updates(lambda model, x: model(x).mean())]
    assert abs(np.mean(found[20:30]) - losses.mean()) < (0.05 if scale >= 1 else 0.3) * scale
    assert len(set(found)) == len(found)


def test_a_large_loss_is_found_in_a_few_steps():
    program = Program(UPDATES, loops.table(64), noise_multiplier=0.05)
    found = [
        update.loss
        for _ in range(8)
        for update in program.optimizer.updates(lambda model, batch: cross_entropy(model, batch) + 1e5)
    ]
    assert found[-2:] == pytest.approx([1e5, 1e5], rel=0.05)


def check_on_ranks():
    batch = models.tokens(5)
    alone = [
        models.own_loss(models.one_block(), {k: v[row, None] for k, v in batch.items()}) for row in range(5)
    ]
    for name in ("ddp", "by_block", "tensor"):
        for noise in (0.0, 1.0):
            made = reference.made_private(
                layouts.ALL[name](models.one_block()), batch, noise_multiplier=noise
            )
            (update,), found = made[1].updates(models.own_loss), [None, None]
            dist.all_gather_object(found, (update.loss, update.clipped_share))
            assert found[0] == found[1]
            assert (update.loss == pytest.approx(torch.stack(alone).mean().item(), rel=1e-5)) != bool(noise)


def test_all_ranks_have_the_same():
    run_on_ranks(check_on_ranks, 2)

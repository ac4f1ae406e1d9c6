"""Programs that keep the records apart train in whole microbatches, in both forms of the loop."""

import copy

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.optim.swa_utils import AveragedModel
from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

from dpgrad.checks.flow.follower import Follower
from tests.checks.test_lengths import texts
from tests.support import models
from tests.support.loops import (
    PLAIN,
    Program,
    assert_as_alone,
    classifier,
    cross_entropy,
    in_both_loops,
    table,
    told,
)
from tests.support.tiny import Net

at_both_rates = pytest.mark.parametrize("batch_size", [None, 8])


def assert_trains(loop, loss_fn, *arguments, after=lambda: None, **options):
    program = Program(loop, *arguments, lr=0.1, noise_multiplier=1.0, **options)
    with told() as messages:
        for _ in range(3):
            program.train(loss_fn)
            after()
    assert not [message for message in messages if "samples in target" not in message]
    assert len(program.sums) == 3 * len(program.loader) and program.engine.report(1e-5)["loss_checked"]


@in_both_loops
@at_both_rates
def test_a_metric_before_backward(batch_size, loop):
    auroc = torchmetrics.AUROC("multiclass", num_classes=3)

    def loss(model, batch):
        scores = model(batch["x"])
        assert 0 <= auroc(scores.softmax(1), batch["y"]).item() <= 1
        return F.cross_entropy(scores, batch["y"])

    assert_trains(loop, loss, batch_size=batch_size)


@in_both_loops
@at_both_rates
def test_an_averaged_teacher(batch_size, loop):
    model = classifier()
    teacher = AveragedModel(model)

    def loss(model, batch):
        with torch.no_grad():
            wanted = teacher(batch["x"]).softmax(1)
        return F.cross_entropy(model(batch["x"]), wanted)

    assert_trains(
        loop, loss, None, model, batch_size=batch_size, after=lambda: teacher.update_parameters(model)
    )


@in_both_loops
@at_both_rates
def test_diffusion(batch_size, loop):
    kept, logged = (1 - torch.linspace(1e-4, 0.02, 100).double()).cumprod(0), []
    model = Net(
        lambda s, x, t: s.last((s.first(x) + s.times(t)).relu()),
        first=nn.Linear(5, 8),
        times=nn.Embedding(100, 8),
        last=nn.Linear(8, 5),
    ).double()

    def loss(model, batch):
        x = batch["x"]
        t, noise = torch.randint(0, 100, (x.shape[0],)), torch.randn_like(x)
        share = kept[t].view(-1, 1)
        value = F.mse_loss(model(share.sqrt() * x + (1 - share).sqrt() * noise, t), noise)
        logged.append(value.item())
        return value

    assert_trains(loop, loss, None, model, batch_size=batch_size)


@in_both_loops
def test_wav2vec2(loop):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    convolutions = {"conv_dim": (8, 8), "conv_kernel": (10, 3), "conv_stride": (5, 2)}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    config = Wav2Vec2Config(vocab_size=8, ctc_loss_reduction="mean", **sizes, **convolutions, **positions)
    records = [{"input_values": torch.randn(400), "labels": torch.randint(1, 8, [4])} for _ in range(8)]
    assert_trains(loop, models.own_loss, records, Wav2Vec2ForCTC(config).train(), batch_size=4)


@in_both_loops
def test_a_collate_function_that_pads_and_shifts(loop):
    def collate(items):
        ids = pad_sequence(items, True)
        return {"ids": ids[:, :-1], "next": ids[:, 1:]}

    def loss(model, batch):
        return F.cross_entropy(model(batch["ids"]).logits.mT, batch["next"], ignore_index=0)

    assert not assert_as_alone(loop, loss, texts(), models.one_block(), collate=collate)


@in_both_loops
def test_a_count_for_the_log_that_equals_a_constant_of_the_loss(loop):
    records, logged = [{"x": one["x"], "y": torch.tensor(row % 2)} for row, one in enumerate(table(34))], []

    def loss(model, batch):
        logged.append((batch["y"] == 1).sum().item() / len(batch["y"]))
        return 0.5 * cross_entropy(model, batch)

    assert not assert_as_alone(loop, loss, records, max_grad_norm=1.0) and 0.5 in logged


def test_the_loaders_tensors_and_the_models_outputs_are_plain_ones():
    program = Program(PLAIN)
    for batch in program.loader:
        x = batch["x"]
        x.source = "kept"
        start, twin, scores = nn.Parameter(x.mean(0)), copy.deepcopy(x), program.model(x)
        assert type(start) is nn.Parameter and start.is_leaf and twin.source == "kept" and twin.equal(x)
        assert type(x) is type(twin) is type(scores) is torch.Tensor
        F.cross_entropy(scores, batch["y"]).backward()
        program.optimizer.step()
    assert len(program.sums) == 1


@in_both_loops
def test_a_frozen_teacher_is_not_followed_layer_by_layer_at_each_step(loop, monkeypatch):
    teacher = nn.Sequential(*(nn.Linear(5, 5) for _ in range(100))).double().requires_grad_(False).eval()
    operations, follow = [], Follower.__torch_dispatch__

    def counted(self, func, *arguments, **named):
        operations.append(func)
        return follow(self, func, *arguments, **named)

    def loss(model, batch):
        return F.mse_loss(model(batch["x"]), teacher(batch["x"])[:, :3])

    program = Program(loop).train(loss, 4)
    monkeypatch.setattr(Follower, "__torch_dispatch__", counted)
    program.train(loss)
    assert 0 < len(operations) < 100


@in_both_loops
def test_torchs_mean_cross_entropy_over_padded_tokens_gives_no_warning(loop):
    def loss(model, batch):
        return F.cross_entropy(model(batch["ids"]).flatten(0, 1), batch["ids"].flatten(), ignore_index=0)

    def collate(items):
        return {"ids": pad_sequence(items, True)}

    assert not assert_as_alone(loop, loss, texts(), nn.Embedding(40, 40).double(), collate=collate)


def test_a_second_loop_that_logs_its_loss_may_have_another():
    program, logged = Program(PLAIN, batch_size=8), []

    def logging(loss):
        logged.append(loss.item())
        return loss

    program.train(lambda m, b: logging(m(b["x"]).square().mean()))
    program.train(lambda m, b: logging(cross_entropy(m, b)))
    assert len(program.sums) == len(logged) == 8


@in_both_loops
def test_a_logged_loss_that_fails_on_one_record(loop):
    def loss(model, batch):
        value = F.binary_cross_entropy_with_logits(model(batch["x"]).squeeze(), (batch["y"] > 0).double())
        assert value.item() > 0
        return value

    assert_trains(loop, loss, None, nn.Linear(5, 1).double())


def with_constants_as_long_as_the_batch(model, batch):
    """There are 5 records of 5 features."""
    x, ramp = batch["x"], torch.linspace(1, 2, 5).double()
    x = (x * ramp + ramp[None]) @ torch.outer(ramp, ramp.sqrt()) / 20
    x = torch.cat([x[:, None], ramp.expand(len(x), 1, 5)], 1).sum(1)[:, torch.tensor([4, 2, 0, 1, 3])]
    return (F.cross_entropy(model(x), batch["y"], reduction="none") * ramp[batch["y"]]).mean()


@in_both_loops
def test_a_constant_that_is_as_long_as_the_batch_by_chance(loop):
    assert not assert_as_alone(loop, with_constants_as_long_as_the_batch, table(5))


@in_both_loops
@at_both_rates
def test_the_number_of_rows_as_a_size_and_a_divisor_beside_constants(batch_size, loop):
    settings = {"temperature": 1.7, "share": 0.3}

    def loss(model, batch):
        count = len(batch["x"])
        x = torch.cat([batch["x"].view(count, -1), batch["x"] + torch.randn(count, 5)])
        first, second = (model(x) / settings["temperature"]).split(count)
        targets = torch.full([count], 0.9) + 0.1 * torch.rand(count)
        picked = first.log_softmax(1)[torch.arange(count), batch["y"]]
        terms = F.binary_cross_entropy_with_logits(second[:, 0], targets.double(), reduction="none")
        return (settings["share"] * terms / count).sum() - picked.sum() / count

    assert_trains(loop, loss, batch_size=batch_size)


@in_both_loops
@at_both_rates
def test_rows_that_chance_or_their_own_values_pick(batch_size, loop):
    def loss(model, batch):
        x, y = batch["x"].clone(), batch["y"]
        turned, rare = torch.rand(len(x)) < 0.5, y == 0
        x[turned] = -x[turned]
        x[torch.rand(len(x)) < 0.2] = 0
        x[torch.arange(len(x)), y] = 1
        scores, extra = model(x), x.new_zeros(len(x))
        extra[rare] = scores[rare].square().sum(1)
        return F.cross_entropy(scores, y) + (2 * extra).mean()

    assert_trains(loop, loss, batch_size=batch_size)


def by_a_grid_of_indices(model, batch):
    scores = model(batch["x"][:, None].expand(-1, 5, -1))
    return scores[torch.arange(len(scores))[:, None], torch.arange(5), batch["y"][:, None]].mean()


def with_draws_for_each_record(model, batch):
    x = torch.stack([one + 0.1 * torch.randn(5) for one in batch["x"]])
    for row in range(len(x)):
        x[row, torch.randint(5, [1])] = 0
    noise, bank = torch.randn(3, 2, len(x), 5), torch.eye(100, 5)[torch.randperm(100)[: len(x)]]
    assert not torch.equal(noise, torch.zeros_like(noise))
    return cross_entropy(model, batch | {"x": x + noise.mean((0, 1)) + bank})


def over_slices_of_one_record(model, batch):
    scores, y = model(batch["x"]), batch["y"]
    return sum(F.cross_entropy(scores[row : row + 1], y[row : row + 1]) for row in range(len(y))) / len(y)


def with_one_hot_labels(model, batch):
    scores = model(batch["x"]).log_softmax(1)
    wanted = torch.zeros_like(scores)
    wanted[range(len(scores)), batch["y"]] = 1
    return -(scores * wanted).sum() / torch.ones_like(batch["y"]).sum()


def with_the_rows_second(model, batch):
    count, width = batch["x"].shape
    scores = model(torch.cat([batch["x"], batch["x"][:, : width - 1].mean(1, True).expand(count, width)])).T
    first, second = scores[:, :count], scores[:, count:]
    return sum(first[column] * second[column] for column in range(len(scores))).mean()


def with_sampled_classes(model, batch):
    classes = torch.distributions.Categorical(torch.tensor([1.0, 2, 3])).sample([len(batch["y"])])
    return cross_entropy(model, batch | {"y": classes})


def made_contiguous(model, batch):
    return model(batch["x"])[:, :2].contiguous().square().mean()


def over_one_column_of_each_record(model, batch):
    scores = model(batch["x"])
    return sum(scores[row, 2].square() for row in range(len(scores))) / len(scores)


SMALL_BATCHES = [
    *(by_a_grid_of_indices, with_draws_for_each_record, over_slices_of_one_record, with_one_hot_labels),
    *(with_the_rows_second, with_sampled_classes, made_contiguous, over_one_column_of_each_record),
]


@in_both_loops
@pytest.mark.parametrize("loss", SMALL_BATCHES)
def test_small_batches_of_every_size_beside_a_logged_loss(loss, loop):
    def logged(model, batch):
        value = loss(model, batch)
        sizes[len(batch["y"])] = value.item()
        return value

    sizes = {}
    assert_trains(loop, logged, batch_size=3, noise_generator=torch.Generator().manual_seed(1))
    assert {1, 2, 3, 4, 5} <= sizes.keys()


@in_both_loops
def test_an_annealed_weight_beside_a_size_that_only_shapes_a_view(loop):
    def loss(model, batch):
        scores = model(batch["x"].view(batch["x"].size(0), -1))
        return F.cross_entropy(scores, batch["y"]) + weights[-1] * scores.square().mean()

    weights = [0.01]
    assert_trains(loop, loss, batch_size=8, after=lambda: weights.append(1.5 * weights[-1]))


@in_both_loops
def test_a_loop_over_more_columns_than_there_are_rows(loop):
    def loss(model, batch):
        count, scores = len(batch["x"]), model(batch["x"]).repeat(1, 4)
        return sum(scores[:, column].square() for column in range(12)).sum() / count

    assert not assert_as_alone(loop, loss, table(6))


def two_figures_on_a_line(scores, y, log):
    loss = F.cross_entropy(scores, y)
    log({"loss": loss.item(), "accuracy": (scores.argmax(1) == y).float().mean().item()})
    return loss


def in_a_block(scores, y, log):
    with torch.no_grad():
        log((scores.argmax(1) == y).float().mean().item())
    return F.cross_entropy(scores, y)


def terms_added_up(scores, y, log):
    total, terms = 0, {"fit": F.cross_entropy(scores, y), "size": scores.square().mean()}
    for term in terms.values():
        log(term.item())
        total += term
    return total + sum(terms.values())


def before_constants(scores, y, log):
    weight, smooth = 10, 1
    log(scores.mean().item())
    normal = torch.distributions.Normal
    divergence = torch.distributions.kl_divergence(normal(scores, 1), normal(0, 1)).mean()
    return torch.tensor(0.0) + divergence + weight * F.cross_entropy(smooth / (smooth + scores.square()), y)


@in_both_loops
@pytest.mark.parametrize("loss", [two_figures_on_a_line, in_a_block, terms_added_up, before_constants])
def test_figures_that_are_logged_on_the_way_to_the_loss(loss, loop):
    assert not assert_as_alone(loop, lambda model, batch: loss(model(batch["x"]), batch["y"], [].append))

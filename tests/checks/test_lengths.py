"""A record's gradient does not depend on how far the collate function pads it."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import dpgrad
from dpgrad import PrivacyError
from tests.support import models, reference
from tests.support.ranks import run_on_ranks
from tests.support.tiny import Net


def texts(seed=0, lengths=(9, 4, 6, 3, 7)):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, 40, (length,), generator=generator) for length in lengths]


def padder(side="right", *, width=0, first=True):
    """Without `first`, no record's first token is a target."""

    def collate(items):
        ids = pad_sequence([*items, torch.ones(width, dtype=torch.long)], True, padding_side=side)[:-1]
        mask = (ids != 0).long()
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        labels = ids.masked_fill((mask == 0) | ((positions == 0) & (not first)), -100)
        return {"input_ids": ids, "attention_mask": mask, "labels": labels} | (
            {"position_ids": positions} if side == "left" else {}
        )

    return collate


def made_private(model, items, collate, bound=1.0, batch_size=None, engine=None, **options):
    return (engine or dpgrad.PrivacyEngine()).make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.0),
        data_loader=DataLoader(items, batch_size or len(items), collate_fn=collate),
        noise_multiplier=0.0,
        max_grad_norm=bound,
        noise_generator=torch.Generator().manual_seed(0),
        **options,
    )


def assert_as_alone(model, loss, items, collate, for_reference=None, tolerance=1e-5):
    alone = [reference.record_gradients(model, loss, (for_reference or collate)([item])) for item in items]
    gradients = {name: torch.cat([one[name] for one in alone]) for name in alone[0]}
    bound = reference.norms_of(gradients).median().item()
    made = made_private(model, items, collate, bound)
    reference.run_epoch(*made, loss)
    found = {name: len(items) * gradient for name, gradient in reference.gradients_of(made[0]).items()}
    reference.assert_close(found, reference.clipped_sum(gradients, bound), tolerance)


def assert_refused(model, loss, items, collate):
    with pytest.raises(PrivacyError, match="depends on how far .* padded"):
        reference.run_epoch(*made_private(model, items, collate), loss)


def logits(model, batch):
    return model(**{key: value for key, value in batch.items() if key != "labels"}).logits[:, :-1].mT


def outside(model, batch):
    return F.cross_entropy(logits(model, batch), batch["labels"][:, 1:])


def shifted_first(model, batch):
    return F.cross_entropy(model(batch["input_ids"][:, :-1]).logits.mT, batch["labels"][:, 1:])


def by_token(model, batch):
    return F.cross_entropy(logits(model, batch), batch["labels"][:, 1:], reduction="none")


@pytest.mark.parametrize("loss", [models.own_loss, outside, shifted_first])
def test_padding_on_the_right_is_exact(loss):
    assert_as_alone(models.one_block(), loss, texts(), padder())


@pytest.mark.parametrize("loss", [models.own_loss, outside])
def test_padding_on_the_left_is_refused_until_the_first_token_is_no_target(loss):
    model = models.one_block()
    for seed in range(2):
        assert_refused(model, loss, texts(seed), padder("left"))
    assert_as_alone(model, loss, texts(), padder("left", first=False))


def test_padding_on_the_left_is_refused_in_bfloat16():
    assert_refused(models.one_block().bfloat16(), models.own_loss, texts(lengths=(100, 90)), padder("left"))


def test_padding_to_a_fixed_length_is_part_of_the_record():
    assert_as_alone(models.one_block(), models.own_loss, texts(), padder("left", width=9))


def test_padding_in_the_loop_is_found_by_its_mask():
    def loss(model, batch):
        return models.own_loss(model, padder("left")([torch.tensor(ids) for ids in batch]))

    assert_refused(models.one_block(), loss, [ids.tolist() for ids in texts()], list)


OVER_THE_PADDING = {
    "a mean over all positions": lambda m, b: by_token(m, b).mean(),
    "a mean for each record": lambda m, b: by_token(m, b).mean(1).mean(),
    "the width as a number": lambda m, b: by_token(m, b).sum() / b["labels"][:, 1:].numel(),
    "pads as targets": lambda m, b: F.cross_entropy(logits(m, b), b["input_ids"][:, 1:]),
    "the last position": lambda m, b: logits(m, b)[..., -1].square().mean(),
}


@pytest.mark.parametrize("name", OVER_THE_PADDING)
def test_a_loss_that_counts_the_padding_is_refused(name):
    assert_refused(models.one_block(), OVER_THE_PADDING[name], texts(), padder())


@pytest.mark.parametrize("masked", [False, True])
def test_pooling_must_leave_the_padding_out(masked):
    def forward(self, ids):
        mask = (ids != 0)[..., None] if masked else torch.ones_like(ids)[..., None]
        return self.last((self.table(ids) * mask).sum(1) / mask.sum(1))

    model = Net(forward, table=nn.Embedding(40, 4), last=nn.Linear(4, 2)).double()
    (assert_as_alone if masked else assert_refused)(
        model, lambda m, b: m(b["input_ids"]).square().mean(), texts(), padder()
    )


def test_a_translation_whose_labels_are_as_wide_as_its_inputs_is_exact():
    def collate(items):
        return padder()([source for source, _ in items]) | {
            "labels": pad_sequence([t for _, t in items], True, -100)
        }

    assert_as_alone(
        models.t5(),
        models.own_loss,
        list(zip(texts(0, (6, 2, 5)), texts(1, (5, 6, 6)), strict=True)),
        collate,
    )


@pytest.mark.parametrize("lengths", [(5, 6, 6), (6, 1, 3), (6, 4, 6)])
def test_a_translation_with_shifted_labels_as_the_decoders_inputs_is_exact(lengths):
    def collate(items):
        labels = pad_sequence([target for _, target in items], True, -100)
        shifted = F.pad(labels[:, :-1], (1, 0)).clamp(min=0)
        return padder()([source for source, _ in items]) | {"labels": labels, "decoder_input_ids": shifted}

    items = list(zip(texts(0, (6, 2, 5)), texts(1, lengths), strict=True))
    assert_as_alone(models.t5(), models.own_loss, items, collate)


def test_a_translations_labels_that_are_padded_with_a_real_token_are_refused():
    def collate(items):
        return padder()([source for source, _ in items]) | {
            "labels": pad_sequence([t for _, t in items], True)
        }

    assert_refused(
        models.t5(),
        models.own_loss,
        list(zip(texts(0, (9, 4, 7)), texts(1, (5, 2, 4)), strict=True)),
        collate,
    )


def test_flattened_outputs_have_their_padding_too():
    model = Net(lambda s, ids: s.table(ids).flatten(0, 1), table=nn.Embedding(40, 40)).double()
    assert_as_alone(
        copy.deepcopy(model),
        lambda m, b: F.cross_entropy(m(b["input_ids"]), b["labels"].flatten()),
        texts(),
        padder(),
    )
    assert_refused(
        model, lambda m, b: F.cross_entropy(m(b["input_ids"]), b["input_ids"].flatten()), texts(), padder()
    )


def test_images_that_are_padded_both_ways_and_pooled_are_refused():
    def collate(items):
        height, width = (max(image.shape[dim] for image in items) for dim in (1, 2))
        return torch.stack([F.pad(one, (0, width - one.shape[2], 0, height - one.shape[1])) for one in items])

    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.AdaptiveAvgPool2d(1))
    assert_refused(
        model, lambda m, b: m(b).square().mean(), [torch.randn(1, n, n + 2) for n in (3, 5, 6)], collate
    )


def test_a_mean_over_padded_targets_is_refused_though_the_model_sees_none():
    def loss(model, batch):
        scores = model(batch["input_ids"][:, 0])[:, : batch["labels"].shape[1]]
        return ((scores - batch["labels"]).square() * batch["attention_mask"]).mean()

    assert_refused(nn.Embedding(40, 9), loss, texts(), padder())


UNLIKE_ALONE = {
    "squeezed": lambda ids, y: {"y": y.squeeze()},
    "squeezed, beside others": lambda ids, y: {"ids": ids, "y": y.squeeze()},
    "after a mask that only padding brings": lambda ids, y: (
        ({} if ids.all() else {"mask": ids != 0}) | {"y": y}
    ),
    "only beside padding": lambda ids, y: {"ids": ids} | ({} if ids.all() else {"y": y}),
    "in another order": lambda ids, y: {"y": y, "n": ids[:, 0]} if ids.all() else {"n": ids[:, 0], "y": y},
}


@pytest.mark.parametrize("lengths", [(9, 4, 6), (3, 2, 3), (5, 1, 2)])
@pytest.mark.parametrize("name", UNLIKE_ALONE)
def test_padding_is_found_though_a_record_alone_is_laid_out_otherwise(name, lengths):
    def collate(items):
        ids = pad_sequence(items, True)
        return {"first": ids[:, 0]} | UNLIKE_ALONE[name](ids, ids.double())

    def plainly(items):
        return {"first": items[0][:1], "y": items[0][None].double()}

    def errors(model, batch):
        y = batch["y" if "y" in batch else "ids"].reshape(len(batch["first"]), -1)
        return (model(batch["first"])[:, : y.shape[1]] - y).square() * (y != 0)

    model, items = nn.Embedding(40, 9).double(), texts(0, lengths)
    assert_refused(copy.deepcopy(model), lambda m, b: errors(m, b).mean(), items, collate)
    assert_as_alone(model, lambda m, b: errors(m, b).sum(1).mean(), items, collate, plainly)


def frames(lengths, features=3):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(length, features, generator=generator).double() for length in lengths]


def assert_unproven(model, loss, items, collate, reason, batch_size=None):
    """The plain loop is refused, and so nothing is left of the run with a finite epsilon."""
    engine = dpgrad.PrivacyEngine()
    made = made_private(model, items, collate, batch_size=batch_size, engine=engine)
    with pytest.raises(PrivacyError, match=reason):
        reference.run_epoch(*made, loss)
    assert engine.get_epsilon(1e-5) in (0, math.inf)


# How the targets are collated, and how the loop gets them back to [records, positions, features].
LAYOUTS = {
    "features first": (lambda y: y.mT, lambda y: y.mT),
    "time first": (lambda y: y.transpose(0, 1), lambda y: y.transpose(0, 1)),
    "padded on the left": (lambda y: y.flip(1), lambda y: y.flip(1)),
}


@pytest.mark.parametrize("keys", [("mask", "y"), ("y", "mask"), ("y", "mask", "stop")])
@pytest.mark.parametrize("name", LAYOUTS)
def test_each_tensor_has_its_padding_in_its_own_place(name, keys):
    there, back = LAYOUTS[name]

    def collate(items):
        y = pad_sequence(items, True)
        parts = {"y": there(y), "mask": y[..., 0] != 0, "stop": (y[..., 0] == 0).double()}
        return {"first": y[:, 0]} | {key: parts[key] for key in keys}

    def errors(model, batch):
        y = back(batch["y"]) if "y" in batch else batch["plain"]
        return (model(batch["first"])[:, None] - y).abs()

    def masked(model, batch):
        return (errors(model, batch) * batch["mask"][..., None]).sum((1, 2)).mean()

    def plainly(items):
        return {"first": items[0][:1], "plain": items[0][None], "mask": torch.ones(1, len(items[0]))}

    model, items = nn.Linear(3, 3).double(), frames((9, 4, 6, 7, 5))
    assert_refused(copy.deepcopy(model), lambda m, b: errors(m, b).mean(), items, collate)
    assert_as_alone(model, masked, items, collate, plainly)


def test_two_fields_of_one_length_may_be_padded_on_opposite_sides():
    def collate(items):
        return {side: pad_sequence(items, True, padding_side=side) for side in ("left", "right")}

    def forward(self, ids):
        return (self.table(ids) * (ids != 0)[..., None]).sum(1)

    def loss(model, batch):
        return (model(batch["left"]) * model(batch["right"])).mean()

    assert_as_alone(Net(forward, table=nn.Embedding(40, 4)).double(), loss, texts(), collate)


def masked_sum(model, batch):
    return (model(batch["x"]).square().sum(2) * batch["mask"]).sum(1).mean()


def normalising(*, masked):
    def collate(items):
        x = pad_sequence(items, True)
        mask = x[..., 0] != 0
        mean = x.sum(1, keepdim=True) / (mask.sum(1)[:, None, None] if masked else x.shape[1])
        return {"x": (x - mean) * mask[..., None], "mask": mask}

    return collate


@pytest.mark.parametrize("scale", [1, 1e-8])
def test_a_mask_does_not_hide_a_collate_function_that_computes_across_the_padding(scale):
    model, items = nn.Linear(3, 2).double(), [scale * one for one in frames((9, 4, 6))]
    for loss in (masked_sum, lambda m, b: m(b["x"]).mean()):
        assert_unproven(copy.deepcopy(model), loss, items, normalising(masked=False), "other values")


def test_a_collate_function_that_normalises_each_record_without_its_padding_is_checked():
    assert_as_alone(nn.Linear(3, 2).double(), masked_sum, frames((90, 41, 6)), normalising(masked=True))


@pytest.mark.parametrize("length", [7, 9])
def test_a_padded_field_that_the_shortest_record_lacks_is_refused(length):
    def collate(items):
        batch = {"ids": pad_sequence([ids for ids, _ in items], True)}
        return batch | ({"y": y} if (y := pad_sequence([y for _, y in items], True)).numel() else {})

    def loss(model, batch):
        return (model(batch["ids"][:, 0])[:, None] - batch["y"]).square().mean()

    items = list(zip(texts(0, (9, 4, 6)), frames((length, 0, 3)), strict=True))
    assert_unproven(nn.Embedding(40, 3).double(), loss, items, collate, "gives it other fields")


def test_a_tuple_that_grows_at_its_front_is_refused():
    def collate(items):
        ids = pad_sequence(items, True)
        return (ids,) if ids.all() else ((ids != 0).sum(1), ids)

    model = pooled(lambda s, x: s.table(x))
    assert_unproven(model, lambda m, b: m(b[-1]).square().mean(), texts(), collate, "gives it other fields")


def test_a_list_with_a_tensor_for_each_record_is_no_padding():
    def collate(items):
        return {"x": torch.stack([one[0] for one in items]), "boxes": items}

    def plainly(items):
        return {"x": items[0][:1]}

    model = nn.Linear(3, 2).double()
    assert_as_alone(model, lambda m, b: m(b["x"]).square().mean(), frames((2, 3, 3)), collate, plainly)


PADDED_UNSEEN = {
    "as an array": (lambda items: pad_sequence(items, True).numpy(), torch.as_tensor),
    "as lists": (lambda items: pad_sequence(items, True).tolist(), torch.tensor),
    "in the loop": (list, lambda items: pad_sequence(items, True)),
}


@pytest.mark.parametrize("name", PADDED_UNSEEN)
def test_padding_that_neither_the_batchs_tensors_nor_a_mask_show_is_refused(name):
    (collate, prepare), model = PADDED_UNSEEN[name], pooled(lambda s, x: s.table(x))
    items = texts(0, range(30, 90))
    assert_unproven(
        model, lambda m, b: m(prepare(b)).square().mean(), items, collate, "optimizer.updates", 12
    )


def test_padding_in_the_loop_is_refused_also_beside_the_loaders_own_tensors():
    def collate(items):
        return [ids.tolist() for ids in items], torch.rand(len(items), 1)

    def loss(model, batch):
        ids = pad_sequence([torch.tensor(ids) for ids in batch[0]], True)
        return model(ids, batch[1], mask=ids != 0).square().mean()

    model = Net(lambda s, ids, scale, mask: s.table(ids).mean(1) * scale, table=nn.Embedding(40, 4))
    assert_unproven(model, loss, texts(0, range(30, 150)), collate, "entry `0`, which is no tensor", 12)


def test_a_mask_that_the_loop_makes_for_records_of_one_size_is_no_padding():
    def loss(model, batch):
        mask = torch.ones(batch.shape[:2], dtype=torch.bool)
        mask[:, -1] = torch.rand(len(batch)) < 0.5
        return model(batch, mask=mask).square().mean()

    model = Net(lambda s, x, mask: s.last((x * mask[..., None]).mean(1)), last=nn.Linear(3, 2)).double()
    reference.run_epoch(*made_private(model, frames([4] * 5), None), loss)


UNHELPFUL_MASKS = {
    "that no record fills": lambda ids: (F.pad(ids, (0, 2)), F.pad(ids, (0, 2)) != 0),
    "of the padding": lambda ids: (ids, ids == 0),
    "that is added": lambda ids: (ids, -1e9 * (ids == 0)),
}


@pytest.mark.parametrize("name", UNHELPFUL_MASKS)
def test_padding_in_the_loop_beside_a_mask_that_does_not_show_it_is_refused(name):
    def loss(model, batch):
        ids, mask = UNHELPFUL_MASKS[name](pad_sequence([torch.tensor(ids) for ids in batch], True))
        return model(ids, mask=mask).square().mean()

    model = Net(lambda s, ids, mask: s.table(ids).mean(1), table=nn.Embedding(40, 4))
    items = [ids.tolist() for ids in texts(0, range(30, 90))]
    assert_unproven(model, loss, items, list, "optimizer.updates", 12)


def test_padded_targets_do_not_hide_inputs_that_are_padded_as_an_array():
    def collate(items):
        return pad_sequence(items, True).numpy(), pad_sequence([ids[: len(ids) // 4] for ids in items], True)

    def loss(model, batch):
        return model(torch.as_tensor(batch[0])).square().mean()

    model = pooled(lambda s, x: s.table(x))
    assert_unproven(model, loss, texts(0, range(30, 90)), collate, "optimizer.updates", 12)


@pytest.mark.parametrize("dim", [2, 3])
def test_both_paddings_of_a_square_image_are_tried(dim):
    def collate(items):
        size = max(one.shape[1] for one in items)
        return torch.stack([F.pad(one, (0, size - one.shape[1]) * 2) for one in items])

    model = Net(lambda s, x: s.last(x.mean(dim).sum(2)), last=nn.Linear(1, 2))
    assert_refused(
        model, lambda m, b: m(b).square().mean(), [torch.randn(1, n, n) for n in (4, 5, 6)], collate
    )


@pytest.mark.parametrize("in_loop", [False, True])
def test_inputs_that_change_in_size_train_though_lists_must_be_vouched_for(in_loop):
    def loss(model, batch):
        batch = padder()([torch.tensor(ids) for ids in batch]) if in_loop else batch
        rows, width = batch["input_ids"].shape
        return models.own_loss(model, batch | {"position_ids": torch.arange(width).expand(rows, -1)})

    def collate(items):
        return [ids.tolist() for ids in items] if in_loop else padder()(items)

    items = texts(0, [9] * 12 + [8] * 12)
    made = made_private(models.one_block(), items, collate, batch_size=8, trust_loss=in_loop)
    reference.run_epoch(*made, loss)
    items[:] = texts(0, [7] * 24)
    reference.run_epoch(*made, loss)
    assert made[1].steps == 6


def test_pooling_over_the_padding_of_squeezed_inputs_is_refused():
    model = pooled(lambda s, x: s.table(x))
    assert_refused(
        model, lambda m, b: m(b).square().mean(), texts(), lambda i: pad_sequence(i, True).squeeze()
    )


def test_padding_by_a_collate_function_that_fails_on_one_record_is_refused():
    def collate(items):
        return pad_sequence(items, True).squeeze()[:, :64]

    items = texts(0, range(2, 62))
    assert_unproven(
        nn.Embedding(40, 2), lambda m, b: m(b).mean(), items, collate, "fails on a record alone", 12
    )


def test_cropping_to_the_shortest_record_is_refused():
    def collate(items):
        return torch.stack([ids[: min(map(len, items))] for ids in items])

    items = texts(0, range(2, 42))
    assert_unproven(nn.Embedding(40, 2), lambda m, b: m(b).sum(1).mean(), items, collate, "collate_fn", 5)


def pooled(prepare):
    return Net(lambda s, x: s.last(prepare(s, x).mean(1)), table=nn.Embedding(40, 40), last=nn.Linear(40, 2))


UNTRIABLE = {
    "fails on a record without": (pooled(lambda s, x: s.table(x.unfold(1, 5, 1)).mean(2)), lambda ids: ids),
    "random draws differ": (pooled(lambda s, x: s.table(x) * torch.poisson(torch.ones(40))), lambda ids: ids),
    "depends on how far": (pooled(lambda s, x: x), lambda ids: F.one_hot(ids, 40).float()),
}


@pytest.mark.parametrize("reason", UNTRIABLE)
def test_padding_that_could_not_be_tried_is_refused(reason):
    model, prepare = UNTRIABLE[reason]
    assert_unproven(
        copy.deepcopy(model),
        lambda m, b: m(prepare(b["input_ids"])).square().mean(),
        texts(),
        padder(),
        reason,
    )


BOTH_WAYS = nn.GRU(40, 20, batch_first=True, bidirectional=True).requires_grad_(False)
JOINING = {
    "pooling": lambda x: F.adaptive_avg_pool1d(x.mT, 4).mT,
    "resizing": lambda x: F.interpolate(x.mT, size=16).mT,
    "a spectrum": lambda x: torch.fft.rfft(x, dim=1).abs(),
    "windows": lambda x: x.unfold(1, 2, 2)[..., 0],
    "a maximum beside the positions": lambda x: (x - x.amax(1, keepdim=True))[:, :2],
    "a bag of words": lambda x: (x == 0).sum(1, keepdim=True).float(),
    "sorting": lambda x: x.sort(1).values,
    "reversing": lambda x: x.flip(1),
    "a frozen encoder": lambda x: BOTH_WAYS(x)[0],
}


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("name", JOINING)
def test_a_loop_that_computes_across_the_padding_is_refused(name, masked):
    def loss(model, batch):
        return model(JOINING[name](batch), *([(batch != 0).any(2)] if masked else [])).square().mean()

    items = [torch.randn(length, 40) for length in (9, 4, 6)]
    model = Net(lambda s, x, *mask: s.last(x[:, 0]), last=nn.Linear(40, 2))
    assert_unproven(model, loss, items, lambda items: pad_sequence(items, True), "how far it was padded")


def test_lengths_and_positions_that_the_loop_takes_from_a_mask_are_checked():
    def loss(model, batch):
        positions = (batch["attention_mask"].float().cumsum(1) - 1).clamp(min=0).long()
        return models.own_loss(model, batch | {"position_ids": positions})

    assert_as_alone(models.one_block(), loss, texts(), padder())


def check_second_call(parallelise=lambda model: model):
    def loss(model, batch):
        return (model(batch["input_ids"][:, :2]) - model(batch["input_ids"])).square().mean()

    assert_refused(parallelise(pooled(lambda s, x: s.table(x))), loss, texts(), padder())


def test_padding_is_tried_in_each_call_of_the_model():
    check_second_call()


def test_padding_of_the_targets_alone_is_checked():
    def collate(items):
        return {"first": torch.stack([ids[0] for ids in items]), "labels": padder()(items)["labels"]}

    def loss(model, batch):
        scores = model(batch["first"])[..., None].expand(-1, -1, batch["labels"].shape[1])
        return F.cross_entropy(scores, batch["labels"])

    assert_as_alone(nn.Embedding(40, 40).double(), loss, texts(), collate)


def longrope():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 2, "long_factor": [8.0] * 2}
    return models.causal("phi3", original_max_position_embeddings=8, rope_parameters=rope)


def test_frequencies_that_the_longest_record_sets_are_refused():
    model = longrope()
    for seed in range(2):
        assert_refused(model, models.own_loss, texts(seed, (12, 4, 6)), padder())


def touchy(leak):
    """Its sine magnifies the last digit of a sum, which is rounded by the width."""

    def forward(s, ids):
        rows = s.table(ids) * (ids != 0)[..., None]
        total = s.same(rows.sum(1) * ids.shape[1] / ids.shape[1])
        return s.head((total * s.gain).sin()) * (1 + leak * ids.shape[1])

    return Net(forward, table=nn.Embedding(40, 64), same=nn.Identity(), head=nn.Linear(64, 8))


@pytest.mark.parametrize(
    ("gain", "leak", "refused"), [(1000, 0, False), (1, 2e-5, True), (1000, 1e-3, True), (1e6, 0, True)]
)
def test_only_what_the_models_own_rounding_explains_is_excused(gain, leak, refused):
    def loss(model, batch):
        return model(batch["input_ids"]).square().mean()

    model, items = touchy(leak), texts(0, (9, 3, 5))
    model.gain = gain
    if refused:
        assert_refused(model, loss, items, padder())
    else:
        # The gain magnifies float32's last digit against the reference too.
        assert_as_alone(model, loss, items, padder(), tolerance=4 * gain * torch.finfo().eps)


def test_a_last_digit_that_changes_the_models_path_excuses_nothing():
    def forward(s, ids):
        count = s.same((ids != 0).sum(1, keepdim=True).float()).long()
        return s.table(ids[:, 0]) * count * (1 + 1e-4 * ids.shape[1])

    for shortest in range(2, 8):
        model = Net(forward, table=nn.Embedding(40, 4), same=nn.Identity())
        assert_refused(
            model, lambda m, b: m(b["input_ids"]).square().mean(), texts(0, (9, shortest)), padder()
        )


def test_the_imaginary_part_of_an_output_is_compared_too():
    def forward(s, ids):
        first = s.table(ids[:, 0])
        return torch.complex(first, first * ids.shape[1])

    model = Net(forward, table=nn.Embedding(40, 4))
    assert_refused(model, lambda m, b: m(b["input_ids"]).abs().mean(), texts(), padder())


def test_a_complex_output_that_ignores_the_padding_is_exact():
    model = Net(lambda s, ids: torch.fft.rfft(s.table(ids[:, 0])), table=nn.Embedding(40, 4))
    assert_as_alone(model, lambda m, b: m(b["input_ids"]).abs().square().mean(), texts(), padder())


def test_a_batch_that_is_wider_than_any_before_is_tested_too():
    items = texts(0, (6, 4, 5))
    made = made_private(longrope(), items, padder())
    for _ in range(4):
        reference.run_epoch(*made, models.own_loss)
    items[0] = texts(0, [12])[0]
    with pytest.raises(PrivacyError, match="longrope"):
        reference.run_epoch(*made, models.own_loss)


def test_a_collate_functions_draws_do_not_follow_the_programs_seed():
    def collate(items):
        return padder()(items) | {"draw": torch.rand(len(items))}

    loader, draws = made_private(models.one_block(), texts(), collate)[2], []
    for _ in range(2):
        torch.manual_seed(1)
        (batch,) = loader
        draws += batch["draw"].tolist()
    assert len(set(draws)) == 10
    assert set(draws).isdisjoint(torch.rand(40, generator=torch.Generator().manual_seed(1)).tolist())


def check_sharded():
    model = dpgrad.shard(models.one_block())
    reference.run_epoch(*made_private(model, texts(), padder()), models.own_loss)
    assert_refused(dpgrad.shard(models.one_block()), models.own_loss, texts(), padder("left"))
    check_second_call(fully_shard)
    for strategy in ("one_pass", "two_pass"):  # The logits then get a gradient of None.
        model, engine = (
            nn.parallel.DistributedDataParallel(models.one_block(), find_unused_parameters=True),
            dpgrad.PrivacyEngine(),
        )
        made = made_private(model, texts(), padder(), engine=engine, strategy=strategy)
        reference.run_epoch(*made, models.own_loss)
        assert engine.report(1e-5)["loss_checked"]


def test_sharded_ranks_test_the_padding_together():
    run_on_ranks(check_sharded, 2)


@pytest.mark.parametrize(
    ("build", "collate", "loss", "passes"),
    [
        (models.one_block, padder(), models.own_loss, True),
        (models.one_block, padder("left", first=False), models.own_loss, True),
        (models.one_block, padder("left"), models.own_loss, False),
        (models.one_block, padder(), OVER_THE_PADDING["a mean over all positions"], False),
        (longrope, padder(), models.own_loss, False),
    ],
)
def test_check_takes_the_padding_off(build, collate, loss, passes):
    result = dpgrad.check(build(), loss, collate(texts()), verbose=False)
    assert result.ok is passes
    assert passes or "padded" in result.problems[0]


def test_time_first_batches_that_are_square_by_chance_are_not_refused():
    model = Net(
        lambda s, ids: s.last(s.rnn(s.table(ids))[0]),
        table=nn.Embedding(40, 4),
        rnn=nn.GRU(4, 4),
        last=nn.Linear(4, 40),
    )

    def loss(model, ids):
        squares.append(len(set(ids.shape)))
        return F.cross_entropy(model(ids).flatten(0, 1), ids.flatten(), ignore_index=0)

    squares, items = [], texts(0, [4, 3, 4, 2] * 12)
    for first in (texts(0, (4, 2, 3, 4)), items):
        private, optimizer, loader = made_private(
            copy.deepcopy(model), first, pad_sequence, batch_size=4, batch_first=False
        )
        reference.run_epoch(private, optimizer, loader, loss)
    assert squares.count(1) > 1

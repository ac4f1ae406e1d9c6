"""A record's rows are clipped as one, whether the loop or the collate function makes them."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader

import dpgrad
from dpgrad import PrivacyError
from tests.checks.test_guards import assert_refused, linears
from tests.checks.test_lengths import made_private, padder, texts
from tests.support import models, reference, units
from tests.support.tiny import Net, sequences

OPTIONS = [
    {},
    {"max_physical_batch_size": 1},
    {"max_physical_batch_size": 2, "strategy": "two_pass"},
    {"max_physical_batch_size": 3, "pad_batches": True},
    {"grad_sample_mode": "hooks"},
]


def pairs(records=5):
    return units.stacked(models.tokens(records), models.tokens(records, seed=1))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("loss", [units.flattened_views, units.joined_pairs])
def test_a_llama_equals_the_loop_over_records(loss, options):
    reference.assert_exact(models.one_block(), loss, pairs(), epochs=3, **options)


@pytest.mark.parametrize("options", [{}, {"max_physical_batch_size": 5, "strategy": "two_pass"}], ids=str)
@pytest.mark.parametrize("loss", [units.flattened_views, units.joined_pairs])
def test_users_whose_records_have_several_rows(loss, options):
    units.assert_exact(models.one_block(), loss, pairs(12), **options)


def test_a_models_own_loss_is_the_records_sum_where_that_is_asked_for():
    reference.assert_exact(models.one_block(), units.flattened_views, pairs(), loss_reduction="sum")


MAKERS = {
    "cat": lambda x: torch.cat([x, x.flip(1), 2 * x]),
    "repeat": lambda x: x.repeat(2, 1, 1),
    "repeat_interleave": lambda x: x.repeat_interleave(3, 0).sin(),
    "stack": lambda x: torch.stack([x, -x], 1).flatten(0, 1),
    "views first": lambda x: torch.stack([x, -x]).flatten(0, 1),
    "chunks": lambda x: x.reshape(-1, 2, 4),
    "shuffled": lambda x: torch.cat([x, -x])[torch.randperm(2 * len(x))],
    "rotations": lambda x: torch.cat([x, x.rot90(2, (1, 2))]),
    "spectrograms": lambda x: (
        torch.cat([x, -x]).flatten(1).stft(6, window=x.new_ones(6), return_complex=True).abs().mT
    ),
    "row by row": lambda x: torch.stack([view for one in x for view in (one, one.cos())]),
}
LOSSES = {
    "mean": (lambda out: out.square().mean(), "mean"),
    "divided by hand": (lambda out: out.square().sum() / len(out), "mean"),
    "classes": (lambda out: F.cross_entropy(out.mean(1), torch.ones(len(out), dtype=torch.long)), "mean"),
    "sum": (lambda out: out.square().sum(), "sum"),
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("maker", MAKERS)
def test_rows_are_followed_however_they_are_made(maker, loss):
    function, reduction = LOSSES[loss]
    reference.assert_exact(
        linears(), lambda m, b: function(m(MAKERS[maker](b["x"]))), sequences(), loss_reduction=reduction
    )


def repeated(model, batch):
    return model(batch["x"].repeat_interleave(batch["count"], 0))


def by_classes(model, batch):
    return F.cross_entropy(
        repeated(model, batch).mean(1), batch["count"].repeat_interleave(batch["count"]) % 2
    )


@given(st.lists(st.integers(1, 4), min_size=1, max_size=6), st.integers(1, 6))
def test_a_record_may_choose_its_own_number_of_rows(counts, limit):
    torch.manual_seed(0)
    batch = sequences(len(counts)) | {"count": torch.tensor(counts)}
    reference.assert_exact(linears(), by_classes, batch, max_physical_batch_size=limit)


def with_penalty(self, x):
    scores = self.first(x).mean(1)
    loss = F.cross_entropy(scores, torch.zeros(len(x), dtype=torch.long))
    loss += scores.mean()
    return loss


OVER_THE_ROWS = {
    "a mean": (linears, lambda m, b: repeated(m, b).square().mean()),
    "by hand": (linears, lambda m, b: (lambda out: out.square().sum() / len(out))(repeated(m, b))),
    "by their entries": (
        linears,
        lambda m, b: (lambda out: out.square().sum() / out.numel())(repeated(m, b)),
    ),
    "in the model": (lambda: linears(lambda s, x: s.first(x).square().mean()), repeated),
    "added in place to a loss over classes": (lambda: linears(with_penalty), repeated),
    "a returned parameter": (
        lambda: linears(lambda s, x: (s.first(x), s.shift), shift=nn.Parameter(torch.ones(2))),
        lambda m, b: (lambda out, bias: LOSSES["classes"][0](out) + bias.sum())(*repeated(m, b)),
    ),
}


@pytest.mark.parametrize("name", OVER_THE_ROWS)
def test_a_mean_over_unequal_numbers_of_rows_is_refused(name):
    build, loss = OVER_THE_ROWS[name]
    assert_refused(build(), loss, sequences(4) | {"count": torch.tensor([1, 3, 2, 2])}, "couples the records")


REFUSED = {
    "mixup": (lambda x: torch.cat([x, (x + x.roll(1, 0)) / 2]), "made from several records"),
    "all pairs": (lambda x: (x[:, None] - x[None]).flatten(0, 1), "made from several records"),
    "rows across records": (lambda x: x.reshape(6, 5, 4).repeat(2, 1, 1), "made from several records"),
    "by place": (lambda x: torch.cat([x, x[:2]]), "by their places"),
    "the first of a kind": (lambda x: torch.cat([x, x[x.sum((1, 2)) < 99][:2]]), "by their places"),
    "their indices": (lambda x: torch.cat([x, x[(x[:, 0, 0] < 99).nonzero()[:2, 0]]]), "by their places"),
    "a kind and a place": (lambda x: torch.cat([x, x[x[:, 0, 0] < 99], x[[1]]]), "by their places"),
    "a record lost": (lambda x: torch.cat([x[1:], x[1:]]), "ran on 8 rows"),
    "rows of nobody": (lambda x: torch.cat([x, torch.ones(5, 6, 4)]), "ran on 10 rows"),
    "known by their count alone": (lambda x: torch.tensor(x.numpy()).repeat(2, 1, 1), "ran on 10 rows"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_rows_that_are_not_one_records_own_are_refused(name):
    maker, message = REFUSED[name]
    assert_refused(linears(), lambda m, b: m(maker(b["x"])).square().mean(), sequences(), message)


def test_rows_that_records_chose_may_be_shuffled_cropped_and_taken_in_chunks():
    def loss(model, batch):
        x, count = (batch[key].repeat_interleave(batch["count"], 0) for key in ("x", "count"))
        order, x = torch.randperm(len(x)), torch.cat([chunk.sin() for chunk in x.split(3)])
        return F.cross_entropy(model(x[order][:, :3]).mean(1), count[order] % 2)

    reference.assert_exact(linears(), loss, sequences(4) | {"count": torch.tensor([1, 3, 2, 2])})


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (lambda b: int(b["count"].max()), "left torch in `int`"),
        (lambda b: 2 + len(b["x"]) % 2, "earlier batch"),
    ],
)
def test_a_number_of_rows_that_the_batch_decides_is_refused(times, message):
    batch = sequences(5) | {"count": torch.tensor([2, 3, 2, 2, 2])}
    made = reference.made_private(linears(), batch, max_physical_batch_size=3)
    with pytest.raises(PrivacyError, match=message):
        reference.run_epoch(*made, lambda m, b: m(b["x"].repeat(times(b), 1, 1)).square().mean())
    assert made[1].steps == 0


def test_a_loss_that_pairs_the_wrong_rows_is_refused():
    def loss(model, batch):
        return units.preference(model, {key: values.flatten(0, 1) for key, values in batch.items()})

    assert_refused(models.one_block(), loss, pairs(), "couples the records")


def test_two_passes_on_other_numbers_of_rows_are_told_to_join_them():
    def loss(model, batch):
        return model(batch["x"]).mean() + model(batch["x"].repeat(2, 1, 1)).mean()

    assert_refused(linears(), loss, sequences(), "join all the rows")


def assert_as_alone(model, loss, items, collate, **options):
    gradients = []
    for item in items:
        whole = {key: values[None] for key, values in collate([item]).items()}
        gradients.append(
            reference.record_gradients(model, lambda m, b: loss(m, {k: v[0] for k, v in b.items()}), whole)
        )
    gradients = {name: torch.cat([one[name] for one in gradients]) for name in gradients[0]}
    ids = options.get("user_ids", range(len(items)))
    gradients = units.user_gradients(gradients, ids)
    bound = reference.norms_of(gradients).median().item()
    made = made_private(model, items, collate, bound, len(set(ids)), **options)
    reference.run_epoch(*made, loss)
    found = {name: len(set(ids)) * gradient for name, gradient in reference.gradients_of(made[0]).items()}
    reference.assert_close(found, reference.clipped_sum(gradients, bound), 1e-5)


def joining(side="right", declare=True):
    def collate(items):
        if declare:
            dpgrad.declare_rows(items, 2 * [*range(len(items))])
        return padder(side)([chosen for chosen, _ in items] + [rejected for _, rejected in items])

    return collate


def in_chunks(items):
    rows = [(chunk, place) for place, ids in enumerate(items) for chunk in ids.split(3)]
    rows.sort(key=lambda row: len(row[0]))
    dpgrad.declare_rows(items, torch.tensor([place for _, place in rows]))
    return padder()([chunk for chunk, _ in rows])


ANSWERS = list(zip(texts(0), texts(1, (5, 3, 8, 4, 4)), strict=True))
WITH_USERS = {"user_ids": [0, 1, 0, 2, 1], "max_records_per_user": 2}


@pytest.mark.parametrize("options", [{}, {"max_physical_batch_size": 2}, WITH_USERS], ids=str)
def test_rows_that_the_collate_function_declares(options):
    assert_as_alone(models.one_block(), units.preference, ANSWERS, joining(), **options)
    assert_as_alone(models.one_block(), models.own_loss, texts(0, (9, 2, 6, 3, 5)), in_chunks, **options)


def test_padding_is_tested_in_declared_rows_too():
    with pytest.raises(PrivacyError, match="how far .* padded"):
        assert_as_alone(models.one_block(), units.preference, ANSWERS, joining("left"))


def test_rows_that_it_does_not_declare_are_refused():
    with pytest.raises(PrivacyError, match="declare_rows"):
        assert_as_alone(models.one_block(), units.preference, ANSWERS, joining(declare=False))


@pytest.mark.parametrize(
    ("records", "message"),
    [([0, 1, 2, 3, 5], "row 4"), ([0, 1, 2, 3, (3, 4)], "row 4"), ([0, 1, 2, 3, 3], "item 4 no row")],
)
def test_a_wrong_declaration_is_refused(records, message):
    def collate(items):
        dpgrad.declare_rows(items, records)
        return torch.stack(items)

    assert len(next(iter(DataLoader(list(torch.ones(5, 4)), 5, collate_fn=collate)))) == 5
    with pytest.raises(PrivacyError, match=message):
        next(iter(made_private(nn.Linear(4, 2), list(torch.ones(5, 4)), collate)[2]))


def test_a_declaration_before_the_items_are_sorted_is_refused():
    def collate(items):
        dpgrad.declare_rows(items)
        items.reverse()
        return torch.stack(items)

    with pytest.raises(PrivacyError, match="reorders its items after"):
        next(iter(made_private(nn.Linear(4, 2), list(torch.ones(5, 4)), collate)[2]))


def test_a_declaration_of_another_length_than_the_batchs_is_refused():
    def collate(items):
        dpgrad.declare_rows(items)
        return {"x": torch.stack(items).repeat(2, 1)}

    with pytest.raises(PrivacyError, match="ran on 10 rows"):
        assert_as_alone(nn.Linear(4, 2), lambda m, b: m(b["x"]).mean(), list(torch.randn(5, 4)), collate)


@pytest.mark.parametrize("dim", [0, 1])
def test_two_views_of_two_records_are_not_confused(dim):
    def collate(items):
        return {"x": torch.stack([torch.stack(items), torch.stack(items).cos()], dim)}

    model, items = Net(lambda s, x: s.first(x), first=nn.Linear(4, 3)).double(), torch.randn(2, 4).double()
    assert_as_alone(model, lambda m, b: m(b["x"].flatten(0, 1)).square().mean(), list(items), collate)

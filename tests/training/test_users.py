"""With `user_ids`, a user is drawn and clipped as one."""

import collections
import copy
import json
import math
import random
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset, default_collate

import dpgrad
from dpgrad import PrivacyError
from dpgrad.checks import flow
from dpgrad.checks.collation import Collation
from dpgrad.forms import OuterForm
from dpgrad.forms.pieces import Pieces
from dpgrad.mechanism.randomness import Randomness
from dpgrad.mechanism.sampling import BatchIndex, LogicalBatch
from dpgrad.mechanism.shares import shares
from dpgrad.training.module import tracker_in
from dpgrad.training.records import sampling_for
from tests.checks.test_guards import linears
from tests.checks.test_lengths import padder, texts
from tests.support import models, reference, units
from tests.support.pairwise import pairwise
from tests.support.tiny import Net, sequences, squares
from tests.support.units import IDS

USERS = len(set(IDS))
OPTIONS = [
    {},
    {"max_physical_batch_size": 4},
    {"max_physical_batch_size": 5, "pad_batches": True},
    {"strategy": "two_pass"},
    {"strategy": "two_pass", "max_physical_batch_size": 6},
    {"grad_sample_mode": "hooks"},
    {"loss_reduction": "sum"},
]


def private(model, items, ids=IDS, *, collate=None, batch_size=USERS, engine=None, **options):
    options = {"noise_multiplier": 0.0, "max_grad_norm": 1.0, "max_records_per_user": 4} | options
    return (engine or dpgrad.PrivacyEngine()).make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.0),
        data_loader=DataLoader(items, batch_size, collate_fn=collate),
        user_ids=ids,
        **options,
    )


def items_of(batch):
    return reference.loader_over(batch).dataset


@pytest.mark.parametrize(("tied", "length", "options"), pairwise([False, True], [3, 12], OPTIONS), ids=str)
def test_a_llama_equals_the_loop_over_users(tied, length, options):
    units.assert_exact(models.llama(tied), models.own_loss, models.tokens(12, length), epochs=3, **options)


@pytest.mark.parametrize(
    ("build", "batch"),
    [(models.gpt2, models.tokens), (models.mixtral, models.tokens), (models.vision, models.images)],
)
def test_other_rules_and_the_fallbacks_equal_it(build, batch):
    units.assert_exact(build(), models.own_loss, batch(12))


@given(st.lists(st.integers(0, 5), min_size=2, max_size=12), st.integers(0, 3), st.booleans(), st.booleans())
def test_any_grouping_equals_the_loop(ids, room, pad, two_passes):
    torch.manual_seed(0)
    model = Net(
        lambda s, ids: F.linear(s.norm(s.mix(s.mix(s.table(ids)).tanh())), s.table.weight),
        table=nn.Embedding(9, 12),
        mix=nn.Linear(12, 12),
        norm=nn.LayerNorm(12),
    ).double()
    options = {"max_physical_batch_size": max(map(ids.count, ids)) + room, "pad_batches": pad}
    options["strategy"] = "two_pass" if two_passes else "one_pass"
    units.assert_exact(model, squares, {"ids": torch.randint(9, (len(ids), 2))}, ids, **options)


@pytest.mark.parametrize("strategy", ["one_pass", "two_pass"])
@pytest.mark.parametrize("style", ["per_layer", "automatic", "adaptive"])
def test_each_style_clips_a_user_as_it_would_one_record_with_their_gradient(style, strategy):
    model, batch = linears(), sequences(12)
    owned = [[row for row, own in enumerate(IDS) if own == user] for user in dict.fromkeys(IDS)]
    joined = {"x": torch.stack([batch["x"][rows * (12 // len(rows))] for rows in owned])}
    options, results = {"clipping": style, "strategy": strategy}, []
    for data, users in ((joined, {}), (batch, {"user_ids": IDS, "max_records_per_user": 4})):
        made = reference.made_private(copy.deepcopy(model), data, 0.3, batch_size=USERS, **options, **users)
        for _ in range(2):
            reference.run_epoch(*made, squares)
        results.append((reference.gradients_of(made[0]), made[1].max_grad_norm))
    reference.assert_close(results[1][0], results[0][0])
    assert results[0][1] == results[1][1]


def test_users_are_measured_without_dense_gradients_or_padding():
    made = private(nn.Linear(64, 64, bias=False), list(torch.randn(12, 2, 64)))
    made[0](next(iter(made[2]))).square().mean().backward()
    ((form,),) = tracker_in(made[0]).latest.held.values()
    assert isinstance(form, Pieces) and all(type(part) is OuterForm for part, _ in form._parts())
    assert sum(tensor.numel() for tensor in form._held()) == 2 * 12 * 2 * 64
    assert made[0].per_sample_gradient_norms.shape == (USERS,)


def draws(ids, batch_size, most, count):
    loader = DataLoader(range(len(ids)), batch_size)
    sampling = sampling_for(loader, poisson=True, user_ids=ids, most_records=most)
    key = Randomness(bytes(32), secure=False)
    return [LogicalBatch.made(sampling, BatchIndex(number, 0, 0), key) for number in range(count)]


def test_a_user_with_half_of_the_data_is_drawn_at_the_stated_rate_with_fresh_records():
    ids = [row if row % 2 else "large" for row in range(98)]
    brought = [own for draw in draws(ids, 5, 3, 6000) for own in draw.brought if ids[own[0]] == "large"]
    assert stats.binomtest(len(brought), 6000, 5 / 50).pvalue > 0.001
    assert all(len(set(own)) == 3 for own in brought)
    counts = collections.Counter(row for own in brought for row in own)
    assert set(counts) == set(range(0, 98, 2)) and stats.chisquare(list(counts.values())).pvalue > 0.001


@pytest.mark.parametrize("options", [{}, {"max_physical_batch_size": 8}])
def test_a_user_with_half_of_the_data_moves_the_sum_by_the_bound_at_most(options):
    x, ids = torch.randn(40, 4).double(), ["large"] * 20 + [row // 2 for row in range(20)]
    x[:20] = 1000 + x[:20]
    model, sums = nn.Linear(4, 3).double(), []
    for first, users in ((0, 11), (20, 10)):
        made = private(
            copy.deepcopy(model), x[first:], ids[first:], batch_size=users, max_records_per_user=8, **options
        )
        reference.run_epoch(*made, lambda m, b: m(b).square().mean())
        sums.append({name: users * values for name, values in reference.gradients_of(made[0]).items()})
    assert reference.distance(*sums) == pytest.approx(1.0, rel=1e-6)


@given(st.lists(st.integers(0, 20), min_size=1, max_size=60), *[st.integers(1, 5)] * 2, st.integers(-1, 4))
def test_each_drawn_user_lies_whole_in_one_microbatch(ids, most, ranks, room):
    limit = None if room < 0 else most + room
    for draw in draws(ids, math.ceil(len(set(ids)) / 2), most, 3):
        each = [shares(draw, rank, ranks, limit) for rank in range(ranks)]
        assert len({len(own) for own in each}) == 1 and each[0]
        found = collections.defaultdict(list)
        for number, share in enumerate(share for own in each for share in own):
            assert len(share.records) <= (limit or math.inf)
            for record, unit in zip(share.records, share.units, strict=True):
                found[number, unit].append(record)
        assert sorted(found.values()) == sorted(draw.brought)
        owners = [{ids[record] for record in own} for own in found.values()]
        assert len(set().union(*owners)) == sum(map(len, owners)) == len(draw.units)
        assert all(len(set(own)) == min(most, ids.count(ids[own[0]])) for own in found.values())


def test_a_million_records_need_only_a_draws_own_uniforms():
    sampling = sampling_for(
        DataLoader(range(10**6), 100), poisson=True, user_ids=torch.arange(10**6) % 10**5, most_records=4
    )
    asked = []
    brought = sampling.population.brought(np.arange(100), lambda n: asked.append(n) or np.full(n, 0.5))
    assert sampling.rate == 0.001 and sum(asked) == sum(map(len, brought)) == 400


def by_length(items):
    return padder()(sorted(items, key=len))


def with_noise(items):
    return by_length(items) | {"noise": torch.rand(len(items))}


def declaring(items):
    order = random.sample(range(len(items)), len(items))
    dpgrad.declare_rows(items, order)
    return padder()([items[place] for place in order]) | {"noise": torch.rand(len(items))}


def sorting_first(items):
    items.sort(key=len)
    return declaring(items)


def declaring_copies(items):
    return declaring([ids.clone() for ids in sorted(items, key=len)])


def own_loss(model, batch):
    return model(**{key: value for key, value in batch.items() if key != "noise"}).loss


@pytest.mark.parametrize("options", [{}, {"max_physical_batch_size": 7, "pad_batches": True}], ids=str)
@pytest.mark.parametrize(
    "collate", [padder(), by_length, with_noise, declaring, sorting_first, declaring_copies]
)
def test_rows_keep_their_users_whatever_order_the_collate_function_gives_them(collate, options):
    model, items = models.llama(), texts(0, [9, 4, 6, 3, 7, 5, 8, 4, 6, 9, 3, 5])
    alone = [reference.record_gradients(model, own_loss, collate([item])) for item in items]
    gradients = units.user_gradients({key: torch.cat([one[key] for one in alone]) for key in alone[0]}, IDS)
    made = private(model, items, collate=collate, max_grad_norm=2.0, **options)
    reference.run_epoch(*made, own_loss)
    found = {name: USERS * gradient for name, gradient in reference.gradients_of(made[0]).items()}
    reference.assert_close(found, reference.clipped_sum(gradients, 2.0), 1e-5)


@pytest.mark.parametrize(("shift", "scale"), [(1.7e9, 1.0), (0.0, 1e-10)])
def test_records_that_are_nearly_equal_are_told_apart(shift, scale):
    def loss(model, batch):
        return model((batch["x"] - shift) / scale).square().mean()

    model, batch = linears(), {"x": sequences(12)["x"] * scale + shift}
    expected = reference.clipped_sum(
        units.user_gradients(reference.record_gradients(model, loss, batch), IDS), 1
    )
    made = private(model, items_of(batch), collate=lambda items: default_collate(items[::-1]))
    reference.run_epoch(*made, loss)
    reference.assert_close({name: USERS * g for name, g in reference.gradients_of(made[0]).items()}, expected)


@pytest.mark.parametrize("spread", [1.0, 1e-9])
def test_a_record_that_a_batch_rounds_in_another_way_gets_the_values_that_it_has_alone(spread):
    def collate(items):
        return torch.stack(items[::-1]) * (1 + 1e-9 * len(items))

    items = list(1 + spread * torch.randn(6, 40).double())
    made = Collation(collate, None)(items)
    records = (made.contents.owners[()].flatten() >> 1).tolist()
    assert sorted(records) == [*range(6)] and made.batch.equal(
        torch.cat([collate([items[r]]) for r in records])
    )


def test_records_that_the_collate_function_hides_under_noise_keep_their_users():
    def collate(items):
        x = default_collate(items[::-1])["x"]
        return {"x": x + 1e-3 * torch.randn_like(x)}

    model, batch = linears(), sequences(12)
    gradients = units.user_gradients(reference.record_gradients(model, squares, batch), IDS)
    made = private(model, items_of(batch), collate=collate, max_grad_norm=0.1)
    reference.run_epoch(*made, squares)
    found = {name: USERS * gradient for name, gradient in reference.gradients_of(made[0]).items()}
    reference.assert_close(found, reference.clipped_sum(gradients, 0.1), 0.01)


REORDERINGS = {
    "a permutation": lambda x: x[torch.randperm(len(x))],
    "sorted by value": lambda x: x[x.sum((1, 2)).argsort()],
    "halves swapped": lambda x: torch.cat([x[len(x) // 2 :], x[: len(x) // 2]]),
    "row by row": lambda x: torch.stack(list(x)[::-1]),
}


@pytest.mark.parametrize("name", REORDERINGS)
def test_rows_keep_their_users_when_the_loop_reorders_them(name):
    units.assert_exact(linears(), lambda m, b: m(REORDERINGS[name](b["x"])).square().mean(), sequences(12))


def test_rows_that_left_torch_are_refused():
    with pytest.raises(PrivacyError, match="unknown whose each row is"):
        units.assert_exact(linears(), lambda m, b: m(torch.tensor(b["x"].numpy())).mean(), sequences(12))


def test_rows_that_numpy_may_have_reordered_in_place_are_refused():
    def loss(model, batch):
        np.random.default_rng(0).shuffle(batch["x"].numpy())
        return squares(model, batch)

    with pytest.raises(PrivacyError, match="shares the batch's memory"):
        reference.run_epoch(*private(linears(), items_of(sequences(12))), loss)


def test_an_empty_draw_and_workers():
    loader = DataLoader(items_of(sequences(12)), 1, num_workers=1)
    model, seed = linears(), torch.Generator().manual_seed(0)
    model, optimizer, loader = dpgrad.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.0),
        data_loader=loader,
        **{"noise_multiplier": 0.0, "max_grad_norm": 1.0, "user_ids": IDS, "max_records_per_user": 2},
        noise_generator=seed,
    )
    empty = []
    for batch in [*loader, *loader]:
        reference.run_epoch(model, optimizer, [batch], squares)
        empty.append(flow.trace_of(batch["x"]).scope.microbatch.real == 0)
        assert empty[-1] == (not any(parameter.grad.any() for parameter in model.parameters()))
    assert len(loader) == USERS and any(empty) and not all(empty)


NUMBERS = [sorted(set(IDS)).index(user) for user in IDS]


@pytest.mark.parametrize(
    "ids",
    [
        torch.tensor(NUMBERS),
        list(torch.tensor(NUMBERS)),
        np.array(IDS),
        tuple((user, torch.tensor(1)) for user in IDS),
        [frozenset(user) for user in IDS],
    ],
)
def test_ids_are_any_hashable_values(ids):
    assert draws(ids, USERS, 4, 1)[0].brought == draws(IDS, USERS, 4, 1)[0].brought


def test_a_sampler_that_leaves_records_out_leaves_their_users_out():
    loader = DataLoader(range(12), 1, sampler=SubsetRandomSampler([0, 2, 3]))
    users = sampling_for(loader, poisson=True, user_ids=IDS, most_records=4).population
    assert users.brought(np.arange(users.size), None) == [[0, 2], [3]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ids": IDS[:-1]}, "11 ids.*12 items, so row 11 has no id"),
        ({"ids": [*IDS, "gus"]}, "there is no row 12"),
        *(({"ids": [*IDS[:7], bad, *IDS[8:]]}, "Row 7 has no user id") for bad in (None, math.nan, " ")),
        ({"ids": torch.tensor([1.0] * 7 + [math.nan] * 5)}, "Row 7 has no user id"),
        ({"ids": [*IDS[:7], ["ann", "bo"], *IDS[8:]]}, "row 7 is a list"),
        ({"ids": torch.zeros(12, 1)}, "one dimension"),
        ({"ids": "customer"}, "pass its values"),
        ({"ids": None}, "Pass user_ids too"),
        ({"max_records_per_user": None}, "needs max_records_per_user"),
        ({"max_records_per_user": 0}, "max_records_per_user must be"),
        ({"max_physical_batch_size": 3}, "=4 is above the microbatch size of 3"),
        ({"batch_size": 7}, "counts users"),
    ],
)
def test_bad_settings_are_refused_at_set_up(options, message):
    with pytest.raises((ValueError, TypeError), match=message) as refusal:
        private(model := linears(), items_of(sequences(12)), **options)
    assert "ann" not in str(refusal.value).replace("cannot", "") and "forward" not in vars(model)


def test_opacuss_memory_manager_cannot_split_a_user():
    _, optimizer, loader = private(linears(), items_of(sequences(12)))
    with pytest.raises(PrivacyError, match="above the microbatch size"):
        dpgrad.wrap_data_loader(data_loader=loader, max_batch_size=3, optimizer=optimizer)


def planned(ids, model=None):
    engine, model = dpgrad.PrivacyEngine(), model or nn.Linear(4, 2)
    made = engine.make_private_with_epsilon(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        data_loader=DataLoader(TensorDataset(torch.randn(1237, 4)), 5),
        **{"target_epsilon": 4, "target_delta": 1e-3, "epochs": 2, "max_grad_norm": 1.0},
        **({"user_ids": ids, "max_records_per_user": 3} if ids else {}),
    )
    return engine, made


CUSTOMERS = ["secret-large"] * 911 + [f"secret-{row % 19}" for row in range(326)]


def train(made):
    reference.run_epoch(*made, lambda m, b: m(b[0]).square().mean())


def test_a_run_resumes_within_its_budget_and_stores_nothing_of_any_user(tmp_path):
    engine, made = planned(CUSTOMERS)
    train(made)
    engine.save_checkpoint(path=tmp_path / "run.pt", module=made[0], optimizer=made[1])
    engine, made = planned(CUSTOMERS)
    engine.load_checkpoint(path=tmp_path / "run.pt", module=made[0], optimizer=made[1])
    train(made)
    report = engine.report(unit="customer")
    assert (report["steps"], report["sample_rate"], report["dataset_size"]) == (8, 0.25, 20)
    assert 3.9 < report["epsilon"] <= 4 and not report["warnings"] and report["loss_checked"]
    assert (report["unit_enforced_by"], report["max_records_per_user"]) == ("user_ids", 3)
    assert "adding or removing one customer" in report["statement"]
    assert engine.report()["unit"] == "user"
    stored = torch.load(tmp_path / "run.pt")
    texts = [json.dumps(report), *(value for value in stored.values() if isinstance(value, str))]
    assert not any(re.search(r"secret-|(?<![\w.])(911|1237)\b", text) for text in texts) and len(texts) > 1
    assert b"secret-" not in (tmp_path / "run.pt").read_bytes()


def test_a_unit_without_ids_is_stated_as_the_callers_claim():
    report = planned(None)[0].report(1e-5, unit="customer")
    assert report["unit_enforced_by"] == "data_set_items" and "caller's own claim" in report["unit_statement"]
    assert "customer" not in report["statement"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("first", "second"), [(None, CUSTOMERS), (CUSTOMERS, None)], ids=["users", "records"]
)
def test_steps_for_records_and_for_users_are_not_added_up(first, second, tmp_path):
    engine, made = planned(first)
    reference.run_epoch(*made[:2], [next(iter(made[2]))], lambda m, b: m(b[0]).mean())
    engine.save_checkpoint(path=tmp_path / "run.pt", module=made[0], optimizer=made[1])
    other, (model, optimizer, _) = planned(second)
    before = copy.deepcopy(model.state_dict())
    for attempt in (
        lambda: other.load_checkpoint(path=tmp_path / "run.pt", module=model, optimizer=optimizer),
        lambda: optimizer.load_state_dict(made[1].state_dict()),
        lambda: planned(second, made[0].to_standard_module()),
    ):
        with pytest.raises(PrivacyError, match="cannot be accounted together"):
            attempt()
    assert len(other.accountant) == 0 and torch.equal(before["weight"], model.weight)


def test_one_engine_does_not_train_one_model_by_records_and_another_by_users():
    engine = dpgrad.PrivacyEngine()
    by_records = reference.made_private(linears(), sequences(12), engine=engine)
    private(linears(), items_of(sequences(12)), engine=engine)
    with pytest.raises(PrivacyError, match="cannot be accounted together"):
        reference.run_epoch(*by_records, squares)


@pytest.mark.parametrize("first", [True, False])
def test_steps_of_an_unknown_unit_are_named_in_the_report(first):
    engine, state = dpgrad.PrivacyEngine(), {"mechanism": "rdp", "history": [(1.0, 0.01, 70)]}
    if first:
        engine.accountant.load_state_dict(state)
    made = private(linears(), items_of(sequences(12)), engine=engine, noise_multiplier=1.0)
    if not first:
        engine.accountant.load_state_dict(state)
    reference.run_epoch(*made, squares)
    with pytest.warns(UserWarning, match="70 steps of which the unit is unknown"):
        engine.get_epsilon(1e-5)
    with pytest.warns(UserWarning, match="unit is unknown"):
        report = engine.report(1e-5)
    assert "unit is unknown" in report["warnings"][0] and not report["loss_checked"]


def test_the_report_gives_the_largest_limit_that_any_step_had():
    engine = dpgrad.PrivacyEngine()
    for most in (4, 1):
        made = private(linears(), items_of(sequences(12)), engine=engine, max_records_per_user=most)
        reference.run_epoch(*made, squares)
    assert engine.report(1e-5)["max_records_per_user"] == 4

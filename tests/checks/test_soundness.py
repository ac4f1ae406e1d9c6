"""Programs by which one record could move the sum by more than the bound, in both forms of the loop."""

import copy
import itertools
import math
import random
import tempfile

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Variable
from torch.utils.data import Subset, default_collate
from transformers import AutoTokenizer, DataCollatorForLanguageModeling, DataCollatorForSeq2Seq

from dpgrad import PrivacyError
from tests.support import losses, models, reference
from tests.support.loops import (
    PLAIN,
    UPDATES,
    Program,
    as_alone,
    assert_as_alone,
    classifier,
    cross_entropy,
    in_both_loops,
    influence,
    table,
    told,
)
from tests.support.tiny import Net

ROUNDING = 1e-6


def by_record(model, batch):
    return F.cross_entropy(model(batch["x"]), batch["y"], reduction="none")


def assert_refused(loop, loss_fn=cross_entropy, *arguments, match=None, **options):
    """At its first step, so nothing is released."""
    program = Program(loop, *arguments, **options)
    with told(), pytest.raises(PrivacyError, match=match):
        program.train(loss_fn)
    assert not program.sums and program.epsilon == 0


# A loss that cannot be followed


class TokenMean(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values, mask):
        ctx.weights = torch.from_numpy(mask.numpy() / mask.numpy().sum())
        return (values * ctx.weights).sum()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.weights, None


def class_weights_through_numpy(out, b):
    weights = 1 / np.bincount(b["label"].numpy(), minlength=losses.CLASSES).clip(1)
    return (losses.by_record(out, b) * torch.from_numpy(weights)[b["label"]]).mean()


HIDDEN = {
    "a custom function": lambda out, b: TokenMean.apply(*losses.by_token(out, b)),
    "class weights through NumPy": class_weights_through_numpy,
}


@pytest.mark.parametrize("name", HIDDEN)
def test_hidden_coupling_is_refused_in_a_plain_loop_and_undone_in_updates(name):
    records, loss = reference.loader_over(losses.batch_of(32)).dataset, losses.of_model(HIDDEN[name])
    assert_refused(PLAIN, loss, records, losses.model_for(), match="optimizer.updates")
    assert_as_alone(UPDATES, loss, records, losses.model_for(), max_grad_norm=2.0)


@in_both_loops
def test_a_compiled_mean_over_all_tokens_is_seen_for_what_it_is(loop):
    records = reference.loader_over(losses.batch_of(32)).dataset
    loss = losses.of_model(torch.compile(losses.token_mean, backend="aot_eager"))
    assert_refused(loop, loss, records, losses.model_for(), match="couples the records")


# Collate functions


def changing(change):
    def collate(items):
        batch = default_collate(items)
        return batch | change(batch["x"], batch["y"])

    return collate


def mixup(x, y):
    share = torch.rand(()).item()
    return {"x": share * x + (1 - share) * x[torch.randperm(len(x))]}


def cropped(items):
    lengths = [3 + int(item["y"] != 2) * 2 for item in items]
    x = torch.stack([item["x"][: min(lengths)] for item in items])
    return {"x": F.pad(x, (0, 5 - x.shape[1])), "y": default_collate(items)["y"]}


def packed(items):
    values = torch.cat([item["x"][: 3 + int(item["y"])] for item in items])
    rows = F.pad(values, (0, -len(values) % 5)).view(-1, 5)
    return {"x": rows, "y": torch.zeros(len(rows), dtype=torch.long)}


MIXING = {
    "by the maximum": changing(lambda x, y: {"x": x / x.abs().max()}),
    "standardised": changing(lambda x, y: {"x": (x - x.mean(0)) / (x.std(0, correction=0) + 1)}),
    "standardised in NumPy": changing(lambda x, y: {"x": torch.tensor(x.numpy() - x.numpy().mean(0))}),
    "class weights": changing(lambda x, y: {"weight": 1 / y.bincount()[y].double()}),
    "mixup": changing(mixup),
    "cropped to the shortest": cropped,
    "packed": packed,
}


@in_both_loops
@pytest.mark.parametrize("name", MIXING)
def test_a_collate_function_that_mixes_records_is_refused(name, loop):
    def loss(model, batch):
        return (by_record(model, batch) * batch.get("weight", 1)).mean()

    assert_refused(loop, loss, collate=MIXING[name], match="collate_fn")


@in_both_loops
def test_hugging_faces_padding_and_masking_collators_work(loop):
    tokenizer = AutoTokenizer.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M", pad_token="<|im_end|>", mask_token="<|im_start|>"
    )
    items = [{"input_ids": list(range(20, 20 + length))} for length in (9, 4, 16, 12)]
    labelled = [item | {"labels": item["input_ids"]} for item in items]
    for records, collate in [
        (items, DataCollatorForLanguageModeling(tokenizer, mlm=False)),
        (labelled, DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=8)),
    ]:
        assert not assert_as_alone(loop, models.own_loss, records, models.one_block(), collate=collate)
    masking = DataCollatorForLanguageModeling(tokenizer, True, mlm_probability=0.9, random_replace_prob=0)
    with told() as messages:
        program = Program(loop, items, models.one_block(), collate=masking).train(models.own_loss, 3)
    assert not messages and all(total.norm() > 0 for total in program.sums)


# A value goes through Python


def damped_if_large():
    def loss(model, batch):
        value = cross_entropy(model, batch)
        return value * 1e-4 if value.item() > 1.2 else value

    return loss


def turned_by_a_tensor():
    def loss(model, batch):
        value = cross_entropy(model, batch)
        if batch["x"].max() > 100:
            value = -value
        return value

    return loss


def up_to_the_longest():
    def loss(model, batch):
        longest = int((1 + batch["y"]).max())
        return model(batch["x"])[:, :longest].square().mean(1).mean()

    return loss


def over_its_running_mean():
    means = [1.0]

    def loss(model, batch):
        value = cross_entropy(model, batch)
        means.append(0.5 * means[-1] + 0.5 * value.item() ** 4)
        return value / means[-1]

    return loss


def centred_by_a_list():
    return lambda m, b: cross_entropy(m, b | {"x": b["x"] - torch.tensor(b["x"].mean(0).tolist())})


def damped_lines_later():
    def loss(model, batch):
        value = cross_entropy(model, batch)
        damped, size = value * 1e-4, value.item()
        is_large = size > 1.2
        return damped if is_large else value

    return loss


THROUGH_PYTHON = [
    damped_lines_later,
    damped_if_large,
    turned_by_a_tensor,
    up_to_the_longest,
    over_its_running_mean,
    centred_by_a_list,
]


@in_both_loops
@pytest.mark.parametrize("rows", [None, 8, 1])
@pytest.mark.parametrize("make", THROUGH_PYTHON)
def test_a_value_that_went_through_python_moves_no_other_record(make, rows, loop):
    records = table()[::-1]
    moved, refusal = influence(loop, make, records, removed=0, max_physical_batch_size=rows)
    assert moved <= 1 + ROUNDING and (refusal or moved > 0)


@pytest.mark.parametrize("make", THROUGH_PYTHON)
def test_at_a_real_rate_no_step_with_a_finite_epsilon_has_gone_by_such_a_value(make):
    """Only a run whose steps all had one loss of each record alone may keep its epsilon."""
    records, loss, seen = table(), make(), []
    program = Program(PLAIN, records, batch_size=8, noise_multiplier=1e-9)
    with pytest.raises(PrivacyError):
        program.train(lambda model, batch: seen.append(batch) or loss(model, batch), 20)
    for batch, found in zip(seen, program.sums if program.epsilon < math.inf else [], strict=False):
        undamped = cross_entropy if make in (damped_if_large, damped_lines_later) else make()
        alone = as_alone(classifier(), undamped, reference.loader_over(batch).dataset)
        torch.testing.assert_close(found, alone, atol=1e-8, rtol=0)


def by_a_truth(use):
    """No `if` goes by it, and the comparison is not on the line that takes the value out."""

    def loss(model, batch):
        largest = batch["x"].max().item()
        is_large = largest > 100
        return use(model, batch, is_large)

    return loss


def times_its_number(model, batch, truth):
    return by_record(model, batch).mean(0) * int(truth) * 1


TRUTHS = {
    "the loss times it": lambda m, b, truth: cross_entropy(m, b) * truth,
    "the inputs times it": lambda m, b, truth: cross_entropy(m, b | {"x": b["x"] * truth}),
    "NumPy's": lambda m, b, truth: cross_entropy(m, b | {"x": b["x"] * np.bool_(truth)}),
    "a float of it": lambda m, b, truth: (by_record(m, b) * float(truth)).mean(0) * 1,
    "a tensor of it": lambda m, b, truth: (by_record(m, b) * torch.tensor(truth)).mean(0) * 1,
    "a number that stands nearby": times_its_number,
}
CHOICES = {
    "an option": lambda m, b, truth: cross_entropy(m, b | {"x": b["x"].sort(1, descending=truth).values}),
    "a string": lambda m, b, truth: cross_entropy(
        m, b | {"x": b["x"].div(3, rounding_mode=["floor", "trunc"][truth])}
    ),
    "a function": lambda m, b, truth: cross_entropy(m, b | {"x": [torch.sin, torch.cos][truth](b["x"])}),
    "a loss": lambda m, b, truth: [cross_entropy(m, b), -cross_entropy(m, b)][truth],
}


@in_both_loops
@pytest.mark.parametrize("name", TRUTHS)
def test_a_truth_value_is_a_number_like_any_other(name, loop):
    moved, refusal = influence(loop, lambda: by_a_truth(TRUTHS[name]))
    assert moved <= 1 + ROUNDING and (refusal or moved > 0)


@pytest.mark.parametrize("name", CHOICES)
def test_what_a_truth_value_chooses_belongs_to_the_recipe(name):
    with pytest.raises(PrivacyError, match="not as it was for the last batch"):
        Program(PLAIN, batch_size=16).train(by_a_truth(CHOICES[name]), 20)
    assert assert_as_alone(UPDATES, by_a_truth(CHOICES[name]))


@pytest.mark.parametrize("name", CHOICES)
def test_a_comparison_is_a_branch(name):
    assert_refused(PLAIN, lambda m, b: CHOICES[name](m, b, b["x"].max().item() > 100), match="branches")


def test_a_recipe_that_changes_early_leaves_the_first_step_no_finite_epsilon():
    def loss(model, batch):
        mean = batch["x"][:, 0].sign().mean()
        ordinary, opposite = cross_entropy(model, batch), -cross_entropy(model, batch)
        return [ordinary, opposite][np.argmax([mean.item(), 0])]

    program = Program(PLAIN, batch_size=4, noise_multiplier=1.0)
    with pytest.raises(PrivacyError, match="no finite epsilon"):
        program.train(loss)
    assert program.sums and program.epsilon == math.inf


def with_term(when):
    def loss(model, batch):
        scores = model(batch["x"])
        value = F.cross_entropy(scores, batch["y"])
        return value + when(scores, batch) * scores.square().mean()

    return lambda: loss


def written_through_numpy(model, batch):
    x = batch["x"].clone().add_(1)
    values = x.numpy()
    values -= values.mean(0)
    return cross_entropy(model, batch | {"x": x})


BY_SIZES = {
    "any rare record": with_term(lambda scores, b: 10 if len(scores[b["y"] == 2]) > 0 else 0),
    "the rare records' count": with_term(lambda scores, b: 10 * len(scores[b["y"] == 2])),
    "a full batch": with_term(lambda scores, b: 10 if len(scores) >= 32 else 0),
    "the classes so far": with_term(lambda scores, b: F.one_hot(b["y"]).shape[1] ** 4),
    "distinct labels": with_term(lambda scores, b: len(b["y"].unique())),
    "the classes that occur": lambda: lambda m, b: m(b["x"])[:, : len(b["y"].unique())].logsumexp(1).mean(),
    "the classes counted": lambda: lambda m, b: m(b["x"])[:, : len(b["y"].bincount())].logsumexp(1).mean(),
    "a set of labels": with_term(lambda scores, b: len(set(b["y"].tolist()))),
    "a formatted figure": with_term(lambda scores, b: float(f"{b['x'].mean():.3f}")),
    "a write through NumPy": lambda: written_through_numpy,
}


@in_both_loops
@pytest.mark.parametrize("name", BY_SIZES)
def test_sizes_and_text_leave_torch_as_values_do(name, loop):
    moved, refusal = influence(loop, BY_SIZES[name])
    assert moved <= 1 + ROUNDING and (refusal or moved > 0)


def with_inputs(change):
    return lambda m, b: cross_entropy(m, b | {"x": change(b["x"])})


def with_weights(weights):
    return lambda m, b: (by_record(m, b) * weights(len(b["x"]))).mean()


def turned(rows):
    def change(x):
        x = x.clone()
        x[rows(len(x))] *= -1
        return x

    return with_inputs(change)


def turned_half(values):
    values[1::2] *= -1
    return values


def written(x, rows, values):
    x = x.clone()
    x[rows] = values
    return x


def ramp(count):
    return torch.linspace(-1, 1, count, dtype=torch.float64)


def in_a_loop(weights):
    def loss(model, batch):
        terms = by_record(model, batch)
        return sum(weight * term for weight, term in zip(weights(len(terms)), terms, strict=True)) / len(
            terms
        )

    return loss


TABLE = torch.randn(64, 5, generator=torch.Generator().manual_seed(0)).double()
BY_PLACES = {
    "every other row": with_inputs(lambda x: x * (1 - 2 * (torch.arange(len(x)) % 2))[:, None]),
    "every other row, in place": turned(lambda count: slice(1, None, 2)),
    "the second half": turned(lambda count: slice((count + 1) // 2, None)),
    "halves joined": with_inputs(lambda x: torch.cat([x[:3], -x[3:]])),
    "halves of two tensors": with_inputs(lambda x: torch.cat([x.split(3)[0], *(-x).split(3)[1:]])),
    "rows taken from another tensor": with_inputs(lambda x: written(x, slice(1, None, 2), (-x)[1::2])),
    "rows zeroed by a mask": with_inputs(lambda x: written(x, torch.arange(len(x)) % 2 == 1, 0)),
    "rows zeroed by an index": with_inputs(lambda x: written(x, torch.arange(1, len(x), 2), 0)),
    "rows flipped": with_inputs(lambda x: written(x, slice(1, None, 2), x[1::2].flip(1))),
    "rows rolled": with_inputs(lambda x: torch.stack([one.roll(row) for row, one in enumerate(x)])),
    "a triangle": with_inputs(torch.tril),
    "a column written": with_inputs(lambda x: written(x, (slice(None), 0), ramp(len(x)))),
    "entries written": with_inputs(lambda x: written(x, (range(len(x)), torch.arange(len(x)) % 5), 9)),
    "entries scattered": with_inputs(lambda x: x.scatter(1, torch.arange(len(x))[:, None] % 5, 9)),
    "a table's angles": lambda m, b: F.cosine_similarity(m(b["x"]), TABLE[: len(b["x"]), :3]).mean(),
    "a table's grid": with_inputs(
        lambda x: F.grid_sample(
            x[:, None, None], TABLE[: len(x), None, :, None].expand(-1, 1, 5, 2), align_corners=True
        )[:, 0, 0]
    ),
    "chances by place": with_weights(lambda count: torch.bernoulli((1.0 + torch.arange(count)) % 2)),
    "the rows counted by torch": with_inputs(lambda x: x * torch.ones_like(x[:, 0]).sum()),
    "a table's row": with_inputs(lambda x: x + TABLE[len(x)]),
    "columns rolled": with_inputs(lambda x: x.roll(len(x), 1)),
    "strata in a later dimension": with_inputs(
        lambda x: x + (torch.rand(2, len(x)) * 0 + ramp(len(x))).mean(0)[:, None]
    ),
    "a ramp": with_inputs(lambda x: x + ramp(len(x))[:, None]),
    "a ramp, added to in place": with_inputs(lambda x: ramp(len(x))[:, None].repeat(1, 5).add_(x)),
    "a column of places": with_inputs(lambda x: torch.cat([x[:, 1:], ramp(len(x))[:, None]], 1)),
    "draws for some rows": with_inputs(lambda x: x + turned_half(torch.rand_like(x) * 0 + 1)),
    "a fixed table": with_inputs(lambda x: x + TABLE[: len(x)]),
    "seeded NumPy": with_inputs(lambda x: x + torch.from_numpy(np.random.RandomState(0).randn(*x.shape))),
    "weights": with_weights(ramp),
    "weights by a product": lambda m, b: by_record(m, b) @ ramp(len(b["x"])) / len(b["x"]),
    "weights in a loop": in_a_loop(lambda count: [(-1.5) ** row for row in range(count)]),
    "tensors as weights in a loop": in_a_loop(ramp),
    "labels": lambda m, b: cross_entropy(m, b | {"y": torch.arange(len(b["y"])) % 3}),
    "columns": lambda m, b: m(b["x"]).gather(1, torch.arange(len(b["y"]))[:, None] % 3).mean(),
    "columns by index": lambda m, b: m(b["x"])[range(len(b["y"])), torch.arange(len(b["y"])) % 3].mean(),
    "the first rows": lambda m, b: by_record(m, b)[:4].sum() / len(b["y"]),
    "inputs over the rows": with_inputs(lambda x: x / len(x)),
    "inputs by a tensor of the rows": with_inputs(lambda x: x * torch.tensor(len(x))),
    "scores by the rows": lambda m, b: F.cross_entropy(m(b["x"]) * b["x"].shape[0], b["y"]),
    "the root after the rows": lambda m, b: (by_record(m, b) / len(b["y"])).sqrt().sum(),
}


@pytest.mark.parametrize("name", BY_PLACES)
def test_the_rows_places_and_number_never_count(name):
    assert_refused(PLAIN, BY_PLACES[name], match="places|number of rows")
    assert assert_as_alone(UPDATES, BY_PLACES[name])


BY_THE_NUMBER = {
    "a root": lambda m, b: F.cross_entropy(m(b["x"]) / math.sqrt(len(b["x"])), b["y"]),
    "a share": with_inputs(lambda x: x * (len(x) / 32)),
    "a smoothing": lambda m, b: F.cross_entropy(m(b["x"]), b["y"], label_smoothing=1 / (1 + len(b["x"]))),
    "a weight's root": with_weights(lambda count: count**0.5),
    "an index": lambda m, b: m(b["x"])[:, len(b["x"]) % 3].mean(),
    "an index beside another": lambda m, b: m(b["x"])[:, None][:, 0, len(b["x"]) % 3].mean(),
    "the best few": lambda m, b: m(b["x"]).topk(1 + len(b["x"]) % 3).values.mean(),
    "a literal": with_inputs(lambda x: x * [-1.0, 1.0][len(x) % 2]),
    "a truth value": with_inputs(lambda x: x * (len(x) % 2 == 0)),
    "a label": lambda m, b: cross_entropy(m, b | {"y": (b["y"] == len(b["y"]) % 2).long()}),
}


@pytest.mark.parametrize("name", BY_THE_NUMBER)
def test_no_step_that_computes_with_the_number_of_rows_keeps_a_finite_epsilon(name):
    program = Program(PLAIN, batch_size=16, noise_multiplier=1.0)
    with pytest.raises(PrivacyError, match="number of rows"):
        program.train(BY_THE_NUMBER[name], 10)
    assert program.epsilon == math.inf
    assert assert_as_alone(UPDATES, BY_THE_NUMBER[name])


@pytest.mark.parametrize(
    "times", [ramp, lambda count: (torch.rand(count) + torch.arange(count)) / 32], ids=["fixed", "stratified"]
)
def test_an_input_of_the_model_that_goes_by_place_is_refused(times):
    def loss(model, batch):
        return F.cross_entropy(model(batch["x"], times(len(batch["x"])).double()), batch["y"])

    model = Net(lambda s, x, t: s.last(x + t[:, None]), last=nn.Linear(5, 3)).double()
    assert_refused(PLAIN, loss, None, model, match="places")


def test_draws_by_row_from_a_generator_of_the_users_are_secret_and_its_others_stay():
    def loss(model, batch):
        x, generator = batch["x"], torch.Generator().manual_seed(0)
        seen.append((torch.randn(64, 5, generator=generator), torch.randn(x.shape, generator=generator)))
        return cross_entropy(model, batch | {"x": x + seen[-1][1]})

    seen = []
    Program(PLAIN).train(loss, 2)
    assert [first.equal(second) for first, second in zip(*seen, strict=True)] == [True, False]


@in_both_loops
def test_an_assertion_that_is_caught_is_a_branch(loop):
    def loss(model, batch):
        value, opposite = cross_entropy(model, batch), -cross_entropy(model, batch)
        try:
            losses.assert_small(batch["x"])
        except AssertionError:
            value = opposite
        return value

    moved, refusal = influence(loop, lambda: loss)
    assert moved <= 1 + ROUNDING and (refusal or moved > 0)


# A first step that only the next can show to be sound


def scaled_by(number):
    def loss(model, batch):
        largest = batch["x"].abs().max().item()
        return cross_entropy(model, batch | {"x": batch["x"] / number(largest)})

    return loss


def stepped(program, loss, steps=1):
    for batch in itertools.islice(program.loader, steps):
        loss(program.model, batch).backward()
        program.optimizer.step()
        program.optimizer.zero_grad()
    return program


def test_it_has_no_finite_epsilon_wherever_it_goes():
    program = stepped(Program(PLAIN, batch_size=16, noise_multiplier=1.0), scaled_by(lambda largest: largest))
    with pytest.warns(UserWarning, match="no finite epsilon until"):
        assert program.epsilon == program.engine.accountant.get_epsilon(1e-5) == math.inf
    with pytest.raises(PrivacyError, match="no finite epsilon until"):
        next(program.optimizer.updates(cross_entropy))
    other = Program(PLAIN, batch_size=16, noise_multiplier=1.0)
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/saved"
        program.engine.save_checkpoint(path=path, module=program.model, optimizer=program.optimizer)
        other.engine.load_checkpoint(path=path, module=other.model, optimizer=other.optimizer)
    copied = Program(PLAIN, None, copy.deepcopy(program.model), batch_size=16, noise_multiplier=1.0)
    assert other.train().epsilon == copied.train().epsilon == math.inf
    with pytest.raises(PrivacyError, match="no finite epsilon"):
        program.train()
    assert program.train().epsilon == math.inf


def test_the_next_step_gives_an_honest_one_its_epsilon_also_in_another_loop():
    loss, options = scaled_by(lambda _: math.pi), {"batch_size": 16, "noise_multiplier": 1.0}
    program = stepped(Program(PLAIN, **options), loss)
    early = copy.deepcopy(program.optimizer.state_dict())
    program.train(loss).optimizer.load_state_dict(early)
    assert (
        program.engine.accountant.history == [(1.0, 0.5, 3)] and program.engine.report(1e-5)["loss_checked"]
    )
    assert [*program.engine.report(1e-5)["runs"].values()] == [[[1.0, 0.5, 3]]]


# The trail


class Meta(torch.Tensor):
    """As MONAI's tensors, it passes itself and a note on."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, Meta):
            result.note = "kept"
        return result


WRAPPINGS = {
    "torch.tensor": torch.tensor,
    "Variable": Variable,
    "data": lambda x: x.data,
    "Parameter": nn.Parameter,
    "a subclass": lambda x: x.as_subclass(Meta),
    "a deep copy": copy.deepcopy,
}


@in_both_loops
@pytest.mark.parametrize("name", WRAPPINGS)
def test_wrapping_a_batch_again_hides_nothing(name, loop):
    def loss(centre):
        return lambda m, b: cross_entropy(m, b | {"x": WRAPPINGS[name](b["x"] - centre(b["x"]))})

    assert_refused(loop, loss(lambda x: x.mean(0)), match="other records.*`mean`|`mean`.*other records")
    assert_as_alone(loop, loss(lambda x: x.mean(1, keepdim=True)))


@in_both_loops
def test_records_of_a_tensor_subclass_are_followed_like_plain_ones(loop):
    def weighted(model, batch):
        return (by_record(model, batch) / batch["y"].bincount()[batch["y"]]).mean()

    records = [{key: value.as_subclass(Meta) for key, value in one.items()} for one in table()]
    assert_refused(loop, lambda m, b: cross_entropy(m, b | {"x": b["x"] / b["x"].std()}), records)
    assert_refused(loop, weighted, records, match="couples the records")
    torch.testing.assert_close(
        Program(loop, records).train().sums, Program(loop).train().sums, check_dtype=False
    )


@in_both_loops
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("role", ["teacher", "features"])
def test_a_helpers_batch_norm_is_refused_in_training_mode(role, compiled, loop):
    helper = nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 5)).double().requires_grad_(False)
    run = torch.compile(helper, backend="aot_eager") if compiled else helper

    def loss(model, batch):
        if role == "features":
            return cross_entropy(model, batch | {"x": run(batch["x"])})
        with torch.no_grad():
            wanted = run(batch["x"])[:, :3]
        return F.mse_loss(model(batch["x"]), wanted)

    helper.eval()
    assert not assert_as_alone(loop, loss)
    program = Program(loop).train(loss, 3)
    helper.train()
    with pytest.raises(PrivacyError, match="batch_norm"):
        program.train(loss)
    assert len(program.sums) == 3


# The model changes

SETTINGS = {"centre": False}


def by_attribute():
    model = Net(lambda s, x: s.body(x - x.mean(0) if s.centre else x), body=classifier(), centre=False)
    return model, lambda: setattr(model, "centre", True)


def by_a_global():
    SETTINGS["centre"] = False
    model = Net(lambda s, x: s.body(x - x.mean(0) if SETTINGS["centre"] else x), body=classifier())
    return model, lambda: SETTINGS.update(centre=True)


def by_a_buffer():
    def forward(self, x):
        scores = self.body(x)
        return scores - scores.mean(0) if self.centre else scores

    model = Net(forward, body=classifier())
    model.register_buffer("centre", torch.tensor(False))
    return model, lambda: model.centre.fill_(True)


def by_a_hook():
    model = classifier()
    return model, lambda: model[1].register_forward_hook(lambda _, __, out: out - out.detach().mean(0))


@in_both_loops
@pytest.mark.parametrize("step", [5, 9])
@pytest.mark.parametrize("make", [by_attribute, by_a_global, by_a_buffer, by_a_hook])
def test_a_model_that_begins_to_mix_is_refused_at_that_step(make, step, loop):
    model, switch = make()
    program = Program(loop, model=model, noise_multiplier=1.0).train(epochs=step - 1)
    switch()
    with pytest.raises(PrivacyError, match="mix"):
        program.train()
    assert len(program.sums) == step - 1 and program.epsilon < math.inf


@in_both_loops
def test_mixing_that_only_a_later_check_finds_leaves_no_finite_epsilon(loop):
    flags = np.zeros(1)
    model = Net(lambda s, x: s.body(x - x.mean(0) if flags[0] else x), body=classifier())
    program = Program(loop, model=model, noise_multiplier=1.0).train(epochs=4)
    flags[0] = 1
    with pytest.raises(PrivacyError, match="no finite epsilon"):
        program.train(epochs=4)
    assert program.epsilon == math.inf


# Weights outside the model


@in_both_loops
def test_centres_that_learn_beside_the_model_are_refused(loop):
    centres = nn.Parameter(torch.zeros(3, 3).double())
    other, program = torch.optim.SGD([centres], 0.5), Program(loop)
    with pytest.raises(PrivacyError, match="outside the private model"):
        for _ in range(2):
            program.train(lambda m, b: (m(b["x"]) - centres[b["y"]]).square().mean())
            other.step()
    assert not centres.any()


# Random draws


def with_dropout():
    return nn.Sequential(*classifier()[:2], nn.Dropout(0.5), classifier()[2])


RANDOM = {
    "dropout": (with_dropout, cross_entropy),
    "Python's chance": (
        lambda: Net(lambda s, x: s.body(x + random.random()), body=classifier()),
        cross_entropy,
    ),
    "noise in the loss": (
        classifier,
        lambda m, b: cross_entropy(m, b | {"x": b["x"] + torch.randn_like(b["x"])}),
    ),
}


@in_both_loops
@pytest.mark.parametrize("name", RANDOM)
def test_random_draws_come_from_the_key_whatever_seed_the_program_set(name, loop):
    def released(seed=None, program_seed=42):
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        program = Program(loop, model=RANDOM[name][0](), noise_generator=generator)
        torch.manual_seed(program_seed), random.seed(program_seed)
        return torch.stack(program.train(RANDOM[name][1], 2).sums)

    first, second = released(), released()
    assert not torch.allclose(first, second) and not torch.allclose(first[0], first[1])
    assert torch.equal(released(7), released(7, program_seed=43))


@in_both_loops
def test_a_generator_that_was_never_seeded_gives_fresh_noise(loop):
    first, second = (Program(loop, noise_multiplier=1.0, noise_generator=torch.Generator()) for _ in range(2))
    assert not torch.allclose(first.train().sums[0], second.train().sums[0])


# Skipped batches


@pytest.mark.parametrize("late", [False, True], ids=["before forward", "after forward"])
def test_skipping_a_batch_is_refused_before_the_next_update(late):
    program, skipped = Program(PLAIN, table(256), batch_size=8, noise_multiplier=1.0), None
    with pytest.raises(PrivacyError, match="skipped"):
        for number, batch in enumerate(program.loader):
            loss = cross_entropy(program.model, batch) if late else None
            if len(batch["x"]) > 8:
                skipped = number if skipped is None else skipped
                continue
            (loss if late else cross_entropy(program.model, batch)).backward()
            program.optimizer.step()
            program.optimizer.zero_grad()
    assert len(program.sums) == skipped


def test_leaving_the_loop_and_beginning_it_again_passes_no_batch_over():
    program, seen = Program(PLAIN, batch_size=8), set()
    with pytest.raises(PrivacyError, match="skipped"):
        while len(program.sums) < 12:
            for batch in program.loader:
                if 2 not in batch["y"]:
                    seen.add(batch["x"].sum().item())
                    break
                reference.run_epoch(program.model, program.optimizer, [batch], cross_entropy)
    assert len(seen) == 1


@pytest.mark.parametrize("rows", [None, 3])
def test_ctrl_c_and_beginning_the_loop_again_works(rows):
    program, calls = Program(PLAIN, batch_size=8, max_physical_batch_size=rows), itertools.count()

    def interrupted(model, batch):
        loss = cross_entropy(model, batch)
        if next(calls) == 2:
            raise KeyboardInterrupt
        return loss

    with told():
        with pytest.raises(KeyboardInterrupt):
            program.train(interrupted)
        before = len(program.sums)
        assert len(program.train(epochs=2).sums) >= before + 5


# 16 bits


def under_autocast(loss_fn):
    return torch.autocast("cpu", torch.bfloat16)(loss_fn)


@in_both_loops
@pytest.mark.parametrize("rows", [80, 400])
def test_a_models_summed_loss_is_read_as_a_sum_under_autocast(rows, loop):
    def summing():
        return Net(
            lambda s, x, y: F.cross_entropy(s.body(x), y, reduction="sum"), body=classifier(torch.float32)
        )

    records, loss = table(rows, dtype=torch.float32), under_autocast(lambda m, b: m(b["x"], b["y"]))
    expected = Program(loop, table(rows, dtype=torch.float32), classifier(torch.float32), max_grad_norm=3.0)
    found = Program(loop, records, summing(), max_grad_norm=3.0, loss_reduction="sum").train(loss)
    reference.assert_close({"sum": found.sums[0]}, {"sum": expected.train().sums[0]}, 0.03)
    if loop == PLAIN:
        assert_refused(loop, loss, records, summing(), match="sum")


@in_both_loops
@pytest.mark.parametrize("count", [1024, 1000])
def test_the_number_of_rows_rounds_no_other_records_gradient(count, loop):
    """The records are alike and unclipped, so an error in 1 / rows would add up over all of them."""
    records = [{"x": torch.full([5], 0.3), "y": torch.tensor(0)} for _ in range(count)]
    model = nn.Linear(5, 3)
    bound = 1.05 * reference.norms_of(
        reference.record_gradients(model, cross_entropy, default_collate(records[:1]))
    )
    options = {"max_physical_batch_size": 256, "max_grad_norm": bound.item(), "epochs": 1}
    moved, refusal = influence(loop, lambda: under_autocast(cross_entropy), records, model, **options)
    assert refusal is None and 0.9 < moved <= 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("likeness", [0.9, 0.99, 0.999])
def test_a_record_whose_terms_cancel_stays_inside_the_bound(likeness, dtype):
    first = torch.randn(64)
    x = torch.stack([first, likeness * first + (1 - likeness) * torch.randn(64)]).to(dtype)
    signs = torch.tensor([1.0, -1.0], dtype=dtype)[:, None] * torch.randn(64).to(dtype)
    model = nn.Linear(64, 64, bias=False)
    loss = torch.autocast("cpu", torch.bfloat16, dtype != torch.float32)(
        lambda m, b: (m(b) * signs).sum((1, 2)).mean()
    )
    (total,) = Program(UPDATES, [x.float()], model, max_grad_norm=1e-3).train(loss).sums
    assert 0 < total.norm() <= 1e-3 * (1 + ROUNDING)


# One unit counts twice


def test_a_subset_that_repeats_an_index_is_refused():
    with pytest.raises(PrivacyError, match="repeat|more than once"):
        Program(PLAIN, Subset(table(), [*range(32), *[31] * 9]))


@in_both_loops
@pytest.mark.parametrize("ids", [(7, "7"), (7.0, 7), ("Ann", "ann"), ("ann", " ann ")], ids=str)
def test_two_spellings_of_an_id_are_one_user(ids, loop):
    records = [table()[0] for _ in ids]
    program = Program(loop, records, batch_size=1, user_ids=list(ids), max_records_per_user=2).train()
    assert [total.norm().item() for total in program.sums] == [pytest.approx(0.01)]


@in_both_loops
def test_shuffling_the_records_after_their_ids_were_given_is_refused(loop):
    records = table()
    program = Program(
        loop, records, batch_size=8, user_ids=[row // 4 for row in range(32)], max_records_per_user=4
    )
    random.Random(0).shuffle(records)
    with pytest.raises(PrivacyError, match="order"):
        program.train()
    assert not program.sums


# The loop's wishes


@in_both_loops
def test_a_hook_on_a_weights_gradient_is_refused(loop):
    model = classifier()
    model[0].weight.register_hook(lambda gradient: gradient.index_fill(0, torch.tensor(0), 0))
    assert_refused(loop, cross_entropy, None, model, match="hook")


def test_a_scheduler_in_the_body_of_updates_steps_once_for_each_update():
    program = Program(UPDATES, batch_size=4, max_physical_batch_size=1, lr=1.0)
    scheduler, rates = torch.optim.lr_scheduler.LambdaLR(program.optimizer, lambda step: 1 - step / 8), []
    for _ in program.optimizer.updates(cross_entropy):
        rates.append(program.optimizer.param_groups[0]["lr"])
        scheduler.step()
    assert rates == [1 - step / 8 for step in range(8)]


def by_the_root_of_the_width(model, batch):
    """It logs its loss."""
    scores = model(batch["x"])[:, 0] / math.sqrt(batch["x"].shape[1])
    value = F.cross_entropy(scores, batch["y"])
    value.item()
    return value


def test_no_function_of_the_padded_width_enters_the_loss():
    def collate(items):
        rows = [item["x"].expand(1 + int(item["y"]) ** 3, 5) for item in items]
        return default_collate(items) | {"x": nn.utils.rnn.pad_sequence(rows, True)}

    assert_refused(PLAIN, by_the_root_of_the_width, collate=collate, match="how far a record was padded")
    assert assert_as_alone(UPDATES, by_the_root_of_the_width, collate=collate)

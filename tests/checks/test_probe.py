"""The checks on a model do not depend on the values that the first batch and the weights happen to have."""

import collections
import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.data import DataLoader

import dpgrad
from dpgrad import PrivacyError
from dpgrad.training.module import tracker_in
from tests.checks.test_guards import assert_refused, linears
from tests.support import models, reference
from tests.support.tiny import Net, squares

SEEDS = range(5)


def records(count=6, *, equal=False):
    x = torch.randn(1 if equal else count, 3, 4, dtype=torch.float64)
    return {"x": x.expand(count, 3, 4).clone()}


def zero_layer():
    model = linears(lambda s, x: s.last((h := s.first(x)) - h.mean(0)))
    nn.init.zeros_(model.first.weight)
    return model


def with_gate(mixed):
    return lambda: linears(lambda s, x: s.last(mixed(s.first(x), s.gate)), gate=nn.Parameter(torch.zeros(())))


HIDDEN = {
    "a zero gate": with_gate(lambda h, gate: h + gate * (h - h.mean(0))),
    "a zero gate on the mean": with_gate(lambda h, gate: h + gate * h.mean(0).detach()),
    "a zero number": with_gate(lambda h, gate: h + 0.0 * h.amax(0)),
    "a zero gate on the rows before": with_gate(lambda h, gate: h + gate * h.cumsum(0)),
    "a zero gate on the rows after": with_gate(lambda h, gate: h + gate * h.flip(0).cumsum(0).flip(0)),
    "a zero gate on attention over the batch": with_gate(
        lambda h, gate: h + gate * ((h[:, 0] @ h[:, 0].T).softmax(1) @ h[:, 0])[:, None]
    ),
    "a Python number": with_gate(lambda h, gate: h + gate * h.mean().item()),
    "a zero layer": zero_layer,
}


@pytest.mark.parametrize("equal", [False, True])
@pytest.mark.parametrize("name", HIDDEN)
def test_mixing_is_refused_behind_zeros_and_among_equal_records(name, equal):
    for seed in SEEDS if name in ("a zero gate", "a zero layer") else range(2):
        torch.manual_seed(seed)
        assert_refused(HIDDEN[name](), squares, records(2 + seed % 5, equal=equal), "mixes records")


@pytest.mark.parametrize("options", [{}, {"max_physical_batch_size": 1}], ids=str)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_mixing_is_refused_among_equal_records_of_tokens(dtype, options):
    for seed in SEEDS if dtype == torch.float64 else range(2):
        torch.manual_seed(seed)
        model = Net(
            lambda s, ids: s.last((h := s.table(ids)) - h.mean(0)),
            table=nn.Embedding(9, 4),
            last=nn.Linear(4, 2),
        )
        assert_refused(
            model.to(dtype),
            squares,
            {"ids": torch.randint(9, (1, 3)).repeat(4, 1)},
            "mixes records",
            **options,
        )


def test_mixing_is_refused_in_a_model_that_rejects_nan():
    def forward(self, x):
        assert x.isfinite().all()
        return self.last(x + self.gate * x.mean(0))

    assert_refused(
        linears(forward, gate=nn.Parameter(torch.zeros(()))), squares, records(equal=True), "mixes records"
    )


def test_a_rare_record_that_alone_reads_the_batch_is_found():
    def forward(self, x):
        rare = (x[:, :1, :1] > 50).double()
        return self.last(x + rare * (x > 0).sum(0))

    batch = records(32)
    batch["x"][13, 0, 0] = 51
    assert_refused(linears(forward), squares, batch, "mixes records")


def test_a_capacity_that_only_the_whole_batch_fills_is_found():
    def forward(self, x):
        place = (x[..., 0] > 0).flatten().cumsum(0).view(x.shape[:2])
        return self.last(x * (place <= 30)[..., None])

    assert_refused(linears(forward), squares, records(32), "mixes records")


def test_records_that_a_mask_of_zeros_keeps_apart_are_exact():
    def forward(self, x):
        blocks = torch.block_diag(*[x.new_ones(3, 3)] * len(x))
        return self.last((blocks @ self.first(x).flatten(0, 1)).view(x.shape))

    reference.assert_exact(linears(forward), squares, records())


@pytest.mark.parametrize("count", [2, 3, 4])
def test_a_model_that_squeezes_is_exact_on_few_records(count):
    reference.assert_exact(
        linears(lambda s, x: s.last(s.first(x).mean(1).squeeze())), squares, records(count)
    )


def test_mixing_that_begins_later_is_found_and_checks_grow_rare():
    calls = collections.deque()  # A list that changes would bring the checks on.
    model = linears(lambda s, x: (calls.append(1), s.last(x - x.mean(0) if s.mixes else x))[1], mixes=False)
    private, optimizer, loader = reference.made_private(model, records())
    checked = []
    for step in range(1, 20):
        calls.clear()
        reference.run_epoch(private, optimizer, loader, squares)
        checked += [step] * (len(calls) > 1)
    assert checked == [1, 2, 4, 8, 16]
    model.mixes = True
    with pytest.raises(PrivacyError, match="mixes records"):
        for _ in range(13):
            reference.run_epoch(private, optimizer, loader, squares)
    assert optimizer.steps == 19


STORES = {
    "a running mean": lambda s, x: s.seen.lerp_(x.mean((0, 1)), 0.1),
    "a new tensor": lambda s, x: setattr(s, "seen", x.mean((0, 1))),
    "a count": lambda s, x: s.seen.add_((x > 100).sum()),
    "a Python number": lambda s, x: s.seen.fill_(x.mean().item()),
}


@pytest.mark.parametrize("options", [{}, {"max_physical_batch_size": 1}], ids=str)
@pytest.mark.parametrize("name", STORES)
def test_a_buffer_that_stores_the_records_is_refused(name, options):
    for seed in SEEDS:
        torch.manual_seed(seed)
        model = linears(lambda s, x: (STORES[name](s, x), s.last(x))[1])
        model.register_buffer("seen", torch.zeros(4).double())
        assert_refused(model, squares, records(equal=seed % 2 == 0), "`seen` is updated", **options)


class Initialised(nn.Linear):
    def __init__(self, initialise):
        super().__init__(4, 4, dtype=torch.float64)
        self.initialise, self.ready = initialise, False

    def forward(self, x):
        if not self.ready:
            with torch.no_grad():
                self.initialise(self, x.mean((0, 1)))
            self.ready = True
        return super().forward(x)


FIRST_BATCH = {
    "copy_": lambda s, mean: s.bias.copy_(-mean),
    "data.copy_": lambda s, mean: s.bias.data.copy_(-mean),
    "data": lambda s, mean: setattr(s.bias, "data", -mean),
    "a new parameter": lambda s, mean: setattr(s, "bias", nn.Parameter(-mean)),
    "NumPy": lambda s, mean: np.copyto(s.bias.detach().numpy(), mean.numpy()),
    "init": lambda s, mean: nn.init.constant_(s.bias, mean[0].item()),
}


@pytest.mark.parametrize("options", [{}, {"max_physical_batch_size": 1}], ids=str)
@pytest.mark.parametrize("name", FIRST_BATCH)
def test_a_weight_that_is_set_from_the_first_batch_is_refused_and_restored(name, options):
    for seed in SEEDS if name == "copy_" else range(2):
        torch.manual_seed(seed)
        model = Initialised(FIRST_BATCH[name])
        assert_refused(
            model, squares, records(equal=seed % 2 == 0), "`bias` is (changed|replaced)", **options
        )
        assert not model.ready


def test_a_weight_that_is_set_once_without_the_records_is_set_once():
    model = Initialised(lambda s, _: s.bias.mul_(2))
    before = model.bias.detach().clone()
    reference.private_sum(model, squares, records(), 1.0)
    assert torch.equal(model.bias, 2 * before)


DRAWS = {
    "random": lambda _: random.random(),
    "numpy": lambda _: np.random.uniform(),
    "its own": lambda s: s.chance.random(),
}


@pytest.mark.parametrize("name", DRAWS)
def test_layers_that_are_skipped_at_random_are_exact(name):
    """The draws are secret, so the reference is told those of the step's own forward pass."""
    drawn = collections.deque(maxlen=5)

    def forward(self, x, given=None):
        for number, layer in enumerate(self.layers):
            draw = DRAWS[name](self) if given is None else given[number]
            if given is None and not tracker_in(made[0]).in_trial:
                drawn.append(draw)
            x = x if draw < 0.5 else x + layer(x)
        return self.last(x)

    def as_drawn(model, batch):
        return squares(lambda x: model(x, drawn), batch)

    blocks = [nn.Sequential(nn.Linear(4, 4), nn.PReLU()) for _ in range(5)]
    model, batch = linears(forward, layers=nn.ModuleList(blocks), chance=random.Random()), records()
    plain, made = copy.deepcopy(model), reference.made_private(model, batch, 0.1)
    for _ in range(20):
        reference.run_epoch(*made, squares)
        expected = reference.clipped_sum(reference.record_gradients(plain, as_drawn, batch), 0.1)
        reference.assert_close({name: 6 * g for name, g in reference.gradients_of(made[0]).items()}, expected)


@pytest.mark.parametrize("seed", range(2))
def test_llava_is_exact(seed):
    torch.manual_seed(seed)
    vision = {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4, "hidden_size": 8}
    vision |= {"intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=vision, text_config={"model_type": "llama", **models.DECODER}, image_token_index=20
    )
    batch = models.tokens(length=12, seed=seed) | {
        "pixel_values": torch.randn(5, 3, 8, 8, dtype=torch.float64)
    }
    batch["input_ids"][:, :4], batch["labels"][:, :4], batch["attention_mask"][:, :5] = 20, -100, 1
    batch["labels"][:, 4] = 5
    reference.assert_exact(
        models.shaken(transformers.LlavaForConditionalGeneration(config)), models.own_loss, batch
    )


def test_a_loss_over_the_labelled_records_is_exact_until_one_has_no_label():
    model = models.built(
        "AutoModelForSequenceClassification", "deberta-v2", pooler_hidden_size=16, **models.ENCODER
    )
    batch = models.tokens() | {"labels": torch.arange(5) % 2}
    reference.assert_exact(copy.deepcopy(model), models.own_loss, batch)
    made = reference.made_private(model, batch)
    for _ in range(2):
        reference.run_epoch(*made, models.own_loss)
    batch["labels"][1] = -100
    with pytest.raises(PrivacyError, match="couples the records"):
        reference.run_epoch(*made, models.own_loss)


@pytest.mark.parametrize("seed", range(2))
def test_a_model_that_swaps_a_module_is_told_to_do_that_first(seed):
    model = models.built("AutoModelForMaskedLM", "big_bird", sep_token_id=3, **models.ENCODER)
    torch.manual_seed(seed)
    model, batch = models.shaken(model), models.tokens(seed=seed)
    with pytest.raises(PrivacyError, match="replaces a module.*run the model once"):
        reference.private_sum(model, models.own_loss, batch, 1.0)
    reference.assert_exact(model, models.own_loss, batch)


def graphs(items):
    owners = torch.cat([torch.full((len(nodes),), graph) for graph, nodes in enumerate(items)])
    return {"x": torch.cat(items), "owners": owners}


def pooled(self, x, owners):
    return self.last(x.new_zeros(int(owners.max()) + 1, 4).index_add(0, owners, self.first(x)))


NOT_ROWS = {
    "graphs": (graphs, pooled),
    "a list": (lambda items: {"x": items}, lambda s, x: torch.stack([s.first(one).mean(0) for one in x])),
    "packed": (lambda items: {"x": torch.cat(items)[None]}, lambda s, x: s.last(s.first(x))),
}


@pytest.mark.parametrize("name", NOT_ROWS)
def test_records_that_are_not_rows_are_named_as_the_cause(name):
    collate, forward = NOT_ROWS[name]
    for seed in SEEDS:
        torch.manual_seed(seed)
        model, items = linears(forward), [torch.randn(int(n), 4).double() for n in torch.randint(2, 7, (4,))]
        items[0] = torch.randn(7, 4).double() if seed % 2 else torch.randn(4, 4).double()
        items[1] = torch.randn(8, 4).double()
        made = dpgrad.PrivacyEngine().make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters()),
            data_loader=DataLoader(items, 4, collate_fn=collate),
            noise_multiplier=1.0,
            max_grad_norm=1.0,
        )
        with pytest.raises(PrivacyError, match="graphs, a list of tensors.*packed.*pad the records"):
            reference.run_epoch(*made, squares)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_pull_toward_fixed_weights_is_told_a_remedy_that_is_exact(seed):
    torch.manual_seed(seed)
    model, batch, mu = linears(), records(), 0.3
    anchors = [torch.randn_like(p) for p in model.parameters()]

    def pull(model):
        return mu / 2 * sum((p - w).square().sum() for p, w in zip(model.parameters(), anchors, strict=True))

    expected = torch.autograd.grad(squares(model, batch) + pull(model), list(model.parameters()))
    private, optimizer, loader = reference.made_private(model, batch, 1e9)
    with pytest.raises(PrivacyError, match="attach_step_hook") as refusal:
        reference.run_epoch(private, optimizer, loader, lambda m, b: squares(m, b) + pull(m))
    remedy = next(part for part in str(refusal.value).split("`") if "attach_step_hook" in part)
    eval(remedy, {"optimizer": optimizer, "mu": mu, "anchors": anchors})
    reference.run_epoch(private, optimizer, loader, squares)
    torch.testing.assert_close([p.grad for p in model.parameters()], list(expected))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_flows_log_determinant_stays_exact(seed):
    torch.manual_seed(seed)

    def forward(self, x):
        return x * self.log_scale.exp() @ self.mix, self.log_scale.sum() + torch.linalg.slogdet(self.mix)[1]

    def loss(model, batch):
        z, log_determinant = model(batch["x"])
        return 0.5 * z.square().sum((1, 2)).mean() - 3 * log_determinant

    model = Net(forward, log_scale=nn.Parameter(torch.randn(4)), mix=nn.Parameter(torch.randn(4, 4))).double()
    reference.assert_exact(model, loss, records())
    reference.assert_exact(
        model, lambda m, b: (lambda z, d: (z.square().sum((1, 2)) - d).mean())(*m(**b)), records()
    )


def test_the_checks_run_no_more_rows_than_the_microbatch_has():
    rows = []
    model = linears(lambda s, x: (rows.append(len(x)), F.mse_loss(s.last(x), x[..., :2]))[1])
    reference.private_sum(model, lambda m, b: m(**b), records(), 1.0, max_physical_batch_size=2)
    assert max(rows) == 2


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate")]
)
@pytest.mark.parametrize(("rows", "failing"), [(1, 2), (5, 1)], ids=["a record twice", "a record alone"])
def test_a_trial_that_ran_out_of_memory_does_not_count_as_passed(rows, failing, error):
    def forward(s, x):
        if len(x) == failing:
            raise error
        return s.layer(x)

    batch = {"x": torch.randn(rows, 4)}
    made = reference.made_private(Net(forward, layer=nn.Linear(4, 3)), batch, max_physical_batch_size=rows)
    with pytest.raises(type(error)):
        reference.run_epoch(*made, squares)

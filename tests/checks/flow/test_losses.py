"""The engine follows the records to the loss, in the user's own loop."""

import copy
import json
import math
import operator
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dpgrad
from dpgrad import PrivacyError
from tests.support import losses, reference
from tests.support.losses import COUPLING, HONEST, MEANS, batch_of, by_record, by_token, model_for, of_model
from tests.support.tiny import Net


def trained(loss, batch, model=None, epochs=1, **options):
    """The engine, after steps on `loss(model, batch)`."""
    engine = dpgrad.PrivacyEngine(accountant="rdp")
    options = {"noise_generator": torch.Generator().manual_seed(0), "noise_multiplier": 1.0, **options}
    made = reference.made_private(model or model_for(batch["x"].dtype), batch, engine=engine, **options)
    for _ in range(epochs):
        reference.run_epoch(*made, loss)
    return engine


def is_checked(engine):
    return engine.report(1e-5)["loss_checked"]


def assert_taken_as(loss, wanted, model, batch, **options):
    gradients = reference.record_gradients(model, wanted, batch)
    bound = reference.norms_of(gradients).median().item()
    found = reference.private_sum(model, loss, batch, bound, **options)
    reference.assert_close(found, reference.clipped_sum(gradients, bound))


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_loss_is_exact(name):
    reference.assert_exact(model_for(), of_model(HONEST[name]), batch_of())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", HONEST)
def test_an_honest_loss_is_checked_on_batches_of_any_size(name, dtype):
    assert is_checked(trained(of_model(HONEST[name]), batch_of(24, dtype=dtype), batch_size=3))


@pytest.mark.parametrize("name", COUPLING)
def test_a_loss_that_couples_records_is_refused_whatever_the_batch_holds(name):
    model = model_for()
    before = copy.deepcopy(model.state_dict())
    private, optimizer, loader = reference.made_private(model, data := batch_of(), lr=1.0)
    for seed in range(2):
        for key, values in batch_of(seed=seed, even=seed % 2 == 0).items():
            data[key].copy_(values)
        with pytest.raises(PrivacyError, match=r"support/losses\.py:\d+ .*(`loss = |optimizer\.updates)"):
            reference.run_epoch(private, optimizer, loader, of_model(COUPLING[name]))
    assert all(torch.equal(values, model.state_dict()[key]) for key, values in before.items())


def test_a_refusal_names_the_operation_and_the_line_and_its_remedy_works():
    with pytest.raises(PrivacyError) as refusal:
        trained(of_model(losses.token_mean), batch_of())
    assert "`div` at" in str(refusal.value)
    assert "(`return (losses * mask).sum() / mask.sum()`)" in str(refusal.value)
    remedy = str(refusal.value).split("`loss = ")[1].split("`")[0]

    def remedied(out, batch):
        return eval(remedy, dict(zip(("losses", "mask"), by_token(out, batch), strict=True)))

    reference.assert_exact(model_for(), of_model(remedied), batch_of())


@pytest.mark.parametrize("options", [{}, {"max_physical_batch_size": 1}, {"strategy": "two_pass"}], ids=str)
@pytest.mark.parametrize("name", MEANS)
def test_torchs_means_are_taken_per_record(name, options):
    for seed in range(1 if options else 20):
        assert_taken_as(*map(of_model, MEANS[name]), model_for(), batch_of(seed=seed), **options)


def with_own_loss(loss):
    return Net(
        lambda s, x, tokens, label: loss(s.body(x), {"tokens": tokens, "label": label}), body=model_for()
    )


def own(model, batch):
    return model(batch["x"], batch["tokens"], batch["label"])


@pytest.mark.parametrize("options", [{}, {"max_physical_batch_size": 1}, {"strategy": "two_pass"}], ids=str)
@pytest.mark.parametrize("name", [name for name in MEANS if name not in ("selected", "packed")])
def test_torchs_means_are_taken_per_record_inside_any_model(name, options):
    written, wanted = MEANS[name]
    for seed in range(1 if options else 20):
        batch = batch_of(seed=seed, even=seed % 4 == 3)
        assert_taken_as(own, lambda m, b: wanted(m.body(b["x"]), b), with_own_loss(written), batch, **options)


@pytest.mark.parametrize(
    "name", ["token_mean", "token_mean_by_selection", "normalised_weights", "in_batch_negatives", "a_sum"]
)
def test_a_coupling_loss_inside_the_model_is_refused_whatever_the_batch_holds(name):
    for seed in range(2):
        with pytest.raises(PrivacyError, match="couples the records|not divided by the number"):
            trained(own, batch_of(seed=seed, even=seed % 2 == 0), with_own_loss(COUPLING[name]))


@pytest.mark.parametrize("name", ["loop_over_the_records", "masked_mean_for_each_record", "label_smoothing"])
def test_an_honest_loss_inside_the_model_is_exact(name):
    reference.assert_exact(with_own_loss(HONEST[name]), own, batch_of())


def test_torchs_mean_gives_no_warning_and_over_equal_records_the_same_value_to_the_bit():
    loss, batch, model = (
        of_model(MEANS["flattened"][0]),
        batch_of(even=True, dtype=torch.float32),
        model_for(torch.float32),
    )
    plain, values = loss(model, batch), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trained(lambda m, b: values.append(loss(m, b)) or values[-1], batch, model)
        assert values[0].item() == plain.item()
        trained(loss, batch_of(), epochs=3)
    assert not caught


def test_evaluation_keeps_torchs_own_mean():
    loss, model, batch = of_model(MEANS["flattened"][0]), model_for(), batch_of()
    expected = loss(model, batch).item()
    private, _, loader = reference.made_private(model, batch)
    with torch.no_grad():
        assert loss(private, next(iter(loader))).item() == expected


def test_a_mean_under_a_sum_is_refused_and_a_sum_is_exact():
    with pytest.raises(PrivacyError, match='loss_reduction is "sum"'):
        trained(of_model(lambda o, b: by_record(o, b).mean()), batch_of(), loss_reduction="sum")
    for loss in (losses.a_sum, losses.half_a_sum, losses.a_mean_times_the_rows):
        reference.assert_exact(model_for(), of_model(loss), batch_of(), loss_reduction="sum")


@pytest.mark.filterwarnings("ignore:With poisson_sampling=False")
@pytest.mark.parametrize(
    "options", [{"poisson_sampling": False}, {"max_physical_batch_size": 4, "pad_batches": True}]
)
def test_a_sum_is_sound_where_the_number_of_rows_is_fixed(options):
    assert is_checked(trained(of_model(losses.a_sum), batch_of(), **options))


def test_a_divisor_that_only_happened_to_be_the_number_of_rows_is_found_out():
    engine, rows = dpgrad.PrivacyEngine(accountant="rdp"), 4
    made = reference.made_private(model_for(), batch_of(), engine=engine, max_physical_batch_size=rows)
    weight = 0.1
    with pytest.raises(PrivacyError, match="not divided by the number of records"):
        reference.run_epoch(*made, of_model(lambda o, b: by_record(o, b).view(len(o)).sum() * (weight + 0.0)))
    assert engine.get_epsilon(1e-5) in (0, math.inf)


def test_a_count_from_the_collate_function_is_refused():
    def collate(items):
        batch = torch.utils.data.default_collate(items)
        return batch | {"count": int((batch["tokens"] != -100).sum())}

    model, loader = model_for(), reference.loader_over(batch_of(even=True))
    loader.collate_fn = collate
    made = dpgrad.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters()),
        data_loader=loader,
        noise_multiplier=1,
        max_grad_norm=1,
    )
    with pytest.raises(PrivacyError, match="collate_fn"):
        reference.run_epoch(*made, of_model(lambda o, b: by_token(o, b)[0].sum() / b["count"]))


def test_inputs_that_were_scaled_by_the_batch_are_refused():
    with pytest.raises(PrivacyError, match="inputs depends on other records.*`std`"):
        trained(lambda m, b: m(b["x"] / b["x"].std()).mean(), batch_of())


def test_inputs_that_repeat_one_record_are_refused():
    with pytest.raises(PrivacyError, match="repeats another"):
        trained(lambda m, b: m(b["x"][:1].expand_as(b["x"])).mean(), batch_of())


def test_constants_that_equal_a_logged_figure_by_chance_are_not_blamed():
    temperature, share = 2, 0.25

    def loss(out, b):
        hits = out[:, 0].argmax(1) == b["label"]
        assert hits.sum().item() >= hits.float().mean().item()
        return share * F.cross_entropy(out[:, 0] / temperature, b["label"])

    for seed in range(2):
        assert is_checked(trained(of_model(loss), batch_of(24, seed), batch_size=8))


def test_a_count_is_refused_where_the_number_of_rows_is_fixed_too():
    with pytest.raises(PrivacyError, match="couples the records"):
        trained(
            of_model(losses.token_mean_by_a_list), batch_of(), max_physical_batch_size=8, pad_batches=True
        )


def test_a_count_that_the_model_returns_is_refused():
    model = with_own_loss(lambda o, b: (by_token(o, b)[0].sum(), int((b["tokens"] != -100).sum())))
    with pytest.raises(PrivacyError, match="not divided by the number of records"):
        trained(lambda m, b: operator.truediv(*own(m, b)), batch_of(), model)


def with_centred_gradient(out, b):
    out.register_hook(lambda gradient: gradient - gradient.mean(0))
    return out.square().mean()


SHOWN_BY_CHANGE = {
    "a threshold": lambda o, b: (o * (o < o.mean().item() + 0.01)).mean(),
    "class weights": lambda o, b: F.cross_entropy(
        o[:, 0], b["label"], o.new_tensor([1 + (b["label"] == c).sum().item() for c in range(4)])
    ),
    "a branch": lambda o, b: o.mean() if (b["label"] == 0).any() else -o.mean(),
    "the root of the rows": lambda o, b: o.mean() / len(o) ** 0.5,
    "a hook": with_centred_gradient,
}


@pytest.mark.parametrize("name", SHOWN_BY_CHANGE)
def test_a_loss_that_goes_by_the_batch_outside_torch_is_refused(name):
    with pytest.raises(PrivacyError, match="updates"):
        trained(of_model(SHOWN_BY_CHANGE[name]), batch_of(48), batch_size=4)


def test_a_discriminator_trains_beside_its_generator():
    generator = nn.Linear(3, 5).double()
    other = torch.optim.SGD(generator.parameters(), 0.1)
    engine, criterion = dpgrad.PrivacyEngine(accountant="rdp"), nn.BCEWithLogitsLoss()
    model, optimizer, loader = reference.made_private(
        nn.Linear(5, 1).double(), batch_of(30), engine=engine, batch_size=6
    )
    for batch in loader:
        optimizer.zero_grad()
        real = batch["x"][:, 0]
        fake, label = generator(torch.randn(len(real), 3).double()), torch.ones(len(real)).double()
        criterion(scores := model(real).view(-1), label).backward()
        assert scores.mean().item() < 10
        criterion(model(fake.detach()).view(-1), label.fill_(0)).backward()
        optimizer.step()
        other.zero_grad()
        model(fake).mean().square().backward()  # It couples fakes, and no private step uses it.
        other.step()
    assert optimizer.steps == 5
    assert is_checked(engine)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return values.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


TRANSFORMED = {
    "compiled": lambda o, b: torch.compile(F.mse_loss, backend="aot_eager")(o, b["targets"]),
    "vmap": lambda o, b: torch.vmap(F.mse_loss)(o, b["targets"]).mean(),
}
UNFOLLOWED = {
    "a backward of its own": lambda o, b: Reversed.apply(o).mean(),
    "labels through NumPy": lambda o, b: F.mse_loss(o, torch.from_numpy(b["targets"].numpy())),
    "an operator without a rule": lambda o, b: torch.linalg.svdvals(o).mean(),
}


@pytest.mark.parametrize("name", TRANSFORMED)
def test_a_compiled_or_mapped_loss_is_followed(name):
    reference.assert_exact(model_for(), of_model(TRANSFORMED[name]), batch_of())


@pytest.mark.parametrize("name", UNFOLLOWED)
def test_a_loss_that_cannot_be_followed_is_refused_with_both_ways_on(name):
    model = model_for()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(PrivacyError, match=r"cannot be shown.*optimizer\.updates.*trust_loss=True"):
        trained(of_model(UNFOLLOWED[name]), batch_of(), model, lr=1.0)
    assert all(torch.equal(values, model.state_dict()[key]) for key, values in before.items())


@pytest.mark.parametrize("name", UNFOLLOWED)
def test_a_loss_that_is_vouched_for_trains_and_the_report_says_so(name):
    reference.assert_exact(model_for(), of_model(UNFOLLOWED[name]), batch_of(), trust_loss=True)
    report = trained(of_model(UNFOLLOWED[name]), batch_of(), trust_loss=True).report(1e-5)
    assert not report["loss_checked"]
    assert "trust_loss" in report["loss_statement"]
    assert any("A loss" in item for item in report["not_covered"])


def test_vouching_does_not_let_a_loss_pass_that_is_shown_to_couple():
    with pytest.raises(PrivacyError, match="couples the records"):
        trained(of_model(losses.token_mean), batch_of(), trust_loss=True)


def test_a_loss_inside_the_model_that_cannot_be_followed_is_refused_too():
    with pytest.raises(PrivacyError, match="lost at the model's output"):
        trained(own, batch_of(), with_own_loss(UNFOLLOWED["an operator without a rule"]))


@pytest.mark.parametrize("checked", [True, False])
def test_what_the_report_says_of_the_loss_lasts_through_a_checkpoint(checked, tmp_path):
    model, honest = model_for(), of_model(losses.focal)
    first = trained(honest, batch_of(), model, trust_loss=not checked)
    first.save_checkpoint(path=tmp_path / "saved", module=model)
    engine = dpgrad.PrivacyEngine(accountant="rdp")
    made = reference.made_private(model_for(), batch_of(), engine=engine, noise_multiplier=1.0)
    engine.load_checkpoint(path=tmp_path / "saved", module=made[0])
    reference.run_epoch(*made, honest)
    assert json.loads(json.dumps(engine.report(1e-5)))["loss_checked"] is checked


def with_scale(shape):
    return Net(
        lambda s, x: (s.body(x), s.log_scale),
        body=model_for(),
        log_scale=nn.Parameter(torch.full(shape, 0.3).double()),
    )


LIKELIHOODS = {
    "by hand": lambda mean, s, y: (0.5 * ((y - mean) / s.exp()) ** 2 + s).mean(),
    "a distribution": lambda mean, s, y: -torch.distributions.Normal(mean, s.exp()).log_prob(y).mean(),
    "gaussian_nll_loss": lambda mean, s, y: F.gaussian_nll_loss(mean, y, s.exp().expand_as(mean)),
    "expanded by size": lambda mean, s, y: F.mse_loss(mean * s.expand(mean.shape), y),
    "added to the mean": lambda mean, s, y: F.mse_loss(mean, y) - s.tanh().sum(),
    "in place": lambda mean, s, y: (mean - y).square().div_(s.exp()).mean().add_(s.sum()),
}


@pytest.mark.parametrize("options", [{}, {"strategy": "two_pass"}, {"grad_sample_mode": "hooks"}], ids=str)
@pytest.mark.parametrize("shape", [(), (losses.CLASSES,)])
@pytest.mark.parametrize("name", LIKELIHOODS)
def test_a_returned_parameter_gets_each_records_own_gradient(name, shape, options):
    for seed in range(2 if name == "by hand" and not options else 1):
        batch = batch_of(seed=seed)
        batch["targets"][0] = 1000
        loss = lambda m, b: LIKELIHOODS[name](*m(b["x"]), b["targets"])  # noqa: E731
        reference.assert_exact(with_scale(shape), loss, batch, **options)


def test_a_returned_parameter_that_scales_the_batchs_mean_is_refused():
    def loss(model, batch):
        mean, log_scale = model(batch["x"])
        return F.mse_loss(mean, batch["targets"]) / log_scale.exp()

    with pytest.raises(PrivacyError, match="couples the records"):
        trained(loss, batch_of(), with_scale(()))

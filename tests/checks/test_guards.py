"""The ways in which private training goes silently wrong. Each is exact here, or refused."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import dpgrad
from dpgrad import PrivacyError
from tests.support import models, reference
from tests.support.tiny import Net, sequences, squares


def linears(forward=lambda s, x: s.last(s.first(x).tanh()), **parts):
    return Net(forward, first=nn.Linear(4, 4), last=nn.Linear(4, 2), **parts).double()


def assert_refused(model, loss_fn, batch, match, **options):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(PrivacyError, match=match):
        reference.run_epoch(*reference.made_private(model, batch, lr=1.0, **options), loss_fn)
    assert all(torch.equal(values, model.state_dict()[name]) for name, values in before.items())


def without(batch, record):
    return {key: torch.cat([values[:record], values[record + 1 :]]) for key, values in batch.items()}


def test_one_long_record_moves_a_language_model_by_the_bound_at_most():
    batch = models.tokens(6, 40)
    batch["labels"][1:, 3:] = -100
    sums = [
        reference.private_sum(models.llama(), models.own_loss, b, 5.0) for b in (batch, without(batch, 0))
    ]
    assert 0 < reference.distance(*sums) <= 5.0 * (1 + 1e-6)


def test_a_token_mean_inside_the_model_is_taken_per_record():
    model = linears(lambda s, x, y: F.cross_entropy(s.first(x).flatten(0, 1), y.flatten()))
    targets = torch.zeros(5, 6, dtype=torch.long).masked_fill(torch.ones(5, 6).triu(1).bool(), -100)
    reference.assert_exact(model, lambda m, b: m(**b), sequences() | {"y": targets})


@pytest.mark.parametrize("loss", [F.mse_loss, F.binary_cross_entropy_with_logits])
def test_one_output_per_record(loss):
    batch = {"x": torch.randn(5, 4).double(), "y": torch.rand(5, 1).double()}
    reference.assert_exact(nn.Linear(4, 1).double(), lambda m, b: loss(m(b["x"]), b["y"]), batch)


def test_an_embedding_used_as_the_output_head():
    model = Net(
        lambda s, ids: F.linear(s.table(ids).tanh(), s.table.weight), table=nn.Embedding(12, 4)
    ).double()
    reference.assert_exact(model, squares, {"ids": models.tokens()["input_ids"]})


@pytest.mark.parametrize("strategy", ["one_pass", "two_pass"])
def test_a_weight_penalty_in_the_loss_is_refused(strategy):
    def penalised(model, batch):
        return squares(model, batch) + model.first.weight.square().sum()

    assert_refused(linears(), penalised, sequences(), "`first.weight`.*weight_decay", strategy=strategy)


def test_a_penalty_with_its_own_backward_is_not_dropped():
    model, optimizer, loader = reference.made_private(linears(), sequences())
    reference.run_epoch(model, optimizer, loader, squares)
    model.first.weight.square().sum().backward()
    squares(model, next(iter(loader))).backward()
    with pytest.raises(PrivacyError, match="`first.weight`"):
        optimizer.step()


def test_a_parameter_that_the_model_returns_is_exact():
    model = linears(lambda s, x: (s.first(x), s.scale * 2), scale=nn.Parameter(torch.ones(4)))
    reference.assert_exact(model, lambda m, b: torch.mul(*m(**b)).mean(), sequences())


def test_a_parameter_kept_outside_the_models_tables_is_refused():
    model = linears(lambda s, x: s.first(x) @ s.hidden[0])
    model.hidden = [model.first.weight]
    assert_refused(model, squares, sequences(), "`first.weight`")


def test_a_gradient_penalty_is_refused():
    def penalised(model, batch):
        x = batch["x"].clone().requires_grad_()
        loss = model(x).square().mean()
        return loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()

    assert_refused(linears(), penalised, sequences(), "create_graph")


def test_a_gradient_for_the_inputs_alone_is_not_counted():
    def adversarial(model, batch):
        x = batch["x"].clone().requires_grad_()
        (direction,) = torch.autograd.grad(model(x).square().mean(), x)
        return squares(model, {"x": batch["x"] + 0.1 * direction.sign()})

    reference.assert_exact(linears(), adversarial, sequences())


def test_a_layer_unfrozen_later():
    model, batch = linears(), sequences()
    expected = reference.clipped_sum(reference.record_gradients(model, squares, batch), 0.1)
    model.first.requires_grad_(False)
    private, optimizer, loader = reference.made_private(model, batch, 0.1)
    reference.run_epoch(private, optimizer, loader, squares)
    model.first.requires_grad_(True)
    reference.run_epoch(private, optimizer, loader, squares)
    reference.assert_close({name: 5 * g for name, g in reference.gradients_of(private).items()}, expected)


def test_a_layer_added_later_is_refused():
    model, optimizer, loader = reference.made_private(linears(), sequences())
    model._module.last = nn.Linear(4, 2).double()
    with pytest.raises(PrivacyError, match="replaced after"):
        reference.run_epoch(model, optimizer, loader, squares)


@pytest.mark.parametrize("strategy", ["one_pass", "two_pass"])
def test_two_backward_calls_are_summed_before_clipping(strategy):
    model, batch = linears(), sequences()
    gradients = reference.record_gradients(model, lambda m, b: m(**b).square().mean() + m(**b).mean(), batch)
    private, optimizer, loader = reference.made_private(model, batch, 0.1, strategy=strategy)
    output = private(**next(iter(loader)))
    output.square().mean().backward(retain_graph=True)
    output.mean().backward()
    optimizer.step()
    found = {name: 5 * gradient for name, gradient in reference.gradients_of(private).items()}
    reference.assert_close(found, reference.clipped_sum(gradients, 0.1))


@pytest.mark.parametrize("strategy", ["one_pass", "two_pass"])
def test_two_forward_passes_on_one_batch(strategy):
    def consistency(model, batch):
        return (model(batch["x"]) - model(batch["x"].sin())).square().mean()

    reference.assert_exact(linears(), consistency, sequences(), strategy=strategy)


def test_a_loss_on_hidden_activations_that_is_vouched_for_is_exact_in_one_pass_and_refused_in_two():
    def with_hidden(model, batch):
        found = []
        with model.first.register_forward_hook(lambda _, __, output: found.append(output)):
            return squares(model, batch) + found[-1].square().mean()

    assert_refused(linears(), with_hidden, sequences(), "did not return")
    reference.assert_exact(linears(), with_hidden, sequences(), trust_loss=True)
    assert_refused(linears(), with_hidden, sequences(), "one_pass", strategy="two_pass", trust_loss=True)


def test_two_passes_that_would_differ_are_refused():
    def forward(self, x):
        block = lambda h: self.last(F.dropout(h))  # noqa: E731
        return checkpoint(block, self.first(x), use_reentrant=True, preserve_rng_state=False)

    assert_refused(linears(forward), squares, sequences(), "preserve_rng_state", strategy="two_pass")


def test_records_flattened_before_the_model_are_clipped_whole():
    reference.assert_exact(linears(), lambda m, b: m(b["x"].flatten(0, 1)).square().mean(), sequences())


def test_time_first_input_with_as_many_positions_as_records_is_refused():
    model = linears(lambda s, x: s.last(s.rnn(x)[0]), rnn=nn.GRU(4, 4))
    assert_refused(
        model, lambda m, b: m(b["x"].transpose(0, 1)).mean(), sequences(6), "`rnn`.*batch_first=False"
    )


MIXING = {
    "centred": lambda h: h - h.mean(0),
    "centred without a gradient": lambda h: h - h.mean(0).detach(),
    "scaled by the largest": lambda h: h / h.abs().max(),
    "functional batch norm": lambda h: F.batch_norm(h, None, None, training=True),
    "divided by the batch size": lambda h: h / len(h),
    "rolled": lambda h: h + h.roll(1, 0),
    "mixed with dropout on": lambda h: F.dropout(h) - h.mean(0),
    "mixed under noise": lambda h: h * torch.randint(1, 9, h.shape) - h.mean(0),
}


@pytest.mark.parametrize("name", MIXING)
def test_mixing_is_refused(name):
    model = linears(lambda s, x: s.last(s.mix(s.first(x))), mix=Net(lambda _, h: MIXING[name](h)))
    assert_refused(
        model, squares, sequences(), "mixes records" if "noise" in name else "`mix`.*mixes records"
    )


def test_mixing_that_zero_weights_hide_is_refused():
    model = linears(lambda s, x: x[..., :2] + s.last(s.first(x) - s.first(x).mean(0).detach()))
    nn.init.zeros_(model.last.weight)
    assert_refused(model, squares, sequences(), "mixes records")


def test_mixing_is_refused_even_after_a_first_batch_of_one():
    private = dpgrad.GradSampleModule(linears(lambda s, x: s.last(x - x.mean(0))))
    squares(private, sequences(1)).backward()
    with pytest.raises(PrivacyError, match="mixes records"):
        squares(private, sequences(2))


def test_pairwise_outputs_are_refused():
    model = linears(lambda s, x: s.first(x[:, 0]) @ s.first(x[:, 1]).T)
    assert_refused(model, squares, sequences(), "no one dimension of records")


@pytest.mark.parametrize(
    ("layer", "match"),
    [
        (nn.BatchNorm1d(6, affine=False), r"`1` \(BatchNorm1d\) mixes"),
        (nn.InstanceNorm1d(6, track_running_stats=True), "running statistics"),
        (nn.Embedding(3, 4, max_norm=1.0), "max_norm"),
        (nn.Embedding(3, 4, scale_grad_by_freq=True), "scale_grad_by_freq"),
    ],
)
def test_layers_that_leak_are_refused(layer, match):
    assert_refused(nn.Sequential(nn.Linear(4, 4), layer).double(), squares, sequences(), match)


def test_a_buffer_that_stores_the_records_is_refused():
    model = linears(lambda s, x: (s.seen.lerp_(x.mean((0, 1)), 0.1), s.last(x))[1])
    model.register_buffer("seen", torch.zeros(4).double())
    assert_refused(model, squares, sequences(), "`seen` is updated")


def test_a_buffer_that_counts_calls_sees_no_trial_run():
    model = linears(lambda s, x: (s.calls.add_(1), s.last(x))[1])
    model.register_buffer("calls", torch.zeros(()))
    reference.private_sum(model, squares, sequences(), 1.0)
    assert model.calls == 1


def test_a_weight_that_stores_the_records_is_refused():
    model = linears(lambda s, x: (s.first.bias.data.add_(x.mean((0, 1))), s.last(x))[1])
    assert_refused(model, squares, sequences(), "`first.bias` is changed")


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_that_equals_the_end_token(side):
    reference.assert_exact(
        models.llama(pad_token_id=5, eos_token_id=5), models.own_loss, models.tokens(side=side)
    )


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1.01), (torch.bfloat16, 1.02)])
@pytest.mark.parametrize("gap", [1e-6, 1e-4, 1e-3, 1e-2])
def test_cancelling_tokens_stay_within_the_bound(dtype, limit, gap):
    for seed in range(10):
        torch.manual_seed(seed)
        token, direction = torch.randn(1, 1, 256), torch.randn(256)
        batch = {"x": 1e3 * torch.cat([token, token + gap * torch.randn_like(token)], 1)}

        def opposite(model, batch, direction=direction):
            with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
                output = model(batch["x"]).float()
            return ((output[:, 0] - output[:, 1]) * direction).sum()

        found = reference.private_sum(nn.Linear(256, 256, bias=False), opposite, batch, 1e-3)
        assert found["weight"].norm() <= limit * 1e-3


def test_a_bfloat16_sum_of_many_aligned_records_is_kept_in_float32():
    def total(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return model(batch["x"]).float().mean()

    sums = [
        reference.private_sum(
            nn.Linear(8, 8), total, {"x": torch.ones(n, 8)}, 0.1, max_physical_batch_size=64
        )
        for n in (1024, 1023)
    ]
    assert reference.distance(*sums) == pytest.approx(0.1, rel=0.01)


def test_noise_is_drawn_in_float32_under_bfloat16():
    def total(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return model(batch["x"]).float().mean()

    found = reference.private_sum(
        nn.Linear(256, 256), total, {"x": torch.ones(2, 256)}, 1.0, noise_multiplier=1.0
    )
    assert len(found["weight"].unique()) > 60_000


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("options", [{}, {"strategy": "two_pass"}, {"grad_sample_mode": "hooks"}])
def test_a_record_with_nan_or_inf_contributes_zero(bad, options):
    model, batch = (
        linears(lambda s, x: s.last(s.first(x) * s.scale), scale=nn.Parameter(torch.ones(4))),
        sequences(),
    )
    expected = reference.clipped_sum(reference.record_gradients(model, squares, without(batch, 0)), 0.1)
    batch["x"][0, 1, 2] = bad
    reference.assert_close(reference.private_sum(model, squares, batch, 0.1, **options), expected)


def test_an_empty_batch_gives_empty_gradients():
    model = dpgrad.GradSampleModule(linears())
    for records in (0, 3, 0):
        model(sequences(records)["x"]).sum().backward()
        assert model.first.weight.grad_sample.shape == (records, 4, 4)


def test_the_models_own_error_is_not_disguised():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        dpgrad.GradSampleModule(linears())(torch.ones(3, 7).double())


def test_an_input_changed_before_the_step_is_refused():
    model, optimizer, loader = reference.made_private(
        nn.Linear(32, 32).double(), {"x": torch.randn(3, 32).double()}
    )
    batch = next(iter(loader))
    squares(model, batch).backward()
    batch["x"].mul_(1000)
    with pytest.raises(PrivacyError, match="`weight` was changed in place"):
        optimizer.step()


def test_a_result_that_the_model_keeps_to_itself_is_refused():
    results = []
    model = linears(lambda s, x: results.append(s.last(x)))
    assert_refused(model, lambda m, b: m(**b) or results[-1].mean(), sequences(), "did not return")


@pytest.mark.parametrize("options", [{"grad_sample_mode": "hooks"}, {"strategy": "one_pass"}])
def test_microbatches_whose_forward_passes_all_come_first(options):
    model, batch = linears(), sequences(4)
    expected = reference.clipped_sum(reference.record_gradients(model, squares, batch), 0.1)
    private, optimizer, loader = reference.made_private(
        model, batch, 0.1, max_physical_batch_size=2, **options
    )
    for loss in [squares(private, rows) for rows in loader]:
        loss.backward()
    optimizer.step()
    reference.assert_close({name: 4 * g for name, g in reference.gradients_of(private).items()}, expected)


def test_a_refused_microbatch_is_not_released_if_the_loop_goes_on():
    def forward(self, x):
        block = lambda h: self.last(F.dropout(h, training=self.unsteady))  # noqa: E731
        return checkpoint(block, self.first(x), use_reentrant=True, preserve_rng_state=False)

    options = {"strategy": "two_pass", "max_physical_batch_size": 2, "lr": 1.0}
    model, optimizer, loader = reference.made_private(
        linears(forward, unsteady=True), sequences(4), **options
    )
    first, second = loader
    squares(model, first).backward()
    model._module.unsteady = False
    with pytest.raises(PrivacyError, match="preserve_rng_state"):
        squares(model, second)
    with pytest.raises(PrivacyError, match="Microbatch|stepped on"):
        squares(model, second).backward()
        optimizer.step()
    assert optimizer.steps == 0

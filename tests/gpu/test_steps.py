"""Whole steps on the GPU's two paths."""

import copy
import sys
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.pytorch_utils import Conv1D

import dpgrad
from benchmarks.step.contenders import banded_on_every_record
from dpgrad.checks.tracker import first_tracker
from dpgrad.cli.finetune.models import checkpoint_activations
from dpgrad.forms import head, routed
from dpgrad.grad_sample.batch import Batch
from dpgrad.mechanism import clipping
from dpgrad.mechanism.clipping import AdaptiveBound
from dpgrad.training import two_pass
from tests.support import models, reference, units
from tests.support.interpreter import DEVICE, gpu_path
from tests.support.tiny import Net, sequences, squares

STRATEGIES = ["one_pass", "two_pass"]
# The loop clips by the true norms. test_rounding.py has the allowance that is added to them.
without_allowance = mock.patch.object(clipping, "ROUNDING", 0)


def exactly_representable(records, count):
    """A model and a batch on which bfloat16 rounds nothing that a gradient depends on."""
    model = Net(
        lambda s, x, ids: torch.cat([s.wide(x), s.twin(x), s.narrow(x), s.table(ids), s.rms(x), s.ln(x)], 2),
        wide=nn.Linear(80, 112),
        twin=nn.Linear(80, 112),
        narrow=nn.Linear(80, 8),
        table=nn.Embedding(112, 80),
        rms=nn.RMSNorm(80, eps=1e-6),
        ln=nn.LayerNorm(80),
    )
    model.table.weight = model.twin.weight
    sizes = 2.0 ** torch.arange(records)[:, None, None]
    batch = {
        "x": torch.randn(records, count, 80).bfloat16().float(),
        "g": torch.randn(records, count, 472).bfloat16().float() * sizes,
        "ids": torch.randint(112, (records, count)),
    }
    return model, batch


def linear_loss(model, batch):
    weight = next(model.parameters())
    x, g, ids = (batch[name].to(weight.device) for name in ("x", "g", "ids"))
    with torch.autocast(weight.device.type, torch.bfloat16, enabled=weight.dtype == torch.float32):
        return (model(x, ids) * g).sum()


@pytest.mark.parametrize(
    ("count", "limit", "strategy"),
    [(40, None, "one_pass"), (40, 3, "two_pass"), (130, None, "two_pass"), (130, 1, "one_pass")],
)
@without_allowance
def test_a_step_equals_the_loop(device, strategy, count, limit):
    model, batch = exactly_representable(4, count)
    options = {"loss_reduction": "sum", "max_physical_batch_size": limit, "pad_batches": limit == 3}
    reference.assert_exact(
        model, linear_loss, batch, 2e-5, parallelise=lambda m: m.to(device), strategy=strategy, **options
    )


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("ids", [[0, 1, 0, 1], [0, 1, 2, 1, 0, 1]], ids=["equal", "unequal"])
@without_allowance
def test_a_step_on_users_equals_the_loop(device, strategy, ids):
    model, batch = exactly_representable(len(ids), 20)
    options = {"loss_reduction": "sum", "strategy": strategy, "parallelise": lambda m: m.to(device)}
    units.assert_exact(model, linear_loss, batch, ids, 2e-5, **options)


@pytest.mark.parametrize("count", [40, 130])
@without_allowance
def test_a_record_with_nan_adds_nothing(device, count):
    model, batch = exactly_representable(3, count)
    expected = reference.record_gradients(model, linear_loss, {name: v[[0, 2]] for name, v in batch.items()})
    batch["g"][1, 5, ::7] = torch.nan
    found = reference.private_sum(model.to(device), linear_loss, batch, 1.0, loss_reduction="sum")
    reference.assert_close(found, reference.clipped_sum(expected, 1.0), 2e-5)


@pytest.mark.parametrize("count", [40, 130])
def test_every_coordinate_gets_fresh_noise_once(device, count):
    model, batch = exactly_representable(2, count)
    options = {"loss_reduction": "sum", "max_physical_batch_size": 1, "noise_multiplier": 1e4}
    private, optimizer, loader = reference.made_private(model.to(device), batch, 1e-4, **options)
    steps = []
    for _ in range(2):
        reference.run_epoch(private, optimizer, loader, linear_loss)
        steps.append(reference.gradients_of(private))
    assert all(0.3 < values.std() < 2 for values in steps[0].values())
    first, second = (torch.cat([values.flatten() for values in step.values()]) for step in steps)
    assert first.std().item() == pytest.approx(1, abs=0.02)
    assert len(torch.cat([first, second]).unique()) > 1.99 * len(first)
    assert (first * second).mean().abs() < 0.03


def equal_layers(reused):
    """Each kind comes several times. One bias is frozen."""

    def forward(s, x):
        hidden = s.first(x.to(s.first.weight.device))
        for block in (*s.blocks, *s.blocks[:reused]):
            hidden = hidden + block(hidden).sin()
        return hidden

    def block(eps):
        adapter = nn.Linear(48, 4, bias=False), nn.Linear(4, 48, bias=False)
        norms = nn.RMSNorm(48, eps), nn.LayerNorm(48, eps), LlamaRMSNorm(48, eps)
        return nn.Sequential(nn.Linear(48, 48), *adapter, *norms, Conv1D(32, 48), nn.Linear(32, 48))

    model = Net(forward, first=nn.Linear(4, 48), blocks=nn.ModuleList(block(1e-3) for _ in range(3)))
    model.blocks[1][0].bias.requires_grad_(False)
    return model


@pytest.mark.parametrize(("count", "reused", "eps"), [(5, 0, 1e-3), (5, 1, 0.5), (40, 0, 0.5)])
@without_allowance
def test_equal_layers_that_share_their_launches(device, count, reused, eps):
    """Each parameter has a bound of its own, so a norm that went to another parameter would show."""
    model, batch = equal_layers(reused), {"x": torch.randn(3, count, 4)}
    model.blocks[2][3].eps = model.blocks[2][4].eps = model.blocks[2][5].variance_epsilon = eps
    gradients = reference.record_gradients(model, squares, batch)
    share = 1e-3 / len(gradients) ** 0.5
    expected = {name: reference.clipped_sum({name: own}, share)[name] for name, own in gradients.items()}
    with mock.patch.object(Batch, "hold_all", autospec=True, side_effect=Batch.hold_all) as spy:
        found = reference.private_sum(model.to(device), squares, batch, 1e-3, clipping="per_layer")
    reference.assert_close(found, expected, 1e-4)
    assert max(len(call.args[1]) for call in spy.call_args_list) >= 3


def test_inputs_that_are_offloaded(device):
    def forward(s, x):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: [-t], lambda packed: -packed[0]):
            return s.layers(x.to(s.layers[0].weight.device))

    model = Net(forward, layers=nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))).double()
    reference.assert_exact(model, squares, sequences(), parallelise=lambda m: m.to(device))


def llama_sum(precision, **options):
    def loss(model, batch):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=precision == "autocast"):
            return models.own_loss(model, {name: values.to(DEVICE) for name, values in batch.items()})

    model = small_llama().to(DEVICE, torch.float32 if precision == "autocast" else torch.bfloat16)
    return reference.private_sum(model, loss, models.tokens(3, 40), 1.0, **options)


def small_llama():
    return models.llama(hidden_size=64, intermediate_size=96, num_hidden_layers=1)


@pytest.mark.parametrize(("precision", "clipping"), [("autocast", "per_layer"), ("bfloat16", "flat")])
def test_a_llama_is_the_same_on_both_paths(precision, clipping):
    sums = []
    for use_kernels in (True, False):
        with gpu_path(use_kernels=use_kernels):
            sums.append(llama_sum(precision, clipping=clipping))
    reference.assert_close(*sums, 1e-4 if precision == "autocast" else 1e-3)
    if clipping == "flat":
        gradients = reference.record_gradients(small_llama(), models.own_loss, models.tokens(3, 40))
        expected = reference.clipped_sum(gradients, 1.0)
        assert reference.distance(sums[0], expected) < 0.05 * torch.nn.utils.get_total_norm(expected.values())


@pytest.mark.parametrize("tied", [True, False])
@without_allowance
@mock.patch.multiple(head, _CHUNK=64, _KEPT=0)
def test_a_head_without_logits(device, tied):
    def loss(model, batch):
        batch = {name: values.to(model.device) for name, values in batch.items()}
        return (dpgrad.lm_loss if isinstance(model, dpgrad.GradSampleModule) else models.own_loss)(
            model, batch
        )

    model = models.one_block(tied, vocab_size=100).float()
    reference.assert_exact(model, loss, models.tokens(2, 3), 1e-4, parallelise=lambda m: m.to(device))


def mixture():
    sizes = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "head_dim": 4}
    return models.causal("qwen3_moe", num_hidden_layers=1, **sizes).float()


def on_its_device(model, batch):
    return models.own_loss(model, {name: values.to(model.device) for name, values in batch.items()})


@pytest.mark.parametrize("ids", [[0, 1, 2], [0, 0, 1, 1], [0, 1, 1]], ids=["records", "equal", "unequal"])
@without_allowance
def test_experts(device, ids):
    model = mixture()
    eager = copy.deepcopy(model)
    eager.set_experts_implementation("eager")  # A grouped product takes no float64.
    with mock.patch.object(
        copy, "deepcopy", lambda x, *memo, plain=copy.deepcopy: plain(eager if x is model else x, *memo)
    ):
        units.assert_exact(
            model, on_its_device, models.tokens(len(ids), 4), ids, 1e-4, parallelise=lambda m: m.to(device)
        )
    # A rule that fails the checks gives way to a fallback, which would be exact too.
    assert "fallback" not in str(first_tracker(model.parameters()).plans.methods())


@pytest.mark.parametrize("kernel", [routed.ROUTED, head.DELTAS], ids=["experts", "head"])
@mock.patch.multiple(head, _CHUNK=64, _KEPT=0)
def test_a_kernel_that_fails_between_measuring_and_summing_releases_nothing(kernel):
    batch = {name: values.to(DEVICE) for name, values in models.tokens(2, 3).items()}
    with gpu_path():
        private, optimizer, loader = reference.made_private(mixture().to(DEVICE), batch)
        dpgrad.lm_loss(private, next(iter(loader))).backward()
        assert private.per_sample_gradient_norms.all()
        with (
            mock.patch.object(kernel, "by_triton", side_effect=RuntimeError("out of registers")),
            pytest.raises(dpgrad.PrivacyError, match="out of registers"),
        ):
            optimizer.step()
    assert optimizer.steps == 0


class Waits(TorchDispatchMode):
    """Notes the library's lines that read a tensor's values, or make a tensor whose size goes by them."""

    def __init__(self):
        super().__init__()
        self.lines = set()

    def note(self):
        frame = sys._getframe(2)
        while "/torch/" in frame.f_code.co_filename:
            frame = frame.f_back
        if "/dpgrad/" in frame.f_code.co_filename and frame.f_globals["__name__"].startswith("dpgrad"):
            self.lines.add(f"{frame.f_globals['__name__']}.{frame.f_code.co_name}")

    def on_lists(self):
        plain = torch.Tensor.tolist
        return mock.patch.object(torch.Tensor, "tolist", lambda tensor: self.note() or plain(tensor))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        masked = func is torch.ops.aten.index.Tensor and any(
            i is not None and i.dtype == torch.bool for i in args[1]
        )
        tags = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape
        if masked or (func is not torch.ops.aten.index.Tensor and any(tag in func.tags for tag in tags)):
            self.note()
        return func(*args, **(kwargs or {}))


@pytest.mark.skipif(DEVICE.type != "cpu", reason="The next test asks the GPU itself.")
@pytest.mark.parametrize("kind", ["experts", "head", "adaptive", "bands"])
def test_no_value_is_read_from_backward_to_the_update(kind):
    """Adaptive clipping reads the last step's count, and only when this step's backward is under way."""
    model = mixture() if kind == "experts" else models.one_block().float()
    loss_fn, waits = dpgrad.lm_loss if kind == "head" else models.own_loss, Waits()
    options = {"clipping": "adaptive"} if kind == "adaptive" else {}
    private, optimizer, loader = reference.made_private(
        model, models.tokens(2, 3), noise_multiplier=0.01, **options
    )
    if kind == "bands":
        banded_on_every_record(optimizer, 2)
    for _ in range(2):
        reference.run_epoch(private, optimizer, loader, loss_fn)
    with gpu_path(), waits.on_lists(), mock.patch.object(AdaptiveBound, "updated", return_value=1.0) as moved:
        for rows in loader:
            optimizer.zero_grad()
            loss = loss_fn(private, rows)
            with waits:
                loss.backward()
                assert not moved.called
                optimizer.step()
    assert waits.lines == ({"dpgrad.mechanism.release._next_bound"} if options else set())
    assert moved.call_count == len(options)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="The next test asks the GPU itself.")
def test_an_updates_metrics_are_read_only_when_they_are_asked_for():
    optimizer = reference.made_private(
        models.one_block().float(), models.tokens(2, 3), noise_multiplier=0.01
    )[1]
    for _ in range(2):
        list(optimizer.updates(dpgrad.lm_loss))
    waits = Waits()
    with gpu_path(), waits.on_lists(), waits:
        (update,) = optimizer.updates(dpgrad.lm_loss)
        steady = {line for line in waits.lines if not line.startswith("dpgrad.checks.")}
        assert steady == {"dpgrad.training.loader.epoch"}  # The loader's seed, on the host.
        assert update.loss > 0 and "dpgrad.training.update._values" in waits.lines


@pytest.mark.cuda
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("count", [40, 130])
def test_a_steady_step_waits_for_the_device_only_to_compare_two_passes(device, strategy, count, monkeypatch):
    def compared(*arguments, differ=two_pass._differ):
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("default")
        try:
            return differ(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode(mode)

    monkeypatch.setattr(two_pass, "_differ", compared)
    model, batch = exactly_representable(4, count)
    batch = {name: values.to(device) for name, values in batch.items()}
    options = {"noise_multiplier": 1.0, "strategy": strategy, "loss_reduction": "sum"}
    made = reference.made_private(model.to(device), batch, **options)
    for _ in range(2):  # These steps run the checks.
        reference.run_epoch(*made, linear_loss)
    torch.cuda.set_sync_debug_mode("error")
    try:
        reference.run_epoch(*made, linear_loss)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


class _Spoiling(torch.autograd.Function):
    """Changes its gradient in place, as some fused operations do, once `active` says so."""

    @staticmethod
    def forward(ctx, values, active, unseen):
        ctx.active, ctx.unseen = active, unseen
        return values * 2

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.data if ctx.unseen else gradient
        return gradient.mul_(2) if ctx.active() else gradient * 2, None, None


def spoiled(active, unseen=False):
    """The sum hands one gradient to both branches: first to the norm, and then to `_Spoiling`."""

    def forward(s, x):
        hidden = s.first(x.to(s.first.weight.device))
        return (_Spoiling.apply(hidden, active, unseen) + s.norm(hidden)).sin()

    return Net(forward, first=nn.Linear(4, 4), norm=nn.LayerNorm(4)).double()


@pytest.mark.parametrize("unseen", [False, True])
def test_a_backward_pass_that_works_in_place(device, unseen):
    model = spoiled(lambda: True, unseen)
    reference.assert_exact(model, squares, sequences(), parallelise=lambda m: m.to(device))


def test_backward_is_tried_again_after_it_raised(device):
    failures = []

    def hook(gradient):
        if failures:
            raise failures.pop()

    def forward(s, x):
        hidden = s.first(x.to(s.first.weight.device))
        hidden.register_hook(hook)
        return s.layers(hidden)

    model = Net(
        forward, first=nn.Linear(4, 4), layers=nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    ).double()
    expected = reference.clipped_sum(reference.record_gradients(model, squares, sequences()), 1.0)
    private, optimizer, loader = reference.made_private(model.to(device), sequences())
    loss = squares(private, next(iter(loader)))
    failures.append(MemoryError())
    with pytest.raises(MemoryError):
        loss.backward(retain_graph=True)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    reference.assert_close({name: 5 * g for name, g in reference.gradients_of(private).items()}, expected)


@pytest.mark.cuda
@without_allowance
def test_a_forward_pass_on_another_stream(device):
    side = torch.cuda.Stream()

    def loss(model, batch):
        if not model.wide.weight.is_cuda:
            return linear_loss(model, batch)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            value = linear_loss(model, batch)
            value.register_hook(lambda _: torch.cuda._sleep(200_000_000))  # Backward lags behind the host.
        torch.cuda.current_stream().wait_stream(side)
        return value

    model, batch = exactly_representable(4, 40)
    reference.assert_exact(model, loss, batch, 2e-5, parallelise=nn.Module.cuda, loss_reduction="sum")


def test_one_that_begins_to_do_so_later_is_refused_once(device):
    active = []
    made = reference.made_private(spoiled(lambda: active).to(device), sequences())
    reference.run_epoch(*made, squares)
    expected = reference.gradients_of(made[0])
    active.append(True)
    with pytest.raises(dpgrad.PrivacyError, match="changed in place during backward"):
        reference.run_epoch(*made, squares)
    reference.run_epoch(*made, squares)
    reference.assert_close(reference.gradients_of(made[0]), expected)


def test_hooks_mode_has_every_layers_gradient_when_backward_returns(device):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(40))).double()
    expected = reference.record_gradients(model, squares, sequences())
    squares(dpgrad.GradSampleModule(model.to(device)), {"x": sequences()["x"].to(device)}).backward()
    reference.assert_close({name: p.grad_sample for name, p in model.named_parameters()}, expected)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_checkpointed_blocks(device, strategy, reentrant):
    model = models.llama()
    checkpoint_activations(model, {"use_reentrant": reentrant})

    def loss(model, batch):
        return models.own_loss(model, {name: values.to(model.device) for name, values in batch.items()})

    reference.assert_exact(
        model, loss, models.tokens(), parallelise=lambda m: m.to(device), strategy=strategy
    )

"""Fallbacks, precision, compilation, clipping after the noise and refusals, on several ranks."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import dpgrad
from dpgrad.cli.finetune.models import checkpoint_activations
from dpgrad.forms import head
from tests.support import layouts, models, reference
from tests.support.compiling import compile_blocks, with_fused_norms
from tests.support.ranks import run_on_ranks
from tests.support.tiny import sequences, squares


def check_other_models():
    cases = [
        (models.mixtral(), models.tokens()),
        (models.t5(), models.tokens()),
        (models.gpt2(), models.tokens()),
        (models.vision(), models.images()),
        (models.vision("beit", drop_path_rate=0.0, use_relative_position_bias=True), models.images()),
    ]
    for number, (model, batch) in enumerate(cases):
        print(type(model))
        reference.assert_exact(copy.deepcopy(model), models.own_loss, batch, parallelise=dpgrad.shard)
        checkpoint_activations(model, {"use_reentrant": number % 2 == 0})
        options = {"strategy": "two_pass", "max_physical_batch_size": 2}
        reference.assert_exact(model, models.own_loss, batch, parallelise=dpgrad.shard, **options)


def check_placements():
    experts = dpgrad.shard(models.mixtral()).model.layers[0].mlp.experts
    assert experts.gate_up_proj.placements == (Shard(1),)  # [4, 48, 16]
    assert experts.down_proj.placements == (Shard(2),)  # [4, 16, 24]
    odd = nn.Sequential(nn.Linear(4, 7), nn.Linear(7, 1)).double()  # One rank's shard is empty.
    reference.assert_exact(odd, squares, sequences(), parallelise=dpgrad.shard)
    assert odd[1].weight.placements == (Shard(0),)

    def by_columns(model):
        return dpgrad.shard(model, shard_placement_fn=lambda p: Shard(p.ndim - 1))

    reference.assert_exact(models.one_block(), models.own_loss, models.tokens(), parallelise=by_columns)

    def all_but_the_root(model):
        fully_shard(model[0])
        return model

    partly = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)).double()
    reference.assert_exact(partly, squares, sequences(), parallelise=all_but_the_root)


def check_samplers():
    """A norm sampler's layer is replayed at the step, when FSDP2 has freed its weights."""

    class Tilt(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(4))

        def forward(self, x):
            return x * self.weight**2

    @dpgrad.register_norm_sampler(Tilt)
    def norms(layer, activations, backprops):
        return {layer.weight: (2 * layer.weight * (activations[0] * backprops).sum(1)).norm(dim=1)}

    for options in ({}, {"strategy": "two_pass"}, {"grad_sample_mode": "hooks"}):
        model = nn.Sequential(nn.Linear(4, 4), Tilt(), nn.PReLU(), nn.Linear(4, 2)).double()
        reference.assert_exact(model, squares, sequences(), parallelise=dpgrad.shard, **options)


def check_mixed_precision():
    def in_bfloat16(model):
        return dpgrad.shard(model.float(), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16))

    for strategy in ("one_pass", "two_pass"):
        model = models.one_block()
        reference.assert_exact(
            model, models.own_loss, models.tokens(), 0.1, parallelise=in_bfloat16, strategy=strategy
        )
        gradient = model.lm_head.weight.grad.to_local()
        assert gradient.dtype == torch.float32
        assert not torch.equal(gradient, gradient.bfloat16().float())


def check_clip_grad_norm():
    """One step's gradient is clipped to ever lower bounds, in one order after another."""
    clips = list(zip((0.1, 0.01, 1e-4), (2, 1.5, torch.inf), strict=True))
    plain = models.one_block()
    reference.private_sum(plain, models.own_loss, models.tokens(), 1.0)
    expected = [nn.utils.clip_grad_norm_(plain.parameters(), *clip).item() for clip in clips]
    assert all(norm > bound for norm, (bound, _) in zip(expected, clips, strict=True))
    for parallelise in (layouts.ddp, layouts.nested, layouts.sequence, layouts.tensor):
        model, optimizer, loader = reference.made_private(parallelise(models.one_block()), models.tokens())
        norms = []
        optimizer.attach_step_hook(
            lambda o, norms=norms: norms.extend(dpgrad.clip_grad_norm_(o.params, *clip) for clip in clips)
        )
        reference.run_epoch(model, optimizer, loader, models.own_loss)
        assert norms == pytest.approx(expected, rel=1e-6)
        reference.assert_close(reference.gradients_of(model), reference.gradients_of(plain))


def check_refusals():
    with pytest.raises(dpgrad.PrivacyError, match="FSDP1"):
        dpgrad.GradSampleModule(FullyShardedDataParallel(nn.Linear(4, 4), device_id=torch.device("cpu")))
    for name, layout in [("pp", "pipeline parallelism"), ("cp", "context parallelism")]:
        with pytest.raises(dpgrad.PrivacyError, match=layout):
            dpgrad.GradSampleModule(
                fully_shard(nn.Linear(4, 4), mesh=layouts.mesh(2, 1, names=(name, layout))[layout])
            )
    with pytest.raises(dpgrad.PrivacyError, match="after it was made private"):
        layouts.ddp(dpgrad.GradSampleModule(nn.Linear(4, 4)))(torch.ones(2, 4))
    with pytest.raises(dpgrad.PrivacyError, match="after it was made private"):
        fully_shard(dpgrad.GradSampleModule(nn.Linear(4, 4)))(torch.ones(2, 4))
    split = nn.Sequential(nn.Linear(4, 4), nn.RMSNorm(2), nn.Linear(4, 2)).double()
    parallelize_module(split, layouts.everyone(), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    with pytest.raises(dpgrad.PrivacyError, match="`1.weight` gets a different gradient"):
        reference.private_sum(split, squares, sequences(), 1.0)


def check_pipeline_and_context():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
    from torch.distributed.tensor.experimental import context_parallel

    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    stage = PipelineStage(dpgrad.GradSampleModule(nn.Linear(4, 4)), 0, 1, torch.device("cpu"), group=alone)
    with pytest.raises(Exception, match="pipeline parallelism|failed to run forward") as caught:
        ScheduleGPipe(stage, 1, nn.MSELoss()).step(torch.ones(2, 4), target=torch.ones(2, 4))
    assert "pipeline parallelism" in f"{caught.value} {caught.value.__cause__}"
    model, rows = dpgrad.GradSampleModule(nn.Linear(4, 4)), torch.ones(2, 4, 4)
    with pytest.raises(dpgrad.PrivacyError, match="context parallelism"):  # noqa: SIM117
        with context_parallel(layouts.everyone(), buffers=[rows], buffer_seq_dims=[1]):
            model(rows)


def check_all(*names):
    for name in names:
        print(name)
        globals()[f"check_{name}"]()


@pytest.mark.parametrize(
    "names",
    [
        ("other_models",),
        ("placements", "samplers", "mixed_precision", "clip_grad_norm"),
        ("refusals", "pipeline_and_context"),
    ],
    ids="+".join,
)
def test_two_ranks(names):
    run_on_ranks(check_all, 2, *names)


def check_compiled(*names):
    for number, name in enumerate(names):
        counters = []

        def parallelise(model, name=name, counters=counters):
            counters.append(compile_blocks(model))
            return layouts.ALL[name](model)

        model = models.llama(use_cache=False)
        model = with_fused_norms(model) if number % 2 == 0 else model
        options = {"max_physical_batch_size": 2, "pad_batches": True, "epochs": 2}
        reference.assert_exact(
            model, models.own_loss, models.tokens(5, 8), parallelise=parallelise, **options
        )
        assert counters[0].frame_count == 1, name


def test_compiled_blocks_in_one_dimension():
    run_on_ranks(check_compiled, 2, "by_block", "ddp", "sequence")


def test_compiled_blocks_in_two_dimensions():
    run_on_ranks(check_compiled, 4, "two_dimensional")


def check_a_head_without_logits():
    """Tensor parallelism takes the usual way."""
    cases = [
        ("by_block", True, "one_pass"),
        ("by_layer", False, "two_pass"),
        ("ddp", True, "one_pass"),
        ("tensor", True, "one_pass"),
    ]
    for name, tied, strategy in cases:
        print(name)
        model, batch = models.one_block(tied, vocab_size=200), models.tokens(3)
        gradients = reference.record_gradients(model, models.own_loss, batch)
        private, optimizer, _ = reference.made_private(layouts.ALL[name](model), batch, strategy=strategy)
        with (
            mock.patch.multiple(head, _CHUNK_ON_CPU=64, _KEPT=0),
            mock.patch.object(head, "_deltas", wraps=head._deltas) as spy,
        ):
            list(optimizer.updates(dpgrad.lm_loss))
        found = {key: 3 * gradient for key, gradient in reference.gradients_of(private).items()}
        reference.assert_close(
            found, reference.clipped_sum(gradients, 1.0), 1e-5
        )  # The reference's loss is in float32.
        assert spy.called == (name != "tensor")


def check_a_loss_that_one_rank_has_tried():
    for model in (models.one_block(), models.causal("cohere", num_hidden_layers=1)):
        with torch.no_grad():
            dpgrad.lm_loss(model, models.tokens()) if torch.distributed.get_rank() else None
        _, optimizer, _ = reference.made_private(layouts.ddp(model), models.tokens(4))
        assert len(list(optimizer.updates(dpgrad.lm_loss))) == 1


def check_heads():
    check_a_head_without_logits()
    check_a_loss_that_one_rank_has_tried()


def test_a_head_without_logits():
    run_on_ranks(check_heads, 2, timeout=120)

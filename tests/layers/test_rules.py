"""Every rule, over its options, against the one-record loop."""

import re
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import dpgrad
from dpgrad.layers import rule_for
from tests.support import models, reference
from tests.support.tiny import Net, squares

sizes, flags = st.integers(1, 5), st.booleans()
leading = st.lists(st.integers(1, 4), max_size=3)
frozen = st.sampled_from([None, "weight", "bias"])


def assert_rule(layer, *inputs, freeze=None):
    """`norm_grad_sample`, `grad_sample` and the clipped sum all agree with the loop, without the fallback."""
    layer = models.shaken(layer)
    if len(list(layer.parameters())) > 1 and freeze:
        getattr(layer, freeze).requires_grad_(False)
    inputs = [x.double() if x.is_floating_point() else x for x in inputs]
    backprops = torch.randn_like(layer(*inputs))
    batch = {f"x{place}": x for place, x in enumerate([backprops, *inputs])}

    def loss(model, batch):
        weights, *inputs = batch.values()
        return (model(*inputs) * weights).sum()

    expected = reference.record_gradients(layer, loss, batch)
    norms = dpgrad.norm_grad_sample(layer, inputs, backprops)
    for name, gradients in expected.items():
        assert torch.allclose(
            norms[layer.get_parameter(name)], reference.norms_of({name: gradients}), atol=1e-7
        )
    lengths = reference.norms_of(expected)
    clipped = reference.clipped_sum(expected, lengths.median().item())
    if lengths.min() < 1e-6 or nn.utils.get_total_norm(clipped.values()) < 1e-6:  # A scalar's may cancel.
        return
    private = dpgrad.GradSampleModule(layer, loss_reduction="sum")
    loss(private, batch).backward()
    assert all("fallback" not in method for _, _, method in private._tracker.plans.methods())
    reference.assert_close({name: layer.get_parameter(name).grad_sample for name in expected}, expected)
    reference.assert_exact(private.to_standard_module(), loss, batch, loss_reduction="sum")


@given(sizes, leading, st.integers(1, 24), st.integers(1, 24), flags, frozen)
def test_linear(records, between, before, after, bias, freeze):
    assert_rule(nn.Linear(before, after, bias), torch.randn(records, *between, before), freeze=freeze)


@given(sizes, leading, st.integers(1, 24), st.integers(1, 24), frozen)
def test_transposed_linear(records, between, before, after, freeze):
    layer = transformers.pytorch_utils.Conv1D(after, before)
    assert_rule(layer, torch.randn(records, *between, before), freeze=freeze)


def test_linear_on_a_sequence_longer_than_a_tile():
    assert_rule(nn.Linear(1200, 1100, bias=False), torch.randn(2, 530, 1200))


@given(sizes, leading, st.integers(2, 30), st.sampled_from([None, 0, 1, -1]), flags)
def test_embedding(records, between, rows, padding, sparse):
    assert_rule(nn.Embedding(rows, 3, padding, sparse=sparse), torch.randint(rows, (records, *between)))


@given(sizes, sizes, st.sampled_from(["sum", "mean", "max"]), st.sampled_from([None, 0]))
def test_embedding_bag(records, length, mode, padding):
    assert_rule(nn.EmbeddingBag(4, 3, mode=mode, padding_idx=padding), torch.randint(4, (records, length)))


@given(
    st.lists(st.integers(0, 4), min_size=1, max_size=5), st.sampled_from(["sum", "mean", "max"]), flags, flags
)
def test_embedding_bag_with_offsets(lengths, mode, weighted, with_end):
    lengths = torch.tensor([2, *lengths])
    layer = nn.EmbeddingBag(4, 3, mode=mode, include_last_offset=with_end).double()
    batch = {
        "ids": torch.randint(4, (len(lengths), 4)),
        "lengths": lengths,
        "weights": torch.rand(len(lengths), 4).double(),
    }

    def loss(model, batch):
        present = torch.arange(4) < batch["lengths"][:, None]
        offsets = torch.cat([torch.zeros(1).long(), batch["lengths"].cumsum(0)])
        weights = batch["weights"][present] if weighted and mode == "sum" else None
        return (
            (model(batch["ids"][present], offsets if with_end else offsets[:-1], weights) - 1).square().mean()
        )

    expected = reference.clipped_sum(reference.record_gradients(layer, loss, batch), 0.5)
    model = Net(lambda s, *inputs: s.bag(*inputs), bag=layer)
    reference.assert_close({"weight": reference.private_sum(model, loss, batch, 0.5)["bag.weight"]}, expected)


@given(sizes, leading, st.lists(st.integers(3, 5), min_size=1, max_size=2), flags, frozen)
def test_layer_norm(records, between, shape, bias, freeze):
    assert_rule(nn.LayerNorm(shape, bias=bias), torch.randn(records, *between, *shape), freeze=freeze)


@given(sizes, leading, st.lists(sizes, min_size=1, max_size=2), st.sampled_from([None, 1e-6, 0.1]))
def test_rms_norm(records, between, shape, eps):
    assert_rule(nn.RMSNorm(shape, eps), torch.randn(records, *between, *shape))


@given(sizes, st.integers(1, 3), st.integers(2, 3), leading, frozen)
def test_group_norm(records, groups, each, space, freeze):
    assert_rule(
        nn.GroupNorm(groups, groups * each), torch.randn(records, groups * each, *space), freeze=freeze
    )


@given(sizes, st.integers(1, 3), sizes, frozen)
def test_instance_norm(records, dims, channels, freeze):
    layer = getattr(nn, f"InstanceNorm{dims}d")(channels, affine=True)
    assert_rule(layer, torch.randn(records, channels, *[3] * dims), freeze=freeze)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("dims", [1, 2, 3])
@given(data=st.data(), groups=st.integers(1, 3), width=st.sampled_from([1, 2, 24]), bias=flags, freeze=frozen)
def test_convolution(dims, data, groups, width, bias, freeze):
    def each(low, high):
        return st.tuples(*[st.integers(low, high)] * dims)

    padding = data.draw(st.one_of(st.sampled_from(["same", "valid"]), each(0, 2)))
    layer = getattr(nn, f"Conv{dims}d")(
        groups * width,
        groups * (width + 1),
        data.draw(each(1, 3)),
        stride=1 if padding == "same" else data.draw(each(1, 3)),
        padding=padding,
        dilation=data.draw(each(1, 2)),
        groups=groups,
        bias=bias,
        padding_mode=data.draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"])),
    )
    assert_rule(
        layer,
        torch.randn(data.draw(st.integers(1, 3)), groups * width, *data.draw(each(5, 6))),
        freeze=freeze,
    )


def rms_norm_classes():
    """Each class in transformers that is named RMSNorm, built from its source without its model's imports."""
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        for found in re.finditer(
            r"^class (\w+(?:RMSNorm|T5LayerNorm))\(nn.Module\):\n(?:(?:    .*)?\n)+", path.read_text(), re.M
        ):
            scope = {"torch": torch, "nn": nn, "F": nn.functional}
            exec("from __future__ import annotations\n" + found[0], scope)
            yield scope[found[1]]


def test_the_rms_norm_family_takes_the_rule():
    recognised, others = [], []
    for cls in rms_norm_classes():
        try:
            layer = cls(6)
            layer(torch.randn(2, 6))
        except (AttributeError, TypeError, NameError, ValueError, RuntimeError, IndexError):
            continue  # It is built from a config, or takes other inputs.
        if [name for name, _ in layer.named_parameters()] == ["weight"]:
            (others if rule_for(layer) is None else recognised).append(layer)
    assert len(recognised) > 150
    assert len(others) <= 3  # These have another formula, such as scaling before they normalise.
    for layer in others:
        reference.assert_exact(models.shaken(layer), squares, {"x": torch.randn(3, 2, 6).double()})
    for layer in recognised[::10]:
        assert_rule(layer, torch.randn(3, 2, 4, 6))

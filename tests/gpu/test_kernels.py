"""Each kernel, and the torch path beside it, equals float64 on ragged sizes."""

import itertools
from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dpgrad import kernels
from dpgrad.forms import DenseForm, OuterForm, Weights, measure_together, sums
from dpgrad.forms.fused import launching
from dpgrad.forms.ghost import GHOST_NORMS
from dpgrad.forms.normalised import affine_gradients
from tests.support.interpreter import gpu_path

few = settings(max_examples=8)
sizes = st.tuples(
    st.integers(1, 3), st.sampled_from([32, 64, 65, 130]), *[st.sampled_from([3, 64, 130, 272])] * 2
)


def factors(device, records, count, rows, columns):
    return [torch.randn(records, count, width).bfloat16().to(device) for width in (rows, columns)]


def dense_of(left, right):
    return left.double().mT @ right.double()


def assert_near(found, expected, tolerance=1e-5):
    assert found.shape == expected.shape
    assert (found.double() - expected).abs().max() <= tolerance * expected.abs().max()


def weighted(form, shape, weights, start=None):
    out = torch.full(shape, torch.nan, device=weights.device) if start is None else start.clone()
    form._add_to(out, Weights(weights), overwrite=start is None)
    return out


@few
@given(sizes, st.booleans())
@example((35, 32, 16, 16), False)
def test_the_weighted_sum(device, size, overwrite):
    left, right = factors(device, *size)
    weights, start = torch.rand(size[0]).to(device), torch.randn(size[2:]).to(device)
    expected = torch.tensordot(weights.double(), dense_of(left, right), 1) + (0 if overwrite else start)
    for form in (OuterForm(left, right), DenseForm(dense_of(left, right).float())):
        assert_near(weighted(form, size[2:], weights, None if overwrite else start), expected)


@pytest.mark.parametrize("dropped", [[0], [1], [2], [0, 1], [0, 1, 2], [31, 32]])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_record_of_weight_zero_adds_nothing(device, dropped, poison):
    left, right = factors(device, max(*dropped, 1) + 2, 40, 16, 32)
    weights = torch.rand(len(left)).to(device).index_fill(0, torch.tensor(dropped).to(device), 0)
    expected = torch.tensordot(weights.double(), dense_of(left, right), 1)
    left[dropped, 3], right[dropped, 5] = poison, -poison
    for form in (OuterForm(left, right), DenseForm(dense_of(left, right).float())):
        assert_near(weighted(form, (16, 32), weights), expected)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_records_of_very_different_sizes_are_all_kept(device, order):
    left, right = factors(device, 3, 40, 16, 32)
    scales = torch.tensor([1e-12, 1.0, 1e15])[list(order)].to(device)
    left = (left * scales[:, None, None]).bfloat16()
    expected = torch.tensordot((1 / scales).double(), dense_of(left, right), 1)
    assert_near(weighted(OuterForm(left, right), (16, 32), 1 / scales), expected)


@few
@given(sizes)
@example((1, 260, 8300, 16))
@example((2, 40, 16, 8300))
@example((1, 600, 16, 16))
def test_the_ghost_norm(device, size):
    left, right = factors(device, *size)
    squares, magnitudes = OuterForm(left, right)._measures()
    assert_near(squares, dense_of(left, right).square().sum((1, 2)), 2e-5)
    assert (magnitudes >= squares.sqrt()).all()


@few
@given(sizes)
def test_a_dense_gradient_and_its_norm(device, size):
    left, right = factors(device, *size)
    form = OuterForm(left, right)._built()
    assert_near(form.dense(), dense_of(left, right))
    assert_near(form.squared_norms(), dense_of(left, right).square().sum((1, 2)))


@pytest.mark.parametrize("multiprocessors", [1, 12])
def test_the_larger_tiles(multiprocessors):
    with (
        gpu_path() as device,
        mock.patch(
            "dpgrad.forms.fused.outer_sums.card_of",
            lambda d: launching.card_of(d)._replace(multiprocessors=multiprocessors),
        ),
    ):
        left, right = factors(device, 2, 70, 330, 272)
        weights = torch.rand(2).to(device)
        expected = torch.tensordot(weights.double(), dense_of(left, right), 1)
        assert_near(weighted(OuterForm(left, right), (330, 272), weights), expected)
        assert_near(OuterForm(left[:1], right[:1]).dense(), dense_of(left, right)[:1])


@pytest.mark.parametrize("view", ["slice", "offset", "transposed", "expanded"])
def test_factors_that_are_views(device, view):
    whole, right = factors(device, 2, 48, 96, 32)
    left = {
        "slice": whole[:, :, 32:80],
        "offset": whole[:, :, 3:51],
        "transposed": whole[:, :, :48].mT,
        "expanded": whole[:1, :1, :48].expand(2, 48, 48),
    }[view]
    form, dense, weights = OuterForm(left, right), dense_of(left, right), torch.rand(2).to(device)
    assert_near(form.squared_norms(), dense.square().sum((1, 2)))
    assert_near(form.dense(), dense)
    assert_near(weighted(form, (48, 32), weights), torch.tensordot(weights.double(), dense, 1))


def test_equal_layers_are_measured_in_one_launch_and_a_nan_stays_in_its_record():
    with gpu_path() as device, mock.patch.object(GHOST_NORMS, "attempt", wraps=GHOST_NORMS.attempt) as spy:
        pairs = [factors(device, 2, 40, rows, 32) for rows in (16, 48, 16, 16, 48)]
        pairs[2][0][1, 7, 3] = torch.nan
        forms = [OuterForm(*pair) for pair in pairs]
        groups = measure_together(dict(enumerate(forms)))
    assert spy.call_count == 2
    rows = {key: row for group in groups for key, row in zip(group.keys, group.squares_LB, strict=True)}
    found = torch.stack([rows[key] for key in range(5)])
    expected = torch.stack([dense_of(*pair).square().sum((1, 2)) for pair in pairs])
    assert torch.equal(found.isnan(), expected.isnan())
    assert_near(found.nan_to_num(), expected.nan_to_num())


@few
@given(
    st.tuples(st.integers(1, 3), st.sampled_from([1, 7, 70]), st.sampled_from([3, 64, 200, 4100])),
    st.booleans(),
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.sampled_from([0.0, 0.1]),
)
def test_the_norm_layers(device, size, centred, dtype, eps):
    inputs, backprops = (torch.randn(size) + 2).to(device, dtype), torch.randn(size).to(device, dtype)
    x = inputs.double() - centred * inputs.double().mean(2, keepdim=True)
    normalised = x / (x.square().mean(2, keepdim=True) + eps).sqrt()
    expected = [(normalised * backprops).sum(1), backprops.double().sum(1)][: 1 + centred]
    for pair in zip(affine_gradients([inputs], [backprops], eps, centred)[:, 0], expected, strict=True):
        assert_near(*pair)


@few
@given(
    st.integers(1, 3),
    st.sampled_from([1, 33, 70]),
    st.sampled_from([1, 8, 20, 64]),
    st.booleans(),
    st.booleans(),
)
def test_the_gradients_of_adapters(layers, count, rank, transposed, half):
    with gpu_path() as device:
        pairs = [factors(device, 2, count, rank, 130)[:: -1 if transposed else 1] for _ in range(layers)]
        lefts, rights = ([f if half else f.float() for f in side] for side in zip(*pairs, strict=True))
        assert_near(sums.built_thin(lefts, rights), torch.stack([dense_of(*pair) for pair in pairs]))


@pytest.mark.parametrize("kernel", kernels.KERNELS, ids=lambda kernel: kernel.name)
def test_each_kernel_passes_its_trial(kernel):
    with gpu_path() as device:
        assert kernel.agrees_on(kernel.awkward, device)

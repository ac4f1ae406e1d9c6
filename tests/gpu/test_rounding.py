"""The rounding allowance bounds records built against it, and leaves ordinary ones alone."""

import contextlib
from unittest import mock

import pytest
import torch
from torch import nn

from dpgrad.forms import OuterForm, RowsForm, Term, Weights, add_together, head, measure, merge
from dpgrad.forms.products import ROUNDING
from dpgrad.mechanism.clipping import safe_norms
from tests.support import reference
from tests.support.interpreter import DEVICE, gpu_path

PATHS = ["kernels", "torch", "float32", "cpu"]


@contextlib.contextmanager
def on(path):
    """A function that brings factors to the path's device and type."""
    if path == "cpu":
        yield lambda tensor: tensor.float()
        return
    with gpu_path(use_kernels=path == "kernels", truncating=True) as device:
        yield lambda tensor: tensor.to(device, torch.float32 if path == "float32" else torch.bfloat16)


def cancelling(kind, width):
    """Three backprops whose sum is nothing or little, exactly so in bfloat16."""
    if kind == "even":
        g, h = torch.randint(-127, 128, (2, width)) / 128
        return torch.stack([g, h, -g - h])
    # What is left is the first one's small values, and each of their squares is too small to be added to 1.
    backprops = torch.zeros(3, width)
    backprops[0], backprops[:2, 0] = 1.375 * 2**-13, torch.tensor([1, -1])
    return backprops


def nearly_equal(count, gap):
    inputs = torch.zeros(count, 16)
    inputs[:, 0], inputs[0, 1] = 1, gap
    return inputs


def padded(factor):
    """As one record, long enough for the kernels."""
    return torch.cat([factor, factor.new_zeros(32 - len(factor), factor.shape[1])])[None]


def clipping_norm(forms):
    squares, magnitudes = measure(merge(forms))
    return safe_norms(squares, magnitudes.square())


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("kind", ["even", "spiked"])
@pytest.mark.parametrize("width", [2048, 8192, 14336, 128256])
def test_a_record_whose_terms_cancel_stays_within_the_bound(path, kind, width):
    backprops = padded(cancelling(kind, width))
    for gap in (2**-10, 2**-7, 2**-5) if width < 100_000 else (2**-7,):
        with on(path) as placed:
            left, right = placed(backprops), placed(padded(nearly_equal(3, gap)))
            true = (left.double().mT @ right.double()).norm()
            form = OuterForm(left, right) if gap != 2**-5 else OuterForm(right, left)
            squares, magnitudes = form._measures()
            assert (squares - true**2).abs() <= ROUNDING * 2**-23 * magnitudes**2
            assert true <= 1.005 * clipping_norm([form])


@pytest.mark.parametrize("path", PATHS)
def test_the_released_sum_of_such_a_record_stays_within_the_bound(path):
    with on(path) as placed:
        form = OuterForm(placed(padded(cancelling("even", 8192))), placed(padded(nearly_equal(3, 2**-8))))
        out = torch.empty(8192, 16, device=form._left.device)
        form._add_to(out, Weights(1 / clipping_norm([form])), overwrite=True)
    assert 0.01 < out.norm() <= 1


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("tied", [False, True])
@mock.patch.multiple(head, _CHUNK=64 * 32, _CHUNK_ON_CPU=64 * 32, _KEPT=0)
def test_a_heads_record_whose_terms_cancel_is_released_within_the_bound(path, tied):
    """Its positions have nearly one hidden state and opposite signs, and a tied row takes the rest away."""
    hidden = (4 * torch.randn(64)).bfloat16().float().repeat(1, 32, 1)
    hidden[0, 0, 0] *= 1 + 2**-6
    weight, targets, scales = torch.randn(200, 64) / 32, torch.full((1, 32), 70), torch.ones(1, 32)
    scales[0, ::2] = -1
    with on(path) as placed:
        hidden, weight = placed(hidden), placed(weight)
        targets, scales = targets.to(hidden.device), scales.to(hidden.device)
        log_sums = (hidden.float() @ weight.float().T).logsumexp(2)
        forms = [head.head_form(hidden, weight, targets, log_sums, scales)]
        assert type(forms[0]) is head.HeadForm
        if tied:
            forms.insert(0, RowsForm(targets[:, :1], -forms[0].dense()[:, 70:71], 200))
        weights, out = Weights(1 / clipping_norm(forms)), torch.zeros(200, 64, device=hidden.device)
        for form in forms:
            add_together([Term(form, out, weights, False)])
    assert 1e-3 < out.norm() <= 1


def one_by_one(first, second):
    """A float32 product that adds its terms in order, as a GPU's does. A CPU's keeps several sums."""
    terms = (first.float()[..., None] * second.float()[:, None]).cpu().numpy()
    return torch.from_numpy(terms.cumsum(2)[:, :, -1]).to(first.device)


@pytest.mark.parametrize("path", PATHS)
def test_tied_weights_that_cancel_stay_within_the_bound(path, monkeypatch):
    monkeypatch.setattr("dpgrad.forms.rows.product", one_by_one)
    inputs, values = torch.full((2, 1, 8192), 1.25 * 2**-13)
    inputs[0, 0], values[0, 0] = 1, -1
    with on(path) as placed:
        left, right = placed(padded(torch.eye(16)[:1])), placed(padded(inputs))
        rows = RowsForm(torch.zeros(1, 1, dtype=torch.long, device=left.device), placed(values[None]), 16)
        true = (left.double().mT @ right.double() + rows.dense()).norm()
        assert true <= 1.005 * clipping_norm([rows, OuterForm(left, right)])


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("count", "rows", "columns"), [(512, 8192, 2048), (2048, 1024, 512), (128, 128256, 2048)]
)
def test_an_ordinary_records_allowance_is_below_a_hundredth_of_its_squared_norm(path, count, rows, columns):
    """The allowance follows from the sizes, so the slow emulation of each product is not needed."""
    backprops, inputs = torch.randn(1, count, rows), torch.randn(1, count, columns)
    with on(path) if path == "cpu" else gpu_path(use_kernels=path == "kernels"):
        device, dtype = "cpu" if path == "cpu" else DEVICE, torch.bfloat16 if path in PATHS[:2] else None
        if path == "kernels" and DEVICE.type == "cpu":  # The interpreter takes a second for ten tiles.
            backprops, inputs = (
                backprops[:, : 1024 if rows < 2000 else 256],
                inputs[:, : 1024 if rows < 2000 else 256],
            )
        form = OuterForm(backprops.to(device, dtype), inputs.to(device, dtype))
        assert 1 <= clipping_norm([form]).square() / form.squared_norms() <= 1.01


@pytest.mark.parametrize("strategy", ["one_pass", "two_pass"])
def test_the_form_that_was_measured_is_the_one_released(device, strategy):
    """Equal tokens whose backprops cancel. The dense norm is tiny, and a factored sum would not be."""
    torch.manual_seed(1)
    half = torch.randn(1, 24, 8).bfloat16().float()
    batch = {"x": 1e4 * torch.randn(1, 1, 8).expand(1, 48, 8), "g": 1e3 * torch.cat([half, -half], 1)}
    batch["g"][0, 0, 0] *= 1.01

    def loss(model, rows):
        with torch.autocast(device.type, torch.bfloat16):
            return (model(rows["x"].to(device)).float() * rows["g"].to(device)).sum()

    found = reference.private_sum(nn.Linear(8, 8, bias=False).to(device), loss, batch, 1.0, strategy=strategy)
    assert found["weight"].norm().item() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("count", [1, 33])
def test_a_factor_whose_squares_underflow_beside_a_huge_one(path, count):
    with on(path) as placed:
        pair = placed(torch.full((1, count, 256), 1e-23)), placed(torch.full((1, count, 16), 1e18))
        true = (pair[0].double().mT @ pair[1].double()).norm()
        assert all(
            true <= 1.005 * clipping_norm([OuterForm(*pair[::order])]) < torch.inf for order in (1, -1)
        )

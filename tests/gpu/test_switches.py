"""The user's precision settings neither reach the norms nor are changed by a step."""

import itertools
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch import nn

from dpgrad.forms import full_precision
from tests.support import reference
from tests.support.interpreter import DEVICE
from tests.support.ranks import ROOT
from tests.support.tiny import Net, sequences, squares

LEVELS = (
    torch.backends,
    torch.backends.cudnn,
    torch.backends.cuda.matmul,
)  # Each inherits from the one before.


@pytest.fixture(autouse=True)
def _defaults_restored():
    yield
    for level in LEVELS:
        level.fp32_precision = "none"


@pytest.mark.parametrize("settings", list(itertools.product(["none", "tf32"], repeat=3)))
def test_tf32_is_off_inside_and_each_setting_is_left_as_it_was(settings):
    def after_the_user_turns_it_off(context):
        for level, setting in zip(LEVELS, settings, strict=True):
            level.fp32_precision = setting
        context()
        seen = [[level.fp32_precision for level in LEVELS]]
        for level in LEVELS:
            level.fp32_precision = "ieee"
            seen.append([level.fp32_precision for level in LEVELS])
        return seen

    def step():
        with full_precision(torch.device("cuda")):
            assert torch.backends.cuda.matmul.fp32_precision in ("none", "ieee")

    assert after_the_user_turns_it_off(step) == after_the_user_turns_it_off(lambda: None)


def test_a_recurrent_layer_after_tf32_was_set():
    torch.backends.fp32_precision = torch.backends.cudnn.fp32_precision = "ieee"
    model = Net(
        lambda s, x: s.lstm(x.to(s.lstm.weight_ih_l0.device))[0], lstm=nn.LSTM(4, 3, batch_first=True)
    )
    with mock.patch("dpgrad.grad_sample.taps.per_record.torch.cuda.is_available", return_value=True):
        reference.assert_exact(model.double(), squares, sequences(), parallelise=lambda m: m.to(DEVICE))
    assert torch.backends.cudnn.enabled
    assert torch.backends.cudnn.fp32_precision == "ieee"


WITH_TF32 = """
import torch
from dpgrad import norm_grad_sample

{setting}
layer, x, g = torch.nn.Linear(512, 512).cuda(), *torch.randn(2, 4, 8, 512, device="cuda")
found, expected = norm_grad_sample(layer, [x], g)[layer.weight], (g.double().mT @ x.double()).norm(dim=(1, 2))
assert ((found - expected).abs() / expected).max() < 1e-6
assert (x[0] @ layer.weight - x[0].double() @ layer.weight.double()).abs().max() > 1e-4
"""


@pytest.mark.cuda
@pytest.mark.parametrize(
    "setting", ["torch.set_float32_matmul_precision('high')", "torch.backends.fp32_precision = 'tf32'"]
)
def test_norms_are_float32_while_the_model_keeps_tf32(setting):
    command = [sys.executable, "-c", WITH_TF32.format(setting=setting)]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-4000:]

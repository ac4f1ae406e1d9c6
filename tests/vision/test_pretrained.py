"""Real image models, unmodified, with their statistics frozen."""

import runpy

import matplotlib.pyplot as plt
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from dpgrad import ModuleValidator, PrivacyError
from tests.support import reference
from tests.support.ranks import ROOT


def loss_fn(model, batch):
    return F.cross_entropy(model(batch["x"]), batch["y"])


def images():
    return {"x": torch.randn(3, 3, 32, 32).double(), "y": torch.tensor([0, 1, 2])}


def pretrained():
    return timm.create_model("resnet18.a1_in1k", pretrained=True)


def in_torchvision():
    model = torchvision.models.resnet18()
    model.load_state_dict(pretrained().state_dict())
    return model


def fused():
    """Its norms hold their activations. A few batches give them statistics."""
    model = timm.create_model("test_efficientnet", num_classes=3)
    with torch.no_grad():
        for _ in range(30):
            model(torch.randn(8, 3, 32, 32))
    assert isinstance(model.bn1, timm.layers.BatchNormAct2d)
    return model


@pytest.mark.parametrize(("make", "scales"), [(pretrained, True), (in_torchvision, False), (fused, True)])
def test_it_equals_the_reference(make, scales):
    model = make().double().eval()
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.requires_grad_(scales)
    reference.assert_exact(model, loss_fn, images())


def test_fused_norms_are_frozen_and_not_replaced():
    model = fused().double()
    with pytest.raises(PrivacyError, match="BatchNormAct2d.* would lose"):
        ModuleValidator.fix(model)
    reference.assert_exact(ModuleValidator.freeze_batch_norm(model).train(), loss_fn, images())


def test_the_tutorial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DPGRAD_TUTORIAL", "short")
    plt.switch_backend("agg")
    monkeypatch.setattr(plt, "show", lambda: plt.gcf().canvas.draw())
    names = runpy.run_path(str(ROOT / "tutorials/8_pretrained_image_model.py"))
    assert names["accuracies"]["frozen statistics"][-1] > 0.5 and names["accuracies"]["GroupNorm"]
    assert "bn1.running_mean" in torch.load("out/pretrained-images/weights.pt")

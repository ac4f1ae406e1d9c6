"""Runs each tutorial in its short form, and checks what it says that it shows."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
import torch

from dpgrad.layers.registry import BY_USERS

ROOT = Path(__file__).parents[1]


def tutorial(number):
    (path,) = ROOT.glob(f"tutorials/{number}_*.py")
    return path


def show():
    assert all(axes.get_title() for axes in plt.gcf().axes)
    plt.gcf().canvas.draw()


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DPGRAD_TUTORIAL", "short")
    plt.switch_backend("agg")
    monkeypatch.setattr(plt, "show", show)
    registered = set(BY_USERS)
    yield lambda number: runpy.run_path(str(tutorial(number)), run_name="__main__")
    plt.close("all")
    for cls in set(BY_USERS) - registered:
        del BY_USERS[cls]


def test_per_sample_gradients(run):
    names = run(1)
    assert names["first_norms"].shape == names["last_norms"].shape == (512,)
    assert names["first_norms"].median() > 0


def test_your_own_layer(run):
    names = run(2)
    assert names["accuracy"] > 0.75
    assert 2.9 < names["engine"].get_epsilon(1e-5) <= 3


def test_accounting(run):
    names = run(3)
    assert names["final_noise"] > names["noise"]
    assert 2.9 < names["total"].get_epsilon(names["DELTA"]) <= 3
    assert 0.01 < names["found"] < 0.2
    assert names["error_ratio"](1, 16) < 0.6 < min(names["ratios"])
    assert names["bounds"][-1] > 1


def test_fine_tune_a_llama(tmp_path):
    """In a process of its own, because it starts a process group."""
    environment = os.environ | {
        "DPGRAD_TUTORIAL": "short",
        "PYTHONPATH": str(ROOT),
        "HF_HUB_OFFLINE": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    result = subprocess.run(
        [sys.executable, tutorial(4)], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "out/llama-full/model.safetensors").is_file()
    assert (tmp_path / "out/llama-lora/adapter_model.safetensors").is_file()
    for folder in ("llama-full", "llama-lora"):
        assert 7.9 < json.loads((tmp_path / "out" / folder / "privacy.json").read_text())["epsilon"] <= 8


def test_a_private_chat_model(run, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    names = run(7)
    assert names["synthetic"] and names["synthetic"][0]["messages"][-1]["role"] == "assistant"
    assert 7.9 < names["report"]["epsilon"] <= 8 and names["report"]["unit_enforced_by"] == "user_ids"
    assert Path("out/chat/model/adapter_model.safetensors").is_file()


def test_protect_people(run):
    names = run(6)
    assert names["patient_accuracy"] > 0.7 and names["report"]["unit_enforced_by"] == "user_ids"
    assert names["epsilons"][0] <= 3 < names["typical"] < names["epsilons"][-1]


def test_image_classifier(run):
    names = run(5)
    assert names["accuracies"][-1] > 0.5
    assert 2.9 < names["epsilons"][-1] <= 3
    assert "0.weight" in torch.load("out/image-classifier/weights.pt")

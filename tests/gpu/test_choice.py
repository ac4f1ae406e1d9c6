"""No kernel is trusted unseen."""

import contextlib
import time
import warnings
from unittest import mock

import pytest
import torch
from torch import nn

import dpgrad
from dpgrad import kernels
from dpgrad.forms.ghost import GHOST_NORMS
from tests.support.interpreter import DEVICE, gpu_path

VALUES = torch.ones(3, device=DEVICE)


@pytest.fixture(autouse=True)
def _untried(monkeypatch):
    """As on a GPU that has not been used yet."""
    monkeypatch.setattr(kernels, "KERNELS", [])
    monkeypatch.delenv(kernels.SWITCH, raising=False)
    if DEVICE.type == "cpu":
        monkeypatch.setattr(kernels, "on_gpu", lambda tensor: True)
        monkeypatch.setattr(kernels, "_is_nvidia", lambda device: True)
        monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())


def doubling(by_triton, *, seconds=(1.0, 2.0)):
    class Doubling(kernels.Kernel):
        def seconds(self, arguments, device):
            return seconds

    Doubling.by_triton = staticmethod(by_triton)
    return Doubling(
        "doubling", "", lambda x: 2 * x, lambda random: (random(64),), lambda random: [(random(5),)]
    )


def broken(values):
    raise RuntimeError("at line 3:\nFailed to find C compiler")


def test_one_that_agrees_and_is_faster_is_kept_after_one_trial():
    by_triton = mock.Mock(side_effect=lambda x: x + x)
    kernel = doubling(by_triton)
    assert [kernel.attempt(VALUES, VALUES).tolist() for _ in range(3)] == [[2, 2, 2]] * 3
    assert by_triton.call_count == 2 + 3
    assert kernels.paths(DEVICE) == [("doubling", "Triton: the kernel is 2.00 times as fast")]


def test_a_slower_one_is_dropped_without_a_warning():
    with warnings.catch_warnings(action="error"):
        assert doubling(lambda x: x + x, seconds=(2.0, 1.0)).attempt(VALUES, VALUES) is None


def test_each_path_is_timed_as_itself(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    kernel = doubling(lambda x: clock.__setitem__(0, clock[0] + 3))
    assert kernels.Kernel.seconds(kernel, (VALUES,), DEVICE) == (3, 0)


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: 2.1 * x,
        lambda x: x * torch.nan,
        lambda x: 2 * x if len(x) == 64 else 3 * x,
        lambda x: 2 * x if len(x) == 5 else 3 * x,
        lambda x: (2 * x)[None],
    ],
)
def test_one_that_disagrees_is_dropped(wrong):
    with pytest.warns(UserWarning, match="disagrees with the torch path"):
        assert doubling(wrong).attempt(VALUES, VALUES) is None


def test_failures_to_compile_give_one_warning():
    with pytest.warns(UserWarning, match="Failed to find C compiler.*DPGRAD_KERNELS=0") as caught:
        assert [doubling(broken).attempt(VALUES, VALUES) for _ in range(3)] == [None] * 3
    assert len(caught) == 1


def test_a_later_failure_to_compile_falls_back_too():
    kernel = doubling(lambda x: broken(x) if len(x) == 3 else 2 * x)
    assert kernel.serves(VALUES)
    with pytest.warns(UserWarning, match="C compiler"):
        assert kernel.attempt(VALUES, VALUES) is None
    assert not kernel.serves(VALUES)


def test_one_that_measures_and_releases_is_never_replaced_in_between():
    kernel = doubling(lambda x: broken(x) if len(x) == 3 else 2 * x)
    kernel.repeats = True
    with pytest.raises(dpgrad.PrivacyError, match="C compiler.*DPGRAD_KERNELS=0"):
        kernel.attempt(VALUES, VALUES)
    assert kernel.attempt(VALUES, VALUES[:2]).tolist() == [2, 2]


def test_the_switch(monkeypatch):
    by_triton = mock.Mock()
    monkeypatch.setenv("DPGRAD_KERNELS", "0")
    assert doubling(by_triton).attempt(VALUES, VALUES) is None
    assert not by_triton.called
    monkeypatch.setenv("DPGRAD_KERNELS", "off")
    with pytest.raises(ValueError, match="DPGRAD_KERNELS is 'off'. Set it to 0"):
        doubling(by_triton).attempt(VALUES, VALUES)


def test_a_trial_leaves_the_global_seed_alone():
    states = torch.get_rng_state()
    assert doubling(lambda x: x + x).serves(VALUES)
    assert torch.equal(torch.get_rng_state(), states)


def test_check_shows_the_paths(capsys):
    doubling(lambda x: x + x), doubling(lambda x: x + x, seconds=(2.0, 1.0))
    batch = torch.randn(3, 2, device=DEVICE), torch.randn(3, 1, device=DEVICE)
    assert dpgrad.check(nn.Linear(2, 1).to(DEVICE), nn.MSELoss(), batch)
    printed = capsys.readouterr().out
    assert "by Triton: the kernel is 2.00 times" in printed
    assert "by torch: the kernel is 0.50 times" in printed


def test_the_trial_finds_tensor_cores_that_lose_more_than_is_allowed_for():
    with gpu_path(truncating=True):
        *_, arguments = GHOST_NORMS.awkward(kernels.random_on(DEVICE))
        found, expected = GHOST_NORMS.by_triton(*arguments), GHOST_NORMS.by_torch(*arguments)
        assert GHOST_NORMS.agrees(arguments, found, expected)
        # What is lost if the compiler lets the tensor cores run on, past the end of a run.
        assert not GHOST_NORMS.agrees(arguments, (found[0] * (1 - 1e-4), found[1]), expected)

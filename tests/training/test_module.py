"""GradSampleModule on its own."""

import pytest
import torch
from torch import nn

import dpgrad
from tests.support import models, reference
from tests.support.tiny import sequences, squares


def network():
    return nn.Sequential(nn.Linear(4, 3), nn.LayerNorm(3), nn.Linear(3, 2)).double()


def test_backward_leaves_each_records_gradient():
    model, batch = models.llama(), models.tokens()
    expected = reference.record_gradients(model, models.own_loss, batch)
    private = dpgrad.GradSampleModule(model)
    models.own_loss(private, batch).backward()
    reference.assert_close({name: p.grad_sample for name, p in private.named_parameters()}, expected)
    assert torch.allclose(private.per_sample_gradient_norms, reference.norms_of(expected))
    private.zero_grad()
    assert all(p.grad_sample is None for p in private.parameters())


def test_ghost_mode_leaves_only_the_norms():
    model = network()
    expected = reference.norms_of(reference.record_gradients(model, squares, sequences()))
    private = dpgrad.GradSampleModule(model, grad_sample_mode="ghost")
    with pytest.raises(dpgrad.PrivacyError, match="Call backward"):
        _ = private.per_sample_gradient_norms
    squares(private, sequences()).backward()
    assert torch.allclose(private.per_sample_gradient_norms, expected)
    assert not any(hasattr(p, "grad_sample") for p in model.parameters())


def test_the_standard_module_trains_as_before():
    model = network()
    expected = reference.record_gradients(model, squares, sequences())
    private = dpgrad.GradSampleModule(model)
    squares(private, sequences()).backward()
    squares(private.to_standard_module(), sequences()).backward()
    reference.assert_close(reference.gradients_of(model), {name: g.mean(0) for name, g in expected.items()})


def test_modes_and_types_reach_the_model():
    private = dpgrad.GradSampleModule(network())
    assert not private.eval()._module.training
    squares(private.float(), {"x": sequences()["x"].float()}).backward()
    assert private._module[0].weight.grad_sample.dtype == torch.float32


def test_an_error_in_forward_leaves_it_usable():
    private = dpgrad.GradSampleModule(network())
    squares(private, sequences()).backward()
    with pytest.raises(RuntimeError):
        private(torch.ones(2, 6, 9).double())
    squares(private, sequences(3)).backward()
    assert len(private.per_sample_gradient_norms) == 3


def test_the_first_batch_alone_is_probed():
    model, calls = network(), []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    private = dpgrad.GradSampleModule(model)
    squares(private, sequences()).backward()
    calls.clear()
    for records in (1, 2, 7):
        squares(private, sequences(records)).backward()
    assert len(calls) == 3


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match="loss_reduction"):
        dpgrad.GradSampleModule(network(), loss_reduction="none")
    with pytest.raises(TypeError):
        dpgrad.GradSampleModule(network(), ghost=True)

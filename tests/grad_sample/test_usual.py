"""The quick tap holds a layer's input outside autograd, and must behave as if it did not."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import dpgrad
from tests.support import reference
from tests.support.tiny import Net, sequences, squares


def two_layers(forward, *, bias=True):
    return Net(forward, first=nn.Linear(4, 4), second=nn.Linear(4, 3, bias=bias)).double()


@pytest.mark.parametrize("bias", [False, True])
def test_an_output_that_is_changed_in_place(bias):
    model = two_layers(lambda s, x: s.second(s.first(x)).mul_(3).relu_(), bias=bias)
    reference.assert_exact(model, squares, sequences())


@pytest.mark.parametrize("bias", [False, True])
def test_a_users_hook_on_the_output_comes_before_the_rule(bias):
    def forward(s, x):
        output = s.second(s.first(x))
        if output.requires_grad:
            output.register_hook(lambda gradient: gradient * 5)
        return output

    reference.assert_exact(two_layers(forward, bias=bias), squares, sequences())


def after_one_step(forward):
    model = dpgrad.GradSampleModule(two_layers(forward), grad_sample_mode="ghost")
    model(sequences()["x"]).sum().backward()
    return model


def test_an_input_that_is_changed_in_place_is_an_error_as_in_plain_torch():
    hidden = []
    model = after_one_step(lambda s, x: s.second(hidden.append(s.first(x)) or hidden[-1]))
    loss = model(sequences()["x"]).sum()
    hidden[-1].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_input_is_freed_with_its_form_though_the_loss_lives_on():
    inputs = []

    def forward(s, x):
        hidden = s.first(x).sin()
        inputs.append(weakref.ref(hidden.untyped_storage()))
        return s.second(hidden)

    model = after_one_step(forward)
    gc.disable()
    try:
        loss = model(sequences()["x"]).sum()
        loss.backward(retain_graph=True)
        assert inputs[-1]() is not None
        loss.backward()
        assert inputs[-1]() is None  # The layer is so small that its form is dense.
    finally:
        gc.enable()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_a_users_hook_on_the_layers_node_comes_before_the_rule():
    def forward(s, x):
        output = s.second(s.first(x).sum(1))
        if output.requires_grad:
            output.grad_fn.register_prehook(lambda gradients: (gradients[0] * 2,))
        return output

    reference.assert_exact(two_layers(forward), squares, sequences())


def test_forward_mode_differentiation_gives_no_wrong_gradient():
    model, x = after_one_step(lambda s, x: s.second(x * 2)), sequences()["x"].requires_grad_()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        model(forward_ad.make_dual(x, torch.ones_like(x)))


def test_an_input_that_is_updated_from_its_output_is_freed():
    seen = []

    def forward(s, x):
        hidden = s.first(x).sin() * 2
        hidden[..., :3] += s.second(hidden)
        seen.append(weakref.ref(hidden.untyped_storage()))
        return hidden

    model = dpgrad.GradSampleModule(two_layers(lambda s, x: s.second(s.first(x))), grad_sample_mode="ghost")
    model(sequences()["x"]).sum().backward()
    model._module.function = forward
    model(sequences()["x"])
    model(sequences()["x"])
    gc.collect()
    assert seen[-2]() is None


def test_a_layer_whose_whole_table_of_parameters_is_replaced_is_refused():
    model = after_one_step(lambda s, x: s.second(s.first(x)))
    model.second._parameters = dict(nn.Linear(4, 3).double()._parameters)
    with pytest.raises(dpgrad.PrivacyError, match="were replaced"):
        model(sequences()["x"])

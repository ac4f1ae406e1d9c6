"""A model stays exact, whoever replaces a module's `forward`, and whenever."""

import copy
import functools
import io
import types

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import dpgrad
from dpgrad.cli.finetune.models import checkpoint_activations
from tests.support import models, reference
from tests.support.tiny import Net, sequences, squares


def assert_next_step_is_exact(made, twin, loss_fn, batch, bound=0.1):
    expected = reference.clipped_sum(reference.record_gradients(twin, loss_fn, batch), bound)
    reference.run_epoch(*made, loss_fn)
    found = {name: reference.size_of(batch) * g for name, g in reference.gradients_of(made[0]).items()}
    reference.assert_close(found, expected)


@pytest.mark.parametrize("strategy", ["one_pass", "two_pass"])
def test_a_pretrained_llama_trains_on_after_an_evaluation(tmp_path, strategy):
    models.one_block().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float64).train()
    twin, batch, calls = models.one_block(), models.tokens(), []
    made = private, *_ = reference.made_private(model, batch, 0.1, strategy=strategy)
    hook = model.register_forward_pre_hook(lambda *_: calls.append(1))
    for _ in range(4):  # The next two steps repeat no check.
        assert_next_step_is_exact(made, twin, models.own_loss, batch)
    calls.clear()
    for _ in range(2):
        with torch.no_grad():
            private.eval()(**batch)
        private.train()
        assert_next_step_is_exact(made, twin, models.own_loss, batch)
    assert len(calls) == 4  # It was not probed again.
    hook.remove()
    torch.save(private, io.BytesIO())


def test_a_tap_that_is_deleted_before_a_checkpoint_recomputes():
    model, batch = models.one_block(), models.tokens()
    checkpoint_activations(model)

    def loss_then_deletion(model, batch):
        loss = models.own_loss(model, batch)
        for module in model.modules():
            vars(module).pop("forward", None)
        return loss

    reference.assert_exact(model, loss_then_deletion, batch, epochs=2)


class Layer(nn.Linear):
    pass


def network():
    torch.manual_seed(0)
    block = Net(lambda s, x: s.inner(x).tanh(), inner=Layer(4, 4))
    return Net(lambda s, x: s.last(s.block(x)), block=block, last=nn.Linear(4, 2)).double()


def deleted(module):
    vars(module).pop("forward", None)


def rebound(module):
    module.forward = types.MethodType(type(module).forward, module)


def rewritten(module):
    def forward(self, x):
        first = next(self.parameters())
        return type(self).forward(self, x * first.sum().cos())

    module.forward = types.MethodType(forward, module)


def wrapped(module):
    earlier = module.forward
    module.forward = functools.wraps(earlier)(lambda x: earlier(x.sin()) * 3)


@pytest.mark.parametrize("through_wrapper", [True, False])
@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize("name", ["", "block", "block.inner"])
@pytest.mark.parametrize("replace", [deleted, rebound, rewritten, wrapped])
def test_a_forward_that_is_replaced_and_put_back(replace, name, steps_before, through_wrapper):
    model, twin, batch = network(), network(), sequences()
    private, optimizer, loader = reference.made_private(model, batch, 0.1)
    made = private if through_wrapper else model, optimizer, loader
    for _ in range(steps_before):
        reference.run_epoch(*made, squares)
    before = model.get_submodule(name).forward
    replace(model.get_submodule(name))
    # The reference copies its model, and a wrapper would go on calling the original.
    twin.__deepcopy__ = lambda _: replaced(network(), name, replace)
    for _ in range(2):
        assert_next_step_is_exact(made, twin, squares, batch)
    model.get_submodule(name).forward = before
    assert_next_step_is_exact(made, network(), squares, batch)


def replaced(model, name, replace):
    replace(model.get_submodule(name))
    return model


def test_the_forward_of_a_whole_class(monkeypatch):
    model, batch = network(), sequences()
    made = reference.made_private(model, batch, 0.1)
    reference.run_epoch(*made, squares)
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: F.linear(x, self.weight**2, self.bias))
    assert_next_step_is_exact(made, network(), squares, batch)


def test_a_new_forward_is_checked_like_the_first():
    model, batch = network(), sequences()
    made = reference.made_private(model, batch)
    for _ in range(2):  # The third step repeats no check by itself.
        reference.run_epoch(*made, squares)
    model.block.forward = lambda x: model.block.inner(x - x.mean(0))
    with pytest.raises(dpgrad.PrivacyError, match="mixes records"):
        reference.run_epoch(*made, squares)


def test_a_replacement_stays_when_the_model_is_unwrapped():
    model, batch = network(), sequences()
    made = reference.made_private(model, batch)
    reference.run_epoch(*made, squares)
    rewritten(model.last)
    reference.run_epoch(*made, squares)
    expected = replaced(network(), "last", rewritten)(batch["x"])
    assert torch.equal(copy.deepcopy(model)(batch["x"]), expected)
    assert torch.equal(made[0].to_standard_module()(batch["x"]), expected)

import pytest
import torch

from dpgrad.cli.finetune.models import checkpoint_activations
from tests.support import models, reference


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("length", [4, 40])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_clipped_sum_equals_the_loop(tied, side, length, reduction):
    batch = models.tokens(length=length, side=side)
    reference.assert_exact(models.llama(tied), models.own_loss, batch, loss_reduction=reduction)


@pytest.mark.parametrize("strategy", ["one_pass", "two_pass"])
@pytest.mark.parametrize(("size", "pad"), [(None, False), (1, False), (2, False), (3, True)])
def test_speed_settings_leave_the_sum_alone(strategy, size, pad):
    options = {"strategy": strategy, "max_physical_batch_size": size, "pad_batches": pad}
    reference.assert_exact(models.llama(), models.own_loss, models.tokens(), epochs=2, **options)


@pytest.mark.parametrize("strategy", ["one_pass", "two_pass"])
@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing(strategy, reentrant):
    model = models.llama()
    checkpoint_activations(model, {"use_reentrant": reentrant})
    reference.assert_exact(model, models.own_loss, models.tokens(), strategy=strategy)


def test_one_backward_pass_and_no_weight_gradient_from_autograd():
    model, optimizer, loader = reference.made_private(models.llama(), models.tokens())
    reference.run_epoch(model, optimizer, loader, models.own_loss)
    passes = []
    model.model.norm.register_forward_hook(lambda _, __, out: out.register_hook(passes.append) and None)
    model(**next(iter(loader))).loss.backward()
    assert len(passes) == 1
    assert all(parameter.grad is None for parameter in model.parameters())


def test_the_model_stays_the_users(tmp_path):
    plain, batch = models.llama(), models.tokens()
    logits, keys = plain(**batch).logits, list(plain.state_dict())
    model, optimizer, loader = reference.made_private(plain, batch)
    reference.run_epoch(model, optimizer, loader, models.own_loss)
    assert torch.equal(model(**batch).logits, logits)
    assert list(model.state_dict()) == keys
    assert model.config is plain.config
    assert model.generate(batch["input_ids"][:1, :2], max_new_tokens=2, min_new_tokens=2).shape == (1, 4)
    model.save_pretrained(tmp_path)
    assert torch.equal(type(plain).from_pretrained(tmp_path, dtype=torch.float64)(**batch).logits, logits)
    assert model.to_standard_module() is plain
    assert not any("forward" in vars(module) for module in plain.modules())

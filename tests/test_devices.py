"""Precision, and readiness for accelerators. The tests marked `cuda` skip where there is none."""

import pytest
import torch
from torch import nn

from tests.support import models, reference
from tests.support.tiny import Net, sequences, squares

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
STRATEGIES = ["one_pass", "two_pass"]


def loss_on(device, dtype=None):
    def loss(model, batch):
        if next(model.parameters()).dtype == torch.float64 and dtype is not None:
            return models.own_loss(model, batch)  # The reference.
        with torch.autocast(device, dtype, enabled=dtype is not None):
            return models.own_loss(
                model, {key: v.to(next(model.parameters()).device) for key, v in batch.items()}
            )

    return loss


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("build", [models.llama, models.gpt2, models.t5])
def test_bfloat16_autocast(build, device, strategy):
    model, loss = build(), loss_on(device, torch.bfloat16)
    gradients = reference.record_gradients(model, loss, models.tokens())
    expected = reference.clipped_sum(gradients, 1.0)
    found = reference.private_sum(model.float().to(device), loss, models.tokens(), 1.0, strategy=strategy)
    assert reference.distance(found, expected) < 0.05 * torch.nn.utils.get_total_norm(expected.values())


def test_bfloat16_weights_get_a_bounded_gradient():
    found = reference.private_sum(models.llama().bfloat16(), models.own_loss, models.tokens(1), 0.1)
    assert reference.distance(found, {name: 0 * v for name, v in found.items()}) == pytest.approx(
        0.1, rel=0.02
    )


@pytest.mark.parametrize("style", ["flat", "per_layer", "automatic"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_steady_step_reads_no_value_and_stays_on_its_device(strategy, style):
    """On the meta device, reading a value or mixing in a CPU tensor raises."""
    layers = (
        nn.Embedding(9, 4),
        nn.Conv1d(6, 6, 1),
        nn.GroupNorm(2, 6),
        nn.RMSNorm(4),
        nn.PReLU(),
        nn.Linear(4, 9),
    )
    model, batch = nn.Sequential(*layers), {"ids": torch.randint(9, (5, 6))}
    model[-1].weight = model[0].weight
    options = {"noise_multiplier": 1.0, "max_physical_batch_size": 3, "pad_batches": True, "clipping": style}
    private, optimizer, loader = reference.made_private(model, batch, strategy=strategy, **options)
    reference.run_epoch(private, optimizer, loader, squares)
    optimizer.zero_grad()
    for parameter in model.parameters():
        torch.utils.swap_tensors(parameter, nn.Parameter(parameter.to("meta")))
    reference.run_epoch(private, optimizer, loader, lambda m, b: squares(m, {"ids": b["ids"].to("meta")}))
    assert all(parameter.grad.is_meta for parameter in model.parameters())


@pytest.mark.cuda
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("build", [models.llama, models.gpt2, models.t5, models.mixtral])
def test_exact_on_cuda(build, strategy):
    reference.assert_exact(
        build(), loss_on("cuda"), models.tokens(), parallelise=nn.Module.cuda, strategy=strategy
    )


@pytest.mark.cuda
def test_a_recurrent_layer_on_cuda():
    model = Net(
        lambda s, x: s.lstm(x.to(s.lstm.weight_ih_l0.device))[0], lstm=nn.LSTM(4, 3, batch_first=True)
    )
    reference.assert_exact(model.double(), squares, sequences(), parallelise=nn.Module.cuda)


@pytest.mark.cuda
def test_noise_on_cuda_has_the_right_scale_and_needs_no_synchronisation():
    batch = {"x": torch.randn(4, 512, device="cuda")}
    model, optimizer, loader = reference.made_private(
        nn.Linear(512, 512).cuda(), batch, noise_multiplier=400.0
    )
    for _ in range(2):  # These steps run the checks.
        reference.run_epoch(model, optimizer, loader, squares)
    torch.cuda.set_sync_debug_mode("error")
    try:
        reference.run_epoch(model, optimizer, loader, squares)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert model.weight.grad.std().item() == pytest.approx(100, rel=0.01)

"""The one reference for every rule and layout: a float64 loop over single records, with plain autograd."""

import copy

import torch
from torch.utils.data import DataLoader

import dpgrad


def size_of(batch):
    return len(next(iter(batch.values())))


def record_gradients(model, loss_fn, batch):
    """`{name: [B, *shape]}`. `batch` is a dict of tensors, for `loss_fn(model, batch)`."""
    model = copy.deepcopy(model).double()
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    rows = {name: [] for name in parameters}
    for record in range(size_of(batch)):
        model.zero_grad()
        one = {key: value[record : record + 1] for key, value in batch.items()}
        loss_fn(model, {key: v.double() if v.is_floating_point() else v for key, v in one.items()}).backward()
        for name, p in parameters.items():
            rows[name].append(torch.zeros_like(p) if p.grad is None else p.grad.to_dense())
    return {name: torch.stack(values) for name, values in rows.items()}


def norms_of(gradients):
    return sum(values.reshape(len(values), -1).square().sum(1) for values in gradients.values()).sqrt()


def clipped_sum(gradients, bound):
    factors = (bound / norms_of(gradients)).clamp(max=1)
    return {name: torch.tensordot(factors, values, 1) for name, values in gradients.items()}


def distance(found, expected):
    assert found.keys() == expected.keys()
    return (
        sum((found[name].cpu().double() - expected[name].cpu()).square().sum() for name in expected)
        .sqrt()
        .item()
    )


def assert_close(found, expected, tolerance=1e-6):
    """Each parameter within `tolerance` of its size, or of a thousandth of the whole if that is more."""
    assert found.keys() == expected.keys()
    whole = sum(values.square().sum() for values in expected.values()).sqrt().item()
    assert whole > 0
    for name, values in expected.items():
        error = distance({name: found[name]}, {name: values})
        assert error <= tolerance * max(values.norm().item(), whole / 1000), f"{name} is off by {error:.3g}"


def loader_over(batch, batch_size=None):
    records = [{key: value[row] for key, value in batch.items()} for row in range(size_of(batch))]
    return DataLoader(records, batch_size=batch_size or len(records))


def made_private(model, batch, bound=1.0, *, batch_size=None, lr=0.0, engine=None, **options):
    return (engine or dpgrad.PrivacyEngine()).make_private(
        module=model,
        optimizer=torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=lr),
        data_loader=loader_over(batch, batch_size),
        max_grad_norm=bound,
        **{"noise_multiplier": 0.0, **options},
    )


def gradients_of(model):
    """`{name: p.grad}`, whole on every rank, under the names of the unwrapped model."""
    return {
        name.removeprefix("module.").replace("_orig_mod.", ""): (
            p.grad.full_tensor() if hasattr(p.grad, "full_tensor") else p.grad.clone()
        )
        for name, p in model.named_parameters()
        if p.requires_grad
    }


def run_epoch(model, optimizer, loader, loss_fn):
    for rows in loader:
        optimizer.zero_grad()
        loss_fn(model, rows).backward()
        optimizer.step()


def private_sum(model, loss_fn, batch, bound, *, epochs=1, **options):
    """The clipped sum that a private step on the whole batch releases, without noise."""
    private, optimizer, loader = made_private(model, batch, bound, **options)
    for _ in range(epochs):
        run_epoch(private, optimizer, loader, loss_fn)
    scale = size_of(batch) if options.get("loss_reduction", "mean") == "mean" else 1
    return {name: gradient * scale for name, gradient in gradients_of(private).items()}


def assert_exact(model, loss_fn, batch, tolerance=1e-6, *, parallelise=lambda model: model, **options):
    """A private step equals the loop, at a bound that clips some records and not others."""
    gradients = record_gradients(model, loss_fn, batch)
    bound = norms_of(gradients).median().item()
    found = private_sum(parallelise(model), loss_fn, batch, bound, **options)
    assert_close(found, clipped_sum(gradients, bound), tolerance)

"""A loop that exchanges figures of its batch with other ranks couples their records."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import dpgrad
from dpgrad import PrivacyError
from tests.support import layouts, models, reference
from tests.support.ranks import run_on_ranks


def reduced(values):
    dist.all_reduce(values := values.clone())
    return values


def gathered(values):
    dist.all_gather(parts := [torch.zeros(values.shape, dtype=values.dtype) for _ in range(2)], values)
    return torch.cat(parts)


def gathered_at_once(values):
    whole = torch.zeros(2 * len(values), *values.shape[1:], dtype=values.dtype)
    dist.all_gather_into_tensor(whole, values)
    return whole


def losses(model, batch):
    return model(batch["x"]).square().sum(1)


def against(gather):
    return lambda m, b: (lambda z: (z @ gather(z.detach()).T).logsumexp(1).mean())(m(b["x"]))


COUPLING = {
    "centred inputs": lambda m, b: m(b["x"] - reduced(b["x"].mean(0)) / 2).square().mean(),
    "inputs over a number": lambda m, b: m(b["x"] / reduced(b["x"].abs().mean()).item()).square().mean(),
    "a reduced weight": lambda m, b: (losses(m, b) * b["w"] / reduced(b["w"].mean())).mean(),
    "a reduced count": lambda m, b: (losses(m, b) * b["w"]).sum() / reduced(b["w"].sum()),
    "a gathered weight": lambda m, b: (losses(m, b) / gathered(b["w"].mean()[None]).mean()).mean(),
    "class weights": lambda m, b: F.cross_entropy(m(b["x"]), b["y"], reduced(b["x"].mean(0)[:2].abs())),
    "negatives": against(gathered),
    "negatives in one tensor": against(gathered_at_once),
}


def as_objects(model, batch):
    dist.all_gather_object(both := [None, None], batch["w"].mean())
    return losses(model, batch).mean() / sum(both)


def as_numbers(model, batch):
    return (losses(model, batch) * batch["w"]).mean() / reduced(torch.tensor(batch["w"].sum().item()))


def by_own_number(model, batch):
    return losses(model, batch).mean() / batch["w"].sum().item()


def logged(model, batch):
    each = losses(model, batch)
    if isinstance(model, nn.parallel.DistributedDataParallel):
        reduced(each.detach().mean()).item(), gathered(each.detach()).mean().item()
    return each.mean()


def records():
    torch.manual_seed(0)
    batch = {"x": torch.randn(6, 4).double(), "w": torch.rand(6).double(), "y": torch.arange(6) % 2}
    return nn.Linear(4, 2).double(), batch


def check_data_parallel():
    for limit in (None, 1):
        for loss in (*COUPLING.values(), as_objects, as_numbers):
            model, batch = records()
            made = reference.made_private(layouts.ddp(model), batch, max_physical_batch_size=limit)
            with pytest.raises(PrivacyError, match="couples the records|depends on other records"):
                reference.run_epoch(*made, loss)
    model, batch = records()
    expected = reference.clipped_sum(reference.record_gradients(model, by_own_number, batch), 1.0)
    _, optimizer, _ = reference.made_private(layouts.ddp(model), batch)
    with pytest.warns(UserWarning, match="one unit at a time"):
        list(optimizer.updates(by_own_number))
    reference.assert_close({name: 6 * g for name, g in reference.gradients_of(model).items()}, expected)
    (model, batch), engine = records(), dpgrad.PrivacyEngine()
    reference.assert_exact(model, logged, batch, parallelise=layouts.ddp, engine=engine)
    assert engine.report(1e-5)["loss_checked"]


def check_tensor_parallel():
    """Its ranks have the same records, and often pass them round."""

    def loss(model, batch):
        for values in batch.values():
            dist.broadcast(values, 0)
        return models.own_loss(model, batch)

    engine = dpgrad.PrivacyEngine()
    made = reference.made_private(layouts.ALL["tensor"](models.llama()), models.tokens(), engine=engine)
    reference.run_epoch(*made, loss)
    assert engine.report(1e-5)["loss_checked"]


def check_two_ranks():
    check_data_parallel()
    check_tensor_parallel()


def test_two_ranks():
    run_on_ranks(check_two_ranks, 2)

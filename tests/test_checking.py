import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dpgrad
from tests.support import reference


def classifier():
    return nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.PReLU(), nn.Linear(8, 3))


def pairs():
    return torch.randn(6, 4), torch.tensor([0, 1, 2, 0, 0, 0])


@pytest.mark.parametrize(
    "loss_fn", [nn.CrossEntropyLoss(), lambda model, b: F.cross_entropy(model(b[0]), b[1])]
)
def test_a_sound_loss_passes_and_the_layers_are_listed(loss_fn, capsys):
    result = dpgrad.check(classifier(), loss_fn, pairs())
    assert result
    assert result.error < 1e-9
    assert result.sensitivity == pytest.approx(1)
    rows = [line.split(None, 2) for line in capsys.readouterr().out.splitlines()]
    assert ["0", "Linear", "linear"] in rows
    assert ["2", "PReLU", "fallback: a copy per record"] in rows


COUPLED = {
    "class weights": nn.CrossEntropyLoss(torch.tensor([1.0, 30.0, 1.0])),
    "batch mean": lambda model, batch: (model(batch[0]).mean(0) - 1).square().sum(),
    "contrastive": lambda model, batch: F.cross_entropy(
        model(batch[0]) @ model(batch[0].sin()).T, torch.arange(len(batch[0]))
    ),
    "a sum declared as a mean": nn.CrossEntropyLoss(reduction="sum"),
}


@pytest.mark.parametrize("name", COUPLED)
def test_a_loss_that_couples_records_is_reported(name):
    result = dpgrad.check(classifier(), COUPLED[name], pairs(), verbose=False)
    assert not result.ok
    assert "not a mean of per-record terms" in result.problems[0]


def test_refusals_are_reported():
    result = dpgrad.check(nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), F.cross_entropy, pairs())
    assert "BatchNorm1d" in result.problems[0]


def test_a_private_model_is_left_as_it_was_found():
    x, y = pairs()
    model, optimizer, loader = reference.made_private(classifier(), {"x": x, "y": y}, lr=0.1)
    batch = next(iter(loader))
    F.cross_entropy(model(batch["x"]), batch["y"]).backward()
    weights, norms, chance = (
        copy.deepcopy(model.state_dict()),
        model.per_sample_gradient_norms,
        torch.get_rng_state(),
    )
    assert dpgrad.check(model, F.cross_entropy, (x, y), verbose=False)
    assert torch.equal(torch.get_rng_state(), chance)
    assert torch.equal(model.per_sample_gradient_norms, norms)
    assert all(torch.equal(values, model.state_dict()[name]) for name, values in weights.items())
    optimizer.step()


def test_a_loss_function_of_another_shape_gets_a_clear_error():
    with pytest.raises(ValueError, match=r"loss_fn\(model, batch\)"):
        dpgrad.check(classifier(), lambda: 0, pairs())

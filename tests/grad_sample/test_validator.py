import pytest
import torch
from torch import nn

import dpgrad
from dpgrad import ModuleValidator
from tests.support import reference
from tests.support.tiny import squares


def faulty():
    return nn.Sequential(
        nn.Conv2d(3, 6, 3),
        nn.BatchNorm2d(6),
        nn.ReLU(inplace=True),
        nn.InstanceNorm2d(6, affine=True, track_running_stats=True),
        nn.Flatten(),
        nn.Linear(24, 4),
        nn.BatchNorm1d(4, affine=False),
    )


def test_every_problem_is_listed_at_once():
    assert [str(error)[:3] for error in ModuleValidator.validate(faulty())] == ["`1`", "`3`", "`6`"]
    assert not ModuleValidator.is_valid(faulty())
    with pytest.raises(dpgrad.PrivacyError, match=r"(?s)`1`.*`3`.*`6`"):
        dpgrad.GradSampleModule(faulty())


def test_the_fixed_copy_trains_exactly():
    model = faulty()
    fixed = ModuleValidator.fix_and_validate(model)
    assert isinstance(model[1], nn.BatchNorm2d)
    assert isinstance(fixed[1], nn.GroupNorm)
    reference.assert_exact(fixed.double(), squares, {"x": torch.randn(5, 3, 4, 4).double()})


def test_a_lone_layer_is_fixed():
    assert isinstance(ModuleValidator.fix(nn.BatchNorm2d(8)), nn.GroupNorm)


def test_a_lazy_layer_is_named():
    assert "has not created `weight`" in str(ModuleValidator.validate(nn.LazyLinear(3))[0])

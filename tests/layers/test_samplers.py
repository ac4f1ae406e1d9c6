import pytest
import torch
from torch import nn

import dpgrad
from tests.support import reference
from tests.support.tiny import sequences, squares


@pytest.fixture
def scale():
    """A new class for each test, so that no registration outlives it."""

    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(4, 3))

        def forward(self, x):
            return x @ self.weight

    return Scale


def gradients(layer, activations, backprops):
    return {layer.weight: torch.einsum("btd,btp->bdp", activations[0], backprops)}


def norms(layer, activations, backprops):
    return {layer.weight: gradients(layer, activations, backprops)[layer.weight].norm(dim=(1, 2))}


def forms(layer, activations, backprops):
    return {layer.weight: dpgrad.OuterForm(activations[0], backprops)}


SAMPLERS = {
    "grad": (dpgrad.register_grad_sampler, gradients),
    "norm": (dpgrad.register_norm_sampler, norms),
    "form": (dpgrad.register_form_sampler, forms),
}


def around(layer):
    return nn.Sequential(nn.Linear(4, 4), layer, nn.Tanh()).double()


@pytest.mark.parametrize("kinds", [["grad"], ["norm"], ["form"], ["grad", "norm"]], ids="+".join)
@pytest.mark.parametrize("options", [{}, {"strategy": "two_pass"}, {"grad_sample_mode": "hooks"}])
def test_any_one_sampler_is_enough(scale, kinds, options):
    for register, sampler in map(SAMPLERS.get, kinds):
        register(scale)(sampler)
    model = around(scale())
    assert dpgrad.check(model, squares, sequences(), verbose=False).layers[1] == (
        "1",
        "Scale",
        "your sampler",
    )
    reference.assert_exact(model, squares, sequences(), **options)


@pytest.mark.parametrize("kind", SAMPLERS)
def test_a_sampler_that_is_off_by_a_factor_is_refused_on_first_use(scale, kind):
    register, sampler = SAMPLERS[kind]
    register(scale)(lambda layer, activations, backprops: sampler(layer, activations, 1.1 * backprops))
    with pytest.raises(dpgrad.PrivacyError, match=r"`1` \(Scale\) disagrees with autograd on `weight`"):
        reference.private_sum(around(scale()), squares, sequences(), 1.0)


@pytest.mark.parametrize(
    ("sampler", "match"),
    [
        (lambda layer, x, g: {}, "returns nothing"),
        (lambda layer, x, g: {layer.weight: g}, "returns shape"),
        (lambda layer, x, g: g, "must return a dict"),
        (lambda layer, x, g: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_malformed_sampler_is_refused(scale, sampler, match):
    dpgrad.register_grad_sampler(scale)(sampler)
    with pytest.raises(dpgrad.PrivacyError, match=match):
        reference.private_sum(around(scale()), squares, sequences(), 1.0)


def test_a_subclass_with_its_own_forward_does_not_inherit_the_sampler(scale):
    class Squared(scale):
        def forward(self, x):
            return super().forward(x).square()

    dpgrad.register_grad_sampler(scale)(gradients)
    reference.assert_exact(around(Squared()), squares, sequences())


def test_norm_grad_sample_runs_a_users_rule(scale):
    dpgrad.register_grad_sampler([scale])(gradients)
    layer, x, backprops = scale(), torch.randn(2, 5, 4), torch.randn(2, 5, 3)
    found = dpgrad.norm_grad_sample(layer, [x], backprops)
    assert torch.allclose(found[layer.weight], norms(layer, [x], backprops)[layer.weight])


def test_registering_needs_a_module_class():
    with pytest.raises(TypeError, match="takes a module class"):
        dpgrad.register_grad_sampler(nn.Linear(2, 2))

"""The gradient that the second pass sums is the one that the first has measured."""

import itertools
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from dpgrad import PrivacyError
from tests.support import reference
from tests.support.tiny import Net, sequences, squares


def checkpointed(change, width=4):
    """The block's output is multiplied by `change(h)`, anew at each recomputation."""

    def forward(self, x):
        return checkpoint(lambda h: self.last(self.mid(h) * change(h)), self.first(x), use_reentrant=False)

    torch.manual_seed(0)
    return Net(
        forward, first=nn.Linear(4, width), mid=nn.Linear(width, width), last=nn.Linear(width, 2)
    ).double()


def after_the_probe(model, changing, batch, **options):
    made = reference.made_private(model, batch, 0.1, strategy="two_pass", lr=1.0, **options)
    reference.run_epoch(*made, squares)
    changing.append(True)
    return made


@pytest.mark.parametrize("width", [4, 64])  # Dense forms, and factored ones.
@pytest.mark.parametrize("source", ["generator", "python", "counter", "slight"])
def test_a_block_that_does_not_repeat_itself_is_refused(source, width):
    generator, chance, counter = torch.Generator().manual_seed(0), random.Random(0), itertools.count(1)
    change = {
        "generator": lambda h: 5 * torch.randn(h.shape, generator=generator, dtype=h.dtype),
        "python": lambda h: chance.uniform(1, 9),
        "counter": lambda h: next(counter),
        "slight": lambda h: 1.05 ** next(counter),
    }[source]
    changing = []
    model = checkpointed(lambda h: torch.ones_like(h) * (change(h) if changing else 1), width)
    made = after_the_probe(model, changing, sequences())
    weights = [parameter.clone() for parameter in model.parameters()]
    with pytest.raises(PrivacyError, match='two runs.*strategy="one_pass"'):
        reference.run_epoch(*made, squares)
    assert all(map(torch.equal, weights, model.parameters()))


@pytest.mark.parametrize(("dtype", "jitter"), [(torch.float64, 1e-4), (torch.bfloat16, 1e-2)])
def test_a_backward_pass_that_only_rounds_differently_works(dtype, jitter):
    generator = torch.Generator().manual_seed(0)

    def unsteady(_, __, output):
        if output.requires_grad:
            output.register_hook(lambda g: g * (1 + jitter * torch.randn(g.shape, generator=generator)).to(g))

    model, batch = checkpointed(lambda h: 1, 64), sequences()
    expected = reference.clipped_sum(reference.record_gradients(model, squares, batch), 0.1)
    model.to(dtype).mid.register_forward_hook(unsteady)
    found = reference.private_sum(
        model, squares, {"x": batch["x"].to(dtype)}, 0.1, strategy="two_pass", epochs=20
    )
    reference.assert_close(found, expected, 10 * jitter)


@pytest.mark.parametrize("seed", range(5))
def test_equal_tokens_whose_backprops_cancel_stay_within_the_bound(seed):
    torch.manual_seed(seed)
    direction = torch.randn(1, 48, 32)
    direction -= direction.mean(1, keepdim=True)

    def cancelling(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return (model(batch["x"]).float() * direction).sum()

    batch = {"x": 1e4 * torch.randn(1, 1, 32).expand(1, 48, 32)}
    found = reference.private_sum(nn.Linear(32, 32, bias=False), cancelling, batch, 1.0, strategy="two_pass")
    assert 0 < found["weight"].norm() <= 1.02

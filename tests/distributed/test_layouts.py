"""Every layout gives the one-process loop's sum, and noise of the right scale in the right places."""

import itertools

import pytest
import torch
import torch.distributed as dist

from tests.support import layouts, models, reference
from tests.support.ranks import run_on_ranks


def check_sums(parallelise):
    cases = [
        (5, {}),  # Uneven ranks.
        (5, {"loss_reduction": "sum", "max_physical_batch_size": 2}),
        (5, {"max_physical_batch_size": 1}),  # A rank runs out of records first.
        (7, {"max_physical_batch_size": 2, "pad_batches": True, "defer_reduction": True}),
        (1, {}),  # An empty rank.
    ]
    for number, ((records, options), strategy) in enumerate(
        itertools.product(cases, ["one_pass", "two_pass"])
    ):
        print(records, options, strategy)
        model = models.llama(tied=number % 4 in (0, 3))
        batch = models.tokens(records, length=(6, 24)[number % 3 == 0], side=("left", "right")[number % 2])
        reference.assert_exact(
            model, models.own_loss, batch, parallelise=parallelise, strategy=strategy, epochs=2, **options
        )


def check_noise(parallelise):
    batch, sigma, bound = models.tokens(4), 1000.0, 0.5
    model, optimizer, loader = reference.made_private(
        parallelise(models.llama(hidden_size=64, intermediate_size=64)),
        batch,
        bound,
        noise_multiplier=sigma,
        max_physical_batch_size=1,
    )
    steps = []
    for _ in range(2):
        torch.manual_seed(0)
        reference.run_epoch(model, optimizer, loader, models.own_loss)
        steps.append(torch.cat([values.flatten() for values in reference.gradients_of(model).values()]))
    noise = torch.cat(steps) * 4 / (sigma * bound)
    assert abs(noise.std() - 1) < 0.02
    assert len(noise.unique()) == len(noise)  # No two shards, parameters or steps share a value.
    copies = [torch.empty_like(noise) for _ in range(dist.get_world_size())]
    dist.all_gather(copies, noise)
    assert all(torch.equal(copy, noise) for copy in copies)


def check_layouts(*names):
    for name in names:
        print("layout", name)
        check_sums(layouts.ALL[name])
        check_noise(layouts.ALL[name])


@pytest.mark.parametrize(
    "names",
    [("ddp", "by_block", "largest_dimension"), ("by_layer", "nested"), ("tensor", "sequence")],
    ids="+".join,
)
def test_two_ranks(names):
    run_on_ranks(check_layouts, 2, *names)


@pytest.mark.parametrize("name", layouts.ON_FOUR)
def test_four_ranks(name):
    run_on_ranks(check_layouts, 4, name)

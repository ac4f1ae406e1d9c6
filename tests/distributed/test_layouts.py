"""Every layout gives the one-process loop's sum, and noise of the right scale in the right places."""

import pytest
import torch
import torch.distributed as dist

from tests.support import layouts, models, reference
from tests.support.pairwise import pairwise
from tests.support.ranks import run_on_ranks

BATCHES = [
    (5, {}),  # Uneven ranks.
    (5, {"loss_reduction": "sum", "max_physical_batch_size": 2}),
    (5, {"max_physical_batch_size": 1}),  # A rank runs out of records first.
    (7, {"max_physical_batch_size": 2, "pad_batches": True, "defer_reduction": True}),
    (1, {}),  # An empty rank.
]
CASES = pairwise([*layouts.ALL], BATCHES, ["one_pass", "two_pass"], [True, False], [6, 24], ["left", "right"])


def check_sums(names):
    """Records of 6 tokens get ghost norms, and those of 24 dense ones."""
    for name, (records, options), strategy, tied, length, side in (c for c in CASES if c[0] in names):
        print(name, records, options, strategy, tied, length, side)
        options = {"parallelise": layouts.ALL[name], "strategy": strategy, "epochs": 2, **options}
        batch = models.tokens(records, length, side)
        reference.assert_exact(models.one_block(tied), models.own_loss, batch, **options)


def without_signal(model, batch):
    """Any gradient would make the values differ, even where their noise is the same."""
    return 0 * models.own_loss(model, batch)


def check_sampled(parallelise):
    """At a rate below 1, the ranks together sum the records that one process draws. It has two blocks."""
    batch = models.tokens(8)
    gradients = reference.record_gradients(models.llama(), models.own_loss, batch)
    bound = reference.norms_of(gradients).median().item()

    def made(model):
        options = {"batch_size": 4, "noise_generator": torch.Generator().manual_seed(0)}
        return reference.made_private(model, batch, bound, **options)

    draws = [rows["input_ids"].tolist() for rows in made(models.llama())[2]]
    model, optimizer, loader = made(parallelise(models.llama()))
    for rows, drawn in zip(loader, draws, strict=True):
        reference.run_epoch(model, optimizer, [rows], models.own_loss)
        members = [batch["input_ids"].tolist().index(ids) for ids in drawn]
        assert 1 < len(members) < 8
        expected = reference.clipped_sum({name: g[members] / 4 for name, g in gradients.items()}, bound / 4)
        reference.assert_close(reference.gradients_of(model), expected)


def check_noise(parallelise):
    batch, sigma, bound = models.tokens(4), 1000.0, 0.5
    model, optimizer, loader = reference.made_private(
        parallelise(models.one_block(hidden_size=64, intermediate_size=64)),
        batch,
        bound,
        noise_multiplier=sigma,
        max_physical_batch_size=1,
    )
    steps = []
    for _ in range(2):
        torch.manual_seed(0)
        reference.run_epoch(model, optimizer, loader, without_signal)
        steps.append(torch.cat([values.flatten() for values in reference.gradients_of(model).values()]))
    noise = torch.cat(steps) * 4 / (sigma * bound)
    assert abs(noise.std() - 1) < 0.02
    assert len(noise.unique()) == len(noise)  # No two shards, parameters or steps share a value.
    copies = [torch.empty_like(noise) for _ in range(dist.get_world_size())]
    dist.all_gather(copies, noise)
    assert all(torch.equal(copy, noise) for copy in copies)


def check_layouts(*names):
    check_sums(names)
    for name in names:
        print("layout", name)
        check_sampled(layouts.ALL[name])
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

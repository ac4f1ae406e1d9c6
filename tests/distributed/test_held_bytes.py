"""Ranks that have room for different amounts take the same step, and none waits for another in vain."""

import copy
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import dpgrad
from dpgrad.cli.finetune.models import checkpoint_activations
from dpgrad.training import strategy
from tests.support import layouts, models, reference
from tests.support.ranks import run_on_ranks
from tests.support.tiny import Net, squares
from tests.training.test_optimizer import expected_sum


def assert_exact(model, layout, loss, batch, clipping="flat", **options):
    """Returns whether backward itself summed. The loop's own collective lies between that and the step."""
    expected = expected_sum(clipping, reference.record_gradients(model, loss, batch), 0.1)
    made = reference.made_private(layout(copy.deepcopy(model)), batch, 0.1, clipping=clipping, **options)
    private, optimizer, loader = made
    for rows in loader:
        loss(private, rows).backward()
        summed = private._tracker.latest.summed
        dist.barrier()
        optimizer.step()
    found = {name: reference.size_of(batch) * g for name, g in reference.gradients_of(private).items()}
    reference.assert_close(found, expected)
    return summed


def check_layouts():
    model, batch, rank = models.llama(tied=False, num_hidden_layers=3), models.tokens(7), dist.get_rank()
    checkpoint_activations(model)
    for name in ("ddp", "nested", "sequence"):
        print(name)
        case = model, layouts.ALL[name], models.own_loss, batch
        options = {"max_held_bytes": [40_000, None][rank], "max_physical_batch_size": 2}
        for clipping in ("flat", "per_layer"):
            assert assert_exact(*case, clipping, **options) == (name != "ddp" or rank == 0)


def check_free_memory():
    """By default, one rank's lack of memory gives all a second pass."""
    model = models.llama(num_hidden_layers=12, hidden_size=64, intermediate_size=128)
    checkpoint_activations(model)
    case = model, layouts.by_block, models.own_loss, models.tokens(7, 24)
    for free in (1 << 40, 0):
        room = {"_NEGLIGIBLE_BYTES": 0, "free_bytes": lambda *_, free=free: [1 << 40, free][dist.get_rank()]}
        with mock.patch.multiple(strategy, **room):
            assert assert_exact(*case) == (free == 0)


class Choosing(nn.Module):
    """Only records with a positive first value use `rare`, the last layer that backward meets here."""

    def __init__(self):
        super().__init__()
        self.rare, self.common = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        if len(rows := (x[:, 0] > 0).nonzero()[:, 0]):
            x = x.index_add(0, rows, self.rare(x[rows]) * torch.tensor([0, 1, 1, 1]))
        return x + self.common(x) * torch.tensor([0, 1, 1, 1])


def check_unused_on_one_rank():
    torch.manual_seed(0)
    model = Net(lambda s, x: s.blocks(x), blocks=nn.Sequential(Choosing(), Choosing(), Choosing())).double()
    batch = {"x": torch.randn(6, 4).double()}
    batch["x"][:, 0] = -1
    batch["x"][0, 0] = 1
    for clipping in ("flat", "per_layer"):
        assert assert_exact(model, dpgrad.shard, squares, batch, clipping, max_held_bytes=1000)


def check_all():
    check_layouts()
    check_free_memory()
    check_unused_on_one_rank()


def test_two_ranks():
    run_on_ranks(check_all, 2)

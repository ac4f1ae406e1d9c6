"""Counts the collectives of a steady step."""

from collections import Counter
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dpgrad.distributed import Hosts
from tests.support import layouts, models, reference
from tests.support.ranks import run_on_ranks


class Traffic(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(issubclass(cls, torch.distributed.tensor.DTensor) for cls in types):
            return NotImplemented
        name = str(func).replace("_", "")
        if "c10d" in name:
            self.counts.update(
                k for k in ("allgather", "reducescatter", "allreduce", "broadcast") if k in name
            )
        return func(*args, **(kwargs or {}))


def private_traffic(parallelise, records=8, **options):
    model, optimizer, loader = reference.made_private(
        parallelise(models.llama(tied=False)), models.tokens(records), noise_multiplier=1.0, **options
    )
    for _ in range(2):  # These steps run the checks.
        reference.run_epoch(model, optimizer, loader, models.own_loss)
    with Traffic() as traffic:
        reference.run_epoch(model, optimizer, loader, models.own_loss)
    return traffic.counts


def plain_traffic(parallelise):
    model = parallelise(models.llama(tied=False))
    models.own_loss(model, models.tokens()).backward()
    with Traffic() as traffic:
        models.own_loss(model, models.tokens()).backward()
    return traffic.counts


def check_two_ranks():
    assert (
        private_traffic(layouts.by_block)
        == plain_traffic(layouts.by_block)
        == {"allgather": 5, "reducescatter": 3}
    )
    assert private_traffic(layouts.by_block, strategy="two_pass")["reducescatter"] == 3
    assert private_traffic(layouts.by_block, max_physical_batch_size=2)["reducescatter"] == 6
    assert (
        private_traffic(layouts.by_block, max_physical_batch_size=2, defer_reduction=True)["reducescatter"]
        == 3
    )
    for strategy in ("one_pass", "two_pass"):
        assert private_traffic(layouts.ddp, max_physical_batch_size=2, strategy=strategy) == {"allreduce": 1}
    # One all-reduce carries the norms, and with them the gradients of all five replicated norm weights.
    check_sequence_parallelism()
    check_agreement()


def check_sequence_parallelism():
    private, plain = private_traffic(layouts.sequence), plain_traffic(layouts.sequence)
    print(private, plain)
    assert private == plain + Counter(allreduce=1)


def check_agreement():
    """The hosts compare a few numbers twice in a step, and thrice for each microbatch of a sharded model."""
    with mock.patch.object(Hosts, "extremes", autospec=True, side_effect=Hosts.extremes) as extremes:
        private_traffic(layouts.by_block, max_physical_batch_size=2)
    assert extremes.call_count == 3 * (2 + 2 * 3)
    with Traffic() as traffic:
        Hosts.extremes(*extremes.call_args.args)
    assert not traffic.counts


def check_replicas():
    for strategy in ("one_pass", "two_pass"):
        counts = private_traffic(layouts.hsdp, max_physical_batch_size=1, strategy=strategy)
        assert (counts["reducescatter"], counts["allreduce"]) == (6, 3)


def test_two_ranks():
    run_on_ranks(check_two_ranks, 2)


def test_replicas_are_reduced_once_per_logical_batch():
    run_on_ranks(check_replicas, 4)

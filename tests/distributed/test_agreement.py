"""Ranks that sample at a real rate split each draw between them. Ranks that differ are refused."""

import os

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler

import dpgrad
from dpgrad.distributed import Hosts, Topology
from tests.support import layouts
from tests.support.census import Census, counter, records
from tests.support.ranks import run_on_ranks
from tests.support.runs import flat

LAYOUTS = (layouts.ddp, dpgrad.shard)


def sampled_as_in_one_process():
    expected = Census().train(5).members
    assert 3 < sum(map(len, expected)) / 20 < 7
    for parallelise in LAYOUTS:
        for options in ({}, {"max_physical_batch_size": 2, "pad_batches": True, "strategy": "two_pass"}):
            run = Census(model=parallelise(counter()), **options).train(5)
            assert run.members == expected and run.engine.accountant.history[0][1:] == (0.25, 20)
        run = Census(model=parallelise(counter()), seed=None).train(5)
        assert max(counts.max() for counts in run.counts) == 1


def test_ranks_split_each_draw():
    run_on_ranks(sampled_as_in_one_process, 2)


def peek(run):
    run.unfinished = iter(run.loader)  # A pass that has ended would hand its draw on to the next.
    next(run.unfinished)


def state_loaded(run):
    run.optimizer.load_state_dict(Census().train().optimizer.state_dict())


def differing():
    """What the first rank alone passes or does, and what the refusal names."""
    subset = SubsetRandomSampler(range(19, -1, -1))
    return [
        ({}, peek, "which batch"),
        ({"noise_multiplier": 2.0}, None, r"noise_multiplier \(0.01 on one, 2 on another\)"),
        ({}, lambda run: setattr(run.optimizer, "noise_multiplier", 0.0), "noise_multiplier"),
        ({"max_grad_norm": 2.0}, None, "max_grad_norm"),
        ({"clipping": "automatic"}, None, "clipping"),
        ({"loader": DataLoader(records(20)[:19], 10)}, None, "number of records"),
        ({"loader": DataLoader(records(20), 10, sampler=subset)}, None, "which records"),
        ({"loader": DataLoader(Subset(records(20), torch.arange(20).flip(0)), 10)}, None, "which records"),
        ({"batch_size": 9}, None, "sampling rate"),
        ({"max_physical_batch_size": 1}, None, "microbatches"),
        ({}, state_loaded, "steps so far"),
    ]


def differences_are_refused():
    first = dist.get_rank() == 0
    for parallelise in LAYOUTS:
        for strategy in ("one_pass", "two_pass"):
            for options, act, message in differing():
                print(parallelise, strategy, message)
                shared = {"batch_size": 10, "max_physical_batch_size": 3, "strategy": strategy}
                run = Census(model=parallelise(counter()), **shared | (options if first else {}))
                if first and act:
                    act(run)
                with pytest.raises(dpgrad.PrivacyError, match=f"ranks disagree on .*{message}"):
                    run.train()
                assert not run.members and torch.equal(flat(run.model.parameters()), counter().weight[0])


def noise_changed_after_backward_is_refused():
    run = Census(model=layouts.ddp(counter()), strategy="two_pass")
    run.backward(next(iter(run.loader)))
    run.optimizer.noise_multiplier = dist.get_rank()
    with pytest.raises(dpgrad.PrivacyError, match="noise_multiplier"):
        run.optimizer.step()
    run.optimizer.noise_multiplier = 0.01 * (1 + 1e-13 * dist.get_rank())
    assert len(run.train().members) == run.accounted == 4


def test_ranks_that_differ_are_refused():
    run_on_ranks(differences_are_refused, 2)


def test_the_noise_is_compared_at_the_release():
    run_on_ranks(noise_changed_after_backward_is_refused, 2)


def prepared_by_accelerate():
    os.environ["MASTER_ADDR"] = "127.0.0.1"  # Accelerate asks for it, though the ranks have met.
    run = Census(model=layouts.ddp(counter()), max_physical_batch_size=2)
    run.loader = Accelerator(cpu=True).prepare(run.loader)
    assert run.train(2).members == Census().train(2).members


def test_accelerate_does_not_split_the_shares_again():
    run_on_ranks(prepared_by_accelerate, 2)


def every_rank_hears_of_every_other():
    rank, hosts = dist.get_rank(), Hosts(Topology(layouts.ddp(counter())), "test")
    for odd in range(dist.get_world_size()):
        assert hosts.extremes([rank, 7, -2.0 * (rank == odd)]) == [(0, 4), (7, 7), (-2, 0)]


def test_a_number_of_ranks_that_is_no_power_of_two():
    run_on_ranks(every_rank_hears_of_every_other, 5)

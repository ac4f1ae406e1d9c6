"""An audit of dpgrad itself, through its public interface. Each canary's gradient is one coordinate.

A coordinate's moves give that canary's score. The shift between the members' mean and the others', over the
noise's deviation, is how well the Gaussian mechanism tells them apart. Its lower confidence bound gives one
on epsilon. Below rate 1 a member's shift varies, which only thickens the tail that the bound rests on.
"""

import dataclasses
import itertools
import math

import numpy as np
import pytest
import torch
import torch.distributed as dist
from scipy import optimize, signal, stats
from torch import nn
from torch.utils.data import DataLoader

import dpgrad
from dpgrad.accounting.bands import strategy
from dpgrad.mechanism import clipping, noise
from dpgrad.mechanism.noise import banded
from tests.support.ranks import run_on_ranks

CANARIES, EPSILON, DELTA, CONFIDENCE = 20_000, 4.0, 1e-5, 0.99
BANDED = {"bands": 4, "steps": 16}


class Coordinates(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.zeros(CANARIES, 1), freeze=False)

    def forward(self, canaries):
        return self.table(canaries)


def audited(rate=1.0, steps=2, records_each=1, sharded=False, bands=1):
    """The lower bound on epsilon that one run gives."""
    included = np.random.default_rng(0).random(CANARIES) < 0.5
    members = np.flatnonzero(included)
    records = torch.tensor(members.repeat(records_each))
    users = {"user_ids": records.tolist(), "max_records_per_user": records_each} if records_each > 1 else {}
    plain, engine = Coordinates(), dpgrad.PrivacyEngine()
    if sharded:
        dpgrad.shard(plain)
    model, optimizer, loader = engine.make_private_with_epsilon(
        module=plain,
        optimizer=torch.optim.SGD(plain.parameters(), lr=1),
        data_loader=DataLoader(records, batch_size=int(rate * len(members) / bands)),
        target_epsilon=EPSILON,
        target_delta=DELTA,
        steps=steps,
        max_grad_norm=0.5,
        max_physical_batch_size=4096,
        noise_bands=bands,
        noise_generator=torch.Generator().manual_seed(0),  # A tight bound misses in one run of 100.
        **users,
    )
    moves, drawn = [], torch.full((CANARIES,), -1)
    optimizer.attach_step_hook(lambda _: moves.append(-whole(plain.table.weight.grad)))
    for batch in itertools.chain.from_iterable(itertools.repeat(loader)):
        optimizer.zero_grad()
        drawn[batch.tolist()] = optimizer.steps % bands
        (-10 * model(batch)).mean().backward()  # Far above the bound.
        optimizer.step()
        if optimizer.steps == steps:
            break
    assert 0.995 * EPSILON <= engine.get_epsilon(DELTA) <= EPSILON
    if sharded:  # Each canary came to one rank.
        dist.all_reduce(drawn, dist.ReduceOp.MAX)
    drawn = drawn.where(drawn >= 0, torch.arange(CANARIES) % bands)
    scores = matched(np.array(moves), strategy(bands, steps), drawn.numpy())
    return lower_bound(scores[included], scores[~included])


def whole(gradient):
    return (
        (gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient).flatten().double().numpy()
    )


def matched(moves, entries, groups):
    """The best attack, which knows each canary's group. With one band it is the sum of the moves.

    A later group's last gradient is filtered over fewer steps, so each score is brought to one deviation.
    """
    turns = (np.arange(len(moves))[:, None] % len(entries) == groups).astype(float)
    moves, turns = (signal.lfilter(entries, [1], series, axis=0) for series in (moves, turns))
    return (moves * turns).sum(0) / np.linalg.norm(turns, axis=0)


def lower_bound(members, others):
    shift = (members.mean() - others.mean()) / others.std(ddof=1)
    # Of the two means, and of the deviation.
    variance = members.var() / others.var() / len(members) + (1 + shift**2 / 2) / len(others)
    least = shift - stats.norm.ppf(CONFIDENCE) * math.sqrt(variance)

    def excess(epsilon):
        cut = least / 2 - epsilon / least
        return stats.norm.cdf(cut) - math.exp(epsilon + stats.norm.logcdf(cut - least)) - DELTA

    return optimize.brentq(excess, 0, 100)


@pytest.mark.parametrize("records_each", [1, 2])
def test_at_rate_1_the_audit_comes_close_to_the_promise(records_each):
    assert 0.85 * EPSILON <= audited(records_each=records_each) <= EPSILON


def test_banded_noise_comes_close_to_the_promise():
    assert 0.85 * EPSILON <= audited(**BANDED) <= EPSILON


def test_sampling_keeps_the_promise():
    assert 0.5 * EPSILON <= audited(rate=0.25, steps=16) <= EPSILON


def halve_noise(patch):
    add = noise.noised
    for module in (noise, banded):
        patch.setattr(module, "noised", lambda named, std, randomness: add(named, std / 2, randomness))


def double_bound(patch):
    factors = clipping.Clipping.factors
    patch.setattr(
        clipping.Clipping,
        "factors",
        lambda self, *given: factors(dataclasses.replace(self, bound=2 * self.bound), *given),
    )


@pytest.mark.parametrize("fault", [halve_noise, double_bound])
@pytest.mark.parametrize("options", [{}, {"records_each": 2}, {"rate": 0.25, "steps": 16}, BANDED], ids=str)
def test_a_planted_fault_breaks_the_promise(fault, options, monkeypatch):
    fault(monkeypatch)
    assert audited(**options) > EPSILON


def audit_shards():
    for options in ({}, BANDED):
        assert 0.85 * EPSILON <= audited(sharded=True, **options) <= EPSILON
    for fault in (halve_noise, double_bound):
        with pytest.MonkeyPatch.context() as patch:
            fault(patch)
            assert audited(sharded=True) > EPSILON


def test_two_fsdp2_ranks():
    run_on_ranks(audit_shards, 2)

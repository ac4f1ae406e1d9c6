"""An audit of dpgrad itself, through its public interface. Each canary's gradient is one coordinate.

A coordinate's movement is that canary's score. The shift between the members' mean and the others', over the
noise's deviation, is how well the Gaussian mechanism tells them apart. Its lower confidence bound gives one
on epsilon. Below rate 1 a member's shift varies, which only thickens the tail that the bound rests on.
"""

import dataclasses
import itertools
import math

import numpy as np
import pytest
import torch
from scipy import optimize, stats
from torch import nn
from torch.utils.data import DataLoader

import dpgrad
from dpgrad.mechanism import clipping, noise
from tests.support.ranks import run_on_ranks

CANARIES, EPSILON, DELTA, CONFIDENCE = 20_000, 4.0, 1e-5, 0.99


class Coordinates(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.zeros(CANARIES, 1), freeze=False)

    def forward(self, canaries):
        return self.table(canaries)


def audited(rate=1.0, steps=2, records_each=1, sharded=False):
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
        data_loader=DataLoader(records, batch_size=round(rate * len(members))),
        target_epsilon=EPSILON,
        target_delta=DELTA,
        steps=steps,
        max_grad_norm=0.5,
        max_physical_batch_size=4096,
        **users,
    )
    for batch in itertools.chain.from_iterable(itertools.repeat(loader)):
        optimizer.zero_grad()
        (-10 * model(batch)).mean().backward()  # Far above the bound.
        optimizer.step()
        if optimizer.steps == steps:
            break
    assert 0.995 * EPSILON <= engine.get_epsilon(DELTA) <= EPSILON
    weight = plain.table.weight.detach()
    scores = (weight.full_tensor() if sharded else weight).flatten().double().numpy()
    return lower_bound(scores[included], scores[~included])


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


def test_sampling_keeps_the_promise():
    assert 0.5 * EPSILON <= audited(rate=0.25, steps=16) <= EPSILON


def halve_noise(patch):
    add = noise.noised
    patch.setattr(noise, "noised", lambda named, std, randomness: add(named, std / 2, randomness))


def double_bound(patch):
    factors = clipping.Clipping.factors
    patch.setattr(
        clipping.Clipping,
        "factors",
        lambda self, *given: factors(dataclasses.replace(self, bound=2 * self.bound), *given),
    )


@pytest.mark.parametrize("fault", [halve_noise, double_bound])
@pytest.mark.parametrize("options", [{}, {"records_each": 2}, {"rate": 0.25, "steps": 16}], ids=str)
def test_a_planted_fault_breaks_the_promise(fault, options, monkeypatch):
    fault(monkeypatch)
    assert audited(**options) > EPSILON


def audit_shards():
    assert 0.85 * EPSILON <= audited(sharded=True) <= EPSILON
    for fault in (halve_noise, double_bound):
        with pytest.MonkeyPatch.context() as patch:
            fault(patch)
            assert audited(sharded=True) > EPSILON


def test_two_fsdp2_ranks():
    run_on_ranks(audit_shards, 2)

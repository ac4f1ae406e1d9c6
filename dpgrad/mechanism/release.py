"""The only place that makes a gradient."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor

from dpgrad.distributed import Hosts
from dpgrad.kernels import downloading
from dpgrad.mechanism import agreement
from dpgrad.mechanism.clipped_sum import ClippedSum
from dpgrad.mechanism.clipping import Clipping
from dpgrad.mechanism.ledger import Ledger
from dpgrad.mechanism.metrics import MORE_NOISE, Meter
from dpgrad.mechanism.noise import Noise, add_noise
from dpgrad.mechanism.randomness import Randomness


@dataclass(frozen=True)
class Mechanism:
    """What stays the same over the steps of a run."""

    noise: Noise
    randomness: Randomness
    ledger: Ledger
    hosts: Hosts
    meter: Meter = field(default_factory=Meter)


class Released(NamedTuple):
    """What a step gives beside its gradient."""

    next_bound: Callable[[], float] | None  # Under adaptive clipping. It waits for the device.
    metrics: Tensor | None  # As `Meter.noised` gives them.


def release(total: ClippedSum, noise_multiplier: float, batch_size: float | None, by: Mechanism) -> Released:
    """The ranks agree on the step; it is accounted; it is noised. In that order.

    Each parameter then has its `.grad`. Whatever else is released takes its share of the noise from that.
    """
    logical_batch, topology, clipping, ledger = total.logical_batch, total.topology, total.clipping, by.ledger
    rate = (
        1.0 if logical_batch is None else logical_batch.sampling.rate
    )  # Of units that the user chose, nothing is known.
    agreement.confirm(by.hosts, total, noise_multiplier, ledger.next_stream)
    ledger.require_unit(by_users=logical_batch is not None and logical_batch.sampling.population.by_users)
    due = by.noise.admit(logical_batch, (noise_multiplier, clipping.bound), metered=total.tally is not None)
    if due:
        ledger.require_budget(noise_multiplier, rate)

    if logical_batch is not None:
        assert not logical_batch.is_released and total.added == total.parts
        logical_batch.is_released = True
    stream = ledger.take_stream(-1 if logical_batch is None else logical_batch.index.number)
    if due:
        ledger.note_cycles(by.noise.cycles)
        ledger.spend(by.randomness.name, noise_multiplier, rate)
    if ledger.setup is not None:
        ledger.setup = replace(ledger.setup, max_grad_norm=clipping.bound)
    if total.unconfirmed:
        ledger.suspend(by.randomness.name)
    if total.vouched:
        ledger.note_unchecked()

    next_bound = metrics = None
    if clipping.adaptive is not None:
        assert total.votes is not None and batch_size is not None
        noise_multiplier, votes_std = clipping.adaptive.split_noise(noise_multiplier, batch_size)
        votes = downloading(topology.total(total.votes[None]))
        next_bound = functools.partial(
            _next_bound, clipping, votes, (stream, votes_std, by.randomness), batch_size
        )
    if total.tally is not None:
        assert (
            logical_batch is not None and len(total.tally.losses) == len(total.tally.clipped) == total.parts
        )
        noise = stream, noise_multiplier, by.randomness
        metrics = by.meter.noised(total.tally, topology, noise, logical_batch.sampling.batch_size)
        noise_multiplier *= MORE_NOISE
    names, parameters = topology.shard_names, topology.parameters
    shards = ((names[index], part, parameters[index].dtype) for index, part in total.results())
    gradients = by.noise.add(shards, stream, noise_multiplier * clipping.bound / total.divisor, by.randomness)
    for index in total.indices:
        parameters[index].grad = topology.as_gradient(index, gradients[names[index]])
    return Released(next_bound, metrics)


def _next_bound(
    clipping: Clipping, votes: Callable[[], Tensor], noise: tuple[int, float, Randomness], batch_size: float
) -> float:
    (stream, std, randomness), noised = noise, votes().clone()
    add_noise([(("votes", stream), noised)], std, randomness)
    assert clipping.adaptive is not None
    return clipping.adaptive.updated(clipping.bound, float(noised), batch_size)

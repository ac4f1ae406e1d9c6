"""Gaussian noise. A value depends on the key, the stream's name and its element's index alone.

The CPU draws from AES (`host`), and an accelerator from Philox (`philox`, or the kernel in `fused`).
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Protocol

import torch
from torch import Tensor

from dpgrad.forms import Total
from dpgrad.mechanism.noise import host, philox
from dpgrad.mechanism.randomness import Randomness
from dpgrad.mechanism.sampling import LogicalBatch

# One rank's part of a parameter's sum, with its name and type. Ranks that hold the same part name it alike.
Shard = tuple[tuple[int, ...], Total, torch.dtype]


class Noise(Protocol):
    cycles: Mapping[str, int]  # What the ledger must know of it, by the names in `accounting.base.CYCLES`.

    def admit(self, logical_batch: LogicalBatch | None, scale: tuple[float, float], *, metered: bool) -> bool:
        """Refuse a step for which this noise gives no guarantee. False if an earlier one has paid for it.

        `scale` is the noise multiplier and the bound. A `metered` step also releases its metrics.
        """

    def add(
        self, shards: Iterable[Shard], step: int, std: float, randomness: Randomness
    ) -> dict[Any, Tensor]:
        """Each shard's total with its noise, by name. No `step` comes twice under one key."""


class IndependentNoise:
    """N(0, std²) in every coordinate, afresh at each step."""

    cycles: Mapping[str, int] = MappingProxyType({})

    def admit(self, logical_batch: LogicalBatch | None, scale: tuple[float, float], *, metered: bool) -> bool:
        return True

    def add(
        self, shards: Iterable[Shard], step: int, std: float, randomness: Randomness
    ) -> dict[Any, Tensor]:
        named = ((("noise", step, *name), total, dtype) for name, total, dtype in shards)
        return {name[2:]: values for name, values in noised(named, std, randomness).items()}


def noised(
    named: Iterable[tuple[object, Total, torch.dtype]],
    std: float,
    randomness: Randomness,
    window: Sequence[tuple[int, float]] = (),
) -> dict[Any, Tensor]:
    """Each total plus independent N(0, std²) in every element, and only then rounded to its type.

    The totals are used up. Equal names give equal noise, so a name may be used once, or once on each replica.
    With a `window` of steps and their weights, the noise is the weighted sum of one draw for each, and it is
    a step and a name together that always give the same.
    """

    def draws(names: Sequence[object]) -> list[tuple[Sequence[object], float]]:
        each = [([("window", step, name) for name in names], std * weight) for step, weight in window]
        return [*each] or [(names, std)]

    groups = defaultdict(list)
    for name, total, dtype in named:
        groups[total.kind, dtype].append((name, total))
    results: dict[object, Tensor] = {}
    rest: list[tuple[object, Tensor, torch.dtype]] = []
    while groups:  # So that each group's totals are freed before the next one's results are made.
        (_, dtype), members = groups.popitem()
        names, totals = zip(*members, strict=True)
        like, found = totals[0].like, None
        if std != 0 and like.numel() and _by_philox(like, randomness):
            streams = [(philox.streams_of(randomness, each), scale) for each, scale in draws(names)]
            found = philox.NOISE.attempt(like, totals, streams, dtype)
        if found is None:
            rest += [(name, total.summed(), dtype) for name, total in members]
        else:
            results.update(zip(names, found, strict=True))
    for each, scale in draws([name for name, _, _ in rest]):
        add_noise(
            [(name, summed) for name, (_, summed, _) in zip(each, rest, strict=True)], scale, randomness
        )
    return results | {name: summed.to(dtype) for name, summed, dtype in rest}


def add_noise(named: Sequence[tuple[object, Tensor]], std: float, randomness: Randomness) -> None:
    """The same noise, added in place to contiguous float32 or float64 tensors without a kernel."""
    if std == 0:
        return
    there = [(name, tensor) for name, tensor in named if _by_philox(tensor, randomness)]
    streams = philox.streams_of(randomness, [name for name, _ in there])
    philox.add_noise([(stream, t) for stream, (_, t) in zip(streams, there, strict=True)], std)
    host.add_noise([(name, t) for name, t in named if not _by_philox(t, randomness)], std, randomness)


def _by_philox(tensor: Tensor, randomness: Randomness) -> bool:
    """Philox's 32-bit words are too coarse for float64. A simulated tensor has no values to fill."""
    on_host = tensor.is_cpu and type(tensor) is Tensor
    return tensor.is_meta or not (on_host or randomness.secure or tensor.dtype == torch.float64)

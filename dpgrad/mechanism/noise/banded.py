"""Noise that later steps take back in part. `accounting/bands.py` has the argument for its guarantee."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from dpgrad.forms import Total, full_precision
from dpgrad.kernels import uploaded
from dpgrad.mechanism.noise import Shard, noised
from dpgrad.mechanism.noise.cycles import InCycles
from dpgrad.mechanism.randomness import Randomness


class BandedNoise(InCycles):
    """`strategy` has at least two entries, and unit norm."""

    option = "noise_bands"

    def __init__(self, strategy: Sequence[float]) -> None:
        super().__init__(len(strategy))
        self._strategy, self.cycles = tuple(strategy), {"noise_bands": len(strategy)}
        # Each shard's last b-1 values of y, `[b-1, elements]`. That of step t lies in row t mod b-1.
        # They are as secret as the key, and are never saved.
        self._earlier: dict[Any, Tensor] = {}

    def add(
        self, shards: Iterable[Shard], step: int, std: float, randomness: Randomness
    ) -> dict[Any, Tensor]:
        """After a failure in here, this object must not be used again."""
        stretch = self.stretch
        assert stretch is not None
        first, rows = self._strategy[0], len(self._strategy) - 1
        row = stretch.steps % rows
        weights = [-self._strategy[(row - other - 1) % rows + 1] / first for other in range(rows)]
        # A parameter that was frozen for a step starts afresh, which only shortens the filter's reach.
        earlier, self._earlier = self._earlier if stretch.steps else {}, {}
        parts = list(shards)
        for name, total, _ in parts:
            like = total.like
            self._earlier[name] = earlier.pop(name) if name in earlier else like.new_zeros(rows, like.numel())
        _carry_over(self._earlier.values(), row, weights)
        newest = {name: kept[row] for name, kept in self._earlier.items()}
        named = ((("noise", step, *name), Total(values), values.dtype) for name, values in newest.items())
        for name, values in noised(named, 1 / first, randomness).items():
            if values is not newest[name[2:]]:
                newest[name[2:]].copy_(values)
        results = {}
        while parts:  # So that each total is freed once it is rounded.
            name, total, dtype = parts.pop()
            summed = total.summed()
            results[name] = summed.add_(newest[name].view(summed.shape), alpha=std).to(dtype)
        stretch.steps += 1
        return results


def _carry_over(buffers: Iterable[Tensor], row: int, weights: list[float]) -> None:
    """Replace the oldest row of each by the weighted sum of all its rows."""
    placed: dict[tuple[torch.device, torch.dtype], Tensor] = {}
    for kept in buffers:
        if (kind := (kept.device, kept.dtype)) not in placed:
            placed[kind] = uploaded(weights, kept.dtype, kept.device)
        own = weights[row]
        with full_precision(kept.device):
            for others in (slice(0, row), slice(row + 1, len(weights))):
                if others.start < others.stop:
                    kept[row].addmv_(kept[others].T, placed[kind][others], beta=own)
                    own = 1.0
            if len(weights) == 1:
                kept[row].mul_(own)

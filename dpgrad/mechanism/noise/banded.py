"""Noise that later steps take back in part. `accounting/bands.py` has the argument for its guarantee."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dpgrad.errors import PrivacyError
from dpgrad.forms import Total, full_precision
from dpgrad.kernels import uploaded
from dpgrad.mechanism.noise import Shard, noised
from dpgrad.mechanism.randomness import Randomness
from dpgrad.mechanism.sampling import Cyclic, LogicalBatch


@dataclass
class _Correlation:
    """The steps whose noise hangs together. It is as secret as the key, and is never saved."""

    scale: tuple[float, float]  # Their noise multiplier and bound.
    first_step: int
    steps: int = 0
    # Each shard's last b-1 values of y, `[b-1, elements]`. That of step t lies in row t mod b-1.
    earlier: dict[Any, Tensor] = field(default_factory=dict)


class BandedNoise:
    """`strategy` has at least two entries, and unit norm."""

    def __init__(self, strategy: Sequence[float]) -> None:
        self._strategy = tuple(strategy)
        self._correlation: _Correlation | None = None

    def admit(self, logical_batch: LogicalBatch | None, noise_multiplier: float, bound: float) -> bool:
        bands, so_far = len(self._strategy), self._correlation
        if (
            logical_batch is None
            or not isinstance(logical_batch.sampling, Cyclic)
            or logical_batch.sampling.bands != bands
        ):
            raise PrivacyError(
                "This batch was drawn before the checkpoint was loaded, for another number of noise_bands. "
                "Start the loop over the loader again."
            )
        if so_far is None or not so_far.steps:
            self._correlation = _Correlation((noise_multiplier, bound), logical_batch.index.step)
            return True
        if (noise_multiplier, bound) != so_far.scale:
            raise PrivacyError(
                "With noise_bands, each step takes back some of the earlier noise, so noise_multiplier and "
                f"max_grad_norm must stay at {so_far.scale[0]!r} and {so_far.scale[1]!r}. Set them back, or "
                "use noise_bands=1."
            )
        if logical_batch.index.step != so_far.first_step + so_far.steps:
            raise PrivacyError(
                "A batch was skipped, or taken from the loader before the last pass over it had been stepped "
                "on. With noise_bands, a record could then come again too soon. Step on every batch in its "
                "order, also on an empty one, or use noise_bands=1. A new loop over the loader goes on at "
                "the right batch."
            )
        return so_far.steps % bands == 0

    def add(
        self, shards: Iterable[Shard], step: int, std: float, randomness: Randomness
    ) -> dict[Any, Tensor]:
        """After a failure in here, this object must not be used again."""
        correlation = self._correlation
        assert correlation is not None
        first, rows = self._strategy[0], len(self._strategy) - 1
        row = correlation.steps % rows
        weights = [-self._strategy[(row - other - 1) % rows + 1] / first for other in range(rows)]
        # A parameter that was frozen for a step starts afresh, which only shortens the filter's reach.
        earlier, correlation.earlier = correlation.earlier, {}
        parts = list(shards)
        for name, total, _ in parts:
            like = total.like
            kept = earlier.pop(name) if name in earlier else like.new_zeros(rows, like.numel())
            correlation.earlier[name] = kept
        _carry_over(correlation.earlier.values(), row, weights)
        newest = {name: kept[row] for name, kept in correlation.earlier.items()}
        named = ((("noise", step, *name), Total(values), values.dtype) for name, values in newest.items())
        for name, values in noised(named, 1 / first, randomness).items():
            if values is not newest[name[2:]]:
                newest[name[2:]].copy_(values)
        results = {}
        while parts:  # So that each total is freed once it is rounded.
            name, total, dtype = parts.pop()
            summed = total.summed()
            results[name] = summed.add_(newest[name].view(summed.shape), alpha=std).to(dtype)
        correlation.steps += 1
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

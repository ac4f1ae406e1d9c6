"""Noise that later steps draw again, and take back in part. `accounting/window.py` has its guarantee."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from dpgrad.accounting.window import Window
from dpgrad.errors import PrivacyError
from dpgrad.mechanism.noise import Shard, noised
from dpgrad.mechanism.noise.cycles import InCycles
from dpgrad.mechanism.randomness import Randomness
from dpgrad.mechanism.sampling import LogicalBatch


class WindowedNoise(InCycles):
    """It holds the numbers of the last steps' streams, and no values.

    A parameter that was frozen meanwhile takes back noise that it never got. The guarantee holds as if that
    had been released.
    """

    option = "noise_window"

    def __init__(self, window: Window) -> None:
        super().__init__(window.bins, window.steps)
        self.cycles = {"noise_window": len(window.weights), "noise_bins": window.bins}
        self._weights = window.weights
        self._streams: list[int] = []  # The newest first.

    def admit(self, logical_batch: LogicalBatch | None, scale: tuple[float, float], *, metered: bool) -> bool:
        due = super().admit(logical_batch, scale, metered=metered)
        assert self.stretch is not None
        # The gradient makes up for the metrics' share only on average over the cycles.
        if metered != self.stretch.metered:
            raise PrivacyError(
                "With noise_window, a run cannot change between `updates` and a plain loop, because the "
                "first adds more noise to pay for its metrics. Use one of the two throughout."
            )
        return due

    def add(
        self, shards: Iterable[Shard], step: int, std: float, randomness: Randomness
    ) -> dict[Any, Tensor]:
        stretch = self.stretch
        assert stretch is not None
        self._streams = [step, *self._streams[: min(stretch.steps, len(self._weights) - 1)]]
        # Another type turns a stream's bits into other values, and so needs streams of its own.
        named = (((str(total.like.dtype), *name), total, dtype) for name, total, dtype in shards)
        results = noised(named, std, randomness, list(zip(self._streams, self._weights, strict=False)))
        stretch.steps += 1
        return {name[1:]: values for name, values in results.items()}

"""Fits logical batches of varying size into a loop that counts a fixed number of batches a step."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader


class Slots:
    """Yields `per_step` slots for each of an epoch's `steps`. The last is true, and takes the step."""

    def __init__(self, loader: DataLoader[Any], per_step: int, steps: int) -> None:
        self.loader, self.dataset, self._per_step, self._steps = loader, loader.dataset, per_step, steps

    def __len__(self) -> int:
        return self._steps * self._per_step

    def __iter__(self) -> Iterator[bool]:
        return (place % self._per_step == 0 for place in range(1, len(self) + 1))

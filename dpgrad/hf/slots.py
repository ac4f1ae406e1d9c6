"""Fits logical batches of varying size into a loop that counts a fixed number of batches a step."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from dpgrad.mechanism.sampling import Microbatch
from dpgrad.training.loader import PrivateLoader, with_microbatches

# Microbatches, each with its number of real records.
Slot = Iterator[tuple[Any, int]]


class Slots:
    """Yields `per_step` slots for each of an epoch's `steps`. The last holds its microbatches, the rest none.

    The Trainer fetches a step's slots ahead, but a microbatch is only taken from the loader when its turn
    comes.
    """

    def __init__(self, loader: DataLoader[Any], per_step: int, steps: int) -> None:
        self.loader, self.dataset, self._per_step = loader, loader.dataset, per_step
        self._steps, self._stream = steps, _endless(loader)

    def __len__(self) -> int:
        return self._steps * self._per_step

    def __iter__(self) -> Iterator[Slot]:
        for place in range(1, len(self) + 1):
            yield iter(()) if place % self._per_step else self._logical_batch()

    def _logical_batch(self) -> Slot:
        for inputs, microbatch in self._stream:
            yield inputs, microbatch.real
            if microbatch.last:
                return


def _endless(loader: DataLoader[Any]) -> Iterator[tuple[Any, Microbatch]]:
    """Poisson draws are independent, so the Trainer's epochs need not line up with the loader's."""
    assert isinstance(loader, PrivateLoader)
    while True:
        yield from with_microbatches(loader)

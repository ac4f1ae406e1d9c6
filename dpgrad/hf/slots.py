"""Fits logical batches of varying size into a loop that counts a fixed number of batches a step."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from dpgrad.sampling import PrivateLoader

# Microbatches, each with its number of real records.
Slot = Iterator[tuple[Any, int]]


class Slots:
    """Yields `per_step` slots for each logical batch. The last holds its microbatches, and the rest none.

    The Trainer fetches a step's slots ahead, but a microbatch is only taken from the loader when its turn
    comes. So it is still recognised after it was copied to a device.
    """

    def __init__(self, loader: DataLoader[Any], per_step: int) -> None:
        self.loader, self.dataset, self._per_step = loader, loader.dataset, per_step
        self._stream = _endless(loader)

    def __len__(self) -> int:
        return len(self.loader) * self._per_step

    def __iter__(self) -> Iterator[Slot]:
        for place in range(1, len(self) + 1):
            yield iter(()) if place % self._per_step else self._logical_batch()

    def _logical_batch(self) -> Slot:
        assert isinstance(self.loader, PrivateLoader)
        for inputs in self._stream:
            ticket = self.loader._tickets._open[-1]
            yield inputs, ticket.real
            if ticket.last:
                return


def _endless(loader: DataLoader[Any]) -> Iterator[Any]:
    """Poisson draws are independent, so the Trainer's epochs need not line up with the loader's."""
    while True:
        yield from loader

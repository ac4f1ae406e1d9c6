"""Which records each step trains on.

Every rank holds the same secret key, draws the same logical batch from it, and takes its own share.
So the ranks need no message to agree on the number of microbatches.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from dpgrad.randomness import Randomness


def poisson_sample(
    count: int, rate: float, uniforms: Callable[[int], NDArray[np.float64]]
) -> NDArray[np.int64]:
    """Each of `range(count)` with probability `rate`, independently, in ascending order.

    The gaps between members are geometric, so a draw costs its own size, and tiny rates are exact.
    """
    if rate >= 1:
        return np.arange(count)
    found, last = [], -1.0
    while last < count:
        expected = (count - last) * rate
        gaps = np.floor(np.log(uniforms(int(expected + 4 * math.sqrt(expected)) + 8)) / math.log1p(-rate))
        members = last + np.cumsum(gaps + 1)
        found.append(members[members < count].astype(np.int64))
        last = members[-1]
    return np.concatenate(found)


class Sampler:
    """Draws logical batches from `population`, a list of indices into the data set.

    `order` is "poisson", or "shuffled" or "fixed" for batches of one size, which claim no amplification.
    """

    def __init__(
        self,
        population: Sequence[int],
        batch_size: float,
        randomness: Randomness,
        *,
        order: str = "poisson",
        drop_last: bool = False,
    ) -> None:
        self.population, self.batch_size, self.order = population, batch_size, order
        self._randomness = randomness
        batches = round(len(population) / batch_size, 9)
        self.steps_per_epoch = int(batches) if drop_last and order != "poisson" else math.ceil(batches)
        self.start = 0  # The position at which the next epoch begins: above 0 only after a resume.
        # A draw's number names its random stream. An engine hands out its own, which outlast a resume.
        self.next_number: Callable[[], int] = itertools.count().__next__

    @property
    def rate(self) -> float:
        """The probability with which the accountant must assume a record to be in a step."""
        return self.batch_size / len(self.population) if self.order == "poisson" else 1.0

    def epoch(self) -> Iterator[tuple[int, int, list[int]]]:
        """Each logical batch's number in the run, its position in the epoch, and its records."""
        start, self.start = self.start % self.steps_per_epoch, 0
        count, size = len(self.population), int(self.batch_size)
        for position in range(start, self.steps_per_epoch):
            number = self.next_number()
            if self.order == "shuffled" and position == start:
                order = np.argsort(self._randomness.uniforms("order", number - start)(count))
            if self.order == "poisson":
                members = poisson_sample(count, self.rate, self._randomness.uniforms("draw", number))
            else:
                members = np.arange(position * size, min((position + 1) * size, count))
                members = order[members] if self.order == "shuffled" else members
            yield number, position, [int(self.population[member]) for member in members.tolist()]

"""Which units each step trains on, and in which rows. A unit is a record, or a user.

Every rank holds the same secret key, makes the same logical batch from it, and takes its own share. So the
ranks need no message to find the number of microbatches.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpgrad.accounting.history import steps_per_epoch
from dpgrad.mechanism.randomness import Randomness

Units = NDArray[np.int64]
Uniforms = Callable[[int], NDArray[np.float64]]


class BatchIndex(NamedTuple):
    """A logical batch's number, which no other has, and its position in one pass over the loader."""

    number: int
    position: int
    first: int  # The number with which that pass began, or would have begun before a resume.
    step: int = 0  # Its place among the steps, which leaves out the batches that were only looked at.


class Population:
    """The units that can be drawn: here records, by their indices in the data set.

    Ranks that number them differently have another `digest`. `first` is the index of some record.
    """

    by_users, most_records = False, 1  # The latter is what one unit may bring to a logical batch.

    def __init__(self, units: Sequence[int], *context: ArrayLike) -> None:
        self._units = None if units == range(len(units)) else np.asarray(units, dtype=np.int64)
        self.size, self.first = len(units), next(iter(units), 0)
        self.digest = digest([self.size], () if self._units is None else self._units, *context)

    def at(self, places: Units) -> Units:
        return places if self._units is None else self._units[places]

    def records(self) -> Units:
        return self.at(np.arange(self.size))

    def brought(self, units: Units, uniforms: Uniforms) -> list[list[int]] | None:
        """The records that each of these units brings to a logical batch. None if each is one itself."""
        return None


class Sampling(Protocol):
    """Pure: `sample` gives the same answer on every rank, however often it is asked."""

    @property
    def population(self) -> Population: ...

    @property
    def batch_size(self) -> float:
        """The expected number of units in a logical batch."""

    @property
    def rate(self) -> float:
        """The probability with which the accountant must assume a unit to be in a logical batch."""

    @property
    def steps_per_epoch(self) -> int: ...

    def sample(self, index: BatchIndex, randomness: Randomness) -> Units: ...

    def eligible(self, index: BatchIndex, randomness: Randomness) -> int:
        """How many units had that probability in this logical batch."""


@dataclass(frozen=True)
class Poisson:
    population: Population
    batch_size: float

    @property
    def rate(self) -> float:
        return self.batch_size / self.population.size

    @property
    def steps_per_epoch(self) -> int:
        return steps_per_epoch(self.rate)

    def sample(self, index: BatchIndex, randomness: Randomness) -> Units:
        uniforms = randomness.uniforms("draw", index.number)
        return self.population.at(poisson_sample(self.population.size, self.rate, uniforms))

    def eligible(self, index: BatchIndex, randomness: Randomness) -> int:
        return self.population.size


@dataclass(frozen=True)
class Cyclic(Poisson):
    """Each unit joins one of the `groups`, independently. The steps Poisson-sample the groups in turn."""

    groups: int
    _members: dict[str, list[Units]] = field(default_factory=dict, repr=False, compare=False)  # By key.

    @property
    def rate(self) -> float:
        return min(self.groups * super().rate, 1.0)

    @property
    def steps_per_epoch(self) -> int:
        return steps_per_epoch(super().rate)

    def sample(self, index: BatchIndex, randomness: Randomness) -> Units:
        group, uniforms = self._group(index, randomness), randomness.uniforms("draw", index.number)
        return self.population.at(group[poisson_sample(len(group), self.rate, uniforms)])

    def eligible(self, index: BatchIndex, randomness: Randomness) -> int:
        return len(self._group(index, randomness))

    def _group(self, index: BatchIndex, randomness: Randomness) -> Units:
        if randomness.name not in self._members:
            chances = randomness.uniforms("groups", self.groups)(self.population.size)
            joined = (chances * self.groups).astype(np.int64) % self.groups
            ends = np.cumsum(np.bincount(joined, minlength=self.groups))
            self._members[randomness.name] = np.split(np.argsort(joined, kind="stable"), ends[:-1])
        return self._members[randomness.name][index.step % self.groups]


class Bins(Cyclic):
    """Each step takes its whole group, so a unit is in one step of each epoch, and always the same."""

    @property
    def rate(self) -> float:
        return 1.0

    @property
    def steps_per_epoch(self) -> int:
        return self.groups


def poisson_sample(count: int, rate: float, uniforms: Uniforms) -> Units:
    """Each of `range(count)` with probability `rate`, independently, in ascending order.

    The gaps between members are geometric, so a logical batch costs its own size, and tiny rates are exact.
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


class FixedBatches:
    """Batches of one size. They claim no amplification, so their order is no part of the guarantee."""

    rate = 1.0

    def __init__(self, population: Population, batch_size: float, *, shuffled: bool, drop_last: bool) -> None:
        self.population, self.batch_size, self._shuffled = population, batch_size, shuffled
        whole = int(population.size // batch_size)
        self.steps_per_epoch = whole if drop_last else steps_per_epoch(batch_size / population.size)
        self._shuffle: tuple[object, Units] = None, np.arange(0)  # The latest, and what it is for.

    def sample(self, index: BatchIndex, randomness: Randomness) -> Units:
        count, size = self.population.size, int(self.batch_size)
        places = np.arange(index.position * size, min((index.position + 1) * size, count))
        if self._shuffled:
            if self._shuffle[0] != (epoch := (randomness.name, index.first)):
                self._shuffle = epoch, np.argsort(randomness.uniforms("order", index.first)(count))
            places = self._shuffle[1][places]
        return self.population.at(places)

    def eligible(self, index: BatchIndex, randomness: Randomness) -> int:
        return self.population.size


@dataclass(eq=False)
class LogicalBatch:
    """One logical batch. It is released at most once."""

    index: BatchIndex
    units: Units
    sampling: Sampling
    key_name: str
    eligible: int
    brought: list[list[int]] | None = field(default=None, repr=False)  # Each user's records.
    is_released: bool = False

    @property
    def records(self) -> int:
        return len(self.units) if self.brought is None else sum(map(len, self.brought))

    @classmethod
    def made(cls, sampling: Sampling, index: BatchIndex, randomness: Randomness) -> "LogicalBatch":
        units = sampling.sample(index, randomness)
        brought = sampling.population.brought(units, randomness.uniforms("records", index.number))
        return cls(index, units, sampling, randomness.name, sampling.eligible(index, randomness), brought)


@dataclass(frozen=True)
class Padding:
    """The collate function gave this row `count` positions along `dim`, to be as wide as the others."""

    row: int
    count: int
    width: int
    dim: int
    left: bool
    values: tuple[float, ...] = ()  # What it padded with.
    spared: frozenset[tuple[object, ...]] = (
        frozenset()
    )  # The paths of tensors that are about as wide by chance.
    record: int = 0  # The row's.


@dataclass(frozen=True, eq=False)
class Microbatch:
    """One of a logical batch's `parts`. Of its `rows` records, those after the first `real` are padding."""

    logical_batch: LogicalBatch
    part: int
    parts: int
    rows: int
    real: int
    paddings: tuple[Padding, ...] = ()  # Of the record that the others pad most, in each of its fields.
    fixed_rows: bool = False  # Whether all are padded to one number of rows.
    units: tuple[int, ...] | None = None  # Each real record's unit, unless each is one of its own.
    declared: bool = False  # Whether collate_fn has given some record several rows.

    @property
    def rows_vary(self) -> bool:
        """Whether one more unit in the data set could mean one more row."""
        sampling = self.logical_batch.sampling
        return (isinstance(sampling, Poisson) or sampling.population.by_users) and not self.fixed_rows

    @property
    def last(self) -> bool:
        return self.part == self.parts - 1


def digest(*arrays: ArrayLike) -> int:
    """48 bits that stand for lists of whole numbers, and that a float holds exactly."""
    hashed = hashlib.blake2b(digest_size=6)
    for array in arrays:
        values = np.asarray(array, dtype="<i8")
        hashed.update(values.size.to_bytes(8, "little") + values.tobytes())
    return int.from_bytes(hashed.digest(), "little")

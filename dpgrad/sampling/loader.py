"""The loader that `make_private` returns."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils import data

from dpgrad.errors import PrivacyError, require_count
from dpgrad.grad_sample import trees
from dpgrad.grad_sample.tickets import Draw, Ticket, Tickets
from dpgrad.randomness import Randomness
from dpgrad.sampling.sampler import Sampler

_KEPT_OPTIONS = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
)


class Microbatches:
    """A batch sampler: this rank's share of each draw, in as many parts as every other rank's."""

    def __init__(self, sampler: Sampler, rank: int, ranks: int, limit: int | None, *, pad: bool) -> None:
        if pad and limit is None:
            raise ValueError("pad_batches=True needs a size to pad to. Pass max_physical_batch_size too.")
        self.sampler, self.rank, self.ranks, self.pad = sampler, rank, ranks, pad
        self.limit = None if limit is None else require_count("max_physical_batch_size", limit)
        self.tickets: deque[Ticket] = deque()  # Of the microbatches that the workers are loading.

    def __len__(self) -> int:
        return self.sampler.steps_per_epoch

    def __iter__(self) -> Iterator[list[int]]:
        return self._epoch(self.tickets)

    def _epoch(self, tickets: deque[Ticket]) -> Iterator[list[int]]:
        population = self.sampler.population
        for number, position, records in self.sampler.epoch():
            parts = 1 if self.limit is None else max(math.ceil(len(records) / (self.ranks * self.limit)), 1)
            draw, own = Draw(number, position, self.sampler.rate, parts), records[self.rank :: self.ranks]
            for part in range(parts):
                real = own[len(own) * part // parts : len(own) * (part + 1) // parts]
                rows = self.limit if self.pad and self.limit else max(len(real), 1)
                tickets.append(Ticket(draw, part, rows, len(real)))
                yield real + [int(population[row % len(population)]) for row in range(rows - len(real))]


class PrivateLoader(data.DataLoader[Any]):
    """Yields microbatches, and tells the optimizer which draw each belongs to. Its length counts draws."""

    def __init__(self, original: data.DataLoader[Any], microbatches: Microbatches, tickets: Tickets) -> None:
        options = {name: getattr(original, name) for name in _KEPT_OPTIONS}
        super().__init__(original.dataset, batch_sampler=microbatches, **options)
        self._microbatches, self._tickets = microbatches, tickets

    @property
    def sample_rate(self) -> float:
        return self._microbatches.sampler.rate

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        tickets = self._microbatches.tickets = deque()
        self._tickets.restart()
        for batch in super().__iter__():
            self._tickets.issue(tickets.popleft(), trees.tensors(batch))
            yield batch


def sampler_for(loader: data.DataLoader[Any], randomness: Randomness, *, poisson: bool) -> Sampler:
    """A sampler over the records that `loader` would visit, or a refusal."""
    if not isinstance(loader, data.DataLoader):
        raise TypeError(f"data_loader must be a torch DataLoader, but is a {type(loader).__name__}.")
    if isinstance(loader.dataset, data.IterableDataset):
        raise PrivacyError(
            "An IterableDataset has no fixed list of records to sample from. Use a data set with "
            "__len__ and __getitem__."
        )
    if isinstance(loader, PrivateLoader):
        earlier = loader._microbatches.sampler
        population, batch_size, shuffled, drop_last = earlier.population, earlier.batch_size, True, False
    elif type(loader.batch_sampler) is data.BatchSampler:
        population = _population(loader.batch_sampler.sampler, len(loader.dataset))  # type: ignore[arg-type]
        batch_size, drop_last = loader.batch_sampler.batch_size, loader.batch_sampler.drop_last
        shuffled = not isinstance(loader.batch_sampler.sampler, data.SequentialSampler)
    else:
        raise PrivacyError(
            f"The loader's batch sampler ({type(loader.batch_sampler).__name__}) cannot be honoured: private "
            "training draws its own batches. Pass a loader with a plain batch_size."
        )
    if not 0 < batch_size <= len(population):
        raise ValueError(
            f"The batch size ({batch_size:g}) is above the number of records ({len(population)}), so it "
            "cannot be a sample of them. Lower it, or add records."
        )
    order = "poisson" if poisson else "shuffled" if shuffled else "fixed"
    return Sampler(population, batch_size, randomness, order=order, drop_last=drop_last)


def _population(sampler: Any, count: int) -> Sequence[int]:
    if type(sampler) is data.SubsetRandomSampler:
        indices = [range(count)[index] for index in map(int, sampler.indices)]
        if len(set(indices)) < len(indices):
            raise PrivacyError(
                "The SubsetRandomSampler lists a record twice, which would double its influence. Remove "
                "the repeats."
            )
        return indices
    plain = type(sampler) is data.SequentialSampler or (
        type(sampler) is data.RandomSampler and not sampler.replacement
    )
    if plain and len(sampler) == len(sampler.data_source) <= count:
        return range(len(sampler))
    remedy = "Remove it, and use torch.utils.data.Subset to leave records out."
    if isinstance(sampler, data.DistributedSampler):
        remedy = "Remove it: give every rank the whole data set, and the batch size over all ranks."
    raise PrivacyError(
        f"The loader's {type(sampler).__name__} cannot be honoured: private training draws every record "
        f"with the same probability. {remedy}"
    )

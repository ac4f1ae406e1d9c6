"""Reads from the user's loader which records there are, and how many a batch should have.

A unit is known by its indices. So no record may have two, and none may move once that matters.
"""

import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.utils import data

from dpgrad import accelerated
from dpgrad.errors import PrivacyError, require_choice
from dpgrad.mechanism.sampling import FixedBatches, Poisson, Population, Sampling
from dpgrad.training.loader import PrivateLoader, microbatches_of
from dpgrad.training.source import BatchSource
from dpgrad.training.user_ids import by_users

_SAMPLED, _DEEPEST = 16, 4


def sampling_for(
    loader: data.DataLoader[Any], *, poisson: bool, user_ids: Any = None, most_records: int | None = None
) -> Sampling:
    """Sampling from the records that `loader` would visit, or from their users; or a refusal."""
    require_choice("poisson_sampling", poisson, (True, False))
    population = population_of(loader, repeats=user_ids is not None)
    if isinstance(loader, PrivateLoader):
        batch_size, shuffled, drop_last = microbatches_of(loader).source.sampling.batch_size, True, False
    else:
        batches = accelerated.whole_batches(loader)
        batch_size, drop_last = batches.batch_size, batches.drop_last
        shuffled = not isinstance(batches.sampler, data.SequentialSampler)
    if population.size and (user_ids is not None or most_records is not None):
        population = by_users(population, len(loader.dataset), user_ids, most_records)  # type: ignore[arg-type]
    if population.by_users and batch_size > population.size:
        raise ValueError(
            f"The batch size ({batch_size:g}) counts users, and is above their number ({population.size}). "
            "Lower it."
        )
    if not 0 < batch_size <= population.size:
        raise ValueError(
            f"The batch size ({batch_size:g}) is above the number of records ({population.size}), so it "
            "cannot be a sample of them. Lower it, or add records."
        )
    if poisson:
        return Poisson(population, batch_size)
    return FixedBatches(population, batch_size, shuffled=shuffled, drop_last=drop_last)


def population_of(loader: data.DataLoader[Any], *, repeats: bool) -> Population:
    """The records that `loader` would visit. With `repeats`, one may be there twice, as its user's."""
    if not isinstance(loader, data.DataLoader):
        raise TypeError(f"data_loader must be a torch DataLoader, but is a {type(loader).__name__}.")
    refuse_stream(loader.dataset)
    if isinstance(loader, PrivateLoader):
        return microbatches_of(loader).source.sampling.population
    if type(batches := accelerated.whole_batches(loader)) is not data.BatchSampler:
        raise PrivacyError(
            f"The loader's batch sampler ({type(batches).__name__}) cannot be honoured: private "
            "training draws its own batches. Pass a loader with a plain batch_size."
        )
    units = _units(batches.sampler, len(loader.dataset))  # type: ignore[arg-type]
    population = Population(units, *_subsets(loader.dataset))
    if not repeats:
        refuse_repeats(loader.dataset, population.records())
    return population


def refuse_stream(dataset: Any) -> None:
    """Those of the `datasets` package are torch's too."""
    if isinstance(dataset, data.IterableDataset):
        raise PrivacyError(
            "The data set is streamed (an IterableDataset), so it has no fixed list of records to sample "
            "from. Load it without streaming=True, or store its records first: `list(stream)` holds them in "
            "memory, and `datasets.Dataset.from_generator(lambda: (yield from stream))` on disk. Any data "
            "set with __len__ and __getitem__ will do."
        )


def _subsets(dataset: Any) -> Iterator[Any]:
    """The indices by which the data set picks its records from others."""
    if isinstance(dataset, data.Subset):
        indices = dataset.indices.tolist() if hasattr(dataset.indices, "tolist") else list(dataset.indices)
        yield [index for index in indices if isinstance(index, numbers.Integral)]
        yield from _subsets(dataset.dataset)
    elif isinstance(dataset, data.ConcatDataset):
        for part in dataset.datasets:
            yield from _subsets(part)


def _units(sampler: Any, count: int) -> Sequence[int]:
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


def refuse_repeats(dataset: Any, indices: NDArray[np.int64]) -> None:
    by_source: dict[int, list[NDArray[Any]]] = {}
    for source, rows in sources_of(dataset, indices):
        by_source.setdefault(id(source), []).append(rows)
    for parts in by_source.values() if isinstance(dataset, (data.Subset, data.ConcatDataset)) else ():
        if len(np.unique(rows := np.concatenate(parts))) < len(rows):
            raise PrivacyError(
                "The data set lists a record several times, through a Subset or a ConcatDataset, which would "
                "multiply its influence. Remove the repeats. To oversample a class, give it a larger weight "
                "in the loss; for several views of a record, make them in the loop."
            )


def sources_of(dataset: Any, indices: NDArray[Any]) -> Iterator[tuple[Any, NDArray[Any]]]:
    """The data sets that really hold these records, each with its own indices."""
    if (
        isinstance(dataset, data.Subset)
        and (inner := np.asarray(dataset.indices)).dtype.kind in "iu"
        and inner.ndim == 1
    ):
        size = len(dataset.dataset) if hasattr(dataset.dataset, "__len__") else 0
        yield from sources_of(dataset.dataset, np.where(inner < 0, inner + size, inner)[indices])
    elif isinstance(dataset, data.ConcatDataset):
        ends = dataset.cumulative_sizes
        for part, start, end in zip(dataset.datasets, [0, *ends], ends, strict=False):
            yield from sources_of(part, indices[(indices >= start) & (indices < end)] - start)
    else:
        yield dataset, indices


class RecordOrder:
    """Users and correlated noise tie a unit to its indices for the whole run."""

    def __init__(self, dataset: Any, source: BatchSource) -> None:
        self._dataset, self._source = dataset, source
        self._sample = list(_sampled(dataset, len(dataset), 0))

    def require(self) -> None:
        tied = self._source.sampling.population.by_users or self._source.correlation is not None
        if tied and list(_sampled(self._dataset, len(self._dataset), 0)) != self._sample:
            raise PrivacyError(
                "The data set's records were reordered or replaced after make_private, so they no longer go "
                "with their user_ids, or with their groups under correlated noise. Leave them in their "
                "order: the private loader draws at random by itself."
            )


def _sampled(holder: Any, size: int, depth: int) -> Iterator[Any]:
    """Some entries of each list or array in the data set that has one for every record."""
    if (
        isinstance(holder, (list, Tensor, np.ndarray))
        and getattr(holder, "ndim", None) != 0
        and len(holder) == size
    ):
        plain = not isinstance(holder, Tensor) or not (
            holder.is_sparse or holder.is_sparse_csr or holder.is_meta
        )
        for place in sorted({size * turn // _SAMPLED for turn in range(_SAMPLED)}) if plain and size else ():
            entry = holder[place]
            if isinstance(holder, list):
                yield entry if type(entry) in (int, str) else id(entry)
            else:
                yield (
                    str(entry.reshape(-1)[:: max(entry.reshape(-1).shape[0] // _SAMPLED, 1)].tolist())
                    if hasattr(entry, "reshape")
                    else str(entry)
                )
    elif isinstance(holder, data.ConcatDataset):
        for part in holder.datasets:
            yield from _sampled(part, len(part), depth)  # type: ignore[arg-type]
    elif isinstance(holder, data.Subset):
        yield from _sampled(holder.indices, size, depth)
        yield from _sampled(holder.dataset, len(holder.dataset), depth)  # type: ignore[arg-type]
    elif depth < _DEEPEST and not callable(holder):
        parts = holder if isinstance(holder, (tuple, dict)) else getattr(holder, "__dict__", ())
        for part in list(parts.values() if isinstance(parts, dict) else parts)[: 4 * _SAMPLED]:
            yield from _sampled(part, size, depth + 1)

"""Reads from the user's loader which records there are, and how many a batch should have."""

import numbers
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils import data

from dpgrad.errors import PrivacyError, require_choice
from dpgrad.mechanism.sampling import FixedBatches, Poisson, Population, Sampling
from dpgrad.training import accelerated
from dpgrad.training.loader import PrivateLoader, microbatches_of
from dpgrad.training.record_order import refuse_repeats
from dpgrad.training.user_ids import by_users


def sampling_for(
    loader: data.DataLoader[Any], *, poisson: bool, user_ids: Any = None, most_records: int | None = None
) -> Sampling:
    """Sampling from the records that `loader` would visit, or from their users; or a refusal."""
    require_choice("poisson_sampling", poisson, (True, False))
    if not isinstance(loader, data.DataLoader):
        raise TypeError(f"data_loader must be a torch DataLoader, but is a {type(loader).__name__}.")
    if isinstance(loader.dataset, data.IterableDataset):
        raise PrivacyError(
            "An IterableDataset has no fixed list of records to sample from. Use a data set with "
            "__len__ and __getitem__."
        )
    batches = accelerated.whole_batches(loader)
    if isinstance(loader, PrivateLoader):
        earlier = microbatches_of(loader).supply.sampling
        population, batch_size, shuffled, drop_last = earlier.population, earlier.batch_size, True, False
    elif type(batches) is data.BatchSampler:
        units = _units(batches.sampler, len(loader.dataset))  # type: ignore[arg-type]
        population = Population(units, *_subsets(loader.dataset))
        if user_ids is None:
            refuse_repeats(loader.dataset, population.records())
        batch_size, drop_last = batches.batch_size, batches.drop_last
        shuffled = not isinstance(batches.sampler, data.SequentialSampler)
    else:
        raise PrivacyError(
            f"The loader's batch sampler ({type(batches).__name__}) cannot be honoured: private "
            "training draws its own batches. Pass a loader with a plain batch_size."
        )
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

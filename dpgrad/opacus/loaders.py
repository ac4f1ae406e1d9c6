"""Opacus's Poisson loader, and its way of asking for microbatches."""

import itertools
import warnings
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from dpgrad.distributed.hosts import from_first_rank
from dpgrad.errors import PrivacyError, require_count, require_number
from dpgrad.mechanism.randomness import Randomness, new_secret
from dpgrad.mechanism.sampling import Poisson
from dpgrad.opacus_members import Guarded
from dpgrad.training.loader import (
    KEPT_OPTIONS,
    Cut,
    FailedRead,
    Microbatches,
    PrivateLoader,
    batches_of,
    collated,
    microbatches_of,
    with_limit,
)
from dpgrad.training.optimizer import DPOptimizer, run_behind
from dpgrad.training.records import sampling_for
from dpgrad.training.run import Run
from dpgrad.training.source import BatchSource

_Marked = Generator[tuple[Any, bool] | FailedRead, None, None]


class DPDataLoader(PrivateLoader, Guarded):
    """A loader that draws each record independently. `make_private` takes it, and keeps its rate.

    Used without an engine, it yields a batch of no rows where it draws none.

    Args:
        dataset: The records.
        sample_rate: The chance of each to be in a batch.
        drop_last: Accepted for Opacus scripts. It has no effect.
        generator: A seeded generator makes the sampling repeat.
        distributed: Every rank builds the loader, and gets its share of each logical batch.
        batch_first: False if batches have their records along dimension 1.
        rand_on_empty: Accepted for Opacus scripts. It has no effect.
        **options: `DataLoader`'s, apart from those that choose the batches.
    """

    def __init__(
        self,
        dataset: Dataset[Any],
        *,
        sample_rate: float,
        drop_last: bool = False,
        generator: torch.Generator | None = None,
        distributed: bool = False,
        batch_first: bool = True,
        rand_on_empty: bool = False,
        **options: Any,
    ) -> None:
        if unknown := options.keys() - set(KEPT_OPTIONS):
            raise TypeError(f"DPDataLoader got an unexpected keyword argument {min(unknown)!r}.")
        rate = require_number("sample_rate", sample_rate, at_most=1)
        self._set_up(DataLoader(dataset, **options), rate, generator, distributed, batch_first)

    @classmethod
    def from_data_loader(
        cls,
        data_loader: DataLoader[Any],
        *,
        distributed: bool = False,
        generator: torch.Generator | None = None,
        batch_first: bool = True,
        rand_on_empty: bool = False,
    ) -> "DPDataLoader":
        """Build one from a plain loader.

        Args:
            data_loader: Gives the records, the expected batch size and the other options.
            distributed: As for `DPDataLoader`.
            generator: As for `DPDataLoader`.
            batch_first: As for `DPDataLoader`.
            rand_on_empty: As for `DPDataLoader`.
        """
        if cls.__init__ is not DPDataLoader.__init__:
            raise PrivacyError(
                f"from_data_loader would not call the `__init__` of {cls.__name__}. Call "
                f"{cls.__name__}(dataset, sample_rate=batch_size / len(dataset)) instead."
            )
        loader = cls.__new__(cls)
        loader._set_up(data_loader, None, generator, distributed, batch_first)
        return loader

    def _set_up(
        self,
        template: DataLoader[Any],
        rate: float | None,
        generator: torch.Generator | None,
        distributed: bool,
        batch_first: bool,
    ) -> None:
        secret = from_first_rank(new_secret(generator)) if distributed else new_secret(generator)
        cut = Cut(dist.get_rank(), dist.get_world_size()) if distributed else Cut()
        sampling = sampling_for(template, poisson=True)
        if rate is not None:
            sampling = Poisson(sampling.population, rate * sampling.population.size)
        source = BatchSource(sampling, Randomness(*secret, secure=False), itertools.count().__next__)
        super().__init__(template, Microbatches(source, cut))
        self.distributed, self._record_dim = distributed, 0 if batch_first else 1

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return batches_of(_without_padding(self, self._record_dim))


def _without_padding(loader: PrivateLoader, dim: int) -> _Marked:
    """Each batch, and whether it ends its logical batch. No engine would give padding a weight of 0."""
    for item in collated(loader):
        if isinstance(item, FailedRead):
            yield item
            continue
        made, microbatch = item
        yield made.batch if microbatch.real else _emptied(made.batch, dim), microbatch.last


def _emptied(batch: Any, dim: int) -> Any:
    """A collated batch of one record, without that record."""
    if isinstance(batch, Tensor) and batch.ndim:
        return batch.narrow(min(dim, batch.ndim - 1), 0, 0)
    if isinstance(batch, Mapping):
        return type(batch)({key: _emptied(value, dim) for key, value in batch.items()})  # type: ignore[call-arg]
    if isinstance(batch, (list, tuple)):
        if len(batch) == 1 and isinstance(batch[0], (str, bytes, int, float)):
            return batch[:0]
        fields = [_emptied(field, dim) for field in batch]
        return type(batch)(*fields) if hasattr(batch, "_fields") else type(batch)(fields)
    raise PrivacyError(
        f"A logical batch was empty, and a batch that holds a {type(batch).__name__} cannot be made "
        "empty. Collate into tensors, or pass the loader to make_private."
    )


class _SignallingLoader:
    """Microbatches for a `DPOptimizer` that no engine tells where a logical batch ends."""

    def __init__(self, loader: DataLoader[Any], limit: int, run: Run) -> None:
        if loader.batch_sampler is None:
            raise ValueError("The loader has no batches to split. Give it a batch_size or a batch_sampler.")
        self.dataset, self._loader, self._limit, self._run = loader.dataset, loader, limit, run

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return batches_of(self._signalled())

    def _signalled(self) -> _Marked:
        _drop_half_done(self._run, 4)  # It must not join the next logical batch.
        for item in self._microbatches():
            if not isinstance(item, FailedRead):
                self._run.skips[:] = [not item[1]]
            yield item

    def _microbatches(self) -> _Marked:
        loader = self._loader
        if isinstance(loader, DPDataLoader):
            return _without_padding(with_limit(loader, self._limit), loader._record_dim)
        ends: deque[bool] = deque()

        def parts() -> Iterator[list[int]]:
            for records in loader.batch_sampler or ():
                for start in range(0, max(len(records), 1), self._limit):
                    ends.append(start + self._limit >= len(records))
                    yield records[start : start + self._limit]

        options = {name: getattr(loader, name) for name in KEPT_OPTIONS}
        return (
            (batch, ends.popleft()) for batch in DataLoader(self.dataset, batch_sampler=parts(), **options)
        )


def _drop_half_done(run: Run, stacklevel: int = 3) -> None:
    if run.drop_logical_batch():
        warnings.warn(
            "A logical batch was left before its last microbatch, and is dropped. If that happens often, "
            "large batches are taken less often than is accounted. Leave the loop only when optimizer.steps "
            "has grown.",
            stacklevel=stacklevel,
        )


def wrap_data_loader(*, data_loader: DataLoader[Any], max_batch_size: int, optimizer: DPOptimizer) -> Any:
    """A loader that yields microbatches, as with `make_private(max_physical_batch_size=)`.

    Its `len()` counts logical batches.

    Args:
        data_loader: The loader to cut up.
        max_batch_size: The most records in a microbatch.
        optimizer: From the same `make_private` as the loader, unless neither is from one.
    """
    limit = require_count("max_physical_batch_size", max_batch_size)
    if not isinstance(optimizer, DPOptimizer):
        raise TypeError(f"optimizer must be a DPOptimizer, but is a {type(optimizer).__name__}.")
    run = run_behind(optimizer)
    own = (
        data_loader
        if isinstance(data_loader, PrivateLoader) and not isinstance(data_loader, DPDataLoader)
        else None
    )
    if run.source is not (None if own is None else microbatches_of(own).source):
        raise PrivacyError(
            "The loader and the optimizer are not from the same make_private, so the sampling is not what "
            "is accounted. Pass the two that it returned."
        )
    run.largest_batch = limit
    return _SignallingLoader(data_loader, limit, run) if own is None else with_limit(own, limit)


class BatchMemoryManager:
    """`wrap_data_loader` as a context manager.

    Args:
        data_loader: As for `wrap_data_loader`.
        max_physical_batch_size: The most records in a microbatch.
        optimizer: As for `wrap_data_loader`.
    """

    def __init__(
        self, *, data_loader: DataLoader[Any], max_physical_batch_size: int, optimizer: DPOptimizer
    ) -> None:
        self.data_loader, self.optimizer = data_loader, optimizer
        self.max_physical_batch_size = max_physical_batch_size

    def __enter__(self) -> Any:
        return wrap_data_loader(
            data_loader=self.data_loader,
            max_batch_size=self.max_physical_batch_size,
            optimizer=self.optimizer,
        )

    def __exit__(self, *exception: object) -> None:
        _drop_half_done(run_behind(self.optimizer))

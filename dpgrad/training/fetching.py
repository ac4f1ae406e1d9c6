"""Fetches and collates a microbatch in one call, with secret random draws. Workers run this."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import Subset

from dpgrad.checks.collation import Collated, Collation
from dpgrad.generators import generators_of, seeded, undisturbed

Collate = Callable[[list[Any]], Any]
_CPU = torch.device("cpu")


class Request(NamedTuple):
    indices: list[int]
    seed: bytes  # For augmentations and masking, whose draws go by the records' order.


class Fetcher:
    """A data set whose items are batches. A `worker_init_fn` gets the real one's attributes.

    Where `__getitems__` returns a whole batch, and not a list of records, it counts as a part of collating.
    """

    def __init__(self, dataset: Any, collate: Collate, rows: int | None) -> None:
        inner = innermost(dataset)
        vars(self).update(
            _dataset=dataset,
            _holders=[inner, collate],
            _by_record=Collation(collate, rows),
            _by_index=Collation(partial(_fetched, dataset, collate), rows),
            _lists_records=None if getattr(inner, "__getitems__", None) else True,
        )

    def __getitem__(self, request: Request) -> Collated:
        dataset, indices = self._dataset, list(request.indices)
        if self._lists_records is None:
            with undisturbed(_CPU):
                trials = {count: dataset.__getitems__(indices[:1] * count) for count in (1, 2)}
            lists = all(isinstance(items, list) and len(items) == count for count, items in trials.items())
            vars(self)["_lists_records"] = lists
        with seeded(_CPU, generators_of(self._holders), request.seed):
            if not self._lists_records:
                return self._by_index(indices)
            many = getattr(dataset, "__getitems__", None)
            return self._by_record(many(indices) if many else [dataset[index] for index in indices])

    def __len__(self) -> int:
        return len(self._dataset)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Unpickling asks before there is a data set.
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)


def innermost(dataset: Any) -> Any:
    return innermost(dataset.dataset) if type(dataset) is Subset else dataset


def _fetched(dataset: Any, collate: Collate, indices: list[int]) -> Any:
    return collate(dataset.__getitems__(indices))


def as_it_is(collated: Collated) -> Collated:
    return collated

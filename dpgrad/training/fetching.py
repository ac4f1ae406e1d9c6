"""Data sets whose `__getitems__` returns a whole batch, where torch describes a list of records.

Their indices then stand for the records, and fetching counts as a part of collating.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.data import Subset

from dpgrad.grad_sample.probe.repeatable import undisturbed
from dpgrad.training.collation import Collated, Collation

Collate = Callable[[list[Any]], Any]


def fetchers(
    dataset: Any, collate: Collate, collation: Callable[[Collate], Collation]
) -> tuple[Any, Collate]:
    """The data set and the collate function for a plain loader."""
    inner = dataset
    while type(inner) is Subset:
        inner = inner.dataset
    if not getattr(inner, "__getitems__", None):
        return dataset, collation(collate)
    by_index = collation(partial(_fetched, dataset, collate))
    return _Watched(dataset), partial(_collated, collation(collate), by_index)


class _Indices(list[int]):
    pass


class _Watched:
    """Its first fetch shows which kind it is. A `worker_init_fn` gets the data set's attributes."""

    def __init__(self, dataset: Any) -> None:
        vars(self).update(_dataset=dataset, _lists_records=None)

    def __getitems__(self, indices: list[int]) -> Any:
        if self._lists_records is None:
            with undisturbed(torch.device("cpu")):
                trials = {count: self._dataset.__getitems__(indices[:1] * count) for count in (1, 2)}
            lists = all(isinstance(items, list) and len(items) == count for count, items in trials.items())
            vars(self)["_lists_records"] = lists
        return self._dataset.__getitems__(indices) if self._lists_records else _Indices(indices)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Unpickling asks before there is a data set.
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)


def _fetched(dataset: Any, collate: Collate, indices: list[int]) -> Any:
    return collate(dataset.__getitems__(indices))


def _collated(by_record: Collation, by_index: Collation, items: list[Any]) -> Collated:
    return by_index(list(items)) if isinstance(items, _Indices) else by_record(items)

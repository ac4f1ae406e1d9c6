"""Fetches and collates a microbatch in one call, with secret random draws. Workers run this."""

import contextlib
import pickle
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import Subset, get_worker_info

from dpgrad.checks.collation import Collated, Collation
from dpgrad.errors import PrivacyError, is_out_of_memory, may_fail
from dpgrad.generators import generators_of, seeded, undisturbed

Collate = Callable[[list[Any]], Any]
_CPU = torch.device("cpu")
_MOST_FILLERS = 100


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
        with self._seeded(request):
            return self._collated(self._read(list(request.indices)))

    def _seeded(self, request: Request) -> contextlib.AbstractContextManager[None]:
        return seeded(_CPU, generators_of(self._holders), request.seed)

    def _read(self, indices: list[int]) -> list[Any]:
        dataset = self._dataset
        if self._lists_records is None:
            with undisturbed(_CPU):
                trials = {count: dataset.__getitems__(indices[:1] * count) for count in (1, 2)}
            lists = all(isinstance(items, list) and len(items) == count for count, items in trials.items())
            vars(self)["_lists_records"] = lists
        if not self._lists_records:
            return indices
        many = getattr(dataset, "__getitems__", None)
        return many(indices) if many else [dataset[index] for index in indices]

    def _collated(self, items: list[Any]) -> Collated:
        return self._by_record(items) if self._lists_records else self._by_index(items)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Unpickling asks before there is a data set.
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)


class Fetched(NamedTuple):
    """`made` holds the request's records at the places `kept`, or else one as padding.

    It is None if, after the `error`, no batch could be made at all.
    """

    seed: bytes  # The request's.
    made: Collated | None
    kept: list[int]
    error: Exception | None = None


class TolerantFetcher(Fetcher):
    """Leaves out each record that cannot be read, or collated with itself. No other record has a say in that.

    It tries again here, because a record may be readable only in a worker.
    """

    def __getitem__(self, request: Request) -> Fetched:  # type: ignore[override]
        try:
            return Fetched(request.seed, super().__getitem__(request), list(range(len(request.indices))))
        except Exception as failure:
            if isinstance(failure, PrivacyError) or is_out_of_memory(failure):
                raise
            error = _portable(failure)
        with self._seeded(request), may_fail():
            found = {place: own for place, index in enumerate(request.indices) if (own := self._alone(index))}
            fillers = map(self._alone, range(0, len(self), max(len(self) // _MOST_FILLERS, 1)))
            items = [own[0] for own in found.values()] or next(filter(None, fillers))
            return Fetched(request.seed, self._collated(items), list(found), error)
        return Fetched(request.seed, None, [], error)

    def _alone(self, index: int) -> list[Any]:
        with may_fail():
            self._collated(2 * (items := self._read([index])))  # Not every function makes a batch of one.
            return items
        return []


def _portable(error: Exception) -> Exception:
    """The error as the loop can get it: from a worker too, and without taking it for the end of the pass."""
    if not isinstance(error, StopIteration):
        if get_worker_info() is None:
            return error
        with may_fail():
            copy = pickle.loads(pickle.dumps(error))
            copy.add_note("In a worker:\n" + "".join(traceback.format_exception(error)))
            return copy
    return RuntimeError("".join(traceback.format_exception(error)))


def innermost(dataset: Any) -> Any:
    return innermost(dataset.dataset) if type(dataset) is Subset else dataset


def _fetched(dataset: Any, collate: Collate, indices: list[int]) -> Any:
    return collate(dataset.__getitems__(indices))


def as_it_is(fetched: Fetched) -> Fetched:
    return fetched

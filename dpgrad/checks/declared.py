"""How a collate function says which record each of its rows belongs to."""

import contextvars
import numbers
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dpgrad.errors import PrivacyError


class Declaration(NamedTuple):
    """`records` has each row's item. Unless it `is_placed`, they are numbered in an unknown order."""

    records: list[int]
    is_placed: bool


@dataclass
class _Call:
    items: list[Any]  # In the loader's order.
    declared: Declaration | None = None
    about: tuple[Sequence[Any], tuple[int, ...]] = (
        (),
        (),
    )  # Its items, and their identities then.


# Global, because `declare_rows` is called from the user's collate function, which gets only its items.
_call: contextvars.ContextVar[_Call | None] = contextvars.ContextVar("call", default=None)


def declare_rows(items: Sequence[Any], records: Iterable[int] | None = None) -> None:
    """In a collate function: say which item each row of the batch comes from.

    A private loader then clips each record's rows as one. In any other loader the call does nothing. See
    docs/users.md#rows-from-a-collate-function.

    Args:
        items: All that the collate function was given, in any order.
        records: Row r comes from `items[records[r]]`. By default each item has one row, in that order.
    """
    if (call := _call.get()) is None:
        return
    if len(items) != len(call.items):
        raise PrivacyError(
            "declare_rows needs all the items that collate_fn was given, each once. Make a row for each, and "
            "mask its targets if it is not to train."
        )
    listed = range(len(items)) if records is None else getattr(records, "tolist", lambda: records)()
    checked, places = _checked(list(listed), len(items)), _places(items, call.items)
    # A wrapper has the last word.
    call.declared = Declaration([places[record] for record in checked] if places else checked, bool(places))
    call.about = items, tuple(map(id, items))


def with_copies(collate: Callable[[list[Any]], Any], items: list[Any]) -> Any:
    """`collate(items)`, where those are copies of the loader's items and in their order."""
    if (call := _call.get()) is not None:
        call.items = list(items)
    return collate(items)


class Listening:
    """A collate function. `declared` is what it declared in its last call, if anything."""

    def __init__(self, collate: Callable[[list[Any]], Any]) -> None:
        self._collate = collate
        self.declared: Declaration | None = None

    def __call__(self, items: list[Any]) -> Any:
        call = _Call(list(items) if isinstance(items, Sequence) else [])
        token = _call.set(call)
        try:
            batch = self._collate(items)
        finally:
            _call.reset(token)
        now, then = tuple(map(id, call.about[0])), call.about[1]
        if now != then and sorted(now) == sorted(then):
            raise PrivacyError(
                "collate_fn reorders its items after declare_rows. Declare the rows afterwards."
            )
        self.declared = call.declared
        return batch


def _places(items: Sequence[Any], given: list[Any]) -> list[int] | None:
    """Where each item stood before any sorting. None if some are not the very objects that were given."""
    stood: dict[int, deque[int]] = defaultdict(deque)
    for place, item in enumerate(given):
        stood[id(item)].append(place)
    places = [stood[id(item)].popleft() for item in items if stood[id(item)]]
    return places if len(places) == len(given) else None


def _checked(records: list[Any], count: int) -> list[int]:
    for row, record in enumerate(records):
        is_whole = isinstance(record, numbers.Integral) and not isinstance(record, bool)
        if not is_whole or not 0 <= int(record) < count:
            raise PrivacyError(
                f"declare_rows: the entry for row {row} is not the place of an item. Give each row exactly "
                "one number from 0 to len(items) - 1."
            )
    if missing := set(range(count)).difference(records):
        raise PrivacyError(
            f"declare_rows gives item {min(missing)} no row. Make a row for each item, and mask its targets "
            "if it is not to train."
        )
    return [int(record) for record in records]

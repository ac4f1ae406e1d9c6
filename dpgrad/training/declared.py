"""How a collate function says which record each of its rows belongs to."""

import contextvars
import numbers
from collections.abc import Callable, Iterable
from typing import Any

from dpgrad.errors import PrivacyError

_heard: contextvars.ContextVar[list[list[Any]] | None] = contextvars.ContextVar("heard", default=None)


def declare_rows(records: Iterable[int]) -> None:
    """Call this in a collate function: row r of the batch that it returns comes from `items[records[r]]`.

    A private loader then clips each record's rows as one. In any other loader the call does nothing.
    """
    if (heard := _heard.get()) is not None:
        heard.append(records.tolist() if hasattr(records, "tolist") else list(records))


class Listening:
    """A collate function. `records` is what it declared in its last call, if anything."""

    def __init__(self, collate: Callable[[list[Any]], Any]) -> None:
        self._collate = collate
        self.records: list[int] | None = None

    def __call__(self, items: list[Any]) -> Any:
        heard: list[list[Any]] = []
        count, token = len(items), _heard.set(heard)
        try:
            batch = self._collate(items)
        finally:
            _heard.reset(token)
        self.records = _checked(heard[-1], count) if heard else None  # A wrapper has the last word.
        return batch


def _checked(records: list[Any], count: int) -> list[int]:
    for row, record in enumerate(records):
        if (
            isinstance(record, bool)
            or not isinstance(record, numbers.Integral)
            or not 0 <= int(record) < count
        ):
            raise PrivacyError(
                f"declare_rows: the entry for row {row} is not the place of one of the {count} items that "
                f"collate_fn was given. Give each row exactly one number from 0 to {count - 1}."
            )
    if missing := set(range(count)).difference(records):
        raise PrivacyError(
            f"declare_rows gives item {min(missing)} of {count} no row. Make a row for each item, and mask "
            "its targets if it is not to train."
        )
    return [int(record) for record in records]

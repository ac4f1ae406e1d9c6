"""Turns the ids that say whose each record is into numbers. No id is kept, and none is ever shown."""

from collections.abc import Hashable, Mapping, Set, Sized
from typing import Any

import numpy as np

from dpgrad.errors import PrivacyError, require_count
from dpgrad.mechanism.sampling import Population
from dpgrad.mechanism.users import Users
from dpgrad.spelling import spelled

_PLAIN = (int, str)


def by_users(population: Population, items: int, user_ids: Any, most_records: int | None) -> Users:
    """The users who own the population's records. The data set has that many `items`."""
    if user_ids is None:
        raise PrivacyError(
            "max_records_per_user needs to know whose each record is. Pass user_ids too, with one id for "
            "each item of the data set."
        )
    if most_records is None:
        raise PrivacyError(
            "user_ids needs max_records_per_user: the most records that one user brings to a step, such as "
            "4. Choose it without looking at the data."
        )
    most_records = require_count("max_records_per_user", most_records)
    ids, records = _listed(user_ids), population.records()
    if len(ids) != items:
        row = f"row {len(ids)} has no id" if len(ids) < items else f"there is no row {items}"
        raise PrivacyError(
            f"user_ids has {len(ids)} ids, but the data set has {items} items, so {row}. Give one id for "
            "each item of the loader's own data set, in its order. For a Subset, pick the ids likewise."
        )
    numbers: dict[Hashable, int] = {}  # In the order of the records, and so alike on every rank.
    users = [numbers.setdefault(spelled(_checked(ids[row], row)), len(numbers)) for row in records.tolist()]
    return Users(records, np.asarray(users, np.int64), most_records, population.digest)


def _listed(user_ids: Any) -> list[Any]:
    single = isinstance(user_ids, (str, bytes)) or getattr(user_ids, "ndim", 1) == 0
    if single or isinstance(user_ids, (Mapping, Set)) or not isinstance(user_ids, Sized):
        raise TypeError(
            f"user_ids must be a list, a tensor or a column with one id for each item of the data set, but "
            f"is a {type(user_ids).__name__}. For a column, pass its values, as in dataset['user']."
        )
    if len(shape := getattr(user_ids, "shape", ())) > 1:
        raise PrivacyError(f"user_ids has the shape {list(shape)}. Give one dimension: an id for each item.")
    values = _plain(user_ids)
    return values if isinstance(values, list) else list(values)


def _plain(value: Any) -> Any:
    """Python's own values, because equal tensors do not hash alike."""
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    for name in ("tolist", "to_pylist", "as_py"):
        if hasattr(value, name):
            return getattr(value, name)()
    return value


def _checked(value: Any, row: int) -> Hashable:
    value = value if type(value) in _PLAIN else _plain(value)
    if not isinstance(value, Hashable) or (isinstance(value, tuple) and not _hashes(value)):
        raise PrivacyError(
            f"The user id of row {row} is a {type(value).__name__}, which cannot be hashed. Give each record "
            "one user, as a number, a text or a tuple of those."
        )
    if _is_missing(value):
        raise PrivacyError(
            f"Row {row} has no user id, so its owner cannot be protected. Give it one, or leave it out."
        )
    return value


def _hashes(parts: tuple[Any, ...]) -> bool:
    return all(_hashes(part) if isinstance(part, tuple) else isinstance(part, Hashable) for part in parts)


def _is_missing(value: Any) -> bool:
    """NaN, NaT and pandas' NA are not equal to themselves."""
    if isinstance(value, tuple):
        return any(map(_is_missing, value))
    if isinstance(value, (str, bytes)):
        return not value.strip()
    return value is None or (value == value) is not True

"""What a cell holds. Values are JSON's, with an object as a tuple of its key-value pairs."""

import decimal
import json
import re
from collections.abc import Iterator
from typing import Any

from dpgrad.cli.formats.scanner import DECODER, Written
from dpgrad.cli.problems import Problem

_KINDS: dict[type, str] = {list: "a list", tuple: "an object"}


def is_filled(value: Any) -> bool:
    """pandas writes NaN for what is missing."""
    if isinstance(value, str | bytes):
        return value.strip() not in ("", b"")
    return value not in (None, [], ()) and value == value


def text_of(where: str, name: str, value: Any, hint: str = "") -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):  # Some writers of Parquet store strings so.
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise Problem(f"{where}: the bytes are not UTF-8. Store the text as a string.") from None
    if value is None or value != value:
        return ""
    if isinstance(value, int | float | decimal.Decimal):
        return value.text if isinstance(value, Written) else str(value).lower()
    kind = _KINDS.get(type(value), f"of type {type(value).__name__}")
    raise Problem(f"{where}: the {name} is {kind}. Write it as one string.{hint}")


def parsed(where: str, name: str, value: Any, hint: str = "") -> Any:
    """A table's cell holds a list or an object as JSON."""
    if not isinstance(value, str | bytes):
        return value
    text = text_of(where, name, value)
    try:
        return DECODER.decode(text)
    except json.JSONDecodeError as error:
        if re.match(r"[\s\[{(]++'", text):
            raise Problem(
                f"{where}: {name} is in Python's notation, and not in JSON. Write the cell with json.dumps, "
                "or save the file as .jsonl or .parquet."
            ) from None
        raise Problem(
            f"{where}: {name} is invalid JSON at character {error.pos + 1} ({error.msg}). Write it as "
            f"JSON.{hint}"
        ) from None
    except (RecursionError, ValueError):
        raise Problem(f"{where}: the JSON is too deep, or a number too long. Simplify it.") from None


def members_of(where: str, value: Any) -> dict[str, Any]:
    """Under their keys in lower case. What is no object has none."""
    members: dict[str, Any] = {}
    for key, member in value if isinstance(value, tuple) else ():
        if key.casefold() in members:
            raise Problem(f"{where}: the key {key[:40]!r} is repeated. Keep one.")
        members[key.casefold()] = member
    return members


def as_json(value: Any) -> str:
    return json.dumps(_with_dicts(value), ensure_ascii=False, default=str)


def _with_dicts(value: Any) -> Any:
    if isinstance(value, tuple | dict):
        return {key: _with_dicts(member) for key, member in dict(value).items()}
    return [_with_dicts(item) for item in value] if isinstance(value, list) else value


def texts_in(value: Any) -> Iterator[str]:
    """In their order, and without those that only give a message its form."""
    if isinstance(value, tuple):
        value = [member for key, member in value if key.casefold() not in ("role", "from", "type", "weight")]
    if isinstance(value, list):
        for item in value:
            yield from texts_in(item)
    elif is_filled(value):
        yield value.decode(errors="replace") if isinstance(value, bytes) else str(value)

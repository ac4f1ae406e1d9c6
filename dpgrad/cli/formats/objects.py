"""JSON Lines, or one JSON array: one record per object or string."""

import json
import re
from collections.abc import Iterator
from typing import Any

from dpgrad.cli.formats.columns import matches, missing
from dpgrad.cli.formats.source import Source
from dpgrad.cli.problems import Problem

_SPACE = re.compile(r"\s*")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_ONE_STRING = "Write each record as one string. A file that is one array of records must end in .json."
_DECODER = json.JSONDecoder(object_pairs_hook=tuple)  # A dict would hide a repeated key.


def starts_with_object(source: Source) -> bool:
    return re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', source.text) is not None


def read_objects(source: Source, column: str, user_column: str | None) -> Iterator[tuple[str, str, str]]:
    """Each record's place, text and user id."""
    for place, value in _values(source):
        user = ""
        if isinstance(value, tuple):
            where = f"{source.path}, {place}"
            if user_column is not None:
                user = _as_id(where, _member(where, value, user_column, "--user-column"))
            value = _member(where, value, column, "--text-column")
        if not isinstance(value, str | None):
            kind = {list: "a list", tuple: "an object", bool: "true or false"}.get(type(value), "a number")
            raise Problem(f"{source.path}, {place}: the text is {kind}. {_ONE_STRING}")
        if value and _SURROGATE.search(value):
            raise Problem(f"{source.path}, {place}: a \\u escape is half a character. Complete or remove it.")
        yield place, value or "", user


def _member(where: str, pairs: tuple[tuple[str, Any], ...], key: str, flag: str) -> Any:
    keys = [name for name, _ in pairs]
    found = matches(keys, key)
    if not found:
        raise missing(where, "key", key, keys, flag)
    if len(found) > 1:
        raise Problem(f"{where}: the key {key!r} is repeated. Keep one.")
    return pairs[found[0]][1]


def _as_id(where: str, value: Any) -> str:
    if isinstance(value, (list, tuple, bool)):
        raise Problem(f"{where}: the user id is neither a text nor a number. Give each record one user.")
    return "" if value is None else str(value)


def _values(source: Source) -> Iterator[tuple[str, Any]]:
    text = source.text.strip()
    start, line = 0, source.line_at(len(source.text) - len(source.text.lstrip()))
    while start < len(text):
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise source.problem(
                line + text.count("\n", start, error.pos),
                f"invalid JSON at column {error.colno} ({error.msg}). Write one JSON object on each line.",
            ) from None
        except (RecursionError, ValueError):
            raise source.problem(line, "the JSON is too deep, or a number too long. Simplify it.") from None
        # Only an array that is a whole .json file lists records. One on a line lists the parts of one.
        if (
            isinstance(value, list)
            and (start, end) == (0, len(text))
            and source.path.suffix.lower() == ".json"
        ):
            yield from ((f"item {number}", item) for number, item in enumerate(value, 1))
            return
        following = _SPACE.match(text, end).end()  # type: ignore[union-attr]
        if isinstance(value, str) and following < len(text) and "\n" not in text[end:following]:
            raise source.problem(line, 'text follows the closing quote. Write each " in a string as \\".')
        yield f"line {line}", value
        start, line = following, line + text.count("\n", start, following)

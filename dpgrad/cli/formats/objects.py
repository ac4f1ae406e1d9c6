"""JSON Lines, or one JSON array: one record per value."""

import json
import re
from collections.abc import Iterator
from typing import Any

from dpgrad.cli.formats.columns import Choice, Row, Wanted
from dpgrad.cli.formats.kinds import MAX_CHARACTERS, MAX_SPAN, TOO_LONG
from dpgrad.cli.formats.source import Source
from dpgrad.cli.problems import Problem

DECODER = json.JSONDecoder(object_pairs_hook=tuple)  # A dict would hide a repeated key.
_SPACE = re.compile(r"\s*")
_TOKEN = 16  # Longer than any word or escape of JSON that a window's end can cut.


def starts_with_object(source: Source) -> bool:
    return re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', source.text) is not None


def read_objects(source: Source, wanted: Wanted) -> Iterator[Row]:
    choices: dict[tuple[str, ...], Choice] = {}
    for place, value in _Scanner(source).values():
        if not isinstance(value, tuple):
            yield Row(place, (value,))
            continue
        keys = tuple(key for key, _ in value)
        if keys not in choices:
            choices[keys] = wanted.choose(f"{source.path}, {place}", "key", keys)
        yield choices[keys].row(place, [member for _, member in value])


class _Scanner:
    """Parses one value at a time, from a window on the text, so that a huge one is refused and not built."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._text = source.text
        self._window, self._offset = "", 0

    def values(self) -> Iterator[tuple[str, Any]]:
        start = self._skip(0)
        # Only an array that is a whole .json file lists records. One on a line lists the parts of one.
        if self._source.path.suffix.lower() == ".json" and self._text.startswith("[", start):
            return self._items(start)
        return self._lines(start)

    def _lines(self, start: int) -> Iterator[tuple[str, Any]]:
        text, line = self._text, self._source.line_at(start)
        while start < len(text):
            value, end = self._parse(start, f"line {line}")
            following = self._skip(end)
            if isinstance(value, str) and following < len(text) and "\n" not in text[end:following]:
                raise self._source.problem(
                    line, 'text follows the closing quote. Write each " in a string as \\".'
                )
            yield f"line {line}", value
            start, line = following, line + text.count("\n", start, following)

    def _items(self, bracket: int) -> Iterator[tuple[str, Any]]:
        at, number = self._skip(bracket + 1), 0
        while not self._text.startswith("]", at):
            if number:
                if not self._text.startswith(",", at):
                    raise self._invalid(at, "Expecting ',' or ']'")
                at = self._skip(at + 1)
            number += 1
            value, end = self._parse(at, f"item {number}")
            yield f"item {number}", value
            at = self._skip(end)
        if (following := self._skip(at + 1)) < len(self._text):
            raise self._source.problem(
                self._source.line_at(following),
                "more follows the array of records. Keep one array, or name the file .jsonl if each line "
                "is a record.",
            )

    def _parse(self, start: int, place: str) -> tuple[Any, int]:
        """The value that begins at `start`, and where it ends."""
        while True:
            reach = self._offset + len(self._window)
            whole = reach == len(self._text)
            try:
                value, end = DECODER.raw_decode(self._window, start - self._offset)
                if whole or end < len(self._window) - _TOKEN:
                    return value, self._offset + end
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos >= len(self._window) - _TOKEN
                if whole or not cut:
                    raise self._invalid(self._offset + error.pos, error.msg) from None
            except (RecursionError, ValueError):
                raise Problem(
                    f"{self._source.path}, {place}: the JSON is too deep, or a number too long. Simplify it."
                ) from None
            if reach - start >= MAX_SPAN:
                raise Problem(
                    f"{self._source.path}, {place}: the JSON value {TOO_LONG}. Shorten it, or if it holds "
                    "many records, write each on a line of its own."
                )
            size = min(max(4 * (reach - start), MAX_CHARACTERS), MAX_SPAN)
            self._window, self._offset = self._text[start : start + size], start

    def _skip(self, offset: int) -> int:
        return _SPACE.match(self._text, offset).end()  # type: ignore[union-attr]

    def _invalid(self, offset: int, cause: str) -> Problem:
        if self._skip(offset) == len(self._text):
            line = self._source.line_at(offset - 1)
            return self._source.problem(line, "invalid JSON: the file ends inside a value. Export it again.")
        column = offset - self._text.rfind("\n", 0, offset)
        return self._source.problem(
            self._source.line_at(offset),
            f"invalid JSON at column {column} ({cause}). Write one JSON object on each line.",
        )

"""Parses JSON one value at a time, from a window on the text, so that a huge one is refused and not built."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from dpgrad.cli.formats.kinds import MAX_CHARACTERS, MAX_ROWS, MAX_SPAN, TOO_LONG, too_many_rows
from dpgrad.cli.formats.source import Source
from dpgrad.cli.problems import Problem


class Written(float):
    """A number that keeps its spelling, as `1.50` must where it is a record's text."""

    text: str

    def __init__(self, text: str) -> None:
        self.text = text


DECODER = json.JSONDecoder(object_pairs_hook=tuple, parse_float=Written)  # A dict would hide a repeated key.
_SPACE = re.compile(r"\s*")
_TOKEN = 16  # Longer than any word or escape of JSON that a window's end can cut.
_CLOSING = {"[": "]", "{": "}"}


def _entry(depth: int, ending: str = "") -> str:
    """A pattern for JSON up to a closing bracket or `ending`. Quicker than parsing, it checks less."""
    plain = rf'[^"\[\]{{}}{ending}]*+'
    nested = rf"|[\[{{]{_entry(depth - 1)}[\]}}]" if depth else ""
    return rf'{plain}(?:(?:"[^"\\]*+(?:\\.[^"\\]*+)*+"{nested}){plain})*+'


_ENTRIES = re.compile(rf"{_entry(16, ',')}(?:,{_entry(16, ',')}){{0,{MAX_ROWS - 1}}}+")


class Scanner:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._text = source.text
        self._window, self._offset = "", 0
        self.end = 0  # Of the last array or object that `entries` went through.

    def lines(self, start: int) -> Iterator[tuple[str, Any]]:
        """Each value from `start` on, with its place."""
        self._source.require_few_lines()
        text, line = self._text, self._source.line_at(start)
        while start < len(text):
            value, end = self.parse(start, f"line {line}")
            following = self.skip(end)
            if isinstance(value, str) and following < len(text) and "\n" not in text[end:following]:
                raise self._source.problem(
                    line, 'text follows the closing quote. Write each " in a string as \\".'
                )
            yield f"line {line}", value
            start, line = following, line + text.count("\n", start, following)

    def entries(
        self, bracket: int, take: Callable[[int, str], tuple[Any, int]] | None = None
    ) -> Iterator[tuple[str, Any]]:
        """Each key and value of the object at `bracket`. An array's keys are empty."""
        closing, take = _CLOSING[self._text[bracket]], take or self.parse
        at, number, key = self.skip(bracket + 1), 0, ""
        while not self._text.startswith(closing, at):
            at = self._past(at, ",", f"Expecting ',' or '{closing}'") if number else at
            number += 1
            if closing == "}":
                if not self._text.startswith('"', at):
                    raise self._invalid(at, "Expecting a key in double quotes")
                key, end = self.parse(at, f"item {number}")
                at = self._past(self.skip(end), ":", "Expecting ':'")
            value, end = take(at, f"item {number}")
            yield key, value
            at = self.skip(end)
        self.end = at + 1

    def locate(self, start: int, place: str = "") -> tuple[int, int]:
        """Where a value begins and ends. It may be of any length, but not of too many entries."""
        if (closing := _CLOSING.get(self._text[start : start + 1])) is None:
            return start, self.parse(start, place)[1]
        end = _ENTRIES.match(self._text, start + 1).end()  # type: ignore[union-attr]
        if self._text.startswith(",", end):
            raise too_many_rows(self._source.path)
        if self._text.startswith(closing, end):
            return start, end + 1
        for _ in self.entries(start):  # It is very deep, or the parser will say what is wrong.
            pass
        return start, self.end

    def parse(self, start: int, place: str) -> tuple[Any, int]:
        """The value that begins at `start`, and where it ends."""
        if start < self._offset:
            self._window, self._offset = "", start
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

    def skip(self, offset: int) -> int:
        return _SPACE.match(self._text, offset).end()  # type: ignore[union-attr]

    def _past(self, offset: int, sign: str, cause: str) -> int:
        if not self._text.startswith(sign, offset):
            raise self._invalid(offset, cause)
        return self.skip(offset + 1)

    def _invalid(self, offset: int, cause: str) -> Problem:
        if self.skip(offset) == len(self._text):
            line = self._source.line_at(offset - 1)
            return self._source.problem(line, "invalid JSON: the file ends inside a value. Export it again.")
        column = offset - self._text.rfind("\n", 0, offset)
        return self._source.problem(
            self._source.line_at(offset),
            f"invalid JSON at column {column} ({cause}). Write one JSON object on each line.",
        )

"""JSON: one record per value, or per entry of the array or the table that a whole .json file is."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from dpgrad.cli.formats.columns import Choice, Row, Wanted, matches, part_of
from dpgrad.cli.formats.conversations import is_message
from dpgrad.cli.formats.kinds import MAX_COLUMNS, MAX_ROWS, too_many_columns
from dpgrad.cli.formats.scanner import Scanner
from dpgrad.cli.formats.source import Source
from dpgrad.cli.problems import Problem

_Values = Iterator[tuple[str, Any]]  # Each with its place.
_FIRST_WITHIN = 1000  # Objects. One of them must have the record's key.


def starts_with_object(source: Source) -> bool:
    return re.match(r'\s*+(\[\s*+)?\{\s*+"[^"\n]*"\s*:', source.text) is not None


def read_objects(source: Source, wanted: Wanted) -> Iterator[Row]:
    choices: dict[tuple[str, ...], Choice] = {}
    lacking: dict[tuple[str, ...], str] = {}
    for number, (place, value) in enumerate(_values(source, wanted)):
        if not isinstance(value, tuple):
            yield Row(place, (value,))
            continue
        keys = tuple([key for key, _ in value])
        if keys not in choices and keys not in lacking:
            if len(keys) > MAX_COLUMNS:
                raise too_many_columns(f"{source.path}, {place}")
            if wanted.offered(keys):
                choices[keys] = wanted.choose(f"{source.path}, {place}", "key", keys)
            else:
                lacking[keys] = place
        if not choices and keys and number >= _FIRST_WITHIN:
            break
        yield (
            choices[keys].row(place, [cell for _, cell in value]) if keys in choices else Row(place, (None,))
        )
    # Some writers leave out a key whose value is null. Under a key that no record has, there may be a text.
    known = {key for keys in choices for key in keys}
    for keys, place in lacking.items():
        if not choices or not all(key in known or part_of(key) for key in keys):
            raise wanted.missing(f"{source.path}, {place}", "key", keys)


def _values(source: Source, wanted: Wanted) -> _Values:
    scanner = Scanner(source)
    start = scanner.skip(0)
    # Only what is a whole .json file lists records. An array on a line lists the parts of one.
    if source.path.suffix.lower() != ".json" or source.text[start] not in "[{":
        yield from scanner.lines(start)
    elif source.text[start] == "{":
        yield from _Document(source, wanted, start).values()
    else:
        if source.text.count(",") >= MAX_ROWS:
            scanner.locate(start)  # It counts them.
        yield from _numbered(scanner.entries(start))
        if (following := scanner.skip(scanner.end)) < len(source.text):
            raise source.problem(
                source.line_at(following),
                "more follows the array of records. Keep one array, or name the file .jsonl if each line "
                "is a record.",
            )


class _Document:
    """A .json file that begins with an object: a record, a wrapper around them, or a table of pandas'."""

    def __init__(self, source: Source, wanted: Wanted, start: int) -> None:
        self._source, self._wanted, self._start = source, wanted, start
        self._scanner = scanner = Scanner(source)
        members = list(itertools.islice(scanner.entries(start, scanner.locate), MAX_COLUMNS + 1))
        self._is_wide, self._end = len(members) > MAX_COLUMNS, scanner.end
        self._members = [
            (key, at) for key, at in members if not wanted.ignores(key)
        ]  # Where each value begins.
        self._keys = [key for key, _ in self._members]

    def values(self) -> _Values:
        path, scanner = self._source.path, self._scanner
        if self._is_wide:
            if not (self._has_keyed_records() or self._keys[0].isdigit()):
                raise too_many_columns(path)
            self._end = scanner.locate(self._start)[1]
        if not self._members or scanner.skip(self._end) < len(self._source.text):
            return scanner.lines(self._start)
        (name, values), *others = self._readings()
        if others:
            raise Problem(
                f"{path}: the records may be {name}, or {others[0][0]}. Pass --ignore-column with the key "
                "that is not meant, or save the records as one array."
            )
        return values

    def _readings(self) -> list[tuple[str, _Values]]:
        """At least one. Nothing of a reading is parsed until it is taken."""
        wanted, starts = self._wanted, dict(self._members)
        lists = [(key, at, self._first(at)) for key, at in self._members if self._source.text[at] == "["]
        wrapped = [(key, at) for key, at, first in lists if self._is_record(first)]
        readings = [(f"the items of {key!r}", self._wrapped(at)) for key, at in wrapped]
        keyed = (f"the value of {self._keys[0]!r} and those after it", self._keyed())
        if self._has_keyed_records():
            readings.append(keyed)
        if offered := wanted.offered(self._keys):
            key, at = self._members[matches(self._keys, offered[0][0])[0]]
            if self._source.text[at] not in "[{" or is_message(self._first(at)):
                readings.append((f"one, under {key!r}", self._scanner.lines(self._start)))
            elif (key, at) not in wrapped:
                readings.append((f"the column {key!r}", self._columns()))
        if readings:
            return readings
        if {"columns", "data"} <= {key for key, _, _ in lists}:
            return [("", self._split(starts["columns"], starts["data"]))]
        if self._keys[0].isdigit():
            return [keyed]
        if len(filled := [at for _, at, first in lists if first is not None]) == 1:
            return [("", self._wrapped(filled[0]))]
        raise wanted.missing(str(self._source.path), "key", self._keys)

    def _first(self, bracket: int) -> Any:
        return next((value for _, value in self._scanner.entries(bracket)), None)

    def _is_record(self, value: Any) -> bool:
        is_object = isinstance(value, tuple) and not is_message(value)
        return is_object and bool(self._wanted.offered(key for key, _ in value))

    def _has_keyed_records(self) -> bool:
        at = self._members[0][1]
        if self._source.text[at] != "{":
            return False
        return self._is_record(tuple(itertools.islice(self._scanner.entries(at), MAX_COLUMNS)))

    def _keyed(self) -> _Values:
        entries = (
            entry for entry in self._scanner.entries(self._start) if not self._wanted.ignores(entry[0])
        )
        are_objects = self._source.text[self._members[0][1]] == "{"
        for number, (key, value) in enumerate(entries, 1):
            if value is not None and isinstance(value, tuple) != are_objects:
                raise Problem(
                    f"{self._source.path}: {key!r} is not of the same kind as {self._keys[0]!r}, so may be "
                    f"no record. Pass --ignore-column {key}, or save the records as one array."
                )
            yield f"item {number}", value

    def _wrapped(self, bracket: int) -> _Values:
        """What stands beside the list and bears on a record, as a system message does, is part of each."""
        beside = [(key, at) for key, at in self._members if at != bracket and part_of(key)]
        shared = tuple((key, self._scanner.parse(at, repr(key))[0]) for key, at in beside)
        for place, value in _numbered(self._scanner.entries(bracket)):
            if shared and not isinstance(value, tuple):
                value = ((self._wanted.layouts[0][0], value),)
            yield place, value + shared if shared else value

    def _split(self, columns: int, data: int) -> _Values:
        found = itertools.islice(self._scanner.entries(columns), MAX_COLUMNS + 1)
        if len(names := [str(name) for _, name in found]) > MAX_COLUMNS:
            raise too_many_columns(self._source.path)
        for place, cells in _numbered(self._scanner.entries(data)):
            if not isinstance(cells, list) or len(cells) != len(names):
                raise Problem(
                    f"{self._source.path}, {place}: 'data' must list a cell for each of the {len(names)} "
                    "'columns'. Export the file again."
                )
            yield place, tuple(zip(names, cells, strict=True))

    def _columns(self) -> _Values:
        choice = self._wanted.choose(str(self._source.path), "key", self._keys)
        names, starts = zip(*(self._members[position] for position in choice.positions), strict=True)
        columns = [
            Scanner(self._source).entries(at) if self._source.text[at] in "[{" else () for at in starts
        ]
        for number, cells in enumerate(itertools.zip_longest(*columns, fillvalue=(None, None)), 1):
            keys, values = zip(*cells, strict=True)
            if len(set(keys)) > 1:
                other = next(name for name, key in zip(names, keys, strict=True) if key != keys[0])
                raise Problem(
                    f"{self._source.path}, item {number}: the columns {names[0]!r} and {other!r} do not have "
                    "the same rows. Write one JSON object for each record."
                )
            yield f"item {number}", tuple(zip(names, values, strict=True))


def _numbered(entries: Iterator[tuple[str, Any]]) -> _Values:
    return ((f"item {number}", value) for number, (_, value) in enumerate(entries, 1))

"""Finds a record, and its user, among the columns of a table or the keys of an object."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dpgrad.cli.formats.kinds import Columns
from dpgrad.cli.problems import Problem

CONVERSATIONS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt",)
_RESPONSES = ("completion", "response")
# Datasets keep a part of a conversation or of a prompt under these names.
_BESIDE = ("system", "history", "tools", "input")
_PAIR_FLAGS = ("--prompt-column", "--response-column")

ColumnNames = tuple[str, ...]  # One for a text or a conversation, and two for a pair.


class Choice(NamedTuple):
    """Where a record lies among some names."""

    layout: ColumnNames
    positions: tuple[int, ...]
    user: int | None
    passed_over: ColumnNames | None  # Another kind of record that the names offer.
    beside: tuple[str, ...]

    def row(self, place: str, cells: Sequence[Any] | dict[int, Any]) -> "Row":
        values = tuple(cells[position] for position in self.positions)
        return Row(place, values, None if self.user is None else cells[self.user], self)


class Row(NamedTuple):
    """A record as its file holds it. Values are JSON's, with an object as a tuple of its key-value pairs."""

    place: str
    values: tuple[Any, ...]
    user: Any = None
    choice: Choice | None = None  # None for a line of text, or a JSON value that is no object.


@dataclass(frozen=True)
class Wanted:
    layouts: tuple[ColumnNames, ...]  # The first one that a file offers is read.
    flags: tuple[str, ...]  # What names the columns of the first layout.
    named: bool  # Whether the user gave those flags.
    user: str | None = None

    def choose(self, where: str, kind: str, names: Sequence[str]) -> Choice:
        """`kind` is "column" or "key"."""
        offered = [layout for layout in self.layouts if all(matches(names, column) for column in layout)]
        if not offered:
            raise self.missing(where, kind, names)
        if self.user is not None and not matches(names, self.user):
            raise _missing(where, kind, self.user, names, "--user-column")
        positions = tuple(_position(where, kind, names, column) for column in offered[0])
        if len(set(positions)) < len(positions):
            raise Problem(f"{where}: the prompt and the response are the same {kind}. Name two.")
        user = None if self.user is None else _position(where, kind, names, self.user)
        beside = (name for at, name in enumerate(names) if name in _BESIDE and at not in (*positions, user))
        return Choice(offered[0], positions, user, offered[1] if offered[1:] else None, tuple(beside))

    def missing(self, where: str, kind: str, names: Sequence[str]) -> Problem:
        if not self.named and matches(names, "role") and matches(names, "content"):
            return Problem(
                f"{where} has a single message where a record should be. Write each whole conversation as "
                'one line of JSON: {"messages": [...]}.'
            )
        first = self.layouts[0]
        at = 1 if len(first) == 2 and matches(names, first[0]) else 0
        column, flag = first[at], self.flags[at]
        if not self.named and flag == "--text-column":
            flag += f" (for pairs, {' and '.join(_PAIR_FLAGS)})"
        return _missing(where, kind, column, names, flag)


def wanted_records(columns: Columns) -> Wanted:
    prompts = _PROMPTS if columns.prompt is None else (columns.prompt,)
    responses = _RESPONSES if columns.response is None else (columns.response,)
    pairs = tuple((prompt, response) for prompt in prompts for response in responses)
    if columns.prompt is not None or columns.response is not None:
        if columns.text:
            raise Problem(
                "A record is a text or a pair. Pass --text-column, or --prompt-column and --response-column."
            )
        return Wanted(pairs, _PAIR_FLAGS, True, columns.user)
    if columns.text:
        return Wanted(((columns.text,),), ("--text-column",), True, columns.user)
    # Beside a pair, "conversation" is more often an id than the messages.
    layouts = (("text",), ("messages",), *pairs, *((name,) for name in CONVERSATIONS[1:]))
    return Wanted(layouts, ("--text-column",), False, columns.user)


def wanted_prompts(column: str | None) -> Wanted:
    names = (column,) if column else (*_PROMPTS, "text")
    return Wanted(tuple((name,) for name in names), _PAIR_FLAGS[:1], bool(column))


def matches(names: Sequence[str], column: str) -> list[int]:
    """Where `column` stands. Failing an exact match, letter case, spaces, `_` and `-` do not count."""
    exact = [index for index, name in enumerate(names) if name == column]
    return exact or [index for index, name in enumerate(names) if _plain(name) == _plain(column)]


def _position(where: str, kind: str, names: Sequence[str], column: str) -> int:
    position, *others = matches(names, column)
    if others:
        raise Problem(f"{where}: {len(others) + 1} {kind}s are named {column!r}. Rename the others.")
    return position


def _missing(where: str, kind: str, column: str, names: Sequence[str], flag: str) -> Problem:
    listed = ", ".join(repr(name.strip()[:40]) for name in names[:20] if name.strip())
    remedy = f"Add it, or pass {flag} with one of: {listed}." if listed else "Add it."
    return Problem(f"{where} has no {kind} {column!r}. {remedy}")


def _plain(name: str) -> str:
    return re.sub(r"[\s_\-\u200b\ufeff]+", "", name).casefold() or name

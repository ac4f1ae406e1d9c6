"""Finds a record, its user and what else bears on it, among a table's columns or an object's keys."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dpgrad.cli.formats.kinds import Columns
from dpgrad.cli.problems import Problem

_CONVERSATIONS = ("messages", "conversations", "conversation")
# The columns that change what a record means, by their part in it. Each is used, or the file is refused.
_PARTS = {
    "instruction": "instruction",
    "input": "input",
    "context": "context",
    "system": "system system_prompt system_message",
    "history": "history chat_history",
    "tools": "tools functions",
    "label": "label kto_tag",
    "weight": "weight sample_weight loss_weight",
    "preference": "chosen rejected chosen_response rejected_response preferred_output non_preferred_output",
    "attachment": "image images audio audios video videos documents contexts passage choices options",
}
_PAIR_FLAGS = ("--prompt-column", "--response-column")
PREFERENCES = (
    "Preferences are not trained on. To learn the better answers alone, name their column with "
    "--response-column, or with --text-column if it holds whole conversations."
)

ColumnNames = tuple[str, ...]  # One for a text or a conversation, and two for a pair.


class Column(NamedTuple):
    name: str
    position: int
    part: str | None  # A key of _PARTS.


class Choice(NamedTuple):
    """Where a record lies among some names."""

    layout: tuple[Column, ...]
    user: int | None
    rivals: tuple[tuple[Column, ...], ...]  # The other layouts that the names offer.
    beside: tuple[Column, ...]

    @property
    def positions(self) -> list[int]:
        """Of all the columns that are looked at."""
        columns = (column for group in (self.layout, self.beside, *self.rivals) for column in group)
        return sorted({*(column.position for column in columns), *([] if self.user is None else [self.user])})

    def row(self, place: str, cells: Sequence[Any] | dict[int, Any]) -> "Row":
        values = tuple([cells[column.position] for column in self.layout])
        return Row(place, values, None if self.user is None else cells[self.user], self, cells)


class Row(NamedTuple):
    """A record as its file holds it. Values are JSON's, with an object as a tuple of its key-value pairs."""

    place: str
    values: tuple[Any, ...]
    user: Any = None
    choice: Choice | None = None  # None for a line of text, or a JSON value that is no object.
    cells: Sequence[Any] | dict[int, Any] = ()


@dataclass(frozen=True)
class Wanted:
    layouts: tuple[ColumnNames, ...]  # The first one that a file offers is read.
    flags: tuple[str, ...]  # What names the columns of the first layout.
    named: bool  # Whether the user gave those flags.
    user: str | None = None
    ignored: tuple[str, ...] = ()

    def ignores(self, name: str) -> bool:
        return any(_plain(name) == _plain(other) for other in self.ignored)

    def offered(self, names: Iterable[str]) -> list[ColumnNames]:
        found = set(map(_plain, names)) - set(map(_plain, self.ignored))
        return [layout for layout in self.layouts if found.issuperset(map(_plain, layout))]

    def choose(self, where: str, kind: str, names: Sequence[str]) -> Choice:
        """`kind` is "column" or "key"."""

        def column(name: str) -> Column:
            position, *others = matches(names, name)
            if others:
                raise Problem(f"{where}: {len(others) + 1} {kind}s are named {name!r}. Rename the others.")
            return Column(names[position].strip(), position, part_of(name))

        if not (offered := self.offered(names)):
            raise self.missing(where, kind, names)
        if self.user is not None and not matches(names, self.user):
            raise _missing(where, kind, self.user, names, "--user-column")
        layout, *rivals = (tuple(map(column, layout)) for layout in offered)
        if len(set(layout)) < len(layout):
            raise Problem(f"{where}: the prompt and the response are the same {kind}. Name two.")
        user = None if self.user is None else column(self.user).position
        # Whoever names one side of a preference has chosen.
        settled = {None, "preference"} if layout[-1].part == "preference" else {None}
        found = [column(name) for name in names if part_of(name) not in settled and not self.ignores(name)]
        beside = tuple(other for other in found if other not in layout and other.position != user)
        return Choice(layout, user, tuple(rivals), beside)

    def missing(self, where: str, kind: str, names: Sequence[str]) -> Problem:
        if not self.named and matches(names, "role") and matches(names, "content"):
            return Problem(
                f"{where} has a single message where a record should be. Write each whole conversation as "
                'one line of JSON: {"messages": [...]}.'
            )
        if not self.named and (sides := [name for name in names if part_of(name) == "preference"]):
            return Problem(f"{where} has {listed(sides, ' and ')}. {PREFERENCES}")
        halves = (pair for pair in self.layouts if len(pair) == 2 and matches(names, pair[0]))
        column, flag = next(
            ((pair[1], self.flags[-1]) for pair in halves), (self.layouts[0][0], self.flags[0])
        )
        if self.named and self.ignores(column):
            return Problem(f"{flag} and --ignore-column both name {column!r}. Leave one out.")
        if not self.named and flag == "--text-column":
            flag += f" (for pairs, {' and '.join(_PAIR_FLAGS)})"
        return _missing(where, kind, column, names, flag)


def wanted_records(columns: Columns) -> Wanted:
    prompts = ("prompt",) if columns.prompt is None else (columns.prompt,)
    responses = ("completion", "response") if columns.response is None else (columns.response,)
    pairs = tuple((prompt, response) for prompt in prompts for response in responses)
    if columns.prompt is not None or columns.response is not None:
        if columns.text:
            raise Problem(
                "A record is a text or a pair. Pass --text-column, or --prompt-column and --response-column."
            )
        return Wanted(pairs, _PAIR_FLAGS, True, columns.user, columns.ignored)
    if columns.text:
        return Wanted(((columns.text,),), ("--text-column",), True, columns.user, columns.ignored)
    instructions = (("instruction", response) for response in ("output", *responses))
    # Beside a pair, "conversation" is more often an id than the messages.
    layouts = (("text",), ("messages",), *pairs, ("conversations",), *instructions, ("conversation",))
    return Wanted((*layouts, ("prompt", "output")), ("--text-column",), False, columns.user, columns.ignored)


def wanted_prompts(column: str | None, ignored: tuple[str, ...]) -> Wanted:
    names = (column,) if column else ("prompt", "instruction", "text")
    return Wanted(tuple((name,) for name in names), _PAIR_FLAGS[:1], bool(column), None, ignored)


def flags_for(layout: Sequence[Column]) -> str:
    flags = _PAIR_FLAGS if len(layout) == 2 else ("--text-column",)
    return " ".join(f"{flag} {column.name}" for flag, column in zip(flags, layout, strict=True))


def matches(names: Sequence[str], column: str) -> list[int]:
    """Where `column` stands. Failing an exact match, letter case, spaces, `_` and `-` do not count."""
    exact, plain = [index for index, name in enumerate(names) if name == column], _plain(column)
    return exact or [index for index, name in enumerate(names) if _plain(name) == plain]


def part_of(name: str) -> str | None:
    return _PART_OF.get(_plain(name))


def is_for_conversations(name: str) -> bool:
    return _plain(name) in _CONVERSATIONS


def listed(names: Sequence[str], between: str = ", ") -> str:
    return between.join(repr(name.strip()[:40]) for name in names[:20] if name.strip())


def _missing(where: str, kind: str, column: str, names: Sequence[str], flag: str) -> Problem:
    remedy = f"Add it, or pass {flag} with one of: {listed(names)}." if listed(names) else "Add it."
    return Problem(f"{where} has no {kind} {column!r}. {remedy}")


def _plain(name: str) -> str:
    return (name if name.isalnum() else re.sub(r"[\s_\-\u200b\ufeff]+", "", name)).casefold() or name


_PART_OF = {_plain(name): part for part, names in _PARTS.items() for name in names.split()}

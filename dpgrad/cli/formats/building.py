"""Makes one record of each row: a text, a pair or a conversation.

A column that changes what the record means is used, or is in the record already, or has the file refused.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dpgrad.cli.formats.columns import PREFERENCES, Column, Row, flags_for, is_for_conversations, listed
from dpgrad.cli.formats.conversations import (
    history_of,
    is_message,
    is_written_object,
    looks_like_messages,
    to_messages,
    tools_of,
)
from dpgrad.cli.formats.kinds import MAX_CHARACTERS, SHORTEN, TOO_LONG, Message, Pair, Record
from dpgrad.cli.formats.notes import Tally
from dpgrad.cli.formats.values import is_filled, parsed, text_of, texts_in
from dpgrad.cli.problems import Problem
from dpgrad.spelling import spelled

_SURROGATE = re.compile(r"[\ud800-\udfff]")
_HALVES = ("prompt", "response")
_WHOLE_FILE = " A file that is one array or table of records must end in .json."
_BAD = ("0", "-1", "false", "no", "bad", "rejected", "undesirable")  # Labels. Others name a topic.
_Beside = dict[Column, Any]  # The filled columns that bear on a record, and that are not used yet.


class Builder:
    """Gives None for a row that holds nothing to train on, and counts it in `tally`."""

    def __init__(self, path: Path, named: bool) -> None:
        self.tally = Tally()
        self._path = path
        self._named = named
        self._hint = _WHOLE_FILE if path.suffix.lower() in (".jsonl", ".ndjson", ".txt") else ""
        # Whether each column's strings are conversations in JSON. They must agree, or one record would
        # decide how the others are read.
        self._holds_json: dict[str, bool] = {}

    def record(self, row: Row) -> Record | None:
        where, values, beside = f"{self._path}, {row.place}", row.values, _beside(row)
        if len(values) == 1 and self._is_json(where, row):
            values = (parsed(where, "the conversation", values[0]),)
        record: Record | None
        if any(map(_is_conversation, values)) and not _is_array_of_records(row):
            record = self._conversation(where, row, values, beside)
        elif len(values) == 2:
            record = self._pair(where, row, beside)
        else:
            record = self._text(where, row, "text", text_of(where, "text", values[0], self._hint))
            # A text that the user has named is the whole record. A label or a picture changes no text.
            beside = {
                c: v for c, v in beside.items() if not self._named and c.part not in ("label", "attachment")
            }
        if row.choice and row.choice.rivals:
            self._require_one_reading(where, row, record)
        if record and beside:
            _require_nothing_lost(where, record, beside)
        texts = [record] if isinstance(record, str) else record[:2] if isinstance(record, Pair) else []
        if row.choice and any(map(looks_like_messages, texts)):
            advice = "For conversations, put them in a column of their own, named messages."
            self.tally.add(row.place, "kept a list of messages as plain text in", "of the records", advice)
        return record

    def prompt(self, row: Row) -> str | None:
        """As that of a pair."""
        where, beside = f"{self._path}, {row.place}", _beside(row)
        prompt = self._text(where, row, "prompt", _joined(where, row.values[0], beside))
        if prompt:
            lost = {c: v for c, v in beside.items() if c.part not in ("label", "weight", "preference")}
            _require_nothing_lost(where, prompt, lost)
        return prompt

    def _text(self, where: str, row: Row, name: str, text: str) -> str | None:
        (text,) = _cleaned(where, name, [text])
        if not text:
            self.tally.add(row.place, "skipped", "without text")
        return text or None

    def _pair(self, where: str, row: Row, beside: _Beside) -> Pair | None:
        halves = _joined(where, row.values[0], beside), text_of(where, "response", row.values[1])
        before = _opened(where, [], beside) if beside else []
        *texts, prompt, response = _cleaned(where, "pair", [*(m.content for m in before), *halves])
        if not (prompt and response):
            self.tally.add(row.place, "skipped", f"without a {'response' if prompt else 'prompt'}")
            return None
        return Pair(prompt, response, self._kept(where, row, before, texts) if before else ())

    def _conversation(
        self, where: str, row: Row, values: Sequence[Any], beside: _Beside
    ) -> tuple[Message, ...] | None:
        """Either half of a pair may be a list of messages."""
        found: list[Message] = []
        for value, name, role in zip(values, _HALVES, ("user", "assistant"), strict=False):
            if isinstance(value, list) or is_message(value):
                items = value if isinstance(value, list) else [value]
                found += to_messages(where + (f", {name}" if len(values) == 2 else ""), items)
            else:
                found.append(Message(role, text_of(where, name, value)))
        found = _opened(where, found, beside) if beside else found
        messages = self._kept(where, row, found, _cleaned(where, "conversation", [m.content for m in found]))
        if not any(message.role == "assistant" and message.learned for message in messages):
            self.tally.add(row.place, "skipped", "without an assistant's answer")
            return None
        return messages

    def _kept(self, where: str, row: Row, found: list[Message], texts: list[str]) -> tuple[Message, ...]:
        """With their cleaned texts. A tool's empty result still answers its call."""
        if any(message.calls for message in found):
            _cleaned(where, "conversation", [*texts, *(message.calls for message in found)])
        messages = (Message(m.role, text, m.calls, m.learned) for m, text in zip(found, texts, strict=True))
        kept = tuple(m for m in messages if m.content or m.calls or m.role == "tool")
        if len(kept) < len(found):
            self.tally.add(row.place, "left out the empty messages of", "of the conversations")
        return kept

    def _is_json(self, where: str, row: Row) -> bool:
        if row.choice is None or not is_for_conversations(name := row.choice.layout[0].name):
            return False
        if isinstance(row.values[0], list | tuple) or not (
            text := text_of(where, name, row.values[0]).strip()
        ):
            return False
        is_json = looks_like_messages(text) or text == "[]"
        if self._holds_json.setdefault(name, is_json) != is_json:
            raise Problem(
                f"{where}: {name!r} holds both text and conversations in JSON. Write each as a list of "
                "messages with roles, or rename it to text to train on all as text."
            )
        if not is_json and not self._named:
            raise Problem(
                f"{where}: {name!r} holds text, and not a list of messages with roles. To train on it as "
                f"text, pass --text-column {name}."
            )
        return is_json

    def _require_one_reading(self, where: str, row: Row, record: Record | None) -> None:
        """Other columns that could be the record must be a part of it, as in a ready-made text."""
        assert row.choice is not None
        for rival in row.choice.rivals:
            values = [row.cells[column.position] for column in rival]
            if is_for_conversations(rival[0].name) and not isinstance(values[0], list):
                is_json = looks_like_messages("".join(texts_in(values[0])))
                values = [parsed(where, repr(rival[0].name), values[0]) if is_json else None]  # Or an id.
            if not all(map(is_filled, values)):
                continue
            first, second = (
                listed([c.name for c in columns], " with ") for columns in (row.choice.layout, rival)
            )
            if not all(_holds(record, value) for value in values):
                raise Problem(
                    f"{where}: the record may be {first}, or {second}, and they differ. Pass "
                    f"{flags_for(row.choice.layout)}, or {flags_for(rival)}."
                )
            if isinstance(record, str):
                advice = f"To learn only the answers, pass {flags_for(rival)}."
                self.tally.add(row.place, f"read {first}, which holds {second}, in", "of the records", advice)


def _beside(row: Row) -> _Beside:
    if row.choice is None:
        return {}
    return {column: value for column in row.choice.beside if is_filled(value := row.cells[column.position])}


def _taken(beside: _Beside, part: str) -> list[tuple[str, Any, str]]:
    """The name and value of each column of that part, and how to do without it."""
    columns = [column for column in beside if column.part == part]
    return [(column.name, beside.pop(column), _ignoring(column)) for column in columns]


def _joined(where: str, prompt: Any, beside: _Beside) -> str:
    """The instruction, the prompt, the input and the context, with a blank line between them."""
    prompt = text_of(where, "prompt", prompt)
    if not beside or any(c.part == "instruction" and _holds(_plain(prompt), v) for c, v in beside.items()):
        return prompt  # It is ready-made.
    instruction, *rest = (
        [text_of(where, *found) for found in _taken(beside, part)]
        for part in ("instruction", "input", "context")
    )
    return "\n\n".join(filter(None, map(str.strip, [*instruction, prompt, *rest[0], *rest[1]])))


def _opened(where: str, messages: list[Message], beside: _Beside) -> list[Message]:
    """The tools, the system message and the history, and then the other messages."""
    tools = tools_of(where, _taken(beside, "tools"))
    history = [turn for found in _taken(beside, "history") for turn in history_of(where, *found)]
    if messages and messages[0].role == "system" and messages[0].content.strip():
        return [*tools, messages[0], *history, *messages[1:]]
    system = [Message("system", text_of(where, *found)) for found in _taken(beside, "system")]
    return [*tools, *system, *history, *messages]


def _require_nothing_lost(where: str, record: Record, beside: _Beside) -> None:
    for column, value in beside.items():
        name, remedy = repr(column.name), _ignoring(column)
        if column.part == "label":
            if spelled(str(value)) in _BAD:
                raise Problem(
                    f"{where}: {name} is {value}, which marks a bad answer. Remove such records.{remedy}"
                )
        elif column.part == "weight":
            if spelled(str(value)) not in ("1", "true"):
                raise Problem(f"{where}: {name} is not 1, and all records count alike. Remove it.{remedy}")
        elif column.part == "preference":
            sides = listed([other.name for other in beside if other.part == "preference"], " and ")
            raise Problem(f"{where} has {sides}. {PREFERENCES}")
        elif not _holds(record, _structure(where, column, value)):
            raise Problem(
                f"{where}: {name} would be left out of the record. Move it into the record.{remedy}"
            )


def _structure(where: str, column: Column, value: Any) -> Any:
    """A table holds a list as JSON."""
    is_list = column.part in ("history", "tools", "attachment") and isinstance(value, str)
    is_json = is_list and re.match(r'\s*+\[[\s\[{]*+["\]]', value) is not None
    return parsed(where, repr(column.name), value, _ignoring(column)) if is_json else value


def _ignoring(column: Column) -> str:
    return f" If the column is no part of the record, pass --ignore-column {column.name}."


def _holds(record: Record | None, value: Any) -> bool:
    """Whether each text of `value` stands in the record, in their order."""
    messages = record.messages if isinstance(record, Pair) else record or ""
    whole = messages if isinstance(messages, str) else "\n".join(message.content for message in messages)
    at = 0
    for text in map(_plain, texts_in(value)):
        if (at := whole.find(text, at)) < 0:
            return False
        at += len(text)
    return True


def _cleaned(where: str, name: str, texts: Sequence[str]) -> list[str]:
    """All the texts of one record."""
    if sum(map(len, texts)) > MAX_CHARACTERS:
        raise Problem(f"{where}: the {name} {TOO_LONG}. {SHORTEN}")
    if any(not text.isascii() and _SURROGATE.search(text) for text in texts):
        raise Problem(f"{where}: a \\u escape is half a character. Complete or remove it.")
    return list(map(_plain, texts))


def _plain(text: str) -> str:
    return text.strip().replace("\r\n", "\n").replace("\r", "\n")


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and (
        not value or any(isinstance(item, tuple) or is_written_object(item) for item in value)
    )


def _is_array_of_records(row: Row) -> bool:
    """Whether a bare list begins with an object that is no message."""
    first = row.values[0][0] if row.choice is None and row.values[0] else None
    return isinstance(first, tuple) and not is_message(first)

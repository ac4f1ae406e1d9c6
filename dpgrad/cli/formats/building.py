"""Makes one record of each row: a text, a pair or a conversation."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dpgrad.cli.formats.columns import CONVERSATIONS, ColumnNames, Row, matches
from dpgrad.cli.formats.conversations import looks_like_messages, parse_cell, to_messages
from dpgrad.cli.formats.kinds import MAX_CHARACTERS, SHORTEN, TOO_LONG, Message, Pair, Record
from dpgrad.cli.formats.notes import Tally
from dpgrad.cli.problems import Problem

_SURROGATE = re.compile(r"[\ud800-\udfff]")
_KINDS = {list: "a list", tuple: "an object", bool: "true or false", int: "a number", float: "a number"}
_HALVES = ("prompt", "response")
_ONE_ARRAY = "A file that is one array of records must end in .json."


class Builder:
    """Gives None for a row that holds nothing to train on, and counts it in `tally`."""

    def __init__(self, path: Path, named: bool) -> None:
        self.tally = Tally()
        self._path = path
        self._named = named
        # Whether each column's strings are conversations in JSON. They must agree, or one record would
        # decide how the others are read.
        self._holds_json: dict[str, bool] = {}

    def record(self, row: Row) -> Record | None:
        values = [self._decoded(row, value) for value in row.values]
        if len(values) == 1 and isinstance(values[0], str) and self._is_json(row, values[0]):
            values = [parse_cell(self._where(row), values[0])]
        record: Record | None
        if any(_is_conversation(value) for value in values) and not _is_array_of_records(row):
            record = self._conversation(row, values)
        elif len(values) == 2:
            record = self._pair(row, values)
        else:
            record = self.text(row)
        self._note_unread(row, record)
        return record

    def text(self, row: Row, name: str = "text") -> str | None:
        (text,) = self._cleaned(row, name, [self._string(row, name, row.values[0])])
        if not text:
            self.tally.add(row.place, "skipped", "without text")
        return text or None

    def _pair(self, row: Row, values: Sequence[Any]) -> Pair | None:
        texts = [self._string(row, name, value) for name, value in zip(_HALVES, values, strict=True)]
        pair = Pair(*self._cleaned(row, "pair", texts))
        if not all(pair):
            self.tally.add(row.place, "skipped", f"without a {'response' if pair.prompt else 'prompt'}")
        return pair if all(pair) else None

    def _conversation(self, row: Row, values: Sequence[Any]) -> tuple[Message, ...] | None:
        """Either half of a pair may be a list of messages."""
        found: list[Message] = []
        for value, name, role in zip(values, _HALVES, ("user", "assistant"), strict=False):
            if isinstance(value, list):
                where = self._where(row) + (f", {name}" if len(values) == 2 else "")
                found += to_messages(where, value)
            else:
                found.append(Message(role, self._string(row, name, value)))
        texts = self._cleaned(row, "conversation", [message.content for message in found])
        messages = tuple(Message(old.role, text) for old, text in zip(found, texts, strict=True) if text)
        if not any(message.role == "assistant" for message in messages):
            self.tally.add(row.place, "skipped", "without an assistant's answer")
            return None
        if len(messages) < len(found):
            self.tally.add(row.place, "left out the empty messages of", "of the conversations")
        return messages

    def _is_json(self, row: Row, text: str) -> bool:
        if row.choice is None or not text.strip() or not matches(CONVERSATIONS, row.choice.layout[0]):
            return False
        name, is_json = row.choice.layout[0], looks_like_messages(text) or text.strip() == "[]"
        if self._holds_json.setdefault(name, is_json) != is_json:
            raise Problem(
                f"{self._where(row)}: {name!r} holds both text and conversations in JSON. Write each as a "
                "list of messages with roles, or rename it to text to train on all as text."
            )
        if not is_json and not self._named:
            raise Problem(
                f"{self._where(row)}: {name!r} holds text, and not a list of messages with roles. "
                f"To train on it as text, pass --text-column {name}."
            )
        return is_json

    def _note_unread(self, row: Row, record: Record | None) -> None:
        if row.choice is None:
            return
        if other := row.choice.passed_over:
            flags = ("--text-column",) if len(other) == 1 else ("--prompt-column", "--response-column")
            advice = " ".join(f"{flag} {name}" for flag, name in zip(flags, other, strict=True))
            self.tally.add(
                row.place,
                f"chose {_listed(row.choice.layout)} over {_listed(other)} for",
                "of the records",
                f"To change that, pass {advice}.",
            )
        if isinstance(record, tuple):
            for name in row.choice.beside:
                advice = "If it belongs to the record, move it into the messages or the prompt."
                self.tally.add(row.place, f"did not read {name!r} beside", "of the records", advice)
        texts = [record] if isinstance(record, str) else record if isinstance(record, Pair) else []
        if any(map(looks_like_messages, texts)):
            advice = "For conversations, put them in a column of their own, named messages."
            self.tally.add(row.place, "kept a list of messages as plain text in", "of the records", advice)

    def _decoded(self, row: Row, value: Any) -> Any:
        """Some writers of Parquet store strings as bytes."""
        try:
            return value.decode() if isinstance(value, bytes) else value
        except UnicodeDecodeError:
            raise Problem(
                f"{self._where(row)}: the bytes are not UTF-8. Store the text as a string."
            ) from None

    def _string(self, row: Row, name: str, value: Any) -> str:
        value = self._decoded(row, value)
        if not isinstance(value, str | None):
            kind = _KINDS.get(type(value), f"of type {type(value).__name__}")
            hint = f" {_ONE_ARRAY}" if row.choice is None and isinstance(value, list) else ""
            raise Problem(f"{self._where(row)}: the {name} is {kind}. Write it as one string.{hint}")
        return value or ""

    def _cleaned(self, row: Row, name: str, texts: Sequence[str]) -> list[str]:
        """All the texts of one record."""
        if sum(map(len, texts)) > MAX_CHARACTERS:
            raise Problem(f"{self._where(row)}: the {name} {TOO_LONG}. {SHORTEN}")
        if any(map(_SURROGATE.search, texts)):
            raise Problem(f"{self._where(row)}: a \\u escape is half a character. Complete or remove it.")
        return [text.strip().replace("\r\n", "\n").replace("\r", "\n") for text in texts]

    def _where(self, row: Row) -> str:
        return f"{self._path}, {row.place}"


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and (not value or any(isinstance(item, tuple) for item in value))


def _is_array_of_records(row: Row) -> bool:
    """Whether a bare list begins with an object that is no message."""
    if row.choice is not None or not row.values[0] or not isinstance(row.values[0][0], tuple):
        return False
    return not any(key.casefold() in ("role", "from") for key, _ in row.values[0][0])


def _listed(layout: ColumnNames) -> str:
    return " and ".join(map(repr, layout))

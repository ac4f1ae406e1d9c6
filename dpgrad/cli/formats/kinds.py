"""The kinds of record, the limits on a file, and the flags that say how to read one."""

from dataclasses import dataclass
from typing import NamedTuple

from dpgrad.cli.problems import Problem

MAX_ROWS = 10_000_000
MAX_COLUMNS = 100_000
MAX_CHARACTERS = 1_000_000
# The most of a file that one record may take up, with its other keys. JSON's escapes take 12 for a character.
MAX_SPAN = 16 * MAX_CHARACTERS
TOO_LONG = f"is longer than the limit of {MAX_CHARACTERS:,} characters for a record"
TOO_WIDE = f"has more than the limit of {MAX_COLUMNS:,} columns"
SHORTEN = "Shorten it, but do not split it."


def too_many_rows(where: object) -> Problem:
    return Problem(
        f"{where} has more than the limit of {MAX_ROWS:,} rows, blank ones included. Remove the blank ones, "
        "or use a part of the records."
    )


def too_many_columns(where: object) -> Problem:
    return Problem(f"{where} {TOO_WIDE}. Keep only those of the record and its user.")


class Message(NamedTuple):
    role: str  # "system", "user", "assistant" or "tool". A first one of "tools" holds their list, as JSON.
    content: str
    calls: str = ""  # What a chat template takes about tool calls beside the content, as a JSON object.
    learned: bool = True  # False for an answer of weight 0.

    def __repr__(self) -> str:
        """A run's digest is of this text, so a record without the later fields must not show them."""
        more = f", calls={self.calls!r}, learned={self.learned}" if self.calls or not self.learned else ""
        return f"Message(role={self.role!r}, content={self.content!r}{more})"


class Pair(NamedTuple):
    prompt: str
    response: str
    before: tuple[Message, ...] = ()  # Its tools, system message and history.

    def __repr__(self) -> str:
        more = f", before={self.before!r}" if self.before else ""  # As for a message.
        return f"Pair(prompt={self.prompt!r}, response={self.response!r}{more})"

    @property
    def messages(self) -> tuple[Message, ...]:
        return (*self.before, Message("user", self.prompt), Message("assistant", self.response))


# A Pair is a tuple too, so test for it first.
Record = str | Pair | tuple[Message, ...]


@dataclass(frozen=True)
class Columns:
    """What --text-column, --prompt-column, --response-column, --user-column and --ignore-column gave."""

    text: str | None = None
    prompt: str | None = None
    response: str | None = None
    user: str | None = None
    ignored: tuple[str, ...] = ()

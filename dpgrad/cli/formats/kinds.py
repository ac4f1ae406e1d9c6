"""The kinds of record, how large one may be, and the columns that a user names for them."""

from dataclasses import dataclass
from typing import NamedTuple

MAX_CHARACTERS = 1_000_000
# The most of a file that one record may take up, with its other keys. JSON's escapes take 12 for a character.
MAX_SPAN = 16 * MAX_CHARACTERS
TOO_LONG = f"is longer than the limit of {MAX_CHARACTERS:,} characters for a record"
SHORTEN = "Shorten it, but do not split it."


class Message(NamedTuple):
    role: str  # "system", "user" or "assistant"
    content: str


class Pair(NamedTuple):
    prompt: str
    response: str


# A Pair is a tuple too, so test for it first.
Record = str | Pair | tuple[Message, ...]


@dataclass(frozen=True)
class Columns:
    """What --text-column, --prompt-column, --response-column and --user-column gave."""

    text: str | None = None
    prompt: str | None = None
    response: str | None = None
    user: str | None = None

"""One spelling for a user's id. Joining two users costs no privacy, but splitting one would."""

import re
import unicodedata
import uuid
from typing import Any


def spelled(value: Any) -> Any:
    """The same for ids that differ only in type, case, surrounding or invisible space, or leading zeros."""
    if isinstance(value, tuple):
        return tuple(map(spelled, value))
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return str(int(value))
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if not isinstance(value, (str, float, uuid.UUID)):
        return value
    visible = re.sub("[\u200b-\u200f\u2060\ufeff]", "", str(value))
    text = " ".join(unicodedata.normalize("NFKC", visible).casefold().split())
    number = re.fullmatch(r"(-?)(\d++)(\.0*)?", text)
    return number[1] + (number[2].lstrip("0") or "0") if number else text

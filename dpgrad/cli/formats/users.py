"""Users' ids. Joining two users costs no privacy, but splitting one would."""

from typing import Any

from dpgrad.cli.problems import Problem
from dpgrad.spelling import spelled

# How programs write a missing value.
_NO_ID = {"", "na", "n/a", "#n/a", "nan", "<na>", "null", "none", "\\n"}
_NO_ID |= {"#ref!", "#value!", "#name?", "#div/0!", "#num!", "#null!"}  # A spreadsheet's formula that failed.


def user_id(where: str, value: Any, column: str) -> str:
    """One spelling for an id."""
    if isinstance(value, (list, tuple, bool)):
        raise Problem(f"{where}: the user id is neither a text nor a number. Give each record one user.")
    user = spelled(
        value.hex() if isinstance(value, bytes) else value if isinstance(value, (int, float)) else str(value)
    )
    if user in _NO_ID:
        raise Problem(
            f"{where}: the record has no user id under {column!r}, so its owner cannot be protected. Give it "
            "one, or remove the record."
        )
    return user

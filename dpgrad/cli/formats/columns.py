"""Finds the text, or the user, among the columns of a table, or the keys of an object."""

import re
from collections.abc import Sequence

from dpgrad.cli.problems import Problem


def matches(names: Sequence[str], column: str) -> list[int]:
    """Where `column` stands. Failing an exact match, letter case, spaces, `_` and `-` do not count."""
    exact = [index for index, name in enumerate(names) if name == column]
    return exact or [index for index, name in enumerate(names) if _plain(name) == _plain(column)]


def missing(place: str, kind: str, column: str, names: Sequence[str], flag: str = "--text-column") -> Problem:
    listed = ", ".join(repr(name.strip()[:40]) for name in names[:20] if name.strip())
    remedy = f"Add it, or pass {flag} with one of: {listed}." if listed else "Add it."
    return Problem(f"{place} has no {kind} {column!r}. {remedy}")


def _plain(name: str) -> str:
    return re.sub(r"[\s_\-\u200b\ufeff]+", "", name).casefold() or name

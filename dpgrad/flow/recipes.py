"""The rule for what left torch.

A Python value has no trace. So once a value of the records has left torch, the loss's recipe, which is the
operations and the Python constants that lead to it, must be one that other records gave too.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from dpgrad.flow.places import Site


class Use(NamedTuple):
    """An operation at a place in the user's code, with one of its constants or with none."""

    site: Site
    value: Any = None
    is_size: bool = False  # It is a size of the batch, or the record's own value, and may change with them.
    suspect: str = ""  # What left torch before it in this microbatch, if it may have come from there.
    by_row: bool = False  # It is a tensor from Python with a row for each record.


class Note:
    """How a tensor was made: by one call, from tensors with these `parents`."""

    __slots__ = ("parents", "uses")

    def __init__(self, uses: Iterable[Use] = (), parents: Iterable["Note"] = ()) -> None:
        self.uses, self.parents = list(uses), list(parents)


def uses_behind(note: Note | None) -> set[Use]:
    seen = set(notes := [note] if note else [])
    for known in notes:
        for parent in known.parents:
            if parent not in seen:
                seen.add(parent)
                notes.append(parent)
    return {use for known in notes for use in known.uses}


class Recipe(NamedTuple):
    """That of a loss on so many `rows`."""

    rows: int
    uses: frozenset[Use]

    @property
    def suspect(self) -> Use | None:
        return min((use for use in self.uses if use.suspect), key=_order, default=None)

    def beyond(self, other: "Recipe") -> list[Use]:
        """The uses that `other` has not. A constant may go with the number of rows, or against it."""
        theirs: dict[Site, list[Use]] = defaultdict(list)
        for use in other.uses:
            theirs[use.site].append(use)
        ratio = self.rows / other.rows
        found = (
            use
            for use in self.uses - other.uses
            if not (use.site in theirs and (use.is_size or use.value is None))
            if not any(_alike(use.value, known.value, ratio) for known in theirs.get(use.site, ()))
        )
        return sorted(found, key=_order)

    def difference(self, other: "Recipe") -> Use | None:
        return next(iter(self.beyond(other) or other.beyond(self)), None)


def _alike(value: Any, known: Any, ratio: float) -> bool:
    if type(value) in (int, float) and type(known) in (int, float):
        return any(math.isclose(value, known * ratio**power, rel_tol=1e-9) for power in (0, 1, -1))
    return bool(value == known)


def _order(use: Use) -> tuple[Any, ...]:
    """So that a message names the likeliest culprit, and the same in every run."""
    return not use.suspect, use.value is None, use.site[:2]

"""The rule for what left torch.

A Python value has no trace. So once a value of the records has left torch, the loss's recipe, which is the
operations and the Python constants that lead to it, must be one that other records gave too. Once the number
of rows has been read, the same holds for the numbers that follow.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from dpgrad.checks.flow.places import Expression, Place


class Use(NamedTuple):
    """An operation at a place in the user's code, with one of its constants or with none."""

    site: Expression
    value: Any = None
    is_size: bool = False  # It is a size of the batch, or the record's own value, and may change with them.
    suspect: str = ""  # What left torch before it in this microbatch, if it may have come from there.
    by_row: bool = False  # It is a tensor from Python with a row for each record.
    after_rows: Place | None = None  # Where the number of rows was read before it, if it is no size.
    is_weight: bool = False  # It only scales terms of the loss, so `weights.py` judges it.
    is_index: bool = False  # It picks or moves entries, though not among the rows.
    is_literal: bool = False  # Its value stands in the source.
    call: str = ""  # With no constant: the name and the options of a function that takes the records.

    def __str__(self) -> str:
        return (
            f"the operation at {self.site}" if self.value is None else f"a value from Python at {self.site}"
        )


class Note:
    """How a tensor was made: by one call, from tensors with these `parents`."""

    __slots__ = (
        *("by_place", "computes", "constants", "exchangeable", "indices", "linear", "numbers"),
        *("parents", "parts", "picks", "place", "uses"),
    )

    def __init__(self, uses: Iterable[Use] = (), parents: Iterable["Note"] = ()) -> None:
        self.uses, self.parents = list(uses), list(parents)
        self.linear = True
        self.numbers: dict[Any, bool] = {}  # Those that it computes with, and whether each is a factor.
        self.picks: set[int] = set()  # Those by which it picks or moves entries, though not among the rows.
        # It is a constant whose rows are alike in law, as secret draws are, or the records' own values.
        self.exchangeable: bool = any(parent.exchangeable for parent in self.parents)
        # For `by_place.py`:
        self.place: Place | None = None  # Set if it takes the records.
        self.computes = False  # Whether it does more than to pass their values on.
        self.parts: dict[Note | None, frozenset[int]] = {}  # By parent, where it takes only some records.
        self.constants: set[Any] = set()  # The fingerprints of the tensors that those then meet.
        self.indices: list[Note | None] = []  # The parents that only picked among the rows.
        self.by_place: str | None = None  # Where it meets a constant that differs between the rows.


def notes_behind(*notes: Note | None) -> list[Note]:
    """These, and all that they were made from."""
    seen = set(found := [note for note in notes if note])
    for known in found:
        for parent in known.parents:
            if parent not in seen:
                seen.add(parent)
                found.append(parent)
    return found


def uses_behind(note: Note | None) -> set[Use]:
    """A factor is no weight if anything but sums and products lies between it and the tensor."""
    notes = notes_behind(note)
    bent = set(notes_behind(*(known for known in notes if not known.linear)))
    return {
        use._replace(is_weight=False) if use.is_weight and known in bent else use
        for known in notes
        for use in known.uses
    }


class Recipe(NamedTuple):
    """That of a loss on so many `rows`."""

    rows: int
    uses: frozenset[Use]

    @property
    def suspect(self) -> Use | None:
        return min((use for use in self.uses if use.suspect), key=_order, default=None)

    def beyond(self, other: "Recipe") -> list[Use]:
        """The uses that `other` has not. A constant may go with the number of rows, or against it."""
        theirs: dict[Expression, list[Use]] = defaultdict(list)
        for use in other.uses:
            theirs[use.site].append(use)
        ratio = self.rows / other.rows
        found = (
            use
            for use in self.uses - other.uses
            if not (use.site in theirs and use.is_size)
            if not any(
                use.call == known.call and _alike(use.value, known.value, ratio)
                for known in theirs.get(use.site, ())
            )
        )
        return sorted(found, key=_order)

    def difference(self, other: "Recipe") -> Use | None:
        return next(iter(self.beyond(other) or other.beyond(self)), None) or self.by_rows(other)

    def by_rows(self, other: "Recipe") -> Use | None:
        """A number that may come from the number of rows, and is another for those of `other`.

        Only a weight may go with them, or against them. A loop over indices may be longer or shorter.
        """
        ratio = self.rows / other.rows
        for use in sorted((use for use in self.uses if use.after_rows and ratio != 1), key=_order):
            if use.is_index:
                mine, theirs = self._indices_at(use.site), other._indices_at(use.site)
                if not (mine <= theirs or theirs <= mine):
                    return use
                continue
            values = [known.value for known in other.uses if known.site == use.site]
            if values and not any(_alike(use.value, v, ratio if use.is_weight else 1) for v in values):
                return use
        return None

    def _indices_at(self, site: Expression) -> set[float]:
        return {use.value for use in self.uses if use.site == site and use.is_index}

    def with_rows_suspected(self) -> "Recipe":
        """A number that is no weight, and equals that of the rows or its inverse, may be just that."""
        return self._replace(
            uses=frozenset(
                use._replace(suspect=f"the number of rows was read in {use.after_rows}")
                if use.after_rows
                and not (use.is_weight or use.is_literal or use.value == 1)
                and _alike(use.value, 1, self.rows)
                and not (use.is_index and use.value - 1 in self._indices_at(use.site))  # A loop's.
                else use
                for use in self.uses
            )
        )


def _alike(value: Any, known: Any, ratio: float) -> bool:
    if type(value) in (int, float) and type(known) in (int, float):
        return any(math.isclose(value, known * ratio**power, rel_tol=1e-9) for power in (0, 1, -1))
    return bool(value == known)


def _order(use: Use) -> tuple[Any, ...]:
    """So that a message names the likeliest culprit, and the same in every run."""
    return not use.suspect, use.value is None, use.site[:2]

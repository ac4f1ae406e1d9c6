"""What is known about one microbatch's loss, and what a run remembers of its earlier ones."""

import itertools
import math
import warnings
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dpgrad.flow.places import Place

_MOST_REMEMBERED = 1024
_numbers = itertools.count()


class Verdict(NamedTuple):
    refusal: str | None = None
    doubt: str | None = None  # Why the loss could not be checked.


@dataclass(eq=False)
class Memory:
    """`reduction` is the loss's. `rows_vary` says whether a microbatch's size depends on its records."""

    reduction: str
    rows_vary: bool = False
    _notes: dict[Any, Any] = field(default_factory=dict)
    _warned: set[str] = field(default_factory=set)

    def recall(self, key: Any) -> Any:
        return self._notes.get(key)

    def note(self, key: Any, value: Any = True) -> None:
        self._notes[key] = value
        if len(self._notes) > _MOST_REMEMBERED:
            del self._notes[next(iter(self._notes))]

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, stacklevel=2)


class Escape(NamedTuple):
    """A figure of the whole batch that became a Python number, which carries no trace."""

    value: float
    place: Place
    kind: str = ""  # As in a `Cause`.


@dataclass(eq=False)
class Scope:
    """The rows of one microbatch. `memory` is set once a private model has run on them."""

    rows: int
    memory: Memory | None = None
    escapes: list[Escape] = field(default_factory=list)
    spilled: Place | None = None  # Where the records' values left torch. Any plain tensor may hold them now.
    size_reads: set[tuple[str, int]] = field(default_factory=set)  # The lines that asked for a size.
    rearranged: bool = False  # Whether an operation may have picked rows, or put them in another order.
    doubt: str | None = None
    running: Verdict | None = None  # On the loss from which backward is running.
    number: int = field(default_factory=lambda: next(_numbers))  # Where two meet, the later one counts.

    def escape_behind(self, number: float, use: Place, *, factor: bool) -> Escape | None:
        """The figure that the number is. As a `factor`, it may also be its inverse, or one for each row.

        A count may equal another number by chance. So two lines that once disagreed are cleared for good.
        """
        assert self.memory is not None
        for escape in self.escapes:
            value, key = escape.value, ("cleared", escape.place, use)
            if not float(value).is_integer():
                candidates, tolerance = [value, 1 / value] if factor else [value], 1e-6
            elif factor and value not in (0, 1, self.rows):
                multiples = (
                    [value, value * self.rows] if escape.kind == "padding" else [value, value / self.rows]
                )
                candidates, tolerance = [*multiples, *(1 / multiple for multiple in multiples)], 1e-4
            else:
                continue
            if not any(math.isclose(number, candidate, rel_tol=tolerance) for candidate in candidates):
                if escape.kind != "padding":
                    self.memory.note(key)
            elif number not in (1, self.rows, 1 / self.rows) and not self.memory.recall(key):
                return escape
        return None

"""What is known about one microbatch's loss, and what a run remembers of its earlier ones."""

import itertools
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

    @property
    def power(self) -> int:
        """Each record's weight in the loss has to be the number of rows to this power."""
        return -1 if self.reduction == "mean" else 0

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
    kind: str = ""  # As in a `Cause`. It is empty for a value that the user read.
    from_ranks: bool = False  # Whether other ranks' records are in it.


@dataclass(eq=False)
class Scope:
    """The rows of one microbatch. `memory` is set once a private model has run on them."""

    rows: int
    ranks: int = 1  # Among which its draw is shared out.
    memory: Memory | None = None
    escapes: list[Escape] = field(default_factory=list)
    own_figures: list[Escape] = field(default_factory=list)  # Read from its only row, with other ranks about.
    spilled: Place | None = None  # Where the records' values left torch. Any plain tensor may hold them now.
    size_reads: set[tuple[str, int]] = field(default_factory=set)  # The lines that asked for a size.
    rearranged: bool = False  # Whether an operation may have picked rows, or put them in another order.
    own_shares: set[tuple[int, ...]] = field(default_factory=set)  # Of tensors that were then taken apart.
    picked_tokens: bool = False  # Whether a mask has picked among several entries for each row.
    doubt: str | None = None
    late: bool = False  # Whether a fault has shown only now, and so held for earlier steps too.
    running: Verdict | None = None  # On the loss from which backward is running.
    number: int = field(default_factory=lambda: next(_numbers))  # Where two meet, the later one counts.

    def branch(self, place: Place, outcome: bool) -> None:
        """The user's code asked a question about several records. A guard gets one answer throughout."""
        if self.memory is not None:
            if self.memory.recall(("branch", place)) not in (None, outcome):
                self.doubt = f"the branch on {place} goes by several records, and has gone both ways"
            self.memory.note(("branch", place), outcome)

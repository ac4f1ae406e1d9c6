"""What is known about one microbatch's loss, and what a run remembers of its earlier ones."""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from dpgrad.checks.flow.places import Expression, Offsets, Place
from dpgrad.checks.flow.recipes import Use

_MOST_REMEMBERED = 1024
_numbers = itertools.count()  # Global, because the scopes of two runs may meet in one operation.


class Verdict(NamedTuple):
    """Unless it is refused or unproven, the loss is a sum of per-record terms."""

    refusal: str | None = None  # It is shown to couple the records.
    unproven: str | None = None  # Why neither is shown.
    misweighted: bool = False  # The refusal is only for a weight that goes with the number of rows.
    earlier: bool = False  # It holds for steps that were taken already.

    def joined(self, other: "Verdict") -> "Verdict":
        first = other if other.refusal and (self.misweighted or not self.refusal) else self
        return first._replace(unproven=self.unproven or other.unproven, earlier=self.earlier or other.earlier)


@dataclass(eq=False)
class Program:
    """The code around the model, over all its microbatches."""

    # Meanwhile random draws are secret. It is told what they are for.
    secret_seeds: Callable[[str], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    # Gets a module that is called on records, and its arguments. If the call need not be followed, the
    # result gives its output its traces.
    shortcut: Callable[["Scope", nn.Module, Any], Callable[[Any], None] | None] = lambda *_: None
    parts: Callable[[], Any] = lambda: None  # A weak reference to the private model's `Parts`.
    left: Place | None = None  # Where a value of the records first left torch.


@dataclass(eq=False)
class Memory:
    """`reduction` is the loss's. `rows_vary` says whether a microbatch's size depends on its records."""

    reduction: str
    rows_vary: bool = False
    _notes: dict[Any, Any] = field(default_factory=dict)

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


@dataclass(eq=False)
class Scope:
    """The rows of one microbatch. `memory` is set once a private model has run on them."""

    rows: int
    ranks: int = 1  # Among which its logical batch is shared out.
    program: Program = field(default_factory=Program)
    microbatch: Any = None  # The loader's, if one made it.
    memory: Memory | None = None
    owned: bool = False  # Whether the library runs the loss, and so knows where that ends.
    origin: Any = None  # Where in the user's code its pass over the loader began.
    done: bool = False  # Whether a step has taken it, or will not.
    number: int = field(default_factory=lambda: next(_numbers))  # Where two meet, the later one counts.

    # What has left torch.
    left: Place | None = None
    last_left: Place | None = None
    left_at: Offsets = field(default_factory=dict)
    branch: Place | None = None  # Where the user's code went by it.
    from_others: Place | None = None  # Where that may hold values of other ranks or batches.
    sizes: set[int] = field(default_factory=set)  # Those that were read, and that no record's values decide.
    counts: dict[int, str] = field(default_factory=dict)  # The others, each with what it counts.
    widths: set[int] = field(default_factory=set)  # Those among them that are padded lengths.
    longest: set[int] = field(default_factory=set)  # Of such listed tensors as differ in size.
    own_values: list[list[Any]] = field(default_factory=list)  # Lists with one entry for each record.
    shared: list[tuple[Tensor, Tensor, int, Place]] = field(default_factory=list)  # With NumPy, as they were.
    rows_read: Place | None = None  # Where the user's code first learnt the number of rows.
    rows_held: dict[Expression, Place] = field(default_factory=dict)  # Reads whose results it may still have.
    size_reads: set[tuple[str, int]] = field(default_factory=set)  # The lines that asked for a size.

    rearranged: bool = False  # Whether an operation may have picked rows, or put them in another order.
    own_shares: set[tuple[int, ...]] = field(default_factory=set)  # Of tensors that were then taken apart.
    picked_tokens: bool = False  # Whether a mask has picked among several entries for each row.
    recomputes: bool = False  # Whether backward will run a part of the loss again.
    unproven: str | None = None

    metered: bool = False  # Whether each record's share of the loss is wanted.
    tries_padding: bool = False  # Whether the model's outputs show their padded positions this time.

    # While backward runs: the verdict on its loss, that loss's recipe, and whether the records are in it.
    running: Verdict | None = None
    uses: set[Use] = field(default_factory=set)
    from_records: bool = False
    # In 16 bits, backward starts from this multiple of the loss, by which each row has the weight 1.
    boost: int | None = None
    boosted: float | None = None  # The multiple that it came to.

    def leave(self, place: Place, at: Offsets) -> None:
        """A value of these records has left torch."""
        self.program.left, self.last_left = self.program.left or place, place
        if self.left is None:
            self.left, self.left_at = place, at

    def read_rows(self, site: Expression, place: Place) -> None:
        self.rows_read, self.rows_held[site] = self.rows_read or place, place

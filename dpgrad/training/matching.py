"""Which microbatch a forward pass runs on, and which of its rows are padding.

The inputs' marks say so. Where those are lost, as after a round trip through NumPy, the microbatches that
wait for a forward pass are told apart by their number of rows.
"""

from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from dpgrad import marks, trees
from dpgrad.marks import Mark, Marked, Order, Unknown
from dpgrad.mechanism.sampling import Microbatch

# Further ahead than this, a microbatch is known by its marks only.
_MOST_WAITING = 4096
_ONE_ROW_EACH = "Transform each record by itself, and keep it in one row."
FOREIGN = (
    "The model ran on a batch that the private loader did not yield, or that was stepped on already, so the "
    "sampling is not what is accounted. Iterate over the loader that the latest make_private returned in "
    "this process, and step once on each batch."
)


class Match(NamedTuple):
    microbatch: Microbatch
    order: Order

    @property
    def real(self) -> slice | list[int]:
        """The rows that are not padding."""
        count = self.microbatch.real
        rows = [row for row, place in enumerate(self.order) if place < count]
        return slice(count) if rows == list(range(count)) else rows


class Mismatch(NamedTuple):
    reason: str
    by_count: bool = False  # Whether the inputs had no mark.


class Matcher:
    def __init__(self) -> None:
        self._waiting: deque[tuple[object, Microbatch]] = deque(maxlen=_MOST_WAITING)  # Each with its pass.
        self._ended: set[object] = set()
        self._unmarkable = WeakIdKeyDictionary()  # Tensors of other classes, known by their identity.

    def hand_out(self, batch: Any, microbatch: Microbatch, epoch: object) -> Any:
        """The batch, marked. `epoch` stands for the pass over the loader that it belongs to."""
        if self._ended:
            kept = (entry for entry in self._waiting if entry[0] not in self._ended)
            self._waiting, self._ended = deque(kept, maxlen=_MOST_WAITING), set()
        self._waiting.append((epoch, microbatch))
        batch = marks.marked(batch, microbatch)
        for tensor in trees.tensors(batch):
            if type(tensor) is not Marked:
                self._unmarkable[tensor] = microbatch
        return batch

    def end(self, epoch: object) -> None:
        """What is left of this pass may still be run, until another pass hands something out."""
        self._ended.add(epoch)

    @property
    def latest(self) -> list[Microbatch]:
        """The waiting microbatches of the pass that handed out last."""
        return [microbatch for epoch, microbatch in self._waiting if epoch is self._waiting[-1][0]]

    def use(self, microbatch: Microbatch) -> None:
        """Neither it nor those before it wait any longer."""
        if any(waiting is microbatch for _, waiting in self._waiting):
            while self._waiting.popleft()[1] is not microbatch:
                pass

    def match(self, arguments: Any, rows: int, dim: int) -> Match | Mismatch:
        found = marks.marks_in(arguments)
        if not found:
            known = (self._unmarkable[t] for t in trees.tensors(arguments) if t in self._unmarkable)
            found = [Mark(microbatch, tuple(range(microbatch.rows))) for microbatch in known]
        return by_marks(found, arguments, rows, dim) if found else self._by_count(arguments, rows, dim)

    def _by_count(self, arguments: Any, rows: int, dim: int) -> Match | Mismatch:
        everywhere = [microbatch for _, microbatch in self._waiting if microbatch.rows == rows]
        fitting = [microbatch for microbatch in self.latest if microbatch.rows == rows] or everywhere
        if len(fitting) > 1 or len({microbatch.real for microbatch in everywhere}) > 1:
            return Mismatch(
                "Several batches of the same size were taken from the private loader and then rebuilt "
                "outside torch, so the one in this step cannot be identified. Take one batch at a time and "
                "step on each, or do that work in collate_fn.",
                by_count=True,
            )
        if fitting:
            return _in_order(fitting[0], arguments, dim, moved=False)
        return Mismatch(_other_size(rows, self._waiting[-1][1]) if self._waiting else FOREIGN, by_count=True)


def by_marks(found: list[Mark], arguments: Any, rows: int, dim: int) -> Match | Mismatch:
    """`dim` is the dimension of the model's inputs that holds the rows."""
    fitting = [mark for mark in found if mark.microbatch.rows == rows]
    if not fitting:
        return Mismatch(_other_size(rows, found[0].microbatch))
    microbatch = fitting[0].microbatch
    if any(mark.microbatch is not microbatch for mark in fitting):
        return Mismatch(
            "The model's inputs come from several batches of the private loader. Pass one at a time."
        )
    order = marks.joined([mark.order for mark in fitting])
    if order is Unknown.MIXED:
        return Mismatch(
            "A row of the model's inputs was made from several records, as mixup makes it, so one record's "
            f"influence is not bounded. {_ONE_ROW_EACH}"
        )
    if order is Unknown.MOVED:
        return _in_order(microbatch, arguments, dim, moved=True)
    if sorted(place for place in order if place < microbatch.real) != list(range(microbatch.real)):
        return Mismatch(
            f"The batch's rows were picked again, so that some repeat and others are lost. {_ONE_ROW_EACH}"
        )
    return Match(microbatch, order)


def _in_order(microbatch: Microbatch, arguments: Any, dim: int, *, moved: bool) -> Match | Mismatch:
    """Rows whose order was not followed. That matters only for padding, which their values can show."""
    rows, real = microbatch.rows, microbatch.real
    match = Match(microbatch, tuple(range(rows)))
    if real in (0, rows):
        return match
    tensors = (leaf for leaf in trees.leaves(marks.unmarked(arguments)) if isinstance(leaf, Tensor))
    by_rows = (t.detach().movedim(min(dim, t.ndim - 1), 0) for t in tensors if t.ndim and t.numel())
    columns = [values.reshape(rows, -1).nan_to_num() for values in by_rows if len(values) == rows]
    if all(bool((values[real:] == values[real - 1]).all()) for values in columns):
        return match
    kinds = torch.stack([values.unique(dim=0, return_inverse=True)[1].cpu() for values in columns], 1)
    if moved or kinds.unique(dim=0, return_counts=True)[1].max() > rows - real:
        return Mismatch(
            "The rows of a padded batch were reordered in a way that cannot be followed, so its padding "
            "cannot be told from its records. Reorder them in collate_fn, or as batch[order], or drop "
            "pad_batches."
        )
    return match  # Each row was changed at random.


def _other_size(rows: int, microbatch: Microbatch) -> str:
    return (
        f"The model ran on {rows} rows, but the private loader's batch has {microbatch.rows} records. Pass "
        "each batch whole, with one row per record (set batch_first=False if records lie along dimension 1), "
        "and use max_physical_batch_size to split it."
    )

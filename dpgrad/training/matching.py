"""Which microbatch a forward pass runs on, and which of its rows are padding.

The inputs' marks say so. Where those are lost, as after a round trip through NumPy, the microbatches that
wait for a forward pass are told apart by their number of rows.
"""

import itertools
import warnings
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence
from torch.utils.weak import WeakIdKeyDictionary

from dpgrad import marks, trees
from dpgrad.marks import Mark, Marked, Order, Unknown
from dpgrad.mechanism.sampling import Microbatch

# Further ahead than this, a microbatch is known by its marks only.
_MOST_WAITING = 4096
_ONE_ROW_EACH = "Transform each record by itself, and keep it in one row."
_IN_ROWS = (
    "The model's first input needs one row per record. A batch of graphs, a list of tensors "
    "of unequal sizes and sequences packed into one row do not have that: pad the records to one size, stack "
    "them, and pass a mask. Set batch_first=False if they lie along dimension 1. To split a batch, use "
    "max_physical_batch_size."
)
FOREIGN = (
    "The model ran on a batch that the private loader did not yield, or that was stepped on already, so the "
    "sampling is not what is accounted. Iterate over the loader that the latest make_private returned in "
    "this process, and step once on each batch."
)


class Match(NamedTuple):
    microbatch: Microbatch
    order: Order
    by_count: bool = False  # Whether the inputs had no mark.

    @property
    def real(self) -> slice | list[int]:
        """The rows that are not padding."""
        count = self.microbatch.real
        rows = [row for row, place in enumerate(self.order) if place < count]
        return slice(count) if rows == list(range(count)) else rows


class Mismatch(NamedTuple):
    reason: str
    by_count: bool = False
    other_size: bool = False


class Matcher:
    def __init__(self, *, batch_first: bool = True) -> None:
        self._marker = marks.Marker(batch_first=batch_first)
        self._waiting: deque[tuple[object, Microbatch]] = deque(maxlen=_MOST_WAITING)  # Each with its pass.
        self._ended: set[object] = set()
        self._unmarkable = WeakIdKeyDictionary()  # Tensors of other classes, known by their identity.

    def hand_out(self, batch: Any, microbatch: Microbatch, epoch: object) -> Any:
        """The batch, marked. `epoch` stands for the pass over the loader that it belongs to."""
        if self._ended:
            kept = (entry for entry in self._waiting if entry[0] not in self._ended)
            self._waiting, self._ended = deque(kept, maxlen=_MOST_WAITING), set()
        self._waiting.append((epoch, microbatch))
        batch = self._marker.marked(batch, microbatch)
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
            found = [Mark(microbatch, tuple(range(microbatch.rows)), dim) for microbatch in known]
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
            return _by_values(fitting[0], arguments, dim, moved=False)._replace(by_count=True)
        found = _other_size(rows, self._waiting[-1][1]) if self._waiting else Mismatch(FOREIGN)
        return found._replace(by_count=True)


def by_marks(found: list[Mark], arguments: Any, rows: int, dim: int) -> Match | Mismatch:
    """`dim` is the dimension of the model's inputs that holds the rows."""
    fitting = [mark for mark in found if mark.microbatch.rows == rows]
    if not fitting:
        return _other_size(rows, found[0].microbatch)
    microbatch = fitting[0].microbatch
    if any(mark.microbatch is not microbatch for mark in fitting):
        return Mismatch(
            "The model's inputs come from several batches of the private loader. Pass one at a time."
        )
    order = marks.joined([mark.order for mark in fitting])
    if order is Unknown.MIXED:
        return Mismatch(
            "A row of the model's inputs was made from several records of this batch or another, as in "
            f"mixup, so one record's influence is not bounded. {_ONE_ROW_EACH}"
        )
    if order is Unknown.MOVED:
        return _by_values(microbatch, arguments, dim, moved=True)
    if sorted(place for place in order if place < microbatch.real) != list(range(microbatch.real)):
        return Mismatch(
            f"The batch's rows were picked again, so that some repeat and others are lost. {_ONE_ROW_EACH}"
        )
    return Match(microbatch, order)


def _by_values(microbatch: Microbatch, arguments: Any, dim: int, *, moved: bool) -> Match | Mismatch:
    """Rows whose order was not followed. That matters only for padding, which repeats the real rows."""
    rows, real = microbatch.rows, microbatch.real
    in_order = Match(microbatch, tuple(range(rows)))
    if real in (0, rows):
        return in_order
    columns = [values for values in _rows_first(marks.unmarked(arguments), dim) if len(values) == rows]
    if columns and all(torch.equal(values[real:], values[: rows - real]) for values in columns):
        return in_order
    kinds = list(zip(*(v.unique(dim=0, return_inverse=True)[1].tolist() for v in columns), strict=True))
    if len(set(kinds)) == real:  # Any one row of each kind will do.
        places = itertools.count(), itertools.count(real)
        return Match(microbatch, tuple(next(places[kind in kinds[:row]]) for row, kind in enumerate(kinds)))
    if moved or 0 < len(set(kinds)) < real:
        return Mismatch(
            "The rows of a padded batch were reordered in a way that cannot be followed, so its padding "
            "cannot be told from its records. Reorder them in collate_fn, or as batch[order], or drop "
            "pad_batches."
        )
    warnings.warn(
        "A padded batch left torch, went through compiled code or was taken apart, and its values no longer "
        "show which rows are padding. The last ones are taken for it, which breaks the guarantee if the "
        "loop reorders the rows. Do that work in collate_fn, or drop pad_batches.",
        stacklevel=2,
    )
    return in_order


def _rows_first(arguments: Any, dim: int) -> Iterator[Tensor]:
    for leaf in trees.leaves(arguments):
        if isinstance(leaf, PackedSequence):
            leaf = pad_packed_sequence(leaf, batch_first=dim == 0)[0]
        if isinstance(leaf, Tensor) and leaf.ndim and leaf.numel() and leaf.layout == torch.strided:
            values = leaf.detach().movedim(min(dim, leaf.ndim - 1), 0)
            yield values.reshape(len(values), -1).nan_to_num()


def as_list(arguments: Any, microbatch: Microbatch) -> str | None:
    """What to say if the records came as a list, whose first tensor is as long as the list by chance."""
    args, kwargs = arguments
    lists = (value for value in (*args, *kwargs.values()) if isinstance(value, (list, tuple)))
    found = any(len(value) == len(trees.tensors(value)) == microbatch.rows > 1 for value in lists)
    return f"The model got a list with a tensor for each record. {_IN_ROWS}" if found else None


def _other_size(rows: int, microbatch: Microbatch) -> Mismatch:
    sizes = f"The model ran on {rows} rows, but the private loader's batch has {microbatch.rows} records."
    return Mismatch(f"{sizes} {_IN_ROWS}", other_size=True)

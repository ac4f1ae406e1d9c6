"""What is known of a followed tensor, and where that is kept."""

import enum
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from dpgrad import torch_private
from dpgrad.flow import owners as own
from dpgrad.flow.owners import LOST, NOBODY, Owners
from dpgrad.flow.places import Place
from dpgrad.flow.recipes import Note
from dpgrad.flow.scope import Scope
from dpgrad.flow.table import Table, storage_of
from dpgrad.flow.weights import UNIT, Terms

# A write that changes the owners of a part of a larger storage loses the records.
_LARGEST_WRITE = 1 << 24
_UNWRITTEN = np.int32(-9)


class Cause(NamedTuple):
    """Why entries are not one row's. `pool` made a figure of several rows, and `place` made it worse."""

    place: Place
    pool: Place | None = None
    kind: str = ""  # Names the remedy, if the usual one does not fit.

    @property
    def is_foreign(self) -> bool:
        """Whether the other records lie outside the microbatch, so that running one alone is no cure."""
        return self.kind in ("ranks", "batches", "weights")


class Past(enum.Flag):
    """What happened to a tensor, or to any that it was made from, and does not show in its owners."""

    NOTHING = 0
    OVER_PADDING = enum.auto()  # An entry was computed from padded positions and real ones.
    BY_PLACE = enum.auto()  # Some records were picked by their places in the batch.
    LISTED = enum.auto()  # It comes from a list that has a tensor for each record.
    RECORDS = enum.auto()  # It comes from the loader's tensors, and not just from a GAN's fakes, say.


@dataclass(eq=False)
class Trace:
    scope: Scope
    owners: Owners
    terms: Terms = UNIT
    cause: Cause | None = None
    ragged: bool = False  # The number of its entries depends on the records' values.
    sorted_by: Place | None = None  # The order of its rows does.
    root: float | None = None  # It is a norm over several rows, and this power of it is a total.
    past: Past = Past.NOTHING
    worst: int = field(init=False)  # The lowest code, or NOBODY if no entry depends on several rows.

    def __post_init__(self) -> None:
        self.worst = int(self.owners.min(initial=NOBODY))

    @property
    def is_clean(self) -> bool:
        return self.worst == NOBODY

    @functools.cached_property
    def has_padding(self) -> bool:
        return bool((self.owners[self.owners >= 0] & 1).any())

    @functools.cached_property
    def records(self) -> frozenset[int]:
        return frozenset(own.rows_in(self.owners).tolist())

    @functools.cached_property
    def records_along(self) -> dict[int, Owners]:
        """For each dimension along which the records differ, whose each place is, or NOBODY."""
        codes, found = np.maximum(self.owners >> 1, NOBODY), {}
        for dim in (dim for dim, size in enumerate(codes.shape) if size > 1 and codes.size):
            records = codes.max(tuple(other for other in range(codes.ndim) if other != dim))
            if records.max() > records.min(initial=records.max(), where=records >= 0):
                found[dim] = records
        return found

    def dim_of(self, order: Any, shape: Any) -> int | None:
        """The dimension that has exactly these rows, in this order."""
        for dim, size in enumerate(self.owners.shape):
            if size % len(order) == 0 and (self.owners >> 1 == own.along(order, shape, dim) >> 1).all():
                return dim
        return None


class _Written(NamedTuple):
    """A storage's owners after a write. They hold for all its views whose own traces are older."""

    number: int
    codes: Owners  # Flat, or one for all.
    model: Trace  # Of the last write, for all but its owners.
    itemsize: int


# By tensor: its trace, and the number of writes that its storage had then.
_traces = Table[tuple[Trace | None, int]]()
_written = WeakIdKeyDictionary()
_notes = Table[Note | None]()


def trace_of(tensor: Tensor) -> Trace | None:
    trace, number = _traces.get(tensor) or (None, 0)
    if _written and (written := _written.get(storage_of(tensor))) and written.number != number:
        trace = _seen_through(written, tensor, trace)
        _traces.set(tensor, (trace, written.number))
    return trace


def set_trace(tensor: Tensor, trace: Trace | None) -> None:
    written = _written.get(storage_of(tensor)) if _written else None
    if trace is not None or written is not None or _traces.get(tensor):
        _traces.set(tensor, (trace, 0 if written is None else written.number))


def traced_tensors() -> Iterator[tuple[Tensor, Trace]]:
    return ((tensor, trace) for tensor, (trace, _) in _traces.items() if trace is not None)


def note_of(tensor: Tensor) -> Note | None:
    return _notes.get(tensor)


def is_exchangeable(tensor: Tensor) -> bool:
    return (note := note_of(tensor)) is not None and note.exchangeable


def set_note(tensor: Tensor, note: Note | None) -> None:
    if note is not None or _notes.get(tensor):
        _notes.set(tensor, note)


def forget_constants() -> None:
    """After a step, only the batches that still wait keep their recipes."""
    global _notes
    earlier, _notes = _notes, Table()
    for tensor, note in earlier.items():
        if (trace := trace_of(tensor)) is not None and not trace.scope.done:
            _notes.set(tensor, note)


def aliased(tensor: Tensor, cls: type[Tensor]) -> Any:
    """`as_subclass`, with the trace."""
    alias = tensor.as_subclass(cls)
    set_trace(alias, trace_of(tensor))
    return alias


def write(tensor: Tensor, new: Trace | None) -> None:
    """The tensor was changed in place, and so perhaps its base and other views of that."""
    old, storage = trace_of(tensor), storage_of(tensor)
    same = old is new or (old and new and old.scope is new.scope and _same(old.owners, new.owners))
    with torch_private.without_torch_function():
        base = torch_private.base_of(tensor)
        if same and base is not None and new is not None and (whole := trace_of(base)) is not None:
            past = whole.past | new.past
            set_trace(base, Trace(whole.scope, whole.owners, new.terms, whole.cause, whole.ragged, past=past))
        if not same and storage is not tensor:
            model, earlier = new or old, _written.get(storage)
            assert model is not None
            codes = _stored(tensor, new, earlier if earlier and earlier.model.scope is model.scope else None)
            _written[storage] = _Written(
                1 + (earlier.number if earlier else 0), codes, model, tensor.element_size()
            )
    set_trace(tensor, new)


def _same(first: Owners, second: Owners) -> bool:
    return first is second or bool((first == second).all())


def _stored(tensor: Tensor, new: Trace | None, earlier: _Written | None) -> Owners:
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    codes = own.everywhere(NOBODY, tensor.ndim) if new is None else new.owners
    if codes.size == 1 and tensor.numel() == size:
        return codes.reshape(1)
    if size > _LARGEST_WRITE or (earlier and earlier.codes.size not in (1, size)):
        return own.everywhere(LOST, 1)
    flat = np.broadcast_to(_UNWRITTEN if earlier is None else earlier.codes, size).copy()
    _strided(flat, tensor)[...] = codes
    return flat


def _strided(flat: Owners, tensor: Tensor) -> Owners:
    strides = [stride * flat.itemsize for stride in tensor.stride()]
    return np.ndarray(tensor.shape, flat.dtype, flat, int(tensor.storage_offset()) * flat.itemsize, strides)


def _seen_through(written: _Written, tensor: Tensor, old: Trace | None) -> Trace | None:
    model = written.model
    with torch_private.without_torch_function():
        if written.codes.size == 1:
            codes = written.codes.reshape((1,) * tensor.ndim)
        elif tensor.element_size() != written.itemsize or not tensor.numel():
            codes = own.everywhere(LOST if tensor.numel() else NOBODY, tensor.ndim)
        else:
            codes = _strided(written.codes, tensor)
    if (codes == _UNWRITTEN).all():
        return old
    old = old if old is not None and old.scope is model.scope else None
    codes = own.compact(np.where(codes == _UNWRITTEN, np.int32(NOBODY) if old is None else old.owners, codes))
    if (codes == NOBODY).all():
        return None
    cause = model.cause or (old and old.cause) or Cause(Place("a write into a part of a tensor", "", 0))
    ragged, past = (old.ragged, old.past | model.past) if old else (False, model.past)
    return Trace(model.scope, codes, model.terms, cause if codes.min() < NOBODY else None, ragged, past=past)

"""What is known of a followed tensor. It is kept in tables beside the tensors, so that those stay plain."""

import enum
import functools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from dpgrad import torch_private
from dpgrad.checks.flow import owners as own
from dpgrad.checks.flow.owners import LOST, NOBODY, Owners
from dpgrad.checks.flow.places import Place
from dpgrad.checks.flow.recipes import Note
from dpgrad.checks.flow.scope import Scope
from dpgrad.checks.flow.weights import UNIT, Terms

_V = TypeVar("_V")
# A write that changes the owners of a part of a larger storage loses the records.
_LARGEST_WRITE = 1 << 24
_UNWRITTEN = np.int32(-9)


class Table(Generic[_V]):
    """A note lasts as long as its tensor. `as_subclass` and `nn.Parameter` run no operator, so their results
    are known by the memory that they show.
    """

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[weakref.ref[Tensor], _V]] = {}
        self._by_memory: weakref.WeakKeyDictionary[Any, dict[Any, _V]] = weakref.WeakKeyDictionary()

    def get(self, tensor: Tensor) -> _V | None:
        if (entry := self._by_id.get(id(tensor))) is not None:
            return entry[1]
        if not self._by_memory or (storage := storage_of(tensor)) is tensor:
            return None
        views = self._by_memory.get(storage)
        return views.get(_view(tensor)) if views else None

    def set(self, tensor: Tensor, note: _V) -> None:
        key, by_id = id(tensor), self._by_id
        by_id[key] = weakref.ref(tensor, lambda _: by_id.pop(key, None)), note
        if (storage := storage_of(tensor)) is not tensor:
            self._by_memory.setdefault(storage, {})[_view(tensor)] = note

    def clear(self) -> None:
        self._by_id.clear()
        self._by_memory.clear()

    def items(self) -> Iterator[tuple[Tensor, _V]]:
        for reference, note in list(self._by_id.values()):
            if (tensor := reference()) is not None:
                yield tensor, note


def storage_of(tensor: Tensor) -> Any:
    """The tensor itself stands in for a storage that it does not have."""
    with torch_private.without_torch_function():
        try:
            return tensor.untyped_storage() if tensor.layout == torch.strided else tensor
        except RuntimeError:
            return tensor


def _view(tensor: Tensor) -> Any:
    with torch_private.without_torch_function():
        return None if tensor.is_nested else (tensor.storage_offset(), tensor.shape, tensor.stride())


class Cause(NamedTuple):
    """Why entries are not one row's. `pool` made one value of several rows, and `place` made it worse."""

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
    COUNTS_PADDING = enum.auto()  # A sum was seen to take values from them, with a gradient or without.
    BENT = enum.auto()  # That took a gradient, in a way in which masking the padding does not cancel it.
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


# These three are global, because a tensor may go from any run's loader to any run's model.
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
    kept = [(t, note) for t, note in _notes.items() if (trace := trace_of(t)) and not trace.scope.done]
    _notes.clear()
    for tensor, note in kept:
        _notes.set(tensor, note)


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

"""Which microbatch a forward pass runs on, and its rows' records and padding, as its inputs' traces say.

A record may have several padded fields, such as a chosen and a rejected answer, which are often equally wide.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from dpgrad import trees
from dpgrad.checks import flow
from dpgrad.checks.flow import owners, verdict
from dpgrad.checks.flow.owners import Owners
from dpgrad.checks.flow.recipes import Note
from dpgrad.checks.flow.trace import Past, note_of, set_note
from dpgrad.grad_sample.grouping import Grouping
from dpgrad.mechanism.sampling import Microbatch, Padding

_SEVERAL_BATCHES = "The model's inputs come from several batches of the private loader. Pass one at a time."
_OWN = (
    "so one record's influence is not bounded. Transform each record by itself, with statistics from public "
    "data."
)
_MIXED = f"A row of the model's inputs was made from several records, as in mixup, {_OWN}"
_PICKED = (
    "The batch's rows were picked again, so that some repeat and others are lost: a row repeats another in "
    "the place of its own record. Keep every record, and transform each by itself."
)
_UNTRACED = (
    "Several rows are to be clipped as one, but the batch left torch, so it is unknown whose each row is. Do "
    "that work, such as tokenising, in the data set or in collate_fn, or use optimizer.updates(loss_fn)."
)
_IN_ROWS = (
    "The model's first input needs one row per record, or several. A batch of graphs, a list of tensors "
    "of unequal sizes and sequences packed into one row do not have that: pad the records to one size, stack "
    "them, and pass a mask; or let optimizer.updates(loss_fn) run them one at a time. For several rows per "
    "record, make them by torch's operations in the loop, or call dpgrad.declare_rows in collate_fn. Set "
    "batch_first=False if they lie along dimension 1. To split a batch, use max_physical_batch_size."
)
FOREIGN = (
    "The model ran on a batch that the private loader did not yield, or that was stepped on already, so the "
    "sampling is not what is accounted. Iterate over the loader that the latest make_private returned in "
    "this process, and step once on each batch. It resumes by itself, without skip_first_batches."
)
_MOVED = (
    "the loop has moved a record's padding, or let it spread to real positions, so that record's gradient "
    "may depend on how far it was padded"
)


class Match(NamedTuple):
    scope: flow.Scope
    order: tuple[int, ...]  # Each row's record.
    traced: bool = True  # Otherwise the rows are taken to be in the loader's order.
    copies: int | None = None  # The rows of each record, unless its own values decide that.

    @property
    def microbatch(self) -> Microbatch:
        return self.scope.microbatch

    @property
    def real(self) -> slice | list[int]:
        """The rows that are not padding."""
        count = self.microbatch.real
        rows = [row for row, place in enumerate(self.order) if place < count]
        return slice(count) if rows == list(range(count)) else rows

    @property
    def paddings(self) -> tuple[Padding, ...]:
        """The microbatch's, with the rows as they are now."""
        return tuple(
            one
            if self.order[one.row : one.row + 1] == (one.record,)
            else dataclasses.replace(one, row=self.order.index(one.record))
            for one in self.microbatch.paddings
        )

    @property
    def grouping(self) -> Grouping | None:
        """None if each row is a unit of its own."""
        units = self.microbatch.units or range(self.microbatch.real)
        alone = len(self.order) == self.microbatch.rows and len(set(units)) == len(units)
        return None if alone else Grouping(self.order, units)


class Mismatch(NamedTuple):
    """Unless it is `shown` to be unsound, the records may yet be run one at a time."""

    reason: str
    shown: bool = True
    other_size: bool = False


def scope_in(arguments: Any) -> flow.Scope | None:
    """The latest that any of the arguments was made from, if a loader made it."""
    scopes = (trace.scope for tensor in trees.tensors(arguments) if (trace := flow.trace_of(tensor)))
    return max((scope for scope in scopes if scope.microbatch), key=lambda scope: scope.number, default=None)


def dim_of(tensor: Tensor, usual: int = 0) -> int | None:
    """The one dimension that is known to have its records. A single record shows only in the `usual` one."""
    if (trace := flow.trace_of(tensor)) is None or trace.ragged or tensor.is_nested:
        return None
    if trace.scope.rows == 1:
        return usual if tensor.shape[usual : usual + 1] == (1,) else None
    return next(iter(trace.records_along)) if len(trace.records_along) == 1 else None


def problem_in(scope: flow.Scope, arguments: Any) -> Mismatch | None:
    """Why the arguments' entries are not single records' own, however they are arranged."""
    traces = filter(None, map(flow.trace_of, trees.tensors(arguments)))
    return next(filter(None, (_problem_in(trace, scope, scope.rows) for trace in traces)), None)


def match(scope: flow.Scope, arguments: Any, rows: int, dim: int) -> Match | Mismatch:
    """`dim` is the dimension of the model's inputs that holds the rows."""
    microbatch, columns = scope.microbatch, []
    own_counts, by_place, lost = microbatch.declared, False, False
    for leaf in trees.leaves(arguments):
        tensor = leaf.data if isinstance(leaf, PackedSequence) else leaf
        if not isinstance(tensor, Tensor) or (trace := flow.trace_of(tensor)) is None:
            continue
        if problem := _problem_in(trace, scope, rows):
            if trace.scope is scope and rows == scope.rows and _are_offsets(tensor, arguments, scope):
                flow.set_trace(tensor, None)
                set_note(tensor, note := Note(parents=filter(None, [note_of(tensor)])))
                note.exchangeable = True
                columns.append((False, 2 * np.arange(scope.rows, dtype=np.int32)))
                continue
            return problem
        lost |= trace.worst == owners.LOST
        if trace.worst != owners.LOST and (column := _column(leaf, trace, rows, dim)) is not None:
            columns.append((trace.ragged and isinstance(leaf, Tensor), column))
            own_counts |= trace.ragged
            by_place |= Past.BY_PLACE in trace.past
    if rows == microbatch.rows and not all(
        ragged for ragged, _ in columns
    ):  # The others are as long by chance.
        columns = [(ragged, column) for ragged, column in columns if not ragged]
    other = _other_size(rows, microbatch)
    if lost and rows != microbatch.rows and not microbatch.declared:
        return other
    if not columns:
        if rows != microbatch.rows:
            return other
        grouped = microbatch.units is not None and 1 < len(set(microbatch.units)) < len(microbatch.units)
        return Mismatch(_UNTRACED, shown=False) if grouped else Match(scope, tuple(range(rows)), traced=False)
    codes = np.broadcast_to(functools.reduce(owners.added, (column for _, column in columns)), rows)
    if (listed := as_list(arguments, microbatch)) and len(set(codes.tolist())) < microbatch.rows:
        return other._replace(reason=listed)
    if codes.min(initial=0) < owners.NOBODY:
        return (
            Mismatch(_MIXED)
            if rows == microbatch.rows
            else other._replace(reason=f"{_MIXED} {other.reason}", shown=True)
        )
    counts = np.bincount(codes[codes >= 0] >> 1, minlength=microbatch.rows)
    if counts.sum() < rows or not counts.all():
        return Mismatch(_PICKED) if rows == microbatch.rows else other
    by_place = by_place and owners.shares(codes) not in scope.own_shares  # Unless it was put together again.
    if counts.min() < counts.max() and (by_place or not own_counts):
        return Mismatch(
            "Some records have more rows than others, by their places in the batch, so one record changes "
            "the others' gradients. Give each the same number of rows, or a number from its own values, as "
            "with `x.repeat_interleave(counts, 0)`; or build the rows in collate_fn, and call "
            "dpgrad.declare_rows there."
        )
    return Match(scope, tuple((codes >> 1).tolist()), copies=None if own_counts else int(counts[0]))


def _problem_in(trace: flow.Trace, scope: flow.Scope, rows: int) -> Mismatch | None:
    cause = trace.cause
    if trace.scope is not scope and not (cause and cause.kind == "weights"):
        return Mismatch(_SEVERAL_BATCHES) if Past.RECORDS in trace.past else None
    if cause is None or trace.is_clean or trace.worst == owners.LOST:
        return None
    if cause.kind == "weights":
        return Mismatch(verdict.outside_weights(cause.pool or cause.place))
    if cause.kind == "padding":
        return Mismatch(
            "A row of the model's inputs depends on how far the others have it padded, through "
            f"{cause.place}, {_OWN}"
        )
    if scope.rows == 1 and not cause.is_foreign:
        return None
    remedy = (
        f"so one record's influence is not bounded. {verdict.IN_COLLATE}" if cause.kind == "collate" else _OWN
    )
    what = "several records of this batch and another" if cause.kind == "batches" else "several records"
    reason = (
        f"A row of the model's inputs depends on other records, through {cause.pool or cause.place}. It was "
        f"made from {what}, {remedy}"
    )
    return Mismatch(reason, other_size=rows != scope.rows)


def _are_offsets(tensor: Tensor, arguments: Any, scope: flow.Scope) -> bool:
    """Whether it says where each record's entries begin in another input, as an `EmbeddingBag` needs."""
    if tensor.ndim != 1 or tensor.is_floating_point():
        return False
    for other in trees.tensors(arguments):
        if (trace := flow.trace_of(other)) and trace.is_clean and trace.ragged and other.ndim == 1:
            records = np.broadcast_to(trace.owners >> 1, len(other))
            starts = np.searchsorted(records, np.arange(scope.rows + 1)).tolist()
            if (np.diff(records) >= 0).all() and tensor.tolist() in (starts, starts[:-1]):
                return True
    return False


def _column(leaf: Any, trace: flow.Trace, rows: int, dim: int) -> owners.Owners | None:
    """Whose each of the rows is, if this tensor has them."""
    if isinstance(leaf, PackedSequence):
        firsts = owners.folded(trace.owners, range(1, trace.owners.ndim), linear=False).reshape(-1)
        firsts = np.broadcast_to(firsts, len(leaf.data))[: int(leaf.batch_sizes[0])]
        order = slice(None) if leaf.unsorted_indices is None else leaf.unsorted_indices.tolist()
        return firsts[order] if len(firsts) == rows else None
    usual = min(dim, leaf.ndim - 1)
    for along in sorted(range(leaf.ndim), key=lambda each: (trace.owners.shape[each] == 1, each != usual)):
        if (leaf.size(along) if not leaf.is_nested or along == 0 else -1) == rows:
            others = [each for each in range(leaf.ndim) if each != along]
            codes = owners.folded(trace.owners, others, linear=False).reshape(-1)
            if codes.min(initial=0) >= owners.NOBODY and (along == usual or codes.size > 1):
                return codes
    several = leaf.ndim > 1 and not leaf.is_nested and leaf.shape[usual] == rows
    return np.array([owners.COUPLED], np.int32) if several else None


def as_list(arguments: Any, microbatch: Microbatch) -> str | None:
    """What to say if the records came as a list, whose first tensor is as long as the list by chance."""
    args, kwargs = arguments
    lists = (value for value in (*args, *kwargs.values()) if isinstance(value, (list, tuple)))
    lists = (value for value in lists if len(value) == len(trees.tensors(value)) == microbatch.rows > 1)
    traced = any(map(flow.trace_of, trees.tensors(arguments)))

    def is_one_record(tensor: Tensor) -> bool:
        trace = flow.trace_of(tensor)
        return not traced if trace is None else len(trace.records) < 2

    found = any(all(map(is_one_record, trees.tensors(value))) for value in lists)
    return f"The model got a list with a tensor for each record. {_IN_ROWS}" if found else None


def _other_size(rows: int, microbatch: Microbatch) -> Mismatch:
    sizes = f"The model ran on {rows} rows, but the private loader's batch has {microbatch.rows} records."
    if microbatch.units is not None:  # The numbers could be one user's.
        sizes = "The model ran on another number of rows than the private loader's batch has records."
    return Mismatch(f"{sizes} {_IN_ROWS}", shown=False, other_size=True)


class Shown(NamedTuple):
    paddings: tuple[Padding, ...]  # Each spares the arguments that belong to another field.
    seen: bool  # Whether any argument is known to hold padding.
    unproven: str | None = None
    whole: bool = True  # False if it has only a slice of the positions.


class _Holding(NamedTuple):
    """What one argument holds."""

    own: set[Padding]
    others: set[Padding]  # It is as wide as these, or one less, and does not hold them.
    moved: bool  # Whether it has padded positions that none of them explains.


def shown(paddings: tuple[Padding, ...], arguments: Any, rows: int, rows_dim: int) -> Shown:
    if not paddings:
        return Shown((), False)
    seen = any(trace.has_padding for trace in map(flow.trace_of, trees.tensors(arguments)) if trace)
    holdings = {
        path: _holding(trace.owners, paddings, rows_dim)
        for path, leaf in zip(trees.paths(arguments), trees.leaves(arguments), strict=True)
        if isinstance(leaf, Tensor) and (trace := flow.trace_of(leaf)) and trace.is_clean
        if trace.owners.shape[rows_dim : rows_dim + 1] == (rows,)
    }
    held = {padding for holding in holdings.values() for padding in holding.own}
    several = any(padding.spared for padding in paddings) and (held or not seen)
    taken = []
    for padding in paddings:
        spared = [path for path, holding in holdings.items() if several and padding in holding.others]
        if padding in held or not spared:
            taken.append(dataclasses.replace(padding, spared=frozenset(spared)))
    moved = any(holding.moved for holding in holdings.values())
    return Shown(tuple(taken), seen, _MOVED if moved else None, bool(held) or not seen)


def _holding(codes: Owners, paddings: tuple[Padding, ...], rows_dim: int) -> _Holding:
    own: set[Padding] = set()
    near: set[Padding] = set()
    unexplained = (codes >= 0) & (codes & 1 == 1)
    for dim, size in enumerate(codes.shape):
        others, misfits = tuple(other for other in range(codes.ndim) if other != dim), {}
        for padding in paddings if dim != rows_dim and size > 1 else ():
            if padding.width - size in (0, 1):
                near.add(padding)
                row = codes.take([padding.row], rows_dim)
                padded = (row & 1 == 1).all(others) & (row >= 0).any(others)
                if (misfit := _misfit(padding, padded)) is not None:
                    misfits[padding] = misfit
                    unexplained &= ~np.expand_dims(padded, others)
        own |= {padding for padding, misfit in misfits.items() if misfit == min(misfits.values())}
    moved = any(unexplained.take(padding.row, rows_dim).any() for padding in near)
    spread = any(unexplained.take(padding.row, rows_dim).all() for padding in paddings)
    return _Holding(own, near - own, moved or spread)


def _misfit(padding: Padding, padded: np.ndarray) -> int | None:
    """0 if these are the padding's positions, more if they are after a shift by one, and otherwise None."""
    count, cut = int(padded.sum()), padding.width - len(padded)
    if not count or not (padded[:count] if padding.left else padded[-count:]).all():
        return None
    likeliest = padding.count - cut * (not padding.left)  # Inputs lose their last position, to predict it.
    allowed = (padding.count - 1, padding.count, padding.count + (padding.left and not cut))
    return None if count not in allowed else cut + 2 * (count != likeliest)

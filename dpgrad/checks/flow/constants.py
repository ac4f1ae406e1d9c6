"""What crosses between torch and Python: the records' values going out, and constants coming in."""

import functools
import math
import zlib
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dpgrad import torch_private, trees
from dpgrad.checks.flow import owners as own
from dpgrad.checks.flow import places
from dpgrad.checks.flow.recipes import Note, Use
from dpgrad.checks.flow.scope import Scope
from dpgrad.checks.flow.trace import Past, Trace, note_of, trace_of

SIZES = {"shape", "size", "__len__", "numel", "nelement"}
_SHARING = {"numpy", "__array__", "__dlpack__"}
VALUES = {"item", "tolist", "__bool__", "__int__", "__float__", "__complex__", "__index__", "__format__"}
VALUES |= {
    "__contains__",
    "equal",
    "allclose",
    "is_nonzero",
    "untyped_storage",
    "storage",
    "__reduce_ex__",
    *_SHARING,
}
# These take Python's data whole, which then shows as a tensor.
_MAKERS = {"tensor", "as_tensor", "asarray", "new_tensor"}
TAKE_DATA = {*_MAKERS, "__getitem__", "__setitem__"}
# The whole numbers of these only say what shape the result has.
_SHAPERS = {"view", "reshape", "expand", "broadcast_to", "unflatten", "as_strided", "resize_", "new_empty"}
_SHAPERS |= {"zeros", "ones", "empty", "rand", "randn", "new_zeros", "new_ones", "randperm", "eye"}
_CUTTING = {"__getitem__", "__setitem__", "narrow"}
_COUNTERS = {*_CUTTING, "arange", "full", "new_full", "randint", "repeat"}
TAKE_LENGTHS = {"ctc_loss"}
_FILLS = {"zero_", "fill_", "normal_", "uniform_", "random_", "exponential_", "bernoulli_", "copy_"}
# They ask about values in order to raise, or for a metric.
_VALIDATORS = ("torch.", "torchmetrics.")
_TRUTHS, _ADDING = (bool, np.bool_), ("add", "__add__", "__radd__")
_IGNORED_LABEL, _MOST_HASHED = -100, 4096


def note_size(trace: Trace, tensor: Tensor, name: str, args: Any) -> None:
    """A size that the records' values decide has left torch as a value does."""
    scope, place, codes = trace.scope, places.here(name), trace.owners
    scope.size_reads.add(place[1:])
    counted: dict[int, str] = {}
    is_count = trace.ragged or (trace.is_clean and len(set(own.shares(codes)) - {0}) > 1)
    if is_count:
        varying = [dim for dim, size in enumerate(codes.shape) if size > 1][:1]
        counted = dict.fromkeys(
            varying or range(codes.ndim), "a count over the whole batch, which couples the records"
        )
    elif trace.has_padding:
        counted = dict.fromkeys(
            own.padded_dims(codes), "a length that depends on how far a record was padded"
        )
    shape = tuple(tensor.shape)
    dims = [0] if name == "__len__" else [args[0] % len(shape)] if args else range(len(shape))
    found = [(shape[dim], counted.get(dim)) for dim in dims]
    if name in ("numel", "nelement"):
        found = [(math.prod(shape), next(iter(counted.values()), None))]
    for size, what in found:
        if what is None:
            scope.sizes.add(size)
        elif size > 1:
            scope.counts[size] = f"{place} read {what}"
            scope.program.left = scope.program.left or place
            if not is_count:
                scope.widths.add(size)
    frame, is_counted = places.calling_frame(), any(what for _, what in found)
    if frame is places.users_frame(frame) and not places.is_framework(frame):
        if is_count and is_counted:
            scope.leave(place, places.offsets(frame))
        if any(dim in trace.records_along for dim in dims):
            scope.read_rows(places.site_of(frame), place)
        goes_by_rows = scope.microbatch is not None and any(size == scope.rows for size, _ in found)
        if places.decides(frame) and (is_counted or goes_by_rows):
            scope.branch, scope.program.left = scope.branch or place, scope.program.left or place


def note_value(trace: Trace, tensor: Tensor, name: str, result: Any) -> None:
    caller, scope = places.calling_frame(), trace.scope
    validates = places.package_of(caller).startswith(_VALIDATORS)
    frame, place = places.users_frame(caller), places.here(name)
    if validates and caller is not frame and type(result) is bool:
        return
    scope.leave(place, places.offsets(frame))
    asks = type(result) is bool and not places.only_asserts(frame, scope.origin)
    asks |= type(result) in (int, float) and places.is_compared(frame)
    branches = (not validates and (asks or places.decides(frame))) or (
        scope.owned and places.may_branch(frame)
    )
    if branches and not places.is_framework(frame):
        scope.branch = scope.branch or place
    if trace.cause is not None and trace.cause.is_foreign:
        scope.from_others = scope.from_others or place
    if name in _SHARING:
        scope.shared.append((tensor, tensor.detach().clone(), torch_private.version(tensor), place))
    elif name == "tolist" and trace.is_clean and tensor.shape == (scope.rows,):
        by_row = np.broadcast_to(trace.owners >> 1, scope.rows).tolist()
        if sorted(by_row) == list(range(scope.rows)):
            scope.own_values.append([result[by_row.index(record)] for record in range(scope.rows)])


def changed_outside(scope: Scope) -> str | None:
    """NumPy writes to a tensor's memory unseen. What torch wrote there has been followed."""
    for tensor, before, version, place in scope.shared:
        if torch_private.version(tensor) == version and not tensor.detach().isclose(before, 0, 0, True).all():
            return f"the array from {place} was changed, and shares the batch's memory"
    return None


def uses_of(
    scope: Scope,
    func: Any,
    name: str,
    arguments: Any,
    made: list[Tensor],
    foreign: list[Tensor],
    note: Note,
) -> list[Use]:
    """What a call adds to the recipe of the tensors that it `made`. `foreign` ones were made unwatched.

    `note` says what its operators did with each number.
    """
    if name == "contiguous":  # For one row it may run no operator.
        return []
    args, kwargs = arguments
    caller = places.calling_frame() if func else places.users_frame()
    frame = places.users_frame(caller)
    site, left = places.site_of(frame), f"a value left torch in {scope.left}" * bool(scope.left)
    branched = bool(left) and places.has_branched(frame, scope.left_at)
    given, rows_held = [*args, *kwargs.values()], next(iter(scope.rows_held.values()), None)
    picking: set[Any] = set()
    if name in _MAKERS:
        given = [value for value in given if isinstance(value, Tensor)]
    elif name in ("__getitem__", "__setitem__"):  # The traces say which records its first index picks.
        first = args[1][0] if type(args[1]) is tuple and args[1] else args[1]
        by_record = (trace := trace_of(args[0])) is not None and 0 in trace.records_along
        if (type(first) is int and args[0].shape[:1] == (scope.rows,)) or (
            by_record and type(first) in (int, slice)
        ):
            others = args[1][1:] if type(args[1]) is tuple else ()
            picking = {*_leaves([first], scope)} - {v for v in _leaves(others, scope) if type(v) is int}
    leaves, computed = list(_leaves(given, scope)), note.numbers
    tensors = [value for value in leaves if isinstance(value, Tensor)]
    options = [value for value in leaves if isinstance(value, (*_TRUTHS, str, torch.dtype))]
    meets = any(map(trace_of, tensors))
    uses = [Use(site, suspect=left * branched, call=f"{name}{options}" * meets)]
    numbers: set[Any] = {v for v in leaves if isinstance(v, (int, float, np.number, np.bool_))}
    for number in numbers:
        is_option = isinstance(number, _TRUTHS) and number not in computed
        if is_option or (name in _SHAPERS and isinstance(number, (int, np.integer))):
            continue
        is_own = number in picking or _is_own(scope, number, made)
        after_size = (rows_held or scope.counts) and (number in computed or isinstance(number, float))
        is_index = number in note.picks and not after_size and not _is_width(scope, number)
        is_size = is_own or _is_size(scope, number, name, [] if after_size else tensors)
        use = Use(site, _plain(number), is_size)
        if (left or after_size or is_index) and not is_own:
            starts_a_sum = number == 0 and name in _ADDING and any(t.requires_grad for t in tensors)
            is_usual = starts_a_sum or number in (*_defaults(func), _IGNORED_LABEL)
            literal = is_usual or _is_literal(scope, number, caller)
            if rows_held and (after_size or is_index):
                is_weight = computed.get(number, False)
                use = use._replace(
                    after_rows=rows_held, is_weight=is_weight, is_index=is_index, is_literal=literal
                )
            if not (is_size or literal):
                use = use._replace(suspect=left or (_count_in(scope, number) if after_size else ""))
        uses.append(use)
    if scope.rows_held and made and all(map(trace_of, made)):  # As in `x.view(len(x), -1)`.
        scope.rows_held = {read: place for read, place in scope.rows_held.items() if not site.encloses(read)}
    if caller is frame and scope.microbatch is not None:  # A layer of torch's has weights that may change.
        for tensor in foreign:
            overwritten = name in _FILLS and tensor is args[0]
            if not overwritten and (type(tensor) is Tensor or (meets and type(tensor) is nn.Parameter)):
                uses.append(Use(site, fingerprint(tensor)))
    return uses


def note_of_call(scope: Scope, arguments: Any) -> Note:
    """For the outputs of a module that runs unwatched."""
    tensors = trees.tensors(arguments)
    leaves = trees.leaves(arguments, lambda node: _are_own_values(node, scope))
    foreign = [tensor for tensor in tensors if not (note_of(tensor) or trace_of(tensor))]
    uses = uses_of(scope, None, "", (leaves, {}), [], foreign, Note())
    for tensor in tensors:  # The loop has joined the records' own tensors, and may have padded them.
        if (trace := trace_of(tensor)) and Past.LISTED in trace.past:
            longest = not scope.longest.isdisjoint(tensor.shape[1:])
            suspect = "the loop may have padded the records to the longest, where no trial sees it" * longest
            uses.append(Use(uses[0].site, str(tensor.shape[1:]), False, suspect, longest))
    note = Note(uses, filter(None, map(note_of, tensors)))
    note.place, note.computes = places.here("a module"), True
    note.linear, note.exchangeable = False, note.exchangeable or not tensors  # It can only have drawn them.
    return note


def _are_own_values(node: Any, scope: Scope) -> bool:
    return type(node) is list and bool(node) and type(node[0]) is int and node in scope.own_values


def note_data(note: Note, scope: Scope, tensor: Tensor) -> None:
    """For a tensor that was made from Python's or NumPy's values."""
    frame = places.users_frame()
    site, values = places.site_of(frame), _host_values(tensor)
    suspect = f"a value left torch in {scope.left}" * bool(scope.left)
    if values is None or not values.size:
        use = Use(site)
    elif (values == values[0]).all():
        number = values[0].item()
        is_size = number == scope.rows or (scope.rows, number) == (1, 0)  # The latter is `range(len(x))`.
        literal = _is_literal(scope, number, frame)
        suspect = "" if is_size or literal else suspect or _count_in(scope, number)
        rows_read = next(iter(scope.rows_held.values()), None)
        use = Use(site, _plain(number), is_size, suspect, after_rows=rows_read, is_weight=bool(rows_read))
    else:
        is_order = values.size == scope.rows and bool((np.sort(values) == np.arange(values.size)).all())
        note.exchangeable = values.size == scope.rows and values.tolist() in scope.own_values
        is_size, by_row = is_order or note.exchangeable, scope.rows in tensor.shape[:1] or tensor.ndim > 1
        use = Use(site, str(zlib.crc32(values.tobytes())), is_size, suspect * (not is_size), by_row)
    note.uses.append(use)


def note_count(note: Note, scope: Scope, source: Tensor, out: Tensor, *, linear: bool) -> None:
    """A constant that was made for this batch is reduced, as in `torch.ones_like(y).sum()`."""
    count = source.numel() // max(out.numel(), 1)
    over_rows = source.ndim > 0 and len(source) % scope.rows == 0 and out.shape[:1] != source.shape[:1]
    counted = places.here("a sum over the rows") if over_rows else None
    site = places.site_of(places.users_frame())
    note.uses.append(Use(site, float(count), is_size=True, after_rows=counted, is_weight=linear))


def _host_values(tensor: Tensor) -> Any:
    if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested:
        return None
    plain = tensor.detach().cpu().resolve_conj()
    return (plain.float() if plain.dtype == torch.bfloat16 else plain).numpy().reshape(-1)


def _leaves(values: Iterable[Any], scope: Scope) -> Iterator[Any]:
    for value in values:
        if type(value) is slice:
            yield from (value.start, value.stop, value.step)
        elif not isinstance(value, (tuple, list)):
            yield value
        elif not _are_own_values(value, scope):
            yield from _leaves(value, scope)


@functools.lru_cache(1024)
def _defaults(func: Any) -> frozenset[float]:
    defaults = getattr(func, "__defaults__", None) or ()
    return frozenset(value for value in defaults if type(value) in (int, float))


def _is_literal(scope: Scope, number: Any, caller: FrameType) -> bool:
    """A value that left torch soon gives a 0 or a 1. So then it does not do that one stands nearby."""
    frame = places.users_frame(caller)
    nearby = (scope.left is None or caller is not frame) and places.is_literal(number, caller)
    return nearby or any(
        test(number, frame) for test in (places.is_operand, places.is_named, places.is_constant)
    )


def _is_width(scope: Scope, number: Any) -> bool:
    widths = (scope.sizes - {scope.rows}) | scope.widths
    return not widths.isdisjoint(abs(number) + step for step in (-1, 0, 1))


def _is_size(scope: Scope, number: Any, name: str, tensors: list[Tensor]) -> bool:
    """Once a value has left torch, the number may be that, and so it is a size only if that size was read."""
    sizes = {size for tensor in tensors if not tensor.is_nested for size in tensor.shape} | {scope.rows}
    if name in _COUNTERS:
        cuts = name in _CUTTING and any(map(trace_of, tensors))  # A count may only size a new tensor.
        sizes = (
            (set() if scope.left else sizes) | scope.sizes | (scope.widths if cuts else scope.counts.keys())
        )
        return not sizes.isdisjoint(abs(number) + step for step in (-1, 0, 1))
    if scope.left and name not in TAKE_LENGTHS:
        sizes = set()
    return number in scope.sizes or (number in sizes and number not in scope.counts)


def _is_own(scope: Scope, number: Any, made: list[Tensor]) -> bool:
    """Whether the call is about one record, and the number is one that left torch as that record's."""
    trace = trace_of(made[0]) if scope.own_values and made else None
    records = list(own.rows_in(trace.owners)) if trace and trace.is_clean else []
    return len(records) == 1 and any(values[records[0]] == number for values in scope.own_values)


def _count_in(scope: Scope, number: Any) -> str:
    """The count that the number may have been made from."""
    return "" if number in (0, 1, -1) or not math.isfinite(number) else next(iter(scope.counts.values()), "")


def _plain(number: Any) -> Any:
    return float(number) if math.isfinite(number) else str(number)


def fingerprint(tensor: Tensor) -> Any:
    """By its values, where reading them costs little."""
    with torch_private.without_dispatch_modes():
        small = tensor.is_cpu and not tensor.is_nested and tensor.numel() <= _MOST_HASHED
        values = _host_values(tensor.data) if small and not torch_private.is_transformed(tensor) else None
    if values is not None:
        return str(zlib.crc32(values.tobytes()))
    return id(tensor), 0 if tensor.is_inference() else torch_private.version(tensor)

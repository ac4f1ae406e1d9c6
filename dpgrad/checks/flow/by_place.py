"""A record's term must not depend on the row that it happens to have, which the others decide.

A place shows in no trace. It can enter in two ways: a constant that differs between the rows meets the
records, or an operation takes some of the records and not the others. Both are noted where they happen, and
count if they lead to the loss.
"""

import itertools
import operator
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpgrad.checks.flow import arithmetic, constants, moves
from dpgrad.checks.flow import owners as own
from dpgrad.checks.flow.operation import Operation, Rule
from dpgrad.checks.flow.recipes import Note
from dpgrad.checks.flow.trace import Past, Trace, is_exchangeable

Constants = dict[int, Tensor]  # By the id of the argument.

# The rules that say exactly which entries of their arguments meet.
_PAIRING = (
    *(arithmetic.entry_by_entry, arithmetic.addition, arithmetic.product, arithmetic.choice),
    *(arithmetic.overwritten, arithmetic.loss_by_entry, arithmetic.loss_over_classes),
    *(arithmetic.matrix_product, moves.joined, moves.gathered, moves.read),
    *(moves.scattered, moves.written, arithmetic.by_first_dimension),
)
_TABLES = {"isin": "test_elements", "bucketize": "boundaries"}  # Each entry meets all of these.
_BY_INDEX, _WRITING = (moves.read, moves.gathered), (moves.scattered, moves.written)
REMEDY = (
    "If it is random, draw it with torch's global generator. If it is the records' own, compute it from "
    "their tensors, as in `torch.arange(width) < lengths[:, None]`, or keep it in the data set"
)


def differs_by_record(constant: Tensor, dim: int, records: own.Owners) -> bool:
    """Whether records that lie like this along `dim` get unequal values. A GPU is waited for."""
    if is_exchangeable(constant) or constant.layout != torch.strided or constant.stride(dim) == 0:
        return False
    places = np.flatnonzero(records >= 0)
    places = places[np.argsort(records[places], kind="stable")]
    counts = np.unique(records[places], return_counts=True)[1]
    if len(counts) < 2 or not constant.numel() or constant.is_meta:
        return False
    values = constant.detach().movedim(dim, 0)[torch.from_numpy(places).to(constant.device)]
    values = values.reshape(len(counts) if counts.min() == counts.max() else len(places), -1)
    return not bool(((values == values[:1]) | (values != values)).all())


def input_differs(constant: Tensor, dim: int, order: Any) -> bool:
    """For an input of the model that has a row for each of the records in `order`, and is none of theirs."""
    return constant.shape[dim] == len(order) and differs_by_record(constant, dim, np.asarray(order, np.int32))


def constants_of(rule: Rule | None, tensors: list[Tensor], traces: Any, written: list[Tensor]) -> Constants:
    """Before an operation: its arguments that are neither the records' nor drawn, as they are now."""
    found = {id(t): t for t in tensors if id(t) not in traces and not is_exchangeable(t)}
    for tensor in (tensor for tensor in written if found.pop(id(tensor), None) is not None):
        if rule in _PAIRING and rule not in (arithmetic.overwritten, *_WRITING):
            found[id(tensor)] = tensor.detach().clone()
    return found


def note_meeting(note: Note, op: Operation, rule: Rule | None, given: Constants, found: Trace | None) -> None:
    """`rule` has `found` this trace for the operation."""
    if rule is arithmetic.loss_over_classes:  # `mean_losses.py` may take over its mean.
        op = replace(op, arguments=op.arguments | {"reduction": 0})
        found = arithmetic.loss_over_classes(op)[0]
    found = found or op.trace(op.first)  # Those that a constant overwrites.
    if rule not in _PAIRING or found is None or found.worst < own.TOTAL or op.asked in constants.TAKE_LENGTHS:
        return
    orders = [records for trace in op.traces.values() for records in trace.records_along.values()]
    for key in given.keys() - map(id, [*_shared(op, rule), *_into_rows(op, rule)]):
        constant = given[key]
        for dim, records in itertools.product(range(constant.ndim), orders):
            if len(records) != constant.shape[dim]:
                continue
            others = [other for other in range(constant.ndim) if other != dim]
            codes = np.expand_dims(np.maximum(2 * records, own.NOBODY), others)
            if _meets(op, rule, key, codes, found) and differs_by_record(constant, dim, records):
                note.by_place = f"{op.place()} takes a tensor that goes by the rows' places. {REMEDY}"


def _shared(op: Operation, rule: Rule | None) -> list[Any]:
    """The arguments that every row meets whole, though the rule does not say so."""
    if rule is arithmetic.by_first_dimension:
        return [op["weight"], *(tensor for tensor in op.tensors if tensor.ndim < op.out.ndim)]
    is_table = rule is moves.read or (rule is moves.gathered and op["dim"] % op.first.ndim == 0)
    return [op.first if is_table or rule in _WRITING else op[_TABLES.get(op.name)]]


def _into_rows(op: Operation, rule: Rule | None) -> list[Tensor]:
    """The indices that pick among the rows, or put them somewhere. The result's trace says which."""
    if rule not in (*_BY_INDEX, *_WRITING):
        return []
    indices, source = list(moves.indices_of(op)), op.trace(op.first)
    if source is not None and source.records_along:
        return [index for dim, index in indices if dim in source.records_along]
    if rule is moves.scattered:
        along = {dim for trace in op.traces.values() for dim in trace.records_along}
        return [index for dim, index in indices if dim in along]
    return [index for _, index in indices[:1] if rule is moves.written or is_exchangeable(op.first)]


def _meets(op: Operation, rule: Rule, key: int, codes: own.Owners, found: Trace) -> bool:
    """Sizes may be equal by chance. A constant meets the rows if giving it their `codes` changes nothing."""
    try:
        result: Any = rule(replace(op, traces=op.traces | {key: Trace(op.scope, codes)}))
    except (ValueError, IndexError):
        return False
    result = result[0] if isinstance(result, list) else result
    within = all(map(operator.le, result.owners.shape, found.owners.shape))
    alike = (result.worst, result.sorted_by) == (found.worst, found.sorted_by)
    return within and alike and result.records_along.keys() <= found.records_along.keys()


def note_parts(note: Note, op: Operation, rule: Rule | None, given: Constants) -> None:
    """Note which records the operation takes, of each argument that has only some because of their places."""
    overwritten = op.first if rule is arithmetic.overwritten and op.trace(op["src"]) else None
    taken = [(tensor, op.trace(tensor)) for tensor in op.tensors if tensor is not overwritten]
    if rule is moves.written and len(op.traces) == 1 and op.trace(op.first):
        taken.append((op.first, moves.written_part(op)))
    note.indices += [op.notes[id(index)] for index in _into_rows(op, rule)]
    parts = {
        op.notes.get(id(tensor)): trace.records
        for tensor, trace in taken
        if trace and trace.past & (Past.BY_PLACE | Past.LISTED) and trace.is_clean and not trace.ragged
        if 0 < len(trace.records) < op.scope.rows
    }
    for parent, records in parts.items():
        note.parts[parent] = note.parts.get(parent, frozenset()) | records
    note.place = note.place or op.place()
    if overwritten is None and not _only_carries(op, rule):
        note.computes = True
        if parts:  # A sum over the records starts from zero.
            note.constants |= {constants.fingerprint(t) for t in given.values() if t.numel() > 1 or t.any()}
    if op.name in ("tril", "triu", "diagonal") and (source := op.trace(op.first)) and source.is_clean:
        dims = op.dims([op["dim1"], op["dim2"]] if op.name == "diagonal" else [-2, -1], op.first.ndim)
        if sum(dim in source.records_along for dim in dims) == 1:
            note.by_place = f"{op.place()} goes by the rows' places"


def _only_carries(op: Operation, rule: Rule | None) -> bool:
    """Whether it copies, joins or picks. A slice's numbers still count, as those of any call do."""
    if rule is moves.read:
        return len(_into_rows(op, rule)) == len(op.tensors) - 1
    carriers = moves.regrouped, moves.joined, moves.sliced, moves.divided
    return op.name in ("clone", "detach", "alias") or rule in carriers


def unproven_behind(loss: Note | None, rows: int) -> str | None:
    """What is done to one record on the way to the loss has to be done to all, with the same constants."""
    everyone = frozenset(range(rows))
    reach, waiting = ({loss: everyone}, [loss]) if loss else ({}, [])
    while waiting:
        note = waiting.pop()
        if note.by_place is not None:
            return note.by_place
        for parent in (parent for parent in note.parents if parent not in note.indices):
            records = reach[note] & note.parts.get(parent, everyone)
            if not records <= reach.setdefault(parent, frozenset()):
                reach[parent] |= records
                waiting.append(parent)
    treated: dict[Any, frozenset[int]] = defaultdict(frozenset)
    for note, records in ((note, records) for note, records in reach.items() if note.place and records):
        records = records & frozenset().union(*note.parts.values()) if note.parts else records
        values = (use for use in note.uses if not use.is_size and use.value != 0)
        indexes = note.place is not None and note.place.operation in ("getitem", "select", "narrow")
        keys = [use[:2] for use in values if note.computes or (indexes and use.value is not None)]
        for key in (*keys, *note.constants, *[None] * note.computes):
            treated[note.place, key] |= records
    place = next((place for (place, _), records in treated.items() if records != everyone), None)
    return place and f"{place} treats some rows in another way than the others, by their places in the batch"

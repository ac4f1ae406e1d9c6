"""Modules beside the private model, such as a teacher, which need not be followed operation by operation.

Trial runs show that one keeps the records apart, as they do for the model. It then runs unwatched, at its own
speed. One that fails them is followed, which names the operation at fault.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from dpgrad import torch_private, trees
from dpgrad.checks import flow
from dpgrad.checks.flow import constants, watch
from dpgrad.checks.flow import owners as own
from dpgrad.checks.flow.places import Place
from dpgrad.checks.flow.trace import Cause, Past, set_note
from dpgrad.checks.probe.attributes import Attributes
from dpgrad.checks.probe.independence import differ
from dpgrad.checks.probe.repeatable import WithoutRandomness, restoring
from dpgrad.checks.tracker import Tracker, first_tracker

# For each of a call's outputs: the dimensions of its rows and of its positions, where it has those.
_Dims = list[tuple[int | None, int | None]]


class _Rows(NamedTuple):
    """Where a call's arguments have the records."""

    scope: flow.Scope
    order: list[int]
    dims: dict[int, tuple[int, int | None]]  # By a tensor's id: as in `_Dims`.
    padded: Any  # `[rows, positions]` of booleans, or None.
    past: Past


class _Proof(NamedTuple):
    dims: _Dims | None  # None if the trial failed.
    attributes: Attributes
    calls: list[int]  # It is repeated when they have doubled.


class SideModules:
    def __init__(self) -> None:
        self.vouched: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # The model's checks hold for these.
        self._proofs: weakref.WeakKeyDictionary[nn.Module, dict[Any, _Proof]] = weakref.WeakKeyDictionary()

    def shortcut(self, scope: flow.Scope, module: nn.Module, arguments: Any) -> Callable[[Any], None] | None:
        """What gives the output of an unwatched call its traces. None if the call is to be followed."""
        if type(module).__hash__ is not object.__hash__ or next(module.parameters(), None) is None:
            return None
        tracker = first_tracker(module.parameters())
        is_part = tracker is not None and module is not tracker.root and module in tracker.structure.names
        if tracker is not None and torch.is_grad_enabled() and not is_part:  # It has to stay compiled.
            holds_it = any(value is tracker for value in vars(module).values())  # A `GradSampleModule`.
            is_wrapper = holds_it and torch_private.is_compiled(tracker.root)
            return (lambda _: None) if is_wrapper or torch_private.is_compiled(module) else None
        with watch.paused():
            return self._unwatched(scope, module, arguments, tracker)

    def _unwatched(
        self, scope: flow.Scope, module: nn.Module, arguments: Any, tracker: Tracker | None
    ) -> Callable[[Any], None] | None:
        tensors, dims = trees.tensors(arguments), None
        if (rows := _rows_in(tensors)) is not None:
            live = torch.is_grad_enabled() and any(t.requires_grad for t in (*tensors, *module.parameters()))
            vouched = module in self.vouched or (
                tracker is not None and module is tracker.root and tracker.topology.in_lockstep
            )
            if live or not (vouched or (dims := self._proved(module, arguments, rows))):
                return None
        elif any(map(flow.trace_of, tensors)) or any(map(flow.trace_of, module.buffers())):
            return None
        note, stack = constants.note_of_call(scope, arguments), contextlib.ExitStack()
        stack.enter_context(
            scope.program.secret_seeds("helper") if not scope.done else contextlib.nullcontext()
        )

        def finish(output: Any) -> None:
            stack.close()
            for place, tensor in enumerate(trees.tensors(output)):
                if not isinstance(tensor, nn.Parameter):
                    set_note(tensor, note)
                    if rows is not None:
                        flow.set_trace(tensor, _trace(tensor, rows, dims[place] if dims else None))

        return finish

    def _proved(self, module: nn.Module, arguments: Any, rows: _Rows) -> _Dims | None:
        members = list(module.modules())
        key = (
            tuple(m.training for m in members),
            tuple(trees.paths(arguments)),
            rows.padded is None,
            len(rows.order) > 1,
        )
        proof = self._proofs.setdefault(module, {}).get(key)
        if proof is not None:
            proof.calls[0] += 1
        if proof is None or proof.calls[0].bit_count() == 1 or not proof.attributes.hold:
            parallel = any(isinstance(m, (FSDPModule, DistributedDataParallel)) for m in members)
            stored = (*module.parameters(), *module.buffers())
            plain = not parallel and not any(isinstance(t, DTensor) or flow.trace_of(t) for t in stored)
            dims = None
            with contextlib.suppress(Exception):  # Following it shows what is wrong.
                dims = _tried(module, arguments, rows) if plain else None
            proof = self._proofs[module][key] = _Proof(
                dims, Attributes(members), proof.calls if proof else [1]
            )
        return proof.dims


def _rows_in(tensors: list[Tensor]) -> _Rows | None:
    """None unless some have traces, and all those have the same rows, and padding of one kind at most."""
    found: _Rows | None = None
    for tensor, trace in ((tensor, trace) for tensor in tensors if (trace := flow.trace_of(tensor))):
        records = own.compact(trace.owners >> 1)
        single = trace.scope.rows == 1 and tensor.ndim > 0
        dim = 0 if single else next((dim for dim, size in enumerate(records.shape) if size > 1), None)
        if (
            dim is None
            or trace.ragged
            or trace.owners.min(initial=0) < 0
            or records.size != records.shape[dim]
        ):
            return None
        order, wide = np.broadcast_to(records.reshape(-1), len(tensor) if single else records.size), None
        padded = None
        if trace.has_padding:
            if len(wides := own.padded_dims(trace.owners)) != 1:
                return None
            wide, moved = wides[0], np.moveaxis(trace.owners & 1, (dim, wides[0]), (0, 1))
            padded = moved.reshape(*moved.shape[:2], -1).all(2)
        found = found or _Rows(trace.scope, order.tolist(), {}, padded, trace.past)
        known: Any = padded if found.padded is None else found.padded
        if (found.scope, found.order) != (trace.scope, order.tolist()) or not (
            padded is None or np.array_equal(padded, known)
        ):
            return None
        found = found._replace(padded=known, past=found.past | trace.past)
        found.dims[id(tensor)] = dim, wide
    return found


def _tried(module: nn.Module, arguments: Any, rows: _Rows) -> _Dims | None:
    """The outputs' dimensions, if a row's do not depend on the others or on its padding, and none is kept."""
    count, device = len(rows.order), next(module.parameters()).device

    def run(change: Callable[[Tensor, int, int | None], Tensor]) -> list[Tensor]:
        args, kwargs = trees.with_tensors(
            lambda t: change(t.detach().clone(), *rows.dims[id(t)]) if id(t) in rows.dims else t, arguments
        )
        with (
            torch.no_grad(),
            torch_private.eagerly(),
            restoring(module, device),
            _unwritten(module),
            WithoutRandomness(),
        ):
            return trees.tensors(module(*args, **kwargs))

    def alone(row: int) -> Callable[[Tensor, int, int | None], Tensor]:
        def pick(tensor: Tensor, dim: int, wide: int | None) -> Tensor:
            real = None if wide is None else torch.from_numpy((~rows.padded[row]).nonzero()[0])
            tensor = tensor.narrow(dim, row, 1)
            return tensor if real is None else tensor.index_select(wide or 0, real.to(tensor.device))

        return pick

    def spoiled(tensor: Tensor, dim: int, _: int | None) -> Tensor:
        tensor.narrow(dim, 0, count - 1).fill_(torch.nan) if tensor.is_floating_point() else None
        return tensor

    whole = run(lambda tensor, *_: tensor)
    if count == 1:
        return [(0, None)] * len(whole)
    padded = [] if rows.padded is None else rows.padded.any(1).nonzero()[0][:1].tolist()
    dims: _Dims = [(None, None)] * len(whole)
    for row in dict.fromkeys([0, count - 1, *padded]):
        for place, (full, one) in enumerate(zip(whole, run(alone(row)), strict=True)):
            changed = [
                d for d, sizes in enumerate(zip(full.shape, one.shape, strict=True)) if len(set(sizes)) > 1
            ]
            dim = next((d for d in changed if (full.shape[d], one.shape[d]) == (count, 1)), None)
            wide = next((d for d in changed if d != dim), None)
            if (changed and dim is None) or len(changed) > 2 or (wide is not None and row not in padded):
                return None
            full = full if dim is None else full.narrow(dim, row, 1)
            if wide is not None and rows.padded[row, 0]:
                full, one = full.flip(wide), one.flip(wide)
            if _differ(full, one):
                return None
            dims[place] = dim, dims[place][1] if wide is None else wide
    for (dim, _), full, other in zip(dims, whole, run(spoiled), strict=True):
        if _differ(*(t if dim is None else t.narrow(dim, count - 1, 1) for t in (full, other))):
            return None
    return dims


@contextlib.contextmanager
def _unwritten(module: nn.Module) -> Iterator[None]:
    before = [buffer.clone() for buffer in module.buffers()]
    yield
    if not all(torch.equal(a, b) for a, b in zip(before, module.buffers(), strict=True)):
        raise ValueError("It keeps something of the records.")


def _differ(first: Tensor, second: Tensor) -> bool:
    exact = first.is_cpu and first.element_size() > 2 and not torch.is_autocast_enabled("cpu")
    return differ(first, second, 1e-4 if exact else 5e-2)


def _trace(tensor: Tensor, rows: _Rows, dims: tuple[int | None, int | None] | None) -> flow.Trace | None:
    """Without `dims` from a trial, the rows come first."""
    count = len(rows.order)
    dim, wide = dims or (0, None)
    if dim is None:
        return None
    if count == 1:
        return flow.Trace(rows.scope, own.everywhere(2 * rows.order[0], tensor.ndim), past=rows.past)
    if tensor.shape[dim : dim + 1] != (count,):
        cause = Cause(Place("an output of a module beside the model", "", 0))
        return flow.Trace(rows.scope, own.everywhere(own.LOST, tensor.ndim), cause=cause, past=rows.past)
    codes, past = own.along(rows.order, tensor.shape, dim), rows.past
    if wide is not None and tensor.shape[wide] == rows.padded.shape[1]:
        shape = [size if d in (dim, wide) else 1 for d, size in enumerate(tensor.shape)]
        codes = codes | (rows.padded if dim < wide else rows.padded.T).astype(np.int32).reshape(shape)
    elif wide is not None:  # Its padded positions cannot be told.
        past |= Past.OVER_PADDING
    return flow.Trace(rows.scope, codes, past=past)

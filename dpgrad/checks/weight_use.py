"""An operation outside the model's forward passes, in which the records meet its weights.

It first runs with the weights detached, and is followed as any other. The traces of that run say whose each
entry is, and so how the weights' gradient is to be split.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from dpgrad import trees
from dpgrad.checks import outputs
from dpgrad.checks.flow import Scope, Trace, places, set_trace, trace_of, verdict, watch
from dpgrad.checks.flow import owners as own
from dpgrad.checks.flow.follower import note_output
from dpgrad.checks.flow.trace import Cause, note_of, set_note
from dpgrad.checks.followed import FollowedCall, agree
from dpgrad.checks.tracker import Tracker
from dpgrad.grad_sample.taps import bare
from dpgrad.grad_sample.taps.copies import in_place

_MOST_READINGS = 8


class WeightUse:
    """`begin(scope, half_precision)` gives the call that takes the forms, or None in a dry run."""

    def __init__(
        self,
        scope: Scope,
        func: Any,
        name: str,
        arguments: Any,
        sources: bare.Sources,
        begin: Callable[[Scope, bool], tuple[FollowedCall, Tracker] | None],
        *,
        one_unit: bool,
    ) -> None:
        self._scope, self._func, self._name, self._arguments = scope, func, name, arguments
        self._sources, self._begin, self._one_unit = sources, begin, one_unit
        self._operands = {id(tensor): tensor for tensor in trees.tensors(arguments)}
        self.detached = self._with({key: self._operands[key].detach() for key in sources})

    def _with(self, substitutes: dict[int, Tensor]) -> Any:
        """An operation that writes in place gets a copy to write to."""
        args, kwargs = trees.with_tensors(lambda t: substitutes.get(id(t), t), self._arguments)
        return ((args[0].clone(), *args[1:]) if in_place(self._name) else args), kwargs

    def _run(self, substitutes: dict[int, Tensor]) -> Any:
        args, kwargs = self._with(substitutes)
        result = self._func(*args, **kwargs)
        return args[0] if in_place(self._name) else result

    def result(self, plain: Any) -> list[Any] | None:
        """In a list, given that for the `detached` arguments. None if it holds nothing of the records."""
        given = self.detached[0][0] if in_place(self._name) else plain
        with watch.paused():
            made = [t for t in trees.tensors(given) if t.is_floating_point() and trace_of(t) and t.numel()]
            if not made:
                return None
            begun = self._begin(self._scope, made[0].element_size() == 2)
            result = given if begun is None else self._tapped(*begun, given)
        if not in_place(self._name):
            return [result]
        written = self._arguments[0][0].copy_(result)
        return [None if plain is None else written]

    def _tapped(self, call: FollowedCall, tracker: Tracker, plain: Any) -> Any:
        traces = filter(None, map(trace_of, [*self._operands.values(), *trees.tensors(plain)]))
        self._scope.unproven = next(filter(None, map(outputs.unproven_in, traces)), self._scope.unproven)
        filled = _filled(trace_of(plain)) if isinstance(plain, Tensor) else None
        result = self._split(call, plain, None if self._one_unit else filled)
        fault = None if result is not None else self._fault(plain, call)
        result = self._for_one(call, 0) if result is None else result
        live = (t for t in self._operands.values() if t.requires_grad and id(t) not in self._sources)
        inputs = [get_gradient_edge(tensor).node for tensor in live]

        def reached(_: Any) -> None:
            tracker.at_result(call)
            if fault is not None and call.wanted:
                call.batch.refuse(fault)

        for tensor, like in zip(trees.tensors(result), trees.tensors(plain), strict=True):
            trace = filled or trace_of(like)
            if tensor.requires_grad:
                note_output(tensor, inputs)
                tensor.register_hook(reached)
            if trace is not None and trace.has_padding:
                padding = torch.from_numpy(own.is_padding(trace.owners)).expand(tensor.shape)
                outputs.guard(call, tensor, padding)
            set_trace(tensor, trace)
            set_note(tensor, note_of(like))
        return result

    def _split(self, call: FollowedCall, plain: Any, trace: Trace | None) -> Any:
        """None if the weights' gradient cannot be split by record."""
        if trace is None and not self._one_unit:
            return None
        row_of = np.zeros(self._scope.rows, np.int64)
        row_of[list(call.order)] = np.arange(len(call.order))
        rows: Any = np.zeros((), np.int64) if trace is None else row_of[trace.owners >> 1]
        product = bare.Product.of(self._func, self._arguments, self._sources)
        if product is not None and (rows.size == 1 or rows.shape[-1] == 1):
            return product.tapped(call, plain, np.broadcast_to(rows, (*plain.shape[:-1], 1)).reshape(-1))
        if trace is None or len(trace.records) == 1:
            return self._for_one(call, rows.flat[0])
        sliced = {}
        for key, operand in ((None, plain), *self._operands.items()):
            found = trace if key is None else trace_of(operand)
            if found is not None:
                if (found := _filled(found)) is None or (along := _along(found)) is None:
                    return None
                sliced[key] = operand, along[0], row_of[along[1]]
        _, dim, rows_N = sliced.pop(None)
        return self._by_record(call, plain, sliced, dim, rows_N)  # type: ignore[arg-type]

    def _views(self, call: FollowedCall, rows: Any) -> dict[int, Any]:
        return {key: bare.views_of(call, self._operands[key], of, rows) for key, of in self._sources.items()}

    def _for_one(self, call: FollowedCall, row: int) -> Any:
        return self._run({key: views[0] for key, views in self._views(call, np.array([row])).items()})

    def _by_record(
        self, call: FollowedCall, plain: Tensor, sliced: dict[int, Any], dim: int, rows_N: Any
    ) -> Any:
        """An operand without a trace may have the rows too, where it broadcasts. The values show that."""
        views, from_end = self._views(call, np.unique(rows_N)), dim - plain.ndim
        others = [
            (key, (tensor, from_end, rows_N))
            for key, tensor in self._operands.items()
            if key not in sliced and tensor.ndim >= -from_end and tensor.shape[from_end] == len(rows_N)
        ]
        readings = (
            more for count in range(len(others) + 1) for more in itertools.combinations(others, count)
        )
        for more in itertools.islice(readings, _MOST_READINGS):
            with contextlib.suppress(RuntimeError, IndexError, ValueError):
                result = bare.by_record(self._run, views, sliced | dict(more), dim, rows_N)
                if agree(result.detach(), plain.detach()):
                    return result
        return None

    def _fault(self, plain: Any, call: FollowedCall) -> str:
        """Why the gradient was not split. Unless that is coupling, one unit at a time will do."""
        place, name = (
            places.here(self._name),
            call.structure.topology.names[min(map(min, self._sources.values()))],
        )
        for trace in filter(None, map(trace_of, self._operands.values())):
            if trace.worst in (own.COUPLED, own.TOTAL):
                pooled = trace.worst == own.TOTAL or trace.cause is None
                return verdict.refusal(Cause(place, kind="parameter") if pooled else trace.cause)  # type: ignore[arg-type]
        self._scope.unproven = cause = (
            f"{place} takes `{name}` outside a module's forward, and its result could not be split by record"
        )
        return (
            f"The gradient of `{name}` is unknown for single records: {cause}. Move that operation into the "
            "forward of a module that gets the whole batch, or give the loss to optimizer.updates(loss_fn)."
        )


def _along(trace: Trace) -> tuple[int, own.Owners] | None:
    """The one dimension that has the records, and whose each place along it is."""
    return next(iter(trace.records_along.items())) if len(trace.records_along) == 1 else None


def _filled(trace: Trace | None) -> Trace | None:
    """With a record for every entry. One that came from the weights alone gets that of its row."""
    if trace is None or not trace.is_clean or not trace.records:
        return None
    if trace.owners.min() >= 0:
        return trace
    if len(trace.records) == 1:
        codes: Any = 2 * min(trace.records)
    elif (along := _along(trace)) is not None and along[1].min() >= 0:
        codes = own.along(along[1].tolist(), trace.owners.shape, along[0])
    else:
        return None
    return dataclasses.replace(trace, owners=np.where(trace.owners < 0, codes, trace.owners).astype(np.int32))

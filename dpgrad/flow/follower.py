"""Shows each of torch's operators to its rule, and keeps the results' traces."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from dpgrad import torch_private
from dpgrad.flow import arithmetic, collectives, escapes, moves, places
from dpgrad.flow import owners as own
from dpgrad.flow.operation import RULES, Operation, Rule
from dpgrad.flow.owners import COUPLED, LOST, TOTAL
from dpgrad.flow.places import Place
from dpgrad.flow.scope import Scope
from dpgrad.flow.trace import Cause, Past, Trace, set_trace, trace_of, write

# A plain tensor with a longer history than this is taken to come from the model.
_LONGEST_HISTORY = 32
# How loops find lengths and positions in a mask, or in ids.
_LENGTHS = ("sum", "cumsum", "any", "all", "count_nonzero", "argmax")


class _Operator(NamedTuple):
    name: str
    parameters: dict[str, Any]  # With their defaults.
    written: list[str]
    rule: Rule | None
    computes: bool = False  # Whether an entry of its result may come from several, of one argument.


@functools.lru_cache(4096)
def _operator(func: Any) -> _Operator:
    name, parameters, written = torch_private.schema_of(func)
    name = name if name.endswith("__") else name.removesuffix("_")
    if func.namespace == "c10d":  # Their schemas do not say that they write to their first argument.
        exchange = collectives.sent if name == "send" else collectives.received
        return _Operator(name, parameters, list(parameters)[:1], exchange)
    rule = collectives.sent if "c10d_functional" in func.namespace else RULES.get(name)
    if rule is None and torch.Tag.pointwise in func.tags:
        rule = arithmetic.entry_by_entry
    if rule is None and any(part in name for part in arithmetic.BY_FIRST_DIMENSION):
        rule = arithmetic.by_first_dimension
    computes = (
        name in ("unfold", "sort", "as_strided")
        or getattr(rule, "__module__", moves.__name__) != moves.__name__
    )
    return _Operator(name, parameters, [] if torch.Tag.inplace_view in func.tags else written, rule, computes)


class Follower(torch_private.DispatchMode):  # type: ignore[name-defined,misc]
    """`asked` is the function that the user called, and `plain` has its numbers and tensors.

    Inside a model, a plain tensor with a gradient comes from parameters. Outside, it may be a lost output.
    """

    def __init__(self, asked: str = "", plain: Sequence[Any] = (), *, inside: bool = False) -> None:
        super().__init__()
        self.asked, self.plain, self.inside = asked, plain, inside
        numbers = [value for value in plain if not isinstance(value, Tensor)]
        frame = places.users_frame() if numbers else None
        self.literals = [number for number in numbers if frame and places.is_literal(number, frame)]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch_private.without_torch_function():
            tensors = tensors_in((*args, *kwargs.values()))
            traces = {id(tensor): trace for tensor in tensors if (trace := trace_of(tensor))}
            result = func(*args, **kwargs)
            if traces:
                self._follow(_operator(func), args, kwargs, tensors, traces, result)
        return result

    def _follow(
        self, operator: _Operator, args: Any, kwargs: Any, tensors: list[Tensor], traces: Any, result: Any
    ) -> None:
        arguments = operator.parameters | dict(zip(operator.parameters, args, strict=False)) | kwargs
        written = tensors_in(arguments[name] for name in operator.written)
        outputs = tensors_in([result]) or written
        if not outputs:
            return
        if "out" in operator.written:
            traces.pop(id(arguments.pop("out")), None)
        scope = _scope_of(traces.values())
        op = Operation(operator.name, self.asked, arguments, outputs, traces, scope, self.literals)
        if scope is not None:
            self._add_strangers(op, tensors)
        for output, trace in zip(outputs, _by_rule(operator.rule, op), strict=True):
            if op.doubt and trace is not None and trace.worst != COUPLED:
                trace = _lost(scope, output, op.doubt)
            trace = trace and _with_past(op, trace, computes=operator.computes)
            (write if any(output is tensor for tensor in written) else set_trace)(output, trace)

    def _add_strangers(self, op: Operation, tensors: list[Tensor]) -> None:
        """Give a trace to each argument that has none of this scope, but may depend on the records."""
        scope = op.scope
        for tensor in tensors:
            trace = op.trace(tensor)
            if trace is not None and trace.scope is not scope:
                op.traces[id(tensor)] = _lost(scope, tensor, "a value from another batch")
            elif trace is None and scope.memory and not self.inside and _may_come_from_model(tensor.grad_fn):
                reason = "a tensor that the model did not return, or that compiled code made"
                op.traces[id(tensor)] = _lost(scope, tensor, reason)
        if scope.escapes or scope.own_figures:
            self._add_escapes(op)

    def _add_escapes(self, op: Operation) -> None:
        scope = op.scope
        for name, value in op.arguments.items():
            if (number := self._number(value, op)) is None:
                continue
            place, single = op.place(), getattr(value, "ndim", 0) == 0
            # A loop may divide each record by its own length, which equals some count by chance.
            factor = op.name in ("mul", "div") and not all(map(_is_one_row, op.traces.values()))
            found = escapes.behind(scope, number, place, factor=factor) if single else None
            if found is not None and found.proved:
                cause = Cause(
                    found.escape.place, kind="ranks" if found.escape.from_ranks else found.escape.kind
                )
                op.traces[id(value)] = Trace(scope, own.everywhere(TOTAL, 0), cause=cause)
            elif found is not None:
                op.suspects[id(value)] = found.escape
            elif read := escapes.varies(scope, number, (place, op.name, name)):
                op.doubt = f"{place}, which takes a value that may come from {read}"

    def _number(self, value: Any, op: Operation) -> float | None:
        """What stands for an argument that the user gave as a number or as a plain tensor."""
        if isinstance(value, Tensor):  # `where` makes tensors of its numbers.
            given = op.name == "where" or any(value is argument for argument in self.plain)
        else:
            given = any(type(argument) is type(value) and argument == value for argument in self.plain)
        if not given:
            return None
        if isinstance(value, Tensor):
            worth_reading = value.ndim == 0 or any(not escape.kind for escape in op.scope.escapes)
            usable = worth_reading and value.numel() and (value.is_floating_point() or value.ndim == 0)
            return (
                float(value.double().mean())
                if usable and not (value.requires_grad or op.trace(value))
                else None
            )
        is_arithmetic = op.name in ("mul", "div", "add", "sub", "rsub")
        return value if value not in self.literals and (is_arithmetic or isinstance(value, float)) else None


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """Quicker than `trees.tensors`, because each operation waits for it."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (tuple, list)):
            found += tensors_in(value)
    return found


def history(node: Node | None, ends: Callable[[Node], bool] = lambda _: False) -> Iterator[Node]:
    """This autograd node and those behind it, without those for which `ends` holds and what they hide."""
    seen, waiting = set(), [node]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen and not ends(node):
            seen.add(node)
            yield node
            waiting += [following for following, _ in node.next_functions]


def note_output(tensor: Tensor) -> None:
    """The loss's own part of the graph ends at this tensor."""
    if tensor.grad_fn is not None:
        tensor.grad_fn.metadata["dpgrad output"] = True  # type: ignore[index]


def is_output(node: Node) -> bool:
    return "dpgrad output" in node.metadata  # type: ignore[operator]


def _may_come_from_model(node: Node | None) -> bool:
    return any(
        count >= _LONGEST_HISTORY
        or is_output(earlier)
        or isinstance(earlier, torch.autograd.function.BackwardCFunction)
        for count, earlier in enumerate(history(node))
    )


def _is_one_row(trace: Trace) -> bool:
    return trace.is_clean and not trace.ragged and len(own.rows_in(trace.owners)) == 1


def _scope_of(traces: Iterable[Trace]) -> Any:
    return max((trace.scope for trace in traces), key=lambda scope: scope.number, default=None)


def _lost(scope: Scope, tensor: Tensor, reason: str) -> Trace:
    return Trace(scope, own.everywhere(LOST, tensor.ndim), cause=Cause(Place(reason, "", 0)))


def _with_past(op: Operation, trace: Trace, *, computes: bool) -> Trace:
    past, sources = trace.past, op.traces.values()
    for source in sources:
        past |= source.past
    if computes and any(source.has_padding for source in sources) and not trace.has_padding:
        past |= Past.NOTHING if op.name in _LENGTHS and op.first.ndim == 2 else Past.OVER_PADDING
    return trace if past is trace.past else dataclasses.replace(trace, past=past)


def _by_rule(rule: Rule | None, op: Operation) -> list[Trace | None]:
    if not op.traces:
        return [None] * len(op.outputs)
    if rule is not None:
        try:
            found = rule(op)
        except (ValueError, IndexError, KeyError, TypeError, RuntimeError, ZeroDivisionError):
            pass  # An unusual use of the operator. The user's program must go on.
        else:
            traces = found if isinstance(found, list) else [found] * len(op.outputs)
            if len(traces) == len(op.outputs):
                return [_fitted(op, *pair) for pair in zip(traces, op.outputs, strict=True)]
    arguments = tensors_in(op.arguments.values())
    coupled = [t for a in arguments if (t := op.trace(a)) and t.worst == COUPLED and a.requires_grad]
    if coupled:
        return [
            Trace(op.scope, own.everywhere(COUPLED, out.ndim), cause=coupled[0].cause) for out in op.outputs
        ]
    return [op.lost(out.ndim) for out in op.outputs]


def _fitted(op: Operation, trace: Trace | None, output: Tensor) -> Trace | None:
    if trace is None:
        return None
    shape = trace.owners.shape
    if len(shape) == output.ndim and all(
        size in (1, full) for size, full in zip(shape, output.shape, strict=True)
    ):
        return trace
    if trace.owners.size == 1:
        return Trace(op.scope, trace.owners.reshape((1,) * output.ndim), trace.terms, trace.cause)
    return op.lost(output.ndim)

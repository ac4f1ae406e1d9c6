"""Shows each of torch's operators to its rule, and keeps the results' traces."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from dpgrad import torch_private, trees
from dpgrad.checks.flow import (
    arithmetic,
    by_place,
    collectives,
    constants,
    moves,
    over_padding,
    places,
    random_draws,
)
from dpgrad.checks.flow import owners as own
from dpgrad.checks.flow.operation import RULES, Operation, Rule
from dpgrad.checks.flow.owners import COUPLED, LOST
from dpgrad.checks.flow.places import Place
from dpgrad.checks.flow.recipes import Note
from dpgrad.checks.flow.scope import Scope
from dpgrad.checks.flow.trace import (
    Cause,
    Past,
    Trace,
    is_exchangeable,
    note_of,
    set_note,
    set_trace,
    trace_of,
    write,
)

# A rule may raise these for an unusual use of its operator. The user's program must go on.
_UNUSUAL = ValueError, IndexError, KeyError, TypeError, RuntimeError, ZeroDivisionError
_LINEAR = (
    *(arithmetic.unchanged, arithmetic.overwritten, arithmetic.addition, arithmetic.product),
    *(arithmetic.choice, arithmetic.total, arithmetic.matrix_product, arithmetic.constant),
)
# The numbers of these become factors. Those of the others only count, or are compared with ids.
_SCALING, _NOT_COMPUTING = ("mul", "div", "full", "new_full", "full_like", "fill"), ("arange", "eq", "ne")
_EXTENTS = ("size", "shape", "repeats", "lengths")  # In the names of parameters.


class _Operator(NamedTuple):
    name: str
    parameters: dict[str, Any]  # With their defaults.
    written: list[str]
    rule: Rule | None
    computes: bool = False  # Whether an entry of its result may come from several, of one argument.
    draws: bool = False
    linear: bool = False
    pointwise: bool = False
    values: tuple[str, ...] = ()  # The parameters whose numbers it computes with,
    indices: tuple[str, ...] = ()  # and those by which it picks or moves entries.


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
    written = [] if torch.Tag.inplace_view in func.tags else written
    seeded, pointwise = (tag in func.tags for tag in (torch.Tag.nondeterministic_seeded, torch.Tag.pointwise))
    linear = not computes or rule in _LINEAR or name in _SCALING or name == "reciprocal"
    types = torch_private.types_of(func)
    whole = [key for key in parameters if name in _NOT_COMPUTING or "int" in types[key]]
    values = tuple(key for key in parameters if key not in whole and "bool" not in types[key])
    indices = tuple(key for key in whole if not any(word in key for word in _EXTENTS))
    return _Operator(name, parameters, written, rule, computes, seeded, linear, pointwise, values, indices)


class Follower(torch_private.DispatchMode):  # type: ignore[name-defined,misc]
    """While any scope is `open`, it also notes how each tensor was made, and makes random draws secret."""

    def __init__(self) -> None:
        super().__init__()
        self.open: Iterable[Scope] = ()
        self.loops: Iterable[Any] = ()  # The loops over a private loader that are running.
        self.foreign: list[Tensor] = []  # The running call's arguments that were made unwatched.
        self.aside = False  # Meanwhile the operators are the library's, which gives their result its trace.
        self._asked, self._literals = "", list[Any]()
        self._note: Note | None = None

    @property
    def scope(self) -> Scope | None:
        """The batch that is being worked on, for a call that takes none of its tensors."""
        newest = max(self.open, key=_number, default=None)
        own = (scope for scope in self.open if newest and scope.program is newest.program)
        return max(own, key=lambda s: (s.memory is not None, s.left is not None, s.number), default=None)

    def scope_for(self, traces: Iterable[Trace | None]) -> Scope | None:
        scopes = (trace.scope for trace in traces if trace and not trace.scope.done)
        return (max(scopes, key=_number, default=None) or self.scope) if self.open else None

    @contextlib.contextmanager
    def calling(self, name: str, given: Sequence[Any]) -> Iterator[Note | None]:
        """The operators meanwhile are those of one function that the user called."""
        earlier = self._asked, self._literals, self._note
        numbers = [value for value in given if type(value) in (int, float)]
        frame = places.users_frame() if numbers else None
        self._asked, self._literals = name, [n for n in numbers if frame and places.is_operand(n, frame)]
        self._note = Note() if self.open else None
        foreign = [t for t in tensors_in(given) if not (note_of(t) or trace_of(t))] if self.open else []
        try:
            yield self._note
        finally:
            self._asked, self._literals, self._note, self.foreign = *earlier, foreign

    @contextlib.contextmanager
    def standing(self, *, aside: bool) -> Iterator[None]:
        earlier, self.aside = self.aside, aside
        try:
            yield
        finally:
            self.aside = earlier

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (
            self.aside
            or not torch_private.is_operator(func)
            or (torch_private.in_backward() and self.open and not torch.is_grad_enabled())
        ):
            return func(*args, **kwargs)
        with torch_private.without_torch_function():
            operator, tensors = _operator(func), tensors_in((*args, *kwargs.values()))
            traces = {id(tensor): trace for tensor in tensors if (trace := trace_of(tensor))}
            scope = self.scope_for(traces.values())
            if scope is None and not traces:
                return func(*args, **kwargs)
            arguments = operator.parameters | dict(zip(operator.parameters, args, strict=False)) | kwargs
            written = tensors_in(arguments[name] for name in operator.written)
            if traces and operator.rule is arithmetic.batch_norm and arguments.get("training"):
                _refuse_statistics(next(iter(traces.values())).scope, arguments["running_mean"])
            given = by_place.constants_of(operator.rule, tensors, traces, written) if traces else {}
            secret = operator.draws and self._is_secret(scope, args, kwargs, traced=bool(traces))
            if scope is not None and secret:
                with random_draws.seeded_in_secret(scope, self._asked or operator.name):
                    result = random_draws.from_global_generator(func, args, kwargs)
            else:
                result = func(*args, **kwargs)
            outputs, notes, note = tensors_in([result]) or written, {id(t): note_of(t) for t in tensors}, None
            if scope is not None:
                self._add_unseen(scope, func, tensors, traces)
                note = self._noted(scope, operator, arguments, tensors, outputs)
                if outputs and (not traces or operator.rule is arithmetic.constant):
                    with contextlib.suppress(*_UNUSUAL):
                        _note_constant(note, scope, operator, arguments, tensors, outputs[0], drawn=secret)
            if traces and outputs:
                newest = max((trace.scope for trace in traces.values()), key=_number)
                call = operator.name, self._asked, arguments, outputs, traces, newest, self._literals
                _follow(operator, Operation(*call, tensors, notes), written, note, given)
            if note is not None:
                _give(note, outputs, written)
        return result

    def _is_secret(self, scope: Scope | None, args: Any, kwargs: Any, *, traced: bool) -> bool:
        in_loop = any(True for _ in self.loops)
        return scope is not None and random_draws.is_secret(
            args, kwargs, scope, traced=traced, in_loop=in_loop
        )

    def _add_unseen(self, scope: Scope, func: Any, tensors: list[Tensor], traces: dict[int, Trace]) -> None:
        """Give a trace to each argument that has none, but may depend on the records."""
        if func.namespace == "c10d" and scope.left is not None and scope.ranks > 1:
            scope.from_others = scope.from_others or places.here(self._asked or "a collective")
        for tensor in tensors if scope.memory is not None else ():
            if type(tensor) is Tensor and tensor.grad_fn and id(tensor) not in traces and not note_of(tensor):
                cause = Cause(Place("a tensor that the model did not return", "", 0))
                traces[id(tensor)] = Trace(scope, own.everywhere(LOST, tensor.ndim), cause=cause)

    def _noted(
        self, scope: Scope, operator: _Operator, arguments: Any, tensors: list[Tensor], outputs: list[Tensor]
    ) -> Note:
        """The running call's note, with this operator in it."""
        note = self._note or Note()
        parents = [parent for t in tensors if (parent := note_of(t)) is not None]
        note.parents += [parent for parent in parents if parent is not note]
        note.linear &= operator.linear
        for name in operator.values if scope.rows_read or scope.counts or scope.left else ():
            if type(arguments[name]) in (bool, int, float):
                note.numbers[arguments[name]] = operator.name in _SCALING
        if scope.rows_held and operator.indices and not _among_rows(scope, arguments, tensors, outputs):
            given = trees.leaves([arguments[name] for name in operator.indices])
            note.picks.update(number for number in given if type(number) is int)
        if operator.name == "lift_fresh" and (not self._asked or self._asked in constants.TAKE_DATA):
            constants.note_data(note, scope, outputs[0])
        return note


def _refuse_statistics(scope: Scope, running_mean: Tensor | None) -> None:
    """The operator's schema does not say that it writes to them."""
    if running_mean is not None and (parts := scope.program.parts()) is not None:
        parts.refuse_update_of(running_mean)


def _among_rows(scope: Scope, arguments: Any, tensors: list[Tensor], outputs: list[Tensor]) -> bool:
    """Whether the operator picks among the rows, or makes a constant for them. `by_place.py` judges those."""
    if tensors and (trace := trace_of(tensors[0])):
        return (
            type(dim := arguments.get("dim")) is int and dim % max(tensors[0].ndim, 1) in trace.records_along
        )
    return any(size % scope.rows == 0 for out in outputs if not out.is_nested for size in out.shape)


def _follow(
    operator: _Operator, op: Operation, written: list[Tensor], note: Note | None, given: by_place.Constants
) -> None:
    scope, traces = op.scope, op.traces
    if "out" in operator.written:
        traces.pop(id(op.arguments.pop("out")), None)
    for key, trace in list(traces.items()):
        if trace.scope is not scope:
            foreign = trace.cause and trace.cause.is_foreign
            cause = trace.cause if foreign else Cause(op.place(), kind="batches")
            traces[key] = Trace(scope, own.everywhere(COUPLED, trace.owners.ndim), cause=cause)
    found = _by_rule(operator.rule, op)
    if note is not None and scope.rows > 1 and (written or found[0] is not None):
        try:
            by_place.note_parts(note, op, operator.rule, given)
            if given and scope.microbatch is not None:  # Otherwise the labels have no traces either.
                by_place.note_meeting(note, op, operator.rule, given, found[0])
        except _UNUSUAL:
            note.by_place = f"{op.place()} may go by the rows' places"
    for output, new in zip(op.outputs, found, strict=True):
        new = new and _with_past(op, new)
        if new is not None and operator.computes:
            try:
                new = over_padding.noted(op, operator.rule, new, given)
            except _UNUSUAL:
                new = dataclasses.replace(new, past=new.past | Past.OVER_PADDING)
        (write if any(output is tensor for tensor in written) else set_trace)(output, new)


def _note_constant(
    note: Note,
    scope: Scope,
    operator: _Operator,
    arguments: Any,
    tensors: list[Tensor],
    out: Tensor,
    *,
    drawn: bool,
) -> None:
    """For an operator that takes no value of the records. Its result has no note yet."""
    name, given = operator.name, [] if operator.rule is arithmetic.constant else tensors
    if drawn:
        note.exchangeable = random_draws.are_exchangeable(
            name, [t for t in given if t is not out], out, scope.rows
        )
    elif any(map(is_exchangeable, given)):
        note.exchangeable = random_draws.stay_exchangeable(
            name, arguments, given, out, scope.rows, pointwise=operator.pointwise
        )
    if name in ("sum", "count_nonzero", "linalg_vector_norm") and note_of(tensors[0]):
        constants.note_count(note, scope, tensors[0], out, linear=name == "sum")


def _give(note: Note, outputs: list[Tensor], written: list[Tensor]) -> None:
    for tensor in outputs:
        if not isinstance(tensor, torch.nn.Parameter):
            set_note(tensor, note)
    for view in written:
        if (base := torch_private.base_of(view)) is not None and not isinstance(base, torch.nn.Parameter):
            set_note(base, whole := Note(parents=filter(None, (note, note_of(base)))))
            whole.exchangeable &= view.shape[:1] == base.shape[:1]


def _number(scope: Scope) -> int:
    return scope.number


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


def note_output(tensor: Tensor, inputs: Sequence[Node] = ()) -> None:
    """The loss's own part of the graph ends at this tensor, and goes on at the model's `inputs`."""
    if tensor.grad_fn is not None:
        tensor.grad_fn.metadata["dpgrad output"] = inputs  # type: ignore[index]


def is_output(node: Node) -> bool:
    return "dpgrad output" in node.metadata  # type: ignore[operator]


def inputs_of(output: Node) -> Sequence[Node]:
    return output.metadata["dpgrad output"]  # type: ignore[index]


def between_outputs(loss: Node | None) -> Iterator[Node]:
    """The nodes outside the model through which the loss's gradient goes on its way to any part of it."""
    seen, waiting = set[Node](), [loss]
    for start in waiting:
        nodes = list(history(start, is_output))
        ends = (start, *(after for node in nodes for after, _ in node.next_functions))
        outputs = {end for end in ends if end is not None and is_output(end)}
        yield from nodes if outputs or start is loss else ()
        waiting += [before for output in outputs - seen for before in inputs_of(output)]
        seen |= outputs


def _with_past(op: Operation, trace: Trace) -> Trace:
    past = trace.past
    for source in op.traces.values():
        past |= source.past
    return trace if past is trace.past else dataclasses.replace(trace, past=past)


def _by_rule(rule: Rule | None, op: Operation) -> list[Trace | None]:
    if not op.traces:
        return [None] * len(op.outputs)
    if rule is not None:
        try:
            found = rule(op)
        except _UNUSUAL:
            pass
        else:
            traces = found if isinstance(found, list) else [found] * len(op.outputs)
            if len(traces) == len(op.outputs):
                return [_fitted(op, *pair) for pair in zip(traces, op.outputs, strict=True)]
    arguments = tensors_in(op.arguments.values())
    sources = ((op.trace(argument), argument.requires_grad) for argument in arguments)
    coupled = [
        t for t, live in sources if t and t.cause and (t.cause.is_foreign or (live and t.worst == COUPLED))
    ]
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

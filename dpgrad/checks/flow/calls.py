"""A call of one of torch's functions outside the model, while the records are watched."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dpgrad import torch_private
from dpgrad.checks.flow import by_place, constants, learners, places, pooling, verdict
from dpgrad.checks.flow import owners as own
from dpgrad.checks.flow.follower import Follower, tensors_in
from dpgrad.checks.flow.owners import LOST, TOTAL
from dpgrad.checks.flow.recipes import Note, uses_behind
from dpgrad.checks.flow.scope import Scope, Verdict
from dpgrad.checks.flow.targets import mean_by_record
from dpgrad.checks.flow.trace import Past, Trace, note_of, set_note, set_trace, trace_of
from dpgrad.grad_sample import mean_losses, pools
from dpgrad.grad_sample.axes import VALUE_GETTERS

_PASSIVE = {"dim", "is_floating_point", "stride", "is_contiguous", "_set_grad_enabled", "__hash__"}


def followed(follower: Follower, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`func(*args, **kwargs)`, with traces and notes on what it makes or changes. `follower` is on."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        getter, name = name == "__get__", getattr(func.__self__, "__name__", "")
        if not getter and name == "data":
            _like(args[0], args[1])
        if getter and name == "grad" and (gradient := func(*args)) is not None and trace_of(args[0]):
            return _like(gradient, args[0])
        if not getter or not (name in VALUE_GETTERS or name == "shape"):
            return func(*args, **kwargs)
    # In backward, only what a checkpoint computes again belongs to the loss.
    if name in _PASSIVE or (torch_private.in_backward() and not torch.is_grad_enabled()):
        return func(*args, **kwargs)
    if name in constants.SIZES:
        result = func(*args, **kwargs)
        if args and (trace := trace_of(args[0])) is not None:
            with torch_private.without_torch_function():
                constants.note_size(trace, args[0], name, (*args[1:], *kwargs.values()))
        return result
    if name in constants.VALUES or name == "__repr__":
        return _leaving(func, name, args, kwargs)
    if name == "one_hot" and args and [*args, *kwargs.values(), -1][1] < 0 and (trace := trace_of(args[0])):
        trace.scope.unproven = (
            f"{places.here(name)} takes its width from the batch, unless it gets num_classes"
        )
    if name == "register_hook":
        return func(args[0], _watched(*args[1:], *kwargs.values(), trace=trace_of(args[0])))
    if name == "__deepcopy__":
        with torch_private.without_dispatch_modes():
            return _like(copy.deepcopy(*args), args[0])
    if (use := _use_of_weights(follower, func, name, args, kwargs)) is None:
        return _computed(follower, func, name, args, kwargs)
    result = use.result(_computed(follower, func, name, *use.detached))
    return _computed(follower, func, name, args, kwargs) if result is None else result[0]


def _use_of_weights(follower: Follower, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """A `WeightUse`, if the records meet weights of the private model in this call."""
    tensors = tensors_in((*args, *kwargs.values()))
    if len(tensors) < 2 or not torch.is_grad_enabled():
        return None
    with torch_private.without_torch_function():
        traces = list(map(trace_of, tensors))
        if not any(tensor.requires_grad for tensor, trace in zip(tensors, traces, strict=True) if not trace):
            return None
    scope = follower.scope_for(traces) if any(traces) else None
    parts = None if scope is None else scope.program.parts()
    return None if parts is None else parts.use_of_weights(scope, func, name, (args, kwargs))


def _computed(follower: Follower, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    offset = pooling.constant_in(name, args, kwargs) if name in pools.SIGNS else None
    with follower.calling(name, (*args, *kwargs.values())) as note:
        result = mean_by_record(follower, func, args, kwargs) if func in mean_losses.FUNCTIONS else None
        result = func(*args, **kwargs) if result is None else result
    if note is not None and (scope := follower.scope_for(map(trace_of, tensors_in((result, *args))))):
        with torch_private.without_torch_function():
            made = tensors_in([args[0] if name == "__setitem__" else result])
            if note.parents or places.calling_frame() is places.users_frame():
                note.uses += constants.uses_of(
                    scope, func, name, (args, kwargs), made, follower.foreign, note
                )
            for tensor in made:  # A subclass, `vmap` or a mean loss may have wrapped what the operators gave.
                if type(tensor) is not torch.nn.Parameter and note_of(tensor) is None and note.parents:
                    set_note(tensor, note)
        scope.recomputes |= not torch_private.is_plain_autograd()
        if pools.may_pool(name, kwargs):
            pooling.note(func, args, kwargs, result)
        elif offset is not None:
            pools.mark_offset(result, offset)
    return result


def _like(tensor: Tensor, source: Tensor) -> Tensor:
    set_trace(tensor, trace_of(source))
    set_note(tensor, note_of(source))
    return tensor


def _leaving(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    traced = [(trace, tensor) for tensor in tensors_in(args) if (trace := trace_of(tensor))]
    if not traced:
        return func(*args, **kwargs)
    with torch_private.without_dispatch_modes():
        result = func(*args, **kwargs)
        with torch_private.without_torch_function():
            for trace, tensor in traced if name != "__repr__" else ():
                constants.note_value(trace, tensor, name, result)
    return result


def _watched(hook: Any, *, trace: Trace | None) -> Any:
    """No rule sees what a hook does to a gradient."""
    if trace is None:
        return hook
    place = places.here("register_hook")

    def watching(gradient: Tensor) -> Any:
        version = gradient is not None and torch_private.version(gradient)
        changed = hook(gradient)
        written = gradient is not None and torch_private.version(gradient) != version
        if written or (changed is not None and changed is not gradient):
            trace.scope.unproven = f"{place} changes a gradient"
        return changed

    return watching


def backward(
    follower: Follower,
    running: Callable[[bool], contextlib.AbstractContextManager[Any]],
    func: Any,
    args: Any,
    kwargs: dict[str, Any],
) -> Any:
    """Each scope holds the verdict on its loss while backward runs, for the model's outputs to ask.

    It runs inside `running(watched)`.
    """
    losses, start = tensors_in(args[:1]), places.here("backward")
    name = "gradient" if func is Tensor.backward else "grad_tensors"
    given = args[1] if len(args) > 1 else kwargs.get(name)
    seeds = list(given) if isinstance(given, (list, tuple)) else [given] * len(losses)
    outside: list[Tensor] = []
    with contextlib.ExitStack() as stack:
        scope = None
        for loss, seed in zip(losses, seeds, strict=False):
            with follower.calling("backward", ()), torch.no_grad():
                whole = loss if seed is None else (loss * seed).sum()
            if (trace := trace_of(whole)) is None:
                continue
            scope, leaves = trace.scope, learners.leaves_behind(loss)
            outside += leaves * (Past.RECORDS in trace.past)
            if scope.memory is not None:
                _judge(scope, loss, trace, note_of(whole), start)
                stack.callback(setattr, scope, "running", None)
        if scope is not None and len(losses) == 1 and given is None:
            with follower.standing(aside=True):
                if seed := _boost(scope, losses[0], leaves):
                    args, kwargs = args[:1], {**kwargs, name: seed[0]}
        with running(scope is not None and scope.recomputes):
            result = func(*args, **kwargs)
    if scope is not None:
        learners.note(outside, scope, start)
    return result


def _judge(scope: Scope, loss: Tensor, trace: Trace, note: Note | None, start: places.Place) -> None:
    with torch_private.without_dispatch_modes():
        scope.running = (scope.running or Verdict()).joined(verdict.on(loss, trace, start))
        scope.running = scope.running.joined(Verdict(unproven=by_place.unproven_behind(note, scope.rows)))
    scope.uses, scope.from_records = uses_behind(note), Past.RECORDS in trace.past


def _boost(scope: Scope, loss: Tensor, leaves: list[Tensor]) -> list[Tensor]:
    """The gradient to start from, if not 1.

    In 16 bits, a weight of 1 / rows rounds in another way for each number of rows, so one record would move
    all the others' gradients. The first backward pass settles it, as they all have one scale.
    """
    if scope.boosted is None:
        scope.boosted = 1.0
        if scope.boost and not leaves:
            rounded = torch.tensor(float(scope.boost), dtype=loss.dtype, device="cpu")
            scope.boosted = scope.boost * float(rounded / scope.boost)
        else:
            scope.boost = None
    return [torch.full_like(loss, scope.boost)] if scope.boost else []


def gradients(
    unwatched: Callable[[], contextlib.AbstractContextManager[Any]],
    func: Any,
    args: Any,
    kwargs: dict[str, Any],
) -> Any:
    """`torch.autograd.grad`. In a sum of per-record terms, each row's gradient is its record's."""
    outputs, inputs = tensors_in(args[:1]), tensors_in(args[1:2] or [kwargs.get("inputs")])
    trace = min(filter(None, map(trace_of, outputs)), key=lambda trace: trace.worst, default=None)
    with unwatched():
        found = func(*args, **kwargs)
        note = Note(parents=filter(None, map(note_of, outputs)))
        for source, gradient in zip(inputs, found, strict=False) if trace else ():
            if gradient is not None and trace is not None:
                set_trace(gradient, _of_gradient(trace, source))
                set_note(gradient, note)
    return found


def _of_gradient(loss: Trace, source: Tensor) -> Trace:
    scope = loss.scope
    if loss.worst >= TOTAL and (trace := trace_of(source)):
        return trace
    if loss.worst >= TOTAL and source.shape[:1] == (scope.rows,):
        return Trace(scope, own.along(range(scope.rows), source.shape, 0), past=loss.past)
    code = min(loss.worst, LOST) if scope.rows > 1 else 0
    return Trace(scope, own.everywhere(code, source.ndim), cause=loss.cause, past=loss.past)

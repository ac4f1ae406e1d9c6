"""A call of one of torch's functions on followed tensors, outside the model."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from dpgrad import torch_private
from dpgrad.flow import mean_losses, places, verdict, weights
from dpgrad.flow import owners as own
from dpgrad.flow.follower import Follower, tensors_in
from dpgrad.flow.owners import LOST, TOTAL
from dpgrad.flow.scope import Escape, Verdict
from dpgrad.flow.trace import Cause, Trace, set_trace, trace_of

_SIZES = {"shape", "size", "__len__", "numel", "nelement"}
_NUMBERS = {"item", "__int__", "__float__", "__index__"}
_ARRAYS = {"tolist", "numpy", "__array__", "__dlpack__"}
# The getters whose results hold the tensor's own values.
VIEWS = {"T", "mT", "H", "mH", "data", "real", "imag"}
_PASSIVE = {"grad", "dim", "is_floating_point", "__repr__", "__format__"}
_MOST_ESCAPES = 64


def followed(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`func(*args, **kwargs)`, with traces on what it makes or changes."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        getter, name = name == "__get__", getattr(func.__self__, "__name__", "")
        if not getter and name == "data":
            set_trace(args[0], trace_of(args[1]))
        if not getter or name not in VIEWS | _SIZES:
            return func(*args, **kwargs)
    # In backward, only what a checkpoint computes again belongs to the loss.
    if name in _PASSIVE or (
        torch_private.in_backward() and (name == "backward" or not torch.is_grad_enabled())
    ):
        return func(*args, **kwargs)
    if name == "register_hook":
        return func(args[0], _watched(*args[1:], *kwargs.values(), trace=trace_of(args[0])))
    if name == "backward":
        return _backward(func, args, kwargs)
    if name in _SIZES or name in _NUMBERS or name in _ARRAYS or name == "__bool__":
        result = func(*args, **kwargs)
        if args and (trace := trace_of(args[0])) is not None:
            _note_leaving(name, trace, result)
        return result
    _note_plain_tensors(name, tensors_in((*args, *kwargs.values())), kwargs)
    if func in mean_losses.FUNCTIONS and (loss := _mean_loss(func, args, kwargs)) is not None:
        return loss
    given = (*args, *kwargs.values())
    if name == "new_tensor" and isinstance(given[1], Tensor):  # It copies without an operator.
        set_trace(made := func(*args, **kwargs), trace_of(given[1]))
        return made
    with Follower(name, [value for value in given if type(value) in (int, float, Tensor)]):
        return func(*args, **kwargs)


def _note_leaving(name: str, trace: Trace, result: Any) -> None:
    scope, place = trace.scope, places.here(name)
    if name in _SIZES:
        scope.size_reads.add(place[1:])
    elif name == "__bool__":
        if not trace.is_clean:
            scope.branch(place, result)
    elif type(result) in (int, float) and trace.worst != LOST:
        if not trace.is_clean and len(scope.escapes) < _MOST_ESCAPES:
            from_ranks = trace.cause is not None and trace.cause.kind == "ranks"
            scope.escapes.append(Escape(result, place, from_ranks=from_ranks))
        elif scope.rows == 1 < scope.ranks and len(scope.own_figures) < _MOST_ESCAPES:
            scope.own_figures.append(Escape(result, place))
    else:
        scope.spilled = scope.spilled or place
        if name == "tolist" and trace.owners.ndim == 1 and all(type(item) is int for item in result):
            scope.escapes += [Escape(sum(result), place, "count")][: _MOST_ESCAPES - len(scope.escapes)]


def _watched(hook: Any, *, trace: Trace | None) -> Any:
    """No rule sees what a hook does to a gradient."""
    place = places.here("register_hook")

    def watching(gradient: Tensor) -> Any:
        changed = hook(gradient)
        if changed is not None and changed is not gradient and trace and trace.scope.running:
            trace.scope.running = trace.scope.running._replace(doubt=f"{place} changes a gradient")
        return changed

    return watching


def _note_plain_tensors(name: str, tensors: list[Tensor], kwargs: dict[str, Any]) -> None:
    """Once the records' values have left torch, a plain tensor in the loss may be any function of them.

    Class weights are suspect even after a count was read, because they are often made from the batch's.
    """
    live = next((trace for t in tensors if t.requires_grad and (trace := trace_of(t))), None)
    if live is None:
        return
    scope, left = live.scope, live.scope.spilled
    suspects = [tensor for tensor in tensors[name == "__setitem__" :] if tensor.ndim] if left else []
    counts = [
        escape.place for escape in scope.escapes if not escape.kind and float(escape.value).is_integer()
    ]
    if counts and not left:
        left, suspects = counts[0], tensors_in(kwargs.get(key) for key in ("weight", "pos_weight"))
    if any(trace_of(tensor) is None for tensor in suspects):
        scope.doubt = f"{places.here(name)} takes a plain tensor, after the records left torch in {left}"


def _mean_loss(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    arguments = mean_losses.arguments_of(func, args, kwargs)
    if arguments is None or not (torch.is_grad_enabled() and arguments["input"].requires_grad):
        return None
    cells = mean_losses.traced(arguments)
    if cells is None or (memory := cells.scope.memory) is None:
        return None
    scope, place = cells.scope, places.here(func.__name__)
    arrangement = mean_losses.arrangement_of(cells, mean_losses.targets_shape(arguments))
    if scope.rows > 1:  # In a microbatch of one, a loop over the records would look like the whole.
        memory.note(("partial", place), arrangement is None)
    if arrangement is None or memory.recall(("partial", place)):
        return None
    parts = [
        trace_of(arguments[key]) for key in ("input", "target", "weight") if arguments.get(key) is not None
    ]
    loss = mean_losses.per_record(func, arguments, scope.rows, arrangement, memory)
    worst = min((part for part in parts if part), key=lambda part: part.worst)
    if not worst.is_clean:
        code = LOST if worst.worst == LOST else own.COUPLED
        cause = worst.cause
        if cause is not None and worst.worst == TOTAL:
            cause = Cause(place, cause.place, cause.kind if cause.kind == "ranks" else "")
        set_trace(loss, Trace(scope, own.everywhere(code, 0), cause=cause))
    elif parts[0] is None or any(part.scope is not scope for part in parts if part):
        set_trace(loss, Trace(scope, own.everywhere(LOST, 0), cause=Cause(place)))
    else:
        terms = weights.pooled(weights.UNIT, place, mean=True)
        set_trace(loss, Trace(scope, own.everywhere(TOTAL if scope.rows > 1 else 0, 0), terms, Cause(place)))
    return loss


def _backward(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Each scope holds the verdict on its loss while backward runs, for the model's outputs to ask."""
    losses, start = tensors_in(args[:1]), places.here("backward")
    given = args[1] if len(args) > 1 else kwargs.get("gradient", kwargs.get("grad_tensors"))
    seeds = list(given) if isinstance(given, (list, tuple)) else [given] * len(losses)
    with contextlib.ExitStack() as stack:
        for loss, seed in zip(losses, seeds, strict=False):
            with Follower("backward"), torch.no_grad():
                trace = trace_of(loss if seed is None else (loss * seed).sum())
            if trace is not None and trace.scope.memory is not None:
                scope, found = trace.scope, verdict.on(loss, trace, start)
                earlier = scope.running or Verdict()
                scope.running = Verdict(earlier.refusal or found.refusal, earlier.doubt or found.doubt)
                stack.callback(setattr, scope, "running", None)
        return func(*args, **kwargs)

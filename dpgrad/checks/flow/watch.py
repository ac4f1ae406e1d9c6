"""Watches a thread's torch operations, from the time that it gets a batch until that is stepped on.

It is a pair of torch's modes, so the tensors stay plain and no way of wrapping them escapes it. A plain loop
has no block to put around its body. So the modes lie at the bottom of the thread's stacks, where no `with`
of the user's meets them, and are on exactly while something here wants them. The model itself, its backward
pass and the step run unwatched.
"""

import contextlib
import itertools
import re
import threading
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dpgrad import torch_private, trees
from dpgrad.checks.flow import calls, places
from dpgrad.checks.flow.follower import Follower, tensors_in
from dpgrad.checks.flow.scope import Scope
from dpgrad.checks.flow.trace import forget_constants, trace_of, traced_tensors

_BACKWARD = (Tensor.backward, torch.autograd.backward)
_OF_THE_HOOK = "ignore", re.compile(r"Using `torch.compile.* global hooks"), UserWarning, None, 0


class _Watch(threading.local):
    """Global, because torch's stacks of modes are: two runs in one thread share the watch."""

    def __init__(self) -> None:
        self.open: weakref.WeakSet[Scope] = weakref.WeakSet()  # Batches that are yet to be stepped on.
        self.loops: weakref.WeakSet[Any] = weakref.WeakSet()  # Loops whose body goes on after its step.
        self.pauses = 0
        self.busy = 0  # Meanwhile the stacks are not to be touched.
        self.follower, self.functions = Follower(), _Functions()
        self.undo: contextlib.ExitStack | None = None  # Set while the modes are on.
        self.in_backward = False
        self.has_leftovers = False  # Whether tensors with traces may have no tripwire yet.

    @property
    def wanted(self) -> bool:
        return any(True for _ in itertools.chain(self.open, self.loops))  # Its length counts the dying.

    def sync(self) -> None:
        on = not self.pauses and self.wanted
        self.follower.open, self.follower.loops = self.open, self.loops
        if on == (self.undo is not None) or self.busy:
            return
        self.busy += 1
        try:
            torch_private.put_modes(self.functions, self.follower, on=on)
            undo, self.undo = self.undo, contextlib.ExitStack() if on else None
            if undo is not None:
                undo.close()
            elif self.undo is not None and threading.current_thread() is threading.main_thread():
                self.undo.enter_context(_hooking_modules())
                # Compiled code would hide its operations from the modes. torch has one switch for all of it.
                self.undo.callback(torch_private.run_compiled_code_eagerly())
        finally:
            self.busy -= 1


class _Functions(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        return _called(func, args, kwargs or {})


_watch = _Watch()
# The tensors that are `_Unwatched`. Global, because any thread may be the first to use one.
_armed: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def _called(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Meanwhile torch has taken the function mode off its stack, and it will put it back."""
    watch = _watch
    if watch.undo is None or watch.pauses:  # It has come back with a state that autograd saved.
        return func(*args, **kwargs)
    watch.busy += 1
    try:
        if func is torch.autograd.grad:
            return calls.gradients(paused, func, args, kwargs)
        if func not in _BACKWARD:
            return calls.followed(watch.follower, func, args, kwargs)
        if watch.in_backward or torch_private.in_backward():
            with watch.functions if watch.in_backward else contextlib.nullcontext():
                return torch_private.body_of(func)(*args, **kwargs)
        watch.in_backward = True
        try:
            return calls.backward(watch.follower, _running_backward, func, args, kwargs)
        finally:
            watch.in_backward = False
    finally:
        watch.busy -= 1


def _running_backward(watched: bool) -> contextlib.AbstractContextManager[Any]:
    """What a checkpoint computes again must be computed as it was the first time."""
    return _watch.functions if watched else paused()


def called(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """For a tensor subclass, which has made other arguments of those that the watch saw."""
    return _called(func, args, kwargs)


def begin(scope: Scope, loop: object = None) -> None:
    """Watch until the scope ends, and after that for as long as `loop` runs on and uses the records."""
    if scope not in _watch.open:
        _watch.open.add(scope)
        weakref.finalize(scope, _settle).atexit = False
    if loop is not None:
        _watch.loops.add(loop)
    _watch.has_leftovers |= not scope.owned
    _disarm()
    _watch.sync()


def stay(loop: object) -> None:
    """Watch what `loop` does with the records after their step, until it `leave`s."""
    _watch.loops.add(loop)
    _watch.sync()


def end(scope: Scope) -> None:
    """It is stepped on, or refused. Older ones of its program have been passed over."""
    scope.done = True
    _watch.open -= {
        s for s in _watch.open if s.done or (s.program is scope.program and s.number < scope.number)
    }
    forget_constants()
    _settle()


def leave(loop: object) -> None:
    """The loop has ended. A batch on which the model ran waits for its step unwatched, if that comes."""
    _watch.loops.discard(loop)
    _watch.open -= {scope for scope in _watch.open if scope.memory is not None or scope.done}
    _settle()


@contextlib.contextmanager
def only(scope: Scope) -> Iterator[None]:
    """Watch this scope, while the others wait."""
    waiting, _watch.open = _watch.open, weakref.WeakSet([scope])
    _watch.sync()
    try:
        yield
    finally:
        scope.done, _watch.open = True, waiting
        _watch.sync()


def _settle() -> None:
    if _watch.wanted or _watch.busy:
        return
    _watch.sync()
    if _watch.has_leftovers:
        _watch.has_leftovers = False
        for tensor, trace in traced_tensors():
            if type(tensor) is Tensor and not (
                trace.scope.owned or (trace.scope.done and trace.scope.program.left)
            ):
                tensor.__class__ = _Unwatched
                _armed[id(tensor)] = tensor


class _Unwatched(Tensor):
    """What the records' tensors are while nothing watches. The first use of any makes all plain again."""

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        traces = [
            trace for tensor in tensors_in((*args, *(kwargs or {}).values())) if (trace := trace_of(tensor))
        ]
        _disarm(*tensors_in((*args, *(kwargs or {}).values())))
        for scope in {trace.scope for trace in traces}:
            if _watch.pauses:
                _watch.has_leftovers = True
            elif scope.done:
                scope.leave(places.here(getattr(func, "__name__", "")), {})
            elif not _watch.busy and not torch_private.in_backward():
                begin(scope)
        return func(*args, **(kwargs or {}))

    def __reduce_ex__(self, protocol: Any) -> Any:
        _disarm(self)
        return self.__reduce_ex__(protocol)


def _disarm(*given: Tensor) -> None:
    for tensor in [*given, *_armed.values()]:
        if type(tensor) is _Unwatched:
            tensor.__class__ = Tensor  # type: ignore[assignment]
    _armed.clear()


def pause() -> None:
    _watch.pauses += 1
    _watch.sync()


def resume(*, wholly: bool = False) -> None:
    """`wholly` where no pause can be running, though an interruption may have left one."""
    _watch.pauses = 0 if wholly else max(_watch.pauses - 1, 0)
    _watch.sync()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    if _watch.busy:  # Inside a call, which torch's function mode has left already.
        _watch.pauses += 1
        try:
            with torch_private.without_mode(_watch.follower):
                yield
        finally:
            _watch.pauses = max(_watch.pauses - 1, 0)
        return
    before = _watch.pauses
    pause()
    try:
        yield
    except (
        GeneratorExit
    ):  # An interruption left it open, and the garbage collector may come in another pause.
        before = _watch.pauses
    finally:
        _watch.pauses = before
        _watch.sync()


def current() -> Scope | None:
    """The batch that is being worked on."""
    return _watch.follower.scope


@contextlib.contextmanager
def _hooking_modules() -> Iterator[None]:
    """The hook is the whole process's, because nothing says beforehand which modules the loop will call.

    torch would warn the user of it. Only this filter goes again, as others may be added.
    """
    filters: Any = warnings.filters
    filters.insert(0, _OF_THE_HOOK)
    try:
        with nn.modules.module.register_module_forward_pre_hook(_before_module):
            yield
    finally:
        with contextlib.suppress(ValueError):
            filters.remove(_OF_THE_HOOK)


@torch.compiler.disable
def _before_module(module: nn.Module, args: Any) -> Any:
    if _watch.undo is None or _watch.busy:
        return None
    arguments = args, torch_private.keywords_of_running_call()
    with torch_private.without_torch_function():
        traces = [trace for tensor in trees.tensors(arguments) if (trace := trace_of(tensor))]
    if not traces and not _watch.open:  # The loop has turned to other work, such as evaluation.
        _watch.loops.clear()
        _settle()
    scope = max((t.scope for t in traces), key=lambda scope: scope.number, default=_watch.follower.scope)
    if scope is None:
        return None
    if (parts := scope.program.parts()) is not None and parts.include(scope, module, arguments):
        return parts.call(scope, module, arguments)
    if (finish := scope.program.shortcut(scope, module, arguments)) is not None:
        depth = _watch.pauses + 1

        def after(_: nn.Module, __: Any, output: Any) -> None:
            if _watch.pauses > depth:  # The checks call the model again, from inside this call.
                return
            handle.remove()
            try:
                finish(output)
            finally:
                resume()

        handle = module.register_forward_hook(torch.compiler.disable(after), always_call=True)
        pause()
    return None

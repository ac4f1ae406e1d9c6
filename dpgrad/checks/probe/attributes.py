"""Notices that a model may compute something else: a value has changed that its code can read."""

import dis
import functools
import operator
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from dpgrad import torch_private
from dpgrad.generators import generators_of
from dpgrad.grad_sample.plan import callable_among

_PLAIN = (bool, int, float, str, type(None), types.FunctionType, types.BuiltinFunctionType, functools.partial)
_UNWATCHED = ("training", "forward")  # The plans go by these already.
_LONGEST = 256


class Attributes:
    """The plain values as they are now, in the modules, in the objects that those hold, such as a config, and
    in the classes, globals and closures of their code. Each forward pass asks whether they `hold`.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._holders: list[Any] = []  # Each value's table,
        self._names: list[Any] = []  # and its name there.
        self._cells: list[types.CellType] = []
        self._seen: set[int] = set()
        self._tables = [vars(module) for module in modules]
        self._hooks = [
            table for module in callable_among(modules) for table in torch_private.forward_hooks(module)
        ]
        self.generators = generators_of(modules)
        for table in self._tables:
            self._watch(table, deep=True)
        for cls in dict.fromkeys(cls for kind in dict.fromkeys(map(type, modules)) for cls in kind.__mro__):
            if not cls.__module__.startswith(("torch.", "builtins")):
                self._watch(vars(cls), vars(cls), deep=True)
        self._values, self._sizes = self._read(), self._counted()
        self._lengths = list(map(len, self._tables))
        self.numbers = tuple(value for value in self._values if type(value) is float and value == value)

    @property
    def hold(self) -> bool:
        """A new attribute or hook is a change too. A tap is not."""
        try:
            if self._read() != self._values:
                return False
        except (LookupError, ValueError, RuntimeError):  # It is gone, or has become an array.
            return False
        if list(map(len, self._hooks)) != self._sizes[: len(self._hooks)]:
            return False
        if (lengths := list(map(len, self._tables))) != self._lengths and self._counted() == self._sizes:
            self._lengths = lengths
        return lengths == self._lengths

    def _read(self) -> list[Any]:
        return [
            *map(operator.getitem, self._holders, self._names),
            *(cell.cell_contents for cell in self._cells),
        ]

    def _counted(self) -> list[int]:
        return [*map(len, self._hooks), *[len(table) - ("forward" in table) for table in self._tables]]

    def _watch(self, table: Any, names: Iterable[Any] | None = None, *, deep: bool) -> None:
        if names is None:
            if id(table) in self._seen:
                return
            self._seen.add(id(table))
            names = range(len(table)) if isinstance(table, list) else table
        names = [name for name in names if not (isinstance(name, str) and name.startswith("_"))][:_LONGEST]
        plain = [name for name in names if type(table[name]) in _PLAIN and name not in _UNWATCHED]
        self._holders += [table] * len(plain)
        self._names += plain
        for name in names if deep else ():
            self._enter(table[name])

    def _enter(self, value: Any) -> None:
        if id(value) in self._seen or isinstance(value, (Tensor, nn.Module, types.ModuleType, type)):
            return
        if isinstance(value, types.FunctionType):
            self._seen.add(id(value))
            self._watch_code(value)
        elif isinstance(value, (dict, list)):
            self._watch(value, deep=False)
        elif type(getattr(value, "__dict__", None)) is dict and not callable(value):
            self._watch(vars(value), deep=False)

    def _watch_code(self, function: types.FunctionType) -> None:
        if (function.__module__ or "").startswith(
            ("torch.", "dpgrad.", "transformers.", "peft.", "lightning.")
        ):
            return
        names = [name for name in _globals_read_by(function.__code__) if name in function.__globals__]
        self._watch(function.__globals__, names, deep=True)
        for cell in function.__closure__ or ():
            if cell != types.CellType():  # An empty one has no contents to read.
                if type(cell.cell_contents) in _PLAIN:
                    self._cells.append(cell)
                self._enter(cell.cell_contents)


@functools.lru_cache(1024)
def _globals_read_by(code: types.CodeType) -> frozenset[str]:
    return frozenset(_global_names(code))


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _global_names(inner)

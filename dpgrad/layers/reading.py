"""What a layer's `forward` may read besides its input, found from the names in its code.

A formula that was confirmed holds only while all of that stays as it was.
"""

import contextlib
import inspect
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from dpgrad.layers.registry import MISSING, Setting

_OF_EVERY_MODULE = frozenset(dir(nn.Module())) - {"forward"}
_PLAIN = (bool, int, float, str, type(None))


class Reads(NamedTuple):
    settings: tuple[Setting, ...]
    opaque: bool  # Whether it reads an object whose changes cannot be watched, such as a config or a dict.
    needs_self: bool  # Whether it reaches its parameters through `super()`, a method or a property.


def reads_of(layer: nn.Module) -> Reads:
    settings, opaque, needs_self = [], False, False
    for module in layer.modules():
        methods, quoted = ["forward"], set()
        names = {name for name, value in vars(module).items() if _is_plain(value)}
        for method in methods:
            for code in _codes(type(module), method):
                quoted |= {text for text in code.co_consts if isinstance(text, str) and text.isidentifier()}
                names |= {*code.co_names, *quoted}
                indirect = method != "forward" and not {"weight", "bias"}.isdisjoint(code.co_names)
                needs_self |= module is layer and (indirect or "__class__" in code.co_freevars)
            methods += [n for n in names - _OF_EVERY_MODULE - {*methods} if any(_codes(type(module), n))]
        for name in names - _OF_EVERY_MODULE - {*methods}:
            value = getattr(module, name, MISSING)
            if _is_plain(value) or inspect.isroutine(value) or (value is MISSING and name in quoted):
                settings.append(Setting(module, name, value))
            else:
                opaque |= not (value is MISSING or isinstance(value, Tensor | nn.Module))
    return Reads(tuple(settings), opaque, needs_self)


def _is_plain(value: Any) -> bool:
    is_dtype = type(value).__name__ == "dtype"
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, _PLAIN) or is_dtype


def _codes(cls: type, name: str) -> Iterator[types.CodeType]:
    """Of each method or property of that name along the class's parents, and of the functions it names."""
    members = (vars(parent).get(name) for parent in cls.__mro__ if parent is not nn.Module)
    functions = [getattr(member, "fget", None) or getattr(member, "__func__", member) for member in members]
    for function in functions:
        if not isinstance(function, types.FunctionType):
            continue
        codes = [function.__code__]
        for code in codes:
            codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
        yield from codes
        named = [function.__globals__.get(name) for code in codes for name in code.co_names]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is empty.
                named.append(cell.cell_contents)
        for other in (other for other in named if isinstance(other, types.FunctionType)):
            functions += [other] * (other not in functions)

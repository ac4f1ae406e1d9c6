"""Where in the user's code an operation was asked for."""

import dis
import functools
import itertools
import linecache
import sys
from types import CodeType, FrameType
from typing import Any, NamedTuple

_LIBRARIES = ("dpgrad.", "torch.", "contextlib.")


class Place(NamedTuple):
    operation: str
    file: str
    line: int

    def __str__(self) -> str:
        if not self.file:
            return self.operation
        source = linecache.getline(self.file, self.line).strip()
        return f"`{self.operation}` at {self.file}:{self.line}" + (f" (`{source}`)" if source else "")


def users_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and f"{frame.f_globals.get('__name__')}.".startswith(_LIBRARIES):
        frame = frame.f_back
    return frame


def here(operation: str) -> Place:
    frame = users_frame()
    return Place(operation.strip("_"), frame.f_code.co_filename, frame.f_lineno)


def is_literal(number: Any, frame: FrameType) -> bool:
    """Whether the number stands in the source. Small integers are shared, so those go by their position."""
    if isinstance(number, float):
        return any(number is constant for constant in frame.f_code.co_consts)
    return _constants_before(frame.f_code).get(frame.f_lasti) is number


@functools.lru_cache(256)
def _constants_before(code: CodeType) -> dict[int, Any]:
    """By an instruction's offset, the constant that is its last operand."""
    steps = list(dis.get_instructions(code))
    return {
        step.offset: before.argval
        for before, step in itertools.pairwise(steps)
        if before.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and not step.is_jump_target
    }

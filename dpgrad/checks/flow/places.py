"""Where in the user's code an operation was asked for, and what that code says."""

import dis
import functools
import itertools
import linecache
import sys
from collections import Counter
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

_LIBRARIES = ("dpgrad.", "torch.", "contextlib.")
# Between a call and the mode that sees it.
_PLUMBING = ("dpgrad.checks.flow.", "torch.overrides.", "torch._tensor.", "torch._dynamo.", "torch._compile.")
_CALLERS_OF_LOSS = ("dpgrad.training.step.", "dpgrad.checks.dry_runs.")
# Their branches go by their settings, or serve their logs.
_FRAMEWORKS = (
    "lightning.",
    "pytorch_lightning.",
    "transformers.trainer",
    "trl.",
    "accelerate.",
    "torchmetrics.",
)
# The instructions that compute with their operands.
_TAKERS = ("CALL", "BINARY_", "COMPARE_OP", "STORE_SUBSCR", "STORE_SLICE")


class Place(NamedTuple):
    operation: str
    file: str
    line: int

    def __str__(self) -> str:
        if not self.file:
            return self.operation
        source = linecache.getline(self.file, self.line).strip()
        return f"`{self.operation}` at {self.file}:{self.line}" + (f" (`{source}`)" if source else "")


class Expression(NamedTuple):
    """One expression of the source. Without a line, `file` describes something else."""

    file: str
    line: int = 0
    span: Any = None

    def encloses(self, other: "Expression") -> bool:
        if self.file != other.file or None in (*(self.span or [None]), *(other.span or [None])):
            return False
        return bool(self.span[::2] <= other.span[::2] and other.span[1::2] <= self.span[1::2])

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.line).strip() if self.line else ""
        return self.file + f":{self.line}" * bool(self.line) + (f" (`{source}`)" if source else "")


def package_of(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}."


def _outside(frame: FrameType, packages: tuple[str, ...]) -> FrameType:
    while frame.f_back and package_of(frame).startswith(packages):
        frame = frame.f_back
    return frame


def calling_frame() -> FrameType:
    """That of the code which called torch's function, though it be torch's own."""
    return _outside(sys._getframe(1), _PLUMBING)


def users_frame(start: FrameType | None = None) -> FrameType:
    return _outside(start or sys._getframe(1), _LIBRARIES)


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        if not package_of(frame).startswith(_LIBRARIES):
            yield frame
        frame = frame.f_back


def in_checkpoint() -> bool:
    """Whether the running code is a function that backward will compute again."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and package_of(frame) != "torch.utils.checkpoint.":
        frame = frame.f_back
    return frame is not None


def lines_of_callers() -> tuple[tuple[str, int], ...]:
    return tuple((frame.f_code.co_filename, frame.f_lineno) for frame in stack(sys._getframe(1)))


def here(operation: str) -> Place:
    frame = users_frame()
    return Place(operation.strip("_"), frame.f_code.co_filename, frame.f_lineno)


def site_of(frame: FrameType) -> Expression:
    """By its columns, because Python 3.11 moves an instruction's offset as the code warms up."""
    return Expression(frame.f_code.co_filename, frame.f_lineno, _code(frame.f_code).spans[frame.f_lasti // 2])


class _Code(NamedTuple):
    spans: list[Any]
    numbers: frozenset[float]
    named: frozenset[float]  # Those that a variable is set to, once and for all.
    operands: dict[Any, set[float]]  # By the span of the innermost expression that takes them, or by line.
    comparisons: list[Expression]
    branches: list[tuple[int, int | None]]  # The offset and the line of each, but for an assertion's.
    catches: bool  # Whether it has an `except`.


@functools.lru_cache(1024)
def _code(code: CodeType) -> _Code:
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("TO_BOOL", "EXTENDED_ARG")]
    pairs, spans = list(itertools.pairwise(steps)), list(code.co_positions())
    sites = {step.offset: Expression(code.co_filename, 0, spans[step.offset // 2]) for step in steps}
    branches, comparisons = [], []
    for before, step in pairs:
        line = sites[step.offset].span[0]
        jumps = "_IF_" in step.opname and before.opname != "WITH_EXCEPT_START"
        if jumps and not _is_assertion(code, line or 0):
            branches.append((step.offset, line))
        if step.opname == "COMPARE_OP" and not _is_assertion(code, line or 0):
            comparisons.append(sites[step.offset])
    numbers = frozenset(number for constant in code.co_consts for number in _numbers_in(constant))
    stores = Counter(step.argval for step in steps if step.opname.startswith("STORE_"))
    named = frozenset(
        number
        for before, step in pairs
        if step.opname == "UNPACK_SEQUENCE" or (step.opname.startswith("STORE_") and stores[step.argval] == 1)
        if not step.is_jump_target
        for number in _loaded(before)
    )
    catches = any(
        step.opname == "CHECK_EXC_MATCH" or (before.opname, step.opname) == ("PUSH_EXC_INFO", "POP_TOP")
        for before, step in pairs
    )
    return _Code(spans, numbers, named, _operands(steps, sites), comparisons, branches, catches)


def _operands(steps: list[dis.Instruction], sites: dict[int, Expression]) -> dict[Any, set[float]]:
    takers = [sites[step.offset] for step in steps if step.opname.startswith(_TAKERS)]
    operands: dict[Any, set[float]] = {}
    for step in filter(_loaded, steps):
        site = sites[step.offset]
        around = (taker.span for taker in takers if taker.encloses(site))
        innermost = max(around, key=lambda s: (s[0], s[2], -s[1], -s[3]), default=site.span[0])
        operands.setdefault(innermost, set()).update(_loaded(step))
    return operands


def _loaded(step: dis.Instruction) -> list[float]:
    return _numbers_in(step.argval) if step.opname in ("LOAD_CONST", "LOAD_SMALL_INT") else []


def _numbers_in(constant: Any) -> list[float]:
    if type(constant) is slice:
        constant = constant.start, constant.stop, constant.step
    if type(constant) is tuple:
        return [number for part in constant for number in _numbers_in(part)]
    return [constant] if type(constant) in (bool, int, float) else []


def _is_assertion(code: CodeType, line: int) -> bool:
    return linecache.getline(code.co_filename, line).lstrip().startswith(("assert ", "assert("))


def only_asserts(frame: FrameType, origin: Any) -> bool:
    """Whether the running line is an assertion that no function in the loop can catch.

    `origin` has the lines that were running when the loop began.
    """
    if not _is_assertion(frame.f_code, frame.f_lineno):
        return False
    callers = set((origin or ())[1:])
    inside = itertools.takewhile(lambda f: (f.f_code.co_filename, f.f_lineno) not in callers, stack(frame))
    return not any(_code(each.f_code).catches and not is_framework(each) for each in inside)


def is_literal(number: float, frame: FrameType) -> bool:
    """Whether the number stands in the source of the running function."""
    return number in _code(frame.f_code).numbers


def is_named(number: float, frame: FrameType) -> bool:
    """Whether the running function sets a variable to it, and to nothing else."""
    return number in _code(frame.f_code).named


def is_operand(number: float, frame: FrameType) -> bool:
    """Whether it stands in the running expression, or is the very float that stands in its function."""
    operands = _code(frame.f_code).operands
    return any(number in operands.get(key, ()) for key in (site_of(frame).span, frame.f_lineno)) or (
        isinstance(number, float) and any(number is constant for constant in frame.f_code.co_consts)
    )


def is_constant(number: float, frame: FrameType) -> bool:
    """Whether this very object stands in the source of a running function. Small integers are shared."""
    return type(number) is float and any(number is own for f in stack(frame) for own in f.f_code.co_consts)


def decides(frame: FrameType) -> bool:
    """Whether the running line goes on to a branch."""
    return any(at > frame.f_lasti and line == frame.f_lineno for at, line in _code(frame.f_code).branches)


def is_compared(frame: FrameType) -> bool:
    """Whether the running expression is part of a comparison."""
    return any(comparison.encloses(site_of(frame)) for comparison in _code(frame.f_code).comparisons)


def is_framework(frame: FrameType) -> bool:
    return package_of(frame).startswith(_FRAMEWORKS)


def _own_branches(frame: FrameType) -> list[int]:
    return [] if is_framework(frame) else [at for at, _ in _code(frame.f_code).branches]


def may_branch(frame: FrameType) -> bool:
    """Whether a branch lies ahead in the function that a step has called, or in one that this has."""
    each: FrameType | None = frame
    while each is not None and not package_of(each).startswith(_CALLERS_OF_LOSS):
        if not package_of(each).startswith(_LIBRARIES) and any(
            at > each.f_lasti for at in _own_branches(each)
        ):
            return True
        each = each.f_back
    return False


Offsets = dict[tuple[int, CodeType], int]


def offsets(frame: FrameType) -> Offsets:
    """How far each running function of the user's has come."""
    return {(id(each), each.f_code): each.f_lasti for each in stack(frame)}


def has_branched(frame: FrameType, since: Offsets) -> bool:
    """Whether the user's code has passed a branch on its way from there to here."""
    for each in stack(frame):
        start = since.get((id(each), each.f_code))
        low, high = sorted((start or 0, each.f_lasti))
        if any(low < at < high for at in _own_branches(each)):
            return True
        if start is not None:
            return False
    return False

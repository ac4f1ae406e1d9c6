"""Tells whether a Python number, or a plain tensor, comes from a figure of the whole batch that left torch.

Only its value can show that, and a constant may equal such a figure by chance. So a match is proof only if
the value is an unlikely one, or if it held for another value before.
"""

import math
from fractions import Fraction
from typing import NamedTuple

from dpgrad.flow.places import Place
from dpgrad.flow.scope import Escape, Scope

_CLEARED = "cleared"


class Suspicion(NamedTuple):
    escape: Escape
    proved: bool


def behind(scope: Scope, number: float, use: Place, *, factor: bool) -> Suspicion | None:
    """The figure that the number may be. As a `factor`, it may also be its inverse, or one for each row."""
    found, memory = None, scope.memory
    for escape in scope.escapes:
        key = (escape.place, use)
        if not (candidates := _candidates(escape, scope.rows, factor=factor)):
            continue
        earlier = memory and memory.recall(key)
        tolerance = 1e-4 if float(escape.value).is_integer() else 1e-6
        if not any(math.isclose(number, candidate, rel_tol=tolerance) for candidate in candidates):
            if memory and not escape.kind:  # A size has several escapes from one place.
                memory.note(key, _CLEARED)
        elif earlier != _CLEARED and number not in (1, scope.rows, 1 / scope.rows):
            again = earlier is not None and earlier != number
            scope.late |= again
            if again or _is_unlikely(escape.value):
                return Suspicion(escape, True)
            found = Suspicion(escape, False)
            if memory:
                memory.note(key, number)
    return found


def _candidates(escape: Escape, rows: int, *, factor: bool) -> list[float]:
    value = escape.value
    if not math.isfinite(value) or value in (0, 1, rows):
        return []
    if not float(value).is_integer():
        return [value, 1 / value] if factor else [value]
    multiples = [value, value * rows if escape.kind == "padding" else value / rows]
    return [*multiples, *(1 / multiple for multiple in multiples)] if factor else []


def _is_unlikely(value: float) -> bool:
    """Whether nobody would choose it for a constant."""
    if float(value).is_integer():
        whole = abs(int(value))
        return whole > 16 and whole % 5 > 0 and whole % 8 > 0
    return not math.isclose(value, Fraction(value).limit_denominator(100), rel_tol=1e-6)


def varies(scope: Scope, value: float, key: object) -> Place | None:
    """Where a figure was read, if an argument since differs from the last batch's, and not by the rows.

    A record's own figure may come back as it is. Otherwise it may have been added to those of other ranks.
    """
    read = [escape.place for escape in (*scope.escapes, *scope.own_figures) if not escape.kind]
    own = [figure.value for figure in scope.own_figures]
    if scope.memory is None or not read or any(_is_or_inverts(value, figure) for figure in own):
        return None
    rows, earlier = scope.memory.recall(key) or (scope.rows, value)
    scope.memory.note(key, (scope.rows, value))
    steady = any(math.isclose(value, earlier * (scope.rows / rows) ** k, rel_tol=1e-5) for k in (0, 1, -1))
    return None if steady else read[0]


def _is_or_inverts(value: float, figure: float) -> bool:
    return math.isclose(value, figure, rel_tol=1e-5) or math.isclose(value * figure, 1, rel_tol=1e-5)

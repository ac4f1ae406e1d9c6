"""The library's one exception, the checks of settings, and telling a lack of memory from other failures."""

import contextlib
import math
import numbers
from collections.abc import Iterator


class PrivacyError(ValueError):
    """The guarantee cannot be kept. It is a `ValueError`, and is raised before any weight changes."""


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, torch raises a plain `RuntimeError`."""
    names = {kind.__name__ for kind in type(error).__mro__}
    return bool(names & {"MemoryError", "OutOfMemoryError"}) or "DefaultCPUAllocator" in str(error)


def raise_if_out_of_memory(error: BaseException) -> None:
    """A trial that the model cannot take shows something. One that had no room to run shows nothing."""
    if is_out_of_memory(error):
        raise error


@contextlib.contextmanager
def may_fail() -> Iterator[None]:
    """Suppress any exception, but for running out of memory."""
    try:
        yield
    except Exception as error:
        raise_if_out_of_memory(error)


def require_number(name: str, value: object, *, zero: bool = False, at_most: float = math.inf) -> float:
    """Return `value` as a float if it is finite, above 0 (or 0, with `zero`) and at most `at_most`."""
    number = math.nan
    if not isinstance(value, (bool, str, bytes)) and hasattr(value, "__float__"):
        number = float(value)
    if not (math.isfinite(number) and (number > 0 or (zero and number == 0)) and number <= at_most):
        low = "0 or more" if zero else "above 0"
        high = "" if math.isinf(at_most) else f" and at most {at_most:g}"
        raise ValueError(f"{name} must be a finite number, {low}{high}, but is {value!r}.")
    return number


def require_count(name: str, value: object, *, least: int = 1) -> int:
    """Return `value` as an int if it is a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number, {least} or more, but is {value!r}.")
    return int(value)


def require_bands(name: str, value: object) -> int | str:
    if value == "auto":
        return "auto"
    try:
        return require_count(name, value)
    except ValueError:
        raise ValueError(f'{name} must be a whole number, 1 or more, or "auto", but is {value!r}.') from None


def require_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, but is {value!r}.")

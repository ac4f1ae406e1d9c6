"""The library's one exception, and the checks of numeric settings."""

import math
import numbers


class PrivacyError(ValueError):
    """The guarantee cannot be kept. It is a `ValueError`, and is raised before any weight changes."""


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

"""What was spent: runs of `(noise_multiplier, sample_rate, steps)`, and the checks of their values.

A search's entry is `(0, trials, 1)`: the other steps may be the best of about so many tries. Its rate above 1
tells it from a step. An accountant that knows no searches reads a step without noise, and so errs safely.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from dpgrad.errors import require_count, require_number

HistoryEntry = tuple[float, float, int]

MOST_STEPS = 10**15
DEFAULT_TRIALS = 5
_FEWEST_TRIALS, _MOST_TRIALS = 3, 10_000


def require_delta(name: str, value: object) -> float:
    try:
        delta = require_number(name, value)
    except ValueError:
        delta = math.inf
    if delta >= 1:
        raise ValueError(f"{name} must be a number above 0 and below 1, such as 1e-5, but is {value!r}.")
    return delta


def checked_run(noise_multiplier: object, sample_rate: object, steps: object) -> HistoryEntry:
    count = require_count("steps", steps, least=0)
    if count > MOST_STEPS:
        raise ValueError(f"steps must be at most {MOST_STEPS:.0e}. Plan a shorter run.")
    return (
        require_number("noise_multiplier", noise_multiplier, zero=True),
        require_number("sample_rate", sample_rate, at_most=1),
        count,
    )


def search_entry(name: str, trials: object) -> HistoryEntry:
    mean = require_number(name, trials, at_most=_MOST_TRIALS)
    if mean < _FEWEST_TRIALS:
        raise ValueError(f"{name} must be {_FEWEST_TRIALS} or more, but is {trials!r}.")
    return 0.0, mean, 1


def is_search(run: Sequence[float]) -> bool:
    return run[0] == 0 and run[1] >= _FEWEST_TRIALS


def searches_in(history: Iterable[HistoryEntry]) -> list[HistoryEntry]:
    return [run for run in history if is_search(run)]


def append(history: list[HistoryEntry], run: HistoryEntry) -> None:
    """Add `run`, as part of the last one if it has the same setting."""
    if history and tuple(history[-1][:2]) == run[:2]:
        history[-1] = (run[0], run[1], history[-1][2] + run[2])
    elif run[2]:
        history.append(run)


def checked(history: Any) -> list[HistoryEntry]:
    """A new list of plain, valid runs."""
    shape = "(noise_multiplier, sample_rate, steps)"
    if isinstance(history, (str, bytes, Mapping)) or not isinstance(history, Iterable):
        raise ValueError(f"A history must be a list of {shape}, but is of type {type(history).__name__}.")
    runs: list[HistoryEntry] = []
    for position, entry in enumerate(history):
        try:
            sigma, rate, steps = entry
            if sigma == 0 and require_number("sample_rate", rate) >= _FEWEST_TRIALS:
                append(runs, (*search_entry("trials", rate)[:2], checked_run(0, 1, steps)[2]))
            else:
                append(runs, checked_run(sigma, rate, steps))
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"Entry {position} of the history is not a valid {shape}: {error}") from None
    return runs


def steps_per_epoch(sample_rate: float) -> int:
    return math.ceil(round(min(1 / require_number("sample_rate", sample_rate, at_most=1), 1e300), 9))


def planned_steps(epoch: int, steps: int | None, epochs: float | None) -> int:
    """`steps`, or those of `epochs` if one has `epoch` steps. A part of a step counts as one."""
    if (steps is None) == (epochs is None):
        raise ValueError("Give exactly one of steps and epochs.")
    if steps is None:
        steps = math.ceil(round(min(require_number("epochs", epochs) * epoch, 2 * MOST_STEPS), 9)) or 1
    return checked_run(0, 1, require_count("steps", steps))[2]


def grouped(history: Sequence[HistoryEntry], most: int = 2048) -> list[HistoryEntry]:
    """One run for each setting, since order does not matter to the guarantee.

    Beyond `most` settings, noise is rounded down and rates up until few enough remain. That can only
    overstate what was spent.
    """
    counts: Counter[tuple[float, float]] = Counter()
    for sigma, rate, steps in history:
        counts[sigma, rate] += steps
    for bits in range(18, 0, -1):
        if len(counts) <= most:
            break
        finer, counts = counts, Counter()
        round_rates = len({rate for _, rate in finer}) ** 2 > most
        for (sigma, rate), steps in finer.items():
            higher = min(_rounded(rate, bits, math.ceil), 1.0) if round_rates and rate < 1 else rate
            counts[_rounded(sigma, bits, math.floor), higher] += steps
    return [(sigma, rate, steps) for (sigma, rate), steps in sorted(counts.items())]


def _rounded(value: float, bits: int, direction: Callable[[float], int]) -> float:
    mantissa, exponent = math.frexp(value)
    return math.ldexp(direction(math.ldexp(mantissa, bits)), exponent - bits)


class _Unset(float):
    """The default of an argument. Unlike the same number from the user, it gives way to the data's size."""


UNSET_DELTA: float = _Unset(1e-5)
EVALUATION = "evaluation "  # How the name of a run begins that is one evaluation, and no training.
SEARCH = "search "  # The same for a search's entry, and for the steps that its winner left unused.


def default_delta(units: int | None, given: float = UNSET_DELTA) -> float:
    """Well below 1/N, at which publishing one unit whole would pass."""
    return min(1e-5, 0.1 / (units or 1)) if isinstance(given, _Unset) else given


def without(history: Sequence[HistoryEntry], others: Iterable[Sequence[HistoryEntry]]) -> list[HistoryEntry]:
    """The steps of `history` that are not also those of the `others`."""
    left, kept = Counter[tuple[float, float]](), list[HistoryEntry]()
    for sigma, rate, count in itertools.chain(*others):
        left[sigma, rate] += count
    for sigma, rate, count in history:
        left[sigma, rate] -= (taken := min(count, left[sigma, rate]))
        if count > taken:
            append(kept, (sigma, rate, count - taken))
    return kept


def of_training(
    history: Sequence[HistoryEntry], runs: Mapping[str, Sequence[HistoryEntry]]
) -> list[HistoryEntry]:
    others = [steps for name, steps in runs.items() if name.startswith((EVALUATION, SEARCH))]
    return [run for run in (without(history, others) if others else history) if not is_search(run)]

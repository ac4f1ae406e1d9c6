"""The least noise that keeps a planned run within its budget."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from dpgrad.accounting.base import supposing
from dpgrad.accounting.history import (
    HistoryEntry,
    checked,
    planned_steps,
    require_delta,
    searches_in,
    steps_per_epoch,
)
from dpgrad.accounting.registry import create_accountant
from dpgrad.errors import require_number

_LEAST_NOISE, _MOST_NOISE = 1e-3, 1e9


def get_noise_multiplier(
    *,
    target_epsilon: float,
    target_delta: float,
    sample_rate: float,
    epochs: float | None = None,
    steps: int | None = None,
    accountant: str = "pld",
    history: Sequence[HistoryEntry] = (),
    epsilon_tolerance: float | None = None,
    **options: Any,
) -> float:
    """The noise multiplier with which a planned run spends between 99.5% and 100% of a budget.

    A target that is spent already, that no noise reaches, or that needs practically no noise raises
    `ValueError`.

    Args:
        target_epsilon: The budget, for `history` and the planned steps together.
        target_delta: The budget's delta.
        sample_rate: The chance of each record to be in a step.
        epochs: The run's length, at `ceil(1 / sample_rate)` steps each. Give this or `steps`.
        steps: The run's length, in updates.
        accountant: The name of the accountant to go by.
        history: What is spent already, as in an accountant's `history`.
        epsilon_tolerance: Narrows how much of the budget may be left unused.
        **options: Passed to the accountant's `get_epsilon`, which refuses any that it does not know.

    Example:
        >>> import dpgrad
        >>> budget = {"target_epsilon": 3, "target_delta": 1e-5}
        >>> round(dpgrad.get_noise_multiplier(**budget, sample_rate=256 / 60000, epochs=60), 3)
        0.969
    """
    target = require_number("target_epsilon", target_epsilon)
    delta = require_delta("target_delta", target_delta)
    count = planned_steps(steps_per_epoch(sample_rate), steps, epochs)
    before, meter = checked(history), create_accountant(accountant)
    # Leave less unused than one more step would cost, so that a budget ends where the plan does.
    unused = min(max(0.02 / (count + sum(run[2] for run in before)), 2e-7), 1e-4)
    if epsilon_tolerance is not None:
        unused = min(unused, require_number("epsilon_tolerance", epsilon_tolerance) / target)
    if before and (already := supposing(meter, before).get_epsilon(delta, **options)) >= target:
        raise ValueError(
            f"Epsilon {already:.4g} is spent already at delta {delta:g}, which leaves nothing of "
            f"target_epsilon {target:g}. Raise target_epsilon."
        )

    def spent(sigma: float) -> float:
        return supposing(meter, [*before, (sigma, sample_rate, count)]).get_epsilon(delta, **options)

    return _search(spent, target, unused, _first_guess(target, delta, float(sample_rate), count))


def _first_guess(epsilon: float, delta: float, rate: float, steps: int) -> float:
    """From the central limit of the composition (Bu et al. 2020). It only starts the search."""
    z = math.sqrt(2 * math.log(1 - math.log(delta)) - 1.2 * math.log(delta))
    mu = 2 * epsilon / (z + math.sqrt(z * z + 2 * min(epsilon, 1e300)))
    ratio = min(max(mu / (rate * math.sqrt(steps)), 1 / _MOST_NOISE), 1e3)
    return 1 / math.sqrt(math.log1p(ratio**2))


def _search(spent: Callable[[float], float], target: float, unused: float, start: float) -> float:
    """Secants on log epsilon against log sigma, kept inside a bracket. Returns only a value it has tried."""
    low, high = -math.inf, math.inf  # Logs of noise that overspends, and of noise that does not.
    aim, floor, ceiling = (
        math.log(target) + math.log1p(-unused / 2),
        *map(math.log, (_LEAST_NOISE, _MOST_NOISE)),
    )
    x, last, stalled = math.log(start), None, 0
    while True:
        x = min(max(x, floor), ceiling)
        epsilon = spent(math.exp(x))
        if epsilon <= target:
            high = x
            if epsilon >= target * (1 - unused):
                return math.exp(x)
            if x == floor:
                raise ValueError(
                    f"Even a noise multiplier of {_LEAST_NOISE:g} meets this target, so it protects no "
                    "record that is drawn. Lower target_epsilon, or bring target_delta well below the "
                    "chance that a record is drawn at all."
                )
        elif x == ceiling:
            raise ValueError(
                f"No noise multiplier up to {_MOST_NOISE:g} reaches epsilon {target:g} with this "
                "accountant. Raise target_epsilon or target_delta, or plan fewer steps."
            )
        else:
            low = x
        if high - low < max(unused / 100, 1e-13):  # Epsilon jumps over the target here.
            return math.exp(high)
        guess = math.nan
        if 0 < epsilon < math.inf:
            miss = math.log(epsilon) - aim
            slope = -2.0 if last is None or x == last[0] else (miss - last[1]) / (x - last[0])
            stalled = stalled + 1 if last is not None and abs(miss) > abs(last[1]) / 2 else 0
            guess, last = x - min(max(miss / slope, -2), 2) if slope < 0 else math.nan, (x, miss)
        if low < guess < high and stalled < 2:
            x = guess
        else:
            x = low + 1 if high == math.inf else high - 1 if low == -math.inf else (low + high) / 2


def evaluation_noise(
    epsilon: float, delta: float, count: int, accountant: str = "pld", history: Sequence[HistoryEntry] = ()
) -> float:
    """For each of a run's planned evaluations. By themselves they would spend a quarter of `epsilon`.

    That includes what any search in `history` adds to them.
    """
    return get_noise_multiplier(
        target_epsilon=require_number("target_epsilon", epsilon) / 4,
        target_delta=delta,
        sample_rate=1.0,
        steps=count,
        accountant=accountant,
        history=searches_in(history),
    )

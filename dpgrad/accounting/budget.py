"""Whether the next step still fits a budget, answered without accounting at every step."""

import bisect
import functools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from dpgrad.accounting.base import IAccountant, supposing
from dpgrad.accounting.history import HistoryEntry, checked_run, grouped, require_delta, without
from dpgrad.errors import require_number

_FIRST_REACH = 1024
_MOST_SCHEDULED_REACH = 2048
_SKETCH_SETTINGS = 32


@dataclass
class _Allowance:
    """After `history`, `steps` more fit, if none has less noise than `sigma` or a rate above `rate`."""

    kind: type[IAccountant]
    history: list[HistoryEntry]
    sigma: float
    rate: float
    steps: int

    def covers(self, accountant: IAccountant, step: HistoryEntry) -> bool:
        """The steps since the last call join `history`, so that each is looked at once."""
        known, now = self.history, accountant.history
        last = max(len(known) - 1, 0)
        tail = [(sigma, rate, steps) for sigma, rate, steps in now[last:]]
        since, grown = without(tail, [known[last:]]), not without(known[last:], [tail])
        known[last:] = tail
        # Lists of the same objects compare by their addresses, in about a nanosecond each.
        intact = type(accountant) is self.kind and grown and known == now
        self.steps = self.steps - sum(run[2] for run in since) if intact and self._bounds(since) else 0
        return self.steps > 0 and self._bounds([step])

    def _bounds(self, runs: list[HistoryEntry]) -> bool:
        return all(sigma >= self.sigma and rate <= self.rate for sigma, rate, _ in runs)


class Budget:
    """A limit of `epsilon` at `delta`.

    It asks the accountant about many steps at once, and remembers the answer. A step is refused only when
    the accountant's own `get_epsilon` for exactly that step is above the limit.
    """

    def __init__(self, epsilon: float, delta: float) -> None:
        self._epsilon, self._delta = require_number("epsilon", epsilon), require_delta("delta", delta)
        self._allowance: _Allowance | None = None
        self._reach = _FIRST_REACH

    @property
    def epsilon(self) -> float:
        return self._epsilon

    @property
    def delta(self) -> float:
        return self._delta

    def __repr__(self) -> str:
        return f"Budget(epsilon={self.epsilon!r}, delta={self.delta!r})"

    def allows(self, accountant: IAccountant, noise_multiplier: float, sample_rate: float) -> bool:
        """Whether one more such step keeps `accountant` within the budget. It records nothing."""
        step = checked_run(noise_multiplier, sample_rate, 1)
        if self._allowance is not None and self._allowance.covers(accountant, step):
            return True
        # Entries that were set as lists become tuples, so that they compare equal and cannot be edited.
        history = [(sigma, rate, steps) for sigma, rate, steps in accountant.history]
        accountant.history[:] = history

        def spent(runs: list[HistoryEntry], reach: int) -> float:
            return supposing(accountant, [*runs, _foreseen(history, step, reach)]).get_epsilon(self.delta)

        self._reach = _foreseen(history, step, self._reach)[2]
        if len({run[:2] for run in history}) > 2 * _SKETCH_SETTINGS:
            reach = self._under_a_schedule(spent, history)
        else:
            reach = self._tried(lambda reach: spent(history, reach) <= self.epsilon, 1)
        ahead = _foreseen(history, step, reach) if reach else None
        self._allowance = ahead and _Allowance(type(accountant), history, *ahead)
        return ahead is not None

    def _tried(self, fits: Callable[[int], bool], least: int) -> int:
        """A number of steps that fit, or 0 if none was found down to about `least`."""
        reach, growth = self._reach, 4
        while not fits(reach):
            if reach <= least:
                return 0
            reach, growth = max(reach // 4, 1), 1
        self._reach = min(reach * growth, 10**9)
        return reach

    def _under_a_schedule(
        self, spent: Callable[[list[HistoryEntry], int], float], history: list[HistoryEntry]
    ) -> int:
        """Accounting costs as much as the history has settings, so the whole of it is asked about last.

        A rounded history settles all but the last percents of the budget. An estimate then finds its end.
        """
        rounded, most = grouped(history, _SKETCH_SETTINGS), sum(run[2] for run in history) // 8 + 2
        if reach := self._tried(lambda reach: spent(rounded, reach) <= 0.99 * self.epsilon, most // 2):
            return reach
        estimate, limit = functools.partial(spent, _averaged(grouped(history))), self.epsilon
        while most > 1:
            reach = max(bisect.bisect(range(1, most), limit, key=estimate), 1)
            if (exact := spent(history, reach)) <= self.epsilon:
                return reach
            most, limit = reach, self.epsilon * estimate(reach) / exact
        return 0


def _averaged(history: list[HistoryEntry]) -> list[HistoryEntry]:
    """Settings within a percent or so, as their mean. That is close to what was spent, and no bound on it."""
    alike = defaultdict[tuple[int, ...], list[HistoryEntry]](list)
    for run in history:
        alike[tuple(round(64 * math.log(value + 1e-300)) for value in run[:2])].append(run)
    sums = ((runs, sum(run[2] for run in runs)) for runs in alike.values())
    return [
        (sum(s * n for s, _, n in runs) / steps, min(sum(q * n for _, q, n in runs) / steps, 1), steps)
        for runs, steps in sums
        if steps
    ]


def _foreseen(history: list[HistoryEntry], step: HistoryEntry, reach: int) -> HistoryEntry:
    """A run that probably spends as much as any of the next `reach` steps. A wrong guess only costs time."""
    sigma, rate, _ = step
    if reach == 1 or not history or history[-1][:2] == (sigma, rate):
        return sigma, rate, reach
    reach = min(reach, _MOST_SCHEDULED_REACH)
    recent: list[HistoryEntry] = []
    span = 0
    for run in reversed(history):
        if span >= reach or (recent and run[2] > reach):
            break
        recent.append(run)
        span += run[2]
    if len(recent) == 1 and span > 1:  # One change, not a schedule.
        return sigma, rate, reach
    # Go on at the recent pace, and a little faster.
    pace = 1.25 * reach / span
    fall = min(sigma / recent[-1][0], 1) ** pace if recent[-1][0] else 1
    rise = 1 / max(min(recent[-1][1] / rate, 1) ** pace, 0.5)
    lowest = min(sigma * max(fall, 0.5), *(run[0] for run in recent))
    return lowest, min(max(rate * rise, *(run[1] for run in recent)), 1.0), reach

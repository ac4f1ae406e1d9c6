"""Whether the next step still fits a budget, answered without accounting at every step."""

from dataclasses import dataclass

from dpgrad.accounting.base import IAccountant, supposing
from dpgrad.accounting.history import HistoryEntry, checked_run, grouped, require_delta
from dpgrad.errors import require_number

_FIRST_REACH = 1024
_MOST_SCHEDULED_REACH = 2048
_SKETCH_SETTINGS = 32


@dataclass(frozen=True)
class _Allowance:
    """After `history`, `steps` more fit, if none has less noise than `sigma` or a rate above `rate`."""

    kind: type[IAccountant]
    history: list[HistoryEntry]
    sigma: float
    rate: float
    steps: int

    def covers(self, accountant: IAccountant, step: HistoryEntry) -> bool:
        known, now = self.history, accountant.history
        last = max(len(known) - 1, 0)
        if type(accountant) is not self.kind or len(now) < len(known) or now[:last] != known[:last]:
            return False
        since = [*now[len(known) :], step]
        if known and now[last] != known[last]:
            sigma, rate, steps = now[last]
            if (sigma, rate) != known[last][:2] or steps < known[last][2]:
                return False
            since.append((sigma, rate, steps - known[last][2]))
        sigmas, rates, counts = zip(*since, strict=True)
        return min(sigmas) >= self.sigma and max(rates) <= self.rate and sum(counts) <= self.steps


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
        growth = 4
        while True:
            ahead = _foreseen(history, step, self._reach)
            if self._fits(accountant, history, ahead):
                self._allowance = _Allowance(type(accountant), history, *ahead)
                self._reach = min(ahead[2] * growth, 10**9)
                return True
            if ahead == step:
                return False
            self._reach, growth = max(ahead[2] // 4, 1), 1

    def _fits(self, accountant: IAccountant, history: list[HistoryEntry], ahead: HistoryEntry) -> bool:
        if len(history) > 2 * _SKETCH_SETTINGS and ahead[2] > 1:
            # A rounded history costs little, and settles all but the last few percent of the budget.
            sketch = supposing(accountant, [*grouped(history, _SKETCH_SETTINGS), ahead])
            epsilon = sketch.get_epsilon(self.delta)
            if epsilon <= 0.99 * self.epsilon:
                return True
            if ahead[2] > len(history) // 16:  # Trying a shorter reach is cheaper than being sure.
                return False
        return supposing(accountant, [*history, ahead]).get_epsilon(self.delta) <= self.epsilon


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

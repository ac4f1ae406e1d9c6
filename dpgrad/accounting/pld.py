"""Privacy loss distribution accounting: chooses the grid and the tilt, and takes the worse direction.

Every choice here affects only how tight and how fast the answer is. `losses` and `composition` give an
upper bound on any grid and at any tilt.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from dpgrad.accounting import gaussian, losses
from dpgrad.accounting.composition import Curve, Sum
from dpgrad.accounting.groups import Group
from dpgrad.accounting.history import HistoryEntry, grouped
from dpgrad.accounting.losses import Floats

_REMOVING, _ADDING = 0, 1
_CUT = 1e-6  # The share of delta that is given up to cutting the steps' tails.
_SLACK = 1e-4  # The share of delta that numerical error may take before another tilt is tried.
_LEAST_DELTA = 1e-250
_COARSEST = 256.0
_GROUP_SETTINGS = 256  # A group's losses take longer to lay out, so a schedule is rounded further.
_LOWEST_LOSS = -400.0  # Below it, masses underflow. One step then leaves no privacy anyway.
_LEAST_NOISE = 1e-4  # With less, only the Rényi bound is used.


def epsilon(runs: Sequence[HistoryEntry], delta: float, ceiling: float) -> float:
    """An upper bound on epsilon. `ceiling` is a known one, which is returned if this does no better."""
    if ceiling == 0 or _variation(runs) <= delta:
        return 0.0
    if delta < _LEAST_DELTA or not _tractable(runs):
        return ceiling
    mu, sampled = _split(runs)
    if not sampled:
        return min(gaussian.epsilon(mu, delta, ceiling), ceiling)
    return _worse_direction(_Grid(runs, delta), delta, ceiling)


def group_epsilon(runs: Sequence[HistoryEntry], delta: float, size: int) -> float:
    """An upper bound on epsilon for adding or removing `size` units at once."""
    if not runs or _variation([(sigma / size, min(rate * size, 1), n) for sigma, rate, n in runs]) <= delta:
        return 0.0
    if not all(sigma for sigma, _, _ in runs):
        return math.inf
    # At worst, the whole group is in every step.
    mu = size * math.sqrt(sum(steps / sigma / sigma for sigma, _, steps in runs))
    ceiling = mu * (mu / 2 + math.sqrt(-2 * math.log(delta)))
    if delta < _LEAST_DELTA or not _tractable(runs):
        return ceiling
    ceiling = gaussian.epsilon(mu, delta, ceiling)
    if all(rate == 1 for _, rate, _ in runs):
        return ceiling
    grid = _Grid(grouped(runs, _GROUP_SETTINGS), delta, Group(size))
    return _worse_direction(grid, delta, ceiling) if grid.lowest > _LOWEST_LOSS else ceiling


def _worse_direction(grid: "_Grid", delta: float, ceiling: float) -> float:
    worst = 0.0
    for direction in (_REMOVING, _ADDING):
        best = min(ceiling, max(grid.chernoff(direction, delta), 0.0))
        aim, tilt = best, None
        for attempt in range(4):
            if best <= worst or (curve := grid.curve(direction, aim, delta, attempt, tried=tilt)) is None:
                break
            tilt = curve.tilt
            best = min(best, curve.epsilon(delta))
            if curve.slack(best) <= _SLACK * delta:
                break
            # The answer lies lower than was thought, by about as much as the slack hides.
            aim = min(best, curve.epsilon(min(delta + curve.slack(best), max(delta, 0.5))))
        worst = max(worst, best)
    return worst


def delta(runs: Sequence[HistoryEntry], epsilon: float, ceiling: float) -> float:
    """An upper bound on delta. `ceiling` is a known one, which is returned if this does no better."""
    ceiling = min(ceiling, _variation(runs))
    if ceiling < _LEAST_DELTA or not _tractable(runs):
        return ceiling
    mu, sampled = _split(runs)
    if not sampled:
        return min(gaussian.delta(mu, epsilon), ceiling)
    for attempt in range(6):
        aim = max(ceiling / 100, _LEAST_DELTA)
        grid = _Grid(runs, aim)
        curves = (grid.curve(direction, epsilon, aim, attempt) for direction in (_REMOVING, _ADDING))
        ceiling = min(ceiling, max(curve.delta(epsilon) if curve else 1.0 for curve in curves))
        if ceiling >= aim / 10:
            break
    return ceiling


def profile(runs: Sequence[HistoryEntry], epsilons: Floats) -> Floats:
    """Upper bounds on delta at many epsilons from one composition. It is untilted, so tiny ones are loose."""
    bounds: list[Callable[[float], float]] = [lambda _: 1.0]
    if _tractable(runs):
        mu, sampled = _split(runs)
        if sampled:
            grid = _Grid(runs, 1e-12 / _CUT)
            curves = [grid.curve(direction, 0.0, 1.0, 0) for direction in (_REMOVING, _ADDING)]
            bounds = [curve.delta if curve else bounds[0] for curve in curves]
        else:
            bounds = [lambda epsilon: gaussian.delta(mu, epsilon)]
    deltas = np.array([max(bound(epsilon) for bound in bounds) for epsilon in epsilons.tolist()])
    return deltas.clip(max=_variation(runs))


def _variation(runs: Sequence[HistoryEntry]) -> float:
    """A bound on delta at epsilon 0: the chance that any step tells the two data sets apart."""
    chances = [(rate * (math.erf(8**-0.5 / sigma) if sigma else 1), steps) for sigma, rate, steps in runs]
    if any(chance >= 1 for chance, _ in chances):
        return 1.0
    return min(-math.expm1(sum(steps * math.log1p(-chance) for chance, steps in chances)) * (1 + 1e-12), 1.0)


def _tractable(runs: Sequence[HistoryEntry]) -> bool:
    """A search's entry is not, so its history gets the Rényi bound."""
    return all(sigma >= _LEAST_NOISE for sigma, _, _ in runs)


def _split(runs: Sequence[HistoryEntry]) -> tuple[float, list[HistoryEntry]]:
    """The one Gaussian that all steps at rate 1 make, and the other runs, kept where floats are safe."""
    safe = [(min(sigma, 1e12), max(rate, 1e-100), steps) for sigma, rate, steps in runs]
    mu = math.sqrt(sum(steps / sigma**2 for sigma, rate, steps in safe if rate == 1))
    return mu, [run for run in safe if run[1] < 1]


class _Grid:
    """The history's losses in both directions, on a grid that is as fine as is useful and affordable.

    Spacings are powers of two, and grow with the loss. So grids nest, and a change of grid moves epsilon
    in the direction in which the change of setting that caused it does.
    """

    def __init__(self, runs: Sequence[HistoryEntry], delta: float, group: Group | None = None) -> None:
        mu, sampled = _split(runs)
        self._losses = group or losses
        self._runs = [*([(1 / mu, 1.0, 1)] if mu else []), *sampled]
        steps = sum(run[2] for run in self._runs)
        self._round_off = 2e-14 * math.sqrt(steps)
        self._bounds = [self._losses.span(sigma, rate, _CUT * delta / steps) for sigma, rate, _ in self._runs]
        self.lowest = min(low for low, _ in self._bounds)
        self._bits = 9 if len(self._runs) <= 64 else 7
        self._most_points = min(1 << 21, (1 << 28) // len(self._runs))
        # A spacing h adds about h² / 6 to each step's variance, which is about twice its mean.
        spread = math.sqrt(2 * sum(n * self._losses.divergence(sigma, q) for sigma, q, n in self._runs))
        useful = spread / max(24 * math.sqrt(steps), 256)
        widest = max(max(high, 0) - min(low, 0) for low, high in self._bounds)
        affordable = widest / min(self._most_points / 2, 256 * math.sqrt(steps) + 16384)
        self._spacing = 2.0 ** math.floor(math.log2(max(useful, affordable, 1e-120)))
        self._sums: dict[float, list[Sum]] = {}

    def _sum(self, direction: int, spacing: float) -> Sum:
        if spacing not in self._sums:
            pairs = [
                self._losses.discretise(sigma, rate, bounds, spacing, self._bits)
                for (sigma, rate, _), bounds in zip(self._runs, self._bounds, strict=True)
            ]
            counts = [run[2] for run in self._runs]
            self._sums = {spacing: [Sum(parts, counts, spacing) for parts in zip(*pairs, strict=True)]}
        return self._sums[spacing][direction]

    def chernoff(self, direction: int, delta: float) -> float:
        """A quick, loose upper bound on epsilon."""
        if self._spacing > _COARSEST:
            return math.inf
        total = self._sum(direction, self._spacing)
        return total.quantile(delta - total.infinite) if total.infinite < delta else math.inf

    def curve(
        self, direction: int, epsilon: float, delta: float, attempt: int, tried: float | None = None
    ) -> Curve | None:
        """A curve that is accurate near `epsilon` and `delta`. Each later attempt tilts further.

        None if no grid is small enough, or if the tilt is the one already `tried`.
        """
        spacing = self._spacing
        while spacing <= _COARSEST:
            total = self._sum(direction, spacing)
            tilt = total.tilt_for(epsilon, _SLACK * delta / self._round_off / 10 ** (attempt + 1))
            if tilt == tried:
                break
            size = total.window(tilt)[1]
            if size <= self._most_points:
                return total.curve(tilt)
            spacing *= 2 ** math.ceil(math.log2(size / self._most_points))
        return None

"""Plans a run's correlated noise: at its start, and again when a checkpoint has cut a cycle short."""

import dataclasses
import math
import warnings
from dataclasses import dataclass
from typing import Any

from dpgrad.accounting.bands import strategy
from dpgrad.accounting.goal import SHARE_OF_MEMORY, Goal
from dpgrad.accounting.history import HistoryEntry, without
from dpgrad.accounting.window import Window
from dpgrad.distributed import Topology
from dpgrad.distributed.topology import local_part
from dpgrad.errors import PrivacyError, require_bands, require_count
from dpgrad.mechanism.ledger import History
from dpgrad.mechanism.noise import IndependentNoise, Noise
from dpgrad.mechanism.noise.banded import BandedNoise
from dpgrad.mechanism.noise.windowed import WindowedNoise
from dpgrad.mechanism.sampling import Bins, Cyclic, Poisson, Sampling
from dpgrad.training.free_memory import free_bytes


@dataclass(frozen=True)
class Correlation:
    """`goal` is that of the whole run, and all else is for what is left of it.

    With one entry in `strategy` and no `window`, the noise is independent.
    """

    goal: Goal
    spending: HistoryEntry
    strategy: tuple[float, ...] = (1.0,)
    window: Window | None = None

    @property
    def bands(self) -> int:
        return len(self.strategy)

    @property
    def draws(self) -> int:
        """The window's size."""
        return 1 if self.window is None else len(self.window.weights)

    def noise(self) -> Noise:
        if self.window is not None:
            return WindowedNoise(self.window)
        return BandedNoise(self.strategy) if self.bands > 1 else IndependentNoise()

    def sampling(self, like: Sampling) -> Sampling:
        units = like.population
        if self.window is not None:
            return Bins(units, units.size / self.window.bins, self.window.bins)
        size = self.goal.rate * units.size if isinstance(like, Bins) else like.batch_size
        return Poisson(units, size) if self.bands == 1 else Cyclic(units, size, self.bands)

    def resumed(self, history: History, steps_done: int) -> "Correlation":
        """It involves no other rank, since a state may be loaded on one at a time."""
        # With the evaluations that are yet to come.
        planned = *history, *without(self.goal.history, [history])
        left = dataclasses.replace(self.goal, steps=self.goal.steps - steps_done, history=planned)
        if left.steps <= 0:
            return self
        try:
            kept = self.strategy[: left.bands_for(self.bands)]
            window = None if left.is_down_to_reserve else self.window
            spending = left.run(len(kept)) if window is None else left.windowed_run()
        except ValueError:  # The budget is spent, and will refuse the next step.
            return self
        rest = Correlation(self.goal, spending, tuple(entry / math.hypot(*kept) for entry in kept), window)
        if not math.isclose(spending[0], self.spending[0], rel_tol=0.1) or rest._option() != self._option():
            cycle = self.bands if self.window is None else self.window.bins
            warnings.warn(
                f"A resume starts correlated noise afresh. To end within the budget, the last {left.steps} "
                f"steps have {rest._option()} at a noise multiplier of {spending[0]:.3g}, in place of "
                f"{self._option()} at {self.spending[0]:.3g}. A checkpoint at a multiple of {cycle} steps "
                "costs no budget.",
                stacklevel=2,
            )
        return rest

    def _option(self) -> str:
        if self.window is not None:
            return f"noise_window={self.draws}"
        return f"noise_bands={self.bands}" if self.bands > 1 else "independent noise"


def option_of(bands: object, window: object) -> str | None:
    """The name of the option that asks for correlated noise, if one does."""
    given = {"noise_bands": require_bands("noise_bands", bands)}
    given["noise_window"] = require_count("noise_window", window)
    names = [name for name, value in given.items() if value != 1]
    if len(names) > 1:
        raise ValueError(
            "noise_bands and noise_window are two ways to correlate the noise. Give one of them."
        )
    return next(iter(names), None)


def require_target(bands: object, window: object, target_epsilon: float | None) -> None:
    if (option := option_of(bands, window)) and target_epsilon is None:
        raise ValueError(f"{option} is planned for a budget. Give target_epsilon, and no noise_multiplier.")


def require_options(
    bands: int | str, window: int, goal: Goal, *, poisson: bool, options: dict[str, Any]
) -> None:
    option = option_of(bands, window)
    if not poisson:
        raise PrivacyError(f"{option} needs its own sampling. Drop poisson_sampling=False, or {option}.")
    if options.get("clipping") == "adaptive":
        raise PrivacyError(
            f'With {option} the bound must stay the same, and clipping="adaptive" changes it. Drop one of '
            "the two."
        )
    if not isinstance(bands, str) and bands > goal.most_bands:
        raise ValueError(
            f"noise_bands={bands} splits the data into groups that are smaller than a batch. Use at most "
            f'{goal.most_bands}, or "auto", or a smaller batch.'
        )
    if window > 1:
        goal.require_window("noise_window", window)


def planned(bands: int | str, window: int, goal: Goal, topology: Topology, indices: list[int]) -> Correlation:
    """Every rank calls it at the same time. Replicas must have one plan, to its last digit."""
    if is_spent := goal.is_down_to_reserve:
        warnings.warn(
            "The budget has no room for another cycle of correlated noise, so the rest gets independent "
            "noise.",
            stacklevel=3,
        )
    if window > 1:
        own = None if is_spent else goal.window(window)
        first = topology.from_first(own)
        if own is None or first is None or first.bins != own.bins:  # The first step refuses such ranks.
            first = own
        return Correlation(goal, goal.run(1) if first is None else goal.windowed_run(), window=first)
    bands = _bands_that_fit(bands, goal, topology, indices)
    entries = strategy(bands, goal.steps)
    firsts = topology.from_first(entries)  # Other bands mean other rates, which the first step refuses.
    return Correlation(goal, goal.run(bands), firsts if len(firsts) == bands else entries)


def _bands_that_fit(wanted: int | str, goal: Goal, topology: Topology, indices: list[int]) -> int:
    parts = [local_part(topology.parameters[index].detach()) for index in indices]
    each = max(sum(part.numel() * max(part.element_size(), 4) for part in parts), 1)
    free = free_bytes(topology.device, math.prod(group.size() for group in topology.groups))
    room = -topology.highest(-free / each, None)[0]  # In buffers, on the rank that has least.
    bands = goal.bands_for(wanted, 1 + SHARE_OF_MEMORY * room)
    if 0 < room < bands - 1:
        raise ValueError(
            f"noise_bands={bands} needs {bands - 1} buffers of {each / 1e9:.3g} GB on a rank, and the memory "
            f'has room for {int(room)}. Use fewer, or "auto", or noise_window, which needs none.'
        )
    return bands

"""Plans a run's banded noise: at its start, and again when a checkpoint has cut a cycle short."""

import dataclasses
import math
import warnings
from dataclasses import dataclass
from typing import Any

from dpgrad.accounting.bands import Goal, strategy
from dpgrad.accounting.history import without
from dpgrad.distributed import Topology
from dpgrad.distributed.topology import local_part
from dpgrad.errors import PrivacyError, require_bands
from dpgrad.mechanism.ledger import History
from dpgrad.mechanism.noise import IndependentNoise, Noise
from dpgrad.mechanism.noise.banded import BandedNoise
from dpgrad.mechanism.sampling import Cyclic, Poisson, Sampling
from dpgrad.training.free_memory import free_bytes

_SHARE_OF_MEMORY = 0.25  # That "auto" may take. The gradients, the optimizer and the activations come later.


@dataclass(frozen=True)
class Banding:
    """`goal` is that of the whole run, and `strategy` and `noise_multiplier` are for what is left of it."""

    goal: Goal
    strategy: tuple[float, ...]
    noise_multiplier: float

    @property
    def bands(self) -> int:
        return len(self.strategy)

    def noise(self) -> Noise:
        return BandedNoise(self.strategy) if self.bands > 1 else IndependentNoise()

    def sampling(self, like: Sampling) -> Sampling:
        if self.bands == 1:
            return Poisson(like.population, like.batch_size)
        return Cyclic(like.population, like.batch_size, self.bands)

    def resumed(self, history: History, steps_done: int) -> "Banding":
        """It involves no other rank, since a state may be loaded on one at a time."""
        # With the evaluations that are yet to come.
        planned = *history, *without(self.goal.history, [history])
        left = dataclasses.replace(self.goal, steps=self.goal.steps - steps_done, history=planned)
        if left.steps <= 0:
            return self
        try:
            bands = left.bands_for(self.bands)
            noise_multiplier = left.run(bands)[0]
        except ValueError:  # The budget is spent, and will refuse the next step.
            return self
        if not math.isclose(noise_multiplier, self.noise_multiplier, rel_tol=0.1) or bands < self.bands:
            warnings.warn(
                f"A resume starts banded noise afresh. To end within the budget, the last {left.steps} steps "
                f"have noise_bands={bands} and a noise multiplier of {noise_multiplier:.3g}, in place of "
                f"{self.bands} and {self.noise_multiplier:.3g}. A checkpoint at a multiple of {self.bands} "
                "steps costs no budget.",
                stacklevel=2,
            )
        kept = self.strategy[:bands]
        return Banding(self.goal, tuple(entry / math.hypot(*kept) for entry in kept), noise_multiplier)


def require_target_for_bands(wanted: object, target_epsilon: float | None) -> None:
    if require_bands("noise_bands", wanted) != 1 and target_epsilon is None:
        raise ValueError("noise_bands is planned for a budget. Give target_epsilon, and no noise_multiplier.")


def require_options(wanted: int | str, goal: Goal, *, poisson: bool, options: dict[str, Any]) -> None:
    if not poisson:
        raise PrivacyError("noise_bands needs its own sampling. Drop poisson_sampling=False, or noise_bands.")
    if options.get("clipping") == "adaptive":
        raise PrivacyError(
            'With noise_bands the bound must stay the same, and clipping="adaptive" changes it. Drop one of '
            "the two."
        )
    if isinstance(wanted, int) and wanted > goal.most_bands:
        raise ValueError(
            f"noise_bands={wanted} splits the data into groups that are smaller than a batch. Use at most "
            f'{goal.most_bands}, or "auto", or a smaller batch.'
        )


def planned(wanted: int | str, goal: Goal, topology: Topology, indices: list[int]) -> Banding:
    """Every rank calls it at the same time. Replicas must have one strategy, to its last digit."""
    parts = [local_part(topology.parameters[index].detach()) for index in indices]
    each = max(sum(part.numel() * max(part.element_size(), 4) for part in parts), 1)
    free = free_bytes(topology.device, math.prod(group.size() for group in topology.groups))
    room = -topology.highest(-free / each, None)[0]  # In buffers, on the rank that has least.
    bands = goal.bands_for(wanted, 1 + _SHARE_OF_MEMORY * room)
    if 0 < room < bands - 1:
        raise ValueError(
            f"noise_bands={bands} needs {bands - 1} buffers of {each / 1e9:.3g} GB on a rank, and the memory "
            f'has room for {int(room)}. Use fewer, or "auto".'
        )
    if goal.is_down_to_reserve:
        warnings.warn(
            "The budget has no room for another cycle of banded noise, so the rest gets independent noise.",
            stacklevel=3,
        )
    own = strategy(bands, goal.steps)
    first = topology.from_first(own)  # Ranks with other bands have other rates, which the first step refuses.
    return Banding(goal, first if len(first) == bands else own, goal.run(bands)[0])

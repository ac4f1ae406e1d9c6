"""What bands and a window share: a unit comes at most once in a cycle, which is paid for at its start."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from dpgrad.errors import PrivacyError
from dpgrad.mechanism.sampling import Cyclic, LogicalBatch


@dataclass
class Stretch:
    """The steps whose noise hangs together."""

    scale: tuple[float, float]  # Their noise multiplier and bound.
    metered: bool
    key_name: str  # Another key has other groups.
    first_step: int
    steps: int = 0


class InCycles:
    """A subclass counts each step in `stretch.steps`, and forgets its earlier noise while that is 0."""

    option: str  # Of `make_private_with_epsilon`.
    cycles: Mapping[str, int]

    def __init__(self, cycle: int, longest: float = math.inf) -> None:
        self._cycle, self._longest = cycle, longest
        self.stretch: Stretch | None = None

    def admit(self, logical_batch: LogicalBatch | None, scale: tuple[float, float], *, metered: bool) -> bool:
        so_far, option = self.stretch, self.option
        if (
            logical_batch is None
            or not isinstance(logical_batch.sampling, Cyclic)
            or logical_batch.sampling.groups != self._cycle
        ):
            raise PrivacyError(
                f"This batch was drawn before the checkpoint was loaded, for another plan of {option}. "
                "Start the loop over the loader again."
            )
        if so_far is None or so_far.steps in (0, self._longest) or so_far.key_name != logical_batch.key_name:
            self.stretch = Stretch(scale, metered, logical_batch.key_name, logical_batch.index.step)
            return True
        if scale != so_far.scale:
            raise PrivacyError(
                f"With {option}, each step takes back some of the earlier noise, so noise_multiplier and "
                f"max_grad_norm must stay at {so_far.scale[0]!r} and {so_far.scale[1]!r}. Set them back, or "
                f"use {option}=1."
            )
        if logical_batch.index.step != so_far.first_step + so_far.steps:
            raise PrivacyError(
                "A batch was skipped, or taken from the loader before the last pass over it had been stepped "
                f"on. With {option}, a record could then come again too soon. Step on every batch in its "
                f"order, also on an empty one, or use {option}=1. A new loop over the loader goes on at "
                "the right batch."
            )
        return so_far.steps % self._cycle == 0

"""What a loop learns of each update."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor

UNKNOWN_LOSS = (
    "The noised loss is NaN, because the loss could not be taken apart into the records' own. Training is "
    "not affected. To get it, end the loss in `losses.mean()` or `losses.sum()`, or in one of torch's loss "
    "functions, outside compiled code, and add any term without a gradient before that."
)


@dataclasses.dataclass(frozen=True)
class Update:
    """What `optimizer.updates` yields.

    Its metrics have noise, and the run's epsilon covers them. So you may publish them, and stop or schedule
    by them. They are the same on every rank. Reading one waits for the device to finish this update. See
    docs/metrics.md.

    Attributes:
        step: The updates made so far, from 1.
    """

    step: int
    _metrics: Callable[[], Tensor] = dataclasses.field(repr=False, compare=False)

    @property
    def loss(self) -> float:
        """The mean of the units' losses before this update, with noise."""
        if math.isnan(loss := self._values[0]):
            warnings.warn(UNKNOWN_LOSS, stacklevel=2)
        return loss

    @property
    def clipped_share(self) -> float:
        """The share of the units whose gradient was above the bound. Its noise may take it past 0 or 1."""
        return self._values[1]

    @functools.cached_property
    def _values(self) -> list[float]:
        return self._metrics().tolist()


def smoothed(average: Any, value: Any) -> Any:
    """For a progress bar: about the last ten updates' mean. The first has no `average` yet."""
    return value if average is None else average + 0.2 * (value - average)

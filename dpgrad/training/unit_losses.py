"""Each unit's own loss, for the step's metrics. U units."""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from dpgrad.checks.flow import Scope
from dpgrad.forms.products import widen
from dpgrad.grad_sample import pools
from dpgrad.kernels import uploaded


class UnitLosses:
    """Those of one loss function. Once they could not be found, they are not looked for again."""

    def __init__(self) -> None:
        self._known, self._alone = True, False

    def begin(self, scope: Scope, *, alone: bool) -> None:
        """`alone` says that every microbatch is one unit, whose loss is then the microbatch's."""
        self._alone = alone
        scope.metered = self._known and not alone

    def of(self, loss: Tensor, scope: Scope, reduction: str) -> Callable[[], Tensor | None]:
        """Before backward. After it, the result gives the real units' losses `[U]`, if they are known."""
        microbatch = scope.microbatch
        if self._alone:
            own = widen(loss.detach()).reshape(1)[: microbatch.real]
            return lambda: own / (1 if reduction == "mean" else microbatch.rows)
        shares = pools.shares_of(loss) if scope.metered and not scope.padding_counts else None
        if shares is None:
            self._known = False
            return lambda: None

        def by_unit() -> Tensor:
            scale = (microbatch.rows if reduction == "mean" else 1) / (scope.boosted or 1)
            losses_R = shares()[: microbatch.real] * scale
            return losses_R if microbatch.units is None else _means(losses_R, microbatch.units)

        return by_unit


def _means(losses_R: Tensor, units: tuple[int, ...]) -> Tensor:
    counts = Counter(units)
    places = {unit: place for place, unit in enumerate(counts)}
    index_R = uploaded([places[unit] for unit in units], torch.int64, losses_R.device)
    sums_U = losses_R.new_zeros(len(counts)).index_add_(0, index_R, losses_R)
    return sums_U / uploaded(list(counts.values()), sums_U.dtype, sums_U.device)

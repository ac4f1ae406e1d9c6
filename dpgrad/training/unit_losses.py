"""Each unit's own loss, for the step's metrics. U units."""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from dpgrad.checks.flow import Scope, Verdict, trace_of
from dpgrad.checks.flow.trace import Past
from dpgrad.forms.products import widen
from dpgrad.grad_sample import pools
from dpgrad.kernels import uploaded

PADDING = (
    "the loss's value takes in padded positions, so the batch's longest record would change the others' "
    "logged losses. Give every term a value of 0 there"
)


class UnitLosses:
    """Those of one loss function. Whether they are known goes by its code, and never by the records."""

    def __init__(self) -> None:
        self._found, self._alone, self._given_up = True, False, False

    def begin(self, scope: Scope, *, alone: bool) -> None:
        """`alone` says that every microbatch is one unit, whose loss is then the microbatch's."""
        self._alone = alone and not self._given_up
        scope.metered = self._found and not alone

    def end_step(self) -> None:
        """Losses that were unknown stay so, as the records may decide when units begin to run alone."""
        self._given_up = not (self._found or self._alone)

    def of(self, loss: Tensor, scope: Scope, reduction: str) -> tuple[Callable[[], Tensor | None], Verdict]:
        """Before backward. After it, the first gives the real units' losses `[U]`, if they are known."""
        microbatch, is_mean = scope.microbatch, reduction == "mean"
        if self._alone:
            own = widen(loss.detach()).reshape(1)[: microbatch.real]
            return lambda: own / (1 if is_mean else microbatch.rows), Verdict()
        shares = pools.shares_of(loss, microbatch.rows if is_mean else 1) if scope.metered else None
        if shares is None:
            self._found = False
            return lambda: None, Verdict()

        def by_unit() -> Tensor:
            losses_R = shares()[: microbatch.real] / (scope.boosted or 1)
            return losses_R if microbatch.units is None else _means(losses_R, microbatch.units)

        counts_padding = (trace := trace_of(loss)) is not None and Past.COUNTS_PADDING in trace.past
        return by_unit, Verdict(unproven=PADDING if counts_padding else None)


def _means(losses_R: Tensor, units: tuple[int, ...]) -> Tensor:
    counts = Counter(units)
    places = {unit: place for place, unit in enumerate(counts)}
    index_R = uploaded([places[unit] for unit in units], torch.int64, losses_R.device)
    sums_U = losses_R.new_zeros(len(counts)).index_add_(0, index_R, losses_R)
    return sums_U / uploaded(list(counts.values()), sums_U.dtype, sums_U.device)

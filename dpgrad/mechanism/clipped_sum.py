"""The sum of the clipped gradients of one logical batch. L parameters, B units.

For each microbatch: `admit` and `begin`; `weigh` and `add` for its parameters; and `end`.
"""

from collections.abc import Hashable, Iterator

import torch
from torch import Tensor

from dpgrad.distributed import LocalSums, Topology, sums_for
from dpgrad.errors import PrivacyError
from dpgrad.forms import Form, Term, Total, Weights, add_together, full_precision
from dpgrad.forms.base import dense_group
from dpgrad.forms.sums import is_few_rows
from dpgrad.kernels import uploaded
from dpgrad.mechanism.clipping import Clipping
from dpgrad.mechanism.metrics import UnitMetrics
from dpgrad.mechanism.sampling import LogicalBatch, Microbatch


class ClippedSum:
    """One unit moves it by at most `clipping.bound / divisor`.

    Without a `first` microbatch, the user chose the units. If it is `metered`, its release has metrics too.
    """

    def __init__(
        self,
        topology: Topology,
        indices: list[int],
        first: Microbatch | None,
        clipping: Clipping,
        divisor: float,
        *,
        defer_reduction: bool,
        metered: bool = False,
    ) -> None:
        self.topology, self.indices, self.clipping, self.divisor = topology, indices, clipping, divisor
        self.logical_batch: LogicalBatch | None = None if first is None else first.logical_batch
        self.parts = 0 if first is None else first.parts
        self.added = 0  # Microbatches.
        self.agreed = False  # Whether the ranks have compared their notes on it yet.
        self.vouched = False  # Whether the user answers for its loss.
        self.unconfirmed = False  # Whether only the next microbatch can show that its loss was sound.
        self.votes: Tensor | None = None  # +1/2 for each unit that was not clipped, and -1/2 for each other.
        self.tally = UnitMetrics() if metered else None
        self._sums = sums_for(topology, indices, defer=defer_reduction)
        self._weights: dict[int, Weights] = {}
        self._last = False

    @property
    def is_complete(self) -> bool:
        return self.logical_batch is not None and self.added == self.parts

    def admit(self, microbatch: Microbatch | None, indices: list[int]) -> None:
        """Refuse all but the next microbatch of this logical batch."""
        if microbatch is not None:
            assert microbatch.logical_batch is self.logical_batch
            if microbatch.logical_batch.is_released:
                raise PrivacyError(
                    "This batch was stepped on already, so a step on it is no fresh Poisson sample. Take a "
                    "new batch from the private loader for each step."
                )
            if (microbatch.part, microbatch.parts) != (self.added, self.parts):
                raise PrivacyError(
                    f"Microbatch {microbatch.part + 1} of {microbatch.parts} came in place of "
                    f"{self.added + 1}, and which records a microbatch holds depends on the others. Call "
                    "backward() once on each microbatch that the private loader yields, in order, and "
                    "zero_grad() only after step()."
                )
        if indices != self.indices:
            raise PrivacyError(
                "A parameter was frozen or unfrozen between the microbatches of one logical batch. Do that "
                "right after an update."
            )

    def begin(self, *, last: bool) -> None:
        """Without `last`, what need be reduced only once is not reduced yet."""
        self._weights, self._last = {}, last
        self.added += 1
        self._sums.begin(last=last)

    def weigh(
        self,
        measures_2LB: Tensor,
        scale: float | Tensor,
        real: slice | list[int],
        some: list[int] | None = None,
    ) -> Tensor:
        """Give each unit its weight `[L, B]`: the clip factor over the divisor, or 0 if it is not `real`.

        A unit's forms, times its `scale`, are the gradient that was measured. Under per-layer bounds the
        parameters may come `some` at a time, but each only once.
        """
        indices = self.indices if some is None else some
        assert self._weights.keys().isdisjoint(indices) and (
            some is None or self.clipping.style == "per_layer"
        )
        factors_LB, norms_B = self.clipping.factors(self.topology, indices, len(self.indices), measures_2LB)
        picked = real if isinstance(real, slice) else uploaded(real, torch.int64, factors_LB.device)
        weights_LB = factors_LB.new_zeros(factors_LB.shape)
        weights_LB[:, picked] = (factors_LB * (scale / self.divisor))[:, picked]
        if self.clipping.adaptive is not None:
            votes = ((norms_B[picked] <= self.clipping.bound).double() - 0.5).sum()
            self.votes = votes if self.votes is None else self.votes + votes
        if self.tally is not None:
            per_layer, marks = self.clipping.style == "per_layer", self.tally.clipped
            clipped_B = ((factors_LB < 1).any(0) if per_layer else ~(norms_B <= self.clipping.bound))[picked]
            marks.append(marks.pop() | clipped_B if len(marks) == self.added else clipped_B)
        # Asking would stall an accelerator, so there every form is cleaned of NaN.
        finite = type(norms_B) is Tensor and norms_B.is_cpu and bool(norms_B.isfinite().all())
        if self.clipping.style == "per_layer":
            self._weights |= {
                index: Weights(row, finite) for index, row in zip(indices, weights_LB, strict=True)
            }
        else:  # The rows are equal.
            self._weights = dict.fromkeys(indices, Weights(weights_LB[0], finite))
        return weights_LB

    def add_all(self, held: dict[int, list[Form]]) -> None:
        """Add the microbatch's remaining forms, and `end`. They leave `held` as they are used up."""
        with full_precision(self.topology.device):
            for stage in self._sums.stages():
                forms = {index: held.pop(index, []) for index in stage}
                if self._last and isinstance(self._sums, LocalSums):
                    self._leave_for_noise(self._sums, forms)
                self.add(forms)
                self.done(stage)
            self.end()

    def add(self, forms: dict[int, list[Form]]) -> None:
        """Add all forms that the microbatch has for these parameters. They are used up."""
        while any(forms.values()):
            terms = []
            for index, own in forms.items():
                if own:
                    out, fresh = self._sums.target(index)
                    terms.append(Term(own.pop(), out, self._weights[index], fresh))
            with full_precision(self.topology.device):
                add_together(terms)

    def done(self, indices: list[int]) -> None:
        """These parameters' sums may go to the other ranks."""
        for index in indices:
            self._sums.done(index)

    def end(self) -> None:
        self._sums.end()

    def reduce(self) -> None:
        """Under DDP, after a last microbatch that was not begun as the last."""
        self._sums.begin(last=True)
        self._sums.end()

    def results(self) -> Iterator[tuple[int, Total]]:
        """This rank's part of each parameter's sum, without noise. Only `release` may ask."""
        return self._sums.results()

    def _leave_for_noise(self, sums: LocalSums, forms: dict[int, list[Form]]) -> None:
        """On a GPU, dense forms are best summed in the pass that adds the noise."""
        suits: dict[Hashable, bool] = {}  # By the forms' group.
        for index, own in forms.items():
            if own and (group := dense_group(own[-1])) is not None:
                rows, weights = own[-1].dense(), self._weights[index]
                if group not in suits:
                    suits[group] = is_few_rows(rows) and weights.like(rows) is weights
                if suits[group] and self.topology.parameters[index].dtype != torch.float64:
                    sums.leave(index, rows, weights)
                    own.pop()

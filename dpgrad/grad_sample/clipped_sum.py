"""The sum of the clipped gradients of one logical batch. L parameters, B records."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dpgrad import clipping
from dpgrad.distributed import LocalSums, Sums, sums_for
from dpgrad.errors import PrivacyError
from dpgrad.forms import DenseForm, Form, Term, Weights, add_together, full_precision
from dpgrad.forms.sums import is_few_rows
from dpgrad.grad_sample import two_pass
from dpgrad.grad_sample.batch import Batch
from dpgrad.grad_sample.call import Call
from dpgrad.grad_sample.tickets import Draw
from dpgrad.grad_sample.tracker import Tracker


@dataclass
class Partial:
    """A logical batch in progress. Clipping and noise both read its fixed bound and divisor."""

    draw: Draw | None
    indices: list[int]
    bound: float
    divisor: float
    sums: Sums
    parts: int = 0
    votes: Tensor | None = None  # +1/2 for each record that was not clipped, and -1/2 for each that was.


class ClippedSum:
    def __init__(self, tracker: Tracker, style: str, strategy: str, *, defer_reduction: bool) -> None:
        self.tracker, self.style, self.defer_reduction = tracker, style, defer_reduction
        self.bound = 1.0
        self.shares: dict[int, float] | None = None  # Of the bound, by parameter, if the user gave them.
        self.expected_batch_size: float | None = None
        self.partial: Partial | None = None
        self.chooser = two_pass.Chooser(strategy, tracker)

    def starting(self, call: Call) -> None:
        """A draw's earlier microbatches are summed now, if the loop did not step on them."""
        ticket = call.batch.ticket
        for batch in list(self.tracker.reached):
            if ticket and batch.ticket and batch.ticket.draw is ticket.draw and batch is not call.batch:
                try:
                    self.take(batch, last=False)
                except BaseException:
                    self.reset()  # Two passes have put the refused microbatch in the sum already.
                    raise

    def gated(self, call: Call, arguments: Any, output: Any) -> Any:
        return two_pass.gated(self, call, output) if self.chooser.two_passes(call, arguments) else output

    def reset(self) -> None:
        if self.partial is not None and self.partial.draw is not None and self.partial.parts > 1:
            self.partial.draw.spent = True
        self.partial = None

    def take(self, batch: Batch, *, last: bool) -> None:
        """Clip the batch's records and add them to the sum, unless two passes have done that."""
        self.tracker.reached.remove(batch)
        batch.backlog.catch_up()
        batch.stepped = True
        self.tracker.refuse_faults(batch)
        if batch.summed:
            return
        if self.tracker.dense and batch is self.tracker.latest:  # `p.grad_sample` holds no other batch.
            self._read_grad_samples(batch)
        sums, weights = self.begin(batch, last=last)
        with full_precision(self.tracker.topology.device):
            for stage in sums.stages():
                forms = {index: batch.held.pop(index, []) for index in stage}
                if last and isinstance(sums, LocalSums):
                    self._leave_for_noise(sums, forms, weights)
                self.add(forms, weights)
            sums.end()

    def begin(self, batch: Batch, *, last: bool) -> tuple[Sums, dict[int, Weights]]:
        """Each record's weight in the sum: its clip factor, over the divisor."""
        batch.refuse_changed_factors()
        partial = self._partial_for(batch)
        squares_LB, squared_magnitudes_LB = batch.measures()
        factors_LB, norms_B = clipping.clip_factors(
            self.style, partial.bound, self._shares(batch, squares_LB), squares_LB, squared_magnitudes_LB
        )
        weights_LB = factors_LB * (batch.scale / partial.divisor)
        weights_LB[:, batch.real :] = 0
        if self.style == "adaptive":
            votes = ((norms_B[: batch.real] <= partial.bound).double() - 0.5).sum()
            partial.votes = votes if partial.votes is None else partial.votes + votes
        # Asking would stall an accelerator, so there every form is cleaned of NaN.
        finite = type(norms_B) is Tensor and norms_B.is_cpu and bool(norms_B.isfinite().all())
        batch.summed = True
        partial.parts += 1
        partial.sums.begin(last=last)
        return partial.sums, {
            i: Weights(row, finite) for i, row in zip(batch.indices, weights_LB.unbind(), strict=True)
        }

    def add(self, forms: dict[int, list[Form]], weights: dict[int, Weights]) -> None:
        """Add the weighted sums of these parameters' forms, which are used up."""
        assert self.partial is not None
        sums = self.partial.sums
        while any(forms.values()):
            terms = []
            for index, own in forms.items():
                if own:
                    out, fresh = sums.target(index)
                    terms.append(Term(own.pop(), out, weights[index].like(out), fresh))
            add_together(terms)
        for index in forms:
            sums.done(index)

    def _leave_for_noise(
        self, sums: LocalSums, forms: dict[int, list[Form]], weights: dict[int, Weights]
    ) -> None:
        """On a GPU, dense forms are best summed in the pass that adds the noise."""
        for index, own in forms.items():
            single = self.tracker.topology.parameters[index].dtype != torch.float64
            if single and own and isinstance(own[-1], DenseForm) and is_few_rows(rows := own[-1].dense()):
                sums.leave(index, rows, weights[index].like(rows))
                own.pop()

    def _partial_for(self, batch: Batch) -> Partial:
        ticket, partial = batch.ticket, self.partial
        draw = None if ticket is None else ticket.draw
        if draw is not None and draw.spent:
            raise PrivacyError(
                "This batch was stepped on already, and a second step on it is no fresh Poisson sample. "
                "Take a new batch from the private loader for each step."
            )
        if partial is None or partial.draw is not draw:  # What a loop left half done is dropped.
            divisor = self.expected_batch_size if self.tracker.loss_reduction == "mean" else 1
            assert divisor is not None
            sums = sums_for(self.tracker.topology, batch.indices, defer=self.defer_reduction)
            partial = self.partial = Partial(draw, batch.indices, self.bound, divisor, sums)
        if ticket is not None and ticket.part != partial.parts:
            raise PrivacyError(
                f"Microbatch {ticket.part + 1} of {ticket.draw.parts} came in place of {partial.parts + 1}, "
                "and which records a microbatch holds depends on the others. Call backward() once on each "
                "microbatch that the private loader yields, in order, and zero_grad() only after step()."
            )
        if batch.indices != partial.indices:
            raise PrivacyError(
                "A parameter was frozen or unfrozen between the microbatches of one logical batch. Do that "
                "right after an update."
            )
        return partial

    def _shares(self, batch: Batch, like: Tensor) -> Tensor | None:
        if self.style != "per_layer":
            return None
        if self.shares is None:
            return like.new_full((len(batch.indices),), len(batch.indices) ** -0.5)
        if missing := set(batch.indices) - self.shares.keys():
            raise PrivacyError(
                f"`{batch.topology.names[min(missing)]}` is trainable, but max_grad_norm has no bound for "
                "it. Set optimizer.max_grad_norm to a list with one bound for each trainable parameter."
            )
        shares = torch.tensor([self.shares[index] for index in batch.indices], dtype=like.dtype, device="cpu")
        return shares.to(like.device, non_blocking=True)

    def _read_grad_samples(self, batch: Batch) -> None:
        """With `grad_sample_mode="hooks"`, what the user left in `p.grad_sample` is what is clipped."""
        batch.held, batch.scale = {}, 1
        for index in batch.indices:
            values = getattr(batch.topology.parameters[index], "grad_sample", None)
            if not isinstance(values, Tensor) or values.shape != (
                batch.rows,
                *batch.topology.places[index].shape,
            ):
                raise PrivacyError(
                    f"The grad_sample of `{batch.topology.names[index]}` was removed or reshaped. Leave it "
                    "as [records, *shape] until optimizer.step()."
                )
            batch.hold(index, DenseForm(values))

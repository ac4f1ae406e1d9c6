"""The one owner of a step, from the draw to the update.

The loader marks each microbatch. The tracker asks the run which batch a forward pass belongs to, and tells
it when backward has reached one. `step` adds those batches to the logical batch's clipped sum, and releases
the sum once it is complete. Whatever goes wrong on the way drops the sum, so nothing unaccounted is left.
"""

import contextlib
import dataclasses
import enum
import os
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dpgrad import kernels, marks, torch_private
from dpgrad.distributed import Hosts
from dpgrad.distributed.topology import local_part
from dpgrad.errors import PrivacyError
from dpgrad.flow import Memory, weights
from dpgrad.flow.places import Place
from dpgrad.forms import DenseForm
from dpgrad.grad_sample.batch import Batch, Phase
from dpgrad.grad_sample.call import Call
from dpgrad.grad_sample.plan import Plan
from dpgrad.grad_sample.probe.plan_cache import Occasion
from dpgrad.grad_sample.tracker import Tracker
from dpgrad.mechanism import agreement
from dpgrad.mechanism.clipped_sum import ClippedSum
from dpgrad.mechanism.ledger import Ledger, Spent
from dpgrad.mechanism.noise import IndependentNoise
from dpgrad.mechanism.randomness import Randomness
from dpgrad.mechanism.release import Mechanism, release
from dpgrad.mechanism.sampling import Draw, Microbatch
from dpgrad.training import matching, padded_inputs, spending, two_pass
from dpgrad.training.banding import Banding
from dpgrad.training.by_layer import ByLayer
from dpgrad.training.habits import Habits
from dpgrad.training.matching import Match, Mismatch
from dpgrad.training.privacy_state import Progress
from dpgrad.training.released import ReleasedGradients
from dpgrad.training.settings import Settings
from dpgrad.training.strategy import Strategy
from dpgrad.training.supply import Supply
from dpgrad.training.widths import Widths

_SEVERAL_DRAWS = (
    "backward() ran on several batches since the last step. A record may be in more than one of them, so its "
    "influence would not be bounded. Step after each batch; for a larger one, raise batch_size and set "
    "max_physical_batch_size."
)


class Stage(enum.Enum):
    IDLE = enum.auto()  # Nothing of the next logical batch is summed yet.
    SUMMING = enum.auto()  # Some of its microbatches are.
    SPOILED = enum.auto()  # Backward ran on several logical batches. Only `zero_grad` or a refusal ends this.
    RELEASED = enum.auto()  # Each parameter holds its noised gradient.
    CLOSED = enum.auto()  # The model was unwrapped, or belongs to another run.


class Run:
    """Without a `supply`, the user's own batches are the logical batches, and are accounted at rate 1.

    `same_records` says that forward passes before one backward pass share their records even so.
    With `as_written`, torch's mean losses outside the model are left as they are, and no loss is refused.
    """

    def __init__(
        self,
        tracker: Tracker,
        settings: Settings,
        randomness: Randomness,
        ledger: Ledger,
        supply: Supply | None,
        *,
        strategy: str,
        max_held_bytes: float | None = None,
        defer_reduction: bool = False,
        largest_batch: int | None = None,
        same_records: bool = False,
        as_written: bool = False,
    ) -> None:
        self.tracker, self.settings, self.ledger, self.supply = tracker, settings, ledger, supply
        self.largest_batch = largest_batch
        self._defer_reduction, self._same_records = defer_reduction, same_records
        topology = tracker.topology
        noise = supply.banding.noise() if supply and supply.banding else IndependentNoise()
        self._mechanism = Mechanism(noise, randomness, ledger, Hosts(topology, randomness.name))
        self._planned_after = ledger.brought_steps  # The steps from elsewhere that banded noise allows for.
        self.strategy = Strategy(strategy, max_held_bytes, tracker, self._mechanism.hosts)
        if topology.groups and topology.parameters[0].is_cuda:
            kernels.settle(topology.device, topology.on_all_ranks)
        self.stage = Stage.IDLE
        self.steps = 0  # The updates made so far.
        self._taken = 0  # Those of them that this run made.
        self._calls = 0  # The forward passes since the last `step`.
        self.memory = None if as_written else Memory(tracker.loss_reduction)
        self._found: Match | Mismatch | None = None  # What the running forward pass is on.
        self._widths = Widths()
        self._habits = Habits() if supply is None else supply.habits
        self.skips: deque[bool] = deque()  # Without a supply: whether each coming step only adds to the sum.
        self._position = 0  # The updates made in this epoch.
        self._process = os.getpid()
        self._total: ClippedSum | None = None  # Exists while SUMMING.
        self._open: Batch | None = None  # That of the last forward pass.
        self._pending: list[Batch] = []  # Reached by backward, and not yet taken.
        self._matches: weakref.WeakKeyDictionary[Batch, Match | Mismatch] = weakref.WeakKeyDictionary()
        self._by_layer: weakref.WeakKeyDictionary[Batch, Plan] = weakref.WeakKeyDictionary()
        self.gradients = ReleasedGradients(topology.parameters)
        tracker.serve(self)
        self._tie(tracker.trainable())
        self.gradients.clear()

    # Forward and backward, as the tracker reports them

    def occasion(self, arguments: Any, rows: int) -> Occasion:
        found = self._found = self._match(arguments, rows)
        now = Occasion(self._taken + 1, self.largest_batch == rows == 1, call=self._calls)
        self._calls += 1
        if isinstance(found, Mismatch):
            return now._replace(mismatch=found.reason if found.other_size else None)
        if found is None:
            return now
        now = now._replace(mismatch=matching.as_list(arguments, found.microbatch))
        given = found.paddings, arguments, rows, self.tracker.inputs.dim
        shown = padded_inputs.shown(*given)
        if doubt := self._widths.doubt(*given, now.call) or shown.doubt:
            marks.scope_of(found.microbatch).doubt = doubt
        by_mask = rows > found.microbatch.rows if found.paddings else found.by_count or self._widths.vary
        return now._replace(paddings=shown.paddings, padded_inputs=shown.seen, by_mask=by_mask)

    def batch_for(self, arguments: Any, rows: int, indices: list[int]) -> Batch:
        """A second forward pass on the same records adds to the first one's gradients."""
        if self.stage is Stage.RELEASED:
            self.gradients.drop()
            self.stage = Stage.IDLE
        self.strategy.before_forward(self.tracker.plans.newest)
        found, batch = self._found, self.open_batch
        if batch is not None and batch.indices == indices:
            if batch.rows == rows and self._continues(batch, found):
                return batch
            if isinstance(found, Match) and found.microbatch is self._microbatch_of(batch):
                found = Mismatch(
                    "The model ran on one batch twice, with its rows in two orders or numbers. Keep one "
                    "order, or join all the rows for one call, with torch.cat."
                )
        known = (found.real, found.grouping) if isinstance(found, Match) else ()
        batch = self.tracker.new_batch(rows, indices, *known)
        batch.timed = self.settings.noise_multiplier > 0 and not self._mechanism.randomness.seeded
        if isinstance(found, Mismatch):
            self._matches[batch] = found
        else:
            self._open = batch
        if isinstance(found, Match):
            batch.scope = marks.scope_of(found.microbatch)
            if self.memory is not None:
                batch.scope.doubt = matching.doubt_in(found, self.memory) or batch.scope.doubt
            if found.by_count:
                batch.scope.spilled = batch.scope.spilled or Place("the loop, before the model", "", 0)
        if isinstance(found, Match) and self.supply is not None:
            assert self.memory is not None
            self.memory.rows_vary = found.microbatch.rows_vary
            self._matches[batch] = found
            self.supply.matcher.use(found.microbatch)
        self._settle_earlier(self._microbatch_of(batch))
        return batch

    def _match(self, arguments: Any, rows: int) -> Match | Mismatch | None:
        dim = self.tracker.inputs.dim
        if self.supply is None:  # Another run's loader still says which rows are padding.
            padded = [
                mark for mark in marks.marks_in(arguments) if mark.microbatch.real < mark.microbatch.rows
            ]
            return matching.by_marks(padded, arguments, rows, dim) if padded else None
        found = self.supply.matcher.match(arguments, rows, dim)
        foreign = isinstance(found, Match) and not self.supply.made(found.microbatch.draw)
        return Mismatch(matching.FOREIGN) if foreign else found

    def _continues(self, batch: Batch, found: Match | Mismatch | None) -> bool:
        if self.supply is None:
            return self._same_records and batch.phase is Phase.OPEN
        if isinstance(found, Mismatch):  # Inputs made from the same batch, if no other waits.
            return found.by_count and not self.supply.matcher.latest
        earlier = self._matches.get(batch)
        return found is not None and earlier is not None and found[:2] == earlier[:2]

    def _settle_earlier(self, microbatch: Microbatch | None) -> None:
        """Hold no forms longer than a step could use them."""
        if len(self._draws()) > 1:
            self._drop_pending(thrown_away=True)
            self._abandon()
            self.stage = Stage.SPOILED
        for batch in list(self._pending):  # The loop did not step on this draw's earlier microbatches.
            earlier = self._microbatch_of(batch)
            if microbatch and earlier and earlier.draw is microbatch.draw and self.stage is not Stage.SPOILED:
                with self.dropping_on_failure():
                    self._take(batch, last=False)
        for batch in [batch for batch in self._pending if isinstance(self._matches.get(batch), Mismatch)][1:]:
            self._pending.remove(batch)  # One is enough for the refusal.

    def output_for(self, call: Call, arguments: Any, output: Any) -> Any:
        per_layer = self.settings.clipping.style == "per_layer"
        allowance = self.strategy.allowance(call, arguments, self.largest_batch, per_layer=per_layer)
        if allowance is not None and per_layer:
            self._by_layer[call.batch] = call.plan
        return output if allowance is None or per_layer else two_pass.gated(self, call, output, allowance)

    def reached(self, batch: Batch) -> None:
        plan = self._by_layer.pop(batch, None)
        # Where more gradient may follow for these records, the forms are held.
        now = plan and batch.calls == 1 and not torch_private.keeps_graph() and self.can_sum_now(batch)
        self._pending.append(batch)
        if plan and now:
            with self.summing_now(batch) as total:
                batch.receiver = ByLayer(batch, plan, total)

    def can_sum_now(self, batch: Batch) -> bool:
        """False where the step will be refused, or other batches come first."""
        if self.stage in (Stage.SPOILED, Stage.CLOSED) or self._pending:
            return False
        return not isinstance(self._matches.get(batch), Mismatch)

    @contextlib.contextmanager
    def summing_now(self, batch: Batch) -> Iterator[ClippedSum]:
        """The sum to which backward itself is to add the batch."""
        microbatch, alone = self._microbatch_of(batch), self.strategy.alone
        with self.dropping_on_failure():
            yield self._begun(
                batch, last=microbatch is not None and microbatch.last and not alone, alone=alone
            )
            batch.phase = Phase.SUMMED

    # The step

    @torch.no_grad()
    def step(self, learning_rates: Sequence[Any] = ()) -> bool:
        """Add the batches since the last call to the sum. True if that completed it, and it is released."""
        self._calls = 0
        with self.dropping_on_failure():
            self._refuse_misuse()
            last = not (self.skips and self.skips.popleft())
            microbatch = self._microbatch_of(self._pending[-1])
            if microbatch is not None:
                self._habits.before_step(microbatch, self._scheduled(learning_rates))
            for batch in list(self._pending):
                own = self._microbatch_of(batch)
                last = last if own is None else own.last
                self._take(batch, last=last)
            if last:
                self._release()
            if microbatch is not None:
                self._habits.after_step(microbatch)
        return last

    def _refuse_misuse(self) -> None:
        if self.stage is Stage.CLOSED:
            raise PrivacyError(
                "This optimizer's model was unwrapped, or made private again with another optimizer. Use "
                "the optimizer that the latest make_private returned."
            )
        parameters = self.tracker.topology.parameters
        if self._process != os.getpid() and any(local_part(p.detach()).is_shared() for p in parameters):
            raise PrivacyError(
                "This process was forked after make_private and shares the weights with others, whose "
                "engines would not count its steps. Train in one process, or use DistributedDataParallel."
            )
        if self.stage is Stage.SPOILED or len(self._draws()) > 1:
            raise PrivacyError(_SEVERAL_DRAWS)
        if not self._pending:
            raise PrivacyError(
                "step() was called, but no backward() has gone through the model since the last step or "
                "zero_grad(). Call the model itself (not its .forward), then loss.backward(), then step()."
            )

    def _scheduled(self, learning_rates: Sequence[Any]) -> dict[str, Sequence[Any]]:
        return {
            "learning rate": learning_rates,
            "noise multiplier": [self.settings.noise_multiplier],
            "clipping bound": [self.settings.clipping.bound],
        }

    def _take(self, batch: Batch, *, last: bool) -> None:
        """Clip the batch's records and add them to the sum, as far as backward has not done that."""
        self._pending.remove(batch)
        batch.backlog.catch_up()
        summed, batch.phase = batch.summed, Phase.TAKEN
        by_layer, batch.receiver = batch.receiver, None
        if isinstance(found := self._matches.get(batch), Mismatch):
            batch.refusal = found.reason
        if batch.refusal and batch.doubt is weights.EARLIER_STEPS:
            self.ledger.doubt_loss()
        self.tracker.refuse_faults(batch)
        if not summed:
            if self.tracker.dense and batch is self.tracker.latest:  # `p.grad_sample` holds no other batch.
                _read_grad_samples(batch)
            total = self._begun(batch, last=last)
            total.weigh(batch.measures(), batch.scale, batch.real)
            total.add_all(batch.held)
        else:
            assert self._total is not None
            total = self._confirmed(self._total)
            if isinstance(by_layer, ByLayer):
                by_layer.finish()
            if last and self.strategy.alone:
                total.reduce()
        if batch.doubt and batch.rows and self.memory is not None:
            total.unchecked = True
            self.memory.warn_once(
                "doubt",
                f"The loss could not be checked: {batch.doubt}. The guarantee holds only if it is a "
                f"{self.tracker.loss_reduction} of per-record terms, and the report will say so. Test it "
                "with dpgrad.check.",
            )

    def _begun(self, batch: Batch, *, last: bool, alone: bool = False) -> ClippedSum:
        """`alone` says that the other ranks may not be here yet."""
        batch.refuse_changed_factors()
        microbatch, settings, total = self._microbatch_of(batch), self.settings, self._total
        if total is None or total.draw is not (microbatch and microbatch.draw):
            self._abandon()
            topology, options = self.tracker.topology, {"defer_reduction": self._defer_reduction}
            total = ClippedSum(
                topology, batch.indices, microbatch, settings.clipping, settings.divisor, **options
            )
            self._total, self.stage = total, Stage.SUMMING
        if not alone:
            self._confirmed(total)
        total.admit(microbatch, batch.indices)
        total.begin(last=last)
        return total

    def _confirmed(self, total: ClippedSum) -> ClippedSum:
        if not total.confirmed:
            noise_multiplier, stream = self.settings.noise_multiplier, self.ledger.next_stream
            agreement.confirm(self._mechanism.hosts, total, noise_multiplier, stream)
        return total

    def _release(self) -> None:
        total, settings = self._total, self.settings
        assert total is not None
        if total.indices != self._tied:
            self._tie(total.indices)
        try:
            bound = release(total, settings.noise_multiplier, settings.expected_batch_size, self._mechanism)
            if total.draw is not None and self.supply is not None:
                self._position = total.draw.turn.position + 1
                self.supply.stepped_on(total.draw)
        except BaseException:
            if self.banding and total.draw and total.draw.state is Draw.State.RELEASED:
                # The buffers may be half written. A new correlation pays for a new cycle.
                self._mechanism = dataclasses.replace(self._mechanism, noise=self.banding.noise())
            raise
        self._total, self.stage = None, Stage.RELEASED
        self.steps, self._taken = self.steps + 1, self._taken + 1
        if bound is not None:
            self.settings = dataclasses.replace(settings, clipping=settings.clipping.with_bound(bound, []))
        self.gradients.note()

    def _tie(self, indices: list[int]) -> None:
        spending.tie(self.tracker.root, self.ledger)
        self._tied = indices  # The parameters that were trainable then.

    # Dropping

    def discard(self) -> None:
        """Forget the gradients since the last step. A logical batch's earlier microbatches are kept."""
        if self.stage is Stage.SPOILED or any(batch.summed for batch in self._pending):
            self._abandon()
        self._drop_pending(thrown_away=True)

    def drop_logical_batch(self) -> bool:
        """Without a supply, only the user knows that a loop has ended. True if a sum was half done."""
        self.skips.clear()
        if half_done := self.supply is None and self.stage is Stage.SUMMING:
            self._drop_pending(thrown_away=False)
            self._abandon()
        return half_done

    def close(self) -> None:
        self._habits.warn_of_unfinished()
        self._habits.excuse()
        self._abandon()
        self._open, self.stage = None, Stage.CLOSED

    @contextlib.contextmanager
    def dropping_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._drop_pending(thrown_away=False)
            self._abandon()
            self._habits.excuse()
            if self.stage is not Stage.CLOSED:
                self.tracker.discard()
            raise

    def _drop_pending(self, *, thrown_away: bool) -> None:
        while self._pending:
            batch = self._pending.pop(0)
            if thrown_away and isinstance(found := self._matches.get(batch), Match):
                self._habits.discarded(found.microbatch.draw, certain=not found.by_count)
            batch.clear()

    def _abandon(self) -> None:
        total, self._total = self._total, None
        if total and total.draw and total.added > 1 and total.draw.state is Draw.State.FRESH:
            total.draw.state = Draw.State.ABANDONED
        if self.stage in (Stage.SUMMING, Stage.SPOILED):
            self.stage = Stage.IDLE

    # Saved state

    @property
    def progress(self) -> Progress:
        clipping = self.settings.clipping
        return Progress(
            self.steps, self._position, self.settings.noise_multiplier, clipping.bound, clipping.shares
        )

    @property
    def banding(self) -> Banding | None:
        return None if self.supply is None else self.supply.banding

    def band(self, banding: Banding) -> None:
        """From the next step on, sample and noise by this plan, in a new correlation."""
        assert self.supply is not None
        self.supply.banding, self.supply.sampling = banding, banding.sampling(self.supply.sampling)
        self._mechanism = dataclasses.replace(self._mechanism, noise=banding.noise())
        self._planned_after = self.ledger.brought_steps
        self.settings = dataclasses.replace(self.settings, noise_multiplier=banding.noise_multiplier)

    def resume(self, spent: Spent | None, progress: Progress | None) -> None:
        if progress is not None:
            self.steps, self._position = progress.steps, progress.position
            self._habits.excuse()
            if self.supply is not None:
                self.supply.resume_at(progress.position)
        if spent is not None:
            self.ledger.join(spent)
        if (banding := self.banding) is not None and self.ledger.brought_steps > self._planned_after:
            self.band(banding.resumed(self.ledger.history, self.steps))

    # What the batches are

    @property
    def open_batch(self) -> Batch | None:
        """That of the last forward pass, until a step takes it."""
        return None if self._open is None or self._open.phase is Phase.TAKEN else self._open

    @property
    def has_gradients(self) -> bool:
        return bool(self._pending) or self.stage is Stage.SPOILED

    def _microbatch_of(self, batch: Batch) -> Microbatch | None:
        found = self._matches.get(batch)
        return found.microbatch if isinstance(found, Match) else None

    def _draws(self) -> set[Draw | Batch]:
        """The logical batches that have pending gradients."""
        found = ((batch, self._matches.get(batch)) for batch in self._pending)
        return {
            batch if m is None else m.microbatch.draw for batch, m in found if not isinstance(m, Mismatch)
        }


def run_of(tracker: Tracker | None) -> Run | None:
    owner = None if tracker is None else tracker.owner
    return owner if isinstance(owner, Run) else None


def _read_grad_samples(batch: Batch) -> None:
    """With `grad_sample_mode="hooks"`, what the user left in `p.grad_sample` is what is clipped."""
    batch.held, batch.scale = {}, 1
    for index in batch.indices:
        values = getattr(batch.topology.parameters[index], "grad_sample", None)
        if not isinstance(values, Tensor) or values.shape != (
            batch.units,
            *batch.topology.places[index].shape,
        ):
            raise PrivacyError(
                f"The grad_sample of `{batch.topology.names[index]}` was removed or reshaped. Leave it as "
                "[records, *shape] until optimizer.step()."
            )
        batch.hold(index, DenseForm(marks.unmarked(values)))

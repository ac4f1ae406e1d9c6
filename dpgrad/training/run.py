"""The one owner of a step, from the draw to the update.

The loader traces each microbatch. The tracker asks the run which batch a forward pass belongs to, and tells
it when backward has reached one. `add` puts those batches into the logical batch's clipped sum, and `step`
releases that once it is complete. Whatever goes wrong on the way drops the sum, so nothing unaccounted is
left.
"""

import contextlib
import dataclasses
import enum
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dpgrad import kernels, torch_private
from dpgrad.distributed import Hosts
from dpgrad.distributed.topology import local_part
from dpgrad.errors import PrivacyError
from dpgrad.flow import Memory, Program, Scope, watch
from dpgrad.flow.recipes import Recipe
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
from dpgrad.training import matching, padded_inputs, plain_loop, spending, two_pass
from dpgrad.training.banding import Banding
from dpgrad.training.by_layer import ByLayer
from dpgrad.training.chance import Chance
from dpgrad.training.helpers import Helpers
from dpgrad.training.matching import Match, Mismatch
from dpgrad.training.passes import BOUND, Passes, Unsampled
from dpgrad.training.privacy_state import Progress
from dpgrad.training.released import ReleasedGradients
from dpgrad.training.setbacks import Setback, Setbacks
from dpgrad.training.settings import Settings
from dpgrad.training.strategy import Strategy
from dpgrad.training.supply import Supply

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
        trust_loss: bool = False,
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
        self._copies: dict[int, int] = {}  # The rows of each record, in each of them.
        self.memory = None if as_written else Memory(tracker.loss_reduction)
        self._found: Match | Mismatch | None = None  # What the running forward pass is on.
        self._given: Scope | None = None  # That of its inputs, even if they do not match it.
        self.unfollowed: str | None = None  # Why its rows are not known, where one unit alone would do.
        self._owned = self._alone = False  # Whether `Updates` runs the loss, and on one unit at a time.
        self._loop = plain_loop.PlainLoop(ledger, randomness.name, trusted=trust_loss)
        self.setbacks = Setbacks(self._mechanism.hosts, topology)
        self.chance, self.helpers = Chance(tracker, randomness, ledger), Helpers()
        self._passes, self._program = (
            (Passes(), Program()) if supply is None else (supply.passes, supply.program)
        )
        self._passes.keeps_waiting = trust_loss
        self._program.chance, self._program.shortcut = _weakly(self.chance.secret), self.helpers.shortcut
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
        found, self._given = self._match(arguments, rows), matching.scope_in(arguments)
        together = self.tracker.topology.in_lockstep
        now = Occasion(self._taken + 1, self.largest_batch == rows == 1, call=self._calls)
        now = now._replace(unsound=lambda: plain_loop.VOID * self.void())
        now = now._replace(on_any_rank=lambda flag: self.setbacks.on_any_rank(flag)[0]) if together else now
        self._calls += 1
        listed = isinstance(found, Match) and matching.as_list(arguments, found.microbatch)
        if self._alone:
            whole = isinstance(found, Mismatch) and not found.shown and (scope := self._scope_for(arguments))
            found = Match(scope, (0,)) if whole and scope else found
            now = now._replace(one_unit=bool(whole), always_one_row=bool(whole) or rows == 1)
        self._found = found
        if isinstance(found, Mismatch):
            self.unfollowed = self.unfollowed if found.shown else found.reason
            return now._replace(mismatch=found.reason if found.other_size else None)
        if found is None or now.one_unit:
            return now
        self.unfollowed = listed or self.unfollowed
        shown = padded_inputs.shown(found.paddings, arguments, rows, self.tracker.inputs.dim)
        found.scope.doubt = shown.doubt or found.scope.doubt
        if found.copies and self._copies.setdefault(now.call, found.copies) != found.copies:
            found.scope.doubt = "each record has another number of rows than in an earlier batch"
        by_mask = (
            rows > found.microbatch.rows if found.paddings else not found.traced or bool(found.scope.longest)
        )
        return now._replace(
            mismatch=listed or None, paddings=shown.paddings, padded_inputs=shown.seen, by_mask=by_mask
        )

    def batch_for(self, rows: int, plan: Plan) -> tuple[Batch, Sequence[int] | None]:
        """A second forward pass on the same records adds to the first one's gradients."""
        if self.stage is Stage.RELEASED:
            self.gradients.drop()
            self.stage = Stage.IDLE
        self.strategy.before_forward(self.tracker.plans.newest)
        found, batch, indices = self._found, self.open_batch, plan.indices
        order = found.order if isinstance(found, Match) else None
        if batch is not None and batch.indices == indices:
            earlier = self._matches.get(batch)
            if batch.rows == rows and self._continues(batch, found):
                return batch, earlier.order if isinstance(earlier, Match) else order
            if isinstance(found, Match) and found.microbatch is self._microbatch_of(batch):
                self.unfollowed = (
                    "The model ran on one batch twice, with its rows in two orders or numbers. Keep one "
                    "order, or join all the rows for one call, with torch.cat."
                )
                found, order = Mismatch(self.unfollowed), None
        batch = self._new_batch(rows, indices, found)
        batch.timed = self.settings.noise_multiplier > 0 and not self._mechanism.randomness.seeded
        if isinstance(found, Mismatch):
            self._matches[batch], batch.scope.done = found, True
        else:
            self._open = batch
        if isinstance(found, Match) and self.supply is not None:
            assert self.memory is not None
            self.memory.rows_vary = found.microbatch.rows_vary or self._owned
            self._matches[batch], batch.scope = found, found.scope
            self._passes.ran(found.scope)
        else:
            batch.scope.program = self._program
        if plan.half_precision and self.tracker.loss_reduction == "mean" and batch.scope.boosted is None:
            batch.scope.boost = batch.scope.rows
        self._settle_earlier(self._microbatch_of(batch))
        return batch, order

    def forward_context(self) -> contextlib.AbstractContextManager[Any]:
        return self.chance.secret("model")

    def _new_batch(self, rows: int, indices: list[int], found: Match | Mismatch | None) -> Batch:
        if not isinstance(found, Match):
            return self.tracker.new_batch(rows, indices)
        if len(found.order) >= found.microbatch.rows:
            return self.tracker.new_batch(rows, indices, found.real, found.grouping)
        # A user's records count as one row. Their gradient is the mean of those records'.
        share = 1 if self.tracker.loss_reduction == "mean" else 1 / found.microbatch.rows
        return Batch(self.tracker.topology, indices, 1, share)

    def _scope_for(self, arguments: Any) -> Scope | None:
        """Inputs that come from none, such as a GAN's fakes, go with the batch whose turn it is."""
        batch = self.open_batch
        running = (
            batch.scope if batch is not None and batch in self._matches and not batch.scope.done else None
        )
        waiting = self._passes.next_up
        if running is not None and waiting is not None and self._passes.has_moved_on:
            running = None
        return matching.scope_in(arguments) or running or waiting

    def _match(self, arguments: Any, rows: int) -> Match | Mismatch | None:
        dim = self.tracker.inputs.dim
        if self.supply is None:  # Another run's loader still says which rows are padding.
            scope = matching.scope_in(arguments)
            padded = scope is not None and scope.microbatch.real < scope.microbatch.rows
            return matching.match(scope, arguments, rows, dim) if scope and padded else None
        scope = self._scope_for(arguments)
        if scope is None or not self.supply.made(scope.microbatch.draw):
            return Mismatch(matching.FOREIGN)
        return matching.match(scope, arguments, rows, dim)

    def _continues(self, batch: Batch, found: Match | Mismatch | None) -> bool:
        if self.supply is None:
            return self._same_records and batch.phase is Phase.OPEN
        earlier = self._matches.get(batch)
        if not isinstance(found, Match) or not isinstance(earlier, Match) or found.scope is not earlier.scope:
            return False
        return found.order == earlier.order or not found.traced

    def _settle_earlier(self, microbatch: Microbatch | None) -> None:
        """Hold no forms longer than a step could use them."""
        if len(self._draws()) > 1:
            self._drop_pending()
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
        self._passes.gradients(held=True)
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
        with watch.paused(), self.dropping_on_failure():
            summed = self._total is not None and self._total.is_complete and not self._pending
            last = summed or self.add(learning_rates)
            if last:
                self._release()
        return last

    @torch.no_grad()
    def add(self, learning_rates: Sequence[Any] = ()) -> bool:
        """Add the batches since the last call to the sum. True if that completed it."""
        self._calls = 0
        with watch.paused():
            self._refuse_misuse()
            last = not (self.skips and self.skips.popleft())
            microbatch = self._microbatch_of(self._pending[-1])
            if microbatch is not None:
                self._passes.before_step(microbatch, {} if self._owned else self._scheduled(learning_rates))
            for batch in list(self._pending):
                own = self._microbatch_of(batch)
                last = last if own is None else own.last
                self._take(batch, last=last)
            if microbatch is not None and not self._owned:
                self._passes.after_step(microbatch)
        return last

    # For `Updates`

    @contextlib.contextmanager
    def owned(self, *, alone: bool) -> Iterator[None]:
        """Meanwhile the caller judges each loss itself, and runs one unit at a time if `alone`."""
        if self._loop.waits:
            raise PrivacyError(plain_loop.UNCONFIRMED)
        self._owned, self._alone, self.unfollowed = True, alone, None
        try:
            with self.dropping_on_failure():
                yield
        finally:
            self._owned = self._alone = False

    def judged(self, scope: Scope) -> tuple[Recipe, str | None]:
        """After backward: the loss's recipe, and why it is not shown to be a sum of per-record terms."""
        self._refuse_misuse()
        for batch in self._pending:
            if isinstance(found := self._matches.get(batch), Mismatch):
                raise PrivacyError(found.reason)
        batch = self._pending[-1]
        recipe, verdict = Recipe(scope.rows, frozenset(batch.uses)), batch.verdict
        if batch.scope is not scope:
            raise PrivacyError(matching.FOREIGN)
        if refusal := (not verdict.misweighted and verdict.refusal) or plain_loop.from_other_records(
            batch, recipe
        ):
            raise PrivacyError(refusal)
        if verdict.earlier and self.void():
            raise PrivacyError(f"{verdict.refusal} {plain_loop.VOID}")
        doubt = verdict.refusal or plain_loop.doubt_in(batch)
        if doubt is None or self._alone:
            self.tracker.refuse_faults(batch)
        return recipe, doubt

    def void(self) -> bool:
        """This run's steps so far have no finite epsilon. True if there are any."""
        return self.ledger.void(self._mechanism.randomness.name)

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
            BOUND: [self.settings.clipping.bound],
        }

    def _take(self, batch: Batch, *, last: bool) -> None:
        """Clip the batch's records and add them to the sum, as far as backward has not done that."""
        self._pending.remove(batch)
        batch.backlog.catch_up()
        summed, batch.phase = batch.summed, Phase.TAKEN
        by_layer, batch.receiver = batch.receiver, None
        if isinstance(found := self._matches.get(batch), Mismatch):
            batch.refusal = found.reason
        elif found is not None and found.microbatch.draw.state is Draw.State.RELEASED:
            batch.refusal = matching.FOREIGN
        if batch.scope.microbatch is not None or self.supply is None:
            watch.end(batch.scope)
        self.tracker.refuse_faults(batch)
        self.tracker.refuse_hooks(batch.indices)
        if self.memory is not None and not self._owned:
            self._loop.judge(batch)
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
        total.vouched |= self._loop.trusted and not self._owned
        total.unconfirmed = not (self._loop.confirmed or self._owned)

    def _begun(self, batch: Batch, *, last: bool, alone: bool = False) -> ClippedSum:
        """`alone` says that the other ranks may not be here yet."""
        batch.refuse_changed_factors()
        microbatch, settings, total = self._microbatch_of(batch), self.settings, self._total
        if (
            total is None
            or total.draw is not (microbatch and microbatch.draw)
            or (microbatch and not microbatch.part)
        ):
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
        self._drop_pending()

    def drop_logical_batch(self) -> bool:
        """Without a supply, only the user knows that a loop has ended. True if a sum was half done."""
        self.skips.clear()
        if half_done := self.supply is None and self.stage is Stage.SUMMING:
            self._drop_pending()
            self._abandon()
        return half_done

    def close(self) -> None:
        self._passes.warn_of_unfinished()
        self._passes.excuse()
        self._abandon()
        self._end_watch()
        self.stage = Stage.CLOSED

    @contextlib.contextmanager
    def dropping_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._calls = 0
            self._drop_pending()
            self._abandon()
            if not isinstance(error, Setback):
                self._passes.excuse(error)
            if self.stage is not Stage.CLOSED:
                self.tracker.discard()
            self._end_watch()
            if isinstance(error, PrivacyError) and type(error) is not PrivacyError:
                voided = isinstance(error, Unsampled) and self.void()
                raise PrivacyError(f"{error} {plain_loop.VOID}" if voided else str(error)) from None
            raise

    def _end_watch(self) -> None:
        scopes = None if self._open is None else self._open.scope, self._given
        self._open = self._given = None
        for scope in scopes:
            if scope is not None and scope.program is self._program:
                watch.end(scope)

    def _drop_pending(self) -> None:
        self._passes.gradients(held=False)
        while self._pending:
            batch = self._pending.pop(0)
            batch.clear()
            if self.supply is None:
                watch.end(batch.scope)

    def _abandon(self) -> None:
        """Nothing of it was released, so its draw may be run again from the start."""
        self._total = None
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
            self._passes.excuse()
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
    batch.held = {}
    batch.unscale()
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
        batch.hold(index, DenseForm(values))


def _weakly(method: Callable[[str], Any]) -> Callable[[str], Any]:
    """The loader must not keep the model alive."""
    reference = weakref.WeakMethod(method)
    return lambda purpose: (reference() or contextlib.nullcontext)(purpose)

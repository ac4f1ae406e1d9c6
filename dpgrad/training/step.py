"""One private step, from top to bottom.

1. `Updates.sum` takes a logical batch from the loader, in microbatches of whole units.
2. `Updates._add` runs the loss and backward on each. That leaves its units' gradients apart, as forms.
3. `checks.verdict` says whether those are the gradients that each unit would have alone.
4. `Stepper.add` clips each unit's gradient, and adds it to the logical batch's `ClippedSum`.
5. `Stepper.step` hands the complete sum to `release`, which accounts for it and adds the noise.

A unit's gradient is defined as that of the loss on the unit, collated alone. So where step 3 proves nothing,
the logical batch starts again with one unit in each microbatch, as `shares.single_units` cuts it. The collate
function, the loss and the model then see no other unit, and their random draws come fresh from the secret key
(`fetching.py`, `secret_seeds.py`). So one more unit adds one clipped gradient to the sum and changes no
other, which is all that `mechanism/` needs. A rank with no unit left runs the first record as padding, at
weight 0.

That assumes that neither the loss nor the model carries records from one call to the next. Dry runs look for
such state, and refuse it where they find it.

A plain loop takes its own batches and runs its own backward, and enters at `Stepper.step`. It cannot be made
to start again, so what is unproven there is refused. Whatever goes wrong drops the sum, of which nothing has
left.
"""

import contextlib
import dataclasses
import enum
import gc
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from dpgrad import checks, torch_private
from dpgrad.checks import escape_guard
from dpgrad.checks.dry_runs import DryRuns
from dpgrad.checks.flow import Scope, Verdict, watch
from dpgrad.checks.followed import FollowedBatch
from dpgrad.checks.forward_passes import ForwardPasses
from dpgrad.checks.matching import FOREIGN, Mismatch
from dpgrad.checks.owned_loss import OwnedLoss
from dpgrad.checks.passes import BOUND, Passes, Unsampled
from dpgrad.checks.plain_loop import UNCONFIRMED, PlainLoop
from dpgrad.checks.tracker import Tracker
from dpgrad.distributed.replicas import Replicas
from dpgrad.distributed.topology import local_part
from dpgrad.errors import PrivacyError
from dpgrad.grad_sample.batch import Phase
from dpgrad.mechanism import agreement
from dpgrad.mechanism.clipped_sum import ClippedSum
from dpgrad.mechanism.ledger import Ledger
from dpgrad.mechanism.release import Mechanism, release
from dpgrad.mechanism.sampling import LogicalBatch
from dpgrad.training import spending
from dpgrad.training.loader import BatchStream, PrivateLoader
from dpgrad.training.retries import Retries, Retry, Trigger
from dpgrad.training.secret_seeds import SecretSeeds
from dpgrad.training.settings import Settings
from dpgrad.training.source import BatchSource
from dpgrad.training.strategy import ByLayer, Strategy
from dpgrad.training.unit_losses import UnitLosses


class Loss(NamedTuple):
    """`compute(batch)` gives the loss. `key` is equal for losses that run the same code.

    `trial()` surrounds calls that must leave nothing behind, such as logs. `again` hears that all of this
    step's microbatches were dropped.
    """

    compute: Callable[[Any], Any]
    key: Any = None
    backward: Callable[[Tensor], None] = lambda loss: loss.backward()
    trial: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    again: Callable[[], None] = lambda: None


class Updates:
    """The loop behind `optimizer.updates`, the trainers, Lightning's callback and the command.

    With `places`, batches are moved to the model's device.
    """

    def __init__(self, stepper: "Stepper", loader: PrivateLoader, *, places: bool = True) -> None:
        self._stepper = stepper
        self.batches = BatchStream(loader, stepper.tracker.topology.device if places else None)
        self._known: dict[Any, OwnedLoss] = {}  # By the losses' keys.
        self._shares: dict[OwnedLoss, UnitLosses] = defaultdict(UnitLosses)

    def sum(self, loss: Loss) -> LogicalBatch:
        """Add up the next logical batch's clipped gradients. The optimizer's `step` then releases them."""
        stepper, batches = self._stepper, self.batches
        known = self._known.setdefault(loss.key, OwnedLoss(stepper.retries.on_any_rank))
        while True:
            try:
                with stepper.owned(one_unit=known.one_unit), torch.enable_grad():
                    return self._attempt(loss, known)
            except Retry as retry:
                trigger, reason, rows = retry.trigger, retry.reason, retry.rows
            except BaseException as error:
                batches.close(again=not isinstance(error, PrivacyError))  # Or the records could skip it.
                raise
            # Outside the handler, whose traceback holds the failed pass's memory.
            batches.close(again=True)
            torch_private.recover(stepper.tracker.topology.units)
            if trigger is Trigger.MEMORY:
                _make_room(batches.halve(rows), stepper.tracker.topology.device)
            else:
                known.one_unit = True
                _tell_of_single_units(reason)
            loss.again()

    def _attempt(self, loss: Loss, known: OwnedLoss) -> LogicalBatch:
        """What stops one rank in a `shared` block stops them all."""
        stepper, batches = self._stepper, self.batches
        logical_batch = batches.begin(one_unit=known.one_unit)
        dry_runs = DryRuns(stepper.tracker, batches.single_records(), loss.compute, loss.trial)
        with known.logical_batch(dry_runs, after_steps=stepper.steps_here > 0):
            for batch, scope in batches.microbatches():
                self._add(loss, known, batch, scope)
            # Only now may the user's code run again: it could overwrite an input that a form still holds.
            with stepper.retries.shared(None):
                self._require(checks.verdict(dry_runs, known), known)
        self._shares[known].end_step()
        return logical_batch

    def _add(self, loss: Loss, known: OwnedLoss, batch: Any, scope: Scope) -> None:
        stepper, retries, microbatch = self._stepper, self._stepper.retries, scope.microbatch
        # A user's records stay together, so a smaller limit may not part these.
        most = microbatch.logical_batch.sampling.population.most_records
        rows = microbatch.rows if microbatch.rows > most and not known.one_unit else None
        with retries.shared(rows):
            shares = self._shares[known]
            shares.begin(scope, alone=known.one_unit or self.batches.limit == 1)
            watch.begin(scope)
            try:
                with stepper.seeds.secret("model"):
                    value = _checked(loss.compute(batch))
            except PrivacyError:  # It may be only for rows that could not be followed.
                self._require(Verdict(unproven=stepper.forward_passes.unfollowed), known)
                raise
            self._require(Verdict(unproven=stepper.forward_passes.unfollowed), known)
        with retries.shared(rows):
            with watch.paused():
                unit_losses, on_values = shares.of(value, scope, stepper.tracker.loss_reduction)
            loss.backward(value)
            with watch.paused():
                self._require(checks.verdict(stepper.gradients_of(scope), known).joined(on_values), known)
                if retries.is_local:  # Otherwise it has collectives, which no rank may miss.
                    stepper.add()
        if not retries.is_local:
            stepper.add()
        assert stepper.total is not None and stepper.total.tally is not None
        with watch.paused():
            stepper.total.tally.losses.append(unit_losses())

    def _require(self, verdict: Verdict, known: OwnedLoss) -> None:
        if verdict.refusal:
            raise self._stepper.refusal(verdict.refusal, earlier=verdict.earlier)
        if verdict.unproven and not known.one_unit:  # One unit needs no proof.
            raise Retry(Trigger.UNPROVEN, verdict.unproven)


class Stage(enum.Enum):
    IDLE = enum.auto()  # Nothing of the next logical batch is summed yet.
    SUMMING = enum.auto()  # Some of its microbatches are.
    SPOILED = enum.auto()  # Backward ran on several logical batches. Only `zero_grad` or a refusal ends this.
    RELEASED = enum.auto()  # Each parameter holds its noised gradient.
    CLOSED = enum.auto()  # The model was unwrapped, or belongs to another run.


@dataclass(eq=False, repr=False)
class Stepper:
    """Clips what backward has left into the logical batch's sum, and releases that once it is complete.

    `run.py` builds it, as a `Run`, and fills `pending` as backward reaches each batch.

    Without a `source`, the user's own batches are the logical batches, and are accounted at rate 1. Without a
    `plain_loop`, the loss is taken as it is written.
    """

    tracker: Tracker
    _settings: Settings
    mechanism: Mechanism
    source: BatchSource | None
    passes: Passes
    forward_passes: ForwardPasses
    plain_loop: PlainLoop | None
    strategy: Strategy
    retries: Retries
    replicas: Replicas
    seeds: SecretSeeds
    defer_reduction: bool

    stage: Stage = Stage.IDLE
    pending: list[FollowedBatch] = field(default_factory=list)  # Reached by backward, and not yet added.
    total: ClippedSum | None = None  # Exists while SUMMING.
    steps: int = 0  # The updates made so far,
    steps_here: int = 0  # those of them that this run made,
    position: int = 0  # and those in this epoch.
    skips: list[bool] = field(default_factory=list)  # Without a source: whether each coming step only adds.
    tied: list[int] | None = None  # The parameters that were trainable when the model got the ledger.
    process: int = field(default_factory=os.getpid)
    metrics: Tensor | None = None  # The last step's, with noise, if the library ran it.
    _next_bound: Callable[[], float] | None = None  # Under adaptive clipping. It waits for the last step.

    @property
    def settings(self) -> Settings:
        """The forward pass does not ask, so a GPU has work queued while the next bound comes from it."""
        if (bound := self._next_bound) is not None:
            clipping = self._settings.clipping.with_bound(bound(), [])
            self.settings = dataclasses.replace(self._settings, clipping=clipping)
        return self._settings

    @settings.setter
    def settings(self, value: Settings) -> None:
        self._settings, self._next_bound = value, None

    @property
    def ledger(self) -> Ledger:
        return self.mechanism.ledger

    @torch.no_grad()
    def step(self, learning_rates: Sequence[Any] = ()) -> bool:
        """`add` what is pending. True if the sum is then complete, and so released."""
        with watch.paused(), self.dropping_on_failure():
            summed = self.total is not None and self.total.is_complete and not self.pending
            last = summed or self.add(learning_rates)
            if last:
                self._release()
        return last

    @torch.no_grad()
    def add(self, learning_rates: Sequence[Any] = ()) -> bool:
        """Add the batches since the last call to the sum. True if that completed it."""
        self.forward_passes.count, owned = 0, self.forward_passes.owned
        with watch.paused():
            self._refuse_misuse()
            last = not (self.skips and self.skips.pop(0))
            microbatch = self.pending[-1].microbatch
            if microbatch is not None:
                self.passes.before_step(microbatch, {} if owned else self._scheduled(learning_rates))
            for batch in list(self.pending):
                last = last if batch.microbatch is None else batch.microbatch.last
                self._clip(batch, last=last)
            if microbatch is not None and not owned:
                self.passes.after_step(microbatch)
        return last

    def _clip(self, batch: FollowedBatch, *, last: bool) -> None:
        """Clip the batch's units and add them to the sum, as far as backward has not done that."""
        self.pending.remove(batch)
        batch.backlog.catch_up()
        summed, batch.phase = batch.summed, Phase.TAKEN
        by_layer, batch.receiver = batch.receiver, None
        if batch.scope.microbatch is not None or self.source is None:
            watch.end(batch.scope)
        if fault := escape_guard.fault_in(batch) or escape_guard.hook_in(batch):
            raise PrivacyError(fault)
        loop = None if self.forward_passes.owned else self.plain_loop
        if loop is not None:
            self._require_sound(batch, loop)
        if not summed and self.tracker.dense and batch is self.tracker.latest:
            batch.read_grad_samples()  # `p.grad_sample` holds no other batch.
        total = self._agreed(self.total if summed else self._sum_for(batch))
        if not summed:
            # Each unit's squared norms give its clip factor, and the same forms are then added with that.
            total.begin(last=last)
            total.weigh(batch.measures(), batch.scale, batch.real)
            total.add_all(batch.held)
        elif isinstance(by_layer, ByLayer):
            by_layer.finish()
        if summed and last and self.strategy.uncoordinated:
            total.reduce()
        total.vouched |= loop is not None and loop.trusted
        total.unconfirmed = loop is not None and not loop.confirmed

    def _require_sound(self, batch: FollowedBatch, loop: PlainLoop) -> None:
        """A first step that only this microbatch could confirm gets its epsilon now."""
        verdict = checks.verdict(batch, loop)
        if verdict.refusal:
            raise self.refusal(verdict.refusal, earlier=verdict.earlier)
        if verdict.unproven:
            reason = f"This step cannot be shown to be sound: {verdict.unproven}."
            raise PrivacyError(f"{self.refusal(reason, earlier=verdict.earlier)} {_REMEDY}")
        if loop.confirmed:
            self.ledger.reinstate(self.mechanism.randomness.name)

    def _sum_for(self, batch: FollowedBatch) -> ClippedSum:
        """That of its logical batch, whose next microbatch it has to be."""
        batch.refuse_changed_factors()
        microbatch, settings, total = batch.microbatch, self.settings, self.total
        if (
            total is None
            or total.logical_batch is not (microbatch and microbatch.logical_batch)
            or (microbatch and not microbatch.part)
        ):
            self._drop_sum()
            topology = self.tracker.topology
            options = {"defer_reduction": self.defer_reduction, "metered": self.forward_passes.owned}
            total = ClippedSum(
                topology, batch.indices, microbatch, settings.clipping, settings.divisor, **options
            )
            self.total, self.stage = total, Stage.SUMMING
        total.admit(microbatch, batch.indices)
        return total

    def _agreed(self, total: ClippedSum | None) -> ClippedSum:
        """No rank has failed, and all have the same logical batch. Only then may anything be reduced."""
        assert total is not None
        self.retries.on_any_rank()
        if not total.agreed:
            noise_multiplier, stream = self.settings.noise_multiplier, self.ledger.next_stream
            agreement.confirm(self.mechanism.hosts, total, noise_multiplier, stream)
        return total

    def _release(self) -> None:
        total, settings, source = self.total, self.settings, self.source
        assert total is not None
        if total.indices != self.tied:
            spending.tie(self.tracker.root, self.ledger)
            self.tied = total.indices
        logical_batch = total.logical_batch
        self.replicas.confirm(self.steps_here + 1, total.indices)
        try:
            self._next_bound, self.metrics = release(
                total, settings.noise_multiplier, settings.expected_batch_size, self.mechanism
            )
            if logical_batch is not None and source is not None:
                self.position = logical_batch.index.position + 1
                source.stepped_on(logical_batch)
        except BaseException:
            if source and source.correlation and logical_batch and logical_batch.is_released:
                # The buffers may be half written. A new correlation pays for a new cycle.
                self.mechanism = dataclasses.replace(self.mechanism, noise=source.correlation.noise())
            raise
        self.total, self.stage = None, Stage.RELEASED
        self.steps, self.steps_here = self.steps + 1, self.steps_here + 1

    # Refusing

    @contextlib.contextmanager
    def owned(self, *, one_unit: bool) -> Iterator[None]:
        """Meanwhile `Updates` asks for each verdict itself, and may run `one_unit` at a time."""
        if self.mechanism.randomness.name in self.ledger.suspended:
            raise PrivacyError(UNCONFIRMED)
        with self.forward_passes.of_owned_loss(one_unit=one_unit), self.dropping_on_failure():
            yield

    def gradients_of(self, scope: Scope) -> FollowedBatch:
        """What backward has left, which must be for this microbatch unless it is to be refused."""
        self._refuse_misuse()
        batch = next((batch for batch in self.pending if isinstance(batch.match, Mismatch)), self.pending[-1])
        if batch.scope is not scope and not isinstance(batch.match, Mismatch):
            raise PrivacyError(FOREIGN)
        return batch

    def refusal(self, reason: str, *, earlier: bool) -> PrivacyError:
        """If the reason holds for `earlier` steps too, the ledger now has no finite epsilon for them."""
        voided = earlier and self.retries.void()
        return PrivacyError(f"{reason} {_VOID}" if voided else reason)

    def _refuse_misuse(self) -> None:
        if self.stage is Stage.CLOSED:
            raise PrivacyError(_CLOSED)
        parameters = self.tracker.topology.parameters
        if self.process != os.getpid() and any(local_part(p.detach()).is_shared() for p in parameters):
            raise PrivacyError(_FORKED)
        if self.stage is Stage.SPOILED or self._has_several_logical_batches():
            raise PrivacyError(_SEVERAL)
        if not self.pending:
            stray = self.stage is not Stage.RELEASED and escape_guard.gradient_in(self.tracker.topology)
            raise PrivacyError(f"{_NO_BACKWARD} {stray}" if stray else _NO_BACKWARD)

    def _has_several_logical_batches(self) -> bool:
        matched = (batch for batch in self.pending if not isinstance(batch.match, Mismatch))
        return len({batch.microbatch.logical_batch if batch.microbatch else batch for batch in matched}) > 1

    def _scheduled(self, learning_rates: Sequence[Any]) -> dict[str, Sequence[Any]]:
        return {
            "learning rate": learning_rates,
            "noise multiplier": [self.settings.noise_multiplier],
            BOUND: [self.settings.clipping.bound],
        }

    # Dropping

    @contextlib.contextmanager
    def dropping_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._drop_pending()
            self._drop_sum()
            if not isinstance(error, Retry):
                self.passes.excuse(error)
            if self.stage is not Stage.CLOSED:
                self.tracker.discard()
            self.forward_passes.forget()
            if isinstance(error, PrivacyError) and type(error) is not PrivacyError:
                plain = self.refusal(str(error), earlier=isinstance(error, Unsampled))
                plain.__suppress_context__, plain.__notes__ = True, getattr(error, "__notes__", [])
                self._raise_on_all_ranks(plain)
            self._raise_on_all_ranks(error)

    def _raise_on_all_ranks(self, error: BaseException) -> NoReturn:
        try:
            self.retries.tell(error)
            raise error
        finally:
            del error  # Its traceback holds this frame.

    def _drop_pending(self) -> None:
        self.passes.gradients(held=False)
        while self.pending:
            batch = self.pending.pop(0)
            batch.clear()
            if self.source is None:
                watch.end(batch.scope)

    def _drop_sum(self) -> None:
        """Nothing of it was released, so its logical batch may be run again from the start."""
        self.total = None
        if self.stage in (Stage.SUMMING, Stage.SPOILED):
            self.stage = Stage.IDLE


# What the user is told

_VOID = "That holds for the steps so far too, so they have no finite epsilon."
_REMEDY = (
    "Give the loss to `for update in optimizer.updates(loss_fn)`, which can run one record at a time. Or, if "
    "you vouch that each record's gradient depends on that record alone, pass trust_loss=True, which the "
    "report will state."
)
_CLOSED = (
    "This optimizer's model was unwrapped, or made private again with another optimizer. Use the optimizer "
    "that the latest make_private returned."
)
_FORKED = (
    "This process was forked after make_private and shares the weights with others, whose engines would not "
    "count its steps. Train in one process, or use DistributedDataParallel."
)
_SEVERAL = (
    "backward() ran on several batches since the last step. A record may be in more than one of them, so its "
    "influence would not be bounded. Step after each batch; for a larger one, raise batch_size and set "
    "max_physical_batch_size."
)
_NO_BACKWARD = (
    "step() was called, but no backward() has gone through the model since the last step or zero_grad(). "
    "Call the model, then loss.backward(), then step(). Its parts and other methods can be called in its "
    "place only on a batch of the loader that make_private returned, before that batch's step."
)


def _checked(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor):
        found = f"a {type(loss).__name__}"
    elif loss.numel() != 1:
        found = f"a tensor of shape {list(loss.shape)}"
    elif not loss.requires_grad:
        found = "a tensor without a gradient"
    else:
        return loss
    raise TypeError(
        f"loss_fn must return the loss, a tensor of one value that comes from the model, but gave {found}. "
        "Return the mean of the records' losses, and do not call backward(), item() or detach() on it."
    )


def _make_room(limit: int, device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
    warnings.warn(
        f"A microbatch ran out of memory, so they now have at most {limit} records. The updates are the "
        "same. To spare the retries, set max_physical_batch_size.",
        stacklevel=2,
    )


def _tell_of_single_units(reason: str) -> None:
    warnings.warn(
        "The loss now runs on one unit at a time. That is exact, but each unit takes a forward and a "
        "backward pass of its own, which on a GPU can be many times slower. The cause: "
        f"{reason.rstrip('.')}. For whole microbatches, write that part in torch's own operations, as a mean "
        "of per-record terms.",
        stacklevel=3,
    )

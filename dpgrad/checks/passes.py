"""The loop's passes over the loader. Each logical batch that one yields must be stepped on, in its turn.

The accountant assumes that the records have no say in which steps are taken. So a skipped batch is refused,
and one that is left without its update begins the next pass again.
"""

import threading
import warnings
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from scipy.special import rel_entr
from torch import Tensor

from dpgrad import accelerated, torch_private
from dpgrad.checks.flow import Scope
from dpgrad.checks.flow.trace import forget_constants
from dpgrad.errors import PrivacyError
from dpgrad.mechanism.sampling import BatchIndex, LogicalBatch, Microbatch

_REMEDY = (
    "Run `for batch in loader` to its end, and leave it only right after optimizer.steps has grown. Do not "
    "call next(iter(loader)) for each step, or stop after len(loader) batches."
)
_UNFINISHED = f"A logical batch was left after {{}} of its {{}} microbatches, so it made no update. {_REMEDY}"
SKIPPED = (
    "A batch of the private loader was skipped, or its gradients were thrown away, so the records could "
    "decide which steps are taken. Step on every batch, also on a small one: a record with NaN does no harm. "
    "To evaluate, use the original loader or torch.no_grad(). Then begin the loop again."
)
BOUND = "clipping bound"
# By Chernoff's bound, an honest loop passes this at a step with a probability below 2 exp(-26), or 1e-11.
_SURPRISE = 26
_MOST_WAITING, _MOST_PASSES, _MOST_REPEATS = 4096, 64, 100


@dataclass(eq=False)
class Pass:
    batches: deque[LogicalBatch] = field(default_factory=deque)  # Those that it has yielded, in order.
    waiting: deque[Scope] = field(default_factory=lambda: deque(maxlen=_MOST_WAITING))  # For the model.
    # Their places in it. Another pass may begin with one of them meanwhile.
    places: weakref.WeakKeyDictionary[LogicalBatch, BatchIndex] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    last: Microbatch | None = None  # The last that it has yielded,
    thread: int = 0  # and to which thread.
    live: bool = True
    finished: bool = False
    stepped: bool = False
    looks_ahead: bool = False
    restarted: bool = False  # Whether another pass began while this one was inside a logical batch.


class Passes:
    def __init__(self) -> None:
        self.prepared = False  # Whether Accelerate has prepared the loop's loader.
        self.keeps_waiting = False  # Whether a batch that is rebuilt outside torch may outlive its pass.
        self.has_moved_on = False  # Whether the loop has taken a batch since the model last ran.
        self._all: weakref.WeakKeyDictionary[Microbatch, Pass] = weakref.WeakKeyDictionary()
        self._recent: list[Pass] = []  # Those that may yet matter.
        self._excused: weakref.WeakSet[LogicalBatch] = weakref.WeakSet()
        self._begun: tuple[LogicalBatch, Pass] | None = (
            None  # The model has run on it, and it is not released.
        )
        self._has_gradients = False  # Whether backward has, too.
        self._unfinished: Microbatch | None = (
            None  # The last that was stepped on, unless it ended its logical batch.
        )
        self._restarts = 0
        self._repeats = 0  # Passes that have begun with the same logical batch.
        self._drawn = self._chances = 0  # Units in the batches that were stepped on, and eligible.
        self._settings: tuple[LogicalBatch, dict[str, Any]] | None = None  # At the last step.
        self._bound_moved = False  # Whether it did between the last two microbatches of one logical batch.

    # The loader

    def begin(self) -> tuple[Pass, LogicalBatch | None]:
        """A new pass, and the logical batch with which it has to begin, if any.

        The pass that has that batch may be live, as an interrupted one is while a traceback holds it.
        """
        forget_constants()  # Those made after a peek at a batch are no part of this pass's losses.
        kept = [own for own in self._recent if own.live or own.waiting or (own.stepped and self._owed(own))]
        self._recent = [*kept[-_MOST_PASSES:], new := Pass()]
        if self._begun is not None and self._begun[0].is_released:
            self._begun = None
        if self._begun is None or self._begun[1].finished:
            return new, None
        unfinished, self._unfinished, left = self._unfinished, None, self._begun[1]
        if unfinished is not None and not left.restarted:
            self._restarts, left.restarted = self._restarts + 1, True
        if unfinished is not None and self._restarts > 1:
            self._restarts = 0
            raise PrivacyError(_UNFINISHED.format(unfinished.part + 1, unfinished.parts))
        self._repeats += 1
        if self._repeats > _MOST_REPEATS:
            self._repeats = 0
            raise PrivacyError(SKIPPED)
        return new, self._begun[0]

    def repeat(self, logical_batch: LogicalBatch) -> None:
        """The next pass begins with it, though the model may not have run on it yet."""
        self._begun, self._unfinished = (logical_batch, Pass(live=False)), None

    def owed_before(self, own: Pass, unread: LogicalBatch) -> LogicalBatch | None:
        """Where to go on after a pass that ended at a failed read. None if a later pass has begun."""
        return next(iter(self._owed(own)), unread) if own is self._recent[-1] else None

    def hand_out(self, own: Pass, scope: Scope) -> None:
        microbatch = own.last = scope.microbatch
        own.thread, self._all[microbatch] = threading.get_ident(), own
        own.waiting.append(scope)
        self.has_moved_on = True
        if microbatch.part == 0:
            own.batches.append(microbatch.logical_batch)
            own.places[microbatch.logical_batch] = microbatch.logical_batch.index

    def finish(self, own: Pass) -> None:
        """The pass has no more batches. No later step of it will show that its last ones were skipped."""
        own.finished = True
        begun = self._begun is not None and self._begun[1] is own
        only = own.last is not None and own.last.logical_batch.sampling.steps_per_epoch == 1
        own.stepped |= only and begun  # With one batch in each pass, no other step shows that it trains.
        may_follow = own.looks_ahead or (
            begun and (self._has_gradients or only) and len(self._owed(own)) == 1
        )
        if self._owed(own) and not may_follow and own.stepped:
            self.excuse()
            raise PrivacyError(self._skipped())

    def leave(self, own: Pass, *, after_its_length: bool) -> None:
        """The pass is over, perhaps after exactly `len(loader)` microbatches."""
        own.live, last, own.last = False, own.last, None
        if not (self.keeps_waiting or own.looks_ahead):
            own.waiting.clear()
        if own.finished or last is None:
            return
        is_free = self._begun is None or self._begun[0].is_released
        if is_free and self._owed(own) and not any(other.live for other in self._recent):
            self._begun = own.batches[0], own  # Or leaving the loop and beginning it again would skip it.
        if self._unfinished is not None and self._all.get(self._unfinished) is own:
            self._restarts += after_its_length
            self.warn_of_unfinished()
        elif (
            after_its_length
            and not self._owed(own)
            and last.logical_batch.index.position + 1 < last.logical_batch.sampling.steps_per_epoch
        ):
            warnings.warn(
                "The loop left the private loader after len(loader) microbatches. That length counts logical "
                f"batches, and only {last.logical_batch.index.position + 1} of them were trained on. "
                + _REMEDY,
                stacklevel=3,
            )

    def warn_of_unfinished(self) -> None:
        if (unfinished := self._unfinished) is not None:
            warnings.warn(_UNFINISHED.format(unfinished.part + 1, unfinished.parts), stacklevel=3)

    # The model

    @property
    def next_up(self) -> Scope | None:
        """The microbatch whose turn it is, for inputs that do not say which they come from."""
        passes = sorted((own for own in self._recent if own.waiting), key=lambda own: own.live)
        return passes[-1].waiting[0] if passes else None

    def ran(self, scope: Scope) -> None:
        """The model has run on it, so neither it nor those before it wait any longer."""
        own, logical_batch = self._all[scope.microbatch], scope.microbatch.logical_batch
        self.has_moved_on = False
        while own.waiting and own.waiting[0].number <= scope.number:
            own.waiting.popleft()
        if not logical_batch.is_released and (self._begun is None or self._begun[1] is not own):
            self._begun, self._has_gradients = (logical_batch, own), False

    def gradients(self, *, held: bool) -> None:
        self._has_gradients = held

    # The step

    def before_step(self, microbatch: Microbatch, settings: dict[str, Sequence[Any]]) -> None:
        """`settings` are those that a scheduler may change, by name."""
        logical_batch, own, unfinished = microbatch.logical_batch, self._all[microbatch], self._unfinished
        if logical_batch.is_released:
            return
        own.stepped, logical_batch.index = True, own.places[logical_batch]
        own.looks_ahead |= own.thread != threading.get_ident() or own.last not in (None, microbatch)
        if unfinished is not None and unfinished.logical_batch is not logical_batch:
            raise PrivacyError(_UNFINISHED.format(unfinished.part + 1, unfinished.parts))
        earlier = [other for other in self._recent if other.finished and other.stepped and other is not own]
        if (
            self._owed(own) and own.batches[0] is not logical_batch and logical_batch not in self._excused
        ) or any(self._owed(other) for other in earlier):
            for other in earlier:
                other.batches.clear()
            raise _Skipped(self._skipped())
        self._watch_schedules(microbatch, settings)
        if microbatch.last:
            self._watch_sizes(logical_batch)

    def after_step(self, microbatch: Microbatch) -> None:
        self._unfinished = None if microbatch.last else microbatch
        self._repeats = 0

    def released(self) -> None:
        self._begun, self._unfinished, self._restarts, self._repeats = None, None, 0, 0

    def excuse(self, error: BaseException | None = None) -> None:
        """The user knows that the running logical batch is lost, to a refusal or to a checkpoint."""
        if isinstance(error, _Skipped):
            self._begun = self._unfinished = None
        elif self._begun is not None and (error is None or isinstance(error, PrivacyError)):
            self._excused.add(self._begun[0])
            self.released()
        else:  # After an interruption, the next pass begins with it.
            self._unfinished = None

    def _owed(self, own: Pass) -> deque[LogicalBatch]:
        """The pass's logical batches from the first that has had no step."""
        while own.batches and (own.batches[0].is_released or own.batches[0] in self._excused):
            own.batches.popleft()
        return own.batches

    def _skipped(self) -> str:
        return accelerated.ACCUMULATION if accelerated.accumulates() else SKIPPED

    def _watch_sizes(self, logical_batch: LogicalBatch) -> None:
        """A loop that begins a pass for each batch can pick them by size, but that changes the rate."""
        rate = logical_batch.sampling.rate
        if rate == 1 or not logical_batch.eligible:
            return
        drawn, chances = self._drawn + len(logical_batch.units), self._chances + logical_batch.eligible
        found = drawn / chances
        if chances * (rel_entr(found, rate) + rel_entr(1 - found, 1 - rate)) > _SURPRISE:
            self._drawn = self._chances = 0
            raise Unsampled(
                f"The batches that were stepped on hold each record at a rate of {found:.3g}, but {rate:.3g} "
                "is accounted. So the loop chooses them by their size. Step on every batch, also on a small "
                "or an empty one."
            )
        self._drawn, self._chances = drawn, chances

    def _watch_schedules(self, microbatch: Microbatch, settings: dict[str, Sequence[Any]]) -> None:
        now = {name: [_fingerprint(value) for value in values] for name, values in settings.items()}
        if (
            self._settings is None
            or self._settings[0] is not microbatch.logical_batch
            or microbatch.part == 0
        ):
            self._settings = microbatch.logical_batch, now
        before, self._settings = self._settings[1], (microbatch.logical_batch, now)
        changed = [name for name in now if now[name] != before[name]]
        if microbatch.part:  # A new bound waits for the next logical batch, so only a run of them counts.
            is_first, self._bound_moved = not self._bound_moved, BOUND in changed
            changed = [name for name in changed if not (name == BOUND and is_first)]
        for name in changed:
            raise PrivacyError(
                f"The {name} changed between the microbatches of one logical batch. A scheduler that steps "
                "on each microbatch runs ahead of the updates, by an amount that depends on the records. "
                "Step it only when optimizer.steps has grown, or in `for update in "
                "optimizer.updates(loss_fn)`."
            )


class _Skipped(PrivacyError):
    """No later batch of that pass may be stepped on."""


class Unsampled(PrivacyError):
    """The steps so far were not sampled as they were accounted."""


def _fingerprint(value: Any) -> Any:
    """Reading a learning rate that lies on an accelerator would stall it."""
    if isinstance(value, Tensor):
        return float(value) if value.is_cpu else (id(value), torch_private.version(value))
    return value

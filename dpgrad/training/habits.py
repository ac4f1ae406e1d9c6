"""Habits of ordinary loops that drop draws, or that treat a microbatch as an update.

No single step of such a loop is wrong. But the accountant assumes that the steps which are taken were
not chosen by their records, and the user assumes that each batch trains.
"""

import warnings
from collections.abc import Sequence
from typing import Any

from scipy.special import rel_entr
from torch import Tensor

from dpgrad import torch_private
from dpgrad.errors import PrivacyError
from dpgrad.mechanism.sampling import Draw, Microbatch
from dpgrad.training import accelerated

_REMEDY = (
    "Run `for batch in loader` to its end, and leave it only right after optimizer.steps has grown. Do not "
    "call next(iter(loader)) for each step, or stop after len(loader) batches."
)
_UNFINISHED = (
    "A logical batch was left after {} of its {} microbatches, so it made no update. Large batches are "
    f"dropped more often in this way, and the sampling is then not what is accounted. {_REMEDY}"
)
# By Chernoff's bound, an honest loop passes this at a step with a probability below 2 exp(-26), or 1e-11.
_SURPRISE = 26


class Habits:
    def __init__(self) -> None:
        self._unfinished: Microbatch | None = None  # The last that was stepped on, unless it ended its draw.
        self._released: Draw | None = None
        self._discarded: Draw | None = None  # The last whose gradients were computed and then thrown away.
        self._wasted_before = False  # Whether there was such a draw before the last update too.
        self._drawn = self._chances = 0  # Units in the draws that were stepped on, and in their populations.
        self._settings: tuple[Draw, dict[str, Any]] | None = None  # At the draw's first step.
        self._told: set[str] = set()
        self.prepared = False  # Whether Accelerate has prepared the loop's loader.

    def discarded(self, draw: Draw, *, certain: bool) -> None:
        """Not `certain` if it is known only by its size, which a GAN's fake batch has too."""
        if certain or accelerated.accumulates():
            self._discarded = draw

    def excuse(self) -> None:
        """The user knows that the current draw is lost: it was refused, or a checkpoint took its place."""
        self._unfinished = self._discarded = None

    def before_step(self, microbatch: Microbatch, settings: dict[str, Sequence[Any]]) -> None:
        """`settings` are those that a scheduler may change, by name."""
        draw, unfinished = microbatch.draw, self._unfinished
        if unfinished is not None and unfinished.draw is not draw:
            raise PrivacyError(
                f"{_UNFINISHED.format(unfinished.part + 1, unfinished.parts)} If you interrupted the loop "
                "yourself, start it again."
            )
        self._watch_schedules(draw, settings)
        if microbatch.last and draw.state is Draw.State.FRESH:
            self._watch_gaps(draw)
            self._watch_sizes(draw)

    def after_step(self, microbatch: Microbatch) -> None:
        self._unfinished = None if microbatch.last else microbatch
        self._released = microbatch.draw if microbatch.last else self._released

    def left_at(self, microbatch: Microbatch, after_its_length: bool) -> None:
        """The loop has left the loader before its end, perhaps after exactly `len(loader)` microbatches."""
        draw = microbatch.draw
        if self._unfinished is not None and self._unfinished.draw.turn.first == draw.turn.first:
            self.warn_of_unfinished()
        elif (
            after_its_length
            and draw is self._released
            and draw.turn.position + 1 < draw.sampling.steps_per_epoch
        ):
            warnings.warn(
                "The loop left the private loader after len(loader) microbatches. That length counts logical "
                f"batches, and only {draw.turn.position + 1} of them were trained on. {_REMEDY}",
                stacklevel=3,
            )

    def warn_of_unfinished(self) -> None:
        """For when no later step may come to refuse it."""
        if (unfinished := self._unfinished) is not None:
            warnings.warn(_UNFINISHED.format(unfinished.part + 1, unfinished.parts), stacklevel=3)

    def _watch_gaps(self, draw: Draw) -> None:
        lost, self._discarded = self._discarded, None
        wasted = lost is not None and lost is not draw and lost.state is not Draw.State.RELEASED
        again, self._wasted_before = wasted and self._wasted_before, wasted
        follows = wasted and lost is not None and _steps_from(lost, draw) > 0
        if wasted and accelerated.accumulates():
            raise PrivacyError(accelerated.ACCUMULATION)
        if again or follows or (self._released is not None and _steps_from(self._released, draw) > 1):
            warnings.warn(
                "A batch of the private loader was skipped, or its gradients were thrown away. Epsilon "
                "holds only if that choice did not depend on the records, their number or their loss. Step "
                "on every batch: a record with NaN does no harm.",
                stacklevel=2,
            )

    def _watch_sizes(self, draw: Draw) -> None:
        """A loop can pick draws by their size without leaving a gap, but not without changing the rate."""
        rate = draw.sampling.rate
        if rate == 1 or not draw.eligible:
            return
        drawn, chances = self._drawn + len(draw.units), self._chances + draw.eligible
        found = drawn / chances
        if chances * (rel_entr(found, rate) + rel_entr(1 - found, 1 - rate)) > _SURPRISE:
            self._drawn = self._chances = 0
            raise PrivacyError(
                f"The batches that were stepped on hold each record at a rate of {found:.3g}, but {rate:.3g} "
                "is accounted. So the loop chooses them by their size. Step on every batch, also on a small "
                "or an empty one."
            )
        self._drawn, self._chances = drawn, chances

    def _watch_schedules(self, draw: Draw, settings: dict[str, Sequence[Any]]) -> None:
        now = {name: [_fingerprint(value) for value in values] for name, values in settings.items()}
        if self._settings is None or self._settings[0] is not draw:
            self._settings = draw, now
        for name in [name for name in now if now[name] != self._settings[1][name] and name not in self._told]:
            self._told.add(name)
            warnings.warn(
                f"The {name} changed between the microbatches of one logical batch. A scheduler that steps "
                "on each microbatch runs ahead of the updates, by an amount that depends on the records. "
                "Step it only when optimizer.steps has grown.",
                stacklevel=2,
            )


def _steps_from(earlier: Draw, later: Draw) -> int:
    """0 unless they are of one pass over the loader."""
    same_pass = earlier.turn.first == later.turn.first
    return later.turn.position - earlier.turn.position if same_pass else 0


def _fingerprint(value: Any) -> Any:
    """Reading a learning rate that lies on an accelerator would stall it."""
    if isinstance(value, Tensor):
        return float(value) if value.is_cpu else (id(value), torch_private.version(value))
    return value

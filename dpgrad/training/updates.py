"""The step that the library owns: a unit's gradient is that of `loss_fn` on the unit, collated alone.

Running one unit at a time is sound by that definition, as long as `loss_fn` keeps no state. Whole
microbatches run only while they are shown to give the same. `optimizer.updates`, the trainers, Lightning's
callback and the command all take their steps here.
"""

import contextlib
import dataclasses
import gc
import itertools
import math
import warnings
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpgrad import torch_private
from dpgrad.errors import PrivacyError
from dpgrad.flow import Scope, watch
from dpgrad.flow.recipes import Recipe
from dpgrad.mechanism.sampling import Draw, Microbatch
from dpgrad.training import plain_loop
from dpgrad.training.loader import PrivateLoader, handed_out, microbatches_of, with_cut
from dpgrad.training.rehearsal import Rehearsal, Result
from dpgrad.training.run import Run
from dpgrad.training.setbacks import Setback, Trigger

# Of the units that are rehearsed where a constant may have come from the records.
_MOST_WITNESSES = 8


@dataclass(frozen=True)
class Update:
    """What `optimizer.updates` yields.

    Attributes:
        step: The updates made so far, from 1.
    """

    step: int


class Loss(NamedTuple):
    """`compute(batch)` gives the loss. `key` is equal for losses that run the same code.

    `trial()` surrounds calls that must leave nothing behind, such as logs. `taken` hears of each microbatch
    that has joined the sum, and `again` that those so far were dropped.
    """

    compute: Callable[[Any], Any]
    key: Any = None
    backward: Callable[[Tensor], None] = lambda loss: loss.backward()
    trial: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    taken: Callable[[Tensor, Microbatch], None] = lambda loss, microbatch: None
    again: Callable[[], None] = lambda: None


@dataclass
class _Known:
    """What earlier steps have shown of one loss."""

    alone: bool = False  # It runs one unit at a time.
    steps: int = 0
    recipe: Recipe | None = None
    reads: bool = False  # Whether it has taken a value of the records out of torch,
    drifts: bool = False  # and its recipe has changed since.


class Updates:
    """With `places`, batches are moved to the model's device."""

    def __init__(self, run: Run, loader: PrivateLoader, *, places: bool = True) -> None:
        self._run, self._loader, self._places = run, loader, places
        self._limit = microbatches_of(loader).cut.limit
        self._known: dict[Any, _Known] = {}
        self._stream: Generator[tuple[Any, Scope], None, None] | None = None
        self._next: tuple[Any, Scope] | None = None
        self._cut_loader: PrivateLoader = loader
        self._draw: Draw | None = None
        self._scope: Scope | None = None  # Of the last microbatch that was taken.

    def sum(self, loss: Loss) -> Draw:
        """Add up the next logical batch's clipped gradients. The optimizer's `step` then releases them."""
        known = self._known.setdefault(loss.key, _Known())
        while True:
            self._cut(alone=known.alone)
            try:
                with self._run.owned(alone=known.alone), torch.enable_grad():
                    return self._attempt(loss, known)
            except Setback as setback:
                cause, reason, rows = setback.cause, setback.reason, setback.rows
            except BaseException as error:
                self.close()
                if self._draw is not None and not isinstance(error, PrivacyError):
                    microbatches_of(self._loader).supply.again(self._draw)  # Or the records could skip it.
                raise
            # Outside the handler, whose traceback holds the failed pass's memory.
            self._restart()
            if cause is Trigger.MEMORY:
                self._shrink(rows)
            else:
                known.alone = True
                _tell(reason)
            loss.again()

    def _attempt(self, loss: Loss, known: _Known) -> Draw:
        run, self._draw = self._run, None
        batch, scope = self._take()
        draw = self._draw = scope.microbatch.draw
        recipes: list[tuple[Recipe, bool]] = []
        rehearsal = Rehearsal(run, self._cut_loader, draw, loss.compute, loss.trial, places=self._places)
        scheduled = known.steps == 0 or (known.reads and (known.steps + 1).bit_count() == 1)
        before = rehearsal.of(2 if scheduled else 1) if scheduled or known.alone or known.drifts else None
        while True:
            recipes.append(self._add(loss, batch, scope, alone=known.alone))
            if scope.microbatch.last:
                break
            batch, scope = self._take()
        self._confirm(known, rehearsal, before, recipes)
        known.steps, known.recipe = known.steps + 1, recipes[-1][0]
        return draw

    def _add(self, loss: Loss, batch: Any, scope: Scope, *, alone: bool) -> tuple[Recipe, bool]:
        """Add one microbatch to the sum. Gives its recipe, and whether a value of it left torch."""
        run, microbatch = self._run, scope.microbatch
        # A user's records stay together, so a smaller limit may not part these.
        most = microbatch.draw.sampling.population.most_records
        rows = microbatch.rows if microbatch.rows > most and not alone else None
        with run.setbacks.shared(rows):
            watch.begin(scope)
            try:
                with run.chance.secret("model"):
                    value = _checked(loss.compute(batch))
            except PrivacyError:
                _unless_alone(run.unfollowed, alone)
                raise
            _unless_alone(run.unfollowed, alone)
        with run.setbacks.shared(rows):
            loss.backward(value)
            with watch.paused():
                recipe, doubt = run.judged(scope)
                _unless_alone(doubt or _through_python(scope, recipe), alone)
                if run.setbacks.is_local:
                    run.add()
        if not run.setbacks.is_local:
            run.add()
        loss.taken(value.detach(), microbatch)
        return recipe, bool(scope.left or scope.counts or recipe.suspect)

    def _confirm(
        self,
        known: _Known,
        rehearsal: Rehearsal,
        before: list[Result] | None,
        recipes: list[tuple[Recipe, bool]],
    ) -> None:
        """The loss keeps no state, and took nothing from Python that a unit alone would not."""
        run, earlier = self._run, [known.recipe] if known.recipe else []
        reads = any(left for _, left in recipes)
        pairs = zip(
            [*earlier, *(recipe for recipe, _ in recipes)],
            (recipe for recipe, _ in recipes[not earlier :]),
            strict=False,
        )
        changed = not known.alone and any(recipe.difference(last) for last, recipe in pairs)
        suspect = not known.alone and any(recipe.suspect for recipe, _ in recipes)
        reads, changed, suspect = run.setbacks.on_any_rank(reads, changed, suspect)
        due = before is not None or changed or (reads and not known.reads)
        known.reads, known.drifts = known.reads or reads, known.drifts or (changed and reads)
        if not due:
            return
        before = before or rehearsal.of(2)
        thorough = suspect and (changed or (known.steps + 1).bit_count() == 1)
        after = rehearsal.of(_MOST_WITNESSES if thorough else len(before))
        by_place = not known.alone and (known.steps + 1).bit_count() == 1 and rehearsal.goes_by_place()
        with run.setbacks.shared(None):
            if any(first.differs_from(second) for first, second in zip(before, after, strict=False)):
                voided = known.steps > 0 and known.reads and run.void()
                raise PrivacyError(
                    "loss_fn keeps state between calls: it gave two results for one record under the same "
                    "random draws. So one record could change the others' gradients. Let it depend on the "
                    "model and the batch alone, as in `loss = losses.mean() / 2.0`, and change its constants "
                    "between updates, by `update.step`. Draw with torch's global generator."
                    + f" {plain_loop.VOID}"
                    * voided
                )
            if by_place:
                raise Setback(Trigger.DOUBT, "it goes by the number of rows, or by their places in the batch")
            for recipe, result in itertools.product((r for r, _ in recipes if not known.alone), after):
                if use := result.recipe and recipe.by_rows(result.recipe):
                    raise Setback(Trigger.DOUBT, f"it reads the number of rows, and {use.site} goes by that")
                if result.recipe is None and recipe.with_rows_suspected().suspect:
                    raise Setback(Trigger.DOUBT, "it reads a value of the batch, and fails on a record alone")
            for recipe in (recipe for recipe, left in recipes if left and not known.alone):
                for result in after:
                    if use := result.recipe and recipe.difference(result.recipe):
                        raise Setback(
                            Trigger.DOUBT,
                            f"it reads a value of the batch, and {use.site} is not as for a record alone",
                        )

    # The batches

    def peek(self) -> Any:
        """The next logical batch's first microbatch, which `sum` will begin with."""
        self._next = self._next or self._take()
        return self._next[0]

    def _take(self) -> tuple[Any, Scope]:
        """Draws are independent, so a caller's epochs need not line up with the loader's."""
        found, self._next = self._next, None
        while found is None:
            self._stream = self._stream or handed_out(self._cut_loader, owned=True, places=self._places)
            if (found := next(self._stream, None)) is None:
                self._stream = None
        self._scope = found[1]
        return found

    def _cut(self, *, alone: bool) -> None:
        cut = microbatches_of(self._loader).cut
        cut = dataclasses.replace(cut, limit=self._limit, pad=cut.pad and not alone, alone=alone)
        if cut != microbatches_of(self._cut_loader).cut:
            self.close()
            self._cut_loader = with_cut(self._loader, cut)

    def _restart(self) -> None:
        """The next batches are those of the same draw."""
        assert self._draw is not None
        self.close()
        torch_private.recover(self._run.tracker.topology.units)
        microbatches_of(self._loader).supply.again(self._draw)

    def _shrink(self, rows: float) -> None:
        most = microbatches_of(self._loader).supply.sampling.population.most_records
        self._limit = max(math.ceil(rows / 2), most)
        gc.collect()
        if self._run.tracker.topology.device.type == "cuda":
            torch.cuda.empty_cache()
        warnings.warn(
            f"A microbatch ran out of memory, so they now have at most {self._limit} records. The updates "
            "are the same. To spare the retries, set max_physical_batch_size.",
            stacklevel=2,
        )

    def close(self) -> None:
        """End the pass over the loader."""
        stream, scope, self._stream, self._next, self._scope = self._stream, self._scope, None, None, None
        if stream is not None:
            stream.close()
        if scope is not None:
            watch.end(scope)


def _checked(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
        found = f"a {type(loss).__name__}"
        if isinstance(loss, Tensor):
            found = (
                f"a tensor of shape {list(loss.shape)}"
                if loss.numel() != 1
                else "a tensor without a gradient"
            )
        raise TypeError(
            "loss_fn must return the loss, a tensor of one value that comes from the model, but gave "
            f"{found}. Return the mean of the records' losses, and do not call backward(), item() or "
            "detach() on it."
        )
    return loss


def _through_python(scope: Scope, recipe: Recipe) -> str | None:
    """A branch, a count or a tensor may be the same for a few records alone, and yet differ for another."""
    if scope.branch is not None:
        return f"it may branch on a value of the batch, from {scope.branch}"
    doubtful = (use for use in recipe.uses if scope.left and not (type(use.value) is float and use.value % 1))
    widths = set(scope.counts.values())  # A record alone shows what goes by these.
    use = Recipe(0, frozenset(use for use in doubtful if use.suspect not in widths)).suspect
    return use and f"{use.suspect}, and {use.site} may depend on it"


def _unless_alone(doubt: str | None, alone: bool) -> None:
    if doubt is not None and not alone:
        raise Setback(Trigger.DOUBT, doubt)


def _tell(reason: str) -> None:
    warnings.warn(
        "The loss now runs on one unit at a time. That is exact, but each unit takes a forward and a "
        "backward pass of its own, which on a GPU can be many times slower. The cause: "
        f"{reason.rstrip('.')}. For whole microbatches, write that part in torch's own operations, as a mean "
        "of per-record terms.",
        stacklevel=3,
    )

"""The history of a plain loop's loss. It cannot be run again, so each microbatch is held against the last."""

from collections import Counter
from collections.abc import Callable

from dpgrad.checks.flow import Scope, Verdict
from dpgrad.checks.flow.recipes import Recipe
from dpgrad.checks.flow.verdict import WITHIN_RECORDS
from dpgrad.checks.followed import FollowedBatch

_TENSORS = (
    f"A loss that goes by it couples the records. Keep it a tensor for each record, as in {WITHIN_RECORDS}"
)
UNCONFIRMED = (
    "A plain loop's first step read a value of the batch before its loss was complete, and then took a value "
    "from Python. It has no finite epsilon until that loop's next step shows the value to be a constant. "
    "Take that step, or read your metrics after backward()."
)
# A recipe that changes within so many microbatches, or numbers of rows, went by them from the first.
_ENOUGH = 8


class PlainLoop:
    """With `trusted`, only what is shown to couple the records counts.

    `waits` says whether a step has been taken that is yet to be confirmed.
    """

    def __init__(self, waits: Callable[[], bool], *, trusted: bool) -> None:
        self._waits, self.trusted = waits, trusted
        self._last: Recipe | None = None
        self._origin: object = None  # Of that recipe's loop. Another loop may have another loss.
        self.confirmed = True  # False while that recipe is its loop's first, and has a suspect value.
        self._sizes = Counter[int]()  # This loop's microbatches so far, by their rows.

    def verdict(self, batch: FollowedBatch, recipe: Recipe, traced: Verdict) -> Verdict:
        if traced.refusal:
            found = traced
        elif self.trusted or not batch.rows:
            found = Verdict()
        else:
            found = self._compared(batch.scope, recipe, traced.unproven)
        self.confirmed |= found.earlier  # No later step can do anything for them.
        return found

    def _compared(self, scope: Scope, recipe: Recipe, unproven: str | None) -> Verdict:
        if scope.origin != self._origin and (self.confirmed or not self._waits()):
            self._last, self.confirmed, self._sizes = None, True, Counter()
        self._origin = scope.origin
        if scope.memory is not None and scope.memory.rows_vary:
            recipe = recipe.with_rows_suspected()
        found = Verdict(unproven=unproven) if unproven else self._through_python(scope, recipe)
        if not found.unproven:
            self._last, self.confirmed = recipe, self._last is not None or not recipe.suspect
            self._sizes[recipe.rows] += 1
        return found

    def _through_python(self, scope: Scope, recipe: Recipe) -> Verdict:
        """Whether what left torch may have reached the loss, and in earlier steps too."""
        last, sampling = self._last, scope.microbatch and scope.microbatch.logical_batch.sampling
        if last is not None and scope.memory and scope.memory.rows_vary and (use := recipe.by_rows(last)):
            return Verdict(
                unproven=f"the number of rows was read in {use.after_rows}, and {use} is not as it was for "
                "the last batch, which had another number",
                earlier=len(self._sizes) < _ENOUGH,
            )
        compared = last is not None and (scope.program.left is not None or not self.confirmed)
        if last is not None and compared and (changed := recipe.beyond(last) or last.beyond(recipe)):
            gone = any(use.suspect and use.value is not None for use in last.beyond(recipe))
            left = changed[0].suspect or f"a value of the records left torch in {scope.program.left}"
            remedy = _TENSORS if changed[0].suspect else "If it is random, draw it with torch"
            return Verdict(
                unproven=f"{left}, and {changed[0]} is not as it was for the last batch. {remedy}",
                earlier=gone or self._waits() or (scope.left is not None and self._sizes.total() < _ENOUGH),
            )
        # With all records in every batch, it would be the same whatever it came from.
        everyone = sampling and sampling.batch_size >= sampling.population.size
        if everyone and scope.branch is not None:
            return Verdict(unproven=f"the loop branches on the records, in {scope.branch}")
        unproved = frozenset(use for use in recipe.uses if everyone or (use.by_row and last is None))
        if use := Recipe(0, unproved).suspect:
            return Verdict(unproven=f"{use.suspect}, and {use} may depend on it. {_TENSORS}")
        return Verdict()

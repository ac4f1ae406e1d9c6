"""The verdict on a plain loop's microbatch: it is shown to be sound, or it is refused."""

from collections import Counter

from dpgrad.errors import PrivacyError
from dpgrad.flow.recipes import Recipe, Use
from dpgrad.flow.verdict import WITHIN_RECORDS
from dpgrad.grad_sample.batch import Batch
from dpgrad.mechanism.ledger import Ledger

_REMEDY = (
    "Give the loss to `for update in optimizer.updates(loss_fn)`, which can run one record at a time. Or, if "
    "you vouch that each record's gradient depends on that record alone, pass trust_loss=True, which the "
    "report will state."
)
_TENSORS = (
    f"A loss that goes by it couples the records. Keep it a tensor for each record, as in {WITHIN_RECORDS}"
)
UNCONFIRMED = (
    "A plain loop's first step read a value of the batch before its loss was complete, and then took a value "
    "from Python. It has no finite epsilon until that loop's next step shows the value to be a constant. "
    "Take that step, or read your figures after backward()."
)
# A recipe that changes within so many microbatches, or numbers of rows, went by them from the first.
_ENOUGH = 8
VOID = "That holds for the steps so far too, so they have no finite epsilon."


class PlainLoop:
    """With `trusted`, only what is shown to couple the records is refused. `name` files the run's steps."""

    def __init__(self, ledger: Ledger, name: str, *, trusted: bool) -> None:
        self._ledger, self._name, self.trusted = ledger, name, trusted
        self._last: Recipe | None = None
        self._origin: object = None  # Of that recipe's loop. Another loop may have another loss.
        self.confirmed = True  # False while that recipe is its loop's first, and has a suspect value.
        self._sizes = Counter[int]()  # This loop's microbatches so far, by their rows.

    def judge(self, batch: Batch) -> None:
        verdict, scope = batch.verdict, batch.scope
        recipe = Recipe(scope.rows, frozenset(batch.uses))
        if refusal := verdict.refusal or from_other_records(batch, recipe):
            voided = verdict.earlier and self._void()
            raise PrivacyError(f"{refusal} {VOID}" if voided else refusal)
        if self.trusted or not batch.rows:
            return
        if scope.origin != self._origin and (self.confirmed or not self.waits):
            self._last, self.confirmed, self._sizes = None, True, Counter()
        self._origin, last = scope.origin, self._last
        if scope.memory is not None and scope.memory.rows_vary:
            recipe = recipe.with_rows_suspected()
        doubt, earlier = doubt_in(batch), False
        if doubt is None:
            doubt, earlier = self._through_python(batch, recipe)
        if doubt is not None:
            voided = earlier and self._void()
            raise PrivacyError(
                f"This step cannot be shown to be sound: {doubt}. {f'{VOID} ' * voided}{_REMEDY}"
            )
        self._last, self.confirmed = recipe, last is not None or not recipe.suspect
        self._sizes[recipe.rows] += 1
        if self.confirmed:
            self._ledger.reinstate(self._name)

    @property
    def waits(self) -> bool:
        """Whether a step has been taken that is yet to be confirmed."""
        return self._name in self._ledger.suspended

    def _void(self) -> bool:
        self.confirmed = True  # No later step can do anything for them.
        return self._ledger.void(self._name)

    def _through_python(self, batch: Batch, recipe: Recipe) -> tuple[str | None, bool]:
        """Why what left torch may have reached the loss, and whether it may have in earlier steps too."""
        scope, last, microbatch = batch.scope, self._last, batch.scope.microbatch
        if last is not None and scope.memory and scope.memory.rows_vary and (use := recipe.by_rows(last)):
            return (
                f"the number of rows was read in {use.after_rows}, and {_what(use)} is not as it was for the "
                "last batch, which had another number",
                len(self._sizes) < _ENOUGH,
            )
        compared = last is not None and (scope.program.left is not None or not self.confirmed)
        if last is not None and compared and (changed := recipe.beyond(last) or last.beyond(recipe)):
            gone = any(use.suspect and use.value is not None for use in last.beyond(recipe))
            left = changed[0].suspect or f"a value of the records left torch in {scope.program.left}"
            return (
                f"{left}, and {_what(changed[0])} is not as it was for the last batch"
                + (f". {_TENSORS}" if changed[0].suspect else ". If it is random, draw it with torch"),
                gone or self.waits or (scope.left is not None and self._sizes.total() < _ENOUGH),
            )
        # With all records in every batch, it would be the same whatever it came from.
        everyone = (
            microbatch and microbatch.draw.sampling.batch_size >= microbatch.draw.sampling.population.size
        )
        if everyone and scope.branch is not None:
            return f"the loop branches on the records, in {scope.branch}", False
        unproved = [use for use in recipe.uses if use.suspect and (everyone or (use.by_row and last is None))]
        if unproved:
            use = Recipe(0, frozenset(unproved)).suspect
            assert use is not None
            return f"{use.suspect}, and {_what(use)} may depend on it. {_TENSORS}", False
        return None, False


def doubt_in(batch: Batch) -> str | None:
    """Why the records could not be followed to the loss."""
    unrelated = batch.scope.microbatch is not None and not batch.from_records
    return (
        batch.verdict.doubt
        or batch.scope.doubt
        or ("no tensor of the private loader's batch leads to the loss" if unrelated else None)
    )


def from_other_records(batch: Batch, recipe: Recipe) -> str | None:
    """Not even a microbatch of one is sound if it takes values of other ranks or batches through Python."""
    place, use = batch.scope.from_others, recipe.suspect
    if place is None or use is None or use.value is None:
        return None
    return (
        f"The loss couples the records: {place} brings values of other ranks or batches, and {_what(use)} "
        "may depend on them. Compute the loss first, as in `loss = losses.mean()`, and exchange figures "
        "after it."
    )


def _what(use: Use) -> str:
    return f"the operation at {use.site}" if use.value is None else f"a value from Python at {use.site}"

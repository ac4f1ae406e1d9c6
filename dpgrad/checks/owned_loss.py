"""The history of a loss that the library runs. Its microbatches are held against single records."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from dpgrad.checks import escape_guard
from dpgrad.checks.dry_runs import DryRuns, Result
from dpgrad.checks.flow import Scope, Verdict
from dpgrad.checks.flow.recipes import Recipe
from dpgrad.checks.followed import FollowedBatch

# Of the records that are run alone where a constant may have come from the records.
_MOST_WITNESSES = 8
_KEEPS_STATE = (
    "loss_fn keeps state between calls: it gave two results for one record under the same random draws. So "
    "one record could change the others' gradients. Let it depend on the model and the batch alone, as in "
    "`loss = losses.mean() / 2.0`, and change its constants between updates, by `update.step`. Draw with "
    "torch's global generator."
)


@dataclass
class _Evidence:
    """On the running logical batch."""

    after_steps: bool  # Whether the run has released any.
    before: list[Result] | None  # From before its first microbatch.
    recipes: list[Recipe] = field(default_factory=list)  # Of its microbatches,
    reading: list[Recipe] = field(default_factory=list)  # and of those that took a value out of torch.


class OwnedLoss:
    """Every rank makes the same dry runs, and so asks `on_any_rank` whether they are due."""

    def __init__(self, on_any_rank: Callable[..., list[bool]]) -> None:
        self._on_any_rank = on_any_rank
        self.one_unit = False  # It runs one unit at a time.
        self._steps = 0
        self._last: Recipe | None = None  # Of the last step's last microbatch.
        self._reads = False  # Whether it has taken a value of the records out of torch,
        self._drifts = False  # and its recipe has changed since.
        self._evidence: _Evidence | None = None

    @property
    def _is_due(self) -> bool:
        """At steps 1, 2, 4 and so on."""
        return (self._steps + 1).bit_count() == 1

    @contextlib.contextmanager
    def logical_batch(self, dry_runs: DryRuns, *, after_steps: bool) -> Iterator[None]:
        """Its microbatches get their verdicts in here."""
        scheduled = self._steps == 0 or (self._reads and self._is_due)
        before = dry_runs.of(2 if scheduled else 1) if scheduled or self.one_unit or self._drifts else None
        evidence = self._evidence = _Evidence(after_steps, before)
        try:
            yield
        finally:
            self._evidence = None
        self._steps, self._last = self._steps + 1, evidence.recipes[-1]

    def verdict(self, batch: FollowedBatch, recipe: Recipe, traced: Verdict) -> Verdict:
        scope, evidence = batch.scope, self._evidence
        assert evidence is not None
        if traced.refusal and (not traced.misweighted or (traced.earlier and evidence.after_steps)):
            return traced
        # A weight that goes with the number of rows is right for one.
        if not self.one_unit and (unproven := traced.refusal or traced.unproven):
            return Verdict(unproven=unproven)
        if fault := escape_guard.fault_in(batch):
            return Verdict(fault)
        if not self.one_unit and (unproven := _through_python(scope, recipe)):
            return Verdict(unproven=unproven)
        evidence.recipes.append(recipe)
        if scope.left or scope.counts or recipe.suspect:
            evidence.reading.append(recipe)
        return Verdict()

    def by_dry_runs(self, dry_runs: DryRuns) -> Verdict:
        """The loss keeps no state, and took nothing from Python that a unit alone would not."""
        together, evidence = not self.one_unit, self._evidence
        assert evidence is not None
        pairs = itertools.pairwise(filter(None, [self._last, *evidence.recipes]))
        reads, changed, suspect = self._on_any_rank(
            bool(evidence.reading),
            together and any(recipe.difference(last) for last, recipe in pairs),
            together and any(recipe.suspect for recipe in evidence.recipes),
        )
        due = evidence.before is not None or changed or (reads and not self._reads)
        self._reads, self._drifts = self._reads or reads, self._drifts or (changed and reads)
        if not due:
            return Verdict()
        before = evidence.before or dry_runs.of(2)
        after = dry_runs.of(_MOST_WITNESSES if suspect and (changed or self._is_due) else len(before))
        by_place = together and self._is_due and dry_runs.goes_by_place()
        if any(first.differs_from(second) for first, second in zip(before, after, strict=False)):
            return Verdict(_KEEPS_STATE, earlier=self._steps > 0 and self._reads)
        if by_place:
            return Verdict(unproven="it goes by the number of rows, or by their places in the batch")
        return Verdict(unproven=_unlike(evidence, after) if together else None)


def _through_python(scope: Scope, recipe: Recipe) -> str | None:
    """A branch, a count or a tensor may be the same for a few records alone, and yet differ for another."""
    if scope.branch is not None:
        return f"it may branch on a value of the batch, from {scope.branch}"
    uses = (use for use in recipe.uses if scope.left and not (type(use.value) is float and use.value % 1))
    widths = set(scope.counts.values())  # A record alone shows what goes by these.
    use = Recipe(0, frozenset(use for use in uses if use.suspect not in widths)).suspect
    return use and f"{use.suspect}, and {use.site} may depend on it"


def _unlike(evidence: _Evidence, singles: list[Result]) -> str | None:
    """How a microbatch's recipe differs from those of single records."""
    for recipe, single in itertools.product(evidence.recipes, singles):
        if use := single.recipe and recipe.by_rows(single.recipe):
            return f"it reads the number of rows, and {use.site} goes by that"
        if single.recipe is None and recipe.with_rows_suspected().suspect:
            return "it reads a value of the batch, and fails on a record alone"
    for recipe, single in itertools.product(evidence.reading, singles):
        if use := single.recipe and recipe.difference(single.recipe):
            return f"it reads a value of the batch, and {use.site} is not as for a record alone"
    return None

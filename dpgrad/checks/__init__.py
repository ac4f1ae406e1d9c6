"""All that decides whether the units of a microbatch may run together. `verdict` gives the answer.

The evidence is gathered as the microbatch goes by:

| When | Where | What it shows |
|---|---|---|
| It is collated | `collation`, `placing`, `declared` | whose each entry of its tensors is |
| The loop works on it | `flow/`, `side_modules` | whose each result is, and what leaves torch |
| The model is called | `tracker`, `forward_passes`, `matching` | whose each row is |
| | `probe/`, `lengths` | that the model keeps the rows apart, and how each parameter gets its gradient |
| The model returns | `outputs`, `followed` | whose each output is |
| Backward starts | `flow/verdict` | that the loss is a sum of per-record terms |
| Backward has ended | `escape_guard` | that no gradient went past the taps |
| | `plain_loop`, `owned_loss`, `dry_runs` | that the loss keeps no state, and took nothing through Python |

A model that is shown to mix records is refused at once, before it is trained. `passes` and `idle_steps` guard
a plain loop's steps against skipping and against a plain optimizer.
"""

from dpgrad.checks.dry_runs import DryRuns
from dpgrad.checks.flow.recipes import Recipe
from dpgrad.checks.flow.scope import Verdict
from dpgrad.checks.followed import FollowedBatch
from dpgrad.checks.matching import Mismatch
from dpgrad.checks.owned_loss import OwnedLoss
from dpgrad.checks.plain_loop import PlainLoop


def verdict(batch: FollowedBatch | DryRuns, known: OwnedLoss | PlainLoop) -> Verdict:
    """Whether each unit's gradient is the one that it would have alone.

    It is asked after each microbatch's backward pass. The traces decide what stayed in torch. What went
    through Python has none, so its recipe is compared with what is `known` of this loss on other records.
    A loss that the library runs is asked about once more, with the dry runs of its whole logical batch.
    """
    if isinstance(batch, DryRuns):
        assert isinstance(known, OwnedLoss)
        return known.by_dry_runs(batch)
    if isinstance(batch.match, Mismatch):
        return Verdict(batch.match.reason)
    scope, traced, recipe = batch.scope, batch.verdict, Recipe(batch.scope.rows, frozenset(batch.uses))
    if (traced.misweighted or not traced.refusal) and (refusal := _from_other_records(batch, recipe)):
        traced = Verdict(refusal, earlier=traced.earlier)
    unproven = traced.unproven or scope.unproven
    if not unproven and scope.microbatch is not None and not batch.from_records:
        unproven = "no tensor of the private loader's batch leads to the loss"
    return known.verdict(batch, recipe, traced._replace(unproven=unproven))


def _from_other_records(batch: FollowedBatch, recipe: Recipe) -> str | None:
    """Not even a microbatch of one is sound if it takes values of other ranks or batches through Python."""
    place, use = batch.scope.from_others, recipe.suspect
    if place is None or use is None or use.value is None:
        return None
    return (
        f"The loss couples the records: {place} brings values of other ranks or batches, and {use} may "
        "depend on them. Compute the loss first, as in `loss = losses.mean()`, and exchange metrics after it."
    )

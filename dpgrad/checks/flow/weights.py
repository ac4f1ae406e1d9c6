"""The weight that a record has in the loss, as far as it depends on the number of rows.

Before clipping, the engine multiplies a mean's gradients by the number of rows. So a term that is not divided
by it, or a sum's term that is, makes each record's gradient depend on how many others there are.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from dpgrad.checks.flow.places import Place
from dpgrad.checks.flow.scope import Memory, Scope, Verdict

_MOST_TERMS, _MOST_FACTORS = 64, 16


@dataclass(frozen=True, eq=False)
class Factor:
    """A number or a constant tensor from the user's program, which may or may not go with the rows."""

    source: float | Tensor
    place: Place
    watched: bool = False  # Whether a change from batch to batch would not be a schedule's.

    def value(self) -> float:
        source = self.source
        return abs(float(source.detach().float().abs().mean() if isinstance(source, Tensor) else source))


class TermWeight(NamedTuple):
    """A summand's weight: `rows ** power`, times its factors to their exponents.

    `pool` is where the records' terms were added up, once they have been.
    """

    power: int = 0
    factors: tuple[tuple[Factor, int], ...] = ()
    pool: Place | None = None


Terms = tuple[TermWeight, ...]
UNIT: Terms = (TermWeight(),)


def together(parts: Iterable[Terms]) -> Terms:
    return tuple(dict.fromkeys(term for terms in parts for term in terms))[:_MOST_TERMS]


def times(first: Terms, second: Terms, exponent: int = 1) -> Terms:
    if second is UNIT:
        return first
    products = (
        TermWeight(
            a.power + exponent * b.power,
            (*a.factors, *((factor, exponent * own) for factor, own in b.factors))[-_MOST_FACTORS:],
            a.pool or b.pool,
        )
        for a in first
        for b in second
    )
    return together([tuple(products)])


def pooled(terms: Terms, place: Place, *, mean: bool) -> Terms:
    """After a sum or a mean over the rows. A term that was pooled before is now repeated in each row."""
    return together(
        [tuple(TermWeight(t.power + bool(t.pool) - mean, t.factors, t.pool or place) for t in terms)]
    )


def judged(terms: Terms, scope: Scope, memory: Memory, start: Place) -> Verdict:
    """One microbatch shows a missing division. A factor that only looks like one shows over several."""
    wanted, rows, unproven = memory.power, scope.rows, None
    keys = [(term.pool, *((f.place, e) for f, e in term.factors)) for term in terms]
    counts = Counter(keys)
    for term, key in zip(terms, keys, strict=True):
        needed, watched = wanted - term.power, any(factor.watched for factor, _ in term.factors)
        if not (needed or watched) and all(isinstance(factor.source, Tensor) for factor, _ in term.factors):
            continue  # Reading them would wait for the device.
        values = [(factor.value(), exponent) for factor, exponent in term.factors]
        if not all(value and math.isfinite(value) for value, _ in values):
            continue
        if needed and memory.rows_vary and not any(_may_give(needed, *pair, scope) for pair in values):
            return Verdict(_refusal(term, start, needed, memory), misweighted=True)
        if counts[key] > 1:
            continue
        weight = math.prod(value**exponent for value, exponent in values)
        before, earlier, strikes = memory.recall(key) or (rows, weight, 0)
        shown = next((k for k in (0, 1, -1) if _equal(weight / earlier, (rows / before) ** k)), None)
        if shown is None and (needed or watched):
            unproven = f"a factor of it, in {term.factors[-1][0].place}, changes from batch to batch"
        if shown is None:
            strikes = 0
        elif before != rows and memory.rows_vary:
            strikes = 0 if shown == needed else strikes + (4 if not shown else 2 if watched else 1)
            if strikes > 3:  # A schedule may keep pace with the rows for a while, by chance.
                return Verdict(
                    _refusal(term, start, needed - (shown or 0), memory), misweighted=True, earlier=True
                )
        memory.note(key, (rows, weight, strikes))
    return Verdict(unproven=unproven)


def _equal(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-6)


def _may_give(needed: int, value: float, exponent: int, scope: Scope) -> bool:
    """Whether the factor could be a multiple of `rows ** needed`."""
    count = value ** (exponent * (1 if needed > 0 else -1))
    if _equal(count, round(count)) and round(count) % scope.rows == 0:
        return value.is_integer() or bool(scope.size_reads or scope.left)
    return not value.is_integer() and bool(scope.size_reads or scope.left)


def _refusal(term: TermWeight, start: Place, needed: int, memory: Memory) -> str:
    subject = f"The loss's term from {term.pool or start}"
    consequence = "so each record's gradient depends on how many others were drawn"
    if memory.reduction == "sum":
        return (
            f'{subject} is scaled by the number of records, but loss_reduction is "sum", {consequence}. '
            'Write `loss = losses.sum()`, or `losses.mean()` with loss_reduction="mean".'
        )
    what = "is not divided by the number of records" if needed < 0 else "is divided by their number twice"
    return (
        f'{subject} {what}, but loss_reduction is "mean", {consequence}. Write `loss = losses.mean()` over '
        'one loss for each record, or `losses.sum()` with loss_reduction="sum".'
    )

"""Reads the runs in which one record is tainted: whether that reached the other, or the model's state."""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dpgrad import flow, trees
from dpgrad.errors import PrivacyError
from dpgrad.flow.follower import history
from dpgrad.flow.mean_losses import RECORDS_FIRST
from dpgrad.flow.owners import LOST, TOTAL, everywhere
from dpgrad.grad_sample.inputs import Picker
from dpgrad.grad_sample.probe import independence, tainting
from dpgrad.grad_sample.probe.independence import Outputs
from dpgrad.grad_sample.probe.survey import Survey
from dpgrad.grad_sample.probe.tainting import Taint, Tainted
from dpgrad.grad_sample.probe.trials import Trials


class _Run(NamedTuple):
    observer: Tainted
    leaves: list[Any]
    traces: list[flow.Trace | None]
    derived: set[int]  # The scalars whose whole gradient goes through other outputs.


def _run(trials: Trials, survey: Survey, arguments: Any, rows: int, victim: int, taint: Taint) -> _Run | None:
    """None if the model objects to the taint."""
    observer = Tainted(survey, rows, victim, taint)
    try:
        output = trials.pruned(trials.observed(observer, observer.prepared(arguments)))
    except (PrivacyError, torch.OutOfMemoryError):
        raise
    except Exception:
        trials.topology.reshard()
        return None
    for name in observer.traced_stores:
        independence.refuse_store(trials.structure, name)
    leaves = trees.leaves(output)
    live = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.grad_fn}
    ends = {leaf.grad_fn for leaf in live.values() if leaf.ndim}
    derived = {
        place
        for place, leaf in live.items()
        if not leaf.ndim
        and not any(hasattr(node, "variable") for node in history(leaf.grad_fn, ends.__contains__))
    }
    traces = [flow.trace_of(leaf) if isinstance(leaf, Tensor) else None for leaf in leaves]
    return _Run(observer, trees.leaves(trials.thinned(output, rows)), traces, derived)


def refuse_stores(trials: Trials, survey: Survey, pick: Picker) -> None:
    """For a batch of one record."""
    for taint in (tainting.nan, tainting.shifted):
        if (run := _run(trials, survey, pick([0]), 1, 0, taint)) is not None:
            independence.refuse_leaks(trials.structure, [survey.first.stored, run.observer.stored])
            return


class Contagion:
    """Each of two records is tainted in turn, because mixing may go one way only. Repeats alternate."""

    def __init__(self, trials: Trials, survey: Survey, pick: Picker, pair: list[int]) -> None:
        self.trials, self.survey, self.pick, self.pair = trials, survey, pick, pair
        victims = [trials.repeats % 2] if trials.repeats else [0, 1]
        self.with_nan = {victim: self._tainted(victim, tainting.nan) for victim in victims}
        stores = [run.observer.stored for run in self.with_nan.values() if run is not None]
        independence.refuse_leaks(trials.structure, [survey.first.stored, *stores])
        self.first = self.with_nan[victims[0]] or self._tainted(0, tainting.unchanged)
        found = {} if self.first is None else self.first.observer.mean_losses
        self.mean_losses: dict[nn.Module, list[str | None]] = {
            module: calls for module, calls in found.items() if set(calls) != {RECORDS_FIRST}
        }

    def _tainted(self, victim: int, taint: Taint) -> _Run | None:
        return _run(self.trials, self.survey, self.pick(self.pair), 2, victim, taint)

    def refuse_mixing(self, outputs: Outputs) -> None:
        """This also tells `outputs` what the traces show."""
        for victim, run in self.with_nan.items():
            usable = run is not None and len(run.leaves) == len(outputs.pair)
            culprit = self._reached(outputs, run, outputs.pair, victim) if run and usable else None
            crossing = run.observer.tainter.crossing if run else None
            proved = culprit and run and run.observer.is_certain and self._is_finite()
            if outputs.seedable and not proved and (culprit or not usable):
                culprit = self._moved(outputs, victim)
            if culprit:
                independence.refuse_mixing(culprit, crossing)
        outputs.rearranges = self.first is None or self.first.observer.scope.rearranged
        if self.first is not None and len(self.first.traces) == len(outputs.pair):
            outputs.traces = {place: trace for place, trace in enumerate(self.first.traces) if trace}
            outputs.derived = {
                p for p in self.first.derived if p in outputs.traces and outputs.traces[p].worst == TOTAL
            }
        else:  # Nothing is known, except what the values showed.
            lost = flow.Trace(flow.Scope(2), everywhere(LOST, 0))
            outputs.traces = dict.fromkeys(outputs.roles, lost)

    def _is_finite(self) -> bool:
        """Whether the records have no NaN of their own."""
        sums = self.survey.recordings[self.survey.rows.index(2)].absolute_sums.values()
        return not any(math.isnan(total) for _, total in sums)

    def _reached(self, outputs: Outputs, run: _Run, plain: list[Any], victim: int) -> str | None:
        inner = (name for name, values in run.observer.mixed if values.isnan().any())
        return next(itertools.chain(inner, self._differing(outputs, run.leaves, plain, victim)), None)

    def _differing(self, outputs: Outputs, found: list[Any], plain: list[Any], victim: int) -> list[str]:
        tolerance = self.survey.tolerance if outputs.seedable else torch.inf
        names = []
        for place in outputs.batched:
            before, after = (outputs.rows_of(run, place, 2)[1 - victim] for run in (plain, found))
            names += [outputs.name(place)] * independence.differ(before, after, tolerance)
        return names

    def _moved(self, outputs: Outputs, victim: int) -> str | None:
        """The second opinion: other finite values for the victim, and no weight left at zero."""
        plain, moved = (self._tainted(victim, taint) for taint in (tainting.unchanged, tainting.shifted))
        if plain is None or moved is None or len(plain.leaves) != len(moved.leaves):
            return None
        independence.refuse_leaks(self.trials.structure, [plain.observer.stored, moved.observer.stored])
        pairs = zip(plain.observer.mixed, moved.observer.mixed, strict=False)
        inner = (
            name
            for (name, before), (other, after) in pairs
            if name == other and independence.differ(before, after, self.survey.tolerance / 5)
        )
        return next(
            itertools.chain(inner, self._differing(outputs, moved.leaves, plain.leaves, victim)), None
        )

"""Runs a loss on single records without training, to see what it computes for a record alone."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from dpgrad import torch_private, trees
from dpgrad.checks import collation, flow
from dpgrad.checks.collation import Collated
from dpgrad.checks.flow import watch
from dpgrad.checks.flow.recipes import Recipe, uses_behind
from dpgrad.checks.flow.trace import note_of
from dpgrad.checks.probe.repeatable import WithoutRandomness, restoring
from dpgrad.checks.tracker import Tracker
from dpgrad.errors import may_fail, raise_if_out_of_memory
from dpgrad.mechanism.sampling import LogicalBatch, Microbatch


class Result(NamedTuple):
    """Both are None if the loss failed on the record."""

    loss: torch.Tensor | None = None
    recipe: Recipe | None = None

    def differs_from(self, other: "Result") -> bool:
        """An accelerator's sums do not repeat exactly."""
        if self.loss is None or other.loss is None or self.recipe is None or other.recipe is None:
            return False
        tolerance = 1e-6 if self.loss.is_cpu else 1e-2
        same = torch.isclose(self.loss, other.loss, tolerance, 0, equal_nan=True)
        return not same or self.recipe.difference(other.recipe) is not None


class SingleRecords(NamedTuple):
    """`fetch(copies)` gives some of this rank's records in the logical batch, each alone or so many times."""

    logical_batch: LogicalBatch
    program: flow.Program
    fetch: Callable[[int | None], Iterator[Collated]]


class DryRuns:
    """`compute(batch)` is the loss, and runs inside `trial()`. Every rank makes equally many."""

    def __init__(
        self,
        tracker: Tracker,
        singles: SingleRecords,
        compute: Callable[[Any], Any],
        trial: Callable[[], contextlib.AbstractContextManager[Any]],
    ) -> None:
        self._tracker, self._singles, self._compute, self._trial = tracker, singles, compute, trial
        self._fetch = singles.fetch(None)
        self._records: list[Collated] = []

    def of(self, count: int) -> list[Result]:
        """For the first so many records. The model, its random state and its logs stay as they are."""
        with watch.paused():
            self._records += [next(self._fetch) for _ in range(count - len(self._records))]
        return [self._result(collated) for collated in self._records[:count]]

    def goes_by_place(self) -> bool:
        """Whether a record twice over has another loss than alone, though nothing is random.

        No rule sees the number of rows where it only decides an index or a size.
        """
        tracker = self._tracker
        with watch.paused():
            once, twice = self._records[0], next(self._singles.fetch(2))
            found = [self._value(collated, seed) for collated in (once, twice) for seed in (0, 1)]
        values = [value for value in found if value is not None]
        if len(values) < len(found) or values[0] != values[1] or values[2] != values[3]:
            return False
        exact = tracker.topology.device.type == "cpu" and not (
            tracker.plans.newest and tracker.plans.newest.half_precision
        )
        # Without gradients, torch takes its own mean.
        ratios = (1, 2) if tracker.loss_reduction == "sum" else (1,)
        tolerance = 1e-4 if exact else 5e-2
        return not any(
            math.isclose(values[2], r * values[0], rel_tol=tolerance, abs_tol=1e-5) for r in ratios
        )

    def _value(self, collated: Collated, seed: int) -> float | None:
        tracker, batch = self._tracker, trees.copied(collated.batch)
        device = tracker.topology.device
        with (
            may_fail(),
            self._trial(),
            restoring(tracker.root, device, seed),
            tracker.dry_run(flow.Scope(1)),
            torch_private.eagerly(),
            torch.no_grad(),
            WithoutRandomness(),
        ):
            return float(self._compute(batch))
        return None

    def _result(self, collated: Collated) -> Result:
        tracker, memory = self._tracker, flow.Memory(self._tracker.loss_reduction)
        program = flow.Program(shortcut=self._singles.program.shortcut, parts=self._singles.program.parts)
        scope = flow.Scope(
            1, 1, program, Microbatch(self._singles.logical_batch, 0, 1, 1, 1), memory, owned=True
        )
        with contextlib.ExitStack() as stack:
            with watch.paused():
                batch = trees.copied(collated.batch)
                collation.trace(dataclasses.replace(collated, batch=batch), scope)
                stack.enter_context(self._trial())
                stack.enter_context(restoring(tracker.root, tracker.topology.device))
                stack.enter_context(tracker.dry_run(scope))
            try:
                with watch.only(scope):
                    loss = self._compute(batch)
                    return Result(loss.detach().double(), Recipe(1, frozenset(uses_behind(note_of(loss)))))
            except Exception as error:  # If it matters, the real call shows it.
                raise_if_out_of_memory(error)
                return Result()

"""Finds the microbatch that each forward pass runs on, and the batch that is to get its forms."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dpgrad import trees
from dpgrad.checks import matching
from dpgrad.checks.flow import Memory, Program, Scope, watch
from dpgrad.checks.flow.trace import is_exchangeable
from dpgrad.checks.followed import FollowedBatch
from dpgrad.checks.matching import Match, Mismatch
from dpgrad.checks.passes import Passes
from dpgrad.checks.probe.plan_cache import ForwardPass
from dpgrad.checks.tracker import Tracker
from dpgrad.errors import PrivacyError
from dpgrad.grad_sample.batch import Phase
from dpgrad.grad_sample.inputs import Inputs
from dpgrad.grad_sample.plan import Plan
from dpgrad.mechanism.sampling import LogicalBatch


class ForwardPasses:
    """`is_own` tells the logical batches of the run's loader, if it has one.

    With `as_written`, no loss is judged, and forward passes before one backward pass share their records.
    """

    def __init__(
        self,
        tracker: Tracker,
        passes: Passes,
        program: Program,
        is_own: Callable[[LogicalBatch], bool] | None,
        *,
        as_written: bool,
    ) -> None:
        self._tracker, self._passes, self._program, self._is_own = tracker, passes, program, is_own
        self._memory = None if as_written else Memory(tracker.loss_reduction)
        self.owned = self._one_unit = False  # Whether the library runs the loss, and on one unit at a time.
        self.count = 0  # The forward passes since the last step.
        self.unfollowed: str | None = None  # Why their rows are not known, where one unit alone would do.
        self._copies: dict[int, int] = {}  # The rows of each record, in each of them.
        self._found: Match | Mismatch | None = None  # What the running one is on.
        self._given: Scope | None = None  # That of its inputs, even if they do not match it.
        self._open: FollowedBatch | None = None

    @contextlib.contextmanager
    def of_owned_loss(self, *, one_unit: bool) -> Iterator[None]:
        self.owned, self._one_unit, self.unfollowed = True, one_unit, None
        try:
            yield
        finally:
            self.owned = self._one_unit = False

    @property
    def open_batch(self) -> FollowedBatch | None:
        """That of the last forward pass, until a step takes it."""
        return None if self._open is None or self._open.phase is Phase.TAKEN else self._open

    def takes(self, scope: Scope, arguments: Any, reader: Inputs) -> bool:
        """Whether a part of the model gets the rows that the open batch has, and all their positions."""
        if matching.problem_in(scope, arguments) is not None:  # It is entered to be refused.
            return True
        rows = None
        with contextlib.suppress(PrivacyError):
            rows = reader.rows(arguments)
        rebuilt = scope.left is not None or any(map(is_exchangeable, trees.tensors(arguments)))
        if rows is None or not (rebuilt or matching.scope_in(arguments)):
            return False  # It gets no records, as a table of positions does.
        if self._is_alone(scope):
            return True
        found, batch = matching.match(scope, arguments, rows, reader.dim), self._open_on(scope)
        if not isinstance(found, Match) or matching.as_list(arguments, found.microbatch):
            return False
        shown = matching.shown(found.paddings, arguments, rows, reader.dim)
        if batch is None:  # A number of rows that the records decide is one that no other part will have.
            same = found.copies is not None or not found.traced
        else:
            same = batch.rows == rows and self._continues(batch, found)
        return same and shown.whole and not shown.unproven

    def _open_on(self, scope: Scope) -> FollowedBatch | None:
        batch = self.open_batch
        return batch if batch is not None and batch.scope is scope else None

    def _is_alone(self, scope: Scope) -> bool:
        """Whether all of a call's rows can count as one."""
        batch = self._open_on(scope)
        return scope.rows == 1 and (batch is None or batch.rows == 1)

    def begin_operation(self, scope: Scope) -> int:
        """An operation outside the model takes its weights. Gives the rows of the batch for their forms."""
        batch, self._given = self._open_on(scope), scope
        if batch is not None:
            self._found = batch.match
            return batch.rows
        is_own = self._is_own is not None and self._is_own(scope.microbatch.logical_batch)
        self._found = Match(scope, tuple(range(scope.rows))) if is_own else Mismatch(matching.FOREIGN)
        return scope.rows

    def is_one_unit(self, scope: Scope) -> bool:
        return self._one_unit or scope.rows == 1

    def begin(self, arguments: Any, rows: int, now: ForwardPass) -> ForwardPass:
        """`now`, with what the arguments' traces show."""
        found, self._given = self._match(arguments, rows, now.reader.dim), matching.scope_in(arguments)
        now, self.count = now._replace(call=self.count), self.count + 1
        listed = isinstance(found, Match) and matching.as_list(arguments, found.microbatch)
        scope = self._scope_for(arguments) if self._one_unit or now.entry is not self._tracker.root else None
        if scope is not None and now.entry is not self._tracker.root and self._is_alone(scope):
            whole = matching.problem_in(scope, arguments) is None and found != Mismatch(matching.FOREIGN)
        else:
            whole = self._one_unit and isinstance(found, Mismatch) and not found.shown
        if scope is not None and whole:
            found, now = Match(scope, (0,)), now._replace(one_unit=True)
        if self._one_unit:
            now = now._replace(always_one_row=now.one_unit or rows == 1)
        self._found = found
        if isinstance(found, Mismatch):
            self.unfollowed = self.unfollowed if found.shown else found.reason
            return now._replace(mismatch=found.reason if found.other_size else None)
        if found is None or now.one_unit:
            return now
        self.unfollowed = listed or self.unfollowed
        shown = matching.shown(found.paddings, arguments, rows, now.reader.dim)
        found.scope.unproven = shown.unproven or found.scope.unproven
        if found.copies and self._copies.setdefault(now.call, found.copies) != found.copies:
            found.scope.unproven = "each record has another number of rows than in an earlier batch"
        by_mask = (
            rows > found.microbatch.rows if found.paddings else not found.traced or bool(found.scope.longest)
        )
        return now._replace(
            mismatch=listed or None, paddings=shown.paddings, padded_inputs=shown.seen, by_mask=by_mask
        )

    def _match(self, arguments: Any, rows: int, dim: int) -> Match | Mismatch | None:
        if self._is_own is None:  # Another run's loader still says which rows are padding.
            scope = matching.scope_in(arguments)
            padded = scope is not None and scope.microbatch.real < scope.microbatch.rows
            return matching.match(scope, arguments, rows, dim) if scope and padded else None
        scope = self._scope_for(arguments)
        if scope is None or not self._is_own(scope.microbatch.logical_batch):
            return Mismatch(matching.FOREIGN)
        return matching.match(scope, arguments, rows, dim)

    def _scope_for(self, arguments: Any) -> Scope | None:
        """Inputs that come from none, such as a GAN's fakes, go with the batch whose turn it is."""
        batch, waiting = self.open_batch, self._passes.next_up
        running = batch.scope if batch is not None and batch.match and not batch.scope.done else None
        if waiting is not None and self._passes.has_moved_on:
            running = None
        return matching.scope_in(arguments) or running or waiting

    def batch_for(self, rows: int, plan: Plan) -> tuple[FollowedBatch, Sequence[int] | None]:
        """Also gives each row's record, if known. A second pass on the same records adds to the first's."""
        found, batch = self._found, self.open_batch
        order = found.order if isinstance(found, Match) else None
        if batch is not None and batch.indices == plan.indices:
            if batch.rows == rows and self._continues(batch, found):
                batch.scope.memory = self._memory
                return batch, batch.match.order if isinstance(batch.match, Match) else order
            if isinstance(found, Match) and found.microbatch is batch.microbatch:
                self.unfollowed = (
                    "The model ran on one batch twice, with its rows in two orders or numbers. Keep one "
                    "order, or join all the rows for one call, with torch.cat."
                )
                found, order = Mismatch(self.unfollowed), None
        batch = self._new_batch(rows, plan.indices, found)
        if isinstance(found, Mismatch):
            batch.match, batch.scope.done = found, True
        else:
            self._open = batch
        if isinstance(found, Match) and self._is_own is not None:
            assert self._memory is not None
            self._memory.rows_vary = found.microbatch.rows_vary or self.owned
            batch.match, batch.scope = found, found.scope
            self._passes.ran(found.scope)
        else:
            batch.scope.program = self._program
        batch.scope.memory = self._memory
        if plan.half_precision and self._tracker.loss_reduction == "mean" and batch.scope.boosted is None:
            batch.scope.boost = batch.scope.rows
        return batch, order

    def _continues(self, batch: FollowedBatch, found: Match | Mismatch | None) -> bool:
        if self._is_own is None:
            return self._memory is None and batch.phase is Phase.OPEN
        earlier = batch.match
        if not isinstance(found, Match) or not isinstance(earlier, Match) or found.scope is not earlier.scope:
            return False
        return found.order == earlier.order or not found.traced

    def _new_batch(self, rows: int, indices: list[int], found: Match | Mismatch | None) -> FollowedBatch:
        if not isinstance(found, Match):
            return self._tracker.new_batch(rows, indices)
        if len(found.order) >= found.microbatch.rows:
            return self._tracker.new_batch(rows, indices, found.real, found.grouping)
        # A user's records count as one row. Their gradient is the mean of those records'.
        share = 1 if self._tracker.loss_reduction == "mean" else 1 / found.microbatch.rows
        return FollowedBatch(self._tracker.topology, indices, 1, share)

    def count_as_run(self) -> None:
        """The microbatch of a forward pass that was refused no longer waits for the model."""
        scope = self._given or (self._passes.next_up if self._passes.has_moved_on else None)
        if scope is not None and self._is_own is not None and self._is_own(scope.microbatch.logical_batch):
            self._passes.ran(scope)

    def forget(self) -> None:
        """No step will take them, so their records need not be watched any longer."""
        scopes = None if self._open is None else self._open.scope, self._given
        self._open, self._given, self.count = None, None, 0
        for scope in scopes:
            if scope is not None and scope.program is self._program:
                watch.end(scope)

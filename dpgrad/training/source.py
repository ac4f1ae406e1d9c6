"""The logical batches of one `make_private`, in the order in which its loaders ask for them."""

import weakref
from collections.abc import Callable, Iterator

from dpgrad.checks.flow import Program
from dpgrad.checks.passes import Passes
from dpgrad.mechanism.randomness import Randomness
from dpgrad.mechanism.sampling import BatchIndex, LogicalBatch, Sampling
from dpgrad.training.correlation import Correlation


class BatchSource:
    """`next_number` never gives a number twice. An engine's numbers outlast a resume."""

    def __init__(self, sampling: Sampling, randomness: Randomness, next_number: Callable[[], int]) -> None:
        self.sampling, self.randomness, self._next_number = sampling, randomness, next_number
        self.passes, self.program = Passes(), Program()
        self.require_same_records: Callable[[], None] = lambda: None  # Where their order matters.
        self.correlation: Correlation | None = None
        # Those whose failed read the loop has been told of.
        self.told: weakref.WeakSet[LogicalBatch] = weakref.WeakSet()
        self._start = 0
        self._steps_begun = 0
        self._next_step: int | None = None  # After the last logical batch that was stepped on.

    def resume_at(self, position: int) -> None:
        """Passes begin there until one steps or runs to its end. So a look at a batch changes nothing."""
        self._start = position

    def again(self, logical_batch: LogicalBatch) -> None:
        """The next pass begins with this logical batch, at its place."""
        self._start = logical_batch.index.position
        self.passes.repeat(logical_batch)

    def stepped_on(self, logical_batch: LogicalBatch) -> None:
        self._start, self._next_step = 0, logical_batch.index.step + 1
        self.passes.released()

    def epoch(self, again: LogicalBatch | None = None) -> Iterator[LogicalBatch]:
        """Its step indices follow on the last step's, whatever workers have drawn ahead of that.

        It begins with the logical batch that is to be run `again`, which takes the first place.
        """
        steps, first = self.sampling.steps_per_epoch, None
        start = self._start % steps
        step = self._steps_begun if self._next_step is None else self._next_step
        if again is not None and self.made(again):
            first = again.index.first if again.index.position == start else None
            again.index = again.index._replace(position=start)
            yield again
            start, step = start + 1, again.index.step + 1
        for position in range(start, steps):
            number, self._steps_begun = self._next_number(), step + position - start + 1
            first = number - start if first is None else first
            yield LogicalBatch.made(
                self.sampling, BatchIndex(number, position, first, self._steps_begun - 1), self.randomness
            )

    def made(self, logical_batch: LogicalBatch) -> bool:
        """False if it is from another `make_private`, or from the process that this one was forked from."""
        return logical_batch.key_name == self.randomness.name

    def __deepcopy__(self, memo: object) -> "BatchSource":
        """A copy of a loader goes on with new batches, and does not repeat the original's."""
        return self

"""The draws of one `make_private`, in the order in which its loaders ask for them."""

from collections.abc import Callable, Iterator

from dpgrad.flow import Program
from dpgrad.mechanism.randomness import Randomness
from dpgrad.mechanism.sampling import Draw, Sampling, Turn
from dpgrad.training.banding import Banding
from dpgrad.training.passes import Passes


class Supply:
    """`next_number` never gives a number twice. An engine's numbers outlast a resume."""

    def __init__(self, sampling: Sampling, randomness: Randomness, next_number: Callable[[], int]) -> None:
        self.sampling, self.randomness, self._next_number = sampling, randomness, next_number
        self.passes, self.program = Passes(), Program()
        self.require_same_records: Callable[[], None] = lambda: None  # Where their order matters.
        self.banding: Banding | None = None
        self._start = 0
        self._ticks_begun = 0
        self._next_tick: int | None = None  # After the last draw that was stepped on.

    def resume_at(self, position: int) -> None:
        """The next epoch begins there."""
        self._start = position

    def again(self, draw: Draw) -> None:
        """The next pass begins with this draw, at its place."""
        self._start = draw.turn.position
        self.passes.repeat(draw)

    def stepped_on(self, draw: Draw) -> None:
        self._start, self._next_tick = 0, draw.turn.tick + 1
        self.passes.released()

    def epoch(self, again: Draw | None = None) -> Iterator[Draw]:
        """Its ticks follow on the last step's, whatever workers have drawn ahead of that.

        It begins with the draw that is to be run `again`, which takes the first place.
        """
        steps, first = self.sampling.steps_per_epoch, None
        start, self._start = self._start % steps, 0
        tick = self._ticks_begun if self._next_tick is None else self._next_tick
        if again is not None and self.made(again):
            first = again.turn.first if again.turn.position == start else None
            again.turn = again.turn._replace(position=start)
            yield again
            start, tick = start + 1, again.turn.tick + 1
        for position in range(start, steps):
            number, self._ticks_begun = self._next_number(), tick + position - start + 1
            first = number - start if first is None else first
            yield Draw.made(
                self.sampling, Turn(number, position, first, self._ticks_begun - 1), self.randomness
            )

    def made(self, draw: Draw) -> bool:
        """False for a draw of another `make_private`, or of the process that this one was forked from."""
        return draw.key_name == self.randomness.name

    def __deepcopy__(self, memo: object) -> "Supply":
        """A copy of a loader goes on with new draws, and does not repeat the original's."""
        return self

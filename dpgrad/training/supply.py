"""The draws of one `make_private`, in the order in which its loaders ask for them."""

from collections.abc import Callable, Iterator

from dpgrad.mechanism.randomness import Randomness
from dpgrad.mechanism.sampling import Draw, Sampling, Turn
from dpgrad.training.banding import Banding
from dpgrad.training.habits import Habits
from dpgrad.training.matching import Matcher


class Supply:
    """`next_number` never gives a number twice. An engine's numbers outlast a resume."""

    def __init__(
        self,
        sampling: Sampling,
        randomness: Randomness,
        next_number: Callable[[], int],
        *,
        batch_first: bool = True,
    ) -> None:
        self.sampling, self.randomness, self._next_number = sampling, randomness, next_number
        self.matcher, self.habits = Matcher(batch_first=batch_first), Habits()
        self.banding: Banding | None = None
        self._start = 0
        self._ticks_begun = 0
        self._next_tick: int | None = None  # After the last draw that was stepped on.

    def resume_at(self, position: int) -> None:
        """The next epoch begins there."""
        self._start = position

    def stepped_on(self, draw: Draw) -> None:
        self._start, self._next_tick = 0, draw.turn.tick + 1

    def epoch(self) -> Iterator[Draw]:
        """Its ticks follow on the last step's, whatever workers have drawn ahead of that."""
        steps, first = self.sampling.steps_per_epoch, None
        start, self._start = self._start % steps, 0
        first_tick = self._ticks_begun if self._next_tick is None else self._next_tick
        for tick, position in enumerate(range(start, steps), first_tick):
            number, self._ticks_begun = self._next_number(), tick + 1
            first = number - start if first is None else first
            yield Draw.made(self.sampling, Turn(number, position, first, tick), self.randomness)

    def made(self, draw: Draw) -> bool:
        """False for a draw of another `make_private`, or of the process that this one was forked from."""
        return draw.key_name == self.randomness.name

    def __deepcopy__(self, memo: object) -> "Supply":
        """A copy of a loader goes on with new draws, and does not repeat the original's."""
        return self

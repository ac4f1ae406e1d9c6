"""Matching each forward pass to the batch that the private loader drew for it."""

from collections import deque
from dataclasses import dataclass

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary


@dataclass(eq=False)
class Draw:
    """One logical batch. `number` counts draws over the whole run, and `position` within the epoch."""

    number: int
    position: int
    rate: float
    parts: int
    spent: bool = False


@dataclass(eq=False)
class Ticket:
    """One microbatch of a draw. Its first `real` rows are records, and the rest are padding."""

    draw: Draw
    part: int
    rows: int
    real: int

    @property
    def last(self) -> bool:
        return self.part == self.draw.parts - 1


class Tickets:
    """The microbatches that a loader has handed out."""

    def __init__(self) -> None:
        self._by_tensor = WeakIdKeyDictionary()
        self._open: deque[Ticket] = deque(maxlen=4096)

    def issue(self, ticket: Ticket, tensors: list[Tensor]) -> None:
        self._open.append(ticket)
        for tensor in tensors:
            self._by_tensor[tensor] = ticket

    def restart(self) -> None:
        """A new epoch begins: what is left of the last one is known by its tensors only."""
        self._open.clear()

    @property
    def exhausted(self) -> bool:
        return not self._open

    def use(self, ticket: Ticket) -> None:
        while ticket in self._open:
            self._open.popleft()

    def match(self, tensors: list[Tensor], rows: int) -> Ticket | str:
        """The ticket of a forward pass on these inputs, or why there is none."""
        known = {self._by_tensor[tensor] for tensor in tensors if tensor in self._by_tensor}
        fitting = [ticket for ticket in known or self._open if ticket.rows == rows]
        if len(fitting) > 1 and not known:
            return (
                "Several batches of the same size were taken from the private loader and then copied, so "
                "the one in this step cannot be identified. Take one batch at a time, and step on each."
            )
        if len(fitting) == 1:
            return fitting[0]
        if len(known) > 1:
            return "The model's inputs come from several batches of the private loader. Pass one at a time."
        if known or self._open:
            drawn = next(iter(known)) if known else self._open[-1]
            return (
                f"The model ran on {rows} rows, but the private loader's batch has {drawn.rows} records. "
                "Pass each batch whole, with one row per record (set batch_first=False if records lie "
                "along dimension 1), and use max_physical_batch_size to split it."
            )
        return (
            "The model ran on a batch that the private loader did not yield, or that was stepped on "
            "already, so the sampling is not what is accounted. Iterate over the loader that "
            "make_private returned, and step once on each batch."
        )

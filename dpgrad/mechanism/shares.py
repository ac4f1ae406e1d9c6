"""Cuts a logical batch between the ranks and into microbatches. Each unit lands whole in exactly one."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dpgrad.mechanism.sampling import LogicalBatch

Lengths = Callable[[Sequence[int]], list[int]]  # Of these records.


class Share(NamedTuple):
    """A microbatch's records. If users brought them, `units` numbers the user of each within it."""

    records: list[int]
    units: tuple[int, ...] | None = None

    def only(self, places: list[int]) -> "Share":
        units = self.units and tuple(self.units[place] for place in places)
        return Share([self.records[place] for place in places], units)


def shares(
    logical_batch: LogicalBatch, rank: int, ranks: int, limit: int | None, lengths: Lengths | None = None
) -> list[Share]:
    """This rank's records, in as many microbatches of at most `limit` as every other rank has.

    With `lengths`, it puts them in order, which no other rank need know.
    """
    if logical_batch.brought is not None:
        return _of_users(logical_batch.brought, rank, ranks, limit)
    parts = 1 if limit is None else max(math.ceil(len(logical_batch.units) / (ranks * limit)), 1)
    own = logical_batch.units[rank::ranks].tolist()
    if lengths is not None and parts > 1:
        own = [own[place] for place in _by_length(lengths(own), own, 1)]
    return [Share(own[len(own) * part // parts : len(own) * (part + 1) // parts]) for part in range(parts)]


def put_in_order(logical_batch: LogicalBatch, lengths: Lengths, ranks: int) -> None:
    """So that the ranks get equal work too. They must find the same lengths, and `agreement` confirms it."""
    units, brought = logical_batch.units.tolist(), logical_batch.brought
    found = lengths(units) if brought is None else [max(lengths(records)) for records in brought]
    order = _by_length(found, units, ranks)
    logical_batch.units = logical_batch.units[order]
    logical_batch.brought = None if brought is None else [brought[place] for place in order]


def _by_length(lengths: list[int], units: list[int], ranks: int) -> list[int]:
    """The units' places, the longest first, after one of the shortest for each rank.

    The checks try a step's first microbatch. This way that has the most padding, and the greatest width.
    """
    if len(set(lengths)) <= 1:
        return list(range(len(units)))
    order = sorted(range(len(units)), key=lambda place: (-lengths[place], units[place]))
    return order[-ranks:] + order[:-ranks]


def single_units(logical_batch: LogicalBatch, rank: int, ranks: int) -> list[Share]:
    """The same with one unit in each microbatch."""
    if logical_batch.brought is None:
        return shares(logical_batch, rank, ranks, 1)
    own = [Share(records, (0,) * len(records)) for records in logical_batch.brought[rank::ranks]]
    return own + [Share([], ())] * (max(math.ceil(len(logical_batch.brought) / ranks), 1) - len(own))


def _of_users(brought: list[list[int]], rank: int, ranks: int, limit: int | None) -> list[Share]:
    """Users with equally many records lie side by side, so that their rows can be measured in place."""
    users = sorted(brought, key=len, reverse=True)
    packed = [_packed(users[each::ranks], limit) for each in range(ranks)]
    own = packed[rank] + [[] for _ in range(max(1, *map(len, packed)) - len(packed[rank]))]
    return [
        Share(
            [record for records in part for record in records],
            tuple(user for user, records in enumerate(part) for _ in records),
        )
        for part in own
    ]


def _packed(users: list[list[int]], limit: int | None) -> list[list[list[int]]]:
    """Each user joins the fullest microbatch that has room for all their records."""
    if limit is None:
        return [users]
    parts: list[list[list[int]]] = []
    by_room: dict[int, list[list[list[int]]]] = defaultdict(list)
    for records in users:
        room = next((room for room in range(len(records), limit) if by_room[room]), limit)
        if room == limit:
            parts.append([])
        part = parts[-1] if room == limit else by_room[room].pop()
        part.append(records)
        by_room[room - len(records)].append(part)
    return parts

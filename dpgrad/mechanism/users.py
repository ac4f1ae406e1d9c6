"""Users as the units: each one that is drawn brings some of their records (Charles et al. 2024).

The guarantee rests on drawing each user independently, and on clipping all that a user brings as one. How
many records that is, and which, has no part in it.
"""

import numpy as np

from dpgrad.mechanism.sampling import Population, Uniforms, Units


class Users(Population):
    """`users[i]` is the number of the user who owns `records[i]`. The numbers run from 0 without a gap."""

    by_users = True

    def __init__(self, records: Units, users: Units, most_records: int, context: int) -> None:
        self._records = records[np.argsort(users, kind="stable")]
        self._starts = np.concatenate([[0], np.cumsum(np.bincount(users))])
        super().__init__(range(len(self._starts) - 1), self._records, self._starts, [most_records, context])
        self.first, self.most_records = int(self._records[0]), most_records

    def records(self) -> Units:
        return self._records

    def brought(self, units: Units, uniforms: Uniforms) -> list[list[int]]:
        found = []
        for start, stop in zip(self._starts[units].tolist(), self._starts[units + 1].tolist(), strict=True):
            own = self._records[start:stop]
            if len(own) > self.most_records:
                own = own[_subset(len(own), uniforms(self.most_records).tolist())]
            found.append(own.tolist())
        return found


def _subset(count: int, uniforms: list[float]) -> list[int]:
    """As many of `range(count)` as there are uniforms, with all such sets equally likely (Floyd's method)."""
    chosen: set[int] = set()
    for last, uniform in enumerate(uniforms, count - len(uniforms)):
        place = int(uniform * (last + 1))
        chosen.add(last if place in chosen else place)
    return sorted(chosen)

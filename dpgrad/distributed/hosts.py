"""A few numbers compared between the ranks' processors, without waiting for any device.

They travel on gloo connections of their own. So ranks that are out of step cannot mistake them for one of
the model's collectives, and a job that has only NCCL takes the same path as one on CPUs.
"""

import datetime
import weakref
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from dpgrad import torch_private
from dpgrad.distributed.topology import Topology

# Global, as the groups are. New connections for each run would cost every rank a socket for each other.
_links: "weakref.WeakKeyDictionary[dist.ProcessGroup, Any]" = weakref.WeakKeyDictionary()
_worlds: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
_T = TypeVar("_T")


def from_first_rank(value: _T) -> _T:
    """Where no model is known yet. NCCL would go by the current card, which may be the same on every rank."""
    if not (dist.is_available() and dist.is_initialized()):
        return value
    if (world := dist.group.WORLD) not in _worlds:
        _worlds[world] = dist.new_group(backend="gloo")
    box = [value]
    dist.broadcast_object_list(box, group=_worlds[world])
    return box[0]


class Hosts:
    """Every rank builds it at the same time, with the same `name`, which no earlier one had."""

    def __init__(self, topology: Topology, name: str) -> None:
        groups = [group for group in topology.groups if dist.get_backend(group) != "fake"]
        for group in groups:
            if group not in _links:
                _links[group] = torch_private.gloo_beside(group, topology.device, f"dpgrad/{name}")
        self._links = [_links[group] for group in groups]

    @property
    def alone(self) -> bool:
        return not self._links

    def highest(self, value: float) -> float:
        """Its messages have tags of their own, and so are never taken for those of `extremes`."""
        return value if self.alone else self.extremes([value], first_tag=64)[0][1]

    def extremes(
        self, values: Sequence[float], first_tag: int = 0, seconds: float | None = None
    ) -> list[tuple[float, float]]:
        """Each value's lowest and highest over all ranks, in log2(ranks) exchanges, within `seconds`."""
        limit = [] if seconds is None else [datetime.timedelta(seconds=seconds)]
        highest = np.array([values, [-value for value in values]], dtype=np.float64)
        theirs = np.empty_like(highest)
        with torch_private.real_tensors():
            for link in self._links:
                rank, ranks = link.rank(), link.size()
                for turn in range((ranks - 1).bit_length()):
                    tag = first_tag + turn
                    receiving = link.recv([torch.from_numpy(theirs)], (rank - 2**turn) % ranks, tag)
                    sending = link.send([torch.from_numpy(highest)], (rank + 2**turn) % ranks, tag)
                    sending.wait(*limit)
                    receiving.wait(*limit)
                    np.maximum(highest, theirs, out=highest)
        return list(zip((-highest[1]).tolist(), highest[0].tolist(), strict=True))

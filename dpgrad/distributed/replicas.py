"""Notices copies of the weights that have parted, after which each rank would train another model."""

import torch
import torch.distributed as dist

from dpgrad import torch_private
from dpgrad.distributed.hosts import Hosts
from dpgrad.distributed.topology import Topology, local_part, size
from dpgrad.errors import PrivacyError

_TAG = 192
_TOLERANCE = 1e-5  # Of a weight's norm. Cards of two kinds may round an update differently.


class Replicas:
    """Comparing them waits for the device. So it is done at steps 1, 2, 4 and so on, and when the ranks have
    not written to their weights equally often.
    """

    def __init__(self, topology: Topology, hosts: Hosts) -> None:
        self._topology, self._hosts, self._writes = topology, hosts, 0

    def confirm(self, step: int, indices: list[int]) -> None:
        """Every rank calls it for the same trained parameters, and all raise if any two differ."""
        topology = self._topology
        if size(topology.replicas) == 1 or self._hosts.alone:
            return
        writes = sum(torch_private.version(topology.parameters[index]) for index in indices)
        (fewest, most), (_, due) = self._hosts.extremes([writes - self._writes, step.bit_count() == 1], _TAG)
        if (fewest != most or due) and (
            index := int(self._hosts.highest(self._last_that_differs(indices)))
        ) >= 0:
            raise PrivacyError(
                f"The ranks' copies of `{topology.names[index]}` differ, as when only one rank has loaded a "
                "checkpoint or changed a weight. Do that on every rank."
            )
        self._writes = writes

    def _last_that_differs(self, indices: list[int]) -> int:
        found = [(index, local_part(self._topology.parameters[index].detach())) for index in indices]
        device = self._topology.device
        sums_L = torch.stack([weight.real.sum(dtype=torch.float64).to(device) for _, weight in found])
        norms_L = torch.stack([torch.linalg.vector_norm(weight).double().to(device) for _, weight in found])
        extremes_2L = torch.stack([sums_L, -sums_L]).nan_to_num(0.0, 0.0, 0.0)
        dist.all_reduce(extremes_2L, dist.ReduceOp.MAX, self._topology.replicas)
        differs = (extremes_2L.sum(0) > _TOLERANCE * norms_L).tolist()
        return max((index for (index, _), flag in zip(found, differs, strict=True) if flag), default=-1)

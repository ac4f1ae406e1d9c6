"""Reads the parallel layout that the user applied: who shares records, and where each weight lies."""

import contextlib
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from dpgrad import torch_private
from dpgrad.distributed import unsupported
from dpgrad.errors import PrivacyError

_T = TypeVar("_T")


@dataclass(frozen=True)
class ParameterLayout:
    """Where a parameter lies. `shape` is what tensor parallelism leaves to this rank, before FSDP2."""

    shape: tuple[int, ...]
    unit: int | None = None
    shard_dim: int | None = None
    tensor_dim: int | None = None
    on_tensor_mesh: bool = False


class Topology:
    """A model's parameters, and up to three groups of ranks that train it together.

    Ranks of `replicas` and of `shards` see different records; ranks of `tensor` see the same ones.
    A model that nothing parallelises is local, even inside a distributed job.
    """

    def __init__(self, model: nn.Module) -> None:
        unsupported.refuse_layouts(model)
        self.replicas: Any = None
        self.shards: Any = None
        self.tensor: Any = None
        self.units = [module for module in model.modules() if isinstance(module, FSDPModule)]
        self.reshard()
        self.wrapper = next((m for m in model.modules() if isinstance(m, DistributedDataParallel)), None)
        self.root = model if self.wrapper is None else self.wrapper.module
        self.names = [name for name, _ in self.root.named_parameters()]
        self.parameters = list(self.root.parameters())
        if self.wrapper is not None:
            if len(list(model.parameters())) != len(self.parameters) or self.units:
                raise PrivacyError(
                    "DistributedDataParallel covers only a part of the model, or is mixed with FSDP2. Wrap "
                    "the whole model in it, or use `fully_shard` on a 2-D mesh."
                )
            self.replicas = self.wrapper.process_group
        owned = [(unit, group) for unit in self.units for group in torch_private.fsdp_groups(unit)]
        self.unit_modules, groups = [unit for unit, _ in owned], [group for _, group in owned]  # By `unit`.
        managed = {id(p): (unit, mesh.ndim) for unit, (mesh, members) in enumerate(groups) for p in members}
        self.places = [
            self._place(name, parameter, *managed.get(id(parameter), (None, 0)))
            for name, parameter in zip(self.names, self.parameters, strict=True)
        ]
        self.size = size(self.replicas) * size(self.shards)
        self.rank = rank(self.replicas) * size(self.shards) + rank(self.shards)
        self.shard_names = [self.shard_name(index) for index in range(len(self.places))]

    def _place(self, name: str, parameter: Tensor, unit: int | None, data_dims: int) -> ParameterLayout:
        shape = list(parameter.shape)
        if not isinstance(parameter, DTensor):
            return ParameterLayout(tuple(shape))
        mesh, shard_dim, tensor_dim = parameter.device_mesh, None, None
        unsupported.refuse_mesh(name, mesh, data_dims)
        if parameter.to_local().is_cpu and mesh.device_type != "cpu":
            raise PrivacyError(
                f"`{name}` is offloaded to the CPU, which is not supported. Remove CPUOffloadPolicy."
            )
        for dim, placement in enumerate(parameter.placements):
            split = getattr(placement, "dim", None)
            role = "tensor" if dim >= data_dims else "replicas" if split is None else "shards"
            known, group = getattr(self, role), mesh.get_group(dim)
            if known is None:
                setattr(self, role, group)
            elif dist.get_process_group_ranks(known) != dist.get_process_group_ranks(group):
                raise PrivacyError(
                    f"`{name}` lies on another mesh than the parameters before it, as in expert "
                    "parallelism, which is not supported. Use one mesh for the whole model."
                )
            if role == "shards":
                shard_dim = split
            elif role == "tensor" and split is not None:
                tensor_dim = split
                shape[split] = len(part(shape[split], self.tensor))
        return ParameterLayout(tuple(shape), unit, shard_dim, tensor_dim, mesh.ndim > data_dims)

    @property
    def in_lockstep(self) -> bool:
        """Whether a forward pass communicates, so that no rank can make one alone."""
        return bool(self.units) or self.tensor is not None

    @property
    def groups(self) -> list[Any]:
        return [group for group in (self.tensor, self.shards, self.replicas) if size(group) > 1]

    @property
    def device(self) -> torch.device:
        return self.parameters[0].device if self.parameters else torch.device("cpu")

    def reshard(self) -> None:
        for unit in self.units:
            unit.reshard()

    def silence_wrapper(self, silent: bool = True) -> None:
        """DDP would wait for gradients that autograd never computes; `Sums` reduces in its place."""
        if self.wrapper is not None:
            self.wrapper.require_backward_grad_sync = not silent

    def highest(self, score: float, value: Any) -> tuple[float, Any]:
        """On every rank, the highest score of any rank and its value. A tie goes to the lowest rank."""
        for group in self.groups:
            if dist.get_backend(group) == "fake":
                continue
            scores: list[Any] = [None] * size(group)
            with on_card(self.device):
                dist.all_gather_object(scores, score, group=group)
                score, box = max(scores), [value]
                dist.broadcast_object_list(box, group=group, group_src=scores.index(score))
            value = box[0]
        return score, value

    def from_first(self, value: _T) -> _T:
        """On every rank, the first rank's value."""
        return self.highest(0, value)[1]

    def on_all_ranks(self, holds: bool) -> bool:
        return not self.highest(not holds, None)[0]

    def total(self, value: Tensor) -> Tensor:
        """The sum, in place, over the ranks that see different records."""
        for group in (self.shards, self.replicas):
            if size(group) > 1:
                dist.all_reduce(value, group=group)
        return value

    def shard_name(self, index: int) -> tuple[int, int, int]:
        """Equal on ranks that hold copies of the same part of a parameter, and different elsewhere."""
        place = self.places[index]
        shard = 0 if place.shard_dim is None else rank(self.shards)
        return index, shard, 0 if place.tensor_dim is None else rank(self.tensor)

    def as_gradient(self, index: int, local: Tensor) -> Tensor:
        parameter = self.parameters[index]
        if isinstance(parameter, DTensor):
            mesh, placements = parameter.device_mesh, parameter.placements
            return DTensor.from_local(
                local, mesh, placements, shape=parameter.shape, stride=parameter.stride()
            )
        return local if parameter.is_contiguous() else torch.empty_like(parameter).copy_(local)


def on_card(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """NCCL sends objects through the current GPU, which is the first unless the program has set another."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def size(group: Any) -> int:
    return 1 if group is None else int(group.size())


def rank(group: Any) -> int:
    return 0 if group is None else int(group.rank())


def part(length: int, group: Any) -> range:
    """The indices that this rank holds when `torch.chunk` splits `length` of them over the group."""
    step = -(-length // size(group))
    return range(length)[rank(group) * step : (rank(group) + 1) * step]


def local_part(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor

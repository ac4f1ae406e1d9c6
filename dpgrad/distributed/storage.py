"""Sharded tensors on disk, through torch.distributed.checkpoint."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from dpgrad.distributed.topology import Topology, rank

_T = TypeVar("_T")


def is_sharded(value: object) -> bool:
    return isinstance(value, DTensor)


def process_number() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


class Storage:
    """The ranks that hold a sharded model between them. Any other model needs no other rank."""

    def __init__(self, model: nn.Module) -> None:
        self._topology = Topology(model) if any(map(is_sharded, model.state_dict().values())) else None
        self._groups = [] if self._topology is None else self._topology.groups
        self.sharded = self._topology is not None
        self.first = not any(map(rank, self._groups))

    def from_first(self, value: _T) -> _T:
        return value if self._topology is None else self._topology.from_first(value)

    def everywhere(self, condition: bool) -> bool:
        return condition if self._topology is None else self._topology.on_all_ranks(condition)

    def together(self, work: Callable[[], _T]) -> _T:
        """Run `work` on every rank, and raise on all of them if it fails on any."""
        failure = None
        try:
            result = work()
        except Exception as error:
            failure = error
        if self._topology is not None:
            failed, message = self._topology.highest(failure is not None, str(failure))
            if failed and failure is None:
                raise ValueError(f"On another rank: {message}")
        if failure is not None:
            raise failure
        return result

    def write(self, tensors: dict[str, Tensor], folder: Path) -> None:
        import torch.distributed.checkpoint as dcp

        group = self._groups[0] if len(self._groups) == 1 else None
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                dcp.save(tensors, checkpoint_id=folder, process_group=group, no_dist=not self._groups)
        except dcp.CheckpointException as error:
            raise OSError(f"Cannot write the shards in {folder}: {_cause(error)}") from None


def read(tensors: dict[str, Tensor], folder: Path) -> None:
    """Fill this rank's part of each tensor, however the ranks that wrote it had split it."""
    import torch.distributed.checkpoint as dcp

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load(tensors, checkpoint_id=folder, no_dist=True)
    except (dcp.CheckpointException, Exception) as error:
        raise ValueError(
            f"The shards in {folder} are missing or damaged ({_cause(error)}). Load another copy, from a "
            "folder that every rank can read."
        ) from None


def _cause(error: Any) -> str:
    failures = getattr(error, "failures", None)
    return repr(next(iter(failures.values()))[0] if failures else error)


def blank(shape: Sequence[int], dtype: torch.dtype, like: object) -> Tensor:
    """Room for a saved tensor: only this rank's part, if `like` is sharded and has its shape."""
    if isinstance(like, DTensor) and like.shape == tuple(shape):
        return torch.empty_like(like, dtype=dtype)
    return torch.empty(tuple(shape), dtype=dtype, device="cpu")


def placed(value: Any, like: object) -> Any:
    """`value`, which every rank holds whole, split as `like` is along the dimensions that they share."""
    whole = isinstance(value, Tensor) and not isinstance(value, DTensor)
    if not (whole and isinstance(like, DTensor) and value.ndim == like.ndim):
        return value
    dims = [getattr(placement, "dim", None) for placement in like.placements]
    placements = [
        placement if dim is not None and value.shape[dim] == like.shape[dim] else Replicate()
        for dim, placement in zip(dims, like.placements, strict=True)
    ]
    return distribute_tensor(value, like.device_mesh, placements, src_data_rank=None)

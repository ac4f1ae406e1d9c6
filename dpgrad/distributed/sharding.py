"""The usual FSDP2 layout, in one call."""

from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

_M = TypeVar("_M", bound=nn.Module)


def shard(model: _M, *, mesh: DeviceMesh | None = None, **options: Any) -> _M:
    """Apply `fully_shard` to each block of a model and then to the rest, in place, and return the model.

    A block is a member of an outermost `nn.ModuleList` or `nn.Sequential`. Each weight is split along its
    largest dimension that FSDP2 can split, so an `[8, ...]` expert tensor spreads over more than 8 ranks.
    Build the optimizer afterwards. See docs/distributed.md.

    Args:
        model: The model.
        mesh: By default, all ranks.
        **options: Passed to `fully_shard`, such as `mp_policy` or your own `shard_placement_fn`.
    """
    if not dist.is_initialized():
        raise RuntimeError(
            "shard needs a process group. Start the script with torchrun, and call "
            "torch.distributed.init_process_group first."
        )
    if mesh is None:
        # Unlike `get_backend`, this also knows what a bare `init_process_group()` chose.
        device = "cuda" if "nccl" in dist.get_backend_config() else next(model.parameters()).device.type
        mesh = init_device_mesh("cpu" if device == "meta" else device, (dist.get_world_size(),))
    ranks = mesh.size(mesh.ndim - 1)
    options.setdefault("shard_placement_fn", lambda parameter: _largest_dimension(parameter, ranks))
    owners: dict[int, int] = {}
    for _, parameter in model.named_parameters(remove_duplicate=False):
        owners[id(parameter)] = owners.get(id(parameter), 0) + 1
    for block in _blocks(model):
        inside = [id(parameter) for _, parameter in block.named_parameters(remove_duplicate=False)]
        # A weight tied to one outside the block must stay in the unit that holds both.
        if inside and all(owners[key] == inside.count(key) for key in inside):
            fully_shard(block, mesh=mesh, **options)
    fully_shard(model, mesh=mesh, **options)
    return model


def _blocks(module: nn.Module) -> list[nn.Module]:
    blocks = []
    for child in module.children():
        runnable = type(child).forward is not nn.Module.forward
        if isinstance(module, (nn.ModuleList, nn.Sequential)) and runnable:
            blocks.append(child)
        else:
            blocks += _blocks(child)
    return blocks


def _largest_dimension(parameter: nn.Parameter, ranks: int) -> Shard:
    """FSDP2 pads only dimension 0, so any other must divide evenly, also after tensor parallelism."""
    lengths = list(parameter.shape)
    if isinstance(parameter, DTensor) and isinstance(placement := parameter.placements[-1], Shard):
        parts = parameter.device_mesh.size()
        lengths[placement.dim] = 0 if lengths[placement.dim] % parts else lengths[placement.dim] // parts
    possible = [dim for dim, length in enumerate(lengths) if dim == 0 or length % ranks == 0]
    return Shard(max(possible, key=lengths.__getitem__, default=0))

"""The parallel layouts, applied to a small Llama as a user would apply them."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import dpgrad

_meshes = {}


def mesh(*shape, names=None):
    if (shape, names) not in _meshes:
        _meshes[shape, names] = init_device_mesh("cpu", shape, mesh_dim_names=names)
    return _meshes[shape, names]


def everyone():
    return mesh(dist.get_world_size())


def ddp(model):
    return torch.nn.parallel.DistributedDataParallel(model)


def by_block(model, on=None, **options):
    for block in model.model.layers:
        fully_shard(block, mesh=on or everyone(), **options)
    return fully_shard(model, mesh=on or everyone(), **options)


def by_layer(model):
    tied = model.lm_head.weight is model.model.embed_tokens.weight
    for module in list(model.modules()):
        outer = module in (model.lm_head, model.model.embed_tokens)
        if list(module.parameters(recurse=False)) and not (tied and outer):
            fully_shard(module, mesh=everyone())
    return fully_shard(model, mesh=everyone())


def nested(model):
    for block in model.model.layers:
        fully_shard(block.mlp, mesh=everyone())
        fully_shard(block.input_layernorm, mesh=everyone(), reshard_after_forward=False)
    return by_block(model)


def largest_dimension(model):
    return dpgrad.shard(model, mesh=everyone())


def hsdp(model):
    return dpgrad.shard(model, mesh=mesh(2, 2, names=("replicate", "shard")))


def tensor(model, on=None):
    tied = model.lm_head.weight is model.model.embed_tokens.weight
    plan = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate())
        if tied
        else ColwiseParallel(output_layouts=Replicate()),
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
    }
    for name in ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"):
        plan[f"model.layers.*.{name}"] = ColwiseParallel()
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        plan[f"model.layers.*.{name}"] = RowwiseParallel()
    parallelize_module(model, on or everyone(), plan)
    if tied:
        model.lm_head.weight = model.model.embed_tokens.weight
    return model


def sequence(model, on=None):
    """Tensor parallelism in which each norm works on its rank's part of the positions."""
    on = on or everyone()
    tensor(model, on)
    for name, norm in model.named_modules():
        if name.endswith("norm"):
            norm.register_forward_pre_hook(
                lambda _, args: torch.distributed.tensor.DTensor.from_local(
                    args[0], on, [Replicate()]
                ).redistribute(placements=[Shard(1)])
            )
            parallelize_module(norm, on, SequenceParallel())
            norm.register_forward_hook(lambda _, __, output: output.full_tensor())
    return model


def two_dimensional(model):
    grid = mesh(2, 2, names=("dp", "tp"))
    return dpgrad.shard(sequence(model, grid["tp"]), mesh=grid["dp"])


ON_TWO = {f.__name__: f for f in (ddp, by_block, by_layer, nested, largest_dimension, tensor, sequence)}
ON_FOUR = {f.__name__: f for f in (hsdp, two_dimensional)}
ALL = ON_TWO | ON_FOUR

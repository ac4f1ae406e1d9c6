"""Opacus's wrappers for data parallelism."""

import inspect
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from dpgrad.distributed import shard


class DifferentiallyPrivateDistributedDataParallel(DistributedDataParallel):
    """torch's DDP. Its forward pass does not communicate, so one rank can evaluate alone.

    Args:
        model: The model, before `make_private`.
    """

    def __init__(self, model: nn.Module) -> None:
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel.__init__).parameters
        options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
        super().__init__(model, **options)


def FSDP2Wrapper(
    model: nn.Module,
    *,
    mp_policy: MixedPrecisionPolicy | None = None,
    opacus_high_precision_layers: Sequence[type[nn.Module]] = (),
) -> nn.Module:
    """`shard`, under Opacus's name.

    Args:
        model: The model, which is sharded in place.
        mp_policy: FSDP2's mixed precision.
        opacus_high_precision_layers: Layers of these types compute in the default dtype all the same.
    """
    policy, precise = mp_policy or MixedPrecisionPolicy(), tuple(opacus_high_precision_layers)
    if not precise:
        return shard(model, mp_policy=policy)
    # Only a unit casts its inputs, so here each layer is a unit. Tied weights stay in the root.
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    for layer in list(_layers(model)):
        if all(uses[parameter] == 1 for parameter in layer.parameters()):
            full = MixedPrecisionPolicy(torch.get_default_dtype(), output_dtype=policy.param_dtype)
            fully_shard(layer, mp_policy=full if isinstance(layer, precise) else policy)
    fully_shard(model, mp_policy=policy)
    return model


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost submodules that have parameters of their own and a `forward`."""
    for child in module.children():
        if list(child.parameters(recurse=False)) and type(child).forward is not nn.Module.forward:
            yield child
        else:
            yield from _layers(child)

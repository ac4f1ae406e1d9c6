"""Counts the FLOPs of matrix products, convolutions and attention."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry, shape_wrapper

_aten = torch.ops.aten
_FORMULAS = flop_registry | {
    _aten.addmm_: shape_wrapper(lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]),
    _aten._scaled_dot_product_flash_attention_for_cpu: shape_wrapper(
        lambda q, k, *_, **__: 4 * q.numel() * k[2]
    ),
    _aten._scaled_dot_product_flash_attention_for_cpu_backward: shape_wrapper(
        lambda _, q, k, *__, **___: 10 * q.numel() * k[2]
    ),
}


class Flops(TorchDispatchMode):
    """Unlike FlopCounterMode, it keeps no activation alive, so memory can be measured under it."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(cls, DTensor) for cls in types):
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in _FORMULAS:
            self.flops += _FORMULAS[func.overloadpacket](*args, **(kwargs or {}), out_val=result)
        self.observe(func, args, result)
        return result

    def observe(self, func: Any, args: Any, result: Any) -> None:
        """For subclasses that count more."""

"""Counts the FLOPs of matrix products, convolutions and attention."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry, shape_wrapper

_aten = torch.ops.aten


def _product(first: Any, second: Any, *_: Any, **__: Any) -> int:
    return 2 * first.numel() * second[-1]


def _attention(products: int, query: int) -> Any:
    return shape_wrapper(lambda *shapes, **_: 2 * products * shapes[query].numel() * shapes[query + 1][2])


# Torch's own formulas reject `out_dtype`, and in 2.11 grouped-query attention.
_ATTENTIONS = ["flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention"]
_FORMULAS = flop_registry | {
    **dict.fromkeys([_aten.mm, _aten.bmm, _aten._grouped_mm], shape_wrapper(_product)),
    **dict.fromkeys([_aten.addmm, _aten.addmm_], shape_wrapper(lambda _, *rest, **__: _product(*rest))),
    **{getattr(_aten, f"_scaled_dot_product_{name}"): _attention(2, 0) for name in _ATTENTIONS},
    **{getattr(_aten, f"_scaled_dot_product_{name}_backward"): _attention(5, 1) for name in _ATTENTIONS},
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

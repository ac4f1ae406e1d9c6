"""A layer's tap inside a compiled graph, where a module's tables cannot change and backward runs no Python.

The input and the backprop leave the graph through a custom operator. Equal blocks share one graph, so the
operator finds its tap by the value of a tensor, and not by a constant.
"""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from dpgrad import torch_private
from dpgrad.distributed.tensor_parallel import localised

# Global, because an operator in a graph takes only tensors and numbers. No number serves twice.
_numbers = itertools.count()
_taps: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def number_for(tap: Any) -> Tensor:
    number = next(_numbers)
    _taps[number] = tap
    with torch_private.real_tensors():
        return torch.tensor(float(number), dtype=torch.float64, device="cpu", requires_grad=True)


def call(module: nn.Module, names: tuple[str, ...], number: Tensor, inputs: Tensor, split: Any) -> Tensor:
    """The module's forward on detached parameters, such that backward calls the tap's `receive_compiled`."""
    stand_in = _StandIn(module, {name: getattr(module, name).detach() for name in names})
    return _CompiledTap.apply(number, type(module).forward(stand_in, inputs), inputs.detach(), split)


class _StandIn:
    def __init__(self, module: nn.Module, parameters: dict[str, Tensor]) -> None:
        self._module, self._detached = module, parameters

    def __getattr__(self, name: str) -> Any:
        return self._detached[name] if name in self._detached else getattr(self._module, name)


@torch.library.custom_op("dpgrad::hand_over", mutates_args=())
def _hand_over(number: Tensor, inputs: Tensor, backprop: Tensor) -> Tensor:
    _taps[int(number)].receive_compiled(inputs, backprop)
    return torch.zeros_like(number)


_hand_over.register_fake(lambda number, inputs, backprop: torch.empty_like(number))


class _CompiledTap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, number: Tensor, output: Tensor, inputs: Tensor, split: Any) -> Tensor:
        ctx.save_for_backward(number, inputs)
        ctx.split = split
        return output.clone()

    @staticmethod
    def backward(ctx: Any, backprop: Tensor) -> tuple[Tensor | None, ...]:
        number, inputs = ctx.saved_tensors
        local = backprop
        if ctx.split is not None:
            inputs = localised(inputs, ctx.split[0])
            local = localised(backprop, ctx.split[1])
        return _hand_over(number, inputs, local), backprop, None, None

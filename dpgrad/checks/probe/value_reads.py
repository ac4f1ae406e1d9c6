"""Notices where a training step that is checked as a model takes a value of the batch out of torch.

The trial runs follow tensors, and a Python number has no trace. So a loss that is divided by one would pass
on a batch whose records happen to be alike.
"""

import sys
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dpgrad.checks import flow
from dpgrad.checks.flow.places import Place, here
from dpgrad.grad_sample.axes import name_of

_VALUES = {"item", "tolist", "numpy", "__array__", "__float__", "__int__", "__index__", "__bool__"}
_SIZES = {"__len__", "size", "numel", "shape"}
_VALIDATORS = ("torchmetrics.", "torch.distributions.")


class ValueReads(TorchFunctionMode):
    """`place` is the first reading in the step of `module`. Its trained layers are left to the probe."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._layers = {id(part) for part in module.modules() if part is not module and _trains(part)}
        self.place: Place | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        if self.place is None and (name in _VALUES or name in _SIZES) and isinstance(args[0], Tensor):
            trace = flow.trace_of(args[0])
            if trace and trace.scope.rows > 1 and (name in _VALUES or trace.ragged) and self._is_in_step():
                self.place = here(name)
        return func(*args, **(kwargs or {}))

    def _is_in_step(self) -> bool:
        frame: Any = sys._getframe(2)
        while _package(frame).startswith(("torch.overrides", "torch._tensor")):
            frame = frame.f_back
        if _package(frame).startswith("dpgrad."):
            return False
        while frame:
            if id(frame.f_locals.get("self")) in self._layers or _package(frame).startswith(_VALIDATORS):
                return False
            frame = frame.f_back
        return True


def _package(frame: Any) -> str:
    return frame.f_globals.get("__name__", "")


def _trains(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())

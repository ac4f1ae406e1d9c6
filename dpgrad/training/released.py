"""The gradients of the last update, for as long as the parameters hold them."""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from dpgrad import torch_private
from dpgrad.distributed.topology import local_part


class ReleasedGradients:
    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        self._known: dict[int, tuple[weakref.ref[Tensor], int]] = {}  # With their versions.

    @torch.compiler.disable
    def note(self) -> None:
        """Whatever the parameters hold now is still what was released, though hooks may have changed it."""
        gradients = enumerate([parameter.grad for parameter in self._parameters])
        self._known = {i: (weakref.ref(g), torch_private.version(g)) for i, g in gradients if g is not None}

    def drop(self) -> None:
        """Clear them, so that any gradient from now on is one that no rule saw."""
        for index, (reference, version) in self._known.items():
            parameter = self._parameters[index]
            if (gradient := reference()) is not None and parameter.grad is gradient:
                untouched = torch_private.version(gradient) == version
                if untouched or not local_part(gradient).any():
                    parameter.grad = None
        self._known = {}

    def clear(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

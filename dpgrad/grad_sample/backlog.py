"""On a GPU, built-in rules wait for the next layers' gradients, so that equal layers share their launches."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from dpgrad import torch_private
from dpgrad.precision import full_precision
from dpgrad.torch_private import version

MOST_VALUES = 1 << 28  # In the inputs and backprops that wait.


class Layer(Protocol):
    kind: Hashable  # Equal for layers whose rule can take them together.
    receiver: Any  # Applies the rule to this layer alone.

    def deliver_all(
        self, call: Any, layers: Sequence[Any], inputs: Sequence[Tensor], backprops: Sequence[Tensor]
    ) -> None:
        """The layers are of this one's kind, and their tensors have equal sizes, strides and types."""


class Backlog:
    """All of it comes from one device, and on a GPU from the stream on which the batch's forward began."""

    def __init__(self, like: Tensor) -> None:
        self._device, self.place = like.device, torch_private.stream_of(like)
        self._stream = None if self.place is None else torch.cuda.current_stream(like.device)
        self.clear()

    def clear(self) -> None:
        self._waiting: list[tuple[Any, Layer, Tensor, Tensor, int]] = []
        self._values = 0
        self.opened: tuple[int, int] | None = None  # For a call, by its id, and a backward pass.

    def open(self, call: Any) -> None:
        """What is added from now on is delivered before this backward pass ends."""
        backward = torch_private.backward_number()
        if self.opened is None or self.opened[1] != backward:
            torch_private.after_backward(self.catch_up)
        self.opened = id(call), backward

    def add(self, call: Any, layer: Layer, inputs: Tensor, backprop: Tensor) -> None:
        self._waiting.append((call, layer, inputs, backprop, version(inputs) + version(backprop)))
        self._values += inputs.numel() + backprop.numel()
        if self._values >= MOST_VALUES:
            self.catch_up()

    def catch_up(self) -> None:
        # Autograd makes the caller's stream wait only for parameters' gradients, and there are none.
        if self._stream is not None and (current := torch.cuda.current_stream(self._device)) != self._stream:
            current.wait_stream(self._stream)
        groups, waiting, self._waiting, self._values = defaultdict(list), self._waiting, [], 0
        for call, layer, x, g, versions in waiting:
            if version(x) + version(g) != versions:
                call.refuse_overwriting()
            aligned = not (x.storage_offset() % 16 or g.storage_offset() % 16)
            key = call, layer.kind, x.shape, g.shape, x.stride(), g.stride(), x.dtype, g.dtype, aligned
            groups[key].append((layer, x, g))
        with full_precision(self._device):
            for (call, *_), members in groups.items():
                members[0][0].deliver_all(call, *zip(*members, strict=True))

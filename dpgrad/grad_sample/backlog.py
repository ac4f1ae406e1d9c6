"""Gradients that have reached their layers, and wait for the rules to run on many of them in a row."""

from collections.abc import Callable

import torch
from torch import Tensor

from dpgrad import torch_private
from dpgrad.forms import full_precision

MOST_LAYERS, _MOST_VALUES = 36, 1 << 29


class Backlog:
    """All of it comes from one device, and on a GPU from the stream on which the batch's forward began."""

    def __init__(self, like: Tensor) -> None:
        self._device, self._place = like.device, torch_private.stream_of(like)
        self._stream = None if self._place is None else torch.cuda.current_stream(like.device)
        self.clear()

    def clear(self) -> None:
        self._rules: list[Callable[[], None]] = []
        self._values, self._backward = 0, -1

    def takes(self, backprop: Tensor) -> bool:
        return torch_private.stream_of(backprop) == self._place

    def add(self, rule: Callable[[], None], values: int) -> None:
        """`rule` is called before this backward pass ends. Until then it holds that many values."""
        if (backward := torch_private.backward_number()) != self._backward:
            self._backward = backward
            torch_private.after_backward(self.catch_up)
        self._rules.append(rule)
        self._values += values
        if len(self._rules) >= MOST_LAYERS or self._values >= _MOST_VALUES:
            self.catch_up()

    def catch_up(self) -> None:
        # Autograd makes the caller's stream wait only for parameters' gradients, and there are none.
        if self._stream is not None and (current := torch.cuda.current_stream(self._device)) != self._stream:
            current.wait_stream(self._stream)
        rules, self._rules, self._values = self._rules, [], 0
        with full_precision(self._device):
            for rule in rules:
                rule()

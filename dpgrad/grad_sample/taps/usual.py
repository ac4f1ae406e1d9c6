"""The tap for most calls of most models: a built-in rule, one input with its records in front, no checkpoint.

It does what `Tap._by_rule` does, in a fraction of the time. That matters on a GPU, which runs a layer in
about the time that Python needs to start it, and would wait for anything more. So backward is met by a hook
and not by an autograd function, and on a GPU the hook only takes note: rules run many in a row, which keeps
the interpreter's caches warm.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from dpgrad import torch_private
from dpgrad.grad_sample.call import Call, Receiver
from dpgrad.grad_sample.plan import Site

# Torch's own, unless someone has replaced it with what may compute something else.
_LINEAR = (
    nn.Linear.forward
    if getattr(nn.Linear.forward, "__globals__", None) is vars(nn.modules.linear)
    else object()
)


class Usual:
    def __init__(self, module: nn.Module, plain: Any, site: Site, receiver: Receiver) -> None:
        assert site.rule is not None
        self.module, self.plain, self.receiver, self.rule = module, plain, receiver, site.rule
        self.names = [name for _, name, _ in site.covered]
        self.indices = [index for _, _, index in site.covered]
        layout = site.layout
        self.in_front = (
            layout is not None and layout.inputs == layout.outputs == (0,) and not layout.time_first
        )
        table = torch_private.own_parameters(module)
        is_linear = getattr(plain, "__func__", None) is _LINEAR and "weight" in self.names and "bias" in table
        self.detached_forward = self._linear if is_linear else self._any
        self.accepted = -1  # The number of dimensions that the rule last accepted.

    @staticmethod
    def fits(module: nn.Module, site: Site) -> bool:
        built_in = site.only_rule and site.rule is not None and site.rule.compilable
        return built_in and site.split is None and all(owner is module for owner, _, _ in site.covered)

    def run(self, call: Call, inputs: Any) -> Tensor | None:
        """The module's output, or None if this call is not a usual one."""
        if type(inputs) is not Tensor or not (inputs.requires_grad and torch.is_grad_enabled()):
            return None
        shape = inputs.shape
        if len(shape) != self.accepted:
            if not self.rule.accepts(self.module, [inputs]):
                return None
            self.accepted = len(shape)
        if not (call.rows == 1 or (self.in_front and shape[0] == call.rows)):
            return None
        if not torch_private.is_plain_autograd():
            return None
        if call.verifying and call.running and call.rows > 1:
            for index in self.indices:
                call.touched[index].add((self.module, None))
        if self.rule.autocasts and inputs.dtype is torch.float32:
            inputs = autocast(inputs)
        output = self.detached_forward(inputs)
        node, base = torch_private.node_that_filled(output)
        if node is None or isinstance(node, BackwardCFunction):  # That one might write to the gradient.
            return call.tapped(lambda: output, [inputs], self.receiver)
        # The input is detached, or one that is later updated from the output would hold itself.
        node.register_hook(_Listener(call, self.receiver, inputs.detach(), output.shape if base else None))
        return output

    def _any(self, inputs: Tensor) -> Tensor:
        table = torch_private.own_parameters(self.module)
        parameters = table.copy()
        try:
            for name in self.names:
                table[name] = table[name].detach()
            return self.plain(inputs)
        finally:
            table.update(parameters)

    def _linear(self, inputs: Tensor) -> Tensor:
        table = torch_private.own_parameters(self.module)
        bias = table["bias"]
        return F.linear(inputs, table["weight"].detach(), bias.detach() if "bias" in self.names else bias)


def autocast(inputs: Tensor) -> Tensor:
    """The input as autocast would round it, so that the rule need not round it a second time."""
    if inputs.dtype != torch.float32 or not torch.amp.is_autocast_available(kind := inputs.device.type):
        return inputs
    return inputs.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else inputs


class _Listener:
    """Holds an input as autograd would: unchanged, and until the last backward pass."""

    __slots__ = "call", "inputs", "receiver", "shape", "version"

    def __init__(self, call: Call, receiver: Receiver, inputs: Tensor, shape: torch.Size | None) -> None:
        self.call, self.receiver, self.shape = call, receiver, shape
        self.inputs: Tensor | None = inputs
        self.version = torch_private.version(inputs)

    def __call__(self, _: Any, gradients: tuple[Tensor | None, ...]) -> None:
        call, inputs, backprop = self.call, self.inputs, gradients[0]
        if not torch_private.keeps_graph():
            self.inputs = None
        if not call.takes(backprop):
            return
        assert backprop is not None
        if inputs is None:
            raise RuntimeError("Trying to backward through the graph a second time; pass retain_graph=True.")
        if torch_private.version(inputs) != self.version:
            raise RuntimeError(
                "One of the variables needed for gradient computation has been modified by an inplace "
                f"operation: a layer's input of shape {list(inputs.shape)}. Change a copy."
            )
        call.deliver_soon(
            self.receiver, inputs, backprop if self.shape is None else backprop.reshape(self.shape)
        )

"""The tap for most calls of most models: a built-in rule, and one input with its records in front.

It does what `Tap._by_rule` does, in a fraction of the time. That matters on a GPU, which runs a layer in
about the time that Python needs to start it, and would wait for anything more. So backward is met by a hook
and not by an autograd function, and on a GPU the hook only takes note, in the batch's backlog.
"""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from dpgrad import torch_private
from dpgrad.forms import DenseForm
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
        self.is_linear = (
            getattr(plain, "__func__", None) is _LINEAR and "weight" in self.names and "bias" in table
        )
        self.has_bias = "bias" in self.names
        self.kind: Hashable = site.rule.together, *self.names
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
        if torch_private.is_transforming():
            return None
        if call.verifying and call.running and call.rows > 1:
            for index in self.indices:
                call.touched[index].add((self.module, None))
        if self.rule.autocasts and inputs.dtype is torch.float32 and torch_private.autocasts_anywhere():
            inputs = autocast(inputs)
        # The input is detached, or one that is later updated from the output would hold itself.
        kept, unpack = inputs.detach(), None
        if (hooks := torch_private.saving_hooks()) is not None:
            # It is saved first, as autograd's own layers do it, so that a checkpoint's recomputation can
            # stop before the product of its last layer.
            kept, unpack, call.recomputes = hooks[0](kept), hooks[1], True
        table = torch_private.own_parameters(self.module)
        if self.is_linear:
            bias = table["bias"]
            output = F.linear(inputs, table["weight"].detach(), bias.detach() if self.has_bias else bias)
        else:
            output = self._detached_forward(table, inputs)
        node, base = torch_private.node_that_filled(output)
        if node is None or isinstance(node, BackwardCFunction):  # That one might write to the gradient.
            return call.tapped(lambda: output, [inputs], self.receiver)
        version = 0 if unpack else torch_private.version(kept)
        node.register_hook(partial(self._hear, call, [kept, version], unpack, output.shape if base else None))
        return output

    def _detached_forward(self, table: dict[str, Any], inputs: Tensor) -> Tensor:
        parameters = table.copy()
        try:
            for name in self.names:
                table[name] = table[name].detach()
            return self.plain(inputs)
        finally:
            table.update(parameters)

    def _hear(
        self,
        call: Call,
        saved: list[Any],
        unpack: Any,
        shape: Any,
        _: Any,
        gradients: tuple[Tensor | None, ...],
    ) -> None:
        """The input is `saved` as by autograd: unchanged or else packed, and until the last backward pass."""
        (kept, version), backprop, backlog = saved, gradients[0], call.batch.backlog
        if not torch_private.keeps_graph():
            saved[:] = None, None
        # Once the backlog has taken a layer of this call in this pass, nothing need be asked of the others.
        known = backlog.opened == (id(call), torch_private.backward_number())
        if backprop is None or not (known or call.takes(backprop)):
            return
        if version is None:
            raise RuntimeError("Trying to backward through the graph a second time; pass retain_graph=True.")
        inputs = kept if unpack is None else unpack(kept)
        if unpack is None and torch_private.version(inputs) != version:
            raise RuntimeError(
                "One of the variables needed for gradient computation has been modified by an inplace "
                f"operation: a layer's input of shape {list(inputs.shape)}. Change a copy."
            )
        if shape is not None:
            backprop = backprop.reshape(shape)
        if (
            known
            and not call.plan.overwrites_gradients
            and torch_private.stream_of(backprop) == backlog.place
        ):
            backlog.add(call, self, inputs, backprop)
        else:
            call.deliver_soon(self, inputs, backprop)

    def deliver_all(
        self, call: Call, layers: Sequence["Usual"], inputs: Sequence[Tensor], backprops: Sequence[Tensor]
    ) -> None:
        together, forms = self.rule.together, None
        if together and call.batch.only_holds and len(backprops[0]) == call.rows and backprops[0].numel():
            forms = together([layer.module for layer in layers], self.names, inputs, backprops)
        if forms is None:
            for layer, own, backprop in zip(layers, inputs, backprops, strict=True):
                layer.receiver(call, [own], backprop)
            return
        for place, name in enumerate(self.names):
            indices, shared = (
                [layer.indices[place] for layer in layers],
                not isinstance(forms[name][0], DenseForm),
            )
            call.batch.hold_all(indices, forms[name], shared=shared)


def autocast(inputs: Tensor) -> Tensor:
    """The input as autocast would round it, so that the rule need not round it a second time."""
    if inputs.dtype != torch.float32 or not torch.amp.is_autocast_available(kind := inputs.device.type):
        return inputs
    return inputs.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else inputs

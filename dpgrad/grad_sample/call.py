"""One private forward pass, and the autograd nodes through which its backward pass hands over forms."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from dpgrad import torch_private
from dpgrad.forms import DenseForm, Form, full_precision
from dpgrad.grad_sample.batch import Batch
from dpgrad.grad_sample.plan import Plan, Structure

Receiver = Callable[["Call", list[Tensor], Tensor], None]


class Call:
    def __init__(self, structure: Structure, plan: Plan, batch: Batch, loss_reduction: str) -> None:
        self.structure, self.plan, self.batch, self.loss_reduction = structure, plan, batch, loss_reduction
        self.rows = batch.rows
        self.rows_in_view = batch.rows  # 1 inside a module that runs once per record.
        # Stands in for the parameters, so that backward reaches every tap.
        self.anchor = torch.zeros((), device="cpu", requires_grad=True)
        self.on_backward: Callable[[Call], None] = lambda call: None
        # Parameters for which the plan did not hold, with the module at fault, if known.
        self.failures: dict[int, nn.Module | None] = {}
        # The calls through which each parameter was used: their module, and their key in the plan.
        self.touched: dict[int, set[tuple[Any, Any]]] = defaultdict(set)
        self.verifying = False  # Only then is `touched` filled.
        self.running = True
        self.returned = False  # Whether it ended with an output that backward can start from.
        self.wanted = True  # False in a backward pass that asks for other gradients than the parameters'.

    def fail(self, indices: Iterable[int], module: nn.Module | None = None) -> None:
        for index in indices:
            self.failures.setdefault(index, module)
            if not self.running:  # Too late for another plan.
                self.batch.refuse(
                    f"`{self.structure.topology.names[index]}` was used outside the model, or in a way that "
                    "the first batch did not show, so its per-record gradient is unknown. Use it only "
                    "inside forward(), in the same way for every batch, or freeze it."
                )

    def add(self, index: int, form: Form) -> None:
        if self.rows:
            self.batch.add(index, form, only_use=self.plan.uses[index] == 1)

    def tapped(self, compute: Callable[[], Tensor], inputs: list[Tensor], receiver: Receiver) -> Tensor:
        """The result of `compute`, such that backward calls `receiver(call, inputs, backprop)`."""
        # The inputs are saved first, as autograd's own layers do it, so that a checkpoint's recomputation
        # can stop before the product of its last layer.
        keeper = _Keeper.apply(self.anchor, *(tensor.detach() for tensor in inputs))
        return _Tapped.apply(keeper, compute(), self, receiver)

    def listened_to(self, output: Tensor, inputs: Tensor, receiver: Receiver) -> Tensor:
        """As `tapped` for one input, at a fraction of its cost: a hook on the node that made `output`.

        The input does not go through autograd, so this is only for where nothing would recompute it.
        """
        node = torch_private.node_that_filled(output)
        if node is None:
            return self.tapped(lambda: output, [inputs], receiver)
        node.register_prehook(_Listener(self, inputs.detach(), tuple(output.shape), receiver))
        return output

    def deliver(self, receiver: Receiver, saved: Callable[[], list[Tensor]], backprop: Tensor | None) -> None:
        if torch.is_grad_enabled():
            self.batch.refuse(
                "A gradient was taken through the model with create_graph=True, and per-record gradients "
                "of gradients are not supported. Remove the gradient penalty from the loss."
            )
        elif backprop is not None and torch_private.accumulates():
            inputs = saved()
            self.on_backward(self)
            with full_precision(backprop.device):
                receiver(self, inputs, backprop)

    def copies(self, index: int, parameter: Tensor) -> Tensor:
        """`[B, *shape]`: one view of the parameter per record, whose gradient becomes a dense form."""
        views = parameter.detach().expand(max(self.rows, 1), *parameter.shape)
        return self.tapped(lambda: views, [], lambda call, _, sums: call.add(index, DenseForm(sums)))


class _Listener:
    """Holds an input as autograd would: unchanged, and until the last backward pass."""

    __slots__ = "call", "inputs", "receiver", "shape", "version"

    def __init__(self, call: Call, inputs: Tensor, shape: tuple[int, ...], receiver: Receiver) -> None:
        self.call, self.shape, self.receiver = call, shape, receiver
        self.inputs: Tensor | None = inputs
        self.version = torch_private.version(inputs)

    def __call__(self, gradients: tuple[Tensor | None, ...]) -> None:
        backprop = gradients[0]
        if backprop is not None and backprop.shape != self.shape:
            backprop = backprop.reshape(self.shape)
        self.call.deliver(self.receiver, self.saved, backprop)
        if not torch_private.keeps_graph():
            self.inputs = None

    def saved(self) -> list[Tensor]:
        if self.inputs is None:
            raise RuntimeError("Trying to backward through the graph a second time; pass retain_graph=True.")
        if torch_private.version(self.inputs) != self.version:
            raise RuntimeError(
                "One of the variables needed for gradient computation has been modified by an inplace "
                f"operation: a layer's input of shape {list(self.inputs.shape)}. Change a copy."
            )
        return [self.inputs]


class _Keeper(torch.autograd.Function):
    """Keeps tensors through autograd, so that activation checkpointing can drop and recompute them."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        return anchor.detach()

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


class _Tapped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, keeper: Tensor, output: Tensor, call: Call, receiver: Receiver) -> Tensor:
        ctx.keeper, ctx.call, ctx.receiver = keeper.grad_fn, call, receiver
        ctx.set_materialize_grads(False)
        return output.detach()  # No view in autograd's eyes, so in-place operations may follow.

    @staticmethod
    def backward(ctx: Any, backprop: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.call.deliver(ctx.receiver, lambda: list(ctx.keeper.saved_tensors), backprop)
        return None, backprop, None, None

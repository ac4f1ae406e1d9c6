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

# The most that waits for its rules.
_WAITING_LAYERS, _WAITING_VALUES = 36, 1 << 29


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
        self._waiting: list[tuple[Receiver, Tensor, Tensor, int]] = []
        self._waiting_values = 0
        self._stream = torch_private.stream_of(structure.topology.parameters[0])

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

    def takes(self, backprop: Tensor | None) -> bool:
        """Whether a gradient that has reached a tap is to become the records' forms."""
        if torch.is_grad_enabled():
            self.batch.refuse(
                "A gradient was taken through the model with create_graph=True, and per-record gradients "
                "of gradients are not supported. Remove the gradient penalty from the loss."
            )
            return False
        return backprop is not None and torch_private.accumulates()

    def deliver(self, receiver: Receiver, inputs: list[Tensor], backprop: Tensor) -> None:
        self.on_backward(self)
        with full_precision(backprop.device):
            receiver(self, inputs, backprop)

    def deliver_soon(self, receiver: Receiver, inputs: Tensor, backprop: Tensor) -> None:
        """`deliver`, which on the GPU stream of the forward pass may wait for a few more layers."""
        waits = backprop.is_cuda and self.plan.rules_wait and self.batch.receiver is None
        if not waits or torch_private.stream_of(backprop) != self._stream:
            self.deliver(receiver, [inputs], backprop)
            return
        if not self._waiting:
            self.on_backward(self)
            torch_private.after_backward(self.catch_up)
        self._waiting.append((receiver, inputs, backprop, _versions(inputs, backprop)))
        self._waiting_values += inputs.numel() + backprop.numel()
        if len(self._waiting) >= _WAITING_LAYERS or self._waiting_values >= _WAITING_VALUES:
            self.catch_up()

    def catch_up(self) -> None:
        waiting, self._waiting, self._waiting_values = self._waiting, [], 0
        with full_precision(self.structure.topology.device):
            for receiver, inputs, backprop, versions in waiting:
                if _versions(inputs, backprop) != versions:
                    self.plan.rules_wait = False
                    self.batch.refuse(
                        "A layer's input or gradient was changed in place during backward, unlike in the "
                        "batch on which the model was checked. Change a copy."
                    )
                receiver(self, [inputs], backprop)

    def copies(self, index: int, parameter: Tensor) -> Tensor:
        """`[B, *shape]`: one view of the parameter per record, whose gradient becomes a dense form."""
        views = parameter.detach().expand(max(self.rows, 1), *parameter.shape)
        return self.tapped(lambda: views, [], lambda call, _, sums: call.add(index, DenseForm(sums)))


def _versions(inputs: Tensor, backprop: Tensor) -> int:
    return torch_private.version(inputs) + torch_private.version(backprop)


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
        if ctx.call.takes(backprop):
            ctx.call.deliver(ctx.receiver, list(ctx.keeper.saved_tensors), backprop)
        return None, backprop, None, None

"""One private forward pass, and the autograd nodes through which its backward pass hands over forms."""

import contextlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dpgrad import torch_private
from dpgrad.forms import DenseForm, Form, full_precision, wide
from dpgrad.forms.products import lengths
from dpgrad.grad_sample.axes import CallAxes
from dpgrad.grad_sample.backlog import MOST_VALUES, Layer
from dpgrad.grad_sample.batch import Batch
from dpgrad.grad_sample.plan import Plan, Structure

Receiver = Callable[["Call", list[Tensor], Tensor], None]
# Runs an operation for each record: with these axes, and these leaves in the place of its own.
Runner = Callable[[CallAxes, list[Any]], Any]


class Call:
    """`on_backward` is told of each gradient that reaches a tap. Without it, this is a trial run."""

    def __init__(
        self,
        structure: Structure,
        plan: Plan,
        batch: Batch,
        loss_reduction: str,
        on_backward: Callable[["Call"], None] | None,
    ) -> None:
        self.structure, self.plan, self.batch, self.loss_reduction = structure, plan, batch, loss_reduction
        self.rows = batch.rows
        self.is_judged = False  # Whether its loss will get a verdict.
        self.metered = False  # Whether each record's share of that loss is wanted.
        # Each row's record, by its place in the batch's scope.
        self.order: Sequence[int] = range(batch.rows) if batch.grouping is None else batch.grouping.records
        # Unless records have unequal numbers of rows, a mean over the rows is one over the records.
        self.is_even = batch.grouping is None or batch.grouping.is_even
        # Otherwise: the model's losses that were taken per record, with their versions.
        self.record_means: list[tuple[Tensor, int]] = []
        self.rows_in_view = batch.rows  # 1 inside a module that runs once per record.
        # Stands in for the parameters, so that backward reaches every tap.
        self.anchor = torch.zeros((), device="cpu", requires_grad=True)
        self.on_backward = on_backward or (lambda call: None)
        # Parameters for which the plan did not hold, with the module at fault, if known.
        self.failures: dict[int, nn.Module | None] = {}
        # The calls through which each parameter was used: their module, and their key in the plan.
        self.touched: dict[int, set[tuple[Any, Any]]] = defaultdict(set)
        self.written_out: set[int] = set()  # The parameters whose `copies` got a gradient.
        self.wrote_to_shared = False  # Whether the model changed a cast of a parameter in place.
        self.verifying = on_backward is None  # Only then is `touched` filled.
        self.running = True
        self.returned = False  # Whether it ended with an output that backward can start from.
        self.wanted = True  # False in a backward pass that asks for other gradients than the parameters'.
        self.recomputes = False  # Whether backward may call its modules again.
        self._repeating = False
        self._watched: deque[tuple[Tensor, list[float]]] = deque()
        self._watched_values = 0

    def order_to_mark(self) -> Sequence[int] | None:
        """Each row's record, if a pool over the rows that are in view is to be marked."""
        return self.order if self.metered and self.running and self.rows_in_view == self.rows else None

    def fail(self, indices: Iterable[int], module: nn.Module | None = None) -> None:
        for index in indices:
            self.failures.setdefault(index, module)
            if not self.running:  # Too late for another plan.
                self.batch.refuse(
                    f"`{self.structure.topology.names[index]}` was used outside the model, or in a way that "
                    "the first batch did not show, so its per-record gradient is unknown. Use it only "
                    "inside forward(), in the same way for every batch, or freeze it."
                )

    def outside_model(
        self, name: str, func: Any, arguments: Any, copies: dict[int, Tensor], run: Runner
    ) -> list[Any] | None:
        """An operation on copies that the model has returned. None if it is not split by record."""
        return None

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
        return backprop is not None and self.accumulates()

    def accumulates(self) -> bool:
        """Whether the running backward pass is for the parameters."""
        return self._repeating or torch_private.accumulates()

    @contextlib.contextmanager
    def repeated(self) -> Iterator[None]:
        """Meanwhile a backward pass is for the parameters even if it goes to chosen nodes only."""
        self._repeating = True
        try:
            yield
        finally:
            self._repeating = False

    def deliver(self, receiver: Receiver, inputs: list[Tensor], backprop: Tensor) -> None:
        self.on_backward(self)
        with full_precision(backprop.device):
            receiver(self, inputs, backprop)

    def deliver_soon(self, layer: Layer, inputs: Tensor, backprop: Tensor) -> None:
        """`deliver`, which on a GPU may wait for a few more layers."""
        on_gpu, backlog, overwrites = backprop.is_cuda, self.batch.backlog, self.plan.overwrites_gradients
        if on_gpu and self.verifying:
            self._watch(backprop)
        elif overwrites:
            backprop = backprop.clone()
        waits = on_gpu and self.batch.receiver is None and torch_private.stream_of(backprop) == backlog.place
        if self.verifying or not waits:
            self.deliver(layer.receiver, [inputs], backprop)
            return
        self.on_backward(self)
        backlog.open(self)
        backlog.add(self, layer, inputs, backprop)

    def refuse_overwriting(self) -> None:
        self.plan.overwrites_gradients = True
        self.batch.refuse(
            "A layer's input or gradient was changed in place during backward, unlike in the batch on which "
            "the model was checked. Change a copy."
        )

    def _watch(self, backprop: Tensor) -> None:
        """Find out whether backward writes to a backprop in the time for which it could wait."""
        if not self._watched:
            torch_private.after_backward(lambda: self._compare(-1))
        self._watched.append((backprop, _fingerprint(backprop)))
        self._watched_values += backprop.numel()
        self._compare(MOST_VALUES + backprop.numel())

    def _compare(self, kept: int) -> None:
        while self._watched and self._watched_values > kept:
            backprop, before = self._watched.popleft()
            self._watched_values -= backprop.numel()
            self.plan.overwrites_gradients |= _fingerprint(backprop) != before

    def copies(self, index: int, values: Tensor, order: Sequence[int] | None = None) -> Tensor:
        """`[B, *shape]`: one view of a parameter per record, whose gradient becomes a dense form.

        The `values` may be the parameter's in another shape, whose dimensions have to be put in this `order`.
        """

        def receive(call: Call, _: list[Tensor], sums: Tensor) -> None:
            if order is not None:
                shape = call.structure.topology.places[index].shape
                sums = sums.permute(0, *(dim + 1 for dim in order)).reshape(len(sums), *shape)
            call.written_out.add(index)
            call.add(index, DenseForm(sums))

        views = values.detach().expand(max(self.rows, 1), *values.shape)
        return self.tapped(lambda: views, [], receive)


def _fingerprint(tensor: Tensor) -> list[float]:
    """It goes by the values, because a fused operation's writes do not count as changes in place."""
    finite = tensor.nan_to_num(0.0, 0.0, 0.0)
    return (
        torch.stack([finite.sum(dtype=wide(tensor.dtype)), lengths(finite.flatten())]).nan_to_num().tolist()
    )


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

"""Follows a model's forward and backward passes, and collects each batch's forms."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dpgrad import torch_private
from dpgrad.distributed import Topology, tensor_parallel
from dpgrad.distributed.topology import local_part
from dpgrad.errors import PrivacyError
from dpgrad.grad_sample import inputs, trees
from dpgrad.grad_sample.batch import Batch
from dpgrad.grad_sample.call import Call
from dpgrad.grad_sample.plan import Structure
from dpgrad.grad_sample.plans import Plans
from dpgrad.grad_sample.shared import Shared, scalars_expanded
from dpgrad.grad_sample.taps import Taps
from dpgrad.grad_sample.tickets import Ticket, Tickets
from dpgrad.grad_sample.validator import ModuleValidator

# By the parameter's id, which holds while its tracker does. A weak reference to it would stop `model.to`.
_trackers: "weakref.WeakValueDictionary[int, Tracker]" = weakref.WeakValueDictionary()


def tracker_of(parameter: Tensor) -> "Tracker | None":
    return _trackers.get(id(parameter))


class Tracker:
    def __init__(self, model: nn.Module, *, batch_first: bool, loss_reduction: str, dense: bool) -> None:
        ModuleValidator.validate(model, strict=True)
        self.topology = Topology(model)
        for earlier in {tracker_of(parameter) for parameter in self.topology.parameters}:
            if earlier is not None:
                earlier.detach()
        self.structure = Structure(self.topology)
        self.root, self.loss_reduction, self.dense = self.topology.root, loss_reduction, dense
        self.inputs = inputs.Inputs(self.root, 0 if batch_first else 1)
        self.taps = Taps()
        self.plans = Plans(self.structure, self.taps, self.inputs, loss_reduction)
        self.tickets: Tickets | None = None
        self.same_records = False  # Whether forward passes before one backward are known to share records.
        self.largest_batch: int | None = None  # The most rows that the loader can be expected to yield.
        # The optimizer's clipped sum: told of each call as it starts, and given its output.
        self.consumer: Any = None
        self.latest: Batch | None = None  # The last batch that backward reached.
        self.reached: list[Batch] = []  # Those that the optimizer has yet to take.
        self.released: dict[int, tuple[weakref.ref[Tensor], int]] = {}  # The gradients of the last step.
        self._open: Batch | None = None
        self._finishing = False
        self._hooks: list[Any] = []
        self.attach()

    def attach(self) -> None:
        _trackers.update((id(parameter), self) for parameter in self.topology.parameters)
        self._hooks = [
            self.root.register_forward_pre_hook(_Hook(self._before), with_kwargs=True, prepend=True),
            self.root.register_forward_hook(_Hook(self._after), with_kwargs=True, always_call=True),
        ]
        if self.topology.tensor is not None:
            self._hooks += tensor_parallel.await_embeddings(self.root)
        self.taps.install(self.root)  # Now, because a module looks `forward` up before its hooks run.
        self.topology.silence_wrapper()
        for parameter in self.topology.parameters:  # From earlier training; the escape guard would object.
            parameter.grad = None

    def detach(self) -> None:
        """Leave the model as it was before."""
        for hook in self._hooks:
            hook.remove()
        self._hooks = []
        self.taps.clear()
        self.discard()
        for parameter in self.topology.parameters:
            _trackers.pop(id(parameter), None)
            vars(parameter).pop("grad_sample", None)
        self.topology.silence_wrapper(False)

    @property
    def attached(self) -> bool:
        return bool(self._hooks)

    def trainable(self) -> list[int]:
        return [index for index, parameter in enumerate(self.topology.parameters) if parameter.requires_grad]

    def _before(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        if self.plans.probing or (self.taps.call is not None and torch_private.in_backward()):
            return
        self.taps.activate(None)
        self._finishing = False
        if not torch.is_grad_enabled() or not (indices := self.trainable()):
            return
        rows = self.inputs.rows((args, kwargs))
        plan = self.plans.get((args, kwargs), rows, indices, always_one_row=self.largest_batch == rows == 1)
        self._drop_released()
        batch = self._batch(trees.tensors((args, kwargs)), rows, indices)
        call = Call(self.structure, plan, batch, self.loss_reduction)
        call.on_backward = self._on_backward
        if self.consumer is not None:
            self.consumer.starting(call)
        self.taps.activate(call)

    def _after(self, _: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        call = self.taps.call
        if self.plans.probing or call is None or not call.running:
            return None
        call.running = False
        self.taps.activate(None)
        if output is None:  # The forward pass raised.
            return None
        if call.failures:
            return self._retried(call, args, kwargs)
        call.batch.calls += 1
        output = scalars_expanded(output)
        for tensor in trees.tensors(output):
            if not isinstance(tensor, Shared) and tensor.grad_fn is not None:
                tensor.register_hook(lambda _: self._at_output(call))
                call.returned = True
        return output if self.consumer is None else self.consumer.gated(call, (args, kwargs), output)

    def _retried(self, call: Call, args: Any, kwargs: Any) -> Any:
        """The batch took a path that the plan does not know: plan again from this batch, and repeat it."""
        if self.plans.unplanned or self.topology.in_lockstep:
            raise PrivacyError(
                f"`{self.topology.names[next(iter(call.failures))]}` is used differently in this batch than "
                "in the one on which the model was checked, so its per-record gradient is unknown. Use it in "
                "the same way for every batch, or freeze it."
            )
        self.plans.unplanned = call.failures
        try:
            return self.root(*args, **kwargs)
        finally:
            self.plans.unplanned = {}

    def _batch(self, tensors: list[Tensor], rows: int, indices: list[int]) -> Batch:
        """A second forward pass on the same records adds to the first one's gradients."""
        found = None if self.tickets is None else self.tickets.match(tensors, rows)
        batch = self._open
        if batch is not None and (batch.rows, batch.indices) == (rows, indices) and not batch.stepped:
            if self.tickets is not None:
                if found is batch.ticket or (isinstance(found, str) and self.tickets.exhausted):
                    return batch
            elif (self.consumer is None or self.same_records) and not batch.reached:
                return batch
        batch = Batch(self.topology, indices, rows, max(rows, 1) if self.loss_reduction == "mean" else 1)
        if isinstance(found, str):
            batch.unmatched = found
            return batch
        if isinstance(found, Ticket) and self.tickets is not None:
            self.tickets.use(found)
        batch.ticket, self._open = found, batch
        return batch

    def _drop_released(self) -> None:
        """Clear the last step's gradients, so that any gradient from now on is one that no rule saw."""
        for index, (reference, version) in self.released.items():
            parameter = self.topology.parameters[index]
            if (gradient := reference()) is not None and parameter.grad is gradient:
                untouched = torch_private.version(gradient) == version
                if untouched or not local_part(gradient).any():
                    parameter.grad = None
        self.released = {}

    def _at_output(self, call: Call) -> None:
        call.wanted = torch_private.accumulates()
        self.taps.activate(call)
        self._finish_later()
        if call.wanted:
            self._on_backward(call)

    def _on_backward(self, call: Call) -> None:
        batch = call.batch
        if not call.returned:
            batch.refuse(
                "The loss comes from tensors that the model did not return, so their independence could not "
                "be checked. Return them: by themselves, or in tuples, lists, dicts or dataclasses."
            )
        if not batch.reached:
            batch.reached, self.latest = True, batch
            self.reached = [*self.reached, batch] if self.consumer is not None else [batch]
        self._finish_later()

    def _finish_later(self) -> None:
        if not self._finishing:
            self._finishing = True
            torch_private.after_backward(self._finish)

    def _finish(self) -> None:
        self._finishing = False
        self.taps.activate(None)
        batch = self.latest
        if batch is None or not batch.reached or batch.stepped:
            return
        batch.backlog.catch_up()
        if self.consumer is None:
            self.refuse_faults(batch)
        batch.measure_groups()
        if self.dense:
            if self.topology.tensor is not None:
                batch.measures()
            for index in batch.indices:
                values = batch.dense(index)
                values[batch.real :] = 0
                vars(self.topology.parameters[index])["grad_sample"] = values

    def refuse_faults(self, batch: Batch) -> None:
        """The escape guard: taps give parameters no gradient, so one that has any was used past them."""
        if batch.rows == 0:  # No plan can be made from no records, so autograd may have left zeros.
            for parameter in self.topology.parameters:
                parameter.grad = None
        for name, parameter in zip(self.topology.names, self.topology.parameters, strict=True):
            if parameter.grad is not None and (self.consumer is not None or local_part(parameter.grad).any()):
                raise PrivacyError(
                    f"`{name}` received a gradient that belongs to no record: it is used outside the model's "
                    "forward(), such as in a penalty in the loss, or its .grad was set by hand or left over. "
                    "Move the use into the model, use the optimizer's weight_decay for a penalty, and call "
                    "optimizer.zero_grad() before each batch."
                )
        if reason := batch.refusal or batch.unmatched:
            raise PrivacyError(reason)

    def discard(self) -> None:
        """Forget the gradients that no step has taken, as `zero_grad` should."""
        for batch in self.reached:
            if batch.summed and self.consumer is not None:
                self.consumer.reset()
            batch.clear()
        self.reached, self._finishing = [], False  # A backward pass that raised has dropped its callbacks.
        if self.dense:
            for parameter in self.topology.parameters:
                vars(parameter)["grad_sample"] = None


class _Hook:
    """A hook that stays out of compiled graphs, and does nothing in a copy or a pickle of the model."""

    def __init__(self, method: Callable[..., Any] | None = None) -> None:
        self._method = method

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()

    @torch.compiler.disable
    def __call__(self, *arguments: Any) -> Any:
        return None if self._method is None else self._method(*arguments)

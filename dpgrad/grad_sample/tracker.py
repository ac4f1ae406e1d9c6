"""Follows a model's forward and backward passes, and collects each batch's forms."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dpgrad import torch_private
from dpgrad.distributed import Topology, tensor_parallel, unsupported
from dpgrad.distributed.topology import local_part
from dpgrad.errors import PrivacyError
from dpgrad.grad_sample import inputs, trees
from dpgrad.grad_sample.batch import Batch
from dpgrad.grad_sample.call import Call
from dpgrad.grad_sample.plan import Plan, Structure
from dpgrad.grad_sample.probe import Probe
from dpgrad.grad_sample.shared import Shared, scalars_expanded
from dpgrad.grad_sample.tap import Taps
from dpgrad.grad_sample.tickets import Ticket, Tickets
from dpgrad.grad_sample.validator import ModuleValidator
from dpgrad.layers.registry import BY_USERS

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
        self.plans: dict[Any, Plan] = {}
        self.tickets: Tickets | None = None
        self.same_records = False  # Whether forward passes before one backward are known to share records.
        self.largest_batch: int | None = None  # The most rows that the loader can be expected to yield.
        # The optimizer's clipped sum: told of each call as it starts, and given its output.
        self.consumer: Any = None
        self.latest: Batch | None = None  # The last batch that backward reached.
        self.reached: list[Batch] = []  # Those that the optimizer has yet to take.
        self.released: dict[int, tuple[weakref.ref[Tensor], int]] = {}  # The gradients of the last step.
        self._open: Batch | None = None
        self._probing = self._finishing = False
        self._unplanned: dict[int, nn.Module | None] = {}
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

    def methods(self) -> list[tuple[str, str, str]]:
        """The name, class and method of each layer with trainable parameters, under the latest plan."""
        return list(self.plans.values())[-1].describe(self.structure)

    def _before(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        if self._probing or (self.taps.call is not None and torch_private.in_backward()):
            return
        self.taps.activate(None)
        self._finishing = False
        if not torch.is_grad_enabled() or not (indices := self.trainable()):
            return
        rows = self.inputs.rows((args, kwargs))
        plan = self._plan((args, kwargs), rows, indices)
        self._drop_released()
        call = Call(
            self.structure,
            plan,
            self._batch(trees.tensors((args, kwargs)), rows, indices),
            self.loss_reduction,
        )
        call.on_backward = self._on_backward
        if self.consumer is not None:
            self.consumer.starting(call)
        self.taps.activate(call)

    def _after(self, _: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        call = self.taps.call
        if self._probing or call is None or not call.running:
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
        return output if self.consumer is None else self.consumer.gated(call, (args, kwargs), output)

    def _retried(self, call: Call, args: Any, kwargs: Any) -> Any:
        """The batch took a path that the plan does not know: plan again from this batch, and repeat it."""
        if self._unplanned or self.topology.in_lockstep:
            raise PrivacyError(
                f"`{self.topology.names[next(iter(call.failures))]}` is used differently in this batch than "
                "in the one on which the model was checked, so its per-record gradient is unknown. Use it in "
                "the same way for every batch, or freeze it."
            )
        self._unplanned = call.failures
        try:
            return self.root(*args, **kwargs)
        finally:
            self._unplanned = {}

    def _plan(self, arguments: Any, rows: int, indices: list[int]) -> Plan:
        modules = list(self.root.modules())
        self._refuse_changes(modules)
        device = self.topology.device.type
        key = (
            inputs.signature(arguments),
            tuple(indices),
            tuple(module.training for module in modules),
            tuple(
                getattr(module, "gradient_checkpointing", None) for module in self.structure.checkpointable
            ),
            torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device),
            tuple(map(id, BY_USERS.values())),
        )
        plan = self.plans.get(key)
        if plan is not None and not self._unplanned and (plan.for_many or self.largest_batch == rows == 1):
            return plan
        if self.topology.in_lockstep:  # Every rank probes the same records, and so reaches the same plan.
            most, _ = self.topology.best(rows, None)
            if plan is None or most > 1:
                on_host = trees.with_tensors(lambda tensor: tensor.detach().cpu(), arguments)
                _, on_host = self.topology.best(rows, on_host)
                homes = iter(trees.tensors(arguments))
                arguments, rows = (
                    trees.with_tensors(lambda tensor: _like(tensor, next(homes)), on_host),
                    int(most),
                )
        if rows == 0:
            return plan or Plan(indices)
        if plan is None or rows > 1 or self._unplanned:
            ModuleValidator.validate(self.root, strict=True)
            unsupported.refuse_callers(self.topology.wrapper)
            self._probing = True
            try:
                probe = Probe(self.structure, self.taps, indices, self.loss_reduction)
                plan = self.plans[key] = probe.plan(self.inputs, arguments, rows, self._unplanned)
            finally:
                self._probing = False
        return plan

    def _refuse_changes(self, modules: list[nn.Module]) -> None:
        same = modules == list(self.structure.names) and all(
            self.topology.places[index].unit is not None
            or torch_private.own_parameters(module).get(name) is self.topology.parameters[index]
            for slots in self.structure.own.values()
            for module, name, index in slots
        )
        if not same:
            raise PrivacyError(
                "The model's modules or parameters were replaced after it was made private. Add adapters, "
                "resize embeddings and apply `fully_shard` first, and make the model private last."
            )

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
            if parameter.grad is not None and parameter.grad is reference():
                untouched = torch_private.version(parameter.grad) == version
                if untouched or not local_part(parameter.grad).any():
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
        if self.consumer is None:
            self.refuse_faults(batch)
        if self.dense:
            if self.topology.tensor is not None:
                batch.measures()
            for index in batch.indices:
                values = batch.dense(index)
                values[batch.real :] = 0
                self.topology.parameters[index].grad_sample = values  # type: ignore[attr-defined]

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
        self.reached = []
        if self.dense:
            for parameter in self.topology.parameters:
                parameter.grad_sample = None  # type: ignore[attr-defined]


def _like(tensor: Tensor, home: Tensor) -> Tensor:
    return tensor.to(home.device).requires_grad_(home.requires_grad)


class _Hook:
    """A hook that stays out of compiled graphs, and does nothing in a copy or a pickle of the model."""

    def __init__(self, method: Callable[..., Any] | None = None) -> None:
        self._method = method

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()

    @torch.compiler.disable
    def __call__(self, *arguments: Any) -> Any:
        return None if self._method is None else self._method(*arguments)

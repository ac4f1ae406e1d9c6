"""Keeps one plan for each kind of call of a model, and has a new one made when none fits."""

from typing import Any

import torch
from torch import Tensor, nn

from dpgrad import torch_private, trees
from dpgrad.distributed import unsupported
from dpgrad.errors import PrivacyError
from dpgrad.grad_sample import inputs
from dpgrad.grad_sample.plan import Plan, Structure
from dpgrad.grad_sample.probe.probe import Probe
from dpgrad.grad_sample.taps.installed import Taps
from dpgrad.grad_sample.validator import ModuleValidator
from dpgrad.layers.registry import BY_USERS

_MOST_PLANS = 32


class PlanCache:
    def __init__(self, structure: Structure, taps: Taps, reader: inputs.Inputs, loss_reduction: str) -> None:
        self.structure, self.taps, self.reader, self.loss_reduction = structure, taps, reader, loss_reduction
        self.topology = structure.topology
        self.newest: Plan | None = None
        self.probing = False
        self.unplanned: dict[int, nn.Module | None] = {}  # Where the plan has just failed on this batch.
        self._by_kind: dict[Any, Plan] = {}
        # Each step looks for changes before its first operation, so a GPU waits for that.
        self._children = [torch_private.own_modules(module).copy() for module in structure.names]
        self._slots = [
            (module, name, self.topology.parameters[index])
            for slots in structure.own.values()
            for module, name, index in slots
            if self.topology.places[index].unit is None
        ]

    def methods(self) -> list[tuple[str, str, str]]:
        """The name, class and method of each layer with trainable parameters, under the newest plan."""
        return [] if self.newest is None else self.newest.describe(self.structure)

    def forget(self) -> None:
        """The model computes something else than when its plans were proved."""
        self._by_kind.clear()

    def get(self, arguments: Any, rows: int, indices: list[int], *, always_one_row: bool) -> Plan:
        kind = self._kind(arguments, indices)
        known = self._by_kind.get(kind)
        if known is not None and not self.unplanned and (known.for_many or always_one_row):
            return known
        if self.topology.in_lockstep:  # Every rank probes the same records, and so reaches the same plan.
            most = int(self.topology.highest(rows, None)[0])
            if known is None or most > 1:
                arguments, rows = self._of_fullest_rank(arguments, rows), most
        if rows == 0 or (known is not None and rows == 1 and not self.unplanned):
            return known or Plan(indices)
        ModuleValidator.validate(self.structure.root, strict=True)
        unsupported.refuse_callers(self.topology.wrapper)
        self.probing = True
        try:
            probe = Probe(self.structure, self.taps, indices, self.loss_reduction)
            plan = probe.plan(self.reader, arguments, rows, self.unplanned)
        finally:
            self.probing = False
        if known is not None and known.for_many:
            plan.keep_branches_of(known)
        self.newest = self._by_kind[kind] = plan
        if len(self._by_kind) > _MOST_PLANS:
            del self._by_kind[next(iter(self._by_kind))]
        return plan

    def _kind(self, arguments: Any, indices: list[int]) -> tuple[Any, ...]:
        structure, device = self.structure, self.topology.device.type
        self._refuse_changes()
        return (
            inputs.signature(arguments),
            tuple(indices),
            device == "cuda",
            tuple([module.training for module in structure.names]),
            tuple(module.gradient_checkpointing for module in structure.checkpointable),
            torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device),
            tuple(rule.forms for rule in BY_USERS.values()),
        )

    def _of_fullest_rank(self, arguments: Any, rows: int) -> Any:
        _, theirs = self.topology.highest(rows, trees.with_tensors(lambda t: t.detach().cpu(), arguments))
        ours = iter(trees.tensors(arguments))

        def placed(tensor: Tensor) -> Tensor:
            own = next(ours)
            return tensor.to(own.device).requires_grad_(own.requires_grad)

        return trees.with_tensors(placed, theirs)

    def _refuse_changes(self) -> None:
        modules = self.structure.names
        same = list(map(torch_private.own_modules, modules)) == self._children
        same = same or list(self.structure.root.modules()) == list(modules)
        same = same and all(torch_private.own_parameters(m).get(name) is p for m, name, p in self._slots)
        if not same:
            raise PrivacyError(
                "The model's modules or parameters were replaced after it was made private. Add adapters, "
                "resize embeddings and apply `fully_shard` first, and make the model private last."
            )

"""Keeps one plan for each kind of call of a model, has one made when none fits, and repeats the checks."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dpgrad import trees
from dpgrad.distributed import unsupported
from dpgrad.distributed.topology import local_part
from dpgrad.errors import PrivacyError
from dpgrad.flow.trace import storage_of
from dpgrad.grad_sample import inputs, lengths
from dpgrad.grad_sample.lengths import Trimmed
from dpgrad.grad_sample.plan import Plan, Structure
from dpgrad.grad_sample.probe import padding as padding_trial
from dpgrad.grad_sample.probe.probe import Probe
from dpgrad.grad_sample.probe.trials import Trials
from dpgrad.grad_sample.taps.installed import Taps
from dpgrad.grad_sample.validator import ModuleValidator
from dpgrad.layers.registry import BY_USERS
from dpgrad.mechanism.sampling import Padding

_MOST_PLANS = 32
# For a front end to show before the first step, which would otherwise seem to hang.
CHECKING = "Checking that the model and its loss keep the records apart, so the first step takes longer."


class Occasion(NamedTuple):
    """What a tracker's owner knows about a forward pass."""

    step: int = 1
    always_one_row: bool = False
    paddings: tuple[Padding, ...] = ()
    padded_in_loop: bool = (
        False  # The loader has not seen these tensors, so their mask must show the padding.
    )
    mismatch: str | None = None  # Why the rows are not the loader's records.


class PlanCache:
    def __init__(self, structure: Structure, taps: Taps, reader: inputs.Inputs, loss_reduction: str) -> None:
        self.structure, self.taps, self.reader, self.loss_reduction = structure, taps, reader, loss_reduction
        self.topology = structure.topology
        self.newest: Plan | None = None
        self.probing = False
        self.unplanned: dict[int, nn.Module | None] = {}  # Where the plan has just failed on this batch.
        self._by_kind: dict[Any, Plan] = {}

    def methods(self) -> list[tuple[str, str, str]]:
        """The name, class and method of each layer with trainable parameters, under the newest plan."""
        return [] if self.newest is None else self.newest.describe(self.structure)

    def forget(self) -> None:
        """The model computes something else than when its plans were proved."""
        self._by_kind.clear()

    def get(self, arguments: Any, rows: int, indices: list[int], now: Occasion) -> tuple[Plan, list[Trimmed]]:
        """The plan, and what a trial without this batch's padding has shown, if one was due."""
        kind = self._kind(arguments, indices)
        plan = self._by_kind.get(kind)
        proved = plan is not None and not self.unplanned and (plan.for_many or now.always_one_row)
        due = not proved or (plan is not None and now.step >= 2 * plan.checked_at and self._has_values())
        lockstep, paddings, own = self.topology.in_lockstep, now.paddings, True
        if now.padded_in_loop and due:
            paddings = tuple(lengths.by_mask(arguments)[:1])
        if due and lockstep:  # Every rank probes the same records, and so reaches the same plan.
            arguments, rows, paddings, own = self._of_fullest_rank(arguments, rows, paddings)
        if rows == 0 or (plan is not None and rows == 1 and not self.unplanned and not now.always_one_row):
            return plan or Plan(indices), []
        if due:
            with self._trials(indices, now) as trials:
                probe = Probe(trials, self.reader, arguments, rows, always_one_row=now.always_one_row)
                if plan is not None and proved:
                    trials.repeats, trials.mean_losses = now.step.bit_length(), plan.mean_losses()
                    plan.outputs |= probe.examined().outputs.planned()
                else:
                    plan = self._kept(kind, probe.plan(indices, self.unplanned))
            plan.checked_at, plan.widest = now.step, {}
        assert plan is not None
        wider = {place: one for place, one in enumerate(paddings) if one.width > plan.widest.get(place, 0)}
        if not wider or (lockstep and not due):
            return plan, []
        with self._trials(indices, now) as trials, trials.every_module_tapped():
            trimmed = padding_trial.tried(trials, self.reader, arguments, rows, list(wider.values()))
        plan.widest |= {place: one.width for place, one in wider.items()}
        return plan, trimmed if own else []

    @contextlib.contextmanager
    def _trials(self, indices: list[int], now: Occasion) -> Iterator[Trials]:
        ModuleValidator.validate(self.structure.root, strict=True)
        unsupported.refuse_callers(self.topology.wrapper)
        trials, self.probing = Trials(self.structure, self.taps, indices, self.loss_reduction, 0), True
        try:
            with trials.set_up():
                yield trials
        except PrivacyError as error:
            if now.mismatch is None and type(error) is PrivacyError:
                raise
            # What the probe made of rows that are not the records would mislead.
            raise PrivacyError(now.mismatch or str(error)) from None
        finally:
            self.probing = False

    def _has_values(self) -> bool:
        """Not so in a simulation, on the meta device or on fake tensors."""
        return storage_of(local_part(self.topology.parameters[0].data)).device.type != "meta"

    def _kept(self, kind: Any, plan: Plan) -> Plan:
        if (known := self._by_kind.get(kind)) is not None and known.for_many:
            plan = plan.with_branches_of(known)
        self.newest = self._by_kind[kind] = plan
        if len(self._by_kind) > _MOST_PLANS:
            del self._by_kind[next(iter(self._by_kind))]
        return plan

    def _kind(self, arguments: Any, indices: list[int]) -> tuple[Any, ...]:
        structure, device = self.structure, self.topology.device.type
        if structure.with_other_children() is not None or structure.replaced_slots():
            raise PrivacyError(
                "The model's modules or parameters were replaced after it was made private. Add adapters, "
                "resize embeddings and apply `fully_shard` first, and make the model private last."
            )
        return (
            inputs.signature(arguments),
            tuple(indices),
            device == "cuda",
            tuple([module.training for module in structure.names]),
            tuple(module.gradient_checkpointing for module in structure.checkpointable),
            torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device),
            tuple(rule.forms for rule in BY_USERS.values()),
        )

    def _of_fullest_rank(
        self, arguments: Any, rows: int, paddings: tuple[Padding, ...]
    ) -> tuple[Any, int, tuple[Padding, ...], bool]:
        """Its arguments, rows and padding, and whether they are this rank's."""
        mine = trees.with_tensors(lambda t: t.detach().cpu(), arguments), rows, paddings, self.topology.rank
        _, (theirs, rows, paddings, rank) = self.topology.highest(rows, mine)
        ours = iter(trees.tensors(arguments))

        def placed(tensor: Tensor) -> Tensor:
            own = next(ours)
            return tensor.to(own.device).requires_grad_(own.requires_grad)

        return trees.with_tensors(placed, theirs), rows, paddings, rank == self.topology.rank

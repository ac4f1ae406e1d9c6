"""Keeps one plan for each kind of call of a model, has one made when none fits, and repeats the checks."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dpgrad import trees
from dpgrad.checks import lengths
from dpgrad.checks.flow.trace import storage_of
from dpgrad.checks.lengths import Trimmed
from dpgrad.checks.probe import padding as padding_trial
from dpgrad.checks.probe.attributes import Attributes
from dpgrad.checks.probe.independence import Unsound
from dpgrad.checks.probe.probe import Probe
from dpgrad.checks.probe.trials import Trials
from dpgrad.distributed import unsupported
from dpgrad.distributed.topology import local_part
from dpgrad.errors import PrivacyError
from dpgrad.grad_sample import inputs
from dpgrad.grad_sample.plan import Plan, Structure
from dpgrad.grad_sample.taps.tap import Taps
from dpgrad.grad_sample.validator import ModuleValidator
from dpgrad.layers.registry import BY_USERS
from dpgrad.mechanism.sampling import Padding

_MOST_PLANS, _MOST_STATES = 32, 3
# For a front end to show before the first step, which would otherwise seem to hang.
CHECKING = "Checking that the model and its loss keep the records apart, so the first step takes longer."


class ForwardPass(NamedTuple):
    """What a tracker and its owner know about a forward pass."""

    entry: nn.Module  # The model, or the part of it that is called.
    reader: inputs.Inputs
    step: int = 1
    always_one_row: bool = False
    paddings: tuple[Padding, ...] = ()
    padded_inputs: bool = False  # Whether the arguments' traces show any of that padding.
    by_mask: bool = False  # The loop has made these rows, so their mask shows the padding best.
    mismatch: str | None = None  # Why the rows are not the loader's records.
    call: int = 0  # Its number among the microbatch's forward passes, each of which may take other inputs.
    one_unit: bool = False  # Whatever rows it has are one unit's, and count as one.
    on_any_rank: Callable[[bool], bool] = bool  # Of those that have to run the checks together.
    # The error for a reason, which may hold for `earlier` steps too.
    refusal: Callable[..., PrivacyError] = lambda reason, earlier: PrivacyError(reason)


class _Sample(NamedTuple):
    """The microbatch on which the checks run, and the rank whose it is."""

    reader: inputs.Inputs
    arguments: Any
    rows: int
    paddings: tuple[Padding, ...]
    padded_inputs: bool
    rank: int


class PlanCache:
    def __init__(self, structure: Structure, taps: Taps, loss_reduction: str) -> None:
        self.structure, self.taps, self.loss_reduction = structure, taps, loss_reduction
        self.topology = structure.topology
        self.newest: Plan | None = None
        self.probing = False
        self.unplanned: dict[int, nn.Module | None] = {}  # Where the plan has just failed on this batch.
        self._plans: dict[nn.Module, dict[Any, Plan]] = defaultdict(dict)  # By entry, and kind of call.
        # How often a recognised layer's settings have changed. One that keeps changing takes a fallback.
        self._changes = Counter[nn.Module]()
        self.attributes: Attributes | None = None  # As they are in the latest forward pass.
        self._just_checked = False

    def generators(self) -> list[Any]:
        """Those that the model may draw from, other than torch's."""
        self.attributes = self.attributes or Attributes(self.structure.names)
        return self.attributes.generators

    def look_at_attributes(self) -> Attributes:
        """Where no plan is asked for."""
        if self.attributes is None or not self.attributes.hold:
            self.attributes = Attributes(self.structure.names)
        return self.attributes

    def methods(self) -> list[tuple[str, str, str]]:
        """The name, class and method of each layer with trainable parameters, under the newest plan."""
        return [] if self.newest is None else self.newest.describe(self.structure)

    def forget(self) -> None:
        """The model computes something else than when its plans were proved."""
        self._plans.clear()

    def get(
        self, arguments: Any, rows: int, indices: list[int], now: ForwardPass
    ) -> tuple[Plan, list[Trimmed]]:
        """The plan, and what a trial without this batch's padding has shown, if one was due."""
        kind, lockstep = self._kind(arguments, indices), self.topology.in_lockstep
        plan = self._plans[now.entry].get(kind)
        if plan is not None and (layers := plan.with_other_settings()):
            self._changes.update(layers)
            self.forget()
            plan = None
        # One row can neither show mixing nor hold padding, so it is tried only if it has to be.
        must_try_one = plan is None or bool(self.unplanned) or now.always_one_row
        proved = plan if plan and not self.unplanned and (plan.for_many or now.always_one_row) else None
        changed = now.on_any_rank(proved is not None and not self._is_as_checked(proved, arguments, rows))
        scheduled = proved is not None and now.step >= 2 * proved.checked_at
        due = proved is None or ((changed or scheduled) and self._has_values())
        self._just_checked = False
        untried = due or bool(proved and proved.checked_at == now.step and now.call not in proved.widest)
        if now.by_mask and (untried or now.paddings):
            now = now._replace(paddings=tuple(lengths.by_mask(arguments)[:1]) or now.paddings)
        sample = _Sample(now.reader, arguments, rows, now.paddings, now.padded_inputs, self.topology.rank)
        if untried and lockstep:  # Every rank probes the same records, and so reaches the same plan.
            sample = self._of_fullest_rank(sample)
        if sample.rows == 0 or (sample.rows == 1 and not must_try_one):
            return plan or Plan(indices), []
        if due:
            with self._blaming(now, earlier_steps=scheduled and not changed):
                plan = self._checked(kind, proved, sample, indices, now)
            self.attributes, self._just_checked = Attributes(self.structure.names), True
            plan.states = [(self.attributes, inputs.numbers(arguments, rows)), *plan.states][:_MOST_STATES]
        assert plan is not None
        trimmed = self._without_padding(plan, sample, now) if untried or not lockstep else []
        return plan, trimmed if sample.rank == self.topology.rank else []

    def _is_as_checked(self, plan: Plan, arguments: Any, rows: int) -> bool:
        numbers = inputs.numbers(arguments, rows)
        known = next((state for state, given in plan.states if given == numbers and state.hold), None)
        self.attributes = known or self.attributes
        return known is not None

    def after_forward(self, plan: Plan, arguments: Any, rows: int, nodes: int, now: ForwardPass) -> None:
        """The pass made so many autograd `nodes`. A new number of them shows that it took another path."""
        is_new = nodes not in plan.node_counts and not self._just_checked and plan.for_many and rows > 1
        if now.on_any_rank(is_new) and self._has_values():
            sample = _Sample(now.reader, arguments, rows, (), False, self.topology.rank)
            sample = self._of_fullest_rank(sample) if self.topology.in_lockstep else sample
            with self._blaming(now, earlier_steps=False), self._trials(plan.indices, now) as trials:
                trials.repeats, trials.mean_losses = now.step.bit_length(), plan.mean_losses()
                Probe(trials, *sample[:3], always_one_row=False).examined()
        if rows > 1:
            plan.node_counts.add(nodes)

    @contextlib.contextmanager
    def _blaming(self, now: ForwardPass, *, earlier_steps: bool) -> Iterator[None]:
        """If nothing showed when the model began to mix records, it may have done so in earlier steps."""
        try:
            yield
        except Unsound as error:
            raise now.refusal(str(error), earlier=earlier_steps) from None

    def _checked(
        self, kind: Any, plan: Plan | None, sample: _Sample, indices: list[int], now: ForwardPass
    ) -> Plan:
        """A new plan, or this one after a repeat of the checks."""
        with self._trials(indices, now) as trials:
            probe = Probe(trials, *sample[:3], always_one_row=now.always_one_row)
            if plan is not None and (lost := plan.without_rule(trials.rules)):
                self._changes.update(lost)
                self.forget()
                plan = None
            if plan is None:
                plan = self._kept(self._plans[now.entry], kind, probe.plan(indices, self.unplanned))
            else:
                trials.repeats, trials.mean_losses = now.step.bit_length(), plan.mean_losses()
                plan.outputs |= probe.examined().outputs.planned()
        plan.checked_at, plan.widest = now.step, {}
        return plan

    def _without_padding(self, plan: Plan, sample: _Sample, now: ForwardPass) -> list[Trimmed]:
        """Try the padding, if the batch is wider than any since the last check."""
        widths = {place: padding.width for place, padding in enumerate(sample.paddings)}
        widest = plan.widest.setdefault(now.call, {})
        wider = {place: width for place, width in widths.items() if width > widest.get(place, 0)}
        if not wider:
            return []
        with (
            self._blaming(now, earlier_steps=False),
            self._trials(plan.indices, now) as trials,
            trials.every_module_tapped(),
        ):
            trimmed = padding_trial.tried(trials, *sample[:4], seen=sample.padded_inputs)
        widest |= wider
        return trimmed

    @contextlib.contextmanager
    def _trials(self, indices: list[int], now: ForwardPass) -> Iterator[Trials]:
        ModuleValidator.validate(self.structure.root, strict=True)
        unsupported.refuse_callers(self.topology.wrapper)
        unruly = {module for module, changes in self._changes.items() if changes > 1}
        structure = self.structure.entered_at(now.entry)
        trials, self.probing = Trials(structure, self.taps, indices, self.loss_reduction, unruly), True
        try:
            with trials.set_up():
                yield trials
        except PrivacyError:
            if now.mismatch is None:
                raise
            # What the probe made of rows that are not the records would mislead.
            raise PrivacyError(now.mismatch) from None
        finally:
            self.probing = False

    def _has_values(self) -> bool:
        """Not so in a simulation, on the meta device or on fake tensors."""
        return storage_of(local_part(self.topology.parameters[0].data)).device.type != "meta"

    def _kept(self, by_kind: dict[Any, Plan], kind: Any, plan: Plan) -> Plan:
        if (known := by_kind.get(kind)) is not None and known.for_many:
            plan = plan.with_branches_of(known)
        self.newest = by_kind[kind] = plan
        if len(by_kind) > _MOST_PLANS:
            del by_kind[next(iter(by_kind))]
        return plan

    def _kind(self, arguments: Any, indices: list[int]) -> tuple[Any, ...]:
        structure, device = self.structure, self.topology.device.type
        structure.refuse_changes()
        return (
            inputs.signature(arguments),
            tuple(indices),
            device == "cuda",
            tuple([module.training for module in structure.callable]),
            tuple(module.gradient_checkpointing for module in structure.checkpointable),
            torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device),
            tuple(rule.forms for rule in BY_USERS.values()),
        )

    def _of_fullest_rank(self, own: _Sample) -> _Sample:
        on_host = trees.with_tensors(lambda tensor: tensor.detach().cpu(), own.arguments)
        _, theirs = self.topology.highest(own.rows, own._replace(arguments=on_host))
        ours = iter(trees.tensors(own.arguments))

        def placed(tensor: Tensor) -> Tensor:
            like = next(ours)
            return tensor.to(like.device).requires_grad_(like.requires_grad)

        return theirs._replace(arguments=trees.with_tensors(placed, theirs.arguments))

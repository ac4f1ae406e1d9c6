"""Chooses each parameter's cheapest exact method: its layer's rule, or a copy or a call per record."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from dpgrad.checks.probe.survey import Survey
from dpgrad.errors import PrivacyError
from dpgrad.grad_sample import mean_losses
from dpgrad.grad_sample.axes import CallAxes, Kind
from dpgrad.grad_sample.mean_losses import RECORDS_FIRST
from dpgrad.grad_sample.plan import Plan, Site, Slot, Structure
from dpgrad.layers import Rule


class MethodChoice:
    """Starts from the fastest plan. Verification then sends single parameters to slower methods."""

    def __init__(
        self,
        structure: Structure,
        survey: Survey,
        indices: list[int],
        mean_losses: dict[nn.Module, list[str | None]],
    ) -> None:
        self.structure, self.survey, self.indices, self.mean_losses = structure, survey, indices, mean_losses
        self.many = len(survey.recordings) > 1
        self.trainable = set(indices)
        self.shares_casts = True
        self.looped: set[nn.Module] = set()
        self.time_first: set[tuple[Any, Any]] = set()
        self.ruled: dict[nn.Module, tuple[Rule, list[Slot], dict[Any, CallAxes]]] = {}
        lost: list[tuple[int, nn.Module]] = []
        for module, rule in survey.first.rules.items():
            layouts = {
                key: self._for_rule(module, value) for key, value in survey.layouts["rule"][module].items()
            }
            own = [slot for slot in structure.own[module] if slot[2] in self.trainable]
            if any(Kind.IRREGULAR in layout.inputs + layout.outputs for layout in layouts.values()):
                lost += [(index, module) for _, _, index in own]
            elif module not in survey.first.rejected and all(
                not self.many or _suits(rule, layout) for layout in layouts.values()
            ):
                self.ruled[module] = rule, self._covered(module, own) if rule.by_user else own, layouts
        covered = {module: {slot[2] for slot in slots} for module, (_, slots, _) in self.ruled.items()}
        self.copied = self.trainable - set().union(*covered.values())
        for recording in survey.recordings:
            for index in self.trainable & recording.users.keys():
                if not all(
                    any(index in covered.get(m, ()) for m in stack) for stack in recording.users[index]
                ):
                    self.copied.add(index)
        for module in structure.names:
            if isinstance(module, nn.RNNBase) and self.many:  # A loop is all that its one operation allows.
                lost += [
                    (i, module)
                    for _, _, i in structure.own[module]
                    if i in self.trainable and self._can_loop(module)
                ]
        self.loop_over(lost, again=False)

    def _for_rule(self, module: nn.Module, layout: CallAxes) -> CallAxes:
        if isinstance(module, nn.EmbeddingBag) and layout.outputs == (0,) and len(layout.inputs) > 1:
            return layout._replace(inputs=(Kind.FIXED,) * len(layout.inputs))  # The rule reads the offsets.
        return layout

    def _covered(self, module: nn.Module, own: list[Slot]) -> list[Slot]:
        verified = self.survey.first.verified.get(module, [])
        if isinstance(verified, PrivacyError):
            raise verified
        return list(
            dict.fromkeys(own + [slot for slot in self.structure.slots(module) if slot[2] in verified])
        )

    def _can_loop(self, module: nn.Module) -> bool:
        topology, layouts = self.structure.topology, self.survey.layouts["module"][module].values()
        if any(member in topology.units for member in module.modules() if member is not module):
            return False
        if any(topology.places[slot[2]].on_tensor_mesh for slot in self.structure.slots(module)):
            return False
        barred = {Kind.IRREGULAR} if module is self.structure.entry else {Kind.IRREGULAR, Kind.OPAQUE}
        return bool(layouts) and all(
            (not self.many or layout._replace(outputs=()).has_records)
            and not barred.intersection(layout.inputs + layout.outputs)
            and (Kind.PACKED in layout.inputs or Kind.PACKED not in layout.outputs)
            for layout in layouts
        )

    def flip(self, touched: set[tuple[Any, Any]], plan: Plan) -> bool:
        """Read these calls' flattened rows as `[T*B]`, if that is yet to be tried."""
        flat = set()
        for module, key in touched:
            site = plan.sites.get(module)
            layout = plan.operations.get(key) if site is None else site.layout or site.layouts.get(key)
            if layout is not None and layout.flat and not layout.time_first:
                flat.add((module, key))
        self.time_first |= flat
        return bool(flat)

    def loop_over(self, failures: Sequence[tuple[int, nn.Module | None]], *, again: bool = True) -> None:
        """Run the nearest module around each failure once per record; a larger one, if it did already."""
        earlier = set(self.looped) if again else set()
        for index, module in failures:
            lineage = self.structure.lineage(module or self.structure.owners(index)[0])
            start = max((place + 1 for place, member in enumerate(lineage) if member in earlier), default=0)
            chosen = next((member for member in lineage[start:] if self._can_loop(member)), None)
            if chosen is None:
                raise PrivacyError(
                    f"The gradient of `{self.structure.topology.names[index]}` cannot be split by record. "
                    "In trial runs, neither a rule nor a copy for each record kept the records' gradients "
                    "apart, and no module around it could run record by record and do so. That happens where "
                    "it is used through a reference kept outside its module, or where its rows are picked or "
                    "sorted in a module that holds another FSDP2 unit, a reentrant checkpoint or tensor "
                    "parallelism. Read it from its module in forward(), shard and checkpoint whole blocks, "
                    "or freeze it."
                )
            self.looped.add(chosen)

    def plan(self) -> Plan:
        structure, plan = (
            self.structure,
            Plan(self.indices, for_many=self.many, shares_casts=self.shares_casts),
        )
        inside = {member for module in self.looped for member in module.modules() if member is not module}
        looped = self.looped - inside

        def site_of(module: nn.Module) -> Site:
            return plan.sites.setdefault(module, Site())

        for module in looped:
            site_of(module).per_record = [
                slot for slot in structure.slots(module) if slot[2] in self.trainable
            ]
            self._set_layouts(site_of(module), module, self.survey.layouts["module"][module])
        for module, (rule, covered, layouts) in self.ruled.items():
            if covered and module not in inside and module not in looped:
                site = site_of(module)
                site.rule, site.covered, site.split = rule, covered, self.survey.first.splits.get(module)
                self._set_layouts(site, module, layouts)
        for index in sorted(self.copied):
            self._copy(index, looped, inside, plan)
        for module in mean_losses.outermost_models(structure.entry):
            site_of(module).has_loss = True
        for module in self.survey.first.mean_losses:
            site_of(module).mean_losses = self.mean_losses.get(module, [RECORDS_FIRST])
            calls = self.survey.layouts["module"][module].values()
            firsts = {None if layout.flat else layout.inputs[0] for layout in calls}
            site_of(module).rows_dim = (
                dim if len(firsts) == 1 and isinstance(dim := firsts.pop(), int) else None
            )
        plan.reached = set().union(*(recording.reached for recording in self.survey.recordings))
        for module in (
            self.survey.first.boundaries.union(structure.topology.units) - inside - {structure.entry}
        ):
            if self.many and self.survey.returns_unbatched(module):
                site_of(module).expands = True
        plan.operations = {
            key: layout._replace(time_first=(None, key) in self.time_first)
            for key, layout in self.survey.layouts["operation"][None].items()
        }
        draws = self.survey.layouts["draw"][None].items() if self.many else ()
        plan.shared_draws = {site for site, layout in draws if set(layout.outputs) == {Kind.FIXED}}
        if structure.entry is not structure.root:  # The others' taps stay idle meanwhile.
            near = plan.reached.union(structure.entry.modules())
            plan.sites = {module: site for module, site in plan.sites.items() if module in near}
        return plan

    def _copy(self, index: int, looped: set[nn.Module], inside: set[nn.Module], plan: Plan) -> None:
        stacks = [stack for recording in self.survey.recordings for stack in recording.users.get(index, ())]
        owners = self.structure.owners(index)
        if all(looped.intersection(stack) for stack in stacks) and (looped | inside).issuperset(owners):
            return
        if self.structure.topology.places[index].on_tensor_mesh:
            raise PrivacyError(
                f"`{self.structure.topology.names[index]}` is split by tensor parallelism, but no rule "
                "covers the way it is used. Leave it out of the tensor-parallel plan, or freeze it."
            )
        for owner in owners:
            slots = [slot for slot in self.structure.own[owner] if slot[2] == index]
            for module in self.structure.lineage(owner):
                if module not in inside and type(module).forward is not nn.Module.forward:
                    site = plan.sites.setdefault(module, Site())
                    site.copied.extend(slots)
                    site.recomputes = module in self.survey.first.checkpointing

    def _set_layouts(self, site: Site, module: nn.Module, layouts: dict[Any, CallAxes]) -> None:
        if len(set(layouts.values())) == 1 and len({key[1] for key in layouts}) == 1:
            layout = next(iter(layouts.values()))
            if not layout.flat or len(layouts) == 1:
                site.layout = layout._replace(time_first=(module, None) in self.time_first)
                return
        site.layouts = {
            key: value._replace(time_first=(module, key) in self.time_first) for key, value in layouts.items()
        }


def _suits(rule: Rule, layout: CallAxes) -> bool:
    """Whether the rule can be given this call with its records in front."""
    dims = {role for role in layout.inputs + layout.outputs if isinstance(role, int)}
    if not dims:  # The input is repeated for each record.
        return rule.compilable
    return len(dims) == 1 and layout.outputs[0] in dims and (dims == {0} or rule.any_axis)

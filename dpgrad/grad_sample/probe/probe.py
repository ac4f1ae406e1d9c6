"""Trial runs on a few records of the first batch: they make the plan, and prove it before it is used."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from dpgrad import trees
from dpgrad.distributed.topology import local_part
from dpgrad.errors import PrivacyError
from dpgrad.grad_sample.axes import Kind
from dpgrad.grad_sample.inputs import Inputs, Picker
from dpgrad.grad_sample.plan import Plan, Structure
from dpgrad.grad_sample.probe import independence
from dpgrad.grad_sample.probe.methods import MethodChoice
from dpgrad.grad_sample.probe.recording import Recording
from dpgrad.grad_sample.probe.repeatable import restoring
from dpgrad.grad_sample.probe.survey import Survey
from dpgrad.grad_sample.probe.verification import Verifier
from dpgrad.grad_sample.taps.installed import Taps
from dpgrad.layers import rule_for

# Parameters of up to this many values in all are copied, so that a forward that changes them is undone.
_COPIED_VALUES = 1 << 22


class Probe:
    def __init__(self, structure: Structure, taps: Taps, indices: list[int], reduction: str) -> None:
        self.structure, self.taps, self.indices, self.reduction = structure, taps, indices, reduction
        self.topology, self.root = structure.topology, structure.root
        trainable = set(indices)
        self.rules = {
            module: rule
            for module in structure.names
            if any(slot[2] in trainable for slot in structure.slots(module))
            and (rule := rule_for(module)) is not None
        }

    def plan(self, inputs: Inputs, arguments: Any, rows: int, unplanned: dict[int, nn.Module | None]) -> Plan:
        """A verified plan for such arguments. `unplanned` is where an earlier plan failed on them."""
        pair = [0, rows - 1]
        others = [(rows - 1) * quarter // 4 or 1 for quarter in (1, 2, 3)]
        if unplanned and rows > 5:  # Any record may be the one that took the new path.
            others = list(range(1, rows - 1))
        batches = [pair + others, pair, others] if rows > 1 else [[0]]
        with torch.compiler.set_stance("force_eager"), self._gradients_set_aside():
            with self._every_module_tapped():
                with self._weights_watched() as settled:
                    pick, recordings = self._recordings(inputs, arguments, rows, batches, settled)
                survey = Survey(recordings)
                outputs = independence.Outputs(survey)
                if rows > 1:
                    self._refuse_dependence(outputs, pick, batches)
            outputs.keep_only_pair()
            choice = MethodChoice(self.structure, survey, self.indices)
            unseen = [(i, module) for i, module in unplanned.items() if not survey.layouts["module"][module]]
            choice.loop_over(unseen, again=False)
            plan = Verifier(self.taps, outputs, pick, pair[:rows], self.reduction).settled(choice)
        plan.rows, plan.saved_bytes = rows, survey.first.saved_bytes / survey.first.rows
        plan.half_precision = survey.first.half_precision
        return plan

    @contextlib.contextmanager
    def _gradients_set_aside(self) -> Iterator[None]:
        kept = [parameter.grad for parameter in self.topology.parameters]
        for parameter in self.topology.parameters:
            parameter.grad = None
        try:
            yield
        finally:
            self.taps.activate(None)
            for parameter, gradient in zip(self.topology.parameters, kept, strict=True):
                parameter.grad = gradient

    @contextlib.contextmanager
    def _every_module_tapped(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for module in self.structure.names.keys() - self.taps.installed.keys():
                self.taps.install(module)
                stack.callback(self.taps.remove, module)
            yield

    @contextlib.contextmanager
    def _weights_watched(self) -> Iterator[Callable[[], None]]:
        """Refuse a forward pass that keeps changing weights. A constraint that settles at once is fine."""

        def weights() -> list[Tensor]:
            return [local_part(parameter.detach()) for parameter in self.topology.parameters]

        small = sum(weight.numel() for weight in weights()) <= _COPIED_VALUES
        originals = [weight.clone() for weight in weights()] if small else []
        sums: list[Tensor] = []

        def settled() -> None:
            sums[:] = [weight.sum().nan_to_num() for weight in weights()]

        yield settled
        for name, before, weight in zip(self.topology.names, sums, weights(), strict=True):
            if not torch.equal(before, weight.sum().nan_to_num()):
                for changed, original in zip(weights(), originals, strict=False):
                    changed.copy_(original)
                raise PrivacyError(
                    f"`{name}` is changed by the forward pass, without noise, so it would leak the records. "
                    "Remove that update, or make it after optimizer.step()."
                )

    def _recordings(
        self, inputs: Inputs, arguments: Any, rows: int, batches: list[list[int]], settled: Callable[[], None]
    ) -> tuple[Picker, list[Recording]]:
        first_error = None
        for pick in inputs.pickers(arguments, rows):
            try:
                first = self._recorded(pick, batches[0])
                settled()
                return pick, [first, *(self._recorded(pick, records) for records in batches[1:])]
            except (PrivacyError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                first_error = first_error or error
        self._recorded(lambda _: arguments, list(range(rows)))  # The model's own error shows here.
        raise PrivacyError(
            f"The model runs on this batch of {rows} records, but fails on a part of them with "
            f"{first_error!r}, so their independence cannot be checked. Let it take any number of records "
            "along dimension 0 of its tensors, or along dimension 1 with batch_first=False."
        ) from first_error

    def _recorded(self, pick: Picker, records: list[int], seed: int = 0) -> Recording:
        args, kwargs = pick(records)
        recording = Recording(self.structure, self.rules, len(records), self.reduction)
        self.taps.observer = recording.observe
        try:
            with restoring(self.root, self.topology.device, seed):
                with saved_tensors_hooks(recording.count_and_drop, lambda _: torch.empty(0)), recording:
                    recording.output = self.root(*args, **kwargs)
                recording.buffers = {name: buffer.clone() for name, buffer in self.root.named_buffers()}
        finally:
            self.taps.observer = None
        return recording

    def _refuse_dependence(
        self, outputs: independence.Outputs, pick: Picker, batches: list[list[int]]
    ) -> None:
        survey = outputs.survey
        independence.refuse_leaks(survey)
        place = outputs.depend_on_others()
        inner = independence.mixed_inside(survey, 10 * survey.tolerance, survey.first.rules, ("input",))
        if place is not None or inner is not None or outputs.of_kind(Kind.IRREGULAR):
            outputs.repeatable = independence.agree(survey, self._recorded(pick, batches[0], seed=1))
        if outputs.repeatable and (place is not None or inner is not None):
            culprit = independence.mixed_inside(survey, survey.tolerance / 10, survey.first.structure.names)
            independence.refuse_mixing(culprit or inner or outputs.name(place or 0))
        if not outputs.repeatable:  # Only batches of one size get the same random draws.
            varied = trees.leaves(self._recorded(pick, batches[1] + [0] * len(batches[2])).output)
            for place in outputs.batched:
                first, second = (
                    outputs.rows_of(run, place, survey.rows[0]) for run in (outputs.runs[0], varied)
                )
                if independence.differ(first[:2], second[:2], survey.tolerance):
                    independence.refuse_mixing(outputs.name(place))
        independence.refuse_batch_terms(outputs)

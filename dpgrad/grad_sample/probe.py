"""Trial runs on a few records of the first batch: they make the plan, and prove it before it is used."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks
from torch.distributed.tensor import DTensor, Replicate
from torch.nn.utils.rnn import PackedSequence

from dpgrad import torch_private
from dpgrad.distributed import tensor_parallel
from dpgrad.distributed.topology import local_part
from dpgrad.errors import PrivacyError
from dpgrad.grad_sample import independence, trees
from dpgrad.grad_sample.axes import Kind, Layout, packed_like, unpacked
from dpgrad.grad_sample.batch import Batch
from dpgrad.grad_sample.call import Call
from dpgrad.grad_sample.inputs import Inputs, Picker
from dpgrad.grad_sample.plan import Plan, Structure
from dpgrad.grad_sample.planner import Planner
from dpgrad.grad_sample.shared import scalars_expanded
from dpgrad.grad_sample.steady import Steady, restoring
from dpgrad.grad_sample.survey import Survey, Trace
from dpgrad.grad_sample.tap import Taps
from dpgrad.layers import rule_for

# Parameters of up to this many values in all are copied, so that a forward that changes them is undone.
_COPIED_VALUES = 1 << 24


class _Misfit(Exception):
    """The plan did not hold for these parameters."""

    def __init__(self, call: Call, failures: dict[int, nn.Module | None], *, escaped: bool = False) -> None:
        self.call, self.failures, self.escaped = call, failures, escaped


class Probe:
    def __init__(
        self, structure: Structure, taps: Taps, inputs: Inputs, indices: list[int], reduction: str
    ) -> None:
        self.structure, self.taps, self.inputs, self.indices = structure, taps, inputs, indices
        self.reduction, self.topology, self.root = reduction, structure.topology, structure.root

    def plan(self, arguments: Any, rows: int, unplanned: dict[int, nn.Module | None]) -> Plan:
        """A verified plan for such arguments. `unplanned` is where an earlier plan failed on them."""
        with torch.compiler.set_stance("force_eager"), self._gradients_set_aside():
            self._survey(arguments, rows, everything=bool(unplanned))
            planner = Planner(self.structure, self.survey, self.indices)
            unseen = [(i, m) for i, m in unplanned.items() if not self.survey.layouts["module"][m]]
            planner.loop_over(unseen, again=False)
            while True:
                plan = planner.plan()
                try:
                    self._verify(plan)
                    return plan
                except _Misfit as misfit:
                    self._revise(planner, plan, misfit)

    def _revise(self, planner: Planner, plan: Plan, misfit: _Misfit) -> None:
        if misfit.escaped and not planner.shared.issuperset(misfit.failures):
            planner.shared.update(misfit.failures)
            return
        touched = set().union(*(misfit.call.touched[index] for index in misfit.failures))
        if misfit.escaped or not planner.flip(touched, plan):
            planner.loop_over(list(misfit.failures.items()))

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

    def _survey(self, arguments: Any, rows: int, *, everything: bool) -> None:
        trainable = {self.topology.parameters[index] for index in self.indices}
        self.rules = {
            module: rule
            for module in self.structure.names
            if any(self.topology.parameters[slot[2]] in trainable for slot in self.structure.slots(module))
            and (rule := rule_for(module)) is not None
        }
        middle = [(rows - 1) * quarter // 4 or 1 for quarter in (1, 2, 3)]
        self.parts = [[0, rows - 1], list(range(1, rows - 1)) if everything and rows > 5 else middle]
        batches = [self.parts[0] + self.parts[1], *self.parts] if rows > 1 else [[0]]
        untapped = [module for module in self.structure.names if module not in self.taps.installed]
        try:
            for module in untapped:
                self.taps.install(module)
            with self._weights_watched() as settle:
                traces = self._traces(arguments, rows, batches, settle)
            self.survey = Survey(traces)
            self.outputs = independence.Outputs(self.survey)
            self.repeatable = True
            if rows > 1:
                self._refuse_dependence()
        finally:
            for module in untapped:
                self.taps.remove(module)

    def _traces(self, arguments: Any, rows: int, batches: list[list[int]], settle: Any) -> list[Trace]:
        first_error = None
        for self.pick in self.inputs.pickers(arguments, rows):
            try:
                traces = [self._trace(self.pick, batches[0])]
                settle()
                return traces + [self._trace(self.pick, records) for records in batches[1:]]
            except (PrivacyError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                first_error = first_error or error
        self._trace(
            lambda _: arguments, list(range(rows))
        )  # If the model itself is at fault, that shows here.
        raise PrivacyError(
            f"The model runs on this batch of {rows} records, but fails on a part of them with "
            f"{first_error!r}, so their independence cannot be checked. Let it take any number of records "
            "along dimension 0 of its tensors, or along dimension 1 with batch_first=False."
        ) from first_error

    def _trace(self, pick: Picker, records: list[int], seed: int = 0) -> Trace:
        args, kwargs = pick(records)
        trace = Trace(self.structure, self.rules, len(records), self.reduction)
        self.taps.observer = trace.observe
        try:
            with restoring(self.root, self.topology.device, seed):
                with saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)), trace:
                    trace.output = self.root(*args, **kwargs)
                trace.buffers = {name: buffer.clone() for name, buffer in self.root.named_buffers()}
        finally:
            self.taps.observer = None
        return trace

    @contextlib.contextmanager
    def _weights_watched(self) -> Iterator[Any]:
        """Refuse a forward pass that keeps changing weights. A constraint that settles at once is harmless."""
        weights = [local_part(parameter.detach()) for parameter in self.topology.parameters]
        small = sum(weight.numel() for weight in weights) <= _COPIED_VALUES
        originals = [weight.clone() for weight in weights] if small else []
        settled: list[Tensor] = []

        def sums() -> list[Tensor]:
            return [local_part(p.detach()).sum().nan_to_num() for p in self.topology.parameters]

        yield lambda: settled.__setitem__(slice(None), sums())
        changed = [i for i, pair in enumerate(zip(settled, sums(), strict=True)) if not torch.equal(*pair)]
        if changed:
            for parameter, original in zip(self.topology.parameters, originals, strict=False):
                local_part(parameter.detach()).copy_(original)
            raise PrivacyError(
                f"`{self.topology.names[changed[0]]}` is changed by the forward pass, without noise, so it "
                "would leak the records. Remove that update, or make it after optimizer.step()."
            )

    def _refuse_dependence(self) -> None:
        outputs, survey = self.outputs, self.survey
        independence.refuse_leaks(survey)
        place = outputs.depend_on_others()
        if place is not None or outputs.of_kind(Kind.IRREGULAR):
            self.repeatable = not self._is_random()
        if place is not None and self.repeatable:
            independence.refuse_mixing(outputs, place)
        if not self.repeatable:  # Only batches of one size get the same random draws.
            varied = self._trace(self.pick, self.parts[0] + [0] * len(self.parts[1]))
            runs, rows = (outputs.runs[0], trees.leaves(varied.output)), survey.rows[0]
            for place in outputs.batched:
                if independence.differ(
                    *(outputs.rows_of(run, place, rows)[:2] for run in runs), survey.tolerance
                ):  # type: ignore[call-arg]
                    independence.refuse_mixing(outputs, place, varied)
        independence.refuse_batch_terms(outputs, scalars=self.repeatable)

    def _is_random(self) -> bool:
        again = self._trace(self.pick, self.parts[0] + self.parts[1], seed=1)
        pairs = zip(trees.tensors(self.survey.first.output), trees.tensors(again.output), strict=True)
        return any(
            independence.differ(a.detach(), b.detach(), self.survey.tolerance / 10)
            for a, b in pairs
            if a.requires_grad
        )

    def _verify(self, plan: Plan) -> None:
        """Seed backward with NaN for one record. No other record's gradient may show it."""
        if not plan.for_many:
            self._pass(plan, [0], self.outputs.roles)
            return
        pair, batched = self.parts[0], self.outputs.batched
        # The second order exposes a model that sorts its records.
        for records, tainted in ((pair, 0), (pair[::-1], 1)) if batched else ():
            call = self._pass(plan, records, batched, tainted)
            spoiled_L = ~call.batch.measures()[0, :, 1 - tainted].isfinite()
            if spoiled_L.any():  # The record may hold NaN of its own.
                spoiled_L &= self._pass(plan, records, batched).batch.measures()[0, :, 1 - tainted].isfinite()
            self._require_none(call, spoiled_L)
        scalars = self.outputs.of_kind(Kind.MEAN, Kind.SUM)
        for place in scalars if self.repeatable else ():
            call = self._pass(plan, pair, [place])
            scale = 2 if self.outputs.roles[place] is Kind.MEAN else 1
            found_L = call.batch.measures()[0, :, 0].abs().sqrt() * scale
            expected_L = self._pass(plan, pair[:1], [place]).batch.measures()[0, :, 0].abs().sqrt()
            allowed_L = min(10 * self.survey.tolerance, 0.25) * (expected_L + expected_L.norm() / 100) + 1e-6
            self._require_none(call, (found_L - expected_L).abs() > allowed_L)
        if not batched and not (scalars and self.repeatable):
            self._pass(plan, pair, self.outputs.roles)

    def _require_none(self, call: Call, wrong_L: Tensor) -> None:
        wrong = [index for index, flag in zip(self.indices, wrong_L.tolist(), strict=True) if flag]
        if wrong:
            modules = {i: next((m for m, _ in call.touched[i] if m is not None), None) for i in wrong}
            raise _Misfit(call, modules)

    def _pass(
        self, plan: Plan, records: list[int], places: Iterable[int], tainted: int | None = None
    ) -> Call:
        """One private forward and backward pass, from the outputs at `places`."""
        rows, (args, kwargs) = len(records), self.pick(records)
        call = Call(self.structure, plan, Batch(self.topology, self.indices, rows, 1), self.reduction)
        saved: dict[int, int] = {}

        def note(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, nn.Parameter):
                _count_bytes([tensor], saved)
            return tensor.detach()

        self.taps.activate(call)
        with restoring(self.root, self.topology.device), Steady():
            with saved_tensors_hooks(note, lambda tensor: tensor):
                leaves = trees.leaves(scalars_expanded(self.root(*args, **kwargs)))
            with torch_private.without_torch_function():
                seeded = [self._seeded(leaves[place], place, rows, tainted) for place in places]
                seeded = [
                    (get_gradient_edge(tensor), seed) for tensor, seed in seeded if tensor.requires_grad
                ]
            if seeded:  # Edges, unlike tensors, leave the mode on while checkpoints are recomputed.
                torch.autograd.backward(*map(list, zip(*seeded, strict=True)))  # type: ignore[arg-type]
        self.taps.activate(None)
        self.topology.reshard()
        self._judge(call, leaves if records == self.parts[0] else None)
        plan.uses |= Counter({index: len(forms) for index, forms in call.batch.held.items()})
        held: dict[int, int] = {}
        _count_bytes((t for forms in call.batch.held.values() for form in forms for t in form._held()), held)
        plan.held_bytes = max(plan.held_bytes, sum(held.values()) / rows)
        weights = {local_part(p.detach()).untyped_storage().data_ptr() for p in self.topology.parameters}
        plan.saved_bytes = max(
            plan.saved_bytes, sum(n for at, n in saved.items() if at not in weights) / rows
        )
        if tainted is None:
            tensor_parallel.refuse_diverging_copies(self.topology, call.batch.held)
        return call

    def _seeded(self, leaf: Any, place: int, rows: int, tainted: int | None) -> tuple[Tensor, Tensor]:
        tensor = leaf.data if isinstance(leaf, PackedSequence) else leaf
        seed = torch.ones(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        role = self.outputs.roles[place]
        if tainted is not None and isinstance(role, int):
            Layout((), (), minor=place in self.outputs.minor).stacked(seed, role, rows)[tainted] = torch.nan
        elif tainted is not None:
            sequences = unpacked(PackedSequence(seed, *leaf[1:]))
            sequences[tainted].fill_(torch.nan)
            seed = packed_like(sequences, leaf).data
        if isinstance(tensor, DTensor):
            seed = DTensor.from_local(seed, tensor.device_mesh, [Replicate()]).redistribute(
                placements=tensor.placements
            )
        return tensor, seed

    def _judge(self, call: Call, leaves: list[Any] | None) -> None:
        escaped = [
            index for index, parameter in enumerate(self.topology.parameters) if parameter.grad is not None
        ]
        for index in escaped:
            self.topology.parameters[index].grad = None
        if call.failures:
            raise _Misfit(call, call.failures)
        if escaped:
            raise _Misfit(call, dict.fromkeys(escaped), escaped=True)
        if leaves is None or not self.repeatable or not call.plan.for_many:
            return
        expected = self.outputs.runs[1]
        for place in self.outputs.batched + self.outputs.of_kind(Kind.MEAN, Kind.SUM):
            found, wanted = (local_part(trees.tensors(run[place])[0].detach()) for run in (leaves, expected))
            if found.shape != wanted.shape or independence.differ(found, wanted, self.survey.tolerance):
                sites = call.plan.sites.values()
                slower = [slot[2] for site in sites for slot in site.shared + (site.per_record or [])]
                raise _Misfit(call, dict.fromkeys(slower or self.indices))


def _count_bytes(tensors: Iterable[Tensor], sizes: dict[int, int]) -> None:
    with torch_private.without_torch_function():
        for tensor in tensors:
            local = local_part(tensor.detach())
            if type(local) is Tensor and local.layout == torch.strided:
                with contextlib.suppress(NotImplementedError):  # vmap's tensors have no storage.
                    sizes[local.untyped_storage().data_ptr()] = local.untyped_storage().nbytes()

"""Proves a plan with private passes on two records, and sends what fails to a slower method."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.distributed.tensor import DTensor, Replicate
from torch.nn.utils.rnn import PackedSequence
from torch.utils.weak import WeakIdKeyDictionary

from dpgrad import torch_private, trees
from dpgrad.checks.probe import independence
from dpgrad.checks.probe.methods import MethodChoice
from dpgrad.checks.probe.repeatable import Unwritten
from dpgrad.checks.probe.trials import Trials
from dpgrad.distributed import tensor_parallel
from dpgrad.distributed.topology import local_part
from dpgrad.errors import PrivacyError
from dpgrad.forms import Form, tensors_of
from dpgrad.grad_sample.axes import CallAxes, Kind, packed_like, unpacked
from dpgrad.grad_sample.batch import Batch
from dpgrad.grad_sample.call import Call
from dpgrad.grad_sample.inputs import Picker
from dpgrad.grad_sample.plan import Plan
from dpgrad.grad_sample.taps.copies import scalars_expanded


class _Misfit(Exception):
    """The plan did not hold for these parameters. Those that `escaped` got a gradient from autograd."""

    def __init__(self, call: Call, failures: dict[int, nn.Module | None], *, escaped: bool = False) -> None:
        self.call, self.failures, self.escaped = call, failures, escaped


class _Taker:
    """Takes a trial's forms, and counts the bytes that one pass would hold."""

    def __init__(self, batch: Batch, used_once: set[int]) -> None:
        self.batch, self.used_once = batch, used_once
        self.arrivals, self.bytes, self.largest = list[int](), 0, 0
        self._counted = WeakIdKeyDictionary()

    def __call__(self, index: int, form: Form) -> None:
        self.arrivals.append(index)
        self.largest = max(self.largest, sum(tensor.nbytes for tensor in tensors_of(form)))
        for storage in (tensor.untyped_storage() for tensor in tensors_of(form)):
            self.bytes += 0 if storage in self._counted else storage.nbytes()
            self._counted[storage] = True
        if index not in self.used_once:
            self.batch.hold(index, form)
            return
        squares_B, magnitudes_B = self.batch.measure_now(form)
        earlier = self.batch.measured.get(index, (0, 0))
        self.batch.measured[index] = squares_B + earlier[0], magnitudes_B + earlier[1]


def _detached(leaf: Any) -> Any:
    return leaf.detach() if isinstance(leaf, Tensor) else leaf


class Verifier:
    def __init__(self, trials: Trials, outputs: independence.Outputs, pick: Picker, pair: list[int]) -> None:
        self.trials, self.taps, self.outputs, self.pick, self.pair = trials, trials.taps, outputs, pick, pair
        self.structure, self.topology, self.tolerance = (
            trials.structure,
            trials.topology,
            outputs.survey.tolerance,
        )
        self.scalars = outputs.of_kind(Kind.MEAN, Kind.SUM) if outputs.repeatable else []
        self.suspect: int | None = None  # A scalar output whose gradient was not the records' own.

    def settled(self, choice: MethodChoice) -> Plan:
        while True:
            plan = choice.plan()
            try:
                self._verify(plan)
                return plan
            except _Misfit as misfit:
                self._revise(choice, plan, misfit)

    def _revise(self, choice: MethodChoice, plan: Plan, misfit: _Misfit) -> None:
        if misfit.call.wrote_to_shared and choice.shares_casts:
            choice.shares_casts = False
            return
        if misfit.escaped and not choice.copied.issuperset(misfit.failures):
            choice.copied.update(misfit.failures)
            return
        touched = set().union(*(misfit.call.touched[index] for index in misfit.failures))
        if misfit.escaped or not choice.flip(touched, plan):
            try:
                choice.loop_over(list(misfit.failures.items()))
            except PrivacyError:
                if self.suspect is not None:
                    independence.refuse_coupling(self.outputs.name(self.suspect))
                raise

    def _verify(self, plan: Plan) -> None:
        batched = self.outputs.batched
        if not plan.for_many or not (batched or self.scalars):
            self._pass(plan, self.pair, self.outputs.roles)
            return
        # Backward is seeded with NaN for one record, which passes even through weights of zero. The other
        # record's gradient must not show it. The second order exposes a model that sorts its records.
        orders = [(self.pair, 0), (self.pair[::-1], 1)][: 1 + self.outputs.rearranges]
        for records, tainted in orders if batched else ():
            call, squares_LB = self._pass(plan, records, batched, tainted)
            spoiled_L = ~squares_LB[:, 1 - tainted].isfinite()
            if spoiled_L.any():  # The record may hold NaN of its own.
                spoiled_L &= self._pass(plan, records, batched)[1][:, 1 - tainted].isfinite()
            _require_none(call, spoiled_L)
        # A scalar cannot be seeded by record, so its gradient is compared with that of a record alone.
        for place in sorted(set(self.scalars) - self.outputs.derived):
            call, squares_LB = self._pass(plan, self.pair, [place])
            found_L = squares_LB[:, 0].abs().sqrt() * (2 if self.outputs.roles[place] is Kind.MEAN else 1)
            alone_L = self._pass(plan, self.pair[:1], [place])[1][:, 0].abs().sqrt()
            allowed_L = min(10 * self.tolerance, 0.25) * (alone_L + alone_L.norm() / 100) + 1e-6
            allowed_L += (
                2e-3 * call.batch.measures()[1, :, 0].sqrt()
            )  # What cancelling terms can do to a ghost norm.
            wrong_L = (found_L - alone_L).abs() > allowed_L
            self.suspect = place if wrong_L.any() else self.suspect
            _require_none(call, wrong_L)

    def _pass(
        self, plan: Plan, records: list[int], places: Iterable[int], tainted: int | None = None
    ) -> tuple[Call, Tensor]:
        """One private forward and backward pass from the outputs at `places`, and its squared norms."""
        rows, (args, kwargs) = len(records), self.pick(records)
        batch = Batch(self.topology, plan.indices, rows, 1)
        call, taker = (
            Call(self.structure, plan, batch, self.trials.reduction, None),
            _Taker(batch, self._used_once(plan)),
        )
        self.taps.activate(call)
        with Unwritten(self.structure).trial(self.trials.seed), batch.diverted(taker):
            output = self.trials.pruned(scalars_expanded(self.structure.entry(*args, **kwargs)))
            leaves = trees.leaves(output)
            with torch_private.without_torch_function():
                live = [place for place in places if trees.tensors(leaves[place])[0].requires_grad]
                edges = [get_gradient_edge(trees.tensors(leaves[place])[0]) for place in live]
                seeds = [self._seed(leaves[place], place, rows, tainted) for place in live]
                leaves = [_detached(leaf) for leaf in trees.leaves(self.trials.thinned(output, rows))]
                del output  # Its logits may be the largest tensor of the step.
            if edges:  # Edges, unlike tensors, leave the mode on while checkpoints are recomputed.
                torch.autograd.backward(edges, seeds)
            del edges, seeds
        self.taps.activate(None)
        self.topology.reshard()
        self._require_no_escape(call)
        if plan.for_many and records == self.pair and self.outputs.repeatable:
            self._require_same_outputs(call, leaves)
        plan.uses |= Counter(taker.arrivals)
        plan.written_out |= call.written_out
        plan.arrivals = max(plan.arrivals, taker.arrivals, key=len)
        plan.largest_bytes = max(plan.largest_bytes, taker.largest / rows)
        plan.held_bytes = max(plan.held_bytes, taker.bytes / rows)
        tensor_parallel.refuse_diverging_copies(self.topology, batch.held)
        squares_LB = batch.measures()[0]
        batch.held = {}
        return call, squares_LB

    def _used_once(self, plan: Plan) -> set[int]:
        """The parameters whose one form can be measured and dropped, as two passes would do it."""
        if self.topology.tensor is not None:
            return set()
        calls = Counter[int]()
        for (kind, module, _), run in self.outputs.survey.first.seen.items():
            if kind == "rule" and module in plan.sites:
                calls.update({index: len(run) for _, _, index in plan.sites[module].covered})
        slower = {slot[2] for site in plan.sites.values() for slot in site.copied + (site.per_record or [])}
        return {index for index, count in calls.items() if count == 1} - slower

    def _seed(self, leaf: Any, place: int, rows: int, tainted: int | None) -> Tensor:
        tensor = leaf.data if isinstance(leaf, PackedSequence) else leaf
        # Uneven, because a norm layer or a softmax would turn a constant into zeros.
        sizes = math.prod(tensor.shape[:-1]), math.prod(tensor.shape[-1:])
        seed = torch.outer(*(torch.arange(n, device=tensor.device).cos().to(tensor.dtype) for n in sizes))
        seed = seed.view(tensor.shape)
        role = self.outputs.roles[place]
        if tainted is not None and isinstance(role, int):
            axes = CallAxes((), (), time_first=place in self.outputs.time_first)
            axes.stacked(seed, role, rows)[tainted] = torch.nan
        elif tainted is not None:
            sequences = unpacked(PackedSequence(seed, *leaf[1:]))
            sequences[tainted].fill_(torch.nan)
            seed = packed_like(sequences, leaf).data
        if isinstance(tensor, DTensor):
            whole = DTensor.from_local(seed, tensor.device_mesh, [Replicate()])
            seed = whole.redistribute(placements=tensor.placements)
        return seed

    def _require_no_escape(self, call: Call) -> None:
        escaped = [index for index, p in enumerate(self.topology.parameters) if p.grad is not None]
        for index in escaped:
            self.topology.parameters[index].grad = None
        if call.failures:
            raise _Misfit(call, call.failures)
        if escaped:
            raise _Misfit(call, dict.fromkeys(escaped), escaped=True)

    def _require_same_outputs(self, call: Call, leaves: list[Any]) -> None:
        for place in self.outputs.batched + self.scalars:
            runs = (leaves, self.outputs.pair)
            found, wanted = (local_part(trees.tensors(run[place])[0].detach()) for run in runs)
            if found.shape != wanted.shape or independence.differ(found, wanted, self.tolerance):
                sites = call.plan.sites.values()
                slower = [slot[2] for site in sites for slot in site.copied + (site.per_record or [])]
                raise _Misfit(call, dict.fromkeys(slower or call.plan.indices))


def _require_none(call: Call, wrong_L: Tensor) -> None:
    wrong = [index for index, flag in zip(call.plan.indices, wrong_L.tolist(), strict=True) if flag]
    if wrong:
        raise _Misfit(call, {i: next((m for m, _ in call.touched[i] if m is not None), None) for i in wrong})

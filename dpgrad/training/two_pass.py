"""Up to two backward passes inside the user's one, for forms that may not all fit in memory.

The first takes the norms, and holds the newest forms that fit. So those that it drops lie nearest to the
output, and the second pass, which makes them again for the weighted sums, ends where the held ones begin.
"""

import contextlib
import itertools
import math
from collections import Counter
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from dpgrad import torch_private, trees
from dpgrad.checks.followed import FollowedBatch, FollowedCall
from dpgrad.checks.tracker import Tracker
from dpgrad.distributed.tensor_parallel import Summand
from dpgrad.forms import Form, full_precision, sketch_of, tensors_of
from dpgrad.grad_sample.batch import Phase
from dpgrad.grad_sample.taps.copies import RecordCopies, carrier
from dpgrad.mechanism.clipped_sum import ClippedSum
from dpgrad.training.strategy import Strategy

# How far a record's clipped gradient may differ between the passes, in bounds. An accelerator's attention and
# 16-bit arithmetic do not repeat exactly, but such differences point nowhere, and hardly lengthen it.
_EXACT_DRIFT, _ROUNDED_DRIFT, _GROWTH = 0.005, 0.1, 0.03


class Summer(Protocol):
    tracker: Tracker
    strategy: Strategy

    def can_sum_now(self, batch: FollowedBatch) -> bool: ...

    def summing_now(self, batch: FollowedBatch) -> contextlib.AbstractContextManager[ClippedSum]: ...


def gated(summer: Summer, call: FollowedCall, output: Any, allowance: float) -> Any:
    """The output, cut from the model's graph by a node that runs the passes itself."""
    found = {id(t): live for t in trees.tensors(output) if (live := carrier(t)).grad_fn is not None}
    if not found:
        return output
    edges = [get_gradient_edge(tensor) for tensor in found.values()]
    state = summer, call, edges, allowance
    cut = _Gate.apply(call.anchor, state, *(tensor.detach() for tensor in found.values()))
    by_id = dict(zip(found, cut, strict=True))

    def replaced(tensor: Tensor) -> Tensor:
        if id(tensor) in by_id and isinstance(tensor, RecordCopies):
            return RecordCopies.of(call, by_id[id(tensor)], tensor.sources)
        return by_id.get(id(tensor), tensor)

    return trees.with_tensors(replaced, output)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, state: Any, *outputs: Tensor) -> tuple[Tensor, ...]:
        ctx.state = state
        ctx.set_materialize_grads(False)
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        if ctx.state is None:
            raise RuntimeError("Trying to backward through the graph a second time; pass retain_graph=True.")
        summer, call, edges, allowance = ctx.state
        pairs = [
            (edge, gradient) for edge, gradient in zip(edges, gradients, strict=True) if gradient is not None
        ]
        edges, seeds, batch = [pair[0] for pair in pairs], [pair[1] for pair in pairs], call.batch
        keep = torch_private.keeps_graph()
        # Where more gradient may follow for these records, or the step will be refused, the forms are held.
        if keep or batch.calls > 1 or batch.phase is not Phase.OPEN or not summer.can_sum_now(batch):
            torch.autograd.backward(edges, seeds, retain_graph=keep)
        else:
            _run_twice(summer, call, edges, seeds, allowance)
        ctx.state = ctx.state if keep else None
        return (None,) * (len(gradients) + 2)


class _FirstPass:
    """Receives the forms, and drops the oldest while they take more than `allowance` bytes."""

    def __init__(self, call: FollowedCall, allowance: float) -> None:
        self._batch, self._uses, self._allowance = call.batch, call.plan.uses, allowance
        self.sketches: dict[int, Tensor] = {}  # Of the forms that were measured and dropped.
        self.nodes: dict[int, Any] = {}  # The autograd node that gave each parameter its first form.
        self._droppable: dict[int, None] = {}  # Oldest first.
        self._holders, self._bytes = Counter[torch.UntypedStorage](), 0

    def __call__(self, index: int, form: Form) -> None:
        batch = self._batch
        if index in self.sketches:
            batch.refuse(
                f"`{batch.topology.names[index]}` is used more often than in the first batch, and its first "
                'use was dropped already. Pass strategy="one_pass".'
            )
            return
        # The cross terms of a parameter's forms need them all.
        only = self._uses[index] == 1 and index not in self.nodes and not isinstance(form, Summand)
        self.nodes.setdefault(index, torch_private.running_node())
        self._droppable.pop(index, None)
        if only:
            self._droppable[index] = None
        batch.hold(index, form, only_use=only)
        self._count(form, 1)
        while self._droppable and self._bytes > self._allowance:
            self._drop(next(iter(self._droppable)))

    def _drop(self, index: int) -> None:
        del self._droppable[index]
        (form,) = self._batch.let_go(index)
        self._batch.measured[index], self.sketches[index] = self._batch.measure_now(form), sketch_of(form)
        self._count(form, -1)

    def _count(self, form: Form, change: int) -> None:
        """Layers with one input hold it once."""
        for storage in {tensor.untyped_storage() for tensor in tensors_of(form)}:
            self._bytes += 0 if self._holders[storage] else storage.nbytes()
            self._holders[storage] += change
            if not self._holders[storage]:
                self._bytes -= storage.nbytes()
                del self._holders[storage]

    def end(self) -> None:
        self._holders.clear()


class _FarEnough(Exception):
    """Ends a backward pass that cannot be told beforehand where to end."""


def _run_twice(
    summer: Summer, call: FollowedCall, edges: list[GradientEdge], seeds: list[Tensor], allowance: float
) -> None:
    batch, topology, first = call.batch, call.structure.topology, _FirstPass(call, allowance)
    second: dict[int, Tensor] = {}
    try:
        with batch.diverted(first):
            torch.autograd.backward(edges, seeds, retain_graph=True)
    except BaseException:  # Some of its forms are gone, so none may count if the loop tries again.
        batch.held, batch.measured = {}, {}
        raise
    first.end()
    if (repeated := _to_repeat(summer.strategy, call, first)) is None:
        return
    wanted, units = repeated
    # A reentrant checkpoint refuses a pass to chosen nodes, and FSDP2 would not recover from an exception.
    nodes = _nodes_behind(edges)
    reentrant = any(map(torch_private.is_reentrant_checkpoint, nodes)) or not nodes >= {*first.nodes.values()}
    ends = None if reentrant else [GradientEdge(first.nodes[index], 0) for index in wanted] or None
    waiting = set(first.nodes)

    def emit(index: int, form: Form) -> None:
        if index in waiting:
            waiting.remove(index)
            if index in first.sketches:
                second[index] = sketch_of(form)
            total.add({index: batch.let_go(index) or [form]})
            total.done([index])
        if reentrant and not topology.in_lockstep and len(second) == len(first.sketches):
            raise _FarEnough

    with summer.summing_now(batch) as total:
        weights_LB = total.weigh(batch.measures(), batch.scale, batch.real)
        total.done([index for index in batch.indices if index not in waiting])
        try:
            with batch.diverted(emit), call.repeated(), torch_private.prefetching_in_backward(units):
                torch.autograd.backward(edges, seeds, retain_graph=True, inputs=ends)
        except _FarEnough:
            summer.tracker.finish_backward()
        total.add_all(batch.held)
        missing = len(second) < len(first.sketches)
        if missing or _differ(call, first.sketches, second, weights_LB, total):
            batch.refuse(
                "The two runs of the backward pass differ, so the norms of the first do not bound the sum of "
                "the second. Something in it draws random numbers or keeps a state, such as a checkpointed "
                "block with its own torch.Generator. Use torch's default generator, and checkpoint with "
                'preserve_rng_state=True; or pass strategy="one_pass".'
            )


def _to_repeat(
    strategy: Strategy, call: FollowedCall, first: _FirstPass
) -> tuple[list[int], list[Any]] | None:
    """The parameters that a second pass must reach, if there is one, and the FSDP2 units on its way.

    Ranks in lockstep run the same units, so all go to the end of the last that any of them needs. FSDP2 has
    forgotten their order by now.
    """
    if not call.structure.topology.in_lockstep:
        return (list(first.sketches), []) if first.sketches else None
    places, depths = call.structure.topology.places, dict[int, float]()
    # Parameters outside every unit are each a stop of their own.
    runs = itertools.groupby(call.plan.arrivals, lambda i: (i,) if places[i].unit is None else places[i].unit)
    for depth, (_, run) in enumerate(runs):
        for index in run:
            depths.setdefault(index, depth)
    deepest = strategy.highest(max((depths.get(index, math.inf) for index in first.sketches), default=-1))
    numbers = (places[index].unit for index, depth in depths.items() if depth <= deepest)
    units = dict.fromkeys(call.structure.topology.unit_modules[n] for n in numbers if n is not None)
    return None if deepest < 0 else ([i for i in first.nodes if depths.get(i, math.inf) <= deepest], [*units])


def _nodes_behind(edges: list[GradientEdge]) -> set[Any]:
    seen = set(nodes := [edge.node for edge in edges])
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return seen


def _differ(
    call: FollowedCall,
    first: dict[int, Tensor],
    second: dict[int, Tensor],
    weights_LB: Tensor,
    total: ClippedSum,
) -> bool:
    """Whether the second pass gave any record another gradient. This waits for the device."""
    if not second or type(weights_LB) is not Tensor or weights_LB.is_meta:  # A simulation has no values.
        return False
    with full_precision(weights_LB.device):
        rows = dict(zip(call.batch.indices, weights_LB * (total.divisor / total.clipping.bound), strict=True))
        weights_BK = torch.cat(
            [rows[index][:, None].expand_as(sketch) for index, sketch in second.items()], 1
        )
        before_BK, after_BK = (
            torch.cat([sketches[index].to(weights_BK) for index in second], 1)
            .mul(weights_BK)
            .masked_fill(weights_BK == 0, 0)
            for sketches in (first, second)
        )
        before_B, after_B, drift_B = (
            part.norm(dim=1) for part in (before_BK, after_BK, after_BK - before_BK)
        )
        drift = _EXACT_DRIFT if weights_LB.is_cpu and not call.plan.half_precision else _ROUNDED_DRIFT
        return not ((drift_B <= drift) & (after_B - before_B <= _GROWTH * before_B.clamp(min=1))).all()

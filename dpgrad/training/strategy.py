"""Whether backward holds all of a microbatch's forms until the step, some bytes of them, or one layer's."""

import math
from collections import defaultdict, deque
from typing import Any

from dpgrad import torch_private, trees
from dpgrad.checks.tracker import Tracker
from dpgrad.distributed import Hosts
from dpgrad.distributed.topology import local_part
from dpgrad.errors import require_choice, require_number
from dpgrad.forms import Form
from dpgrad.grad_sample.batch import Batch
from dpgrad.grad_sample.call import Call
from dpgrad.grad_sample.inputs import sizes_per_row
from dpgrad.grad_sample.plan import Plan
from dpgrad.mechanism.clipped_sum import ClippedSum
from dpgrad.training.free_memory import free_bytes

STRATEGIES = ("auto", "one_pass", "two_pass")
# By default, forms are held without a look at the memory if they are smaller than this,
_NEGLIGIBLE_BYTES = 128 << 20
# or than the gradients and this many times the activations, whose place they take as backward frees those.
_OVER_ACTIVATIONS = 1.25
# Backward's own temporaries, for the logits or a recomputed block, in multiples of the largest form.
_WORKING_SET = 6
# The forms are counted as they come, unless this many times their estimate would fit.
_MARGIN = 2


def require_strategy(strategy: str, max_held_bytes: float | None) -> None:
    require_choice("strategy", strategy, STRATEGIES)
    if max_held_bytes is not None:
        require_number("max_held_bytes", max_held_bytes, zero=True)
        if strategy != "auto":
            raise ValueError(
                f'strategy="{strategy}" says already what is held, so max_held_bytes would be ignored. Drop '
                "one of the two."
            )


class Strategy:
    """Every rank builds it at the same time."""

    def __init__(self, name: str, max_held_bytes: float | None, tracker: Tracker, hosts: Hosts) -> None:
        require_strategy(name, max_held_bytes)
        self._name, self._given, self._tracker, self._hosts = name, max_held_bytes, tracker, hosts
        topology = self._topology = tracker.topology
        # Under DDP each rank chooses for itself, so none may wait for another inside backward.
        self.uncoordinated = name == "auto" and topology.size > 1 and not topology.in_lockstep
        self._limited = max_held_bytes is not None
        if topology.in_lockstep:
            self._limited = not topology.on_all_ranks(max_held_bytes is None)

    def before_forward(self, plan: Plan | None) -> None:
        """Any later batch may take two passes, through graphs that this one compiles."""
        recomputes = plan is not None and plan.held_bytes > _OVER_ACTIVATIONS * plan.saved_bytes
        if self._name == "two_pass" or (self._name == "auto" and (self._limited or recomputes)):
            torch_private.let_compiled_backward_repeat()

    def allowance(
        self, call: Call, arguments: Any, most_rows: int | None, *, per_layer: bool
    ) -> float | None:
        """The bytes of forms that backward may hold. None on every rank in lockstep, or on none."""
        if self._tracker.dense or any(tensor.requires_grad for tensor in trees.tensors(arguments)):
            return None  # The first pass would send its gradient on to whatever made those inputs.
        if self._name != "auto":
            return 0 if self._name == "two_pass" else None
        if not (self._limited or self._outgrows_activations(call.plan)):
            return None
        costly = per_layer and self._is_costly(call.plan, most_rows or call.plan.rows)
        own = 0 if costly else self._own_allowance(call, arguments)
        if self.highest(own is not None) and own is None:
            return math.inf
        return own

    def highest(self, value: float) -> float:
        """Over the ranks that have to take the same passes."""
        return self._hosts.highest(value) if self._topology.in_lockstep else value

    def _outgrows_activations(self, plan: Plan) -> bool:
        """As under checkpointing. If it is not so on one batch, it is not on a longer one."""
        if plan.outgrows_activations is None:
            own = plan.held_bytes > _OVER_ACTIVATIONS * plan.saved_bytes
            together = self._topology.in_lockstep
            plan.outgrows_activations = not self._topology.on_all_ranks(not own) if together else own
        return plan.outgrows_activations

    def _own_allowance(self, call: Call, arguments: Any) -> float | None:
        plan, allowance = call.plan, self._given
        pairs = zip(sizes_per_row(arguments, call.rows), plan.input_sizes, strict=False)
        rows = call.rows * max([1, *(now / max(then, 1) for now, then in pairs)])  # Of the plan's length.
        if allowance is None:
            if not self._is_costly(plan, rows):
                return None
            sums = sum(4 * local_part(self._topology.parameters[i].detach()).numel() for i in plan.indices)
            free = free_bytes(self._topology.device, math.prod(g.size() for g in self._topology.groups))
            allowance = max(free - sums - _WORKING_SET * rows * plan.largest_bytes, 0) / 2
        return allowance if _MARGIN * rows * plan.held_bytes > allowance else None

    def _is_costly(self, plan: Plan, rows: float) -> bool:
        gradients = sum(local_part(self._topology.parameters[i].detach()).nbytes for i in plan.indices)
        plain = _OVER_ACTIVATIONS * rows * plan.saved_bytes + gradients
        return rows * plan.held_bytes > max(plain, _NEGLIGIBLE_BYTES)


class ByLayer:
    """Receives a batch's forms. Those of a parameter with several wait for the last.

    An FSDP2 unit's sum is reduced between the model's own collectives, so all ranks must start that at the
    same point, whichever of its parameters their records used. That is the first form that the plan's trial
    run met after all of the unit's.
    """

    def __init__(self, batch: Batch, plan: Plan, total: ClippedSum) -> None:
        self._batch, self._plan, self._total = batch, plan, total
        topology = batch.topology
        arrivals = plan.arrivals if topology.units and topology.size > 1 else []
        self._turns = {index: turn for turn, index in reversed(list(enumerate(arrivals)))}
        ends = {topology.places[index].unit: turn for turn, index in enumerate(arrivals)}
        members = defaultdict(list)
        for index in batch.indices if ends else ():
            members[topology.places[index].unit].append(index)
        self._units = deque(sorted((end, members[unit]) for unit, end in ends.items()))

    def __call__(self, index: int, form: Form) -> None:
        while self._units and self._units[0][0] < self._turns.get(index, -1):
            members = self._units.popleft()[1]
            self._add(members)
            self._total.done(members)
        if index in self._batch.settled:
            self._batch.refuse_late(index)
            return
        self._batch.hold(index, form)
        if self._plan.uses[index] == 1:
            self._add([index])

    def finish(self) -> None:
        self._add(self._batch.indices)
        self._total.end()

    def _add(self, indices: list[int]) -> None:
        batch = self._batch
        if indices := [index for index in indices if index not in batch.settled]:
            batch.refuse_changed_factors()
            self._total.weigh(batch.settle(indices), batch.scale, batch.real, indices)
            self._total.add({index: batch.let_go(index) for index in indices})

"""Under per-layer bounds a form's own norm gives its weight, so it is added and let go inside backward."""

from collections import defaultdict, deque

from dpgrad.forms import Form
from dpgrad.grad_sample.batch import Batch
from dpgrad.grad_sample.plan import Plan
from dpgrad.mechanism.clipped_sum import ClippedSum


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

"""Two backward passes inside the user's one: the first takes the norms, and the second the weighted sums.

No form outlives its layer's backward, so the memory that activation checkpointing saves stays saved.
"""

import contextlib
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from dpgrad import torch_private, trees
from dpgrad.distributed.tensor_parallel import Summand
from dpgrad.distributed.topology import local_part
from dpgrad.errors import require_choice
from dpgrad.forms import Form, full_precision, sketch_of
from dpgrad.grad_sample.batch import Batch, Phase
from dpgrad.grad_sample.call import Call
from dpgrad.grad_sample.taps.copies import RecordCopies, carrier
from dpgrad.grad_sample.tracker import Tracker
from dpgrad.mechanism.clipped_sum import ClippedSum

STRATEGIES = ("auto", "one_pass", "two_pass")
# Forms smaller than this are always held.
_NEGLIGIBLE_BYTES = 128 << 20


# How far a record's clipped gradient may differ between the passes, in bounds. An accelerator's attention and
# 16-bit arithmetic do not repeat exactly, but such differences point nowhere, and hardly lengthen it.
_EXACT_DRIFT, _ROUNDED_DRIFT, _GROWTH = 0.005, 0.1, 0.03


class Summer(Protocol):
    def can_sum_now(self, batch: Batch) -> bool: ...

    def summing_now(self, batch: Batch) -> contextlib.AbstractContextManager[tuple[ClippedSum, Tensor]]: ...


class Strategy:
    def __init__(self, strategy: str, tracker: Tracker) -> None:
        require_choice("strategy", strategy, STRATEGIES)
        self.strategy, self.tracker = strategy, tracker
        self._first_choice: bool | None = None

    def two_passes(self, call: Call, arguments: Any, largest_batch: int | None) -> bool:
        if self.tracker.dense or any(tensor.requires_grad for tensor in trees.tensors(arguments)):
            return False  # The first pass would send its gradient on to whatever made those inputs.
        if self.strategy != "auto":
            return self.strategy == "two_pass"
        topology = self.tracker.topology
        if self._first_choice is not None and topology.size > 1 and not topology.in_lockstep:
            return self._first_choice  # Under DDP, the ranks need not come to a new plan together.
        if call.plan.two_passes is None:
            call.plan.two_passes = bool(topology.highest(self._is_costly(call, largest_batch), None)[0])
        self._first_choice = call.plan.two_passes
        return call.plan.two_passes

    def _is_costly(self, call: Call, largest_batch: int | None) -> bool:
        """Whether the forms would outweigh what the plain step holds: its activations and gradients."""
        plan, parameters = call.plan, self.tracker.topology.parameters
        rows = largest_batch or plan.rows
        gradients = sum(local_part(parameters[index].detach()).nbytes for index in plan.indices)
        return rows * plan.held_bytes > max(1.25 * rows * plan.saved_bytes + gradients, _NEGLIGIBLE_BYTES)


def gated(summer: Summer, call: Call, output: Any) -> Any:
    """The output, cut from the model's graph by a node that runs the passes itself."""
    found = {id(t): live for t in trees.tensors(output) if (live := carrier(t)).grad_fn is not None}
    if not found:
        return output
    edges = [get_gradient_edge(tensor) for tensor in found.values()]
    cut = _Gate.apply(call.anchor, (summer, call, edges), *(tensor.detach() for tensor in found.values()))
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
        summer, call, edges = ctx.state
        pairs = [
            (edge, gradient) for edge, gradient in zip(edges, gradients, strict=True) if gradient is not None
        ]
        edges, seeds, batch = [pair[0] for pair in pairs], [pair[1] for pair in pairs], call.batch
        keep = torch_private.keeps_graph()
        # Where more gradient may follow for these records, or the step will be refused, the forms are held.
        if keep or batch.calls > 1 or batch.phase is not Phase.OPEN or not summer.can_sum_now(batch):
            torch.autograd.backward(edges, seeds, retain_graph=keep)
        else:
            _run_twice(summer, call, lambda: torch.autograd.backward(edges, seeds, retain_graph=True))
        ctx.state = ctx.state if keep else None
        return (None,) * (len(gradients) + 2)


def _run_twice(summer: Summer, call: Call, backward: Callable[[], None]) -> None:
    batch, topology = call.batch, call.structure.topology
    emitted: set[int] = set()
    first: dict[int, Tensor] = {}  # Sketches of the forms that were measured and dropped.
    second: dict[int, Tensor] = {}

    def measure(index: int, form: Form) -> None:
        if index in batch.measured:
            batch.refuse(
                f"`{topology.names[index]}` is used more often than in the first batch, and its first use "
                'was dropped already. Pass strategy="one_pass".'
            )
        elif call.plan.uses[index] != 1 or isinstance(form, Summand):  # The cross terms need all its forms.
            batch.hold(index, form)
        else:
            batch.measured[index], first[index] = batch.measure_now(form), sketch_of(form)

    def emit(index: int, form: Form) -> None:
        if index not in emitted:
            emitted.add(index)
            if index in first:
                second[index] = sketch_of(form)
            total.add({index: batch.held.pop(index, []) or [form]})

    state = _random_state(topology.device)
    with batch.diverted(measure):
        backward()
    with summer.summing_now(batch) as (total, weights_LB):
        emitted.update(set(batch.indices) - batch.held.keys() - batch.measured.keys())
        total.add({index: [] for index in batch.indices if index in emitted})
        with batch.diverted(emit):
            backward()
        total.end()
        if state != _random_state(topology.device) or _differ(call, first, second, weights_LB, total):
            batch.refuse(
                "The two runs of the backward pass differ, so the norms of the first do not bound the sum of "
                "the second. Something in it draws random numbers or keeps a state, such as a checkpointed "
                "block with its own torch.Generator. Use torch's default generator, and checkpoint with "
                'preserve_rng_state=True; or pass strategy="one_pass".'
            )


def _differ(
    call: Call, first: dict[int, Tensor], second: dict[int, Tensor], weights_LB: Tensor, total: ClippedSum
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


def _random_state(device: torch.device) -> list[bytes]:
    with torch_private.real_tensors():
        states = [torch.get_rng_state()]
        if device.type not in ("cpu", "meta"):
            states.append(torch.get_device_module(device).get_rng_state(device))
        return [state.numpy().tobytes() for state in states]

"""A batch and a call of the model whose records are followed on to the loss."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from dpgrad import torch_private, trees
from dpgrad.checks import flow
from dpgrad.checks.flow import owners as own
from dpgrad.checks.flow import places
from dpgrad.checks.flow.follower import note_output
from dpgrad.checks.flow.recipes import Use
from dpgrad.checks.flow.trace import Cause, note_of, set_note
from dpgrad.checks.matching import Match, Mismatch
from dpgrad.distributed import Topology
from dpgrad.grad_sample.axes import CallAxes, Kind, Role
from dpgrad.grad_sample.batch import Batch
from dpgrad.grad_sample.call import Call, Runner
from dpgrad.grad_sample.grouping import Grouping
from dpgrad.grad_sample.plan import Plan
from dpgrad.mechanism.sampling import Microbatch

_BROADCASTS = ("broadcast_tensors", "expand_as")


class FollowedBatch(Batch):
    def __init__(
        self,
        topology: Topology,
        indices: list[int],
        rows: int,
        scale: float,
        real: slice | list[int] | None = None,
        grouping: Grouping | None = None,
    ) -> None:
        super().__init__(topology, indices, rows, scale, real, grouping)
        self.scope = flow.Scope(rows)  # Its microbatch's, if that is known.
        self.match: Match | Mismatch | None = None  # None without a private loader.
        self.by_layer: Plan | None = None  # If backward is to clip each layer's forms as they come.

    def clear(self) -> None:
        super().clear()
        # On the losses so far: what their traces show, their recipe, and whether the records are in any.
        self.verdict = flow.Verdict(unproven="no gradient came through the model's outputs")
        self.judged = self.from_records = False
        self.uses: set[Use] = set()

    @property
    def loss_scale(self) -> float:
        return self.scope.boosted or 1

    @property
    def microbatch(self) -> Microbatch | None:
        return self.match.microbatch if isinstance(self.match, Match) else None


class FollowedCall(Call):
    batch: FollowedBatch

    def outside_model(
        self, name: str, func: Any, arguments: Any, copies: dict[int, Tensor], run: Runner
    ) -> list[Any] | None:
        """The loss uses a parameter that the model returned, such as a likelihood's scale.

        No trial run has seen this operation. So it is first run on the tensor that the `copies` stand for,
        and the traces of that run say where the records lie. Its result comes in a list.
        """
        leaves = trees.leaves(arguments)
        traces = [flow.trace_of(leaf) if isinstance(leaf, Tensor) else None for leaf in leaves]
        followed = [(leaf, trace) for leaf, trace in zip(leaves, traces, strict=True) if trace is not None]
        if name == "backward" or any(not trace.is_clean for _, trace in followed):
            means = [
                _averaged(self, copies[i], name) if i in copies else leaf for i, leaf in enumerate(leaves)
            ]
            return [flow.watch.called(func, *trees.rebuilt(arguments, means))]
        with torch_private.without_dispatch_modes():
            stand_ins = [copies[i][0].detach() if i in copies else leaf for i, leaf in enumerate(leaves)]
        if 0 not in copies and _is_tensor(leaves[0]):  # The operation may write to it.
            stand_ins[0] = leaves[0].detach().clone()
        args, kwargs = trees.rebuilt(arguments, stand_ins)
        with torch.no_grad():
            plain = func(*args, **kwargs)
        results = trees.leaves(plain) if name != "__setitem__" else []
        if name != "__setitem__" and not any(
            _is_tensor(result) and result.is_floating_point() for result in results
        ):
            return [plain]
        after = [flow.trace_of(result) if _is_tensor(result) else None for result in results]
        if name in _BROADCASTS and followed:
            shaped = next((trace for trace in after if trace), None) or followed[0][1]
            after = [shaped] * len(results)
        inputs = tuple(_role(self, *pair) for pair in zip(traces, leaves, strict=True))
        layout = CallAxes(inputs, tuple(_role(self, *pair) for pair in zip(after, results, strict=True)))
        if Kind.IRREGULAR in layout.inputs + layout.outputs or not results:
            return None
        with torch_private.without_dispatch_modes():
            result = _checked(self, layout, leaves, copies, run, results)
        for made, trace, like in zip(trees.leaves(result), after, results, strict=False):
            if _is_tensor(made):
                set_note(made, note_of(like))
            if trace is not None and made is not None:
                flow.set_trace(made, trace)
        return None if result is None else [result]


def _averaged(call: FollowedCall, copies: Tensor, name: str) -> Tensor:
    """The copies' mean, for a loss that has its records added up already."""
    mean, cause = copies.mean(0), Cause(places.here(name), kind="parameter")
    note_output(mean)
    codes = own.everywhere(own.TOTAL if call.is_even else own.COUPLED, mean.ndim)
    flow.set_trace(mean, flow.Trace(call.batch.scope, codes, (), cause))
    return mean


def _checked(
    call: FollowedCall,
    layout: CallAxes,
    leaves: list[Any],
    copies: dict[int, Tensor],
    run: Runner,
    expected: list[Any],
) -> Any:
    """Plain labels, or copies that were expanded to the batch, have rows too. Only the values show that."""
    rows = [
        (leaf.ndim - role) for leaf, role in zip(leaves, layout.inputs, strict=True) if isinstance(role, int)
    ]
    roles, others = list(layout.inputs), list(leaves)
    for place, leaf in enumerate(leaves):
        if rows and roles[place] is Kind.FIXED and _is_tensor(leaf) and leaf.ndim:
            dim = max(leaf.ndim - rows[0], 0)
            if leaf.shape[dim] == call.rows:
                roles[place] = dim
                if place in copies:
                    others[place] = copies[place].diagonal(0, 0, dim + 1).movedim(-1, dim)
    if tuple(roles) == layout.inputs:
        with contextlib.suppress(RuntimeError, IndexError, ValueError):
            return run(layout, leaves)
        return None
    for attempt, given in ((layout._replace(inputs=tuple(roles)), others), (layout, leaves)):
        with contextlib.suppress(RuntimeError, IndexError, ValueError):
            result = run(attempt, [given[0].clone() if _is_tensor(given[0]) else given[0], *given[1:]])
            if all(map(agree, trees.leaves(result), expected)):
                return run(attempt, given)
    return None


def agree(found: Tensor, wanted: Tensor) -> bool:
    tolerance = 16 * torch.finfo(wanted.dtype).eps ** 0.75
    close = found.shape == wanted.shape and torch.allclose(
        found, wanted, tolerance, tolerance, equal_nan=True
    )
    return bool(close)


def _role(call: FollowedCall, trace: flow.Trace | None, leaf: Any) -> Role:
    if trace is None:
        return Kind.FIXED
    if trace.worst == own.TOTAL and trace.owners.size == 1 and len({term.power for term in trace.terms}) == 1:
        return Kind.MEAN if trace.terms[0].power < 0 else Kind.SUM
    dim = trace.dim_of(call.order, leaf.shape) if trace.is_clean and not trace.ragged else None
    return Kind.IRREGULAR if dim is None else dim


def _is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, Tensor)

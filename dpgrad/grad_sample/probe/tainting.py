"""A trial run in which one record's values are all NaN, and every tensor has a trace.

NaN passes through a weight of zero and through `detach`, and tells equal records apart. So it shows mixing
whatever the values are. The traces show what NaN cannot: a count of the whole batch in the model's own loss.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from dpgrad import flow, torch_private, trees
from dpgrad.flow import mean_losses
from dpgrad.flow import owners as own
from dpgrad.flow.follower import tensors_in
from dpgrad.flow.places import Place, here
from dpgrad.flow.table import storage_of
from dpgrad.grad_sample.axes import CallAxes, Role
from dpgrad.grad_sample.probe.recording import Observer
from dpgrad.grad_sample.probe.survey import Survey
from dpgrad.grad_sample.taps.tap import Tap

Taint = Callable[[Tensor], Tensor]
# In these a mask of zeros keeps records apart, and NaN gets past it all the same.
_PRODUCTS = ("mm", "scaled_dot_product", "attention")
# On a GPU these would end the process if they met NaN.
_FUSSY = ("multinomial", "bernoulli", "binary_cross_entropy", "_to_copy", "poisson")


def nan(values: Tensor) -> Tensor:
    return torch.full_like(values, torch.nan)


def shifted(values: Tensor) -> Tensor:
    """Other finite values. A mask's zeros and infinities stay."""
    uneven = torch.arange(values.shape[-1] if values.ndim else 1, device=values.device).cos().squeeze()
    return torch.where((values == 0) | (values.abs() > 1e4), values, values * (1.5 + uneven.to(values.dtype)))


def unchanged(values: Tensor) -> Tensor:
    return values


class _Tainter(flow.Follower):
    """Taints the victim's entries wherever its integers turn into floating point, as in an embedding."""

    def __init__(self, victim: int, taint: Taint, weights: set[int]) -> None:
        super().__init__()
        self.victim, self.taint, self.weights = victim, taint, weights
        self.crossing: Place | None = None  # Where NaN first entered a value of both records.
        # Integers from tainted values, such as the choice of an expert.
        self._computed = WeakIdKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        with torch_private.without_torch_function():
            given = [
                t for t in tensors_in(args) if t.is_floating_point() and type(t) in (Tensor, nn.Parameter)
            ]
            traces = [trace for tensor in given if (trace := flow.trace_of(tensor))]
            if self.taint is not nan and traces:
                args = trees.mapped(self._without_zeros, args)
            elif name.removesuffix("_") in _FUSSY and traces and _is_fussy(name, kwargs or {}):
                args = (_finite(args[0]), *args[1:])
            result = super().__torch_dispatch__(func, types, args, kwargs)
            if name == "_is_all_true":  # A distribution validates its arguments.
                return torch.ones_like(result)
            computed = bool(traces) or any(tensor in self._computed for tensor in tensors_in(args))
            for made in tensors_in([result]):
                if computed and not made.is_floating_point():
                    self._computed[made] = True
                elif type(made) is Tensor and made.is_floating_point() and (trace := flow.trace_of(made)):
                    if not computed and not any(made is tensor for tensor in given):
                        self.apply_to(made, trace)
                    elif self.crossing is None and not trace.is_clean and made.isnan().any():
                        self.crossing = here(name)
        return result

    def apply_to(self, tensor: Tensor, trace: flow.Trace) -> None:
        if self.taint is not unchanged and tensor.layout == torch.strided and 0 not in tensor.stride():
            theirs = torch.from_numpy((trace.owners >> 1 == self.victim).reshape(-1)).view(trace.owners.shape)
            tensor.copy_(torch.where(theirs.to(tensor.device), self.taint(tensor), tensor))

    def _without_zeros(self, leaf: Any) -> Any:
        """Finite values would vanish behind a weight that is still zero."""
        is_weight = (
            isinstance(leaf, Tensor) and leaf.is_floating_point() and id(storage_of(leaf)) in self.weights
        )
        return torch.full_like(leaf, 0.1) if is_weight and not leaf.any() else leaf


def _is_fussy(name: str, kwargs: dict[str, Any]) -> bool:
    return name != "_to_copy" or not (kwargs.get("dtype") or torch.float32).is_floating_point


def _finite(tensor: Tensor) -> Tensor:
    finite = tensor.nan_to_num(0.5)
    flow.set_trace(finite, flow.trace_of(tensor))
    return finite


class Tainted(Observer):
    """The observer of a run on one or two records."""

    def __init__(self, survey: Survey, rows: int, victim: int, taint: Taint) -> None:
        first = survey.first
        super().__init__(first.structure, rows, first.reduction, {})
        self.survey, self.victim, self.scope = survey, victim, flow.Scope(rows)
        tensors = (*first.structure.topology.parameters, *first.structure.root.buffers())
        self._held = [storage_of(tensor) for tensor in tensors]
        self.tainter = _Tainter(victim, taint, set(map(id, self._held)))
        # Values of the other record that the traces do not vouch for.
        self.mixed: list[tuple[str, Tensor]] = []
        self.traced_stores: list[str] = []

    @property
    def is_certain(self) -> bool:
        """Whether NaN in the other record proves mixing. Some 16-bit kernels read past the end of a row."""
        crossing = self.tainter.crossing
        masked = crossing is None or any(part in crossing.operation for part in _PRODUCTS)
        return not masked and not self.survey.first.half_precision

    def prepared(self, arguments: Any) -> Any:
        """The model's arguments, which are changed in place."""
        for leaf, role in zip(trees.leaves(arguments), self.survey.input_roles(), strict=False):
            if isinstance(leaf, Tensor) and (self.rows == 1 or isinstance(role, int)):
                flow.set_trace(leaf, trace := self._by_rows(leaf, role))
                if leaf.is_floating_point():
                    self.tainter.apply_to(leaf.data, trace)
        return arguments

    def _by_rows(self, tensor: Tensor, role: Any) -> flow.Trace:
        one = self.rows == 1
        owners = own.everywhere(0, tensor.ndim) if one else own.along(range(self.rows), tensor.shape, role)
        return flow.Trace(self.scope, owners)

    def run(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        """A loss over the labelled records is sound while all are, and each step refuses it otherwise."""
        named = mean_losses.arguments_of(func, args, kwargs) if func in mean_losses.FUNCTIONS else None
        for tensor in (named["input"], named["target"]) if named and not self.scope.picked_tokens else ():
            if (trace := flow.trace_of(tensor)) and trace.ragged:
                flow.set_trace(tensor, dataclasses.replace(trace, ragged=False))
        return super().run(func, name, args, kwargs)

    def arrangement(self, arguments: dict[str, Any]) -> str | None:
        cells = mean_losses.traced(arguments)
        if cells is None or cells.worst == own.LOST:
            return mean_losses.RECORDS_FIRST
        found = mean_losses.arrangement_of(cells, mean_losses.targets_shape(arguments))
        return found if isinstance(found, str) else None

    def around_call(self) -> contextlib.AbstractContextManager[Any]:
        """The model's hooks too, in which FSDP2 moves and casts the inputs."""
        return self.tainter

    def observe(self, tap: Tap, args: Any, kwargs: Any) -> Any:
        module = tap.module
        if module is self.structure.root and not self.stack:
            return self.through(tap, args, kwargs)
        layouts = list(self.survey.layouts["module"][module].values()) if self.rows > 1 else []
        label = self.structure.label(module)
        if module in self.survey.first.rules:
            self._look(f"The input of {label}", (args, kwargs), {layout.inputs for layout in layouts})
        output = self.through(tap, args, kwargs)
        self._look(f"The output of {label}", output, {layout.outputs for layout in layouts})
        return output

    def _look(self, name: str, tree: Any, roles: set[tuple[Role, ...]]) -> None:
        """Where the survey knows the rows, a trace that has lost them starts afresh. NaN answers for that."""
        if len(roles) != 1:
            return
        with torch_private.without_torch_function(), torch_private.without_dispatch_modes():
            for leaf, role in zip(trees.leaves(tree), roles.pop(), strict=False):
                if not (isinstance(role, int) and type(leaf) is Tensor and leaf.is_floating_point()):
                    continue
                trace = flow.trace_of(leaf)
                doubtful = trace is not None and (trace.ragged or not trace.is_clean)
                if doubtful and leaf.shape[role : role + 1] == (self.rows,):
                    flow.set_trace(leaf, self._by_rows(leaf, role))
                    other = CallAxes((), ()).stacked(leaf.detach(), role, self.rows)[1 - self.victim]
                    self.mixed.append((name, _digest(other)))

    def note_stored(self) -> None:
        self.traced_stores = [
            name for name, buffer in self.structure.root.named_buffers() if flow.trace_of(buffer)
        ]
        super().note_stored()


def _digest(values: Tensor) -> Tensor:
    return values.float().abs().clamp(max=1e15).reshape(-1, *values.shape[-1:]).sum(-1)

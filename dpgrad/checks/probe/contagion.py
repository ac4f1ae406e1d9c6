"""Trial runs in which one record's values are all NaN: whether that reaches the other, or the model's state.

NaN passes through a weight of zero and through `detach`, and tells equal records apart. So it shows mixing
whatever the values are. Every tensor has a trace too, which shows what NaN cannot: a count of the whole batch
in the model's own loss.
"""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from dpgrad import torch_private, trees
from dpgrad.checks import flow
from dpgrad.checks.flow import owners as own
from dpgrad.checks.flow import targets
from dpgrad.checks.flow.follower import history, tensors_in
from dpgrad.checks.flow.owners import LOST, TOTAL, everywhere
from dpgrad.checks.flow.places import Place, here
from dpgrad.checks.flow.trace import storage_of
from dpgrad.checks.probe import independence, kept
from dpgrad.checks.probe.independence import Outputs
from dpgrad.checks.probe.recording import Observer
from dpgrad.checks.probe.survey import Survey
from dpgrad.checks.probe.trials import Trials
from dpgrad.errors import PrivacyError, raise_if_out_of_memory
from dpgrad.grad_sample import mean_losses, pools
from dpgrad.grad_sample.axes import CallAxes, Role, call_site
from dpgrad.grad_sample.inputs import Picker
from dpgrad.grad_sample.mean_losses import RECORDS_FIRST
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
        self.pools: dict[Any, int | None] = {}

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
        result = super().run(func, name, args, kwargs)
        if pools.may_pool(name, kwargs) and not (named or mean_losses.has_labels(args)):
            self._note_pool(func, args, kwargs, result)
        elif (
            pools.adds_zero(name, args) and isinstance(result, Tensor) and result.grad_fn and not result.ndim
        ):
            self.pools.setdefault(call_site(), None)
        return result

    def _note_pool(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        made = flow.trace_of(result) if isinstance(result, Tensor) and result.grad_fn else None
        summands = pools.summands_of(func, args, kwargs, result) if made and made.worst == TOTAL else None
        if summands and (trace := flow.trace_of(summands.values)) and trace.is_clean and not trace.ragged:
            site, dim = call_site(), trace.dim_of(range(self.rows), summands.values.shape)
            self.pools[site] = dim if self.pools.get(site, dim) == dim else None

    def arrangement(self, arguments: dict[str, Any]) -> str | None:
        cells = targets.traced(arguments)
        if cells is None or cells.worst == own.LOST:
            return mean_losses.RECORDS_FIRST
        found = targets.arrangement_of(cells, mean_losses.targets_shape(arguments))
        return found if isinstance(found, str) else None

    def around_call(self) -> contextlib.AbstractContextManager[Any]:
        """The model's hooks too, in which FSDP2 moves and casts the inputs."""
        return self.tainter

    def observe(self, tap: Tap, args: Any, kwargs: Any) -> Any:
        module = tap.module
        if module is self.structure.entry and not self.stack:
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
        for module in self.structure.names:
            kept.note(module)
        super().note_stored()


def _digest(values: Tensor) -> Tensor:
    return values.float().abs().clamp(max=1e15).reshape(-1, *values.shape[-1:]).sum(-1)


class _Run(NamedTuple):
    observer: Tainted
    leaves: list[Any]
    traces: list[flow.Trace | None]
    derived: set[int]  # The scalars whose whole gradient goes through other outputs.


def _run(trials: Trials, survey: Survey, arguments: Any, rows: int, victim: int, taint: Taint) -> _Run | None:
    """None if the model objects to the taint."""
    observer = Tainted(survey, rows, victim, taint)
    try:
        output = trials.pruned(trials.observed(observer, observer.prepared(arguments)))
    except PrivacyError:
        raise
    except Exception as error:
        raise_if_out_of_memory(error)
        trials.topology.reshard()
        return None
    for name in observer.traced_stores:
        independence.refuse_store(trials.structure, name)
    leaves = trees.leaves(output)
    live = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.grad_fn}
    ends = {leaf.grad_fn for leaf in live.values() if leaf.ndim}
    derived = {
        place
        for place, leaf in live.items()
        if not leaf.ndim
        and not any(hasattr(node, "variable") for node in history(leaf.grad_fn, ends.__contains__))
    }
    traces = [flow.trace_of(leaf) if isinstance(leaf, Tensor) else None for leaf in leaves]
    return _Run(observer, trees.leaves(trials.thinned(output, rows)), traces, derived)


def refuse_stores(trials: Trials, survey: Survey, pick: Picker) -> None:
    """For a batch of one record."""
    for taint in (nan, shifted):
        if (run := _run(trials, survey, pick([0]), 1, 0, taint)) is not None:
            independence.refuse_leaks(trials.structure, [survey.first.stored, run.observer.stored])
            return


class Contagion:
    """Each of two records is tainted in turn, because mixing may go one way only. Repeats alternate."""

    def __init__(self, trials: Trials, survey: Survey, pick: Picker, pair: list[int]) -> None:
        self.trials, self.survey, self.pick, self.pair = trials, survey, pick, pair
        victims = [trials.repeats % 2] if trials.repeats else [0, 1]
        self.with_nan = {victim: self._tainted(victim, nan) for victim in victims}
        stores = [run.observer.stored for run in self.with_nan.values() if run is not None]
        independence.refuse_leaks(trials.structure, [survey.first.stored, *stores])
        self.first = self.with_nan[victims[0]] or self._tainted(0, unchanged)
        found = {} if self.first is None else self.first.observer.mean_losses
        self.mean_losses: dict[nn.Module, list[str | None]] = {
            module: calls for module, calls in found.items() if set(calls) != {RECORDS_FIRST}
        }

    def _tainted(self, victim: int, taint: Taint) -> _Run | None:
        return _run(self.trials, self.survey, self.pick(self.pair), 2, victim, taint)

    def refuse_mixing(self, outputs: Outputs) -> None:
        """This also tells `outputs` what the traces show."""
        for victim, run in self.with_nan.items():
            usable = run is not None and len(run.leaves) == len(outputs.pair)
            culprit = self._reached(outputs, run, outputs.pair, victim) if run and usable else None
            crossing = run.observer.tainter.crossing if run else None
            proved = culprit and run and run.observer.is_certain and self._is_finite()
            if outputs.seedable and not proved and (culprit or not usable):
                culprit = self._moved(outputs, victim)
            if culprit:
                independence.refuse_mixing(culprit, crossing)
        outputs.pools = {} if self.first is None else self.first.observer.pools
        outputs.rearranges = self.first is None or self.first.observer.scope.rearranged
        if self.first is not None and len(self.first.traces) == len(outputs.pair):
            outputs.traces = {place: trace for place, trace in enumerate(self.first.traces) if trace}
            outputs.derived = {
                p for p in self.first.derived if p in outputs.traces and outputs.traces[p].worst == TOTAL
            }
        else:  # Nothing is known, except what the values showed.
            lost = flow.Trace(flow.Scope(2), everywhere(LOST, 0))
            outputs.traces = dict.fromkeys(outputs.roles, lost)

    def _is_finite(self) -> bool:
        """Whether the records have no NaN of their own."""
        sums = self.survey.recordings[self.survey.rows.index(2)].absolute_sums.values()
        return not any(math.isnan(total) for _, total in sums)

    def _reached(self, outputs: Outputs, run: _Run, plain: list[Any], victim: int) -> str | None:
        inner = (name for name, values in run.observer.mixed if values.isnan().any())
        return next(itertools.chain(inner, self._differing(outputs, run.leaves, plain, victim)), None)

    def _differing(self, outputs: Outputs, found: list[Any], plain: list[Any], victim: int) -> list[str]:
        tolerance = self.survey.tolerance if outputs.seedable else torch.inf
        names = []
        for place in outputs.batched:
            before, after = (outputs.rows_of(run, place, 2)[1 - victim] for run in (plain, found))
            names += [outputs.name(place)] * independence.differ(before, after, tolerance)
        return names

    def _moved(self, outputs: Outputs, victim: int) -> str | None:
        """The second opinion: other finite values for the victim, and no weight left at zero."""
        plain, moved = (self._tainted(victim, taint) for taint in (unchanged, shifted))
        if plain is None or moved is None or len(plain.leaves) != len(moved.leaves):
            return None
        independence.refuse_leaks(self.trials.structure, [plain.observer.stored, moved.observer.stored])
        pairs = zip(plain.observer.mixed, moved.observer.mixed, strict=False)
        inner = (
            name
            for (name, before), (other, after) in pairs
            if name == other and independence.differ(before, after, self.survey.tolerance / 5)
        )
        return next(
            itertools.chain(inner, self._differing(outputs, moved.leaves, plain.leaves, victim)), None
        )

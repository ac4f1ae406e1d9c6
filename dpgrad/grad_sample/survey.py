"""Finds where the records lie in every call of a forward pass, by running it on 5, 2 and 3 of them.

A dimension holds the records if it grows with their number. Nothing is assumed from its position, so
flattened tokens, time-first tensors and a length equal to the batch size are all read correctly.
"""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.weak import WeakIdKeyDictionary

from dpgrad import torch_private
from dpgrad.distributed import tensor_parallel
from dpgrad.distributed.topology import local_part
from dpgrad.errors import PrivacyError
from dpgrad.grad_sample import record_loss, trees
from dpgrad.grad_sample.axes import Kind, Layout, Role, call_site, ranks_of
from dpgrad.grad_sample.plan import Structure
from dpgrad.grad_sample.shared import in_place, is_constant
from dpgrad.grad_sample.steady import Steady
from dpgrad.grad_sample.tap import Tap
from dpgrad.layers import Rule
from dpgrad.layers.replay import verify

_PLAIN = (type(None), bool, int, float, str, slice, type(...), torch.dtype, torch.device, torch.memory_format)
_SELECTIONS = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "randperm"}


class _Shape(NamedTuple):
    sizes: tuple[int, ...]
    value: float | None = None  # Of a scalar that a module returns.


@dataclass
class _Seen:
    inputs: list[Any]
    outputs: list[Any]
    routed: bool  # Whether an input's rows were picked or ordered by the data.


class Trace(Steady):
    """What one forward pass did. It is the observer of every module's tap, and sees every operation."""

    def __init__(self, structure: Structure, rules: dict[nn.Module, Rule], rows: int, reduction: str) -> None:
        super().__init__()
        self.structure, self.rules, self.rows, self.reduction = structure, rules, rows, reduction
        # By kind of call ("operation", "module" or "rule"), module and key.
        self.seen: dict[tuple[str, Any, Any], list[_Seen]] = defaultdict(list)
        self.users: dict[int, set[tuple[nn.Module, ...]]] = defaultdict(set)  # The stack at each use.
        self.rejected: set[nn.Module] = set()  # Their rule turned a call down.
        self.verified: dict[nn.Module, list[int] | PrivacyError] = {}  # What users' samplers cover.
        self.splits: dict[nn.Module, tensor_parallel.Split | None] = {}
        self.boundaries: set[nn.Module] = set()  # Run by a reentrant checkpoint.
        self.masses: dict[nn.Module, float] = {}  # Of each module's first output, in order of return.
        self.half_precision = False
        self.output: Any = None
        self.buffers: dict[str, Tensor] = {}
        self._with_loss = set(record_loss.outermost_models(structure.root))
        self._stack: list[nn.Module] = []
        self._grad_modes = [True]
        self._indices: dict[int, int] = {}
        self._routed = WeakIdKeyDictionary()  # Tensor -> depth of the module in which it was routed.

    def run(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        with torch_private.without_torch_function():
            leaves, outputs = trees.leaves((args, kwargs)), trees.leaves(result)
            made = [leaf for leaf in (leaves[:1] if in_place(name) else outputs) if isinstance(leaf, Tensor)]
            if not made:
                return result
            depths = self._routing_depths(leaves)
            seen = _Seen(_described(leaves), _described(outputs), bool(depths))
            self.seen["operation", None, (call_site(), ranks_of(leaves))].append(seen)
            if _routes(name, leaves, kwargs):
                depths.append(len(self._stack))
            for tensor in made:
                self.half_precision |= tensor.dtype in (torch.bfloat16, torch.float16)
                if depths:
                    self._routed[tensor] = min(depths)
            if not is_constant(name) and any(tensor.is_floating_point() for tensor in made):
                for leaf in leaves:
                    if id(leaf) in self._indices:
                        self.users[self._indices[id(leaf)]].add(tuple(self._stack))
        return result

    def _routing_depths(self, leaves: list[Any]) -> list[int]:
        return [self._routed[leaf] for leaf in leaves if isinstance(leaf, Tensor) and leaf in self._routed]

    def observe(self, tap: Tap, args: Any, kwargs: Any) -> Any:
        module = tap.module
        with torch_private.without_torch_function():
            if not self._stack or module in self.structure.topology.units:
                for owner, name, index in self.structure.slots(module):
                    self._indices[id(torch_private.own_parameters(owner)[name])] = index
            if self._grad_modes[-1] and not torch.is_grad_enabled():
                self.boundaries.add(module)
            site, calls = call_site(), {"module": trees.leaves((args, kwargs))}
            if module in self.rules:
                activations = tap.positional(args, kwargs)
                if activations is not None and self.rules[module].accepts(module, activations):
                    calls["rule"] = activations
                else:
                    self.rejected.add(module)
            entered = {
                kind: _Seen(_described(leaves), [], bool(self._routing_depths(leaves)))
                for kind, leaves in calls.items()
            }
        self._stack.append(module)
        self._grad_modes.append(torch.is_grad_enabled())
        try:
            if module in self._with_loss:
                output = tap.forward(self.rows, self.reduction, args, kwargs)
            else:
                output = tap.__wrapped__(*args, **kwargs)
        finally:
            self._stack.pop()
            self._grad_modes.pop()
        with torch_private.without_torch_function():
            outputs = _described(trees.leaves(output), values=True)
            for kind, seen in entered.items():
                seen.outputs = outputs
                self.seen[kind, module, (site, ranks_of(calls[kind]))].append(seen)
            self._leave(module, output)
            if "rule" in calls:
                self._check_rule(module, calls["rule"], output)
        return output

    def _leave(self, module: nn.Module, output: Any) -> None:
        for tensor in trees.tensors(output):
            if tensor.is_floating_point() and tensor.ndim and module not in self.masses:
                self.masses[module] = float(local_part(tensor.detach()).abs().sum(dtype=torch.float64))
            if self._routed.get(tensor, 0) > len(self._stack):
                # Values are taken to be back in their rows, which verification tests. Indices never are.
                self._routed[tensor] = len(self._stack)
                if tensor.is_floating_point():
                    del self._routed[tensor]

    def _check_rule(self, module: nn.Module, activations: list[Any], output: Any) -> None:
        rule, label = self.rules[module], self.structure.label(module)
        if not isinstance(output, Tensor) or not activations:
            self.rejected.add(module)
            return
        self.splits[module] = tensor_parallel.split_of(label, module, activations[0], output)
        if rule.by_user and module not in self.verified and output.ndim:
            inputs = [value.detach() if isinstance(value, Tensor) else value for value in activations]
            try:
                with torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda tensor: tensor):
                    covered = verify(rule, label, module, inputs, output.detach())
                self.verified[module] = [self._indices[id(parameter)] for parameter in covered]
            except PrivacyError as error:
                self.verified[module] = error
            except Exception as error:
                self.verified[module] = PrivacyError(
                    f"The sampler for {label} failed with {error!r}. Correct it, or remove it to use the "
                    "general fallback."
                )
                self.verified[module].__cause__ = error  # type: ignore[union-attr]


def _routes(name: str, leaves: list[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the operation picks or orders entries across the first dimension, by their values."""
    if name in ("sort", "argsort", "topk"):
        place = 2 if name == "topk" else 1
        given = leaves[place] if len(leaves) - len(kwargs) > place else kwargs.get("dim", -1)
        return leaves[0].ndim > 0 and given % leaves[0].ndim == 0
    if name == "__getitem__":
        return isinstance(leaves[1], Tensor) and leaves[1].dtype == torch.bool if leaves[1:] else False
    return name in _SELECTIONS or (name == "where" and len(leaves) == 1)


def _described(leaves: Sequence[Any], *, values: bool = False) -> list[Any]:
    described: list[Any] = []
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            scalar = values and leaf.ndim == 0 and leaf.requires_grad
            described.append(_Shape(tuple(leaf.shape), float(leaf.detach()) if scalar else None))
        elif isinstance(leaf, PackedSequence):
            described.append(Kind.PACKED)
        elif isinstance(leaf, slice):
            described.append(repr(leaf))
        else:
            described.append(
                leaf if isinstance(leaf, _PLAIN) else Kind.FIXED if callable(leaf) else Kind.OPAQUE
            )
    return described


class Survey:
    """The layouts that the traces agree on. The first trace's records are those of the others together."""

    def __init__(self, traces: list[Trace]) -> None:
        self.traces, self.first = traces, traces[0]
        self.rows = [trace.rows for trace in traces]
        fast_products = torch.backends.cuda.matmul.fp32_precision == "tf32"
        on_gpu = self.first.structure.topology.device.type != "cpu"  # Convolutions use TF32 by default.
        self.tolerance = 5e-2 if self.first.half_precision else 5e-3 if fast_products or on_gpu else 1e-4
        self.layouts: dict[str, dict[Any, dict[Any, Layout]]] = defaultdict(lambda: defaultdict(dict))
        for key in dict.fromkeys(key for trace in traces for key in trace.seen):
            self.layouts[key[0]][key[1]][key[2]] = self._layout([trace.seen.get(key, []) for trace in traces])

    def _layout(self, runs: list[list[_Seen]]) -> Layout:
        model = next(run[0] for run in runs if run)
        layouts = set()
        flat = False
        with contextlib.suppress(ValueError):  # The runs made different calls.
            for calls in zip(*runs, strict=True):
                sides = [
                    [(self.role(leaf), leaf[0]) for leaf in zip(*side, strict=True)]
                    for side in ([seen.inputs for seen in calls], [seen.outputs for seen in calls])
                ]
                layout = Layout(*(tuple(role for role, _ in side) for side in sides))  # type: ignore[arg-type]
                layouts.add(None if layout.has_records and any(seen.routed for seen in calls) else layout)
                flat |= any(
                    isinstance(role, int) and leaf.sizes[role] != self.rows[0]
                    for side in sides
                    for role, leaf in side
                )
            if len(layouts) == 1 and (agreed := layouts.pop()) is not None:
                return agreed._replace(flat=flat)
        return Layout((Kind.IRREGULAR,) * len(model.inputs), (Kind.IRREGULAR,) * len(model.outputs))

    def returns_unbatched(self, module: nn.Module) -> bool:
        """Whether the module returns a tensor with one row, whatever the number of records."""
        outputs = (seen.outputs for key, run in self.first.seen.items() if key[1] is module for seen in run)
        return any(
            isinstance(leaf, _Shape) and leaf.sizes[:1] == (1,) for leaves in outputs for leaf in leaves
        )

    def role_of(self, leaves: Sequence[Any]) -> Role:
        return self.role(_described(leaves, values=True))

    def role(self, leaves: Sequence[Any]) -> Role:
        first = leaves[0]
        if any(type(leaf) is not type(first) for leaf in leaves):
            return Kind.IRREGULAR
        if isinstance(first, Kind):
            return first
        if not isinstance(first, _Shape):
            if all(leaf == first for leaf in leaves):
                return Kind.FIXED
            return Kind.COUNT if type(first) is int and self._proportional(leaves) else Kind.IRREGULAR
        if any(len(leaf.sizes) != len(first.sizes) for leaf in leaves):
            return Kind.IRREGULAR
        if first.value is not None:
            return self._scalar_role([leaf.value or 0.0 for leaf in leaves])
        columns = list(zip(*(leaf.sizes for leaf in leaves), strict=True))
        growing = [dim for dim, sizes in enumerate(columns) if self._proportional(sizes)]
        if len(growing) == 1:  # Another dimension may be as long as the longest record.
            others = (sizes for dim, sizes in enumerate(columns) if dim != growing[0])
            return growing[0] if all(sizes[0] == max(sizes[1:]) for sizes in others) else Kind.IRREGULAR
        return Kind.FIXED if all(leaf.sizes == first.sizes for leaf in leaves) else Kind.IRREGULAR

    def _proportional(self, sizes: Sequence[int]) -> bool:
        each = sizes[0] // self.rows[0]
        return len(sizes) > 1 and each > 0 and list(sizes) == [each * rows for rows in self.rows]

    def _scalar_role(self, values: list[float]) -> Kind:
        if len(values) == 1:
            return Kind.MEAN
        whole, *parts = values
        mean = sum(part * rows for part, rows in zip(parts, self.rows[1:], strict=True)) / self.rows[0]
        allowed = self.tolerance * max(map(abs, values))
        if not abs(whole - mean) > allowed:
            return Kind.MEAN
        return Kind.SUM if abs(whole - sum(parts)) <= allowed else Kind.IRREGULAR

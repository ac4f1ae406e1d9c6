"""Records one plain forward pass: each call of a module or an operation, with the shapes it saw."""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.weak import WeakIdKeyDictionary

from dpgrad import torch_private, trees
from dpgrad.checks.probe.repeatable import Unwritten
from dpgrad.distributed import tensor_parallel
from dpgrad.distributed.topology import local_part
from dpgrad.errors import PrivacyError, raise_if_out_of_memory
from dpgrad.forms import wide
from dpgrad.generators import generators_of, states_of
from dpgrad.grad_sample import mean_losses
from dpgrad.grad_sample.axes import Kind, call_site, ranks_of
from dpgrad.grad_sample.mean_losses import Averaging
from dpgrad.grad_sample.plan import Structure
from dpgrad.grad_sample.taps.copies import in_place, is_constant
from dpgrad.grad_sample.taps.tap import Tap
from dpgrad.layers import Rule
from dpgrad.layers.replay import verify

_PLAIN = (type(None), bool, int, float, str, slice, type(...), torch.dtype, torch.device, torch.memory_format)
_SELECTIONS = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "randperm"}


class Shape(NamedTuple):
    sizes: tuple[int, ...]
    value: float | None = None  # Of a scalar that a module returns.


@dataclass
class Seen:
    inputs: list[Any]
    outputs: list[Any]
    # For each operation that picked or ordered an input's rows: among how many entries, and how many it took.
    routed: frozenset[tuple[int, int]]
    untracked: bool = False


class _Routing(NamedTuple):
    depth: int  # Of the module in which it happened.
    sizes: frozenset[tuple[int, int]]  # As in `Seen`.

    @staticmethod
    def joined(routings: Sequence["_Routing"]) -> "_Routing":
        depth = min((routing.depth for routing in routings), default=0)
        return _Routing(depth, frozenset().union(*(routing.sizes for routing in routings)))


class Observer(Unwritten):
    """Every module's tap reports to it in a trial run. It takes the model's own mean losses per record."""

    def __init__(
        self, structure: Structure, rows: int, reduction: str, known: dict[nn.Module, list[str | None]]
    ) -> None:
        super().__init__(structure)
        self.rows, self.reduction, self._known = rows, reduction, known
        self.stack: list[nn.Module] = []
        self.mean_losses: dict[nn.Module, list[str | None]] = defaultdict(
            list
        )  # By the module that calls them.
        self.targets: list[int] = []  # How many each of the model's losses over classes counted.
        self._with_loss = set(mean_losses.outermost_models(structure.entry))

    def run(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        if func in mean_losses.FUNCTIONS and (named := mean_losses.arguments_of(func, args, kwargs)):
            with torch_private.without_torch_function():
                self.targets.append(int((named["target"] != named.get("ignore_index", -100)).sum()))
        if not self.stack or (arguments := mean_losses.is_free_mean(func, args, kwargs)) is None:
            return super().run(func, name, args, kwargs)
        arrangement = self.arrangement(arguments)
        self.mean_losses[self.stack[-1]].append(arrangement)
        arrangement = arrangement if mean_losses.fits(arguments, self.rows) else None  # It was a first guess.
        return mean_losses.in_order(func, arguments, arrangement, Averaging(self.rows, self.reduction))

    def arrangement(self, arguments: dict[str, Any]) -> str | None:
        known = self._known.get(self.stack[-1], [mean_losses.RECORDS_FIRST])
        return known[min(len(self.mean_losses[self.stack[-1]]), len(known) - 1)]

    def around_call(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def observe(self, tap: Tap, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def through(self, tap: Tap, args: Any, kwargs: Any) -> Any:
        self.stack.append(tap.module)
        try:
            if tap.module in self._with_loss:
                return mean_losses.with_labels(tap.plain, args, kwargs, Averaging(self.rows, self.reduction))
            return tap.plain(*args, **kwargs)
        finally:
            self.stack.pop()

    def count_and_drop(self, tensor: Tensor) -> None:
        """Takes the place of saving a tensor for backward."""


class Recording(Observer):
    """What one forward pass did. It sees every module's call, and every operation."""

    def __init__(
        self,
        structure: Structure,
        rules: dict[nn.Module, Rule],
        rows: int,
        reduction: str,
        known: dict[nn.Module, list[str | None]],
    ) -> None:
        super().__init__(structure, rows, reduction, known)
        self.rules = rules
        # By kind of call ("operation", "draw", "module" or "rule"), module and key.
        self.seen: dict[tuple[str, Any, Any], list[Seen]] = defaultdict(list)
        self.users: dict[int, set[tuple[nn.Module, ...]]] = defaultdict(set)  # The stack at each use.
        self.rejected: set[nn.Module] = set()  # Their rule turned a call down.
        self.verified: dict[nn.Module, list[int] | PrivacyError] = {}  # What users' samplers cover.
        self.splits: dict[nn.Module, tensor_parallel.Split | None] = {}
        self.boundaries: set[nn.Module] = set()  # Run by a reentrant checkpoint.
        self.checkpointing: set[nn.Module] = set()  # Their own forward starts a checkpoint.
        # The size and the absolute sum of each module's first input and output, in order of time.
        self.absolute_sums: dict[tuple[nn.Module, str], tuple[int, float]] = {}
        self.saved_bytes = 0
        self._storages = WeakIdKeyDictionary()  # Those that are counted already, or hold weights.
        self.half_precision = False
        self.for_plan = True
        self.arguments: list[Any] = []
        self.output: Any = None
        self.draws = False  # Whether it used Python's or NumPy's chance.
        self._grad_modes = [True]
        self._indices: dict[int, int] = {}
        self._routed = WeakIdKeyDictionary()  # Each tensor's `_Routing`.

    def run(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        result = super().run(func, name, args, kwargs)
        made = [
            leaf for leaf in trees.leaves(args[:1] if in_place(name) else result) if isinstance(leaf, Tensor)
        ]
        if not made:
            return result
        with torch_private.without_torch_function():
            leaves = trees.leaves((args, kwargs))
            routings = self._routings(leaves)
            # Only an operation on floating-point values may meet `RecordCopies`.
            if self.for_plan and any(map(_is_inexact, leaves)):
                untracked = self._grad_modes[-1] and not torch.is_grad_enabled()
                sizes = _Routing.joined(routings).sizes
                seen = Seen(described(leaves), described(trees.leaves(result)), sizes, untracked)
                self.seen["operation", None, (call_site(), ranks_of(leaves))].append(seen)
            if _routes(name, leaves, kwargs):
                among = sum(leaf.numel() for leaf in leaves if isinstance(leaf, Tensor))
                routings.append(_Routing(len(self.stack), frozenset([(among, made[0].numel())])))
            for tensor in made:
                self.half_precision |= tensor.dtype in (torch.bfloat16, torch.float16)
                if routings:
                    self._routed[tensor] = _Routing.joined(routings)
            if not is_constant(name) and any(tensor.is_floating_point() for tensor in made):
                for leaf in leaves:
                    if id(leaf) in self._indices:
                        self.users[self._indices[id(leaf)]].add(tuple(self.stack))
                        self.checkpointing.update(self._starting_checkpoints())
        return result

    def drawn(self, result: Any) -> None:
        with torch_private.without_torch_function():
            self.seen["draw", None, call_site()].append(
                Seen([], described(trees.leaves(result)), frozenset())
            )

    def _starting_checkpoints(self) -> Iterator[nn.Module]:
        modules, inside = reversed(self.stack), False
        frame: Any = sys._getframe()
        while frame := frame.f_back:
            inside |= frame.f_globals.get("__name__") == "torch.utils.checkpoint"
            if frame.f_code is Recording.observe.__code__:
                module = next(modules)
                if inside:
                    yield module
                inside = False

    def _routings(self, leaves: list[Any]) -> list[_Routing]:
        tensors = (leaf for leaf in leaves if isinstance(leaf, Tensor)) if self._routed else ()
        return [self._routed[tensor] for tensor in tensors if tensor in self._routed]

    def observe(self, tap: Tap, args: Any, kwargs: Any) -> Any:
        module = tap.module
        with torch_private.without_torch_function():
            if not self.stack or module in self.structure.topology.units:
                for owner, name, index in self.structure.slots(module):
                    parameter = torch_private.own_parameters(owner)[name]
                    self._indices[id(parameter)] = index
                    self._storages[local_part(parameter.detach()).untyped_storage()] = True
            self._weigh(module, "input", (args, kwargs))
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
                kind: Seen(described(leaves), [], _Routing.joined(self._routings(leaves)).sizes)
                for kind, leaves in calls.items()
            }
        generators = [] if self.stack else generators_of(module.modules())
        states = states_of(generators)
        self._grad_modes.append(torch.is_grad_enabled())
        try:
            output = self.through(tap, args, kwargs)
        finally:
            self._grad_modes.pop()
        self.draws |= states != states_of(generators)
        with torch_private.without_torch_function():
            outputs = described(trees.leaves(output), values=True)
            for kind, seen in entered.items():
                seen.outputs = outputs
                self.seen[kind, module, (site, ranks_of(calls[kind]))].append(seen)
            self._leave(module, output)
            if "rule" in calls and self.for_plan:
                self._check_rule(module, calls["rule"], output)
        return output

    @property
    def reached(self) -> set[nn.Module]:
        return {module for kind, module, _ in self.seen if kind == "module"}

    def count_and_drop(self, tensor: Tensor) -> None:
        if not self.for_plan:
            return
        with torch_private.without_torch_function(), torch.no_grad():
            local = local_part(tensor)
            if local.layout == torch.strided and not local.is_nested:
                storage = local.untyped_storage()
                self.saved_bytes += 0 if storage in self._storages else storage.nbytes()
                self._storages[storage] = True

    def _weigh(self, module: nn.Module, side: str, tree: Any) -> None:
        tensor = next((t for t in trees.tensors(tree) if t.is_floating_point() and t.ndim), None)
        if tensor is not None and tensor.layout == torch.strided and (module, side) not in self.absolute_sums:
            values = local_part(tensor.detach())
            absolute_sum = torch.linalg.vector_norm(values, 1, dim=-1, dtype=wide(values.dtype)).sum()
            self.absolute_sums[module, side] = values.numel(), float(absolute_sum)

    def _leave(self, module: nn.Module, output: Any) -> None:
        self._weigh(module, "output", output)
        for tensor in trees.tensors(output):
            if tensor in self._routed and self._routed[tensor].depth > len(self.stack):
                # Values are taken to be back in their rows, which verification tests. Indices never are.
                self._routed[tensor] = self._routed[tensor]._replace(depth=len(self.stack))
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
                raise_if_out_of_memory(error)
                self.verified[module] = PrivacyError(
                    f"The sampler for {label} failed with {error!r}. Correct it, or remove it to use the "
                    "general fallback."
                )
                self.verified[module].__cause__ = error  # type: ignore[union-attr]


def _is_inexact(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())


def _routes(name: str, leaves: list[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the operation picks or orders entries across the first dimension, by their values."""
    if name in ("sort", "argsort", "topk"):
        place = 2 if name == "topk" else 1
        given = leaves[place] if len(leaves) - len(kwargs) > place else kwargs.get("dim", -1)
        return leaves[0].ndim > 0 and given % leaves[0].ndim == 0
    if name == "__getitem__":
        return isinstance(leaves[1], Tensor) and leaves[1].dtype == torch.bool if leaves[1:] else False
    return name in _SELECTIONS or (name == "where" and len(leaves) == 1)


def described(leaves: Sequence[Any], *, values: bool = False) -> list[Any]:
    found: list[Any] = []
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            scalar = values and leaf.ndim == 0 and leaf.requires_grad
            found.append(Shape(tuple(leaf.shape), float(leaf.detach()) if scalar else None))
        elif isinstance(leaf, PackedSequence):
            found.append(Kind.PACKED)
        elif isinstance(leaf, slice):
            found.append(repr(leaf))
        else:
            found.append(leaf if isinstance(leaf, _PLAIN) else Kind.FIXED if callable(leaf) else Kind.OPAQUE)
    return found

"""How each parameter of a model gets its per-record gradient, for one kind of input."""

import copy
import functools
import operator
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import nn

from dpgrad import torch_private
from dpgrad.distributed import Topology
from dpgrad.distributed.tensor_parallel import Split
from dpgrad.errors import PrivacyError
from dpgrad.grad_sample.axes import CallAxes, Role
from dpgrad.grad_sample.mean_losses import RECORDS_FIRST
from dpgrad.layers import Rule
from dpgrad.layers.registry import Setting

# A parameter's place in a module's table, and its index in the topology.
Slot = tuple[nn.Module, str, int]
# The keys that lead to one of the model's outputs.
Path = tuple[Any, ...]
_CONTAINERS = nn.ModuleDict, nn.ModuleList, nn.ParameterDict, nn.ParameterList
_shape_of = operator.attrgetter("shape")
_REPLACED = (
    "The model's modules or parameters were replaced after it was made private ({}). Add adapters, resize "
    "embeddings and apply `fully_shard` first, and make the model private last."
)


def callable_among(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """All but torch's containers, which are half of the modules of a model with adapters."""
    return [module for module in modules if type(module) not in _CONTAINERS]


def _is_key(module: nn.Module) -> bool:
    """A torchmetrics metric's hash changes with its state. It counts as code of the module that calls it."""
    return type(module).__hash__ is object.__hash__ or bool(torch_private.own_parameters(module))


def _keys_below(module: nn.Module) -> list[nn.Module]:
    return [key for child in module.children() for key in ([child] if _is_key(child) else _keys_below(child))]


class Structure:
    """The modules of a model, and the slots in which its parameters sit."""

    def __init__(self, topology: Topology) -> None:
        self.topology, self.root = topology, topology.root
        self.entry = self.root  # The module that the program calls.
        self.names = {module: name for name, module in self.root.named_modules() if self._is_member(module)}
        index_of = {id(parameter): index for index, parameter in enumerate(topology.parameters)}
        self.own: dict[nn.Module, list[Slot]] = {
            module: [
                (module, name, index_of[id(parameter)])
                for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
            ]
            for module in self.names
        }
        self.callable = callable_among(self.names)
        self.checkpointable = [module for module in self.names if "gradient_checkpointing" in dir(module)]
        self.parents: dict[nn.Module, nn.Module] = {}
        for module in self.names:
            for child in _keys_below(module):
                self.parents.setdefault(child, module)
        self._attributes = [vars(module) for module in self.names]
        self._children = [table.copy() for table in map(torch_private.modules_in, self._attributes)]
        slots = (slot for slots in self.own.values() for slot in slots)
        self._unsharded = [slot for slot in slots if topology.places[slot[2]].unit is None]
        self._shapes = list(map(_shape_of, topology.parameters))
        self._homes = [vars(module) for module, _, _ in self._unsharded]

    def entered_at(self, module: nn.Module) -> "Structure":
        entered = copy.copy(self)
        entered.entry = module
        return entered

    def _is_member(self, module: nn.Module) -> bool:
        return module is self.root or _is_key(module)

    def with_other_children(self) -> nn.Module | None:
        """A module in which another has been replaced. Each step asks first, so a GPU waits for this."""
        if list(map(torch_private.modules_in, self._attributes)) == self._children:
            return None
        if list(filter(self._is_member, self.root.modules())) == list(self.names):
            return None
        pairs = zip(self.names, self._children, strict=True)
        return next(module for module, children in pairs if torch_private.own_modules(module) != children)

    def replaced_slots(self) -> list[Slot]:
        parameters, tables = self.topology.parameters, map(torch_private.parameters_in, self._homes)
        pairs = zip(self._unsharded, tables, strict=True)
        return [slot for slot, table in pairs if table.get(slot[1]) is not parameters[slot[2]]]

    def refuse_changes(self) -> None:
        if (module := self.with_other_children()) is not None:
            raise PrivacyError(_REPLACED.format(f"in {self.label(module)}"))
        changed = [index for _, _, index in self.replaced_slots()]
        if (shapes := list(map(_shape_of, self.topology.parameters))) != self._shapes:
            changed += [index for index, shape in enumerate(shapes) if shape != self._shapes[index]]
        if changed:
            raise PrivacyError(_REPLACED.format(f"`{self.topology.names[changed[0]]}`"))

    def label(self, module: nn.Module) -> str:
        name = self.names[module]
        return f"`{name}` ({type(module).__name__})" if name else f"the model ({type(module).__name__})"

    def slots(self, module: nn.Module) -> list[Slot]:
        return [slot for member in module.modules() for slot in self.own.get(member, ())]

    def owners(self, index: int) -> list[nn.Module]:
        return [module for module, slots in self.own.items() if any(slot[2] == index for slot in slots)]

    def lineage(self, module: nn.Module) -> list[nn.Module]:
        """The module and its ancestors, nearest first."""
        return [module, *self.lineage(self.parents[module])] if module in self.parents else [module]


@dataclass
class Site:
    """What a module's tap does. With nothing set, it only calls the module."""

    # A rule gives the forms of the parameters in `covered`.
    rule: Rule | None = None
    covered: list[Slot] = field(default_factory=list)
    split: Split | None = None
    # The module runs once per record, each time with its own copy of these parameters.
    per_record: list[Slot] | None = None
    # While the module runs, these parameters are `RecordCopies` tensors.
    copied: list[Slot] = field(default_factory=list)
    # Its own forward starts a checkpoint, so the recomputation does not come through the tap.
    recomputes: bool = False
    # `RecordCopies` outputs would be lost on leaving the module, so they are expanded to the batch.
    expands: bool = False
    # The module is a transformers model, whose loss is to be taken per record.
    has_loss: bool = False
    # Its own code calls torch's mean losses, whose targets lie so. They are taken per record too.
    mean_losses: list[str | None] = field(default_factory=list)
    # Compiled code counts the rows for those along this dimension of the first argument, if it has them.
    rows_dim: int | None = None
    # The layout of each call, by `call_site()`; and the one layout, if all calls agree.
    layouts: dict[Any, CallAxes] = field(default_factory=dict)
    layout: CallAxes | None = None

    @property
    def only_mean_losses(self) -> bool:
        others = self.rule or self.copied or self.expands or self.has_loss or self.per_record is not None
        return self.rows_dim is not None and not others

    @property
    def only_rule(self) -> bool:
        return self.per_record is None and not (
            self.copied or self.expands or self.has_loss or self.mean_losses
        )


class Output(NamedTuple):
    """How one of the model's outputs depends on the records."""

    role: Role
    time_first: bool = False
    coupled: Any = None  # The checks' cause, if a scalar is no sum of per-record terms.


@dataclass
class Plan:
    indices: list[int]  # The trainable parameters.
    sites: dict[nn.Module, Site] = field(default_factory=dict)
    operations: dict[Any, CallAxes] = field(default_factory=dict)  # Of those on `RecordCopies`.
    shared_draws: set[Any] = field(default_factory=set)  # The call sites that draw once for all records.
    uses: Counter[int] = field(default_factory=Counter)  # The forms that one backward gives a parameter.
    written_out: set[int] = field(default_factory=set)  # Whose `RecordCopies` got a gradient themselves.
    shares_casts: bool = True  # Whether one cast of a parameter serves all records, as none is written to.
    outputs: dict[Path, Output] = field(default_factory=dict)  # Except constant ones.
    unsplit: set[Path] = field(default_factory=set)  # Lists of outputs that no trial has verified.
    pools: dict[Any, int | None] = field(default_factory=dict)  # As `pools.InModel` takes them.
    reached: set[nn.Module] = field(default_factory=set)  # The modules that its trial runs called.
    checked_at: int = 0  # The last step at which the model was found not to mix records.
    states: list[Any] = field(default_factory=list)  # The latest attributes and numbers with which it was.
    node_counts: set[int] = field(default_factory=set)  # Of the autograd graphs that it was checked to make.
    # For each forward pass on a microbatch: the lengths at which each padding did not matter.
    widest: dict[int, dict[int, int]] = field(default_factory=dict)
    rows: int = 0  # Of the batch on which it was made.
    for_many: bool = False  # Whether it was verified on more than one record.
    input_sizes: list[int] = field(default_factory=list)  # Per row of that batch.
    input_dims: dict[int, int] = field(default_factory=dict)  # As `inputs.dims_of_rows` gives them.
    arrivals: list[int] = field(default_factory=list)  # The parameter of each form, in backward's order.
    # Per row: the bytes of the forms that one pass holds, of the largest one, and those that autograd saves.
    held_bytes: float = 0
    largest_bytes: float = 0
    saved_bytes: float = 0
    half_precision: bool = False  # Whether any of its arithmetic is in 16 bits.
    outgrows_activations: bool | None = None  # What the ranks make of those sizes, once they have.
    overwrites_gradients: bool = False  # Whether backward changes a layer's backprop, which is then copied.

    def with_branches_of(self, earlier: "Plan") -> "Plan":
        """With what an earlier plan proved about layers that this one's trial runs did not reach."""
        sites = dict(self.sites)
        for module, old in earlier.sites.items():
            own = sites.get(module, Site())
            site = old if module in earlier.reached and module not in self.reached else own
            sites[module] = replace(site, copied=list(dict.fromkeys(own.copied + old.copied)))
        unused = Counter({index: count for index, count in earlier.uses.items() if not self.uses[index]})
        return replace(
            self,
            sites=sites,
            operations=earlier.operations | self.operations,
            shared_draws=earlier.shared_draws | self.shared_draws,
            uses=self.uses + unused,
            shares_casts=earlier.shares_casts and self.shares_casts,
            written_out=earlier.written_out | self.written_out,
            outputs=earlier.outputs | self.outputs,
            pools=earlier.pools | self.pools,
            reached=earlier.reached | self.reached,
        )

    def with_other_settings(self) -> set[nn.Module]:
        """The layers whose rule was confirmed for attributes that they no longer have."""
        return {layer for layer, setting in self._settings if not setting.holds}

    @functools.cached_property
    def _settings(self) -> list[tuple[nn.Module, Setting]]:
        return [(m, own) for m, site in self.sites.items() if site.rule for own in site.rule.settings]

    def without_rule(self, rules: dict[nn.Module, Rule]) -> set[nn.Module]:
        """The layers for which the plan has a rule that is not among these."""
        ruled = ((module, site.rule, rules.get(module)) for module, site in self.sites.items() if site.rule)
        return {module for module, then, now in ruled if now is None or now.name != then.name}

    def mean_losses(self) -> dict[nn.Module, list[str | None]]:
        """Those whose targets do not lie in the usual way."""
        return {
            m: site.mean_losses for m, site in self.sites.items() if set(site.mean_losses) - {RECORDS_FIRST}
        }

    def describe(self, structure: Structure) -> list[tuple[str, str, str]]:
        """The name, class and method of each layer with trainable parameters."""
        methods: dict[nn.Module, dict[str, None]] = {module: {} for module in structure.names}
        for site in self.sites.values():
            factored = [
                slot for slot in site.copied if self.uses[slot[2]] and slot[2] not in self.written_out
            ]
            for slots, method in [
                (site.covered, site.rule.name if site.rule else ""),
                (factored, "product"),
                ([slot for slot in site.copied if slot not in factored], "fallback: a copy per record"),
                (site.per_record or [], "fallback: a call per record"),
            ]:
                for module, _, _ in slots:
                    methods[module][method] = None
        return [
            (structure.names[module] or "(the model)", type(module).__name__, ", ".join(sorted(found)))
            for module, found in methods.items()
            if found
        ]

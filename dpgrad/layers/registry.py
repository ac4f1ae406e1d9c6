"""Which rule gives a layer's per-record gradients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from dpgrad import torch_private
from dpgrad.forms import Form

FormSampler = Callable[[Any, list[Any], Tensor], dict[Any, Form]]
# `(layers, names, inputs, backprops)` gives the cheapest form of each layer for each of these parameters, or
# None if it cannot. The layers' tensors have equal layouts.
Together = Callable[
    [Sequence[Any], Sequence[str], Sequence[Tensor], Sequence[Tensor]], dict[str, list[Form]] | None
]
_F = TypeVar("_F", bound=FormSampler)


MISSING = object()  # The value of an attribute that does not exist.


class Setting(NamedTuple):
    """An attribute of a module, and the value with which a rule was confirmed."""

    module: nn.Module
    name: str
    value: Any

    @property
    def holds(self) -> bool:
        now = getattr(self.module, self.name, MISSING)
        return now is self.value or (type(now) is type(self.value) and now == self.value)


@dataclass(frozen=True)
class Rule:
    """`forms(layer, activations, backprops)` gives a form for each trainable parameter.

    Records lie along the first dimension of its tensors. A call that `accepts(layer, activations)`
    turns down takes the general fallback.
    """

    name: str
    forms: FormSampler
    accepts: Callable[[Any, Sequence[Any]], bool] = lambda layer, activations: True
    by_user: bool = False
    any_axis: bool = False  # Whether the layer treats all leading dimensions alike.
    compilable: bool = False  # Whether it can be used inside a compiled graph.
    autocasts: bool = False  # Whether autocast rounds the input before the layer does anything with it.
    routes: bool = False  # Whether the layer is a stack of experts, and its first input their tokens.
    settings: tuple[Setting, ...] = ()  # If one changes, the layer has to be recognised again.
    together: Together | None = None  # The same for many layers, which saves a GPU's launches.


# Global, because users register a rule once, for every model.
# Keyed by class, or by qualified name for a class whose package is optional.
BUILT_IN: dict[type | str, Rule] = {}
BY_USERS: dict[type, Rule] = {}
# Each is asked about a layer whose class has no rule.
_Recogniser = Callable[[nn.Module], Rule | None]
RECOGNISERS: list[_Recogniser] = []


def recogniser(recognise: _Recogniser) -> _Recogniser:
    RECOGNISERS.append(recognise)
    return recognise


def built_in(
    name: str,
    *classes: type | str,
    input_dims: Callable[[Any], int],
    any_axis: bool = False,
    autocasts: bool = False,
    also: Callable[[Any], bool] | None = None,
    together: Together | None = None,
) -> Callable[[_F], _F]:
    """Register a rule for calls with one tensor of at least `input_dims(layer)` dimensions.

    Those include the records'. Any other call takes a fallback, as does a layer for which `also` is false.
    `any_axis`, `autocasts` and `together` are the `Rule`'s.
    """

    def accepts(layer: Any, activations: Sequence[Any]) -> bool:
        return _one_tensor(activations, input_dims(layer)) and (also is None or also(layer))

    def register(forms: _F) -> _F:
        rule = Rule(
            name, forms, accepts, any_axis=any_axis, compilable=True, autocasts=autocasts, together=together
        )
        BUILT_IN.update(dict.fromkeys(classes, rule))
        return forms

    return register


def _one_tensor(activations: Sequence[Any], dims: int) -> bool:
    first, *rest = activations or [None]
    alone = not rest or all(other is None for other in rest)
    return alone and isinstance(first, Tensor) and first.ndim >= dims


def trainable(layer: Any, name: str) -> bool:
    parameter = getattr(layer, name, None)
    return parameter is not None and parameter.requires_grad


def is_tap(forward: Any) -> bool:
    """A tap's function names itself as `tap`. A wrapper made with `functools.wraps` names it too."""
    function = getattr(forward, "__func__", forward)
    return function is not None and getattr(function, "tap", None) is function


def patched_forward(layer: nn.Module) -> Any:
    """The `forward` that someone set on this one instance, if any. A tap names the one that it `replaced`."""
    forward: Any = vars(layer).get("forward")
    forward = forward.replaced if is_tap(forward) else forward
    own = getattr(forward, "__func__", None) is type(layer).forward and forward.__self__ is layer
    return None if own else forward


def rule_for(layer: nn.Module) -> Rule | None:
    """The layer's rule. A subclass inherits one only if it computes what its parent computes."""
    if patched_forward(layer) is not None:
        return None
    for cls in type(layer).__mro__:
        if cls in BY_USERS:
            return BY_USERS[cls]
        rule = BUILT_IN.get(cls) or BUILT_IN.get(f"{cls.__module__}.{cls.__qualname__}")
        if rule is not None:
            return rule if _is_plain(layer) and _is_as_written(cls) else None
        if vars(cls).keys() & {"forward", "_conv_forward", "_apply_instance_norm", "weight", "bias"}:
            break
    return next(filter(None, (recognise(layer) for recognise in RECOGNISERS)), None)


def _is_as_written(cls: type) -> bool:
    """False if the `forward` of the whole class was replaced."""
    author = next(parent for parent in cls.__mro__ if "forward" in vars(parent))
    return getattr(vars(author)["forward"], "__globals__", {}).get("__name__") == author.__module__


def _is_plain(layer: nn.Module) -> bool:
    """False where hooks compute the weight from other parameters, as pruning and weight_norm do."""
    names = torch_private.own_parameters(layer).keys()
    return "weight" in names and names <= {"weight", "bias"}

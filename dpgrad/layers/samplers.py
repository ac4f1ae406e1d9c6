"""Users' own rules, and running a rule by hand."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from dpgrad.errors import PrivacyError
from dpgrad.forms import DenseForm, Form, cheapest, full_precision
from dpgrad.layers.registry import BY_USERS, Rule, rule_for
from dpgrad.layers.replay import Replay, ReplayedForm

Sampler = Callable[[Any, list[Any], Tensor], dict[Any, Any]]
_S = TypeVar("_S", bound=Callable[..., Any])
_Classes = type[nn.Module] | Sequence[type[nn.Module]]


@dataclass(eq=False)
class _Samplers:
    """What users registered for one class. Calling it gives the forms."""

    form: Sampler | None = None
    grad: Sampler | None = None
    norm: Sampler | None = None

    def __call__(self, layer: nn.Module, activations: list[Any], backprops: Tensor) -> dict[Any, Form]:
        if self.form is not None:
            return _results(self.form, layer, activations, backprops, Form)
        if self.norm is None:
            assert self.grad is not None
            grads = _results(self.grad, layer, activations, backprops, Tensor)
            return {parameter: DenseForm(values) for parameter, values in grads.items()}
        norms = _results(self.norm, layer, activations, backprops, Tensor)
        sampler = None if self.grad is None else functools.partial(_results, self.grad, kind=Tensor)
        replay = Replay(layer, activations, backprops, sampler)
        return {parameter: ReplayedForm(replay, parameter, values) for parameter, values in norms.items()}


def _results(
    sampler: Sampler, layer: nn.Module, activations: list[Any], backprops: Tensor, kind: type
) -> dict[Any, Any]:
    results = sampler(layer, list(activations), backprops)
    own = {id(parameter) for parameter in layer.parameters()}
    if not isinstance(results, dict) or not all(
        key is None or (id(key) in own and isinstance(value, kind)) for key, value in results.items()
    ):
        raise PrivacyError(
            f"The sampler for {type(layer).__name__} must return a dict from the layer's parameters to "
            f"{kind.__name__} values. Correct it, or remove it to use the general fallback."
        )
    return {key: value for key, value in results.items() if key is not None and key.requires_grad}


def _register(kind: str, classes: _Classes) -> Callable[[_S], _S]:
    targets = list(classes) if isinstance(classes, Sequence) else [classes]
    if not all(isinstance(cls, type) and issubclass(cls, nn.Module) for cls in targets):
        raise TypeError(f"register_{kind}_sampler takes a module class, or a list of them, not {classes!r}.")

    def register(sampler: _S) -> _S:
        for cls in targets:
            earlier = vars(BY_USERS[cls].forms) if cls in BY_USERS and kind != "form" else {}
            samplers = _Samplers(**{**earlier, "form": None, kind: sampler})
            BY_USERS[cls] = Rule("your sampler", samplers, by_user=True)
        return sampler

    return register


def register_grad_sampler(target_class_or_classes: _Classes) -> Callable[[_S], _S]:
    """A decorator for `f(layer, activations, backprops) -> {parameter: gradients [B, *shape]}`.

    The function is compared with autograd on first use, and refused if it disagrees. See
    docs/layers.md#your-own-rule.

    Args:
        target_class_or_classes: The class of layers that it serves, or a list of them.
    """
    return _register("grad", target_class_or_classes)


def register_norm_sampler(target_class_or_classes: _Classes) -> Callable[[_S], _S]:
    """As `register_grad_sampler`, for a function that returns `{parameter: norms [B]}`, not squared.

    Args:
        target_class_or_classes: The class of layers that it serves, or a list of them.
    """
    return _register("norm", target_class_or_classes)


def register_form_sampler(target_class_or_classes: _Classes) -> Callable[[_S], _S]:
    """As `register_grad_sampler`, for a function that returns a form for each parameter.

    A form is an `OuterForm`, a `RowsForm` or a `DenseForm`, as in the built-in rules.

    Args:
        target_class_or_classes: The class of layers that it serves, or a list of them.
    """
    return _register("form", target_class_or_classes)


def norm_grad_sample(layer: nn.Module, activations: Sequence[Any], backprops: Tensor) -> dict[Any, Tensor]:
    """Run a layer's rule by hand. A layer that has none raises `PrivacyError`.

    Args:
        layer: The layer.
        activations: Its positional inputs, with the records along the first dimension.
        backprops: The gradient at its output.

    Returns:
        For each trainable parameter, the norms of the records' gradients, `[B]`.

    Example:
        >>> import torch, dpgrad
        >>> layer = torch.nn.Linear(2, 1)
        >>> norms = dpgrad.norm_grad_sample(layer, [torch.tensor([[3.0, 4.0]])], torch.tensor([[2.0]]))
        >>> norms[layer.weight]
        tensor([10.])
    """
    inputs = [activations] if isinstance(activations, torch.Tensor) else list(activations)
    if not any(parameter.requires_grad for parameter in layer.parameters()):
        return {}
    rule = rule_for(layer)
    if rule is None or not rule.accepts(layer, inputs):
        raise PrivacyError(
            f"No rule covers {type(layer).__name__} with these inputs. Register one with "
            "register_norm_sampler, or wrap the layer in GradSampleModule, which has a general fallback."
        )
    with full_precision(backprops.device):
        forms = rule.forms(layer, inputs, backprops)
        return {key: cheapest(form).squared_norms().clamp(min=0).sqrt() for key, form in forms.items()}

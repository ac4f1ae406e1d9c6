"""Linear, and transformers' Conv1D, which is a Linear with a transposed weight."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from dpgrad.forms import DenseForm, Form, OuterForm, wide
from dpgrad.forms.outer import outer_forms, positions
from dpgrad.forms.sums import Tensors
from dpgrad.layers.registry import built_in, trainable


def linears(
    _: Any, names: Sequence[str], inputs: Tensors, backprops: Tensors, *, transposed: bool = False
) -> dict[str, list[Form]]:
    forms = {"bias": [_summed(backprop) for backprop in backprops]} if "bias" in names else {}
    if "weight" in names:
        if inputs[0].dtype != backprops[0].dtype:
            inputs = [own.to(backprops[0].dtype) for own in inputs]
        forms["weight"] = outer_forms(inputs, backprops) if transposed else outer_forms(backprops, inputs)
    return forms


_OPTIONS: dict[str, Any] = {"input_dims": lambda layer: 2, "any_axis": True, "autocasts": True}


@built_in("linear", nn.Linear, together=linears, **_OPTIONS)
def linear(layer: Any, activations: list[Any], backprops: Tensor) -> dict[Any, Form]:
    forms = bias_form(layer, backprops)
    if (weight := layer.weight).requires_grad:
        forms[weight] = OuterForm(backprops, _like(activations[0], backprops))
    return forms


@built_in(
    "linear", "transformers.pytorch_utils.Conv1D", together=partial(linears, transposed=True), **_OPTIONS
)
def transposed_linear(layer: Any, activations: list[Any], backprops: Tensor) -> dict[Any, Form]:
    forms = bias_form(layer, backprops)
    if trainable(layer, "weight"):
        forms[layer.weight] = OuterForm(_like(activations[0], backprops), backprops)
    return forms


def _like(inputs: Tensor, backprops: Tensor) -> Tensor:
    return inputs if inputs.dtype == backprops.dtype else inputs.to(backprops.dtype)


def bias_form(layer: Any, backprops: Tensor) -> dict[Any, Form]:
    """The form of a bias that is added along the last dimension."""
    return {layer.bias: _summed(backprops)} if trainable(layer, "bias") else {}


def _summed(backprops: Tensor) -> Form:
    return DenseForm(positions(backprops).sum(1, dtype=wide(backprops.dtype)))

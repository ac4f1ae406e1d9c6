"""Linear, and transformers' Conv1D, which is a Linear with a transposed weight."""

from typing import Any

from torch import Tensor, nn

from dpgrad.forms import DenseForm, Form, OuterForm, wide
from dpgrad.forms.outer import positions
from dpgrad.layers.registry import built_in, trainable


@built_in("linear", nn.Linear, input_dims=lambda layer: 2, any_axis=True, autocasts=True)
def linear(layer: Any, activations: list[Any], backprops: Tensor) -> dict[Any, Form]:
    forms = bias_form(layer, backprops)
    if (weight := layer.weight).requires_grad:
        forms[weight] = OuterForm(backprops, _like(activations[0], backprops))
    return forms


@built_in(
    "linear", "transformers.pytorch_utils.Conv1D", input_dims=lambda layer: 2, any_axis=True, autocasts=True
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
    if not trainable(layer, "bias"):
        return {}
    return {layer.bias: DenseForm(positions(backprops).sum(1, dtype=wide(backprops.dtype)))}

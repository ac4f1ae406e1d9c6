"""LayerNorm, GroupNorm and InstanceNorm: each scales and shifts an input normalised per record."""

import math
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from dpgrad.forms import DenseForm, Form
from dpgrad.forms.base import dense_forms
from dpgrad.forms.normalised import affine_gradients
from dpgrad.forms.products import widen
from dpgrad.forms.sums import Tensors
from dpgrad.layers.registry import built_in, trainable

_INSTANCE_DIMS = {nn.InstanceNorm1d: 3, nn.InstanceNorm2d: 4, nn.InstanceNorm3d: 5}


def _layer_norms(
    layers: Sequence[Any], names: Sequence[str], inputs: Tensors, backprops: Tensors
) -> dict[str, list[Form]] | None:
    if len({(layer.eps, tuple(layer.normalized_shape)) for layer in layers}) > 1:
        return None
    shape = tuple(layers[0].normalized_shape)
    if inputs[0].ndim != 3 or len(shape) != 1:
        inputs, backprops = (
            [t.reshape(len(t), -1, math.prod(shape)) for t in side] for side in (inputs, backprops)
        )
    sums_2LBD = affine_gradients(inputs, backprops, layers[0].eps, centred=True)
    return {name: dense_forms(sums_2LBD[int(name == "bias")].unflatten(2, shape)) for name in names}


@built_in(
    "layer norm",
    nn.LayerNorm,
    input_dims=lambda layer: len(layer.normalized_shape) + 1,
    any_axis=True,
    together=_layer_norms,
)
def layer_norm(layer: Any, activations: list[Any], backprops: Tensor) -> dict[Any, Form]:
    names = [name for name in ("weight", "bias") if trainable(layer, name)]
    forms = _layer_norms([layer], names, activations[:1], [backprops]) or {}
    return {getattr(layer, name): form for name, (form,) in forms.items()}


@built_in("group norm", nn.GroupNorm, input_dims=lambda layer: 2)
def group_norm(layer: Any, activations: list[Any], backprops: Tensor) -> dict[Any, Form]:
    return _per_channel(layer, activations[0], backprops, layer.num_groups)


@built_in(
    "instance norm",
    *_INSTANCE_DIMS,
    input_dims=lambda layer: next(dims for cls, dims in _INSTANCE_DIMS.items() if isinstance(layer, cls)),
    also=lambda layer: not layer.track_running_stats,
)
def instance_norm(layer: Any, activations: list[Any], backprops: Tensor) -> dict[Any, Form]:
    return _per_channel(layer, activations[0], backprops, backprops.shape[1])


def _per_channel(layer: Any, inputs: Tensor, backprops: Tensor, groups: int) -> dict[Any, Form]:
    grouped_BGN = widen(inputs).reshape(len(inputs), groups, -1)
    normalised = F.layer_norm(grouped_BGN, grouped_BGN.shape[2:], eps=layer.eps)
    backprops_BCN = backprops.reshape(*backprops.shape[:2], -1)
    forms: dict[Any, Form] = {}
    if trainable(layer, "weight"):
        forms[layer.weight] = DenseForm(normalised.reshape_as(backprops_BCN).mul_(backprops_BCN).sum(2))
    if trainable(layer, "bias"):
        forms[layer.bias] = DenseForm(backprops_BCN.sum(2, dtype=normalised.dtype))
    return forms

"""LayerNorm, GroupNorm, InstanceNorm and frozen BatchNorm: each scales and shifts a normalised input."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from dpgrad.forms import DenseForm, Form, wide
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
    return _per_channel(layer, backprops, lambda: _by_group(layer, activations[0], layer.num_groups))


@built_in(
    "instance norm",
    *_INSTANCE_DIMS,
    input_dims=lambda layer: next(dims for cls, dims in _INSTANCE_DIMS.items() if isinstance(layer, cls)),
    also=lambda layer: not layer.track_running_stats,
)
def instance_norm(layer: Any, activations: list[Any], backprops: Tensor) -> dict[Any, Form]:
    return _per_channel(layer, backprops, lambda: _by_group(layer, activations[0], backprops.shape[1]))


@built_in(
    "batch norm",
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    input_dims=lambda layer: 2,
    also=lambda layer: not layer.training and layer.running_mean is not None,
)
def batch_norm(layer: Any, activations: list[Any], backprops: Tensor) -> dict[Any, Form]:
    def normalised() -> Tensor:
        inputs = widen(activations[0])
        statistics = layer.running_mean.to(inputs.dtype), layer.running_var.to(inputs.dtype)
        return F.batch_norm(inputs, *statistics, eps=layer.eps)

    return _per_channel(layer, backprops, normalised)


def _by_group(layer: Any, inputs: Tensor, groups: int) -> Tensor:
    grouped_BGN = widen(inputs).reshape(len(inputs), groups, -1)
    return F.layer_norm(grouped_BGN, grouped_BGN.shape[2:], eps=layer.eps)


def _per_channel(layer: Any, backprops: Tensor, normalised: Callable[[], Tensor]) -> dict[Any, Form]:
    backprops_BCN = backprops.reshape(*backprops.shape[:2], -1)
    forms: dict[Any, Form] = {}
    if trainable(layer, "weight"):
        forms[layer.weight] = DenseForm(normalised().reshape_as(backprops_BCN).mul_(backprops_BCN).sum(2))
    if trainable(layer, "bias"):
        forms[layer.bias] = DenseForm(backprops_BCN.sum(2, dtype=wide(backprops.dtype)))
    return forms

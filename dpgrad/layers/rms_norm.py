"""RMSNorm. L layers, B records, D features."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dpgrad.forms import DenseForm, Form, wide
from dpgrad.forms.base import dense_forms
from dpgrad.forms.normalised import affine_gradients
from dpgrad.forms.sums import Tensors
from dpgrad.layers.registry import Together, built_in


@functools.lru_cache(16)
def rms_norms(eps_name: str) -> Together:
    def together(layers: Sequence[Any], _: Any, inputs: Tensors, backprops: Tensors) -> Any:
        alike = len({(getattr(layer, eps_name), layer.weight.shape) for layer in layers}) == 1
        return {"weight": dense_forms(_gradients(layers[0], inputs, backprops, eps_name))} if alike else None

    return together


@built_in(
    "RMS norm",
    nn.RMSNorm,
    input_dims=lambda layer: len(layer.normalized_shape) + 1,
    any_axis=True,
    together=rms_norms("eps"),
)
def rms_norm(layer: Any, activations: list[Any], backprops: Tensor, eps_name: str = "eps") -> dict[Any, Form]:
    return {layer.weight: DenseForm(_gradients(layer, activations[:1], [backprops], eps_name)[0])}


def _gradients(layer: Any, inputs: Tensors, backprops: Tensors, eps_name: str) -> Tensor:
    """`[L, B, *shape]`, for layers that are set like this one."""
    eps, weight = getattr(layer, eps_name), layer.weight
    if eps is None:
        eps = torch.finfo(wide(inputs[0].dtype)).eps
    if inputs[0].ndim != 3 or weight.ndim != 1:
        inputs, backprops = (
            [t.reshape(len(t), -1, weight.numel()) for t in side] for side in (inputs, backprops)
        )
    return affine_gradients(inputs, backprops, eps, centred=False)[0].unflatten(2, weight.shape)

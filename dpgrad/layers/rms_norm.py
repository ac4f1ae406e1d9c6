"""RMSNorm. B records, D features."""

from typing import Any

import torch
from torch import Tensor, nn

from dpgrad.forms import DenseForm, Form, wide
from dpgrad.forms.normalised import affine_gradients
from dpgrad.layers.registry import built_in


@built_in("RMS norm", nn.RMSNorm, input_dims=lambda layer: len(layer.normalized_shape) + 1, any_axis=True)
def rms_norm(layer: Any, activations: list[Any], backprops: Tensor, eps_name: str = "eps") -> dict[Any, Form]:
    eps = getattr(layer, eps_name)
    if eps is None:
        eps = torch.finfo(wide(activations[0].dtype)).eps
    weight, inputs = layer.weight, activations[0]
    usual = inputs.ndim == 3 and weight.ndim == 1
    if not usual:
        inputs, backprops = (t.reshape(len(t), -1, weight.numel()) for t in (inputs, backprops))
    (sums_BD,) = affine_gradients(inputs, backprops, eps, centred=False)
    return {weight: DenseForm(sums_BD if usual else sums_BD.view(-1, *weight.shape))}

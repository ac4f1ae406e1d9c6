"""Conv1d, Conv2d and Conv3d: a Linear over patches. B records, G groups, T patches."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dpgrad.forms import DenseForm, Form, OuterForm, wide
from dpgrad.forms.outer import dense_is_cheaper
from dpgrad.forms.products import product
from dpgrad.layers.registry import built_in, trainable

# Patches repeat each input many times, so a dense gradient is built from this many values at a time.
_PATCH_VALUES = 1 << 21


@built_in("convolution", nn.Conv1d, nn.Conv2d, nn.Conv3d, input_dims=lambda layer: len(layer.kernel_size) + 2)
def convolution(layer: Any, activations: list[Any], backprops: Tensor) -> dict[Any, Form]:
    forms: dict[Any, Form] = {}
    backprops_BPT = backprops.flatten(2)
    if trainable(layer, "bias"):
        forms[layer.bias] = DenseForm(backprops_BPT.sum(2, dtype=wide(backprops.dtype)))
    if trainable(layer, "weight"):
        forms[layer.weight] = _weight_form(layer, activations[0].to(backprops.dtype), backprops_BPT)
    return forms


def _weight_form(layer: Any, inputs: Tensor, backprops_BPT: Tensor) -> Form:
    records, rows, count = backprops_BPT.shape
    shape, groups = layer.weight.shape, layer.groups
    columns = math.prod(shape[1:])
    if groups == 1 and not dense_is_cheaper(count, rows, columns):
        return OuterForm(backprops_BPT.mT.contiguous(), _patches(layer, inputs).mT.contiguous(), shape)
    step = max(_PATCH_VALUES // (groups * columns * count), 1) if inputs.is_cpu else records
    pieces = [
        product(part.reshape(-1, rows // groups, count), _patches(layer, images).view(-1, columns, count).mT)
        for images, part in zip(inputs.split(step), backprops_BPT.split(step), strict=True)
    ]
    return DenseForm((torch.cat(pieces) if len(pieces) > 1 else pieces[0]).view(records, *shape))


def _patches(layer: Any, inputs: Tensor) -> Tensor:
    """`[B, channels × kernel, T]`: the inputs that each output position sees."""
    spans = [step * (size - 1) + 1 for step, size in zip(layer.dilation, layer.kernel_size, strict=True)]
    if layer.padding == "same":
        sides = [((span - 1) // 2, span // 2) for span in spans]
    else:
        sides = [] if layer.padding == "valid" else [(size, size) for size in layer.padding]
    if any(before or after for before, after in sides):
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        inputs = F.pad(inputs, [size for pair in reversed(sides) for size in pair], mode=mode)
    dims = len(spans)
    for dim in range(dims):
        inputs = inputs.unfold(2 + dim, spans[dim], layer.stride[dim])[..., :: layer.dilation[dim]]
    windows = inputs.permute(0, 1, *range(2 + dims, 2 + 2 * dims), *range(2, 2 + dims))
    return windows.contiguous().flatten(1, 1 + dims).flatten(2)

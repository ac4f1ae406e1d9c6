"""The gradients of a scale and a shift that follow a normalisation. B records, T positions, D features."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dpgrad.forms.products import lengths, widen
from dpgrad.forms.sums import Tensors
from dpgrad.kernels import Kernel, Random, on_gpu

# The kernel holds a whole row in registers.
_WIDEST = 8192


def affine_gradients(inputs: Tensors, backprops: Tensors, eps: float, centred: bool) -> Tensor:
    """`[K, L, B, D]` from L layers' `[B, T, D]`: the scale's gradients, and if `centred`, the shift's."""
    arguments = inputs, backprops, eps, centred
    suited = _suits(inputs[0]) and _suits(backprops[0]) and inputs[0].shape[2] <= _WIDEST
    found = AFFINE.attempt(inputs[0], *arguments) if suited else None
    return _by_torch(*arguments) if found is None else found


def _suits(tensor: Tensor) -> bool:
    return on_gpu(tensor) and tensor.dtype != torch.float64 and tensor.stride(2) == 1 and tensor.numel() > 0


def _by_torch(inputs: Tensors, backprops: Tensors, eps: float, centred: bool) -> Tensor:
    each = [_of_one(x, g, eps, centred) for x, g in zip(inputs, backprops, strict=True)]
    return torch.stack([sums_BD for side in zip(*each, strict=True) for sums_BD in side]).unflatten(
        0, (-1, len(each))
    )


def _of_one(inputs_BTD: Tensor, backprops_BTD: Tensor, eps: float, centred: bool) -> Tensors:
    inputs_BTD, width = widen(inputs_BTD), inputs_BTD.shape[2]
    if centred:
        scaled_BTD = F.layer_norm(inputs_BTD, (width,), eps=eps).mul_(backprops_BTD)
        return [scaled_BTD.sum(1), backprops_BTD.sum(1, dtype=scaled_BTD.dtype)]
    scales_BT = (lengths(inputs_BTD).square() / width + eps).rsqrt()
    return [torch.bmm(scales_BT[:, None], inputs_BTD * backprops_BTD)[:, 0]]


def _awkward(random: Random) -> Iterator[tuple[Any, ...]]:
    for dtype, centred in ((torch.bfloat16, False), (torch.float32, True)):
        inputs = [random(3, 70, 200, dtype=dtype) + 1 for _ in range(2)]
        yield inputs, [random(3, 70, 200) for _ in inputs], 0.1, centred


AFFINE = Kernel(
    "RMSNorm and LayerNorm rules",
    "dpgrad.forms.fused.normalised:affine_gradients",
    _by_torch,
    lambda random: ([random(8, 1024, 2048)], [random(8, 1024, 2048)], 1e-5, False),
    _awkward,
)

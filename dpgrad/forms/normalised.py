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


def affine_gradients(inputs_BTD: Tensor, backprops_BTD: Tensor, eps: float, centred: bool) -> Tensors:
    """Each record's gradient `[B, D]` of the scale, and if the inputs are `centred`, of the shift too."""
    arguments = inputs_BTD, backprops_BTD, eps, centred
    suited = _suits(inputs_BTD) and _suits(backprops_BTD) and inputs_BTD.shape[2] <= _WIDEST
    return (suited and AFFINE.attempt(inputs_BTD, *arguments)) or _by_torch(*arguments)


def _suits(tensor: Tensor) -> bool:
    return on_gpu(tensor) and tensor.dtype != torch.float64 and tensor.stride(2) == 1 and tensor.numel() > 0


def _by_torch(inputs_BTD: Tensor, backprops_BTD: Tensor, eps: float, centred: bool) -> Tensors:
    inputs_BTD, width = widen(inputs_BTD), inputs_BTD.shape[2]
    if centred:
        scaled_BTD = F.layer_norm(inputs_BTD, (width,), eps=eps).mul_(backprops_BTD)
        return [scaled_BTD.sum(1), backprops_BTD.sum(1, dtype=scaled_BTD.dtype)]
    scales_BT = (lengths(inputs_BTD).square() / width + eps).rsqrt()
    return [torch.bmm(scales_BT[:, None], inputs_BTD * backprops_BTD)[:, 0]]


def _awkward(random: Random) -> Iterator[tuple[Any, ...]]:
    yield random(3, 70, 200) + 1, random(3, 70, 200), 0.1, False
    yield random(3, 70, 200, dtype=torch.float32) + 1, random(3, 70, 200), 0.1, True


AFFINE = Kernel(
    "RMSNorm and LayerNorm rules",
    "dpgrad.forms.fused.normalised:affine_gradients",
    _by_torch,
    lambda random: (random(8, 1024, 2048), random(8, 1024, 2048), 1e-5, False),
    _awkward,
)

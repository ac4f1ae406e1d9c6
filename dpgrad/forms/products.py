"""Matrix products that accumulate in float32 or better, and how far their rounding can take them."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

# A form's squared norm is off by at most this many machine epsilons of its squared magnitude. A form whose
# rounding can exceed that reports a larger magnitude.
ROUNDING = 16


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type in which norms, sums and noise are kept for values of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def widen(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float32 else tensor.to(wide(tensor.dtype))


def on_tensor_cores(first: Tensor, second: Tensor) -> bool:
    return first.is_cuda and first.dtype == second.dtype == torch.bfloat16


def product(first_BMK: Tensor, second_BKN: Tensor) -> Tensor:
    if on_tensor_cores(first_BMK, second_BKN):
        return torch.bmm(first_BMK, second_BKN, out_dtype=torch.float32)
    dtype = wide(torch.promote_types(first_BMK.dtype, second_BKN.dtype))
    return torch.bmm(first_BMK.to(dtype), second_BKN.to(dtype))


def lengths(tensor: Tensor) -> Tensor:
    """Euclidean norms along the last dimension."""
    return torch.linalg.vector_norm(tensor, dim=-1, dtype=wide(tensor.dtype))


def is_aligned(factor_BTD: Tensor) -> bool:
    """Whether each row is whole blocks of 16 values, which is all that a kernel can fetch ahead."""
    records, positions, last = factor_BTD.stride()
    common = math.gcd(records, positions, factor_BTD.shape[2], factor_BTD.storage_offset())
    return last == 1 and common % 16 == 0 and positions < 1 << 23  # Offsets within a tile have 32 bits.


def aligned(factors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Factors of one layout, or copies with columns of zeros added: cheaper than unaligned reads."""
    if is_aligned(factors[0]):
        return factors
    *sizes, width = factors[0].shape
    copies = factors[0].new_empty((len(factors), *sizes, -(-width // 16) * 16))
    copies[..., width:] = 0
    for copy, factor in zip(copies, factors, strict=True):
        copy[..., :width] = factor
    return copies.unbind()


def underflow_losses(partner_lengths: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """The epsilons that a square can lose where the products of one factor are too small for `dtype`.

    That matters only if the other factor is huge. `partner_lengths` is the sum of its positions' lengths.
    """
    limits = torch.finfo(dtype)
    return (partner_lengths * (width * limits.tiny / limits.eps) ** 0.5).square()


def loss_per_term(factor: Tensor) -> float:
    """What a product of such factors can lose for each term that it adds, in epsilons of the running sum.

    IEEE addition loses half an epsilon. Tensor cores add a block of terms at once: they cut each term and
    the running sum off a few guard bits below the last place of the largest, and then cut the result.
    """
    if not on_tensor_cores(factor, factor):
        return 0.5
    terms, guard_bits = _tensor_core(factor.device)
    return ((terms + 1) * 2.0**-guard_bits + 1) / terms


@functools.lru_cache(64)
def _tensor_core(device: torch.device) -> tuple[int, int]:
    """The terms in a block and the guard bits, from github.com/north-numerical-computing/MATLAB-tensor-core.

    A card that is not modelled there is taken to have small blocks and no guard bit.
    """
    if device.type != "cuda":  # Simulated, as an H100.
        return 16, 2
    generation = None if torch.version.hip else torch.cuda.get_device_capability(device)[0]
    return {8: (8, 1), 9: (16, 2), 10: (16, 2)}.get(generation or 0, (4, 0))


def signs(count: int, like: Tensor, side: int) -> Tensor:
    """`[count, 4]` of ±1/2, fixed but patternless. A product with them keeps a vector's length on average."""
    make = _signs if type(like) is Tensor else _signs.__wrapped__  # A simulated result must not be kept.
    return make(count, like.dtype, like.device, side)


@functools.lru_cache(64)
def _signs(count: int, dtype: torch.dtype, device: torch.device, side: int) -> Tensor:
    bits = torch.randint(2, (count, 4), generator=torch.Generator().manual_seed(side), device="cpu")
    return (bits - 0.5).to(device, dtype, non_blocking=True)

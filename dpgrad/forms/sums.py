"""Sums over positions and over records, each by torch's operations and as a GPU kernel.

B records, T positions, P rows, D columns, N elements. A record of weight 0 adds nothing, whatever it holds.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpgrad.forms.products import lengths, on_tensor_cores, product
from dpgrad.kernels import Kernel, Random

# The kernels take positions 64 at a time, and would spend most of a shorter record on padding.
_FEWEST_POSITIONS = 32


class Weights(NamedTuple):
    """One factor per record. Unless `finite` is set, records of weight 0 may hold NaN or inf."""

    values_B: Tensor
    finite: bool = False

    def cleaned(self, tensor: Tensor) -> Tensor:
        return tensor if self.finite else tensor.nan_to_num(0.0, 0.0, 0.0)

    def times(self, tensor_BTD: Tensor) -> Tensor:
        return self.cleaned(tensor_BTD * self.values_B[:, None, None])


@dataclass
class Total:
    """A parameter's clipped sum, whose last terms may be left for the pass that adds the noise.

    It is `so_far` plus the weighted sum of the `waiting` rows `[B, *shape]`. One of the two may be None.
    """

    so_far: Tensor | None
    waiting: tuple[Tensor, Weights] | None = None

    @property
    def like(self) -> Tensor:
        """A tensor with the sum's shape, type and device."""
        if self.so_far is not None:
            return self.so_far
        assert self.waiting is not None
        return self.waiting[0][0]

    def summed(self) -> Tensor:
        out = torch.empty_like(self.like) if self.so_far is None else self.so_far
        if self.waiting is not None:
            rows, weights = self.waiting
            add_dense(out.view(-1), rows.view(len(rows), -1), weights, self.so_far is None)
        self.so_far, self.waiting = out, None
        return out


def suits_kernels(left_BTP: Tensor, right_BTD: Tensor) -> bool:
    return (
        on_tensor_cores(left_BTP, right_BTD)
        and left_BTP.shape[1] >= _FEWEST_POSITIONS
        and left_BTP.numel() * right_BTD.numel() > 0
    )


def add_outer(out_PD: Tensor, left_BTP: Tensor, right_BTD: Tensor, weights: Weights, overwrite: bool) -> None:
    """Add the weighted sum of the records' outer products to the contiguous `out_PD`, or write it there."""
    arguments = out_PD, left_BTP, right_BTD, weights, overwrite
    suited = suits_kernels(left_BTP, right_BTD) and out_PD.dtype == torch.float32
    if not suited or OUTER_SUM.attempt(left_BTP, *arguments) is None:
        _add_outer(*arguments)


def _add_outer(out_PD: Tensor, left: Tensor, right: Tensor, weights: Weights, overwrite: bool) -> Tensor:
    beta = 0 if overwrite else 1
    pair, place = [left, right], int(left.shape[2] > right.shape[2])  # Scale the smaller factor.
    small, pair[1 - place] = pair[place], weights.cleaned(pair[1 - place])
    if not (on_tensor_cores(left, right) and out_PD.dtype == torch.float32):
        pair[place] = weights.times(small)
        left_NP, right_ND = (factor.flatten(0, 1).to(out_PD.dtype) for factor in pair)
        return out_PD.addmm_(left_NP.T, right_ND, beta=beta)
    # Rounding the scaled factor to bfloat16 would release another gradient than was measured. So a second
    # product takes away what the rounding added.
    small, weights_B11 = weights.cleaned(small), weights.values_B[:, None, None]
    rounded = torch.mul(small, weights_B11, out=torch.empty_like(small))
    excess = torch.addcmul(rounded, small, weights_B11, value=-1, out=torch.empty_like(small))
    for pair[place], sign in ((rounded, 1), (excess, -1)):
        left_NP, right_ND = (factor.flatten(0, 1) for factor in pair)
        torch.addmm(out_PD, left_NP.T, right_ND, torch.float32, beta=beta, alpha=sign, out=out_PD)
        beta = 1
    return out_PD


def add_dense(out_N: Tensor, values_BN: Tensor, weights: Weights, overwrite: bool) -> None:
    """Add the weighted sum of the rows to the contiguous `out_N`, or write it there."""
    arguments = out_N, values_BN, weights, overwrite
    suited = is_few_rows(values_BN) and out_N.dtype == torch.float32
    if not suited or DENSE_SUM.attempt(values_BN, *arguments) is None:
        _add_dense(*arguments)


def is_few_rows(values_BN: Tensor) -> bool:
    """Whether a kernel that walks through the rows one by one can read them well."""
    few = 0 < len(values_BN) <= max(16, values_BN.shape[1] >> 14) and values_BN.shape[1] > 0
    return few and values_BN.dtype == torch.float32 and values_BN.is_contiguous()


def _add_dense(out_N: Tensor, values_BN: Tensor, weights: Weights, overwrite: bool) -> Tensor:
    values_BN, weights_1B = weights.cleaned(values_BN).to(out_N.dtype), weights.values_B.to(out_N.dtype)[None]
    out_N[None].addmm_(weights_1B, values_BN, beta=0 if overwrite else 1)
    return out_N


def squared_lengths(values_BN: Tensor) -> Tensor:
    # Blocks keep the float32 sum of millions of squares accurate.
    block = 4096 if values_BN.shape[1] % 4096 == 0 else 64 if values_BN.shape[1] % 64 == 0 else 1
    parts = lengths(values_BN.unflatten(1, (-1, block))) if block > 1 else values_BN
    return parts.square().sum(1)


def built(left_BTP: Tensor, right_BTD: Tensor) -> tuple[Tensor, Tensor | None]:
    """Each record's gradient `[B, P, D]`, and its squared norm if that came with it."""
    found = BUILT.attempt(left_BTP, left_BTP, right_BTD) if suits_kernels(left_BTP, right_BTD) else None
    return (product(left_BTP.mT, right_BTD), None) if found is None else found


def _built(left_BTP: Tensor, right_BTD: Tensor) -> tuple[Tensor, Tensor]:
    values_BPD = product(left_BTP.mT, right_BTD)
    return values_BPD, squared_lengths(values_BPD.flatten(1))


def example_weights(random: Random, *holders: Tensor) -> Weights:
    """Uneven weights. The second record has none, and holds NaN."""
    weights_B = random(len(holders[0]), dtype=torch.float32).exp()
    weights_B[1:2] = 0
    for holder in holders:
        holder[1:2] = torch.nan
    return Weights(weights_B)


def _outer_example(random: Random, records: int, count: int, rows: int, columns: int, overwrite: bool) -> Any:
    left, right = random(records, count, rows), random(records, count, columns)
    out = random(rows, columns, dtype=torch.float32)
    return out, left, right, example_weights(random, left, right), overwrite


def _dense_example(random: Random, records: int, count: int, overwrite: bool) -> Any:
    values = random(records, count, dtype=torch.float32)
    return random(count, dtype=torch.float32), values, example_weights(random, values), overwrite


def _awkward_factors(random: Random) -> Iterator[tuple[Any, ...]]:
    yield random(3, 70, 150), random(3, 70, 272)


OUTER_SUM = Kernel(
    "weighted sum of factors",
    "dpgrad.forms.fused.outer_sums:add_outer",
    _add_outer,
    lambda random: _outer_example(random, 8, 512, 4096, 2048, True),
    lambda random: [_outer_example(random, 3, 70, 150, 272, overwrite) for overwrite in (True, False)],
)
DENSE_SUM = Kernel(
    "weighted sum of dense gradients",
    "dpgrad.forms.fused.dense_sums:add_dense",
    _add_dense,
    lambda random: _dense_example(random, 3, 1 << 23, False),
    lambda random: [_dense_example(random, 3, 5001, overwrite) for overwrite in (True, False)],
)
BUILT = Kernel(
    "dense gradient with its norm",
    "dpgrad.forms.fused.outer_sums:built",
    _built,
    lambda random: (random(1, 4096, 8192), random(1, 4096, 2048)),
    _awkward_factors,
)

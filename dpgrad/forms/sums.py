"""Sums over positions and over records, each by torch's operations and as a GPU kernel.

B records, T positions, P rows, D columns, N elements. A record of weight 0 adds nothing, whatever it holds.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpgrad.forms.products import lengths, on_tensor_cores, product
from dpgrad.kernels import Kernel, Random, close, on_gpu

Tensors = Sequence[Tensor]  # One for each of several layers, with the same sizes and strides.

# The kernels take positions 64 at a time, and would spend most of a shorter record on padding.
_FEWEST_POSITIONS = 32
_THIN = 64  # A factor with at most so many features fits into one tile.


class Weights(NamedTuple):
    """One factor per record. Unless `finite` is set, records of weight 0 may hold NaN or inf."""

    values_B: Tensor
    finite: bool = False

    def like(self, tensor: Tensor) -> "Weights":
        """With the tensor's type and device."""
        values_B = self.values_B.to(tensor)
        return self if values_B is self.values_B else Weights(values_B, self.finite)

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

    @property
    def kind(self) -> Hashable:
        """Equal for totals that one launch can take together."""
        so_far, rows = self.so_far, self.waiting and self.waiting[0]
        return (
            None if so_far is None else (so_far.shape, so_far.dtype, so_far.device),
            None if rows is None else (rows.shape, rows.dtype, rows.device),
        )

    def summed(self) -> Tensor:
        out = torch.empty_like(self.like) if self.so_far is None else self.so_far
        if self.waiting is not None:
            add_dense([out], [self.waiting[0]], [self.waiting[1]], self.so_far is None)
        self.so_far, self.waiting = out, None
        return out


def suits_kernels(left_BTP: Tensor, right_BTD: Tensor) -> bool:
    long = on_tensor_cores(left_BTP, right_BTD) and left_BTP.shape[1] >= _FEWEST_POSITIONS
    return long and on_gpu(right_BTD) and left_BTP.numel() * right_BTD.numel() > 0


def add_outer(
    outs: Tensors, lefts: Tensors, rights: Tensors, weights: Sequence[Weights], overwrite: bool
) -> None:
    """Add each layer's weighted sum of outer products to its contiguous output, or write it there."""
    arguments = outs, lefts, rights, weights, overwrite
    suited = suits_kernels(lefts[0], rights[0]) and outs[0].dtype == torch.float32
    if not suited or OUTER_SUM.attempt(lefts[0], *arguments) is None:
        _add_each_outer(*arguments)


def _add_each_outer(
    outs: Tensors, lefts: Tensors, rights: Tensors, weights: Sequence[Weights], overwrite: bool
) -> Tensors:
    for out, left, right, own in zip(outs, lefts, rights, weights, strict=True):
        add_in_runs([out.view(left.shape[2], right.shape[2])], left, right, own, overwrite, [len(left)])
    return outs


def add_in_runs(
    outs: Tensors, left: Tensor, right: Tensor, weights: Weights, overwrite: bool, counts: list[int]
) -> None:
    """The weighted sum of outer products by torch. Each output `[P, D]` takes the next so many records."""
    beta, dtype = 0 if overwrite else 1, outs[0].dtype
    pair, place = [left, right], int(left.shape[2] > right.shape[2])  # Scale the smaller factor.
    small, pair[1 - place] = pair[place], weights.cleaned(pair[1 - place])

    def runs(factors: list[Tensor]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        rows = [count * left.shape[1] for count in counts]
        lefts, rights = (
            [f.flatten(0, 1)] if len(rows) == 1 else f.flatten(0, 1).split(rows) for f in factors
        )
        return zip(outs, lefts, rights, strict=True)

    if not (on_tensor_cores(left, right) and dtype == torch.float32):
        pair[place] = weights.times(small)
        for out_PD, left_NP, right_ND in runs([factor.to(dtype) for factor in pair]):
            out_PD.addmm_(left_NP.T, right_ND, beta=beta)
        return
    # Rounding the scaled factor to bfloat16 would release another gradient than was measured. So a second
    # product takes away what the rounding added.
    small, weights_B11 = weights.cleaned(small), weights.values_B[:, None, None]
    rounded = torch.mul(small, weights_B11, out=torch.empty_like(small))
    excess = torch.addcmul(rounded, small, weights_B11, value=-1, out=torch.empty_like(small))
    for pair[place], sign in ((rounded, 1), (excess, -1)):
        for out_PD, left_NP, right_ND in runs(pair):
            torch.addmm(out_PD, left_NP.T, right_ND, torch.float32, beta=beta, alpha=sign, out=out_PD)
        beta = 1


def add_dense(outs: Tensors, values: Tensors, weights: Sequence[Weights], overwrite: bool) -> None:
    """Add each layer's weighted sum of rows `[B, *shape]` to its contiguous output, or write it there."""
    arguments = outs, values, weights, overwrite
    suited = is_few_rows(values[0]) and outs[0].dtype == torch.float32
    if not suited or DENSE_SUM.attempt(values[0], *arguments) is None:
        _add_each_dense(*arguments)


def is_few_rows(values: Tensor) -> bool:
    """Whether a kernel that walks through the rows one by one can read them well."""
    records, count = values.shape[0], values.numel()
    few = count > 0 and (records <= 32 or records**2 << 14 <= count)
    return few and values.is_cuda and values.dtype == torch.float32 and values.is_contiguous()


def _add_each_dense(outs: Tensors, values: Tensors, weights: Sequence[Weights], overwrite: bool) -> Tensors:
    for out, rows, own in zip(outs, values, weights, strict=True):
        rows_BN = own.cleaned(rows).reshape(len(rows), out.numel()).to(out.dtype)
        out.view(1, -1).addmm_(own.values_B.to(out.dtype)[None], rows_BN, beta=0 if overwrite else 1)
    return outs


def partial_lengths(values_BN: Tensor) -> Tensor:
    """`[B, K]`: the norms of K pieces of each row. A float32 sum of millions of squares would drift."""
    block = 4096 if values_BN.shape[1] % 4096 == 0 else 64 if values_BN.shape[1] % 64 == 0 else 1
    return lengths(values_BN.unflatten(1, (-1, block))) if block > 1 else values_BN


def built(left_BTP: Tensor, right_BTD: Tensor) -> tuple[Tensor, Tensor | None]:
    """Each record's gradient `[B, P, D]`, and the norms of its pieces if those came with it."""
    found = BUILT.attempt(left_BTP, left_BTP, right_BTD) if suits_kernels(left_BTP, right_BTD) else None
    return (product(left_BTP.mT, right_BTD), None) if found is None else found


def _built(left_BTP: Tensor, right_BTD: Tensor) -> tuple[Tensor, Tensor]:
    values_BPD = product(left_BTP.mT, right_BTD)
    return values_BPD, partial_lengths(values_BPD.flatten(1))


def built_thin(lefts: Tensors, rights: Tensors) -> Tensor | None:
    """The gradients `[L, B, P, D]` of L layers, if one launch can build them all."""
    left, right = lefts[0], rights[0]
    suited = left.dtype == right.dtype in (torch.float32, torch.bfloat16) and left.numel() * right.numel() > 0
    thin = min(left.shape[2], right.shape[2]) <= _THIN and left.shape[2] * right.shape[2] < 1 << 31
    return THIN.attempt(left, lefts, rights) if suited and thin and on_gpu(right) else None


def _built_each(lefts: Tensors, rights: Tensors) -> Tensor:
    return torch.stack([product(left.mT, right) for left, right in zip(lefts, rights, strict=True)])


def _thin_example(random: Random, layers: int, *sizes: int, dtype: torch.dtype = torch.float32) -> Any:
    return tuple([random(*sizes[:2], width, dtype=dtype) for _ in range(layers)] for width in sizes[2:])


def _same_gradients(arguments: Any, *results: tuple[Tensor, Tensor]) -> bool:
    return close(arguments, *((values, lengths(pieces_BK)) for values, pieces_BK in results))


def example_weights(random: Random, *holders: Tensor) -> Weights:
    """Uneven weights. The second record has none, and holds NaN."""
    weights_B = random(len(holders[0]), dtype=torch.float32).exp()
    weights_B[1:2] = 0
    for holder in holders:
        holder[1:2] = torch.nan
    return Weights(weights_B)


def _outer_example(random: Random, records: int, count: int, shape: tuple[int, int], overwrite: bool) -> Any:
    lefts, rights = ([random(records, count, width) for _ in range(2)] for width in shape)
    outs = [random(*shape, dtype=torch.float32) for _ in lefts]
    return (
        outs,
        lefts,
        rights,
        [example_weights(random, *pair) for pair in zip(lefts, rights, strict=True)],
        overwrite,
    )


def _dense_example(random: Random, count: int, overwrite: bool) -> Any:
    outs, values = (
        [random(*shape, dtype=torch.float32) for _ in range(2)] for shape in ([count], [3, count])
    )
    return outs, values, [example_weights(random, rows) for rows in values], overwrite


def _awkward_factors(random: Random) -> Iterator[tuple[Any, ...]]:
    yield random(3, 70, 150), random(3, 70, 272)


OUTER_SUM = Kernel(
    "weighted sum of factors",
    "dpgrad.forms.fused.outer_sums:add_outer",
    _add_each_outer,
    lambda random: _outer_example(random, 8, 512, (2048, 2048), True),
    lambda random: [_outer_example(random, 3, 70, (150, 144), overwrite) for overwrite in (True, False)],
)
DENSE_SUM = Kernel(
    "weighted sum of dense gradients",
    "dpgrad.forms.fused.dense_sums:add_dense",
    _add_each_dense,
    lambda random: _dense_example(random, 1 << 22, False),
    lambda random: [_dense_example(random, 5001, overwrite) for overwrite in (True, False)],
)
BUILT = Kernel(
    "dense gradient with its norm",
    "dpgrad.forms.fused.outer_sums:built",
    _built,
    lambda random: (random(1, 4096, 8192), random(1, 4096, 2048)),
    _awkward_factors,
    _same_gradients,
)
THIN = Kernel(
    "gradients of adapters",
    "dpgrad.forms.fused.thin:built_thin",
    _built_each,
    lambda random: _thin_example(random, 8, 4, 512, 16, 2048),
    lambda random: [
        _thin_example(random, 2, 3, 70, 5, 150),
        _thin_example(random, 2, 3, 70, 150, 20, dtype=torch.bfloat16),
    ],
)

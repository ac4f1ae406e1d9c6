"""The norm of a sum of outer products, from two Gram matrices, with a bound on its rounding.

L layers, B records, T (or S) positions. With Gram matrices A and B of the two factors, the squared norm is
the sum of A∘B. Where a record's terms cancel, that is small and the rounding of A and B is not.

Each step of an inner product loses a fraction of the running sum, so n steps put the square off by at most
n losses times the largest sum of |A'|∘|B|, where A' is the Gram matrix of some of the columns. There are two
bounds on that sum:

- The squared magnitude M², where M adds up the terms' norms. For an ordinary record it is up to T times the
  squared norm, so it serves only where n is small.
- ‖A‖·‖B‖ in Frobenius norms, since A - A' is positive semidefinite and so ‖A'‖ ≤ ‖A‖. That holds however
  the positions' lengths are shared out between the factors. With equal shares it never exceeds M².

The torch path cannot shorten its inner products, and takes the second bound with equal shares. The kernel
starts its tensor cores afresh every few columns, and takes the smaller of the two as they come.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from dpgrad.forms.grams import TILE, Block, gram_blocks, remembered_blocks, shared_cache
from dpgrad.forms.products import (
    ROUNDING,
    lengths,
    loss_per_term,
    underflow_losses,
)
from dpgrad.forms.sums import Tensors, suits_kernels
from dpgrad.kernels import Kernel, Random

# No Gram temporary is larger than [B, TILE, TILE], or than this many values.
_TOGETHER = 1 << 24
# A wider factor is measured in parts. Each gives some rows of the gradient, so their squares add up.
_WIDEST = 4096


def ghost_norms(lefts: Tensors, rights: Tensors) -> tuple[Tensor, Tensor]:
    """The squared norms and the magnitudes `[L, B]` of L layers."""
    suited = suits_kernels(lefts[0], rights[0])
    return (suited and GHOST_NORMS.attempt(lefts[0], lefts, rights)) or _by_torch(lefts, rights)


def _by_torch(lefts: Tensors, rights: Tensors) -> tuple[Tensor, Tensor]:
    squares_LB, plain_LB, losses_LB = _sums(lefts, rights)
    if type(squares_LB) is Tensor and squares_LB.is_cpu and squares_LB.dtype == torch.float32:
        # On a CPU it costs nothing to ask whether the allowance would clip a record more.
        doubtful_LB = losses_LB * torch.finfo(torch.float32).eps > 0.005 * squares_LB + 1e-20
        for layer, record in doubtful_LB.nonzero().tolist():
            pair = ([factors[layer][record, None].double()] for factors in (lefts, rights))
            squares_LB[layer, record], losses_LB[layer, record] = _sums(*pair)[0].squeeze(), 0
    return squares_LB, (plain_LB + losses_LB / ROUNDING).sqrt()


def _sums(lefts: Tensors, rights: Tensors) -> Tensor:
    """`[3, L, B]`: the squared norm, M², and the machine epsilons that the Gram matrices can lose."""
    if rights[0].shape[2] > max(lefts[0].shape[2], _WIDEST):
        lefts, rights = rights, lefts
    records, count, width = lefts[0].shape
    part = min(-(-width // (64 * -(-width // _WIDEST))) * 64, width) if width else 1
    loss = loss_per_term(lefts[0]) * part + loss_per_term(rights[0]) * rights[0].shape[2]
    widest = max(part, rights[0].shape[2])
    pairs = [(own, right) for left, right in zip(lefts, rights, strict=True) for own in left.split(part, 2)]
    # An accelerator takes many parts side by side, to save launches. A CPU keeps one in its cache.
    size = 1 if lefts[0].is_cpu else max(_TOGETHER // max(records * min(count, TILE) ** 2, 1), 1)
    cache = shared_cache()
    results = []
    for start in range(0, len(pairs), size):
        left_blocks = [gram_blocks(left) for left, _ in pairs[start : start + size]]
        right_blocks = [remembered_blocks(right, cache) for _, right in pairs[start : start + size]]
        results.append(_part_sums(_side_by_side(left_blocks), _side_by_side(right_blocks), loss, widest))
    return torch.cat(results, 1).view(3, len(lefts), len(pairs) // len(lefts), records).sum(2)


def _side_by_side(sources: Iterable[Iterable[Block]]) -> Iterator[Block]:
    for first, *others in zip(*sources, strict=True):
        block, start, end = first
        yield torch.cat([block, *(other[0] for other in others)]) if others else block, start, end


def _part_sums(lefts: Iterable[Block], rights: Iterable[Block], loss: float, widest: int) -> Tensor:
    """`_sums` for one part. Its `shares` would make each position equally long in both factors."""
    terms, sizes, diagonals, shares = [], [], [], []
    for (left_BTS, start, end), (right_BTS, _, _) in zip(lefts, rights, strict=True):
        _, height, width = left_BTS.shape
        if on_diagonal := end == start + height:
            own_2BT = torch.stack([b.diagonal(width - height, 1, 2) for b in (left_BTS, right_BTS)]).sqrt()
            diagonals.append(own_2BT)
            roots_2BT = own_2BT.clamp(min=torch.finfo(own_2BT.dtype).tiny ** 0.5).sqrt_()
            shares.append(roots_2BT[1] / roots_2BT[0])
            shares_BT = torch.cat(shares, 1) if start else shares[0]
        # The blocks above the diagonal mirror these.
        copies = 1 if on_diagonal and width == height else 2
        shares_B1S = shares_BT[:, None, end - width : end]
        left_BTS, right_BTS = left_BTS * shares_B1S, right_BTS / shares_B1S
        rows_2BT = torch.stack([lengths(left_BTS) * shares[-1], lengths(right_BTS) / shares[-1]])
        sizes.append(copies * rows_2BT.square_().sum(2))
        terms_BTS = left_BTS.mul_(right_BTS)
        terms.append(copies * terms_BTS.sum((1, 2)))
        if on_diagonal and copies == 2:
            terms.append(-terms_BTS[:, :, -height:].sum((1, 2)))
    lengths_2BT = torch.cat(diagonals, 2)
    plain_B = lengths_2BT.prod(0).sum(1).square()
    frobenius_B = torch.stack(sizes).sum(0).sqrt().prod(0)
    losses_B = underflow_losses(lengths_2BT.sum((0, 2)), widest, plain_B.dtype)
    losses_B.add_(torch.fmin(plain_B, frobenius_B), alpha=loss)
    return torch.stack([torch.stack(terms).sum(0), plain_B, losses_B])


def _awkward(random: Random) -> Iterator[tuple[Any, ...]]:
    yield [random(2, 150, 272) for _ in range(2)], [random(2, 150, 40) for _ in range(2)]
    # The worst case for tensor cores: after the first term, each is too small to be added.
    left, right = random(1, 150, 4096).fill_(1.7e-4), random(1, 150, 48).zero_()
    left[:, :, 0] = right[:, :, 0] = 1
    yield [left], [right]


def _within_allowance(arguments: Any, found: Any, expected: Any) -> bool:
    """The kernel must agree with the torch path, and on one record be as near to float64 as it claims."""
    true = _sums(*([factors[0][:1].double()] for factors in arguments))[0, 0, 0]
    square, magnitude = (values_LB[0, 0] for values_LB in found)
    allowed = ROUNDING * torch.finfo(torch.float32).eps * magnitude**2
    return bool((square - true).abs() <= allowed <= 0.02 * true) and found[0].allclose(expected[0], 1e-3)


GHOST_NORMS = Kernel(
    "ghost norm",
    "dpgrad.forms.fused.ghost_norms:ghost_norms",
    _by_torch,
    lambda random: tuple([random(4, 512, 2048) for _ in range(4)] for _ in range(2)),
    _awkward,
    _within_allowance,
)

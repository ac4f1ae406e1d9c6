"""The norm of a sum of outer products, from two Gram matrices, with a bound on its rounding.

B records, T (or S) positions. With Gram matrices A and B of the two factors, the squared norm is the sum of
A∘B. Where a record's terms cancel, that is small and the rounding of A and B is not.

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

import contextlib
import contextvars
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dpgrad.forms.products import ROUNDING, lengths, loss_per_term, on_tensor_cores, product, widen
from dpgrad.kernels import Kernel, Random

Factors = tuple[Tensor, Tensor]
_Block = tuple[Tensor, int, int]  # Of Gram matrices, with its first row and the end of its columns.

# No Gram temporary is larger than [B, _TILE, _TILE].
_TILE = 512
# A wider factor is measured in parts. Each gives some rows of the gradient, so their squares add up.
_WIDEST = 4096

_last_gram: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("last_gram", default=None)


@contextlib.contextmanager
def shared_grams(cache: list[Any]) -> Iterator[None]:
    """Let consecutive forms with one right factor (q, k and v; gate and up) share its Gram matrix."""
    token = _last_gram.set(cache)
    try:
        yield
    finally:
        _last_gram.reset(token)


def measured(left_BTP: Tensor, right_BTD: Tensor) -> tuple[Tensor, Tensor]:
    """Each record's squared norm and magnitude, by torch's operations."""
    squares_B, plain_B, losses_B = _sums(left_BTP, right_BTD)
    if type(squares_B) is Tensor and squares_B.is_cpu and squares_B.dtype == torch.float32:
        # On a CPU it costs nothing to ask whether the allowance would clip a record more.
        doubtful_B = losses_B * torch.finfo(torch.float32).eps > 0.005 * squares_B
        if doubtful_B.any():
            again_B = _sums(left_BTP[doubtful_B].double(), right_BTD[doubtful_B].double())[0]
            squares_B[doubtful_B], losses_B[doubtful_B] = again_B.float(), 0
    return squares_B, (plain_B + losses_B / ROUNDING).sqrt()


def _sums(left: Tensor, right: Tensor) -> Tensor:
    """`[3, B]`: the squared norm, M², and the machine epsilons that the Gram matrices can lose."""
    if right.shape[2] > max(left.shape[2], _WIDEST):
        left, right = right, left
    parts = -(-left.shape[2] // _WIDEST)
    cache = _last_gram.get()
    cache = [] if cache is None else cache
    results = []
    for part in left.split(-(-left.shape[2] // (64 * parts)) * 64, 2) if parts > 1 else [left]:
        loss = sum(loss_per_term(factor) * factor.shape[2] for factor in (part, right))
        results.append(_part_sums(_gram_blocks(part), _remembered_blocks(right, cache), loss))
    return results[0] if parts <= 1 else torch.stack(results).sum(0)


def _part_sums(lefts: Iterable[_Block], rights: Iterable[_Block], loss: float) -> Tensor:
    terms, sizes, diagonals, shares = [], [], [], []
    for (left_BTS, start, end), (right_BTS, _, _) in zip(lefts, rights, strict=True):
        _, height, width = left_BTS.shape
        if on_diagonal := end == start + height:
            own_2BT = torch.stack([b.diagonal(width - height, 1, 2) for b in (left_BTS, right_BTS)]).sqrt()
            diagonals.append(own_2BT.prod(0))
            roots_2BT = own_2BT.clamp_(min=torch.finfo(own_2BT.dtype).tiny ** 0.5).sqrt_()
            shares.append(roots_2BT[1] / roots_2BT[0])
            shares_BT = torch.cat(shares, 1) if start else shares[0]
        scales_BTS = shares[-1][:, :, None] * shares_BT[:, None, end - width : end]
        pair_2BTS = left_BTS.new_empty((2, *left_BTS.shape), dtype=scales_BTS.dtype)
        torch.mul(left_BTS, scales_BTS, out=pair_2BTS[0])
        torch.div(right_BTS, scales_BTS, out=pair_2BTS[1])
        # The blocks above the diagonal mirror these.
        copies = 1 if on_diagonal and width == height else 2
        sizes.append(copies * lengths(pair_2BTS).square_().sum(2))
        terms_BTS = torch.mul(left_BTS, right_BTS, out=scales_BTS)
        terms.append(copies * terms_BTS.sum((1, 2)))
        if on_diagonal and copies == 2:
            terms.append(-terms_BTS[:, :, -height:].sum((1, 2)))
    plain_B = torch.cat(diagonals, 1).sum(1).square()
    frobenius_B = torch.stack(sizes).sum(0).sqrt().prod(0)
    return torch.stack([torch.stack(terms).sum(0), plain_B, loss * torch.minimum(plain_B, frobenius_B)])


def _remembered_blocks(factor_BTD: Tensor, cache: list[Any]) -> Iterable[_Block]:
    if factor_BTD.shape[1] > _TILE:
        return _gram_blocks(factor_BTD)
    if not (cache and _same(cache[0], factor_BTD)):
        cache[:] = factor_BTD, list(_gram_blocks(factor_BTD))
    return cache[1]


def _same(first: Tensor, second: Tensor) -> bool:
    places = [(t.storage_offset(), t.shape, t.stride(), t.dtype) for t in (first, second)]
    return first.untyped_storage() is second.untyped_storage() and places[0] == places[1]


def _gram_blocks(factor_BTD: Tensor) -> Iterator[_Block]:
    """Blocks that cover the lower half of the Gram matrices. Each strip starts from the diagonal."""
    factor = factor_BTD if on_tensor_cores(factor_BTD, factor_BTD) else widen(factor_BTD)
    count = factor.shape[1]
    # Narrow strips skip more of the upper half, but keep neither an accelerator nor the cache busy.
    strips = min(count // 32, 4) if factor.is_cpu else 1
    height = min(-(-count // (8 * max(strips, 1))) * 8, _TILE)
    for start in range(0, count, height):
        stop = min(start + height, count)
        for end in range(stop, 0, -_TILE):
            yield product(factor[:, start:stop], factor[:, max(end - _TILE, 0) : end].mT), start, end


def _each_measured(pairs: Sequence[Factors]) -> list[tuple[Tensor, Tensor]]:
    return [measured(left, right) for left, right in pairs]


def _awkward(random: Random) -> Iterator[tuple[Any, ...]]:
    yield ([(random(2, 150, 272), random(2, 150, 48)) for _ in range(2)],)
    # The worst case for tensor cores: after the first term, each is too small to be added.
    left, right = random(1, 150, 4112), random(1, 150, 48)
    left.fill_(1.7e-4)[:, :, 0] = 1
    yield ([(left, right.zero_().index_fill_(2, right.new_zeros(1, dtype=torch.long), 1))],)


def _within_allowance(arguments: Any, found: Any, expected: Any) -> bool:
    """The kernel must agree with the torch path, and be as near to float64 as it claims."""
    for (left, right), (squares_B, magnitudes_B), (theirs_B, _) in zip(
        arguments[0], found, expected, strict=True
    ):
        true_B = _sums(left[:1].double(), right[:1].double())[0]
        allowed_B = ROUNDING * torch.finfo(torch.float32).eps * magnitudes_B.square()
        near = (squares_B - true_B).abs()[0] <= allowed_B[0] <= 0.02 * true_B[0]
        if not (near and torch.allclose(squares_B, theirs_B, rtol=1e-3)):
            return False
    return True


# It takes many pairs of factors with the same sizes and strides, since one alone would not fill the card.
GHOST_NORMS = Kernel(
    "ghost norm",
    "dpgrad.forms.fused.ghost_norms:ghost_norms",
    _each_measured,
    lambda random: ([(random(4, 512, 2048), random(4, 512, 2048)) for _ in range(4)],),
    _awkward,
    _within_allowance,
)

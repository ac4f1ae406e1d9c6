"""Ghost norms of many layers in one launch. `dpgrad.forms.ghost` derives the bound on their rounding.

A program computes one tile of both Gram matrices, on or below the diagonal, and stores five sums of them.
L layers, B records, K parts of the wider factor.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dpgrad.forms.fused.launching import OffsetTable, card_of, entry
from dpgrad.forms.products import ROUNDING, aligned, loss_per_term, underflow_losses
from dpgrad.forms.sums import Tensors

# The tensor cores start from zero for each run of this many columns, and IEEE addition joins the runs.
RUN = 128
# The wider factor is measured in parts, so that few runs are joined.
_WIDEST = 8192
_LARGE = {"T": 128, "num_warps": 8, "num_stages": 3}
_SMALL = {"T": 64, "num_warps": 4, "num_stages": 3}


def ghost_norms(lefts: Tensors, rights: Tensors) -> tuple[Tensor, Tensor]:
    narrowers, widers = sorted((aligned(lefts), aligned(rights)), key=lambda factors: factors[0].shape[2])
    wider, narrower = widers[0], narrowers[0]
    records, count, width = wider.shape
    parts = -(-width // _WIDEST)
    part = -(-width // (parts * RUN)) * RUN
    fits = 4 * _LARGE["T"] * RUN * _LARGE["num_stages"] <= card_of(wider.device).shared_bytes
    tiles = _LARGE if fits and count > _SMALL["T"] else _SMALL
    side = -(-count // tiles["T"])
    each = side * (side + 1) // 2
    sums, table = (
        wider.new_empty((len(widers), records, parts, each, 5), dtype=torch.float32),
        OffsetTable(widers, narrowers),
    )
    _ghost[(records * parts * each, len(widers))](
        sums,
        wider,
        narrower,
        table.values,
        count,
        parts,
        part,
        width,
        narrower.shape[2],
        *wider.stride()[:2],
        *narrower.stride()[:2],
        STEP=min(table.steps),
        RUN=RUN,
        **tiles,
    )
    return _joined(sums, count, loss_per_term(wider), (part, narrower.shape[2]))


def _joined(sums: Tensor, count: int, loss: float, widths: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """The squared norms and the magnitudes, from the tiles' sums."""
    sums_LBK5 = sums.sum(3, dtype=torch.float64)
    runs = [-(-width // RUN) for width in widths]
    plain_LBK = sums_LBK5[..., 1].square()
    # Squares of Gram entries may have underflowed. The runs' Frobenius norms add up to at most the root of
    # their number times the whole matrix's.
    frobenius_LBK = (sums_LBK5[..., 2:4] + count**2 * torch.finfo(torch.float32).tiny).prod(3).sqrt()
    losses_LBK = torch.fmin(
        plain_LBK * sum(loss * RUN + number / 2 for number in runs),
        frobenius_LBK * sum(loss * RUN * number**0.5 + number / 2 for number in runs),
    )
    losses_LBK += underflow_losses(sums_LBK5[..., 4], max(widths), torch.float32)
    magnitudes_LB = plain_LBK.add(losses_LBK, alpha=1 / ROUNDING).sum(2).sqrt()
    return sums_LBK5[..., 0].sum(2).float(), magnitudes_LB.float()


@triton.jit
def _gram(
    factor: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    count: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    T: tl.constexpr,
    RUN: tl.constexpr,
) -> Any:
    at_T1, at_1K = tl.arange(0, T)[:, None], tl.arange(0, RUN)[None, :]
    upper, lower = (
        factor + tl.cast(down * T, tl.int64) * stride,
        factor + tl.cast(across * T, tl.int64) * stride,
    )
    places = at_T1 * stride + at_1K
    gram = tl.zeros((T, T), tl.float32)
    for start in range(0, width, RUN):
        inside = at_1K < width - start
        rows = tl.load(upper + start + places, inside & (at_T1 < count - down * T), other=0.0)
        columns = tl.load(lower + start + places, inside & (at_T1 < count - across * T), other=0.0)
        # The compiler would move a plain addition into the tensor cores.
        gram = tl.fma(tl.dot(rows, columns.T), 1.0, gram)
    return gram


@triton.jit(do_not_specialize=["count", "parts"])
def _ghost(
    sums: tl.tensor,
    wider: tl.tensor,
    narrower: tl.tensor,
    table: tl.tensor,
    count: tl.int32,
    parts: tl.int32,
    part: tl.tensor,
    wider_width: tl.tensor,
    narrower_width: tl.tensor,
    wider_record: tl.tensor,
    wider_position: tl.tensor,
    narrower_record: tl.tensor,
    narrower_position: tl.tensor,
    STEP: tl.constexpr,
    T: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    side = tl.cdiv(count, T)
    each = side * (side + 1) // 2
    number, across, down = tl.program_id(0) // each, tl.program_id(0) % each, 0
    while across > down:
        down += 1
        across -= down
    start = number % parts * part
    record = (number // parts).to(tl.int64)
    wider += entry(table, 0, STEP) + record * wider_record + start
    narrower += entry(table, 1, STEP) + record * narrower_record
    width = tl.minimum(wider_width - start, part)
    first = _gram(wider, wider_position, width, count, down, across, T, RUN)
    second = _gram(narrower, narrower_position, narrower_width, count, down, across, T, RUN)
    copies = tl.where(down == across, 1.0, 2.0)  # The tiles above the diagonal mirror these.
    sums += 5 * (tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0))
    tl.store(sums, copies * tl.sum(tl.sum(first * second, 1)))
    tl.store(sums + 2, copies * tl.sum(tl.sum(first * first, 1)))
    tl.store(sums + 3, copies * tl.sum(tl.sum(second * second, 1)))
    diagonal = down * T + tl.arange(0, T)[:, None] == across * T + tl.arange(0, T)[None, :]
    first_T = tl.sqrt(tl.sum(tl.where(diagonal, first, 0.0), 1))
    second_T = tl.sqrt(tl.sum(tl.where(diagonal, second, 0.0), 1))
    tl.store(sums + 1, tl.sum(first_T * second_T))
    tl.store(sums + 4, tl.sum(first_T + second_T))

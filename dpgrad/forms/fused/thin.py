"""Each record's gradient for many layers in one launch, where one factor is as narrow as an adapter's.

A program reads a strip of the wide factor once, and owns all R rows of the gradient for it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dpgrad.forms.fused.launching import OffsetTable, entry
from dpgrad.forms.sums import Tensors

_TILES = {"D": 64, "T": 32, "num_warps": 4}


def built_thin(lefts: Tensors, rights: Tensors) -> Tensor:
    (records, count, rows), columns = lefts[0].shape, rights[0].shape[2]
    values_LBPD = lefts[0].new_empty((len(lefts), records, rows, columns), dtype=torch.float32)
    thins, wides, strides = (
        (lefts, rights, (columns, 1)) if rows <= columns else (rights, lefts, (1, columns))
    )
    rank, width, table = min(rows, columns), max(rows, columns), OffsetTable(thins, wides)
    _thin[(records * -(-width // _TILES["D"]), len(lefts))](
        values_LBPD,
        thins[0],
        wides[0],
        table.values,
        count,
        rank,
        width,
        *strides,
        *thins[0].stride(),
        *wides[0].stride(),
        STEP=min(table.steps),
        R=max(1 << (rank - 1).bit_length(), 16),
        **_TILES,
    )
    return values_LBPD


@triton.jit(do_not_specialize=["count"])
def _thin(
    out: tl.tensor,
    thin: tl.tensor,
    wide: tl.tensor,
    table: tl.tensor,
    count: tl.int32,
    rank: tl.tensor,
    width: tl.tensor,
    out_thin: tl.tensor,
    out_wide: tl.tensor,
    thin_record: tl.tensor,
    thin_position: tl.tensor,
    thin_feature: tl.tensor,
    wide_record: tl.tensor,
    wide_position: tl.tensor,
    wide_feature: tl.tensor,
    STEP: tl.constexpr,
    R: tl.constexpr,
    D: tl.constexpr,
    T: tl.constexpr,
) -> None:
    strips = tl.cdiv(width, D)
    record = (tl.program_id(0) // strips).to(tl.int64)
    at_R1, at_1D = tl.arange(0, R)[:, None], (tl.program_id(0) % strips * D + tl.arange(0, D))[None, :]
    thin += entry(table, 0, STEP) + record * thin_record + at_R1.to(tl.int64) * thin_feature
    wide += entry(table, 1, STEP) + record * wide_record + at_1D.to(tl.int64) * wide_feature
    total = tl.zeros((R, D), tl.float32)
    for start in range(0, count, T):
        at_T = (start + tl.arange(0, T)).to(tl.int64)
        at_1T, at_T1 = at_T[None, :], at_T[:, None]
        thin_RT = tl.load(thin + at_1T * thin_position, (at_R1 < rank) & (at_1T < count), other=0.0)
        wide_TD = tl.load(wide + at_T1 * wide_position, (at_T1 < count) & (at_1D < width), other=0.0)
        total = tl.dot(thin_RT, wide_TD, total, input_precision="ieee")
    out += (tl.program_id(1).to(tl.int64) * (tl.num_programs(0) // strips) + record) * rank * width
    tl.store(out + at_R1 * out_thin + at_1D * out_wide, total, (at_R1 < rank) & (at_1D < width))

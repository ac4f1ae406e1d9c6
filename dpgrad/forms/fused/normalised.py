"""The RMSNorm and LayerNorm rules, in one read of the inputs and the backprops."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dpgrad.forms.fused.launching import OffsetTable, card_of, entry
from dpgrad.forms.sums import Tensors


def affine_gradients(inputs: Tensors, backprops: Tensors, eps: float, centred: bool) -> Tensor:
    inputs_BTD, backprops_BTD, table = inputs[0], backprops[0], OffsetTable(inputs, backprops)
    layers, (records, count, width) = len(inputs), inputs_BTD.shape
    padded = 1 << (width - 1).bit_length()
    rows = min(max(4096 // padded, 1), 8)
    # Long records are cut into stretches, so that there are enough programs to keep the memory busy.
    stretches = -(-4 * card_of(inputs_BTD.device).multiprocessors // (layers * records))
    span = -(-count // (stretches * rows)) * rows
    stretches = -(-count // span)
    sums_KLBSD = inputs_BTD.new_empty((1 + centred, layers, records, stretches, width), dtype=torch.float32)
    _affine[(records * stretches, layers)](
        sums_KLBSD,
        inputs_BTD,
        backprops_BTD,
        table.values,
        eps,
        count,
        span,
        width,
        *inputs_BTD.stride()[:2],
        *backprops_BTD.stride()[:2],
        STEP=min(table.steps),
        CENTRED=centred,
        T=rows,
        D=padded,
        num_warps=min(max(rows * padded // 512, 1), 16),
    )
    return sums_KLBSD.sum(3)


@triton.jit(do_not_specialize=["count", "span"])
def _affine(
    sums: tl.tensor,
    inputs: tl.tensor,
    backprops: tl.tensor,
    table: tl.tensor,
    eps: tl.float32,
    count: tl.int32,
    span: tl.int32,
    width: tl.tensor,
    input_record: tl.tensor,
    input_position: tl.tensor,
    backprop_record: tl.tensor,
    backprop_position: tl.tensor,
    STEP: tl.constexpr,
    CENTRED: tl.constexpr,
    T: tl.constexpr,
    D: tl.constexpr,
) -> None:
    stretches = tl.cdiv(count, span)
    record, stretch = (tl.program_id(0) // stretches).to(tl.int64), tl.program_id(0) % stretches
    at_D = tl.arange(0, D)
    inputs += entry(table, 0, STEP) + record * input_record + at_D[None, :]
    backprops += entry(table, 1, STEP) + record * backprop_record + at_D[None, :]
    scale_TD, shift_TD = tl.zeros((T, D), tl.float32), tl.zeros((T, D), tl.float32)
    for start in range(stretch * span, tl.minimum(stretch * span + span, count), T):
        at_T1 = (start + tl.arange(0, T))[:, None].to(tl.int64)
        inside = (at_T1 < count) & (at_D[None, :] < width)
        x_TD = tl.load(inputs + at_T1 * input_position, inside, other=0.0).to(tl.float32)
        g_TD = tl.load(backprops + at_T1 * backprop_position, inside, other=0.0).to(tl.float32)
        if CENTRED:
            x_TD = tl.where(inside, x_TD - tl.sum(x_TD, 1, keep_dims=True) / width, 0.0)
            shift_TD += g_TD
        scales_T1 = tl.rsqrt(tl.sum(x_TD * x_TD, 1, keep_dims=True) / width + eps)
        scale_TD += tl.where(at_T1 < count, scales_T1, 0.0) * x_TD * g_TD  # With eps 0, padding gives inf.
    sums += (tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)) * width + at_D
    tl.store(sums, tl.sum(scale_TD, 0), at_D < width)
    if CENTRED:
        half = tl.num_programs(0).to(tl.int64) * tl.num_programs(1) * width
        tl.store(sums + half, tl.sum(shift_TD, 0), at_D < width)

"""Sums of outer products on tensor cores. Each program owns one tile of P rows and D columns."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dpgrad.forms.fused.card import card_of
from dpgrad.forms.products import aligned
from dpgrad.forms.sums import Weights

_LARGE = {"P": 128, "D": 256, "T": 64, "num_warps": 8, "num_stages": 3}
_MEDIUM = {"P": 128, "D": 128, "T": 64, "num_warps": 4, "num_stages": 3}
_SMALL = {"P": 64, "D": 128, "T": 64, "num_warps": 4, "num_stages": 4}


def add_outer(
    out_PD: Tensor, left_BTP: Tensor, right_BTD: Tensor, weights: Weights, overwrite: bool
) -> Tensor:
    left_BTP, right_BTD = aligned(left_BTP), aligned(right_BTD)
    tiles, programs = _tiles(out_PD.device, 1, *out_PD.shape)
    _weighted_sum[(programs,)](
        out_PD,
        left_BTP,
        right_BTD,
        weights.values_B.contiguous(),
        *left_BTP.shape[:2],
        *out_PD.shape,
        *left_BTP.stride()[:2],
        *right_BTD.stride()[:2],
        OVERWRITE=overwrite,
        **tiles,
    )
    return out_PD


def built(left_BTP: Tensor, right_BTD: Tensor) -> tuple[Tensor, Tensor]:
    (records, count, rows), columns = left_BTP.shape, right_BTD.shape[2]
    left_BTP, right_BTD = aligned(left_BTP), aligned(right_BTD)
    tiles, programs = _tiles(left_BTP.device, records, rows, columns)
    values_BPD = left_BTP.new_empty((records, rows, columns), dtype=torch.float32)
    squares_BK = values_BPD.new_empty((records, programs))
    _dense[(records * programs,)](
        values_BPD,
        squares_BK,
        left_BTP,
        right_BTD,
        count,
        rows,
        columns,
        *left_BTP.stride()[:2],
        *right_BTD.stride()[:2],
        **tiles,
    )
    return values_BPD, squares_BK.sum(1)


def _tiles(device: torch.device, copies: int, rows: int, columns: int) -> tuple[dict[str, Any], int]:
    """The largest tiles that fit the card and keep it busy, and how many of them cover a matrix."""
    card = card_of(device)
    for tiles in (_LARGE, _MEDIUM, _SMALL):
        programs = -(-rows // tiles["P"]) * -(-columns // tiles["D"])
        fits = 2 * (tiles["P"] + tiles["D"]) * tiles["T"] * tiles["num_stages"] <= card.shared_bytes
        if fits and copies * programs >= 0.75 * card.multiprocessors:
            break
    return tiles, programs


@triton.jit
def _tile(number: tl.tensor, rows: tl.tensor, columns: tl.tensor, P: tl.constexpr, D: tl.constexpr) -> Any:
    """A tile's rows and columns. Programs that run together cover a square, and so share their reads."""
    down, across = tl.cdiv(rows, P), tl.cdiv(columns, D)
    top = number // (16 * across) * 16
    height, place = tl.minimum(down - top, 16), number % (16 * across)
    return (top + place % height) * P + tl.arange(0, P), place // height * D + tl.arange(0, D)


@triton.jit
def _read(
    start: tl.tensor,
    stride: tl.tensor,
    remaining: tl.tensor,
    at: tl.tensor,
    width: tl.tensor,
    T: tl.constexpr,
) -> tl.tensor:
    positions = tl.arange(0, T)[:, None]
    inside = (positions < remaining) & (at[None, :] < tl.cdiv(width, 16) * 16)
    return tl.load(start + (positions * stride + at[None, :]), inside, other=0.0)


@triton.jit(do_not_specialize=["records", "count"], do_not_specialize_on_alignment=["weights"])
def _weighted_sum(
    out: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    weights: tl.tensor,
    records: tl.int32,
    count: tl.int32,
    rows: tl.tensor,
    columns: tl.tensor,
    left_record: tl.tensor,
    left_position: tl.tensor,
    right_record: tl.tensor,
    right_position: tl.tensor,
    OVERWRITE: tl.constexpr,
    P: tl.constexpr,
    D: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """The factors reach the tensor cores as they are, and only the float32 accumulator is ever scaled.

    The accumulator holds the sum so far in units of the current record's weight. One accumulator thus
    serves all records, and one loop, whose loads run ahead across the ends of the records.
    """
    at_P, at_D = _tile(tl.program_id(0), rows, columns, P, D)
    total = tl.zeros((P, D), tl.float32)
    unit = tl.load(weights)
    unit = tl.where(unit != 0, unit, 1.0)
    steps = tl.cdiv(count, T)
    for first in range(0, records, 32):
        # One bit for each record that is to be read.
        bits = tl.arange(0, 32)
        weighted = tl.load(weights + first + bits, first + bits < records, other=0.0) != 0
        wanted = tl.sum(weighted.to(tl.int32) << bits)
        record, step = 0, 0
        for _ in range(tl.minimum(records - first, 32) * steps):
            remaining = (count - step * T) * ((wanted >> record) & 1)
            b, t = tl.cast(first + record, tl.int64), tl.cast(step * T, tl.int64)
            left_TP = _read(
                left + b * left_record + t * left_position, left_position, remaining, at_P, rows, T
            )
            right_TD = _read(
                right + b * right_record + t * right_position, right_position, remaining, at_D, columns, T
            )
            total = tl.dot(left_TP.T, right_TD, total)
            ended = step == steps - 1
            if ended:
                following = tl.load(weights + b + 1, b + 1 < records, other=0.0)
                following = tl.where(following != 0, following, unit)
                total *= unit / following
                unit = following
            record, step = tl.where(ended, record + 1, record), tl.where(ended, 0, step + 1)
    places = out + at_P[:, None].to(tl.int64) * columns + at_D[None, :]
    inside = (at_P[:, None] < rows) & (at_D[None, :] < columns)
    if OVERWRITE:
        tl.store(places, total * unit, inside)
    else:  # Nobody else writes here. The memory system adds, which needs no registers for the old values.
        tl.atomic_add(places, total * unit, inside, sem="relaxed")


@triton.jit(do_not_specialize=["count"])
def _dense(
    out: tl.tensor,
    squares: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    count: tl.int32,
    rows: tl.tensor,
    columns: tl.tensor,
    left_record: tl.tensor,
    left_position: tl.tensor,
    right_record: tl.tensor,
    right_position: tl.tensor,
    P: tl.constexpr,
    D: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """A tile of one record's gradient, and the sum of the very squares that are stored."""
    each = tl.cdiv(rows, P) * tl.cdiv(columns, D)
    b = (tl.program_id(0) // each).to(tl.int64)
    at_P, at_D = _tile(tl.program_id(0) % each, rows, columns, P, D)
    left, right = left + b * left_record, right + b * right_record
    total = tl.zeros((P, D), tl.float32)
    for start in range(0, count, T):
        left_TP = _read(left, left_position, count - start, at_P, rows, T)
        right_TD = _read(right, right_position, count - start, at_D, columns, T)
        total = tl.dot(left_TP.T, right_TD, total)
        left, right = left + T * left_position, right + T * right_position
    tl.store(squares + tl.program_id(0), tl.sum(tl.sum(total * total, 1)))
    places = out + (b * rows + at_P[:, None]) * columns + at_D[None, :]
    tl.store(places, total, (at_P[:, None] < rows) & (at_D[None, :] < columns))

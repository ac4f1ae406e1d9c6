"""Sums of outer products on tensor cores. Each program owns one tile of P rows and D columns."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dpgrad.forms.fused.launching import Card, OffsetTable, card_of, entry
from dpgrad.forms.products import aligned
from dpgrad.forms.sums import Tensors, Weights

_LARGE = {"P": 128, "D": 256, "T": 64, "num_warps": 8, "num_stages": 3}
_MEDIUM = {"P": 128, "D": 128, "T": 64, "num_warps": 8, "num_stages": 3}
_SMALL = {"P": 64, "D": 64, "T": 64, "num_warps": 4, "num_stages": 4}


def add_outer(
    outs: Tensors, lefts: Tensors, rights: Tensors, weights: Sequence[Weights], overwrite: bool
) -> Tensors:
    (records, count, rows), columns = lefts[0].shape, rights[0].shape[2]
    lefts, rights, factors = aligned(lefts), aligned(rights), [own.values_B.contiguous() for own in weights]
    table = OffsetTable(outs, lefts, rights, factors)
    whole = columns % 16 == outs[0].storage_offset() % 4 == 0 and table.steps[0] > 1
    tiles, programs = _tiles(card_of(outs[0].device), len(outs), rows, columns, whole)
    _weighted_sum[(programs, len(outs))](
        outs[0],
        lefts[0],
        rights[0],
        factors[0],
        table.values,
        records,
        count,
        rows,
        columns,
        *lefts[0].stride()[:2],
        *rights[0].stride()[:2],
        OUT_STEP=table.steps[0],
        STEP=min(table.steps[1:3]),
        OVERWRITE=overwrite,
        **tiles,
    )
    return outs


def built(left_BTP: Tensor, right_BTD: Tensor) -> tuple[Tensor, Tensor]:
    (records, count, rows), columns = left_BTP.shape, right_BTD.shape[2]
    (left_BTP,), (right_BTD,) = aligned([left_BTP]), aligned([right_BTD])
    tiles, programs = _tiles(card_of(left_BTP.device), records, rows, columns, columns % 16 == 0)
    values_BPD = left_BTP.new_empty((records, rows, columns), dtype=torch.float32)
    lengths_BK = values_BPD.new_empty((records, programs))
    _dense[(records * programs,)](
        values_BPD,
        lengths_BK,
        left_BTP,
        right_BTD,
        count,
        rows,
        columns,
        *left_BTP.stride()[:2],
        *right_BTD.stride()[:2],
        **tiles,
    )
    return values_BPD, lengths_BK


@functools.lru_cache(1024)
def _tiles(card: Card, copies: int, rows: int, columns: int, whole: bool) -> tuple[dict[str, Any], int]:
    """The largest tiles that fit the card and keep it busy, and how many of them cover a matrix.

    The largest fit into the registers only from Hopper on, and only if they are stored in `whole` vectors.
    """
    for tiles in (_LARGE, _MEDIUM, _SMALL)[0 if whole and card.generation >= 9 else 1 :]:
        programs = -(-rows // tiles["P"]) * -(-columns // tiles["D"])
        fits = 2 * (tiles["P"] + tiles["D"]) * tiles["T"] * tiles["num_stages"] <= card.shared_bytes
        full = 2 * rows > tiles["P"] and 2 * columns > tiles["D"]
        if fits and full and copies * programs >= 0.75 * card.multiprocessors:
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
    table: tl.tensor,
    records: tl.int32,
    count: tl.int32,
    rows: tl.tensor,
    columns: tl.tensor,
    left_record: tl.tensor,
    left_position: tl.tensor,
    right_record: tl.tensor,
    right_position: tl.tensor,
    OUT_STEP: tl.constexpr,
    STEP: tl.constexpr,
    OVERWRITE: tl.constexpr,
    P: tl.constexpr,
    D: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """The factors reach the tensor cores as they are, and only the float32 accumulator is ever scaled.

    The accumulator holds the sum so far in units of the current record's weight. One accumulator thus
    serves all records, and one loop, whose loads run ahead across the ends of the records.
    """
    out, weights = out + entry(table, 0, OUT_STEP), weights + entry(table, 3, 1)
    left, right = left + entry(table, 1, STEP), right + entry(table, 2, STEP)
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
    lengths: tl.tensor,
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
    """A tile of one record's gradient, and the norm of the very values that are stored."""
    each = tl.cdiv(rows, P) * tl.cdiv(columns, D)
    b = (tl.program_id(0) // each).to(tl.int64)
    at_P, at_D = _tile(tl.program_id(0) % each, rows, columns, P, D)
    left, right = left + b * left_record, right + b * right_record
    total = tl.zeros((P, D), tl.float32)
    tl.assume(count > 0)
    for start in range(0, count, T):
        t = tl.cast(start, tl.int64)
        left_TP = _read(left + t * left_position, left_position, count - start, at_P, rows, T)
        right_TD = _read(right + t * right_position, right_position, count - start, at_D, columns, T)
        total = tl.dot(left_TP.T, right_TD, total)
    places = out + (b * rows + at_P[:, None]) * columns + at_D[None, :]
    tl.store(places, total, (at_P[:, None] < rows) & (at_D[None, :] < columns))
    tl.store(lengths + tl.program_id(0), tl.sqrt(tl.sum(tl.sum(total * total, 1))))

"""The last of a total's terms, its noise and its rounding, in one pass. `philox` defines the noise."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from dpgrad.forms import Total
from dpgrad.forms.fused.dense_sums import plus_weighted
from dpgrad.forms.fused.launching import OffsetTable, entry
from dpgrad.forms.sums import Tensors
from dpgrad.mechanism.noise import host, philox

_TILES = {"N": 128, "num_warps": 1}  # Counters, of four elements each.
_ROUNDS, _COARSE = tl.constexpr(philox.ROUNDS), tl.constexpr(host.COARSE)
_MULTIPLIER_0, _MULTIPLIER_1 = map(tl.constexpr, philox.MULTIPLIERS)
_STEP_0, _STEP_1 = map(tl.constexpr, philox.KEY_STEPS)
_RADIANS, _FRACTION = tl.constexpr(math.pi / 2**31), tl.constexpr(2.0**-32)
_UNIT = tl.constexpr(host.UNIT)


def noised(totals: Sequence[Total], draws: Sequence[philox.Draw], dtype: torch.dtype) -> Tensors:
    """The totals are alike in their sizes, and in which of their two parts they have."""
    like = totals[0].like
    sums = [total.so_far for total in totals if total.so_far is not None]
    waiting = [total.waiting for total in totals if total.waiting is not None]
    rows, weights = [pair[0] for pair in waiting], [pair[1].values_B.contiguous() for pair in waiting]
    outs = sums if sums and like.dtype == dtype else [torch.empty_like(like, dtype=dtype) for _ in totals]
    numbers = []  # Five rows for each draw: the streams' four words, and the bits of its factor.
    for streams, std in draws:
        numbers += [*zip(*streams, strict=True), struct.unpack("i", struct.pack("f", std)) * len(totals)]
    table = OffsetTable(outs, sums or outs, rows or outs, weights or outs, numbers=numbers)
    _noise[(-(-like.numel() // (4 * _TILES["N"])), len(totals))](
        outs[0],
        *(part[0] if part else None for part in (sums, rows, weights)),
        table.values,
        len(rows[0]) if rows else 0,
        like.numel(),
        len(draws),
        STEP=min(table.steps[:3]),
        **_TILES,
    )
    return outs


@triton.jit
def _words(counters: tl.tensor, key_0: tl.tensor, key_1: tl.tensor, two: tl.tensor, three: tl.tensor) -> Any:
    a, b = counters.to(tl.uint32), (counters >> 32).to(tl.uint32)
    c, d = tl.zeros_like(a) + two.to(tl.uint32), tl.zeros_like(a) + three.to(tl.uint32)
    key_0, key_1 = key_0.to(tl.uint32), key_1.to(tl.uint32)
    for _ in tl.static_range(_ROUNDS):
        first, second = a.to(tl.uint64) * _MULTIPLIER_0, c.to(tl.uint64) * _MULTIPLIER_1
        a, c = (second >> 32).to(tl.uint32) ^ b ^ key_0, (first >> 32).to(tl.uint32) ^ d ^ key_1
        b, d = second.to(tl.uint32), first.to(tl.uint32)
        key_0, key_1 = key_0 + _STEP_0, key_1 + _STEP_1
    return a, b, c, d


@triton.jit
def _fraction(word: tl.tensor, high: tl.tensor, low: tl.tensor) -> tl.tensor:
    fine = (high.to(tl.float32) + (low.to(tl.float32) + 0.5) * _FRACTION) * _FRACTION
    return tl.where(word < _COARSE, fine, 0.5)


@triton.jit
def _pair(radius: tl.tensor, fraction: tl.tensor, angle: tl.tensor) -> Any:
    """Two normal values. The card's own approximate functions are avoided: they may differ between cards."""
    length = tl.sqrt_rn(-2.0 * tl.log((radius.to(tl.float32) + fraction) * _UNIT))
    # The nearest quarter turn, and Taylor series in what is left, which are exact to float32.
    quarter = (angle + (1 << 29)) >> 30
    x = ((angle | 1) - (quarter << 30)).to(tl.int32).to(tl.float32) * _RADIANS
    y = x * x
    sine = x + x * y * (-1 / 6 + y * (1 / 120 + y * (-1 / 5040 + y * (1 / 362880))))
    cosine = 1 + y * (-1 / 2 + y * (1 / 24 + y * (-1 / 720 + y * (1 / 40320))))
    length = tl.where(quarter >= 2, -length, length)
    odd = (quarter & 1) == 1
    return length * tl.where(odd, -sine, cosine), length * tl.where(odd, cosine, sine)


@triton.jit(do_not_specialize=["records"], do_not_specialize_on_alignment=["weights"])
def _noise(
    out: tl.tensor,
    so_far: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    table: tl.tensor,
    records: tl.int32,
    count: tl.tensor,
    draws: tl.tensor,
    STEP: tl.constexpr,
    N: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * N
    at = 4 * first + tl.arange(0, 4 * N)
    total = tl.zeros((4 * N,), tl.float32)
    if so_far is not None:
        total = tl.load(so_far + entry(table, 1, STEP) + at, at < count)
    if rows is not None:
        total = plus_weighted(
            total, rows + entry(table, 2, STEP), weights + entry(table, 3, 1), records, count, at
        )
    counters = (first + tl.arange(0, N)).to(tl.uint64)
    for draw in range(draws):
        own = table + 5 * draw * tl.num_programs(1)
        key_0, key_1, two, three = entry(own, 4, 1), entry(own, 5, 1), entry(own, 6, 1), entry(own, 7, 1)
        a, b, c, d = _words(counters, key_0, key_1, two, three)
        fraction_a, fraction_c = tl.full((N,), 0.5, tl.float32), tl.full((N,), 0.5, tl.float32)
        if tl.min(tl.minimum(a, c)) < _COARSE:
            e, f, g, h = _words(counters | (1 << 63), key_0, key_1, two, three)
            fraction_a, fraction_c = _fraction(a, e, f), _fraction(c, g, h)
        zeroth, first_normal = _pair(a, fraction_a, b)
        second, third = _pair(c, fraction_c, d)
        normals = tl.interleave(tl.interleave(zeroth, second), tl.interleave(first_normal, third))
        total += entry(own, 8, 1).to(tl.int32).to(tl.float32, bitcast=True) * normals
    tl.store(out + entry(table, 0, STEP) + at, total, at < count)

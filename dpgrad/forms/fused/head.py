"""A chunk of a head's logits: their softmax's sums in one read, and their gradient in their own place.

`dpgrad.forms.head` has the formulas. N positions, V words.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048


def statistics(logits_NV: Tensor, metrics: bool) -> Tensor:
    found_NK = logits_NV.new_empty((len(logits_NV), 5 if metrics else 1), dtype=torch.float32)
    _statistics[(len(logits_NV),)](
        found_NK, logits_NV, logits_NV.shape[1], METRICS=metrics, V=_BLOCK, num_warps=8
    )
    return found_NK


def deltas(logits_NV: Tensor, log_sums_N: Tensor, targets_N: Tensor, scales_N: Tensor) -> Tensor:
    count, words = logits_NV.shape
    by_position = (part.contiguous() for part in (log_sums_N, targets_N, scales_N))
    _deltas[(count, -(-words // _BLOCK))](logits_NV, *by_position, words, V=_BLOCK, num_warps=8)
    return logits_NV


@triton.jit
def _statistics(
    found: tl.tensor, logits: tl.tensor, words: tl.tensor, METRICS: tl.constexpr, V: tl.constexpr
) -> None:
    """The sums are kept in units of the exponential of the largest logit so far."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * words
    largest, likeliest = -float("inf"), 0
    chances, weighted, squares, plain = 0.0, 0.0, 0.0, 0.0
    for start in range(0, words, V):
        at_V = start + tl.arange(0, V)
        x_V = tl.load(logits + at_V, at_V < words, other=-float("inf")).to(tl.float32)
        top = tl.max(x_V)
        if METRICS:
            likeliest = tl.where(top > largest, start + tl.argmax(x_V, 0), likeliest)
        shrink, largest = tl.exp(largest - tl.maximum(largest, top)), tl.maximum(largest, top)
        e_V = tl.exp(x_V - largest)
        chances = chances * shrink + tl.sum(e_V)
        if METRICS:
            x_V = tl.where(at_V < words, x_V, 0.0)
            weighted, plain = weighted * shrink + tl.sum(e_V * x_V), plain + tl.sum(x_V)
            squares = squares * shrink * shrink + tl.sum(e_V * e_V)
    log_sum = largest + tl.log(chances)
    found += row * (5 if METRICS else 1)
    tl.store(found, log_sum)
    if METRICS:
        tl.store(found + 1, log_sum - weighted / chances)
        tl.store(found + 2, plain / words)
        tl.store(found + 3, likeliest)
        tl.store(found + 4, tl.log(squares) - 2 * tl.log(chances))


@triton.jit(do_not_specialize_on_alignment=["log_sums", "targets", "scales"])
def _deltas(
    logits: tl.tensor,
    log_sums: tl.tensor,
    targets: tl.tensor,
    scales: tl.tensor,
    words: tl.tensor,
    V: tl.constexpr,
) -> None:
    row, at_V = tl.program_id(0).to(tl.int64), tl.program_id(1) * V + tl.arange(0, V)
    places, scale = logits + row * words + at_V, tl.load(scales + row)
    chances_V = tl.exp(tl.load(places, at_V < words, other=0.0).to(tl.float32) - tl.load(log_sums + row))
    deltas_V = (chances_V - tl.where(at_V == tl.load(targets + row), 1.0, 0.0)) * scale
    tl.store(places, tl.where(scale == 0, 0.0, deltas_V).to(logits.dtype.element_ty), at_V < words)

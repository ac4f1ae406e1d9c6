"""The weighted sum of dense gradients, in one read of each."""

from collections.abc import Sequence

import triton
import triton.language as tl

from dpgrad.forms.fused.launching import OffsetTable, entry
from dpgrad.forms.sums import Tensors, Weights

_BLOCK = 1024


def add_dense(outs: Tensors, values: Tensors, weights: Sequence[Weights], overwrite: bool) -> Tensors:
    count, factors = outs[0].numel(), [own.values_B.contiguous() for own in weights]
    table = OffsetTable(outs, values, factors)
    _dense_sum[(-(-count // _BLOCK), len(outs))](
        outs[0],
        values[0],
        factors[0],
        table.values,
        len(values[0]),
        count,
        STEP=min(table.steps[:2]),
        OVERWRITE=overwrite,
        N=_BLOCK,
    )
    return outs


@triton.jit
def plus_weighted(
    total: tl.tensor,
    values: tl.tensor,
    weights: tl.tensor,
    records: tl.tensor,
    count: tl.tensor,
    at: tl.tensor,
) -> tl.tensor:
    """`total` plus the weighted sum of the rows' elements `at`. A row of weight 0 is not read."""
    for record in range(records):
        weight = tl.load(weights + record)
        total += weight * tl.load(values + at, at < tl.where(weight != 0, count, 0), other=0.0)
        values += count
    return total


@triton.jit(do_not_specialize=["records"], do_not_specialize_on_alignment=["weights"])
def _dense_sum(
    out: tl.tensor,
    values: tl.tensor,
    weights: tl.tensor,
    table: tl.tensor,
    records: tl.int32,
    count: tl.tensor,
    STEP: tl.constexpr,
    OVERWRITE: tl.constexpr,
    N: tl.constexpr,
) -> None:
    out, values = out + entry(table, 0, STEP), values + entry(table, 1, STEP)
    weights += entry(table, 2, 1)
    at = tl.program_id(0).to(tl.int64) * N + tl.arange(0, N)
    total = tl.zeros((N,), tl.float32) if OVERWRITE else tl.load(out + at, at < count)
    tl.store(out + at, plus_weighted(total, values, weights, records, count, at), at < count)

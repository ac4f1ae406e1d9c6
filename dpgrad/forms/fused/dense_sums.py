"""The weighted sum of dense gradients, in one read of each."""

import triton
import triton.language as tl
from torch import Tensor

from dpgrad.forms.sums import Weights

_BLOCK = 2048


def add_dense(out_N: Tensor, values_BN: Tensor, weights: Weights, overwrite: bool) -> Tensor:
    records, count = values_BN.shape
    _dense_sum[(-(-count // _BLOCK),)](
        out_N, values_BN, weights.values_B.contiguous(), records, count, OVERWRITE=overwrite, N=_BLOCK
    )
    return out_N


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
    records: tl.int32,
    count: tl.tensor,
    OVERWRITE: tl.constexpr,
    N: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * N + tl.arange(0, N)
    total = tl.zeros((N,), tl.float32) if OVERWRITE else tl.load(out + at, at < count)
    tl.store(out + at, plus_weighted(total, values, weights, records, count, at), at < count)

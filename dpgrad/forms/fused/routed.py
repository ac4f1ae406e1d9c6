"""The gradients of stacked experts, with the routing left on the card. E experts, B records, S rows.

A program owns one tile of an expert's matrix, and builds it for each record in turn. It builds it in the same
way to measure it and to add it up, so the values that are measured are those that are released.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dpgrad.forms.sums import Weights

# Without tensor cores, a product needs more registers.
_TILES = {
    torch.bfloat16: {"P": 64, "D": 64, "T": 32, "num_warps": 4, "num_stages": 2},
    torch.float32: {"P": 64, "D": 64, "T": 16, "num_warps": 8},
}


def routed(
    left_SP: Tensor,
    right_SD: Tensor,
    ends_E: Tensor,
    owners_S: Tensor,
    records: int,
    into: tuple[Tensor, Weights, bool] | None,
) -> Tensor:
    experts, rows, columns = len(ends_E), left_SP.shape[1], right_SD.shape[1]
    places = torch.arange(max(len(owners_S), experts * records + 1), device=ends_E.device)
    experts_S = torch.searchsorted(ends_E.long(), places[: len(owners_S)], right=True)
    sorted_S, order_S = (experts_S * records + owners_S).sort(stable=True)
    starts = torch.searchsorted(sorted_S, places[: experts * records + 1])
    sizes = _TILES[left_SP.dtype]
    tiles = -(-rows // sizes["P"]) * -(-columns // sizes["D"])
    out = left_SP.new_empty((experts * tiles, records), dtype=torch.float32) if into is None else into[0]
    _routed[(tiles, experts)](
        out,
        left_SP,
        right_SD,
        order_S,
        starts,
        None if into is None else into[1].values_B.contiguous(),
        records,
        rows,
        columns,
        *left_SP.stride(),
        *right_SD.stride(),
        OVERWRITE=into is None or into[2],
        **sizes,
    )
    return out.sum(0, dtype=torch.float64).float() if into is None else out


@triton.jit(do_not_specialize=["records"], do_not_specialize_on_alignment=["weights"])
def _routed(
    out: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    weights: tl.tensor,
    records: tl.int32,
    rows: tl.tensor,
    columns: tl.tensor,
    left_row: tl.tensor,
    left_feature: tl.tensor,
    right_row: tl.tensor,
    right_feature: tl.tensor,
    OVERWRITE: tl.constexpr,
    P: tl.constexpr,
    D: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Without `weights`, it stores each record's sum of squares in the place of the weighted sum."""
    tile, expert, across = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.cdiv(columns, D)
    at_P, at_D = tile // across * P + tl.arange(0, P), tile % across * D + tl.arange(0, D)
    left, right = (
        left + at_P[None, :].to(tl.int64) * left_feature,
        right + at_D[None, :].to(tl.int64) * right_feature,
    )
    total = tl.zeros((P, D), tl.float32)
    for record in range(records):
        first, end = (
            tl.load(starts + expert * records + record),
            tl.load(starts + expert * records + record + 1),
        )
        if weights is not None:
            weight = tl.load(weights + record)
            end = tl.where(weight != 0, end, first)  # It may hold NaN.
        own = tl.zeros((P, D), tl.float32)
        for start in range(first, end, T):
            at_T = start + tl.arange(0, T)
            inside_T1, row_T1 = (at_T < end)[:, None], tl.load(order + at_T, at_T < end, other=0)[:, None]
            left_TP = tl.load(left + row_T1 * left_row, inside_T1 & (at_P[None, :] < rows), other=0.0)
            right_TD = tl.load(right + row_T1 * right_row, inside_T1 & (at_D[None, :] < columns), other=0.0)
            own = tl.dot(left_TP.T, right_TD, own, input_precision="ieee")
        if weights is None:
            tl.store(
                out + (expert * tl.num_programs(0) + tile) * records + record, tl.sum(tl.sum(own * own, 1))
            )
        else:
            total += weight * own
    if weights is not None:
        places = out + (expert * rows + at_P[:, None]) * columns + at_D[None, :]
        inside = (at_P[:, None] < rows) & (at_D[None, :] < columns)
        if OVERWRITE:
            tl.store(places, total, inside)
        else:  # Nobody else writes here. The memory system adds, which needs no registers for the old values.
            tl.atomic_add(places, total, inside, sem="relaxed")

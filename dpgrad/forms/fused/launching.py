"""What a launch depends on: the card, and where the tensors lie.

Python takes longer to launch a kernel than the card takes to run most of them. So one launch serves all the
layers of equal size, and finds each layer's tensors in a table.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dpgrad import kernels


class Card(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # For one program.
    generation: int


H100 = Card(132, 227 << 10, 9)


@functools.lru_cache(64)
def card_of(device: torch.device) -> Card:
    """Triton's interpreter and simulations, which run on the CPU, get an H100's tiles."""
    if device.type != "cuda":
        return H100
    properties: Any = torch.cuda.get_device_properties(device)
    return Card(properties.multi_processor_count, properties.shared_memory_per_block_optin, properties.major)


class OffsetTable:
    """Row r says how many elements after `rows[r][0]` each tensor of `rows[r]` starts. `numbers` follow.

    `steps[r]` is 8 if that divides all of row r, which lets a kernel read 16 bytes at a time, and else 1.
    """

    def __init__(self, *rows: Sequence[Tensor], numbers: Sequence[Sequence[int]] = ()) -> None:
        offsets = [_offsets(row) for row in rows]
        self.steps = [1 if math.gcd(*row) & 7 else 8 for row in offsets]
        self.values = kernels.uploaded([*offsets, *numbers], torch.int64, rows[0][0].device)


def _offsets(tensors: Sequence[Tensor]) -> list[int]:
    first, size = tensors[0].data_ptr(), tensors[0].element_size()
    return [(tensor.data_ptr() - first) // size for tensor in tensors]


@triton.jit
def entry(table: tl.tensor, row: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """The table's value for this program's layer, which is the second axis of the grid."""
    return tl.multiple_of(tl.load(table + row * tl.num_programs(1) + tl.program_id(1)), STEP)

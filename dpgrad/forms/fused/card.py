"""What decides a kernel's tiles."""

import functools
from typing import Any, NamedTuple

import torch


class Card(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # For one program.


H100 = Card(132, 227 << 10)


@functools.lru_cache(64)
def card_of(device: torch.device) -> Card:
    """Triton's interpreter and simulations, which run on the CPU, get an H100's tiles."""
    if device.type != "cuda":
        return H100
    properties: Any = torch.cuda.get_device_properties(device)
    return Card(properties.multi_processor_count, properties.shared_memory_per_block_optin)

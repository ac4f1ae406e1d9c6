"""A private step of Llama-3.2-1B with `lm_loss`, beside one that makes the logits."""

from collections.abc import Callable
from typing import Any

import torch

from benchmarks.gpu.llama import FULL, LAYERS, NARROW, llama
from benchmarks.head import RECORDS, seconds


def run(device: torch.device, record: Callable[[str, Any], None]) -> None:
    sizes, layers, length, steps = (FULL, LAYERS, 1024, 15) if device.type == "cuda" else (NARROW, 1, 4, 3)
    with device:
        models = [llama(sizes, layers, "bfloat16") for _ in range(2)]
    record(f"{RECORDS}×{length}: seconds a step", seconds(models.pop, length, steps))

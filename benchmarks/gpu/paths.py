"""Each kernel against the torch path: whether it agrees, and the time of both."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from dpgrad import kernels
from tests.support.interpreter import gpu_path


def run(device: torch.device, record: Callable[[str, Any], None]) -> None:
    on_gpu, disagreeing = device.type == "cuda", []
    with contextlib.nullcontext() if on_gpu else gpu_path():
        for kernel in kernels.KERNELS:
            random = kernels.random_on(device)
            agrees = kernel.agrees_on(kernel.awkward, device)
            arguments = kernel.typical(random) if on_gpu else next(iter(kernel.awkward(random)))
            verdict = kernel.verdict(device)
            ours, theirs = kernel.seconds(arguments, device, calls=5 if on_gpu else 1)
            figures = {"kernel_ms": 1e3 * ours, "torch_ms": 1e3 * theirs}
            record(kernel.name, {"agrees": agrees, "path": str(verdict), **figures})
            disagreeing += [] if agrees else [kernel.name]
    if disagreeing:
        raise SystemExit(f"These kernels disagree with the torch path: {', '.join(disagreeing)}.")

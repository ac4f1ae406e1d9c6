"""Keeps the user's precision settings away from norms and sums, and leaves them as they were."""

import contextlib
from collections.abc import Iterator

import torch

from dpgrad import torch_private


@contextlib.contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Switch off autograd, autocast and TF32: the rounding allowance assumes true float32 products."""
    name = "cuda" if device.type == "cuda" else "mkldnn"
    matmul = getattr(torch.backends, name).matmul
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if matmul.fp32_precision not in ("none", "ieee"):
            stack.callback(setattr, matmul, "fp32_precision", torch_private.own_matmul_precision(name))
            matmul.fp32_precision = "ieee"
        yield

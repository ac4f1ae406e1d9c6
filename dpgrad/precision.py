"""Keeps the user's precision settings away from norms and sums, and leaves them as they were."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from dpgrad import torch_private

_NOTHING = contextlib.nullcontext()
_MATMULS: dict[str, Any] = {name: getattr(torch.backends, name).matmul for name in ("cuda", "mkldnn")}


def full_precision(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Switch off autograd, autocast and TF32: the rounding allowance assumes true float32 products."""
    kind = _autocast_kind(device)
    backend = "cuda" if kind == "cuda" else "mkldnn"
    autocast = kind is not None and torch.is_autocast_enabled(kind)
    reduced = _MATMULS[backend].fp32_precision not in ("none", "ieee")
    if autocast or reduced or torch.is_grad_enabled():
        return _switched_off(kind if autocast else None, backend if reduced else None)
    return _NOTHING  # As for every layer of an ordinary backward pass.


@functools.lru_cache(64)
def _autocast_kind(device: torch.device) -> str | None:
    return device.type if torch.amp.is_autocast_available(device.type) else None


@contextlib.contextmanager
def _switched_off(autocast: str | None, backend: str | None) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        if autocast is not None:
            stack.enter_context(torch.autocast(autocast, enabled=False))
        if backend is not None:
            own = torch_private.own_matmul_precision(backend)
            stack.callback(setattr, _MATMULS[backend], "fp32_precision", own)
            _MATMULS[backend].fp32_precision = "ieee"
        yield

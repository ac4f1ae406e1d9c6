"""Matrix products that accumulate in float32 or better, whatever the user's precision settings."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type in which norms, sums and noise are kept for values of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(wide(tensor.dtype))


def on_tensor_cores(first: Tensor, second: Tensor) -> bool:
    return first.is_cuda and first.dtype == second.dtype == torch.bfloat16


def product(first_BMK: Tensor, second_BKN: Tensor) -> Tensor:
    if on_tensor_cores(first_BMK, second_BKN):
        return torch.bmm(first_BMK, second_BKN, out_dtype=torch.float32)
    dtype = wide(torch.promote_types(first_BMK.dtype, second_BKN.dtype))
    return torch.bmm(first_BMK.to(dtype), second_BKN.to(dtype))


def lengths(tensor: Tensor) -> Tensor:
    """Euclidean norms along the last dimension."""
    return torch.linalg.vector_norm(tensor, dim=-1, dtype=wide(tensor.dtype))


@contextlib.contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Switch off autograd, autocast and TF32: the rounding allowance assumes true float32 products."""
    backend = torch.backends.cuda.matmul if device.type == "cuda" else torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if backend.fp32_precision not in ("none", "ieee"):
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        yield

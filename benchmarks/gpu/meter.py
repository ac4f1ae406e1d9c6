"""Prices a step's operations at an H100's rates.

Each operator costs the larger of its FLOPs and its bytes on the device, and a fixed time on the host, which
runs ahead of the device. Our own kernels get 80% of the rates that torch's get.

Peak rates flatter both steps. Not counted: cache hits, strided access, and Python between operators.
"""

import functools
import math
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from dpgrad.trees import tensors

BF16_FLOPS, FLOAT32_FLOPS, BYTES_PER_SECOND = 800e12, 50e12, 3e12
HOST_PER_LAUNCH, HOST_PER_VIEW, SHORTEST_KERNEL = 10e-6, 2e-6, 2e-6
OUR_SHARE = 0.8
NOISE_FLOPS = 100  # For each value: about 50 instructions, each in the place of a multiply-add.

FREE = {"empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view", "detach", "lift_fresh"}
WRITE_ONLY = {"copy_", "zero_", "fill_", "normal_", "zeros_like", "ones_like", "new_zeros", "new_ones"}
SPARSE = {"embedding", "gather", "index_add_", "nll_loss_forward"}  # They touch little of their first input.
CAUSES = {  # The outermost of these on the stack names an operator's cause.
    ("outer.py", "_measure_all"): "Gram norms",
    ("outer.py", "_add_all"): "weighted sum of factors",
    ("outer.py", "_built"): "building dense gradients",
    ("base.py", "_measure_all"): "norms of dense gradients",
    ("base.py", "_add_all"): "weighted sum of dense gradients",
    ("rows.py", "_inner"): "tied-weight cross term",
    ("rows.py", None): "embedding rows",
    ("rms_norm.py", None): "RMSNorm rule",
    ("clipping.py", None): "clip factors",
    ("__init__.py", "noised"): "noise",
}


@dataclass
class Cost:
    launches: int = 0
    flops: float = 0.0
    bytes: float = 0.0
    seconds: float = 0.0

    def add(self, flops: float, moved: float, seconds: float) -> None:
        self.launches += 1
        self.flops += flops
        self.bytes += moved
        self.seconds += seconds


class Meter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.total, self.causes = Cost(), defaultdict[str, Cost](Cost)
        self.views, self.host, self.finished = 0, 0.0, 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), func.overloadpacket.__name__
        # Fake tensors have no rule for a product into a wider `out`.
        result = kwargs["out"] if func is torch.ops.aten.addmm.dtype_out else func(*args, **kwargs)
        if func.namespace != "aten":
            return result
        if func.is_view or name in FREE:
            self.views += 1
            self.host += HOST_PER_VIEW
            return result
        kwargs.pop("out", None)
        inputs, outputs = tensors((args, kwargs)), tensors(result)
        unread = name in WRITE_ONLY or (name.startswith("addmm") and kwargs.get("beta") == 0)
        flops, moved = _flops(name, inputs), _bytes(name, inputs[unread:], outputs)
        on_tensor_cores = flops and ("attention" in name or inputs[-1].dtype == torch.bfloat16)
        self.launch(cause(), flops, moved, BF16_FLOPS if on_tensor_cores else FLOAT32_FLOPS)
        return result

    def launch(
        self, why: str, flops: float, moved: float, rate: float = FLOAT32_FLOPS, share: float = 1
    ) -> None:
        seconds = max(flops / (share * rate), moved / (share * BYTES_PER_SECOND), SHORTEST_KERNEL)
        self.host += HOST_PER_LAUNCH
        self.finished = max(self.finished, self.host) + seconds
        for cost in (self.total, self.causes[why]):
            cost.add(flops, moved, seconds)

    def launch_ours(self, kernel: Any, *args: Any, grid: tuple[int, ...], **constants: Any) -> None:
        """Takes the place of a Triton kernel's launch."""
        named = SimpleNamespace(**dict(zip(kernel.arg_names, args, strict=False)), **constants)
        self.launch(cause(), *_kernel_costs(kernel.__name__, grid, named), share=OUR_SHARE)


def _kernel_costs(name: str, grid: tuple[int, ...], a: Any) -> tuple[float, float, float]:
    """The FLOPs of the whole tiles that are launched, the bytes, and the rate for those FLOPs."""
    programs, layers = math.prod(grid), math.prod(grid[1:])
    if name in ("_weighted_sum", "_dense"):
        weighted = name == "_weighted_sum"
        flops = 2 * programs * a.P * a.D * _rounded_up(a.count, a.T) * (a.records if weighted else 1)
        written = a.out.nbytes * (2 if weighted and not a.OVERWRITE else 1)
        return flops, layers * (a.left.nbytes + a.right.nbytes + written), BF16_FLOPS
    if name == "_ghost":
        flops = 2 * programs * a.T**2 * (a.part + _rounded_up(a.narrower_width, a.RUN))
        return flops, layers * (a.wider.nbytes + a.parts * a.narrower.nbytes) + a.sums.nbytes, BF16_FLOPS
    if name == "_affine":
        moved = layers * (a.inputs.nbytes + a.backprops.nbytes) + a.sums.nbytes
        return 8 * layers * a.inputs.numel(), moved, FLOAT32_FLOPS
    if name == "_thin":
        flops = 2 * programs * a.R * a.D * _rounded_up(a.count, a.T)
        return flops, layers * (a.thin.nbytes + a.wide.nbytes) + a.out.nbytes, FLOAT32_FLOPS
    if name == "_dense_sum":
        moved = a.values.nbytes + a.out.nbytes * (1 if a.OVERWRITE else 2)
        return 2 * layers * a.values.numel(), layers * moved, FLOAT32_FLOPS
    if name == "_noise":
        moved = sum(part.nbytes for part in (a.out, a.so_far, a.rows) if part is not None)
        return layers * a.count * (NOISE_FLOPS + 2 * a.records), layers * moved, FLOAT32_FLOPS
    raise NotImplementedError(f"The kernel {name} has no price. Give it one here.")


def _rounded_up(count: int, step: int) -> int:
    return -(-count // step) * step


def _flops(name: str, inputs: list[Tensor]) -> int:
    if name in ("mm", "bmm", "addmm", "addmm_"):
        return 2 * inputs[-2].numel() * inputs[-1].shape[-1]
    if "attention" in name:  # Causal, so half of the square.
        return (5 if "backward" in name else 2) * inputs[0].numel() * inputs[0].shape[2]
    return 0


def _bytes(name: str, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    def stored(tensor: Tensor) -> int:
        sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
        return tensor.element_size() * math.prod(sizes)

    if name in SPARSE:
        return 3 * max(map(stored, inputs[1:] + ([] if name.endswith("_") else outputs)))
    return sum(map(stored, inputs + outputs))


def cause() -> str:
    found = "model"
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        found, frame = _cause_in(frame.f_code) or found, frame.f_back
    return found


@functools.cache
def _cause_in(code: CodeType) -> str | None:
    path = Path(code.co_filename)
    if "dpgrad" not in path.parts[-4:-1]:
        return None
    return CAUSES.get((path.name, code.co_name)) or CAUSES.get((path.name, None))

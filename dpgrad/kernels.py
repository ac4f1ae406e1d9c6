"""Decides, for each GPU, whether an operation runs as a Triton kernel or by torch's own operations.

A kernel is tried on its first use on a device, on random values and never on records. It is kept only if it
agrees with the torch path and is faster. Triton is not imported before then.
"""

import functools
import os
import pkgutil
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor

from dpgrad import torch_private
from dpgrad.errors import PrivacyError
from dpgrad.precision import full_precision

SWITCH = "DPGRAD_KERNELS"
KERNELS: list["Kernel[..., Any]"] = []  # Global, as their verdicts are: those are on the machine's cards.

_P = ParamSpec("_P")
_R = TypeVar("_R")
Random = Callable[..., Tensor]  # `random(*shape, dtype=torch.bfloat16)` gives normal values.


class KernelChoice(NamedTuple):
    kept: bool
    reason: str
    failure: type[Exception] | None = None

    def __str__(self) -> str:
        return f"{'Triton' if self.kept else 'torch'}: {self.reason}"


def close(arguments: Any, found: Any, expected: Any) -> bool:
    """Whether each tensor is within rounding of its counterpart, in every element. NaN never is."""
    if not isinstance(expected, Tensor):
        return all(close(arguments, *pair) for pair in zip(found, expected, strict=True))
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    tolerance = max(1e-4, torch.finfo(expected.dtype).eps)
    return bool((found - expected).abs().max() <= tolerance * expected.abs().max())


@dataclass(eq=False)
class Kernel(Generic[_P, _R]):
    """One operation, twice: `by_torch`, and the Triton launcher that `source` names as "module:function".

    `typical` makes the arguments on which the two are timed, and `awkward` small ones with ragged sizes.
    `agrees(arguments, found, expected)` compares their results on all of these.

    A kernel that `repeats` computes gradients once to measure them and again to release them. The torch path
    rounds otherwise, so it cannot step in between, and the first choice stands.
    """

    name: str
    source: str
    by_torch: Callable[_P, _R]
    typical: Callable[[Random], tuple[Any, ...]]
    awkward: Callable[[Random], Iterable[tuple[Any, ...]]]
    agrees: Callable[[Any, Any, Any], bool] = close
    repeats: bool = False
    verdicts: dict[torch.device, KernelChoice] = field(default_factory=dict)

    def __post_init__(self) -> None:
        KERNELS.append(self)

    @functools.cached_property
    def by_triton(self) -> Callable[_P, _R]:
        return pkgutil.resolve_name(self.source)

    def serves(self, tensor: Tensor) -> bool:
        """Whether the kernel is in use where the tensor lies."""
        return on_gpu(tensor) and self.verdict(tensor.device).kept

    def attempt(self, tensor: Tensor, /, *args: _P.args, **kwargs: _P.kwargs) -> _R | None:
        """The kernel's result on the device of `tensor`, or None if the torch path must give it.

        A launcher writes in one launch only, so one that fails to compile has changed nothing.
        """
        if not self.serves(tensor):
            return None
        try:
            with torch.cuda.device_of(tensor):
                return self.by_triton(*args, **kwargs)
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except Exception as error:  # Other sizes are compiled anew, and the compiler raises many kinds.
            if self.repeats:
                raise PrivacyError(
                    f"A GPU kernel ({self.name}) failed at these sizes: {_last_line(error)}. Torch's own "
                    "operations would not give the very gradients that it measures, so this step was not "
                    f"taken. Set {SWITCH}=0."
                ) from error
            self.verdicts[tensor.device] = _failed(self.name, error)
            return None

    def verdict(self, device: torch.device) -> KernelChoice:
        if (verdict := self.verdicts.get(device)) is None:
            verdict = self.verdicts[device] = _ruled_out(device) or self._trial(device)
        return verdict

    def _trial(self, device: torch.device) -> KernelChoice:
        try:
            with torch_private.without_torch_function(), full_precision(device), torch.cuda.device(device):
                if not (self.agrees_on(self.awkward, device) and self.agrees_on(self._typical, device)):
                    return _failed(self.name, ArithmeticError("it disagrees with the torch path"))
                ours, theirs = self.seconds(self.typical(random_on(device)), device)
        except Exception as error:
            return _failed(self.name, error)
        return KernelChoice(ours < theirs, f"the kernel is {theirs / ours:.2f} times as fast")

    def _typical(self, random: Random) -> Iterator[tuple[Any, ...]]:
        yield self.typical(random)

    def agrees_on(self, cases: Callable[[Random], Iterable[tuple[Any, ...]]], device: torch.device) -> bool:
        """Each path gets arguments of its own, because it may write to them."""
        by_triton: Callable[..., _R] = self.by_triton
        by_torch: Callable[..., _R] = self.by_torch
        pairs = zip(cases(random_on(device)), cases(random_on(device)), strict=True)
        return all(self.agrees(ours, by_triton(*ours), by_torch(*theirs)) for ours, theirs in pairs)

    def seconds(self, arguments: Any, device: torch.device, calls: int = 5) -> tuple[float, float]:
        """The time of one call of the kernel and of the torch path: the best of a few turns."""
        both: list[Callable[..., _R]] = [self.by_triton, self.by_torch]
        turns = [[_seconds(path, arguments, device, calls) for path in both] for _ in range(min(calls, 3))]
        ours, theirs = map(min, zip(*turns, strict=True))
        return ours, theirs


def on_gpu(tensor: Tensor) -> bool:
    """Whether the tensor has CUDA memory that a kernel can read. A subclass may have none."""
    return tensor.is_cuda and type(tensor) is Tensor


def paths(device: torch.device) -> list[tuple[str, str]]:
    """Each operation's name, with the path that it takes on `device` and the reason."""
    return [(kernel.name, str(kernel.verdict(device))) for kernel in KERNELS]


def settle(device: torch.device, on_all_ranks: Callable[[bool], bool]) -> None:
    """Keep only the kernels that every rank keeps, so that copies of a weight are rounded alike."""
    for kernel in KERNELS:
        kept = kernel.verdict(device).kept
        if not on_all_ranks(kept) and kept:
            kernel.verdicts[device] = KernelChoice(False, "another rank does not use the kernel")


def random_on(device: torch.device) -> Random:
    generator = torch.Generator(device).manual_seed(0)
    return lambda *shape, dtype=torch.bfloat16: torch.randn(
        shape, generator=generator, dtype=dtype, device=device
    )


def uploaded(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Numbers as a tensor on the device, without waiting for it."""
    host = torch.from_numpy(np.array(values)).to(dtype)  # torch is slow to read a list.
    return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)


def downloading(tensor: Tensor) -> Callable[[], Tensor]:
    """Starts a copy to the host. The result gives it, and waits for nothing that is queued later."""
    if tensor.device.type != "cuda":
        return tensor.cpu
    copy, event = tensor.to("cpu", non_blocking=True), torch.cuda.current_stream(tensor.device).record_event()

    def arrived() -> Tensor:
        event.synchronize()
        return copy

    return arrived


def _ruled_out(device: torch.device) -> KernelChoice | None:
    setting = os.environ.get(SWITCH) or "1"
    if setting not in ("0", "1"):
        raise ValueError(f"{SWITCH} is {setting!r}. Set it to 0 to turn the kernels off, or to 1.")
    if not _is_nvidia(device):
        return KernelChoice(False, "the kernels need an NVIDIA GPU")
    if setting == "0":
        return KernelChoice(False, f"{SWITCH}=0")
    return None


def _is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip


def _failed(name: str, error: Exception) -> KernelChoice:
    """One warning for each kind of failure: a missing compiler stops every kernel alike."""
    reason = _last_line(error)
    if not any(known.failure is type(error) for kernel in KERNELS for known in kernel.verdicts.values()):
        warnings.warn(
            f"A GPU kernel ({name}) cannot be used: {reason}. Torch's own operations take its place, with "
            f"the same results but more slowly. dpgrad.check lists all kernels, and {SWITCH}=0 turns them "
            "off.",
            stacklevel=2,
        )
    return KernelChoice(False, reason, type(error))


def _last_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [repr(error)])[-1][:200]


def _seconds(function: Callable[..., Any], arguments: Any, device: torch.device, calls: int) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        function(*arguments)
    synchronize(device)
    return (time.perf_counter() - start) / calls

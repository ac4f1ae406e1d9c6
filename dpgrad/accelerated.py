"""What Accelerate's `prepare` makes of a run's parts, before `make_private` or after it.

Accelerate is never imported here: a program that has not imported it has prepared nothing.
"""

import sys
import traceback
import warnings
from pathlib import Path
from typing import Any

from torch.optim import Optimizer
from torch.utils import data

from dpgrad.distributed import Topology
from dpgrad.errors import PrivacyError

ACCUMULATION = (
    "Accelerate's gradient accumulation would throw the gradients of most batches away. Leave "
    "gradient_accumulation_steps at 1. For a larger batch, raise batch_size and set max_physical_batch_size."
)
_NOT_PARALLEL = (
    "Accelerate runs {} processes, but the model was not parallel when it was made private, so each would "
    "train a copy of its own on all the records. Call `model = accelerator.prepare(model)` first, and pass "
    "the result to make_private."
)
# Between Accelerate's `step` and ours lie at most those of a GradScaler and of a scheduler.
_CALLERS = 8
_SETTINGS = ("noise_multiplier", "max_grad_norm", "expected_batch_size")


def is_prepared(part: object) -> bool:
    return getattr(part, "_is_accelerate_prepared", False) is True


def accumulates() -> bool:
    state = sys.modules.get("accelerate.state")
    return state is not None and state.GradientState().num_steps > 1


def _state() -> Any:
    """None without an `Accelerator`."""
    module = sys.modules.get("accelerate.state")
    return module.AcceleratorState() if module is not None and module.is_initialized() else None


def _is_a(part: object, module: str, name: str) -> bool:
    """By the real class, which a prepared loader hides."""
    return issubclass(type(part), getattr(sys.modules.get(f"accelerate.{module}"), name, ()))


def require_parallel(topology: Topology, *, prepared: bool) -> None:
    """A model may be meant to stay local as long as no part of its run is `prepared`."""
    state = _state()
    if state is None or state.num_processes == 1 or topology.groups:
        return
    if prepared:
        raise PrivacyError(_NOT_PARALLEL.format(state.num_processes))
    warnings.warn(_NOT_PARALLEL.format(state.num_processes), stacklevel=3)


def refuse_settings(topology: Topology, optimizers: list[Any]) -> None:
    """For a run with a prepared part. `accelerator.backward` scales the loss, whichever part that is."""
    require_parallel(topology, prepared=True)
    # A prepared optimizer does nothing while it accumulates, though the step would be charged.
    if accumulates() or not all(optimizer.gradient_state.sync_gradients for optimizer in optimizers):
        raise PrivacyError(ACCUMULATION)
    for name in (name for optimizer in optimizers for name in _SETTINGS if name in vars(optimizer)):
        raise PrivacyError(
            f"{name} was set on the optimizer that Accelerate's prepare returned, where it has no effect. "
            f"Set it on the private one. If that was prepared, it is `optimizer.optimizer.{name}`."
        )
    if (state := _state()) is not None and state.mixed_precision in ("fp16", "fp8"):
        raise PrivacyError(
            f"Accelerate's mixed_precision={state.mixed_precision!r} chooses its scales by what the records "
            "hold, without noise. Use mixed_precision='bf16'."
        )


def is_optimizer(optimizer: object) -> bool:
    return _is_a(optimizer, "optimizer", "AcceleratedOptimizer")


def optimizers_with(private: Optimizer, wrapped: Optimizer) -> list[Any]:
    """The prepared optimizer inside the private one, and the one around it, which shows only as a caller."""
    found = [wrapped] if is_optimizer(wrapped) else []
    frame: Any = sys._getframe() if "accelerate.optimizer" in sys.modules else None
    for _ in range(_CALLERS):
        if (frame := frame and frame.f_back) and frame.f_globals.get("__name__") == "accelerate.optimizer":
            caller = frame.f_locals.get("self")
            found += [caller] if is_optimizer(caller) and caller.optimizer is private else []
    return found


def state_folder() -> tuple[Path, bool] | None:
    """Inside `save_state` or `load_state`: its folder, and whether it saves."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        name = frame.f_code.co_name
        if frame.f_globals.get("__name__") == "accelerate.accelerator" and name in (
            "save_state",
            "load_state",
        ):
            saves = name == "save_state"
            return Path(frame.f_locals["output_dir" if saves else "input_dir"]), saves
    return None


def is_loader(loader: object) -> bool:
    return _is_a(loader, "data_loader", "DataLoaderAdapter")


def whole_batches(loader: data.DataLoader[Any]) -> Any:
    """The loader's batch sampler. For a prepared one, a sampler of its batches over all processes."""
    batches: Any = loader.batch_sampler
    if not is_loader(loader):
        return batches
    processes = 1
    if _is_a(batches, "data_loader", "BatchSamplerShard"):
        batches, processes = batches.batch_sampler, 1 if batches.split_batches else batches.num_processes
    elif _is_a(loader, "data_loader", "DataLoaderDispatcher") and not vars(loader)["split_batches"]:
        processes = _state().num_processes
    if type(batches) is not data.BatchSampler:
        return batches
    sampler: Any = batches.sampler
    if _is_a(sampler, "data_loader", "SeedableRandomSampler"):
        sampler = data.RandomSampler(sampler.data_source, sampler.replacement, len(sampler))
    return data.BatchSampler(sampler, batches.batch_size * processes, batches.drop_last)

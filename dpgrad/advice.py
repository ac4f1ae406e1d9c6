"""Holds a run that the user has set up against the planner's, for the trainers' line at the start."""

import contextlib
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from dpgrad.accounting.base import supposing
from dpgrad.accounting.registry import create_accountant
from dpgrad.distributed.topology import local_part
from dpgrad.planning import TrainingPlan, plan

# A run is far from the plan by these factors: in its noise, its steps, and its learning rate.
_NOISIER, _SHORTER, _OTHER_RATE = 2, 4, 10
_SAMPLE = 1 << 16


def facts_of(model: nn.Module) -> dict[str, Any]:
    """The arguments of `plan` that describe the model. A sharded one is judged by this rank's part."""
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    matrices = [p for p in model.parameters() if p.ndim > 1]
    moving = sum(p.requires_grad for p in matrices)
    if any("lora_" in name for name in trained):
        kind = "lora"
    else:  # A classifier may have a pooling layer below it.
        kind = "head" if moving == 1 or moving == 2 < len(matrices) else "all"
    sized = [p for p in matrices if p.requires_grad == (kind == "all") and p.is_floating_point()]
    return {
        "trained": kind,
        "parameters": sum(p.numel() for p in trained.values()),
        "weight_size": _weight_size(sized),
    }


def _weight_size(matrices: Sequence[nn.Parameter]) -> float | None:
    """The median matrix's, so that neither zeros nor a few large ones decide."""
    parts = [local_part(p.detach()).flatten() for p in matrices if not p.is_meta]
    samples = [part[:: len(part) // _SAMPLE | 1].float() for part in parts if len(part)]
    sizes = [float(sample.square().mean().sqrt()) for sample in samples]
    usable = [size for size in sizes if 0 < size < float("inf")]
    return statistics.median(usable) if usable else None


class Advice(NamedTuple):
    fault: str  # A sentence, to which the framework adds what to set.
    plan: TrainingPlan


def advice(
    model: nn.Module, optimizer: Any, units: int, steps: int, epsilon: float | None, delta: float
) -> Advice | None:
    """None unless the run of this private `optimizer` is far from the plan."""
    batch_size, facts = min(round(optimizer.expected_batch_size), units), facts_of(model)
    if epsilon is None:
        run = optimizer.noise_multiplier, batch_size / units, steps
        epsilon = supposing(create_accountant("pld"), [run]).get_epsilon(delta)
    with contextlib.suppress(ValueError):  # Such as for a run without noise.
        known = {"delta": delta, "correlated": False, **facts}
        best = plan(units, epsilon, **known)
        own = plan(units, epsilon, batch_size=batch_size, steps=steps, **known)
        faults = []
        if _SHORTER * steps < best.steps:
            faults.append(f"takes only {steps:,} step{'s' * (steps > 1)}")
        if optimizer.noise_bands == optimizer.noise_window == 1:  # Or the user has planned the noise.
            if own.noise > _NOISIER * best.noise:
                faults.append(f"has {own.noise / best.noise:.1f} times the noise")
            if (rate := _adams_rate(optimizer)) and max(rate / own.lr, own.lr / rate) > _OTHER_RATE:
                faults.append(f"has a learning rate of {rate:.2g}")
        if faults:
            return Advice(f"This run is far from dpgrad.plan's: it {' and '.join(faults)}.", best)
    return None


def _adams_rate(optimizer: Any) -> float | None:
    """The highest, before any schedule. The planner knows no other optimizer's."""
    inner = optimizer.original_optimizer
    if not isinstance(getattr(inner, "optimizer", inner), torch.optim.Adam | torch.optim.AdamW):
        return None
    groups = optimizer.param_groups
    return max(float(group.get("max_lr", group.get("initial_lr", group["lr"]))) for group in groups)

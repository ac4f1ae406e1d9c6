"""Holds a run that the user has set up against the planner's, for the trainers' line at the start."""

import decimal
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from dpgrad.accounting.base import supposing
from dpgrad.accounting.registry import create_accountant
from dpgrad.distributed.topology import local_part
from dpgrad.errors import may_fail
from dpgrad.planning import TrainingPlan, plan
from dpgrad.training.optimizer import run_behind

# A run is far from the plan by these factors: in its noise, its steps, and its learning rate.
_NOISIER, _SHORTER, _OTHER_RATE = 2, 4, 10
_SAMPLE, _MOST_FROM_SCRATCH = 1 << 16, 10**6
# What was taken for granted about the model, since nothing shows it.
_CONDITIONS = {
    "head": "features of unit length",
    "lora": "adapters whose alpha is twice their rank",
    "all": "pretrained weights",
    "scratch": "weights that start at random",
}


def facts_of(model: nn.Module) -> dict[str, Any]:
    """The arguments of `plan` that describe the model. A sharded one is judged by this rank's part."""
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    matrices = [p for p in model.parameters() if p.ndim > 1]
    # A classifier may have a pooling layer below it.
    last = [module.weight for module in model.modules() if isinstance(module, nn.Linear)][-2:]
    moving = [id(p) for p in matrices if p.requires_grad]
    heads = [[id(p) for p in last[-1:]], [id(p) for p in last] * (len(matrices) > 2)]
    count = sum(p.numel() for p in trained.values())
    if any("lora_" in name for name in trained):
        kind = "lora"
    elif moving and moving in heads:
        kind = "head"
    else:
        loaded = len(moving) < len(matrices) or any(getattr(m, "name_or_path", "") for m in model.modules())
        kind = "all" if loaded or count > _MOST_FROM_SCRATCH else "scratch"
    sized = [p for p in matrices if p.requires_grad != (kind in ("head", "lora")) and p.is_floating_point()]
    return {"trained": kind, "parameters": count, "weight_size": _weight_size(sized)}


def _weight_size(matrices: Sequence[nn.Parameter]) -> float | None:
    """The median matrix's, so that neither zeros nor a few large ones decide."""
    parts = [local_part(p.detach()).flatten() for p in matrices if not (p.is_meta or p.is_sparse)]
    samples = [part[:: len(part) // _SAMPLE | 1].float() for part in parts if len(part)]
    sizes = [float(sample.square().mean().sqrt()) for sample in samples]
    usable = [size for size in sizes if 0 < size < float("inf")]
    return statistics.median(usable) if usable else None


class Advice(NamedTuple):
    """Between `opening` and `more`, the framework lists its own arguments."""

    opening: str
    plan: TrainingPlan
    more: str


def advice(
    model: nn.Module, optimizer: Any, units: int, steps: int, epsilon: float | None, delta: float
) -> Advice | None:
    """None unless the run of this private `optimizer` is far from the plan. It never stops a run."""
    with may_fail():  # As for a run without noise, or weights in a format that cannot be read.
        if _is_plain(optimizer):
            return _advice(facts_of(model), optimizer, units, steps, epsilon, delta)
    return None


def _is_plain(optimizer: Any) -> bool:
    """Otherwise the plan is for another mechanism or budget than the run's, and may not even be possible."""
    ledger = run_behind(optimizer).ledger
    amplified = ledger.setup is not None and ledger.setup.sampling == "poisson"
    return amplified and not ledger.training_history and optimizer.noise_bands == optimizer.noise_window == 1


def _advice(
    facts: dict[str, Any], optimizer: Any, units: int, steps: int, epsilon: float | None, delta: float
) -> Advice | None:
    batch_size, first = min(round(optimizer.expected_batch_size), units), ""
    if epsilon is None:  # Under the same multiplier, the plan's batch would spend many times as much.
        run = optimizer.noise_multiplier, batch_size / units, steps
        epsilon = supposing(create_accountant("pld"), [run]).get_epsilon(delta)
        target = decimal.Context(3, decimal.ROUND_DOWN).create_decimal(epsilon)
        first = f" target_epsilon={target:f} in place of noise_multiplier, and only with that:"
    known = {"delta": delta, "correlated": False, **facts}
    best, own = (
        plan(units, epsilon, **known),
        plan(units, epsilon, batch_size=batch_size, steps=steps, **known),
    )
    faults, lowest = [], own.lr / _OTHER_RATE
    more = f" That rate is for {_CONDITIONS[facts['trained']]}, and a bound of {best.max_grad_norm:g}."
    if facts["trained"] == "head":
        lowest /= _OTHER_RATE  # Longer features need a lower one.
    if _SHORTER * steps < best.steps:
        faults.append(f"takes only {steps:,} step{'s' * (steps > 1)}")
    if own.noise > _NOISIER * best.noise:
        faults.append(f"has {own.noise / best.noise:.1f} times the noise")
    if (rate := _adams_rate(optimizer)) and not lowest <= rate <= _OTHER_RATE * own.lr:
        faults.append(f"has a learning rate of {rate:.2g}")
    opening = f"This run is far from dpgrad.plan's: it {' and '.join(faults)}. Try{first}"
    return Advice(opening, best, more) if faults else None


def _adams_rate(optimizer: Any) -> float | None:
    """The highest, before any schedule. The planner knows no other optimizer's."""
    inner = optimizer.original_optimizer
    if not isinstance(getattr(inner, "optimizer", inner), torch.optim.Adam | torch.optim.AdamW):
        return None
    groups = optimizer.param_groups
    return max(float(group.get("max_lr", group.get("initial_lr", group["lr"]))) for group in groups)

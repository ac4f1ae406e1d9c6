"""Catches a plain optimizer that steps on a tapped model, which leaves it no gradient to train with,
or on the gradients that the records gave to weights outside that model.
"""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from dpgrad.checks.flow import learners, verdict
from dpgrad.checks.tracker import tracker_of, waiting_trackers
from dpgrad.errors import PrivacyError


@functools.lru_cache(1)
def watch() -> None:
    """From now on, for every optimizer of the process: those that matter are the ones that we never get."""
    register_optimizer_step_pre_hook(functools.partial(_check, stepped=False))
    register_optimizer_step_post_hook(functools.partial(_check, stepped=True))


@torch.compiler.disable
def _check(optimizer: Optimizer, *_: Any, stepped: bool) -> None:
    """A step without gradients is judged when it is over: it may run a closure, or wrap a `DPOptimizer`."""
    outside = (p for group in optimizer.param_groups for p in group["params"] if tracker_of(p) is None)
    if not stepped and (backward := learners.among(outside)):
        raise PrivacyError(verdict.outside_weights(backward))
    for tracker in waiting_trackers():
        own = {id(parameter) for parameter in tracker.topology.parameters if parameter.requires_grad}
        held: list[Tensor] = [p for group in optimizer.param_groups for p in group["params"] if id(p) in own]
        idle = all(parameter.grad is None for parameter in held)
        if not held or (idle and not stepped):
            continue
        name = type(optimizer).__name__
        if tracker.owner is not None:
            tracker.discard()
            raise PrivacyError(
                f"A plain optimizer ({name}) was stepped on a private model, whose gradients only the "
                "private optimizer can use. Step the one that make_private returned. To train on public "
                "data, call model.to_standard_module() first, and make_private again afterwards."
            )
        if idle:
            warnings.warn(
                f"This step of {name} trained nothing, because a GradSampleModule leaves p.grad empty. Wrap "
                "the optimizer in a DPOptimizer, or call model.to_standard_module().",
                stacklevel=3,
            )

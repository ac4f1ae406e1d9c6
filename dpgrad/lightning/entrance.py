"""Which module the engine takes for the model: the one that `training_step` calls, or else the step itself.

A loss outside the model is judged at every step, and the trial runs leave `training_step` alone. So the whole
step is the model only where no one module's call holds all that trains.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from dpgrad import torch_private, trees
from dpgrad.checks.flow.places import Place
from dpgrad.checks.probe.repeatable import restoring
from dpgrad.checks.probe.value_reads import ValueReads
from dpgrad.checks.tracker import first_tracker


class _Entered(BaseException):
    """Ends a trial of the step, past the step's own `except Exception`."""


def called_by(step: Callable[[], object], module: nn.Module, device: torch.device) -> nn.Module | None:
    """The first module with trainable parameters that `step` calls, if it has them all. It is not run."""
    entered: list[nn.Module] = []

    def stop(part: nn.Module, _: Any) -> None:
        entered.append(part)
        raise _Entered

    with contextlib.ExitStack() as stack:
        stack.callback(remembered(module))
        stack.enter_context(restoring(module, device))
        stack.enter_context(torch_private.eagerly())
        for part in filter(trainable_in, module.modules()):
            stack.enter_context(part.register_forward_pre_hook(stop, prepend=True))
        # The step may need what a later hook sets. If it is at fault, it fails again in training.
        with contextlib.suppress(_Entered, Exception):
            step()
    return entered[0] if entered and trainable_in(entered[0]) == trainable_in(module) else None


def trainable_in(module: nn.Module) -> set[int]:
    return {id(parameter) for parameter in module.parameters() if parameter.requires_grad}


def in_trial(module: nn.Module) -> bool:
    """Whether the engine is running the model to check it, and not to train it."""
    tracker = first_tracker(module.parameters())
    return tracker is not None and tracker.in_trial


class WholeStep(nn.Module):
    """Its `forward` is the module's `training_step`."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.self = module  # So that a refusal names a layer as the user's code does.
        self._forget_trials: Callable[[], None] | None = None
        self._output: Any = None
        self._value_reads = ValueReads(module)

    def unproven(self, batch: Any, read: Place | None) -> str | None:
        """Why the trial runs prove nothing about the loss on this batch, which a hook may have `read`."""
        cause = "in a training_step that calls its layers one by one"
        remedy = "or call the layers through one module's forward"
        for leaf in trees.leaves(batch):
            if not (leaf is None or (isinstance(leaf, Tensor) and leaf.ndim)):
                return (
                    f"the batch holds text or a single number, which cannot be followed {cause}. Let "
                    f"collate_fn return only tensors with a row for each record, {remedy}"
                )
        if place := self._value_reads.place or read:
            return f"{place} takes a value of the batch out of torch, {cause}. Keep it a tensor, {remedy}"
        return None

    def forward(self, *arguments: Any) -> Any:
        trial = in_trial(self)
        if self._forget_trials is not None and not trial:
            self._forget_trials()
        with self._value_reads if trial else contextlib.nullcontext():
            output = self._output = self.self.training_step(*arguments)
        return output.get("loss") if isinstance(output, Mapping) else output

    def training_step(self, *arguments: Any) -> Any:
        """What the module's own returns. Its metrics and lists keep nothing of the trial runs."""
        self._forget_trials = None if in_trial(self) else remembered(self.self)
        try:
            loss = self(*arguments)
            return {**self._output, "loss": loss} if isinstance(self._output, Mapping) else loss
        finally:
            self._forget_trials = self._output = None


def remembered(module: nn.Module) -> Callable[[], None]:
    """Calling the result puts back what steps collect: metrics' states, and the module's own containers."""
    saved = [(attributes, name, attributes[name]) for attributes, name in _collections(module)]
    contents = [_copied(value) for _, _, value in saved]

    def restore() -> None:
        for (attributes, name, value), content in zip(saved, contents, strict=True):
            attributes[name] = value
            if isinstance(value, list):
                value[:] = content
            elif isinstance(value, dict):
                value.clear()
                value.update(_copied(content))
            elif type(value) is not Tensor or not _same(value, content):
                attributes[name] = _copied(content)

    return restore


def _collections(module: nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    own = vars(module).keys() - vars(nn.Module()).keys()
    for name in own:
        if isinstance(vars(module)[name], (list, dict, Tensor)):
            yield vars(module), name
    for metric in module.modules():
        if isinstance(metric, Metric):
            yield from ((vars(metric), name) for name in metric.metric_state)


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, dict):
        return {key: copy.copy(part) if isinstance(part, list) else part for key, part in value.items()}
    return list(value)


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.equal(first, second)

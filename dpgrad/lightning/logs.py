"""Lightning's loggers and callbacks get the noised loss, and nothing else that training logs."""

import inspect
import math
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from dpgrad import torch_private
from dpgrad.checks.flow import watch
from dpgrad.errors import PrivacyError
from dpgrad.lightning import monitors
from dpgrad.lightning.entrance import in_trial
from dpgrad.training.update import UNKNOWN_LOSS, smoothed

LOSS, CLIPPED_SHARE = "train_loss", "clipped_share"


class Logs:
    """One for each `fit`. `passes` stands in for the `log` of Lightning's training results."""

    def __init__(self, trainer: Any, log: Callable[..., None]) -> None:
        self._trainer, self._module, self._log = trainer, trainer.lightning_module, log
        self._signature = inspect.signature(self._module.log)
        self._calls: list[dict[str, Any]] = []  # Of the running microbatch.
        self._of_loss: dict[str, dict[str, Any]] = {}  # The loss's names, with their options.
        self._said, self._is_ours, self._average = set[str](), False, None

    def passes(self, hook: str, name: str, *args: Any, **kwargs: Any) -> None:
        if self._is_ours:
            self._log(hook, name, *args, **kwargs)
        else:
            self._drop(name)

    def hold(self, *args: Any, **kwargs: Any) -> None:
        """Stands in for the module's `log` in its step, where Lightning must read no value of the batch."""
        if not in_trial(self._module):
            self._calls.append(self._signature.bind(*args, **kwargs).arguments)

    @watch.paused()
    def end_microbatch(self, loss: Tensor) -> None:
        calls, self._calls = self._calls, []
        for call in calls:
            name, value = call.pop("name"), call.pop("value")
            if _is_loss(name, value, loss):
                self._of_loss[name] = call
            else:
                self._drop(name)

    def write(self, metrics: Tensor) -> None:
        """The update's noised loss and clipped share."""
        for name, options in (self._of_loss or {LOSS: {"prog_bar": True}}).items():
            self.log(name, metrics[0], **options | {"batch_size": 1, "reduce_fx": "mean"})
        self.log(CLIPPED_SHARE, metrics[1], batch_size=1)
        self._average = smoothed(self._average, metrics[0])
        self.log("smoothed_loss", self._average, prog_bar=True, logger=False, batch_size=1)
        if self._trainer.global_step == 0 and math.isnan(metrics[0]):
            warnings.warn(UNKNOWN_LOSS, stacklevel=2)

    def log(self, name: str, value: Any, **options: Any) -> None:
        """For a value that is public or has noise."""
        self._is_ours = True
        try:
            if not self._trainer.barebones:
                self._module.log(name, value, **options)
        finally:
            self._is_ours = False

    def _drop(self, name: str) -> None:
        for monitor, user in monitors.watched(self._trainer).items():
            if monitor in (name, f"{name}_step", f"{name}_epoch") and name not in monitors.PUBLIC:
                raise PrivacyError(
                    f"{user} goes by {monitor!r}, which is logged in training and has no noise. "
                    f"{monitors.REMEDY}"
                )
        if name not in self._said:
            self._said.add(name)
            warnings.warn(
                f"{name!r} is not logged, because it may come from the training records and has no noise. "
                "The tensor that training_step returns is logged, with noise. Give a public value to "
                "self.logger.log_metrics.",
                stacklevel=2,
            )


def _is_loss(name: str, value: Any, loss: Tensor) -> bool:
    """A number does not say where it came from, and comparing its value would show the records."""
    if isinstance(value, Tensor):
        return value.numel() == 1 and torch_private.is_view_of(value, loss)
    return re.fullmatch(r"(train(ing)?[\W_])?loss", name, re.IGNORECASE) is not None


def with_noised_loss(output: Any, loss: Tensor) -> Any:
    """What a step returned, for the hooks: its tensors with rows are like the batch, which they get too."""
    return _without_scalars(output) | {"loss": loss} if isinstance(output, Mapping) else loss


def _without_scalars(output: Mapping[Any, Any]) -> dict[Any, Any]:
    kept = ((name, value) for name, value in output.items() if not _is_scalar(value))
    return {name: _without_scalars(value) if type(value) is dict else value for name, value in kept}


def _is_scalar(value: Any) -> bool:
    return isinstance(value, (int, float)) or (isinstance(value, torch.Tensor) and value.ndim == 0)

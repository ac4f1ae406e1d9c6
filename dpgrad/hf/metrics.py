"""Keeps whatever has no noise out of the Trainer's logs, and so out of its loggers, callbacks and files."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from typing import Any

from dpgrad.training.update import UNKNOWN_LOSS

# What the Trainer logs in training that is public or has noise, and how long the run took.
_SAFE = {"loss", "train_loss", "epoch", "step", "epsilon", "learning_rate", "grad_norm", "total_flos"}
_SAFE |= {"train_runtime", "train_samples_per_second", "train_steps_per_second"}


class LogFilter:
    """Whatever else is logged counts as the training records', unless it comes from an evaluation."""

    def __init__(self) -> None:
        self._phase, self._said = "", set[str]()

    @contextlib.contextmanager
    def during(self, phase: str) -> Iterator[None]:
        """A "step", in which even the loss has no noise, or an "evaluation"."""
        outer, self._phase = self._phase, phase
        try:
            yield
        finally:
            self._phase = outer

    def apply(self, logs: dict[str, Any]) -> None:
        """In place, as the Trainer goes on with the same dict."""
        for name in list(logs):
            is_safe = self._phase == "evaluation" or name in _SAFE or name.startswith("eval_")
            if self._phase == "step" or not is_safe:
                del logs[name]
                self._say(
                    f"The private trainer does not log {name!r}, which may come from the training records "
                    "and has no noise. If it comes from public data, log it from a callback, under a name "
                    "that begins with 'eval_'."
                )
            elif name == "loss" and math.isnan(logs[name]):
                self._say(UNKNOWN_LOSS)

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warnings.warn(message, stacklevel=4)

"""Keeps metrics of the training set, which have no noise, out of the Trainer's files."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

# What the Trainer logs in training that is public or noised, and how long the run took.
_STORABLE = {"epoch", "step", "epsilon", "learning_rate", "grad_norm", "total_flos"}
_STORABLE |= {"train_runtime", "train_samples_per_second", "train_steps_per_second"}


class RawMetrics:
    """Whatever else is logged counts as the training set's, unless it comes from evaluating another."""

    def __init__(self) -> None:
        # TRL logs its count of training tokens in evaluation too.
        self._secret = {"loss", "train_loss", "eval_num_tokens"}
        self._on_training_set: bool | None = None  # None outside an evaluation.

    @contextlib.contextmanager
    def evaluating(self, on_training_set: bool) -> Iterator[None]:
        """An evaluation of several data sets holds one for each."""
        outer = self._on_training_set
        self._on_training_set = bool(outer) or on_training_set
        try:
            yield
        finally:
            self._on_training_set = outer

    def note(self, names: Iterable[str]) -> None:
        """These were logged just now."""
        if self._on_training_set is None:
            names = [name for name in names if not name.startswith("eval_")]
        if self._on_training_set is not False:
            self._secret |= set(names) - _STORABLE

    def storable(self, metrics: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in metrics.items() if name not in self._secret}

    @contextlib.contextmanager
    def hidden_in(self, state: Any) -> Iterator[None]:
        history = state.log_history
        state.log_history = [self.storable(entry) for entry in history]
        try:
            yield
        finally:
            state.log_history = history

"""Refuses what the hooks around `training_step` would do to an update, behind the engine's back."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from dpgrad import torch_private, trees
from dpgrad.checks.flow import watch
from dpgrad.errors import PrivacyError
from dpgrad.lightning import refusals
from dpgrad.lightning.patches import replaced
from dpgrad.training.run import Run
from dpgrad.training.step import Stage


class Watch(contextlib.ExitStack):
    """Watches until it is closed."""

    def __init__(self, trainer: Any, run: Run) -> None:
        super().__init__()
        self._trainer, self._run, self._plain_move = trainer, run, trainer.strategy.batch_to_device
        self._in_step = self._released = False
        self._hooked: dict[int, object] = {}
        self._moved: list[tuple[Any, int | None]] | None = None  # The last batch, after its transfer hooks.
        self.enter_context(replaced(trainer.strategy, "batch_to_device", self._move))
        self.callback(watch.leave, self)

    def begin_logical_batch(self) -> None:
        """Layers may have been unfrozen since the last one, or the optimizer replaced."""
        self._released = False
        watch.leave(self)
        for parameter in self._trainer.lightning_module.parameters():
            if parameter.requires_grad and self._is_new(parameter):
                self.enter_context(parameter.register_hook(self._on_gradient))
        if self._is_new(optimizer := self._trainer.optimizers[0]):
            self.enter_context(optimizer.register_step_post_hook(self._on_update))

    def _is_new(self, part: object) -> bool:
        new, self._hooked[id(part)] = id(part) not in self._hooked, part
        return new

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """Meanwhile the engine answers for the gradients."""
        earlier, self._in_step = self._in_step, True
        try:
            yield
        finally:
            self._in_step, self._released = earlier, self._run.stage is Stage.RELEASED

    def _on_gradient(self, _: Tensor) -> None:
        """What validation leaves in `p.grad` is cleared before the next logical batch."""
        if self._trainer.training and not self._in_step:
            raise PrivacyError(refusals.STRAY_BACKWARD)

    def _on_update(self, *_: Any) -> None:
        if self._released and self._run.stage is not Stage.RELEASED:
            raise PrivacyError(refusals.RAN_AGAIN)
        watch.stay(self)  # So that what `on_train_batch_end` stores of the batch has a trace.

    def _move(self, *args: Any, **kwargs: Any) -> Any:
        batch = self._plain_move(*args, **kwargs)
        self._moved = _contents(batch) if self._trainer.training else None
        if (scope := watch.current()) is not None:
            scope.last_left = None
        return batch

    def refuse_reading(self) -> None:
        """A hook gets the first microbatch once, so what it keeps of that would reach every other unit."""
        if (scope := watch.current()) is not None and scope.last_left is not None:
            raise PrivacyError(
                f"{scope.last_left} takes a value of the batch out of torch before training_step, so one "
                "record could change the others' gradients. Compute it in training_step, or, for a log, in "
                "on_train_batch_end."
            )

    def was_edited(self, batch: Any) -> bool:
        """Whether a hook has changed it since its transfer."""
        before, self._moved = self._moved, None
        return before is not None and _identities(before) != _identities(_contents(batch))


def _contents(batch: Any) -> list[tuple[Any, int | None]]:
    """Each leaf, with its version if it is a tensor."""
    return [
        (leaf, torch_private.version(leaf) if isinstance(leaf, Tensor) and not leaf.is_inference() else None)
        for leaf in trees.leaves(batch)
    ]


def _identities(contents: list[tuple[Any, int | None]]) -> list[tuple[int, int | None]]:
    return [(id(leaf), version) for leaf, version in contents]

"""Makes each step of Lightning's loop a private one.

Its call of `training_step` sums the whole logical batch through `Updates`, and releases that. So it returns
the noised loss, and every later hook, gradient clipping and the module's own optimizer find the noised
gradient in `p.grad`.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from dpgrad import torch_private
from dpgrad.checks.flow import watch
from dpgrad.errors import PrivacyError
from dpgrad.grad_sample.validator import ModuleValidator
from dpgrad.lightning import entrance, refusals, stores
from dpgrad.lightning.hooks import Watch
from dpgrad.lightning.logs import Logs, with_noised_loss
from dpgrad.lightning.patches import replaced
from dpgrad.training.loader import microbatches_of
from dpgrad.training.optimizer import DPOptimizer, run_behind
from dpgrad.training.step import Loss, Updates


class Steps:
    """`make_private(module=, optimizer=, data_loader=)` is the engine's, with the user's options."""

    optimizer: DPOptimizer

    def __init__(
        self, trainer: Any, loader: DataLoader[Any], logs: Logs, make_private: Callable[..., tuple[Any, ...]]
    ) -> None:
        self._trainer, self._module, strategy = trainer, trainer.lightning_module, trainer.strategy
        self._logs, self._taken = logs, 0
        self._first: Any = (
            None  # The logical batch's first microbatch as Lightning got it, until that is summed.
        )
        self._summed = False  # Whether the logical batch waits for Lightning's backward.
        self._plain_step, self._plain_backward = strategy.training_step, strategy.backward
        ModuleValidator.validate(self._module, strict=True)
        strategy.model = self._module  # Lightning's DDP would wait for gradients that are never computed.
        self._model = self._model_called(loader) or entrance.WholeStep(self._module)
        self._covered = {id(parameter) for parameter in self._model.parameters()}
        private, self.optimizer, private_loader = make_private(
            module=_parallel(self._model, trainer), optimizer=trainer.optimizers[0], data_loader=loader
        )
        self._updates = Updates(run_behind(self.optimizer), private_loader, places=False)
        self._is_cut = microbatches_of(private_loader).cut.limit is not None
        self._undo = contextlib.ExitStack()
        self._undo.callback(private.to_standard_module)
        self._undo.callback(self._updates.batches.close)
        self._watch = self._undo.enter_context(Watch(trainer, run_behind(self.optimizer)))
        self._undo.enter_context(replaced(strategy, "training_step", self._training_step))
        self._undo.enter_context(replaced(strategy, "backward", self._backward))
        # It would come between the two. The gradients are cleared before each logical batch.
        self._undo.enter_context(replaced(self._module, "optimizer_zero_grad", lambda *_: None))

    def _model_called(self, loader: DataLoader[Any]) -> nn.Module | None:
        """By the data set's first records, which are the same on every rank."""
        first = [0, 1][: len(loader.dataset)]  # type: ignore[arg-type]
        batch = next(iter(DataLoader(loader.dataset, batch_sampler=[first], collate_fn=loader.collate_fn)))
        index = [0] * is_param_in_hook_signature(self._module.training_step, "batch_idx", min_args=2)

        def step() -> None:
            with replaced(self._module, "log", lambda *_, **__: None):
                self._plain_step(torch_private.transferred(self._trainer, batch), *index)

        return entrance.called_by(step, self._module, self._trainer.strategy.root_device)

    def close(self) -> None:
        """Leave the module and the Trainer as they were."""
        self._undo.close()

    @property
    def covers_the_module(self) -> bool:
        """False once a parameter outside the private model has been unfrozen."""
        return entrance.trainable_in(self._module) <= self._covered

    @property
    def _check_is_due(self) -> bool:
        """With the engine's own checks: at steps 1, 2, 4 and so on."""
        return (self._taken + 1).bit_count() == 1

    def begin_epoch(self) -> None:
        """A step often changes with the epoch, and only the checks judge a loss inside the model."""
        if isinstance(self._model, entrance.WholeStep):
            run_behind(self.optimizer).tracker.plans.forget()

    def begin_logical_batch(self) -> Any:
        if self._check_is_due:
            stores.refuse_records(self._module)
        self._watch.begin_logical_batch()
        self.optimizer.zero_grad()
        self._first = [self._updates.batches.peek()[0]]
        return self._first[0]

    def refuse_skipped_batch(self) -> None:
        if self._first is not None or self._summed:
            raise PrivacyError(refusals.SKIPPED)

    def _training_step(self, given: Any, *arguments: Any) -> Any:
        """Returns what the first microbatch gave, with the noised loss in the place of its scalars."""
        if self._first is None:
            raise PrivacyError(refusals.REPEATED)
        refusals.refuse(refusals.in_step(self._trainer))
        self._watch.refuse_reading()
        (first,), edited, outputs = self._first, self._watch.was_edited(given), list[Any]()
        with watch.paused():
            forget = entrance.remembered(self._module)

        def compute(batch: Any) -> Tensor:
            in_trial = entrance.in_trial(self._module)
            if edited and (self._is_cut or not (batch is first or in_trial)):
                raise PrivacyError(refusals.EDITED)
            output = self._run(
                given if batch is first else torch_private.transferred(self._trainer, batch), arguments
            )
            if not (outputs or in_trial):
                outputs.append(output)
            return _loss_in(output)

        def backward(loss: Tensor) -> None:
            self._logs.end_microbatch(loss)
            self._plain_backward(loss, self._trainer.optimizers[0])

        def again() -> None:
            outputs.clear()
            forget()

        plugin = self._trainer.precision_plugin
        with (
            self._watch.in_step(),
            replaced(self._module, "log", self._logs.hold),
            replaced(plugin, "post_backward", lambda loss, *_: loss),
        ):
            self._updates.sum(Loss(compute, None, backward, self._trial, again))
            self.optimizer.pre_step()
        metrics = run_behind(self.optimizer).metrics
        assert metrics is not None
        self._logs.write(metrics := metrics.float())
        self._first, self._summed = None, True
        return with_noised_loss(outputs[0], metrics[0])

    def _run(self, batch: Any, arguments: tuple[Any, ...]) -> Any:
        with contextlib.ExitStack() as stack:
            if self._check_is_due and not entrance.in_trial(self._module):
                stack.enter_context(stores.refused(self._module, self._model))
            if isinstance(self._model, entrance.WholeStep):
                stack.enter_context(self._trainer.precision_plugin.train_step_context())
                if self._trainer.world_size > 1:
                    stack.enter_context(replaced(self._trainer.strategy, "all_gather", refusals.gathering))
                scope = watch.current()
                read = None if scope is None else scope.left
                output = self._model.training_step(batch, *arguments)
                if scope is not None:
                    scope.unproven = self._model.unproven(batch, read) or scope.unproven
            else:
                output = self._plain_step(batch, *arguments)
        if _loss_in(output) is None:
            raise PrivacyError(refusals.NO_LOSS)
        return output

    @contextlib.contextmanager
    def _trial(self) -> Iterator[None]:
        forget = entrance.remembered(self._module)
        try:
            yield
        finally:
            forget()

    def _backward(self, loss: Tensor, *_: Any, **__: Any) -> Tensor:
        """Only the hooks that follow backward are left."""
        self._summed, self._taken = False, self._taken + 1
        return self._trainer.precision_plugin.post_backward(loss, self._module)


def _loss_in(output: Any) -> Any:
    return output.get("loss") if isinstance(output, Mapping) else output


def _parallel(model: nn.Module, trainer: Any) -> nn.Module:
    """The wrapper is never called. It tells the engine which ranks train together."""
    if trainer.world_size == 1:
        return model
    return DistributedDataParallel(model, device_ids=trainer.strategy.determine_ddp_device_ids())

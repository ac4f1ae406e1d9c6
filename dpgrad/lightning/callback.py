"""The one object that makes a Lightning run private."""

import contextlib
import json
import math
import os
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from dpgrad import torch_private
from dpgrad.accounting.history import UNSET_DELTA, default_delta
from dpgrad.advice import advice
from dpgrad.checkpoint import carried
from dpgrad.engine import PrivacyEngine, ledger_of
from dpgrad.errors import PrivacyError, require_choice, require_count, require_number
from dpgrad.lightning import monitors, refusals, stores
from dpgrad.lightning.loader import LogicalBatches
from dpgrad.lightning.logs import Logs
from dpgrad.lightning.patches import replaced
from dpgrad.lightning.steps import Steps
from dpgrad.mechanism.clipping import Clipping
from dpgrad.training import privacy_state, spending
from dpgrad.training.correlation import require_target
from dpgrad.training.loader import Cut
from dpgrad.training.optimizer import run_behind
from dpgrad.training.privacy_state import Progress
from dpgrad.training.records import sampling_for
from dpgrad.training.saved_state import progress_of
from dpgrad.training.strategy import require_strategy

# A checkpoint's entries: the privacy state and the report, each with its own format version.
STATE_KEY, REPORT_KEY = privacy_state.KEY, "dpgrad_report"


class PrivacyCallback(Callback):
    """Makes every `fit` of its Lightning Trainer private.

    The loader's `batch_size` is the expected size of an update's batch over all ranks. A budget is spread
    over the steps that `max_epochs` and `max_steps` leave. What would break the guarantee raises
    `PrivacyError`. See docs/lightning.md.

    Args:
        noise_multiplier: As for `make_private`. Give this or `target_epsilon`.
        target_epsilon: The budget of the whole run, earlier steps included. The noise is calibrated to it,
            and it is enforced.
        target_delta: The delta of the budget, of the epsilon that is shown, and of the report. Unless you
            give it, it is at most a tenth of one over the number of records, or users.
        max_grad_norm: As for `make_private`.
        max_physical_batch_size: As for `make_private`.
        pad_batches: As for `make_private`.
        user_ids: As for `make_private`, or a function that gives them from the data set.
        max_records_per_user: As for `make_private`.
        unit: As for `PrivacyEngine.report`.
        accountant: As for `PrivacyEngine`.
        secure_mode: As for `PrivacyEngine`.
        noise_generator: As for `make_private`.
        loss_reduction: As for `make_private`.
        batch_first: As for `make_private`.
        clipping: As for `make_private`.
        strategy: As for `make_private`.
        max_held_bytes: As for `make_private`.
        noise_bands: As for `make_private_with_epsilon`. It needs `target_epsilon`.
        noise_window: As for `make_private_with_epsilon`. It needs `target_epsilon`.
        evaluations: As for `make_private_with_epsilon`, for your calls of `engine.evaluate`.
        poisson_sampling: As for `make_private`.
        **adaptive: As for `make_private`.

    Attributes:
        engine: The `PrivacyEngine`, which accounts for every `fit`.
    """

    def __init__(
        self,
        *,
        noise_multiplier: float | None = None,
        target_epsilon: float | None = None,
        target_delta: float = UNSET_DELTA,
        max_grad_norm: float | Sequence[float] = 1.0,
        max_physical_batch_size: int | None = None,
        pad_batches: bool = False,
        user_ids: Any = None,
        max_records_per_user: int | None = None,
        unit: str = "record",
        accountant: str = "pld",
        secure_mode: bool = False,
        noise_generator: torch.Generator | None = None,
        loss_reduction: str = "mean",
        batch_first: bool = True,
        clipping: str = "flat",
        strategy: str = "auto",
        max_held_bytes: float | None = None,
        noise_bands: int | str = 1,
        noise_window: int = 1,
        evaluations: int = 0,
        poisson_sampling: bool = True,
        **adaptive: float,
    ) -> None:
        if (noise_multiplier is None) == (target_epsilon is None):
            raise ValueError("Give exactly one of noise_multiplier and target_epsilon.")
        if target_epsilon is None:
            require_number("noise_multiplier", noise_multiplier, zero=True)
        else:
            require_number("target_epsilon", target_epsilon)
        if require_number("target_delta", target_delta) >= 1:
            raise ValueError(f"target_delta must be below 1, but is {target_delta!r}.")
        if not isinstance(unit, str) or not unit.strip():
            raise ValueError(f"unit must say what one record is, such as 'patient', but is {unit!r}.")
        require_choice("loss_reduction", loss_reduction, ("mean", "sum"))
        require_choice("poisson_sampling", poisson_sampling, (True, False))
        require_target(noise_bands, noise_window, target_epsilon)
        require_strategy(strategy, max_held_bytes)
        Clipping.named(clipping, **adaptive)
        Cut(limit=max_physical_batch_size, pad=pad_batches)
        self.engine = PrivacyEngine(accountant=accountant, secure_mode=secure_mode)
        self._noise, self._epsilon, self._given_delta = noise_multiplier, target_epsilon, target_delta
        self._unit, self._user_ids, self._bands, self._window = unit, user_ids, noise_bands, noise_window
        self._evaluations = require_count("evaluations", evaluations, least=0)
        self._options: dict[str, Any] = {
            "max_grad_norm": max_grad_norm,
            "max_physical_batch_size": max_physical_batch_size,
            "pad_batches": pad_batches,
            "max_records_per_user": max_records_per_user,
            "noise_generator": noise_generator,
            "loss_reduction": loss_reduction,
            "batch_first": batch_first,
            "clipping": clipping,
            "strategy": strategy,
            "max_held_bytes": max_held_bytes,
            "poisson_sampling": poisson_sampling,
            **adaptive,
        }
        self._steps: Steps | None = None
        self._units: int | None = None  # The number of records, or of users.
        self._validated: Any = None  # The validation loaders that were compared with the training set.
        self._progress: Progress | None = None  # Of the last steps, or of the checkpoint.
        self._fit: contextlib.ExitStack | None = None  # Undoes what this fit has changed in the Trainer.

    @property
    def _delta(self) -> float:
        setup = ledger_of(self.engine).setup
        return default_delta(self._units or (setup.dataset_size if setup else None), self._given_delta)

    @property
    def epsilon(self) -> float:
        """What has been spent so far, at `target_delta`."""
        return self.engine.get_epsilon(self._delta)

    def report(self) -> dict[str, Any]:
        """`PrivacyEngine.report`, at `target_delta` and for `unit`."""
        return self.engine.report(self._delta, unit=self._unit)

    def account_for(self, path: str | os.PathLike[str]) -> None:
        """Count what a checkpoint has spent, if its weights do not say so themselves, as older ones do not.

        Args:
            path: The checkpoint's file.
        """
        self._join(torch.load(path, map_location="cpu", weights_only=True), path)

    # Setting up and leaving

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if not isinstance(trainer, Trainer):
            raise PrivacyError(refusals.OTHER_TRAINER)
        if sum(isinstance(callback, PrivacyCallback) for callback in trainer.callbacks) > 1:
            raise PrivacyError("The Trainer has several PrivacyCallbacks. Keep one.")
        # These stay, because a checkpoint may be saved after the fit. No callback sees one of weights only.
        trainer.strategy.save_checkpoint = partial(self._save, trainer.strategy)
        trainer.strategy.load_checkpoint = partial(self._load, trainer.strategy)
        if stage != "fit":
            return
        refusals.refuse(refusals.in_trainer(trainer, pl_module))
        self._leave()
        self._fit, results = contextlib.ExitStack(), torch_private.training_results(trainer)
        self._fit.callback(torch_private.wrap_training_loader(trainer, partial(self._batches, trainer)))
        self._logs, self._validated = Logs(trainer, results.log), None
        self._fit.enter_context(replaced(results, "log", self._logs.passes))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is None or not isinstance(trainer.train_dataloader, LogicalBatches):
            raise PrivacyError(
                "Lightning took the training loader before the PrivacyCallback was set up, so it is not "
                "sampled privately. Pass the callback to the Trainer, and read estimated_stepping_batches in "
                "the module, not in the setup of a DataModule or another callback."
            )
        refusals.refuse(refusals.in_optimizer(trainer))
        refusals.refuse(refusals.in_hyperparameters(trainer))
        self.on_validation_start(trainer, pl_module)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if (
            self._fit is not None
            and trainer.train_dataloader is not None
            and trainer.val_dataloaders is not self._validated
        ):
            monitors.refuse_training_set(trainer)
            self._validated = trainer.val_dataloaders

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._steps is not None:
            self._steps.begin_epoch()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._leave()
        stores.refuse_records(pl_module)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._leave()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._leave()

    def _leave(self) -> None:
        self._end_steps()
        fit, self._fit = self._fit, None
        if fit is not None:
            fit.close()

    def _end_steps(self) -> None:
        self._progress, steps, self._steps = self._latest_progress(), self._steps, None
        if steps is not None:
            steps.close()

    def _latest_progress(self) -> Progress | None:
        return self._progress if self._steps is None else progress_of(run_behind(self._steps.optimizer))

    # The steps

    def _batches(self, trainer: Any, loader: Any) -> LogicalBatches:
        refusals.refuse(refusals.in_loader(loader))
        ids = self._user_ids(loader.dataset) if callable(self._user_ids) else self._user_ids
        self._options["user_ids"], most = ids, self._options["max_records_per_user"]
        poisson = self._options["poisson_sampling"]
        sampling = sampling_for(loader, poisson=poisson, user_ids=ids, most_records=most)
        self._units = sampling.population.size
        return LogicalBatches(loader, sampling.steps_per_epoch, partial(self._begin_logical_batch, trainer))

    def _begin_logical_batch(self, trainer: Any, batches: LogicalBatches) -> Any:
        """The model becomes private only now, when Lightning knows where it resumes and what trains."""
        if self._fit is None:
            raise PrivacyError(refusals.LOOKED)
        if self._steps is not None:
            self._steps.refuse_skipped_batch()
            if not self._steps.covers_the_module:
                self._end_steps()
        if self._steps is None:
            left = _steps_left(trainer)
            self._steps = Steps(trainer, batches.loader, self._logs, partial(self._make_private, left))
            if trainer.is_global_zero and trainer.global_step == 0 and math.isfinite(left):
                self._advise(trainer.lightning_module, self._steps.optimizer, int(left))
        return self._steps.begin_logical_batch()

    def _advise(self, module: Any, optimizer: Any, steps: int) -> None:
        assert self._units is not None
        if found := advice(module, optimizer, self._units, steps, self._epsilon, self._delta):
            print(
                f"{found.opening} batch_size={found.plan.batch_size} in the loader, "
                f"max_steps={found.plan.steps} in place of max_epochs, and Adam at lr={found.plan.lr:g} "
                f"with a linear decay.{found.more}",
                flush=True,
            )

    def _make_private(self, steps: float, **parts: Any) -> tuple[Any, ...]:
        engine, options = self.engine, {**self._options, **parts}
        if self._progress is not None and options["clipping"] == "adaptive":
            options["max_grad_norm"] = self._progress.max_grad_norm
        if self._noise is not None:
            ledger_of(engine).budget = None  # A checkpoint's target gives way to this callback's arguments.
            return engine.make_private(noise_multiplier=self._noise, **options)
        assert self._epsilon is not None
        if math.isinf(steps):
            raise PrivacyError(
                "target_epsilon is spent over a known number of steps. Set max_epochs or max_steps."
            )
        made = engine.make_private_with_epsilon(
            target_epsilon=self._epsilon,
            target_delta=self._delta,
            steps=int(steps),
            noise_bands=self._bands,
            noise_window=self._window,
            evaluations=self._evaluations,
            **options,
        )
        history, noise = ledger_of(engine).training_history, made[1].noise_multiplier
        if history and noise > 3 * history[-1][0]:
            warnings.warn(
                f"Earlier training has used up most of target_epsilon={self._epsilon:g}, so the noise "
                f"multiplier rises from {history[-1][0]:.3g} to {noise:.3g}. Raise target_epsilon, which "
                "covers the earlier steps too.",
                stacklevel=2,
            )
        return made

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Epsilon takes a while to compute, so that is done only where it is used."""
        assert self._steps is not None
        self._steps.refuse_skipped_batch()
        loggers = trainer.loggers if torch_private.writes_logs_now(trainer) else []
        if loggers or "epsilon" in monitors.watched(trainer):
            epsilon = self.epsilon
            trainer.callback_metrics["epsilon"] = torch.tensor(epsilon)
            for logger in loggers:
                logger.log_metrics({"epsilon": epsilon}, step=trainer.global_step - 1)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._steps is not None:
            self._steps.refuse_skipped_batch()
        self._logs.log("epsilon", self.epsilon, prog_bar=True, sync_dist=True)

    # Checkpoints

    def _save(self, strategy: Any, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        stores.refuse_records(strategy.lightning_module)
        ledger = ledger_of(self.engine)
        carried.inherit(ledger, strategy.lightning_module)
        checkpoint[STATE_KEY] = privacy_state.encoded(ledger, self._latest_progress())
        if ledger.steps and ledger.setup is not None and strategy.is_global_zero:
            checkpoint[REPORT_KEY] = json.loads(json.dumps(self.report()))
        type(strategy).save_checkpoint(strategy, checkpoint, *args, **kwargs)

    def _load(self, strategy: Any, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """What a checkpoint has spent is counted before its weights are loaded."""
        checkpoint = type(strategy).load_checkpoint(strategy, path, *args, **kwargs)
        if self._fit is not None or STATE_KEY in checkpoint:
            self._join(checkpoint, path)
            carried.inherit(ledger_of(self.engine), strategy.lightning_module)
            spending.tie(strategy.lightning_module, ledger_of(self.engine))
        return checkpoint

    def _join(self, checkpoint: Any, path: Any) -> None:
        if not isinstance(checkpoint, dict) or STATE_KEY not in checkpoint:
            raise PrivacyError(
                f"The checkpoint {path} was saved without a PrivacyCallback, so what its training spent is "
                "unknown. If it saw no private data, take its weights with load_from_checkpoint, and fit "
                "without ckpt_path."
            )
        spent, progress = privacy_state.decoded(checkpoint[STATE_KEY])
        ledger_of(self.engine).join(spent)
        self._progress = progress


def _steps_left(trainer: Any) -> float:
    """With the one that is about to begin."""
    by_steps = by_epochs = math.inf
    if trainer.max_steps != -1:
        by_steps = trainer.max_steps - trainer.global_step
    if trainer.max_epochs != -1:
        done = trainer.fit_loop.batch_idx + 1
        by_epochs = (trainer.max_epochs - trainer.current_epoch) * trainer.num_training_batches - done
    return min(by_steps, by_epochs)

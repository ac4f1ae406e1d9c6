"""A `Trainer` whose every step is one private step."""

import contextlib
import inspect
import json
import math
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers.trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import Trainer
from transformers.trainer_pt_utils import LabelSmoother
from transformers.trainer_utils import seed_worker
from transformers.utils import is_datasets_available

from dpgrad.accounting.base import supposing
from dpgrad.accounting.history import default_delta
from dpgrad.accounting.report import REPORT_NAME, TOKEN_ROW
from dpgrad.advice import advice
from dpgrad.checkpoint import card, carried, folders, pretrained
from dpgrad.checks.declared import with_copies
from dpgrad.checks.probe.plan_cache import CHECKING
from dpgrad.distributed import clip_grad_norm_
from dpgrad.engine import PrivacyEngine, ledger_of
from dpgrad.errors import PrivacyError
from dpgrad.hf import evaluating, refusals, reports, resuming, users
from dpgrad.hf.arguments import PrivacyArguments, engine_options
from dpgrad.hf.metrics import LogFilter
from dpgrad.hf.sharding import ShardingTrainer
from dpgrad.hf.slots import Slots
from dpgrad.hf.smoothing import Smoother
from dpgrad.training.lm_loss import scored
from dpgrad.training.module import GradSampleModule
from dpgrad.training.optimizer import DPOptimizer, run_behind
from dpgrad.training.privacy_state import FILE_NAME as STATE_NAME
from dpgrad.training.records import refuse_stream, sampling_for
from dpgrad.training.saved_state import warn_of_new_rate
from dpgrad.training.step import Loss, Updates

_LOADER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "persistent_workers",
    "prefetch_factor",
    "multiprocessing_context",
)


class PrivateTrainer(ShardingTrainer, evaluating.EvaluatingTrainer):
    """A `transformers.Trainer` whose every step is private, and whose saved models come with a report.

    Each step trains on a Poisson sample whose expected size is the per-device batch size times the
    accumulation steps times the ranks, in microbatches of at most the per-device size. An option that would
    break the guarantee raises `PrivacyError`. See docs/trainer.md.

    Args:
        model: As for `Trainer`.
        args: As for `Trainer`.
        *others: As for `Trainer`.
        privacy: The `PrivacyArguments`.
        **named: As for `Trainer`.

    Attributes:
        privacy_engine: The `PrivacyEngine`, which accounts for every call of `train`.
    """

    model: Any
    optimizer: Any
    label_smoother: Any
    _LOGGED = "The logged loss has noise."

    def __init__(
        self,
        model: nn.Module | None = None,
        args: Any = None,
        *others: Any,
        privacy: PrivacyArguments,
        **named: Any,
    ) -> None:
        refusals.refuse(refusals.in_class(type(self)))
        build = super().__init__
        self._set_up(privacy, inspect.signature(build).bind(model, args, *others, **named).arguments)
        build(model, args, *others, **named)
        self._finish_setting_up()

    def _set_up(self, privacy: PrivacyArguments, given: dict[str, Any]) -> None:
        """Before the base class loads a model or reads a record. `given` has its arguments."""
        if not isinstance(privacy, PrivacyArguments):
            raise TypeError(f"privacy must be a PrivacyArguments, but is a {type(privacy).__name__}.")
        if given.get("args") is not None:
            refusals.refuse(refusals.in_arguments(given["args"]))
        self.privacy = privacy
        self._refuse_streams(given.get("train_dataset"), given.get("eval_dataset"))
        self._came_tokenised = users.has_only_tokens(given.get("train_dataset"))
        self._resumed: resuming.Saved | None = None
        self.privacy_engine = PrivacyEngine(accountant=privacy.accountant, secure_mode=privacy.secure_mode)
        self._private: GradSampleModule | None = None
        self._updates: Updates | None = None
        self._user_ids: list[Any] | None = None
        self._units: int | None = None  # The number of records, or of users.
        self._logs, self._overlaps = LogFilter(), evaluating.Overlaps()

    def _finish_setting_up(self) -> None:
        self._first_dataset = self.train_dataset
        if type(self.label_smoother) is LabelSmoother:
            self.label_smoother = Smoother(self.label_smoother.epsilon)
        self._refuse_options()
        self._start = reports.Start(self.privacy_engine, self.privacy)
        self._count_start()

    def _count_start(self) -> None:
        models = self.model, getattr(self, "ref_model", None)
        self._start.count([model for model in models if model is not None])

    def _refuse_options(self) -> None:
        refusals.refuse(refusals.in_arguments(self.args))
        refusals.refuse(refusals.in_trainer(self))
        self._refuse_streams(self.train_dataset, self.eval_dataset)
        self._refuse_overlap(self.eval_dataset)

    def _refuse_streams(self, training: Any, evaluation: Any) -> None:
        """Public evaluation records are only read in turn, so they may stream."""
        for given in (training, evaluation if self.privacy.private_eval else None):
            for dataset in evaluating.sets_in(given):
                refuse_stream(dataset)

    @property
    def _delta(self) -> float:
        setup = ledger_of(self.privacy_engine).setup
        return default_delta(
            self._units or (setup.dataset_size if setup else None), self.privacy.target_delta
        )

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._refuse_options()
        if isinstance(self.optimizer, DPOptimizer):
            self.optimizer = self.optimizer.original_optimizer
        try:
            with _resuming_without_skipping():
                return super().train(*args, **kwargs)
        finally:
            if self._updates is not None:
                self._updates.batches.close()
                self._updates = None
            if self._private is not None:
                self._private.to_standard_module()
                self._private = None

    def hyperparameter_search(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise PrivacyError(
            "hyperparameter_search trains many times on the same records and picks by the results, which "
            "one run's epsilon does not cover. Tune on data that is not private."
        )

    # Setting up

    def _inner_training_loop(
        self, *args: Any, resume_from_checkpoint: str | None = None, **named: Any
    ) -> Any:
        self._resumed = None
        if resume_from_checkpoint is not None:
            saved = resuming.read(Path(resume_from_checkpoint))
            saved.warn_unless(self.get_total_train_batch_size(self.args))
            self._resumed = saved
        return super()._inner_training_loop(*args, resume_from_checkpoint=resume_from_checkpoint, **named)

    def get_total_train_batch_size(self, args: Any) -> int:
        """A resumed run keeps its checkpoint's, and so its sampling rate, on any number of ranks."""
        return (self._resumed and self._resumed.batch_size) or super().get_total_train_batch_size(args)

    def get_train_dataloader(self) -> DataLoader[Any]:
        """A plain loader of logical batches over all ranks. Training draws Poisson samples in its place."""
        if self.train_dataset is None:
            raise ValueError("Training needs a train_dataset.")
        return self._loader_over(self.train_dataset)

    def _loader_over(self, dataset: Any) -> DataLoader[Any]:
        refuse_stream(dataset)
        args = self.args
        collator = partial(with_copies, self._private_collator())  # The wrappers below copy the items.
        if (name := self.privacy.user_ids) is not None:
            self._set_signature_columns_if_needed()
            if name not in (self._signature_columns or ()):
                collator = partial(users.without_column, name, collator)
        if is_datasets_available() and hasattr(dataset, "column_names"):
            dataset = self._remove_unused_columns(dataset, description="Training")
        else:
            collator = self._get_collator_with_removed_columns(collator, description="Training")
        return DataLoader(
            dataset,
            batch_size=self.get_total_train_batch_size(args),
            sampler=self._get_train_sampler(dataset),
            collate_fn=collator,
            worker_init_fn=partial(
                seed_worker, num_workers=args.dataloader_num_workers, rank=args.process_index
            ),
            **{name: getattr(args, f"dataloader_{name}") for name in _LOADER_OPTIONS},
        )

    def _private_collator(self) -> Callable[[list[Any]], Any]:
        return self.data_collator

    def set_initial_training_values(self, args: Any, dataloader: DataLoader[Any]) -> Any:
        expected = self.get_total_train_batch_size(args)
        if type(dataloader) is not DataLoader or dataloader.batch_size != expected:
            raise PrivacyError(
                f"get_train_dataloader must return a plain DataLoader with batch_size={expected}, the "
                "logical batch over all ranks, and must not pass it to accelerate."
            )
        if (name := self.privacy.user_ids) is not None:
            self._user_ids = users.column(self.train_dataset, name)
        most, poisson = self.privacy.max_records_per_user, self.privacy.poisson_sampling
        sampling = sampling_for(dataloader, poisson=poisson, user_ids=self._user_ids, most_records=most)
        self._units, steps = sampling.population.size, sampling.steps_per_epoch
        self._steps_per_epoch = steps
        slots = Slots(dataloader, args.gradient_accumulation_steps, steps)
        return super().set_initial_training_values(args, slots)

    def num_examples(self, dataloader: Any) -> int:
        """With users, their number. That of the records would show how many one of them has."""
        if self._units is not None and isinstance(dataloader, Slots):
            return self._units
        return super().num_examples(dataloader)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """What the checkpoint has spent is counted before its weights are loaded."""
        if (folder := Path(resume_from_checkpoint)).is_dir():  # Otherwise the Trainer says that it is none.
            ledger_of(self.privacy_engine).join(resuming.read(folder).spent)
        super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: DataLoader[Any], resume_from_checkpoint: str | None
    ) -> tuple[nn.Module, Slots]:
        self._count_start()  # Again, as the model or an adapter may have been replaced.
        if resume_from_checkpoint is None:
            self._start.check(self.model, self._delta)
        if self.args.world_size > 1 and self.model_wrapped is self.model and not self.is_fsdp_enabled:
            # An earlier evaluate() leaves this mark, and accelerate would then not apply DDP.
            self.model._is_accelerate_prepared = False
        model, _ = super()._prepare_for_training(max_steps, train_dataloader, None)
        if resume_from_checkpoint is not None and self.is_fsdp_enabled:  # Otherwise `train` has loaded it.
            self._load_from_checkpoint(resume_from_checkpoint, model)
        self._start.count_folder(Path(self.args.output_dir), self.model, self._delta)
        self._private, optimizer, loader = self._made_private(
            model, train_dataloader, max_steps - self.state.global_step
        )
        if run_behind(optimizer).tracker.topology.size != self.args.world_size:
            raise PrivacyError(
                f"There are {self.args.world_size} ranks, but the model is not parallel over all of them. "
                "Pass the plain model, and let the Trainer apply DDP or FSDP2."
            )
        self.optimizer = self.callback_handler.optimizer = optimizer
        noise_multiplier = optimizer.noise_multiplier
        self._load_optimizer_and_scheduler(resume_from_checkpoint)
        if self._resumed is not None:  # Also if it has no optimizer.
            warn_of_new_rate(run_behind(optimizer), self._resumed.spent)
        optimizer.noise_multiplier = noise_multiplier  # The arguments outrank the checkpoint.
        if self.privacy.clipping != "adaptive":
            optimizer.max_grad_norm = self.privacy.max_grad_norm
        optimizer.attach_step_hook(self._after_noise)
        self._noised_norm = torch.zeros((), device=self.args.device)
        self.callback_handler.train_dataloader = loader
        self._updates = Updates(run_behind(optimizer), loader)
        if self.is_world_process_zero():
            print(CHECKING, self._LOGGED, flush=True)
            if resume_from_checkpoint is None:
                self._advise(optimizer, max_steps)
        # Asking the loader itself for its length would look like a loop that stops at it.
        return model, Slots(loader, self.args.gradient_accumulation_steps, len(loader.batch_sampler))

    def _advise(self, optimizer: DPOptimizer, steps: int) -> None:
        assert self._units is not None
        args, epsilon = self.args, self.privacy.target_epsilon
        if found := advice(self.model, optimizer, self._units, steps, epsilon, self._delta):
            plan, each = found.plan, args.per_device_train_batch_size * args.world_size
            passes = max(min(round(plan.batch_size / each), self._units // each), 1)
            print(
                f"{found.opening} gradient_accumulation_steps={passes}, "
                f"max_steps={plan.steps}, warmup_steps={plan.warmup_steps} and, with AdamW, "
                f"learning_rate={plan.lr:g}.{found.more}",
                flush=True,
            )

    def _made_private(self, model: nn.Module, loader: DataLoader[Any], steps: int) -> tuple[Any, ...]:
        privacy, engine = self.privacy, self.privacy_engine
        options: dict[str, Any] = {
            "module": model,
            "optimizer": self.optimizer,
            "data_loader": loader,
            "user_ids": self._user_ids,
            "max_physical_batch_size": self.args.per_device_train_batch_size,
            **engine_options(privacy),
        }
        trained = ledger_of(engine).training_history
        earlier = trained[-1][0] if trained else None
        if privacy.target_epsilon is None or (steps <= 0 and earlier is not None):
            noise = earlier if privacy.noise_multiplier is None else privacy.noise_multiplier
            assert noise is not None
            return engine.make_private(noise_multiplier=noise, **options)
        evaluations = privacy.evaluations + (
            evaluating.planned_count(self, steps, self._steps_per_epoch) if privacy.private_eval else 0
        )
        made = _, optimizer, private_loader = engine.make_private_with_epsilon(
            target_epsilon=privacy.target_epsilon,
            target_delta=self._delta,
            steps=steps,
            noise_bands=privacy.noise_bands,
            noise_window=privacy.noise_window,
            evaluations=evaluations,
            **options,
        )
        if earlier is not None and optimizer.noise_multiplier > 3 * earlier:
            warnings.warn(
                f"Earlier training has used up most of target_epsilon={privacy.target_epsilon:g}, so the "
                f"noise multiplier rises from {earlier:.3g} to {optimizer.noise_multiplier:.3g}. Raise "
                "target_epsilon, which covers the earlier steps too.",
                stacklevel=2,
            )
        # Calibration has a tolerance. A run that resumes its plan should keep its noise all the same.
        close = earlier is not None and math.isclose(earlier, optimizer.noise_multiplier, rel_tol=0.02)
        if (
            earlier is not None
            and close
            and optimizer.noise_bands == optimizer.noise_window == 1
            and not evaluations
        ):
            plan = [*engine.accountant.history, (earlier, private_loader.sample_rate, steps)]
            trial = supposing(engine.accountant, plan)
            if trial.get_epsilon(self._delta) <= privacy.target_epsilon:
                optimizer.noise_multiplier = earlier
        return made

    # The step

    def get_resumed_dataloader(self, dataloader: Slots, num_batches: int) -> Slots:
        """Every logical batch is fresh, so there is nothing to skip."""
        return dataloader

    def get_batch_samples(self, epoch_iterator: Iterator[bool], num_batches: int, device: Any) -> Any:
        """No tokens are counted over the batch. A finished run takes no further step when it is resumed."""
        finished = self.state.global_step >= self.state.max_steps
        return [] if finished else [next(epoch_iterator) for _ in range(num_batches)], None

    def training_step(self, model: nn.Module, inputs: bool, num_items_in_batch: Any = None) -> Tensor:
        """In a step's last slot, sum its whole batch's clipped gradients. The loss comes with their noise."""
        if inputs:
            assert self._updates is not None
            self.current_gradient_accumulation_steps = 1  # The engine does the dividing.
            model.train()
            if callable(train := getattr(self.optimizer, "train", None)):
                train()

            def compute(batch: Any) -> Tensor:
                with self.compute_loss_context_manager():
                    return self.compute_loss(model, self._prepare_inputs(batch))

            with self._logs.during("step"):
                self._updates.sum(Loss(compute))
        return torch.zeros((), device=self.args.device)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Where the model's own loss is all that is wanted, a causal language model makes no logits."""
        compute: Any = super().compute_loss
        others = (
            return_outputs or self.label_smoother or self.compute_loss_func or num_items_in_batch is not None
        )
        own = self.model.training and not others and compute.__func__ is Trainer.compute_loss
        if own and (output := scored(model, inputs)) is not None:
            return output["loss"]
        return compute(model, inputs, return_outputs=return_outputs, num_items_in_batch=num_items_in_batch)

    def _after_noise(self, optimizer: DPOptimizer) -> None:
        bound, metrics = self.args.max_grad_norm, run_behind(optimizer).metrics
        assert metrics is not None
        self._tr_loss += metrics[0].to(self._tr_loss)
        self._noised_norm.copy_(clip_grad_norm_(optimizer.params, bound if bound > 0 else math.inf))

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        """There is no gradient until the step, which then fills this tensor in."""
        return self._noised_norm

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Tensor:
        return self._noised_norm

    def floating_point_ops(self, inputs: Any) -> int:
        """The stored count would give the real batch sizes and lengths away."""
        return 0

    # What is logged and stored

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        self._logs.apply(logs)
        if "loss" in logs or "train_loss" in logs:
            logs["epsilon"] = self.privacy_engine.get_epsilon(self._delta)
        if logs:
            super().log(logs, start_time)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        folder = Path(output_dir or self.args.output_dir)
        with folders.beside_weights(folder, self._report(), self.args.process_index):
            super()._save(output_dir, state_dict)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if report := self._report():  # Without a hash: the Trainer may skip this push, and copy no weights.
            self._write(Path(self.args.output_dir, REPORT_NAME), json.dumps(report, indent=2))
            card.write(Path(self.args.output_dir), report, self.args.process_index)
        super()._push_from_checkpoint(checkpoint_folder)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        folder = Path(self._get_output_dir(trial=trial), f"checkpoint-{self.state.global_step}")
        batch_size = self.get_total_train_batch_size(self.args)
        self._write(folder / STATE_NAME, resuming.encoded(ledger_of(self.privacy_engine), batch_size))
        report = self._report() if self.is_fsdp_enabled else None  # It saves weights outside `_save`.
        with folders.beside_weights(folder, report, self.args.process_index):
            super()._save_checkpoint(model, trial)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """It is written anew, so it gets its statement again."""
        super().create_model_card(*args, **kwargs)
        if self.is_world_process_zero() and (report := self._report()):
            card.write(Path(self.args.output_dir), report, self.args.process_index)

    def _report(self) -> dict[str, Any] | None:
        """None if this rank is to write none."""
        carried.inherit(ledger_of(self.privacy_engine), self.model)  # Another trainer may have had it.
        if not (self.args.should_save and len(self.privacy_engine.accountant)):
            return None
        report = self.privacy_engine.report(self._delta, unit=self._unit)
        return report | {"model": report["model"] or pretrained.name_of(self.model)}

    @property
    def _unit(self) -> str:
        """Nothing shows that rows of tokens are the records, unless TRL made them here."""
        data = self.train_dataset
        only_tokens = self._came_tokenised if data is self._first_dataset else users.has_only_tokens(data)
        return TOKEN_ROW if only_tokens and self.privacy.unit == "record" else self.privacy.unit

    def _write(self, path: Path, text: str) -> None:
        if self.args.should_save:
            folders.write(path, text, self.args.process_index)


@contextlib.contextmanager
def _resuming_without_skipping() -> Iterator[None]:
    """transformers 5.17 has no `get_resumed_dataloader`, and has accelerate rebuild the loader instead."""
    skip = transformers.trainer.skip_first_batches
    if not hasattr(Trainer, "get_resumed_dataloader"):
        transformers.trainer.skip_first_batches = lambda loader, count: (
            loader if isinstance(loader, Slots) else skip(loader, count)
        )
    try:
        yield
    finally:
        transformers.trainer.skip_first_batches = skip

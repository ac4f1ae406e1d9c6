"""Builds a run from the user's model, optimizer and loader, and answers for what it has spent."""

import dataclasses
import os
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from dpgrad import accelerated
from dpgrad.accounting import IAccountant, create_accountant, get_noise_multiplier
from dpgrad.accounting.accountants import group_epsilon
from dpgrad.accounting.budget import Budget
from dpgrad.accounting.calibration import evaluation_noise
from dpgrad.accounting.goal import Goal
from dpgrad.accounting.history import HistoryEntry, planned_steps, require_delta, without
from dpgrad.checkpoint import carried, contents, earlier, pretrained
from dpgrad.checkpoint.disk import FileLike
from dpgrad.checkpoint.weights import hashes_of
from dpgrad.checks.plain_loop import UNCONFIRMED
from dpgrad.errors import PrivacyError, require_choice, require_count
from dpgrad.grad_sample.validator import ModuleValidator
from dpgrad.mechanism.ledger import Ledger, Setup
from dpgrad.opacus_members import Guarded, refuse_if_changed
from dpgrad.training import correlation, evaluation, unkept
from dpgrad.training.criterion import GhostCriterion, checked_criterion
from dpgrad.training.evaluation import Estimate
from dpgrad.training.loader import Cut, Microbatches, PrivateLoader, is_prepared
from dpgrad.training.module import GradSampleModule, Hooks, tracker_in
from dpgrad.training.optimizer import DPOptimizer, FromEngine, give_loader, plain_optimizer, run_behind
from dpgrad.training.records import RecordOrder, sampling_for

_DENSE_MODES = ("hooks", "functorch", "ew")
_CRITERION_MODES = ("ghost", "ghost_fsdp")


class PrivacyEngine(Guarded):
    """Makes a training run private, and accounts for what it spends.

    The weights after every step are (epsilon, delta)-differentially private for adding or removing one
    record, or one user. A step that cannot be shown to keep that raises `PrivacyError`. See
    docs/guarantee.md.

    Args:
        accountant: `"pld"`, `"rdp"`, or a name given to `register_accountant`.
        secure_mode: Also defend against attacks on the generator and on floating-point noise, which is
            slower. See docs/numerics.md#randomness.

    Example:
        >>> import torch, dpgrad
        >>> engine, model = dpgrad.PrivacyEngine(), torch.nn.Linear(4, 1)
        >>> model, optimizer, loader = engine.make_private_with_epsilon(
        ...     module=model,
        ...     optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        ...     data_loader=torch.utils.data.DataLoader(torch.randn(200, 4), batch_size=50),
        ...     target_epsilon=3,
        ...     target_delta=1e-5,
        ...     epochs=1,
        ...     max_grad_norm=1.0,
        ... )
        >>> [update.step for update in optimizer.updates(lambda model, x: model(x).square().mean())]
        [1, 2, 3, 4]
        >>> round(engine.get_epsilon(delta=1e-5), 2)
        3.0
    """

    # For the report. An engine that an older dpgrad pickled has none of these.
    _model: str | None = None
    _earlier_units: tuple[str, ...] = ()
    _evaluation_noise = evaluation.DEFAULT_NOISE
    _planned: tuple[HistoryEntry, ...] = ()

    def __init__(self, *, accountant: str = "pld", secure_mode: bool = False) -> None:
        require_choice("secure_mode", secure_mode, (True, False))
        self.secure_mode = secure_mode
        self._ledger = Ledger(create_accountant(accountant))
        self._mechanism = accountant

    @property
    def accountant(self) -> IAccountant:
        """The accountant, which training keeps up to date. See docs/accounting.md#accountants."""
        assert self._ledger.accountant is not None
        return self._ledger.accountant

    @accountant.setter
    def accountant(self, accountant: IAccountant) -> None:
        self._ledger.accountant = accountant

    def make_private(
        self,
        *,
        module: nn.Module,
        optimizer: Optimizer,
        data_loader: DataLoader[Any],
        noise_multiplier: float,
        max_grad_norm: float | Sequence[float],
        criterion: Callable[..., Any] | None = None,
        batch_first: bool = True,
        loss_reduction: str = "mean",
        poisson_sampling: bool = True,
        clipping: str = "flat",
        noise_generator: torch.Generator | None = None,
        grad_sample_mode: str | None = None,
        wrap_model: bool = True,
        rand_on_empty: bool = False,
        strategy: str = "auto",
        max_held_bytes: float | None = None,
        max_physical_batch_size: int | None = None,
        pad_batches: bool = False,
        defer_reduction: bool = False,
        user_ids: Any = None,
        max_records_per_user: int | None = None,
        trust_loss: bool = False,
        **adaptive: float,
    ) -> tuple[Any, ...]:
        """Make a model, its optimizer and its loader private, at a given level of noise.

        Each step draws every record independently, clips each one's gradient, adds Gaussian noise to their
        sum, and is accounted. Train with `optimizer.updates`, or in a plain loop.

        The returned loader's `len()` counts logical batches, `ceil(len(dataset) / batch_size)`. With
        microbatches, a plain loop may step a scheduler or stop only when `optimizer.steps` has grown. An
        empty logical batch comes as the first record, as padding.

        Args:
            module: The model. Apply DDP, `fully_shard`, tensor parallelism or Accelerate's `prepare` first.
                Every trainable parameter is clipped and noised, so freeze those that you do not train.
            optimizer: A torch optimizer over the model's parameters.
            data_loader: Over the whole data set, on every rank. Its `batch_size` is the expected size of a
                logical batch over all ranks, so the sampling rate is `batch_size / len(dataset)`. A
                `__getitems__` may return a list of records or a whole batch.
            noise_multiplier: The noise's standard deviation over `max_grad_norm`. At 0, epsilon is infinite.
            max_grad_norm: The bound on the norm of a record's gradient.
            criterion: For Opacus's ghost modes: the loss to wrap, by default `CrossEntropyLoss`. See
                docs/migration.md#the-ghost-criterion.
            batch_first: False if the model's inputs have their records along dimension 1.
            loss_reduction: Whether your loss is the `"mean"` or the `"sum"` of the records' losses. With
                `"mean"`, the noised sum is divided by `batch_size`.
            poisson_sampling: False keeps batches of one size. Each step is then accounted at rate 1.
            clipping: `"flat"` scales a gradient down to the bound if it is longer. `"per_layer"` clips each
                of the L trainable parameters by itself: to its entry of a list in `max_grad_norm`, or else
                to `max_grad_norm / √L`. `"automatic"` multiplies by `max_grad_norm / (norm + 0.01)` (Bu et
                al. 2023). `"adaptive"` is flat, with a bound that follows a quantile of the norms (Andrew
                et al. 2021).
            noise_generator: A seeded generator makes noise, sampling and dropout repeat. The run then has
                no privacy against someone who knows the seed.
            grad_sample_mode: `"hooks"` also keeps `p.grad_sample`. For Opacus's other modes, see
                docs/migration.md#what-looks-different.
            wrap_model: With False, a `Hooks` handle comes back in the model's place.
            rand_on_empty: Accepted for Opacus scripts. It has no effect.
            strategy: `"auto"`, `"one_pass"` or `"two_pass"`, which trade memory for time and give the same
                sum. See docs/distributed.md#one-pass-or-two.
            max_held_bytes: The most that `"auto"` holds on a rank to spare a second pass. By default, a
                share of the free memory.
            max_physical_batch_size: Run a logical batch in microbatches of at most so many records.
                `step()` updates on the last one.
            pad_batches: Pad every microbatch to that size, by repeating its records. Padding has weight 0,
                but shows in a loss that you print.
            defer_reduction: Under FSDP2, reduce once for each logical batch. See
                docs/performance.md#traffic.
            user_ids: One id for each item of the data set. The guarantee is then for users, and
                `batch_size` counts them. See docs/users.md.
            max_records_per_user: With `user_ids`: the most records that a user brings to a step.
            trust_loss: You vouch for a plain loop's loss that cannot be followed, and the report says so.
                `updates` ignores it. See docs/guarantee.md#your-loop.
            **adaptive: For `clipping="adaptive"`: `target_unclipped_quantile` (0.5),
                `clipbound_learning_rate` (0.2), `min_clipbound`, `max_clipbound` and `unclipped_num_std`
                (a twentieth of the batch, and at least the noise multiplier). The noisy count of clipped
                records is accounted: the gradient gets slightly more noise, so that both together match
                `noise_multiplier`. Reading the count waits for the device at each step.

        Returns:
            A `GradSampleModule`, a `DPOptimizer` and the private loader. Opacus's ghost modes put the
            criterion before the loader.
        """
        for option in {"noise_bands", "noise_window"} & adaptive.keys():
            raise TypeError(f"{option} is planned for a budget and a length. Use make_private_with_epsilon.")
        require_choice("grad_sample_mode", grad_sample_mode, (None, *_DENSE_MODES, *_CRITERION_MODES))
        self._refuse_unused(module, optimizer, data_loader)
        if isinstance(module, nn.Module):  # For a subclass's own checks.
            self.validate(module=module, optimizer=None, data_loader=None)
        criteria = (
            [checked_criterion(criterion, loss_reduction)] if grad_sample_mode in _CRITERION_MODES else []
        )
        sampling = sampling_for(
            data_loader, poisson=poisson_sampling, user_ids=user_ids, most_records=max_records_per_user
        )
        cut = Cut(limit=max_physical_batch_size, pad=pad_batches)
        cut.require_room(sampling.population)
        if not poisson_sampling:
            warnings.warn(
                "With poisson_sampling=False no amplification by sampling is claimed: every step is "
                "accounted as if it held every record, so epsilon is far larger.",
                stacklevel=2,
            )
        self._inherit(module)
        if self._ledger.steps:
            self._ledger.require_unit(by_users=sampling.population.by_users)
        model = GradSampleModule(
            module,
            batch_first,
            loss_reduction,
            grad_sample_mode="hooks" if grad_sample_mode in _DENSE_MODES else "ghost",
        )
        try:
            prepared = any(map(accelerated.is_prepared, (module, optimizer))) or is_prepared(data_loader)
            accelerated.require_parallel(tracker_in(model).topology, prepared=prepared)
            private = DPOptimizer(
                optimizer,
                noise_multiplier=noise_multiplier,
                max_grad_norm=max_grad_norm,
                expected_batch_size=sampling.batch_size,
                loss_reduction=loss_reduction,
                generator=noise_generator,
                secure_mode=self.secure_mode,
                clipping=clipping,
                strategy=strategy,
                max_held_bytes=max_held_bytes,
                defer_reduction=defer_reduction,
                trust_loss=trust_loss,
                _engine=FromEngine(self._ledger, sampling, cut.limit, model),
                **adaptive,
            )
        except Exception:
            model.to_standard_module()
            raise
        run = run_behind(private)
        if grad_sample_mode is None:
            unkept.note_default_mode(run.tracker)
        assert run.source is not None
        self._model = pretrained.name_of(run.tracker.root)
        cut = dataclasses.replace(cut, rank=run.tracker.topology.rank, ranks=run.tracker.topology.size)
        loader = PrivateLoader(data_loader, Microbatches(run.source, cut), weakref.ref(run.tracker.topology))
        give_loader(private, loader)
        run.source.require_same_records = RecordOrder(data_loader.dataset, run.source).require
        ghosts = [GhostCriterion(criterion, run.tracker) for criterion in criteria]
        return model if wrap_model else Hooks(model), private, *ghosts, loader

    def _refuse_unused(self, module: object, optimizer: object, loader: object) -> None:
        """Our own wrappers are built anew, and what the user has changed in them would be lost."""
        if isinstance(module, GradSampleModule):
            remedy = "Pass the model itself, and make the change in that."
            refuse_if_changed(module, ("forward", "__call__", "zero_grad"), remedy)
        if isinstance(optimizer, DPOptimizer):
            remedy = "Pass the plain optimizer, and build yours around the one that comes back."
            refuse_if_changed(optimizer, ("step", "pre_step", "zero_grad"), remedy)
        if isinstance(loader, PrivateLoader):
            remedy = "Make the change in the data set, or in collate_fn."
            refuse_if_changed(loader, ("__iter__", "__len__"), remedy)
        remedy = "The engine calls the accountant's `step` for each update, so override that."
        refuse_if_changed(self.accountant, ("get_optimizer_hook_fn",), remedy)

    def make_private_with_epsilon(
        self,
        *,
        data_loader: DataLoader[Any],
        target_epsilon: float,
        target_delta: float,
        epochs: float | None = None,
        steps: int | None = None,
        poisson_sampling: bool = True,
        noise_bands: int | str = 1,
        noise_window: int = 1,
        evaluations: int = 0,
        **options: Any,
    ) -> tuple[Any, ...]:
        """`make_private`, with the least noise that keeps a run of this length within a budget.

        The step that would overspend raises `PrivacyError`. To resume, call this as the first run did, and
        then `load_checkpoint`. See docs/checkpoints.md#the-budget.

        Args:
            data_loader: As for `make_private`.
            target_epsilon: The budget. It also covers what this engine and the model have spent already.
            target_delta: The budget's delta. Keep it well below one over the number of records, or users.
            epochs: The run's length, in passes over the private loader. Give this or `steps`.
            steps: The run's length, in updates.
            poisson_sampling: As for `make_private`.
            noise_bands: Above 1, or `"auto"`, each step takes back some of the earlier steps' noise. See
                docs/correlated-noise.md.
            noise_window: The same without buffers: each step draws the noise of the last so many steps
                again. Each record is then in one batch of each epoch. See docs/correlated-noise.md#a-window.
            evaluations: Leave room in the budget for so many calls of `evaluate`. The gradient then gets a
                few percent more noise, however many they are.
            **options: The other arguments of `make_private`, apart from `noise_multiplier`.

        Returns:
            What `make_private` returns.
        """
        if "noise_multiplier" in options:
            raise TypeError(
                "make_private_with_epsilon chooses noise_multiplier. Drop it, or use make_private."
            )
        users = {"user_ids": options.get("user_ids"), "most_records": options.get("max_records_per_user")}
        sampling = sampling_for(data_loader, poisson=poisson_sampling, **users)
        count = planned_steps(sampling.steps_per_epoch, steps, epochs)
        inherited = self._inherit(options.get("module"))
        history = tuple(self.accountant.history)
        if require_count("evaluations", evaluations, least=0):
            sigma = evaluation_noise(target_epsilon, target_delta, evaluations, self._mechanism, history)
            history += ((sigma, 1.0, evaluations),)
        try:
            noise_multiplier = get_noise_multiplier(
                target_epsilon=target_epsilon,
                target_delta=target_delta,
                sample_rate=sampling.rate,
                steps=count,
                accountant=self._mechanism,
                history=list(history),
            )
        except ValueError as error:
            if inherited:
                raise PrivacyError(f"{error} {inherited}") from None
            raise
        budget = Budget(float(target_epsilon), float(target_delta))
        goal = Goal(budget.epsilon, budget.delta, sampling.rate, count, self._mechanism, history)
        if is_correlated := correlation.option_of(noise_bands, noise_window):
            correlation.require_options(
                noise_bands, noise_window, goal, poisson=poisson_sampling, options=options
            )
        _check_delta(budget.delta, sampling.population.size, sampling.population.by_users)
        made = self.make_private(
            data_loader=data_loader,
            noise_multiplier=noise_multiplier,
            poisson_sampling=poisson_sampling,
            **options,
        )
        run: HistoryEntry = noise_multiplier, sampling.rate, count
        if is_correlated:
            run = self._correlate(made[0], made[1], noise_bands, noise_window, goal)
        self._ledger.budget, self._planned = budget, (run, *history[-1:] * bool(evaluations))
        self._evaluation_noise = history[-1][0] if evaluations else evaluation.DEFAULT_NOISE
        return made

    def _correlate(
        self, model: Any, optimizer: DPOptimizer, bands: int | str, window: int, goal: Goal
    ) -> HistoryEntry:
        run, history = run_behind(optimizer), tuple(self.accountant.history)
        try:
            plan = correlation.planned(bands, window, goal, run.tracker.topology, run.tracker.trainable())
        except Exception:
            model.cleanup() if isinstance(model, Hooks) else model.to_standard_module()
            raise
        if without(history, [goal.history]):  # The optimizer has come with a loaded state.
            plan = plan.resumed(list(history), run.steps)
        run.correlate(plan)
        return plan.spending

    def evaluate(
        self,
        metric_fn: Callable[[Any, Any], Any],
        data_loader: DataLoader[Any],
        *,
        module: nn.Module,
        bounds: tuple[float, float] = (0.0, 1.0),
        noise_multiplier: float | None = None,
        user_ids: Any = None,
        target_epsilon: float | None = None,
    ) -> Estimate:
        """The mean of a bounded metric over private records, with noise. It adds to this engine's epsilon.

        The model runs in eval mode, without gradients, on one record at a time. Every rank of a parallel
        model calls this with all the records. One that would overspend raises `PrivacyError`. See
        docs/metrics.md#evaluation.

        Args:
            metric_fn: `metric_fn(model, batch)` gets one record, collated and on the model's device, and
                gives one number. It must keep nothing of the record.
            data_loader: Over the records. They may be those of the training, or others.
            module: The model.
            bounds: Each value is clipped to this range. NaN counts as its middle.
            noise_multiplier: The standard error is this times half the range, over the number of units. By
                default it is 10, or what `make_private_with_epsilon` has planned for its `evaluations`.
            user_ids: As for `make_private`. A user's value is the mean over all their records.
            target_epsilon: Raises the budget of `make_private_with_epsilon` to this.

        Example:
            >>> import torch, dpgrad
            >>> engine, model = dpgrad.PrivacyEngine(), torch.nn.Linear(4, 2)
            >>> data = torch.utils.data.TensorDataset(torch.randn(500, 4), torch.randint(2, (500,)))
            >>> def is_right(model, batch):
            ...     return model(batch[0]).argmax(1) == batch[1]
            >>> engine.evaluate(is_right, torch.utils.data.DataLoader(data), module=model).standard_error
            0.01
            >>> round(engine.get_epsilon(delta=1e-5), 2)
            0.34
        """
        if target_epsilon is not None:
            if self._ledger.budget is None:
                raise ValueError("This engine has no budget for target_epsilon to raise. Leave it out.")
            self._ledger.budget = Budget(target_epsilon, self._ledger.budget.delta)
        self._inherit(module)
        noise = self._evaluation_noise if noise_multiplier is None else noise_multiplier
        options = {"user_ids": user_ids, "secure": self.secure_mode}
        found = evaluation.evaluate(self._ledger, metric_fn, data_loader, module, bounds, noise, **options)
        carried.remember(self._ledger, module)
        return found

    def get_epsilon(self, delta: float, group_size: int = 1) -> float:
        """An upper bound on the epsilon spent so far. It is infinite if a step turned out to be unsound.

        Args:
            delta: The delta at which it holds.
            group_size: Give the bound for someone who owns so many of the records, or users.
        """
        if self._ledger.suspended:
            warnings.warn(UNCONFIRMED, stacklevel=2)
        if require_count("group_size", group_size) == 1:
            epsilon = self.accountant.get_epsilon(delta)
        else:  # An accountant of the user's own may know nothing of groups.
            epsilon = group_epsilon(
                self.accountant.history, delta, group_size, self._ledger.cycles["noise_bands"]
            )
        if (setup := self._ledger.setup) is not None:
            _check_delta(delta, setup.dataset_size, setup.by_users)
            self._caveats_on_unit(setup)
        return epsilon

    def account_for(
        self, report: str | os.PathLike[str] | Mapping[str, Any] | nn.Module, *, disjoint_data: bool = False
    ) -> None:
        """Count the private steps that the starting weights have taken.

        Call it before `make_private_with_epsilon`, whose target then covers them. No step counts twice,
        unless a report of version 1 is given both with and without its weights. See
        docs/accounting.md#training-on-from-a-tuned-model.

        Args:
            report: Their report, its file or its folder. Or a model, for what came with the weights that it
                has loaded.
            disjoint_data: Those steps were on other people's data. They are listed, and not counted.
        """
        require_choice("disjoint_data", disjoint_data, (True, False))
        if isinstance(report, nn.Module):
            if disjoint_data:
                carried.leave_out(self._ledger, report)
            self._ledger.inherit(carried.brought_by(report))
            return
        found = earlier.report_at(report)
        self._ledger.join(earlier.left_out(found) if disjoint_data else earlier.spent_by(found))
        if disjoint_data:
            return
        self._earlier_units += (found["unit"],)
        if found.get("other_data"):
            warnings.warn(earlier.LEFT_OUT, stacklevel=2)

    def report(
        self,
        delta: float | None = None,
        *,
        unit: str = "record",
        weights: str | os.PathLike[str] | None = None,
    ) -> dict[str, Any]:
        """The guarantee, how it came about and what it leaves out, as a dict that JSON can hold.

        For its keys, see docs/accounting.md#reports.

        Args:
            delta: By default, the budget's.
            unit: What one item of the data set stands for, which is your own claim. With `user_ids`, what a
                user is.
            weights: The file or folder in which you have just saved the model. The report then has their
                hash, and belongs beside them as privacy.json.
        """
        setup, budget = self._ledger.setup, self._ledger.budget
        if setup is None:
            raise ValueError("There is no run to report on yet. Call make_private first.")
        if delta is None:
            if budget is None:
                raise ValueError("This engine has no budget to take delta from. Pass delta.")
            delta = budget.delta
        hashes = None if weights is None else hashes_of(Path(weights))
        delta = require_delta("delta", delta)
        report = carried.report_on(
            self._ledger, delta, unit, budget=budget, model=self._model, weights=hashes
        )
        report["warnings"] += self._caveats_on_unit(setup) + [UNCONFIRMED] * bool(self._ledger.suspended)
        for caveat in earlier.unit_caveats(self._earlier_units, report["unit"]):
            warnings.warn(caveat, stacklevel=2)
            report["warnings"].append(caveat)
        _check_delta(delta, setup.dataset_size, setup.by_users)
        return report

    def _caveats_on_unit(self, setup: Setup) -> list[str]:
        """Also warns of them."""
        if not (setup.by_users and (steps := self._ledger.foreign_steps)):
            return []
        caveat = (
            f"The accountant was given {steps} steps of which the unit is unknown. Epsilon holds for users "
            "only if those steps protected users too, which Opacus's do not. A checkpoint keeps the unit."
        )
        warnings.warn(caveat, stacklevel=3)
        return [caveat]

    def save_checkpoint(
        self,
        *,
        path: FileLike,
        module: nn.Module,
        optimizer: Optimizer | None = None,
        noise_scheduler: Any = None,
        grad_clip_scheduler: Any = None,
        lr_scheduler: Any = None,
        checkpoint_dict: dict[str, Any] | None = None,
        module_state_dict_kwargs: dict[str, Any] | None = None,
        torch_save_kwargs: dict[str, Any] | None = None,
    ) -> None:
        """Save the weights with the privacy that they cost. A path is replaced whole or not at all.

        See docs/checkpoints.md.

        Args:
            path: A path or a binary file. A sharded model needs a path, and every rank calls this.
            module: The model, with or without its wrappers.
            optimizer: The one that `make_private` returned. With it go the noise multiplier, the bound and
                the position in the epoch.
            noise_scheduler: A schedule of the noise multiplier.
            grad_clip_scheduler: A schedule of the bound.
            lr_scheduler: A schedule of the learning rate.
            checkpoint_dict: Entries of your own, which `load_checkpoint` returns. The guarantee does not
                cover a loss or another metric that you put there.
            module_state_dict_kwargs: Passed to the model's `state_dict`.
            torch_save_kwargs: Passed to `torch.save`.
        """
        contents.save(
            self._ledger,
            path,
            module,
            _parts(optimizer, noise_scheduler, grad_clip_scheduler, lr_scheduler),
            checkpoint_dict or {},
            module_state_dict_kwargs or {},
            torch_save_kwargs or {},
        )

    def load_checkpoint(
        self,
        *,
        path: FileLike,
        module: nn.Module,
        optimizer: Optimizer | None = None,
        noise_scheduler: Any = None,
        grad_clip_scheduler: Any = None,
        lr_scheduler: Any = None,
        module_load_dict_kwargs: dict[str, Any] | None = None,
        torch_load_kwargs: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Load a checkpoint of dpgrad or Opacus, in any layout. Every rank calls this.

        Its steps join those that this engine knows. A file that cannot be used raises `ValueError`, and
        changes nothing. There is a warning if it lacks an optimizer or a scheduler that you pass. See
        docs/checkpoints.md#what-loading-does.

        Args:
            path: A path or a binary file.
            module: The model, with or without its wrappers.
            optimizer: As for `save_checkpoint`.
            noise_scheduler: As for `save_checkpoint`.
            grad_clip_scheduler: As for `save_checkpoint`.
            lr_scheduler: As for `save_checkpoint`.
            module_load_dict_kwargs: Passed to the model's `load_state_dict`.
            torch_load_kwargs: Passed to `torch.load`, over `weights_only=True` and `map_location="cpu"`.

        Returns:
            The checkpoint's entries, those of `checkpoint_dict` among them.
        """
        return contents.load(
            self._ledger,
            path,
            module,
            _parts(optimizer, noise_scheduler, grad_clip_scheduler, lr_scheduler),
            module_load_dict_kwargs or {},
            torch_load_kwargs or {},
        )

    def validate(
        self,
        *,
        module: nn.Module,
        optimizer: Optimizer | None = None,
        data_loader: DataLoader[Any] | None = None,
    ) -> None:
        """Raise for what `make_private` would refuse on sight. More is checked on the first batch.

        Args:
            module: The model.
            optimizer: Checked if given.
            data_loader: Checked if given.
        """
        ModuleValidator.validate(module, strict=True)
        if optimizer is not None:
            plain_optimizer(optimizer)
        if data_loader is not None:
            sampling_for(data_loader, poisson=True)

    def is_compatible(
        self,
        *,
        module: nn.Module,
        optimizer: Optimizer | None = None,
        data_loader: DataLoader[Any] | None = None,
    ) -> bool:
        """Whether `validate` passes.

        Args:
            module: The model.
            optimizer: Checked if given.
            data_loader: Checked if given.
        """
        try:
            self.validate(module=module, optimizer=optimizer, data_loader=data_loader)
        except ValueError:
            return False
        return True

    @classmethod
    def get_compatible_module(cls, module: nn.Module) -> nn.Module:
        """The same as `ModuleValidator.fix_and_validate`.

        Args:
            module: The model, which stays as it is.
        """
        return ModuleValidator.fix_and_validate(module)

    def _inherit(self, module: object) -> str | None:
        """Take over what the model has spent under other engines. Returns the warning, if there is one."""
        if not isinstance(module, nn.Module) or not (steps := carried.inherit(self._ledger, module)):
            return None
        message = (
            f"The model brings {steps} private steps from an earlier engine, and this engine's epsilon and "
            "target cover them. If they were on other people's records, load the weights into a newly built "
            "model, and call a new engine's account_for(model, disjoint_data=True)."
        )
        warnings.warn(message, stacklevel=3)
        return message


def ledger_of(engine: PrivacyEngine) -> Ledger:
    return engine._ledger


def evaluation_noise_of(engine: PrivacyEngine) -> float:
    return engine._evaluation_noise


def planned_by(engine: PrivacyEngine) -> list[HistoryEntry]:
    """The steps and the evaluations for which `make_private_with_epsilon` has last left room."""
    return list(engine._planned)


def _parts(optimizer: Any, noise: Any, bound: Any, lr: Any) -> dict[str, Any]:
    return {
        "optimizer": optimizer,
        "noise_scheduler": noise,
        "grad_clip_scheduler": bound,
        "lr_scheduler": lr,
    }


def _check_delta(delta: float, units: int, by_users: bool) -> None:
    if delta >= 1 / units:
        unit = "user" if by_users else "record"
        warnings.warn(
            f"delta={delta:g} is not below 1/N for these {units} {unit}s. A mechanism that publishes one "
            f"{unit} whole meets such a delta. Use at most {0.1 / units:.1g}.",
            stacklevel=3,
        )

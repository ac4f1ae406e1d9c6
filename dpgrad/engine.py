"""Joins the model, the optimizer, the loader and the accountant."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from dpgrad import checkpoint, compat
from dpgrad.accounting import IAccountant, create_accountant, get_noise_multiplier
from dpgrad.accounting.budget import Budget
from dpgrad.accounting.report import privacy_report
from dpgrad.checkpoint_files import Source
from dpgrad.errors import require_choice, require_count, require_number
from dpgrad.grad_sample import GradSampleModule, ModuleValidator
from dpgrad.grad_sample.tickets import Tickets
from dpgrad.ledger import Ledger, Setup
from dpgrad.optimizer import DPOptimizer, plain_optimizer
from dpgrad.randomness import KEY_BYTES, Randomness
from dpgrad.sampling import Sampler
from dpgrad.sampling.loader import Microbatches, PrivateLoader, sampler_for

_DENSE_MODES = ("hooks", "functorch", "ew")
_CRITERION_MODES = ("ghost", "ghost_fsdp")


class PrivacyEngine:
    """Makes a training run private, and accounts for what it spends."""

    def __init__(self, *, accountant: str = "pld", secure_mode: bool = False) -> None:
        require_choice("secure_mode", secure_mode, (True, False))
        self.secure_mode = secure_mode
        self._ledger = Ledger(create_accountant(accountant))
        self._mechanism = accountant

    @property
    def accountant(self) -> IAccountant:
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
        max_physical_batch_size: int | None = None,
        pad_batches: bool = False,
        defer_reduction: bool = False,
        **adaptive: float,
    ) -> tuple[Any, ...]:
        """Return the model, the optimizer and the loader to train with, in the usual loop.

        `data_loader` covers the whole data set on every rank, and its batch size is the expected size of
        a logical batch over all ranks. Apply DDP, `fully_shard` or tensor parallelism first.
        """
        require_choice("grad_sample_mode", grad_sample_mode, (None, *_DENSE_MODES, *_CRITERION_MODES))
        extra = (
            [compat.ghost_criterion(criterion, loss_reduction)]
            if grad_sample_mode in _CRITERION_MODES
            else []
        )
        planned = _planned(data_loader, poisson_sampling)
        Microbatches(planned, 0, 1, max_physical_batch_size, pad=pad_batches)
        if not poisson_sampling:
            warnings.warn(
                "With poisson_sampling=False no amplification by sampling is claimed: every step is "
                "accounted as if it held every record, so epsilon is far larger.",
                stacklevel=2,
            )
        model = GradSampleModule(
            module,
            batch_first,
            loss_reduction,
            grad_sample_mode="hooks" if grad_sample_mode in _DENSE_MODES else "ghost",
        )
        try:
            private = DPOptimizer(
                optimizer,
                noise_multiplier=noise_multiplier,
                max_grad_norm=max_grad_norm,
                expected_batch_size=planned.batch_size,
                loss_reduction=loss_reduction,
                generator=noise_generator,
                secure_mode=self.secure_mode,
                clipping=clipping,
                strategy=strategy,
                defer_reduction=defer_reduction,
                _ledger=self._ledger,
                **adaptive,
            )
        except Exception:
            model.to_standard_module()
            raise
        for ghost_criterion in extra:
            ghost_criterion.watch(model)
        tracker, topology = model._tracker, model._tracker.topology
        sampler = sampler_for(data_loader, private._randomness, poisson=poisson_sampling)
        microbatches = Microbatches(
            sampler, topology.rank, topology.size, max_physical_batch_size, pad=pad_batches
        )
        tracker.tickets = Tickets()
        tracker.largest_batch = max_physical_batch_size
        self._account_for(private, sampler)
        loader = PrivateLoader(data_loader, microbatches, tracker.tickets)
        return model if wrap_model else compat.hooks_of(model), private, *extra, loader

    def make_private_with_epsilon(
        self,
        *,
        data_loader: DataLoader[Any],
        target_epsilon: float,
        target_delta: float,
        epochs: float | None = None,
        steps: int | None = None,
        poisson_sampling: bool = True,
        **options: Any,
    ) -> tuple[Any, ...]:
        """`make_private`, with the noise that spends `target_epsilon` in so many `epochs` or `steps`.

        The target covers what this engine has spent already. It is enforced: the step that would go past
        it raises `PrivacyError`. To resume, call this as the first run did, and then `load_checkpoint`.
        """
        if "noise_multiplier" in options:
            raise TypeError(
                "make_private_with_epsilon chooses noise_multiplier. Drop it, or use make_private."
            )
        planned = _planned(data_loader, poisson_sampling)
        if (steps is None) == (epochs is None):
            raise ValueError("Give exactly one of steps and epochs.")
        if steps is None:
            steps = math.ceil(require_number("epochs", epochs) * planned.steps_per_epoch - 1e-9) or 1
        noise_multiplier = get_noise_multiplier(
            target_epsilon=target_epsilon,
            target_delta=target_delta,
            sample_rate=planned.rate,
            steps=require_count("steps", steps),
            accountant=self._mechanism,
            history=list(self.accountant.history),
        )
        budget = Budget(float(target_epsilon), float(target_delta))
        _check_delta(budget.delta, len(planned.population))
        made = self.make_private(
            data_loader=data_loader,
            noise_multiplier=noise_multiplier,
            poisson_sampling=poisson_sampling,
            **options,
        )
        self._ledger.budget = budget
        return made

    def get_epsilon(self, delta: float) -> float:
        """An upper bound on the epsilon spent so far."""
        epsilon = self.accountant.get_epsilon(delta)
        if self._ledger.setup is not None:
            _check_delta(delta, self._ledger.setup.dataset_size)
        return epsilon

    def report(self, delta: float | None = None, *, unit: str = "record") -> dict[str, Any]:
        """The guarantee, how it came about and what it leaves out, as a dict that JSON can hold.

        `delta` defaults to the budget's. `unit` says what one item of the data set stands for.
        """
        setup, budget = self._ledger.setup, self._ledger.budget
        if setup is None:
            raise ValueError("There is no run to report on yet. Call make_private first.")
        if delta is None:
            if budget is None:
                raise ValueError("This engine has no budget to take delta from. Pass delta.")
            delta = budget.delta
        report = privacy_report(self.accountant, delta, unit=unit, budget=budget, **vars(setup))
        _check_delta(delta, setup.dataset_size)
        return report

    def save_checkpoint(
        self,
        *,
        path: Source,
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

        For a sharded model every rank calls it, and `path` becomes a folder. `checkpoint_dict` holds
        entries of your own, which `load_checkpoint` returns.
        """
        checkpoint.save(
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
        path: Source,
        module: nn.Module,
        optimizer: Optimizer | None = None,
        noise_scheduler: Any = None,
        grad_clip_scheduler: Any = None,
        lr_scheduler: Any = None,
        module_load_dict_kwargs: dict[str, Any] | None = None,
        torch_load_kwargs: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Load a checkpoint of dpgrad or Opacus, in any layout and on every rank, and return its entries.

        Its steps join those that this engine knows. One that cannot be used raises, and changes nothing.
        """
        return checkpoint.load(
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
        """Raise for what `make_private` would refuse on sight. More is checked on the first batch."""
        ModuleValidator.validate(module, strict=True)
        if optimizer is not None:
            plain_optimizer(optimizer)
        if data_loader is not None:
            _planned(data_loader, True)

    def is_compatible(
        self,
        *,
        module: nn.Module,
        optimizer: Optimizer | None = None,
        data_loader: DataLoader[Any] | None = None,
    ) -> bool:
        """Whether `validate` passes."""
        try:
            self.validate(module=module, optimizer=optimizer, data_loader=data_loader)
        except ValueError:
            return False
        return True

    @classmethod
    def get_compatible_module(cls, module: nn.Module) -> nn.Module:
        """The model with the layers that cannot be private replaced, as `ModuleValidator.fix` does."""
        return ModuleValidator.fix_and_validate(module)

    def _account_for(self, optimizer: DPOptimizer, sampler: Sampler) -> None:
        ledger = self._ledger
        optimizer._sampler, sampler.start, sampler.next_number = (
            sampler,
            optimizer._position,
            ledger.next_draw,
        )
        setup = Setup(
            "poisson" if sampler.order == "poisson" else "fixed",
            len(sampler.population),
            optimizer.max_grad_norm,
            optimizer._sum.style,
            bool(self.secure_mode),
        )
        ledger.setup = setup.after(ledger.setup) if self.accountant.history else setup


def _parts(optimizer: Any, noise: Any, bound: Any, lr: Any) -> dict[str, Any]:
    return {
        "optimizer": optimizer,
        "noise_scheduler": noise,
        "grad_clip_scheduler": bound,
        "lr_scheduler": lr,
    }


def _check_delta(delta: float, records: int) -> None:
    if delta >= 1 / records:
        warnings.warn(
            f"delta={delta:g} is not below 1/N for these {records} records. A mechanism that publishes one "
            f"record whole meets such a delta. Use at most {0.1 / records:.1g}.",
            stacklevel=3,
        )


def _planned(loader: DataLoader[Any], poisson: bool) -> Sampler:
    """A sampler that is only asked for its sizes and its rate."""
    require_choice("poisson_sampling", poisson, (True, False))
    return sampler_for(loader, Randomness(bytes(KEY_BYTES), secure=False), poisson=poisson)

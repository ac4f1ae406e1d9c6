"""Joins the model, the optimizer, the loader and the accountant."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from dpgrad import compat
from dpgrad.accounting import create_accountant, get_noise_multiplier
from dpgrad.errors import require_choice, require_count, require_number
from dpgrad.grad_sample import GradSampleModule
from dpgrad.grad_sample.tickets import Draw, Tickets
from dpgrad.optimizer import DPOptimizer
from dpgrad.randomness import KEY_BYTES, Randomness
from dpgrad.sampling.loader import Microbatches, PrivateLoader, sampler_for

_DENSE_MODES = ("hooks", "functorch", "ew")
_CRITERION_MODES = ("ghost", "ghost_fsdp")


class PrivacyEngine:
    """Makes a training run private, and accounts for what it spends."""

    def __init__(self, *, accountant: str = "pld", secure_mode: bool = False) -> None:
        self.accountant = create_accountant(accountant)
        self.secure_mode = secure_mode
        self._mechanism = accountant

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
                **adaptive,
            )
        except Exception:
            model.to_standard_module()
            raise
        tracker, topology = model._tracker, model._tracker.topology
        sampler = sampler_for(data_loader, private._randomness, poisson=poisson_sampling)
        microbatches = Microbatches(
            sampler, topology.rank, topology.size, max_physical_batch_size, pad=pad_batches
        )
        tracker.tickets = Tickets()
        tracker.largest_batch = max_physical_batch_size
        private._spend = self._spend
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
        """`make_private`, with the noise that spends `target_epsilon` in so many `epochs` or `steps`."""
        planned = _planned(data_loader, poisson_sampling)
        if (steps is None) == (epochs is None):
            raise ValueError("Give exactly one of steps and epochs.")
        if steps is None:
            steps = math.ceil(require_number("epochs", epochs) * planned.steps_per_epoch)
        noise_multiplier = get_noise_multiplier(
            target_epsilon=target_epsilon,
            target_delta=target_delta,
            sample_rate=planned.rate,
            steps=require_count("steps", steps),
            accountant=self._mechanism,
        )
        return self.make_private(
            data_loader=data_loader,
            noise_multiplier=noise_multiplier,
            poisson_sampling=poisson_sampling,
            **options,
        )

    def get_epsilon(self, delta: float) -> float:
        return self.accountant.get_epsilon(delta)

    def _spend(self, noise_multiplier: float, draw: Draw | None) -> None:
        assert draw is not None
        self.accountant.step(noise_multiplier=noise_multiplier, sample_rate=draw.rate)


def _planned(loader: DataLoader[Any], poisson: bool) -> Any:
    """A sampler that is only asked for its sizes and its rate."""
    return sampler_for(loader, Randomness(bytes(KEY_BYTES), secure=False), poisson=poisson)

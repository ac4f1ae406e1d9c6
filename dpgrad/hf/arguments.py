"""The privacy settings of a `PrivateTrainer`."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import torch

from dpgrad.accounting.history import UNSET_DELTA
from dpgrad.errors import require_choice, require_count, require_number
from dpgrad.mechanism.clipping import AdaptiveBound, Clipping
from dpgrad.training.correlation import require_target
from dpgrad.training.loader import Cut
from dpgrad.training.strategy import require_strategy

if TYPE_CHECKING:
    Bound = float | Sequence[float]
else:
    Bound = float  # `HfArgumentParser` takes one type for each option.

_ADAPTIVE = [field.name for field in fields(AdaptiveBound)]
# What the trainer reads itself. Every other field goes to `make_private`.
_TRAINERS = {"noise_multiplier", "target_epsilon", "target_delta", "noise_bands", "evaluations", "unit"}
_TRAINERS |= {"accountant", "secure_mode", "user_ids", "disjoint_data", "private_eval", "noise_window"}


@dataclass(frozen=True, kw_only=True)
class PrivacyArguments:
    """The privacy settings of a private trainer. It is a dataclass, so `HfArgumentParser` can fill it.

    Args:
        noise_multiplier: As for `make_private`. Give this or `target_epsilon`.
        target_epsilon: The budget of the whole run, earlier steps included. The noise is calibrated to it,
            and it is enforced.
        target_delta: The delta of the budget, of the epsilon that is shown, and of the report. Unless you
            give it, it is at most a tenth of one over the number of records, or users.
        max_grad_norm: The bound on each record's gradient, as for `make_private`. The option of this name in
            `TrainingArguments` clips the noised one.
        unit: As for `PrivacyEngine.report`. See docs/trainer.md#what-the-unit-is.
        accountant: As for `PrivacyEngine`.
        secure_mode: As for `PrivacyEngine`.
        clipping: As for `make_private`.
        strategy: As for `make_private`.
        user_ids: The name of the column that says whose each record is. The batch size, the epochs and the
            samples in the logs then count users. In training, the column is kept from the collator, unless
            the model takes it.
        max_records_per_user: As for `make_private`.
        max_held_bytes: As for `make_private`.
        disjoint_data: The starting model was tuned privately, but on other people's data. Otherwise the
            trainer adds to that model's history. See
            docs/accounting.md#training-on-from-a-tuned-model.
        noise_bands: As for `make_private_with_epsilon`. It needs `target_epsilon`.
        noise_window: As for `make_private_with_epsilon`. It needs `target_epsilon`.
        private_eval: The evaluation records are private too. `evaluate` then gives only their loss, with
            noise, and epsilon covers that. See docs/metrics.md#evaluation.
        evaluations: As for `make_private_with_epsilon`, for your own calls of `privacy_engine.evaluate`.
        max_physical_batch_size: As for `make_private`. By default, `per_device_train_batch_size`.
        pad_batches: As for `make_private`.
        defer_reduction: As for `make_private`.
        poisson_sampling: As for `make_private`.
        noise_generator: As for `make_private`.
        loss_reduction: As for `make_private`, if you override `compute_loss`.
        batch_first: As for `make_private`.
        target_unclipped_quantile: As for `make_private`, with `clipping="adaptive"`.
        clipbound_learning_rate: As for `make_private`, with `clipping="adaptive"`.
        min_clipbound: As for `make_private`, with `clipping="adaptive"`.
        max_clipbound: As for `make_private`, with `clipping="adaptive"`.
        unclipped_num_std: As for `make_private`, with `clipping="adaptive"`.
    """

    noise_multiplier: float | None = None
    target_epsilon: float | None = None
    target_delta: float = UNSET_DELTA
    max_grad_norm: Bound = 1.0
    unit: str = "record"
    accountant: str = "pld"
    secure_mode: bool = False
    clipping: str = "flat"
    strategy: str = "auto"
    user_ids: str | None = None
    max_records_per_user: int | None = None
    max_held_bytes: float | None = None
    disjoint_data: bool = False
    noise_bands: int | str = 1
    noise_window: int = 1
    private_eval: bool = False
    evaluations: int = 0
    max_physical_batch_size: int | None = None
    pad_batches: bool = False
    defer_reduction: bool = False
    poisson_sampling: bool = True
    noise_generator: torch.Generator | None = None
    loss_reduction: str = "mean"
    batch_first: bool = True
    target_unclipped_quantile: float | None = None
    clipbound_learning_rate: float | None = None
    min_clipbound: float | None = None
    max_clipbound: float | None = None
    unclipped_num_std: float | None = None

    def __post_init__(self) -> None:
        if (self.noise_multiplier is None) == (self.target_epsilon is None):
            raise ValueError("Give exactly one of noise_multiplier and target_epsilon.")
        if self.target_epsilon is None:
            require_number("noise_multiplier", self.noise_multiplier, zero=True)
        else:
            require_number("target_epsilon", self.target_epsilon)
        if require_number("target_delta", self.target_delta) >= 1:
            raise ValueError(f"target_delta must be below 1, but is {self.target_delta!r}.")
        adaptive = {name: value for name, value in engine_options(self).items() if name in _ADAPTIVE}
        bounds = self.max_grad_norm if isinstance(self.max_grad_norm, Sequence) else ()
        Clipping.named(self.clipping, **adaptive).with_bound(self.max_grad_norm, list(range(len(bounds))))
        for field in fields(self):
            if field.type is bool:
                require_choice(field.name, getattr(self, field.name), (True, False))
        require_choice("loss_reduction", self.loss_reduction, ("mean", "sum"))
        require_count("evaluations", self.evaluations, least=0)
        Cut(limit=self.max_physical_batch_size)
        require_target(self.noise_bands, self.noise_window, self.target_epsilon)
        require_strategy(self.strategy, self.max_held_bytes)
        if not isinstance(self.user_ids, str | None):
            raise TypeError(
                f"user_ids must be the name of a column, but is a {type(self.user_ids).__name__}."
            )
        if (self.user_ids is None) != (self.max_records_per_user is None):
            raise ValueError("Give both of user_ids and max_records_per_user, or neither.")
        if self.max_records_per_user is not None:
            require_count("max_records_per_user", self.max_records_per_user)
        if not isinstance(self.unit, str) or not self.unit.strip():
            raise ValueError(f"unit must say what one record is, such as 'patient', but is {self.unit!r}.")


def engine_options(privacy: PrivacyArguments) -> dict[str, Any]:
    """The arguments of `make_private` that go to it as they are."""
    given = {field.name: getattr(privacy, field.name) for field in fields(PrivacyArguments)}
    return {name: value for name, value in given.items() if name not in _TRAINERS and value is not None}

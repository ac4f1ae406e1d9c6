"""The privacy settings of a `PrivateTrainer`."""

from dataclasses import dataclass

from dpgrad.accounting.history import UNSET_DELTA
from dpgrad.errors import require_choice, require_count, require_number
from dpgrad.training.banding import require_target_for_bands
from dpgrad.training.strategy import require_strategy


@dataclass(frozen=True, kw_only=True)
class PrivacyArguments:
    """The privacy settings of a private trainer. It is a dataclass, so `HfArgumentParser` can fill it.

    Args:
        noise_multiplier: As for `make_private`. Give this or `target_epsilon`.
        target_epsilon: The budget of the whole run, earlier steps included. The noise is calibrated to it,
            and it is enforced.
        target_delta: The delta of the budget, of the epsilon that is shown, and of the report. Unless you
            give it, it is at most a tenth of one over the number of records, or users.
        max_grad_norm: The bound on each record's gradient. The option of this name in `TrainingArguments`
            clips the noised one.
        unit: As for `PrivacyEngine.report`.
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
        private_eval: The evaluation records are private too. `evaluate` then gives only their loss, with
            noise, and epsilon covers that. See docs/metrics.md#evaluation.
    """

    noise_multiplier: float | None = None
    target_epsilon: float | None = None
    target_delta: float = UNSET_DELTA
    max_grad_norm: float = 1.0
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
    private_eval: bool = False

    def __post_init__(self) -> None:
        if (self.noise_multiplier is None) == (self.target_epsilon is None):
            raise ValueError("Give exactly one of noise_multiplier and target_epsilon.")
        if self.target_epsilon is None:
            require_number("noise_multiplier", self.noise_multiplier, zero=True)
        else:
            require_number("target_epsilon", self.target_epsilon)
        if require_number("target_delta", self.target_delta) >= 1:
            raise ValueError(f"target_delta must be below 1, but is {self.target_delta!r}.")
        require_number("max_grad_norm", self.max_grad_norm)
        require_choice("secure_mode", self.secure_mode, (True, False))
        require_choice("disjoint_data", self.disjoint_data, (True, False))
        require_choice("private_eval", self.private_eval, (True, False))
        require_target_for_bands(self.noise_bands, self.target_epsilon)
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

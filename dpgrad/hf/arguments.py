"""The privacy settings of a `PrivateTrainer`."""

from dataclasses import dataclass

from dpgrad.errors import require_choice, require_count, require_number
from dpgrad.training.banding import require_target_for_bands
from dpgrad.training.strategy import require_strategy


@dataclass(frozen=True, kw_only=True)
class PrivacyArguments:
    """Give `noise_multiplier`, or a `target_epsilon` to be spent over the whole run.

    Epsilon is reported at `target_delta`. `max_grad_norm` bounds each record's gradient; the option of
    that name in `TrainingArguments` clips the noised one. `unit` tells the report what one record is.
    `user_ids` names the column that says whose each record is. `disjoint_data` says that the starting
    model's privacy.json is about other people. The rest are passed to `PrivacyEngine` and `make_private`.
    """

    noise_multiplier: float | None = None
    target_epsilon: float | None = None
    target_delta: float = 1e-5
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

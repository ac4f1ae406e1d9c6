"""The least noise that keeps a planned run within its budget."""

import math

from dpgrad.accounting.accountants import create_accountant
from dpgrad.errors import require_count, require_number


def get_noise_multiplier(
    *,
    target_epsilon: float,
    target_delta: float,
    sample_rate: float,
    epochs: float | None = None,
    steps: int | None = None,
    accountant: str = "pld",
) -> float:
    """A noise multiplier that spends between 99.5% and 100% of `target_epsilon`."""
    require_number("target_epsilon", target_epsilon)
    require_number("sample_rate", sample_rate, at_most=1)
    if (steps is None) == (epochs is None):
        raise ValueError("Give exactly one of steps and epochs.")
    if steps is None:
        steps = math.ceil(require_number("epochs", epochs) * math.ceil(round(1 / sample_rate, 9)))
    count, meter = require_count("steps", steps), create_accountant(accountant)
    low, high, sigma = 0.0, math.inf, 1.0
    while sigma < 1e6:
        meter.history = [(sigma, sample_rate, count)]
        spent = meter.get_epsilon(target_delta)
        low, high = (sigma, high) if spent > target_epsilon else (low, sigma)
        if 0.995 * target_epsilon <= spent <= target_epsilon or high - low < 1e-6:
            return high
        sigma = 2 * low if math.isinf(high) else (low + high) / 2
    raise ValueError(f"No noise multiplier reaches epsilon {target_epsilon:g}. Raise target_epsilon.")

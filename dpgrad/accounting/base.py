"""The interface of an accountant. All but `get_epsilon` is derived from it and from the history."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpgrad.accounting.history import HistoryEntry, append, checked, checked_run, is_search
from dpgrad.errors import require_count, require_number

Floats = NDArray[np.float64]

STATE_VERSION = 1
# What is known of a history's correlated noise. Each is the most that any step had, and 1 without.
CYCLES = ("noise_bands", "noise_window", "noise_bins")


class IAccountant(ABC):
    """The base of every accountant. A subclass needs to define only `get_epsilon`, from `history`.

    See docs/accounting.md#your-own-accountant.

    Attributes:
        history: Each `(noise_multiplier, sample_rate, steps)`, in the order in which they were spent.
            `len(accountant)` is the total of the steps. `search` adds `(0, trials, 1)`.
        noise_bands: Above 1, a step may stand for a cycle of so many updates with banded noise.
        noise_window: Above 1, a step may stand for an epoch with such a window.
        noise_bins: The updates in that epoch.
    """

    noise_bands = noise_window = noise_bins = 1

    def __init__(self) -> None:
        self.history: list[HistoryEntry] = []

    @classmethod
    def mechanism(cls) -> str:
        """The name of this way of accounting."""
        return cls.__name__

    def step(self, *, noise_multiplier: float, sample_rate: float) -> None:
        """Record one step of the Gaussian mechanism on a Poisson sample.

        Args:
            noise_multiplier: The noise's standard deviation over the clipping bound.
            sample_rate: The chance of each record to be in the step.
        """
        append(self.history, checked_run(noise_multiplier, sample_rate, 1))

    def __len__(self) -> int:
        """The number of steps recorded."""
        return sum(run[2] for run in self.history if not is_search(run))

    @abstractmethod
    def get_epsilon(self, delta: float) -> float:
        """An upper bound on the epsilon that the history has spent.

        Args:
            delta: The delta at which it holds.
        """

    def get_delta(self, epsilon: float) -> float:
        """An upper bound on the delta that the history has spent.

        Args:
            epsilon: The epsilon at which it holds.
        """
        epsilon = require_number("epsilon", epsilon, zero=True)
        if not self.history:
            return 0.0
        low, high = math.log(1e-100), 0.0
        while high - low > 1e-6:
            middle = (low + high) / 2
            low, high = (low, middle) if self.get_epsilon(math.exp(middle)) <= epsilon else (middle, high)
        return math.exp(high)

    def get_tradeoff_curve(self, false_positive_rates: ArrayLike) -> Floats:
        """False-negative rates below which no membership attack can get.

        They are the envelope of the lines that each (epsilon, delta) implies (Kairouz et al. 2015).

        Args:
            false_positive_rates: The attack's, each from 0 to 1. The result has their shape.
        """
        rates = np.asarray(false_positive_rates, dtype=np.float64)
        if not np.all((rates >= 0) & (rates <= 1)):
            raise ValueError(f"false_positive_rates must lie in [0, 1], but are {false_positive_rates!r}.")
        if not self.history:
            return 1 - rates
        misses = np.zeros_like(rates)
        for epsilon, delta in zip(*self._profile(), strict=True):
            if epsilon < 700:
                odds = math.exp(epsilon)
                misses = np.maximum(misses, np.maximum(1 - delta - odds * rates, (1 - delta - rates) / odds))
        return misses

    def _profile(self) -> tuple[Floats, Floats]:
        """Epsilons, and for each a delta with which it holds."""
        deltas = np.concatenate([np.geomspace(1e-12, 0.02, 80), np.linspace(0.03, 0.99, 49)])
        return np.array([max(self.get_epsilon(delta), 0) for delta in deltas.tolist()]), deltas

    def compose(self, other: "IAccountant | Mapping[str, Any]") -> None:
        """Add what another run on the same records has spent. Bad input changes nothing.

        Args:
            other: Its accountant, or that one's `state_dict()`.
        """
        added = checked(other.history) if isinstance(other, IAccountant) else _stored_history(other)
        cycles = cycles_of(other) if isinstance(other, IAccountant) else stored_cycles(other)
        self.history = checked([*self.history, *added])
        vars(self).update(cycles_of(self, cycles))

    def state_dict(self, destination: MutableMapping[str, Any] | None = None) -> dict[str, Any]:
        """The history as plain values, which suit JSON and `torch.load(weights_only=True)`.

        Args:
            destination: A dict that gets these entries too.
        """
        state = {
            "format_version": STATE_VERSION,
            "mechanism": self.mechanism(),
            "history": [list(run) for run in checked(self.history)],
            **{name: most for name, most in cycles_of(self).items() if most > 1},
        }
        if destination is not None:
            destination.update(state)
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replace the history. Bad input changes nothing.

        Args:
            state_dict: That of any accountant of dpgrad or Opacus.
        """
        self.history, cycles = _stored_history(state_dict), stored_cycles(state_dict)
        vars(self).update(cycles)

    def get_optimizer_hook_fn(self, sample_rate: float) -> Callable[[Any], None]:
        """A hook for `attach_step_hook` that records each step, for an optimizer without an engine.

        Args:
            sample_rate: The rate at which your own loader draws Poisson samples. Nothing checks it.
        """
        rate = require_number("sample_rate", sample_rate, at_most=1)

        def record(optimizer: Any) -> None:
            batches = getattr(optimizer, "accumulated_iterations", 1)
            if batches > 1:
                raise ValueError(
                    f"This step sums {batches} batches. A record could be in several of them, which no "
                    "sample rate describes. Draw one larger batch for each step."
                )
            self.step(noise_multiplier=optimizer.noise_multiplier, sample_rate=rate)

        return record


def supposing(accountant: IAccountant, history: list[HistoryEntry]) -> IAccountant:
    """A copy of `accountant` that has spent `history` instead."""
    twin = copy.copy(accountant)
    twin.history = checked(history)
    return twin


def cycles_of(*holders: object) -> dict[str, int]:
    """The most of each of `CYCLES` that any of them has, as an attribute or a key."""
    tables = [
        holder if isinstance(holder, Mapping) else {name: getattr(holder, name, 1) for name in CYCLES}
        for holder in holders
    ]
    return {name: max(table.get(name, 1) for table in tables) for name in CYCLES}


def stored_cycles(state: Mapping[str, Any]) -> dict[str, int]:
    return {name: require_count(name, state.get(name, 1)) for name in CYCLES}


def _stored_history(state: object) -> list[HistoryEntry]:
    if not isinstance(state, Mapping) or "history" not in state or "mechanism" not in state:
        raise ValueError(
            "This is not an accountant's state, which has the keys 'history' and 'mechanism'. "
            "Pass what `accountant.state_dict()` returned."
        )
    version = state.get("format_version", STATE_VERSION)  # Opacus stores none.
    if type(version) is not int or version != STATE_VERSION:
        raise ValueError(
            f"The accountant's state has format version {version!r}, and this dpgrad reads version "
            f"{STATE_VERSION}. Load it with the dpgrad that wrote it, or a newer one."
        )
    return checked(state["history"])

"""The history of steps, and the accountants that turn it into an epsilon."""

import math
from abc import ABC, abstractmethod

from dpgrad.accounting import pld, rdp
from dpgrad.errors import require_choice, require_number


class IAccountant(ABC):
    """`history` lists `(noise_multiplier, sample_rate, steps)` in the order in which they were spent."""

    def __init__(self) -> None:
        self.history: list[tuple[float, float, int]] = []

    def step(self, *, noise_multiplier: float, sample_rate: float) -> None:
        setting = (
            require_number("noise_multiplier", noise_multiplier, zero=True),
            require_number("sample_rate", sample_rate, at_most=1),
        )
        steps = self.history.pop()[2] if self.history and self.history[-1][:2] == setting else 0
        self.history.append((*setting, steps + 1))

    def __len__(self) -> int:
        return sum(steps for _, _, steps in self.history)

    @abstractmethod
    def get_epsilon(self, delta: float) -> float:
        """An upper bound on the epsilon that the history has spent at `delta`."""


class RDPAccountant(IAccountant):
    def get_epsilon(self, delta: float) -> float:
        require_number("delta", delta, at_most=1)
        if any(sigma == 0 for sigma, _, _ in self.history):
            return math.inf
        return rdp.epsilon(self.history, delta) if self.history else 0.0


class PLDAccountant(RDPAccountant):
    def get_epsilon(self, delta: float) -> float:
        ceiling = super().get_epsilon(delta)
        return min(pld.epsilon(self.history, delta, ceiling), ceiling) if 0 < ceiling < 500 else ceiling


def create_accountant(mechanism: str) -> IAccountant:
    require_choice("accountant", mechanism, ("pld", "prv", "rdp"))
    return RDPAccountant() if mechanism == "rdp" else PLDAccountant()

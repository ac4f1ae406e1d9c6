"""The built-in accountants."""

from collections.abc import Iterable

import numpy as np

from dpgrad.accounting import pld, rdp
from dpgrad.accounting.base import Floats, IAccountant
from dpgrad.accounting.history import HistoryEntry, checked, grouped, require_delta, searches_in
from dpgrad.errors import PrivacyError, require_count, require_number

_LARGEST_GROUP = 1_000_000


def group_epsilon(history: list[HistoryEntry], delta: float, size: int, noise_bands: int = 1) -> float:
    """What a history gives to someone who owns `size` of its units."""
    size = require_count("group_size", size)
    if noise_bands > 1:
        raise PrivacyError(
            "This run had banded noise, for which no group epsilon is known: one person's records could come "
            "in neighbouring steps. To protect people, train with user ids, or with noise_bands=1."
        )
    if searches_in(checked(history)):
        raise PrivacyError(
            "This run was the best of a search, for which no group epsilon is known. To protect people, "
            "train with user ids."
        )
    if size > _LARGEST_GROUP:
        raise ValueError(f"group_size must be at most {_LARGEST_GROUP:,}, but is {size:,}.")
    return pld.group_epsilon(grouped(checked(history)), require_delta("delta", delta), size)


class RDPAccountant(IAccountant):
    """An `IAccountant` by Rényi differential privacy: simple to audit, and looser than `PLDAccountant`."""

    DEFAULT_ALPHAS = list(rdp.ORDERS)

    @classmethod
    def mechanism(cls) -> str:
        return "rdp"

    def get_privacy_spent(
        self, *, delta: float, alphas: Iterable[float] | None = None
    ) -> tuple[float, float]:
        """Epsilon, and the order that gave it.

        Args:
            delta: The delta at which it holds.
            alphas: The orders to try, each above 1. By default, `DEFAULT_ALPHAS`.
        """
        delta = require_delta("delta", delta)
        given = self.DEFAULT_ALPHAS if alphas is None else alphas
        orders = tuple(require_number("Each of alphas", alpha, at_most=1e12) for alpha in given)
        if not orders or min(orders) <= 1:
            raise ValueError(f"alphas must be one or more orders above 1, but is {list(orders)}.")
        runs = grouped(checked(self.history))
        return rdp.epsilon(runs, delta, orders) if runs else (0.0, 0.0)

    def get_epsilon(
        self, delta: float, alphas: Iterable[float] | None = None, *, group_size: int = 1
    ) -> float:
        """An upper bound on the epsilon that the history has spent.

        Args:
            delta: The delta at which it holds.
            alphas: As for `get_privacy_spent`.
            group_size: Above 1, the result is `PLDAccountant`'s.
        """
        if require_count("group_size", group_size) > 1:
            return group_epsilon(self.history, delta, group_size, self.noise_bands)
        return self.get_privacy_spent(delta=delta, alphas=alphas)[0]

    def get_delta(self, epsilon: float) -> float:
        epsilon = require_number("epsilon", epsilon, zero=True)
        runs = grouped(checked(self.history))
        return float(rdp.deltas(runs, np.array([epsilon]))[0]) if runs else 0.0

    def _profile(self) -> tuple[Floats, Floats]:
        epsilons = np.concatenate([[0], np.geomspace(1e-4, 690, 2000)])
        return epsilons, rdp.deltas(grouped(checked(self.history)), epsilons)


class PLDAccountant(IAccountant):
    """The default `IAccountant`. It composes privacy loss distributions, and is never above `RDPAccountant`.

    See docs/numerics.md#why-the-pld-epsilon-is-an-upper-bound.

    Example:
        >>> import dpgrad
        >>> accountant = dpgrad.PLDAccountant()
        >>> for _ in range(1000):
        ...     accountant.step(noise_multiplier=2.0, sample_rate=0.01)
        >>> round(accountant.get_epsilon(delta=1e-5), 2)
        0.62
    """

    @classmethod
    def mechanism(cls) -> str:
        return "pld"

    def get_epsilon(
        self, delta: float, group_size: int = 1, *, eps_error: float = 0.01, delta_error: float | None = None
    ) -> float:
        """An upper bound on the epsilon that the history has spent.

        Args:
            delta: The delta at which it holds.
            group_size: It holds for adding or removing so many records, or users, at once.
            eps_error: Accepted for Opacus scripts. The resolution follows the history.
            delta_error: Accepted for Opacus scripts.
        """
        delta = require_delta("delta", delta)
        require_number("eps_error", eps_error)
        if delta_error is not None:
            require_number("delta_error", delta_error)
        if require_count("group_size", group_size) > 1:
            return group_epsilon(self.history, delta, group_size, self.noise_bands)
        runs = grouped(checked(self.history))
        if not runs:
            return 0.0
        return pld.epsilon(runs, delta, rdp.epsilon(runs, delta)[0])

    def get_delta(self, epsilon: float) -> float:
        epsilon = require_number("epsilon", epsilon, zero=True)
        runs = grouped(checked(self.history))
        return pld.delta(runs, epsilon, float(rdp.deltas(runs, np.array([epsilon]))[0])) if runs else 0.0

    def _profile(self) -> tuple[Floats, Floats]:
        runs = grouped(checked(self.history))
        epsilons = np.linspace(0, 1, 800) ** 2 * min(rdp.epsilon(runs, 1e-12)[0], 40)
        return epsilons, np.minimum(pld.profile(runs, epsilons), rdp.deltas(runs, epsilons))


PRVAccountant = PLDAccountant

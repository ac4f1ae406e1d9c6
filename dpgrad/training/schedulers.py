"""Schedules for the noise multiplier and the clipping bound. Call `step()` after an update or an epoch.

The accountant records the noise that each step really had. A schedule costs no privacy of its own as
long as it is fixed in advance, and so never looks at a loss or a norm.
"""

from collections.abc import Callable
from typing import Any

from dpgrad.errors import PrivacyError, require_count, require_number
from dpgrad.opacus_members import Guarded
from dpgrad.training.correlation import option_of
from dpgrad.training.optimizer import DPOptimizer

__all__ = [
    "ExponentialGradClip",
    "ExponentialNoise",
    "LambdaGradClip",
    "LambdaNoise",
    "StepGradClip",
    "StepNoise",
]


class _Schedule(Guarded):
    setting: str  # The optimizer's attribute that it sets.
    _saved: tuple[str, ...]

    def __init__(self, optimizer: DPOptimizer, last_epoch: int) -> None:
        if not hasattr(optimizer, self.setting):
            raise ValueError(
                f"{type(optimizer).__name__} has no {self.setting} to schedule. Pass the optimizer that "
                "make_private returned."
            )
        if option := option_of(*(getattr(optimizer, name, 1) for name in ("noise_bands", "noise_window"))):
            raise PrivacyError(
                f"With {option}, each step takes back some of the earlier noise, so {self.setting} "
                f"must stay the same. Drop {type(self).__name__}, or use {option}=1."
            )
        self.optimizer = optimizer
        self.last_epoch = require_count("last_epoch", last_epoch, least=-1)
        self._first = self._value
        self.step()

    @property
    def _value(self) -> float:
        return getattr(self.optimizer, self.setting)

    def _at(self, epoch: int) -> float:
        raise NotImplementedError

    def step(self) -> None:
        """Set the next value. Call it after each update or epoch. See docs/checkpoints.md#schedulers."""
        setattr(self.optimizer, self.setting, self._at(self.last_epoch + 1))
        self.last_epoch += 1

    def state_dict(self) -> dict[str, Any]:
        """Plain numbers only: a function is not saved, and is passed again when the schedule is rebuilt."""
        own = {name: getattr(self, name) for name in ("last_epoch", *self._saved)}
        return {**own, f"base_{self.setting}": self._first, self.setting: self._value}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a saved state, and set the optimizer to its value.

        Args:
            state_dict: That of the same kind of scheduler. Opacus's holds no value, so there it is derived.
        """
        names = ("last_epoch", *self._saved)
        if missing := [name for name in names if name not in state_dict]:
            raise ValueError(f"The state has no {missing[0]}, so it is not that of a {type(self).__name__}.")
        for name in names:
            setattr(self, name, state_dict[name])
        self._first = state_dict.get(f"base_{self.setting}", self._first)
        saved = state_dict.get(self.setting)
        setattr(self.optimizer, self.setting, self._undisturbed() if saved is None else saved)

    def _undisturbed(self) -> float:
        """The value at `last_epoch` if nothing but this schedule has changed it."""
        return self._at(self.last_epoch)


class _Step(_Schedule):
    _saved: tuple[str, ...] = ("step_size", "gamma")

    def __init__(self, optimizer: DPOptimizer, *, step_size: int, gamma: float, last_epoch: int = -1) -> None:
        self.step_size, self.gamma = require_count("step_size", step_size), require_number("gamma", gamma)
        super().__init__(optimizer, last_epoch)

    def _at(self, epoch: int) -> float:
        return self._value * (self.gamma if epoch and epoch % self.step_size == 0 else 1)

    def _undisturbed(self) -> float:
        return self._first * self.gamma ** (self.last_epoch // self.step_size)


class _Exponential(_Step):
    _saved = ("gamma",)

    def __init__(self, optimizer: DPOptimizer, *, gamma: float, last_epoch: int = -1) -> None:
        super().__init__(optimizer, step_size=1, gamma=gamma, last_epoch=last_epoch)


class _Lambda(_Schedule):
    _saved = ()

    def __init__(self, optimizer: DPOptimizer, function: Callable[[int], float], last_epoch: int) -> None:
        self._function = function
        super().__init__(optimizer, last_epoch)

    def _at(self, epoch: int) -> float:
        return self._first * self._function(epoch)


class ExponentialNoise(_Exponential):
    """Multiplies the noise multiplier by a factor at each `step()`.

    Args:
        optimizer: The one that `make_private` returned.
        gamma: The factor.
        last_epoch: The `step()` calls made before, less one.
    """

    setting = "noise_multiplier"


class StepNoise(_Step):
    """Multiplies the noise multiplier by a factor at every so many calls of `step()`.

    Args:
        optimizer: The one that `make_private` returned.
        step_size: How many.
        gamma: The factor.
        last_epoch: The `step()` calls made before, less one.
    """

    setting = "noise_multiplier"


class LambdaNoise(_Lambda):
    """Sets the noise multiplier to its first value times a function of the calls of `step()`.

    Args:
        optimizer: The one that `make_private` returned.
        noise_lambda: Gives the factor from their number. It must not look at a loss or a norm.
        last_epoch: The `step()` calls made before, less one.
    """

    setting = "noise_multiplier"

    def __init__(
        self, optimizer: DPOptimizer, *, noise_lambda: Callable[[int], float], last_epoch: int = -1
    ) -> None:
        super().__init__(optimizer, noise_lambda, last_epoch)


class ExponentialGradClip(_Exponential):
    """Multiplies `max_grad_norm` by a factor at each `step()`.

    Args:
        optimizer: The one that `make_private` returned.
        gamma: The factor.
        last_epoch: The `step()` calls made before, less one.
    """

    setting = "max_grad_norm"


class StepGradClip(_Step):
    """Multiplies `max_grad_norm` by a factor at every so many calls of `step()`.

    Args:
        optimizer: The one that `make_private` returned.
        step_size: How many.
        gamma: The factor.
        last_epoch: The `step()` calls made before, less one.
    """

    setting = "max_grad_norm"


class LambdaGradClip(_Lambda):
    """Sets `max_grad_norm` to its first value times a function of the calls of `step()`.

    Args:
        optimizer: The one that `make_private` returned.
        scheduler_function: Gives the factor from their number. It must not look at a loss or a norm.
        last_epoch: The `step()` calls made before, less one.
    """

    setting = "max_grad_norm"

    def __init__(
        self, optimizer: DPOptimizer, *, scheduler_function: Callable[[int], float], last_epoch: int = -1
    ) -> None:
        super().__init__(optimizer, scheduler_function, last_epoch)

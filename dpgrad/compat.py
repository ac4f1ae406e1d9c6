"""Thin adapters that let a script written for Opacus 1.6 run with new import lines."""

from collections.abc import Callable
from typing import Any

__all__: list[str] = []


def ghost_criterion(criterion: Callable[..., Any] | None, loss_reduction: str) -> Callable[..., Any]:
    """The criterion that `make_private` returns in Opacus's ghost modes."""
    raise NotImplementedError


def hooks_of(model: Any) -> Any:
    """What `make_private` returns first with `wrap_model=False`."""
    raise NotImplementedError

"""The criterion that `make_private` returns in Opacus's ghost modes."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dpgrad.checks.tracker import Tracker
from dpgrad.errors import PrivacyError, require_choice
from dpgrad.training.run import run_of


class GhostCriterion:
    """A criterion whose result is the mean, or the sum, of one term for each record.

    A record's term is the mean (or sum) of its own elements, leaving out ignored targets. Class weights
    scale the elements and stay out of the divisor, where they would couple the records.
    """

    def __init__(self, criterion: Callable[..., Tensor], tracker: Tracker) -> None:
        self.criterion, self.loss_reduction, self._tracker = criterion, tracker.loss_reduction, tracker

    def __call__(self, *args: Any, shape: Sequence[int] | None = None, **kwargs: Any) -> Tensor:
        """`shape` starts with `(records, tokens)`, for inputs that were flattened to one row a token."""
        losses = self._unreduced(*args, **kwargs)
        flattened = shape is not None and len(shape) > 1 and len(losses) == shape[0] * shape[1]
        if shape is not None and flattened:
            losses = losses.unflatten(0, tuple(shape[:2]))
        if self.loss_reduction == "sum":
            return losses.sum()
        target = kwargs.get("target", args[1] if len(args) > 1 else None)
        ignored = getattr(self.criterion, "ignore_index", kwargs.get("ignore_index", -100))
        counted = torch.ones_like(losses, dtype=torch.bool)
        if isinstance(target, Tensor) and not target.is_floating_point() and target.numel() == losses.numel():
            counted = target.reshape(losses.shape) != ignored
        self._require_rows(losses, stated=flattened)
        counts_B = counted[..., None].flatten(1).sum(1).clamp(min=1)
        return (losses[..., None].flatten(1).sum(1) / counts_B).sum() / max(len(losses), 1)

    def _unreduced(self, *args: Any, **kwargs: Any) -> Tensor:
        criterion: Any = self.criterion
        if hasattr(criterion, "reduction"):
            reduction, criterion.reduction = criterion.reduction, "none"
            try:
                losses = criterion(*args, **kwargs)
            finally:
                criterion.reduction = reduction
        elif "reduction" in inspect.signature(criterion).parameters:
            losses = criterion(*args, **kwargs, reduction="none")
        else:
            losses = criterion(*args, **kwargs)
        if not isinstance(losses, Tensor) or losses.ndim == 0:
            raise PrivacyError(
                "The criterion did not return a loss for each record, so it may couple them. Give it a "
                '`reduction` attribute and honour "none", or have it return a tensor of shape [records].'
            )
        return losses

    def _require_rows(self, losses: Tensor, *, stated: bool) -> None:
        run = run_of(self._tracker)
        batch = None if run is None else run.forward_passes.open_batch
        if batch is None or not losses.requires_grad:
            return
        may_be_time_first = self._tracker.inputs.dim == 1 and math.prod(losses.shape[1:]) == batch.rows > 1
        if len(losses) != batch.rows or (may_be_time_first and not stated):
            raise PrivacyError(
                f"The criterion gave losses of shape {tuple(losses.shape)} for {batch.rows} records, and "
                "cannot tell which are whose. Flatten its inputs with the records first, and pass "
                "shape=(records, tokens)."
            )


def checked_criterion(criterion: Callable[..., Any] | None, loss_reduction: str) -> Callable[..., Any]:
    """What a `GhostCriterion` is to wrap."""
    require_choice("loss_reduction", loss_reduction, ("mean", "sum"))
    if isinstance(criterion, GhostCriterion):
        criterion = criterion.criterion
    if criterion is None:
        criterion = nn.CrossEntropyLoss(reduction=loss_reduction)
    if not callable(criterion):
        raise TypeError(f"criterion must be callable, but is a {type(criterion).__name__}.")
    if (own := getattr(criterion, "reduction", loss_reduction)) not in (loss_reduction, "none"):
        raise ValueError(
            f"The criterion has reduction={own!r}, but loss_reduction is {loss_reduction!r}. Pass the same "
            "to both."
        )
    return criterion

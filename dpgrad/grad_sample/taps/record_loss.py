"""torch's mean losses over classes, taken per record where the model itself calls them.

The module that calls one runs under a torch function mode, which sees the call. A transformers model is
spared the mode's cost for each operation: its labels are passed as a tensor subclass instead.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dpgrad import flow, torch_private, trees
from dpgrad.errors import PrivacyError
from dpgrad.flow import mean_losses
from dpgrad.grad_sample.taps.copies import name_of

# The other losses that transformers' models use weigh every element alike.
_EVEN_LOSSES = (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.binary_cross_entropy_with_logits)


class Averaging(NamedTuple):
    rows: int
    reduction: str
    in_trial: bool = True  # Then no shortcut is taken that holds only for this batch's values.
    records: Sequence[int] | None = None  # Each row's record, if some have several rows.
    made: list[tuple[Tensor, int]] | None = None  # Takes each loss averaged by record, and its version.

    @property
    def record_count(self) -> int:
        return self.rows if self.records is None else max(self.records) + 1

    def noted(self, loss: Tensor) -> Tensor:
        if self.made is not None:
            self.made.append((loss, torch_private.version(loss)))
        return loss


def outermost_models(module: nn.Module) -> list[nn.Module]:
    if any(
        f"{c.__module__}.{c.__name__}" == "transformers.modeling_utils.PreTrainedModel"
        for c in type(module).__mro__
    ):
        return [module]
    return [model for child in module.children() for model in outermost_models(child)]


def is_free_mean(func: Any, args: Any, kwargs: Any) -> dict[str, Any] | None:
    """The arguments, if this is a mean loss with a gradient that no labels of ours will see."""
    if func not in mean_losses.FUNCTIONS or (named := mean_losses.arguments_of(func, args, kwargs)) is None:
        return None
    return None if isinstance(named["target"], _Labels) or not named["input"].requires_grad else named


def fits(arguments: dict[str, Any], rows: int) -> bool:
    return rows > 0 and math.prod(mean_losses.targets_shape(arguments)) % rows == 0


def in_order(func: Any, arguments: dict[str, Any], arrangement: str | None, by: Averaging) -> Tensor:
    """A loss on one record's targets alone has no `arrangement`, and stays as it is."""
    if arrangement is None:
        return func(**arguments)
    if not fits(arguments, by.rows):
        raise PrivacyError(
            "The model's own loss averages over labels picked from the whole batch, which couples the "
            "records. Call it without labels, and compute the loss from its logits."
        )
    if by.records is None:
        return mean_losses.per_record(func, arguments, by.rows, arrangement, in_trial=by.in_trial)
    each = math.prod(mean_losses.targets_shape(arguments)) // by.rows
    spread = np.repeat if arrangement == mean_losses.RECORDS_FIRST else np.tile
    records = spread(np.asarray(by.records, np.int32), each)
    return by.noted(mean_losses.per_record(func, arguments, by.record_count, records, in_trial=by.in_trial))


class PerRecord(TorchFunctionMode):
    """`arrangements` are those of the calls in turn. The last one holds for all that follow."""

    def __init__(self, arrangements: Sequence[str | None], by: Averaging) -> None:
        super().__init__()
        self.arrangements, self.by, self.calls = arrangements, by, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (arguments := is_free_mean(func, args, kwargs or {})) is None:
            return func(*args, **(kwargs or {}))
        self.calls += 1
        return in_order(
            func, arguments, self.arrangements[min(self.calls, len(self.arrangements)) - 1], self.by
        )


def with_labels(forward: Callable[..., Any], args: Any, kwargs: dict[str, Any], by: Averaging) -> Any:
    """Call `forward`, so that its loss is the mean (or sum) over the records of each record's mean."""
    names = list(inspect.signature(forward).parameters) if len(args) > 1 else []

    def marked(name: str, value: Any) -> Any:
        is_label = "label" in name or name in ("start_positions", "end_positions")
        return _Labels.of(value, by) if is_label and isinstance(value, Tensor) else value

    args = [marked(names[place], value) if place < len(names) else value for place, value in enumerate(args)]
    output = forward(
        *args, **{name: marked(name, v) for name, v in kwargs.items() if name != "num_items_in_batch"}
    )
    return trees.mapped(_plain, output)


def _plain(leaf: Any) -> Any:
    return flow.aliased(leaf, Tensor) if isinstance(leaf, _Labels) else leaf


class _Labels(Tensor):
    by: Averaging  # Of no rows once the labels were picked by a mask.

    @staticmethod
    def of(tensor: Tensor, by: Averaging) -> Tensor:
        if type(tensor) is not Tensor:
            return tensor
        labels = flow.aliased(tensor, _Labels)
        labels.by = by
        return labels

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = trees.leaves((args, kwargs))
        labels = next(leaf for leaf in leaves if isinstance(leaf, _Labels))
        by = labels.by
        with torch_private.without_subclass_dispatch():
            dtype = labels.dtype
            masked = name_of(func) == "masked_select" or (
                name_of(func) == "__getitem__"
                and any(isinstance(leaf, Tensor) and leaf.dtype == torch.bool for leaf in leaves[1:])
            )
            args, kwargs = trees.mapped(_plain, (args, kwargs or {}))
        if func in mean_losses.FUNCTIONS and (arguments := mean_losses.arguments_of(func, args, kwargs)):
            mean = in_order(func, arguments, mean_losses.RECORDS_FIRST, by)
            return by.noted(mean * by.record_count) if by.reduction == "sum" else mean
        result = func(*args, **kwargs)
        if func in _EVEN_LOSSES:
            return (
                result * by.record_count
                if by.reduction == "sum" and kwargs.get("reduction") == "mean"
                else result
            )

        def passed_on(leaf: Any) -> Any:
            derived = isinstance(leaf, Tensor) and leaf.dtype == dtype and not leaf.requires_grad
            return _Labels.of(leaf, by._replace(rows=0) if masked else by) if derived else leaf

        return trees.mapped(passed_on, result)

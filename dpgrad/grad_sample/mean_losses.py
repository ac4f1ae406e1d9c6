"""torch's mean losses over classes, taken per record.

They divide by the number, or the weight, of the whole batch's targets. So one record would scale the others'
gradients. Here a record's term is the mean over its own targets, and class weights stay out of the divisor.

A module that calls one runs under a torch function mode, which sees the call. A transformers model is spared
the mode's cost for each operation: its labels are passed as a tensor subclass instead.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dpgrad import torch_private, trees
from dpgrad.errors import PrivacyError
from dpgrad.grad_sample import pools
from dpgrad.grad_sample.axes import name_of

_SIGNATURES = {function: inspect.signature(function) for function in (F.cross_entropy, F.nll_loss)}
FUNCTIONS = tuple(_SIGNATURES)

# Which record each target belongs to: the records follow each other, or take turns, or as an array says.
RECORDS_FIRST, TIME_FIRST = "records first", "time first"
Arrangement = str | NDArray[np.int32]
# The other losses that transformers' models use weigh every element alike.
_EVEN_LOSSES = (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.binary_cross_entropy_with_logits)


def arguments_of(function: Any, args: Any, kwargs: Any) -> dict[str, Any] | None:
    """The call's arguments by name, if it takes a mean."""
    named = dict(zip(_SIGNATURES[function].parameters, args, strict=False)) | kwargs
    size_average, reduce = named.pop("size_average", None), named.pop("reduce", None)
    if size_average is None and reduce is None:
        return named if named.get("reduction", "mean") == "mean" else None
    return named if size_average is not False and reduce is not False else None


def targets_shape(arguments: dict[str, Any]) -> tuple[int, ...]:
    shape = tuple(arguments["input"].shape)
    return shape[:1] + shape[2:] if len(shape) > 1 else ()


def per_record(
    function: Callable[..., Tensor],
    arguments: dict[str, Any],
    rows: int,
    arrangement: Arrangement,
    *,
    in_trial: bool = False,
    order: Sequence[int] | None = None,
) -> Tensor:
    """The mean over the records of each one's own mean. With the records' `order`, it is marked as a pool."""
    target, weight = arguments["target"], arguments.get("weight")
    soft = target.is_floating_point()
    if soft:
        counted = target.new_ones(targets_shape(arguments), dtype=torch.bool)
    else:
        counted = target != arguments.get("ignore_index", -100)
    counts_B = _by_record(counted.long(), rows, arrangement)
    # Where it costs nothing to ask, a loss that this would not change stays the same to the bit.
    free = (
        not (in_trial or order or torch.compiler.is_compiling()) and type(target) is Tensor and target.is_cpu
    )
    if free and counts_B.min() == counts_B.max() > 0 and (soft or weight is None or (weight == 1).all()):
        return function(**arguments)
    losses = function(**{**arguments, "reduction": "none"})
    sums_B = _by_record(losses.to(torch.promote_types(losses.dtype, torch.float32)), rows, arrangement)
    means_B = sums_B / counts_B.clamp(min=1)
    mean = means_B.mean().to(losses.dtype)
    if order and not torch.compiler.is_compiling():
        pools.mark_rows(mean, pools.Summands(means_B, [0], 1 / rows), order)
    return mean


def _by_record(values: Tensor, rows: int, arrangement: Arrangement) -> Tensor:
    if isinstance(arrangement, str):
        first = arrangement == RECORDS_FIRST
        return values.reshape(rows, -1).sum(1) if first else values.reshape(-1, rows).sum(0)
    records = torch.from_numpy(arrangement.astype(np.int64)).to(values.device)
    return values.new_zeros(rows).index_add(0, records, values.flatten())


class Averaging(NamedTuple):
    rows: int
    reduction: str
    in_trial: bool = True  # Then no shortcut is taken that holds only for this batch's values.
    records: Sequence[int] | None = None  # Each row's record, if some have several rows.
    made: list[tuple[Tensor, int]] | None = None  # Takes each loss averaged by record, and its version.
    order: Sequence[int] | None = None  # Each row's record, if the pools are to be marked.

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


def has_labels(args: Any) -> bool:
    return any(isinstance(value, _Labels) for value in args)


def is_free_mean(func: Any, args: Any, kwargs: Any) -> dict[str, Any] | None:
    """The arguments, if this is a mean loss with a gradient that no labels of ours will see."""
    if func not in FUNCTIONS or (named := arguments_of(func, args, kwargs)) is None:
        return None
    return None if isinstance(named["target"], _Labels) or not named["input"].requires_grad else named


def fits(arguments: dict[str, Any], rows: int) -> bool:
    return rows > 0 and math.prod(targets_shape(arguments)) % rows == 0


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
        return per_record(func, arguments, by.rows, arrangement, in_trial=by.in_trial, order=by.order)
    each = math.prod(targets_shape(arguments)) // by.rows
    spread = np.repeat if arrangement == RECORDS_FIRST else np.tile
    records = spread(np.asarray(by.records, np.int32), each)
    order = by.order and range(by.record_count)
    return by.noted(per_record(func, arguments, by.record_count, records, in_trial=by.in_trial, order=order))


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
    return leaf.as_subclass(Tensor) if isinstance(leaf, _Labels) else leaf


class _Labels(Tensor):
    by: Averaging  # Of no rows once the labels were picked by a mask.

    @staticmethod
    def of(tensor: Tensor, by: Averaging) -> Tensor:
        if type(tensor) is not Tensor:
            return tensor
        labels = tensor.as_subclass(_Labels)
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
        if func in FUNCTIONS and (arguments := arguments_of(func, args, kwargs)):
            mean = in_order(func, arguments, RECORDS_FIRST, by)
            return by.noted(mean * by.record_count) if by.reduction == "sum" else mean
        result = func(*args, **kwargs)
        if func in _EVEN_LOSSES:
            if by.order and by.rows:
                pools.mark_rows(result, pools.summands_of(func, args, kwargs, result), by.order)
            return (
                result * by.record_count
                if by.reduction == "sum" and kwargs.get("reduction") == "mean"
                else result
            )

        def passed_on(leaf: Any) -> Any:
            derived = isinstance(leaf, Tensor) and leaf.dtype == dtype and not leaf.requires_grad
            return _Labels.of(leaf, by._replace(rows=0) if masked else by) if derived else leaf

        return trees.mapped(passed_on, result)

"""A transformers model's own loss, taken per record.

Those models average over all tokens of the batch, so one long record would scale the others'
gradients. Their labels are passed as a tensor subclass, which sees the call of the loss function.
"""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dpgrad import torch_private, trees
from dpgrad.errors import PrivacyError
from dpgrad.grad_sample.taps.copies import name_of

_LOSSES = {function: inspect.signature(function) for function in (F.cross_entropy, F.nll_loss)}
# The other losses that these models use weigh every element alike.
_EVEN_LOSSES = (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.binary_cross_entropy_with_logits)


def outermost_models(module: nn.Module) -> list[nn.Module]:
    if any(
        f"{c.__module__}.{c.__name__}" == "transformers.modeling_utils.PreTrainedModel"
        for c in type(module).__mro__
    ):
        return [module]
    return [model for child in module.children() for model in outermost_models(child)]


def with_labels(forward: Any, args: Any, kwargs: dict[str, Any], rows: int, reduction: str) -> Any:
    """Call `forward`, so that its loss is the mean (or sum) over the records of each record's mean."""
    names = list(inspect.signature(forward).parameters) if len(args) > 1 else []

    def marked(name: str, value: Any) -> Any:
        is_label = "label" in name or name in ("start_positions", "end_positions")
        return _Labels.of(value, rows, reduction) if is_label and isinstance(value, Tensor) else value

    args = [marked(names[place], value) if place < len(names) else value for place, value in enumerate(args)]
    output = forward(
        *args, **{name: marked(name, v) for name, v in kwargs.items() if name != "num_items_in_batch"}
    )
    return trees.mapped(lambda leaf: leaf.as_subclass(Tensor) if isinstance(leaf, _Labels) else leaf, output)


class _Labels(Tensor):
    rows: int  # 0 once the labels were picked by a mask, and no longer lie in rows.
    reduction: str

    @staticmethod
    def of(tensor: Tensor, rows: int, reduction: str) -> Tensor:
        if type(tensor) is not Tensor:
            return tensor
        labels = tensor.as_subclass(_Labels)
        labels.rows, labels.reduction = rows, reduction
        return labels

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = trees.leaves((args, kwargs))
        labels = next(leaf for leaf in leaves if isinstance(leaf, _Labels))
        with torch_private.without_subclass_dispatch():
            dtype = labels.dtype
            masked = name_of(func) == "masked_select" or (
                name_of(func) == "__getitem__"
                and any(isinstance(leaf, Tensor) and leaf.dtype == torch.bool for leaf in leaves[1:])
            )
            args, kwargs = trees.mapped(
                lambda leaf: leaf.as_subclass(Tensor) if isinstance(leaf, _Labels) else leaf,
                (args, kwargs or {}),
            )
        if func in _LOSSES:
            return _per_record(func, _LOSSES[func].bind(*args, **kwargs).arguments, labels)
        result = func(*args, **kwargs)
        if func in _EVEN_LOSSES:
            summed = labels.reduction == "sum" and kwargs.get("reduction") == "mean"
            return result * labels.rows if summed else result

        def passed_on(leaf: Any) -> Any:
            derived = isinstance(leaf, Tensor) and leaf.dtype == dtype and not leaf.requires_grad
            return _Labels.of(leaf, 0 if masked else labels.rows, labels.reduction) if derived else leaf

        return trees.mapped(passed_on, result)


def _per_record(function: Any, arguments: dict[str, Any], labels: _Labels) -> Tensor:
    target, rows = arguments["target"], labels.rows
    if arguments.get("reduction", "mean") != "mean":
        return function(**arguments)
    if rows == 0 or target.numel() % rows:
        raise PrivacyError(
            "The model's own loss averages over labels picked from the whole batch, which couples the "
            "records. Call it without labels, and compute a mean of per-record means from its logits."
        )
    losses_BT = function(**{**arguments, "reduction": "none"}).reshape(rows, -1)
    if target.is_floating_point():
        means_B = losses_BT.mean(1)
    else:
        counted = target != arguments.get("ignore_index", -100)
        if arguments.get("weight") is not None:
            counted = counted * arguments["weight"][target * counted]
        counts_B = counted.reshape(rows, -1).sum(1)
        means_B = losses_BT.sum(1) / counts_B.masked_fill(counts_B == 0, 1)
    return means_B.mean() if labels.reduction == "mean" else means_B.sum()

"""A Linear layer whose input knows the next tokens gives their scores, `[B, T, K]`, in the place of logits.

`forms/head.py` lists the K scores. The layer's `forward` stays as it is: the input takes over `F.linear`.
"""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dpgrad import torch_private, trees
from dpgrad.forms import Term, Weights, add_together, full_precision, grouped, wide
from dpgrad.forms.head import LOG_SUM, LOSS, head_form, scores_of
from dpgrad.grad_sample.call import Call
from dpgrad.grad_sample.taps.usual import autocast


class NotCovered(Exception):
    """This head has to give its logits. Users see it only if their model kept those for later."""

    def __str__(self) -> str:
        return (
            "These logits were never computed, as lm_loss does without them. Use model(**batch).loss instead."
        )


class Targeted(Tensor):
    """Hidden states `[B, T, D]`, with each position's target. What is computed from them is plain."""

    targets: Tensor
    metrics: bool

    @staticmethod
    def of(hidden: Tensor, targets: Tensor, *, metrics: bool) -> "Targeted":
        made = hidden.as_subclass(Targeted)
        made.targets, made.metrics = targets, metrics
        return made

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and isinstance(args[0], Targeted):
            if kwargs or any(bias is not None for bias in args[2:]):
                raise NotCovered
            return _scored(args[0], args[1])[0]
        with torch_private.without_subclass_dispatch():
            args, kwargs = trees.with_tensors(_plain, (args, kwargs or {}))
        return func(*args, **kwargs)


def _plain(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(Tensor) if isinstance(tensor, Targeted) else tensor


def _scored(inputs: Targeted, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The scores, and the hidden states and the weight as autocast has rounded them."""
    if type(weight) not in (Tensor, nn.Parameter):
        raise NotCovered
    with torch_private.without_subclass_dispatch():
        hidden, weight = autocast(_plain(inputs)), autocast(weight)
    slopes = hidden.requires_grad and torch.is_grad_enabled()
    return _scores(hidden, weight, inputs.targets, inputs.metrics, slopes)[0], hidden, weight


def tapped(call: Call, inputs: Targeted, weight: Tensor, index: int) -> Tensor:
    """The scores, whose backward gives the form of the parameter that the detached `weight` stands for."""
    scores, hidden, weight = _scored(inputs, weight)

    def receive(call: Call, saved: list[Tensor], backprop: Tensor) -> None:
        if call.rows and backprop.numel():
            hidden, weight, targets, log_sums = saved
            form, each = (
                head_form(hidden, weight, targets, log_sums, backprop[..., LOSS]),
                len(backprop) // call.rows,
            )
            call.add(index, form if each == 1 else grouped(form, each))

    return call.tapped(lambda: scores, [hidden, weight, inputs.targets, scores[..., LOG_SUM]], receive)


@torch.library.custom_op("dpgrad::scores", mutates_args=())
def _scores(
    hidden: Tensor, weight: Tensor, targets: Tensor, metrics: bool, slopes: bool
) -> tuple[Tensor, Tensor]:
    """One operator, so that the checks need not follow its chunks."""
    kind = hidden.device.type
    with (
        torch.autocast(kind, enabled=False)
        if torch.amp.is_autocast_available(kind)
        else contextlib.nullcontext()
    ):
        found = scores_of(hidden.flatten(0, 1), weight, targets.flatten(), metrics=metrics, slopes=slopes)
    # FSDP2 warns of an output that is a view.
    return found[0].unflatten(0, targets.shape).clone(), found[1].view(hidden.shape if slopes else (0,))


@_scores.register_fake
def _(hidden: Tensor, weight: Tensor, targets: Tensor, metrics: bool, slopes: bool) -> tuple[Tensor, Tensor]:
    scores = hidden.new_empty((*targets.shape, 6 if metrics else 2), dtype=wide(hidden.dtype))
    return scores, hidden.new_empty(hidden.shape if slopes else (0,))


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    (hidden, weight, targets, *_), (scores, slopes) = inputs, output
    ctx.mark_non_differentiable(slopes)
    ctx.save_for_backward(slopes, *([hidden, weight, targets, scores] if weight.requires_grad else []))


def _backward(ctx: Any, backprop: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    """The weight gets a gradient here only if no tap has detached it."""
    (slopes, *rest), scales, at_weight = ctx.saved_tensors, backprop[..., LOSS], None
    if rest:
        hidden, weight, targets, scores = (tensor.detach() for tensor in rest)
        with full_precision(weight.device):
            parts = (part.flatten(0, 1)[None] for part in (hidden, targets, scores[..., LOG_SUM], scales))
            form, at_weight = head_form(next(parts), weight, *parts), scales.new_empty(weight.shape)
            add_together([Term(form, at_weight, Weights(scales.new_ones(1), finite=True), True)])
    return (
        (slopes * scales[..., None]).to(slopes.dtype) if slopes.ndim > 1 else None,
        at_weight,
        None,
        None,
        None,
    )


_scores.register_autograd(_backward, setup_context=_keep)

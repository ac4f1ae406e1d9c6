"""A causal language model's own loss, without its logits.

For one call, hooks give the head the next tokens, so that it returns their scores, and the model's
`loss_function` averages those. That is the same loss only if nothing else reads the head's output. So that is
sealed until the model returns, and a model that touches it is called again, in the usual way.
"""

import contextlib
import sys
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from dpgrad import torch_private, trees
from dpgrad.checks.flow import watch
from dpgrad.checks.tracker import first_tracker
from dpgrad.errors import may_fail
from dpgrad.forms.head import IGNORED, LOSS
from dpgrad.generators import rewinder
from dpgrad.grad_sample.axes import VALUE_GETTERS
from dpgrad.grad_sample.mean_losses import outermost_models
from dpgrad.grad_sample.taps.head import NotCovered, Targeted
from dpgrad.layers.registry import BUILT_IN, rule_for

# An argument of the call, because the checks repeat that on parts of the batch, and plan for each kind.
_METRICS = "scores_with_metrics"
# The heads that had to give their logits, outside private training and in it: only there do all ranks learn
# that together. Global, because a loss function has only the model to go by.
_uncovered: "dict[bool, weakref.WeakSet[nn.Module]]" = {False: weakref.WeakSet(), True: weakref.WeakSet()}


def lm_loss(model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
    """`model(**batch).loss` of a causal language model from transformers, without holding its logits.

    They are the largest tensor of a step. The head and its cross-entropy run in chunks instead, whether the
    head's weight is trained, tied or frozen. A head with a bias, an adapter or a soft cap takes the usual
    way, so the loss is the same for every model. See docs/performance.md#the-head.

    Args:
        model: The model, private or not.
        batch: Its arguments by name, with `labels`.

    Example:
        >>> import torch, transformers, dpgrad
        >>> sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        >>> model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
        >>> ids = torch.randint(32000, (4, 10))
        >>> batch = {"input_ids": ids, "labels": ids}
        >>> torch.allclose(dpgrad.lm_loss(model, batch), model(**batch).loss)
        True
    """
    if not isinstance(batch, Mapping) or batch.get("labels") is None:
        raise ValueError('lm_loss needs a dict with labels, such as {"input_ids": ids, "labels": ids}.')
    output = scored(model, batch)
    return (model(**batch) if output is None else output)["loss"]


def scored(model: nn.Module, batch: Mapping[str, Any], *, metrics: bool = False) -> Any:
    """The model's output, whose `logits` are the scores of `forms/head.py`. None if it is not covered."""
    tracker, models = first_tracker(model.parameters()), outermost_models(model)
    lm: Any = models[0] if len(models) == 1 else None
    head = None
    with may_fail():
        head = lm.get_output_embeddings()
    uncovered = _uncovered[tracker is not None and torch.is_grad_enabled()]
    if not isinstance(head, nn.Linear) or head in uncovered or not _is_plain(model, lm, head, batch):
        return None
    with watch.paused():
        rewind = rewinder(head.weight.device, tracker.plans.generators() if tracker else ())
    try:
        with _Scoring(model if tracker is None else tracker.root, lm, head).installed():
            return model(**batch, **{_METRICS: metrics})
    except NotCovered:
        uncovered.add(head)
    with watch.paused():
        rewind()
        torch_private.recover([module for module in model.modules() if isinstance(module, FSDPModule)])
    return None


def _is_plain(model: nn.Module, lm: Any, head: nn.Linear, batch: Mapping[str, Any]) -> bool:
    """A hook may keep the logits for later, and compiled code would not call ours."""
    usual = getattr(sys.modules.get("transformers.loss.loss_utils"), "ForCausalLMLoss", None)
    around = [*_down_to(lm, model), head]
    hooks = [hook for module in around for hook in torch_private.forward_hooks(module)[1].values()]
    hooks += torch_private.forward_hooks(head)[0].values()
    return (
        isinstance(batch.get("labels"), Tensor)
        and (head.bias is None and type(head).forward is nn.Linear.forward)
        and (rule_for(head) is BUILT_IN[nn.Linear] and lm.loss_function is usual)
        and all(
            getattr(hook, "__module__", "").startswith(("dpgrad.", "torch.distributed.fsdp."))
            for hook in hooks
        )
        and not any(map(torch_private.is_compiled, around))
    )


def _down_to(lm: nn.Module, module: nn.Module) -> list[nn.Module]:
    if module is lm:
        return [lm]
    return next(([module, *rest] for child in module.children() if (rest := _down_to(lm, child))), [])


class _Sealed(Tensor):
    """It tells what it is, and may be asked to become what it is already. Nothing can be computed from it."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        tells = name == "__get__" and getattr(func.__self__, "__name__", "") not in VALUE_GETTERS
        if tells or name in (
            "size",
            "dim",
            "is_floating_point",
            "register_hook",
            "float",
            "to",
            "contiguous",
        ):
            with torch_private.without_subclass_dispatch():
                result = func(*args, **(kwargs or {}))
            if tells or result is args[0] or not isinstance(result, Tensor):
                return result
        raise NotCovered


class _Scoring:
    """`root` gets the call's arguments, `lm` is the transformers model in it, and `head` its last layer."""

    def __init__(self, root: nn.Module, lm: Any, head: nn.Linear) -> None:
        self._root, self._lm, self._head = root, lm, head
        self._labels: Any = None
        self._targets: Any = None
        self._scores: Any = None
        self._sealed: Any = None
        self._version, self._metrics, self._has_loss = 0, False, False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with (
            self._root.register_forward_pre_hook(self._take_labels, with_kwargs=True),
            self._head.register_forward_pre_hook(self._aim),
            self._head.register_forward_hook(self._seal),
            torch_private.with_loss_function(self._lm, self._loss),
            self._root.register_forward_hook(self._unseal, prepend=True),
        ):
            yield

    def _take_labels(self, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        kwargs = dict(kwargs)
        self._metrics, self._labels = kwargs.pop(_METRICS), kwargs["labels"]
        self._scores, self._sealed, self._has_loss = None, None, False
        return args, kwargs

    def _aim(self, _: nn.Module, args: Any) -> Any:
        hidden: Any = args[0] if args else None
        labels = self._labels
        fits = type(hidden) is Tensor and hidden.ndim == 3 and labels.ndim == 2 and labels.dtype == torch.long
        if (
            not fits
            or self._scores is not None
            or len(hidden) != len(labels)
            or hidden.shape[1] < labels.shape[1]
        ):
            raise NotCovered
        self._targets = next_tokens(labels, hidden.shape[1]).to(hidden.device)
        self._version = 0 if labels.is_inference() else torch_private.version(labels)
        return Targeted.of(hidden, self._targets, metrics=self._metrics)

    def _seal(self, _: nn.Module, __: Any, scores: Tensor) -> Tensor:
        if scores.element_size() < 4:  # FSDP2 has rounded them to its `output_dtype`.
            raise NotCovered
        self._sealed = scores.as_subclass(_Sealed)
        with torch_private.without_subclass_dispatch():  # So that backward meets FSDP2's hooks on it.
            self._scores = self._sealed.as_subclass(Tensor)
        return self._sealed

    def _loss(self, logits: Any, labels: Any, vocab_size: int | None = None, **options: Any) -> Tensor:
        others = (options.get(name) for name in ("shift_labels", "num_items_in_batch", "ignore_index"))
        if logits is not self._sealed or any(other is not None for other in others):
            raise NotCovered
        targets = next_tokens(labels, labels.shape[1]).to(self._targets.device)
        known = targets.shape == self._targets.shape and self._are_as_given(labels)
        if not (known or torch.equal(targets, self._targets)):
            raise NotCovered
        self._has_loss = True
        return loss_from(self._scores, targets)

    def _are_as_given(self, labels: Tensor) -> bool:
        """Comparing their values would wait for a GPU."""
        with torch_private.without_torch_function():
            places = [(t.shape, t.stride(), t.storage_offset()) for t in (labels, self._labels)]
            same = torch_private.is_view_of(labels, self._labels) and places[0] == places[1]
            return same and not labels.is_inference() and torch_private.version(labels) == self._version

    def _unseal(self, _: nn.Module, __: Any, output: Any) -> Any:
        if not (self._has_loss and isinstance(output, Mapping) and output.get("logits") is self._sealed):
            raise NotCovered
        return trees.mapped(lambda leaf: self._scores if leaf is self._sealed else leaf, output)


def next_tokens(labels: Tensor, positions: int) -> Tensor:
    """Each position's target. Prompt tuning puts positions of its own in front, which have none."""
    return F.pad(labels, (positions - labels.shape[1], 1), value=IGNORED)[:, 1:].contiguous()


def loss_from(scores: Tensor, targets: Tensor, reduction: str = "mean") -> Tensor:
    """As a loss over one class, so that a mean is taken within each record, as a cross-entropy's would be."""
    return F.nll_loss(-scores[..., LOSS].reshape(-1, 1), targets.clamp(max=0).flatten(), reduction=reduction)

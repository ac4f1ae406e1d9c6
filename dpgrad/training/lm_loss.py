"""A causal language model's own loss, without its logits.

For one call, hooks give the head the next tokens, so that it returns their scores, and the model's
`loss_function` averages those. That is the same loss only if the head's output reaches that function
untouched, which each call confirms. Any other model is called in the usual way.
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
from torch.overrides import TorchFunctionMode

from dpgrad import torch_private, trees
from dpgrad.checks.flow import watch
from dpgrad.checks.probe.repeatable import restoring
from dpgrad.checks.tracker import first_tracker
from dpgrad.errors import raise_if_out_of_memory
from dpgrad.forms.head import IGNORED, LOSS
from dpgrad.grad_sample.mean_losses import outermost_models
from dpgrad.grad_sample.taps.head import NotCovered, Targeted
from dpgrad.layers.registry import BUILT_IN, rule_for

# An argument of the call, because the checks repeat that on parts of the batch, and plan for each kind.
_METRICS = "scores_with_metrics"
_HARMLESS = {"__get__", "size", "dim", "float", "to", "contiguous"}  # The last three may change nothing.
# What each head's first trial showed. Global, because a loss function has only the model to go by.
_covered: "weakref.WeakKeyDictionary[nn.Module, bool]" = weakref.WeakKeyDictionary()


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
    tracker, inner = first_tracker(model.parameters()), outermost_models(model)
    lm: Any = inner[0] if len(inner) == 1 else None
    head = None if lm is None else lm.get_output_embeddings()
    if not (isinstance(head, nn.Linear) and _covered.get(head, True) and _is_plain(lm, head, batch)):
        return None
    scoring = _Scoring(model if tracker is None else tracker.root, lm, head)
    if head not in _covered:
        with watch.paused():
            _covered[head] = scoring.passes_trial(model, batch)
    try:
        with scoring.installed():
            return model(**batch, **{_METRICS: metrics}) if _covered[head] else None
    except NotCovered:
        _covered[head] = False
        _recover(model)
        return None


def _is_plain(lm: Any, head: nn.Linear, batch: Mapping[str, Any]) -> bool:
    usual = getattr(sys.modules.get("transformers.loss.loss_utils"), "ForCausalLMLoss", None)
    hooked = any(torch_private.forward_hooks(head)) and not isinstance(head, FSDPModule)
    return (
        isinstance(batch.get("labels"), Tensor)
        and (head.bias is None and not hooked and type(head).forward is nn.Linear.forward)
        and (rule_for(head) is BUILT_IN[nn.Linear])
        and lm.loss_function is usual
    )


def _recover(model: nn.Module) -> None:
    torch_private.recover([module for module in model.modules() if isinstance(module, FSDPModule)])


class _Scoring(TorchFunctionMode):
    """`root` gets the call's arguments, `lm` is the transformers model in it, and `head` its last layer.

    In the trial it is a mode too, which stops the model before it computes with the scores. On a GPU, an
    index beyond them would end the process.
    """

    def __init__(self, root: nn.Module, lm: Any, head: nn.Linear) -> None:
        super().__init__()
        self._root, self._lm, self._head = root, lm, head
        self._labels: Any = None
        self._targets: Any = None
        self._made: tuple[Tensor, int] | None = None  # The head's output, and its version.
        self._metrics = self._in_trial = False

    def passes_trial(self, model: nn.Module, batch: Mapping[str, Any]) -> bool:
        """One forward pass, so that the checks never see a model that makes something else of the scores."""
        if any(torch_private.is_compiled(m) and self._head in m.modules() for m in model.modules()):
            return False
        self._in_trial = True
        try:
            with torch.no_grad(), restoring(model, self._head.weight.device), self.installed(), self:
                output = model(**batch, **{_METRICS: False})
                return self._is_untouched(output["logits"]) and output["loss"] is not None
        except Exception as error:  # If the fault is the model's own, the usual way shows it.
            raise_if_out_of_memory(error)
            _recover(model)
            return False
        finally:
            self._in_trial = False
            for module in model.modules():
                module.reshard() if isinstance(module, FSDPModule) else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = trees.leaves((args, kwargs)) if self._made and func.__name__ not in _HARMLESS else ()
        if any(self._made and leaf is self._made[0] for leaf in given):
            raise NotCovered
        return func(*args, **(kwargs or {}))

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with (
            self._root.register_forward_pre_hook(self._take_labels, with_kwargs=True),
            self._head.register_forward_pre_hook(self._aim),
            self._head.register_forward_hook(self._note, prepend=True),
            torch_private.with_loss_function(self._lm, self._loss),
        ):
            yield

    def _take_labels(self, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        kwargs = dict(kwargs)
        self._metrics, self._labels, self._made = kwargs.pop(_METRICS), kwargs["labels"], None
        return args, kwargs

    def _aim(self, _: nn.Module, args: Any) -> Any:
        hidden: Any = args[0] if args else None
        labels = self._labels
        fits = type(hidden) is Tensor and hidden.ndim == 3 and labels.ndim == 2 and labels.dtype == torch.long
        if (
            not fits
            or self._made is not None
            or len(hidden) != len(labels)
            or hidden.shape[1] < labels.shape[1]
        ):
            raise NotCovered
        # Prompt tuning puts its own tokens in front.
        self._targets = _next(F.pad(labels, (hidden.shape[1] - labels.shape[1], 0), value=IGNORED)).to(
            hidden.device
        )
        return Targeted.of(hidden, self._targets, metrics=self._metrics)

    def _note(self, _: nn.Module, __: Any, output: Tensor) -> None:
        self._made = output, torch_private.version(output)

    def _is_untouched(self, logits: Any) -> bool:
        made = self._made
        return made is not None and logits is made[0] and torch_private.version(logits) == made[1]

    def _loss(self, logits: Any, labels: Any, vocab_size: int | None = None, **options: Any) -> Tensor:
        others = (options.get(name) for name in ("shift_labels", "num_items_in_batch", "ignore_index"))
        if not self._is_untouched(logits) or any(other is not None for other in others):
            raise NotCovered
        targets = _next(labels).to(logits.device)
        if targets.shape != self._targets.shape or (
            self._in_trial and not torch.equal(targets, self._targets)
        ):
            raise NotCovered
        if self._in_trial:
            return torch.zeros(())
        # As a loss over one class, so that it is averaged within each record, as the model's own would be.
        return F.nll_loss(-logits[..., LOSS].reshape(-1, 1), targets.clamp(max=0).flatten())


def _next(labels: Tensor) -> Tensor:
    return F.pad(labels[:, 1:], (0, 1), value=IGNORED)

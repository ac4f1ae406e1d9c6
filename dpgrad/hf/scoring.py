"""Each token's log-probability, as TRL's losses take it, from the model's own output layer.

TRL multiplies by that layer's weight in a function of its own, where no rule sees it and no trace follows.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dpgrad.checks.flow import watch
from dpgrad.forms import head
from dpgrad.forms.head import IGNORED
from dpgrad.forms.products import widen
from dpgrad.training.lm_loss import loss_from, next_tokens, scored


class Scores(NamedTuple):
    """Each is `[rows, tokens - 1]`, and zero where the next token has no label. The names are TRL's."""

    log_probs: Tensor
    label_mask: Tensor
    log_sum_sq_probs: Tensor | None
    # TRL's DPO loss reads these for its metrics. They have neither a gradient nor a trace.
    entropy: Tensor | None = None
    mean_logits: Tensor | None = None
    is_top1: Tensor | None = None

    def record_means(self, terms: Tensor) -> Tensor:
        """Each row's mean of `terms`, over its own labels."""
        return terms.sum(1) / self.label_mask.sum(1).clamp(min=1)


class Scorer:
    """Stands in for the model in one call of TRL's loss, and keeps its `outputs` and their `scores`.

    Unless the outputs are to have their `logits`, the head makes none where it can do without.
    """

    outputs: Any
    scores: Scores

    def __init__(
        self, model: nn.Module, *, logits: bool, metrics: bool = False, squares: bool = False, **fixed: Any
    ) -> None:
        self._model, self._logits, self._squares, self._fixed = model, logits, squares, fixed
        self._metrics = metrics

    def __call__(self, *, labels: Tensor, fused_lm_head: bool = True, **inputs: Any) -> Scores:
        inputs |= self._fixed
        self.outputs = (
            None if self._logits else scored(self._model, inputs | {"labels": labels}, metrics=self._metrics)
        )
        by_head = self.outputs is not None
        self.outputs = self.outputs if by_head else self._model(**inputs)
        values = self.outputs.logits
        targets = next_tokens(labels, values.shape[1])  # Shifting the logits would copy them.
        losses, squares = (_from_scores if by_head else _from_logits)(values, targets, self._squares)
        mask, metrics = targets[:, :-1] != IGNORED, []
        if self._metrics:
            with watch.paused():
                found = _metrics_of(values.detach(), targets, by_head=by_head)
                metrics = [metric.masked_fill(targets == IGNORED, 0)[:, :-1] for metric in found]
        squares = None if squares is None else squares[:, :-1] * mask
        self.scores = Scores(-losses.view_as(targets)[:, :-1], mask, squares, *metrics)
        return self.scores


def _from_scores(scores: Tensor, targets: Tensor, squares: bool) -> tuple[Tensor, Tensor | None]:
    losses = loss_from(scores, targets, "none")
    return losses, scores.detach()[..., head.LOG_SUM_OF_SQUARES] if squares else None


def _from_logits(logits: Tensor, targets: Tensor, squares: bool) -> tuple[Tensor, Tensor | None]:
    logits = widen(logits)
    losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    values = logits.detach()
    return losses, (2 * values).logsumexp(-1) - 2 * values.logsumexp(-1) if squares else None


def _metrics_of(values: Tensor, targets: Tensor, *, by_head: bool) -> list[Tensor]:
    if by_head:
        return [values[..., head.ENTROPY], values[..., head.MEAN_LOGIT], values[..., head.IS_TOP] != 0]
    entropy = torch.stack(
        [torch.special.entr(widen(row).softmax(-1)).sum(-1) for row in values]
    )  # By row, for memory.
    return [entropy, values.mean(-1), values.argmax(-1) == targets]

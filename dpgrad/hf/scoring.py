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
from dpgrad.training.lm_loss import loss_from, next_tokens, scored


class Scores(NamedTuple):
    """Each is `[rows, tokens - 1]`, and zero where the next token has no label. The names are TRL's."""

    log_probs: Tensor
    label_mask: Tensor
    log_sum_sq_probs: Tensor | None
    # These are for the logs alone, and have neither a gradient nor a trace.
    entropy: Tensor
    mean_logits: Tensor
    is_top1: Tensor

    def record_means(self, terms: Tensor) -> Tensor:
        """Each row's mean of `terms`, over its own labels."""
        return terms.sum(1) / self.label_mask.sum(1).clamp(min=1)


class Scorer:
    """Stands in for the model in one call of TRL's loss, and keeps its `outputs` and their `scores`.

    Unless the outputs are to have their `logits`, the head makes none where it can do without.
    """

    outputs: Any
    scores: Scores

    def __init__(self, model: nn.Module, *, logits: bool, squares: bool = False, **fixed: Any) -> None:
        self._model, self._logits, self._squares, self._fixed = model, logits, squares, fixed

    def __call__(self, *, labels: Tensor, fused_lm_head: bool = True, **inputs: Any) -> Scores:
        inputs |= self._fixed
        self.outputs = (
            None if self._logits else scored(self._model, inputs | {"labels": labels}, metrics=True)
        )
        by_head = self.outputs is not None
        self.outputs = self.outputs if by_head else self._model(**inputs)
        values = self.outputs.logits
        targets = next_tokens(labels, values.shape[1])  # Shifting the logits would copy them.
        losses, squares, metrics = (_from_scores if by_head else _from_logits)(values, targets, self._squares)
        mask = targets[:, :-1] != IGNORED
        with watch.paused():
            metrics = [metric.masked_fill(targets == IGNORED, 0)[:, :-1] for metric in metrics]
        squares = None if squares is None else squares[:, :-1] * mask
        self.scores = Scores(-losses.view_as(targets)[:, :-1], mask, squares, *metrics)
        return self.scores


def _from_scores(
    scores: Tensor, targets: Tensor, squares: bool
) -> tuple[Tensor, Tensor | None, list[Tensor]]:
    losses = loss_from(scores, targets, "none")
    with watch.paused():
        entropy, mean, is_top = (
            scores.detach()[..., at] for at in (head.ENTROPY, head.MEAN_LOGIT, head.IS_TOP)
        )
        metrics = [entropy, mean, is_top != 0]
    return losses, scores.detach()[..., head.LOG_SUM_OF_SQUARES] if squares else None, metrics


def _from_logits(
    logits: Tensor, targets: Tensor, squares: bool
) -> tuple[Tensor, Tensor | None, list[Tensor]]:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    losses, values = (
        F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none"),
        logits.detach(),
    )
    with watch.paused():
        entropy = torch.stack([torch.special.entr(row.softmax(-1)).sum(-1) for row in values])  # Less memory.
        metrics = [entropy, values.mean(-1), values.argmax(-1) == targets]
    return losses, (2 * values).logsumexp(-1) - 2 * values.logsumexp(-1) if squares else None, metrics

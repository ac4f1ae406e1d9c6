"""Each token's log-probability, as TRL's losses take it, from the model's own output layer.

TRL multiplies by that layer's weight in a function of its own, where no rule sees it and no trace follows.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dpgrad.checks.flow import watch

IGNORED = -100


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
    """Stands in for the model in one call of TRL's loss, and keeps its `outputs` and their `scores`."""

    outputs: Any
    scores: Scores

    def __init__(self, model: nn.Module, *, squares: bool = False, **fixed: Any) -> None:
        self._model, self._squares, self._fixed = model, squares, fixed

    def __call__(self, *, labels: Tensor, fused_lm_head: bool = True, **inputs: Any) -> Scores:
        self.outputs = self._model(**inputs | self._fixed)
        logits = self.outputs.logits
        if logits.shape[1] > labels.shape[1]:  # Prompt tuning puts its own tokens in front.
            labels = F.pad(labels, (logits.shape[1] - labels.shape[1], 0), value=IGNORED)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        # Shifting the labels, and not the logits, saves a copy of those.
        targets = F.pad(labels[:, 1:], (0, 1), value=IGNORED)
        losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        mask, squares = labels[:, 1:] != IGNORED, None
        if self._squares:
            values = logits.detach()[:, :-1]
            squares = ((2 * values).logsumexp(-1) - 2 * values.logsumexp(-1)) * mask
        with watch.paused():
            metrics = _metrics(logits.detach(), targets)
        self.scores = Scores(-losses.view_as(targets)[:, :-1], mask, squares, *metrics)
        return self.scores


def _metrics(logits: Tensor, targets: Tensor) -> list[Tensor]:
    entropy = torch.stack([torch.special.entr(row.softmax(-1)).sum(-1) for row in logits])  # Less memory.
    metrics = entropy, logits.mean(-1), logits.argmax(-1) == targets
    return [metric.masked_fill(targets == IGNORED, 0)[:, :-1] for metric in metrics]

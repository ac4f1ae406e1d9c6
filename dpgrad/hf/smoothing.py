"""Label smoothing in which each record's loss is the mean over its own labels."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers.trainer_pt_utils import LabelSmoother

from dpgrad.forms.products import widen
from dpgrad.training.lm_loss import next_tokens


class Smoother(LabelSmoother):
    """The Trainer's formula as torch's mean loss, which a private step takes record by record."""

    def __call__(self, output: Any, labels: Tensor, shift_labels: bool = False, **_: Any) -> Tensor:
        logits = widen(output["logits"] if isinstance(output, dict) else output[0])
        targets = next_tokens(labels, logits.shape[1]) if shift_labels else labels
        return F.cross_entropy(logits.flatten(0, -2), targets.flatten(), label_smoothing=self.epsilon)

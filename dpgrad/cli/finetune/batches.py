"""Records' tokens as tensors, and the loss on records that are not private."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import dpgrad
from dpgrad.cli.tokens import Tokens

_IGNORED = -100


def collate(
    records: list[Tokens], width: int | None, device: torch.device | None = None
) -> dict[str, Tensor]:
    """Padding goes on the right, where a causal model needs no mask for it."""
    dpgrad.declare_rows(records)
    width = width or max(2, *(len(record.ids) for record in records))
    ids, labels = [], []
    for record in records:
        padding = width - len(record.ids)
        targets = (
            token if keep else _IGNORED for token, keep in zip(record.ids, record.learned, strict=True)
        )
        ids.append([*record.ids, *[0] * padding])
        labels.append([*targets, *[_IGNORED] * padding])
    return {"input_ids": torch.tensor(ids, device=device), "labels": torch.tensor(labels, device=device)}


@torch.no_grad()
def record_losses(
    model: Any, records: list[Tokens], batched: Callable[[list[Tokens]], dict[str, Tensor]], size: int
) -> Tensor:
    """Each record's loss per learned token, on every rank. Each record must have one."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    order = sorted(range(len(records)), key=lambda row: len(records[row].ids))
    losses = torch.zeros(len(records), dtype=torch.float64)
    model.eval()
    for start in range(0, len(records), size * ranks):
        own = order[start : start + size * ranks][rank::ranks]
        batch = batched([records[row] for row in own or order[:1]])  # Every rank takes part in each pass.
        with torch.compiler.set_stance("force_eager"):
            logits_BTV = model(input_ids=batch["input_ids"], use_cache=False).logits
        for row, logits_TV, labels_T in zip(own, logits_BTV, batch["labels"], strict=False):
            losses[row] = F.cross_entropy(logits_TV[:-1].float(), labels_T[1:]).cpu()
    model.train()
    if dist.is_initialized():
        dist.all_reduce(losses)
    return losses

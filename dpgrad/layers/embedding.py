"""Embedding and EmbeddingBag. B records, T ids in a record, D features."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dpgrad.forms import Form, RowsForm
from dpgrad.layers.registry import BUILT_IN, Rule, built_in


@built_in("embedding", nn.Embedding, input_dims=lambda layer: 1, any_axis=True)
def embedding(layer: Any, activations: list[Any], backprops: Tensor) -> dict[Any, Form]:
    return {layer.weight: _rows(layer, activations[0], backprops)}


def embedding_bag(layer: Any, activations: list[Any], backprops: Tensor) -> dict[Any, Form]:
    ids_BT = activations[0]
    offsets_B, weights_BT = [*activations, None, None][1:3]
    if ids_BT.numel() == 0:
        return {}
    present_BT = torch.ones_like(ids_BT, dtype=torch.bool)
    if offsets_B is not None:
        ids_BT, weights_BT, present_BT = _padded_bags(ids_BT, weights_BT, offsets_B, len(backprops))
    if layer.padding_idx is not None:
        present_BT = present_BT & (ids_BT != layer.padding_idx)
    if layer.mode == "max":
        values_BTD = layer.weight.detach()[ids_BT].masked_fill(~present_BT[..., None], -torch.inf)
        winners_B1D = values_BTD.argmax(1, keepdim=True)
        rows_BTD = torch.zeros_like(values_BTD).scatter_(1, winners_B1D, backprops[:, None])
    else:
        rows_BTD = backprops[:, None].expand(-1, ids_BT.shape[1], -1)
    if layer.mode == "mean":
        rows_BTD = rows_BTD / present_BT.sum(1).clamp(min=1)[:, None, None]
    if weights_BT is not None:
        rows_BTD = rows_BTD * weights_BT[..., None]
    return {layer.weight: _rows(layer, ids_BT, rows_BTD.masked_fill(~present_BT[..., None], 0))}


def _bag_accepts(layer: Any, activations: Sequence[Any]) -> bool:
    return not layer.scale_grad_by_freq


BUILT_IN[nn.EmbeddingBag] = Rule("embedding bag", embedding_bag, _bag_accepts)


def _rows(layer: Any, ids: Tensor, values: Tensor) -> RowsForm:
    if layer.padding_idx is not None:
        values = values.masked_fill((ids == layer.padding_idx % layer.num_embeddings)[..., None], 0)
    return RowsForm(ids, values, layer.num_embeddings)


def _padded_bags(
    ids_N: Tensor, weights_N: Tensor | None, offsets: Tensor, bags: int
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Bags given as one list with offsets, as rows of equal length and a mask of the real entries."""
    bounds = torch.cat([offsets, offsets.new_full((1,), len(ids_N))])[: bags + 1].long()
    index_BT = bounds[:-1, None] + torch.arange(max(int(bounds.diff().max()), 1), device=ids_N.device)
    present_BT = index_BT < bounds[1:, None]
    index_BT = index_BT.clamp(max=len(ids_N) - 1)
    return ids_N[index_BT], None if weights_N is None else weights_N[index_BT], present_BT

"""Weights that Opacus saved, under the keys of torch's own layers."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

_CELL_KEY = re.compile(r"l\d+(_reverse)?\.(ih|hh)\.(weight|bias)")


def torch_keys(saved: Mapping[str, Any], model: nn.Module) -> Mapping[str, Any]:
    """`saved` without the `_module.` prefix and the inner keys of Opacus's recurrent and attention layers."""
    wrapped = bool(saved) and all(key.startswith("_module.") for key in saved)
    weights = {key.removeprefix("_module.") if wrapped else key: value for key, value in saved.items()}
    for name, layer in model.named_modules(remove_duplicate=False):
        prefix = f"{name}." if name else ""
        if isinstance(layer, nn.RNNBase):  # Each weight was saved twice, once under its stock key.
            for key in [k for k in weights if k.startswith(prefix) and _CELL_KEY.fullmatch(k[len(prefix) :])]:
                del weights[key]
        elif isinstance(layer, nn.MultiheadAttention) and f"{prefix}qlinear.weight" in weights:
            _join_projections(weights, prefix, packed=layer.in_proj_weight is not None)
            if layer.batch_first and layer.num_heads > 1:
                warnings.warn(
                    f"`{name}` was saved by Opacus's DPMultiheadAttention, which with batch_first=True and "
                    "several heads mixes up heads and positions. torch's layer does not, so these weights "
                    "give other outputs here. Evaluate the model again before you rely on it.",
                    stacklevel=3,
                )
    return saved if weights.keys() == saved.keys() else weights  # The original holds the layers' versions.


def _join_projections(weights: dict[str, Any], prefix: str, *, packed: bool) -> None:
    matrices = {part: weights.pop(f"{prefix}{part}linear.weight") for part in "qkv"}
    if packed:
        weights[f"{prefix}in_proj_weight"] = torch.cat(list(matrices.values()))
    else:
        weights.update({f"{prefix}{part}_proj_weight": matrix for part, matrix in matrices.items()})
    if f"{prefix}qlinear.bias" in weights:
        weights[f"{prefix}in_proj_bias"] = torch.cat([weights.pop(f"{prefix}{p}linear.bias") for p in "qkv"])
    for part in "kv":
        if f"{prefix}seq_bias_{part}.bias" in weights:
            weights[f"{prefix}bias_{part}"] = weights.pop(f"{prefix}seq_bias_{part}.bias").view(1, 1, -1)

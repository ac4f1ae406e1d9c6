"""Llama-3.2-1B with random weights, and the rows on which its step is predicted and measured."""

from typing import Any, NamedTuple

import torch
import transformers

from dpgrad.cli.finetune.models import checkpoint_activations

FULL = {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 128256}
NARROW = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64}
LAYERS = 16
MOST_LAUNCHES = 1.4  # Over the non-private step's.


class Row(NamedTuple):
    """`precision` is "bfloat16" for such weights, or "autocast" for float32 ones."""

    records: int
    length: int
    precision: str
    goal: float  # For the time over the non-private step's.

    def __str__(self) -> str:
        return f"{self.records}×{self.length}, {self.precision}"


ROWS = [
    Row(8, 512, "bfloat16", 1.15),
    Row(8, 512, "autocast", 1.12),
    Row(1, 4096, "bfloat16", 1.10),
    Row(1, 4096, "autocast", 1.08),
]


def llama(sizes: dict[str, int], layers: int, precision: str, *, checkpointed: bool = False) -> Any:
    shape = {"num_hidden_layers": layers, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(
        use_cache=False, tie_word_embeddings=True, max_position_embeddings=8192, **shape, **sizes
    )
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    if checkpointed:
        checkpoint_activations(model)
    return model.train()

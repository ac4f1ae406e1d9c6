"""What is timed on a GPU: models with random weights, and how their steps are taken."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from benchmarks.gpu.llama import FULL, LAYERS, NARROW, ROWS, Row, llama

Record = dict[str, Tensor]


@dataclass(frozen=True)
class Workload:
    """`model(full)` is small unless `full`. `record(model, full)` makes one record for it."""

    title: str
    model: Callable[[bool], Any]
    record: Callable[[Any, bool], Record]
    records: int  # In a microbatch.
    microbatches: int = 1
    autocast: bool = False
    updates: bool = False  # Or a plain loop.
    goal: float | None = None


def _llama(precision: str, full: bool, **options: Any) -> Any:
    return llama(*((FULL, LAYERS) if full else (NARROW, 1)), precision, **options)


def _with_lora(full: bool) -> Any:
    import peft

    return peft.get_peft_model(_llama("bfloat16", full), peft.LoraConfig(r=16, target_modules="all-linear"))


def _experts(full: bool) -> Any:
    """Four of Qwen3-30B-A3B's layers, with half of their experts."""
    small = NARROW | {"moe_intermediate_size": 16, "num_hidden_layers": 1, "num_experts": 8, "head_dim": 4}
    sizes = {"vocab_size": 32768, "num_hidden_layers": 4, "num_experts": 64, "head_dim": 128}
    config = transformers.Qwen3MoeConfig(use_cache=False, **sizes if full else small)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def _encoder(auto: str, kind: str, full: bool) -> Any:
    small = {"hidden_size": 24, "intermediate_size": 24, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(kind, **{} if full else small)
    return getattr(transformers, auto).from_config(config).train()


def _text(length: int, model: Any, full: bool) -> Record:
    ids = torch.randint(model.config.vocab_size, (length if full else length // 64,))
    return {"input_ids": ids, "labels": ids}


def _labelled_text(model: Any, full: bool) -> Record:
    return _text(128, model, full) | {"labels": torch.randint(2, ())}


def _image(model: Any, full: bool) -> Record:
    return {"pixel_values": torch.randn(3, 224, 224), "labels": torch.randint(2, ())}


def _of(row: Row) -> Workload:
    model, record = partial(_llama, row.precision), partial(_text, row.length)
    return Workload(str(row), model, record, row.records, autocast=row.precision == "autocast", goal=row.goal)


ONE_MICROBATCH = [_of(row) for row in ROWS]

_whole, _512 = partial(_llama, "bfloat16"), partial(_text, 512)
_bert = partial(_encoder, "AutoModelForSequenceClassification", "bert")
_vit = partial(_encoder, "AutoModelForImageClassification", "vit")
_usual = partial(Workload, microbatches=4, updates=True)
# As the trainers and the command take their steps.
BY_UPDATES = [
    _usual("Llama, 16×512", _whole, _512, 16),
    _usual("Llama with LoRA, 16×512", _with_lora, _512, 16),
    _usual("Llama, checkpointed, 16×512", partial(_whole, checkpointed=True), _512, 16),
    _usual("Experts, 16×512", _experts, _512, 16),
    _usual("BERT-base, 256×128", _bert, _labelled_text, 256, autocast=True),
    _usual("ViT-base, 128 images", _vit, _image, 128, autocast=True),
]

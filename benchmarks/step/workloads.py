"""The models and batches. Weights and data are random: neither changes what a step costs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dpgrad.cli.finetune.models import checkpoint_activations


@dataclass(frozen=True)
class Workload:
    title: str
    model: Callable[[], nn.Module]
    data: Callable[[], tuple[Tensor, Tensor]]  # Inputs and targets, one row per record.
    ranks: int = 1
    options: dict[str, Any] = field(default_factory=dict)  # For `make_private`.
    large: bool = False  # Timed for fewer rounds.
    allowances: tuple[int, ...] = ()  # Values of `max_held_bytes` that are measured too, in MB.
    records_by_user: tuple[int, ...] = ()  # If the units are users: how many records each has.


class Logits(nn.Module):
    """A transformers model as a function from inputs to logits, so that all contenders share one loss."""

    def __init__(self, model: Any, positions: bool = False) -> None:
        super().__init__()
        self.model, self.positions = model, positions

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.positions:
            return self.model(inputs).logits
        # Opacus needs one row of position ids per record.
        ids = torch.arange(inputs.shape[1], device=inputs.device).repeat(len(inputs), 1)
        return self.model(inputs, position_ids=ids).logits


def _transformer(auto: str, kind: str, **config: Any) -> Any:
    import transformers

    return getattr(transformers, auto).from_config(transformers.AutoConfig.for_model(kind, **config))


def llama(layers: int = 3, vocabulary: int = 8192, *, tied: bool = False, **config: Any) -> Logits:
    sizes = {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
    }
    shape = {"num_hidden_layers": layers, "vocab_size": vocabulary, "tie_word_embeddings": tied}
    return Logits(_transformer("AutoModelForCausalLM", "llama", use_cache=False, **sizes | shape | config))


smol = partial(llama, 30, 49152, tied=True)
billion = partial(
    llama,
    16,
    128256,
    tied=True,
    hidden_size=2048,
    intermediate_size=8192,
    num_attention_heads=32,
    num_key_value_heads=8,
)


def narrow(kind: str, layers: int = 4, vocabulary: int = 8192, **config: Any) -> Logits:
    sizes = {
        "hidden_size": 384,
        "intermediate_size": 1024,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
    }
    shape = {"num_hidden_layers": layers, "vocab_size": vocabulary, "head_dim": 64}
    return Logits(_transformer("AutoModelForCausalLM", kind, use_cache=False, **sizes | shape | config))


def with_lora(build: Callable[[], Logits]) -> Logits:
    import peft

    return Logits(peft.get_peft_model(build().model, peft.LoraConfig(r=16, target_modules="all-linear")))


def checkpointed(build: Callable[[], Logits]) -> Logits:
    model = build()
    checkpoint_activations(model.model)
    return model


def gpt2() -> Logits:
    return Logits(_transformer("AutoModelForCausalLM", "gpt2", use_cache=False), positions=True)


def bert() -> Logits:
    return Logits(_transformer("AutoModelForSequenceClassification", "bert"), positions=True)


def vit() -> Logits:
    return Logits(_transformer("AutoModelForImageClassification", "vit", num_labels=10))


def small_cnn() -> nn.Module:
    """Tramèr and Boneh's Tanh network for 28×28 images."""
    return nn.Sequential(
        nn.Conv2d(1, 16, 8, stride=2, padding=2),
        nn.Tanh(),
        nn.MaxPool2d(2, 1),
        nn.Conv2d(16, 32, 4, stride=2),
        nn.Tanh(),
        nn.MaxPool2d(2, 1),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 32),
        nn.Tanh(),
        nn.Linear(32, 10),
    )


class Residual(nn.Module):
    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(_normed(before, after, 3, stride), nn.ReLU(), _normed(after, after, 3, 1))
        self.skip = nn.Identity() if before == after else _normed(before, after, 1, stride)

    def forward(self, inputs: Tensor) -> Tensor:
        return (self.body(inputs) + self.skip(inputs)).relu()


def _normed(before: int, after: int, kernel: int, stride: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False), nn.GroupNorm(32, after)
    )


def resnet18() -> nn.Module:
    layers = [_normed(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    for before, after in [(64, 64), (64, 128), (128, 256), (256, 512)]:
        layers += [Residual(before, after, after // before), Residual(after, after, 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10))


def text(
    records: int, length: int, vocabulary: int = 8192, classes: int | None = None
) -> tuple[Tensor, Tensor]:
    ids = torch.randint(vocabulary, (records, length + 1))
    return ids[:, :-1], ids[:, 1:] if classes is None else torch.randint(classes, (records,))


def images(records: int, channels: int, side: int) -> tuple[Tensor, Tensor]:
    return torch.randn(records, channels, side, side), torch.randint(10, (records,))


_text, _smol_text = partial(text, 16, 128), partial(text, 16, 128, 49152)
_checkpointed = partial(checkpointed, partial(narrow, "llama", 8)), partial(text, 4, 512)
_experts = {"num_experts": 16, "moe_intermediate_size": 384, "num_experts_per_tok": 2}
TABLE = {
    "llama-16x128": Workload("3-layer Llama, 16×128", llama, _text),
    "llama-4x512": Workload("3-layer Llama, 4×512", llama, partial(text, 4, 512)),
    "llama-1x2048": Workload("3-layer Llama, 1×2048", llama, partial(text, 1, 2048)),
    "users": Workload("3-layer Llama, 4 users of 4×128", llama, _text, records_by_user=(4,) * 4),
    "users-unequal": Workload(
        "3-layer Llama, 7 users of 1 to 4×128", llama, _text, records_by_user=(4, 3, 3, 2, 2, 1, 1)
    ),
    "checkpointed-auto": Workload(
        "Narrow 8-layer Llama, checkpointed, 4×512", *_checkpointed, allowances=(0, 100, 150, 200)
    ),
    "checkpointed-per-layer": Workload(
        "The same, with per-layer bounds", *_checkpointed, options={"clipping": "per_layer"}
    ),
    "experts": Workload(
        "Narrow Qwen3-MoE, 2 of 16 experts, 16×128", partial(narrow, "qwen3_moe", **_experts), _text
    ),
    "gemma": Workload(
        "Narrow Gemma3, vocabulary 32,768, 16×128",
        partial(narrow, "gemma3_text", vocabulary=32768),
        partial(text, 16, 128, 32768),
    ),
    "lora": Workload("Narrow Llama with LoRA, 16×128", partial(with_lora, partial(narrow, "llama")), _text),
    "smol": Workload("SmolLM2-135M, 16×128", smol, _smol_text, large=True),
    "smol-fsdp": Workload("SmolLM2-135M, 16×128, two FSDP2 ranks", smol, _smol_text, ranks=2, large=True),
    "smol-lora": Workload("SmolLM2-135M with LoRA, 16×128", partial(with_lora, smol), _smol_text, large=True),
    "gpt2": Workload("GPT-2, 16×128", gpt2, partial(text, 16, 128, 50257), large=True),
    "bert": Workload("BERT-base, 16×128", bert, partial(text, 16, 128, 30522, 2), large=True),
    "vit": Workload("ViT-base, 11 images of 197 tokens", vit, partial(images, 11, 3, 224), large=True),
    "cnn": Workload("Small CNN, 2048 images of 28×28", small_cnn, partial(images, 2048, 1, 28)),
    "resnet": Workload("ResNet-18 (GroupNorm), 16 images of 224×224", resnet18, partial(images, 16, 3, 224)),
    "checkpointed": Workload(
        "6-layer Llama, checkpointed, 1×2048, two passes",
        partial(checkpointed, partial(llama, 6)),
        partial(text, 1, 2048),
        options={"strategy": "two_pass"},
        large=True,
    ),
    "small": Workload("3-layer Llama, 4×128", llama, partial(text, 4, 128)),
    "batch-x10": Workload("3-layer Llama, 40×128", llama, partial(text, 40, 128), large=True),
    "length-x10": Workload("3-layer Llama, 4×1280", llama, partial(text, 4, 1280), large=True),
}
ON_REQUEST = {"llama-1b": Workload("Llama 1B, 8×1024", billion, partial(text, 8, 1024, 128256))}
WORKLOADS = TABLE | ON_REQUEST

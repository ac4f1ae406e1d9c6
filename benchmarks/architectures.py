"""Tries transformers architectures, unmodified and with their own loss, against the float64 one-record loop.

Prints a Markdown table. Exits with an error if any result is wrong, or ends in anything but a refusal.
"""

import argparse
import sys
import warnings
from typing import Any

import torch
import transformers

import dpgrad
from tests.support import models, reference

CAUSAL, MASKED, PAIRS = "AutoModelForCausalLM", "AutoModelForMaskedLM", "AutoModelForSeq2SeqLM"
TEXT, IMAGE = "AutoModelForSequenceClassification", "AutoModelForImageClassification"
TASKS = {
    CAUSAL: "causal LM",
    MASKED: "masked LM",
    PAIRS: "sequence to sequence",
    TEXT: "text classifier",
    IMAGE: "image classifier",
}

# Each configuration takes those of these that it has.
SMALL = {
    **models.DECODER,
    **dict.fromkeys(["encoder_layers", "decoder_layers", "num_layers", "num_decoder_layers"], 2),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "ffn_dim", "d_ff", "hidden_dim", "d_inner"], 24),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "embedding_size"], 8),
    **dict.fromkeys(["num_experts", "num_local_experts", "head_dim", "d_kv", "d_head", "rotary_dim"], 4),
    **dict.fromkeys(["word_embed_proj_dim", "pooler_hidden_size"], 16),
    "num_experts_per_tok": 2,
    "decoder_start_token_id": 1,
    "image_size": 16,
    "patch_size": 4,
}
STAGES = {"depths": [1, 1], "hidden_sizes": [8, 16], "num_stages": 2}
ARCHITECTURES: list[tuple[str, str, dict[str, Any]]] = [
    *[
        (kind, CAUSAL, {})
        for kind in ["qwen2", "gemma", "gemma2", "phi", "phi3", "olmo2", "granite", "cohere", "starcoder2"]
    ],
    *[
        (kind, CAUSAL, {})
        for kind in [
            "stablelm",
            "gpt_neox",
            "gptj",
            "opt",
            "bloom",
            "falcon",
            "qwen2_moe",
            "qwen3_moe",
            "olmoe",
        ]
    ],
    ("gpt_oss", CAUSAL, {}),
    ("mamba", CAUSAL, {"state_size": 4, "intermediate_size": 32}),
    *[(kind, MASKED, {}) for kind in ["roberta", "distilbert", "albert", "electra", "mpnet", "modernbert"]],
    ("deberta-v2", TEXT, {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
    ("xlnet", TEXT, {}),
    *[(kind, PAIRS, {}) for kind in ["bart", "mt5", "pegasus", "marian"]],
    ("deit", IMAGE, {"architectures": ["DeiTForImageClassification"]}),
    ("dinov2", IMAGE, {}),
    (
        "swin",
        IMAGE,
        {"embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 2, "patch_size": 2},
    ),
    ("convnext", IMAGE, STAGES),
    ("convnextv2", IMAGE, STAGES),
    ("resnet", IMAGE, STAGES),
]


def small_model(kind: str, auto: str, extra: dict[str, Any]) -> Any:
    default = transformers.AutoConfig.for_model(kind)
    computed = {name for name in SMALL if isinstance(getattr(type(default), name, None), property)}
    config = {name: value for name, value in SMALL.items() if name not in computed and hasattr(default, name)}
    for name, value in default.to_dict().items():
        if any(word in name for word in ("drop", "jitter")) and isinstance(value, float):
            config[name] = 0.0
    if "num_experts_per_tok" in config:
        config["experts_implementation"] = "eager"  # The grouped kernel has no float64.
    if kind in ("swin", "convnext", "convnextv2", "resnet"):
        config = {
            name: value
            for name, value in config.items()
            if name not in models.DECODER and name != "num_layers"
        }
    return models.built(auto, kind, **config | extra)


def batch_for(auto: str) -> dict[str, torch.Tensor]:
    classes = torch.arange(5) % 2
    if auto == IMAGE:
        return {"pixel_values": torch.randn(5, 3, 16, 16, dtype=torch.float64), "labels": classes}
    return models.tokens() | ({"labels": classes} if auto == TEXT else {})


def outcome(model: Any, batch: dict[str, torch.Tensor]) -> tuple[str, str]:
    try:
        dpgrad.ModuleValidator.validate(model, strict=True)
        gradients = reference.record_gradients(model, models.own_loss, batch)
        bound = reference.norms_of(gradients).median().item()
        private, optimizer, loader = reference.made_private(model, batch, bound)
        reference.run_epoch(private, optimizer, loader, models.own_loss)
    except dpgrad.PrivacyError as error:
        return "refused", str(error).split(". ")[0]
    expected = reference.clipped_sum(gradients, bound)
    found = {name: 5 * gradient for name, gradient in reference.gradients_of(private).items()}
    error = reference.distance(found, expected) / reference.distance(
        expected, {n: 0 * v for n, v in expected.items()}
    )
    slower = sorted({cls for _, cls, method in private._tracker.plans.methods() if "fallback" in method})
    return (
        "exact" if error <= 1e-6 else f"WRONG by {error:.1e}",
        f"Fallback: {', '.join(slower)}" if slower else "",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help="model types to try (default: all)")
    kinds = parser.parse_args().kinds
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    print("| Architecture | Task | Result | Note |\n|---|---|---|---|")
    results = []
    for kind, auto, extra in ARCHITECTURES:
        if kind in kinds or not kinds:
            try:
                result, note = outcome(small_model(kind, auto, extra), batch_for(auto))
            except Exception as error:
                result, note = "ERROR", repr(error)[:200]
            results.append(result)
            print(f"| {kind} | {TASKS[auto]} | {result} | {note} |", flush=True)
    print(f"\n{results.count('exact')} exact and {results.count('refused')} refused, of {len(results)}.")
    sys.exit(not set(results) <= {"exact", "refused"})


if __name__ == "__main__":
    main()

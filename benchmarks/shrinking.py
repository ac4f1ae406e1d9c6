"""Small configurations of any transformers model, made by the names of its settings."""

import contextlib
from collections.abc import Iterator
from typing import Any

import transformers

from tests.support import models

_SIZES = {
    2: "num_hidden_layers encoder_layers decoder_layers num_layers num_decoder_layers num_encoder_layers "
    "n_layer n_layers depth num_experts_per_tok moe_topk moe_k top_k_experts num_key_value_heads "
    "num_kv_heads linear_num_key_heads index_n_heads",
    4: "num_attention_heads encoder_attention_heads decoder_attention_heads n_head n_heads num_heads "
    "num_encoder_attention_heads num_decoder_attention_heads num_experts num_local_experts n_routed_experts "
    "moe_num_experts state_size mamba_d_state ssm_state_size linear_num_value_heads linear_key_head_dim "
    "linear_value_head_dim chunk_size mamba_chunk_size index_topk swa_num_attention_heads zero_expert_num",
    8: "head_dim d_kv d_head dim_head rotary_dim qk_rope_head_dim qk_nope_head_dim v_head_dim kv_channels "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "kv_lora_rank q_lora_rank hidden_size_per_layer_input global_head_dim index_head_dim attention_head_size "
    "mamba_n_heads mamba_num_heads mamba_d_head mamba_head_dim swa_head_dim",
    24: "intermediate_size encoder_ffn_dim decoder_ffn_dim ffn_dim d_ff dff hidden_dim d_inner "
    "ffn_hidden_size feed_forward_size dim_ff intermediate_size_mlp dense_intermediate_size",
    32: "hidden_size d_model n_embd dim emb_dim embedding_size embedding_dim word_embed_proj_dim lru_width "
    "pooler_hidden_size attention_hidden_size input_embedding_size output_embedding_size entity_emb_size",
    models.VOCABULARY: "vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size "
    "vocab_size_per_layer_input entity_vocab_size encoder_hash_byte_group_vocab",
    128: "max_position_embeddings n_positions",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace n_shared_experts",
    0: "num_kv_shared_layers",
}
SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_LAYERS = [name for name in SMALL if "layer" in name and SMALL[name] == 2]
# Settings that some models leave empty by default, and cannot run without.
_NEEDED = {name for name in SMALL if "expert" in name} | {"head_dim", "num_key_value_heads", "vocab_size"}
# The grouped kernel for experts has no float64.
_EXTRA = {"decoder_start_token_id": 1, "default_language": "en_XX", "experts_implementation": "eager"}
# Tried in turn, because the settings of some models must agree with each other.
_VARIANTS: list[dict[str, Any]] = [
    {},
    {"num_key_value_heads": 4},
    {"num_key_value_heads": 4, "head_dim": None},
    {"num_heads": 8, "n_groups": 1, "mamba_d_ssm": 64, "intermediate_size": 64},
    dict.fromkeys(_LAYERS) | {"num_key_value_heads": 4},
    dict.fromkeys(_LAYERS),
    {"hidden_size": 128, "head_dim": None, "num_attention_heads": 2, "num_heads": 2, "embedding_dim": 128},
    {"num_key_value_heads": 4, "qk_head_dim": 16, "any other": 32},
    {"num_key_value_heads": 4, "head_dim": 16, "any other": 32},
    {"num_experts_per_tok": 1},
]


def small_configs(kind: str) -> Iterator[Any]:
    for variant in _VARIANTS:
        for derive in (False, True):
            with contextlib.suppress(Exception):
                default = transformers.AutoConfig.for_model(kind)
                settings = _shrunk(default.to_dict(), SMALL | variant, derive=derive)
                settings.pop("model_type", None)
                yield type(default)(**settings | _EXTRA)


def _shrunk(settings: dict[str, Any], sizes: dict[str, Any], *, derive: bool) -> dict[str, Any]:
    """With `derive`, the lists that have an entry for each layer are left for the model to make."""
    layers = next((settings[name] for name in _LAYERS if isinstance(settings.get(name), int)), None)
    kept = sizes["num_hidden_layers"] or layers
    small = {}
    for name, value in settings.items():
        if name == "per_layer_config" and kept != layers:
            continue
        if isinstance(value, dict) and (name.endswith("config") or "model_type" in value):
            value = _shrunk(value, sizes, derive=derive)
        elif sizes.get(name) is not None and (type(value) is int or (value is None and name in _NEEDED)):
            value = value if value == 0 else sizes[name]
        elif type(value) is int and value >= 128 and "any other" in sizes and "token" not in name:
            value = sizes["any other"]
        elif isinstance(value, float) and any(word in name for word in ("drop", "jitter")):
            value = 0.0
        elif name.endswith("token_id") and not isinstance(value, list):
            value = {"pad_token_id": 0, "eos_token_id": 2}.get(
                name, 1 if "start" in name or "bos" in name else 40
            )
        elif name == "use_cache":
            value = False
        elif name.endswith("token_id"):
            value = 2
        elif isinstance(value, list) and len(value) == layers:
            if derive:
                continue
            value = [sizes[name]] * layers if sizes.get(name) else value
            kinds = list(dict.fromkeys(map(repr, value)))
            firsts = [value[list(map(repr, value)).index(one)] for one in kinds]
            value = value if kept == layers else (firsts * kept)[:kept]
        small[name] = value
    return small

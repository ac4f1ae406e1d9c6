"""Small transformers models, and padded batches for them."""

import torch
import transformers

VOCABULARY = 48
DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def built(auto, kind, **config):
    """A float64 model in training mode, with no weight left at zero or one."""
    torch.manual_seed(0)
    model = getattr(transformers, auto).from_config(transformers.AutoConfig.for_model(kind, **config))
    return shaken(model)


def shaken(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model.double().train()


def llama(tied=True, **config):
    return built("AutoModelForCausalLM", "llama", **{**DECODER, "tie_word_embeddings": tied, **config})


def one_block(tied=True, **config):
    """For the many cases in which a second block would only repeat the first."""
    return llama(tied, num_hidden_layers=1, **config)


def tokens(records=5, length=7, side="right", seed=0):
    """Records of different lengths, with repeated tokens."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, 12, (records, length), generator=generator)
    lengths = torch.tensor([max(length - row * (1 + length // 8), 2) for row in range(records)])
    mask = torch.arange(length) < lengths[torch.randperm(records, generator=generator), None]
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def own_loss(model, batch):
    return model(**batch).loss


NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
ENCODER = {name: value for name, value in DECODER.items() if name != "num_key_value_heads"} | NO_DROPOUT


def causal(kind, **config):
    return built("AutoModelForCausalLM", kind, **DECODER | config)


def gpt2():
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32, "vocab_size": VOCABULARY}
    dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    return built("AutoModelForCausalLM", "gpt2", bos_token_id=1, eos_token_id=2, **sizes, **dropout)


def mixtral(**config):
    return causal("mixtral", num_local_experts=4, experts_implementation="eager", **config)


def bert(auto, **config):
    return built(auto, "bert", **ENCODER | config)


def t5():
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 2, "vocab_size": VOCABULARY}
    return built("AutoModelForSeq2SeqLM", "t5", dropout_rate=0.0, decoder_start_token_id=0, **sizes)


def vision(kind="vit", **config):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    shape = {"image_size": 8, "patch_size": 4, "num_labels": 3}
    return built("AutoModelForImageClassification", kind, **sizes | shape | config)


def images(records=5):
    pixels = torch.randn(records, 3, 8, 8, dtype=torch.float64)
    return {"pixel_values": pixels, "labels": torch.arange(records) % 3}

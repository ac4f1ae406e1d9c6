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

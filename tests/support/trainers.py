"""The private trainers on tiny records, and what each one's step should release."""

import copy
import os

import peft
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from datasets import Dataset
from peft.utils.integrations import dequantize_module_weight
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel
from trl import DPOConfig, RewardConfig, SFTConfig

from dpgrad import hf
from tests.support import models, reference

KINDS = ("plain", "sft", "dpo")  # Those for a causal language model.
ALL_KINDS = (*KINDS, "seq2seq", "reward")
WORDS = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(3, models.VOCABULARY))]
NO_CHECKPOINTING = {
    f"{'activation' if hasattr(SFTConfig, 'activation_checkpointing') else 'gradient'}_checkpointing": False
}


def tokenizer():
    words = Tokenizer(WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="w3"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


def records(lengths=(1, 2, 3, 4, 5, 6, 2, 9)):
    """Token ids of a prompt and two answers. The first answer has the length given, and then its end."""
    generator = torch.Generator().manual_seed(1)

    def ids(count):
        return torch.randint(3, models.VOCABULARY, (count,), generator=generator).tolist()

    return [
        {"prompt": ids(1 + row % 3), "chosen": [*ids(length), 2], "rejected": [*ids(1 + row % 4), 2]}
        for row, length in enumerate(lengths)
    ]


def dataset(kind, rows):
    if kind == "plain":
        return [
            {"input_ids": r["prompt"] + r["chosen"], "labels": [-100] * len(r["prompt"]) + r["chosen"]}
            for r in rows
        ]
    if kind == "seq2seq":
        return [{"input_ids": r["prompt"] + r["rejected"], "labels": r["chosen"]} for r in rows]
    names = {"chosen": "completion"} if kind == "sft" else {"chosen": "chosen", "rejected": "rejected"}
    return Dataset.from_list(
        [
            {
                to: "".join(f" {WORDS[id]}" for id in row[of])
                for of, to in {"prompt": "prompt", **names}.items()
            }
            for row in rows
        ]
    )


def bart():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
    sizes = {f"{side}_{name}": size for name, size in sizes.items() for side in ("encoder", "decoder")}
    sizes |= {"vocab_size": models.VOCABULARY, "d_model": 16, "max_position_embeddings": 128}
    return models.built("AutoModelForSeq2SeqLM", "bart", dropout=0.0, pad_token_id=0, bos_token_id=1, **sizes)


def scorer():
    config = models.DECODER | {"num_hidden_layers": 1, "num_labels": 1}
    return models.built("AutoModelForSequenceClassification", "llama", **config)


def model_for(kind):
    return {"seq2seq": bart, "reward": scorer}.get(kind, models.one_block)()


def lora_for(kind):
    return lora(model_for(kind), {"seq2seq": "SEQ_2_SEQ_LM", "reward": "SEQ_CLS"}.get(kind, "CAUSAL_LM"))


def lora(model=None, task="CAUSAL_LM"):
    """Both matrices of each adapter are non-zero."""
    config = peft.LoraConfig(task_type=task, r=2, target_modules=["q_proj", "v_proj", "down_proj", "q", "v"])
    model = peft.get_peft_model(model or models.one_block(), config)
    torch.manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = 0.3 * torch.randn(parameter.shape, dtype=model.dtype)
    return model


def other_llama():
    """A reference for DPO that differs from the model."""
    return models.shaken(models.one_block()).eval()


def trainer_for(kind, folder, model, rows=None, *, privacy=None, given=None, **arguments):
    """By default one step on all the records, without noise, in microbatches of two."""
    rows = rows or records()
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    size = arguments.get("per_device_train_batch_size", 2)
    arguments = {
        "per_device_train_batch_size": size,
        "gradient_accumulation_steps": max(len(rows) // size // ranks, 1),
        "max_steps": 1,
        "learning_rate": 0.0,
        "optim": "sgd",
        "max_grad_norm": 0,
        "bf16": False,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": True,
        **({"ddp_backend": "gloo"} if dist.is_initialized() else {}),
        **arguments,
    }
    given = {"train_dataset": dataset(kind, rows), "processing_class": tokenizer(), **(given or {})}
    if kind == "plain":
        given.setdefault("data_collator", transformers.DataCollatorForSeq2Seq(tokenizer()))
    if kind == "seq2seq":
        given.setdefault("data_collator", transformers.DataCollatorForSeq2Seq(tokenizer(), model))
    if kind == "reward":
        arguments.setdefault("pad_to_multiple_of", None)
    if kind == "dpo" and not isinstance(model, peft.PeftModel) and "peft_config" not in given:
        given.setdefault("ref_model", other_llama())
    trainer, config = {
        "plain": (hf.PrivateTrainer, transformers.TrainingArguments),
        "seq2seq": (hf.PrivateSeq2SeqTrainer, transformers.Seq2SeqTrainingArguments),
        "sft": (hf.PrivateSFTTrainer, SFTConfig),
        "dpo": (hf.PrivateDPOTrainer, DPOConfig),
        "reward": (hf.PrivateRewardTrainer, RewardConfig),
    }[kind]
    privacy = hf.PrivacyArguments(**{"accountant": "rdp", **(privacy or {"noise_multiplier": 0.0})})
    return trainer(model, args=config(str(folder), **arguments), privacy=privacy, **given)


def held_out():
    return [{key: [*ids[:-1], 5, 5, ids[-1]] for key, ids in row.items()} for row in records()[:3]]


def log_probs(model, prompt, answer):
    ids = torch.tensor([prompt + answer])
    logits = model(input_ids=ids).logits[0, len(prompt) - 1 : -1]
    return -F.cross_entropy(logits, ids[0, len(prompt) :], reduction="none")


def answer_loss(chosen, *_):
    return -chosen.mean()


def preference_loss(chosen, rejected, chosen_before, rejected_before):
    return -F.logsigmoid(0.1 * (chosen.sum() - chosen_before.sum() - rejected.sum() + rejected_before.sum()))


def target_loss(model, row):
    (item,) = dataset("seq2seq", [row])
    return model(**{name: torch.tensor([ids]) for name, ids in item.items()}).loss


def rewards(model, row):
    texts = (row["prompt"] + row[name] for name in ("chosen", "rejected"))
    return [model(input_ids=torch.tensor([ids])).logits.squeeze() for ids in texts]


def reward_loss(model, row):
    chosen, rejected = rewards(model, row)
    return -F.logsigmoid(chosen - rejected)


def gradients_by_row(model, loss, rows=None):
    """`loss(model, row)` gets one of the `records`."""
    rows = rows or records()
    return reference.record_gradients(
        model, lambda model, batch: loss(model, rows[batch["row"].item()]), {"row": torch.arange(len(rows))}
    )


def record_gradients(kind, model, rows=None, loss=None):
    """Each record runs by itself, without padding. `loss` takes the answers' log-probabilities."""
    if kind not in KINDS:
        return gradients_by_row(model, target_loss if kind == "seq2seq" else reward_loss, rows)
    loss = loss or (preference_loss if kind == "dpo" else answer_loss)
    before = copy.deepcopy(model).double() if isinstance(model, peft.PeftModel) else other_llama()

    def loss_of(model, row):
        answers = [(row["prompt"], row[name]) for name in ("chosen", "rejected")]
        with torch.no_grad():
            frozen = [log_probs(before, *answer) for answer in answers]
        return loss(*(log_probs(model, *answer) for answer in answers), *frozen)

    return gradients_by_row(model, loss_of, rows)


class Released(transformers.TrainerCallback):
    def __init__(self, trainer):
        self.trainer, self.sums = trainer, []
        trainer.add_callback(self)

    def on_optimizer_step(self, args, *_, **__):
        size = self.trainer.get_total_train_batch_size(args)
        found = reference.gradients_of(self.trainer.model).items()
        self.sums.append({name.replace("_checkpoint_wrapped_module.", ""): size * g for name, g in found})


def released_sum(trainer):
    released = Released(trainer)
    trainer.train()
    assert trainer.privacy_engine.accountant.history == [(0.0, 1.0, trainer.args.max_steps)]
    assert trainer.privacy_engine.report(1e-5)["loss_checked"]
    return released.sums[-1]


def assert_exact(kind, folder, model, tolerance=1e-6, *, loss=None, gradients=None, privacy=None, **options):
    """`gradients` are those of `model` before it was sharded or quantised."""
    gradients = gradients or record_gradients(kind, model, loss=loss)
    bound = reference.norms_of(gradients).median().item()
    privacy = {"noise_multiplier": 0.0, "max_grad_norm": bound, **(privacy or {})}
    trainer = trainer_for(kind, folder, model, privacy=privacy, **options)
    reference.assert_close(released_sum(trainer), reference.clipped_sum(gradients, bound), tolerance)
    return trainer


def join_accelerate():
    ranks = {"LOCAL_RANK": str(dist.get_rank()), "LOCAL_WORLD_SIZE": str(dist.get_world_size())}
    os.environ.update(ranks, MASTER_ADDR="127.0.0.1")


def four_bit(folder, **options):
    """A Llama in 4 bits with LoRA, and its twin with the same values in float32."""
    torch.manual_seed(0)
    sizes = {**models.DECODER, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    twin = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, initializer_range=0.05))
    twin.save_pretrained(folder)
    if dist.is_initialized():
        dist.barrier()
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **options)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
    layers = {name: layer for name, layer in model.named_modules() if type(layer).__name__ == "Linear4bit"}
    assert len(layers) == 7
    for name, layer in layers.items():
        twin.get_submodule(name).weight.data = dequantize_module_weight(layer).float()
    return lora(model), lora(twin)

# %% [markdown]
# # Fine-tune a Llama
#
# A clinic wants a language model that writes in the style of its notes, and gives away little about any one.
# This tutorial fine-tunes SmolLM2-135M, a small Llama, in two ways: every weight, sharded with FSDP2, in a
# loop of your own; then LoRA adapters, through the Hugging Face Trainer. It needs dpgrad's extra `hf`.
#
# As a notebook or with `python`, it runs on one rank. The same file runs on several:
#
#     torchrun --standalone --nproc-per-node 2 tutorials/4_fine_tune_a_llama.py
#
# The run is only a few small steps, to suit a CPU. On real data, use batches of hundreds or thousands of
# records, and hundreds of steps.

# %%
import json
import os
import random
from pathlib import Path

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, TrainingArguments

import dpgrad
from dpgrad.hf import PrivacyArguments, PrivateTrainer

SHORT = os.environ.get("DPGRAD_TUTORIAL") == "short"
MODEL, STEPS, BATCH_SIZE = "HuggingFaceTB/SmolLM2-135M", 2 if SHORT else 6, 16
EPSILON, DELTA = 8.0, 1e-5

device, backend = ("cuda", "nccl") if torch.cuda.is_available() else ("cpu", "gloo")
if device == "cuda":
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
if "RANK" in os.environ:  # Set by torchrun.
    dist.init_process_group(backend)
else:
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
first_rank, ranks = dist.get_rank() == 0, dist.get_world_size()


def say(message):
    if first_rank:
        print(message)


def load_model():
    if SHORT:  # A tiny Llama with random weights, which reads bytes.
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
        return AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=256, use_cache=False, **sizes))
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_cache=False)


# %% [markdown]
# ## The records
#
# The guarantee covers one item of the data set, so one item must hold all of a patient's text. Do not join
# the notes and cut them into blocks of equal length, as is usual for language models: a note would then
# fall into two records. Pad instead, and give the padding the label -100.
#
# These notes are synthetic. Every rank holds all of them, in the same order.

# %%
CASES = [
    ("a dry cough", "rest and fluids"),
    ("heartburn", "omeprazole"),
    ("an itchy rash", "a steroid cream"),
]
encode = (lambda text: list(text.encode())) if SHORT else AutoTokenizer.from_pretrained(MODEL).encode
chance = random.Random(0)


def note():
    complaint, plan = chance.choice(CASES)
    text = f"Patient, {chance.randint(18, 90)}, reports {complaint}. Plan: {plan}."
    return {"input_ids": encode(text)}


def collate(records):
    """Padding goes on the right, where a causal model needs no attention mask."""
    rows = [torch.tensor(record["input_ids"]) for record in records]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "labels": labels}


def on_device(batch):
    return {name: tensor.to(device) for name, tensor in batch.items()}


@torch.no_grad()
def held_out_loss(model):
    model.eval()
    loss = model(**on_device(collate(held_out))).loss.item()
    model.train()
    return loss


notes, held_out = [note() for _ in range(2000)], [note() for _ in range(8)]

# %% [markdown]
# ## Every weight, with FSDP2 and ghost clipping
#
# The order matters: shard, build the optimizer, make private. `shard` applies `fully_shard` to each block;
# a layout of your own works too. The batch size is the expected number of records in a step, over all
# ranks, and the engine deals them out, so there is no `DistributedSampler`.
#
# Ghost clipping needs no setting. The engine finds each record's gradient norm from the layers' inputs and
# backprops, in the one backward pass, and never holds a copy of the model per record.

# %%
llama = dpgrad.shard(load_model())
engine = dpgrad.PrivacyEngine()
model, optimizer, loader = engine.make_private_with_epsilon(
    module=llama,
    optimizer=torch.optim.AdamW(llama.parameters(), lr=3e-4),
    data_loader=DataLoader(notes, batch_size=BATCH_SIZE, collate_fn=collate),
    target_epsilon=EPSILON,
    target_delta=DELTA,
    steps=STEPS,
    max_grad_norm=1.0,
    max_physical_batch_size=16,
)
say(f"Held-out loss before: {held_out_loss(model):.3f}")

# %% [markdown]
# The model's own `.loss` is safe to use: under the engine it is the mean of each record's mean, so that a
# long note cannot change the weight of the others. A large batch arrives as several microbatches, so count
# with `optimizer.steps`, not with the loop.

# %%
while optimizer.steps < STEPS:
    for batch in loader:
        optimizer.zero_grad()
        model(**on_device(batch)).loss.backward()
        optimizer.step()
        if optimizer.steps == STEPS:
            break
say(f"Held-out loss after: {held_out_loss(model):.3f}, at epsilon {engine.get_epsilon(DELTA):.2f}")

# %% [markdown]
# Gather the shards, on every rank, and save an ordinary checkpoint from the first, with a report that
# states the guarantee.

# %%
llama = model.to_standard_module()
weights = get_model_state_dict(llama, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
if first_rank:
    plain = load_model()
    plain.load_state_dict(weights)
    plain.save_pretrained("out/llama-full")
    report = engine.report(unit="one patient's note")
    Path("out/llama-full/privacy.json").write_text(json.dumps(report, indent=2))
    del plain
del llama, model, optimizer, loader, weights

# %% [markdown]
# ## LoRA, through the Trainer
#
# `PrivateTrainer` takes `Trainer`'s arguments, and `privacy`. The expected batch is the size per device,
# times the accumulation steps, times the ranks. Epsilon appears in the log, and the report is saved beside
# the adapters.
#
# This is a second run on the same notes. If you release both models, their budgets add up, as the tutorial
# on accounting shows.

# %%
if "RANK" not in os.environ:
    dist.destroy_process_group()  # Alone, the Trainer expects no process group.

model = get_peft_model(load_model(), LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
trainer = PrivateTrainer(
    model=model,
    args=TrainingArguments(
        output_dir="out/llama-lora",
        per_device_train_batch_size=max(BATCH_SIZE // ranks, 1),
        max_steps=STEPS,
        learning_rate=3e-3,
        logging_steps=2,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=device == "cpu",
    ),
    train_dataset=notes,
    data_collator=collate,
    privacy=PrivacyArguments(target_epsilon=EPSILON, target_delta=DELTA, unit="one patient's note"),
)
trainer.train()
trainer.save_model()
epsilon = trainer.privacy_engine.get_epsilon(DELTA)
say(f"Held-out loss with LoRA: {held_out_loss(model):.3f}, at epsilon {epsilon:.2f}")

if dist.is_initialized():
    last = dist.barrier(async_op=True)  # Kept, so that gloo's threads have nothing to free as Python exits.
    last.wait()
    dist.destroy_process_group()

"""What `lm_loss` saves and costs: a trainer's peak memory, and a step's time beside the usual way's.

Each figure of memory comes from a process of its own. The exit status is 1 if one is above its goal.
"""

import argparse
import contextlib
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import psutil
import torch
import transformers
from torch.utils.data import DataLoader

import dpgrad
from benchmarks.first_step import runs_checks

MOST_MB, WORDS, RECORDS = 600, 49_152, 4
TRAINED = ("all weights, tied", "LoRA")
LOSSES: dict[str, Callable[[Any, Any], torch.Tensor]] = {
    "usual": lambda model, batch: model(**batch).loss,
    "lm_loss": dpgrad.lm_loss,
}


def llama(trained: str, width: int, layers: int, words: int = WORDS) -> Any:
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": width * 8 // 3, "num_attention_heads": width // 32}
    config = transformers.LlamaConfig(
        vocab_size=words, num_hidden_layers=layers, tie_word_embeddings=True, use_cache=False, **sizes
    )
    model: Any = transformers.LlamaForCausalLM(config)
    if trained == "LoRA":
        import peft

        model = peft.get_peft_model(
            model, peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
        )
    return model


def added_by_trainer(trained: str, way: str) -> float:
    """The megabytes by which three steps of `PrivateSFTTrainer` raise the process above its size before."""
    import datasets
    import tokenizers
    import trl

    from dpgrad.hf import PrivacyArguments, PrivateSFTTrainer

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "</s>": 1}, unk_token="<pad>"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="</s>"
    )
    usual = mock.patch("dpgrad.hf.scoring.scored", return_value=None)
    with tempfile.TemporaryDirectory() as folder, usual if way == "usual" else contextlib.nullcontext():
        options = {
            "save_strategy": "no",
            "report_to": [],
            "use_cpu": True,
            "bf16": False,
            "disable_tqdm": True,
        }
        trainer = PrivateSFTTrainer(
            model=llama(trained, 64, 1),
            args=trl.SFTConfig(
                folder, per_device_train_batch_size=RECORDS, max_steps=3, max_length=1024, **options
            ),
            train_dataset=datasets.Dataset.from_dict({"input_ids": torch.randint(2, WORDS, (RECORDS, 1024))}),
            processing_class=tokenizer,
            privacy=PrivacyArguments(noise_multiplier=1.0, target_delta=1e-5),
        )
        before = psutil.Process().memory_info().rss
        trainer.train()
    return (1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e6


def stepper(model: Any, length: int, loss_fn: Callable[[Any, Any], torch.Tensor]) -> Callable[[], float]:
    records = [
        {"input_ids": ids, "labels": ids} for ids in torch.randint(model.config.vocab_size, (RECORDS, length))
    ]
    _, optimizer, _ = dpgrad.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5, fused=True),
        data_loader=DataLoader(records, RECORDS),  # type: ignore[arg-type]
        noise_multiplier=1.0,
        max_grad_norm=1.0,
    )

    def step() -> float:
        start = time.perf_counter()
        list(optimizer.updates(loss_fn))
        torch.get_device_module(model.device).synchronize()
        return time.perf_counter() - start

    return step


def seconds(build: Callable[[], Any], length: int, steps: int = 7) -> dict[str, float]:
    """The median of the steady steps, which the two ways take in turns."""
    steppers = {way: stepper(build(), length, loss_fn) for way, loss_fn in LOSSES.items()}
    turns = [{way: step() for way, step in steppers.items()} for _ in range(steps)]
    steady = [turn for taken, turn in enumerate(turns) if not runs_checks(taken, 1)]
    return {way: statistics.median(turn[way] for turn in steady) for way in LOSSES}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs=2, help=argparse.SUPPRESS)
    if only := parser.parse_args().only:
        print(added_by_trainer(*only))
        return
    print("| Trained | Figure | The usual way | `lm_loss` |", "|---" * 4 + "|", sep="\n")
    most = 0.0
    for trained in TRAINED:
        command = [sys.executable, "-m", "benchmarks.head", "--only", trained]
        usual, ours = (float(subprocess.check_output([*command, way]).split()[-1]) for way in LOSSES)
        print(f"| {trained} | the trainer's peak | {usual:,.0f} MB | {ours:,.0f} MB |", flush=True)
        most = max(most, ours)
    for trained in TRAINED:
        for width, layers, length in ((64, 1, 1024), (576, 3, 256)):
            found = seconds(lambda: llama(trained, width, layers), length)  # noqa: B023
            cells = " | ".join(f"{found[way]:.2f} s" for way in LOSSES)
            print(f"| {trained} | a step at width {width}, {RECORDS}×{length} | {cells} |", flush=True)
    sys.exit(most > MOST_MB)


if __name__ == "__main__":
    main()

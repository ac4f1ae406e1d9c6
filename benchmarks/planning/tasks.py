"""The tasks. Fashion-MNIST is kept out of the fitting."""

import csv
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

import dpgrad
from benchmarks import banking77, fashion_mnist
from benchmarks.step.workloads import small_cnn

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass(frozen=True)
class Task:
    """`score(model, batch)` gives each test record's figure: whether it is right, or its loss."""

    model: Callable[[], nn.Module]
    train: Any
    test: Any
    collate: Callable[[Any], Any]
    loss: Callable[[Any, Any], Tensor]
    score: Callable[[Any, Any], Tensor]
    microbatch: int


def _on_tensors(model: Callable[[], nn.Module], splits: Iterable[Sequence[Tensor]], microbatch: int) -> Task:
    def loss(model: Any, batch: Any) -> Tensor:
        return F.cross_entropy(model(batch[0]), batch[1])

    def is_right(model: Any, batch: Any) -> Tensor:
        return model(batch[0]).argmax(1) == batch[1]

    train, test = (list(zip(*split, strict=True)) for split in splits)
    return Task(model, train, test, default_collate, loss, is_right, microbatch)


def _padded(records: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    ids, labels = ([record[name] for record in records] for name in ("input_ids", "labels"))
    return {
        "input_ids": pad_sequence(ids, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
        "labels": pad_sequence(labels, True, -100) if labels[0].ndim else torch.stack(labels),
    }


def _adapted(model: Any, trained: str, task: str) -> Any:
    if trained == "all":
        return model
    import peft

    config = peft.LoraConfig(task_type=task, r=16, lora_alpha=32, target_modules="all-linear")
    return peft.get_peft_model(model, config)


def banking(folder: Path, trained: str) -> Task:
    splits = [banking77.read_rows(folder / f"banking77_{name}.csv") for name in ("train", "test")]
    classes = sorted({category for _, category in splits[0]})
    texts = [[text for text, _ in rows] for rows in splits]
    labels = [torch.tensor([classes.index(category) for _, category in rows]) for rows in splits]
    if trained == "head":
        embedded = zip((banking77.embed(ENCODER, x) for x in texts), labels, strict=True)
        return _on_tensors(lambda: nn.Linear(384, len(classes), bias=False), embedded, 4096)
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    train, test = (
        [
            {"input_ids": torch.tensor(ids), "labels": label}
            for ids, label in zip(tokenizer(x, truncation=True, max_length=32).input_ids, y, strict=True)
        ]
        for x, y in zip(texts, labels, strict=True)
    )
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    return Task(
        lambda: _adapted(load(ENCODER, num_labels=len(classes), dtype=torch.float32), trained, "SEQ_CLS"),
        train,
        test,
        _padded,
        lambda model, batch: model(**batch).loss,
        lambda model, batch: model(**batch).logits.argmax(1) == batch["labels"],
        1024 if torch.cuda.is_available() else 128,
    )


def e2e(name: str, every: int, folder: Path, trained: str) -> Task:
    """The descriptions, as `dpgrad finetune --text-column ref` reads them. One in `every` is tested."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def records(split: str) -> list[dict[str, Tensor]]:
        with (folder / f"e2e_{split}.csv").open(encoding="utf-8", newline="") as file:
            rows = tokenizer([row["ref"] for row in csv.DictReader(file)]).input_ids
        return [
            dict.fromkeys(["input_ids", "labels"], torch.tensor([*r, tokenizer.eos_token_id])) for r in rows
        ]

    def losses(model: Any, batch: dict[str, Tensor]) -> Tensor:
        logits, targets = model(input_ids=batch["input_ids"]).logits[:, :-1], batch["labels"][:, 1:]
        each = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        return each.view_as(targets).sum(1) / (targets >= 0).sum(1)

    load = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, dtype=torch.float32)
    return Task(
        lambda: _adapted(load(name, use_cache=False), trained, "CAUSAL_LM"),
        records("dev"),
        records("test")[::every],
        _padded,
        dpgrad.lm_loss,
        losses,
        128 if torch.cuda.is_available() else 32,
    )


def fashion(folder: Path, trained: str) -> Task:
    splits = [fashion_mnist.read_split(folder, name).tensors for name in ("train", "t10k")]
    if trained == "all":
        return _on_tensors(lambda: small_cnn().to(memory_format=torch.channels_last), splits, 256)
    return _on_tensors(lambda: nn.Linear(784, 10), [(F.normalize(x.flatten(1)), y) for x, y in splits], 4096)


def banking_from_scratch(folder: Path, trained: str) -> Task:
    """A small network on the frozen encoder's features."""
    head = banking(folder, "head")
    return replace(head, model=lambda: nn.Sequential(nn.Linear(384, 64), nn.Tanh(), nn.Linear(64, 77)))


TASKS: dict[str, Callable[[Path, str], Task]] = {
    "banking77": banking,
    "banking77-mlp": banking_from_scratch,
    "e2e-smollm2": functools.partial(e2e, "HuggingFaceTB/SmolLM2-135M", 32),
    "e2e-pythia": functools.partial(e2e, "EleutherAI/pythia-14m", 12),
    "fashion-mnist": fashion,
}

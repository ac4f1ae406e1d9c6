"""Accuracy with banded and independent noise, at equal epsilon and epochs, each with its own settings."""

import argparse
import copy
import functools
import itertools
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.banking77 import read_rows
from benchmarks.fashion_mnist import DELTA, Batches, accuracy, read_split
from dpgrad import PrivacyEngine

SEEDS = 1, 2, 3  # The search has seed 0.
ENCODER, TOKENS = "sentence-transformers/all-MiniLM-L6-v2", 32


@dataclass
class Task:
    model: Callable[[], nn.Module]
    optimizer: Callable[..., torch.optim.Optimizer]
    train: Batches
    choose_by: TensorDataset
    test: TensorDataset
    steps_by_batch_size: dict[int, int]
    first_rate: float
    schedules: tuple[str, ...]
    epsilon: float = 8.0


def fit(
    task: Task, noise: dict[str, Any], batch_size: int, schedule: str, rate: float, seed: int
) -> tuple[nn.Module, int]:
    torch.manual_seed(seed)
    model, steps = task.model(), task.steps_by_batch_size[batch_size]
    model, optimizer, loader = PrivacyEngine().make_private_with_epsilon(
        module=model,
        optimizer=task.optimizer(model.parameters(), lr=rate),
        data_loader=task.train.loader(batch_size),
        target_epsilon=task.epsilon,
        target_delta=DELTA,
        steps=steps,
        max_grad_norm=1.0,
        **noise,
        noise_generator=torch.Generator().manual_seed(seed),  # Only because the data is public.
    )
    for inputs, labels in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), steps):
        if schedule == "decaying":
            optimizer.param_groups[0]["lr"] = rate * (1 - optimizer.steps / steps)
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return model.to_standard_module(), optimizer.noise_bands


def search(task: Task, noise: dict[str, Any]) -> tuple[int, str, float]:
    """For each batch size and schedule, double or halve the learning rate until both neighbours are worse."""
    scores: dict[tuple[int, str, float], float] = {}
    rate = task.first_rate
    for setting in itertools.product(task.steps_by_batch_size, task.schedules):
        while untried := [near for near in (rate, 2 * rate, rate / 2) if (*setting, near) not in scores]:
            tried = (*setting, untried[0])
            scores[tried] = accuracy(fit(task, noise, *tried, 0)[0], task.choose_by)
            print("  batch {}, {} lr {:g}: {:.2%}".format(*tried, scores[tried]), flush=True)
            rate = max((key for key in scores if key[:2] == setting), key=scores.__getitem__)[2]
    return max(scores, key=scores.__getitem__)


def softmax_regression(folder: Path) -> Task:
    train, test = read_split(folder, "train"), read_split(folder, "t10k")
    model = lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, 10))  # noqa: E731
    return Task(model, torch.optim.SGD, train, train, test, {59: 1024}, 1.0, ("constant", "decaying"))


class Top(nn.Module):
    """The encoder's last block, and a head on the mean of its tokens. An input's last feature is its mask."""

    def __init__(self, block: nn.Module, width: int, classes: int) -> None:
        super().__init__()
        self.block, self.head = copy.deepcopy(block), nn.Linear(width, classes)

    def forward(self, inputs_BTD: Tensor) -> Tensor:
        mask_BT1 = inputs_BTD[..., -1:]
        tokens_BTD = self.block(inputs_BTD[..., :-1], mask_BT1.bool().mT[:, None])
        return self.head((tokens_BTD * mask_BT1).sum(1) / mask_BT1.sum(1))


@torch.no_grad()
def transformer(train_file: Path, test_file: Path) -> Task:
    """The frozen blocks' outputs are computed once. No text affects another's."""
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(ENCODER)
    encoder = AutoModel.from_pretrained(ENCODER, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    block, encoder.encoder.layer = encoder.encoder.layer[-1], encoder.encoder.layer[:-1]
    splits = read_rows(train_file), read_rows(test_file)
    classes = sorted({category for _, category in splits[0]})

    def encoded(rows: list[tuple[str, str]]) -> tuple[Tensor, Tensor]:
        parts: list[Any] = []
        for texts in DataLoader([text for text, _ in rows], 256):
            batch = tokenizer(
                texts, padding="max_length", truncation=True, max_length=TOKENS, return_tensors="pt"
            )
            parts.append(
                torch.cat([encoder(**batch).last_hidden_state, batch["attention_mask"][..., None]], 2)
            )
        return torch.cat(parts), torch.tensor([classes.index(category) for _, category in rows])

    known, test = (Batches(*encoded(rows)) for rows in splits)
    order = torch.randperm(len(known), generator=torch.Generator().manual_seed(0))
    held_out, train = Batches(*known[order[:1000]]), Batches(*known[order[1000:]])
    model = functools.partial(Top, block, encoder.config.hidden_size, len(classes))
    steps = {size: round(len(train) / size) for size in (64, 256, 1024)}
    return Task(model, torch.optim.Adam, train, held_out, test, steps, 0.008, ("decaying",))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.banded_accuracy", description=__doc__)
    parser.add_argument("data", type=Path, nargs="+", help="Fashion-MNIST's folder, or Banking77's two files")
    paths = parser.parse_args().data
    try:
        task = softmax_regression(*paths) if len(paths) == 1 else transformer(*paths)
    except (OSError, KeyError) as error:
        parser.error(f"Cannot read the data: {error}")
    for noise in ({}, {"noise_bands": "auto"}):
        size, schedule, rate = search(task, noise)
        runs = [fit(task, noise, size, schedule, rate, seed) for seed in SEEDS]
        scores = [accuracy(model, task.test) for model, _ in runs]
        each = ", ".join(f"{score:.2%}" for score in scores)
        settings = f"{runs[0][1]} bands, batch {size}, {schedule} lr {rate:g}"
        print(f"{settings}: {statistics.mean(scores):.2%} ({each})", flush=True)


if __name__ == "__main__":
    main()

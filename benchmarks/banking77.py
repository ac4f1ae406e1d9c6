"""Banking77 accuracy of a linear head on a frozen sentence encoder, with and without privacy."""

import argparse
import csv
import statistics
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

from benchmarks.fashion_mnist import DELTA, Batches, accuracy
from dpgrad import PrivacyEngine

BATCH_SIZE, EPOCHS, HELD_OUT, SEEDS = 2048, 40, 1000, 3
LEARNING_RATES = (0.01, 0.03, 0.1, 0.3, 1.0)


@torch.no_grad()
def embed(encoder_name: str, texts: list[str]) -> Tensor:
    """The mean of each text's token vectors, at unit length. No text affects another's."""
    tokenizer, encoder = AutoTokenizer.from_pretrained(encoder_name), AutoModel.from_pretrained(encoder_name)
    vectors = torch.empty(len(texts), encoder.config.hidden_size)
    for rows in torch.tensor([len(text) for text in texts]).argsort().split(64):
        batch = tokenizer([texts[row] for row in rows], padding=True, truncation=True, return_tensors="pt")
        tokens = encoder(**batch).last_hidden_state * batch["attention_mask"][..., None]
        vectors[rows] = F.normalize(tokens.sum(1))
    return vectors


def fit(data: Batches, classes: int, epsilon: float | None, rate: float, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    head = nn.Linear(data.tensors[0].shape[1], classes, bias=False)
    optimizer, loader = torch.optim.Adam(head.parameters(), rate), data.loader(BATCH_SIZE)
    if epsilon is not None:
        head, optimizer, loader = PrivacyEngine().make_private_with_epsilon(
            module=head,
            optimizer=optimizer,
            data_loader=loader,
            target_epsilon=epsilon,
            target_delta=DELTA,
            epochs=EPOCHS,
            max_grad_norm=0.5,
            noise_generator=torch.Generator().manual_seed(seed),  # Only because the data is public.
        )
    for _ in range(EPOCHS):
        for vectors, labels in loader:
            optimizer.zero_grad()
            F.cross_entropy(head(vectors), labels).backward()
            optimizer.step()
    return head


def read_rows(path: Path) -> list[tuple[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return [(row["text"], row["category"]) for row in csv.DictReader(file)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.banking77", description=__doc__)
    parser.add_argument("train", type=Path, help="a CSV file with the columns text and category")
    parser.add_argument("test", type=Path, help="another")
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    options = parser.parse_args()
    try:
        splits = read_rows(options.train), read_rows(options.test)
    except (OSError, KeyError) as error:
        parser.error(f"Expected two CSV files with the columns text and category: {error}")

    classes = sorted({category for rows in splits for _, category in rows})
    train, test = (
        Batches(
            embed(options.encoder, [text for text, _ in rows]),
            torch.tensor([classes.index(category) for _, category in rows]),
        )
        for rows in splits
    )
    order = torch.randperm(len(train), generator=torch.Generator().manual_seed(0))
    held_out, rest = Batches(*train[order[:HELD_OUT]]), Batches(*train[order[HELD_OUT:]])
    for epsilon in (3.0, 8.0, None):
        tried = {
            rate: accuracy(fit(rest, len(classes), epsilon, rate, 0), held_out) for rate in LEARNING_RATES
        }
        rate = max(tried, key=tried.__getitem__)
        scores = [accuracy(fit(train, len(classes), epsilon, rate, seed), test) for seed in range(SEEDS)]
        print("without privacy" if epsilon is None else f"epsilon {epsilon:g}")
        print("  held out:", ", ".join(f"{score:.1%} at lr {lr:g}" for lr, score in tried.items()))
        each = ", ".join(f"{score:.1%}" for score in scores)
        print(f"  test, at lr {rate:g}: {statistics.mean(scores):.1%} (the mean of {each})", flush=True)


if __name__ == "__main__":
    main()

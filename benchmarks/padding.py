"""Real tokens a second in the step of `dpgrad finetune`, and without privacy on random microbatches.

Both take the same records, model and collate function. The private steps include their checks. The exit
status is 1 if they are slower, or if too many of their positions are padding.
"""

import argparse
import csv
import functools
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.utils.data import DataLoader

import dpgrad
from dpgrad.cli.finetune.batches import collate
from dpgrad.cli.records import Pair
from dpgrad.cli.tokens import Encoder, Tokens
from dpgrad.training.loader import collated

BATCH, MICROBATCH, MOST_PADDING = 256, 16, 0.08


def counted(records: list[Tokens]) -> dict[str, Any]:
    return collate(records, None) | {"lengths": torch.tensor([len(record.ids) for record in records])}


def optimizer_for(model: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), 1e-5, fused=True)


def note(counts: Counter[str], batch: dict[str, Any]) -> None:
    counts.update(real=int(batch["lengths"].sum()), positions=batch["labels"].numel())


def non_private(
    model: Any, records: Any, counts: Counter[str], autocast: Callable[..., Any]
) -> Iterator[None]:
    optimizer = optimizer_for(model)
    for number, batch in enumerate(DataLoader(records, MICROBATCH, shuffle=True, collate_fn=counted), 1):
        note(counts, batch)
        inputs = {name: batch[name].to(model.device, non_blocking=True) for name in ("input_ids", "labels")}
        (autocast(model)(**inputs, use_cache=False).loss * MICROBATCH / BATCH).backward()
        if number * MICROBATCH % BATCH == 0:
            optimizer.step()
            optimizer.zero_grad()
            yield


def made_private(model: Any, records: Any, collate_fn: Callable[..., Any]) -> Any:
    """Under one seed, every such run draws the same batches."""
    return dpgrad.PrivacyEngine().make_private(
        module=model,
        optimizer=optimizer_for(model),
        data_loader=DataLoader(records, BATCH, collate_fn=collate_fn),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        max_physical_batch_size=MICROBATCH,
        noise_generator=torch.Generator().manual_seed(1),
    )


def private_counts(records: Any) -> Iterator[Counter[str]]:
    """For each step of an epoch, from a run on a stand-in. A loss that counted would keep state."""
    loader = made_private(torch.nn.Linear(1, 1), records, counted)[2]
    counts = Counter[str]()
    for made, microbatch in collated(loader):
        note(counts, made.batch)
        if microbatch.last:
            yield counts
            counts = Counter()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a CSV file, such as the E2E challenge's development set")
    parser.add_argument("--columns", nargs=2, default=["mr", "ref"], help="the prompt's and the response's")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    parser.add_argument("--steps", type=int, default=2)
    options = parser.parse_args()
    encoder = Encoder(transformers.AutoTokenizer.from_pretrained(options.model))
    with options.data.open(encoding="utf-8", newline="") as file:
        records = [
            encoder.encode(Pair(*(row[name] for name in options.columns))) for row in csv.DictReader(file)
        ]
    epoch, plain = list(private_counts(records)), Counter[str]()
    autocast = torch.autocast(options.device.type, torch.bfloat16, enabled=options.device.type == "cuda")
    load = functools.partial(
        transformers.AutoModelForCausalLM.from_pretrained, options.model, dtype=torch.float32
    )
    models: list[Any] = [load().train() for _ in range(2)]
    optimizer = made_private(models[1].to(options.device), records, functools.partial(collate, width=None))[1]
    loops = {
        "non-private": non_private(models[0].to(options.device), records, plain, autocast),
        "private": optimizer.updates(
            autocast(lambda model, batch: dpgrad.lm_loss(model, batch | {"use_cache": False}))
        ),
    }
    seconds = dict.fromkeys(loops, 0.0)
    for _ in range(options.steps):
        for name, loop in loops.items():
            start = time.perf_counter()
            next(loop)
            torch.get_device_module(options.device).synchronize()
            seconds[name] += time.perf_counter() - start
    whole, private = (sum(steps, Counter[str]()) for steps in (epoch, epoch[: options.steps]))
    padding, speeds = 1 - whole["real"] / whole["positions"], []
    for name, counts in zip(loops, (plain, private), strict=True):
        speeds.append(counts["real"] / seconds[name])
        share = 1 - counts["real"] / counts["positions"]
        print(f"{name}: {speeds[-1]:,.0f} real tokens a second, with {share:.1%} padding")
    print(f"A real token takes {speeds[0] / speeds[1]:.2f} of the non-private time.")
    print(f"A private epoch has {padding:.1%} padding.")
    sys.exit(speeds[1] < speeds[0] or padding > MOST_PADDING)


if __name__ == "__main__":
    main()

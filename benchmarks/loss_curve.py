"""Plots one run's noised loss beside the raw one, which a real run never shows. Use public data only.

A small Llama learns the bytes of a CSV file's column, at batch 256 and epsilon 8.
"""

import argparse
import csv
from pathlib import Path
from typing import Any
from unittest import mock

import matplotlib.pyplot as plt
import numpy as np
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import dpgrad
from dpgrad.mechanism.metrics import Meter, UnitMetrics

BATCH, EPSILON, SETTLED, WINDOW = 256, 8, 20, 10


def collate(texts: list[bytes]) -> dict[str, Any]:
    labels = pad_sequence([torch.tensor([0, *text]) for text in texts], batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "labels": labels}


def curves(texts: list[bytes], steps: int) -> tuple[list[float], list[float]]:
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_dict({"vocab_size": 256, **sizes}))
    _, optimizer, _ = dpgrad.PrivacyEngine().make_private_with_epsilon(
        module=model,
        optimizer=torch.optim.Adam(model.parameters(), 1e-2),
        data_loader=DataLoader(texts, BATCH, collate_fn=collate),  # type: ignore[arg-type]
        target_epsilon=EPSILON,
        target_delta=1e-5,
        steps=steps,
        max_grad_norm=1.0,
        max_physical_batch_size=32,
        noise_generator=torch.Generator().manual_seed(0),
    )
    raw, noised, usual = list[float](), list[float](), Meter.noised

    def watched(meter: Meter, units: UnitMetrics, *others: Any) -> Any:
        raw.append(torch.cat([losses for losses in units.losses if losses is not None]).mean().item())
        return usual(meter, units, *others)

    with mock.patch.object(Meter, "noised", watched):
        while len(noised) < steps:
            for update in optimizer.updates(dpgrad.lm_loss):
                noised.append(update.loss)
                if update.step == steps:
                    break
    return raw, noised


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a CSV file, such as the E2E challenge's development set")
    parser.add_argument("--column", default="ref")
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--plot", type=Path, default=Path("docs/metrics.png"))
    options = parser.parse_args()
    with options.data.open(encoding="utf-8", newline="") as file:
        texts = [row[options.column].encode() for row in csv.DictReader(file)]
    raw, noised = curves(texts, options.steps)
    errors = np.subtract(noised, raw)[SETTLED:]
    means = np.convolve(errors, np.ones(WINDOW) / WINDOW, "valid")
    print(f"The raw loss fell from {raw[0]:.2f} to {np.mean(raw[-WINDOW:]):.2f}. After {SETTLED} steps:")
    print(f"one noised loss is off by {np.sqrt(np.mean(errors**2)):.3f} (root mean square),")
    print(f"and the mean of {WINDOW} by at most {np.abs(means).max():.3f}.")
    figure, axes = plt.subplots(figsize=(6.4, 3.2), layout="constrained")
    axes.plot(range(1, len(raw) + 1), noised, ".", label="update.loss")
    axes.plot(range(1, len(raw) + 1), raw, linewidth=1, label="without noise")
    axes.set(xlabel="step", ylabel="loss per byte")
    axes.legend()
    figure.savefig(options.plot, dpi=110)


if __name__ == "__main__":
    main()

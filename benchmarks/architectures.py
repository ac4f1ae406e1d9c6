"""Tries every language model of transformers, small and unmodified, against the float64 one-record loop.

The models come from transformers' own mappings for three tasks. Each trains with its own loss: once on
records that were padded beforehand, and once with a collate function that pads to the longest record.

Prints a Markdown table and the counts. Exits with an error if a result is wrong, or ends in anything but a
refusal.
"""

import argparse
import contextlib
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers.models.auto import modeling_auto

import dpgrad
from benchmarks.shrinking import small_configs
from tests.support import models, reference

TASKS = {
    "causal": ("AutoModelForCausalLM", modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "masked": ("AutoModelForMaskedLM", modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "seq2seq": ("AutoModelForSeq2SeqLM", modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
}
_MOST_PARAMETERS = 3_000_000
_FILLERS = {"input_ids": 0, "attention_mask": 0, "labels": -100}
Batch = dict[str, Tensor]


def candidates(kind: str, auto: str) -> Iterator[Any]:
    for config in small_configs(kind):
        with contextlib.suppress(Exception):
            with torch.device("meta"):
                size = sum(p.numel() for p in getattr(transformers, auto).from_config(config).parameters())
            if size <= _MOST_PARAMETERS:
                torch.manual_seed(0)
                yield models.shaken(getattr(transformers, auto).from_config(config))


def loss_of(model: Any, batch: Batch) -> Tensor:
    torch.manual_seed(0)  # Some models draw in every forward pass.
    return models.own_loss(model, batch)


def runnable(kind: str, auto: str, batch: Batch) -> tuple[Any, Batch] | None:
    """A small model on which the plain loop runs, and the loop's gradients."""
    for model in candidates(kind, auto):
        with contextlib.suppress(Exception):
            gradients = reference.record_gradients(model, loss_of, batch)
            loss_of(model, batch)
            if all(values.isfinite().all() and values.dtype == model.dtype for values in gradients.values()):
                return model, gradients
    return None


def padded(records: list[Batch]) -> Batch:
    return {
        key: pad_sequence([one[key] for one in records], True, filler) for key, filler in _FILLERS.items()
    }


def outcome(model: Any, gradients: Batch, loader: DataLoader[Any], tolerance: float) -> tuple[str, str]:
    bound, engine = reference.norms_of(gradients).median().item(), dpgrad.PrivacyEngine()
    try:
        private, optimizer, loader = engine.make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), 0.0),
            data_loader=loader,
            noise_multiplier=0.0,
            max_grad_norm=bound,
        )
        reference.run_epoch(private, optimizer, loader, loss_of)
    except dpgrad.PrivacyError as error:
        return "refused", str(error).split(". ")[0].split(", which")[0]
    except Exception as error:
        return "ERROR", repr(error)[:200]
    expected = reference.clipped_sum(gradients, bound)
    found = {name: len(loader.dataset) * g for name, g in reference.gradients_of(private).items()}
    error = reference.distance(found, expected) / reference.distance(
        expected, {n: 0 * v for n, v in expected.items()}
    )
    if not error <= tolerance:
        return "WRONG", f"by {error:.1e}"
    return "exact", "" if engine.report(1e-5)["loss_checked"] else "Its loss was not followed."


def outcomes(kind: str, auto: str) -> list[tuple[str, str]]:
    if (results := outcomes_within(kind, auto, 1e-5)) is not None:
        return results
    with mock.patch.object(torch.nn.Module, "double", torch.nn.Module.float):  # Some have no float64.
        results = outcomes_within(kind, auto, 1e-3)
    if results is None:
        return [("not run", "No small model of it runs without dpgrad.")] * 2
    return [(result, note or "In float32.") for result, note in results]


def outcomes_within(kind: str, auto: str, tolerance: float) -> list[tuple[str, str]] | None:
    batch = models.tokens(length=8)
    if (found := runnable(kind, auto, batch)) is None:
        return None
    model, gradients = found
    results = [outcome(model, gradients, reference.loader_over(batch), tolerance)]
    lengths = batch["attention_mask"].sum(1).tolist()
    records = [
        {key: values[row, :length] for key, values in batch.items()} for row, length in enumerate(lengths)
    ]
    model = runnable(kind, auto, batch)[0]
    try:
        alone = [reference.record_gradients(model, loss_of, padded([record])) for record in records]
    except Exception:
        return [*results, ("not run", "It does not take every length.")]
    gradients = {name: torch.cat([one[name] for one in alone]) for name in gradients}
    return [
        *results,
        outcome(model, gradients, DataLoader(records, len(records), collate_fn=padded), max(tolerance, 1e-4)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help="model types or tasks to try (default: all)")
    kinds = parser.parse_args().kinds
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    print("| Model | Task | Padded beforehand | Padded by batch | Note |\n|---|---|---|---|---|")
    counts: dict[tuple[str, str], Counter[str]] = {}
    for task, (auto, mapping) in TASKS.items():
        for kind in (kind for kind in mapping if not kinds or kind in kinds or task in kinds):
            (fixed, note), (by_batch, other) = outcomes(kind, auto)
            print(f"| {kind} | {task} | {fixed} | {by_batch} | {note or other} |", flush=True)
            counts.setdefault((task, "beforehand"), Counter())[fixed] += 1
            counts.setdefault((task, "by batch"), Counter())[by_batch] += 1
    print()
    for (task, padding), found in counts.items():
        print(
            f"{task}, padded {padding}:", ", ".join(f"{count} {name}" for name, count in found.most_common())
        )
    sys.exit(any(found["WRONG"] or found["ERROR"] for found in counts.values()))


if __name__ == "__main__":
    main()

"""What each rank of `dpgrad finetune` does. It uses the public interface only."""

import functools
import json
import time
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm import tqdm

import dpgrad
from dpgrad.cli.finetune import Job
from dpgrad.cli.launch import is_first_rank
from dpgrad.cli.models import Model


def train(job: Job, device: torch.device) -> None:
    options = job.options
    if options.data is None:
        _say(f"No --data given: training on {len(job.records)} synthetic clinic notes.")
    loaded = Model(options, device)
    length = min(options.max_length, loaded.positions or options.max_length)
    collate = functools.partial(_collate, loaded.tokenizer, length, options.compile, device)
    autocast = torch.autocast(device.type, torch.bfloat16, enabled=options.precision == "bf16")
    engine = dpgrad.PrivacyEngine()
    model, optimizer, loader = engine.make_private_with_epsilon(
        module=loaded.module,
        optimizer=torch.optim.AdamW(
            [p for p in loaded.module.parameters() if p.requires_grad], options.lr, fused=True
        ),
        # Draws keep this order, so each microbatch holds records of about one length.
        data_loader=DataLoader(sorted(job.records, key=len), job.batch_size, collate_fn=collate),  # type: ignore[arg-type]
        target_epsilon=options.epsilon,
        target_delta=job.delta,
        steps=job.steps,
        max_grad_norm=options.max_grad_norm,
        max_physical_batch_size=options.micro_batch_size,
        pad_batches=options.compile,
    )
    evaluate = functools.partial(autocast(_loss), model, job.held_out, collate, options.micro_batch_size)
    if job.held_out:
        _say(f"Loss on {len(job.held_out)} evaluation records before training: {evaluate():.4f}")
    with tqdm(total=job.steps, unit="step", disable=not is_first_rank()) as bar:
        due = 0.0
        while optimizer.steps < job.steps:
            for batch in loader:
                optimizer.zero_grad()
                with autocast:
                    loss = model(**batch, use_cache=False).loss
                loss.backward()
                optimizer.step()
                if is_first_rank() and optimizer.steps > bar.n:
                    if time.monotonic() > due or optimizer.steps == job.steps:
                        bar.set_postfix(epsilon=f"{engine.get_epsilon(job.delta):.2f}", refresh=False)
                        due = time.monotonic() + 5
                    bar.update()
                if optimizer.steps == job.steps:
                    break
    if job.held_out:
        _say(f"Loss on {len(job.held_out)} evaluation records after training: {evaluate():.4f}")
    model.to_standard_module()
    loaded.save(options.output)
    if is_first_rank():
        report = {
            "format_version": 1,
            "unit": "one record of the data file",
            "epsilon": engine.get_epsilon(job.delta),
            "delta": job.delta,
            "noise_multiplier": optimizer.noise_multiplier,
            "sample_rate": loader.sample_rate,
            "steps": optimizer.steps,
            "max_grad_norm": optimizer.max_grad_norm,
        }
        (options.output / "privacy.json").write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
        _say(f"Saved to {options.output}, with epsilon {report['epsilon']:.3f} at delta {job.delta:g}.")


def _collate(
    tokenizer: Any, length: int, fixed: bool, device: torch.device, texts: list[str]
) -> dict[str, Tensor]:
    """Padding goes on the right, where a causal model needs no mask for it."""
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    rows = [(ids + end)[:length] for ids in tokenizer(texts, split_special_tokens=True).input_ids]
    width = length if fixed else max(2, *map(len, rows))
    labels = torch.tensor([row + [-100] * (width - len(row)) for row in rows], device=device)
    return {"input_ids": labels.clamp(min=0), "labels": labels}


@torch.no_grad()
def _loss(model: Any, texts: list[str], collate: Any, size: int) -> float:
    """The mean over records of the loss per token."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    texts, total = sorted(texts, key=len), torch.zeros((), dtype=torch.float64)
    model.eval()
    for start in range(0, len(texts), size * ranks):
        own = texts[start : start + size * ranks][rank::ranks]
        batch = collate(own or texts[:1])  # Every rank must take part in each forward pass.
        with torch.compiler.set_stance("force_eager"):
            logits_BTV = model(input_ids=batch["input_ids"], use_cache=False).logits
        for logits_TV, labels_T in zip(logits_BTV[: len(own)], batch["labels"], strict=False):
            total += F.cross_entropy(logits_TV[:-1].float(), labels_T[1:]).nan_to_num().cpu()
    model.train()
    if dist.is_initialized():
        dist.all_reduce(total)
    return float(total) / len(texts)


def _say(message: str) -> None:
    if is_first_rank():
        print(message, flush=True)

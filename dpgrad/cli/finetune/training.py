"""What each rank of `dpgrad finetune` does. It uses the public interface only."""

import contextlib
import functools
import sys
import threading
import time
import warnings
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm import tqdm

import dpgrad
from dpgrad.cli.finetune.job import Job, outcome
from dpgrad.cli.finetune.launch import is_first_rank, on_first_rank, ranks_agree
from dpgrad.cli.finetune.models import Model
from dpgrad.cli.problems import Problem
from dpgrad.grad_sample.probe.plan_cache import CHECKING

_UNIT = "record of the data file"


def train(job: Job, device: torch.device) -> None:
    options, output = job.options, job.output
    if options.data is None:
        _say(f"No --data given: training on {len(job.records)} synthetic clinic notes.")
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which a killed rank would leave behind.
    loaded = Model(options, device)
    claim = output.claimed(resume=options.resume, checkpoints=bool(options.save_every))
    with contextlib.ExitStack() as stack:
        on_first_rank(lambda: stack.enter_context(claim))
        if not ranks_agree((output.checkpoint.exists(), output.has_checkpoint)):
            raise Problem(
                f"Checkpoints need an --output that every machine sees, and {output.folder} is not."
            )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "delta=")  # The report holds it, and it is said once below.
            warnings.filterwarnings("ignore", ".*is taken per record")  # The user has not written this loss.
            report = _fit(job, loaded, device)
        loaded.gather()
        on_first_rank(lambda: _export(job, loaded, report))


def _export(job: Job, loaded: Model, report: dict[str, Any]) -> None:
    loaded.save(job.output.begin_export(report))
    job.output.end_export()
    _say(outcome(job.output))


def _fit(job: Job, loaded: Model, device: torch.device) -> dict[str, Any]:
    """Train, and return the privacy report."""
    options = job.options
    length = min(options.max_length, loaded.positions or options.max_length)
    collate = functools.partial(_collate, loaded.tokenizer, length, options.compile, device)
    autocast = torch.autocast(device.type, torch.bfloat16, enabled=options.precision == "bf16")
    engine, unit = dpgrad.PrivacyEngine(), _UNIT if job.users is None else "user"
    # Draws of records keep this order, so each microbatch holds records of about one length.
    order = sorted(range(len(job.records)), key=lambda row: len(job.records[row]))
    model, optimizer, loader = engine.make_private_with_epsilon(
        module=loaded.module,
        optimizer=torch.optim.AdamW(
            [p for p in loaded.module.parameters() if p.requires_grad], options.lr, fused=True
        ),
        data_loader=DataLoader([job.records[row] for row in order], job.batch_size, collate_fn=collate),  # type: ignore[arg-type]
        target_epsilon=options.epsilon,
        target_delta=job.delta,
        steps=job.steps,
        max_grad_norm=options.max_grad_norm,
        max_physical_batch_size=options.micro_batch_size,
        max_held_bytes=options.max_held_bytes,
        pad_batches=options.compile,
        user_ids=None if job.users is None else [job.users[row] for row in order],
        max_records_per_user=job.most_records,
    )
    saved = {"path": job.output.checkpoint, "module": model, "optimizer": optimizer}
    if job.output.has_checkpoint:
        try:
            engine.load_checkpoint(**saved)
        except ValueError as error:
            raise Problem(f"Cannot resume. {error}") from None
        _say(f"Resuming after step {optimizer.steps} of {job.steps}.")
    for warning in engine.report(unit=unit)["warnings"]:
        _say(f"Warning: {warning}")
    evaluate = functools.partial(autocast(_loss), model, job.held_out, collate, options.micro_batch_size)
    if job.held_out:
        moment = "at the checkpoint" if optimizer.steps else "before training"
        _say(f"Loss on {len(job.held_out)} evaluation records {moment}: {evaluate():.4f}")
    done = optimizer.steps
    if done < job.steps:
        _say(CHECKING)
    with tqdm(total=job.steps, initial=done, unit="step", disable=not is_first_rank()) as bar:
        due = 0.0
        while optimizer.steps < job.steps:
            for batch in loader:
                optimizer.zero_grad()
                with autocast:
                    loss = model(**batch, use_cache=False).loss
                loss.backward()
                optimizer.step()
                if optimizer.steps == done:  # More microbatches follow.
                    continue
                done = optimizer.steps
                # Also at the end, so that no resume takes other steps than those behind an exported model.
                if options.save_every and (done % options.save_every == 0 or done == job.steps):
                    engine.save_checkpoint(**saved)
                if is_first_rank() and (time.monotonic() > due or done == job.steps):
                    bar.set_postfix(epsilon=f"{engine.get_epsilon(job.delta):.2f}", refresh=False)
                    due = time.monotonic() + 5
                bar.update()
                if options.eval_every and done % options.eval_every == 0 and done < job.steps:
                    _say(
                        f"Loss on {len(job.held_out)} evaluation records after step {done}: {evaluate():.4f}"
                    )
                if done == job.steps:
                    break
    if job.held_out:
        _say(f"Loss on {len(job.held_out)} evaluation records after training: {evaluate():.4f}")
    model.to_standard_module()
    return engine.report(unit=unit)


def _collate(
    tokenizer: Any, length: int, fixed: bool, device: torch.device, texts: list[str]
) -> dict[str, Tensor]:
    """Padding goes on the right, where a causal model needs no mask for it."""
    dpgrad.declare_rows(texts)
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
        tqdm.write(message)  # Above the progress bar, if there is one.
        sys.stdout.flush()

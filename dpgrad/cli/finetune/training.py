"""What each rank of `dpgrad finetune` does. It uses the public interface only."""

import contextlib
import functools
import sys
import threading
import time
import warnings
from typing import Any

import torch
from torch.utils.data import DataLoader
from tqdm import tqdm

import dpgrad
from dpgrad.cli.finetune.batches import collate, record_losses
from dpgrad.cli.finetune.canaries import Canaries
from dpgrad.cli.finetune.job import Job, outcome
from dpgrad.cli.finetune.launch import is_first_rank, on_first_rank, ranks_agree
from dpgrad.cli.finetune.models import Model
from dpgrad.cli.finetune.output import OutputFolder, saved_run
from dpgrad.cli.finetune.schedule import learning_rate
from dpgrad.cli.problems import Problem
from dpgrad.cli.tokens import Tokens

_UNIT = "record of the data file"


def train(job: Job, device: torch.device) -> None:
    options, output = job.plan.options, job.plan.output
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
            warnings.filterwarnings(
                "ignore", "delta=|The steps were taken"
            )  # The report holds it, and it is said once below.
            warnings.filterwarnings("ignore", "The starting model's report")  # The plan has said it.
            report = _fit(job, loaded, device)
        loaded.gather()
        on_first_rank(lambda: _export(output, loaded, report))


def _export(output: OutputFolder, loaded: Model, report: dict[str, Any]) -> None:
    with output.exporting(report) as folder:
        loaded.save(folder)
    _say(outcome(output))


def _fit(job: Job, loaded: Model, device: torch.device) -> dict[str, Any]:
    """Train, and return the privacy report."""
    plan, options = job.plan, job.plan.options
    batched = functools.partial(collate, width=job.length if options.compile else None)
    autocast = torch.autocast(device.type, torch.bfloat16, enabled=options.precision == "bf16")
    engine, unit = dpgrad.PrivacyEngine(), _UNIT if plan.users is None else "user"
    if plan.past.report is not None:
        engine.account_for(plan.past.report, disjoint_data=options.disjoint_data)
    seed = on_first_rank(lambda: saved_run(plan.output.folder)["id"])
    canaries = Canaries(options.audit or 0, loaded.vocabulary() if options.audit else [], job.length, seed)
    records, users = job.records + canaries.records(), plan.users and plan.users + canaries.users()
    model, optimizer, _ = engine.make_private_with_epsilon(
        module=loaded.module,
        optimizer=torch.optim.AdamW(
            [p for p in loaded.module.parameters() if p.requires_grad], options.lr, fused=True
        ),
        data_loader=DataLoader(records, plan.batch_size, collate_fn=batched),  # type: ignore[arg-type]
        target_epsilon=options.epsilon,
        target_delta=plan.delta,
        steps=plan.steps,
        noise_bands=options.noise_bands,
        max_grad_norm=options.max_grad_norm,
        max_physical_batch_size=options.micro_batch_size,
        max_held_bytes=options.max_held_bytes,
        pad_batches=options.compile,
        user_ids=users,
        max_records_per_user=plan.most_records,
    )
    losses = functools.partial(
        autocast(record_losses),
        model,
        batched=functools.partial(batched, device=device),
        size=options.micro_batch_size,
    )
    untuned = losses(canaries.texts) if options.audit else None  # Before a checkpoint's weights are loaded.
    saved = {"path": plan.output.checkpoint, "module": model, "optimizer": optimizer}
    if plan.output.has_checkpoint:
        try:
            engine.load_checkpoint(**saved)
        except ValueError as error:
            raise Problem(f"Cannot resume. {error}") from None
        _say(f"Resuming after step {optimizer.steps} of {plan.steps}.")
    if optimizer.noise_bands != plan.bands:
        _say(f"Using {optimizer.noise_bands} noise bands, at multiplier {optimizer.noise_multiplier:.4f}.")
    for warning in engine.report(unit=unit)["warnings"]:
        _say(f"Warning: {warning}")

    def evaluate(moment: str) -> None:
        if job.held_out:
            _say(
                f"Loss on {len(job.held_out)} evaluation records {moment}: {losses(job.held_out).mean():.4f}"
            )

    def loss_of(model: Any, batch: dict[str, Any]) -> Any:
        with autocast:
            return dpgrad.lm_loss(model, batch | {"use_cache": False})

    def schedule() -> None:
        for group in optimizer.param_groups if optimizer.steps < plan.steps else ():
            group["lr"] = learning_rate(options, optimizer.steps, plan.steps)

    evaluate("at the checkpoint" if optimizer.steps else "before training")
    done = optimizer.steps
    if done < plan.steps:
        _say("The first step takes longer: it checks that the model and its loss keep the records apart.")
    with tqdm(total=plan.steps, initial=done, unit="step", disable=not is_first_rank()) as bar:
        due = 0.0
        schedule()
        while optimizer.steps < plan.steps:
            for update in optimizer.updates(loss_of):
                done = update.step
                # Also at the end, so that no resume takes other steps than those behind an exported model.
                if options.save_every and (done % options.save_every == 0 or done == plan.steps):
                    with plan.output.saving_checkpoint():
                        engine.save_checkpoint(**saved)
                if is_first_rank() and (time.monotonic() > due or done == plan.steps):
                    bar.set_postfix(epsilon=f"{engine.get_epsilon(plan.delta):.2f}", refresh=False)
                    due = time.monotonic() + 5
                bar.update()
                if options.eval_every and done % options.eval_every == 0 and done < plan.steps:
                    evaluate(f"after step {done}")
                if done == plan.steps:
                    break
                schedule()
    evaluate("after training")
    # Weights may be finite and still overflow. These tokens are nobody's.
    tuned = losses([Tokens([1, 2], b"\1\1"), *canaries.texts])
    if not tuned.isfinite().all():
        raise Problem(
            "The model gives NaN or inf after training, so it was not saved. Lower --lr, or check the "
            "starting model, and give a new folder as --output."
        )
    model.to_standard_module()
    report = engine.report(unit=unit)
    report["warnings"] += filter(None, [plan.past.caveat])
    return report if untuned is None else canaries.audited(report, untuned - tuned[1:])


def _say(message: str) -> None:
    if is_first_rank():
        tqdm.write(message)  # Above the progress bar, if there is one.
        sys.stdout.flush()

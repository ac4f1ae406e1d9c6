"""What each rank of `dpgrad finetune` does. It trains through the public interface only."""

import contextlib
import functools
import json
import sys
import threading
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
from dpgrad.cli.finetune.output import LOG_FILE, OutputFolder, saved_run
from dpgrad.cli.finetune.progress import Display
from dpgrad.cli.finetune.schedule import learning_rate
from dpgrad.cli.problems import Problem
from dpgrad.cli.tokens import Tokens
from dpgrad.training.evaluation import MOST_LOSS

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
            report, log = _fit(job, loaded, device)
        loaded.gather()
        on_first_rank(lambda: _export(output, loaded, report, log))


def _export(output: OutputFolder, loaded: Model, report: dict[str, Any], log: list[dict[str, float]]) -> None:
    with output.exporting(report) as folder:
        loaded.save(folder)
        (folder / LOG_FILE).write_text("".join(f"{json.dumps(entry)}\n" for entry in log), encoding="utf-8")
    _say(outcome(output))


def _fit(job: Job, loaded: Model, device: torch.device) -> tuple[dict[str, Any], list[dict[str, float]]]:
    """Train, and return the privacy report and the log."""
    plan, options = job.plan, job.plan.options
    batched = functools.partial(collate, width=job.length if options.compile else None)
    autocast = torch.autocast(device.type, torch.bfloat16, enabled=options.precision == "bf16")
    engine, unit = dpgrad.PrivacyEngine(), _UNIT if plan.users is None else "user"
    if plan.past.report is not None:
        engine.account_for(plan.past.report, disjoint_data=options.disjoint_data)
    engine.account_for(loaded.module, disjoint_data=options.disjoint_data)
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
        evaluations=plan.evaluating[2] if plan.evaluating else 0,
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
    log: list[dict[str, float]] = []
    if plan.output.has_checkpoint:
        try:
            log = engine.load_checkpoint(**saved).get("log", [])
        except ValueError as error:
            raise Problem(f"Cannot resume. {error}") from None
        _say(f"Resuming after step {optimizer.steps} of {plan.steps}.")
    if optimizer.noise_bands != plan.bands:
        _say(f"Using {optimizer.noise_bands} noise bands, at multiplier {optimizer.noise_multiplier:.4f}.")
    for warning in engine.report(unit=unit)["warnings"]:
        _say(f"Warning: {warning}")

    def loss_of(model: Any, batch: dict[str, Any]) -> Any:
        with autocast:
            return dpgrad.lm_loss(model, batch | {"use_cache": False})

    def evaluate(moment: str) -> None:
        if not job.held_out:
            return
        if options.private_eval:
            loader = DataLoader(job.held_out, collate_fn=batched)  # type: ignore[arg-type, var-annotated]
            with torch.compiler.set_stance("force_eager"):
                found = engine.evaluate(
                    loss_of, loader, module=model, bounds=(0, MOST_LOSS), user_ids=plan.held_out_users
                )
            entry, error = (
                {"eval_loss": found.mean, "eval_loss_error": found.standard_error},
                f" ± {found.standard_error:.4f}",
            )
            log.append({"step": optimizer.steps, **entry, "epsilon": engine.get_epsilon(plan.delta)})
        else:  # These records are not protected, so their loss stays out of the folder.
            entry, error = {"eval_loss": float(losses(job.held_out).mean())}, ""
        _say(f"Loss on {len(job.held_out)} evaluation records {moment}: {entry['eval_loss']:.4f}{error}")

    def schedule() -> None:
        for group in optimizer.param_groups if optimizer.steps < plan.steps else ():
            group["lr"] = learning_rate(options, optimizer.steps, plan.steps)

    if not (optimizer.steps and options.private_eval):  # The budget has no room for one at each resume.
        evaluate("at the checkpoint" if optimizer.steps else "before training")
    done = optimizer.steps
    if done < plan.steps:
        _say("The first step takes longer: it checks that the model and its loss keep the records apart.")
    with Display(
        log, done, plan.steps, lambda: engine.get_epsilon(plan.delta), lags=device.type == "cuda"
    ) as progress:
        schedule()
        while optimizer.steps < plan.steps:
            for update in optimizer.updates(loss_of):
                done = update.step
                progress.add(update)
                if options.eval_every and done % options.eval_every == 0 and done < plan.steps:
                    evaluate(f"after step {done}")
                if done == plan.steps:
                    evaluate("after training")
                # Also at the end, so that no resume takes other steps than those behind an exported model.
                if options.save_every and (done % options.save_every == 0 or done == plan.steps):
                    with plan.output.saving_checkpoint():
                        engine.save_checkpoint(**saved, checkpoint_dict={"log": progress.log})
                if done == plan.steps:
                    break
                schedule()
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
    return report if untuned is None else canaries.audited(report, untuned - tuned[1:]), progress.log


def _say(message: str) -> None:
    if is_first_rank():
        tqdm.write(message)  # Above the progress bar, if there is one.
        sys.stdout.flush()

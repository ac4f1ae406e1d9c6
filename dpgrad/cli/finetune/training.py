"""What each rank of `dpgrad finetune` does: one run or a search, and then the output."""

import contextlib
import json
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from tqdm import tqdm

import dpgrad
from dpgrad.cli.finetune.job import Job, RunPlan, outcome
from dpgrad.cli.finetune.launch import on_first_rank, ranks_agree
from dpgrad.cli.finetune.models import Model
from dpgrad.cli.finetune.output import LOG_FILE, OutputFolder, saved_run
from dpgrad.cli.finetune.progress import say
from dpgrad.cli.finetune.tuning import Tuning
from dpgrad.cli.problems import Problem
from dpgrad.planning import learning_rate


def train(job: Job, device: torch.device) -> None:
    options, output = job.plan.options, job.plan.output
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which a killed rank would leave behind.
    unused = [Model(options, device)]  # Weights that cannot be loaded then leave no folder.
    lr = options.lr or (
        None if options.search_lr else on_first_rank(lambda: _planned_lr(job.plan, unused[0]))
    )
    claim = output.claimed(resume=options.resume, checkpoints=bool(options.save_every), lr=lr)
    with contextlib.ExitStack() as stack:
        on_first_rank(lambda: stack.enter_context(claim))
        if not ranks_agree((output.checkpoint.exists(), output.has_checkpoint)):
            raise Problem(
                f"Checkpoints need an --output that every machine sees, and {output.folder} is not."
            )

        def fitted(rate: float, engine: dpgrad.PrivacyEngine) -> tuple[Tuning, Any]:
            with warnings.catch_warnings():
                if not unused:  # A warning that came again would show that a search has gone on.
                    warnings.simplefilter("ignore")
                tuning = Tuning(job, unused.pop() if unused else Model(options, device), device, engine)
                return tuning, tuning.fit(rate)

        with warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", "delta=|The steps were taken"
            )  # The report holds it, and it is said once below.
            warnings.filterwarnings("ignore", ".* returned a view tensor")  # No output is changed in place.
            warnings.filterwarnings("ignore", "The starting model's report")  # The plan has said it.
            if job.plan.searching is None:
                # A resumed run keeps the rate with which it began.
                rate = options.lr or on_first_rank(lambda: saved_run(output.folder)["lr"])
                if not options.lr:
                    say(f"The learning rate is {rate:g}, for this model's weights.")
                tuning, _ = fitted(rate, dpgrad.PrivacyEngine())
                report = tuning.report()
            else:
                tuning, report = _best(fitted, job)
        tuning.loaded.gather()
        on_first_rank(lambda: _export(output, tuning.loaded, report, tuning.log))


def _planned_lr(plan: RunPlan, loaded: Model) -> float:
    bands = 1 if plan.options.noise_bands == "auto" else plan.bands  # The memory may allow only one.
    return learning_rate(plan.goal, bands, plan.options.noise_window, **loaded.facts())


def _best(fitted: Callable[..., tuple[Tuning, Any]], job: Job) -> tuple[Tuning, dict[str, Any]]:
    options, searching = job.plan.options, job.plan.searching
    assert searching is not None
    say("Searching. No progress is shown, since epsilon holds only while the number of runs is secret.")
    public = not options.private_eval
    best = dpgrad.search(fitted, options.search_lr, trials=searching[1], minimize=True, public_score=public)
    assert isinstance(best.model, Tuning)
    report = best.model.report() | {"chosen_lr": best.candidate}
    say(
        f"The best run had --lr {best.candidate:g}, and a loss of {best.score:.4f} on the evaluation records."
    )
    for warning in report["warnings"]:
        say(f"Warning: {warning}")
    return best.model, report


def _export(output: OutputFolder, loaded: Model, report: dict[str, Any], log: list[dict[str, float]]) -> None:
    with output.exporting(report) as folder:
        loaded.save(folder)
        (folder / LOG_FILE).write_text("".join(f"{json.dumps(entry)}\n" for entry in log), encoding="utf-8")
    say(outcome(output))

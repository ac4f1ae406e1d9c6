"""`dpgrad finetune`: its flags, and the checks that run before the model loads."""

import argparse
import importlib.util
import math
import os
from pathlib import Path
from typing import Any

import torch

import dpgrad
from dpgrad.accounting.history import planned_steps, steps_per_epoch
from dpgrad.cli.finetune.job import Job, outcome
from dpgrad.cli.finetune.launch import launch, on_every_rank, on_first_rank, ranks_agree
from dpgrad.cli.finetune.output import Output, digest_of
from dpgrad.cli.finetune.sample import synthetic_notes
from dpgrad.cli.problems import Problem
from dpgrad.cli.records import read_records, read_with_users

_RECORDS_PER_USER = 4


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "finetune",
        help="fine-tune a causal language model privately",
        description="Fine-tune a causal language model privately, to protect each record or each user.",
        allow_abbrev=False,
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add(
        "--output",
        type=Path,
        required=True,
        metavar="DIR",
        help="a new folder for the model and privacy.json",
    )
    add("--model", default="HuggingFaceTB/SmolLM2-135M", metavar="ID_OR_DIR", help="default: %(default)s")
    add("--data", type=Path, metavar="FILE", help=".txt, .jsonl or .csv (default: synthetic clinic notes)")
    add("--eval-data", type=Path, metavar="FILE", help="records on which to print the loss before and after")
    add("--eval-every", type=int, metavar="STEPS", help="also print that loss this often during training")
    add("--text-column", metavar="NAME", help="the column or key that holds the text (default: text)")
    add("--user-column", metavar="NAME", help="the column or key that says whose a record is: protects users")
    add("--max-records-per-user", type=int, metavar="K", help="that a user brings to a step (default: 4)")
    add("--epsilon", type=float, default=8.0, help="the privacy budget (default: %(default)g)")
    add("--delta", type=float, help="default: 1e-5, or a tenth of 1/records (or users) if that is smaller")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--steps", type=int, help="the number of updates")
    length.add_argument(
        "--epochs", type=float, default=1.0, help="expected passes over the data (default: 1)"
    )
    add("--batch-size", type=int, help="expected records (or users) per update, over all ranks (default: 64)")
    add("--micro-batch-size", type=int, default=16, help="records that a rank runs at once (default: 16)")
    add("--max-length", type=int, default=128, help="tokens kept of each record (default: %(default)s)")
    add("--lr", type=float, default=5e-4, help="AdamW's learning rate (default: %(default)g)")
    add("--max-grad-norm", type=float, default=1.0, help="the bound on a record's gradient (default: 1)")
    add("--nproc", type=int, help="ranks to start here (default: one per GPU, or up to 2 on CPU)")
    add("--precision", choices=["fp32", "bf16"], default="fp32", help="of the arithmetic (default: fp32)")
    add("--lora", type=int, nargs="?", const=16, metavar="RANK", help="train only LoRA adapters (rank 16)")
    add("--compile", action="store_true", help="compile each block, and pad batches to one shape")
    add("--checkpoint-activations", action="store_true", help="recompute activations, to save memory")
    add("--max-held-bytes", type=float, metavar="N", help="that backward may keep, to spare a second pass")
    add("--save-every", type=int, metavar="STEPS", help="keep a checkpoint in DIR, renewed this often")
    add("--resume", action="store_true", help="go on with the run in DIR, or begin it if there is none")


def run(options: argparse.Namespace) -> None:
    for package in ("transformers", "tqdm", *(["peft"] if options.lora else [])):
        if importlib.util.find_spec(package) is None:
            raise Problem(f"finetune needs {package}. Install dpgrad with its extra `hf`.")
    ranks = options.nproc or torch.cuda.device_count() or min(os.cpu_count() or 1, 2)
    launch(lambda: _prepared(options), _train, ranks)


def _train(job: Job, device: torch.device) -> None:
    from dpgrad.cli.finetune.training import train

    train(job, device)


def _prepared(options: argparse.Namespace) -> Job | None:
    """The job, or None if its training is over. Only the first rank looks at the output folder."""
    job = on_every_rank(lambda: _checked(options))
    if not ranks_agree((job.output.identity, digest_of(job.held_out), _shared_flags(options))):
        raise Problem("The machines differ in their data or flags. Give each the same files and command.")
    return None if on_first_rank(lambda: _is_over(job)) else job


def _shared_flags(options: argparse.Namespace) -> list[Any]:
    names = "micro_batch_size precision compile checkpoint_activations save_every eval_every resume"
    return [getattr(options, name) for name in names.split()]


def _is_over(job: Job) -> bool:
    job.output.check(resume=job.options.resume)
    if not job.output.trained:
        return False
    with job.output.claimed(resume=job.options.resume, checkpoints=False):
        print(f"The run had finished. {outcome(job.output)}")
    return True


def _checked(options: argparse.Namespace) -> Job:
    _check_numbers(options)
    most_records, users = _records_per_user(options), None
    if options.data is None:
        records, held_out = synthetic_notes(640, seed=0), synthetic_notes(64, seed=1)
    else:
        pairs = read_with_users(options.data, options.text_column, options.user_column)
        records, held_out = [text for text, _ in pairs], []
        users = None if most_records is None else [user for _, user in pairs]
    unit, count = ("record", len(records)) if users is None else ("user", len(set(users)))
    if options.eval_data is not None:
        held_out = read_records(options.eval_data, options.text_column)
    if options.eval_every and not held_out:
        raise Problem("--eval-every needs records to evaluate on. Give a file of them as --eval-data.")
    batch_size = options.batch_size or min(64, count)
    if batch_size > count:
        raise Problem(f"--batch-size {batch_size} is above the {count} {unit}s of the data. Lower it.")
    delta = options.delta or min(1e-5, 0.1 / count)
    epoch = steps_per_epoch(batch_size / count)
    try:
        steps = planned_steps(epoch, options.steps, None if options.steps else options.epochs)
        dpgrad.get_noise_multiplier(
            target_epsilon=options.epsilon,
            target_delta=delta,
            sample_rate=batch_size / count,
            steps=steps,
        )
    except ValueError as error:
        raise Problem(f"--epsilon {options.epsilon:g} cannot be met. {error}") from None
    settings = {
        "--user-column": options.user_column,
        "--max-records-per-user": most_records,
        f"the {unit} count": count,
        "--text-column": options.text_column or "text",
        "--model": Path(options.model).resolve().name if os.path.isdir(options.model) else options.model,
        "--lora": options.lora,
        "--epsilon": options.epsilon,
        "--delta": delta,
        "--batch-size": batch_size,
        "--steps": steps,
        "--max-grad-norm": options.max_grad_norm,
        "--max-length": options.max_length,
        "--lr": options.lr,
    }
    name = options.data.name if options.data else "the synthetic notes"
    output = Output(
        options.output, settings, name, digest_of(records if users is None else list(map(repr, pairs)))
    )
    return Job(options, records, users, most_records, held_out, batch_size, steps, delta, output)


def _records_per_user(options: argparse.Namespace) -> int | None:
    if options.user_column is None:
        if options.max_records_per_user is not None:
            raise Problem(
                "--max-records-per-user needs to know whose each record is. Give --user-column too."
            )
        return None
    if options.data is None:
        raise Problem("--user-column names a column of a data file. Give that file as --data.")
    most = options.max_records_per_user or min(_RECORDS_PER_USER, options.micro_batch_size)
    if most > options.micro_batch_size:
        raise Problem(
            f"--max-records-per-user {most} is above --micro-batch-size {options.micro_batch_size}, and a "
            "user's records must be clipped in one microbatch. Lower the first, or raise the second."
        )
    return int(most)


def _check_numbers(options: argparse.Namespace) -> None:
    names = "epsilon delta steps epochs batch_size micro_batch_size max_length lr max_grad_norm nproc lora"
    for name in (*names.split(), "save_every", "eval_every", "max_records_per_user"):
        value, low, high = (
            getattr(options, name),
            int(name == "max_length"),
            1 if name == "delta" else math.inf,
        )
        if value is not None and not low < value < high:
            limit = f"between 0 and {high}" if name == "delta" else f"a finite number above {low}"
            raise Problem(f"--{name.replace('_', '-')} must be {limit}, but is {value:g}.")
    if options.max_held_bytes is not None and not 0 <= options.max_held_bytes < math.inf:
        raise Problem(
            f"--max-held-bytes must be a finite number from 0 up, but is {options.max_held_bytes:g}."
        )
    if options.nproc and 0 < torch.cuda.device_count() < options.nproc:
        raise Problem(
            f"--nproc {options.nproc} is above the {torch.cuda.device_count()} GPUs here. Lower it."
        )

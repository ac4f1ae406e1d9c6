"""Checks the flags, reads the data and plans the run. None of that needs torch."""

import argparse
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING

from dpgrad.cli.finetune.defaults import PLANNED, fill_in
from dpgrad.cli.finetune.job import RunPlan, past_of
from dpgrad.cli.finetune.output import EARLIER, KIND, PRIVATE_EVALUATIONS, OutputFolder, digest_of
from dpgrad.cli.finetune.sample import synthetic_notes
from dpgrad.cli.problems import Problem, require_above
from dpgrad.cli.records import KINDS, Columns, Record, read

if TYPE_CHECKING:
    from dpgrad.accounting.goal import Goal

_RECORDS_PER_USER, _MICROBATCH = 4, 16
_FEWEST_CANARIES = 32  # Below it, even a model without noise would get a bound near 0.


def planned(options: argparse.Namespace) -> RunPlan:
    _check_flags(options)
    may_grow = options.micro_batch_size is None
    options = argparse.Namespace(**vars(options) | ({"micro_batch_size": _MICROBATCH} if may_grow else {}))
    most_records = _records_per_user(options)
    records, users, held_out, held_out_users = _data(options)
    unit, count = ("record", len(records)) if users is None else ("user", len(set(users)))
    if (options.batch_size or 0) > count:
        raise Problem(
            f"--batch-size {options.batch_size} is above the {count} {unit}s of the data. Lower it."
        )
    # SciPy takes much memory, so it waits until the files have passed.
    from dpgrad.accounting.history import default_delta
    from dpgrad.planning import warmup_for

    units = count + (options.audit or 0)
    delta = options.delta or default_delta(units)
    past = past_of(options, delta)
    searching = _search(options)
    before = [*past.history, *filter(None, [searching])]
    try:
        fill_in(options, count, delta, {f"the {unit} count": count}, alone=not before)
        goal, bands, spending, evaluating = _goal_and_noise(
            options, options.batch_size / units, delta, before
        )
    except ValueError as error:
        raise Problem(f"--epsilon {options.epsilon:g} cannot be met. {error}") from None
    batch_size, steps = options.batch_size, goal.steps
    if options.warmup_steps is None:
        options.warmup_steps = warmup_for(steps)
    if options.warmup_steps > steps:
        raise Problem(
            f"--warmup-steps {options.warmup_steps} is above the run's {steps} steps. Lower it, or give more "
            "--steps or --epochs."
        )
    settings = {
        "--user-column": options.user_column,
        "--max-records-per-user": most_records,
        f"the {unit} count": count,
        KIND: "mixed" if options.mixed else _kind_of(records, options.data),
        "--text-column": options.text_column or "text",
        "--prompt-column": options.prompt_column,
        "--response-column": options.response_column,
        "--model": Path(options.model).resolve().name if os.path.isdir(options.model) else options.model,
        EARLIER: past.steps,
        "--noise-bands": options.noise_bands,
        "--noise-window": options.noise_window,
        "--search-lr": options.search_lr,
        "--trials": searching and searching[1],
        "--audit": options.audit,
        "--lora": options.lora,
        "--epsilon": options.epsilon,
        "--delta": delta,
        "--batch-size": batch_size,
        "--steps": steps,
        "--max-grad-norm": options.max_grad_norm,
        "--max-length": options.max_length,
        "--lr": None if searching else options.lr or PLANNED,
        "--warmup-steps": options.warmup_steps,
        "--lr-decay": options.lr_decay,
        PRIVATE_EVALUATIONS: evaluating[2] if evaluating else 0,
    }
    name = options.data.name if options.data else "the synthetic notes"
    digest = digest_of(records if users is None else list(zip(records, users, strict=True)))
    output = OutputFolder(options.output, settings, name, digest)
    return RunPlan(
        options,
        records,
        users,
        most_records,
        held_out,
        units,
        past,
        batch_size,
        goal,
        bands,
        spending,
        delta,
        output,
        held_out_users,
        evaluating,
        searching,
        may_grow,
    )


def _data(
    options: argparse.Namespace,
) -> tuple[list[Record], list[str] | None, list[Record], list[str] | None]:
    """The records, and their users if those are the units. Then the same to evaluate on."""

    def found_in(path: Path, user: str | None) -> list[tuple[Record, str]]:
        names = options.text_column, options.prompt_column, options.response_column
        columns = Columns(*names, user=user, ignored=tuple(options.ignore_column))
        return read(path, columns, options.encoding, options.record_per)

    records: list[Record] = [*synthetic_notes(640, seed=0)]
    held_out: list[Record] = [*synthetic_notes(64, seed=1)]
    users = held_out_users = None
    if options.data is not None:
        found = found_in(options.data, options.user_column)
        records, held_out = [record for record, _ in found], []
        users = None if options.user_column is None else [user for _, user in found]
    if options.eval_data is not None:
        column = options.user_column if options.private_eval else None
        found = found_in(options.eval_data, column)
        held_out = [record for record, _ in found]
        held_out_users = None if column is None else [user for _, user in found]
        if options.data is not None and not options.private_eval and not set(records).isdisjoint(held_out):
            raise Problem(
                f"{options.eval_data} has records that are also in {options.data}, and their loss would "
                "have no noise. Remove them from it, or pass --private-eval."
            )
    elif options.private_eval:
        raise Problem("--private-eval needs records to evaluate on. Give a file of them as --eval-data.")
    for flag, given in (("--eval-every", options.eval_every), ("--search-lr", options.search_lr)):
        if given and not held_out:
            raise Problem(f"{flag} needs records to evaluate on. Give a file of them as --eval-data.")
    return records, users, held_out, held_out_users


def _kind_of(records: list[Record], path: Path | None) -> str:
    """It is stored with the model, so it must be the whole file's layout, and no single record's."""
    kinds = sorted({KINDS[type(record)] for record in records})
    if len(kinds) > 1:
        raise Problem(f"{path} holds {' and '.join(kinds)}. Write them all as one kind, or pass --mixed.")
    return kinds[0]


def _goal_and_noise(
    options: argparse.Namespace, rate: float, delta: float, before: list[tuple[float, float, int]]
) -> tuple["Goal", int, tuple[float, float, int], tuple[float, float, int] | None]:
    """The goal, the bands of its noise, and its and any private evaluations' entries in the history."""
    from dpgrad.accounting.calibration import evaluation_noise
    from dpgrad.accounting.goal import Goal
    from dpgrad.accounting.history import planned_steps, steps_per_epoch

    steps = planned_steps(steps_per_epoch(rate), options.steps, options.epochs)
    evaluating = None
    if options.private_eval:  # Before, after, and in between. A search needs only the last.
        count = (not options.search_lr) + math.ceil(steps / (options.eval_every or steps))
        evaluating = evaluation_noise(options.epsilon, delta, count, history=before), 1.0, count
    goal = Goal(options.epsilon, delta, rate, steps, history=[*before, *filter(None, [evaluating])])
    if options.noise_window > 1:
        try:
            goal.require_window("--noise-window", options.noise_window)
        except ValueError as error:
            raise Problem(str(error)) from None
        return goal, 1, goal.windowed_run(), evaluating
    if options.noise_bands != "auto" and options.noise_bands > goal.most_bands:
        raise Problem(
            f"--noise-bands {options.noise_bands} splits the data into groups that are smaller than a "
            f"batch. Give at most {goal.most_bands}, or auto, or a smaller --batch-size."
        )
    bands = goal.bands_for(options.noise_bands)
    return goal, bands, goal.run(bands), evaluating


def _search(options: argparse.Namespace) -> tuple[float, float, int] | None:
    """Its entry in the history."""
    from dpgrad.accounting.history import DEFAULT_TRIALS, search_entry

    try:
        trials = DEFAULT_TRIALS if options.trials is None else options.trials
        return search_entry("--trials", trials) if options.search_lr else None
    except ValueError as error:
        raise Problem(str(error)) from None


def _check_search(options: argparse.Namespace) -> None:
    if not options.search_lr:
        if options.trials is not None:
            raise Problem("--trials is the size of a search. Give the rates to try as --search-lr.")
        return
    if len(set(options.search_lr)) < 2 or not all(0 < rate < math.inf for rate in options.search_lr):
        raise Problem("--search-lr needs two or more different rates above 0. For one, give --lr.")
    for name in ("save_every", "eval_every"):
        if getattr(options, name):
            raise Problem(
                f"--{name.replace('_', '-')} would show the search's other trials, and epsilon covers only "
                "the winner. Leave it out, or give --lr in place of --search-lr."
            )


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


def _check_flags(options: argparse.Namespace) -> None:
    require_above(options, "epsilon steps epochs batch_size micro_batch_size lr max_grad_norm nproc lora")
    require_above(options, "save_every eval_every max_records_per_user noise_window")
    _check_search(options)
    if not {None, 1} & {options.noise_window, options.noise_bands}:
        raise Problem("--noise-bands and --noise-window are two ways to correlate the noise. Give one.")
    require_above(options, "max_length", 1)
    require_above(options, "max_held_bytes warmup_steps", or_equal=True)
    require_above(options, "audit", _FEWEST_CANARIES, or_equal=True)
    if options.delta is not None and not 0 < options.delta < 1:
        raise Problem(f"--delta must be between 0 and 1, but is {options.delta:g}.")
    if options.keep_adapter and not options.lora:
        raise Problem("--keep-adapter saves a LoRA adapter, and this run would train none. Give --lora too.")
    if (options.prompt_column is None) != (options.response_column is None):
        raise Problem("A pair has two columns. Give both --prompt-column and --response-column.")
    if options.prompt_column is not None and options.text_column is not None:
        raise Problem("A record is a text or a pair. Leave out --text-column, or the pair's two columns.")
    if options.prompt_column is not None and options.data is None:
        raise Problem("--prompt-column names a column of a data file. Give that file as --data.")

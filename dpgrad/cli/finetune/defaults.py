"""Fills in the flags that were left out: from the run that is resumed, and otherwise from the planner."""

import argparse
import functools
from typing import Any

from dpgrad.cli.finetune.output import has_begun, saved_run

PLANNED = "planned"  # In place of --lr among the settings. The rate follows from the model's weights.
_OPEN = "batch_size", "steps", "lr", "warmup_steps", "lr_decay", "noise_bands", "noise_window"


def fill_in(
    options: argparse.Namespace, units: int, delta: float, data: dict[str, Any], *, alone: bool
) -> None:
    """Only `lr` and `warmup_steps` may stay None, and one of `steps` and `epochs`.

    `data` has the settings that describe the data. The run is `alone` if the whole budget is its own.
    """
    from dpgrad.planning import plan  # SciPy takes much memory, so it waits until the files have passed.

    saved = saved_run(options.output) if options.resume and has_begun(options.output) else {}
    if data.items() <= saved.items():  # Otherwise the resume is refused for that.
        _fill(options, {name: saved.get(f"--{name.replace('_', '-')}") for name in _OPEN})
        if (saved.get("--lr"), saved["lr"]) == (PLANNED, options.lr):
            options.lr = None
    # Correlated noise pays anew after a resume, and a run that the user has shaped keeps Poisson sampling.
    shaped = options.batch_size, options.steps, options.noise_bands, options.noise_window, options.save_every
    planned = functools.partial(
        plan,
        units,
        options.epsilon,
        "lora" if options.lora else "all",
        delta=delta,
        epochs=options.epochs,
        steps=options.steps,
        correlated=alone and not any(shaped),
    )
    found = planned(batch_size=options.batch_size)
    # A planned batch leaves room for the bands and the warm-up that were given.
    most = units // (options.noise_bands if isinstance(options.noise_bands, int) else 1)
    if options.warmup_steps and not options.steps:
        most = min(most, found.steps * found.batch_size // (2 * options.warmup_steps))
    if options.batch_size is None and 1 <= most < found.batch_size:
        found = planned(batch_size=most)
    _fill(options, {name: getattr(found, name) for name in ("batch_size", "steps", "noise_window")})
    _fill(options, {"noise_bands": 1, "lr_decay": "linear"})


def _fill(options: argparse.Namespace, values: dict[str, Any]) -> None:
    for name, value in values.items():
        if getattr(options, name) is None and value != PLANNED and not (name == "steps" and options.epochs):
            setattr(options, name, value)

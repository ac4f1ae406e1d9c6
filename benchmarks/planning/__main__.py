"""Trains a task with the planner's settings, or with each of a grid around them, and prints the scores.

A flag that is left out is the plan's. A score is the test accuracy, or for E2E the test loss.
"""

import argparse
import itertools
import math
from pathlib import Path
from typing import Any

import dpgrad
from benchmarks.planning.runs import Settings, run, score_of
from benchmarks.planning.tasks import TASKS
from dpgrad.advice import facts_of

GRID = {
    "epsilon": float,
    "epochs": float,
    "steps": int,
    "walk": float,
    "warmup_steps": int,
    "lr_decay": str,
    "max_grad_norm": float,
    "noise_window": int,
    "noise_bands": int,
    "seed": int,
    "sample": int,
}


def settings_for(size: int, facts: dict[str, Any], given: dict[str, Any]) -> Settings:
    given = {name: value for name, value in given.items() if value is not None}
    epochs = given.pop("epochs", None) or dpgrad.plan(size, given["epsilon"], **facts).epochs
    correlated = not given.keys() & {"noise_window", "noise_bands", "sample"}
    plan = dpgrad.plan(
        size, given["epsilon"], epochs=epochs, steps=given.get("steps"), correlated=correlated, **facts
    )
    if "walk" in given:
        given["lr"] = given.pop("walk") / math.sqrt(plan.steps)
    return Settings(**{name: value for name, value in vars(plan).items() if name in Settings._fields} | given)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.planning", description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("trained", choices=["head", "lora", "all"])
    parser.add_argument("folder", type=Path, help="of the data set's files")
    for name, kind in GRID.items():
        usual = [8.0] if name == "epsilon" else [None]
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, nargs="+", default=usual)
    options = parser.parse_args()
    task = TASKS[options.task](options.folder, options.trained)
    facts = facts_of(model := task.model())
    print(f"{facts}, untrained: {score_of(task, model):.3f}", flush=True)
    for values in itertools.product(*(getattr(options, name) for name in GRID)):
        settings = settings_for(len(task.train), facts, dict(zip(GRID, values, strict=True)))
        print(f"{settings}: {run(task, settings):.3f}", flush=True)


if __name__ == "__main__":
    main()

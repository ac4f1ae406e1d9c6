"""`dpgrad plan`."""

import argparse
import dataclasses
import json
from typing import Any

from dpgrad.cli.problems import Problem, require_above
from dpgrad.planning import TrainingPlan, plan

_TRAINED = {"head": "a head", "lora": "LoRA adapters", "all": "all weights", "scratch": "a new model"}


def run(options: argparse.Namespace) -> None:
    require_above(options, "dataset_size epsilon epochs parameters weight_size memory")
    if options.delta is not None and not 0 < options.delta < 1 / options.dataset_size:
        raise Problem(
            f"--delta must be above 0 and below 1/{options.dataset_size}, at which publishing a record would "
            f"pass, but is {options.delta:g}."
        )
    names = "dataset_size", "epsilon", "trained", "delta", "epochs", "parameters", "weight_size"
    facts = {name: getattr(options, name) for name in names}
    facts |= {"memory": options.memory and options.memory * 1e9, "correlated": not options.independent}
    try:
        found = plan(**facts)
        changes = {
            "data": {"dataset_size": 2 * options.dataset_size},
            "budget": {"epsilon": 2 * options.epsilon},
            "compute": {"epochs": 2 * found.epochs},
        }
        doubled = {name: plan(**facts | change) for name, change in changes.items()}
    except (ValueError, OverflowError) as error:
        raise Problem(str(error)) from None
    if options.json:
        with_twice = {name: dataclasses.asdict(other) for name, other in doubled.items()}
        print(json.dumps({**facts, **dataclasses.asdict(found), "with_twice": with_twice}, indent=2))
    else:
        print(*_settings(found, options), "", *_table(found, doubled), sep="\n")


def _settings(found: TrainingPlan, options: argparse.Namespace) -> list[str]:
    lines = {
        "Delta": f"{found.delta:g}",
        "Batch size": f"{found.batch_size:,}, over all ranks",
        "Steps": f"{found.steps:,} ({found.epochs:.3g} epochs)",
        "Noise": f"{_kind(found)}, at a multiplier of about {found.noise_multiplier:.3g}",
        "Bound": f"{found.max_grad_norm:g}",
        "Learning rate": f"{found.lr:g} for Adam",
        "Schedule": f"a warm-up until step {found.warmup_steps:,}, and then a linear decay",
    }
    if options.trained == "head":
        caveat = ["That rate is for features of unit length."]
    elif options.weight_size is None:
        caveat = ["That rate is a guess without the model's --weight-size. dpgrad finetune measures it."]
    else:
        caveat = []
    trained = _TRAINED[options.trained]
    return [
        f"To train {trained} on {options.dataset_size:,} records at epsilon {options.epsilon:g}:",
        *(f"  {name + ':':<15}{line}" for name, line in lines.items()),
        *caveat,
    ]


def _table(found: TrainingPlan, doubled: dict[str, TrainingPlan]) -> list[str]:
    rows: list[tuple[Any, ...]] = [("", "Batch", "Steps", "Kind of noise", "Noise left")]
    for name, other in {"This plan": found, **{f"Twice the {k}": v for k, v in doubled.items()}}.items():
        sizes = f"{other.batch_size:,}", f"{other.steps:,}"
        rows.append((name, *sizes, _kind(other), f"{other.noise / found.noise:.0%}"))
    return ["{:<18}{:>11} {:>8}   {:<16}{:>10}".format(*row) for row in rows]


def _kind(found: TrainingPlan) -> str:
    if found.noise_window > 1:
        return f"a window of {found.noise_window}"
    return f"{found.noise_bands} bands" if found.noise_bands > 1 else "independent"

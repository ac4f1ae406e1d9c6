"""What the command plans, what it hands to each rank, and what it says in the end."""

import argparse
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dpgrad.cli.finetune.output import OutputFolder
from dpgrad.cli.finetune.past import StartingHistory
from dpgrad.cli.records import Record

if TYPE_CHECKING:
    from dpgrad.cli.tokens.encoder import Tokens


@dataclass
class RunPlan:
    """What follows from the flags and the data files."""

    options: argparse.Namespace
    records: list[Record]
    users: list[str] | None  # Each record's, if they are the units.
    most_records: int | None  # That a user brings to a step.
    held_out: list[Record]
    units: int  # The records or users that can be drawn, with a place for each canary.
    past: StartingHistory
    batch_size: int
    steps: int
    bands: int  # With --noise-bands auto, the memory may allow only fewer.
    spending: tuple[float, float, int]  # Its entry in the history.
    delta: float
    output: OutputFolder


@dataclass
class Job:
    """Everything that a rank needs to train."""

    plan: RunPlan
    records: list["Tokens"]  # One for each of the plan's, even if nothing of it is learned.
    held_out: list["Tokens"]
    length: int  # The most tokens that any may have.


def under_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def outcome(output: OutputFolder) -> str:
    report = output.publish()
    saved = f"Saved to {output.folder}, with epsilon {report['epsilon']:.3f} at delta {report['delta']:g}."
    return f"{saved}\n{report['audit']['statement']}" if "audit" in report else saved

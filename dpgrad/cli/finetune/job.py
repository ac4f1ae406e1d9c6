"""What the command hands to each rank, and what it says in the end."""

import argparse
from dataclasses import dataclass

from dpgrad.cli.finetune.output import Output


@dataclass
class Job:
    """Everything that a rank needs to train."""

    options: argparse.Namespace
    records: list[str]
    users: list[str] | None  # Each record's, if they are the units.
    most_records: int | None  # That a user brings to a step.
    held_out: list[str]
    batch_size: int
    steps: int
    delta: float
    output: Output


def outcome(output: Output) -> str:
    report = output.publish()
    return f"Saved to {output.folder}, with epsilon {report['epsilon']:.3f} at delta {report['delta']:g}."

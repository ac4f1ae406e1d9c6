"""What the starting model has spent, what the command plans, and what it hands to each rank."""

import argparse
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dpgrad.cli.finetune.output import RUN_FILE, OutputFolder, saved_run
from dpgrad.cli.problems import Problem
from dpgrad.cli.records import Record

_OTHER_PEOPLE = "If nobody is in both runs' data, pass --disjoint-data."
if TYPE_CHECKING:
    from dpgrad.accounting.goal import Goal
    from dpgrad.cli.tokens import Tokens


@dataclass(frozen=True)
class StartingHistory:
    """`history` is what this run adds to. `caveat` says what its epsilon may leave out."""

    report: dict[str, Any] | None = None
    history: list[tuple[float, float, int]] = field(default_factory=list)
    caveat: str | None = None

    @property
    def steps(self) -> int:
        return sum(steps for _, rate, steps in self.history if rate <= 1)  # Without the entries of searches.


def past_of(options: argparse.Namespace, delta: float) -> StartingHistory:
    from dpgrad.accounting import PLDAccountant  # SciPy waits until the files have passed.
    from dpgrad.checkpoint import earlier, pretrained

    try:
        file = pretrained.report_file(options.model)
    except pretrained.Unreachable as caveat:
        unknown = f"{caveat} If it was tuned privately on any of these people, epsilon leaves that out."
        return StartingHistory(caveat=None if options.disjoint_data else unknown)
    if file is None:
        return StartingHistory()
    try:
        report = earlier.report_at(file)
        setup = earlier.spent_by(report).setup
    except ValueError as error:
        if options.disjoint_data:
            return StartingHistory()
        raise Problem(f"What {options.model} has spent is unknown. {error} {_OTHER_PEOPLE}") from None
    if options.disjoint_data or not report["history"]:
        return StartingHistory(report)
    history = [(sigma, rate, steps) for sigma, rate, steps in report["history"]]
    if reason := earlier.other_unit(bool(setup and setup.by_users), options.user_column is not None):
        raise Problem(f"{options.model} {reason} Give --user-column to both or to none. {_OTHER_PEOPLE}")
    if reason := earlier.used_up(history, options.epsilon, delta, PLDAccountant()):
        raise Problem(f"{options.model} {reason} Raise --epsilon, which covers both runs. {_OTHER_PEOPLE}")
    caveats = [earlier.LEFT_OUT] * bool(report.get("other_data")) + _on_users(
        file.parent, options.user_column
    )
    return StartingHistory(report, history, " ".join(caveats) or None)


def _on_users(folder: Path, column: str | None) -> list[str]:
    theirs = saved_run(folder).get("--user-column") if column and (folder / RUN_FILE).is_file() else None
    if theirs in (None, column):
        return []
    return [
        f"The starting model protected each {theirs!r}, and this run protects each {column!r}. Epsilon holds "
        "only for someone who is one user in each."
    ]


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
    goal: "Goal"
    bands: int  # With --noise-bands auto, the memory may allow only fewer.
    spending: tuple[float, float, int]  # Its entry in the history.
    delta: float
    output: OutputFolder
    held_out_users: list[str] | None
    evaluating: tuple[float, float, int] | None  # The private evaluations' entry in the history.
    searching: tuple[float, float, int] | None  # And the search's.
    may_grow: bool  # Whether --micro-batch-size was left out.

    @property
    def steps(self) -> int:
        return self.goal.steps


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

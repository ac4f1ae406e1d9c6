"""What the starting model has spent already."""

import argparse
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dpgrad.cli.finetune.output import RUN_FILE, saved_run
from dpgrad.cli.problems import Problem

_OTHER_PEOPLE = "If nobody is in both runs' data, pass --disjoint-data."


@dataclass(frozen=True)
class StartingHistory:
    """`history` is what this run adds to. `doubt` says what its epsilon may leave out."""

    report: dict[str, Any] | None = None
    history: list[tuple[float, float, int]] = field(default_factory=list)
    doubt: str | None = None

    @property
    def steps(self) -> int:
        return sum(steps for _, _, steps in self.history)


def past_of(options: argparse.Namespace, delta: float) -> StartingHistory:
    from dpgrad.checkpoint import earlier, pretrained  # SciPy waits until the files have passed.

    try:
        file = pretrained.report_file(options.model)
    except pretrained.Unreachable as doubt:
        unknown = f"{doubt} If it was tuned privately on any of these people, epsilon leaves that out."
        return StartingHistory(doubt=None if options.disjoint_data else unknown)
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
    assert setup is not None
    history = [(sigma, rate, steps) for sigma, rate, steps in report["history"]]
    if reason := earlier.other_unit(setup.by_users, options.user_column is not None):
        raise Problem(f"{options.model} {reason} Give --user-column to both or to none. {_OTHER_PEOPLE}")
    if reason := earlier.used_up(history, options.epsilon, delta):
        raise Problem(f"{options.model} {reason} Raise --epsilon, which covers both runs. {_OTHER_PEOPLE}")
    doubts = [earlier.LEFT_OUT] * bool(report.get("other_data")) + _on_users(file.parent, options.user_column)
    return StartingHistory(report, history, " ".join(doubts) or None)


def _on_users(folder: Path, column: str | None) -> list[str]:
    theirs = saved_run(folder).get("--user-column") if column and (folder / RUN_FILE).is_file() else None
    if theirs in (None, column):
        return []
    return [
        f"The starting model protected each {theirs!r}, and this run protects each {column!r}. Epsilon holds "
        "only for someone who is one user in each."
    ]

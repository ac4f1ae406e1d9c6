"""What the report of a starting model means for a run that trains on from it."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from dpgrad.accounting.base import IAccountant, stored_cycles, supposing
from dpgrad.accounting.report import BINS, REPORT_NAME, TOKEN_ROW, json_number, parsed_report, read_report
from dpgrad.checkpoint import weights
from dpgrad.errors import require_count, require_number
from dpgrad.mechanism.ledger import History, Setup, Spent
from dpgrad.training import privacy_state

Report = dict[str, Any]
# Beyond this share of a target, further steps would need so much noise that they learn nothing.
_USED_UP = 0.99
LEFT_OUT = (
    "The starting model's report leaves out still earlier training, which was on other people's data, and so "
    "does this run's epsilon. It holds only for those who were not in that data."
)


def report_at(source: Any, *, hashed: bool = True) -> Report:
    """From a file, a folder that holds one, or a report itself. Its steps are filed by run.

    If `hashed`, the weights beside it must be those that it names.
    """
    if isinstance(source, Mapping):
        report = parsed_report(dict(source), "The given report")
        return report if "runs" in report else _as_one_run(report, None)
    path = Path(source)
    report, folder = read_report(path), path if path.is_dir() else path.parent
    if hashed and (name := weights.changed(folder, report.get("weights") or {})):
        raise ValueError(
            f"{folder / name} has changed since its report was written, which may leave out later steps. "
            f"Put the report of these weights beside them. {weights.UNTIE}"
        )
    return report if "runs" in report else _with_runs(report, folder)


def _with_runs(report: Report, folder: Path) -> Report:
    """Version 1 names no runs, but a trainer's checkpoint of the same steps does."""
    for state in [
        *folder.glob(privacy_state.FILE_NAME),
        *folder.glob(f"checkpoint-*/{privacy_state.FILE_NAME}"),
    ]:
        spent, _ = privacy_state.decoded(state.read_text(encoding="utf-8"))
        if spent.history == [tuple(run) for run in report["history"]]:
            return report | {"runs": spent.by_optimizer}
    if (folder / REPORT_NAME).is_symlink():  # In the Hub's cache, whose weights may be yet to come.
        return _as_one_run(report, folder.name)
    return _as_one_run(report, weights.hashes(folder, weights.files_in(folder)))


def _as_one_run(report: Report, model: object) -> Report:
    """Its name is the same at each reading, and differs for another `model` with the same settings."""
    name = hashlib.sha256(json.dumps([report, model], sort_keys=True).encode()).hexdigest()[:16]
    return report | {"runs": {name: report["history"]}}


def spent_by(report: Report) -> Spent:
    most = report.get("max_records_per_user")
    bare = report.get("dataset_size", 0) is None  # The steps of optimizers that had no engine.
    try:
        setup = (
            None
            if bare
            else Setup(
                "poisson" if report["sampling"] == BINS else report["sampling"],
                require_count("dataset_size", report.get("dataset_size")),
                require_number("max_grad_norm", report.get("max_grad_norm")),
                str(report.get("clipping")),
                report.get("secure_mode") is True,
                report.get("loss_checked") is True,
                None if most is None else require_count("max_records_per_user", most),
                **stored_cycles(report),
            )
        )
    except ValueError as error:
        raise ValueError(f"The earlier report is damaged. {error} Give the one that dpgrad wrote.") from None
    return Spent(
        report["history"], report["runs"], setup=setup, other_data=tuple(report.get("other_data", ()))
    )


def summary(report: Report) -> Report:
    """What a later report says of this one, if that was about other people."""
    kept = {key: report.get(key) for key in ("model", "date", "delta", "unit", "steps")}
    return {"epsilon": json_number(float(report["epsilon"])), **kept, "runs": sorted(report["runs"])}


def left_out(report: Report) -> Spent:
    """Its steps were on other people's data. They are listed, and not counted."""
    return Spent([], other_data=(*report.get("other_data", []), summary(report)))


def is_left_out(report: Report, by: list[Report]) -> bool:
    """Whether one of the later reports says that this one was about other people."""
    entries = (entry for later in by for entry in later.get("other_data", ()))
    return any(entry.get("runs") == sorted(report["runs"]) for entry in entries)


def unit_caveats(earlier_units: Iterable[str], unit: str) -> list[str]:
    items = "record of the data file", TOKEN_ROW
    named = {"record" if name in items else name for name in (*earlier_units, unit)}
    if len(named) == 1:
        return []
    return [
        f"The steps were taken for different units: {', '.join(map(repr, sorted(named)))}. Epsilon holds for "
        f"one {unit} only if that was no more than one unit in each run."
    ]


def other_unit(earlier_by_users: bool, by_users: bool) -> str | None:
    """The end of a sentence on the starting model, as with `used_up`."""
    if earlier_by_users == by_users:
        return None
    theirs, ours = ("single records", "users") if by_users else ("users", "single records")
    return f"was tuned to protect {theirs}, and this run protects {ours}, so no epsilon would hold for both."


def used_up(history: History, epsilon: float, delta: float, accountant: IAccountant) -> str | None:
    spent = supposing(accountant, history).get_epsilon(delta)
    if spent <= _USED_UP * epsilon:
        return None
    return (
        f"has spent epsilon {spent:.3f} at delta {delta:g} already, which leaves nothing of this run's "
        f"{epsilon:g}."
    )

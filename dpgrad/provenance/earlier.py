"""What the report of a starting model means for a run that trains on from it."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dpgrad.accounting import PLDAccountant
from dpgrad.accounting.base import supposing
from dpgrad.accounting.report import json_number, parsed_report, read_report
from dpgrad.errors import require_count, require_number
from dpgrad.mechanism.ledger import History, Setup, Spent
from dpgrad.provenance import weights
from dpgrad.training import privacy_state

Report = dict[str, Any]
# Beyond this share of a target, further steps would need so much noise that they learn nothing.
_USED_UP = 0.99
LEFT_OUT = (
    "The starting model's report leaves out still earlier training, which was on other people's data, and so "
    "does this run's epsilon. It holds only for those who were not in that data."
)


def report_at(source: Any) -> Report:
    """From a file, a folder that holds one, or a report itself. Its steps are filed by run."""
    if isinstance(source, Mapping):
        return _filed(parsed_report(dict(source), "The given report"), [])
    path = Path(source)
    report, folder = read_report(path), path if path.is_dir() else path.parent
    if "runs" not in report and (state := folder / privacy_state.FILE_NAME).is_file():
        spent, _ = privacy_state.decoded(state.read_text(encoding="utf-8"))
        if spent.history == [tuple(run) for run in report["history"]]:
            return report | {"runs": spent.by_optimizer}
    return _filed(report, [file.name for file in weights.files_in(folder)])


def _filed(report: Report, files: list[str]) -> Report:
    """Version 1 names no runs. Its name here is the same at each reading, so that it counts once.

    The `files` tell an adapter from a base that was tuned with the same settings.
    """
    if "runs" in report:
        return report
    name = hashlib.sha256(json.dumps([report, files], sort_keys=True).encode()).hexdigest()[:16]
    return report | {"runs": {name: report["history"]}}


def spent_by(report: Report) -> Spent:
    most = report.get("max_records_per_user")
    try:
        setup = Setup(
            report["sampling"],
            require_count("dataset_size", report.get("dataset_size")),
            require_number("max_grad_norm", report.get("max_grad_norm")),
            str(report.get("clipping")),
            report.get("secure_mode") is True,
            report.get("loss_checked") is True,
            None if most is None else require_count("max_records_per_user", most),
            int(report.get("noise_bands", 1)),
        )
    except ValueError as error:
        raise ValueError(f"The earlier report is damaged. {error} Give the one that dpgrad wrote.") from None
    return Spent(report["history"], report["runs"], setup=setup)


def summary(report: Report) -> Report:
    """What a later report says of this one, if that was about other people."""
    kept = {key: report.get(key) for key in ("model", "date", "delta", "unit", "steps")}
    return {"epsilon": json_number(report["epsilon"]), **kept}


def other_unit(earlier_by_users: bool, by_users: bool) -> str | None:
    """The end of a sentence on the starting model, as with `used_up`."""
    if earlier_by_users == by_users:
        return None
    theirs, ours = ("single records", "users") if by_users else ("users", "single records")
    return f"was tuned to protect {theirs}, and this run protects {ours}, so no epsilon would hold for both."


def used_up(history: History, epsilon: float, delta: float) -> str | None:
    spent = supposing(PLDAccountant(), history).get_epsilon(delta)
    if spent <= _USED_UP * epsilon:
        return None
    return (
        f"has spent epsilon {spent:.3f} at delta {delta:g} already, which leaves nothing of this run's "
        f"{epsilon:g}."
    )

"""The statement that a privacy review needs, and the reader of its JSON form."""

import datetime
import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from dpgrad._version import __version__
from dpgrad.accounting.base import IAccountant
from dpgrad.accounting.budget import Budget
from dpgrad.accounting.history import (
    EVALUATION,
    HistoryEntry,
    checked,
    of_training,
    require_delta,
    searches_in,
)
from dpgrad.accounting.registry import name_of
from dpgrad.errors import require_choice, require_count, require_number

FORMAT = "dpgrad privacy report"
FORMAT_VERSION = 3
REPORT_NAME = "privacy.json"
# The unit where rows of tokens are all that was given. Like "record", it claims nothing about an item.
TOKEN_ROW = "row of tokens (a block, if texts were joined or split)"
BINS = "random_bins"  # The sampling under a noise window. Like Poisson's, it treats each unit independently.

_MOST_BYTES = 1 << 27
_RELATIONS = {"poisson": "add_or_remove", "fixed": "zero_out", "shuffled": "zero_out"}
_STATEMENTS = {
    "add_or_remove": "Neighbouring data sets differ by adding or removing one {unit}. Each step draws every "
    "{unit} independently, with the probability sample_rate.",
    "zero_out": "Neighbouring data sets differ in that one {unit} is replaced by one with no gradient. "
    "Batches have a fixed size, so their steps are accounted at rate 1, and no amplification by sampling "
    "is claimed for them.",
}
_BANDED = (
    " With banded noise, one such step stands for a cycle of up to noise_bands updates, of which only one "
    "can draw a given {unit}."
)
_WINDOWED = (
    " With a noise window, each {unit} joins one of noise_bins bins independently, and the updates take the "
    "bins in turn. A step at rate 1 stands for such an epoch, and no amplification is claimed for it."
)
_LOSS = {
    True: "Checked: each step's loss was shown to be a sum of per-record terms, or ran unit by unit.",
    False: "Not checked: for some steps the caller vouched for the loss (trust_loss), or an older dpgrad "
    "could not follow it. The guarantee holds only if it was a sum of per-record terms.",
}
_OTHER_DATA = (
    "Anyone who was also in the earlier private training that other_data lists. That nobody was is the "
    "caller's own claim."
)
_CHOICE = "The search: the choice of its winner, and that one's settings and score."
_LOSERS = (
    "The search's number of trials, which the time that it took can show; anything of the trials that lost; "
    "and a choice by a score from private records without noise."
)
_REMEDY = f"Give a {REPORT_NAME} that dpgrad wrote."


def privacy_report(
    accountant: IAccountant,
    delta: float,
    *,
    unit: str,
    sampling: str,
    dataset_size: int | None,
    max_grad_norm: float | Iterable[float] | None,
    clipping: str,
    secure_mode: bool,
    budget: Budget | None = None,
    loss_checked: bool = False,
    max_records_per_user: int | None = None,
    noise_bands: int = 1,
    noise_window: int = 1,
    noise_bins: int = 1,
    model: str | None = None,
    weights: dict[str, str] | None = None,
    runs: Mapping[str, list[HistoryEntry]] | None = None,
    other_data: Sequence[dict[str, Any]] = (),
) -> dict[str, Any]:
    """The guarantee and its conditions, as strict JSON values. An infinite epsilon is the string "inf".

    `noise_multiplier` and `sample_rate` are those of the last step, and `history` has them all. With
    `max_records_per_user`, the units were users, and `dataset_size` is their number. `runs` files the
    steps by who took them, and `other_data` lists earlier training that the history leaves out.
    """
    delta = require_delta("delta", delta)
    require_choice("sampling", sampling, tuple(_RELATIONS))
    if not isinstance(unit, str) or not unit.strip():
        raise ValueError(f"unit must say what one record is, such as 'patient', but is {unit!r}.")
    by_users = max_records_per_user is not None
    unit = "user" if by_users and unit == "record" else unit
    protected = unit if by_users or unit == "record" else "item of the data set"
    size = None if dataset_size is None else require_count("dataset_size", dataset_size)
    history = checked(accountant.history)
    epsilon = float(accountant.get_epsilon(delta))
    statement = (
        _STATEMENTS[_RELATIONS[sampling]] + _BANDED * (noise_bands > 1) + _WINDOWED * (noise_window > 1)
    )
    kinds = ["banded"] * (noise_bands > 1) + ["windowed"] * (noise_window > 1)
    warnings = []
    if math.isinf(epsilon):
        warnings.append("Epsilon is infinite: this run has no privacy guarantee.")
    if size is not None and delta >= 1 / size:
        warnings.append(
            f"Delta is not below 1/{size}, so publishing a random {protected} outright would also meet it."
        )
    if sampling != "poisson" and any(run[1] < 1 for run in history):
        warnings.append("The steps at a rate below 1 claim amplification, which needs Poisson sampling.")
    if budget is not None:
        spent = epsilon if budget.delta == delta else accountant.get_epsilon(budget.delta)
        if spent > budget.epsilon:
            warnings.append("The history spends more than the budget.")
    training = _summary(of_training(history, runs or {}))
    evaluations = sum(name.startswith(EVALUATION) for name in runs or ())
    searches = mean_trials(history)
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "dpgrad_version": __version__,
        "date": datetime.datetime.now(datetime.UTC).date().isoformat(),
        "model": model,
        "weights": weights,
        "epsilon": json_number(epsilon),
        "delta": delta,
        "unit": unit,
        "neighbouring_relation": _RELATIONS[sampling],
        "sampling": BINS if sampling == "poisson" and noise_window > 1 else sampling,
        "statement": statement.format(unit=protected),
        "unit_enforced_by": "user_ids" if by_users else "data_set_items",
        "unit_statement": _unit_statement(unit, max_records_per_user),
        "max_records_per_user": max_records_per_user,
        "mechanism": "_".join([*kinds, "gaussian"]),
        "noise_bands": noise_bands,
        "noise_window": noise_window,
        "noise_bins": noise_bins,
        "clipping": clipping,
        "max_grad_norm": _bound(max_grad_norm),
        **training,
        "evaluations": evaluations,
        "searches": searches,
        "dataset_size": size,
        "secure_mode": bool(secure_mode),
        "loss_checked": bool(loss_checked),
        "loss_statement": _LOSS[bool(loss_checked)],
        "accountant": name_of(accountant),
        "budget": None if budget is None else {"epsilon": budget.epsilon, "delta": budget.delta},
        "history": [list(run) for run in history],
        "runs": {name: [list(run) for run in steps] for name, steps in (runs or {}).items()},
        "other_data": [dict(entry) for entry in other_data],
        "warnings": warnings,
        "covered": _covered(training["steps"], evaluations) + [_CHOICE] * bool(searches),
        "not_covered": _not_covered(protected, secure_mode, loss_checked)
        + [_LOSERS] * bool(searches)
        + [_OTHER_DATA] * bool(other_data),
    }


def mean_trials(history: Sequence[HistoryEntry]) -> list[float]:
    """Of each search in it."""
    return [trials for _, trials, count in searches_in(history) for _ in range(min(count, 1000))]


def json_number(value: float) -> float | str:
    """Strict JSON has no infinity. `float()` reads either form back."""
    return "inf" if value == math.inf else value


def _bound(value: Any) -> float | list[float] | None:
    if value is None:
        return None
    if isinstance(value, Iterable) and getattr(value, "ndim", None) != 0:
        return [require_number("max_grad_norm", bound) for bound in value]
    return require_number("max_grad_norm", value)


def _unit_statement(unit: str, most_records: int | None) -> str:
    if most_records is not None:
        return (
            f"Enforced by user ids: one {unit} is all the records that have one id. Each that was drawn "
            f"brought at most {most_records} of them, whose mean gradient was clipped as one. dataset_size "
            "counts the ids. That nobody has two ids is the caller's own claim."
        )
    enforced = "Each item of the data set was drawn and clipped by itself."
    if unit in ("record", TOKEN_ROW):
        return (
            f"{enforced} If texts were joined or split into blocks beforehand, a block is the unit, and "
            "epsilon does not hold for a text, which can change many blocks."
        )
    return (
        f"{enforced} That one item is all the data of one {unit} is the caller's own claim: no user ids were "
        "given, and nothing has checked it."
    )


def _covered(steps: int, evaluations: int) -> list[str]:
    items = [
        f"Training: the weights after each of its steps ({steps:,}), and all that is computed from those.",
        "The training loss and the clipped share, as dpgrad gives them, with noise.",
    ]
    return items + [f"The evaluations with noise on private records ({evaluations:,})."] * bool(evaluations)


def _not_covered(unit: str, secure_mode: bool, loss_checked: bool) -> list[str]:
    items = [
        f"Anyone or anything that spans more than one {unit}: that protection is weaker.",
        "The size of the data set, which is treated as public.",
        "Losses, norms, real batch sizes and other figures that your own code computes without noise.",
        "Other uses of the same data that are not in the history, such as tuning, training or evaluation "
        "without noise, preprocessing or building a vocabulary.",
        "The data on which the starting weights were trained, apart from any earlier stages in the history.",
        "Code inside the model or the data set that keeps records, and schedules that go by figures without "
        "noise."
        if loss_checked
        else "A loss, written outside the model, in which one record's term depends on other records.",
        "Anyone who knows the random seed or which records were drawn, or who can watch the machine.",
    ]
    if not secure_mode:
        items.append("Attacks on the random generator or on floating-point noise: secure_mode was off.")
    return items


def read_report(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The report in a file or folder, with `epsilon` as a float. Anything else raises `ValueError`."""
    path = Path(path, REPORT_NAME) if os.path.isdir(path) else path
    try:
        with open(path, "rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}. Give the path of a privacy.json.") from None
    if len(data) > _MOST_BYTES:
        raise ValueError(f"{path} is too large to be a privacy report. {_REMEDY}")
    try:
        # Given bytes, json finds UTF-8, UTF-16 and byte-order marks itself.
        report = json.loads(data, object_pairs_hook=_unique)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged or is not JSON ({error}). {_REMEDY}") from None
    return parsed_report(report, str(path))


def parsed_report(report: Any, origin: str) -> dict[str, Any]:
    if not isinstance(report, dict) or report.get("format") != FORMAT:
        raise ValueError(f"{origin} is not a {FORMAT}: its key 'format' does not say so. {_REMEDY}")
    try:
        version = msgspec.convert(report, _Versioned, strict=False).format_version
        if version <= FORMAT_VERSION:
            given = report if version > 1 else {"weights": None, "runs": {}, "other_data": [], **report}
            fields = msgspec.structs.asdict(msgspec.convert(given, _Report, strict=False))
            return report | {key: value for key, value in fields.items() if key in report}
    except ValueError as error:
        raise ValueError(f"{origin} is damaged ({error}). {_REMEDY}") from None
    raise ValueError(
        f"{origin} has format version {version}, but this dpgrad reads 1 to {FORMAT_VERSION}. Upgrade dpgrad."
    )


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields and fields[key] != value:
            raise ValueError(f"the key {key!r} has two values")
        fields[key] = value
    return fields


class _Versioned(msgspec.Struct):
    format_version: Annotated[int, Meta(ge=1)]


class _Report(_Versioned):
    """The keys that are read back. They are converted leniently: "inf" is a number, and 100.0 a whole one."""

    epsilon: Annotated[float, Meta(ge=0)]
    delta: Annotated[float, Meta(gt=0, lt=1)]
    unit: str
    sampling: Literal["poisson", "random_bins", "fixed", "shuffled"]
    accountant: str
    noise_multiplier: float | None
    sample_rate: float | None
    steps: int
    history: list[HistoryEntry]
    weights: dict[str, Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]] | None
    runs: dict[str, list[HistoryEntry]]
    other_data: list[dict[str, Any]]
    noise_bands: Annotated[int, Meta(ge=1)] = 1
    noise_window: Annotated[int, Meta(ge=1)] = 1
    noise_bins: Annotated[int, Meta(ge=1)] = 1

    def __post_init__(self) -> None:
        self.history = _as_lists(self.history)
        self.runs = {name: _as_lists(steps) for name, steps in self.runs.items()}
        for key, value in _summary(of_training(self.history, self.runs)).items():
            if getattr(self, key) != value:
                raise ValueError(f"its {key} is {getattr(self, key)!r}, but its history gives {value!r}")
        for path in map(PureWindowsPath, self.weights or ()):  # It knows both kinds of slash.
            if path.anchor or ".." in path.parts:
                raise ValueError("weights must name files in the report's folder")


def _as_lists(history: Sequence[HistoryEntry]) -> list[Any]:
    return [list(run) for run in checked(history)]


def _summary(history: Sequence[HistoryEntry]) -> dict[str, Any]:
    sigma, rate, _ = history[-1] if history else (None, None, 0)
    return {"noise_multiplier": sigma, "sample_rate": rate, "steps": sum(run[2] for run in history)}

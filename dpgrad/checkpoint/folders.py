"""A folder of weights gets their report, a copy of it in their configs, and a statement in its model card."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn

from dpgrad import marks
from dpgrad.accounting.budget import Budget
from dpgrad.accounting.report import REPORT_NAME
from dpgrad.checkpoint import card, carried, earlier, pretrained, weights
from dpgrad.checkpoint.earlier import Report
from dpgrad.errors import PrivacyError
from dpgrad.files import replacing
from dpgrad.mechanism.ledger import Spent
from dpgrad.training import privacy_state, spending

OTHER_FOLDER = "Give another folder, or move those weights away."


@contextlib.contextmanager
def beside_weights(folder: Path, report: Report | None, writer: int = 0) -> Iterator[None]:
    """The report comes first, so that it never lags the weights. Then it names those that the block saved.

    It also covers the weights that the folder holds already, unless the block replaces them. Without a
    report, this rank writes nothing.
    """
    token = marks.saving.set(report or {})
    try:
        if report is None:
            yield
            return
        before, had_card = _stamps(folder), (folder / card.NAME).exists()
        own, in_checkpoints = _spent_by_own_weights(folder), spent_by_checkpoints(folder)
        try:
            first = _covering(report, own + in_checkpoints)
        except PrivacyError as error:
            raise PrivacyError(
                f"One report cannot also cover what {folder} holds. {error} {OTHER_FOLDER}"
            ) from None
        write(folder / REPORT_NAME, json.dumps(first, indent=2), writer)
        yield
        after = _stamps(folder)
        saved = [path for path, stamp in after.items() if stamp != before.get(path)]
        for path in saved:  # safetensors makes them for their owner alone, whatever the umask.
            with contextlib.suppress(OSError):
                shutil.copymode(folder / REPORT_NAME, path)
        named = card.CHANGED not in report.get("warnings", ())
        hashes = {"weights": weights.hashes(folder, saved * named) or None}
        pretrained.note_in_adapters(saved, report | hashes, writer)
        report = _covering(report, own * (len(saved) < len(after)) + in_checkpoints) | hashes
        write(folder / REPORT_NAME, json.dumps(report, indent=2), writer)
        card.write(folder, report, writer, is_new=not had_card)
    finally:
        marks.saving.reset(token)


@contextlib.contextmanager
def saving_pretrained(model: Any, folder: Any, *, writes: bool) -> Iterator[None]:
    """Around `save_pretrained`. A trainer or the command may have begun `beside_weights` already."""
    with contextlib.ExitStack() as stack:
        if (report := marks.saving.get()) is None:
            report = _report_on(model)
            first = writes and not (dist.is_initialized() and dist.get_rank())
            stack.enter_context(beside_weights(Path(folder), report if first else None))
        if report and "config" in vars(model):
            stack.enter_context(_noted_in(vars(model.config), report))
        yield


@contextlib.contextmanager
def _noted_in(config: dict[str, Any], report: Report) -> Iterator[None]:
    """Only meanwhile, as another model may share the config."""
    own, config[marks.KEY] = config.get(marks.KEY), report
    try:
        yield
    finally:
        config.update({marks.KEY: own}) if own else config.pop(marks.KEY)


def _report_on(model: nn.Module) -> Report | None:
    """In the terms of the model's budget, or of a report that it brought."""
    histories = [*spending.spent_on(model), *carried.brought_by(model)]
    if not (ledger := carried.joined(histories)).steps and not ledger.other_data:
        return None
    reports = [fields for fields in map(json.loads, marks.brought_by(model)) if not carried.is_state(fields)]
    budget = next((spent.budget for spent in histories if spent.budget), None)
    if reports and "runs" in reports[0] and not budget:
        report = _covering(reports[0] | {"weights": None}, histories)
    else:
        delta = budget.delta if budget else None
        report = carried.report_on(ledger, delta, budget=budget, model=pretrained.name_of(model))
    others = [warning for warning in report.get("warnings", ()) if warning != card.CHANGED]
    return report | {"warnings": others + [card.CHANGED] * (not spending.is_as_trained(model))}


def _covering(report: Report, others: list[Spent]) -> Report:
    if not others:
        return report
    ledger = carried.joined([earlier.spent_by(report)])
    ledger.other_data = tuple(report.get("other_data", ()))
    if not ledger.inherit(others):
        return report
    budget = report.get("budget") and Budget(**report["budget"])
    wider = carried.report_on(
        ledger, report["delta"], report["unit"], budget=budget, model=report.get("model")
    )
    return wider | {
        "warnings": wider["warnings"] + [card.CHANGED] * (card.CHANGED in report.get("warnings", ()))
    }


def spent_in(folder: Path, model: nn.Module) -> list[Spent]:
    """By all the weights in a folder to which a run on the model is going to write."""
    is_origin = any(
        os.path.isdir(o) and folder.samefile(o) for o in pretrained.origins(model) if folder.exists()
    )
    unknown = [] if is_origin or (folder / REPORT_NAME).exists() else weights.files_in(folder, nested=False)
    for checkpoint in folder.glob("checkpoint-*"):
        unknown += [] if _spent_by_checkpoint(checkpoint) else weights.files_in(checkpoint)
    if unknown:
        raise PrivacyError(
            f"{unknown[0]} has no privacy history, so no report in {folder} could cover it. {OTHER_FOLDER}"
        )
    return _spent_by_own_weights(folder) + spent_by_checkpoints(folder)


def spent_by_checkpoints(folder: Path) -> list[Spent]:
    return [spent for path in sorted(folder.glob("checkpoint-*")) for spent in _spent_by_checkpoint(path)]


def _spent_by_checkpoint(folder: Path) -> list[Spent]:
    if (state := folder / privacy_state.FILE_NAME).is_file() and weights.files_in(folder):
        return [privacy_state.decoded(state.read_text(encoding="utf-8"))[0]]
    return _spent_by_own_weights(folder)


def _spent_by_own_weights(folder: Path) -> list[Spent]:
    if not ((folder / REPORT_NAME).is_file() and weights.files_in(folder)):
        return []
    return [earlier.spent_by(earlier.report_at(folder, hashed=False))]


def write(path: Path, text: str, writer: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, writer) as file:
        file.write(f"{text}\n".encode())


def _stamps(folder: Path) -> dict[Path, tuple[int, ...]]:
    found = {path: path.stat() for path in weights.files_in(folder)}
    return {path: (stat.st_ino, stat.st_mtime_ns, stat.st_size) for path, stat in found.items()}

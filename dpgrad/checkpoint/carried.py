"""Joins the histories that weights have brought along. A step that several of them know counts once."""

import contextlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from dpgrad import marks
from dpgrad.accounting import PLDAccountant
from dpgrad.accounting.history import default_delta
from dpgrad.accounting.report import REPORT_NAME, privacy_report
from dpgrad.checkpoint import earlier
from dpgrad.checkpoint.earlier import Report
from dpgrad.errors import PrivacyError
from dpgrad.mechanism.ledger import Ledger, Spent
from dpgrad.training import privacy_state, spending

OTHER_PEOPLE = "If nobody is in both runs' data, first call engine.account_for(model, disjoint_data=True)."


def spent_in(text: str) -> Spent:
    fields = json.loads(text)
    return privacy_state.decoded(text)[0] if is_state(fields) else earlier.spent_by(earlier.report_at(fields))


def is_state(fields: dict[str, Any]) -> bool:
    """Otherwise it is a report."""
    return "spent" in fields


def joined(histories: Iterable[Spent]) -> Ledger:
    ledger = Ledger(PLDAccountant())
    ledger.inherit(histories)
    return ledger


def brought_by(model: nn.Module) -> list[Spent]:
    """With the report in the folder that it was loaded from, if its config is too old to have a copy."""
    for module in filter(marks.is_unmarked, model.modules()):
        if (origin := vars(module).get("name_or_path")) and os.path.isfile(Path(origin, REPORT_NAME)):
            try:
                report = earlier.report_at(origin, hashed=False)
            except ValueError as error:
                raise PrivacyError(f"What the model has spent is unknown. {error} {OTHER_PEOPLE}") from None
            marks.keep(module, [json.dumps(report)])
    return list(map(spent_in, marks.brought_by(model)))


def inherit(ledger: Ledger, model: nn.Module) -> int:
    """Add all that the model has spent or brought, and count the new steps."""
    return ledger.inherit([*spending.spent_on(model, apart_from=ledger), *brought_by(model)])


def leave_out(ledger: Ledger, model: nn.Module) -> None:
    """What the model has brought was on other people's data, and so need not even be readable."""
    with contextlib.suppress(PrivacyError):
        brought_by(model)
    marks.keep(model, [])
    for text in marks.brought_by(model):
        fields = json.loads(text)
        report = report_on(joined([spent_in(text)])) if is_state(fields) else earlier.report_at(fields)
        ledger.join(earlier.left_out(report))


def load(model: nn.Module, texts: list[str]) -> None:
    """The model is about to get weights with these histories. Its engine learns of them."""
    new_steps = [link.ledger.inherit(map(spent_in, texts)) for link in spending.own_links(model)]
    if not new_steps or any(new_steps):
        brought_by(model)
        keep(model, texts)


def keep(model: nn.Module, texts: list[str]) -> None:
    """They replace the states that hold no other steps, so that loading at every step piles nothing up."""
    states = {text: spent_in(text) for text in marks.brought_by(model) if is_state(json.loads(text))}
    new = list(map(spent_in, texts))
    outdated = [text for text, old in states.items() if not (old.other_data or joined(new).inherit([old]))]
    marks.keep(model, texts, outdated)


def remember(ledger: Ledger, model: nn.Module) -> None:
    """A model that has a history also keeps what was spent on measuring or choosing it."""
    if marks.on(model) and all(link.ledger is not ledger for link in spending.own_links(model)):
        load(model, [privacy_state.encoded(ledger, None)])


def report_on(ledger: Ledger, delta: float | None = None, unit: str = "record", **others: Any) -> Report:
    """Without a setup, nothing is known of the steps but their noise."""
    setup = ledger.setup
    setup = setup and (setup.after(None) if ledger.foreign_steps else setup)
    unknown = {"sampling": "poisson", "dataset_size": None, "max_grad_norm": None, "clipping": "flat"}
    known: dict[str, Any] = vars(setup) if setup else unknown | {"secure_mode": False}
    assert ledger.accountant is not None
    return privacy_report(
        ledger.accountant,
        delta or default_delta(known["dataset_size"]),
        unit=unit,
        runs=ledger.runs,
        other_data=ledger.other_data,
        **dict[str, Any](known, **ledger.cycles, **others),
    )

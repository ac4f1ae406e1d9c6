"""The privacy statement in a folder's model card, written from its report."""

import html
import math
import re
from pathlib import Path
from typing import Any

from dpgrad.accounting.history import EVALUATION, SEARCH
from dpgrad.accounting.report import REPORT_NAME
from dpgrad.files import replacing

NAME = "README.md"
CHANGED = (
    "These weights were loaded, copied or changed outside their private run, so the report does not name "
    "them. Epsilon covers the steps in their history, and no other use of the same data since."
)
_BEGIN, _END = "<!-- dpgrad: privacy statement -->", "<!-- dpgrad: end of the privacy statement -->"
_FRONT_MATTER = re.compile(r"(?:\ufeff?---\r?\n.*?^---\r?\n)?", re.DOTALL | re.MULTILINE)
_UNFILLED = "[More Information Needed]"  # PEFT's template is nothing else.


def write(folder: Path, report: dict[str, Any], writer: int = 0, *, is_new: bool = False) -> None:
    """All else in the card stays as it is, unless it `is_new` and only a template."""
    path = folder / NAME
    text = path.read_bytes().decode(errors="surrogateescape") if path.exists() else ""
    front = text[: _FRONT_MATTER.match(text).end()]  # type: ignore[union-attr]
    body, section = text[len(front) :], f"{_BEGIN}\n{statement(report)}\n{_END}"
    if is_new and _UNFILLED in body:
        front, body = re.sub(r"(?m)^.*[ :]\.*[/\\].*\n", "", front), ""  # Without the base's local path.
    before, begun, rest = body.rpartition(_BEGIN)
    _, ended, after = rest.partition(_END)
    body = before + section + after if begun and ended else f"{body}\n{section}\n"
    with replacing(path, writer) as file:
        file.write((front + body).encode(errors="surrogateescape"))


def statement(report: dict[str, Any]) -> str:
    epsilon = float(report["epsilon"])
    claim = "**This model has no privacy guarantee**: its epsilon is infinite."
    if math.isfinite(epsilon):
        subject = "An earlier state of this model" if CHANGED in report.get("warnings", ()) else "This model"
        claim = (
            f"{subject} was trained with differential privacy, at **epsilon "
            f"{math.ceil(epsilon * 1e3) / 1e3:g}** and **delta {report['delta']:g}** for one "
            f"{_text(report['unit'])}."
        )
    facts = {"Unit": report.get("unit_statement"), "Sampling": report.get("statement")}
    facts["Starting model"] = report.get("model")
    parts = ["## Privacy", claim, "\n".join(f"- **{name}:** {_text(v)}" for name, v in facts.items() if v)]
    stages = sum(not name.startswith((EVALUATION, SEARCH)) for name in report.get("runs", ())) - 1
    earlier = [f"Earlier stages of private training, resumed ones included ({stages:,})."] * (stages > 0)
    for title, items in [
        ("Covered", [*report.get("covered", ()), *earlier]),
        ("Not covered", report.get("not_covered")),
        ("Warnings", report.get("warnings")),
    ]:
        if items:
            parts += [f"{title}:", "\n".join(f"- {_text(item)}" for item in items)]
    parts.append(
        f"`{REPORT_NAME}` has the details. To check it against the weights, run `dpgrad epsilon .` here."
    )
    return "\n\n".join(parts)


def _text(value: object) -> str:
    """As one line that Markdown shows as it is, with no markup and no link."""
    line = html.escape(" ".join(str(value).split()), quote=False)
    return re.sub(r"[\\`*_\[\]#|~$@]|:(?=\S)|(?<=www)\.", r"\\\g<0>", line, flags=re.IGNORECASE)

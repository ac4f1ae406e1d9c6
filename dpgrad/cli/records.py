"""Reads the records of a text, JSON Lines or CSV file."""

import csv
import json
from pathlib import Path

from dpgrad.cli.problems import Problem


def read_records(path: Path, column: str | None) -> list[str]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            if path.suffix.lower() == ".csv":
                texts = _column(list(csv.DictReader(file)), column or "text", path)
            elif path.suffix.lower() == ".jsonl":
                texts = _column([json.loads(line) for line in file if line.strip()], column or "text", path)
            else:
                texts = list(file)
    except (OSError, ValueError, csv.Error) as error:
        raise Problem(f"Cannot read {path}: {error}.") from None
    records = [text.strip() for text in texts if text.strip()]
    if not records:
        raise Problem(f"{path} holds no records. Give a file with at least one text.")
    return records


def _column(rows: list[dict[str, str]], column: str, path: Path) -> list[str]:
    for row in rows:
        if column not in row:
            raise Problem(
                f"{path} has no column {column!r}. Pass --text-column with one of: {', '.join(row)}."
            )
    return [row[column] or "" for row in rows]

"""Reads the records of a data file. Privacy goes by records, so none may be split or merged."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from dpgrad.cli.formats.building import Builder
from dpgrad.cli.formats.columns import Row, Wanted, wanted_prompts, wanted_records
from dpgrad.cli.formats.kinds import TOO_LONG, Columns, Message, Pair, Record
from dpgrad.cli.formats.lines import has_tab_columns, read_lines
from dpgrad.cli.formats.notes import Tally, note
from dpgrad.cli.formats.objects import read_objects, starts_with_object
from dpgrad.cli.formats.parquet import PARQUET, read_parquet
from dpgrad.cli.formats.source import OBJECTS, PLAIN, TABLES, load
from dpgrad.cli.formats.tables import find_header, read_table
from dpgrad.cli.problems import Problem
from dpgrad.spelling import spelled

__all__ = ["Columns", "Message", "Pair", "Record", "read", "read_prompts"]

_Kind = TypeVar("_Kind")
_KINDS = {str: "texts", Pair: "pairs", tuple: "conversations"}
# How programs write a missing value.
_NO_ID = {"", "na", "n/a", "#n/a", "nan", "<na>", "null", "none", "\\n"}
_NO_ID |= {"#ref!", "#value!", "#name?", "#div/0!", "#num!", "#null!"}  # A spreadsheet's formula that failed.


def read(path: Path, columns: Columns, encoding: str | None = None) -> list[tuple[Record, str]]:
    """Each record with its user's id, which is empty without `columns.user`.

    No text in a record is empty or has space around it, and a conversation has an assistant's message. One
    file may hold several kinds of record.
    """
    wanted = wanted_records(columns)
    builder = Builder(path, wanted.named)
    records = _collect(path, wanted, encoding, builder.record, builder.tally)
    kinds = Counter(_KINDS[type(record)] for record, _ in records)
    if len(kinds) > 1:
        counts = ", ".join(f"{kind}: {count:,}" for kind, count in kinds.items())
        note(path, f"the records are of several kinds ({counts}).")
    return records


def read_prompts(path: Path, column: str | None, encoding: str | None = None) -> list[str]:
    """The texts of `column`, which by default is prompt, or else text."""
    wanted = wanted_prompts(column)
    builder = Builder(path, wanted.named)
    prompts = _collect(path, wanted, encoding, lambda row: builder.text(row, "prompt"), builder.tally)
    return [prompt for prompt, _ in prompts]


def _collect(
    path: Path, wanted: Wanted, encoding: str | None, build: Callable[[Row], _Kind | None], tally: Tally
) -> list[tuple[_Kind, str]]:
    records: list[tuple[_Kind, str]] | None
    try:
        records = [
            (record, "" if wanted.user is None else user_id(f"{path}, {row.place}", row.user, wanted.user))
            for row in _rows(path, wanted, encoding)
            if (record := build(row)) is not None
        ]
    except MemoryError:  # What was read is freed only after this block.
        records = None
    if records is None:
        raise Problem(
            f"{path} does not fit in memory. Allow more, use fewer records, or shorten any that {TOO_LONG}."
        )
    if not records:
        cause = "".join(f" {sentence[0].upper()}{sentence[1:]}" for sentence in tally.sentences())
        raise Problem(f"{path} holds no records.{cause} Give a file with at least one.")
    for sentence in tally.sentences():
        note(path, sentence)
    return records


def _rows(path: Path, wanted: Wanted, encoding: str | None) -> Iterator[Row]:
    suffix = path.suffix.lower()
    if suffix in PARQUET:
        return read_parquet(path, wanted)
    source = load(path, encoding)
    if not re.search(r"\S", source.text):
        return iter(())
    if suffix not in (*TABLES, *OBJECTS, *PLAIN):
        raise Problem(
            f"Cannot tell where a record ends in a {suffix} file. Save {path} as .csv, .tsv, .jsonl, .json "
            "or .parquet, or as .txt with one record per line."
        )
    if suffix in OBJECTS or starts_with_object(source):
        return read_objects(source, wanted)
    if suffix in TABLES or has_tab_columns(source):
        return read_table(source, wanted)
    first = wanted.layouts[0]
    for layout in wanted.layouts:
        header = find_header(source, layout[0], within=1)
        if header and layout in (first, ("text",)):
            return read_table(source, wanted)
        if header and len(header.names) > 1:  # Plain text may well begin with "Messages, part 1".
            note(path, f"each line is a record. If line {header.line} is a header, name the file .csv.")
            break
    if wanted.user is not None or len(first) > 1:
        flag = "--user-column" if len(first) == 1 else "--prompt-column"
        names = " and ".join(repr(name) for name in (*first, wanted.user) if name is not None)
        raise Problem(
            f"{path} is plain text, which has no column for {flag}. Save it as .csv or .jsonl, with the "
            f"columns {names}."
        )
    return read_lines(source)


def user_id(where: str, value: Any, column: str) -> str:
    """One spelling for an id."""
    if isinstance(value, (list, tuple, bool)):
        raise Problem(f"{where}: the user id is neither a text nor a number. Give each record one user.")
    user = spelled(
        value.hex() if isinstance(value, bytes) else value if isinstance(value, (int, float)) else str(value)
    )
    if user in _NO_ID:
        raise Problem(
            f"{where}: the record has no user id under {column!r}, so its owner cannot be protected. Give it "
            "one, or remove the record."
        )
    return user

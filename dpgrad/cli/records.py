"""Reads the records of a data file. Privacy goes by records, so none may be split or merged."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from dpgrad.cli.formats.building import Builder
from dpgrad.cli.formats.columns import Row, Wanted, listed, wanted_prompts, wanted_records
from dpgrad.cli.formats.kinds import TOO_LONG, Columns, Message, Pair, Record
from dpgrad.cli.formats.lines import has_tab_columns, read_lines
from dpgrad.cli.formats.notes import Tally, note
from dpgrad.cli.formats.objects import read_objects, starts_with_object
from dpgrad.cli.formats.parquet import PARQUET, read_parquet
from dpgrad.cli.formats.source import OBJECTS, PLAIN, TABLES, Source, load
from dpgrad.cli.formats.tables import read_table, splits
from dpgrad.cli.problems import Problem
from dpgrad.spelling import spelled

__all__ = ["KINDS", "Columns", "Message", "Pair", "Record", "read", "read_prompts"]

_Kind = TypeVar("_Kind")
KINDS = {str: "texts", Pair: "pairs", tuple: "conversations"}
# How programs write a missing value.
_NO_ID = {"", "na", "n/a", "#n/a", "nan", "<na>", "null", "none", "\\n"}
_NO_ID |= {"#ref!", "#value!", "#name?", "#div/0!", "#num!", "#null!"}  # A spreadsheet's formula that failed.
_NAMES = ("Na", "na", "Nan")  # No program writes those in this case.


def read(
    path: Path, columns: Columns, encoding: str | None = None, per: str | None = None
) -> list[tuple[Record, str]]:
    """Each record with its user's id, which is empty without `columns.user`. `per` is --record-per.

    No text in a record has space around it, and a conversation has an answer to learn. One file may hold
    several kinds of record.
    """
    wanted = wanted_records(columns)
    builder = Builder(path, wanted.named)
    records = _collect(path, wanted.user, _rows(path, wanted, encoding, per), builder.record, builder.tally)
    kinds = Counter(KINDS[type(record)] for record, _ in records)
    if len(kinds) > 1:
        counts = ", ".join(f"{kind}: {count:,}" for kind, count in kinds.items())
        note(path, f"the records are of several kinds ({counts}).")
    return records


def read_prompts(
    path: Path,
    column: str | None,
    encoding: str | None = None,
    per: str | None = None,
    ignored: tuple[str, ...] = (),
) -> list[str]:
    """The texts of `column`, by default prompt, instruction or text, joined to their inputs as in a pair."""
    wanted = wanted_prompts(column, ignored)
    builder = Builder(path, wanted.named)
    prompts = _collect(path, None, _rows(path, wanted, encoding, per), builder.prompt, builder.tally)
    return [prompt for prompt, _ in prompts]


def _collect(
    path: Path, user: str | None, rows: Iterator[Row], build: Callable[[Row], _Kind | None], tally: Tally
) -> list[tuple[_Kind, str]]:
    records: list[tuple[_Kind, str]] | None
    try:
        records = [
            (record, "" if user is None else user_id(f"{path}, {row.place}", row.user, user))
            for row in rows
            if (record := build(row)) is not None
        ]
    except RecursionError:
        raise Problem(f"{path} has a record that is nested too deep. Simplify it.") from None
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


def _rows(path: Path, wanted: Wanted, encoding: str | None, per: str | None) -> Iterator[Row]:
    suffix = path.suffix.lower()
    if suffix in PARQUET:
        yield from read_parquet(path, wanted)
        return
    source = load(path, encoding, per)
    if not re.search(r"\S", source.text):
        source.require_few_lines()
    elif suffix not in (*TABLES, *OBJECTS, *PLAIN):
        raise Problem(
            f"Cannot tell where a record ends in a {suffix} file. Save {path} as .csv, .tsv, .jsonl, .json "
            "or .parquet, or as .txt with one record per line."
        )
    elif suffix in OBJECTS or starts_with_object(source):
        yield from read_objects(source, wanted)
    elif suffix in TABLES or (per != "paragraph" and _is_table(source, wanted)):
        yield from read_table(source, wanted)
    elif wanted.user is not None or len(wanted.layouts[0]) > 1:
        flag = "--user-column" if len(wanted.layouts[0]) == 1 else "--prompt-column"
        names = " and ".join(repr(name) for name in (*wanted.layouts[0], wanted.user) if name is not None)
        raise Problem(
            f"{path} is plain text, which has no column for {flag}. Save it as .csv or .jsonl, with the "
            f"columns {names}."
        )
    else:
        yield from read_lines(source)


def _is_table(source: Source, wanted: Wanted) -> bool:
    """For a file whose suffix does not say."""
    (first,) = splits(source, wanted, within=1)
    if source.per == "row" or any({wanted.layouts[0], ("text",)} & {*split.layouts} for split in first):
        return True
    header = next((split for split in first if split.layouts and len(split.names) > 1), None)
    if has_tab_columns(source):
        return header is not None or source.per is None
    if header and source.per is None:  # Plain text may well begin with "Messages, part 1".
        raise source.problem(
            header.line,
            f"this may be a record, or a header with the columns {listed(header.names)}. Pass --record-per "
            "line if each line is a text, or --record-per row if the file is a table.",
        )
    return False


def user_id(where: str, value: Any, column: str) -> str:
    """One spelling for an id."""
    if isinstance(value, (list, tuple, bool)):
        raise Problem(f"{where}: the user id is neither a text nor a number. Give each record one user.")
    user = spelled(
        value.hex() if isinstance(value, bytes) else value if isinstance(value, (int, float)) else str(value)
    )
    if user in _NO_ID and str(value).strip() not in _NAMES:
        word = f" ({str(value).strip()!r} stands for none)" if isinstance(value, str) and user else ""
        raise Problem(
            f"{where}: the record has no user id under {column!r}{word}, so its owner cannot be protected. "
            "Give it one, or remove the record."
        )
    return user

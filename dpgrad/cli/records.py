"""Reads the records of a data file. A record is the unit of privacy, so none may be split or merged."""

from collections.abc import Iterator
from pathlib import Path

from dpgrad.cli.formats.lines import has_tab_columns, read_lines
from dpgrad.cli.formats.objects import read_objects, starts_with_object
from dpgrad.cli.formats.source import MAX_CHARACTERS, OBJECTS, PLAIN, TABLES, TOO_LONG, Source, load
from dpgrad.cli.formats.tables import find_header, read_table
from dpgrad.cli.problems import Problem


def read_records(path: Path, column: str | None) -> list[str]:
    """The texts of a file, without surrounding space. `column` names their column or key (default: text)."""
    source = load(path)
    records, empty = [], []
    for where, text in _texts(source, column or "text") if source.text.strip() else ():
        if len(text) > MAX_CHARACTERS:
            raise Problem(f"{path}, {_place(where)}: the text {TOO_LONG}. Shorten it, but do not split it.")
        if record := text.strip():
            records.append(record.replace("\r\n", "\n").replace("\r", "\n"))
        else:
            empty.append(where)
    if not records:
        raise Problem(f"{path} holds no records. Give a file with at least one text.")
    if empty:
        source.note(f"skipped {len(empty):,} without text, the first at {_place(empty[0])}.")
    return records


def _texts(source: Source, column: str) -> Iterator[tuple[int | str, str]]:
    suffix = source.path.suffix.lower()
    if suffix not in (*TABLES, *OBJECTS, *PLAIN):
        raise Problem(
            f"Cannot tell where a record ends in a {suffix} file. Save {source.path} as .csv, .tsv, .jsonl "
            "or .json, or as .txt with one record per line."
        )
    if suffix in OBJECTS or starts_with_object(source):
        return read_objects(source, column)
    if suffix in TABLES or find_header(source, column, within=1) or has_tab_columns(source):
        return read_table(source, column)
    return read_lines(source)


def _place(where: int | str) -> str:
    return where if isinstance(where, str) else f"line {where}"

"""CSV and its kin: one record per row."""

import csv
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from dpgrad.cli.formats.columns import Row, Wanted, matches
from dpgrad.cli.formats.kinds import MAX_CHARACTERS, TOO_LONG
from dpgrad.cli.formats.notes import note
from dpgrad.cli.formats.source import Source

_DELIMITERS = "\t,;|"
_NO_DELIMITER = "\0"  # No source holds one.
_HEADER_WITHIN = 20  # Lines.
_QUOTE = (
    'Put a text that holds a separator, a line break or a " in double quotes, and write each " in it as "".'
)


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    names: list[str]


def find_header(source: Source, column: str, within: int = _HEADER_WITHIN) -> Header | None:
    """The first line that names `column`. The delimiter is the one under which it does."""
    found: list[Header] = []
    for number, line in itertools.islice(_filled_lines(source), within):
        splits = [Header(number, delimiter, _cells(line, delimiter)) for delimiter in _DELIMITERS]
        named = [header for header in splits if matches(header.names, column)]
        if named:
            found.append(max(named, key=lambda header: len(header.names)))
        if found and (not named or len(found[-1].names) > 1):  # A title may be the column's name.
            break
    return max(found, key=lambda header: len(header.names), default=None)


def read_table(source: Source, wanted: Wanted) -> Iterator[Row]:
    header = _header(source, wanted)
    choice = wanted.choose(f"{source.path}, line {header.line}", "column", header.names)
    _check_title(source, header)
    named = max(index for index, name in enumerate(header.names) if name.strip()) + 1
    width = None
    for line, cells in _rows(source, header):
        if not "".join(cells).strip():
            continue
        width = width or len(cells)
        # A row of any other width may be a piece of a record, or have its cells in the wrong columns.
        if len(cells) != width or width < named or "".join(cells[named:]).strip():
            count = "this row has 1 cell" if len(cells) == 1 else f"this row has {len(cells)} cells"
            expected = f"the header names {named}" if len(cells) != named else f"the first row has {width}"
            raise source.problem(line, f"{count}, but {expected}. Remove it if it is no record. {_QUOTE}")
        if cells[:named] != header.names[:named]:  # Joined files repeat the header.
            yield choice.row(f"line {line}", cells)


def _header(source: Source, wanted: Wanted) -> Header:
    """The header of the first layout that has one, unless that line is a row under another layout's."""
    headers = []
    for layout in wanted.layouts:
        header = find_header(source, layout[0])
        if header and all(matches(header.names, column) for column in layout):
            headers.append((header, len(layout) > 1))
    if not headers:
        lines = [line for _, line in itertools.islice(_filled_lines(source), 5)]
        splits = [_cells(line, delimiter) for line in lines for delimiter in _DELIMITERS]
        # Columns' names are short, which keeps a record's own separators from passing for a header's.
        short = [cells for cells in splits if all(len(cell) <= 40 for cell in cells)]
        names = max(short or splits, key=lambda cells: sum(map(bool, cells)), default=[])
        raise wanted.missing(str(source.path), "header row with the column", names)
    # A title may be one column's name, but hardly both of a pair's.
    last = min((header.line for header, is_pair in headers if is_pair), default=math.inf)
    usable = (header for header, _ in headers if header.line <= last and not _has_rows_above(source, header))
    return next(usable, headers[0][0])


def _filled_above(source: Source, header: Header) -> list[int]:
    """The number of filled cells in each line above the header."""
    above = [_cells(line, header.delimiter) for line in itertools.islice(source.lines(), header.line - 1)]
    return [sum(bool(cell.strip()) for cell in cells) for cells in above]


def _has_rows_above(source: Source, header: Header) -> bool:
    filled = _filled_above(source, header)
    return bool(filled) and filled[-1] >= max(sum(bool(name.strip()) for name in header.names), 2)


def _check_title(source: Source, header: Header) -> None:
    """Lines above the header are skipped, so they must not pass for rows of the table."""
    if _has_rows_above(source, header):
        raise source.problem(
            header.line,
            "this looks like the header, but rows stand above it. Make the header the first line.",
        )
    if any(_filled_above(source, header)):
        note(source.path, f"line {header.line} is the header, and the lines above it are skipped.")


def _rows(source: Source, header: Header) -> Iterator[tuple[int, list[str]]]:
    # A spreadsheet quotes only its own delimiter, and a single column does not show which that is.
    delimiter = header.delimiter if len(header.names) > 1 else _NO_DELIMITER
    lines = itertools.islice(source.lines(), header.line, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line, earlier_limit = header.line + 1, csv.field_size_limit(MAX_CHARACTERS)
    try:
        for cells in reader:
            yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        causes = {
            "field limit": f"a cell {TOO_LONG}, or its quote is never closed",
            "end of data": "a quote is never closed",
            "new-line": "a carriage return stands outside quotes",
            "expected after": "a quote is not closed at the end of its cell",
        }
        cause = next((cause for sign, cause in causes.items() if sign in str(error)), str(error))
        raise source.problem(line, f"{cause}. {_QUOTE}") from None
    finally:
        csv.field_size_limit(earlier_limit)


def _filled_lines(source: Source) -> Iterator[tuple[int, str]]:
    lines = enumerate(source.lines(), 1)
    return ((number, line) for number, line in lines if line.strip())


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line.rstrip("\n")], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []

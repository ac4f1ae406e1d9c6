"""CSV and its kin: one record per row."""

import csv
import itertools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from dpgrad.cli.formats.columns import ColumnNames, Row, Wanted, listed
from dpgrad.cli.formats.kinds import (
    MAX_CHARACTERS,
    MAX_COLUMNS,
    MAX_ROWS,
    TOO_LONG,
    too_many_columns,
    too_many_rows,
)
from dpgrad.cli.formats.notes import Tally, note
from dpgrad.cli.formats.source import Source
from dpgrad.cli.problems import Problem

_DELIMITERS = "\t,;|"
_NO_DELIMITER = "\0"  # No source holds one.
_HEADER_WITHIN = 20  # Lines.
_QUOTE = (
    'Put a text that holds a separator, a line break or a " in double quotes, and write each " in it as "".'
)
_TOO_MANY = re.compile(rf'(?:[^"\n]*+(?:"[^"]*+"[^"\n]*+)*+\n){{{MAX_ROWS}}}+(?!\Z)')


class Header(NamedTuple):
    """A line that may be one, under some delimiter."""

    line: int
    text: str
    end: int
    delimiter: str
    names: list[str]
    layouts: list[ColumnNames]


def splits(source: Source, wanted: Wanted, within: int = _HEADER_WITHIN) -> list[list[Header]]:
    """Each of the first lines under each delimiter, from the most cells to the fewest."""
    lines = []
    for number, text, end in itertools.islice(source.filled_lines(), within):
        cells = {delimiter: _cells(text, delimiter) for delimiter in _DELIMITERS}
        found = [Header(number, text, end, key, names, wanted.offered(names)) for key, names in cells.items()]
        lines.append(sorted(found, key=lambda header: -len(header.names)))
    return lines


def read_table(source: Source, wanted: Wanted) -> Iterator[Row]:
    header = _header(source, wanted)
    # Lines are quick to count, and rows with line breaks in their cells are not.
    if source.has_many_lines and _TOO_MANY.match(source.text, header.end):
        raise too_many_rows(source.path)
    choice = wanted.choose(f"{source.path}, line {header.line}", "column", header.names)
    named, repeats = _extent(header.names), Tally()
    for line, _, cells in _rows(source, header, _has_quoting(source, header)):
        if cells[:named] == header.names[:named]:  # As in joined files.
            repeats.add(f"line {line}", "skipped", "that repeat the header")
        elif cells[0] in header.names and sorted(cells[:named]) == sorted(header.names[:named]):
            raise source.problem(line, "this is the header in another order. Give all rows the same order.")
        else:
            yield choice.row(f"line {line}", cells)
    for sentence in repeats.sentences():
        note(source.path, sentence)


def _header(source: Source, wanted: Wanted) -> Header:
    """The header of the first layout that has one, unless that line is a row under another layout's."""
    lines = splits(source, wanted)
    headers = [(header, len(layout) > 1) for layout in wanted.layouts if (header := _first(lines, layout))]
    last = min((header.line for header, is_pair in headers if is_pair), default=math.inf)
    usable = (header for header, _ in headers if header.line <= last and not _rival(lines, header))
    header = next(usable, headers[0][0] if headers else None)
    above = [line[0] for line in lines if header is None or line[0].line < header.line]
    for line in above:
        if max(map(line.text.count, _DELIMITERS)) >= MAX_COLUMNS:
            raise too_many_columns(f"{source.path}, line {line.line}")
    if header is None:
        source.require_few_lines()
        found = [split.names for line in lines[:5] for split in line]
        # Columns' names are short, which keeps a record's own separators from passing for a header's.
        short = [cells for cells in found if all(len(cell) <= 40 for cell in cells)]
        names = max(short or found, key=_extent, default=[])
        raise wanted.missing(str(source.path), "header row with the column", names)
    if rival := _rival(lines, header):
        raise source.problem(
            header.line,
            f"this may be the header, or a row under line {rival.line}, whose columns are "
            f"{listed(rival.names)}. Pass {wanted.flags[0]} with one of those, or remove the lines above "
            "the header.",
        )
    if any(line.text.strip(f'{_DELIMITERS} "') for line in above):
        note(source.path, f"line {header.line} is the header, and the lines above it are skipped.")
    return header


def _first(lines: list[list[Header]], layout: ColumnNames) -> Header | None:
    """The first line that names the layout's columns. The delimiter is the one under which it does."""
    for line, below in zip(lines, [*lines[1:], []], strict=True):
        if header := next((split for split in line if layout in split.layouts), None):
            # A title may be a column's name, but hardly both of a pair's.
            wider = (split for split in below if _extent(split.names) > _extent(header.names) == 1)
            if not any(found == layout or len(found) > 1 for split in wider for found in split.layouts):
                return header
    return None


def _rival(lines: list[list[Header]], header: Header) -> Header | None:
    """The first line above that is as wide as the header, unless a blank line sets those off as a title."""
    # A single column does not show its delimiter.
    delimiters = header.delimiter if len(header.names) > 1 else _DELIMITERS
    above = [h for line in lines for h in line if h.line < header.line and h.delimiter in delimiters]
    wide = [other for other in above if _extent(other.names) >= max(_extent(header.names), 2)]
    touches = any(other.line == header.line - 1 for other in wide)
    return wide[0] if wide and (touches or any(map(str.isdigit, header.names))) else None


def _extent(cells: list[str]) -> int:
    """Up to the last that is filled."""
    return max((number for number, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _has_quoting(source: Source, header: Header) -> bool:
    """Whether quotes enclose cells. Tables with tabs are often written without, and then quotes are text."""
    if source.per in ("line", "row"):
        return source.per == "row"
    is_single = len(header.names) == 1
    if '"' in header.text or '"' not in source.text or (is_single and source.path.suffix.lower() == ".csv"):
        return True
    if not _walk(source, header, quoting=False)[0]:
        return True
    is_valid, span = _walk(source, header, quoting=True)
    if span and (is_valid or is_single):
        raise source.problem(
            span[0],
            f"a quote opens here and closes on line {span[1]}, so these lines may be one record or several. "
            "Pass --record-per row if quotes enclose cells, or --record-per line if they are text.",
        )
    return is_valid or header.delimiter != "\t"


def _walk(source: Source, header: Header, quoting: bool) -> tuple[bool, tuple[int, int] | None]:
    """Whether the table can be read so, and the lines of the first row that takes several."""
    span = None
    try:
        for first, last, _ in _rows(source, header, quoting):
            span = span or ((first, last) if last > first else None)
    except Problem:
        return False, span
    return True, span


def _rows(source: Source, header: Header, quoting: bool) -> Iterator[tuple[int, int, list[str]]]:
    """Each row's first line, last line and cells."""
    named, width = _extent(header.names), None
    for count, (line, last, cells) in enumerate(_parsed(source, header, quoting)):
        if count == MAX_ROWS:
            raise too_many_rows(source.path)
        if not "".join(cells).strip():
            continue
        width = width or len(cells)
        # A row of any other width may be a piece of a record, or have its cells in the wrong columns.
        if len(cells) != width or width < named or "".join(cells[named:]).strip():
            if len(cells) > MAX_COLUMNS:
                raise too_many_columns(f"{source.path}, line {line}")
            size = "this row has 1 cell" if len(cells) == 1 else f"this row has {len(cells)} cells"
            expected = f"the header names {named}" if len(cells) != named else f"the first row has {width}"
            remedy = _QUOTE if quoting else "With --record-per line, no text may hold the separator."
            raise source.problem(line, f"{size}, but {expected}. Remove it if it is no record. {remedy}")
        yield line, last, cells


def _parsed(source: Source, header: Header, quoting: bool) -> Iterator[tuple[int, int, list[str]]]:
    # A spreadsheet quotes only its own delimiter, and a single column does not show which that is.
    reader = csv.reader(
        source.lines(header.end),
        delimiter=header.delimiter if len(header.names) > 1 else _NO_DELIMITER,
        quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    line, earlier_limit = header.line + 1, csv.field_size_limit(MAX_CHARACTERS)
    try:
        for cells in reader:
            last = header.line + reader.line_num
            yield line, last, cells
            line = last + 1
    except csv.Error as error:
        literal = "If quotes are always part of the text, pass --record-per line."
        causes = {
            "field limit": f"a cell {TOO_LONG}, or its quote is never closed. {_QUOTE}",
            "end of data": f"a quote is never closed. {_QUOTE} {literal}",
            "new-line": f"a carriage return stands outside quotes. {_QUOTE}",
            "expected after": f"a quote is not closed at the end of its cell. {_QUOTE} {literal}",
        }
        cause = next((cause for sign, cause in causes.items() if sign in str(error)), f"{error}. {_QUOTE}")
        raise source.problem(line, cause) from None
    finally:
        csv.field_size_limit(earlier_limit)


def _cells(line: str, delimiter: str) -> list[str]:
    if line.count(delimiter) >= MAX_COLUMNS:
        return []
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []

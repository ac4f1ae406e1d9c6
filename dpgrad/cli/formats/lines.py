"""Plain text: one record per line, or per paragraph."""

import itertools
from collections import Counter
from collections.abc import Iterator

from dpgrad.cli.formats.columns import Row
from dpgrad.cli.formats.source import Source


def has_tab_columns(source: Source) -> bool:
    """Whether most of the first lines hold the same number of tabs, as a spreadsheet's .txt export does."""
    counts = Counter(line.strip().count("\t") for _, line, _ in itertools.islice(source.filled_lines(), 100))
    return any(tabs and count > max(counts.total() / 2, 1) for tabs, count in counts.items())


def read_lines(source: Source) -> Iterator[Row]:
    source.require_few_lines()
    if "\r" in source.text:
        raise source.problem(
            source.line_at(source.text.index("\r")),
            "a carriage return may or may not end a record, as other lines end in a line feed. Replace it "
            "with a space or a line feed.",
        )
    if source.per == "paragraph":
        return (Row(f"line {number}", ("\n".join(lines),)) for number, lines in _paragraphs(source))
    if source.per is None:
        starts = {number: len(lines) for number, lines in _paragraphs(source)}
        if 1 < len(starts) < (count := sum(starts.values())):
            raise source.problem(
                next(number for number, length in starts.items() if length > 1),
                f"the file may hold {count:,} lines, or {len(starts):,} paragraphs between blank lines. Pass "
                "--record-per paragraph if such lines belong together, or else --record-per line.",
            )
    return (Row(f"line {number}", (line,)) for number, line, _ in source.filled_lines())


def _paragraphs(source: Source) -> Iterator[tuple[int, list[str]]]:
    """Each one's first line number, and its lines."""
    first = 0
    lines: list[str] = []
    for number, line, _ in source.filled_lines():
        if lines and number != first + len(lines):
            yield first, lines
            lines = []
        first = first if lines else number
        lines.append(line)
    if lines:
        yield first, lines

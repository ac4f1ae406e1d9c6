"""Plain text: one record per line."""

import re
from collections import Counter
from collections.abc import Iterator

from dpgrad.cli.formats.source import Source


def has_tab_columns(source: Source) -> bool:
    """Whether most of the first lines hold the same number of tabs, as a spreadsheet's .txt export does."""
    lines = [line for line in source.text.split("\n", 100)[:100] if line.strip()]
    counts = Counter(line.strip().count("\t") for line in lines)
    return any(tabs and count > max(len(lines) / 2, 1) for tabs, count in counts.items())


def read_lines(source: Source) -> Iterator[tuple[int, str]]:
    if "\r" in source.text:
        raise source.problem(
            source.line_at(source.text.index("\r")),
            "a carriage return may or may not end a record, as other lines end in a line feed. Replace it "
            "with a space or a line feed.",
        )
    # Not splitlines(), which also breaks at form feeds and Unicode's separators.
    lines = source.text.split("\n")
    shape = "".join("x" if line.strip() else " " for line in lines)
    if "xx" in shape and re.search("x +x", shape):
        source.note(
            "each line is a record, whatever the blank lines between. If a paragraph is one person's "
            "text, use .jsonl or .csv, or it will be protected only line by line."
        )
    return ((number, line) for number, line in enumerate(lines, 1) if line.strip())

"""A data file as text, with one kind of line end."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dpgrad.cli.formats import decoding
from dpgrad.cli.formats.kinds import MAX_SPAN, TOO_LONG
from dpgrad.cli.formats.notes import note
from dpgrad.cli.problems import Problem

TABLES = (".csv", ".tsv", ".tab")
OBJECTS = (".jsonl", ".ndjson", ".json")
PLAIN = (".txt", ".text", "")
_EXPORT = "Export or unpack it as .csv, .jsonl or .txt."
_NOT_TEXT = {
    b"PK\x03\x04": f"a workbook, a document or a zip archive. {_EXPORT}",
    b"\xd0\xcf\x11\xe0": f"an Excel or Word file. {_EXPORT}",
    b"\x1f\x8b": f"a gzip archive. {_EXPORT}",
    b"%PDF-": f"a PDF file. {_EXPORT}",
    b"{\\rtf": f"rich text. {_EXPORT}",
    b"PAR1\x15": "a Parquet file. Give it the suffix .parquet.",
}


@dataclass(frozen=True)
class Source:
    path: Path
    text: str  # CRLF is now LF. A lone CR remains only where the file's lines end otherwise.

    def problem(self, line: int, message: str) -> Problem:
        return Problem(f"{self.path}, line {line}: {message}")

    def line_at(self, offset: int) -> int:
        return self.text.count("\n", 0, offset) + 1

    def lines(self) -> Iterator[str]:
        """With their ends. Not splitlines(), which also breaks at form feeds and Unicode's separators."""
        return (line[0] for line in re.finditer(r"[^\n]*\n|[^\n]+", self.text))


def unreadable(path: Path, error: OSError) -> Problem:
    return Problem(f"Cannot read {path}: {error.strerror or error}. Give the path of a file.")


def load(path: Path, encoding: str | None) -> Source:
    if encoding is None:
        text, guessed = decoding.guess(path, _content(path))
    else:
        text, guessed = decoding.decode(path, _content(path), encoding), None
    # One change a statement, so that no more than two copies of a large file exist at once.
    text = text.rstrip("\x1a")  # DOS tools end a file with Ctrl-Z.
    text = text.replace("\r\n", "\n")
    text = text.replace("\r\n", "\n")  # Windows makes CR CR LF of a CRLF that is written as text.
    if "\r\n" in text:
        text = re.sub(r"(?<!\r)\r+\n", "\n", text)
    # Classic Mac line ends. A table of that age may also have line feeds, inside its cells.
    if re.fullmatch(r"[^\n]*+\s*+", text) or (
        path.suffix.lower() in TABLES and re.match(r"[^\r\n]*+\r", text)
    ):
        text = text.replace("\r", "\n")
    # Joining files leaves a byte-order mark at the start of each.
    text = text.removeprefix("\ufeff")
    text = text.replace("\n\ufeff", "\n")
    source = Source(path, text)
    if control := re.search(r"[\x00-\x06]", text):
        raise source.problem(
            source.line_at(control.start()),
            f"this is binary data, or text that is damaged or in another encoding. {decoding.REMEDY}",
        )
    if guessed:
        note(path, guessed)
    return source


def _content(path: Path) -> bytes:
    chunks: list[bytes] = []
    try:
        with path.open("rb") as file:
            while chunk := file.read(MAX_SPAN):
                for start, kind in _NOT_TEXT.items():
                    if not chunks and chunk.startswith(start):
                        raise Problem(f"{path} is {kind}")
                endless = len(chunk) == MAX_SPAN and b"\n" not in chunk and b"\r" not in chunk
                if endless and path.suffix.lower() != ".json":
                    raise Problem(
                        f"A line of {path} {TOO_LONG}. Put each record on a line of its own, and shorten any "
                        "that is too long."
                    )
                chunks.append(chunk)
    except OSError as error:
        raise unreadable(path, error) from None
    return b"".join(chunks)

"""A data file as text, with one kind of line end."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dpgrad.cli.formats.kinds import MAX_ROWS, MAX_SPAN, TOO_LONG, TOO_WIDE, too_many_rows
from dpgrad.cli.problems import Problem, require_packages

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
_BINARY = "binary data, or text that is damaged or in another encoding"
_ENCODING = "Pass --encoding with the file's encoding, or repair the file and save it as UTF-8."
_LINE = re.compile(r"[^\n]*+\n|[^\n]+")
_FILLED = re.compile(r"\S[^\n]*+\n?")


@dataclass(frozen=True)
class Source:
    path: Path
    text: str  # CRLF is now LF. A lone CR remains only where the file's lines end otherwise.
    per: str | None  # What --record-per gave.

    def problem(self, line: int, message: str) -> Problem:
        return Problem(f"{self.path}, line {line}: {message}")

    def line_at(self, offset: int) -> int:
        return self.text.count("\n", 0, offset) + 1

    def lines(self, start: int = 0) -> Iterator[str]:
        """With their ends. Not splitlines(), which also breaks at form feeds and Unicode's separators."""
        return (line[0] for line in _LINE.finditer(self.text, start))

    def filled_lines(self) -> Iterator[tuple[int, str, int]]:
        """Each line that is not blank: its number, its text, and where the next begins."""
        number, before = 1, 0
        for found in _FILLED.finditer(self.text):
            start = self.text.rfind("\n", 0, found.start()) + 1
            number, before = number + self.text.count("\n", before, start), start
            yield number, self.text[start : found.end()].removesuffix("\n"), found.end()

    @property
    def has_many_lines(self) -> bool:
        return self.text.count("\n", 0, -1) >= MAX_ROWS

    def require_few_lines(self) -> None:
        if self.has_many_lines:
            raise too_many_rows(self.path)


def unreadable(path: Path, error: OSError) -> Problem:
    return Problem(f"Cannot read {path}: {error.strerror or error}. Give the path of a file.")


def load(path: Path, encoding: str | None, per: str | None) -> Source:
    text = _decoded(path, _content(path), encoding)
    # One change a statement, so that no more than two copies of a large file exist at once.
    text = text.rstrip("\x1a")  # DOS tools end a file with Ctrl-Z.
    text = text.replace("\r\n", "\n")
    text = text.replace("\r\n", "\n")  # Windows makes CR CR LF of a CRLF that is written as text.
    if "\r\n" in text:
        text = re.sub(r"(?<!\r)\r+\n", "\n", text)
    # Classic Mac line ends. A table of that age may also have line feeds, inside its cells.
    if "\r" in text and (
        re.fullmatch(r"[^\n]*+\s*+", text)
        or (path.suffix.lower() in TABLES and re.match(r"[^\r\n]*+\r", text))
    ):
        text = text.replace("\r", "\n")
    # Joining files leaves a byte-order mark at the start of each.
    text = text.removeprefix("\ufeff")
    text = text.replace("\n\ufeff", "\n")
    source = Source(path, text, per)
    if controls := [at for code in range(7) if (at := text.find(chr(code))) >= 0]:
        raise source.problem(source.line_at(min(controls)), f"this is {_BINARY}. {_ENCODING}")
    return source


def _decoded(path: Path, content: bytes, encoding: str | None) -> str:
    if encoding is None:
        require_packages("Reading a file without --encoding", "chardet")
        import chardet

        encoding = chardet.detect(
            content, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=len(content) + 1
        )["encoding"]
    if encoding is None:
        raise Problem(f"{path} is {_BINARY}. {_ENCODING}")
    try:
        return content.decode(encoding)
    except UnicodeError as error:
        place = ""
        if isinstance(error, UnicodeDecodeError):
            before = content[: len(content) - len(error.object) + error.start]
            with contextlib.suppress(UnicodeError):
                place = ", line " + str(before.decode(encoding).count("\n") + 1)
        raise Problem(f"{path}{place}: the text is not valid {encoding}. {_ENCODING}") from None
    except LookupError:
        raise Problem(
            f"--encoding {encoding!r} is no text encoding. Give a name such as utf-8, utf-16 or cp1252."
        ) from None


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
                        f"A line of {path} {TOO_LONG}, or {TOO_WIDE}. Put each record on a line of its own, "
                        "shorten any that is too long, and keep only the columns that you need."
                    )
                chunks.append(chunk)
    except OSError as error:
        raise unreadable(path, error) from None
    return b"".join(chunks)

"""A data file as text: its encoding, its line ends, and how its readers report on it."""

import codecs
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from dpgrad.cli.problems import Problem

TABLES = (".csv", ".tsv", ".tab")
OBJECTS = (".jsonl", ".ndjson", ".json")
PLAIN = (".txt", ".text", "")
MAX_CHARACTERS = 1_000_000
TOO_LONG = f"is longer than the limit of {MAX_CHARACTERS:,} characters for a record"
_CHUNK = 16 * MAX_CHARACTERS  # Bytes. A character takes at most 12, as a JSON escape.
_RESAVE = "Save the file as UTF-8."
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook, a document or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file",
    b"\x1f\x8b": "a gzip archive",
    b"%PDF-": "a PDF file",
    b"PAR1\x15": "a Parquet file",
    b"{\\rtf": "rich text",
}
_MARKS = {  # UTF-32's little-endian mark begins with UTF-16's, so it comes first.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
# What other code pages look like in Windows-1252: runs of accented letters, or a symbol inside a word.
_NOT_WESTERN = re.compile(r"[À-ÿ]{4}|[¡-ÿ]{6}|[^\W\d][¡£¥±³¶¹¼¾¿‡ˆƒ][a-z]|[\x80-\x9f\ufffd]")


@dataclass(frozen=True)
class Source:
    path: Path
    text: str  # CRLF is now LF. A lone CR remains only where the file's lines end otherwise.

    def problem(self, line: int, message: str) -> Problem:
        return Problem(f"{self.path}, line {line}: {message}")

    def line_at(self, offset: int) -> int:
        return self.text.count("\n", 0, offset) + 1

    def note(self, message: str) -> None:
        print(f"dpgrad: {self.path}: {message}", file=sys.stderr)


def load(path: Path) -> Source:
    text = _decoded(path, _content(path)).rstrip("\x1a")  # DOS tools end a file with Ctrl-Z.
    text = re.sub(r"(?<!\r)\r+\n", "\n", text)
    # Classic Mac line ends. A table of that age may also have line feeds, inside its cells.
    if "\n" not in text.rstrip() or (path.suffix.lower() in TABLES and re.match(r"[^\r\n]*\r", text)):
        text = text.replace("\r", "\n")
    # Joining files leaves a byte-order mark at the start of each.
    source = Source(path, text.removeprefix("\ufeff").replace("\n\ufeff", "\n"))
    if control := re.search(r"[\x00-\x06]", source.text):
        raise source.problem(source.line_at(control.start()), f"this is binary data, not text. {_RESAVE}")
    return source


def _content(path: Path) -> bytes:
    chunks: list[bytes] = []
    try:
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK):
                for start, kind in _NOT_TEXT.items():
                    if not chunks and chunk.startswith(start):
                        raise Problem(f"{path} is {kind}. Export or unpack it as .csv, .jsonl or .txt.")
                endless = len(chunk) == _CHUNK and b"\n" not in chunk and b"\r" not in chunk
                if endless and path.suffix.lower() != ".json":
                    raise Problem(f"A line of {path} {TOO_LONG}. Put each record on a line of its own.")
                chunks.append(chunk)
    except OSError as error:
        raise Problem(f"Cannot read {path}: {error.strerror or error}. Give the path of a file.") from None
    return b"".join(chunks)


def _decoded(path: Path, content: bytes) -> str:
    stated = next((name for mark, name in _MARKS.items() if content.startswith(mark)), None)
    encoding = stated or _unmarked_encoding(content[:4096])
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, "replace").count("\n") + 1
    if stated or encoding != "utf-8" or not content.decode("utf-8", "ignore").isascii():
        raise Problem(
            f"{path}, line {line}: the text is not valid {encoding.upper()}. The file is cut short, or is "
            f"partly or wholly in another encoding. {_RESAVE}"
        )
    source = Source(path, content.decode("cp1252", "replace"))
    if odd := _NOT_WESTERN.search(source.text):
        raise source.problem(
            source.line_at(odd.start()), f"the encoding is neither UTF-8 nor Windows-1252. {_RESAVE}"
        )
    sample = re.search(r"\w{0,12}[^\x00-\x7f]\w{0,12}", source.text)
    assert sample is not None
    source.note(f"not UTF-8, so read as Windows-1252. If {sample[0]!r} looks wrong, save the file as UTF-8.")
    return source.text


def _unmarked_encoding(start: bytes) -> str:
    """UTF-16 shows by the zero bytes of its ASCII characters, which all fall on one side."""
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > max(len(start) // 16, 8 * min(even, odd), 1):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"

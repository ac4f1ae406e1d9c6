import sys

import pytest

from dpgrad.cli.problems import Problem
from dpgrad.cli.records import Columns, read

WESTERN = [
    "The card has not arrived, and it’s been “two weeks”.",
    "Le café était fermé à cause des fêtes de Noël.",
    "Grüße aus Köln: die Gebühr beträgt 5 €.",
    "A transferência não foi concluída.",
]
RUSSIAN = ["Где моя карта? Жду уже неделю.", "Перевод не прошёл, верните деньги.", "Спасибо за помощь."]
WIDE = [*WESTERN, *RUSSIAN, "カードがまだ届いていません 😂", "<meta charset=latin-1> shows up in my e-mail"]


@pytest.fixture
def texts(tmp_path):
    def texts(content, encoding=None):
        (tmp_path / "data.txt").write_bytes(content)
        return [record for record, _ in read(tmp_path / "data.txt", Columns(), encoding)]

    return texts


@pytest.mark.parametrize(
    ("encoding", "lines"),
    [(name, WIDE) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")]
    + [("cp1252", WESTERN), ("cp1251", RUSSIAN)],
)
def test_ordinary_files_are_read_as_written(texts, capsys, encoding, lines):
    for repeats, end in ((1, "\n"), (100, "\n"), (3, "\r")):
        assert texts(end.join(lines * repeats).encode(encoding)) == lines * repeats
    assert not capsys.readouterr().err


@pytest.mark.parametrize("symbol", ["✓", "✓ ✗", "¯\\_(ツ)_/¯", "\u200b", "★★★★★", "x²≤∞", "\x1b[31m✗\x1b[0m"])
def test_utf8_with_symbols_is_read_as_written(texts, symbol):
    for count in (1, 5, 200):
        lines = [f"Card{symbol}{n} {symbol} is{symbol} late." for n in range(count)]
        assert texts("\n".join(lines).encode()) == lines


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_one_late_accent_in_a_large_file_is_read(texts, encoding):
    lines = ["Where is my card? " * 10 + "Help."] * 5000 + ["I lost it at the café."]
    assert texts("\n".join(lines).encode(encoding)) == lines


@pytest.mark.parametrize(
    ("content", "encoding", "cause"),
    [
        ("\n".join(WESTERN).encode("utf-16")[:-1], None, "not valid"),
        ("\n".join(WESTERN).encode() + b"\xe2\x82", None, "line 4: the text is not valid"),
        (b"one\ntwo\ncaf\xe9 au lait", "utf-8", "line 3: the text is not valid utf-8"),
        (bytes(range(256)) * 4, None, "binary data"),
    ],
    ids=["utf-16 cut short", "utf-8 cut short", "named", "binary"],
)
def test_a_file_that_does_not_decode_names_the_flag(texts, content, encoding, cause):
    with pytest.raises(Problem, match=f"{cause}.*--encoding"):
        texts(content, encoding)


@pytest.mark.parametrize(("line", "encoding"), [("Mały pies", "cp1250"), ("カードが届かない", "Shift-JIS")])
def test_a_named_encoding_is_used(texts, line, encoding):
    assert texts(line.encode(encoding), encoding) == [line]


@pytest.mark.parametrize("name", ["utf-9", "", "base64"])
def test_an_unknown_encoding_is_refused(texts, name):
    with pytest.raises(Problem, match="is no text encoding"):
        texts(b"one", name)


def test_a_missing_library_names_the_extra(texts, monkeypatch):
    monkeypatch.setitem(sys.modules, "chardet", None)
    assert texts(b"one", "utf-8") == ["one"]
    with pytest.raises(Problem, match="needs chardet.*extra `hf`"):
        texts(b"one")

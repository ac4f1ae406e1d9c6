import csv
import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpgrad.cli import records as reader
from dpgrad.cli.formats.kinds import MAX_CHARACTERS
from dpgrad.cli.problems import Problem
from dpgrad.cli.records import Columns

RECORDS = ["Café, déjà vu", 'She said "no"; twice', "First line\n\nsecond\tline", "5 € – really"]
LINES = [record.replace("\n", " ") for record in RECORDS]


def table(records=RECORDS, delimiter=",", header=("id", "text", "label"), **options):
    file = io.StringIO()
    writer = csv.writer(file, delimiter=delimiter, **{"lineterminator": "\n"} | options)
    writer.writerow(header)
    for number, record in enumerate(records):
        writer.writerow([number, record, "x"] if len(header) == 3 else [record])
    return file.getvalue()


def objects(records=RECORDS, **options):
    return "".join(
        json.dumps({"id": 1, "text": record}, ensure_ascii=False, **options) + "\n" for record in records
    )


@pytest.fixture
def read(tmp_path):
    def read(suffix, content, column=None):
        path = tmp_path / f"data{suffix}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return [record for record, _ in reader.read(path, Columns(column))]

    return read


UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
def test_encodings_and_line_ends_change_nothing(read, encoding, newline):
    for suffix, text, expected in [
        (".csv", table(), RECORDS),
        (".jsonl", objects(), RECORDS),
        (".txt", "\n".join(LINES), LINES),
    ]:
        assert read(suffix, text.replace("\n", newline).encode(encoding)) == expected


SAME = {
    "semicolons": (".csv", table(delimiter=";")),
    "tabs": (".TSV", table(delimiter="\t")),
    "bars": (".csv", table(delimiter="|")),
    "a spreadsheet's Unicode text": (".txt", table(delimiter="\t").encode("utf-16")),
    "Mac rows around line feeds": (".tsv", table(delimiter="\t", lineterminator="\r", quoting=csv.QUOTE_ALL)),
    "one column": (".csv", table(header=["text"])),
    "one column with bare commas": (".csv", table(delimiter=";", header=["text"])),
    "other case": (".csv", table(header=["ID", " Text ", "Label"])),
    "an index without a name": (".csv", table(header=["", "text", "label"])),
    "a title": (".csv", "Notes of May,,\nExported,today\n\n" + table()),
    "a title that names the column": (".csv", "Text\n\n" + table()),
    "a separator hint": (".csv", "sep=;\n" + table(delimiter=";")),
    "blank rows": (".csv", "\n" + table().replace("x\n", "x\n\n,,\n  \n")),
    "trailing separators": (".csv", table().replace("x\n", "x,,\n")),
    "joined tables": (".csv", "\ufeff" + table(RECORDS[:2]) + "\ufeff" + table(RECORDS[2:]) + "\x1a"),
    "indented objects": (".jsonl", objects(indent=2)),
    "objects under another suffix": (".txt", objects()),
    "a key in other case": (".ndjson", objects().replace('"text"', '"TEXT"')),
    "an array": (".json", json.dumps([{"text": record} for record in RECORDS], indent=1)),
    "strings": (".jsonl", "\n\n".join(map(json.dumps, RECORDS))),
}


@pytest.mark.parametrize("name", SAME)
def test_other_forms_give_the_same_records(read, name):
    assert read(*SAME[name]) == RECORDS


REFUSED = [
    (".csv", "id,text\n1,one\nrecord\n", "line 3: this row has 1 cell,"),
    (".csv", "id,text\n1,one, record\n", "line 2: this row has 3 cells"),
    (".csv", "text,label\nfine,a\none, record,\n", "line 3: this row has 3 cells"),
    (".csv", "id,text,\n1,one, record\n", "line 2: .*the header names 2"),
    (".csv", 'id,text\n1,"a\nb"\n2,"one\n3,two\n', "line 4: a quote is never closed"),
    (".csv", 'id,text\n1,"one\n2,"two"\n', "line 2: a quote is not closed"),
    (".csv", "text\none\rrecord\n", "line 2: a carriage return"),
    (".csv", "1,one\n2,text\n3,two\n", "line 2: .*or a row under line 1"),
    (".csv", "prompt,response\na,b\nresponse,prompt\nd,c\n", "line 3: this is the header in another order"),
    (".csv", "Text,TEXT\na,b\n", "2 columns are named"),
    (".csv", "Notes\nid;note\n1;a\n", "no header row with the column 'text'.*'id', 'note'"),
    (".csv", "id,text\n1,\n", "no records"),
    (".txt", "id\tnote\n1\ta\n", "no header row"),
    (".txt", "one\nre\rcord\n", "line 2: a carriage return"),
    (".txt", " \n", "no records"),
    (".txt", b"one\n" + b"two " * 200 + b"\x01\n", "line 2: .*binary"),
    (".csv", gzip.compress(b"text\na"), "gzip"),
    (".xlsx", b"PK\x03\x04", "workbook"),
    (".md", "A wrapped\nparagraph.", "where a record ends"),
    (".jsonl", '\n{"text": "a"}\n\n{"text": "b",}', "line 4: invalid JSON"),
    (".jsonl", '{"text": "a"}\n{"body": "b"}', "line 2 has no key 'text'.*'body'"),
    (".jsonl", '{"text": "a", "text": "b"}', "2 keys are named"),
    (".jsonl", '{"text": ["one", "record"]}', "a list"),
    (".jsonl", '["one", "record"]', "line 1: the text is a list"),
    (".jsonl", '"one ""record"""', "closing quote"),
    (".jsonl", '{"text": "\\ud83d"}', "half a character"),
    (".json", '["a" "b"]', "line 1: invalid JSON at column 6"),
    (".json", '["a",\n]', "line 2: invalid JSON at column 1"),
    (".json", '["a",\n"b"', "line 2: .*ends inside a value"),
    (".json", '["a"]\n["b"]', "line 2: more follows the array"),
    (".json", "[" * 100_000, "too deep"),
]


@pytest.mark.parametrize(("suffix", "content", "cause"), REFUSED, ids=[case[2] for case in REFUSED])
def test_an_unclear_file_is_refused_with_its_cause(read, suffix, content, cause):
    with pytest.raises(Problem, match=cause):
        read(suffix, content)


def test_a_path_that_is_no_file_is_refused(tmp_path):
    for path in (tmp_path, tmp_path / "absent.csv"):
        with pytest.raises(Problem, match="Cannot read"):
            reader.read(path, Columns())


@pytest.mark.parametrize(
    ("suffix", "content", "note"),
    [
        (".csv", "Title\nid,text\n1,a\n2,b\n3,c\n", "line 2 is the header"),
        (".csv", "id,text\n1,a\n2,\n3,b\n4,c\n", "skipped 1 without text, the first at line 3"),
        (".csv", "text\na\ntext\nb\nc\n", "skipped 1 that repeat the header, the first at line 3"),
        (".json", '["a", null, "b", " ", "c"]', "skipped 2 without text, the first at item 2"),
    ],
)
def test_what_is_skipped_or_assumed_is_said(read, capsys, suffix, content, note):
    assert len(read(suffix, content)) == 3
    assert note in capsys.readouterr().err


def test_an_exact_column_name_wins(read):
    assert read(".csv", "Note,note,Long Note\na,b,c\n", "note") == ["b"]
    assert read(".csv", "Note,note,Long Note\na,b,c\n", "long_note") == ["c"]


def test_only_a_line_end_separates_lines(read, capsys):
    record = 'one\u2028"record",\x0c\x85\x1c\x0bstill'
    assert read(".txt", f"{record}\nnext\n", "note") == [record, "next"]
    assert not capsys.readouterr().err


@pytest.mark.parametrize(("suffix", "write"), [(".csv", table), (".jsonl", objects), (".txt", "\n".join)])
def test_the_limit_on_a_record(read, suffix, write):
    before = csv.field_size_limit()
    assert read(suffix, write(["a" * MAX_CHARACTERS])) == ["a" * MAX_CHARACTERS]
    for length in (MAX_CHARACTERS + 1, 33 * MAX_CHARACTERS):
        with pytest.raises(Problem, match="limit of 1,000,000 characters"):
            read(suffix, write(["a" * length]))
    assert csv.field_size_limit() == before


@given(
    st.lists(st.text("ab é,;|\t\n\"'\\{\u2028", max_size=12).map(str.strip).filter(bool), min_size=1),
    st.sampled_from(",;\t|"),
    st.sampled_from([("id", "text", "label"), ("text",)]),
)
def test_written_records_come_back(tmp_path_factory, records, delimiter, header):
    folder = tmp_path_factory.mktemp("files")
    for name, text in [("a.csv", table(records, delimiter, header)), ("a.jsonl", objects(records))]:
        (folder / name).write_bytes(text.encode())
        assert reader.read(folder / name, Columns(), per="row") == [(record, "") for record in records]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "text,Customer ID\none,Ann\ntwo, ann\u200b \nthree,17\n,\nfour,017\n"),
        ("a.tsv", "customer_id\ttext\nAnn\tone\nANN\ttwo\n17.0\tthree\n17\tfour\n"),
        (
            "a.jsonl",
            "".join(
                json.dumps({"text": text, "customer_id": user}) + "\n"
                for text, user in [("one", "Ann"), ("two", "ann"), ("three", 17), ("four", "17")]
            ),
        ),
    ],
)
def test_one_users_id_has_one_spelling(name, content, tmp_path):
    (tmp_path / name).write_text(content)
    found = reader.read(tmp_path / name, Columns(user="customer_id"))
    assert found == [("one", "ann"), ("two", "ann"), ("three", "17"), ("four", "17")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,user\none,a\ntwo,\n", "line 3: the record has no user id"),
        ("a.csv", "text,user\none,a\ntwo,NULL\n", "line 3: the record has no user id"),
        ("a.csv", "text,user\none,a\ntwo,#REF!\n", "line 3: the record has no user id"),
        ("a.csv", "text,owner\none,a\n", "no column 'user'.*--user-column with one of"),
        ("a.jsonl", '{"text": "one", "user": null}', "line 1: the record has no user id"),
        ("a.jsonl", '{"text": "one", "user": ["a", "b"]}', "line 1: the user id is neither"),
        ("a.jsonl", '{"text": "one", "user": 1}\n{"text": "two"}', "line 2 has no key 'user'"),
        ("a.txt", "one\ntwo\n", "plain text"),
    ],
)
def test_a_record_without_a_user_is_refused(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(Problem, match=message):
        reader.read(tmp_path / name, Columns(user="user"))


@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("a.txt", "one\n\ntwo\n", None),
        ("a.txt", "id,text\n1,one\n2,two\n", None),
        ("a.csv", "text,prompt\nx,one\ny,two\n", None),
        ("a.csv", "mr,prompt\none,x\ntwo,y\n", "mr"),
        ("a.jsonl", '{"prompt": "one", "completion": "x"}\n{"text": "two"}', None),
    ],
)
def test_prompts(name, content, column, tmp_path):
    (tmp_path / name).write_text(content)
    assert reader.read_prompts(tmp_path / name, column) == ["one", "two"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"question": "one"}', "no key 'prompt'.*--prompt-column with one of: 'question'"),
        ('{"prompt": [{"role": "user", "content": "one"}]}', "line 1: the prompt is a list"),
    ],
)
def test_a_file_without_prompts_is_refused(content, message, tmp_path):
    (tmp_path / "a.jsonl").write_text(content)
    with pytest.raises(Problem, match=message):
        reader.read_prompts(tmp_path / "a.jsonl", None)


@given(st.lists(st.text('aé😀"\\\n', min_size=1).map("x{}x".format), min_size=1), st.integers(1, 40))
def test_json_reads_alike_wherever_its_window_ends(tmp_path_factory, records, window):
    folder = tmp_path_factory.mktemp("files")
    rows = [{"score": -1.5e-7, "text": record, "seen": False} for record in records]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dpgrad.cli.formats.scanner.MAX_CHARACTERS", window)
        for name, text in [("a.json", json.dumps(rows)), ("a.jsonl", "\n".join(map(json.dumps, rows)))]:
            (folder / name).write_text(text)
            assert reader.read(folder / name, Columns()) == [(record, "") for record in records]

"""Ordinary files are read, and one that has two readings is refused with both."""

import json

import pandas as pd
import pytest

from dpgrad.cli.problems import Problem
from dpgrad.cli.records import Columns, Message, Pair, read
from tests.cli.data_files import CHAT, SUFFIXES, records

ROWS = [{"user": "ann", "text": "one, [1]"}, {"user": "bob", "text": 'two "{'}]
OWNED = [(row["text"], row["user"]) for row in ROWS]


@pytest.mark.parametrize("separator", ["\t", ",", "|"])
def test_stray_quotes_never_merge_users(written, separator):
    rows = [("user", "text"), ("ann", '"Hello'), ("bob", "fine"), ("cy", 'my TV is 55"'), ("di", "bye")]
    path = written("".join(separator.join(row) + "\n" for row in rows), ".tsv")
    with pytest.raises(Problem, match="line 2: .*closes on line 4.*--record-per row.*--record-per line"):
        records(path)
    assert read(path, Columns(user="user"), per="line") == [(text, user) for user, text in rows[1:]]
    assert len(records(path, "row")) == 2


def test_stray_quotes_in_a_single_column_of_tsv_are_refused(written):
    with pytest.raises(Problem, match="--record-per row"):
        records(written('text\n"Hello\nfine\n55"\n', ".tsv"))


@pytest.mark.parametrize("texts", [['"Best" bank', 'a "fair" fee'], ['"Hello', "bye"], ['"a', 'b"', '"c" d']])
def test_quotes_between_tabs_are_text_where_nothing_else_reads(written, texts):
    assert records(written("id\ttext\n" + "".join(f"1\t{text}\n" for text in texts), ".tsv")) == texts


def test_paragraphs_are_asked_about(written):
    path = written("One, which\nis wrapped.\n\nTwo.\n \nThree,\ntoo.\n", ".txt")
    with pytest.raises(Problem, match="5 lines, or 3 paragraphs.*--record-per paragraph.*--record-per line"):
        records(path)
    assert records(path, "paragraph") == ["One, which\nis wrapped.", "Two.", "Three,\ntoo."]
    assert len(records(path, "line")) == 5
    assert (
        records(written("\nOne\n\nTwo\n\n", ".txt"))
        == records(written("One\nTwo\n\n", ".txt"))
        == ["One", "Two"]
    )


def test_a_first_line_that_may_be_a_header_is_asked_about(written):
    path = written("prompt,completion\na,b\n", ".txt")
    with pytest.raises(Problem, match="a record, or a header.*--record-per line.*--record-per row"):
        records(path)
    assert records(path, "row") == [Pair("a", "b")] and records(path, "line") == ["prompt,completion", "a,b"]


@pytest.mark.parametrize(
    "content",
    [
        ",type,message\n0,text,Hello\n1,text,Bye\n",
        ",type,message\n\n0,text,Hello\n\n1,text,Bye\n",
        "Export\n\nwho;type;message\nann;text;Hello\nbob;image;Bye\n",
        "who,type,message,\nann,image,Hello,\nbob,text,Bye,\n",
    ],
)
def test_a_row_is_never_taken_as_the_header(written, content):
    path = written(content, ".csv")
    with pytest.raises(Problem, match="or a row under line .*'type', 'message'. Pass --text-column"):
        records(path)
    assert records(path, text="message") == ["Hello", "Bye"]


@pytest.mark.parametrize("orient", ["columns", "records", "index", "split", "table"])
@pytest.mark.parametrize("index", [[0, 1], ["a", "b"]])
def test_pandas_json_is_read(written, orient, index):
    path = written(pd.DataFrame(ROWS, index).to_json(orient=orient), ".json")
    assert read(path, Columns(user="user")) == OWNED
    chats = pd.DataFrame([{"messages": CHAT, "system": "Be brief."}] * 2, index)
    found = records(written(chats.to_json(orient=orient, indent=1), ".json"))
    assert [[message.content for message in chat] for chat in found] == [["Be brief.", "Hi", "Hello"]] * 2


@pytest.mark.parametrize(
    "document",
    [
        {"data": ROWS},
        {"version": 1, "tags": ["a"], "about": {"rows": 2}, "examples": ROWS},
        {"conversations": ROWS},
        {key: [row[key] for row in ROWS] for key in ROWS[0]},
    ],
)
def test_records_inside_one_object_are_read(written, document):
    assert read(written(json.dumps(document), ".json"), Columns(user="user")) == OWNED


def test_one_object_may_be_one_record_or_the_first(written):
    chat = (Message("user", "Hi"), Message("assistant", "Hello"))
    assert records(written(json.dumps({"messages": CHAT}), ".json")) == [chat]
    assert records(written('{"text": "a"}\n{"text": "b"}', ".json")) == ["a", "b"]
    shared = json.dumps({"system": "Be brief.", "data": [{"messages": CHAT}]})
    assert records(written(shared, ".json")) == [(Message("system", "Be brief."), *chat)]


def test_a_key_chooses_between_two_lists(written):
    path = written(json.dumps({"train": ROWS, "test": [{"text": "c"}]}), ".json")
    with pytest.raises(Problem, match="the items of 'train', or the items of 'test'. Pass --ignore-column"):
        records(path)
    assert records(path, ignored=("train",)) == ["c"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (json.dumps({"text": "A title", "data": ROWS}), "the items of 'data', or one, under 'text'"),
        (
            '{"text": {"0": "a", "1": "b"}, "user": {"1": "x", "0": "y"}}',
            "'text' and 'user' do not have the same",
        ),
        ('{"text": ["a", "b"], "user": "ann"}', "'text' and 'user' do not have the same rows"),
        ('{"a": {"text": "b", "user": 1}, "count": 1}', "'count' is not of the same kind"),
        ('{"note": {"0": "a"}, "user": {"0": "x"}}', "no key 'text'.*'note', 'user'"),
        ('{"data": [{"note": "a", "user": 1}]}', "item 1 has no key 'text'.*'note', 'user'"),
        ('{"columns": ["text", "user"], "data": [["a"]]}', "item 1: 'data' must list a cell for each"),
        ('{"data": [{"text": "a", "user": 1},\n{"text": "b', "line 2: invalid JSON"),
    ],
)
def test_an_unclear_object_is_refused_with_its_cause(written, content, cause):
    with pytest.raises(Problem, match=cause):
        records(written(content, ".json"), user="user")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_number_is_text_and_a_missing_text_is_skipped(written, capsys, suffix):
    assert records(written([{"id": 1}, {"id": 2, "text": 42}, {"id": 3, "text": None}], suffix)) == ["42"]
    assert "skipped 2 without text" in capsys.readouterr().err


def test_a_number_keeps_its_spelling(written):
    lines = (
        f'{{"prompt": "a", "completion": {value}, "input": NaN}}' for value in ("1.50", "1E3", "true", "NaN")
    )
    assert records(written("\n".join(lines))) == [Pair("a", text) for text in ("1.50", "1E3", "true")]


def test_na_is_a_name(written):
    assert read(written("user,text\nNa,a\nNan,b\n", ".csv"), Columns(user="user")) == [
        ("a", "na"),
        ("b", "nan"),
    ]
    with pytest.raises(Problem, match="'NA' stands for none"):
        records(written("user,text\nNA,a\n", ".csv"), user="user")

import datetime
import decimal
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dpgrad.cli.problems import Problem
from dpgrad.cli.records import Columns, Message, read, read_prompts

TEXTS = ["Café", None, " two\r\nlines "]


@pytest.fixture
def written(tmp_path):
    def written(columns, **options):
        pq.write_table(pa.table(columns), tmp_path / "data.parquet", **options)
        return tmp_path / "data.parquet"

    return written


@pytest.mark.parametrize(
    "kind",
    [pa.string(), pa.large_string(), pa.binary(), pa.dictionary(pa.int8(), pa.string())],
    ids=str,
)
def test_each_type_of_string_is_read(written, capsys, kind):
    path = written({"Text": pa.array(TEXTS, kind), "other": [[1.0]] * 3}, row_group_size=2)
    assert read(path, Columns()) == [("Café", ""), ("two\nlines", "")]
    assert "skipped 1 without text, the first at row 2" in capsys.readouterr().err
    assert read_prompts(path, None) == ["Café", "two\nlines"]


def test_a_large_dictionary_is_no_large_row(written):
    texts = [letter * 900_000 for letter in "abcdefg"]
    assert read_prompts(written({"text": pa.array(texts).dictionary_encode()}), None) == texts


def test_messages_may_be_maps(written):
    kind = pa.large_list(pa.map_(pa.string(), pa.string()))
    path = written({"messages": pa.array([[[("role", "assistant"), ("content", "Hi")]]], kind)})
    assert read(path, Columns()) == [((Message("assistant", "Hi"),), "")]


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        ([17, 2**62 + 1], ["17", str(2**62 + 1)]),
        ([17.0, -1e16, 0.5], ["17", "-10000000000000000", "0.5"]),
        ([decimal.Decimal("17.00")], ["17"]),
        ([b"\xff\x01"], ["ff01"]),
        (pa.array(["Ann", "ann "]).dictionary_encode(), ["ann", "ann"]),
    ],
)
def test_user_ids(written, ids, expected):
    path = written({"user": ids, "text": ["a"] * len(ids)})
    assert [user for _, user in read(path, Columns(user="user"))] == expected


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"text": ["a", "b"], "user": [1, None]}, "row 2: the record has no user id"),
        ({"text": ["a", "b"], "user": [1.0, float("nan")]}, "row 2: the record has no user id"),
        ({"text": ["a"], "user": [{"id": 1}]}, "row 1: the user id is neither"),
        ({"text": ["a"]}, "no column 'user'"),
        ({"body": ["a"], "user": [1]}, "no column 'text'.*'body'"),
        ({"text": [datetime.date(2024, 1, 1)], "user": [1]}, "row 1: the text is of type date"),
        ({"text": [b"\xff"], "user": [1]}, "row 1: the bytes are not UTF-8"),
        ({"text": pa.array([], pa.string()), "user": pa.array([], pa.int64())}, "no records"),
    ],
)
def test_an_unclear_table_is_refused(written, columns, cause):
    with pytest.raises(Problem, match=cause):
        read(written(columns), Columns(user="user"))


def test_a_damaged_file_is_refused_in_one_line(written):
    path = written({"text": ["a marked text", "b"]}, compression="none", write_page_checksum=True)
    whole = path.read_bytes()
    for content in (
        b"",
        b"text\na\n",
        whole[:-20],
        whole[:4] + bytes(20) + whole[24:],
        whole.replace(b"marked", b"parked"),
    ):
        path.write_bytes(content)
        with pytest.raises(Problem, match=r"damaged, or is not Parquet \(.+\)\. Export it again\.$"):
            read(path, Columns())


def test_a_wrong_path_or_suffix_is_named(written, tmp_path):
    with pytest.raises(Problem, match="Give it the suffix .parquet"):
        read(written({"text": ["a"]}).rename(tmp_path / "data.csv"), Columns())
    with pytest.raises(Problem, match="Cannot read"):
        read(tmp_path / "data.parquet", Columns())


def test_a_missing_library_names_the_extra(written, monkeypatch):
    path = written({"text": ["a"]})
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(Problem, match=r"needs pyarrow.*dpgrad\[hf\]"):
        read(path, Columns())

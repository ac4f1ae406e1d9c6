"""A huge record or file is refused by a process that could not hold it."""

import json
import os
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dpgrad.cli.problems import Problem
from dpgrad.cli.records import Columns, read
from tests.support.ranks import ROOT

SIZE = 45_000_000
MESSAGE = {"role": "assistant", "content": "Hello, and welcome."}
CAPPED = """
import pathlib, resource, sys
resource.setrlimit(resource.RLIMIT_AS, (512_000_000, 512_000_000))
from dpgrad.cli.problems import Problem
from dpgrad.cli.records import Columns, read
try:
    read(pathlib.Path(sys.argv[1]), Columns())
except Problem as problem:
    print(problem)
"""
# One emoji makes Python take four bytes for every character of a string.
HUGE = {
    "text.json": ('[{"text": "😀', "some words ", '"}]\r\n', "item 1: the JSON value is longer"),
    "escapes.jsonl": ('{"text": "\\ud83d\\ude00', "\\u00e9", '"}', "A line of"),
    "chat.jsonl": ('{"messages": [', json.dumps(MESSAGE) + ",\n", "{}]}", "line 1: the JSON value is longer"),
    "cell.csv": ('id,text\n1,"😀', "some words\r\n", '"', "line 2: a cell is longer"),
    "text.parquet": ("😀", "some words ", "", ""),
}
capped = pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce RLIMIT_AS")


def refusal(path):
    # OpenBLAS, which pyarrow loads, reserves address space for each core.
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, path], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    path.unlink()
    assert done.returncode == 0, done.stderr
    return done.stdout


@capped
@pytest.mark.parametrize("name", HUGE)
def test_45_megabytes_are_refused_within_512(name, tmp_path):
    start, middle, end, cause = HUGE[name]
    text, path = start + middle * (SIZE // len(middle)) + end, tmp_path / name
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"text": [text]}), path)
    else:
        path.write_bytes(text.encode())
    said = refusal(path)
    assert cause in said and "limit of 1,000,000 characters" in said


def test_a_huge_row_of_parquet_is_named(tmp_path):
    rows = [[MESSAGE]] * 300 + [[MESSAGE | {"content": "a" * 900_000}] * 6]
    pq.write_table(pa.table({"messages": rows}), tmp_path / "a.parquet")
    with pytest.raises(Problem, match="row 301: the row is longer than the limit"):
        read(tmp_path / "a.parquet", Columns())


PAST_THE_LIMIT = {
    "blank.txt": ("a", "\n", 20_000_000, "b"),
    "blank.csv": ("text\n", "\n", 20_000_000, "a"),
    "blank.jsonl": ('"a"', "\n", 20_000_000, '"b"'),
    "array.json": ("[", "1,", 10_000_000, "1]"),
    "wrapper.json": ('{"data": [', "1,", 10_000_000, "1]}"),
    "wide.csv": ("text", ",c", 3_000_000, "\na"),
    "wide_row.csv": ("id,text\n1", ",c", 3_000_000, ""),
    "wide.jsonl": ("{", '"c":1,', 100_000, '"text":"a"}'),
    "wide.json": ("{", '"c":[1],', 3_000_000, '"text":["a"]}'),
    "wide_split.json": ('{"data": [], "columns": [', '"c",', 3_000_000, '"text"]}'),
}


@capped
@pytest.mark.parametrize("name", PAST_THE_LIMIT)
def test_too_many_rows_or_columns_are_refused(name, tmp_path):
    start, middle, count, end = PAST_THE_LIMIT[name]
    (tmp_path / name).write_text(start + middle * count + end)
    assert ("100,000 columns" if "wide" in name else "10,000,000 rows") in refusal(tmp_path / name)


def test_parquet_has_the_same_limits(tmp_path, monkeypatch):
    pq.write_table(pa.table({"text": pa.nulls(10_000_001, pa.string())}), tmp_path / "long.parquet")
    with pytest.raises(Problem, match="10,000,000 rows"):
        read(tmp_path / "long.parquet", Columns())
    monkeypatch.setattr("dpgrad.cli.formats.parquet.MAX_COLUMNS", 20)
    pq.write_table(pa.table({f"c{n}": [1] for n in range(20)} | {"text": ["a"]}), tmp_path / "wide.parquet")
    with pytest.raises(Problem, match="more than the limit of .* columns"):
        read(tmp_path / "wide.parquet", Columns())

"""Writes rows in each format, and reads them back."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq

from dpgrad.cli.records import Columns, read

SUFFIXES = [".jsonl", ".json", ".csv", ".tsv", ".parquet"]
ASKED, ANSWERED = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}
CHAT = [ASKED, ANSWERED]


def write(folder, rows, suffix=".jsonl"):
    """`rows` may be the file's text."""
    path = folder / f"data{suffix}"
    names = [] if suffix in SUFFIXES[:2] or isinstance(rows, str) else [*{k: 0 for row in rows for k in row}]
    if isinstance(rows, str):
        path.write_text(rows, encoding="utf-8")
    elif suffix == ".parquet":
        pq.write_table(pa.table({name: [row.get(name) for row in rows] for name in names}), path)
    elif suffix in (".csv", ".tsv"):
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, delimiter="," if suffix == ".csv" else "\t")
            writer.writerow(names)
            for row in rows:
                cells = map(row.get, names)
                writer.writerow(json.dumps(cell) if isinstance(cell, list) else cell for cell in cells)
    else:
        path.write_text(json.dumps(rows) if suffix == ".json" else "\n".join(map(json.dumps, rows)))
    return path


def records(path, per=None, **columns):
    return [record for record, _ in read(path, Columns(**columns), per=per)]

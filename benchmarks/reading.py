"""CPU time and peak memory of reading a usual data file and ten times it, and of refusing a huge one.

python -m benchmarks.reading
"""

import argparse
import csv
import json
import multiprocessing
import platform
import random
import re
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from dpgrad.cli.formats.kinds import MAX_COLUMNS, MAX_ROWS
from dpgrad.cli.problems import Problem
from dpgrad.cli.records import Columns, read

MOST_GROWTH, MOST_SECONDS, CAP = 13, 10, 2 * 10**9
WORDS = "my card has not arrived yet and the café said that a refund takes “three” days, please help".split()  # noqa: SIM905
Rows = list[dict[str, Any]]


def rows_of(count: int, layout: str) -> Rows:
    """About 500 characters each, as in Alpaca."""
    chance = random.Random(0)

    def words(count: int) -> str:
        return " ".join(chance.choices(WORDS, k=count))

    if layout == "text":
        return [{"user": number // 3, "text": words(100)} for number in range(count)]
    rows = [{"instruction": words(15), "input": words(n % 2 * 10), "output": words(80)} for n in range(count)]
    if layout == "pairs":
        return rows
    turns = ("user", "instruction"), ("assistant", "output")
    return [{"messages": [{"role": role, "content": row[key]} for role, key in turns]} for row in rows]


def table(path: Path, rows: Rows, encoding: str = "utf-8") -> None:
    with path.open("w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, rows[0], delimiter="\t" if path.suffix == ".tsv" else ",")
        writer.writeheader()
        writer.writerows(rows)


def parquet(path: Path, columns: dict[str, Any]) -> None:
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table(columns), path)


def text(write: Callable[[Rows], str]) -> Callable[[Path, Rows], object]:
    return lambda path, rows: path.write_text(write(rows), encoding="utf-8")


def by_column(rows: Rows) -> dict[str, list[Any]]:
    return {name: [row[name] for row in rows] for name in rows[0]}


LINES = text(lambda rows: "\n".join(map(json.dumps, rows)))
USUAL: dict[str, tuple[str, Callable[[Path, Rows], object]]] = {
    "texts.txt": ("text", text(lambda rows: "\n".join(row["text"] for row in rows))),
    "texts.csv": ("text", table),
    "windows-1252.csv": ("text", lambda path, rows: table(path, rows, "cp1252")),
    "pairs.tsv": ("pairs", table),
    "pairs.jsonl": ("pairs", LINES),
    "conversations.jsonl": ("conversations", LINES),
    "array.json": ("pairs", text(lambda rows: json.dumps(rows, indent=2))),
    "wrapper.json": ("pairs", text(lambda rows: json.dumps({"data": rows}))),
    "pandas.json": (
        "pairs",
        text(
            lambda rows: json.dumps({key: dict(enumerate(cells)) for key, cells in by_column(rows).items()})
        ),
    ),
    "conversations.parquet": ("conversations", lambda path, rows: parquet(path, by_column(rows))),
}
LONG, WIDE = 2 * MAX_ROWS, 30 * MAX_COLUMNS
# The start, a part that repeats with its number, how often, and the end.
HUGE = {
    "blank-lines.txt": ("a", "\n", LONG, "b\n"),
    "blank-lines.csv": ("text\n", "\n", LONG, "a\n"),
    "rows.csv": ("id,text\n", '%d,"Hello, you"\n', LONG, ""),
    "rows.jsonl": ("", '{"text": "Hello %d"}\n', LONG, ""),
    "array.json": ("[", '{"text": "Hello %d"},', LONG, '{"text": "a"}]'),
    "wrapper.json": ('{"data": [', '{"text": "Hello %d"},', LONG, '{"text": "a"}]}'),
    "pandas.json": ('{"text": {', '"%d": "Hello",', LONG, '"a": "b"}}'),
    "pandas-index.json": ("{", '"%d": {"text": "Hello"},', LONG, '"a": {"text": "b"}}'),
    "pandas-split.json": ('{"columns": ["id", "text"], "data": [', '[%d, "Hello"],', LONG, '[0, "a"]]}'),
    "columns.csv": ("", "c%d,", WIDE, "text\n"),
    "columns.json": ("{", '"c%d": {"0": 1},', WIDE, '"text": {"0": "a"}}'),
    "columns.jsonl": ("{", '"c%d": 1,', WIDE, '"text": "a"}\n'),
    "rows.parquet": None,
    "columns.parquet": None,
}


def write_usual(path: Path, count: int) -> None:
    layout, write = USUAL[path.name]
    write(path, rows_of(count, layout))


def write_huge(path: Path) -> None:
    if (parts := HUGE[path.name]) is None:
        wide = {f"c{number}": [1] for number in range(2 * MAX_COLUMNS)}
        parquet(path, {"text": ["a"] * LONG} if path.stem == "rows" else wide | {"text": ["a"]})
        return
    start, part, count, end = parts
    with path.open("w") as file:
        file.write(start)
        file.writelines([part * count] if "%" not in part else map(part.__mod__, range(count)))
        file.write(end)


def measure(path: Path, warm_up: Path | None) -> tuple[float, float, str]:
    """Seconds, added megabytes, and the number of records or the refusal."""
    if warm_up is None:
        resource.setrlimit(resource.RLIMIT_AS, (CAP, CAP))
    else:
        read(warm_up, Columns())  # It loads the libraries.
    before, start = megabytes("VmRSS"), time.process_time()
    try:
        result = str(len(read(path, Columns())))
    except Problem as problem:
        result = str(problem)
    return time.process_time() - start, megabytes("VmHWM") - before, result


def megabytes(name: str) -> float:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1000


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """In a fresh process, which has a peak of its own."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def growth(folder: Path, count: int) -> Iterator[str]:
    """Prints a table, and yields each miss."""
    print(f"| File | MB | Seconds, {count:,} records | Ten times | Growth | Peak MB | Ten times | Growth |")
    print("|---|---|---|---|---|---|---|---|")
    (folder / "small").mkdir()
    for name in USUAL:
        path, small, found = folder / name, folder / "small" / name, []
        apart(write_usual, small, 100)
        for size in (count, 10 * count):
            apart(write_usual, path, size)
            seconds, peak, result = apart(measure, path, small)
            found.append((seconds, peak, path.stat().st_size / 1e6))
            if result != str(size):
                yield f"{name}: {result}"
        path.unlink()
        (seconds, peak, usual_size), (more_seconds, higher_peak, _) = found
        print(
            f"| {name} | {usual_size:.0f} | {seconds:.2f} | {more_seconds:.2f} "
            f"| {more_seconds / seconds:.1f} | {peak:.0f} | {higher_peak:.0f} | {higher_peak / peak:.1f} |",
            flush=True,
        )
        if max(more_seconds / seconds, higher_peak / peak) > MOST_GROWTH:
            yield f"{name} grows more than {MOST_GROWTH} times."


def refusals(folder: Path) -> Iterator[str]:
    print("\n| Past a limit | MB | Seconds to refuse, within 2 GB | Peak MB |\n|---|---|---|---|")
    for name in HUGE:
        apart(write_huge, path := folder / name)
        seconds, peak, result = apart(measure, path, None)
        print(f"| {name} | {path.stat().st_size / 1e6:.0f} | {seconds:.1f} | {peak:.0f} |", flush=True)
        path.unlink()
        if "more than the limit" not in result or seconds > MOST_SECONDS:
            yield f"{name}, after {seconds:.1f} s: {result}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--records", type=int, default=20_000, help="in the usual file (default: 20000)")
    parser.add_argument("--only", choices=["growth", "refusals"], help="leave the other table out")
    options = parser.parse_args()
    if options.records < 5000:
        parser.error("--records must be 5000 or more, or the time and memory are too small to compare")
    print(f"Python {platform.python_version()} on {platform.machine()}, in CPU time.\n")
    with tempfile.TemporaryDirectory() as folder:
        misses = [*growth(Path(folder), options.records)] if options.only != "refusals" else []
        misses += [*refusals(Path(folder))] if options.only != "growth" else []
    for miss in misses:
        print(miss, file=sys.stderr)
    return bool(misses)


if __name__ == "__main__":
    sys.exit(int(main()))

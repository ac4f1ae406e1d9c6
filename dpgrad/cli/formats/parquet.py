"""Parquet: one record per row. Only the columns that bear on the record are read."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from dpgrad.cli.formats.columns import Row, Wanted
from dpgrad.cli.formats.kinds import (
    MAX_CHARACTERS,
    MAX_COLUMNS,
    MAX_ROWS,
    SHORTEN,
    TOO_LONG,
    TOO_WIDE,
    too_many_rows,
)
from dpgrad.cli.formats.source import unreadable
from dpgrad.cli.problems import Problem

PARQUET = (".parquet", ".parq", ".pq")
_MAX_BYTES = 5 * MAX_CHARACTERS  # A character takes up to four. The rest is for roles and offsets.
_BATCH = 256  # Rows.


def read_parquet(path: Path, wanted: Wanted) -> Iterator[Row]:
    try:
        import pyarrow.parquet
    except ModuleNotFoundError:
        raise Problem(f"Reading {path} needs pyarrow. Install dpgrad[hf].") from None
    try:
        file = path.open("rb")
    except OSError as error:
        raise unreadable(path, error) from None
    with file:
        try:
            yield from _rows(path, file, wanted)
        except MemoryError:  # Arrow's is an ArrowException too, but is no sign of damage.
            raise
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            if "Exceeded size limit" in str(error):
                raise Problem(
                    f"{path} {TOO_WIDE}, or as many row groups. Keep only the columns of the record and its "
                    "user, in larger groups."
                ) from None
            cause = "".join(filter(str.isprintable, str(error).partition("\n")[0]))[:120].rstrip(". ")
            raise Problem(f"{path} is damaged, or is not Parquet ({cause}). Export it again.") from None


def _rows(path: Path, file: BinaryIO, wanted: Wanted) -> Iterator[Row]:
    from pyarrow.parquet import ParquetFile

    # The schema lists its root beside the columns.
    table = ParquetFile(
        file, pre_buffer=False, page_checksum_verification=True, thrift_container_size_limit=MAX_COLUMNS + 1
    )
    if table.metadata.num_rows > MAX_ROWS:
        raise too_many_rows(path)
    names = table.schema_arrow.names
    choice = wanted.choose(str(path), "column", names)
    used = {at: names[at] for at in choice.positions}
    count = 0
    for batch in table.iter_batches(_BATCH, columns=list(used.values()), use_threads=False):
        batch.validate(full=True)
        if batch.get_total_buffer_size() > _MAX_BYTES:
            _check_sizes(path, batch, count)
        for values in zip(*(batch.column(name).to_pylist() for name in used.values()), strict=True):
            count += 1
            yield choice.row(f"row {count}", dict(zip(used, map(_as_json, values), strict=True)))
    if count != table.metadata.num_rows:
        raise ValueError(f"it has {count:,} of its {table.metadata.num_rows:,} rows")


def _check_sizes(path: Path, batch: Any, rows_before: int) -> None:
    """Refuses a huge row while Arrow holds it, as Python's objects take several times the memory."""
    for index in range(batch.num_rows):
        sizes = (size for column in batch.columns for size in _sizes(column[index]))
        if any(total > _MAX_BYTES for total in itertools.accumulate(sizes)):
            raise Problem(f"{path}, row {rows_before + index + 1}: the row {TOO_LONG}. {SHORTEN}")


def _sizes(scalar: Any) -> Iterator[int]:
    """The bytes of each part of a value."""
    import pyarrow

    yield 4
    if not scalar.is_valid:
        return
    if isinstance(scalar, pyarrow.BinaryScalar):  # Strings of every width, too.
        yield scalar.as_buffer().size
    elif isinstance(scalar, pyarrow.DictionaryScalar | pyarrow.ExtensionScalar):
        yield from _sizes(scalar.value)
    elif isinstance(scalar, pyarrow.StructScalar | pyarrow.ListScalar):
        for part in scalar.values() if isinstance(scalar, pyarrow.StructScalar) else scalar.values:
            yield from _sizes(part)


def _as_json(value: Any) -> Any:
    """A struct or a map becomes a tuple of pairs, as a JSON object does.

    A struct has every key that any row has, so a null one counts as absent, but for a message's content.
    """
    if isinstance(value, dict):
        kept = (key for key in value if value[key] is not None or (key == "content" and "role" in value))
        return tuple((key, _as_json(value[key])) for key in kept)
    if isinstance(value, list) and value and isinstance(value[0], tuple):
        return tuple((str(key), _as_json(member)) for key, member in value)
    return [_as_json(item) for item in value] if isinstance(value, list) else value

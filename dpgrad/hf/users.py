"""What the columns of a Trainer's data set say about its unit: whose each record is, and what a row is."""

from collections.abc import Callable, Mapping
from typing import Any

from dpgrad.errors import PrivacyError


def has_only_tokens(dataset: Any) -> bool:
    """Whether a `datasets.Dataset` has sequences alone, so that its rows need not be the source's.

    A `map` that joins or splits rows must drop the source's columns. The values are not read: that all rows
    have one length would show that no record is shorter.
    """
    columns = getattr(dataset, "features", None)
    if not (hasattr(dataset, "column_names") and isinstance(columns, Mapping) and "input_ids" in columns):
        return False
    return all(hasattr(column, "feature") for column in columns.values())


def column(dataset: Any, name: str) -> list[Any]:
    """Its values, with None where a record has none."""
    if hasattr(dataset, "column_names"):
        names = dataset.column_names
        values = dataset.with_format(None).select_columns(name)[:][name] if name in names else None
    else:
        items = (dataset[row] for row in range(len(dataset)))
        values = [item.get(name) if isinstance(item, Mapping) else None for item in items]
        names = list(dataset[0]) if values and isinstance(dataset[0], Mapping) else []
    if values is None or all(value is None for value in values):
        raise PrivacyError(
            f"user_ids names the column {name!r}, but train_dataset has no values in such a column. Its "
            f"columns are: {', '.join(map(repr, names)) or 'none'}. Keep that column when you tokenise."
        )
    return list(values)


def without_column(name: str, collate: Callable[[list[Any]], Any], items: list[Any]) -> Any:
    return collate([{key: value for key, value in item.items() if key != name} for item in items])

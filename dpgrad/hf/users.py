"""The column of a Trainer's data set that says whose each record is."""

from collections.abc import Callable, Mapping
from typing import Any

from dpgrad.errors import PrivacyError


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

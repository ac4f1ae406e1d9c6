"""Collates a microbatch, and finds out what the collate function did with its records. Workers run this."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import default_collate

from dpgrad import trees
from dpgrad.mechanism.sampling import Padding
from dpgrad.training import row_order
from dpgrad.training.declared import Listening
from dpgrad.training.padding import Collator
from dpgrad.training.stretching import Measuring

Path = tuple[Any, ...]


class Collated(NamedTuple):
    """The batch has so many `records`, padding included, numbered in the order of their first rows."""

    batch: Any
    records: int
    paddings: tuple[Padding, ...] | None
    items: list[int] | None  # Each record's place among the items, if that is known.
    declared: tuple[int, ...] | None  # Each row's record, if some record has several.
    second: frozenset[Path]  # The tensors that were found to have the records in their second dimension.


class Collation:
    """With `rows`, batches are padded to that many. With `in_order`, it matters which row is which item."""

    def __init__(self, collate: Callable[[list[Any]], Any], rows: int | None, *, in_order: bool) -> None:
        self._collate, self._is_own = collate, collate is not default_collate
        self._listening = Listening(collate)
        self._padded, self._measuring = Collator(self._listening, rows), Measuring(self._rows, collate)
        self._in_order, self._count = in_order, 0
        self._second: dict[Path, bool] = {}

    def __call__(self, items: list[Any]) -> Collated:
        count, to_find = len(items), self._in_order and self._is_own and self._listening.declared is None
        # The trials come first, because the collate function may take its items apart.
        singles = [row_order.alone(self._collate, item) for item in items] if to_find and count > 1 else None
        batch, _, paddings = self._measuring(items)
        heard, declared = self._listening.declared, None
        order: list[int] | None = list(range(count))
        if heard is not None:
            numbers = {item: number for number, item in enumerate(dict.fromkeys(heard.records))}
            order = list(numbers) if heard.is_placed else None
            declared = tuple(numbers[item] for item in heard.records) if len(heard.records) > count else None
        elif self._is_own and count > 1:
            order = singles and row_order.found(batch, self._count, singles)
        if heard is None and self._is_own and self._count > 1:
            batch = self._with_squares_settled(batch, items)
        second = frozenset(path for path, is_second in self._second.items() if is_second)
        return Collated(batch, self._count, paddings, order, declared, second)

    def _rows(self, items: list[Any]) -> tuple[Any, int, bool]:
        """The batch, its number of rows, and whether some record has several."""
        count = len(items)
        batch, self._count = self._padded(items)
        rows = len(self._listening.declared.records) if self._listening.declared else 0
        return (batch, rows, True) if rows > count else (batch, self._count, False)

    def _with_squares_settled(self, batch: Any, items: list[Any]) -> Any:
        """Two views of two records look alike in either order. One record alone shows which it is."""
        squares = [
            path
            for path, leaf in zip(trees.paths(batch), trees.leaves(batch), strict=True)
            if isinstance(leaf, Tensor) and not leaf.is_nested and leaf.shape[:2] == (self._count,) * 2
        ]
        if not items or self._second.keys() >= set(squares):
            return batch
        batch = trees.with_tensors(Tensor.clone, batch)  # It may be a buffer that the trial writes to.
        single = row_order.alone(self._collate, items[0])
        leaves = dict(zip(trees.paths(single), trees.leaves(single), strict=True))
        for path in squares:
            self._second[path] = tuple(getattr(leaves.get(path), "shape", ())[:2]) == (self._count, 1)
        return batch

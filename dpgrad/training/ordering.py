"""Finds the records' lengths, so that a microbatch holds records of about one length and little padding."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from dpgrad import trees
from dpgrad.errors import may_fail
from dpgrad.generators import generators_of, seeded
from dpgrad.mechanism.randomness import Randomness
from dpgrad.training.fetching import innermost


class Lengths:
    """Each record is fetched for this once, in the loop's own process.

    Records that are `stored` cost little to fetch, and are the same on every rank. So each may measure all.
    """

    def __init__(self, dataset: Any, randomness: Randomness) -> None:
        self._dataset, self._randomness, self.stored = dataset, randomness, _is_stored(dataset)
        self._known = np.zeros(len(dataset), np.int64)  # Each length plus 1.
        self._goes_on = True

    @staticmethod
    def of(loader: DataLoader[Any], randomness: Randomness) -> "Lengths | None":
        """None if nothing is padded, or if a record may be meant to be read by a worker only."""
        pads = loader.collate_fn is not default_collate
        possible = _is_stored(loader.dataset) or (not loader.num_workers and not _has_batches(loader.dataset))
        return Lengths(loader.dataset, randomness) if pads and possible else None

    def __deepcopy__(self, memo: object) -> "Lengths":
        """A copy of a loader has the same records, and the key cannot be copied."""
        return self

    def __call__(self, records: Sequence[int]) -> list[int]:
        """All are equal where it would mean reading pictures or sounds twice, or where measuring fails."""
        if self._goes_on and (unknown := [record for record in records if not self._known[record]]):
            generators = generators_of([innermost(self._dataset)])
            self._goes_on = False
            with (
                may_fail(),
                seeded(torch.device("cpu"), generators, self._randomness.seed("lengths", unknown[0])),
            ):
                self._goes_on = all(
                    map(self._measure, [unknown] if self.stored else ([one] for one in unknown))
                )
        return (self._known[list(records)] * self._goes_on).tolist()

    def _measure(self, records: list[int]) -> bool:
        many = getattr(self._dataset, "__getitems__", None)
        found = [_sizes(item) for item in (many(records) if many else [self._dataset[at] for at in records])]
        self._known[records] = [1 + (values or letters) for values, letters, _ in found]
        return self.stored or all(is_text for _, _, is_text in found)


def _sizes(item: Any) -> tuple[int, int, bool]:
    """The numbers in its sequences, the letters in its texts, and whether it holds only tokens and labels."""
    if isinstance(item, str):
        return 0, len(item), True
    if isinstance(item, (Tensor, np.ndarray)):
        size = int(np.prod(item.shape)) if item.ndim else 0
        return size, 0, not size or "int" in str(item.dtype).replace("uint8", "") or "bool" in str(item.dtype)
    if (
        isinstance(item, (list, tuple, bytes))
        and item
        and all(type(end) is int for end in (item[0], item[-1]))
    ):
        return len(item), 0, not isinstance(item, bytes)
    if (parts := trees.children(item)) is None:
        return 0, 0, isinstance(item, (int, float, np.number, type(None)))
    values, letters, are_text = zip((0, 0, True), *map(_sizes, parts.values()), strict=True)
    return sum(values), sum(letters), all(are_text)


def is_cheap_to_read(dataset: Any) -> bool:
    """Whether its records are stored, or are tokens or texts. It has at least one."""
    return _is_stored(dataset) or isinstance(dataset, (Tensor, np.ndarray)) or _sizes(dataset[0])[2]


def _has_batches(dataset: Any) -> bool:
    return bool(getattr(innermost(dataset), "__getitems__", None))


def _is_stored(dataset: Any) -> bool:
    """A list, or a table of Hugging Face's that computes nothing when a row is read."""
    dataset, datasets = innermost(dataset), sys.modules.get("datasets")
    if datasets is not None and type(dataset) is getattr(datasets, "Dataset", None):
        decodes = any(map(datasets.features.features.require_decoding, dataset.features.values()))
        return not decodes and dataset.format["type"] != "custom"
    return type(dataset) in (list, tuple)

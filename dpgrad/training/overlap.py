"""Finds evaluation records that are also training records. A metric on them would have no noise."""

import hashlib
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import IterableDataset, TensorDataset

from dpgrad import trees
from dpgrad.checks.flow import watch
from dpgrad.generators import undisturbed
from dpgrad.training.ordering import is_cheap_to_read
from dpgrad.training.records import sources_of

Rows = NDArray[np.int64] | None  # None stands for all.


def shared_records(training: Any, other: Any, rows: tuple[Rows, Rows] = (None, None)) -> bool:
    """By the data sets that really hold them, and by their values where those are cheap to read."""
    pair = training, other
    if any(isinstance(each, IterableDataset) or not hasattr(each, "__len__") for each in pair):
        return training is other
    ours, theirs = (
        [
            (source, at)
            for source, at in sources_of(each, np.arange(len(each)) if own is None else own)
            if len(at)
        ]
        for each, own in zip(pair, rows, strict=True)
    )
    if any(first is second and np.intersect1d(a, b).size for first, a in ours for second, b in theirs):
        return True
    theirs = [(source, at) for source, at in theirs if all(source is not first for first, _ in ours)]
    if not theirs:  # Two items of one data set are two records, even if they are equal.
        return False
    with watch.paused(), undisturbed(torch.device("cpu")):
        if not all(isinstance(s, TensorDataset) or is_cheap_to_read(s) for s, _ in ours + theirs):
            return False
        digests = set(_digests(theirs))
        return any(digest in digests for digest in _digests(ours))


def _digests(sources: list[tuple[Any, NDArray[np.int64]]]) -> Iterator[bytes]:
    for source, rows in sources:
        for row in rows.tolist():
            item, digest = source[row], hashlib.blake2b(digest_size=16)
            for leaf in trees.leaves(item, _is_list_of_numbers):
                digest.update(_bytes_of(leaf) + b";")
            yield digest.digest()


def _bytes_of(leaf: Any) -> bytes:
    """Alike for a list, an array and a tensor of the same numbers."""
    if isinstance(leaf, Tensor):
        leaf = leaf.detach().to_dense().cpu().double().numpy()
    values = np.asarray(leaf) if isinstance(leaf, (np.ndarray, np.number, list, int, float)) else None
    if values is not None and values.dtype.kind in "biuf":
        return values.astype(float).tobytes()
    try:
        return pickle.dumps(leaf)
    except (TypeError, AttributeError, pickle.PicklingError):
        return repr(leaf).encode()


def _is_list_of_numbers(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], (int, float))

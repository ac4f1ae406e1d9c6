"""A unit is known by its indices. So no record may have two, and none may move once that matters."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.utils import data

from dpgrad.errors import PrivacyError
from dpgrad.training.supply import Supply

_SAMPLED, _DEEPEST = 16, 4


def refuse_repeats(dataset: Any, indices: NDArray[np.int64]) -> None:
    by_source: dict[int, list[NDArray[Any]]] = {}
    for source, rows in _sources(dataset, indices):
        by_source.setdefault(id(source), []).append(rows)
    for parts in by_source.values() if isinstance(dataset, (data.Subset, data.ConcatDataset)) else ():
        if len(np.unique(rows := np.concatenate(parts))) < len(rows):
            raise PrivacyError(
                "The data set lists a record several times, through a Subset or a ConcatDataset, which would "
                "multiply its influence. Remove the repeats. To oversample a class, give it a larger weight "
                "in the loss; for several views of a record, make them in the loop."
            )


def _sources(dataset: Any, indices: NDArray[Any]) -> Iterator[tuple[Any, NDArray[Any]]]:
    """The data sets that really hold these records, each with its own indices."""
    if (
        isinstance(dataset, data.Subset)
        and (inner := np.asarray(dataset.indices)).dtype.kind in "iu"
        and inner.ndim == 1
    ):
        size = len(dataset.dataset) if hasattr(dataset.dataset, "__len__") else 0
        yield from _sources(dataset.dataset, np.where(inner < 0, inner + size, inner)[indices])
    elif isinstance(dataset, data.ConcatDataset):
        ends = dataset.cumulative_sizes
        for part, start, end in zip(dataset.datasets, [0, *ends], ends, strict=False):
            yield from _sources(part, indices[(indices >= start) & (indices < end)] - start)
    else:
        yield dataset, indices


class RecordOrder:
    """Users and banded noise tie a unit to its indices for the whole run."""

    def __init__(self, dataset: Any, supply: Supply) -> None:
        self._dataset, self._supply = dataset, supply
        self._sample = list(_sampled(dataset, len(dataset), 0))

    def require(self) -> None:
        tied = self._supply.sampling.population.by_users or self._supply.banding is not None
        if tied and list(_sampled(self._dataset, len(self._dataset), 0)) != self._sample:
            raise PrivacyError(
                "The data set's records were reordered or replaced after make_private, so they no longer go "
                "with their user_ids, or with their groups under banded noise. Leave them in their order: "
                "the private loader draws at random by itself."
            )


def _sampled(holder: Any, size: int, depth: int) -> Iterator[Any]:
    """Some entries of each list or array in the data set that has one for every record."""
    if (
        isinstance(holder, (list, Tensor, np.ndarray))
        and getattr(holder, "ndim", None) != 0
        and len(holder) == size
    ):
        plain = not isinstance(holder, Tensor) or not (
            holder.is_sparse or holder.is_sparse_csr or holder.is_meta
        )
        for place in sorted({size * turn // _SAMPLED for turn in range(_SAMPLED)}) if plain and size else ():
            entry = holder[place]
            if isinstance(holder, list):
                yield entry if type(entry) in (int, str) else id(entry)
            else:
                yield (
                    str(entry.reshape(-1)[:: max(entry.reshape(-1).shape[0] // _SAMPLED, 1)].tolist())
                    if hasattr(entry, "reshape")
                    else str(entry)
                )
    elif isinstance(holder, data.ConcatDataset):
        for part in holder.datasets:
            yield from _sampled(part, len(part), depth)  # type: ignore[arg-type]
    elif isinstance(holder, data.Subset):
        yield from _sampled(holder.indices, size, depth)
        yield from _sampled(holder.dataset, len(holder.dataset), depth)  # type: ignore[arg-type]
    elif depth < _DEEPEST and not callable(holder):
        parts = holder if isinstance(holder, (tuple, dict)) else getattr(holder, "__dict__", ())
        for part in list(parts.values() if isinstance(parts, dict) else parts)[: 4 * _SAMPLED]:
            yield from _sampled(part, size, depth + 1)

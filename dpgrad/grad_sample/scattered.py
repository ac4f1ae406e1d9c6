"""Gradients that come for a few of a batch's rows at a time, as from a head that is applied in chunks.

They are put together when backward ends, so that no chunk is padded to the whole batch. B rows, N positions.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dpgrad.forms import DenseForm, Form, OuterForm, wide
from dpgrad.kernels import uploaded

Rows = NDArray[np.int64]


class Scattered:
    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._dense: dict[int, Tensor] = {}
        self._outer: dict[int, list[tuple[Rows, Tensor, Tensor]]] = defaultdict(list)

    def add_dense(self, index: int, rows_N: Rows, gradients: Tensor) -> None:
        """Each of the `gradients` is a part of its row's for this parameter."""
        if index not in self._dense:
            shape = self._rows, *gradients.shape[1:]
            self._dense[index] = gradients.new_zeros(shape, dtype=wide(gradients.dtype))
        total = self._dense[index]
        total.index_add_(0, uploaded(rows_N, torch.int64, total.device), gradients.to(total.dtype))

    def add_outer(self, index: int, rows_N: Rows, left_NP: Tensor, right_ND: Tensor) -> None:
        """Likewise for the outer product at each position."""
        self._outer[index].append((rows_N, left_NP, right_ND))

    def forms(self) -> Iterator[tuple[int, Form]]:
        """All that has come, which is then gone from here."""
        while self._dense:
            index, gradients = self._dense.popitem()
            yield index, DenseForm(gradients)
        while self._outer:
            index, chunks = self._outer.popitem()
            yield index, self._joined(chunks)

    def _joined(self, chunks: list[tuple[Rows, Tensor, Tensor]]) -> Form:
        rows_N = np.concatenate([rows for rows, _, _ in chunks])
        counts_B, order_N = np.bincount(rows_N, minlength=self._rows), np.argsort(rows_N, kind="stable")
        width, places_N = int(counts_B.max()), np.empty_like(rows_N)
        firsts_B = np.arange(self._rows) * width - (counts_B.cumsum() - counts_B)
        places_N[order_N] = firsts_B[rows_N[order_N]] + np.arange(len(rows_N))
        factors = [side.new_zeros(self._rows * width, side.shape[1]) for side in chunks[0][1:]]
        while chunks:
            rows, *sides = chunks.pop(0)
            index, places_N = (
                uploaded(places_N[: len(rows)], torch.int64, sides[0].device),
                places_N[len(rows) :],
            )
            for factor, side in zip(factors, sides, strict=True):
                factor.index_copy_(0, index, side.to(factor.dtype))
        left, right = (factor.view(self._rows, width, -1) for factor in factors)
        return OuterForm(left, right)

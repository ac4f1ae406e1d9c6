"""Gradients of stacked experts, each of which sees some rows of each record.

B records, E experts, S routed rows. A segment is the rows of one record at one expert: N of them, of T rows.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from dpgrad.forms.base import (
    EVERY_ROW,
    DenseForm,
    Form,
    Term,
    add_together,
    grouped,
    measures_of,
    of_parts,
    sketch_of,
)
from dpgrad.forms.outer import OuterForm, dense_is_cheaper
from dpgrad.forms.products import on_tensor_cores, signs, wide, widen
from dpgrad.forms.sums import Weights, add_in_runs
from dpgrad.kernels import Kernel, Random, on_gpu

# Segments are padded to a power of two between these, and longer ones to a multiple of the second.
_SHORT, _LONG = 16, 256
# The values that are copied for that at a time. An accelerator takes more, to save launches.
_COPIED, _COPIED_ON_CPU = 1 << 26, 1 << 22


class RoutedForm(Form):
    """Row s adds the outer product of `left[s]` and `right[s]` to an expert's matrix, for record `owners[s]`.

    The rows are sorted by expert, and `counts` says how many each one has. `sizes` are B and the parameter's
    shape, which has the entries of `[E, P, D]`.
    """

    def __init__(
        self, left_SP: Tensor, right_SD: Tensor, counts: list[int], owners_S: Tensor, sizes: tuple[int, ...]
    ) -> None:
        self._left, self._right, self._counts = left_SP, right_SD, counts
        self._owners, self._records, self._shape = owners_S, sizes[0], sizes[1:]

    def _experts(self) -> Tensor:
        counts_E = torch.tensor(self._counts, device="cpu").to(self._owners.device)
        return torch.repeat_interleave(counts_E, output_size=len(self._owners))

    def _segments(self) -> Iterator[tuple[Tensor, OuterForm]]:
        """Segments of about one length as the records of a form, with their places in `[B, E]`."""
        sorted_S, order_S = (self._owners * len(self._counts) + self._experts()).sort(stable=True)
        places_N, lengths_N = sorted_S.unique_consecutive(return_counts=True)
        starts_N = lengths_N.cumsum(0) - lengths_N
        powers_N = lengths_N.clamp(min=_SHORT).double().log2().ceil().exp2().long()
        padded_N = torch.where(lengths_N > _LONG, -(-lengths_N // _LONG) * _LONG, powers_N)
        most = (_COPIED_ON_CPU if self._left.is_cpu else _COPIED) // sum(f.shape[1] for f in self._held())
        for length in padded_N.unique().tolist():
            offsets_T = torch.arange(length, device=padded_N.device)
            for chosen_N in (padded_N == length).nonzero()[:, 0].split(max(most // length, 1)):
                beyond_NT = offsets_T >= lengths_N[chosen_N, None]
                # Padding repeats the segment's own first row, so that no other record's NaN can enter.
                rows = order_S[starts_N[chosen_N, None] + offsets_T * ~beyond_NT].flatten()
                factors = [f.index_select(0, rows) for f in self._held()]
                min(factors, key=Tensor.numel).index_fill_(0, beyond_NT.flatten().nonzero()[:, 0], 0)
                left_NTP, right_NTD = (f.unflatten(0, beyond_NT.shape) for f in factors)
                yield places_N[chosen_N], OuterForm(left_NTP, right_NTD)

    def _zeros(self, *shape: int) -> Tensor:
        return self._left.new_zeros(shape, dtype=wide(self._left.dtype))

    def dense(self) -> Tensor:
        values = self._zeros(self._records * len(self._counts), self._left.shape[1], self._right.shape[1])
        for places_N, form in self._segments():
            values[places_N] = form.dense()
        return values.view(self._records, *self._shape)

    def _measure(self) -> tuple[Tensor, Tensor]:
        measures = self._zeros(2, self._records * len(self._counts))
        for places_N, form in self._segments():
            measures[:, places_N] = torch.stack(measures_of(form))
        squares_BE, magnitudes_BE = measures.view(2, self._records, len(self._counts))
        return of_parts(squares_BE, magnitudes_BE, 1)

    def _add_to(self, out: Tensor, weights: Weights, *, overwrite: bool) -> None:
        by_row = weights._replace(values_B=weights.values_B[self._owners])
        outs = out.view(len(self._counts), self._left.shape[1], self._right.shape[1]).unbind()
        add_in_runs(outs, self._left[:, None], self._right[:, None], by_row, overwrite, self._counts)

    def _grouped(self, size: int, rows: slice | Tensor = EVERY_ROW) -> Form:
        picked = torch.arange(self._records, device=self._owners.device)[rows]
        renamed_B, sizes = picked.new_full((self._records,), -1), (len(picked) // size, *self._shape)
        renamed_B[picked] = torch.arange(len(picked), device=picked.device) // size
        owners_S = renamed_B[self._owners]
        if len(picked) == self._records:
            return RoutedForm(*self._held(), self._counts, owners_S, sizes)
        kept_S = owners_S >= 0
        counts = self._experts()[kept_S].bincount(minlength=len(self._counts)).tolist()
        return RoutedForm(self._left[kept_S], self._right[kept_S], counts, owners_S[kept_S], sizes)

    def _cheapest(self) -> Form:
        count = len(self._owners) // max(self._records * len(self._counts), 1)
        sizes, fast = (self._left.shape[1], self._right.shape[1]), on_tensor_cores(*self._held())
        return DenseForm(self.dense()) if dense_is_cheaper(count, *sizes, tensor_cores=fast) else self

    def _sketch(self) -> Tensor:
        left_SK, right_SK = (widen(f @ signs(f.shape[1], f, side)) for side, f in enumerate(self._held()))
        left_SK *= 2 * signs(len(self._counts), left_SK, 2)[self._experts()]
        terms_SK = (left_SK[:, :, None] * right_SK[:, None]).flatten(1)
        return self._zeros(self._records, terms_SK.shape[1]).index_add_(0, self._owners, terms_SK)

    def _held(self) -> tuple[Tensor, Tensor]:
        return self._left, self._right


def routed_form(
    left_SP: Tensor, right_SD: Tensor, ends_E: Tensor, owners_S: Tensor, sizes: tuple[int, ...]
) -> Form:
    """A `RoutedForm` from where each expert's rows end. Any rows after the last belong to none."""
    suited = left_SP.dtype == right_SD.dtype in (torch.float32, torch.bfloat16) and on_gpu(right_SD)
    kind = _Unread if suited and len(owners_S) and ROUTED.serves(left_SP) else _read
    return kind(left_SP, right_SD, ends_E, owners_S, sizes)


def _read(
    left_SP: Tensor, right_SD: Tensor, ends_E: Tensor, owners_S: Tensor, sizes: tuple[int, ...]
) -> RoutedForm:
    """This waits for the device."""
    counts = ends_E.diff(prepend=ends_E.new_zeros(1)).tolist()
    return RoutedForm(left_SP[: sum(counts)], right_SD[: sum(counts)], counts, owners_S[: sum(counts)], sizes)


class _Unread(Form):
    """The host does not learn the routing, as long as the kernel can do what is asked."""

    def __init__(
        self, left_SP: Tensor, right_SD: Tensor, ends_E: Tensor, owners_S: Tensor, sizes: tuple[int, ...]
    ) -> None:
        self._rows, self._sizes = (left_SP, right_SD, ends_E, owners_S), sizes

    def _read(self) -> RoutedForm:
        return _read(*self._rows, self._sizes)

    def dense(self) -> Tensor:
        return self._read().dense()

    def _measure(self) -> tuple[Tensor, Tensor]:
        squares_B = self._by_kernel(None)
        return squares_B, squares_B.sqrt()

    def _add_to(self, out: Tensor, weights: Weights, *, overwrite: bool) -> None:
        self._by_kernel((out, weights, overwrite))

    def _by_kernel(self, into: tuple[Tensor, Weights, bool] | None) -> Tensor:
        found = ROUTED.attempt(self._rows[0], *self._rows, self._sizes[0], into)
        assert found is not None
        return found

    def _grouped(self, size: int, rows: slice | Tensor = EVERY_ROW) -> Form:
        records, *shape = self._sizes
        if not isinstance(rows, slice) or len(range(records)[rows]) < records:
            return grouped(self._read(), size, rows)
        return _Unread(*self._rows[:3], self._rows[3] // size, (records // size, *shape))

    def _sketch(self) -> Tensor:
        return sketch_of(self._read())

    def _held(self) -> tuple[Tensor, ...]:
        return self._rows[:2]


def _by_torch(
    left_SP: Tensor,
    right_SD: Tensor,
    ends_E: Tensor,
    owners_S: Tensor,
    records: int,
    into: tuple[Tensor, Weights, bool] | None,
) -> Tensor:
    """The squared norms; or the weighted sum, added `into` a tensor or overwriting it."""
    form = _read(
        left_SP, right_SD, ends_E, owners_S, (records, len(ends_E), left_SP.shape[1], right_SD.shape[1])
    )
    if into is None:
        return form.squared_norms()
    add_together([Term(form, *into)])
    return into[0]


def _example(
    random: Random, sizes: tuple[int, ...], overwrite: bool | None, dtype: torch.dtype = torch.bfloat16
) -> Any:
    records, experts, count, *widths = sizes
    left_SP, right_SD = (random(experts * count + 3, width, dtype=dtype) for width in widths)
    places = torch.arange(len(left_SP), device=left_SP.device)
    out, weights_B = random(experts, *widths, dtype=torch.float32), random(records, dtype=torch.float32).exp()
    into = None if overwrite is None else (out, Weights(weights_B), overwrite)
    return left_SP, right_SD, (places[:experts] + 1).int() * count, places**2 % 101 % records, records, into


ROUTED = Kernel(
    "experts",
    "dpgrad.forms.fused.routed:routed",
    _by_torch,
    lambda random: _example(random, (8, 32, 256, 1024, 1024), None),
    lambda random: [
        _example(random, (2, 2, 90, 70, 150), *options)
        for options in ((None,), (False,), (None, torch.float32), (True, torch.float32))
    ],
    repeats=True,
)

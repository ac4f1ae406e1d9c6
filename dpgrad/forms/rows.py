"""Gradients that touch a few rows of a table."""

import torch
from torch import Tensor

from dpgrad.forms.base import EVERY_ROW, DenseForm, Form, in_runs, inner_products, sketched, tensors_of, twins
from dpgrad.forms.outer import OuterForm, positions
from dpgrad.forms.products import lengths, loss_per_term, product, signs, widen
from dpgrad.forms.sums import Weights


class RowsForm(Form):
    """Record b's gradient adds `values[b, t]` to row `ids[b, t]` of a table.

    Args:
        ids: `[B, ...]`. They may repeat.
        values: `[B, ..., D]`.
        num_rows: The table is `[num_rows, D]`.
    """

    def __init__(self, ids: Tensor, values: Tensor, num_rows: int) -> None:
        if ids.ndim < 1 or ids.shape != values.shape[:-1]:
            raise ValueError(
                f"RowsForm needs ids [B, ...] and values [B, ..., D], but got {list(ids.shape)} and "
                f"{list(values.shape)}."
            )
        ids_BT, values_BTD = positions(ids[..., None])[..., 0].long(), widen(positions(values))
        # A record's repeats are added up at once, so the rows measured are the very rows released.
        sorted_BT, order_BT = ids_BT.sort(dim=1)
        slots_BT = torch.nn.functional.pad(sorted_BT.diff(dim=1).ne(0).cumsum(1), (1, 0))
        slots_BT = torch.empty_like(ids_BT).scatter_(1, order_BT, slots_BT[:, : ids_BT.shape[1]])
        self._ids = torch.zeros_like(ids_BT).scatter_(1, slots_BT, ids_BT)
        self._values = _scattered(slots_BT, values_BTD, ids_BT.shape[1])
        self.num_rows = num_rows

    def dense(self) -> Tensor:
        return _scattered(self._ids, self._values, self.num_rows)

    def _squares(self) -> Tensor:
        return lengths(self._values).square().sum(1)

    def _inner(self, other: Form) -> tuple[Tensor, Tensor | float]:
        ids_BS, values_BSD = self._held()
        if isinstance(other, DenseForm):
            rows_BSD = other.dense().gather(1, ids_BS[..., None].expand_as(values_BSD))
            return rows_BSD.mul_(values_BSD).sum((1, 2)), 0.0
        if not isinstance(other, (OuterForm, RowsForm)):
            return inner_products(other, self)
        if not isinstance(other, OuterForm) or other.shape != (self.num_rows, tensors_of(other)[1].shape[2]):
            return super()._inner(other)
        left_BTP, right_BTD = tensors_of(other)
        picked_BTS = left_BTP.gather(2, ids_BS[:, None].expand(-1, left_BTP.shape[1], -1))
        inner_B = product(right_BTD, values_BSD.mT).mul_(picked_BTS).sum((1, 2))
        largest_B = (product(lengths(right_BTD)[:, None], picked_BTS.abs())[:, 0] * lengths(values_BSD)).sum(
            1
        )
        return inner_B, loss_per_term(values_BSD) * values_BSD.shape[2] * largest_B

    def _add_to(self, out: Tensor, weights: Weights, *, overwrite: bool) -> None:
        if overwrite:
            out.zero_()
        out.index_add_(0, self._ids.flatten(), weights.times(self._values).flatten(0, 1).to(out.dtype))

    def _grouped(self, size: int, rows: slice | Tensor = EVERY_ROW) -> Form:
        ids, values = (in_runs(part, size, rows) for part in self._held())
        return RowsForm(ids, values, self.num_rows)

    def _cheapest(self) -> Form:
        return DenseForm(self.dense()) if self.num_rows < self._ids.shape[1] else self

    def _sketch(self) -> Tensor:
        return sketched(signs(self.num_rows, self._values, 0)[self._ids], self._values)

    def _held(self) -> tuple[Tensor, ...]:
        return self._ids, self._values


def within(form: RowsForm, rows: slice) -> Form:
    """The gradients of these rows of the table."""
    ids_BT, values_BTD = tensors_of(form)
    inside_BT = (ids_BT >= rows.start) & (ids_BT < rows.stop)
    part = {"_ids": (ids_BT - rows.start) * inside_BT, "_values": values_BTD * inside_BT[..., None]}
    return twins(form, [part | {"num_rows": rows.stop - rows.start, "_measured": None}])[0]


def _scattered(slots_BT: Tensor, values_BTD: Tensor, count: int) -> Tensor:
    records, _, width = values_BTD.shape
    offsets_B1 = torch.arange(records, device=slots_BT.device)[:, None] * count
    out = values_BTD.new_zeros(records * count, width)
    return out.index_add_(0, (slots_BT + offsets_B1).flatten(), values_BTD.flatten(0, 1)).view(
        records, count, width
    )

"""A parameter used several times: its forms add up, and their norm has cross terms."""

import torch
from torch import Tensor

from dpgrad.forms.base import DenseForm, Form, cheapest, inner_products, measures_of, meets_rows, tensors_of
from dpgrad.forms.outer import OuterForm
from dpgrad.forms.products import ROUNDING
from dpgrad.forms.rows import RowsForm


def merge(forms: list[Form]) -> list[Form]:
    """The same total as one form, or as one RowsForm followed by one other."""
    if len(forms) <= 1:
        return forms
    rows = [form for form in forms if isinstance(form, RowsForm)]
    others = [form for form in forms if not isinstance(form, RowsForm)]
    outers = [form for form in others if isinstance(form, OuterForm)]
    if len(outers) == len(others) > 1 and len({tensors_of(form)[0].shape[2] for form in outers}) == 1:
        left, right = _joined(outers)
        others = [cheapest(OuterForm(left, right, outers[0].shape))]
    table: list[Form] = [*rows]
    if len(rows) > 1:
        ids, values = _joined(rows)
        table = [cheapest(RowsForm(ids, values, rows[0].num_rows))]
    if table and isinstance(table[0], DenseForm):
        table, others = [], table + others
    if len(others) > 1 or not all(map(meets_rows, others)):
        others = [DenseForm(sum((form.dense() for form in others[1:]), others[0].dense()))]
    return table + others


def measure(merged: list[Form]) -> tuple[Tensor, Tensor]:
    """Per record: the squared norm of the forms' total, and its magnitude."""
    squares_B, magnitudes_B = measures_of(merged[0])
    for other in merged[1:]:
        inner_B, losses_B = inner_products(merged[0], other)
        other_squares_B, other_magnitudes_B = measures_of(other)
        squares_B = squares_B + other_squares_B + 2 * inner_B
        magnitudes_B = ((magnitudes_B + other_magnitudes_B).square() + 2 * losses_B / ROUNDING).sqrt()
    return squares_B, magnitudes_B


def _joined(forms: list[RowsForm] | list[OuterForm]) -> list[Tensor]:
    return [torch.cat(parts, 1) for parts in zip(*map(tensors_of, forms), strict=True)]

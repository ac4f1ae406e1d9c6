"""A parameter used several times: its forms add up, and their norm has cross terms."""

import torch
from torch import Tensor

from dpgrad.forms.base import DenseForm, Form
from dpgrad.forms.outer import OuterForm
from dpgrad.forms.rows import RowsForm


def merge(forms: list[Form]) -> list[Form]:
    """The same total as one form, or as one RowsForm followed by one OuterForm."""
    if len(forms) <= 1:
        return forms
    rows = [form for form in forms if isinstance(form, RowsForm)]
    outers = [form for form in forms if isinstance(form, OuterForm)]
    if len(rows) + len(outers) == len(forms) and len({form._left.shape[2] for form in outers}) <= 1:
        merged: list[Form] = [*rows[:1], *outers[:1]]
        if len(rows) > 1:
            ids, values = _joined(rows)
            merged[0] = RowsForm(ids, values, rows[0]._num_rows)._cheapest()
        if len(outers) > 1:
            left, right = _joined(outers)
            merged[-1] = OuterForm(left, right, outers[0]._shape)._cheapest()
        if len(merged) == 1 or not any(isinstance(form, DenseForm) for form in merged):
            return merged
        forms = merged
    total = forms[0].dense() + forms[1].dense()
    for form in forms[2:]:
        total += form.dense()
    return [DenseForm(total)]


def measure(merged: list[Form]) -> tuple[Tensor, Tensor]:
    """Per record: the squared norm of the forms' total, and its norm if no terms cancelled."""
    squares_B, magnitudes_B = merged[0]._measures()
    for other in merged[1:]:
        other_squares_B, other_magnitudes_B = other._measures()
        squares_B = squares_B + other_squares_B + 2 * merged[0]._inner(other)
        magnitudes_B = magnitudes_B + other_magnitudes_B
    return squares_B, magnitudes_B


def _joined(forms: list[RowsForm] | list[OuterForm]) -> list[Tensor]:
    return [torch.cat(parts, 1) for parts in zip(*(form._held() for form in forms), strict=True)]

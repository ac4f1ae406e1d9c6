"""Any mix of forms has the norms and the weighted sum of its dense total."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dpgrad.forms import DenseForm, OuterForm, RowsForm, Weights, measure, merge


def form_and_dense(kind, records, count, rows, columns):
    values = torch.randn(records, count, columns, dtype=torch.float64)
    ids = torch.randint(rows, (records, count))
    left = torch.eye(rows).double()[ids] if kind == "rows" else torch.randn(records, count, rows).double()
    dense = left.mT @ values
    forms = {"rows": RowsForm(ids, values, rows), "outer": OuterForm(left, values), "dense": DenseForm(dense)}
    return forms[kind], dense


uses = st.lists(
    st.tuples(st.sampled_from(["rows", "outer", "dense"]), st.sampled_from([1, 2, 5, 70, 130])),
    min_size=1,
    max_size=4,
)


@given(uses, st.integers(1, 4), st.sampled_from([1, 3, 40, 300]), st.sampled_from([1, 7, 300]), st.booleans())
def test_norms_and_sums(uses, records, rows, columns, finite):
    forms, parts = zip(*(form_and_dense(kind, records, n, rows, columns) for kind, n in uses), strict=True)
    total, merged = sum(parts), merge(list(forms))
    squares, magnitudes = measure(merged)
    assert torch.allclose(squares, total.square().sum((1, 2)))
    assert (magnitudes >= squares.sqrt() * (1 - 1e-9)).all()
    out, weights = torch.full((rows, columns), torch.nan, dtype=torch.float64), torch.rand(records).double()
    for place, form in enumerate(merged):
        form._add_to(out, Weights(weights, finite), overwrite=place == 0)
    assert torch.allclose(out, torch.tensordot(weights, total, 1))


@pytest.mark.parametrize("kind", ["rows", "outer", "dense"])
def test_adjacent_rows_can_be_one_record(kind):
    form, dense = form_and_dense(kind, 6, 3, 5, 4)
    assert torch.allclose(form._grouped(3).dense(), dense.view(2, 3, 5, 4).sum(1))


def test_factors_of_different_shapes_are_refused():
    with pytest.raises(ValueError, match=r"\[2, 3, 4\] and \[2, 5, 4\]"):
        OuterForm(torch.ones(2, 3, 4), torch.ones(2, 5, 4))

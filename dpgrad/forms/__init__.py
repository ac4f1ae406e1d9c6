"""Per-record gradients in factored form: pure tensor mathematics.

Tensor names carry their shape: B records, T (or S) positions in a record, P rows and D columns of
the parameter.
"""

from dpgrad.forms.base import (
    DenseForm,
    Form,
    Measured,
    Term,
    add_together,
    cheapest,
    grouped,
    has_group,
    measure_together,
    measures_of,
    sketch_of,
    tensors_of,
)
from dpgrad.forms.grams import shared_grams
from dpgrad.forms.outer import OuterForm
from dpgrad.forms.pieces import Alike, by_units, merge_by_piece
from dpgrad.forms.products import wide
from dpgrad.forms.rows import RowsForm
from dpgrad.forms.sums import Total, Weights
from dpgrad.forms.total import measure, merge
from dpgrad.precision import full_precision

__all__ = [
    "Alike",
    "DenseForm",
    "Form",
    "Measured",
    "OuterForm",
    "RowsForm",
    "Term",
    "Total",
    "Weights",
    "add_together",
    "by_units",
    "cheapest",
    "full_precision",
    "grouped",
    "has_group",
    "measure",
    "measure_together",
    "measures_of",
    "merge",
    "merge_by_piece",
    "shared_grams",
    "sketch_of",
    "tensors_of",
    "wide",
]

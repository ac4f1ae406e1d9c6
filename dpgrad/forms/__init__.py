"""Per-record gradients in factored form: pure tensor mathematics.

Tensor names carry their shape: B records, T (or S) positions in a record, P rows and D columns of
the parameter.
"""

from dpgrad.forms.base import DenseForm, Form, Weights
from dpgrad.forms.outer import OuterForm, shared_grams
from dpgrad.forms.products import full_precision, wide
from dpgrad.forms.rows import RowsForm
from dpgrad.forms.total import measure, merge

__all__ = [
    "DenseForm",
    "Form",
    "OuterForm",
    "RowsForm",
    "Weights",
    "full_precision",
    "measure",
    "merge",
    "shared_grams",
    "wide",
]

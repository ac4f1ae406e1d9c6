"""Per-record gradients in factored form: pure tensor mathematics.

Tensor names carry their shape: B records, T (or S) positions in a record, P rows and D columns of
the parameter.
"""

from dpgrad.forms.base import DenseForm, Form, Term
from dpgrad.forms.ghost import shared_grams
from dpgrad.forms.outer import OuterForm
from dpgrad.forms.products import wide
from dpgrad.forms.rows import RowsForm
from dpgrad.forms.sums import Total, Weights
from dpgrad.forms.together import add_together, measure_together
from dpgrad.forms.total import measure, merge
from dpgrad.precision import full_precision

__all__ = [
    "DenseForm",
    "Form",
    "OuterForm",
    "RowsForm",
    "Term",
    "Total",
    "Weights",
    "add_together",
    "full_precision",
    "measure",
    "measure_together",
    "merge",
    "shared_grams",
    "wide",
]

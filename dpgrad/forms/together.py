"""Measuring and summing many forms at once. On a GPU, the forms of equal layers share their launches."""

from collections import defaultdict
from collections.abc import Iterable

from dpgrad.forms.base import Form, Term


def measure_together(forms: Iterable[Form]) -> None:
    """Measure the forms that have a group. The others are measured when they are asked."""
    groups = defaultdict(list)
    for form in forms:
        if form._measured is None and (key := form._group) is not None:
            groups[key].append(form)
    for members in groups.values():
        squares_LB, magnitudes_LB = members[0]._measure_all(members)
        for form, *pair in zip(members, squares_LB.unbind(), magnitudes_LB.unbind(), strict=True):
            form._measured = pair[0], pair[1]


def add_together(terms: Iterable[Term]) -> None:
    """Add each form's weighted sum to its own output. No two terms may have the same one."""
    groups = defaultdict(list)
    for term in terms:
        if (key := term.form._group) is None:
            term.form._add_to(term.out, term.weights, overwrite=term.overwrite)
        else:
            groups[key, term.overwrite, term.out.dtype].append(term)
    for members in groups.values():
        members[0].form._add_all(members)

"""Tensors that know which microbatch they hold, and in which order of rows.

The private loader marks what it yields. The mark follows the values through copies, devices and arithmetic,
and is taken off at the model's entrance, so the model pays nothing. A result that no longer has all the rows
keeps only its trace, as the model's outputs do, so that `flow/` sees the loss. Whatever is pickled is plain.
"""

from dpgrad.marks.batches import Marker, microbatch_of, scope_of
from dpgrad.marks.following import Mark, Order, Unknown, joined
from dpgrad.marks.tensors import Marked, marks_in, traced, unmarked

__all__ = [
    "Mark",
    "Marked",
    "Marker",
    "Order",
    "Unknown",
    "joined",
    "marks_in",
    "microbatch_of",
    "scope_of",
    "traced",
    "unmarked",
]

"""Gradients of units that each own several rows, and not all equally many. U units.

A unit's rows become further positions of one form. Units of one size share such a form, a piece, so none is
padded to the size of another.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dpgrad.forms.base import DenseForm, Form, cheapest, dense_like, grouped, sketch_of, tensors_of
from dpgrad.forms.total import measure, merge


class Alike(NamedTuple):
    """So many `units` of `size` rows each. `rows` lists those, unit by unit."""

    units: int
    size: int
    rows: slice | Tensor


class Pieces(Form):
    """Each piece is the total of some forms, as `merge` leaves them, for the units of its span."""

    def __init__(self, spans: list[slice], pieces: list[list[Form]]) -> None:
        self.spans, self.pieces = spans, pieces

    def dense(self) -> Tensor:
        return torch.cat([sum((f.dense() for f in rest), first.dense()) for first, *rest in self.pieces])

    def _measure(self) -> tuple[Tensor, Tensor]:
        squares, magnitudes = zip(*map(measure, self.pieces), strict=True)
        return torch.cat(squares), torch.cat(magnitudes)

    def _parts(self) -> Iterator[tuple[Form, slice | None]]:
        return ((form, span) for span, forms in zip(self.spans, self.pieces, strict=True) for form in forms)

    def _cheapest(self) -> Form:
        return Pieces(self.spans, [[cheapest(form) for form in forms] for forms in self.pieces])

    def _sketch(self) -> Tensor:
        return torch.cat([sum(map(sketch_of, rest), sketch_of(first)) for first, *rest in self.pieces])

    def _held(self) -> tuple[Tensor, ...]:
        return tuple(tensor for form, _ in self._parts() for tensor in tensors_of(form))


def by_units(form: Form, kinds: Sequence[Alike]) -> Form:
    """The form in which each unit's rows are added up. The units come in the order of `kinds`."""
    pieces = [grouped(form, kind.size, kind.rows) for kind in kinds]
    if len(pieces) == 1:
        return pieces[0]
    if isinstance(form, DenseForm):
        return dense_like(form, torch.cat([piece.dense() for piece in pieces]))
    ends = [0, *itertools.accumulate(kind.units for kind in kinds)]
    return Pieces([slice(*pair) for pair in itertools.pairwise(ends)], [[piece] for piece in pieces])


def merge_by_piece(forms: list[Form]) -> list[Form]:
    """`merge`, for forms of which some may be in pieces."""
    spans = next((form.spans for form in forms if isinstance(form, Pieces)), None)
    if spans is None:
        return merge(forms)
    each = [f.pieces if isinstance(f, Pieces) else [[grouped(f, 1, span)] for span in spans] for f in forms]
    return [Pieces(spans, [merge(list(itertools.chain(*piece))) for piece in zip(*each, strict=True)])]

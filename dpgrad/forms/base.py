"""What every form can do, and the form that is not factored at all.

Users build forms, so a form has only two public methods. The library reaches the others through the
functions at the end of this file.
"""

import itertools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from dpgrad.forms.products import signs, widen
from dpgrad.forms.sums import Weights, add_dense, partial_lengths
from dpgrad.kernels import on_gpu

# Dense forms of up to this many values are copied side by side, to be measured in one go.
_SMALL = 1 << 18
EVERY_ROW = slice(None)
_K = TypeVar("_K")


class Measured(NamedTuple, Generic[_K]):
    """The measures of the L forms with these keys."""

    keys: list[_K]
    squares_LB: Tensor
    magnitudes_LB: Tensor


class Term(NamedTuple):
    """A form's weighted sum over records is to be added to the contiguous `out`, or written there."""

    form: "Form"
    out: Tensor
    weights: Weights
    overwrite: bool


class Form(ABC):
    """The gradients of B records for one parameter."""

    _measured: tuple[Tensor, Tensor] | None = None
    # On a GPU, forms with the same group can go through `_measure_all` and `_add_all` together.
    _group: Hashable = None
    _meets_rows = False  # Whether its cross term with a tied embedding needs no further tensor built.

    @abstractmethod
    def dense(self) -> Tensor:
        """The gradients as one tensor `[B, *shape]`."""

    def squared_norms(self) -> Tensor:
        """Each record's squared Euclidean norm, `[B]`."""
        return self._measures()[0]

    def _measures(self) -> tuple[Tensor, Tensor]:
        if self._measured is None:
            self._measured = self._measure()
        return self._measured

    def _measure(self) -> tuple[Tensor, Tensor]:
        """The squared norms, and the magnitudes: upper bounds on the norms that also bound their rounding.

        A magnitude is about the norm that the record would have if no terms cancelled. See `ROUNDING`.
        """
        squares_B = self._squares()
        return squares_B, squares_B.sqrt()

    def _squares(self) -> Tensor:
        return partial_lengths(flat(self.dense())).square().sum(1)

    def _measure_all(self, forms: Sequence[Any]) -> tuple[Tensor, Tensor]:
        """`_measure` for the L forms of this one's group, as `[L, B]`."""
        raise NotImplementedError

    def _inner(self, other: "Form") -> tuple[Tensor, Tensor | float]:
        """Each record's inner product with its gradient in `other`.

        With it come the machine epsilons that it can lose, beyond what the two magnitudes allow for.
        """
        return (flat(self.dense()) * flat(other.dense())).sum(1), 0.0

    def _add_to(self, out: Tensor, weights: Weights, *, overwrite: bool) -> None:
        """Add the weighted sum over records to the contiguous `out`, or write it there."""
        add_dense([out], [self.dense()], [weights], overwrite)

    def _add_all(self, terms: Sequence[Term]) -> None:
        """`_add_to` for terms of this form's group, which agree on `overwrite`."""
        raise NotImplementedError

    def _grouped(self, size: int, rows: slice | Tensor = EVERY_ROW) -> "Form":
        """The form of these rows, in which each run of `size` of them is one record."""
        return DenseForm(in_runs(self.dense(), size, rows).sum(1))

    def _parts(self) -> Iterator[tuple["Form", slice | None]]:
        """The forms that add up to this one, each with the records that it covers, if not all."""
        yield self, None

    def _cheapest(self) -> "Form":
        """An equal form that costs least to measure, hold and sum."""
        return self

    def _sketch(self) -> Tensor:
        """`[B, K]`: the gradients' projections on fixed directions. Their norm is about the gradient's."""
        values = self.dense()
        values_BPD = values.flatten(2) if values.ndim > 2 else flat(values)[:, None]
        return sketched(signs(values_BPD.shape[1], values, 0), values_BPD)

    @abstractmethod
    def _held(self) -> tuple[Tensor, ...]:
        """The tensors that the form keeps alive."""


class DenseForm(Form):
    """Per-record gradients, written out.

    Args:
        values: `[B, *shape]`.
    """

    _meets_rows = True

    def __init__(self, values: Tensor) -> None:
        self._values = values = widen(values)
        if on_gpu(values) and values.is_contiguous():
            self._group = *values.shape, values.dtype, values.device

    def dense(self) -> Tensor:
        return self._values

    def _like(self, values: Tensor) -> "DenseForm":
        """Other gradients of the same kind."""
        return DenseForm(values)

    def _grouped(self, size: int, rows: slice | Tensor = EVERY_ROW) -> Form:
        return self._like(in_runs(self._values, size, rows).sum(1))

    def _lengths(self) -> Tensor:
        """`[B, K]`: the norms of K pieces of each record's gradient."""
        return partial_lengths(flat(self._values))

    def _squares(self) -> Tensor:
        return self._lengths().square().sum(1)

    def _measure_all(self, forms: Sequence["DenseForm"]) -> tuple[Tensor, Tensor]:
        if self._values.numel() <= _SMALL:
            pieces_NK = partial_lengths(flat(torch.cat([form._values for form in forms])))
        else:
            pieces_NK = torch.cat([form._lengths() for form in forms])
        squares_LB = pieces_NK.square().sum(1).view(len(forms), len(self._values))
        return squares_LB, squares_LB.sqrt()

    def _add_all(self, terms: Sequence[Term]) -> None:
        forms, outs, weights, (overwrite, *_) = zip(*terms, strict=True)
        add_dense(outs, [form._values for form in forms], weights, overwrite)

    def _held(self) -> tuple[Tensor, ...]:
        return (self._values,)


class BuiltForm(DenseForm):
    """Dense gradients whose pieces' norms were taken as they were built."""

    def __init__(self, values: Tensor, lengths_BK: Tensor) -> None:
        super().__init__(values)
        self._lengths_BK, self._group = lengths_BK, (self._group, lengths_BK.shape[1])

    def _lengths(self) -> Tensor:
        return self._lengths_BK


def flat(values: torch.Tensor) -> Tensor:
    return values.flatten(1) if values.ndim > 1 else values[:, None]


def in_runs(values: Tensor, size: int, rows: slice | Tensor) -> Tensor:
    """These rows of `[B, ...]`, as `[runs, size, ...]`."""
    picked = values[rows] if isinstance(rows, slice) else values.index_select(0, rows.to(values.device))
    return picked.unflatten(0, (-1, size))


def sketched(left_BTK: Tensor, right_BTD: Tensor) -> Tensor:
    """`Form._sketch` of a sum of outer products whose left factors are projected already."""
    right_BTK = widen(right_BTD @ signs(right_BTD.shape[2], right_BTD, 1))
    return (left_BTK.to(right_BTK.dtype).mT @ right_BTK).flatten(1)


def measures_of(form: Form) -> tuple[Tensor, Tensor]:
    return form._measures()


def inner_products(form: Form, other: Form) -> tuple[Tensor, Tensor | float]:
    return form._inner(other)


def meets_rows(form: Form) -> bool:
    return form._meets_rows


def of_parts(squares: Tensor, magnitudes: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The measures of a gradient, from those of parts that fill different entries of it."""
    return squares.sum(dim), magnitudes.square().sum(dim).sqrt()


def grouped(form: Form, size: int, rows: slice | Tensor = EVERY_ROW) -> Form:
    return form._grouped(size, rows)


def dense_like(form: DenseForm, values: Tensor) -> DenseForm:
    return form._like(values)


def cheapest(form: Form) -> Form:
    return form._cheapest()


def sketch_of(form: Form) -> Tensor:
    return form._sketch()


def tensors_of(form: Form) -> tuple[Tensor, ...]:
    return form._held()


def has_group(form: Form) -> bool:
    """Whether it is best measured with others: on a GPU, the forms of equal layers share their launches."""
    return form._group is not None or any(part._group is not None for part, _ in form._parts())


def dense_group(form: Form) -> Hashable:
    """Equal for dense forms on a GPU that have one layout, and None for all others."""
    return form._group if isinstance(form, DenseForm) else None


def dense_forms(values: Tensor) -> list[Form]:
    """The forms of L layers, from `[L, B, *shape]`."""
    each = widen(values).contiguous().unbind()
    return twins(DenseForm(each[0]), [{"_values": own} for own in each])


def twins(form: Form, changes: list[dict[str, Any]]) -> list[Form]:
    """Forms like this new one, but for tensors of the same layout. They spare the work of `__init__`."""
    kind, same = type(form), vars(form) | {"_group": form._group}
    made: list[Form] = [kind.__new__(kind) for _ in changes]
    for twin, own in zip(made, changes, strict=True):
        twin.__dict__ = same | own
    return made


def measure_together(forms: Mapping[_K, Form]) -> list[Measured[_K]]:
    """The measures of the forms that have a group. Parts keep theirs, and the rest wait until asked."""
    wholes, parts = defaultdict(list), defaultdict(list)
    for key, form in forms.items():
        if form._group is None:
            for part, _ in form._parts():
                if part._measured is None and part._group is not None:
                    parts[part._group].append(part)
        elif form._measured is None:
            wholes[form._group].append(key)
    for members in parts.values():
        for part, *pair in zip(members, *members[0]._measure_all(members), strict=True):
            part._measured = pair[0], pair[1]
    return [
        Measured(keys, *forms[keys[0]]._measure_all([forms[k] for k in keys])) for keys in wholes.values()
    ]


def add_together(terms: Sequence[Term]) -> None:
    """Add each form's weighted sum to its own output. No two terms may have the same one."""
    _add_each([term for term in terms if term.form._group is not None])
    for turn in itertools.zip_longest(*[_by_part(term) for term in terms if term.form._group is None]):
        _add_each(filter(None, turn))


def _by_part(term: Term) -> Iterator[Term]:
    for number, (form, span) in enumerate(term.form._parts()):
        if span is None:
            yield term
        else:
            weights = term.weights._replace(values_B=term.weights.values_B[span])
            yield Term(form, term.out, weights, term.overwrite and number == 0)


def _add_each(terms: Iterable[Term]) -> None:
    groups = defaultdict(list)
    for term in terms:
        form, out, weights, overwrite = term
        if form._group is None:
            form._add_to(out, weights.like(out), overwrite=overwrite)
        else:
            groups[form._group, overwrite, out.dtype].append(term)
    for members in groups.values():
        form, out, weights, _ = members[0]
        if weights.like(out) is not weights:
            members = [term._replace(weights=term.weights.like(out)) for term in members]
        form._add_all(members)

"""Gradients that are an einsum of other tensors, kept as the two factors of its last contraction.

B records, H heads (the parameter's dimensions that both factors have), T positions, P rows, D columns.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import opt_einsum
from torch import Tensor

from dpgrad.forms.base import EVERY_ROW, DenseForm, Form, in_runs, measures_of, of_parts, sketched
from dpgrad.forms.outer import OuterForm
from dpgrad.forms.products import signs, widen
from dpgrad.forms.sums import Weights


class Arrangement(NamedTuple):
    """`[H, P, D]`, viewed with these `sizes` and put in this `order`, has the entries of the parameter."""

    sizes: tuple[int, ...]
    order: tuple[int, ...]
    shape: tuple[int, ...]


class HeadsForm(Form):
    """One sum of outer products for each head, from `[B, H, T, P]` and `[B, H, T, D]`."""

    def __init__(self, left: Tensor, right: Tensor, arrangement: Arrangement) -> None:
        self._left, self._right, self._arrangement = left, right, arrangement

    def _by_head(self) -> OuterForm:
        return OuterForm(self._left.flatten(0, 1), self._right.flatten(0, 1))

    def dense(self) -> Tensor:
        sizes, order, shape = self._arrangement
        values = self._by_head().dense().view(len(self._left), *sizes)
        return values.permute(0, *(dim + 1 for dim in order)).reshape(len(values), *shape)

    def _measure(self) -> tuple[Tensor, Tensor]:
        squares_BH, magnitudes_BH = (m.view(self._left.shape[:2]) for m in measures_of(self._by_head()))
        return of_parts(squares_BH, magnitudes_BH, 1)

    def _add_to(self, out: Tensor, weights: Weights, *, overwrite: bool) -> None:
        left, right = self._left * weights.values_B.view(-1, 1, 1, 1), self._right.to(out.dtype)
        left_HNP, right_HND = (weights.cleaned(f).transpose(0, 1).flatten(1, 2) for f in (left, right))
        total = (left_HNP.to(out.dtype).mT @ right_HND).view(self._arrangement.sizes)
        total = total.permute(self._arrangement.order)
        (out.view(total.shape).copy_ if overwrite else out.view(total.shape).add_)(total)

    def _grouped(self, size: int, rows: slice | Tensor = EVERY_ROW) -> Form:
        left, right = (in_runs(factor, size, rows).transpose(1, 2).flatten(2, 3) for factor in self._held())
        return HeadsForm(left, right, self._arrangement)

    def _cheapest(self) -> Form:
        ghost = _gram_matrices_first(*self._left.shape[2:], self._right.shape[3])
        return self if ghost else DenseForm(self.dense())

    def _sketch(self) -> Tensor:
        _, heads, _, rows = self._left.shape
        left_BHTK = self._left @ signs(heads * rows, self._left, 0).view(heads, rows, -1)
        return sketched(left_BHTK.flatten(1, 2), self._right.flatten(1, 2))

    def _held(self) -> tuple[Tensor, Tensor]:
        return self._left, self._right


def contracted(terms: Sequence[str], operands: Sequence[Tensor], result: str, shape: Sequence[int]) -> Form:
    """The form of `einsum(terms -> result)`. The result's first label is the records', and the rest `shape`.

    No label may repeat within a term, or have two sizes.
    """
    shapes = tuple(tuple(operand.shape) for operand in operands)
    return _planned(tuple(terms), shapes, result, tuple(shape))(operands)


@functools.lru_cache(1024)
def _planned(
    terms: tuple[str, ...], shapes: tuple[tuple[int, ...], ...], result: str, shape: tuple[int, ...]
) -> Callable[[Sequence[Tensor]], Form]:
    sizes = dict(zip("".join(terms), (size for own in shapes for size in own), strict=True))
    record, wanted, equation = result[0], result[1:], f"{','.join(terms)}->{result}"
    groups = _last_pair(opt_einsum.contract_path(equation, *shapes, shapes=True)[0], len(terms))
    labels = ["".join(terms[place] for place in group) for group in groups]
    shared = [label for label in sizes if all(label in own for own in labels)]
    if len(groups) != 2 or record not in shared:  # It ends with a product by what all records have in common.
        whole = opt_einsum.contract_expression(equation, *shapes)
        return lambda operands: DenseForm(whole(*map(widen, operands)).reshape(sizes[record], *shape))
    if wanted and wanted[0] not in labels[0]:
        groups, labels = groups[::-1], labels[::-1]
    heads = "".join(label for label in wanted if label in shared)
    positions = "".join(label for label in shared if label not in result)
    rows, columns = ("".join(x for x in wanted if x in own and x not in shared) for own in labels)

    def factor(group: list[int], last: str) -> Callable[[Sequence[Tensor]], Tensor]:
        parts = record, heads, positions, last
        own = f"{','.join(terms[place] for place in group)}->{''.join(parts)}"
        expression = opt_einsum.contract_expression(own, *(shapes[place] for place in group))
        flat = [math.prod(sizes[label] for label in part) for part in parts]
        return lambda operands: expression(*(operands[place] for place in group)).reshape(flat)

    left, right, order = factor(groups[0], rows), factor(groups[1], columns), heads + rows + columns
    arrangement = Arrangement(tuple(sizes[label] for label in order), tuple(map(order.index, wanted)), shape)
    ghost = _gram_matrices_first(*(math.prod(sizes[x] for x in part) for part in (positions, rows, columns)))

    def form(operands: Sequence[Tensor]) -> Form:
        factors = left(operands), right(operands)
        made: Form = HeadsForm(*factors, arrangement)
        if (
            order == wanted and shape and not heads
        ):  # As for a Linear layer, and so with its kernels and its cross terms.
            made = OuterForm(factors[0][:, 0], factors[1][:, 0], shape)
        return made if ghost else DenseForm(made.dense())

    return form


def _last_pair(path: Sequence[Sequence[int]], count: int) -> list[list[int]]:
    """The operands behind each side of the path's last contraction."""
    groups = [[place] for place in range(count)]
    for step in path[:-1]:
        groups.append([place for at in sorted(step, reverse=True) for place in groups.pop(at)])
    return groups


@functools.lru_cache(1024)
def _gram_matrices_first(count: int, rows: int, columns: int) -> bool:
    """Whether the best order for a squared norm starts with a Gram matrix, and not with the gradient."""
    shapes = [(count, rows), (count, columns)] * 2
    path, _ = opt_einsum.contract_path("tp,td,sp,sd->", *shapes, shapes=True, optimize="optimal")
    return sorted(path[0]) in ([0, 2], [1, 3])

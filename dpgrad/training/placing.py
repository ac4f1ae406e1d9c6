"""Places a record's own tensors in those of its batch, which shows where its padding lies."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpgrad.mechanism.sampling import Padding

Path = tuple[Any, ...]
_Span = tuple[int, int]  # A dimension's size, alone and among the others.
_Spot = tuple[int, bool]  # A row, and whether its padding is on the left.


class _Field(NamedTuple):
    """A tensor that has a row for the record."""

    spans: dict[int, _Span]  # Of its other dimensions.
    holding: set[_Spot]  # Where the record's own values are.
    fillers: dict[_Spot, float]  # Where they are beside one repeated value.
    is_float: bool

    def dims_of(self, span: _Span) -> list[int]:
        return [dim for dim, own in self.spans.items() if own == span]

    def is_beside(self, span: _Span) -> bool:
        """Whether it is as wide, or one less, while the record has another length or side in it."""
        counts = [full - own for own, full in self.spans.values() if span[1] - full in (0, 1)]
        return bool(self.dims_of(span) or (counts and span[1] - span[0] not in counts))


def paddings(
    alone: dict[Path, Tensor], together: dict[Path, Tensor], rows: int, records: int, several: bool
) -> tuple[Padding, ...] | None:
    """None if the others change the record in another way. `several` says that it may have several rows."""
    if len(alone) == len(together) and alone.keys() != together.keys():  # The keys may name the records.
        alone = dict(zip(together, alone.values(), strict=True))
    pairs = {path: (alone[path], many) for path, many in together.items() if path in alone}
    if any(one.ndim > many.ndim for one, many in pairs.values()):
        return None
    fields = {path: field for path, pair in pairs.items() if (field := _field(*pair, rows, several))}
    found: list[Padding] = []
    for span in dict.fromkeys(s for field in fields.values() for s in field.spans.values() if s[0] != s[1]):
        if not (of_span := _of_span(span, fields)):
            return None
        found += of_span
    for path, many in together.items() if alone else ():
        if path in alone or rows not in many.shape or many.numel() <= rows:
            continue
        if not _joins(found, path, many, rows) and not _is_one_records(path, alone, together, rows, records):
            return None
    return tuple(found)


def _field(one: Tensor, many: Tensor, rows: int, several: bool) -> _Field | None:
    one = _unsqueezed(one, many.shape, rows)
    dims = [dim for dim in range(one.ndim) if one.shape[dim] != many.shape[dim]]
    first = next((d for d in dims if many.shape[d] == rows and (several or one.shape[d] == 1)), None)
    if first is None:
        return None
    dims.remove(first)
    spans = {dim: (one.shape[dim], many.shape[dim]) for dim in range(one.ndim) if dim != first}
    field = _Field(spans, set(), {}, many.is_floating_point() or many.is_complex())
    if dims and one.numel() and all(0 < one.shape[dim] < many.shape[dim] for dim in dims):
        one = one.narrow(first, 0, 1).to(many.dtype)
        found = list(_spots(one, many, first, dims, torch.eq))
        if field.is_float and not found:  # Sums over a record round in another way beside its padding.
            scale = one.abs().nan_to_num(0, 0).max().item()
            close = functools.partial(torch.isclose, rtol=0, atol=1e-5 * scale, equal_nan=True)
            found = list(_spots(one, many, first, dims, close))
        field.holding.update(spot for spot, _ in found)
        field.fillers.update((spot, filler) for spot, filler in found if filler is not None)
    return field


def _unsqueezed(one: Tensor, shape: torch.Size, rows: int) -> Tensor:
    """Puts back the dimensions that `squeeze` takes from a batch of one, where they fit best."""

    def misfit(view: Tensor) -> tuple[bool, int]:
        pairs = list(zip(view.shape, shape, strict=True))
        return (1, rows) not in pairs, sum(own != full for own, full in pairs)

    lost = itertools.combinations(range(len(shape)), len(shape) - one.ndim)
    return min((functools.reduce(torch.unsqueeze, dims, one) for dims in lost), key=misfit)


def _spots(
    one: Tensor, many: Tensor, first: int, dims: list[int], same: Callable[[Tensor, Tensor], Tensor]
) -> Iterator[tuple[_Spot, float | None]]:
    """`first` is the dimension of the rows, and `dims` are the others in which the two differ."""

    def by_row(tensor: Tensor) -> Tensor:
        return tensor.movedim(first, 0).flatten(1)

    for left in (False, True):
        own, dim = many, dims[0]
        for each in dims:
            own = own.narrow(each, many.shape[each] - one.shape[each] if left else 0, one.shape[each])
        rest = by_row(many.narrow(dim, 0 if left else one.shape[dim], many.shape[dim] - one.shape[dim]))
        filled_B = (rest == rest[:, :1]).all(1) & (by_row(one) != rest[:, :1]).any(1)
        for row in by_row(same(own, one)).all(1).nonzero()[:, 0].tolist():
            yield (row, left), rest[row, 0].item() if filled_B[row] else None


def _of_span(span: _Span, fields: dict[Path, _Field]) -> list[Padding]:
    """Those on each side on which a field has it. Empty if none does."""
    grown = {path: field for path, field in fields.items() if field.dims_of(span)}

    def votes(spot: _Spot) -> tuple[int, int]:
        return sum(spot in f.fillers for f in grown.values()), sum(spot in f.holding for f in grown.values())

    best = max((spot for field in grown.values() for spot in field.fillers), key=votes, default=None)
    if best is None:
        return []
    other = best[0], not best[1]
    sides: dict[_Spot, dict[Path, _Field]] = {best: {}, other: {}}
    for path, field in grown.items():
        sides[other if other in field.fillers else best][path] = field
    return [one for spot, holders in sides.items() if holders for one in _at(span, spot, holders, fields)]


def _at(
    span: _Span, spot: _Spot, holders: dict[Path, _Field], fields: dict[Path, _Field]
) -> Iterator[Padding]:
    """A square image has two. A square mask beside its tokens has one."""
    count, width = span[1] - span[0], span[1]
    spared = frozenset(path for path in fields if path not in holders and fields[path].is_beside(span))
    values = tuple(field.fillers[spot] for field in holders.values() if spot in field.fillers)
    # Integers may differ, as randomly masked tokens do.
    altered = any(field.is_float and spot not in field.holding for field in holders.values())
    all_dims = {path: field.dims_of(span) for path, field in holders.items()}
    fewest = min(map(len, all_dims.values()))
    for turn in range(fewest):
        dims = {path: own[turn] for path, own in all_dims.items()}
        # Features may be as many as the positions, so a tensor that has both says which is which.
        featured = (dims[path] for path in dims if holders[path].is_float and len(all_dims[path]) == fewest)
        dim = next(featured, min(dims.values()))
        yield Padding(spot[0], count, width, dim, spot[1], values, frozenset(dims.items()), spared, altered)


def _is_one_records(
    path: Path, alone: dict[Path, Tensor], together: dict[Path, Tensor], *counts: int
) -> bool:
    """Whether it lies in a container with an entry for each record, or for each row."""

    def entries(tensors: dict[Path, Tensor], depth: int) -> int:
        return len({other[: depth + 1] for other in tensors if other[:depth] == path[:depth]})

    return any(
        entries(alone, depth) == 1 and entries(together, depth) in counts for depth in range(len(path))
    )


def _joins(found: list[Padding], path: Path, many: Tensor, rows: int) -> bool:
    """Adds a tensor that the record alone has not, such as a mask, to the paddings that are as wide.

    False if none is, or if the record lacks this field, whose width then only the others decide.
    """
    first, joined = many.shape.index(rows), False
    for place, padding in enumerate(found):
        dims = [dim for dim, size in enumerate(many.shape) if size == padding.width and dim != first]
        if dims and len(many.select(first, padding.row).unique()) > 1:
            holder = path, padding.dim if padding.dim in dims else dims[0]
            found[place], joined = dataclasses.replace(padding, holders=padding.holders | {holder}), True
    return joined

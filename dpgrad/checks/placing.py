"""Finds each record's own tensors in those of its batch. That shows whose each entry is, and the padding."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from dpgrad import trees
from dpgrad.checks.declared import Declaration
from dpgrad.checks.flow import owners as own
from dpgrad.checks.flow.owners import COUPLED, LOST, Owners
from dpgrad.mechanism.sampling import Padding

Path = tuple[Any, ...]
_SAMPLED = 8  # So many entries along each dimension rule most rows out.


@dataclass
class BatchContents:
    """What a batch holds. A tensor that is not in `owners` is the same whatever the records."""

    owners: dict[Path, Owners] = field(default_factory=dict)
    ragged: set[Path] = field(default_factory=set)
    faults: dict[Path, str] = field(default_factory=dict)  # Why its entries are lost or coupled.
    paddings: tuple[Padding, ...] = ()
    declared: bool = False  # Whether some record has several rows.
    python: Path | None = None  # A part that depends on the records, and is no tensor.
    listed: set[Path] = field(default_factory=set)  # Tensors in a list that has an entry for each record.
    longest: set[int] = field(default_factory=set)  # The largest of their sizes that differ.
    own_values: list[list[Any]] = field(default_factory=list)  # Those with a number for each record.


def parts_of(node: Any, depth: int = 0) -> dict[Any, Any] | None:
    """As `trees.children`, and also the attributes of an object that has its tensors further in."""
    found = trees.children(node)
    opaque = found is not None or callable(node) or isinstance(node, (Tensor, PackedSequence)) or depth > 3
    return found if opaque or type(getattr(node, "__dict__", None)) is not dict else dict(vars(node))


def leaves_of(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if (parts := parts_of(node, len(path))) is None:
        yield path, node
    for key, part in (parts or {}).items():
        yield from leaves_of(part, (*path, key))


class _Leaf(NamedTuple):
    """A tensor that has the records' `rows` along `dim`, each with the sizes that the record has alone."""

    whole: Tensor
    singles: list[Tensor]
    dim: int

    @property
    def counts(self) -> list[int]:
        return [single.shape[self.dim] for single in self.singles]

    @property
    def padded(self) -> list[int]:
        shapes = {single.shape for single in self.singles}
        sizes = enumerate(self.whole.shape)
        return [dim for dim, size in sizes if dim != self.dim and any(shape[dim] < size for shape in shapes)]

    def pairs(self, order: Sequence[int], left: bool) -> Iterator[tuple[Tensor, Tensor]]:
        """Each run of one record's rows: where it lies, and what it is alone."""
        row, taken = 0, Counter[int]()
        for record, run in itertools.groupby(order):
            count, single = len(list(run)), self.singles[record]
            there = _within(self.whole.narrow(self.dim, row, count), single.shape, self.dim, left)
            yield there, single.narrow(self.dim, taken[record], count)
            row, taken[record] = row + count, taken[record] + count

    def holds(self, order: Sequence[int], left: bool) -> bool:
        return all(itertools.starmap(_equal, self.pairs(order, left)))

    def rows_holding(self, record: int, left: bool) -> Any:
        single = self.singles[record].movedim(self.dim, 0)
        rows = _within(self.whole.movedim(self.dim, 0), single.shape, 0, left)
        few = (slice(None), *(slice(None, None, max(size // _SAMPLED, 1)) for size in single.shape[1:]))
        holds = _close(rows[few], single[few], single).reshape(len(rows), -1).all(1)
        if holds.sum() > 1:
            holds[holds.clone()] = _close(rows[holds], single, single).reshape(int(holds.sum()), -1).all(1)
        return holds.cpu().numpy()


def _within(tensor: Tensor, shape: Sequence[int], rows_dim: int, left: bool) -> Tensor:
    for dim, size in enumerate(shape):
        if dim != rows_dim and size != tensor.shape[dim]:
            tensor = tensor.narrow(dim, tensor.shape[dim] - size if left else 0, size)
    return tensor


def _equal(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and (
        torch.equal(first, second) or bool(_close(first, second, second).all())
    )


def _close(first: Tensor, second: Tensor, whole: Tensor) -> Tensor:
    """Sums over a record round in another way beside its padding."""
    if not (first.is_floating_point() and whole.numel()):
        return first == second
    scale = float(whole.abs().float().nan_to_num(0, 0).max())
    return torch.isclose(first, second.to(first.dtype), 0, 1e-5 * scale, equal_nan=True)


class Placing:
    """`singles` are the records' batches of one. `differs` says that some tensor does not hold them."""

    def __init__(self, batch: Any, singles: list[Any], declared: Declaration | None) -> None:
        self._count, self._contents = len(singles), BatchContents()
        self._declared = declared.records if declared and len(declared.records) > len(singles) else None
        self._candidates: dict[Path, list[_Leaf]] = {}
        self._others: dict[Path, tuple[Tensor, list[Any]]] = {}
        self._lists: dict[Path, tuple[Any, list[Any]]] = {}
        self._packed: dict[Path, PackedSequence] = {}
        self._found: dict[Path, tuple[_Leaf, list[int], bool]] = {}
        self._collect(batch, singles, ())
        self._order = list(dict.fromkeys(declared.records) if declared else range(self._count))
        if not self._place() and (order := self._searched()) not in (None, self._order):
            assert order is not None
            if self._declared is not None:  # It numbered copies of the items.
                self._declared = [order[self._order.index(record)] for record in self._declared]
            self._order = order
            self._place()

    @property
    def differs(self) -> bool:
        return len(self._found) < len(self._candidates)

    def _collect(self, node: Any, singles: list[Any], path: Path) -> None:
        if isinstance(node, PackedSequence) and all(isinstance(one, PackedSequence) for one in singles):
            self._packed[path] = node
            node, *singles = (pad_packed_sequence(one, batch_first=True)[0] for one in (node, *singles))
        if isinstance(node, Tensor):
            if leaves := _leaves_for(node, singles):
                self._candidates[path] = leaves
            else:
                self._others[path] = node, singles
        elif (
            isinstance(node, (list, tuple))
            and len(node) == self._count
            and all(isinstance(one, (list, tuple)) and len(one) == 1 for one in singles)
        ):
            self._lists[path] = node, [one[0] for one in singles]
        elif (parts := parts_of(node, len(path))) is not None:
            theirs = [parts_of(single, len(path)) or {} for single in singles]
            for key, part in parts.items():
                self._collect(part, [own_parts.get(key) for own_parts in theirs], (*path, key))
        elif self._count == 1 or not all(_same(node, single) for single in singles):
            is_count = type(node) is int and (node, *set(singles)) == (self._count, 1)
            if not (is_count or node is None or callable(node)):
                self._contents.python = self._contents.python or path or (0,)

    def _orders(self, leaf: _Leaf) -> list[int] | None:
        """Each row's record: as declared, or else each record's rows together."""
        counts, declared = leaf.counts, self._declared
        if declared is not None and Counter(declared) == dict(enumerate(counts)):
            return declared
        return [record for record in self._order for _ in range(counts[record])]

    def _place(self) -> bool:
        self._found = {}
        for path, leaves in self._candidates.items():
            tries = (
                (leaf, order, left)
                for leaf in leaves
                if (order := self._orders(leaf)) is not None
                for left in (False, True)[: 1 + bool(leaf.padded)]
            )
            if found := next((found for found in tries if found[0].holds(*found[1:])), None):
                self._found[path] = found
        in_order = (
            all(map(_same, node, (own[r] for r in self._order))) for node, own in self._lists.values()
        )
        return all(in_order) and not self.differs

    def _searched(self) -> list[int] | None:
        """The records in the order of their rows, for a function that sorts."""
        records, tables = range(self._count), []
        for leaf in (leaves[0] for leaves in self._candidates.values() if set(leaves[0].counts) == {1}):
            for left in (False, True)[: 1 + bool(leaf.padded)]:
                table = np.stack([leaf.rows_holding(record, left) for record in records], 1)
                if _paired(table) is not None:
                    tables.append(table)
                    break
        for node, singles in self._lists.values():
            table = np.array([[_same(entry, single) for single in singles] for entry in node])
            tables += [table] * (_paired(table) is not None)
        if not tables:
            return None
        holds = np.logical_and.reduce(tables)
        return self._order if holds[records, self._order].all() else _paired(holds)

    def overwrite(self) -> None:
        """Put each record's own values in its rows, for a function that draws at random."""
        sides = {_spans(leaf): left for leaf, _, left in self._found.values() if not _is_flat(leaf)}
        waiting = [(path, leaves[0]) for path, leaves in self._candidates.items() if path not in self._found]
        for path, leaf in waiting:
            order = self._orders(leaf)
            if order is None or path in self._packed or 0 in leaf.whole.stride():
                continue
            alike = [other for _, other in waiting if _spans(other) == _spans(leaf)]
            fits = [left for left in (False, True) if all(_is_filled(other, order, left) for other in alike)]
            if (left := sides.get(_spans(leaf), fits[0] if fits else None)) is not None:
                for there, single in leaf.pairs(order, left):
                    there.copy_(single)
                self._found[path] = leaf, order, left

    def contents(self) -> BatchContents:
        contents = self._contents
        contents.declared = self._declared is not None
        for leaf, order, left in self._found.values():  # Records that nearly agree may have traded places.
            for there, single in leaf.pairs(order, left) if leaf.whole.is_floating_point() else ():
                if 0 not in there.stride() and not torch.equal(there, single):
                    there.detach().copy_(single)
        for path, (leaf, order, _) in self._found.items():
            contents.owners[path] = (
                own.along(order, leaf.whole.shape, leaf.dim)
                if order
                else own.everywhere(own.NOBODY, leaf.whole.ndim)
            )
            if len(set(leaf.counts)) > 1:
                contents.ragged.add(path)
        for path in self._candidates.keys() - self._found.keys():
            leaf = self._candidates[path][0]
            if not self._as_offsets(path, leaf.whole):
                self._misplace(path, leaf)
        for path, (whole, singles) in self._others.items():
            self._without_rows(path, whole, singles)
        for path, (node, singles) in self._lists.items():
            self._list(path, node, singles)
        contents.paddings = tuple(self._paddings())
        for path, packed in self._packed.items():
            if path in self._found:
                rows = np.asarray(self._found[path][1])
                contents.owners[path] = own.packed(
                    rows, packed.sorted_indices, packed.batch_sizes, packed.data.ndim
                )
                contents.ragged.add(path)
            else:
                contents.owners[path] = own.everywhere(LOST, packed.data.ndim)
        return contents

    def _fault(self, path: Path, code: int, ndim: int, reason: str) -> None:
        self._contents.owners[path] = own.everywhere(code, ndim)
        self._contents.faults[path] = (
            f"collate_fn, which {reason}" + f" in `{'.'.join(map(str, path))}`" * bool(path)
        )

    def _misplace(self, path: Path, leaf: _Leaf) -> None:
        if set(leaf.counts) == {1}:
            self._fault(path, COUPLED, leaf.whole.ndim, "gives a record other values among others than alone")
        else:
            reason = "gives a record rows that are not found among the others' (see dpgrad.declare_rows)"
            self._fault(path, LOST, leaf.whole.ndim, reason)

    def _as_offsets(self, path: Path, whole: Tensor) -> bool:
        """Whether it says where each record's entries begin in another tensor, as an `EmbeddingBag` needs."""
        for leaf, _, _ in self._found.values() if whole.ndim == 1 and not whole.is_floating_point() else ():
            starts = [0, *itertools.accumulate(leaf.counts[record] for record in self._order)]
            if leaf.whole.ndim == 1 and whole.tolist() in (starts, starts[:-1]) and starts[-1] > self._count:
                self._contents.owners[path] = 2 * np.asarray(
                    [*self._order, self._order[-1]][: len(whole)], np.int32
                )
                return True
        return False

    def _without_rows(self, path: Path, whole: Tensor, singles: list[Any]) -> None:
        if self._count == 1:
            self._contents.owners[path] = own.everywhere(0, whole.ndim)
        elif whole.is_nested or whole.layout != torch.strided:
            if whole.is_nested or not _holds_sparse(whole, [singles[record] for record in self._order]):
                self._fault(path, LOST, whole.ndim, "makes a tensor in which the records cannot be found")
            else:
                self._contents.owners[path] = own.along(self._order, whole.shape, 0)
        elif not all(isinstance(single, Tensor) for single in singles):
            if not self._as_mask(path, whole):
                self._fault(path, LOST, whole.ndim, "fails on a record alone, or gives it other fields")
        elif not (all(_equal(whole, single) for single in singles) or self._as_offsets(path, whole)):
            self._fault(path, COUPLED, whole.ndim, "computes a tensor from several records, or crops them")

    def _as_mask(self, path: Path, whole: Tensor) -> bool:
        """Whether it shows another tensor's padding, which a record alone may have no need for."""
        for leaf, order, left in list(self._found.values()):
            if len(leaf.padded) == 1 and whole.shape == (len(order), leaf.whole.shape[leaf.padded[0]]):
                lengths = torch.tensor([leaf.singles[record].shape[leaf.padded[0]] for record in order])
                real = torch.arange(whole.shape[1]) < lengths[:, None]
                kept = whole.cpu() != 0
                if any(torch.equal(mask, real.flip(1) if left else real) for mask in (kept, ~kept)):
                    singles = [
                        whole.new_ones(s.shape[leaf.dim], s.shape[leaf.padded[0]]) for s in leaf.singles
                    ]
                    self._found[path] = _Leaf(whole, singles, 0), order, left
                    self._contents.owners[path] = own.along(order, whole.shape, 0)
                    return True
        return False

    def _list(self, path: Path, node: Any, singles: list[Any]) -> None:
        """It has an entry for each record, such as that record's boxes, or its name."""
        for place, (entry, record) in enumerate(zip(node, self._order, strict=True)):
            same = _same(entry, singles[record])
            for inner, leaf in leaves_of(entry, (*path, place)):
                if not isinstance(leaf, Tensor):
                    self._contents.python = self._contents.python or path or (0,)
                elif same:
                    self._contents.listed.add(inner)
                    self._contents.owners[inner] = own.everywhere(2 * record, leaf.ndim)
                else:
                    self._fault(inner, LOST, leaf.ndim, "gives a record other values among others than alone")
        for tensors in zip(*map(trees.tensors, singles), strict=False):
            sizes = zip(*(tensor.shape for tensor in tensors), strict=False)
            self._contents.longest |= {max(each) for each in sizes if min(each) < max(each)}
        if all(type(single) is int for single in singles) and list(node) == [singles[r] for r in self._order]:
            self._contents.own_values += [singles, list(node)][: 1 + (singles != list(node))]

    def _paddings(self) -> Iterator[Padding]:
        """One for each way in which records are padded: that of the record which is padded most."""
        found = {path: entry for path, entry in self._found.items() if path not in self._packed}
        ways: dict[Any, list[tuple[Path, int]]] = defaultdict(list)
        for path, (leaf, order, left) in found.items():
            for dim in leaf.padded:
                sizes = tuple(leaf.singles[record].shape[dim] for record in order)
                ways[tuple(order), sizes, leaf.whole.shape[dim], left].append((path, dim))
        for (order, sizes, width, left), holders in ways.items():
            row = min(range(len(sizes)), key=lambda row: (not sizes[row], sizes[row]))
            count, dims = width - sizes[row], defaultdict[Path, list[int]](list)
            for path, dim in holders:
                dims[path].append(dim)
            fillers = tuple(
                f for path, dim in holders for f in _filler(found[path][0], row, dim, count, left)
            )
            beside = {
                path: wide[0]
                for path, (leaf, _, _) in found.items()
                if path not in dims
                and (
                    wide := [
                        d
                        for d, size in enumerate(leaf.whole.shape)
                        if d != leaf.dim and width - size in (0, 1)
                    ]
                )
                and not (found[path][2] == left and _is_shifted(leaf, order[row], width, count))
            }
            owners = self._contents.owners
            for path, dim in beside.items():  # A code for each position says that none is this padding.
                owners[path] = own.spread(owners[path], found[path][0].whole.shape, [dim])
            # A square image has two. A square mask beside its tokens has one.
            for turn in range(min(map(len, dims.values()))):
                for path, own_dims in dims.items():
                    leaf = found[path][0]
                    where = leaf.dim, row, len(order), own_dims[turn], count
                    owners[path] = own.padded(owners[path], leaf.whole.shape, *where, left=left)
                featured = (
                    own_dims[turn] for p, own_dims in dims.items() if found[p][0].whole.is_floating_point()
                )
                dim = next(featured, min(own_dims[turn] for own_dims in dims.values()))
                if sizes[row]:
                    yield Padding(row, count, width, dim, left, fillers, frozenset(beside), order[row])


def _leaves_for(whole: Tensor, singles: list[Any]) -> list[_Leaf]:
    """The ways in which the tensor's shape could be that of the records' own, joined and padded."""
    plain = (
        isinstance(t, Tensor) and t.layout == torch.strided and not t.is_nested for t in (whole, *singles)
    )
    if len(singles) == 1 or not all(plain) or any(single.ndim > whole.ndim for single in singles):
        return []
    singles = [_unsqueezed(single, whole.shape, len(singles)) for single in singles]
    sizes = np.array([single.shape for single in singles]).reshape(len(singles), whole.ndim)
    if (sizes.max(0, initial=0) > whole.shape).any():
        return []
    dims = [dim for dim in range(whole.ndim) if sizes[:, dim].sum() == whole.shape[dim] > 0]
    return [_Leaf(whole, singles, dim) for dim in sorted(dims, key=lambda dim: (sizes[:, dim] != 1).any())]


def _unsqueezed(one: Tensor, shape: torch.Size, rows: int) -> Tensor:
    """Puts back the dimensions that `squeeze` takes from a batch of one, where they fit best."""

    def misfit(view: Tensor) -> tuple[bool, int]:
        pairs = list(zip(view.shape, shape, strict=True))
        return (1, rows) not in pairs, sum(own_size != full for own_size, full in pairs)

    if one.ndim == len(shape):
        return one
    lost = itertools.combinations(range(len(shape)), len(shape) - one.ndim)
    return min((functools.reduce(torch.unsqueeze, dims, one) for dims in lost), key=misfit)


def _is_shifted(leaf: _Leaf, record: int, width: int, count: int) -> bool:
    """Whether it is one position shorter than another, and pads the record as much."""
    sizes = zip(leaf.whole.shape, leaf.singles[record].shape, strict=True)
    return any((full, full - size) == (width - 1, count) for full, size in sizes)


def _spans(leaf: _Leaf) -> Any:
    return tuple(tuple(single.shape[dim] for single in leaf.singles) for dim in leaf.padded)


def _is_flat(leaf: _Leaf) -> bool:
    """Whether it has one value throughout, and so shows no side."""
    return not leaf.whole.numel() or bool((leaf.whole == leaf.whole.flatten()[0]).all())


def _is_filled(leaf: _Leaf, order: list[int], left: bool) -> bool:
    """Whether one value fills what would be the padding."""
    real = _Leaf(torch.zeros_like(leaf.whole, dtype=torch.bool), leaf.singles, leaf.dim)
    for there, _ in real.pairs(order, left):
        there.fill_(True)
    return len(leaf.whole[~real.whole].unique()) <= 1


def _filler(leaf: _Leaf, row: int, dim: int, count: int, left: bool) -> list[float]:
    rest = leaf.whole.narrow(leaf.dim, row, 1).narrow(
        dim, 0 if left else leaf.whole.shape[dim] - count, count
    )
    values = [] if rest.is_complex() else rest.unique().tolist()
    return values if len(values) == 1 else []


def _holds_sparse(whole: Tensor, singles: list[Any]) -> bool:
    if not all(isinstance(single, Tensor) and single.shape == (1, *whole.shape[1:]) for single in singles):
        return False
    joined = torch.cat([single.to_sparse_coo() for single in singles])
    return joined.shape == whole.shape and not (joined - whole.to_sparse_coo()).coalesce().values().any()


def _paired(holds: Any) -> list[int] | None:
    """A record for each row that holds it, and each record once."""
    rows, records = linear_sum_assignment(holds, maximize=True)
    return records.tolist() if holds[rows, records].all() else None


def _same(first: Any, second: Any) -> bool:
    if type(first) in (int, float, str, bytes, bool):
        return type(second) is type(first) and (first == second or first != first)
    if trees.paths(first) != trees.paths(second):
        return False
    pairs = zip(trees.leaves(first), trees.leaves(second), strict=True)
    return all(
        isinstance(b, Tensor) and _equal(a, b) if isinstance(a, Tensor) else np.array_equal(a, b)
        for a, b in pairs
    )

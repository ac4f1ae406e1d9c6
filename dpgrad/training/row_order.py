"""Finds out which row of a batch is which record, because a collate function may sort them.

Each record is collated alone, and then looked for in the rows, beside whatever pads it there.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from dpgrad import trees
from dpgrad.grad_sample.probe.repeatable import undisturbed

# Tells for a record whether each of some rows holds it: exactly, or but for rounding.
_Test = Callable[[int, slice, bool], NDArray[np.bool_]]
_SAMPLED = 16


def alone(collate: Callable[[list[Any]], Any], item: Any) -> Any:
    """The item's batch of one, or None if the collate function cannot make that. Nothing is disturbed."""
    with contextlib.suppress(Exception), undisturbed(torch.device("cpu")):
        return _copied(collate([_copied(item)]))
    return None


def _copied(tree: Any) -> Any:
    """A deep copy of a row of a large tensor would take all its storage along."""
    return copy.deepcopy(tree, {id(tensor): tensor.detach().clone() for tensor in trees.tensors(tree)})


def found(batch: Any, rows: int, singles: list[Any]) -> list[int] | None:
    """The record in each of the first rows, or None if the values do not prove it."""
    count, tests = len(singles), list(_tests(batch, rows, singles))
    known = [test for test in tests if test is not None]
    complete = 0 < len(known) == len(tests)
    if complete and all(test(row, slice(row, row + 1), True)[0] for test in known for row in range(count)):
        return list(range(count))
    tables = [table for test in known if (table := _table(test, count))]  # The other parts are random.
    if not tables:
        return None
    holds = np.logical_and.reduce([table for table, _ in tables])
    # Records that are alike in all parts may trade places. Those that are alike in some, or nearly, may not.
    alike = len(tables) == len(tests) and (
        all(exact for _, exact in tables)
        or all(_same(singles[row.argmax()], singles[other]) for row in holds for other in row.nonzero()[0])
    )
    return _paired(holds) if alike or holds.sum() == count else None


def _table(test: _Test, count: int) -> tuple[NDArray[np.bool_], bool] | None:
    """Which row holds which record, and whether exactly. None if some record has no row."""
    for exact in (True, False):  # A batch's arithmetic may round in another way than one record's.
        holds = np.stack([test(record, slice(count), exact) for record in range(count)], 1)
        if _paired(holds) is not None:
            return holds, exact
    return None


def _paired(holds: NDArray[np.bool_]) -> list[int] | None:
    """A record for each row that holds it, and each record once."""
    rows, records = linear_sum_assignment(holds, maximize=True)
    return records.tolist() if holds[rows, records].all() else None


def _tests(node: Any, rows: int, singles: list[Any]) -> Iterator[_Test | None]:
    """One for each part of the batch that has rows, and None for each that cannot be read."""
    if any(type(single) is not type(node) for single in singles):
        yield None
    elif isinstance(node, Tensor) or (isinstance(node, np.ndarray) and node.dtype.kind in "biuf"):
        if node.ndim:
            yield _by_values(torch.as_tensor(node), rows, [torch.as_tensor(single) for single in singles])
    elif isinstance(node, (list, tuple)) and len(node) == rows and all(len(one) == 1 for one in singles):
        yield lambda record, among, _: np.array([_same(singles[record][0], entry) for entry in node[among]])
    elif (parts := trees.children(node)) is not None:
        theirs = [trees.children(single) or {} for single in singles]
        for key, part in parts.items():
            yield from _tests(part, rows, [own.get(key) for own in theirs])
    elif not isinstance(node, (int, float, str, type(None))):
        yield None


def _by_values(many: Tensor, rows: int, singles: list[Tensor]) -> _Test | None:
    if many.layout != torch.strided or many.is_nested or any(one.ndim != many.ndim for one in singles):
        return None
    dims = (d for d, size in enumerate(many.shape) if size == rows and all(s.shape[d] == 1 for s in singles))
    if (dim := next(dims, None)) is None:
        return None

    def test(record: int, among: slice, exact: bool) -> NDArray[np.bool_]:
        one, some = singles[record].movedim(dim, 0), many.movedim(dim, 0)[among]
        sizes = list(zip(one.shape[1:], some.shape[1:], strict=True))
        holds = np.zeros(len(some), bool)
        if all(own <= full for own, full in sizes):
            for starts in {tuple(0 for _ in sizes), tuple(full - own for own, full in sizes)}:
                spans = [slice(start, start + own) for start, (own, _) in zip(starts, sizes, strict=True)]
                holds[_holding(some[:, *spans], one, exact=exact)] = True
        return holds

    return test


def _holding(rows: Tensor, one: Tensor, *, exact: bool) -> list[int]:
    """The rows that equal `one`. A few entries rule most of them out."""
    fit = torch.arange(len(rows), device=rows.device)
    if len(rows) > 1 and one.numel() > _SAMPLED:
        places = np.unravel_index(np.arange(1, _SAMPLED + 1) * 2654435761 % one.numel(), one.shape[1:])
        index: Any = (slice(None), *map(torch.as_tensor, places))
        fit = fit[_equal(rows[index], one[index], exact=exact)]
        rows = rows if len(fit) == len(rows) else rows[fit]
    return fit[_equal(rows, one, exact=exact)].tolist()


def _equal(rows: Tensor, one: Tensor, *, exact: bool) -> Tensor:
    if rows.is_floating_point():
        tolerance = 0 if exact else 1e-5
        same = torch.isclose(rows, one.to(rows.dtype), tolerance, tolerance / 100, equal_nan=True)
    else:
        same = rows == one
    return same.reshape(len(rows), one.numel()).all(1)


def _same(first: Any, second: Any) -> bool:
    if trees.paths(first) != trees.paths(second):
        return False
    pairs = zip(trees.leaves(first), trees.leaves(second), strict=True)
    return all(a.equal(b) if isinstance(a, Tensor) else np.array_equal(a, b) for a, b in pairs)

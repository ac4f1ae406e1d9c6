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

# Tells for a record whether each of some rows holds it.
_Test = Callable[[int, slice], NDArray[np.bool_]]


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
    if complete and all(test(row, slice(row, row + 1))[0] for test in known for row in range(count)):
        return list(range(count))
    tables = [np.stack([test(record, slice(count)) for record in range(count)], 1) for test in known]
    usable = [table for table in tables if _paired(table) is not None]  # The others are random.
    if not usable:
        return None
    holds = np.logical_and.reduce(usable)
    # Records that are alike in all parts may trade places. Those that are alike in some may not.
    return _paired(holds) if len(usable) == len(tests) or holds.sum() == count else None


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
        yield lambda record, among: np.array([_same(singles[record][0], entry) for entry in node[among]])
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

    def test(record: int, among: slice) -> NDArray[np.bool_]:
        one, some = singles[record].movedim(dim, 0), many.movedim(dim, 0)[among]
        sizes = list(zip(one.shape[1:], some.shape[1:], strict=True))
        holds = np.zeros(len(some), bool)
        if all(own <= full for own, full in sizes):
            for spans in ([slice(own) for own, _ in sizes], [slice(full - own, full) for own, full in sizes]):
                holds |= _equal(some[:, *spans], one).reshape(len(some), -1).all(1).cpu().numpy()
        return holds

    return test


def _equal(first: Tensor, second: Tensor) -> Tensor:
    """A batch's arithmetic may round in another way than one record's."""
    if first.is_floating_point():
        return torch.isclose(first, second.to(first.dtype), 1e-5, 1e-7, equal_nan=True)
    return first == second


def _same(first: Any, second: Any) -> bool:
    if trees.paths(first) != trees.paths(second):
        return False
    pairs = zip(trees.leaves(first), trees.leaves(second), strict=True)
    return all(a.equal(b) if isinstance(a, Tensor) else np.array_equal(a, b) for a, b in pairs)

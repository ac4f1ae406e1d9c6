"""Collates so that each record's rows are what the collate function gives it alone, plus padding.

Each record is collated alone too, and found in the batch. Where the function draws at random, the record's
own result takes the place of its rows. Workers run this. The loop's process then gives the tensors traces.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import default_collate

from dpgrad import trees
from dpgrad.checks import flow
from dpgrad.checks.declared import Declaration, Listening
from dpgrad.checks.flow import owners as own
from dpgrad.checks.flow import places
from dpgrad.checks.flow.places import Place
from dpgrad.checks.flow.trace import Cause, Past, set_note
from dpgrad.checks.placing import BatchContents, Placing, leaves_of
from dpgrad.errors import may_fail
from dpgrad.generators import seeded, states_of

_CPU = torch.device("cpu")
_MIXING_SEEDS = 4


@dataclass
class Collated:
    """So many `records`, padding included. Without `contents`, the tensors have one row for each."""

    batch: Any
    records: int
    contents: BatchContents | None = field(default=None, repr=False)

    def pin_memory(self) -> "Collated":
        return Collated(trees.pinned(self.batch), self.records, self.contents)


class Collation:
    """With `rows`, the records are repeated in turn up to that many."""

    def __init__(self, collate: Callable[[list[Any]], Any], rows: int | None) -> None:
        self._is_own, self._collate, self._rows = collate is not default_collate, Listening(collate), rows
        self._random_batches = 0

    def __call__(self, items: list[Any]) -> Collated:
        records = [row % len(items) for row in range(self._rows or len(items))]
        if not self._is_own:
            return Collated(default_collate([items[record] for record in records]), len(records))
        singles = [self._alone(item) for item in items] if len(records) > 1 else []
        singles, items = (
            singles and [singles[record] for record in records],
            [items[record] for record in records],
        )
        before = _chance()
        batch, declared = self._together(items)
        if not singles:
            return Collated(batch, 1, Placing(batch, [batch], declared).contents())
        placing, drew = Placing(batch, singles, declared), _chance() != before
        if placing.differs and (self._random_batches or drew or not _same(batch, self._together(items)[0])):
            self._random_batches += 1
            if self._random_batches.bit_count() == 1 and self._mixes(items, singles):
                self._random_batches = 0
            else:
                placing.overwrite()
        return Collated(batch, len(records), placing.contents())

    def _together(self, items: list[Any]) -> tuple[Any, Declaration | None]:
        """It gets copies, as it may take its items apart. So do we, as its next batch may reuse a buffer."""
        return trees.copied(self._collate([trees.copied(item) for item in items])), self._collate.declared

    def _alone(self, item: Any) -> Any:
        """None if the function cannot make a batch of one."""
        with may_fail():
            return self._together([item])[0]
        return None

    def _mixes(self, items: list[Any], singles: list[Any]) -> bool:
        """Whether, under the very same draws, the largest record's row changes with the other records."""
        sizes = [sum(tensor.numel() for tensor in trees.tensors(single)) for single in singles]
        kept = sizes.index(max(sizes))
        others = [item for place, item in enumerate(items) if place != kept]
        for seed in range(_MIXING_SEEDS):
            runs = []
            for given in ([items[kept], *others], [items[kept]] * len(items), [items[kept], *others]):
                with seeded(_CPU, (random, np.random), bytes([seed])):
                    runs.append((self._together(given)[0], _chance()))
            (first, draws), (second, other_draws), (again, _) = runs
            if draws == other_draws and _same(first, again) and _lacks_a_row_of(first, second, len(items)):
                return True
        return False


def _chance() -> bytes:
    return states_of([random, np.random]) + torch.get_rng_state().numpy().tobytes()


def _same(first: Any, second: Any) -> bool:
    ours, theirs = trees.tensors(first), trees.tensors(second)
    return len(ours) == len(theirs) and all(map(_equal, ours, theirs))


def _equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.is_nested or first.layout != torch.strided:
        return True
    return first.shape == second.shape and bool(first.isclose(second.to(first.dtype), 1e-5, 0, True).all())


def _lacks_a_row_of(first: Any, second: Any, rows: int) -> bool:
    """Whether, in some tensor, no place has the same row in both. A function that sorts may have moved it."""
    pairs = zip(trees.tensors(first), trees.tensors(second), strict=False)
    return any(
        ours.shape == theirs.shape and ours.shape[:1] == (rows,) and not any(map(_equal, ours, theirs))
        for ours, theirs in pairs
        if not ours.is_nested and ours.layout == torch.strided
    )


def trace(collated: Collated, scope: flow.Scope) -> None:
    """Whatever else it holds of the records, such as text, has left torch from the start."""
    contents, python = collated.contents, collated.contents and collated.contents.python
    for path, leaf in leaves_of(collated.batch):
        tensor = leaf.data if isinstance(leaf, PackedSequence) else leaf
        if not isinstance(tensor, Tensor):
            python = python or (None if contents else path[:-1] or (0,))
        elif contents is None:
            _set(tensor, flow.Trace(scope, own.along(range(scope.rows), tensor.shape, 0)))
        elif (codes := contents.owners.get(path)) is not None:
            fault = contents.faults.get(path, "collate_fn")
            cause = Cause(Place(fault, "", 0), kind="collate") if codes.min(initial=0) < own.NOBODY else None
            _set(
                tensor,
                flow.Trace(scope, codes, cause=cause, ragged=path in contents.ragged),
                path in contents.listed,
            )
    now = places.offsets(places.users_frame()) if python or (contents and contents.longest) else {}
    if contents and contents.longest:
        scope.longest = contents.longest
        scope.leave(Place("the sizes of the tensors that collate_fn lists", "", 0), now)
    if python:
        scope.leave(
            Place(f"collate_fn's entry `{'.'.join(map(str, python))}`, which is no tensor", "", 0), now
        )
        scope.own_values += contents.own_values if contents else []


def _set(tensor: Tensor, found: flow.Trace, listed: bool = False) -> None:
    found.past = Past.RECORDS | (Past.LISTED if listed else Past.NOTHING)
    flow.set_trace(tensor, found)
    set_note(tensor, None)

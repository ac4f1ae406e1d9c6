"""Which of a microbatch's paddings a forward pass takes, as its inputs' traces show.

A record may have several padded fields, such as a chosen and a rejected answer, which are often equally wide.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from dpgrad import flow, trees
from dpgrad.flow.owners import Owners
from dpgrad.mechanism.sampling import Padding

_MOVED = (
    "the loop has moved a record's padding, or let it spread to real positions, so that record's gradient "
    "may depend on how far it was padded"
)


class Shown(NamedTuple):
    paddings: tuple[Padding, ...]  # Each spares the arguments that belong to another field.
    seen: bool  # Whether any argument is known to hold padding.
    doubt: str | None = None


class _Holding(NamedTuple):
    """What one argument holds."""

    own: set[Padding]
    others: set[Padding]  # It is as wide as these, or one less, and does not hold them.
    moved: bool  # Whether it has padded positions that none of them explains.


def shown(paddings: tuple[Padding, ...], arguments: Any, rows: int, rows_dim: int) -> Shown:
    if not paddings:
        return Shown((), False)
    seen = any(trace.has_padding for trace in map(flow.trace_of, trees.tensors(arguments)) if trace)
    holdings = {
        path: _holding(trace.owners, paddings, rows_dim)
        for path, leaf in zip(trees.paths(arguments), trees.leaves(arguments), strict=True)
        if isinstance(leaf, Tensor) and (trace := flow.trace_of(leaf)) and trace.is_clean
        if trace.owners.shape[rows_dim : rows_dim + 1] == (rows,)
    }
    held = {padding for holding in holdings.values() for padding in holding.own}
    several = any(padding.spared for padding in paddings) and (held or not seen)
    taken = []
    for padding in paddings:
        spared = [path for path, holding in holdings.items() if several and padding in holding.others]
        if padding in held or not spared:
            taken.append(dataclasses.replace(padding, spared=frozenset(spared)))
    return Shown(tuple(taken), seen, _MOVED if any(holding.moved for holding in holdings.values()) else None)


def _holding(codes: Owners, paddings: tuple[Padding, ...], rows_dim: int) -> _Holding:
    own: set[Padding] = set()
    near: set[Padding] = set()
    unexplained = (codes >= 0) & (codes & 1 == 1)
    for dim, size in enumerate(codes.shape):
        others, misfits = tuple(other for other in range(codes.ndim) if other != dim), {}
        for padding in paddings if dim != rows_dim and size > 1 else ():
            if padding.width - size in (0, 1):
                near.add(padding)
                row = codes.take([padding.row], rows_dim)
                padded = (row & 1 == 1).all(others) & (row >= 0).any(others)
                if (misfit := _misfit(padding, padded)) is not None:
                    misfits[padding] = misfit
                    unexplained &= ~np.expand_dims(padded, others)
        own |= {padding for padding, misfit in misfits.items() if misfit == min(misfits.values())}
    moved = any(unexplained.take(padding.row, rows_dim).any() for padding in near)
    spread = any(unexplained.take(padding.row, rows_dim).all() for padding in paddings)
    return _Holding(own, near - own, moved or spread)


def _misfit(padding: Padding, padded: np.ndarray) -> int | None:
    """0 if these are the padding's positions, more if they are after a shift by one, and otherwise None."""
    count, cut = int(padded.sum()), padding.width - len(padded)
    if not count or not (padded[:count] if padding.left else padded[-count:]).all():
        return None
    likeliest = padding.count - cut * (not padding.left)  # Inputs lose their last position, to predict it.
    allowed = (padding.count - 1, padding.count, padding.count + (padding.left and not cut))
    return None if count not in allowed else cut + 2 * (count != likeliest)

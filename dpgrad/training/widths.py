"""Notices padding that was made in NumPy or in the loop, by the sizes of the model's inputs."""

from typing import Any

import torch
from torch import Tensor

from dpgrad import trees
from dpgrad.grad_sample import lengths
from dpgrad.marks import Marked
from dpgrad.mechanism.sampling import Padding

_UNSEEN = (
    "the model's inputs change in size from batch to batch, and neither the batch's tensors nor an "
    "`attention_mask` that one record fills show their padding, so a record's gradient may depend on how far "
    "it was padded. Pad tensors in collate_fn"
)


class Widths:
    def __init__(self) -> None:
        self.vary = False  # Whether an input's size has changed where the batch's tensors do not explain it.
        self._shapes: dict[int, dict[tuple[Any, ...], torch.Size]] = {}  # The last ones, by call and path.
        self._collate_pads = False

    def doubt(
        self, paddings: tuple[Padding, ...], arguments: Any, rows: int, dim: int, call: int
    ) -> str | None:
        self._collate_pads |= bool(paddings)
        if rows < 2 or (self._collate_pads and not paddings):  # Its records are equally long by chance.
            return None
        known, shapes = {rows, *(padding.width for padding in paddings)}, {}
        for path, leaf in zip(trees.paths(arguments), trees.leaves(arguments), strict=True):
            if isinstance(leaf, Tensor) and not leaf.is_nested:
                if type(leaf) is Marked:
                    known.update(leaf.shape)
                elif leaf.shape[dim : dim + 1] == (rows,):
                    shapes[path] = leaf.shape
        earlier, self._shapes[call] = self._shapes.get(call, {}), shapes
        pairs = (pair for path in shapes for pair in zip(shapes[path], earlier.get(path, ()), strict=False))
        changed = {now for now, then in pairs if now != then and known.isdisjoint((now - 1, now, now + 1))}
        self.vary |= bool(changed)
        mask = lengths.mask_in(arguments) if changed and not paddings else None
        if mask is not None and (mask != 0).all(1).any():
            changed -= {mask.shape[1] - 1, mask.shape[1], mask.shape[1] + 1}
        return _UNSEEN if changed else None

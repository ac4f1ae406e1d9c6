"""Counting the records in a model's arguments, and picking some of them."""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import rnn

from dpgrad import trees
from dpgrad.errors import PrivacyError
from dpgrad.grad_sample.axes import unpacked

# Gives the arguments of a batch that holds only the listed records.
Picker = Callable[[list[int]], Any]


class Inputs:
    """`dim` is the dimension along which records lie in the first tensor, or in the first `known` one."""

    def __init__(self, model: nn.Module, dim: int) -> None:
        self.dim = dim
        self.known: dict[int, int] = {}  # Where some tensors have them, by their places among the leaves.
        bag = next((module for module in model.modules() if isinstance(module, nn.EmbeddingBag)), None)
        self._bag_end = None if bag is None else int(bag.include_last_offset)

    def knowing(self, arguments: Any, dim_of: Callable[[Tensor], int | None], *, any_dim: bool) -> "Inputs":
        """For these arguments alone. With `any_dim`, the first whose records are known decides `dim`."""
        leaves, made = enumerate(trees.leaves(arguments, _is_column)), copy.copy(self)
        found = ((place, dim_of(leaf)) for place, leaf in leaves if isinstance(leaf, Tensor))
        made.known = {place: dim for place, dim in found if dim is not None}
        made.dim = next(iter(made.known.values()), self.dim) if any_dim else self.dim
        made.known = made.known if made.dim in made.known.values() else {}
        return made

    def rows(self, arguments: Any) -> int:
        args, kwargs = arguments
        named = sorted(kwargs, key=lambda name: "position" in name or "mask" in name)
        leaves = trees.leaves([args, [kwargs[name] for name in named]])
        if (offsets := self._offsets(leaves)) is not None:
            return len(offsets) - (self._bag_end or 0)
        placed = trees.leaves(arguments, _is_column)
        along = {id(placed[place]) for place, dim in self.known.items() if dim == self.dim}
        for leaf in leaves:
            if isinstance(leaf, rnn.PackedSequence):
                return int(leaf.batch_sizes[0])
            if isinstance(leaf, Tensor) and leaf.ndim and (id(leaf) in along or not along):
                return leaf.shape[min(self.dim, leaf.ndim - 1)]
        if lists := [leaf for leaf in placed if _is_column(leaf)]:
            return len(lists[0])
        raise PrivacyError(
            "The model got no tensor of records. Pass the batch as tensors, one row per record."
        )

    def _offsets(self, leaves: list[Any]) -> Tensor | None:
        """The offsets, if the first two tensors are an EmbeddingBag's ids and where its bags start."""
        pair = [leaf for leaf in leaves if isinstance(leaf, Tensor)][:2]
        if self._bag_end is None or len(pair) < 2 or any(t.ndim != 1 or t.is_floating_point() for t in pair):
            return None
        offsets = pair[1]
        return offsets if len(offsets) and offsets[0] == 0 and bool((offsets.diff() >= 0).all()) else None

    def pickers(self, arguments: Any, rows: int) -> Iterator[Picker]:
        """The ways in which the arguments might hold the records, likeliest first.

        There are several where another dimension happens to have as many entries as there are records.
        """
        leaves = trees.leaves(arguments, _is_column)
        offsets = self._offsets(leaves)
        options = [self._options(leaf, rows, self.known.get(place)) for place, leaf in enumerate(leaves)]
        changes = [(place, dim) for place, dims in enumerate(options) for dim in dims[1:]]
        combinations = (c for count in range(4) for c in itertools.combinations(changes, count))
        for changed in itertools.islice(combinations, 24):
            dims = [dict(changed).get(place, choices[0]) for place, choices in enumerate(options)]

            def pick(records: list[int], dims: list[int | None] = dims) -> Any:
                # A tensor that is given twice stays one, as self-attention asks `query is key`.
                distinct = {(id(leaf), dim): leaf for leaf, dim in zip(leaves, dims, strict=True)}
                made = {key: _picked(leaf, key[1], records) for key, leaf in distinct.items()}
                picked = [made[id(leaf), dim] for leaf, dim in zip(leaves, dims, strict=True)]
                if offsets is not None:
                    self._pick_bags(leaves, picked, offsets, records)
                return trees.rebuilt(arguments, picked, _is_column)

            yield pick

    def _options(self, leaf: Any, rows: int, known: int | None) -> list[int | None]:
        if isinstance(leaf, rnn.PackedSequence):
            return [0]
        if not isinstance(leaf, Tensor):
            return [0, None] if _is_column(leaf) and len(leaf) == rows else [None]
        if known is not None and leaf.shape[known] == rows:
            return [known]
        usual = min(self.dim, leaf.ndim - 1)
        dims = [dim for dim, size in enumerate(leaf.shape) if size == rows]
        return [usual, None, *(dim for dim in dims if dim != usual)] if usual in dims else [None, *dims]

    def _pick_bags(self, leaves: list[Any], picked: list[Any], offsets: Tensor, records: list[int]) -> None:
        ids = next(leaf for leaf in leaves if isinstance(leaf, Tensor))
        bounds = [*offsets.tolist(), len(ids)]
        bags = [range(bounds[record], bounds[record + 1]) for record in records]
        starts = [0, *itertools.accumulate(map(len, bags))]
        for place, leaf in enumerate(leaves):
            if leaf is offsets:
                picked[place] = offsets.new_tensor(starts if self._bag_end else starts[:-1])
            elif isinstance(leaf, Tensor) and leaf.shape == ids.shape:
                picked[place] = _picked(leaf, 0, [entry for bag in bags for entry in bag])


def _is_column(node: Any) -> bool:
    """A list with one number or text per record, such as their lengths."""
    return isinstance(node, list) and bool(node) and all(type(item) in (int, float, str) for item in node)


def _picked(leaf: Any, dim: int | None, records: list[int]) -> Any:
    if isinstance(leaf, rnn.PackedSequence):
        sequences = unpacked(leaf)
        return rnn.pack_sequence([sequences[record].detach() for record in records], enforce_sorted=False)
    if isinstance(leaf, Tensor):
        index = torch.tensor(records, dtype=torch.long, device=leaf.device)
        values = leaf.detach().clone() if dim is None else leaf.detach().index_select(dim, index)
        return values.requires_grad_().clone() if leaf.requires_grad else values
    if dim is not None:
        return [leaf[record] for record in records]
    if hasattr(leaf, "__dict__") and not callable(leaf):  # A cache, say, which forward would fill.
        try:
            return copy.deepcopy(leaf)
        except (TypeError, RuntimeError):
            return leaf
    return leaf


def copied(arguments: Any) -> Any:
    """Such that a call can change nothing in the originals."""
    return trees.mapped(
        lambda leaf: leaf if isinstance(leaf, rnn.PackedSequence) else _picked(leaf, None, []), arguments
    )


def dims_of_rows(arguments: Any, pick: Picker) -> dict[int, int]:
    """By their places among the arguments' leaves, the tensors that have the rows, and along what."""
    pairs = zip(trees.leaves(arguments, _is_column), trees.leaves(pick([0]), _is_column), strict=True)
    return {
        place: dim
        for place, (whole, one) in enumerate(pairs)
        if isinstance(whole, Tensor) and not whole.is_nested
        for dim in range(whole.ndim)
        if whole.shape[dim] != one.shape[dim]
    }


def with_rows(arguments: Any, dims: dict[int, int]) -> list[tuple[Tensor, int]]:
    leaves = trees.leaves(arguments, _is_column)
    return [(leaves[place], dim) for place, dim in dims.items()]


def sizes_per_row(arguments: Any, rows: int) -> list[int]:
    """How many values each tensor has for one row."""
    return [t.numel() // (rows if rows and rows in t.shape else 1) for t in trees.tensors(arguments)]


def numbers(arguments: Any, rows: int) -> list[Any]:
    """Those that the model is given, other than its tensors' sizes."""
    sizes = {
        rows,
        *(size for tensor in trees.tensors(arguments) if not tensor.is_nested for size in tensor.shape),
    }
    leaves = trees.leaves(arguments, _is_column)
    return [leaf for leaf in leaves if type(leaf) is float or (type(leaf) is int and leaf not in sizes)]


def signature(arguments: Any) -> tuple[Any, ...]:
    """What a model might branch on in its arguments. Sizes and numbers are left out."""
    leaves = trees.leaves(arguments, _is_column)
    kinds = [
        (leaf.ndim, leaf.dtype, leaf.requires_grad)
        if isinstance(leaf, Tensor)
        else leaf
        if isinstance(leaf, (bool, str))
        else type(leaf)
        for leaf in leaves
    ]
    return tuple(zip(trees.paths(arguments, _is_column), kinds, strict=True))

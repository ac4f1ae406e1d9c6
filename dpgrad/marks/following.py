"""What an operation does to a mark. One that is not named here is taken to leave the rows in their order."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpgrad import torch_private
from dpgrad.mechanism.sampling import Microbatch


class Unknown(enum.Enum):
    MOVED = enum.auto()  # The rows may have been reordered.
    MIXED = enum.auto()  # A row may hold values of several.


Order = tuple[int, ...]  # For each row, its place in the microbatch as that was yielded.


class Mark(NamedTuple):
    microbatch: Microbatch
    order: Order | Unknown
    dim: int  # Along which the rows lie.


Source = tuple[Tensor, Mark]

# These move entries along a dimension. The value is that argument's position, if it has one.
_MOVES: dict[str, int | None] = {
    **dict.fromkeys(["index_select", "gather", "flip", "sort", "argsort"], 1),
    **dict.fromkeys(["scatter", "scatter_", "index_copy", "index_copy_"], 1),
    **dict.fromkeys(["take_along_dim", "roll", "topk"], 2),
    **dict.fromkeys(["flipud", "__reversed__", "rot90", "msort", "take", "index_put"], None),
}
_WRITES = {"__setitem__", "index_put_"}
# Only the first argument gives these their values.
_OF_FIRST = {"to", "type_as", "expand_as", "view_as", "reshape_as", "__getitem__", *_MOVES}
_FILLS = {"zero_", "fill_", "normal_", "uniform_", "random_", "exponential_", "bernoulli_"}


def after(name: str, args: Any, kwargs: Any, sources: list[Source], result: Tensor) -> Mark | None:
    """The mark of a tensor that the operation made or wrote to. `sources` are its marked arguments."""
    first, mark = sources[0]
    leads = bool(args) and first is args[0]
    if name in _FILLS or name.startswith("new_") or name.endswith("_like"):
        return None
    if name == "copy_" or (name == "__setitem__" and is_everything(args[1])):
        values = (*args, *kwargs.values())[1 if name == "copy_" else 2]
        return _placed(*sources[-1], result) if sources[-1][0] is values else None
    if leads and name in _OF_FIRST:
        return _placed(first, mark._replace(order=_order_after(name, args, kwargs, first, mark)), result)
    if name in _OF_FIRST and name != "__getitem__":  # A table's rows do follow the index.
        return None
    writes_tensor = leads and name in _WRITES and len(args) > 2 and isinstance(args[2], Tensor)
    if (
        writes_tensor
        and mark.order is not Unknown.MIXED
        and mark.dim in _moved_dims(name, args, kwargs, first.ndim)
    ):
        # Rows may trade places. If they come one by one, without a mark, nothing is known.
        return mark._replace(order=Unknown.MOVED) if sources[-1][0] is args[2] else None
    return _placed(*(sources[0] if len(sources) == 1 else _combined(sources)), result)


def joined(orders: Sequence[Order | Unknown]) -> Order | Unknown:
    """The order of tensors of one microbatch whose rows are used side by side."""
    known = {order for order in orders if isinstance(order, tuple)}
    if len(known) > 1 or Unknown.MIXED in orders:
        return Unknown.MIXED
    # Values that were sorted go with the rows that were put in their order.
    reordered = any(order != tuple(range(len(order))) for order in known)
    return known.pop() if known and (reordered or Unknown.MOVED not in orders) else Unknown.MOVED


def is_everything(index: Any) -> bool:
    return index is ... or (isinstance(index, slice) and index == slice(None))


def _is_mask(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype in (torch.bool, torch.uint8)


def _combined(sources: list[Source]) -> Source:
    """A smaller argument from another microbatch may be a statistic whose size is the rows' by chance."""
    tensor, mark = max(sources, key=lambda source: source[0].numel())
    if any(other.microbatch is not mark.microbatch and t.numel() == tensor.numel() for t, other in sources):
        return tensor, mark._replace(order=Unknown.MIXED)
    own = {other.order for _, other in sources if other.microbatch is mark.microbatch}
    return tensor, mark if len(own) == 1 else mark._replace(order=joined(list(own)))


def _placed(source: Tensor, mark: Mark, result: Tensor) -> Mark | None:
    """The mark with the dimension along which `result` has the rows, if that can be told."""
    rows = mark.microbatch.rows
    if result.layout != torch.strided or result.is_nested:
        return None
    dims = [dim for dim, size in enumerate(result.shape) if size == rows]
    if rows > 1 and result is not source and torch_private.is_view_of(result, source):
        dims = [dim for dim in dims if result.stride(dim) == source.stride(mark.dim)]
    if mark.dim in dims and (mark.dim == 0 or result.ndim == source.ndim):
        return mark
    return mark._replace(dim=dims[0]) if len(dims) == 1 or (dims and rows == 1) else None


def _order_after(name: str, args: Any, kwargs: Any, tensor: Tensor, mark: Mark) -> Order | Unknown:
    order, rows, moved = mark.order, mark.microbatch.rows, _moved_dims(name, args, kwargs, tensor.ndim)
    if not isinstance(order, tuple) or rows == 1 or mark.dim not in moved:
        return order
    given = moved[mark.dim]
    if name in ("flip", "flipud", "__reversed__"):
        return order[::-1]
    if name == "roll" and given is not None:
        return tuple(order[(row - int(given)) % rows] for row in range(rows))
    if given is None:
        return Unknown.MOVED
    if _is_mask(index := torch.as_tensor(given)):  # A list or an array of booleans.
        return order
    if name in ("gather", "take_along_dim") and index.shape[mark.dim] == rows and index.numel():
        lowest, highest = index.movedim(mark.dim, 0).reshape(rows, -1).aminmax(dim=1)
        if not torch.equal(lowest, highest):
            return Unknown.MIXED
        index = lowest
    if index.numel() != rows:
        return Unknown.MOVED
    return tuple(order[place] for place in index.flatten().tolist())


def _moved_dims(name: str, args: Any, kwargs: Any, ndim: int) -> dict[int, Any]:
    """The dimensions along which an operation picks entries, each with its index or shift, if it has one."""
    if name == "__getitem__" or name in _WRITES:
        items = [item for item in (args[1] if isinstance(args[1], tuple) else [args[1]]) if item is not None]
        found, dim = {}, 0
        widths = [item.ndim if _is_mask(item) else 1 for item in items]
        for item, width in zip(items, widths, strict=True):
            if not (item is ... or isinstance(item, slice) or _is_mask(item)):  # Those keep the order.
                found[dim] = item
            dim += ndim - sum(widths) + 1 if item is ... else width
        return found
    if name not in _MOVES:
        return {}
    place = _MOVES[name]
    given = 0 if name in ("flipud", "__reversed__") else kwargs.get("dim", kwargs.get("dims"))
    if given is None and place is not None and len(args) > place:
        given = args[place:] if name == "flip" and isinstance(args[place], int) else args[place]
    if given is None and name in ("sort", "argsort", "topk"):
        given = -1
    if given is None:
        return dict.fromkeys(range(ndim))
    dims = [dim % ndim for dim in ([given] if isinstance(given, int) else given)]
    if name == "roll":
        shifts = kwargs["shifts"] if "shifts" in kwargs else args[1]
        return dict(zip(dims, shifts if isinstance(shifts, Sequence) else [shifts], strict=True))
    if name in ("index_select", "gather", "take_along_dim"):
        index = kwargs.get("index", kwargs.get("indices"))
        return dict.fromkeys(dims, args[1 if name == "take_along_dim" else 2] if index is None else index)
    return dict.fromkeys(dims)

"""Tensors that know which microbatch they hold, and in which order of rows.

The private loader marks what it yields. The mark follows the values through copies, devices and arithmetic,
and is taken off at the model's entrance, so the model pays nothing. A result that no longer has a dimension
as long as the microbatch is a plain tensor, and so is whatever is pickled.
"""

import copy
import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from dpgrad import torch_private, trees
from dpgrad.mechanism.sampling import Microbatch


class Unknown(enum.Enum):
    MOVED = enum.auto()  # The rows may have been reordered.
    MIXED = enum.auto()  # A row may hold values of several.


Order = tuple[int, ...]  # For each row, its place in the microbatch as that was yielded.


class Mark(NamedTuple):
    microbatch: Microbatch
    order: Order | Unknown


# The getters whose results hold the tensor's own values.
_VIEWS = {"T", "mT", "H", "mH", "data", "real"}
# Only the first argument gives these their values.
_OF_FIRST = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
# These move entries along a dimension. The value is that argument's position, if it has one.
_MOVES: dict[str, int | None] = {
    **dict.fromkeys(["index_select", "gather", "flip", "sort", "argsort", "select", "unbind"], 1),
    **dict.fromkeys(["scatter", "scatter_", "index_copy", "index_copy_"], 1),
    **dict.fromkeys(["take_along_dim", "roll", "topk"], 2),
    **dict.fromkeys(["flipud", "fliplr", "rot90", "msort", "take", "__reversed__", "index_put"], None),
}
_WRITES = {"__setitem__", "index_put_"}


class Marked(Tensor):
    mark: Mark

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [] if torch.compiler.is_compiling() else trees.tensors((args, kwargs))
        marked = [tensor for tensor in given if type(tensor) is Marked]
        if not marked:
            with torch_private.without_subclass_dispatch():
                return func(*args, **kwargs)
        # They are plain meanwhile, and not copies, so that a change in place and a gradient still reach them.
        try:
            for tensor in marked:
                tensor.__class__ = Tensor  # type: ignore[assignment]
            result = func(*args, **kwargs)
            changes = _new_marks(func, args, kwargs, result, given, marked)
        finally:
            for tensor in marked:
                tensor.__class__ = Marked
        for target, mark in changes:
            _set(target, mark)
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = self.as_subclass(Tensor)
        return plain.detach().requires_grad_(plain.requires_grad).__reduce_ex__(protocol)

    def __copy__(self) -> Tensor:
        return self.detach().requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return _set(copy.deepcopy(self.as_subclass(Tensor).detach(), memo), self.mark).requires_grad_(
            self.requires_grad
        )


def marked(batch: Any, microbatch: Microbatch) -> Any:
    """The batch, with a mark on each ordinary tensor that has a dimension for the rows."""
    torch_private.admit_to_compiled_code(Marked)
    mark = Mark(microbatch, tuple(range(microbatch.rows)))

    def convert(leaf: Any) -> Any:
        return _set(leaf.as_subclass(Tensor), mark) if _can_hold(leaf, mark) else leaf

    return trees.mapped(convert, batch)


def unmarked(tree: Any) -> Any:
    def convert(leaf: Any) -> Any:
        if isinstance(leaf, PackedSequence) and any(type(part) is Marked for part in leaf):
            return PackedSequence(*map(convert, leaf))
        return leaf.as_subclass(Tensor) if type(leaf) is Marked else leaf

    return trees.mapped(convert, tree)


def marks_in(tree: Any) -> list[Mark]:
    return [leaf.mark for leaf in trees.leaves(tree) if type(leaf) is Marked]


def joined(orders: Sequence[Order | Unknown]) -> Order | Unknown:
    """The order of tensors of one microbatch whose rows are used side by side."""
    known = {order for order in orders if isinstance(order, tuple)}
    if len(known) > 1 or Unknown.MIXED in orders:
        return Unknown.MIXED
    # Values that were sorted go with the rows that were put in their order.
    reordered = any(order != tuple(range(len(order))) for order in known)
    return known.pop() if known and (reordered or Unknown.MOVED not in orders) else Unknown.MOVED


def _can_hold(leaf: Any, mark: Mark) -> bool:
    ordinary = type(leaf) in (Tensor, Marked) and leaf.layout == torch.strided and not leaf.is_nested
    return ordinary and mark.microbatch.rows in leaf.shape


def _set(tensor: Tensor, mark: Mark | None) -> Tensor:
    if mark is None:
        vars(tensor).pop("mark", None)
    else:
        vars(tensor)["mark"] = mark
    tensor.__class__ = Tensor if mark is None else Marked
    return tensor


def _new_marks(
    func: Any, args: Any, kwargs: Any, result: Any, given: list[Tensor], marked: list[Marked]
) -> list[tuple[Tensor, Mark | None]]:
    """The tensors that an operation made or overwrote, each with the mark that it has now."""
    name = getattr(func, "__name__", "")
    if name == "__get__" and getattr(func.__self__, "__name__", "") not in _VIEWS:
        return []
    first = given[0]
    if name == "copy_" or (name == "__setitem__" and len(given) == 2 and _is_everything(args[1])):
        source = next((tensor for tensor in marked if tensor is given[-1]), None)
        if type(first) is not Tensor:
            return []
        return [(first, source.mark if source is not None and _can_hold(first, source.mark) else None)]
    made = [tensor for tensor in trees.tensors(result) if not any(tensor is other for other in given)]
    if marked[0] is first and (result is first or name == "__setitem__"):
        made.append(first)
    if not made or name.startswith("new_") or name.endswith("_like") or torch_private.in_backward():
        return []
    if marked[0] is first and (name in _OF_FIRST or name in _MOVES or name == "__getitem__"):
        mark = Mark(marked[0].mark.microbatch, _order_after(name, args, kwargs, marked[0]))
    elif name in _OF_FIRST:
        return []
    else:
        mark = _combined(marked)
        into_rows = name in _WRITES and marked[0] is first and len(args) > 2 and torch.is_tensor(args[2])
        if into_rows and _order_after(name, args, kwargs, marked[0]) is not marked[0].mark.order:
            # Rows may trade places. If they come one by one, without a mark, nothing is known.
            return [(first, _moved(mark) if marked[-1] is args[2] else None)]
    return [(tensor, mark if _can_hold(tensor, mark) else None) for tensor in made if type(tensor) is Tensor]


def _moved(mark: Mark) -> Mark:
    return mark if mark.order is Unknown.MIXED else Mark(mark.microbatch, Unknown.MOVED)


def _is_everything(index: Any) -> bool:
    return index is ... or (isinstance(index, slice) and index == slice(None))


def _combined(marked: list[Marked]) -> Mark:
    """The largest arguments decide. A smaller one may be a statistic whose size is the rows' by chance."""
    most = max(tensor.numel() for tensor in marked)
    first, *others = (tensor.mark for tensor in marked if tensor.numel() == most)
    if any(other.microbatch is not first.microbatch for other in others):
        return Mark(first.microbatch, Unknown.MIXED)
    return Mark(first.microbatch, joined([mark.order for mark in (first, *others)])) if others else first


def _order_after(name: str, args: Any, kwargs: Any, tensor: Marked) -> Order | Unknown:
    order, rows = tensor.mark.order, tensor.mark.microbatch.rows
    if not isinstance(order, tuple) or rows == 1:
        return order
    dims = [dim for dim, size in enumerate(tensor.shape) if size == rows]
    moved = _moved_dims(name, args, kwargs, tensor.ndim)
    if moved.keys().isdisjoint(dims):
        return order
    index = moved.get(dims[0])
    if len(dims) == 1 and name == "flip":
        return order[::-1]
    if len(dims) == 1 and index is not None:
        index = torch.as_tensor(index)
        if index.numel() == rows and index.dtype not in (torch.bool, torch.uint8):
            return tuple(order[place] for place in index.flatten().tolist())
    return Unknown.MOVED


def _moved_dims(name: str, args: Any, kwargs: Any, ndim: int) -> dict[int, Any]:
    """The dimensions along which an operation picks entries, each with its list of them, if it has one."""
    if name == "__getitem__" or name in _WRITES:
        items = [item for item in (args[1] if isinstance(args[1], tuple) else [args[1]]) if item is not None]
        masks = (getattr(item, "dtype", None) == torch.bool for item in items)
        widths = [item.ndim if is_mask else 1 for item, is_mask in zip(items, masks, strict=True)]
        found, dim = {}, 0
        for item, width in zip(items, widths, strict=True):
            if item is not ... and not isinstance(item, slice):
                found.update(dict.fromkeys(range(dim, dim + width), item))
            dim += ndim - sum(widths) + 1 if item is ... else width
        return found
    if name not in _MOVES:
        return {}
    place = _MOVES[name]
    given = kwargs.get("dim", kwargs.get("dims"))
    if given is None and place is not None and len(args) > place:
        given = args[place:] if name == "flip" and isinstance(args[place], int) else args[place]
    index = kwargs.get("index", args[-1]) if name == "index_select" else None
    dims = range(ndim) if given is None else [given] if isinstance(given, int) else given
    return {dim % ndim: index for dim in dims}

"""The tensor class that carries a mark, and putting marks on a batch and taking them off."""

import copy
from collections import OrderedDict, UserDict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from dpgrad import torch_private, trees
from dpgrad.marks import following
from dpgrad.marks.following import Mark
from dpgrad.mechanism.sampling import Microbatch

# The getters whose results hold the tensor's own values.
_VIEWS = {"T", "mT", "H", "mH", "data", "real"}


class Marked(Tensor):
    mark: Mark

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [] if torch.compiler.is_compiling() else _tensors_in((*args, *kwargs.values()))
        sources = [(tensor, tensor.mark) for tensor in given if type(tensor) is Marked]
        if not sources:
            with torch_private.without_subclass_dispatch():
                return func(*args, **kwargs)
        # They are plain meanwhile, and not copies, so that a change in place and a gradient still reach them.
        try:
            for tensor, _ in sources:
                tensor.__class__ = Tensor  # type: ignore[assignment]
            result = func(*args, **kwargs)
            name = getattr(func, "__name__", "")
            changed = [t for t in _made_by(func, name, args, result, given) if type(t) is Tensor]
            marks = [following.after(name, args, kwargs, sources, tensor) for tensor in changed]  # type: ignore[arg-type]
        finally:
            for tensor, _ in sources:
                tensor.__class__ = Marked
        for target, mark in zip(changed, marks, strict=True):
            _set(target, mark)
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = self.as_subclass(Tensor)
        return plain.detach().requires_grad_(plain.requires_grad).__reduce_ex__(protocol)

    def __copy__(self) -> Tensor:
        return self.detach().requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        plain = copy.deepcopy(self.as_subclass(Tensor).detach(), memo)
        return _set(plain.requires_grad_(self.requires_grad), self.mark)


def marked(batch: Any, microbatch: Microbatch) -> Any:
    """The batch, with a mark on each ordinary tensor that has a dimension for the rows."""
    torch_private.admit_to_compiled_code(Marked)
    order = tuple(range(microbatch.rows))

    def convert(node: Any, *, in_place: bool) -> Any:
        """A tensor may be the data set's own, so an alias is marked, if its container can be rebuilt."""
        if type(node) in (Tensor, Marked):
            dim = _row_dim(node.as_subclass(Tensor), microbatch)
            return (
                node
                if dim is None
                else _set(node if in_place else node.as_subclass(Tensor), Mark(microbatch, order, dim))
            )
        in_place = in_place or not (
            type(node) in (dict, list, tuple, OrderedDict) or isinstance(node, UserDict)
        )
        parts = trees.children(node) or {}
        new = {key: convert(part, in_place=in_place) for key, part in parts.items()}
        return trees.changed(node, {key: part for key, part in new.items() if part is not parts[key]})

    return convert(batch, in_place=False)


def unmarked(tree: Any) -> Any:
    def convert(leaf: Any) -> Any:
        if isinstance(leaf, PackedSequence) and any(type(part) is Marked for part in leaf):
            return PackedSequence(*map(convert, leaf))
        return leaf.as_subclass(Tensor) if type(leaf) is Marked else leaf

    return trees.mapped(convert, tree)


def marks_in(tree: Any) -> list[Mark]:
    return [leaf.mark for leaf in trees.leaves(tree) if type(leaf) is Marked]


def _row_dim(tensor: Tensor, microbatch: Microbatch) -> int | None:
    """The first dimension that is as long as the microbatch, and along which any padding repeats the rows."""
    rows, real = microbatch.rows, max(microbatch.real, 1)
    ordinary = tensor.layout == torch.strided and not tensor.is_nested
    dims = [dim for dim, size in enumerate(tensor.shape) if size == rows] if ordinary else []
    if len(dims) > 1 and real < rows:
        repeats = (
            d
            for d in dims
            if torch.equal(tensor.narrow(d, real, rows - real), tensor.narrow(d, 0, rows - real))
        )
        return next(repeats, dims[0])
    return dims[0] if dims else None


def _set(tensor: Tensor, mark: Mark | None) -> Tensor:
    if mark is None:
        vars(tensor).pop("mark", None)
    else:
        vars(tensor)["mark"] = mark
    tensor.__class__ = Tensor if mark is None else Marked
    return tensor


def _tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """Quicker than `trees.tensors`, because each operation waits for it."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (tuple, list)):
            found += _tensors_in(value)
    return found


def _made_by(func: Any, name: str, args: Any, result: Any, given: list[Tensor]) -> list[Tensor]:
    """The tensors that an operation made, and the one that it overwrote if that has or gets a mark."""
    if name == "tolist" or (name == "__get__" and getattr(func.__self__, "__name__", "") not in _VIEWS):
        return []
    if torch_private.in_backward():
        return []
    if name == "__setitem__" or (args and result is args[0]):
        copies = name == "copy_" or (name == "__setitem__" and following.is_everything(args[1]))
        return [args[0]] if copies or "mark" in vars(args[0]) else []
    return [made for made in _tensors_in([result]) if not any(made is tensor for tensor in given)]

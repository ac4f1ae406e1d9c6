"""The tensor class that carries a mark and a trace, and putting them on a batch and taking them off."""

import copy
import weakref
from collections import OrderedDict, UserDict
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from dpgrad import flow, torch_private, trees
from dpgrad.flow import owners
from dpgrad.flow.calls import VIEWS
from dpgrad.flow.follower import tensors_in
from dpgrad.flow.places import Place
from dpgrad.flow.scope import Escape
from dpgrad.marks import following
from dpgrad.marks.following import Mark
from dpgrad.mechanism.sampling import Microbatch

_scopes: "weakref.WeakKeyDictionary[Microbatch, flow.Scope]" = weakref.WeakKeyDictionary()


class Marked(Tensor):
    """It has a mark, a trace, or both."""

    mark: Mark | None = None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [] if torch.compiler.is_compiling() else tensors_in((*args, *kwargs.values()))
        ours = [tensor for tensor in given if type(tensor) is Marked]
        if not ours:
            with torch_private.without_subclass_dispatch():
                return func(*args, **kwargs)
        sources = [(tensor, tensor.mark) for tensor in ours if tensor.mark is not None]
        # They are plain meanwhile, and not copies, so that a change in place and a gradient still reach them.
        try:
            for tensor in ours:
                tensor.__class__ = Tensor  # type: ignore[assignment]
            result = flow.followed(func, args, kwargs)
            name = getattr(func, "__name__", "")
            changed = [t for t in _made_by(func, name, args, result, given) if type(t) is Tensor]
            marks = [_mark_after(name, args, kwargs, sources, tensor) for tensor in changed]
        finally:
            for tensor in ours:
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
        flow.set_trace(plain, flow.trace_of(self))
        return _set(plain.requires_grad_(self.requires_grad), self.mark)


def scope_of(microbatch: Microbatch) -> flow.Scope:
    return _scopes.setdefault(microbatch, flow.Scope(microbatch.rows))


def marked(batch: Any, microbatch: Microbatch) -> Any:
    """The batch, with a mark on each ordinary tensor that has a dimension for the rows."""
    order, scope = tuple(range(microbatch.rows)), scope_of(microbatch)

    def convert(node: Any, *, in_place: bool) -> Any:
        """A tensor may be the data set's own, so an alias is marked, if its container can be rebuilt."""
        if type(node) in (Tensor, Marked):
            dim = _row_dim(plain := node.as_subclass(Tensor), microbatch)
            if dim is None:
                return node
            trace = flow.Trace(
                scope, _with_padding(owners.along(order, plain.shape, dim), plain, dim, microbatch)
            )
            return traced(node if in_place else plain, trace, Mark(microbatch, order, dim))
        in_place = in_place or not (
            type(node) in (dict, list, tuple, OrderedDict) or isinstance(node, UserDict)
        )
        parts = trees.children(node) or {}
        if not isinstance(node, (list, tuple)) or len(node) != microbatch.rows:
            scope.escapes += [_from_collation(key, part) for key, part in parts.items() if _is_number(part)]
        new = {key: convert(part, in_place=in_place) for key, part in parts.items()}
        return trees.changed(node, {key: part for key, part in new.items() if part is not parts[key]})

    return convert(batch, in_place=False)


def _with_padding(
    codes: owners.Owners, tensor: Tensor, rows_dim: int, microbatch: Microbatch
) -> owners.Owners:
    """A tensor may be as wide as the padded ones by chance, so it must hold their padding too."""
    for padding in microbatch.paddings or ():
        dim, count = padding.dim, padding.count
        if dim != rows_dim and tensor.shape[dim : dim + 1] == (padding.width,) and tensor.is_cpu:
            part = tensor.narrow(rows_dim, padding.row, 1).narrow(dim, 0 if padding.left else -count, count)
            if any((part == value).all() for value in padding.values):
                codes = owners.padded(
                    codes, tensor.shape, rows_dim, padding.row, dim, count, left=padding.left
                )
    return codes


def _is_number(part: Any) -> bool:
    return type(part) in (int, float) or (type(part) is Tensor and part.ndim == 0 and part.is_cpu)


def _from_collation(key: Any, number: Any) -> Escape:
    return Escape(float(number), Place(f"collate_fn, as the batch's entry `{key}`,", "", 0))


def traced(tensor: Tensor, trace: flow.Trace, mark: Mark | None = None) -> Tensor:
    """The tensor itself, followed from now on."""
    torch_private.admit_to_compiled_code(Marked)
    flow.set_trace(tensor, trace)
    return _set(tensor, mark)


def unmarked(tree: Any) -> Any:
    def convert(leaf: Any) -> Any:
        if isinstance(leaf, PackedSequence) and any(type(part) is Marked for part in leaf):
            return PackedSequence(*map(convert, leaf))
        return leaf.as_subclass(Tensor) if type(leaf) is Marked else leaf

    return trees.mapped(convert, tree)


def marks_in(tree: Any) -> list[Mark]:
    return [leaf.mark for leaf in trees.leaves(tree) if type(leaf) is Marked and leaf.mark is not None]


def _mark_after(name: str, args: Any, kwargs: Any, sources: list[Any], tensor: Tensor) -> Mark | None:
    if args and tensor is args[0] and "mark" not in vars(tensor):  # Only a whole copy brings a mark.
        sources = (
            sources if name == "copy_" or (name == "__setitem__" and following.is_everything(args[1])) else []
        )
    return following.after(name, args, kwargs, sources, tensor) if sources else None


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
    tensor.__class__ = Tensor if mark is None and flow.trace_of(tensor) is None else Marked
    return tensor


def _made_by(func: Any, name: str, args: Any, result: Any, given: list[Tensor]) -> list[Tensor]:
    """The tensors that an operation made, and the one that it overwrote."""
    if name == "tolist" or (name == "__get__" and getattr(func.__self__, "__name__", "") not in VIEWS):
        return []
    if torch_private.in_backward() and not torch.is_grad_enabled():
        return []
    if name == "__setitem__" or (args and result is args[0]):
        return [args[0]]
    made = [made for made in tensors_in([result]) if not any(made is tensor for tensor in given)]
    return made or [
        tensor for tensor in given if tensor is result and "mark" not in vars(tensor)
    ]  # As `out`.

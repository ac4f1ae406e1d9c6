"""The tensor class that carries a mark and a trace, and putting them on a tensor and taking them off."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from dpgrad import flow, torch_private, trees
from dpgrad.flow import places
from dpgrad.flow.calls import VIEWS
from dpgrad.flow.follower import tensors_in
from dpgrad.marks import following
from dpgrad.marks.following import Mark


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
        return _followed(func, args, kwargs, given, ours)

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain, trace = _plain(self), flow.trace_of(self)
        if trace is not None and trace.scope.ranks > 1:
            trace.scope.doubt = f"{places.here('pickle')} may have sent the batch's values to another rank"
        return plain.detach().requires_grad_(plain.requires_grad).__reduce_ex__(protocol)

    def __copy__(self) -> Tensor:
        return self.detach().requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        plain = copy.deepcopy(_plain(self).detach(), memo)
        flow.set_trace(plain, flow.trace_of(self))
        return _set(plain.requires_grad_(self.requires_grad), self.mark)


def traced(tensor: Tensor, trace: flow.Trace | None, mark: Mark | None = None) -> Tensor:
    """The tensor itself, followed from now on."""
    torch_private.admit_to_compiled_code(Marked)
    flow.set_trace(tensor, trace)
    return _set(tensor, mark)


def unmarked(tree: Any) -> Any:
    def convert(leaf: Any) -> Any:
        if isinstance(leaf, PackedSequence) and any(type(part) is Marked for part in leaf):
            return PackedSequence(*map(convert, leaf))
        return _plain(leaf) if type(leaf) is Marked else leaf

    return trees.mapped(convert, tree)


def marks_in(tree: Any) -> list[Mark]:
    return [leaf.mark for leaf in trees.leaves(tree) if type(leaf) is Marked and leaf.mark is not None]


@torch.compiler.disable  # Between the graphs of a compiled loop, torch would compile this too.
def _followed(func: Any, args: Any, kwargs: Any, given: list[Tensor], ours: list[Marked]) -> Any:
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


def _plain(tensor: Tensor) -> Tensor:
    """An alias, or a copy of a sparse tensor, which can have none."""
    with torch_private.without_subclass_dispatch():
        return tensor.as_subclass(Tensor) if tensor.layout == torch.strided else tensor.clone()


def _mark_after(name: str, args: Any, kwargs: Any, sources: list[Any], tensor: Tensor) -> Mark | None:
    if args and tensor is args[0] and "mark" not in vars(tensor):  # Only a whole copy brings a mark.
        sources = (
            sources if name == "copy_" or (name == "__setitem__" and following.is_everything(args[1])) else []
        )
    return following.after(name, args, kwargs, sources, tensor) if sources else None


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
    # As `out`, or a collective's buffers.
    return made or [t for t in given if (t is result or flow.trace_of(t)) and "mark" not in vars(t)]

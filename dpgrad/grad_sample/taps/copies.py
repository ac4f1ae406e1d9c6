"""The first fallback: tensors that depend on parameters but not on records.

A bare parameter, or T5's position bias, is one tensor for the whole batch, so autograd would sum its
gradient over the records. A `RecordCopies` looks like that tensor to the model, and carries one copy per
record. An operation on it runs for each record with that record's copy, so the gradients stay apart.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dpgrad import torch_private, trees
from dpgrad.forms import RowsForm
from dpgrad.grad_sample.axes import VALUE_GETTERS, CallAxes, Kind, Role, call_site, name_of, ranks_of
from dpgrad.grad_sample.call import Call
from dpgrad.grad_sample.taps import products
from dpgrad.grad_sample.taps.products import ParameterView

# Functions that are too large to be one operation: each of their steps is.
OPENED = (F.multi_head_attention_forward,)
_IN_PLACE = {f"__{name}__" for name in ("iadd", "isub", "imul", "idiv", "itruediv", "ipow", "setitem")}
# These may copy a tensor, and leave each value in its place.
_CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous"}
_VIEWS = {"T", "mT", "t", "transpose", "swapaxes", "permute", "movedim", "view", "reshape"}
_VIEWS |= {"flatten", "unflatten", "squeeze", "unsqueeze"}
_CONSTANT = {
    "detach",
    "data",
    "zeros_like",
    "ones_like",
    "empty_like",
    "full_like",
    "rand_like",
    "randn_like",
}


def is_constant(name: str) -> bool:
    """Whether the operation's result has no gradient, whatever its arguments."""
    return name in _CONSTANT or name.startswith("new_")


def in_place(name: str) -> bool:
    return name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))


class RecordCopies(Tensor):
    copies: Tensor  # [B, *shape]
    call: Call
    sources: frozenset[int]  # The parameters that it depends on.
    source: ParameterView | None  # Set if it is a parameter, though perhaps transposed, reshaped or cast.

    @staticmethod
    def of(
        call: Call, copies: Tensor, sources: frozenset[int], source: ParameterView | None = None
    ) -> Tensor:
        if not (copies.is_floating_point() or copies.is_complex()):
            return copies[0]
        copied = _Tripwire.apply(copies, call, sources).as_subclass(RecordCopies)
        copied.copies, copied.call, copied.sources, copied.source = copies, call, sources, source
        return copied

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if func in OPENED:
            return torch_private.body_of(func)(*args, **kwargs)
        if name == "register_hook":
            return args[0].copies.register_hook(*args[1:], **kwargs)
        leaves = trees.leaves((args, kwargs))
        copied = [leaf for leaf in leaves if isinstance(leaf, RecordCopies)]
        key = call_site(), ranks_of(leaves)
        layout = copied[0].call.plan.operations.get(key) if copied else None
        if layout is None and copied and copied[0].call.returned and torch.is_grad_enabled():
            with torch_private.without_subclass_dispatch():
                if _computes(func, name) and (found := _outside(func, (args, kwargs), leaves)) is not None:
                    return found[0]
        if layout is not None and layout.untracked and not torch.is_grad_enabled():
            layout = None  # Such as spectral norm's power iteration, which is to run once.
        with torch_private.without_subclass_dispatch():
            if layout is not None and not is_constant(name):
                call, sources = copied[0].call, frozenset().union(*(leaf.sources for leaf in copied))
                for index in sources:
                    call.touched[index].add((None, key))
                if (result := _shortcut(call, layout, func, args, kwargs)) is not None:
                    return result
                if Kind.IRREGULAR not in layout.inputs + layout.outputs:
                    try:
                        return _apply(call, sources, layout, func, (args, kwargs), leaves)
                    except (RuntimeError, IndexError, ValueError):
                        call.fail(sources)
            # If a gradient comes back this way, the tripwire reports it.
            return func(*args, **kwargs)


def _computes(func: Any, name: str) -> bool:
    return not is_constant(name) and (func.__name__ not in ("__get__", "__set__") or name in VALUE_GETTERS)


def _outside(func: Any, arguments: Any, leaves: list[Any]) -> list[Any] | None:
    copied = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, RecordCopies)}
    call = next(iter(copied.values())).call
    sources = frozenset().union(*(leaf.sources for leaf in copied.values()))
    copies = {place: leaf.copies for place, leaf in copied.items()}

    def run(layout: CallAxes, given: list[Any]) -> Any:
        return _apply(call, sources, layout, func, arguments, given)

    return call.outside_model(name_of(func), func, arguments, copies, run)


class _Tripwire(torch.autograd.Function):
    """The tensor that a `RecordCopies` appears to be. A gradient here has been summed over the records."""

    @staticmethod
    def forward(ctx: Any, copies: Tensor, call: Call, sources: frozenset[int]) -> Tensor:
        ctx.call, ctx.sources = call, sources
        ctx.set_materialize_grads(False)
        return copies[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, None, None]:
        if gradient is not None:
            ctx.call.fail(ctx.sources)
        return None, None, None


def _apply(
    call: Call, sources: frozenset[int], layout: CallAxes, func: Any, arguments: Any, leaves: list[Any]
) -> Any:
    varying: dict[int, Tensor] = {}
    single = list(leaves)
    for position, (leaf, role) in enumerate(zip(leaves, layout.inputs, strict=True)):
        if isinstance(leaf, RecordCopies):
            varying[position] = leaf.copies
        elif isinstance(role, int):
            varying[position] = layout.stacked(leaf, role, call.rows)
        elif role is Kind.COUNT:
            single[position] = leaf // call.rows
    mutates = in_place(name_of(func))
    if mutates and 0 not in varying:
        raise ValueError("A tensor without records is overwritten with values that differ between them.")
    if (
        mutates
        and call.plan.shares_casts
        and isinstance(leaves[0], RecordCopies)
        and not varying[0].stride(0)
    ):
        call.wrote_to_shared = True
        raise ValueError("Values that all records share are overwritten.")
    last: list[Any] = []  # What the last call returned, for its structure.

    def for_one_record(*values: Tensor) -> list[Tensor]:
        given = dict(zip(varying, values, strict=True))
        args, kwargs = trees.rebuilt(arguments, (given.get(place, leaf) for place, leaf in enumerate(single)))
        last[:] = [func(*args, **kwargs)]
        return [values[0]] if mutates else trees.tensors(last[0])

    results = _for_each_record(
        for_one_record, list(varying.values()), name_of(func), own_draws=layout.has_records
    )
    if mutates:
        if isinstance(leaves[0], RecordCopies):
            leaves[0].sources, leaves[0].source = sources, None
        return None if last[0] is None else leaves[0]
    remaining = iter(results)
    outputs = []
    for leaf, role in zip(trees.leaves(last[0]), layout.outputs, strict=True):
        if isinstance(leaf, Tensor):
            leaf = combined(call, sources, layout, next(remaining), role)
        outputs.append(leaf)
    return trees.rebuilt(last[0], outputs)


def _for_each_record(
    function: Callable[..., list[Tensor]], stacks: list[Tensor], name: str, *, own_draws: bool
) -> Sequence[Tensor]:
    # Under vmap, attention cannot see which inputs need a gradient, and picks its kernel wrongly.
    if name != "scaled_dot_product_attention":
        try:
            with torch_private.quiet_vmap():
                return torch.vmap(function, randomness="different" if own_draws else "same")(*stacks)
        except RuntimeError:  # The operation has no batched version.
            if in_place(name):
                raise
    results = [function(*values) for values in zip(*(stack.unbind() for stack in stacks), strict=True)]
    return [torch.stack(parts) for parts in zip(*results, strict=True)]


def combined(call: Call, sources: frozenset[int], layout: CallAxes, stacked: Tensor, role: Any) -> Tensor:
    """The batch's result, from each record's own."""
    if isinstance(role, int):
        return layout.joined(stacked, role).contiguous()
    if layout.has_records and role in (Kind.MEAN, Kind.SUM):
        return stacked.mean(0) if role is Kind.MEAN else stacked.sum(0)
    return RecordCopies.of(call, stacked, sources)


def _shortcut(call: Call, layout: CallAxes, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The operation's result, if there is a cheaper way to it than running it for each record."""
    if func in _SHORTCUTS:
        return _SHORTCUTS[func](call, layout, args, kwargs)
    if func in products.FUNCTIONS:
        if (equation := products.equation_of(func, args, kwargs)) is None:
            return None
        return _product(call, layout, equation, args, lambda *given: func(*given, **kwargs))
    if name_of(func) in _CASTS | _VIEWS:
        return _still_the_parameter(call, layout, func, args, kwargs)
    return None


def _still_the_parameter(
    call: Call, layout: CallAxes, func: Any, args: Any, kwargs: dict[str, Any]
) -> Tensor | None:
    whole = args[0] if args else None
    if not isinstance(whole, RecordCopies) or whole.source is None or not torch.is_grad_enabled():
        return None
    values, (index, order) = whole.detach(), whole.source
    result = func(values, *args[1:], **kwargs)
    if result is values:
        return whole
    if not isinstance(result, Tensor) or not result.is_floating_point() or result.device != values.device:
        return None
    if name_of(func) in _CASTS:
        if not call.plan.shares_casts:
            return None
        return RecordCopies.of(call, call.copies(index, result, order), whole.sources, whole.source)
    is_view = torch_private.is_view_of(result, values) and result.dtype == values.dtype
    if not (is_view and values.permute(order).is_contiguous()) or set(layout.inputs) != {Kind.FIXED}:
        return None
    view = _apply(call, whole.sources, layout, func, (args, kwargs), trees.leaves((args, kwargs)))
    # The entries keep their places in memory, so the strides tell their order.
    order = tuple(sorted(range(result.ndim), key=result.stride, reverse=True))
    return RecordCopies.of(call, view.copies, whole.sources, ParameterView(index, order))


def _product(
    call: Call, layout: CallAxes, equation: str, args: Any, compute: Callable[..., Tensor]
) -> Tensor | None:
    """`compute(*args)`, which multiplies the tensors in `args` as the equation says."""
    leaves, roles = trees.leaves(args), list[Role | ParameterView]()
    for place, (leaf, role) in enumerate(zip(leaves, layout.inputs, strict=False)):
        if isinstance(leaf, RecordCopies):
            if leaf.source is None:
                return None
            leaves[place] = leaf.detach()
            roles.append(leaf.source)
        elif isinstance(leaf, Tensor):
            roles.append(role)
    plain = trees.rebuilt(args, leaves)
    return products.tapped_product(
        call, layout, equation, trees.tensors(plain), roles, lambda: compute(*plain)
    )


def _linear(call: Call, layout: CallAxes, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """`F.linear(x, parameter)`, as in a router or a tied output head."""
    if len(args) < 2 or not isinstance(args[1], RecordCopies) or args[1].ndim != 2:
        return None
    bias, dim = args[2] if len(args) > 2 else kwargs.get("bias"), layout.outputs[0]
    if not isinstance(dim, int) or (bias is not None and bias.ndim != 1):
        return None
    constant = None if isinstance(bias, RecordCopies) else bias
    output = _product(call, layout, "...d,pd->...p", args[:2], lambda x, w: F.linear(x, w, constant))
    if output is None:
        return None
    if isinstance(bias, RecordCopies):
        biases = bias.copies.to(output.dtype).view(call.rows, *[1] * (output.ndim - 1), -1)
        output = layout.joined(layout.stacked(output, dim, call.rows) + biases, dim).contiguous()
    return output


def _embedding(call: Call, layout: CallAxes, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """`F.embedding(ids, parameter)`, as in a subclass of Embedding that shifts its ids."""
    (ids, weight, *options), dim = args, layout.inputs[0]
    index, order = getattr(weight, "source", None) or (None, ())
    padding, max_norm = kwargs.get("padding_idx"), kwargs.get("max_norm")
    if index is None or options or max_norm is not None or kwargs.get("scale_grad_by_freq"):
        return None
    if order != (0, 1) or weight.shape != call.structure.topology.places[index].shape:
        return None
    if not isinstance(dim, int) or dim != layout.outputs[0] or ids.shape[dim] % call.rows:
        return None
    count = len(weight)

    def receive(call: Call, saved: list[Tensor], backprop: Tensor) -> None:
        if padding is not None:
            backprop = backprop.masked_fill((saved[0] == padding % count)[..., None], 0)
        ids, values = (layout.stacked(tensor, dim, call.rows) for tensor in (saved[0], backprop))
        call.add(index, RowsForm(ids, values, count))

    return call.tapped(lambda: F.embedding(ids, weight.detach()), [ids], receive)


def _attention(call: Call, layout: CallAxes, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """A bias of shape `[1, heads, T, S]` becomes one of `[B, heads, T, S]`, and the fused kernel stays."""
    copied = [leaf for leaf in trees.leaves((args, kwargs)) if isinstance(leaf, RecordCopies)]
    if layout.flat or layout.inputs[:3] != (0, 0, 0) or not args:
        return None
    if any(leaf.ndim != args[0].ndim or len(leaf) != 1 for leaf in copied):
        return None
    args, kwargs = expanded((args, kwargs))
    return F.scaled_dot_product_attention(*args, **kwargs)


_SHORTCUTS = {F.linear: _linear, F.embedding: _embedding, F.scaled_dot_product_attention: _attention}


def expanded(tree: Any) -> Any:
    """Each `RecordCopies` scalar as the mean of its copies, and each `[1, ...]` one as `[B, ...]`."""

    def expand(leaf: Any) -> Any:
        if not isinstance(leaf, RecordCopies):
            return leaf
        if leaf.copies.ndim == 1:
            return leaf.copies.mean()
        return leaf.copies[:, 0] if leaf.copies.shape[1] == 1 else leaf

    return trees.mapped(expand, tree)


def scalars_expanded(tree: Any) -> Any:
    return trees.mapped(
        lambda x: expanded(x) if isinstance(x, RecordCopies) and x.copies.ndim == 1 else x, tree
    )


def carrier(tensor: Tensor) -> Tensor:
    """The tensor through which this one's gradient goes."""
    return tensor.copies if isinstance(tensor, RecordCopies) else tensor

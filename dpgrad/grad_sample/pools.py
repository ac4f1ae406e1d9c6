"""Each record's share of a scalar loss. R records.

A pool is a sum or a mean over the records. Its autograd node is marked with each record's part of it. A sound
loss is linear in its outermost pools, so a record's share is the sum of its parts, each times the gradient
that reaches the pool. A constant that is added later is marked too, and every record has the whole of it. If
anything else is added that has no gradient, the shares are unknown.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from dpgrad import torch_private
from dpgrad.forms import wide
from dpgrad.grad_sample.axes import call_site, name_of
from dpgrad.kernels import uploaded

_PARTS, _OFFSET, _INNER = "dpgrad parts", "dpgrad offset", "dpgrad pools"
_OF_ONE = "dpgrad of one record"
_MOST_PARTS = 1 << 24
# Their means divide by something else than the number of terms.
_UNEVEN = ("cross_entropy", "nll_loss", "ctc_loss")
# The signs with which these calls take their two operands.
SIGNS = {
    spelling.format(name): signs
    for name, signs in {
        "add": (1, 1),
        "radd": (1, 1),
        "iadd": (1, 1),
        "sub": (1, -1),
        "isub": (1, -1),
    }.items()
    for spelling in ("{}", "{}_", "__{}__")
} | {"rsub": (-1, 1), "__rsub__": (-1, 1)}


class Summands(NamedTuple):
    """A call's result is `factor` times the sum of `values` along `dims`."""

    values: Tensor
    dims: Sequence[int]
    factor: float


def may_pool(name: str, kwargs: dict[str, Any]) -> bool:
    return name in ("sum", "mean") or kwargs.get("reduction") in ("sum", "mean", "batchmean")


def summands_of(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Summands | None:
    """For a sum, a mean, or one of torch's losses."""
    name = name_of(func)
    if not (may_pool(name, kwargs) and type(result) is Tensor and result.numel()):
        return None
    kind, dims = kwargs.get("reduction", name), None
    if name == kind:
        values, dims = (*args, kwargs.get("input"))[0], (*args[1:], kwargs.get("dim", kwargs.get("axis")))[0]
    elif kind == "mean" and (name in _UNEVEN or (kwargs.get("weight") is not None and "binary" not in name)):
        return None
    elif kwargs.get("size_average") is None and kwargs.get("reduce") is None:
        with torch.no_grad():
            values = func(*args, **kwargs | {"reduction": "none"})
    else:
        return None
    if (
        type(values) is not Tensor
        or values.is_nested
        or values.layout != torch.strided
        or values.is_complex()
    ):
        return None
    given = [dims] if isinstance(dims, int) else dims or range(values.ndim)
    dims = [dim % values.ndim for dim in given] if values.ndim else []
    counts = {"sum": 1, "mean": values.numel() // result.numel(), "batchmean": (*values.shape, 1)[0]}
    return Summands(values, dims, 1 / max(counts[kind], 1))


def mark(
    result: Tensor, summands: Summands, records: NDArray[np.int32], count: int, *, of_one: bool = False
) -> None:
    """`records` broadcasts to the summands, and is below 0 for those of none of the `count` records.

    A sum `of_one` record is a pool only if the loss turns out to be linear in it.
    """
    (values, dims, factor), node = summands, result.grad_fn
    if node is None or count * result.numel() > _MOST_PARTS:
        return
    with torch_private.without_torch_function(), torch_private.without_dispatch_modes(), torch.no_grad():
        values = values.to(wide(values.dtype))
        if alike := [dim for dim in dims if records.shape[dim] == 1]:
            values = values.sum(alike, keepdim=True)
        kept = [1 if dim in dims else size for dim, size in enumerate(values.shape)]
        places = (np.maximum(records, -1) + 1).astype(np.int64) * result.numel()
        places = np.broadcast_to(places + np.arange(result.numel()).reshape(kept), values.shape)
        index = uploaded(places.reshape(-1), torch.int64, values.device)
        parts = values.new_zeros((count + 1) * result.numel()).index_add_(
            0, index, values.flatten(), alpha=factor
        )
        node.metadata[_PARTS] = parts.view(count + 1, -1)[1:]  # type: ignore[index]
        node.metadata[_OF_ONE] = of_one  # type: ignore[index]


def offset_of(name: str, args: Any, kwargs: dict[str, Any]) -> tuple[int, Any] | None:
    """Before a call that adds something without a gradient to a scalar with one: its sign, and itself."""
    if len(args) != 2 or kwargs or any(isinstance(each, Tensor) and each.numel() != 1 for each in args):
        return None
    fixed = [
        place for place, each in enumerate(args) if not (isinstance(each, Tensor) and each.requires_grad)
    ]
    return (SIGNS[name][fixed[0]], args[fixed[0]]) if len(fixed) == 1 else None


def mark_offset(result: Any, offset: Tensor | float) -> None:
    if isinstance(result, Tensor) and result.grad_fn is not None:
        result.grad_fn.metadata[_OFFSET] = offset  # type: ignore[index]


def outermost(loss: Tensor) -> list[Node] | None:
    """The first pools behind the loss, and the offsets. None if the loss is not made of those alone."""
    found, seen, waiting = list[Node](), set[Any](), [(loss.grad_fn, loss.output_nr, True)]
    while waiting:
        node, output, linear = edge = waiting.pop()
        if node is None or edge in seen:
            continue
        seen.add(edge)
        notes: Any = node.metadata
        if _PARTS in notes and (linear or not notes[_OF_ONE]):
            found.append(node)
        elif _INNER in notes:
            found += notes[_INNER]
        elif torch_private.is_ddp_sink(node):
            waiting.append((*node.next_functions[output], linear))
        elif _OFFSET in notes or _only_scales(node):
            found += [node] * (_OFFSET in notes)
            waiting += [(*after, linear and _is_linear(node)) for after in node.next_functions]
        else:
            return None
    return list(dict.fromkeys(found))


def _only_scales(node: Node) -> bool:
    """Whether it leads on, and adds nothing that has no gradient."""
    name, leads = node.name(), [following is not None for following, _ in node.next_functions]
    if name.startswith(("Add", "Sub", "Rsub")):
        return len(leads) == 2 and all(leads)
    return any(leads) and (all(leads) or name.startswith(("Mul", "Div", "Dot")))


def _is_linear(node: Node) -> bool:
    name, leads = node.name(), [following is not None for following, _ in node.next_functions]
    if name.startswith(("Mul", "Div")):
        return sum(leads) == 1 and (leads[0] or name.startswith("Mul"))
    return name.startswith(("AddBackward", "Sub", "Rsub", "Neg", "ToCopy"))


def lead_to(output: Tensor, pools: list[Node] | None) -> None:
    """The model's `output` comes from these pools, though its graph may not show that."""
    if pools and output.grad_fn is not None and output.grad_fn not in pools:
        output.grad_fn.metadata[_INNER] = pools  # type: ignore[index]


def shares_of(loss: Tensor, rows: int) -> Callable[[], Tensor] | None:
    """After backward, the result gives each record's loss `[R]`, times the gradient from which that began.

    The loss is the sum of those over `rows`.
    """
    if not (nodes := outermost(loss)):
        return None
    gradients: dict[int, Tensor | None] = {}  # A second pass brings the same again.
    notes: list[Any] = [node.metadata for node in nodes]
    marks = [note[_PARTS] * rows if _PARTS in note else note[_OFFSET] for note in notes]
    first = next(own for own, note in zip(marks, notes, strict=True) if _PARTS in note)
    for place, node in enumerate(nodes):
        node.register_prehook(lambda found, place=place: gradients.update({place: found[0]}))  # type: ignore[misc]

    def shares() -> Tensor:
        reached = ((marks[place], g) for place, g in gradients.items() if g is not None)
        terms = ((own * g.flatten()).sum(-1).to(first.device) for own, g in reached)
        return sum(terms, first.new_zeros(len(first)))

    return shares


def adds_zero(name: str, args: Any) -> bool:
    """As Python's `sum` does. Inside a model, nothing shows that another number is a constant."""
    return name in SIGNS and any(type(each) in (int, float) and each == 0 for each in args)


class InModel(TorchFunctionMode):
    """Marks the pools in a model's own code. `dims` has the records' dimension for each `call_site`.

    `order()` gives each row's record, or None while a module runs on one record alone.
    """

    def __init__(self, dims: dict[Any, int | None], order: Callable[[], Sequence[int] | None]) -> None:
        super().__init__()
        self._dims, self._order = dims, order

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if torch.compiler.is_compiling():
            return result
        if may_pool(name := name_of(func), kwargs):
            dim, order = self._dims.get(call_site()), self._order()
            if dim is not None and order:
                mark_rows(result, summands_of(func, args, kwargs, result), order, dim)
        elif adds_zero(name, args):
            mark_offset(result, 0.0)
        return result


def mark_rows(result: Tensor, summands: Summands | None, order: Sequence[int], dim: int = 0) -> None:
    """For summands that have the rows along `dim`. `order` gives each row's record."""
    if summands is not None and (size := (*summands.values.shape[dim:], 1)[0]) % len(order) == 0:
        shape = [-1 if place == dim else 1 for place in range(summands.values.ndim)]
        records = np.repeat(np.asarray(order, np.int32), size // len(order))
        mark(result, summands, records.reshape(shape), max(order) + 1)

"""A product of parameters and records' tensors, read as an einsum, so that its gradients stay factored."""

import functools
import string
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import opt_einsum
import torch
from torch import Tensor

from dpgrad.forms.contraction import contracted
from dpgrad.grad_sample.axes import CallAxes, Kind, Role
from dpgrad.grad_sample.call import Call

_MATMULS = {getattr(owner, name) for owner in (torch, Tensor) for name in ("matmul", "mm", "bmm", "mv")}
FUNCTIONS = {
    *_MATMULS,
    Tensor.__matmul__,
    Tensor.__rmatmul__,
    torch.linalg.matmul,
    torch.einsum,
    torch.tensordot,
}
# The records' label, which is none that an equation or its ellipsis is given.
_RECORD = "\N{BULLET}"


class ParameterView(NamedTuple):
    """A tensor is this parameter once its dimensions are put in this `order`, and it is reshaped."""

    parameter: int
    order: tuple[int, ...]


def equation_of(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> str | None:
    """For the call's tensors, in the order of its arguments."""
    if func is torch.einsum:
        return args[0] if isinstance(args[0], str) else None
    if len(args) != 2 or kwargs.get("out") is not None or not all(isinstance(a, Tensor) for a in args):
        return None
    if func is torch.tensordot:
        return _tensordot(args[0].ndim, args[1].ndim, kwargs.get("dims", 2))
    turn = -1 if func is Tensor.__rmatmul__ else 1
    rows, columns = ("m" * (args[::turn][0].ndim > 1), "n" * (args[::turn][1].ndim > 1))
    terms = [f"...{rows}k", f"...k{columns}"]
    return f"{','.join(terms[::turn])}->...{rows}{columns}"


def _tensordot(first_rank: int, second_rank: int, dims: Any) -> str | None:
    if isinstance(dims, int):
        dims = range(-dims, 0), range(dims)
    if isinstance(dims, Tensor) or not all(isinstance(own, Sequence) for own in dims):
        return None
    first, second = string.ascii_lowercase[:first_rank], list(string.ascii_uppercase[:second_rank])
    for one, other in zip(*dims, strict=True):
        second[other] = first[one]
    kept = (label for label in (*first, *second) if (label in first) != (label in second))
    return f"{first},{''.join(second)}->{''.join(kept)}"


def tapped_product(
    call: Call,
    layout: CallAxes,
    equation: str,
    operands: list[Tensor],
    roles: Sequence[Role | ParameterView],
    compute: Callable[[], Tensor],
) -> Tensor | None:
    """The result of `compute`, whose backward gives each parameter's form. None if that cannot be done.

    Each of the `operands` is a detached parameter, or has the role that the `layout` gives it.
    """
    shapes, roles = tuple(tuple(operand.shape) for operand in operands), (*roles, layout.outputs[0])
    labelled = _labelled(equation, shapes, roles, call.rows)
    if labelled is None:
        return None
    terms, results = labelled
    # A parameter is needed only for another's gradient.
    saved = [place for place in range(len(operands)) if results.keys() != {place}]

    def receive(call: Call, tensors: list[Tensor], backprop: Tensor) -> None:
        given = {}
        for place, tensor in zip((*saved, len(operands)), (*tensors, backprop), strict=True):
            tensor, role = tensor.to(backprop.dtype), roles[place]
            if isinstance(role, int):
                tensor = layout.stacked(tensor, role, call.rows)
            given[place] = tensor.squeeze()
        for place, (index, result) in results.items():
            others = [other for other in given if other != place]
            shape = call.structure.topology.places[index].shape
            call.add(index, contracted([terms[o] for o in others], [given[o] for o in others], result, shape))

    return call.tapped(compute, [operands[place] for place in saved], receive)


@functools.lru_cache(1024)
def _labelled(
    equation: str, shapes: tuple[tuple[int, ...], ...], roles: tuple[Role | ParameterView, ...], rows: int
) -> tuple[list[str], dict[int, tuple[int, str]]] | None:
    """The labels of each operand and of the backprop, and each parameter with the labels of its gradients.

    The records get a dimension of their own, in front. Dimensions of size 1 are left out, as they broadcast.
    """
    try:
        inputs, output, _ = opt_einsum.parser.parse_einsum_input((equation, *shapes), shapes=True)
    except ValueError:  # Torch will say what is wrong with it.
        return None
    labels, sizes = [*inputs.split(","), output], dict[str, int]()
    for term, shape in zip(labels, shapes, strict=False):
        sizes |= {label: max(size, sizes.get(label, 0)) for label, size in zip(term, shape, strict=False)}
    shapes = (*shapes, tuple(sizes[label] for label in output))
    if not isinstance(dim := roles[-1], int) or dim >= len(output) or sizes[output[dim]] % rows:
        return None
    terms, of_records = [], output[dim]
    for term, shape, role in zip(labels, shapes, roles, strict=True):
        if len(set(term)) != len(shape) or 0 in shape or (isinstance(role, Kind) and role is not Kind.FIXED):
            return None
        own = dict(zip(term, shape, strict=True))
        has_records = own.get(of_records, 1) > 1
        if role != term.index(of_records) if has_records else isinstance(role, int):
            return None
        if has_records:
            own[of_records] //= rows
        terms.append(_RECORD * has_records + "".join(label for label in term if own[label] > 1))
    results = {}
    for place, role in enumerate(roles):
        if isinstance(role, ParameterView):
            if not set(terms[place]) <= set("".join(terms[:place] + terms[place + 1 :])):
                return None
            ordered = (labels[place][dim] for dim in role.order if shapes[place][dim] > 1)
            results[place] = role.parameter, _RECORD + "".join(ordered)
    return terms, results

"""One operation on bare weights, outside any forward pass, for which each entry's record is known.

A weight is a parameter, or a tensor that plain autograd has made from parameters alone. A product with a
matrix stays factored. Any other operation runs once for each record, with that record's own view of them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dpgrad import torch_private
from dpgrad.grad_sample.call import Call
from dpgrad.grad_sample.scattered import Rows
from dpgrad.kernels import uploaded

# For each weight, by its id: the parameters that it is made from.
Sources = dict[int, list[int]]
_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm)


class Product(NamedTuple):
    """`F.linear(inputs, weight, bias)`, with the indices of those two that train."""

    inputs: Tensor
    weight: int | None
    bias: int | None
    transposed: bool  # The parameter is `[inputs, outputs]`.

    @staticmethod
    def of(func: Any, arguments: Any, sources: Sources) -> "Product | None":
        args, kwargs = arguments
        if func not in (F.linear, *_MATMULS) or len(args) < 2 or kwargs.keys() - {"bias"}:
            return None
        inputs, weight, bias = args[0], args[1], args[2] if args[2:] else kwargs.get("bias")
        if id(inputs) in sources or weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
            return None
        base = torch_private.base_of(weight)
        turned = isinstance(base, nn.Parameter) and base.ndim == 2 and weight.is_set_to(base.detach().t())
        turned = turned and not torch_private.gradient_hooks(weight)
        whole = [bias] if turned else [weight, bias]
        if any(id(tensor) in sources and not isinstance(tensor, nn.Parameter) for tensor in whole):
            return None
        indices = [sources[id(tensor)][0] if id(tensor) in sources else None for tensor in (weight, bias)]
        return Product(inputs, indices[0], indices[1], turned == (func is F.linear))

    def tapped(self, call: Call, output: Tensor, rows_N: Rows) -> Tensor:
        """`output` is the product with detached weights, and has these rows once it is a matrix."""
        weight, bias, transposed = self[1:]

        def receive(call: Call, saved: list[Tensor], backprop: Tensor) -> None:
            scattered, backprop_NP = call.batch.scattered, backprop.reshape(len(rows_N), -1)
            if weight is not None:
                factors = [backprop_NP, saved[0].reshape(len(rows_N), -1).to(backprop.dtype, copy=True)]
                scattered.add_outer(weight, rows_N, *(factors[::-1] if transposed else factors))
            if bias is not None:
                scattered.add_dense(bias, rows_N, backprop_NP)

        return call.tapped(lambda: output, [self.inputs], receive)


def views_of(call: Call, weight: Tensor, indices: list[int], rows: Rows) -> Sequence[Tensor]:
    """One for each of these rows, which gets the gradient that reaches it."""
    parameters = [call.structure.topology.parameters[index] for index in indices]

    def receive(call: Call, _: list[Tensor], gradients: Tensor) -> None:
        if isinstance(weight, nn.Parameter):
            call.batch.scattered.add_dense(indices[0], rows, gradients)
            return
        for place, gradient in enumerate(gradients):
            found = torch.autograd.grad(weight, parameters, gradient, retain_graph=True, allow_unused=True)
            for index, own in zip(indices, found, strict=True):
                if own is not None:
                    call.batch.scattered.add_dense(index, rows[place : place + 1], own.to_dense()[None])

    return call.tapped(lambda: weight.detach().expand(len(rows), *weight.shape), [], receive).unbind()


def by_record(
    run: Callable[[dict[int, Tensor]], Tensor],
    views: dict[int, Sequence[Tensor]],
    sliced: dict[int, tuple[Tensor, int, Rows]],
    dim: int,
    rows_N: Rows,
) -> Tensor:
    """The whole result, which has these rows along `dim`. `run` takes substitutes for operands, by their ids.

    Each weight has `views`, in the order of the rows' numbers. The `sliced` operands have rows along a
    dimension too.
    """
    results = []
    for place, row in enumerate(np.unique(rows_N)):
        own = {key: each[place] for key, each in views.items()}
        for key, (tensor, along, rows) in sliced.items():
            index = uploaded(np.flatnonzero(rows == row), torch.int64, tensor.device)
            own[key] = own.get(key, tensor).index_select(along, index)
        results.append(run(own))
    back_N = np.argsort(np.argsort(rows_N, kind="stable"))
    joined = torch.cat(results, dim)
    if joined.shape[dim] != len(rows_N):
        raise ValueError("An operand that has the rows was given whole.")
    return joined.index_select(dim, uploaded(back_N, torch.int64, joined.device))

"""Experts that run as two grouped products, as transformers' do by default, are tapped at those products.

That spares their rule computing the first one again. S pairs of a token and an expert.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dpgrad import torch_private
from dpgrad.grad_sample.axes import name_of
from dpgrad.grad_sample.call import Call
from dpgrad.grad_sample.plan import Site
from dpgrad.layers.experts import projection_forms


class GroupedProducts(TorchFunctionMode):
    """Watches one call of a layer on `tokens`. Its taps act only if it ends `complete`."""

    def __init__(self, call: Call, site: Site, tokens: Tensor, *, time_first: bool) -> None:
        super().__init__()
        self._call, self._site, self._tokens, self._time_first = call, site, tokens, time_first
        self._layer = site.covered[0][0]
        self._picked: tuple[Tensor, int, Tensor] | None = (
            None  # Rows of the tokens, their version and numbers.
        )
        self._ends: Tensor | None = None  # Of each expert's rows, in the first product.
        self._seen: list[str | None] = []  # Each product's weight, if its rows are known.

    @property
    def complete(self) -> bool:
        return _are_both(self._seen)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if "grouped_mm" in name:
            return self._product(func, args, kwargs)
        result = func(*args, **kwargs)
        if name == "__getitem__" and args[0] is self._tokens and not self._seen:
            if isinstance(numbers := args[1], Tensor) and numbers.ndim == 1 and numbers.dtype == torch.long:
                self._picked = result, torch_private.version(result), numbers
        elif name == "to" and self._is_picked(args[0]) and self._picked is not None:
            self._picked = result, torch_private.version(result), self._picked[2]
        return result

    def _is_picked(self, rows: Any) -> bool:
        return (
            self._picked is not None
            and rows is self._picked[0]
            and torch_private.version(rows) == self._picked[1]
        )

    def _product(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        ends, stacks = kwargs.get("offs"), torch_private.own_parameters(self._layer).items()
        plain = len(args) == 2 and ends is not None and kwargs.get("bias") is None
        follows = plain and (ends is self._ends if self._seen else self._is_picked(args[0]))
        name, stack = next(((n, s) for n, s in stacks if follows and _is_whole(args[1], s)), (None, None))
        self._seen.append(name)
        if name is None or stack is None or ends is None or self._picked is None:
            return func(*args, **kwargs)
        self._ends, transposed = ends, args[1].stride() == stack.stride()
        # What backward keeps must not hold this call's tensors, which a checkpoint is to drop.
        seen, layer, covered, time_first = self._seen, self._layer, self._site.covered, self._time_first
        each = len(self._tokens) // self._call.rows

        def receive(call: Call, saved: list[Tensor], backprops: Tensor) -> None:
            if _are_both(seen):
                inputs, tokens_S, ends_E = saved
                owners_S = tokens_S % call.rows if time_first else tokens_S // each
                forms = projection_forms(
                    layer, name, transposed, inputs, backprops, ends_E, owners_S, call.rows
                )
                for _, own, index in covered:
                    if own in forms:
                        call.add(index, forms[own])

        return self._call.tapped(lambda: func(*args, **kwargs), [args[0], self._picked[2], ends], receive)


def _are_both(seen: list[str | None]) -> bool:
    return len(set(seen) - {None}) == len(seen) == 2


def _is_whole(matrices: Tensor, stack: Tensor | None) -> bool:
    """Whether they are the stack, or its transposes."""
    if stack is None or stack.ndim != 3 or not torch_private.is_view_of(matrices, stack):
        return False
    places = [(t.storage_offset(), t.shape, t.stride()) for t in (matrices, stack, stack.mT)]
    return places[0] in places[1:]

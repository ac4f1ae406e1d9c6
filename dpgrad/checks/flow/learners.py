"""Weights outside the private model that get the records' gradients, which nothing clips or noises."""

import math
from collections.abc import Iterable

from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge
from torch.utils.weak import WeakIdKeyDictionary

from dpgrad import torch_private
from dpgrad.checks.flow import owners as own
from dpgrad.checks.flow.follower import history, inputs_of, is_output
from dpgrad.checks.flow.places import Place
from dpgrad.checks.flow.scope import Scope
from dpgrad.checks.flow.trace import Cause, Trace, set_trace, trace_of

# Each with its backward pass. Global, because any optimizer of the process may get one.
_gradients = WeakIdKeyDictionary()


def leaves_behind(loss: Tensor) -> list[Tensor]:
    """The tensors outside the model to which backward will give a gradient."""
    found, seen = [], set[Node]()
    waiting: list[Node | None] = [get_gradient_edge(loss).node] if loss.requires_grad else []
    for start in waiting:
        ends = [start] if start is not None and is_output(start) else []
        for node in history(start, lambda node: is_output(node) or node in seen):
            seen.add(node)
            found += [node.variable] if hasattr(node, "variable") else []
            ends += [after for after, _ in node.next_functions if after is not None and is_output(after)]
        waiting += [before for end in set(ends) - seen for before in inputs_of(end)]
        seen.update(ends)
    return found


def note(leaves: list[Tensor], scope: Scope, start: Place) -> None:
    """Backward has run on a loss of the records. Whatever is made of these gradients is not sound.

    Where nothing will watch what the loop makes of them, they become NaN.
    """
    for leaf in leaves:
        if isinstance(leaf, nn.Parameter) and (gradient := leaf.grad) is not None and not trace_of(leaf):
            cause = Cause(start, kind="weights")
            if scope.owned:
                gradient.mul_(math.nan)
            set_trace(gradient, Trace(scope, own.everywhere(own.COUPLED, leaf.ndim), cause=cause))
            _gradients[gradient] = start


def among(parameters: Iterable[Tensor]) -> Place | None:
    """The backward pass that left the records' gradient in one of these, unless that was zeroed since."""
    for parameter in parameters if _gradients else ():
        if (gradient := parameter.grad) is not None and gradient in _gradients and trace_of(gradient):
            with torch_private.without_torch_function():
                if gradient.to_dense().any():
                    return _gradients[gradient]
    return None

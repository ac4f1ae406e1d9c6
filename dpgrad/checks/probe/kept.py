"""Tensors of the records that a model keeps in plain attributes stay out of its pickles and copies."""

from collections import deque
from typing import Any

from torch import nn

from dpgrad import trees
from dpgrad.checks import flow

_HOOK, _OF_TORCH = "__getstate__", vars(nn.Module()).keys()


class _Without:
    """In a module's own attributes, it takes the place of its class's `__getstate__`."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self.names = module, set[str]()

    def __call__(self) -> Any:
        state = type(self._module).__getstate__(self._module)
        return {
            key: _empty(value) if key in self.names else value for key, value in state.items() if key != _HOOK
        }


def note(module: nn.Module) -> None:
    """After a trial run in which each of the records' tensors has a trace."""
    table = vars(module)
    for name in table.keys() - _OF_TORCH:
        value = list(table[name]) if isinstance(table[name], deque) else table[name]
        if any(map(flow.trace_of, trees.tensors(value))):
            table.setdefault(_HOOK, _Without(module)).names.add(name)


def clear(module: nn.Module) -> None:
    """The model is to be an ordinary one again."""
    table = vars(module)
    if isinstance(table.get(_HOOK), _Without):
        table.update({name: _empty(table[name]) for name in table.pop(_HOOK).names & table.keys()})


def _empty(value: Any) -> Any:
    return (
        deque(maxlen=value.maxlen)
        if isinstance(value, deque)
        else type(value)()
        if type(value) in (list, dict)
        else None
    )

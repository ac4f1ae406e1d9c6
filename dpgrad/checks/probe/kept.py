"""Tensors of the records that a model keeps in plain attributes stay out of its pickles and copies."""

from collections import deque
from typing import Any, NamedTuple

from torch import Tensor, nn

from dpgrad import trees
from dpgrad.checks import flow

_HOOK, _OF_TORCH = "__getstate__", vars(nn.Module()).keys()


class _Kept(NamedTuple):
    """What a trial showed of an attribute: the paths of the tensors that are no record's, and its length."""

    others: set[tuple[Any, ...]]
    length: int

    def taken_from(self, value: Any) -> Any:
        """The records' tensors become None. A list that has grown loses the entries that had any."""
        tree = _as_tree(value)
        pairs = zip(trees.paths(tree), trees.leaves(tree), strict=True)
        blank = trees.rebuilt(
            tree, (None if trees.tensors(leaf) and path not in self.others else leaf for path, leaf in pairs)
        )
        if type(tree) is list and len(tree) != self.length:
            blank = [new for new, old in zip(blank, tree, strict=True) if new is old]
        return deque(blank, value.maxlen) if isinstance(value, deque) else blank


class _Without:
    """In a module's own attributes, it takes the place of its class's `__getstate__`."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self.names = module, dict[str, _Kept]()

    def __call__(self) -> Any:
        state = type(self._module).__getstate__(self._module)
        return {key: value for key, value in state.items() if key != _HOOK} | self.blanks(state)

    def blanks(self, table: dict[str, Any]) -> dict[str, Any]:
        return {name: kept.taken_from(table[name]) for name, kept in self.names.items() if name in table}


def note(module: nn.Module) -> None:
    """After a trial run in which each of the records' tensors has a trace."""
    table = vars(module)
    for name in table.keys() - _OF_TORCH:
        if any(map(flow.trace_of, trees.tensors(tree := _as_tree(table[name])))):
            pairs = zip(trees.paths(tree), trees.leaves(tree), strict=True)
            # A list's entries may be those of an earlier call, which have no trace any more.
            named = ((path, leaf) for path, leaf in pairs if all(isinstance(key, str) for key in path))
            others = {path for path, leaf in named if isinstance(leaf, Tensor) and not flow.trace_of(leaf)}
            length = len(tree) if type(tree) is list else 0
            table.setdefault(_HOOK, _Without(module)).names.setdefault(name, _Kept(others, length))


def clear(module: nn.Module) -> None:
    """The model is to be an ordinary one again."""
    table = vars(module)
    if isinstance(table.get(_HOOK), _Without):
        table.update(table.pop(_HOOK).blanks(table))


def _as_tree(value: Any) -> Any:
    return list(value) if isinstance(value, deque) else value

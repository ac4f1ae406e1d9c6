"""The leaves of nested arguments and outputs: tuples, lists, mappings, and objects that hold tensors."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from types import BuiltinFunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

_Stop = Callable[[Any], bool] | None
# The commonest leaves, which are told quickly: a trial run lists the arguments of every operation.
_LEAVES = frozenset({Tensor, type(None), bool, int, float, str, slice, torch.dtype, torch.device})


def _children(node: Any, stop: _Stop) -> Iterable[tuple[Any, Any]] | None:
    if (
        type(node) in _LEAVES
        or isinstance(node, (Tensor, PackedSequence))
        or (stop is not None and stop(node))
    ):
        return None
    if isinstance(node, (tuple, list)):
        return enumerate(node)
    if isinstance(node, (dict, MutableMapping)):
        return node.items()
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return [(field.name, getattr(node, field.name, None)) for field in dataclasses.fields(node)]
    attributes = getattr(node, "__dict__", {})
    if not callable(node) and any(isinstance(value, Tensor) for value in attributes.values()):
        return attributes.items()  # A distribution, say.
    return None


def children(node: Any) -> dict[Any, Any] | None:
    """A container's parts by their keys, or None for a leaf."""
    found = _children(node, None)
    return None if found is None else dict(found)


def leaves(tree: Any, stop: _Stop = None) -> list[Any]:
    parts = _children(tree, stop)
    if parts is None:
        return [tree]
    found = []
    for _, child in parts:
        found += [child] if type(child) in _LEAVES else leaves(child, stop)
    return found


def paths(tree: Any, stop: _Stop = None) -> list[tuple[Any, ...]]:
    """The keys that lead to each leaf."""
    parts = _children(tree, stop)
    return [()] if parts is None else [(key, *path) for key, child in parts for path in paths(child, stop)]


def tensors(tree: Any) -> list[Tensor]:
    found = (leaf.data if isinstance(leaf, PackedSequence) else leaf for leaf in leaves(tree))
    return [leaf for leaf in found if isinstance(leaf, Tensor)]


def mapped(function: Callable[[Any], Any], tree: Any, stop: _Stop = None) -> Any:
    """The tree with each leaf replaced. Containers in which nothing changes are kept as they are."""
    parts = _children(tree, stop)
    if parts is None:
        return function(tree)
    return changed(tree, {key: new for key, old in parts if (new := mapped(function, old, stop)) is not old})


def changed(tree: Any, changes: dict[Any, Any]) -> Any:
    """A container like `tree`, with other children under these keys."""
    if not changes:
        return tree
    if isinstance(tree, tuple):
        items = [changes.get(index, item) for index, item in enumerate(tree)]
        # A constructor written in Python may take other arguments than the items.
        constructors: list[Any] = [kind.__new__ for kind in type(tree).__mro__]
        made = next(new for new in constructors if isinstance(new, BuiltinFunctionType))(type(tree), items)
        getattr(made, "__dict__", {}).update(getattr(tree, "__dict__", {}))
        return made
    made = copy.copy(tree)
    _keep_keys_as_attributes(tree, made)
    for key, value in changes.items():
        if isinstance(made, (list, MutableMapping)):
            made[key] = value
        else:
            object.__setattr__(made, key, value)
    return made


def _keep_keys_as_attributes(original: Any, made: Any) -> None:
    """Python's copies of a dict that set `self.__dict__ = self` lose that."""
    if isinstance(original, dict) and getattr(original, "__dict__", None) is original:
        made.__dict__ = made


def _containers(tree: Any) -> Iterator[Any]:
    if (parts := _children(tree, None)) is not None:
        yield tree
        for _, child in parts:
            if type(child) not in _LEAVES:
                yield from _containers(child)


def copied(tree: Any) -> Any:
    """A deep copy, in which a row of a large tensor does not take all that tensor's storage along."""
    clones = {id(t): t.detach().clone().requires_grad_(t.requires_grad) for t in tensors(tree)}
    copies: dict[int, Any] = clones.copy()
    try:
        made = copy.deepcopy(tree, copies)
    except (TypeError, RecursionError):  # It holds a file, say.
        return with_tensors(lambda tensor: clones[id(tensor)], tree)
    for container in _containers(tree):
        if id(container) in copies:
            _keep_keys_as_attributes(container, copies[id(container)])
    return made


def rebuilt(tree: Any, new_leaves: Iterable[Any], stop: _Stop = None) -> Any:
    remaining = iter(new_leaves)
    return mapped(lambda _: next(remaining), tree, stop)


def with_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """The tree with `function` applied to each tensor that `tensors` lists."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, PackedSequence):
            return PackedSequence(function(leaf.data), *leaf[1:])
        return function(leaf) if isinstance(leaf, Tensor) else leaf

    return mapped(convert, tree)


def pinned(tree: Any) -> Any:
    """In page-locked memory, as far as it knows how."""
    if hasattr(tree, "pin_memory"):
        return tree.pin_memory()
    parts = children(tree) or {}
    return changed(tree, {key: new for key, old in parts.items() if (new := pinned(old)) is not old})

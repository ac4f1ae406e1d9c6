"""Notes on tensors, kept beside them so that the tensors stay plain."""

import weakref
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from dpgrad import torch_private

_V = TypeVar("_V")


class Table(Generic[_V]):
    """A note lasts as long as its tensor. `as_subclass` and `nn.Parameter` run no operator, so their results
    are known by the memory that they show.
    """

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[weakref.ref[Tensor], _V]] = {}
        self._by_memory: weakref.WeakKeyDictionary[Any, dict[Any, _V]] = weakref.WeakKeyDictionary()

    def get(self, tensor: Tensor) -> _V | None:
        if (entry := self._by_id.get(id(tensor))) is not None:
            return entry[1]
        if not self._by_memory or (storage := storage_of(tensor)) is tensor:
            return None
        views = self._by_memory.get(storage)
        return views.get(_view(tensor)) if views else None

    def set(self, tensor: Tensor, note: _V) -> None:
        key, by_id = id(tensor), self._by_id
        by_id[key] = weakref.ref(tensor, lambda _: by_id.pop(key, None)), note
        if (storage := storage_of(tensor)) is not tensor:
            self._by_memory.setdefault(storage, {})[_view(tensor)] = note

    def items(self) -> Iterator[tuple[Tensor, _V]]:
        for reference, note in list(self._by_id.values()):
            if (tensor := reference()) is not None:
                yield tensor, note


def storage_of(tensor: Tensor) -> Any:
    """The tensor itself stands in for a storage that it does not have."""
    with torch_private.without_torch_function():
        try:
            return tensor.untyped_storage() if tensor.layout == torch.strided else tensor
        except RuntimeError:
            return tensor


def _view(tensor: Tensor) -> Any:
    with torch_private.without_torch_function():
        return None if tensor.is_nested else (tensor.storage_offset(), tensor.shape, tensor.stride())

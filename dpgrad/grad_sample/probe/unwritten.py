"""A trial run's writes to the weights are undone, and what was written is kept for comparison."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from dpgrad import torch_private, trees
from dpgrad.distributed.topology import local_part
from dpgrad.errors import PrivacyError
from dpgrad.flow.table import storage_of
from dpgrad.grad_sample.plan import Structure
from dpgrad.grad_sample.probe.repeatable import WithoutChance, restoring
from dpgrad.grad_sample.taps.copies import in_place


class Unwritten(WithoutChance):
    """Copies a weight just before it is written to, so that a model that writes none costs no memory."""

    def __init__(self, structure: Structure) -> None:
        super().__init__()
        self.structure = structure
        self.stored: dict[str, Tensor] = {}  # What forward left in each buffer, and in weights that it wrote.
        self._weights: dict[int, tuple[Any, list[int]]] = {}  # By the id of their storage.
        self._originals: dict[int, tuple[Tensor, Tensor]] = {}  # A weight's own memory, and a copy of it.

    def run(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        if in_place(name) or name == "__set__" or kwargs.get("out") is not None or kwargs.get("inplace"):
            with torch_private.without_torch_function():
                for target in trees.tensors([args[:1], kwargs.get("out"), kwargs.get("tensor")]):
                    for index in self._weights.get(id(storage_of(target)), (None, ()))[1]:
                        if index not in self._originals:
                            weight = self._weight(index)
                            self._originals[index] = weight, weight.clone()
        return func(*args, **kwargs)

    def _weight(self, index: int) -> Tensor:
        return local_part(self.structure.topology.parameters[index].data)

    @contextlib.contextmanager
    def trial(self, seed: int) -> Iterator[None]:
        """Meanwhile this mode is on. Afterwards the model is as it was."""
        structure = self.structure
        for index in range(len(structure.topology.parameters)):
            storage = storage_of(self._weight(index))
            self._weights.setdefault(id(storage), (storage, []))[1].append(index)
        with restoring(structure.root, structure.topology.device, seed):
            try:
                with self:
                    yield
                self.note_stored()
            finally:
                self._undo_writes()

    def note_stored(self) -> None:
        names = self.structure.topology.names
        self.stored = {name: buffer.clone() for name, buffer in self.structure.root.named_buffers()}
        self.stored |= {names[index]: self._weight(index).clone() for index in self._originals}

    @torch.no_grad()
    def _undo_writes(self) -> None:
        while self._originals:
            index, (memory, values) = self._originals.popitem()
            if storage_of(self._weight(index)) is not storage_of(memory):  # Its `.data` was assigned.
                self.structure.topology.parameters[index].data = memory
            memory.copy_(values)


def refuse_replacements(structure: Structure) -> None:
    """After a plain forward pass. A replaced parameter is put back."""
    topology = structure.topology
    if (module := structure.with_other_children()) is not None:
        raise PrivacyError(
            f"The forward pass of {structure.label(module)} replaces a module, so the model is no longer the "
            "one that was made private. Let it make that change first: run the model once on such a batch, "
            "or set the option that it switches to. Then make it private."
        )
    if replaced := structure.replaced_slots():
        for module, name, index in replaced:
            torch_private.own_parameters(module)[name] = topology.parameters[index]
        raise PrivacyError(
            f"`{topology.names[replaced[0][2]]}` is replaced by the forward pass, without noise, so it could "
            "leak the records. Remove that update, or make it on public data before make_private."
        )

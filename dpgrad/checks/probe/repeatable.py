"""Trial runs that chance does not disturb, and that leave the model as it was.

Their writes to the weights are undone, and what was written is kept for comparison.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dpgrad import torch_private, trees
from dpgrad.checks.flow.trace import storage_of
from dpgrad.distributed.topology import local_part
from dpgrad.errors import PrivacyError
from dpgrad.generators import generators_of, seed_with, undisturbed
from dpgrad.grad_sample.axes import name_of
from dpgrad.grad_sample.plan import Structure
from dpgrad.grad_sample.taps.copies import OPENED, in_place
from dpgrad.grad_sample.taps.per_record import is_draw

_DRAWS = {"rand", "rand_like", "randn", "randn_like", "uniform_", "normal_"}
_SORTS = {"argsort", "sort", "topk"}
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}


class WithoutRandomness(TorchFunctionMode):
    """Switches dropout off and makes common random draws constant, while the model stays in training mode."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), name_of(func)
        if func in OPENED:
            with self:
                return torch_private.body_of(func)(*args, **kwargs)
        if "dropout" in name or name in _RECURRENT or func is F.scaled_dot_product_attention:
            args = tuple(0.0 if isinstance(value, float) else value for value in args)
            kwargs.update((key, 0.0) for key in ("p", "dropout_p") if key in kwargs)
        if name in _DRAWS or name.startswith("bernoulli"):
            result = func(*args, **{**kwargs, "generator": None} if "generator" in kwargs else kwargs)
            result.detach().fill_(0.5 if name in _DRAWS else 1)
        else:
            result = self.run(func, name, args, kwargs)
        if name in _SORTS and args and args[0].ndim and not args[0].requires_grad and (args[0] == 0.5).all():
            # Draws that were made constant would keep their order, and hide a shuffle of the rows.
            order, place = (result, 1) if name == "argsort" else (result[1], 1 + (name == "topk"))
            dim = args[place] if len(args) > place else kwargs.get("dim", -1)
            order.neg_().add_(args[0].shape[dim] - 1)
        if is_draw(name):
            self.drawn(result)
        return result

    def drawn(self, result: Any) -> None:
        """A random operation has given it."""

    def run(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)


@contextlib.contextmanager
def restoring(model: nn.Module, device: torch.device, seed: int = 0) -> Iterator[None]:
    """Seed every random state. Afterwards put them back, and the model's buffers, flags and counters too."""
    modules = list(model.modules())
    named = ((module, torch_private.own_buffers(module).items()) for module in modules)
    buffers = [
        (m, name, buffer, buffer.clone()) for m, own in named for name, buffer in own if buffer is not None
    ]
    numbers = [
        (
            vars(module),
            {name: value for name, value in vars(module).items() if type(value) in (bool, int, float)},
        )
        for module in modules
    ]
    generators = generators_of(modules)
    try:
        with undisturbed(device, generators):
            for generator in (*generators, torch.default_generator):
                seed_with(generator, seed)
            if device.type not in ("cpu", "meta"):
                state = torch.Generator(device).manual_seed(seed).get_state()
                torch.get_device_module(device).set_rng_state(state, device)
            yield
    finally:
        for attributes, saved_numbers in numbers:
            attributes.update(saved_numbers)
        for module, name, buffer, saved in buffers:
            if getattr(module, name) is not buffer:
                setattr(module, name, buffer)
            # An untouched buffer may be part of a graph that is still to be differentiated.
            if buffer.shape != saved.shape or not torch.equal(buffer, saved):
                buffer.data = saved


class Unwritten(WithoutRandomness):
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

"""Refuses a step or a hook that writes to what a checkpoint saves. The engine checks the model."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from dpgrad import trees
from dpgrad.checks import flow
from dpgrad.checks.flow import watch
from dpgrad.errors import PrivacyError
from dpgrad.lightning.entrance import in_trial

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # By their size in bytes.
# The modules in which a refused step has changed a parameter, of which there is no copy to put back.
# Global, because the next `fit` may come with a new Trainer and a new callback.
_changed: "weakref.WeakKeyDictionary[nn.Module, str]" = weakref.WeakKeyDictionary()


def refuse_records(module: nn.Module) -> None:
    """Whichever hook wrote them, values of a batch bring their trace along."""
    state = module.state_dict(keep_vars=True)
    traced = (name for name, value in state.items() if any(map(flow.trace_of, trees.tensors(value))))
    if name := _changed.get(module) or next(traced, None):
        raise PrivacyError(
            f"`{name}` was changed by a step or a hook that gets the batch, without noise, and checkpoints "
            "save it. Remove that update, or make it a buffer with persistent=False if no loss or weight "
            "depends on it. Then build the module anew."
        )


@contextlib.contextmanager
def refused(module: nn.Module, model: nn.Module) -> Iterator[None]:
    """`model` is the part of `module` that the engine checks."""
    buffers, known = dict(module.named_buffers()), _stored(module)

    @watch.paused()
    def compare(*_: Any) -> None:
        if in_trial(model):
            return
        now = _stored(module)
        if names := [name for name in now if not _equal(now[name], known.get(name, []))]:
            _undo(module, buffers, known)
            for name in dict(module.named_parameters()).keys() & names:
                _changed[module] = name
            raise PrivacyError(
                f"`{names[0]}` is changed by training_step, without noise, and checkpoints save it. Remove "
                "that update, or make it a buffer with persistent=False if no loss or weight depends on it. "
                "An update from the weights alone, such as their moving average, belongs in "
                "on_train_batch_end."
            )

    @watch.paused()
    def accept(*_: Any) -> None:
        if not in_trial(model):
            buffers.update(module.named_buffers())
            known.update(_stored(module))

    with model.register_forward_pre_hook(compare, prepend=True), model.register_forward_hook(accept):
        yield
    compare()


def _stored(module: nn.Module) -> dict[str, list[Tensor]]:
    """Copies of the saved tensors. A parameter has a checksum instead, which takes no memory."""
    return {
        name: _checksum(value)
        if isinstance(value, nn.Parameter)
        else [tensor.detach().clone() for tensor in trees.tensors(value)]
        for name, value in module.state_dict(keep_vars=True).items()
    }


def _checksum(parameter: Tensor) -> list[Tensor]:
    values = parameter.data
    if type(values) is not Tensor or values.layout != torch.strided or values.itemsize not in _BITS:
        return []
    return [values.view(bits := _BITS[values.itemsize]).sum(dtype=bits)]


def _equal(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(
        a.shape == b.shape and torch.equal(a.nan_to_num(), b.nan_to_num())
        for a, b in zip(first, second, strict=True)
    )


def _undo(module: nn.Module, buffers: dict[str, Tensor], known: dict[str, list[Tensor]]) -> None:
    """A checkpoint may yet be saved, on the exception."""
    for name in buffers.keys() & known.keys():
        owner, _, own_name = name.rpartition(".")
        setattr(module.get_submodule(owner), own_name, known[name][0])

"""Tries the private interfaces on which a check rests, so that no new torch switches one off unnoticed."""

import functools
from collections.abc import Callable, Sized

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from dpgrad import torch_private
from dpgrad.errors import PrivacyError


def _writes() -> bool:
    tensor = torch.zeros(1)
    before = torch_private.version(tensor)
    tensor.detach().add_(1)
    return torch_private.version(tensor) > before and torch_private.base_of(tensor[:1]) is tensor


def _backward_passes() -> bool:
    leaf, seen, ended = torch.zeros(1, requires_grad=True), [], []
    first = torch_private.autograd_nodes_so_far()
    loss = leaf.sin()

    def look(_: object) -> None:
        seen.append((torch_private.in_backward(), torch_private.accumulates(), torch_private.keeps_graph()))
        torch_private.after_backward(lambda: ended.append(True))

    loss.register_hook(look)
    torch.autograd.grad(loss, leaf, retain_graph=True)
    loss.backward()
    counted = torch_private.autograd_nodes_so_far() > first
    return counted and seen == [(True, False, True), (True, True, False)] and len(ended) == 2


def _hooks() -> bool:
    module = nn.Module()
    module.weight = weight = nn.Parameter(torch.zeros(1))
    module.part, module.count = nn.Identity(), nn.Buffer(torch.zeros(1))
    module.register_forward_pre_hook(print)
    module.register_forward_hook(print)
    weight.register_hook(print)
    weight.register_post_accumulate_grad_hook(print)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.detach):
        saving = torch_private.saving_hooks()
    tables: tuple[Sized, ...] = (
        torch_private.own_parameters(module),
        torch_private.own_buffers(module),
        torch_private.own_modules(module),
        *torch_private.forward_hooks(module),
    )
    counted = [*map(len, tables), len(torch_private.gradient_hooks(weight))]
    return counted == [1, 1, 1, 1, 1, 2] and saving == (torch.clone, torch.detach)


def _modes() -> bool:
    seen = []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):  # type: ignore[no-untyped-def]
            seen.append(func)
            return func(*args, **(kwargs or {}))

    class Operators(torch_private.DispatchMode):  # type: ignore[name-defined,misc]
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):  # type: ignore[no-untyped-def]
            seen.append(torch_private.is_operator(func) and torch_private.schema_of(func)[::2])
            return func(*args, **(kwargs or {}))

    modes, tensor = (Functions(), Operators()), torch.zeros(1)
    torch_private.put_modes(*modes, on=True)
    try:
        torch.sin_(tensor)
    finally:
        torch_private.put_modes(*modes, on=False)
    return torch.sin_ in seen and ("sin_", ["self"]) in seen


def _generators() -> bool:
    """Secret seeds are written into a generator's state, whose every word has to count."""
    draws = []
    for place in (1, 623):
        words = [7 + (at == place) for at in range(624)]
        generator = torch.Generator().set_state(torch_private.mersenne_state(words))
        draws.append(torch.rand(1248, generator=generator))
    return not torch.equal(*draws)


TRIALS: dict[str, Callable[[], bool]] = {
    "counting a tensor's changes": _writes,
    "telling backward passes apart": _backward_passes,
    "listing hooks and parameters": _hooks,
    "watching operations": _modes,
    "seeding a generator wholly": _generators,
    "recognising BatchNorm": lambda: issubclass(nn.BatchNorm2d, torch_private.BatchNorm),
}


@functools.lru_cache(1)
def require_known_interfaces() -> None:
    for purpose, trial in TRIALS.items():
        cause = None
        try:
            with (
                torch_private.real_tensors(),
                torch.device("cpu"),
                torch.inference_mode(False),
                torch.enable_grad(),
            ):
                if trial():
                    continue
        except Exception as error:
            cause = error
        raise PrivacyError(torch_private.changed(f"its interface for {purpose}")) from cause

"""Trial runs that leave no trace, and that chance does not disturb."""

import contextlib
import hashlib
import pickle
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from dpgrad import torch_private
from dpgrad.grad_sample.taps.copies import OPENED, name_of

_DRAWS = {"rand", "rand_like", "randn", "randn_like", "uniform_", "normal_"}
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}


class WithoutChance(TorchFunctionMode):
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
            return result
        return self.run(func, name, args, kwargs)

    def run(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)


_GENERATORS = {random.Random, np.random.RandomState, np.random.Generator, torch.Generator}


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state() if hasattr(generator, "get_state") else generator.getstate()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.set_state if hasattr(generator, "set_state") else generator.setstate)(state)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        _set_state(generator, type(generator.bit_generator)(seed).state)
    else:
        (generator.manual_seed if isinstance(generator, torch.Generator) else generator.seed)(seed)


def _seed_wholly(generator: Any, seed: bytes) -> None:
    """With more bits than anyone could try."""
    stream = hashlib.shake_256(seed)
    number = int.from_bytes(stream.digest(32), "little")
    if isinstance(generator, torch.Generator) and generator.device.type == "cpu":
        with torch_private.real_tensors():
            generator.set_state(
                torch_private.mersenne_state(np.frombuffer(stream.digest(4 * 624), np.uint32))
            )
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(number % 2**64)
        if generator.device.type == "cuda":
            generator.set_offset((number >> 64) % 2**60 * 4)
    elif generator is np.random or isinstance(generator, np.random.RandomState):
        generator.seed(np.frombuffer(stream.digest(32), np.uint32))
    else:
        _seed(generator, number)


def generators_in(holders: Iterable[Any]) -> list[Any]:
    values = (value for holder in holders for value in getattr(holder, "__dict__", {}).values())
    return list({id(value): value for value in values if type(value) in _GENERATORS}.values())


def generators_of(model: nn.Module) -> list[Any]:
    """Python's and NumPy's global generators, and those that the model's modules keep."""
    return [random, np.random, *generators_in(model.modules())]


def states_of(generators: list[Any]) -> bytes:
    return pickle.dumps([_state(g) for g in generators if not isinstance(g, torch.Generator)])


@contextlib.contextmanager
def undisturbed(device: torch.device, generators: Sequence[Any] = (random, np.random)) -> Iterator[None]:
    """Put the states of these generators and of torch's back afterwards."""
    states = [_state(generator) for generator in generators]
    accelerators = [] if device.type in ("cpu", "meta") else [device]
    try:
        with torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cuda"):
            yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            _set_state(generator, state)


@contextlib.contextmanager
def seeded(
    device: torch.device, generators: Sequence[Any], seed: bytes, others: bytes = b""
) -> Iterator[None]:
    """Meanwhile the device draws by `seed`, and so do the host and these generators, unless by `others`."""
    with contextlib.ExitStack() as stack:
        with torch_private.real_tensors():
            stack.enter_context(undisturbed(device, generators))
            on_host = device.type in ("cpu", "meta")
            _seed_wholly(torch.default_generator, b"host" + (seed if on_host else others or seed))
            for place, generator in enumerate(generators):
                _seed_wholly(generator, str(place).encode() + (others or seed))
            if not on_host:
                _seed_wholly(own := torch.Generator(device), seed)
                torch.get_device_module(device).set_rng_state(own.get_state(), device)
        yield


@contextlib.contextmanager
def restoring(model: nn.Module, device: torch.device, seed: int = 0) -> Iterator[None]:
    """Seed every random state. Afterwards put them back, and the model's buffers, flags and counters too."""
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    numbers = [
        (
            vars(module),
            {name: value for name, value in vars(module).items() if type(value) in (bool, int, float)},
        )
        for module in model.modules()
    ]
    generators = generators_of(model)
    try:
        with undisturbed(device, generators):
            for generator in (*generators, torch.default_generator):
                _seed(generator, seed)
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

"""The states of torch's, NumPy's and Python's generators, and of those that a model or a data set keeps."""

import contextlib
import hashlib
import os
import pickle
import random
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from dpgrad import torch_private

_GENERATORS = {random.Random, np.random.RandomState, np.random.Generator, torch.Generator}
# What each running `undisturbed` is to rewind, oldest first. Global, as the generators are.
_blocks: dict[int, list[Callable[[], None]]] = {}
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # A loader's worker must not begin with another thread's hold on it.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state() if hasattr(generator, "get_state") else generator.getstate()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.set_state if hasattr(generator, "set_state") else generator.setstate)(state)


def seed_with(generator: Any, seed: int) -> None:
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
        seed_with(generator, number)


def generators_of(holders: Iterable[Any]) -> list[Any]:
    """Python's and NumPy's global generators, and those that these objects keep."""
    values = (value for holder in holders for value in getattr(holder, "__dict__", {}).values())
    return [random, np.random, *{id(value): value for value in values if type(value) in _GENERATORS}.values()]


def states_of(generators: list[Any]) -> bytes:
    return pickle.dumps([_state(g) for g in generators if not isinstance(g, torch.Generator)])


def rewinder(device: torch.device, generators: Sequence[Any]) -> Callable[[], None]:
    """A function that puts the states of these generators and of torch's back to what they are now."""
    states = [(generator, _state(generator)) for generator in (*generators, torch.default_generator)]
    module = None if device.type in ("cpu", "meta") else torch.get_device_module(device)
    on_device = module and module.get_rng_state(device)

    def rewind() -> None:
        for generator, state in states:
            _set_state(generator, state)
        if module is not None:
            module.set_rng_state(on_device, device)

    return rewind


@contextlib.contextmanager
def undisturbed(device: torch.device, generators: Sequence[Any] = (random, np.random)) -> Iterator[None]:
    """Afterwards the states are as before.

    If another thread has begun such a block meanwhile, as by fetching ahead, that waits for its end. It must
    not go on with the program's own states, which may be known.
    """
    with _lock:
        own = [rewinder(device, generators)]
        _blocks[id(own)] = own
    try:
        yield
    finally:
        with _lock:
            later = list(_blocks.values())[list(_blocks).index(id(own)) + 1 :]
            del _blocks[id(own)]
            if later:
                later[0] += own
            for rewind in () if later else own:
                rewind()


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

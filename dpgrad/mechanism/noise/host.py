"""Gaussian noise from AES, drawn on the CPU and added in place."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import ndtri
from torch import Tensor

from dpgrad.mechanism.randomness import Randomness

# Each piece of this many values has a stream of its own, so the thread count never changes the noise.
_PIECE = 1 << 20
# Values drawn at a time: few enough to stay in the cache until they are added.
_BLOCK = 1 << 18
# Below this, a 32-bit word is too coarse a uniform value, and gets a fraction of its own.
COARSE = 1 << 12
# Turns a word into a uniform value. With 2^-32, float32 would round the highest to 1, and their noise to 0.
UNIT = 2.0**-32 * (1 - 2.0**-24)


def add_noise(named: Sequence[tuple[object, Tensor]], std: float, randomness: Randomness) -> None:
    pieces = []
    for name, tensor in named:
        if tensor.is_cpu:
            pieces += _pieces(name, tensor)
        else:
            drawn = torch.zeros(tensor.shape, dtype=torch.float64, device="cpu")
            _fill(_pieces(name, drawn), std, randomness)
            tensor += drawn.to(tensor.device)
    _fill(pieces, std, randomness)


def _pieces(name: object, tensor: Tensor) -> list[tuple[object, NDArray[np.floating]]]:
    values = tensor.view(-1).numpy()
    return [((name, start), values[start : start + _PIECE]) for start in range(0, len(values), _PIECE)]


def _fill(pieces: list[tuple[object, NDArray[np.floating]]], std: float, randomness: Randomness) -> None:
    add = _add_secure if randomness.secure else _add_fast
    if sum(len(values) for _, values in pieces) < _BLOCK:
        for name, values in pieces:
            add(name, values, std, randomness)
        return
    with ThreadPoolExecutor(_threads()) as pool:
        list(pool.map(lambda piece: add(piece[0], piece[1], std, randomness), pieces))


def _threads() -> int:
    """torchrun gives each rank one thread, which would take minutes over a large model's secure noise."""
    ranks, threads = int(os.environ.get("LOCAL_WORLD_SIZE") or 0), torch.get_num_threads()
    return max(threads, (os.cpu_count() or 1) // ranks) if ranks and threads == 1 else threads


def _add_fast(name: object, values: NDArray[np.floating], std: float, randomness: Randomness) -> None:
    """The Box-Muller transform, which vectorises, and so is several times as fast as NumPy's own sampler."""
    if values.dtype == np.float64:
        values += ndtri(randomness.uniforms(name)(len(values))) * std
        return
    fill, most = randomness.words(name), (min(_BLOCK, len(values)) + 1) // 2
    words, buffers = np.empty(2 * most, np.uint32), np.empty((3, most), np.float32)
    for start in range(0, len(values), _BLOCK):
        block = values[start : start + _BLOCK]
        half = (len(block) + 1) // 2
        radii, angles, noise = buffers[:, :half]
        fill(words)
        np.add(words[:half], 0.5, out=radii, dtype=np.float32, casting="unsafe")
        if words[:half].min() < COARSE:  # 32 bits alone would cut the tails off at 6.8 deviations.
            tail = np.flatnonzero(words[:half] < COARSE)
            radii[tail] = words[tail] + randomness.uniforms(name, start)(len(tail))
        radii *= UNIT
        np.log(radii, out=radii)
        radii *= -2.0
        np.sqrt(radii, out=radii)
        radii *= std
        words[-half:] |= 1  # The sine of an angle of 0 would be no noise.
        np.multiply(
            words[-half:].view(np.int32), np.pi / 2**31, out=angles, dtype=np.float32, casting="unsafe"
        )
        block[:half] += np.multiply(np.cos(angles, out=noise), radii, out=noise)
        block[half:] += np.multiply(np.sin(angles, out=noise), radii, out=noise)[: len(block) - half]


def _add_secure(name: object, values: NDArray[np.floating], std: float, randomness: Randomness) -> None:
    """Each value is the sum of four draws, halved: the defence of Holohan and Braghin 2021.

    One floating-point draw takes so few values that an attacker can test whether a guessed gradient
    explains the output. For a sum of several draws that test is infeasible.
    """
    uniforms = randomness.uniforms(name)
    for start in range(0, len(values), _BLOCK):
        block = values[start : start + _BLOCK]
        block += ndtri(uniforms(4 * len(block))).reshape(4, -1).sum(0) * (std / 2)

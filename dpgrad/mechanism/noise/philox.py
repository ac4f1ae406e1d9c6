"""Gaussian noise on an accelerator: Philox4x32-10 (Salmon et al. 2011) and the Box-Muller transform.

Counter c gives four words: a radius and an angle for elements 4c and 4c + 1, and the same for the next two.
A radius word below `COARSE` gets 64 more bits, from the counter with its top bit set. So the tails reach
11.6 deviations, where 32 bits alone would stop at 6.8. An angle's lowest bit is set, so that no value is 0.

Torch's own generator will not do: it maps counters to elements by the card's number of multiprocessors.
G tensors, N counters.
"""

import math
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dpgrad.forms import Total
from dpgrad.forms.sums import Tensors, example_weights
from dpgrad.kernels import Kernel, Random, uploaded
from dpgrad.mechanism.noise.host import COARSE, UNIT
from dpgrad.mechanism.randomness import Randomness

ROUNDS = 10
MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
KEY_STEPS = 0x9E3779B9, 0xBB67AE85

# Counters worked on at a time. They need about 100 bytes each.
_CHUNK = 1 << 22
_TOP = 1 << 31


# 128 secret bits, as signed words: Philox's key, and the upper half of its counter.
Stream = tuple[int, ...]
# A stream for each of several tensors, and the factor on its normal values.
Draw = tuple[Sequence[Stream], float]


def streams_of(randomness: Randomness, names: Iterable[object]) -> list[Stream]:
    return list(map(struct.Struct("<4i").unpack_from, randomness.seeds(zip(names))))


def add_noise(tensors: Sequence[tuple[Stream, Tensor]], std: float) -> None:
    """By torch's operations. Small tensors of one size are drawn together, to save launches."""
    groups = defaultdict(list)
    for stream, tensor in tensors:
        if tensor.numel():
            groups[tensor.numel(), tensor.device].append((stream, tensor.view(-1)))
    for (count, device), members in groups.items():
        size = max(4 * _CHUNK // count, 1)
        for streams, flats in (
            zip(*members[i : i + size], strict=True) for i in range(0, len(members), size)
        ):
            constants_KG = uploaded([_constants(stream) for stream in streams], torch.int32, device).T
            for start in range(0, count, 4 * _CHUNK):
                stop = min(start + 4 * _CHUNK, count)
                counters_N = torch.arange(start // 4, -(-stop // 4), device=device)
                for flat, noise in zip(flats, _normals(constants_KG, counters_N), strict=True):
                    flat[start:stop].add_(noise[: stop - start], alpha=std)


def _normals(constants_KG: Tensor, counters_N: Tensor) -> Tensor:
    """`[G, 4N]` standard normal values."""
    radii_2GN, angles_2GN = words(constants_KG[:, :, None], counters_N[None])
    unsigned_2GN = radii_2GN.long().bitwise_and_(2 * _TOP - 1)
    uniforms_2GN = unsigned_2GN.float().add_(0.5)
    # One word in a million is coarse, so this room is exceeded with a chance below 1e-100. What is left of
    # it repeats the first word, which then gets the same result several times.
    room = 64 + (unsigned_2GN.numel() >> 15)
    pair, group, place = (unsigned_2GN < COARSE).nonzero_static(size=room, fill_value=0).T
    more = words(constants_KG[:, group], counters_N[place] | -(1 << 63))
    high, low = ((half.gather(0, pair[None])[0].long() & (2 * _TOP - 1)).float() for half in more)
    coarse = unsigned_2GN[pair, group, place]
    fractions = torch.where(coarse < COARSE, (high + (low + 0.5) * 2.0**-32) * 2.0**-32, 0.5)
    uniforms_2GN[pair, group, place] = coarse + fractions
    lengths_2GN = uniforms_2GN.mul_(UNIT).log_().mul_(-2).sqrt_()
    turned_2GN = angles_2GN.bitwise_or_(1).float().mul_(math.pi / _TOP)
    normals_GN22 = lengths_2GN.new_empty((*lengths_2GN.shape[1:], 2, 2))
    for out, function in zip(normals_GN22.permute(3, 2, 0, 1), (torch.cos, torch.sin), strict=True):
        torch.mul(function(turned_2GN), lengths_2GN, out=out)
    return normals_GN22.flatten(1)


def words(constants: Tensor, counters: Tensor) -> tuple[Tensor, Tensor]:
    """Philox's words 0 and 2, and 1 and 3, as int32. `constants[k]` and the int64 `counters` broadcast.

    Torch has no unsigned arithmetic. So words 0 and 2 are kept 2^31 too low, which flips their top bit, and
    their products are corrected for that.
    """
    shape = torch.broadcast_shapes(constants.shape[1:], counters.shape)
    even, odd = constants.new_empty((2, 2, *shape))
    halves = counters[..., None].view(torch.int32)
    even[0], odd[0], even[1], odd[1] = halves[..., 0] ^ -_TOP, halves[..., 1], constants[0], constants[1]
    factors = uploaded([MULTIPLIERS, [m * _TOP for m in MULTIPLIERS]], torch.int64, counters.device)
    multipliers, corrections = factors.view(2, 2, *[1] * len(shape))
    odds = odd.unbind()
    for keys in constants[2:].split(2):
        low, high = torch.addcmul(corrections, even, multipliers)[..., None].view(torch.int32).unbind(-1)
        torch.bitwise_xor(high[1], odds[0], out=even[0])
        torch.bitwise_xor(high[0], odds[1], out=even[1])
        even ^= keys
        odds = low[1], low[0]
    return even, torch.stack(odds)


def _constants(stream: Stream) -> list[int]:
    """Counter words 2 and 3, and each round's two keys, with the top bit flipped where `words` needs it."""
    values = [stream[2] ^ _TOP, stream[3]]
    for number in range(ROUNDS):
        flip = _TOP if number < ROUNDS - 1 else 0
        values += [(key + number * step) ^ flip for key, step in zip(stream[:2], KEY_STEPS, strict=True)]
    return [(value + _TOP) % (2 * _TOP) - _TOP for value in values]


def _by_torch(totals: Sequence[Total], draws: Sequence[Draw], dtype: torch.dtype) -> Tensors:
    sums = [total.summed() for total in totals]
    for streams, std in draws:
        add_noise(list(zip(streams, sums, strict=True)), std)
    return [summed.to(dtype) for summed in sums]


def _example(
    random: Random, count: int, started: bool, waiting: bool, dtype: torch.dtype, draws: int = 1
) -> tuple[Any, ...]:
    totals = []
    for _ in range(2):
        rows = random(3, count, dtype=torch.float32) if waiting else None
        so_far = random(count, dtype=torch.float32) if started else None
        totals.append(Total(so_far, None if rows is None else (rows, example_weights(random, rows))))
    # Word 2 of the first stream's counter 778 is 12, so a trial reaches the tails.
    streams = [[(20765, -2, 3, lag - 4), (-5, 6 + lag, -7, 8)] for lag in range(draws)]
    return totals, [(each, 3.0 - 2 * lag) for lag, each in enumerate(streams)], dtype


def _awkward(random: Random) -> Iterator[tuple[Any, ...]]:
    yield _example(random, 3201, True, True, torch.float32)
    yield _example(random, 3200, False, True, torch.bfloat16)
    yield _example(random, 3201, True, False, torch.float32, draws=3)


NOISE = Kernel(
    "noise",
    "dpgrad.mechanism.noise.fused:noised",
    _by_torch,
    lambda random: _example(random, 1 << 21, True, False, torch.bfloat16),
    _awkward,
)

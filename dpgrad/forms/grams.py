"""The lower halves of Gram matrices, in blocks. B records, T (or S) positions, D features.

Processors differ by a factor of two in which of three equal ways is the fastest. The ways round differently,
so they are timed only in a run that could not be repeated anyway. Any other takes the first.
"""

import contextlib
import contextvars
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from dpgrad.forms.products import on_tensor_cores, product, widen

Block = tuple[Tensor, int, int]  # `[B, T, S]`, with its first row and the end of its columns.

TILE = 512  # No block has more rows or columns.
_TURNS = 4  # How often each way is timed for one size.

# A batch's cache, and whether it is timed. Global, so that no form and no user's rule has to pass it on.
_shared: contextvars.ContextVar[tuple[list[Any], bool] | None] = contextvars.ContextVar("grams", default=None)
# For each rough size: the seconds per multiplication of the calls so far, which took the ways in turn.
# Global, because they describe the machine.
_timings: defaultdict[tuple[Any, ...], list[float]] = defaultdict(list)


@contextlib.contextmanager
def shared_grams(cache: list[Any], *, timed: bool = False) -> Iterator[None]:
    """Let consecutive forms with one right factor (q, k and v; gate and up) share its Gram matrix."""
    token = _shared.set((cache, timed))
    try:
        yield
    finally:
        _shared.reset(token)


def shared_cache() -> list[Any]:
    return [] if (shared := _shared.get()) is None else shared[0]


def remembered_blocks(factor_BTD: Tensor, cache: list[Any]) -> Iterable[Block]:
    if factor_BTD.shape[1] > TILE:
        return gram_blocks(factor_BTD)
    if not (cache and _same(cache[0], factor_BTD)):
        cache[:] = factor_BTD, list(gram_blocks(factor_BTD))
    return cache[1]


def _same(first: Tensor, second: Tensor) -> bool:
    places = [(t.storage_offset(), t.shape, t.stride(), t.dtype) for t in (first, second)]
    return first.untyped_storage() is second.untyped_storage() and places[0] == places[1]


def gram_blocks(factor_BTD: Tensor) -> Iterable[Block]:
    """Each strip of rows starts from the diagonal. The blocks' places depend on the length alone."""
    factor = factor_BTD if on_tensor_cores(factor_BTD, factor_BTD) else widen(factor_BTD)
    if type(factor) is not Tensor or not factor.is_cpu or not 0 < factor.shape[1] <= TILE:
        return _in_strips(factor)
    if (shared := _shared.get()) is None or not shared[1]:
        return WAYS[0](factor)
    sizes = (size.bit_length() for size in factor.shape)
    timings = _timings[(*sizes, factor.dtype, factor.stride(2) == 1, torch.get_num_threads())]
    if len(timings) >= _TURNS * len(WAYS):
        return WAYS[timings.index(min(timings)) % len(WAYS)](factor)
    start = time.perf_counter()
    blocks = list(WAYS[len(timings) % len(WAYS)](factor))
    timings.append((time.perf_counter() - start) / max(factor.numel() * factor.shape[1], 1))
    return blocks


def _places(factor_BTD: Tensor) -> Iterator[tuple[slice, slice]]:
    count = factor_BTD.shape[1]
    # Narrow strips skip more of the upper half, but would not keep an accelerator busy.
    strips = min(count // 32, 4) if factor_BTD.is_cpu else 1
    height = min(-(-count // (8 * max(strips, 1))) * 8, TILE)
    for start in range(0, count, height):
        stop = min(start + height, count)
        for end in range(stop, 0, -TILE):
            yield slice(start, stop), slice(max(end - TILE, 0), end)


def _in_strips(factor_BTD: Tensor) -> Iterable[Block]:
    for rows, columns in _places(factor_BTD):
        yield product(factor_BTD[:, rows], factor_BTD[:, columns].mT), rows.start, columns.stop


def _cut(grams_BTT: Tensor) -> list[Block]:
    return [(grams_BTT[:, rows, columns], rows.start, columns.stop) for rows, columns in _places(grams_BTT)]


def _at_once(factor_BTD: Tensor) -> Iterable[Block]:
    return _cut(product(factor_BTD, factor_BTD.mT))


def _by_record(factor_BTD: Tensor) -> Iterable[Block]:
    grams_BTT = factor_BTD.new_empty(*factor_BTD.shape[:2], factor_BTD.shape[1])
    for factor_TD, gram_TT in zip(factor_BTD.detach(), grams_BTT, strict=True):
        torch.mm(factor_TD, factor_TD.T, out=gram_TT)
    return _cut(grams_BTT)


WAYS: list[Callable[[Tensor], Iterable[Block]]] = [_at_once, _in_strips, _by_record]

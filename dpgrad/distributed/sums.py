"""The clipped sums of one logical batch, on their way to the ranks that own them.

Parameters are reduced in buckets, in one fixed order on every rank, whichever of them its records
used. A bucket's reduction runs while the next bucket's sums are computed.
"""

import math
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from dpgrad.distributed.topology import Topology, part, size
from dpgrad.forms import Total, Weights, wide

_BUCKET_VALUES, _STAGE_VALUES = 1 << 23, 1 << 28


class _Bucket:
    """Parameters of which every rank holds all. They are reduced once, after the last microbatch."""

    def __init__(self, topology: Topology, indices: list[int]) -> None:
        self.topology, self.indices = topology, indices
        self.shapes = {index: topology.places[index].shape for index in indices}
        first = topology.parameters[indices[0]]
        self.options: dict[str, Any] = {"dtype": wide(first.dtype), "device": first.device}
        self.written: set[int] = set()
        self.flat: Tensor | None = None
        self.views: dict[int, Tensor] = {}
        self.work: Any = None
        self.reduced = False

    def target(self, index: int) -> tuple[Tensor, bool]:
        if self.flat is None:
            counts = [math.prod(shape) for shape in self.shapes.values()]
            self.flat = torch.empty(sum(counts), **self.options)
            pieces = zip(self.indices, self.flat.split(counts), strict=True)
            self.views = {i: piece.view(self.shapes[i]) for i, piece in pieces}
        fresh = index not in self.written
        self.written.add(index)
        return self.views[index], fresh

    def done(self, index: int) -> None:
        """The parameter's sum over this microbatch is complete."""

    def launch(self, last: bool) -> None:
        if not last or self.reduced:
            return
        self.reduced = True
        for index in set(self.indices) - self.written:
            self.target(index)[0].zero_()
        for group in (self.topology.shards, self.topology.replicas):
            if size(group) > 1:
                self.wait()
                self.work = dist.all_reduce(self.flat, group=group, async_op=True)

    def wait(self) -> None:
        if self.work is not None:
            self.work.wait()
            self.work = None

    def results(self) -> dict[int, Tensor]:
        self.launch(last=True)
        self.wait()
        return self.views


class _ShardedBucket(_Bucket):
    """One FSDP2 unit. Row r of `packed` holds what rank r is to receive."""

    def __init__(self, topology: Topology, indices: list[int], defer: bool) -> None:
        super().__init__(topology, indices)
        self.defer, self.ranks = defer, size(topology.shards)
        self.dims = {index: topology.places[index].shard_dim or 0 for index in indices}
        self.padded, self.spans, self.width = {}, {}, 0
        for index, shape in self.shapes.items():
            dim = self.dims[index]
            self.padded[index] = (*shape[:dim], -(-shape[dim] // self.ranks), *shape[dim + 1 :])
            self.spans[index] = slice(self.width, self.width + math.prod(self.padded[index]))
            self.width = self.spans[index].stop
        self.packed: Tensor | None = None
        self.received: Tensor | None = None

    def target(self, index: int) -> tuple[Tensor, bool]:
        fresh = index not in self.views
        if fresh:
            self.views[index] = torch.empty(self.shapes[index], **self.options)
        return self.views[index], fresh

    def _slot(self, index: int) -> Tensor:
        if self.packed is None:
            self.packed = torch.empty(self.ranks, self.width, **self.options)
        return self.packed[:, self.spans[index]].view(self.ranks, *self.padded[index])

    def done(self, index: int) -> None:
        if index not in self.views:
            return
        whole, dim, slot = self.views.pop(index), self.dims[index], self._slot(index)
        if missing := self.ranks * self.padded[index][dim] - whole.shape[dim]:
            whole = F.pad(whole, [0, 0] * (whole.ndim - dim - 1) + [0, missing])
        pieces = whole.unflatten(dim, (self.ranks, -1)).movedim(dim, 0)
        (slot.add_ if index in self.written else slot.copy_)(pieces)
        self.written.add(index)

    def launch(self, last: bool) -> None:
        if self.reduced or (self.defer and not last):
            return
        self.reduced = last
        for index in set(self.indices) - self.written:
            self._slot(index).zero_()
        assert self.packed is not None
        self.received = torch.empty(self.width, **self.options)
        reduce_scatter = (
            getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        )  # In 2.11.
        self.work = reduce_scatter(
            self.received, self.packed.view(-1), group=self.topology.shards, async_op=True
        )
        self.packed, self.written = None, set()

    def wait(self) -> None:
        if self.received is None:
            return
        super().wait()
        self.flat = self.received if self.flat is None else self.flat.add_(self.received)
        self.received = None
        if self.reduced:
            self._reduce_replicas()

    def _reduce_replicas(self) -> None:
        if size(self.topology.replicas) > 1:
            self.work = dist.all_reduce(self.flat, group=self.topology.replicas, async_op=True)

    def results(self) -> dict[int, Tensor]:
        if self.defer:
            self.launch(last=True)
        self.wait()
        if not self.reduced:
            self._reduce_replicas()
        super().wait()
        assert self.flat is not None
        return {
            index: self.flat[self.spans[index]]
            .view(self.padded[index])
            .narrow(dim, 0, len(part(self.shapes[index][dim], self.topology.shards)))
            for index, dim in self.dims.items()
        }


class LocalSums:
    """The sums of one process. Nothing is reduced, so the last terms can wait for the noise."""

    def __init__(self, topology: Topology, indices: list[int]) -> None:
        self._topology, self._order = topology, indices[::-1]
        self._totals = {index: Total(None) for index in indices}

    def stages(self) -> Iterator[list[int]]:
        return _stages(self._topology, self._order)

    def begin(self, *, last: bool) -> None:
        pass

    def target(self, index: int) -> tuple[Tensor, bool]:
        total = self._totals[index]
        if total.so_far is not None:
            return total.so_far, False
        parameter, shape = self._topology.parameters[index], self._topology.places[index].shape
        total.so_far = torch.empty(shape, dtype=wide(parameter.dtype), device=parameter.device)
        return total.so_far, True

    def leave(self, index: int, rows: Tensor, weights: Weights) -> None:
        """Let the weighted sum of `rows` be part of the result, without adding it up."""
        self._totals[index].waiting = rows, weights

    def done(self, index: int) -> None:
        pass

    def end(self) -> None:
        pass

    def results(self) -> Iterator[tuple[int, Total]]:
        for index in self._order:
            if self._totals[index].so_far is None and self._totals[index].waiting is None:
                self.target(index)[0].zero_()
            yield index, self._totals.pop(index)


class ReducedSums:
    """For each microbatch: `begin`, then `target` and `done` for parameters in any order, then `end`."""

    def __init__(self, topology: Topology, indices: list[int], *, defer: bool) -> None:
        self._topology, self._buckets = topology, _buckets(topology, indices, defer)
        self._bucket_of = {index: bucket for bucket in self._buckets for index in bucket.indices}
        self._in_flight: deque[_Bucket] = deque()
        self.begin(last=False)

    def stages(self) -> Iterator[list[int]]:
        """The parameters in the order that suits the reductions, in lists that may be summed together."""
        return (stage for bucket in self._buckets for stage in _stages(self._topology, bucket.indices))

    def begin(self, *, last: bool) -> None:
        self._last = last
        self._waiting = deque(self._buckets)
        self._done: set[int] = set()

    def target(self, index: int) -> tuple[Tensor, bool]:
        """The tensor to which a parameter's sum is added, and whether it is still uninitialised."""
        return self._bucket_of[index].target(index)

    def done(self, index: int) -> None:
        self._bucket_of[index].done(index)
        self._done.add(index)
        while self._waiting and self._done.issuperset(self._waiting[0].indices):
            bucket = self._waiting.popleft()
            if isinstance(bucket, _ShardedBucket):
                self._drain()  # So at most two units are unsharded: one in flight, and one being summed.
                self._in_flight.append(bucket)
            bucket.launch(self._last)

    def end(self) -> None:
        for index in self._bucket_of:
            if index not in self._done:
                self.done(index)
        self._drain()

    def _drain(self) -> None:
        while self._in_flight:
            self._in_flight.popleft().wait()

    def results(self) -> Iterator[tuple[int, Total]]:
        """This rank's part of each parameter's sum over all microbatches and ranks.

        Each is let go as it is handed over, so that it is freed once its gradient is made.
        """
        buckets, self._buckets, self._bucket_of = deque(self._buckets), [], {}
        while buckets:
            for index, total in buckets.popleft().results().items():
                yield index, Total(total.contiguous())


Sums = LocalSums | ReducedSums


def sums_for(topology: Topology, indices: list[int], *, defer: bool) -> Sums:
    return LocalSums(topology, indices) if topology.size == 1 else ReducedSums(topology, indices, defer=defer)


def _stages(topology: Topology, indices: list[int]) -> Iterator[list[int]]:
    """A stage's sums are all made before its forms are freed. That pays only where it saves launches."""
    most = _STAGE_VALUES if topology.parameters[0].is_cuda else 0
    stage: list[int] = []
    values = 0
    for index in indices:
        values += (count := math.prod(topology.places[index].shape))
        if stage and values > most:
            yield stage
            stage, values = [], count
        stage.append(index)
    yield stage


def _buckets(topology: Topology, indices: list[int], defer: bool) -> list[_Bucket]:
    """Last layers first, as backward meets them."""
    groups: dict[tuple[Any, ...], list[int]] = {}
    values = 0
    for index in indices:
        place, parameter = topology.places[index], topology.parameters[index]
        sharded = place.shard_dim is not None and size(topology.shards) > 1
        values += 0 if sharded else math.prod(place.shape)
        key = place.unit if sharded else values // _BUCKET_VALUES
        groups.setdefault((sharded, key, wide(parameter.dtype), parameter.device), []).append(index)
    return [
        _ShardedBucket(topology, members[::-1], defer) if key[0] else _Bucket(topology, members[::-1])
        for key, members in reversed(groups.items())
    ]

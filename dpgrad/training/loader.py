"""The loader that `make_private` returns."""

import itertools
import weakref
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils import data

from dpgrad import trees
from dpgrad.distributed import Topology
from dpgrad.errors import PrivacyError, require_count
from dpgrad.flow import Scope, watch
from dpgrad.flow.places import lines_of_callers
from dpgrad.mechanism.sampling import Draw, Microbatch, Population
from dpgrad.mechanism.shares import Share, shares, single_units
from dpgrad.training import accelerated, tracing
from dpgrad.training.collation import Collated
from dpgrad.training.fetching import Fetcher, Request, as_it_is
from dpgrad.training.supply import Supply

KEPT_OPTIONS = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
)


@dataclass(frozen=True)
class Cut:
    """A draw is split between the ranks, and into microbatches: of `limit` rows, or of one unit `alone`."""

    rank: int = 0
    ranks: int = 1
    limit: int | None = None
    pad: bool = False
    alone: bool = False

    def __post_init__(self) -> None:
        if self.limit is not None:
            require_count("max_physical_batch_size", self.limit)
        elif self.pad:
            raise ValueError("pad_batches=True needs a size to pad to. Pass max_physical_batch_size too.")

    def require_room(self, population: Population) -> None:
        if self.limit is not None and population.most_records > self.limit:
            raise PrivacyError(
                f"max_records_per_user={population.most_records} is above the microbatch size of "
                f"{self.limit}, and a user's records must be clipped in one microbatch. Lower it, or raise "
                "max_physical_batch_size (per_device_train_batch_size in the Trainer)."
            )


class Microbatches:
    """A batch sampler. An empty share gets the first record, to be run as padding."""

    def __init__(self, supply: Supply, cut: Cut) -> None:
        cut.require_room(supply.sampling.population)
        self.supply, self.cut = supply, cut

    def __len__(self) -> int:
        return self.supply.sampling.steps_per_epoch

    def __iter__(self) -> Iterator[list[int]]:
        return (request.indices for request in self.epoch(deque(maxlen=0)))

    def epoch(
        self, notes: deque[tuple[Draw, int, int, Share]], again: Draw | None = None
    ) -> Iterator[Request]:
        """Each microbatch's records. Its draw, part, parts and share are added to `notes`."""
        cut = self.cut
        for draw in self.supply.epoch(again):
            own = (
                single_units(draw, cut.rank, cut.ranks)
                if cut.alone
                else shares(draw, cut.rank, cut.ranks, cut.limit)
            )
            for part, share in enumerate(own):
                notes.append((draw, part, len(own), share))
                yield self.request(draw, share.records, part)

    def request(self, draw: Draw, records: list[int], name: object) -> Request:
        seed = self.supply.randomness.seed("fetching", draw.turn.number, name, self.cut.rank)
        return Request(list(records) or [self.supply.sampling.population.first], seed)


class _Workers:
    """An ordinary loader, which serves one pass at a time. Its batches come in the order of `notes`."""

    def __init__(self, loader: data.DataLoader[Any], microbatches: Microbatches) -> None:
        options: dict[str, Any] = {name: getattr(loader, name) for name in KEPT_OPTIONS}
        options["collate_fn"], cut = as_it_is, microbatches.cut
        fetcher: Any = Fetcher(loader.dataset, loader.collate_fn, cut.limit if cut.pad else None)
        self._microbatches, self.source, self._requests = microbatches, loader.collate_fn, _Requests()
        self._loader = data.DataLoader(fetcher, None, sampler=self._requests, **options)

    def epoch(self, again: Draw | None) -> Iterator[tuple[Collated, Microbatch]]:
        notes: deque[tuple[Draw, int, int, Share]] = deque()
        self._requests.current = self._microbatches.epoch(notes, again)
        for made in self._loader:
            draw, part, parts, share = notes.popleft()
            paddings, declared = (made.layout.paddings, made.layout.declared) if made.layout else ((), False)
            sizes = draw, part, parts, made.records, len(share.records)
            yield made, Microbatch(*sizes, paddings, self._microbatches.cut.pad, share.units, declared)


class _Requests:
    current: Iterator[Request]

    def __iter__(self) -> Iterator[Request]:
        return self.current


class PrivateLoader(data.DataLoader[Any]):
    """Yields microbatches. Its length counts draws, and its `batch_size` is a draw's expected size."""

    def __init__(
        self,
        original: data.DataLoader[Any],
        microbatches: Microbatches,
        topology: "weakref.ref[Topology] | None" = None,
    ) -> None:
        options = {name: getattr(original, name) for name in KEPT_OPTIONS}
        super().__init__(original.dataset, batch_sampler=microbatches, **options)
        size = round(microbatches.supply.sampling.batch_size, 9)
        vars(self)["batch_size"] = int(size) if size == int(size) else size
        self._microbatches, self._topology = microbatches, topology
        self._idle: _Workers | None = None
        self._places_batches, self._was_measured = is_prepared(original), False
        microbatches.supply.passes.prepared |= self._places_batches

    @property
    def sample_rate(self) -> float:
        """The chance of each record, or user, to be in a logical batch."""
        return self._microbatches.supply.sampling.rate

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Otherwise `Accelerator.prepare` would rebuild the loader, and split the ranks' shares again."""
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        """`prepare` ends with this, and its caller expects batches on the model's device."""
        if topology := self._topology and self._topology():
            accelerated.require_parallel(topology, prepared=True)
        self._places_batches = self._microbatches.supply.passes.prepared = True

    def __len__(self) -> int:
        self._was_measured = True
        return len(self._microbatches)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return (batch for batch, _ in handed_out(self))


def is_prepared(loader: data.DataLoader[Any]) -> bool:
    """Whether it has been through Accelerate's `prepare`."""
    return loader._places_batches if isinstance(loader, PrivateLoader) else accelerated.is_loader(loader)


def microbatches_of(loader: PrivateLoader) -> Microbatches:
    return loader._microbatches


def with_cut(loader: PrivateLoader, cut: Cut) -> PrivateLoader:
    """A loader over the same draws, in other microbatches."""
    return PrivateLoader(loader, Microbatches(loader._microbatches.supply, cut), loader._topology)


def with_limit(loader: PrivateLoader, limit: int) -> PrivateLoader:
    return with_cut(loader, replace(loader._microbatches.cut, limit=limit))


def collated(
    loader: PrivateLoader, again: Draw | None = None
) -> Generator[tuple[Collated, Microbatch], None, None]:
    """One pass, without traces. A pass that begins during another has workers of its own."""
    workers, loader._idle = loader._idle, None
    if workers is None or not loader.persistent_workers or workers.source is not loader.collate_fn:
        workers = _Workers(loader, loader._microbatches)
    try:
        yield from workers.epoch(again)
    finally:
        loader._idle = loader._idle or (workers if loader.persistent_workers else None)


def single_records(loader: PrivateLoader, draw: Draw, copies: int | None = None) -> Iterator[Collated]:
    """Some of this rank's records in the draw, each alone and without end. They lie far apart in it."""
    microbatches, fetcher = loader._microbatches, Fetcher(loader.dataset, loader.collate_fn, copies)
    own = [
        r
        for share in shares(draw, microbatches.cut.rank, microbatches.cut.ranks, None)
        for r in share.records
    ]
    for turn in itertools.count():
        place = -1 if turn == 1 else int(turn * 0.618 % 1 * len(own))
        yield fetcher[microbatches.request(draw, own and [own[place]], ("alone", turn))]


def on_device(batch: Any, device: torch.device) -> Any:
    def moved(leaf: Any) -> Any:
        movable = isinstance(leaf, (Tensor, PackedSequence))
        return leaf.to(device, non_blocking=device.type == "cuda") if movable else leaf

    return trees.mapped(moved, batch)


def handed_out(
    loader: PrivateLoader, *, owned: bool = False, places: bool = False
) -> Generator[tuple[Any, Scope], None, None]:
    """One pass: each batch with its scope, which is watched from then on.

    `owned` says that the library runs the loss, and `places` that it wants the batch on the model's device.
    """
    supply, count = loader._microbatches.supply, 0
    own, again = supply.passes.begin()
    batches = collated(loader, again)
    origin = lines_of_callers()
    try:
        while True:
            watch.resume(wholly=True)
            with watch.paused():
                supply.require_same_records()
                if (found := next(batches, None)) is None:
                    break
                made, microbatch = found
                if (places or loader._places_batches) and (
                    topology := loader._topology and loader._topology()
                ):
                    made.batch = on_device(made.batch, topology.device)
                scope = Scope(
                    microbatch.rows, loader._microbatches.cut.ranks, supply.program, microbatch, owned=owned
                )
                scope.origin = origin
                tracing.trace(made, scope)
                supply.passes.hand_out(own, scope)
                watch.begin(scope, None if owned else own)
            count += 1
            yield made.batch, scope
        supply.passes.finish(own)
    finally:
        watch.leave(own)
        with watch.paused():
            batches.close()
        supply.passes.leave(
            own, after_its_length=not owned and loader._was_measured and count == len(loader._microbatches)
        )

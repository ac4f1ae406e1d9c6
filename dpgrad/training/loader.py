"""The loader that `make_private` returns."""

import itertools
import math
import sys
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils import data

from dpgrad import accelerated, trees
from dpgrad.checks import collation
from dpgrad.checks.collation import Collated
from dpgrad.checks.dry_runs import SingleRecords
from dpgrad.checks.flow import Scope, watch
from dpgrad.checks.flow.places import lines_of_callers
from dpgrad.distributed import Topology
from dpgrad.errors import PrivacyError, require_count
from dpgrad.mechanism.sampling import LogicalBatch, Microbatch, Population
from dpgrad.mechanism.shares import Share, put_in_order, shares, single_units
from dpgrad.opacus_members import Guarded
from dpgrad.training.fetching import Fetched, Request, TolerantFetcher, as_it_is
from dpgrad.training.ordering import Lengths
from dpgrad.training.source import BatchSource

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
_T = TypeVar("_T")
_LEFT_OUT = (
    "A record could not be read, and is left out of its batch. The step is taken all the same, so that no "
    "record decides which steps are."
)
_NO_BATCH = (
    "A batch could not be made even from those of its records that can be read, and skipping it would let "
    "them decide which steps are taken. Mend the data set or collate_fn, and begin the loop again."
)


class FailedRead(NamedTuple):
    """A pass yields it before the microbatch, since a generator that raised could not go on."""

    error: Exception
    logical_batch: LogicalBatch


class Resumable(Iterator[_T]):
    """Raises each failed read, and can be asked again afterwards, as torch's iterator can."""

    def __init__(self, items: Generator[Any, None, None], pick: Callable[[Any], _T]) -> None:
        self._items, self._pick, self.close = items, pick, items.close

    def __next__(self) -> _T:
        try:
            if isinstance(item := next(self._items), FailedRead):
                raise item.error
            return self._pick(item)
        finally:
            del self  # A traceback must not keep the pass alive.


def batches_of(items: Generator[tuple[Any, Any] | FailedRead, None, None]) -> Iterator[Any]:
    return Resumable(items, lambda item: item[0])


class _Note(NamedTuple):
    logical_batch: LogicalBatch
    part: int
    parts: int
    share: Share
    seed: bytes


@dataclass(frozen=True)
class Cut:
    """How a logical batch is cut: between the ranks, then into `limit` rows, or `one_unit` at a time."""

    rank: int = 0
    ranks: int = 1
    limit: int | None = None
    pad: bool = False
    one_unit: bool = False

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


class Microbatches(Guarded):
    """A batch sampler. An empty share gets the first record, to be run as padding."""

    def __init__(self, source: BatchSource, cut: Cut) -> None:
        cut.require_room(source.sampling.population)
        self.source, self.cut = source, cut

    def __len__(self) -> int:
        return self.source.sampling.steps_per_epoch

    def __iter__(self) -> Iterator[list[int]]:
        return (request.indices for request in self.epoch(deque(maxlen=0)))

    def epoch(
        self,
        notes: deque[_Note],
        again: LogicalBatch | None = None,
        lengths: Lengths | None = None,
    ) -> Iterator[Request]:
        """Each microbatch's records. What else is known of it is added to `notes`."""
        cut = self.cut
        alike = lengths is not None and (lengths.stored or cut.ranks == 1)
        for logical_batch in self.source.epoch(again):
            if (
                lengths is not None
                and alike
                and (cut.ranks > 1 or logical_batch.records > (cut.limit or math.inf))
            ):
                put_in_order(logical_batch, lengths, cut.ranks)
            own = (
                single_units(logical_batch, cut.rank, cut.ranks)
                if cut.one_unit
                else shares(logical_batch, cut.rank, cut.ranks, cut.limit, None if alike else lengths)
            )
            for part, share in enumerate(own):
                request = self.request(logical_batch, share.records, part)
                notes.append(_Note(logical_batch, part, len(own), share, request.seed))
                yield request

    def request(self, logical_batch: LogicalBatch, records: list[int], name: object) -> Request:
        seed = self.source.randomness.seed("fetching", logical_batch.index.number, name, self.cut.rank)
        return Request(list(records) or [self.source.sampling.population.first], seed)


class _Workers:
    """An ordinary loader, which serves one pass at a time. Its batches come in the order of `notes`."""

    def __init__(self, loader: data.DataLoader[Any], microbatches: Microbatches) -> None:
        options: dict[str, Any] = {name: getattr(loader, name) for name in KEPT_OPTIONS}
        options["collate_fn"], cut = as_it_is, microbatches.cut
        fetcher: Any = TolerantFetcher(loader.dataset, loader.collate_fn, cut.limit if cut.pad else None)
        self._microbatches, self.source, self._requests = microbatches, loader.collate_fn, _Requests()
        self._loader = data.DataLoader(fetcher, None, sampler=self._requests, **options)

    def epoch(
        self, again: LogicalBatch | None, lengths: Lengths | None
    ) -> Iterator[tuple[Collated, Microbatch] | FailedRead]:
        notes, told = deque[_Note](), self._microbatches.source.told
        self._requests.current = self._microbatches.epoch(notes, again, lengths)
        arrivals, error = iter(self._loader), None
        while True:
            try:
                fetched: Fetched | None = next(arrivals, None)
            except RuntimeError as failure:  # After a timeout, torch goes on waiting for the same batch.
                if not self._loader.timeout:
                    raise
                yield FailedRead(error := failure, notes[0].logical_batch)
                continue
            if fetched is None and not notes:
                return
            logical_batch, part, parts, share, seed = notes.popleft()
            if fetched is None or fetched.seed != seed:
                raise PrivacyError(_NO_BATCH) from error
            if fetched.error is not None and logical_batch not in told:
                told.add(logical_batch)
                yield FailedRead(fetched.error, logical_batch)
            if (made := fetched.made) is None:
                raise PrivacyError(_NO_BATCH) from fetched.error
            if len(fetched.kept) < len(share.records):
                warnings.warn(_LEFT_OUT, stacklevel=2)
                share = share.only(fetched.kept)
            paddings, declared = (
                (made.contents.paddings, made.contents.declared) if made.contents else ((), False)
            )
            sizes = logical_batch, part, parts, made.records, len(share.records)
            yield made, Microbatch(*sizes, paddings, self._microbatches.cut.pad, share.units, declared)


class _Requests:
    current: Iterator[Request]

    def __iter__(self) -> Iterator[Request]:
        return self.current


class PrivateLoader(data.DataLoader[Any]):
    """Yields microbatches. Its length counts logical batches, and `batch_size` is their expected size."""

    def __init__(
        self,
        original: data.DataLoader[Any],
        microbatches: Microbatches,
        topology: "weakref.ref[Topology] | None" = None,
    ) -> None:
        options = {name: getattr(original, name) for name in KEPT_OPTIONS}
        super().__init__(original.dataset, batch_sampler=microbatches, **options)
        size = round(microbatches.source.sampling.batch_size, 9)
        vars(self)["batch_size"] = int(size) if size == int(size) else size
        self._microbatches, self._topology = microbatches, topology
        self._idle: _Workers | None = None
        self._lengths = Lengths.of(original, microbatches.source.randomness)
        self._places_batches, self._was_measured = is_prepared(original), False
        microbatches.source.passes.prepared |= self._places_batches

    @property
    def sample_rate(self) -> float:
        """The chance of each record, or user, to be in a logical batch."""
        return self._microbatches.source.sampling.rate

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Otherwise `Accelerator.prepare` would rebuild the loader, and split the ranks' shares again."""
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        """`prepare` ends with this, and its caller expects batches on the model's device."""
        if topology := self._topology and self._topology():
            accelerated.require_parallel(topology, prepared=True)
        self._places_batches = self._microbatches.source.passes.prepared = True

    def __len__(self) -> int:
        self._was_measured = True
        return len(self._microbatches)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return batches_of(_handed_out(self))


def is_prepared(loader: data.DataLoader[Any]) -> bool:
    """Whether it has been through Accelerate's `prepare`."""
    return loader._places_batches if isinstance(loader, PrivateLoader) else accelerated.is_loader(loader)


def microbatches_of(loader: PrivateLoader) -> Microbatches:
    return loader._microbatches


def _with_cut(loader: PrivateLoader, cut: Cut) -> PrivateLoader:
    """A loader over the same logical batches, in other microbatches."""
    return PrivateLoader(loader, Microbatches(loader._microbatches.source, cut), loader._topology)


def with_limit(loader: PrivateLoader, limit: int) -> PrivateLoader:
    return _with_cut(loader, replace(loader._microbatches.cut, limit=limit))


def collated(
    loader: PrivateLoader, again: LogicalBatch | None = None
) -> Generator[tuple[Collated, Microbatch] | FailedRead, None, None]:
    """One pass, without traces. A pass that begins during another has workers of its own."""
    workers, loader._idle = loader._idle, None
    if workers is None or not loader.persistent_workers or workers.source is not loader.collate_fn:
        workers = _Workers(loader, loader._microbatches)
    try:
        yield from workers.epoch(again, loader._lengths)
    finally:
        loader._idle = loader._idle or (workers if loader.persistent_workers else None)


def on_device(batch: Any, device: torch.device) -> Any:
    def moved(leaf: Any) -> Any:
        movable = isinstance(leaf, (Tensor, PackedSequence))
        return leaf.to(device, non_blocking=device.type == "cuda") if movable else leaf

    return trees.mapped(moved, batch)


def _handed_out(
    loader: PrivateLoader, *, owned: bool = False, places: bool = False
) -> Generator[tuple[Any, Scope] | FailedRead, None, None]:
    """One pass: each batch with its scope, which is watched from then on.

    `owned` says that the library runs the loss, and `places` that it wants the batch on the model's device.
    """
    source, count = loader._microbatches.source, 0
    own, again = source.passes.begin()
    batches = collated(loader, again)
    origin, found = lines_of_callers(), None
    is_finalizing = sys.is_finalizing  # Python ends an unfinished pass after it has emptied the modules.
    try:
        while True:
            watch.resume(wholly=True)
            with watch.paused():
                source.require_same_records()
                if (found := next(batches, None)) is None:
                    break
            count += 1
            if isinstance(found, FailedRead):
                yield found
                continue
            with watch.paused():
                made, microbatch = found
                if (places or loader._places_batches) and (
                    topology := loader._topology and loader._topology()
                ):
                    made.batch = on_device(made.batch, topology.device)
                scope = Scope(
                    microbatch.rows, loader._microbatches.cut.ranks, source.program, microbatch, owned=owned
                )
                scope.origin = origin
                collation.trace(made, scope)
                source.passes.hand_out(own, scope)
                watch.begin(scope, None if owned else own)
            yield made.batch, scope
        source.resume_at(0)
        source.passes.finish(own)
    finally:
        if not is_finalizing():
            watch.leave(own)
            with watch.paused():
                batches.close()
            if isinstance(found, FailedRead) and (
                first := source.passes.owed_before(own, found.logical_batch)
            ):
                source.again(first)  # So a loop that is begun again makes as many steps as without it.
            whole = not owned and loader._was_measured and count == len(loader._microbatches)
            source.passes.leave(own, after_its_length=whole)


class BatchStream:
    """A loader's logical batches one by one, for a caller whose epochs need not line up with the loader's.

    With a `device`, the batches are moved there.
    """

    def __init__(self, loader: PrivateLoader, device: torch.device | None) -> None:
        self._given = self._loader = loader  # The second has the microbatches that are wanted now.
        self._device, self._source = device, loader._microbatches.source
        self._limit = loader._microbatches.cut.limit
        self._pass: Resumable[tuple[Any, Scope]] | None = None
        self._next: tuple[Any, Scope] | None = None
        self._scope: Scope | None = None  # Of the last microbatch that was fetched.
        self._begun: LogicalBatch | None = None

    @property
    def limit(self) -> int | None:
        """The most records in a microbatch."""
        return self._limit

    def peek(self) -> tuple[Any, Scope]:
        """The next microbatch, which stays the next."""
        while self._next is None:
            places = self._device is not None
            self._pass = self._pass or Resumable(_handed_out(self._loader, owned=True, places=places), tuple)
            self._next = next(self._pass, None)
            if self._next is None:
                self._pass = None
        self._scope = self._next[1]
        return self._next

    def begin(self, *, one_unit: bool) -> LogicalBatch:
        """The next logical batch. Each of its microbatches may have to be `one_unit`."""
        self._begun, cut = None, self._given._microbatches.cut
        cut = replace(cut, limit=self._limit, pad=cut.pad and not one_unit, one_unit=one_unit)
        if cut != self._loader._microbatches.cut:
            self.close()
            self._loader = _with_cut(self._given, cut)
        begun = self._begun = self.peek()[1].microbatch.logical_batch
        return begun

    def microbatches(self) -> Iterator[tuple[Any, Scope]]:
        """Those of the logical batch that was begun."""
        while True:
            (batch, scope), self._next = self.peek(), None
            yield batch, scope
            if scope.microbatch.last:
                return

    def single_records(self) -> SingleRecords:
        logical_batch, loader, microbatches = self._begun, self._loader, self._loader._microbatches
        assert logical_batch is not None

        def fetch(copies: int | None) -> Iterator[Collated]:
            """Without end, and far apart in the logical batch."""
            fetcher, cut = TolerantFetcher(loader.dataset, loader.collate_fn, copies), microbatches.cut
            own = shares(logical_batch, cut.rank, cut.ranks, None)[0].records
            for turn in itertools.count():
                place = -1 if turn == 1 else int(turn * 0.618 % 1 * len(own))
                fetched = fetcher[microbatches.request(logical_batch, own and [own[place]], ("alone", turn))]
                if (made := fetched.made) is None:
                    raise PrivacyError(_NO_BATCH) from fetched.error
                yield (
                    made if self._device is None else replace(made, batch=on_device(made.batch, self._device))
                )

        return SingleRecords(logical_batch, self._source.program, fetch)

    def halve(self, rows: float) -> int:
        """From now on, microbatches have at most half so many rows, or one user's. Gives that limit."""
        self._limit = max(math.ceil(rows / 2), self._source.sampling.population.most_records)
        return self._limit

    def close(self, *, again: bool = False) -> None:
        """End the pass over the loader. With `again`, the next begins with the same logical batch."""
        running, scope, begun = self._pass, self._scope, self._begun
        self._pass = self._next = self._scope = self._begun = None
        if running is not None:
            running.close()
        if scope is not None:
            watch.end(scope)
        if again and begun is not None:
            self._source.again(begun)

"""The loader that `make_private` returns."""

import operator
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch.utils import data

from dpgrad import trees
from dpgrad.distributed import Topology
from dpgrad.errors import PrivacyError, require_count
from dpgrad.mechanism.sampling import Draw, Microbatch, Population
from dpgrad.mechanism.shares import Share, shares
from dpgrad.training import accelerated
from dpgrad.training.collation import Collated, Collation
from dpgrad.training.fetching import fetchers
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
    """How a draw is split: between the ranks, and into microbatches of at most `limit` rows."""

    rank: int = 0
    ranks: int = 1
    limit: int | None = None
    pad: bool = False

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
        return self.epoch(deque(maxlen=0))

    def epoch(self, notes: deque[tuple[Draw, int, int, Share]]) -> Iterator[list[int]]:
        """Each microbatch's indices. Its draw, part, parts and share are added to `notes`."""
        cut, filler = self.cut, self.supply.sampling.population.first
        for draw in self.supply.epoch():
            own = shares(draw, cut.rank, cut.ranks, cut.limit)
            for part, share in enumerate(own):
                notes.append((draw, part, len(own), share))
                yield list(share.records) or [filler]


class _Workers:
    """An ordinary loader, which serves one pass at a time. Its batches come in the order of `notes`."""

    def __init__(self, loader: data.DataLoader[Any], microbatches: Microbatches) -> None:
        options, cut = {name: getattr(loader, name) for name in KEPT_OPTIONS}, microbatches.cut
        self._grouped = microbatches.supply.sampling.population.most_records > 1
        rows = cut.limit if cut.pad else None
        collation = partial(Collation, rows=rows, in_order=self._grouped)
        dataset, options["collate_fn"] = fetchers(loader.dataset, loader.collate_fn, collation)
        self._microbatches, self.source = microbatches, loader.collate_fn
        self._loader = data.DataLoader(dataset, batch_sampler=_Indices(), **options)

    def epoch(self) -> Iterator[tuple[Any, Microbatch]]:
        notes: deque[tuple[Draw, int, int, Share]] = deque()
        indices: Any = self._loader.batch_sampler
        cut = self._microbatches.cut
        indices.current = self._microbatches.epoch(notes)
        for made in self._loader:
            draw, part, parts, share = notes.popleft()
            fixed = cut.pad and made.records == cut.limit
            units = _units_by_row(share, made) if self._grouped else None
            sizes = draw, part, parts, made.records, len(share.records)
            layout = made.paddings, fixed, units, made.declared, made.second
            yield made.batch, Microbatch(*sizes, *layout, cut.ranks)


def _units_by_row(share: Share, made: Collated) -> tuple[int, ...]:
    units = share.units or ()
    if len(set(units)) in (0, 1, len(units)):  # Any order gives the same groups.
        return units
    if made.items is None:
        raise PrivacyError(
            "With user_ids, each row must be traced to its record, but the records could not be recognised "
            "in what collate_fn made of them: it changes them at random, lets one depend on the others, or "
            "does not give each one row. If it keeps their order, call `dpgrad.declare_rows(items)` in it. "
            "Otherwise declare the item of each row. Pass the very items that the loader gave it, not copies."
        )
    return tuple(units[item] for item in made.items)


class _Indices:
    current: Iterator[list[int]]

    def __iter__(self) -> Iterator[list[int]]:
        return self.current


class PrivateLoader(data.DataLoader[Any]):
    """Yields marked microbatches. Its length counts draws, and its `batch_size` is a draw's expected size."""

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
        microbatches.supply.habits.prepared |= self._places_batches

    @property
    def sample_rate(self) -> float:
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
        self._places_batches = self._microbatches.supply.habits.prepared = True

    def __len__(self) -> int:
        self._was_measured = True
        return len(self._microbatches)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return (batch for batch, _ in with_microbatches(self))


def is_prepared(loader: data.DataLoader[Any]) -> bool:
    """Whether it has been through Accelerate's `prepare`."""
    return loader._places_batches if isinstance(loader, PrivateLoader) else accelerated.is_loader(loader)


def microbatches_of(loader: PrivateLoader) -> Microbatches:
    return loader._microbatches


def with_limit(loader: PrivateLoader, limit: int) -> PrivateLoader:
    """A loader over the same draws, in microbatches of at most `limit` rows."""
    whole = loader._microbatches
    cut = replace(whole.cut, limit=limit)
    return PrivateLoader(loader, Microbatches(whole.supply, cut), loader._topology)


def collated(loader: PrivateLoader) -> Iterator[tuple[Any, Microbatch]]:
    """One pass, without marks. A pass that begins during another has workers of its own."""
    workers, loader._idle = loader._idle, None
    if workers is None or not loader.persistent_workers or workers.source is not loader.collate_fn:
        workers = _Workers(loader, loader._microbatches)
    try:
        yield from workers.epoch()
    finally:
        loader._idle = loader._idle or (workers if loader.persistent_workers else None)


def with_microbatches(loader: PrivateLoader) -> Iterator[tuple[Any, Microbatch]]:
    """One pass: what the loader yields, each with what it is."""
    supply, epoch, count = loader._microbatches.supply, object(), 0
    try:
        for batch, microbatch in collated(loader):
            if loader._places_batches and (topology := loader._topology and loader._topology()):
                batch = trees.with_tensors(operator.methodcaller("to", topology.device), batch)
            count += 1
            yield supply.matcher.hand_out(batch, microbatch, epoch), microbatch
    except GeneratorExit:
        supply.habits.left_at(microbatch, loader._was_measured and count == len(loader._microbatches))
        raise
    finally:
        supply.matcher.end(epoch)

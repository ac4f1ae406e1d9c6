"""Thin adapters that let a script written for Opacus 1.6 run with new import lines."""

import inspect
import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

from dpgrad.distributed import shard
from dpgrad.errors import PrivacyError, require_choice, require_count, require_number
from dpgrad.grad_sample import GradSampleModule
from dpgrad.grad_sample.tickets import Tickets
from dpgrad.grad_sample.tracker import Tracker
from dpgrad.optimizer import DPOptimizer
from dpgrad.randomness import Randomness, new_key
from dpgrad.sampling.loader import _KEPT_OPTIONS, Microbatches, PrivateLoader, sampler_for

__all__ = [
    "DPGRU",
    "DPLSTM",
    "DPRNN",
    "BatchMemoryManager",
    "DPDataLoader",
    "DPMultiheadAttention",
    "DifferentiallyPrivateDistributedDataParallel",
    "FSDP2Wrapper",
    "wrap_data_loader",
]

DPRNN, DPGRU, DPLSTM, DPMultiheadAttention = nn.RNN, nn.GRU, nn.LSTM, nn.MultiheadAttention


class GhostCriterion:
    """A criterion whose result is the mean, or the sum, of one term for each record.

    A record's term is the mean (or sum) of its own elements, leaving out ignored targets. Class weights
    scale the elements and stay out of the divisor, where they would couple the records.
    """

    def __init__(self, criterion: Callable[..., Tensor], loss_reduction: str) -> None:
        self.criterion, self.loss_reduction = criterion, loss_reduction
        self._tracker: Tracker | None = None

    def watch(self, model: GradSampleModule) -> None:
        """From now on, compare the number of terms with the number of records that `model` ran on."""
        self._tracker = model._tracker

    def __call__(self, *args: Any, shape: Sequence[int] | None = None, **kwargs: Any) -> Tensor:
        """`shape` starts with `(records, tokens)`, for inputs that were flattened to one row a token."""
        losses = self._unreduced(*args, **kwargs)
        flattened = shape is not None and len(shape) > 1 and len(losses) == shape[0] * shape[1]
        if shape is not None and flattened:
            losses = losses.unflatten(0, tuple(shape[:2]))
        if self.loss_reduction == "sum":
            return losses.sum()
        target = kwargs.get("target", args[1] if len(args) > 1 else None)
        ignored = getattr(self.criterion, "ignore_index", kwargs.get("ignore_index", -100))
        counted = torch.ones_like(losses, dtype=torch.bool)
        if isinstance(target, Tensor) and not target.is_floating_point() and target.numel() == losses.numel():
            counted = target.reshape(losses.shape) != ignored
        self._require_rows(losses, stated=flattened)
        counts_B = counted[..., None].flatten(1).sum(1).clamp(min=1)
        return (losses[..., None].flatten(1).sum(1) / counts_B).sum() / max(len(losses), 1)

    def _unreduced(self, *args: Any, **kwargs: Any) -> Tensor:
        criterion: Any = self.criterion
        if hasattr(criterion, "reduction"):
            reduction, criterion.reduction = criterion.reduction, "none"
            try:
                losses = criterion(*args, **kwargs)
            finally:
                criterion.reduction = reduction
        elif "reduction" in inspect.signature(criterion).parameters:
            losses = criterion(*args, **kwargs, reduction="none")
        else:
            losses = criterion(*args, **kwargs)
        if not isinstance(losses, Tensor) or losses.ndim == 0:
            raise PrivacyError(
                "The criterion did not return a loss for each record, so it may couple them. Give it a "
                '`reduction` attribute and honour "none", or have it return a tensor of shape [records].'
            )
        return losses

    def _require_rows(self, losses: Tensor, *, stated: bool) -> None:
        batch = None if self._tracker is None else self._tracker._open
        if self._tracker is None or batch is None or batch.stepped or not losses.requires_grad:
            return
        may_be_time_first = self._tracker.inputs.dim == 1 and math.prod(losses.shape[1:]) == batch.rows > 1
        if len(losses) != batch.rows or (may_be_time_first and not stated):
            raise PrivacyError(
                f"The criterion gave losses of shape {tuple(losses.shape)} for {batch.rows} records, and "
                "cannot tell which are whose. Flatten its inputs with the records first, and pass "
                "shape=(records, tokens)."
            )


def ghost_criterion(criterion: Callable[..., Any] | None, loss_reduction: str) -> GhostCriterion:
    """The criterion that `make_private` returns in Opacus's ghost modes."""
    require_choice("loss_reduction", loss_reduction, ("mean", "sum"))
    if isinstance(criterion, GhostCriterion):
        criterion = criterion.criterion
    if criterion is None:
        criterion = nn.CrossEntropyLoss(reduction=loss_reduction)
    if not callable(criterion):
        raise TypeError(f"criterion must be callable, but is a {type(criterion).__name__}.")
    if (own := getattr(criterion, "reduction", loss_reduction)) not in (loss_reduction, "none"):
        raise ValueError(
            f"The criterion has reduction={own!r}, but loss_reduction is {loss_reduction!r}. Pass the same "
            "to both."
        )
    return GhostCriterion(criterion, loss_reduction)


class Hooks:
    """A handle on a model that is private without a wrapper. Go on calling the model itself."""

    def __init__(self, wrapper: GradSampleModule) -> None:
        self._wrapper, self._module = wrapper, wrapper._module

    @property
    def per_sample_gradient_norms(self) -> Tensor:
        return self._wrapper.per_sample_gradient_norms

    def set_grad_sample_to_none(self) -> None:
        self._wrapper._tracker.discard()

    def cleanup(self) -> None:
        """Leave the model as it was before `make_private`."""
        self._wrapper.to_standard_module()

    remove_hooks = cleanup


def hooks_of(model: GradSampleModule) -> Hooks:
    """What `make_private` returns first with `wrap_model=False`."""
    return Hooks(model)


class DPDataLoader(PrivateLoader):
    """Draws each record with probability `sample_rate`. `make_private` takes it, and keeps that rate.

    Used without an engine, an empty draw is a batch of no rows. With `distributed`, every rank must
    build it, and each gets its share of one draw. Other keyword arguments are `DataLoader`'s.
    """

    def __init__(
        self,
        dataset: Dataset[Any],
        *,
        sample_rate: float,
        drop_last: bool = False,
        generator: torch.Generator | None = None,
        distributed: bool = False,
        batch_first: bool = True,
        rand_on_empty: bool = False,
        **options: Any,
    ) -> None:
        if unknown := options.keys() - set(_KEPT_OPTIONS):
            raise TypeError(f"DPDataLoader got an unexpected keyword argument {min(unknown)!r}.")
        rate = require_number("sample_rate", sample_rate, at_most=1)
        template = DataLoader(dataset, **options)
        count = len(sampler_for(template, Randomness(new_key(), secure=False), poisson=True).population)
        self._set_up(template, rate * count, generator, distributed, batch_first)

    @classmethod
    def from_data_loader(
        cls,
        data_loader: DataLoader[Any],
        *,
        distributed: bool = False,
        generator: torch.Generator | None = None,
        batch_first: bool = True,
        rand_on_empty: bool = False,
    ) -> "DPDataLoader":
        """A loader over the same records, whose expected batch size is `data_loader`'s."""
        loader = cls.__new__(cls)
        loader._set_up(data_loader, None, generator, distributed, batch_first)
        return loader

    def _set_up(
        self,
        template: DataLoader[Any],
        batch_size: float | None,
        generator: torch.Generator | None,
        distributed: bool,
        batch_first: bool,
    ) -> None:
        keys = [new_key(generator)]
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)
        if distributed:
            dist.broadcast_object_list(keys)
        randomness = Randomness(keys[0], secure=False)
        sampler = sampler_for(template, randomness, poisson=True)
        if batch_size is not None:
            sampler = type(sampler)(sampler.population, batch_size, randomness)
        super().__init__(template, Microbatches(sampler, rank, ranks, None, pad=False), Tickets())
        self.distributed, self._record_dim = distributed, 0 if batch_first else 1

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return (batch for batch, _ in _without_padding(super().__iter__(), self._tickets, self._record_dim))


def _without_padding(batches: Iterator[Any], tickets: Tickets, dim: int) -> Iterator[tuple[Any, bool]]:
    """Each batch, and whether it ends its draw. No engine would give a padding row its weight of 0."""
    for batch in batches:
        ticket = tickets._open[-1]
        yield batch if ticket.real else _emptied(batch, dim), ticket.last


def _emptied(batch: Any, dim: int) -> Any:
    """A collated batch of one record, without that record."""
    if isinstance(batch, Tensor) and batch.ndim:
        return batch.narrow(min(dim, batch.ndim - 1), 0, 0)
    if isinstance(batch, Mapping):
        return type(batch)({key: _emptied(value, dim) for key, value in batch.items()})  # type: ignore[call-arg]
    if isinstance(batch, (list, tuple)):
        if len(batch) == 1 and isinstance(batch[0], (str, bytes, int, float)):
            return batch[:0]
        fields = [_emptied(field, dim) for field in batch]
        return type(batch)(*fields) if hasattr(batch, "_fields") else type(batch)(fields)
    raise PrivacyError(
        f"A draw was empty, and a batch that holds a {type(batch).__name__} cannot be made empty. Collate "
        "into tensors, or pass the loader to make_private."
    )


class _SignallingLoader:
    """Microbatches for a `DPOptimizer` that no engine tells where a logical batch ends."""

    def __init__(self, loader: DataLoader[Any], limit: int, optimizer: DPOptimizer) -> None:
        if loader.batch_sampler is None:
            raise ValueError("The loader has no batches to split. Give it a batch_size or a batch_sampler.")
        self.dataset, self._loader, self._limit, self._optimizer = loader.dataset, loader, limit, optimizer

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        self._optimizer._sum.reset()  # What a loop left half done must not join the next logical batch.
        for batch, last in self._microbatches():
            self._optimizer._skips.clear()
            self._optimizer.signal_skip_step(not last)
            yield batch

    def _microbatches(self) -> Iterator[tuple[Any, bool]]:
        loader = self._loader
        if isinstance(loader, DPDataLoader):
            split = _split(loader, self._limit)
            return _without_padding(iter(split), split._tickets, loader._record_dim)
        ends: deque[bool] = deque()

        def parts() -> Iterator[list[int]]:
            for records in loader.batch_sampler or ():
                for start in range(0, max(len(records), 1), self._limit):
                    ends.append(start + self._limit >= len(records))
                    yield records[start : start + self._limit]

        options = {name: getattr(loader, name) for name in _KEPT_OPTIONS}
        return (
            (batch, ends.popleft()) for batch in DataLoader(self.dataset, batch_sampler=parts(), **options)
        )


def _split(loader: PrivateLoader, limit: int) -> PrivateLoader:
    whole = loader._microbatches
    parts = Microbatches(whole.sampler, whole.rank, whole.ranks, limit, pad=whole.pad)
    return PrivateLoader(loader, parts, loader._tickets)


def wrap_data_loader(*, data_loader: DataLoader[Any], max_batch_size: int, optimizer: DPOptimizer) -> Any:
    """`data_loader` in microbatches of at most `max_batch_size` records. Its length counts draws."""
    limit = require_count("max_physical_batch_size", max_batch_size)
    if not isinstance(optimizer, DPOptimizer):
        raise TypeError(f"optimizer must be a DPOptimizer, but is a {type(optimizer).__name__}.")
    tracker = optimizer._tracker
    own = isinstance(data_loader, PrivateLoader) and not isinstance(data_loader, DPDataLoader)
    if tracker.tickets is not (data_loader._tickets if own else None):  # type: ignore[attr-defined]
        raise PrivacyError(
            "The loader and the optimizer are not from the same make_private, so the sampling is not what "
            "is accounted. Pass the two that it returned."
        )
    tracker.largest_batch = limit
    return _split(data_loader, limit) if own else _SignallingLoader(data_loader, limit, optimizer)  # type: ignore[arg-type]


class BatchMemoryManager:
    """`wrap_data_loader` as a context manager. `make_private(max_physical_batch_size=)` does the same."""

    def __init__(
        self, *, data_loader: DataLoader[Any], max_physical_batch_size: int, optimizer: DPOptimizer
    ) -> None:
        self.data_loader, self.optimizer = data_loader, optimizer
        self.max_physical_batch_size = max_physical_batch_size

    def __enter__(self) -> Any:
        return wrap_data_loader(
            data_loader=self.data_loader,
            max_batch_size=self.max_physical_batch_size,
            optimizer=self.optimizer,
        )

    def __exit__(self, *exception: object) -> None:
        """Drop a logical batch that the loop left half done."""
        self.optimizer._sum.reset()
        self.optimizer._skips.clear()


class DifferentiallyPrivateDistributedDataParallel(DistributedDataParallel):
    """torch's DDP. Its forward pass does not communicate, so one rank can evaluate alone."""

    def __init__(self, model: nn.Module) -> None:
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel.__init__).parameters
        options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
        super().__init__(model, **options)


def FSDP2Wrapper(
    model: nn.Module,
    *,
    mp_policy: MixedPrecisionPolicy | None = None,
    opacus_high_precision_layers: Sequence[type[nn.Module]] = (),
) -> nn.Module:
    """`shard(model)`. Layers of the types in `opacus_high_precision_layers` compute in the default dtype."""
    policy, precise = mp_policy or MixedPrecisionPolicy(), tuple(opacus_high_precision_layers)
    if not precise:
        return shard(model, mp_policy=policy)
    # Only a unit casts its inputs, so here each layer is a unit. Tied weights stay in the root.
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    for layer in list(_layers(model)):
        if all(uses[parameter] == 1 for parameter in layer.parameters()):
            full = MixedPrecisionPolicy(torch.get_default_dtype(), output_dtype=policy.param_dtype)
            fully_shard(layer, mp_policy=full if isinstance(layer, precise) else policy)
    fully_shard(model, mp_policy=policy)
    return model


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost submodules that have parameters of their own and a `forward`."""
    for child in module.children():
        if list(child.parameters(recurse=False)) and type(child).forward is not nn.Module.forward:
            yield child
        else:
            yield from _layers(child)

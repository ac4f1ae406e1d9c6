"""Keeps metrics of the training set, which have no noise, from steering the run or entering a checkpoint."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import Subset, SubsetRandomSampler

from dpgrad.errors import PrivacyError

_PUBLIC = {"epsilon", "epoch", "step"}
_REMEDY = "Monitor a validation metric on records that are not private, or 'step', 'epoch' or 'epsilon'."


def watched(trainer: Any) -> dict[str, str]:
    """The names of the metrics that something goes by, each with what does."""
    found = {
        c.monitor: type(c.scheduler).__name__ for c in trainer.lr_scheduler_configs if c.reduce_on_plateau
    }
    for callback in trainer.callbacks:
        if isinstance(callback, (EarlyStopping, ModelCheckpoint)) and callback.monitor is not None:
            found[callback.monitor] = type(callback).__name__
        if isinstance(callback, ModelCheckpoint):
            names = re.findall(r"\{(.*?)[:}]", callback.filename or "")
            found.update(dict.fromkeys(names, "ModelCheckpoint's filename"))
    return found


def guarded(log: Callable[..., None], trainer: Any, hook: str, name: str, *args: Any, **kwargs: Any) -> None:
    """Stands in for the `log` of Lightning's training results."""
    for monitor, user in watched(trainer).items():
        if monitor in (name, f"{name}_step", f"{name}_epoch") and name not in _PUBLIC:
            raise PrivacyError(
                f"{user} goes by {monitor!r}, which is logged in training and has no noise. {_REMEDY}"
            )
    log(hook, name, *args, **kwargs)


def refuse_training_set(trainer: Any) -> None:
    """Validation on the training set is as private as training."""
    if trainer.val_dataloaders is None or trainer.train_dataloader is None:
        return
    loaders = trainer.val_dataloaders
    loaders = (loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)).flattened
    users = [f"{user} goes by {name!r}" for name, user in watched(trainer).items() if name not in _PUBLIC]
    if users and any(_share_records(loader, trainer.train_dataloader.loader) for loader in loaders):
        raise PrivacyError(f"{users[0]}, and validation runs on the training set, without noise. {_REMEDY}")


def _share_records(first: Any, second: Any) -> bool:
    (dataset, rows), (other, others) = _records_of(first), _records_of(second)
    if dataset is not other:
        return False
    return rows is None or others is None or not set(map(int, rows)).isdisjoint(map(int, others))


def _records_of(loader: Any) -> tuple[Any, Iterable[int] | None]:
    """The data set that a loader picks from, and the rows that it picks. None stands for all."""
    dataset, sampler = getattr(loader, "dataset", None), getattr(loader, "sampler", None)
    rows: Iterable[int] | None = sampler.indices if isinstance(sampler, SubsetRandomSampler) else None
    while isinstance(dataset, Subset):
        rows = dataset.indices if rows is None else map(dataset.indices.__getitem__, rows)
        dataset = dataset.dataset
    return dataset, rows

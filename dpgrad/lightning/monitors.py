"""Keeps metrics of the training set, which have no noise, from steering the run or entering a checkpoint."""

import re
from typing import Any

import numpy as np
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import SubsetRandomSampler

from dpgrad.errors import PrivacyError
from dpgrad.training.overlap import shared_records

PUBLIC = {"epsilon", "epoch", "step"}
REMEDY = "Monitor the loss that training_step returns, a validation metric on public records, or 'epsilon'."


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


def refuse_training_set(trainer: Any) -> None:
    """Validation on training records is as private as training, and has no noise."""
    if trainer.val_dataloaders is None or trainer.train_dataloader is None or not trainer.enable_validation:
        return
    loaders, training = trainer.val_dataloaders, trainer.train_dataloader.loader
    for loader in (loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)).flattened:
        dataset = getattr(loader, "dataset", None)
        if shared_records(training.dataset, dataset, (_rows_of(training), _rows_of(loader))):
            raise PrivacyError(
                "The validation set has records that are also in the training set, and its metrics would "
                "have no noise. Remove them from it, or evaluate with the callback's engine.evaluate."
            )


def _rows_of(loader: Any) -> Any:
    """None stands for all."""
    sampler = getattr(loader, "sampler", None)
    return np.asarray(sampler.indices, np.int64) if isinstance(sampler, SubsetRandomSampler) else None

"""What in the Trainer or in a module would be ignored or break the guarantee, each refused by name."""

from collections.abc import Iterator
from typing import Any, NoReturn

from lightning.pytorch import callbacks, plugins, strategies
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Subset

from dpgrad import torch_private
from dpgrad.errors import PrivacyError
from dpgrad.training.optimizer import DPOptimizer

NO_LOSS = (
    "training_step returned no loss, so the records would decide which steps are taken. Return one for every "
    "batch: a record with NaN does no harm."
)
LOOKED = "Only fit can iterate over trainer.train_dataloader. Yours is trainer.train_dataloader.loader."
SKIPPED = (
    "A batch was drawn but not trained on, as when on_train_batch_start returns -1, so the records could "
    "decide which steps are taken. End an epoch with limit_train_batches, and the run with max_steps. "
    f"{LOOKED}"
)
EDITED = (
    "on_train_batch_start changes the batch, but gets only an update's first microbatch, so other records "
    "would decide whose values change. Move that to on_after_batch_transfer, which gets every microbatch."
)
STRAY_BACKWARD = (
    "A hook ran a backward pass outside training_step, whose gradient would be neither clipped nor noised. "
    "Add that loss to the one that training_step returns."
)
RAN_AGAIN = (
    "The model ran again between backward and the optimizer's step, which drops the noised gradient. Run it "
    "under torch.no_grad(), or add that loss to the one that training_step returns."
)
OTHER_TRAINER = (
    "PrivacyCallback needs the Trainer of the `lightning` package. Import that and the LightningModule from "
    "lightning.pytorch, and not from pytorch_lightning."
)
REPEATED = (
    "The optimizer or optimizer_step ran the closure twice on one batch, which can be released only once. "
    "Use an optimizer that takes one gradient a step."
)
_LARGER = "For a larger batch, raise the loader's batch_size and set max_physical_batch_size."
_TUNE = "Tune on data that is not private."
_CALLBACKS = {
    callbacks.BatchSizeFinder: f"chooses the sampling rate by the records' memory. {_LARGER}",
    callbacks.LearningRateFinder: f"chooses the learning rate by losses that have no noise. {_TUNE}",
    callbacks.GradientAccumulationScheduler: f"joins batches that may hold the same record. {_LARGER}",
    callbacks.SpikeDetection: "stops and lists batches by their losses, which have no noise. Remove it.",
    callbacks.ModelPruning: "replaces parameters while they train. Prune before fit or after it.",
}
_STRATEGIES = (strategies.SingleDeviceStrategy, strategies.DDPStrategy)
_PRECISIONS = (plugins.Precision, plugins.MixedPrecision, plugins.DoublePrecision, plugins.HalfPrecision)


def refuse(problems: Iterator[str]) -> None:
    if message := "\n".join(problems):
        raise PrivacyError(message)


def in_trainer(trainer: Any, module: Any) -> Iterator[str]:
    """What shows before anything is set up."""
    yield from _in_strategy(trainer.strategy)
    yield from in_step(trainer)
    for callback in trainer.callbacks:
        for kind, problem in _CALLBACKS.items():
            if isinstance(callback, kind):
                yield f"The callback {kind.__name__} {problem}"
    if trainer.overfit_batches:
        yield "overfit_batches repeats the same batches, and private training draws its own. Remove it."
    if trainer.reload_dataloaders_every_n_epochs:
        yield (
            "reload_dataloaders_every_n_epochs can change the records and the sampling rate under a planned "
            "budget. Remove it, or call fit once for each loader."
        )
    if torch_private.detects_anomalies(trainer):
        yield "detect_anomaly stops by what the records hold, and at the NaN of the checks. Remove it."
    if torch_private.has_compiled_steps(module):
        yield (
            "torch.compile on the LightningModule compiles its loss, which can then be neither checked nor "
            "taken per record. Compile its blocks, each with block.compile()."
        )
    if not module.automatic_optimization:
        yield (
            "automatic_optimization=False, which several optimizers need too, leaves the steps to the "
            "module. Return the loss and use one optimizer, or write the loop with PrivacyEngine."
        )
    if is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True):
        yield "training_step takes dataloader_iter, and so picks its own batches. Let it take the batch."


def _in_strategy(strategy: Any) -> Iterator[str]:
    precision = strategy.precision_plugin
    if type(strategy) not in _STRATEGIES:
        yield (
            f"The strategy {type(strategy).__name__} is not supported. Use one device or strategy='ddp', or "
            "shard the model yourself and train with PrivacyEngine."
        )
    elif isinstance(strategy, strategies.DDPStrategy):
        start_method, has_hook = torch_private.ddp_options(strategy)
        if start_method != "popen":
            yield (
                "ddp_spawn, ddp_fork and ddp_notebook bring the weights back from their processes without "
                "the privacy that was spent. Use strategy='ddp'."
            )
        if has_hook:
            yield "ddp_comm_hook would not run, because dpgrad reduces the gradients itself. Remove it."
    if getattr(precision, "scaler", None) is not None:
        yield (
            "precision='16-mixed' scales the loss and skips steps by what the records hold, without noise. "
            "Use 'bf16-mixed'."
        )
    elif type(precision) not in _PRECISIONS and type(strategy) in _STRATEGIES:
        yield f"The plugin {type(precision).__name__} is not supported. Use precision='bf16-mixed'."


def in_step(trainer: Any) -> Iterator[str]:
    """What a callback or a hook can change at any time."""
    if trainer.accumulate_grad_batches != 1:
        yield f"accumulate_grad_batches joins batches that may hold the same record. Remove it. {_LARGER}"


def in_loader(loader: Any) -> Iterator[str]:
    if not isinstance(loader, DataLoader):
        yield (
            f"The training data is a {type(loader).__name__}, but private training samples from one "
            "DataLoader. Join several data sets with torch.utils.data.ConcatDataset."
        )
    elif isinstance(loader.sampler, DistributedSampler):
        yield (
            "The loader's DistributedSampler cannot be honoured: the ranks share one logical batch. Remove "
            "it, and give every rank the whole data set, and the batch size over all ranks."
        )


def in_hyperparameters(trainer: Any) -> Iterator[str]:
    """`save_hyperparameters()` takes every argument of `__init__`, the data included."""
    dataset = trainer.train_dataloader.dataset
    counts = {len(dataset)}
    while isinstance(dataset, Subset):
        counts.add(len(dataset := dataset.dataset))  # type: ignore[arg-type]
    for owner in (trainer.lightning_module, trainer.datamodule):
        for name, value in getattr(owner, "hparams", {}).items():
            shape = (len(value),) if isinstance(value, (list, tuple)) else getattr(value, "shape", None)
            by_record = isinstance(shape, tuple) and counts.intersection(shape[:1])
            if by_record or isinstance(value, (Dataset, DataLoader)):
                yield (
                    f"The hyperparameter {name!r} is a data set, or has an entry for each record, and "
                    f"checkpoints would save it without noise. Call save_hyperparameters(ignore=[{name!r}])."
                )


def in_optimizer(trainer: Any) -> Iterator[str]:
    if isinstance(trainer.optimizers[0], DPOptimizer):
        yield "configure_optimizers returns a private optimizer. Return a plain one, and drop make_private."


def gathering(*_: Any, **__: Any) -> NoReturn:
    raise PrivacyError(
        "training_step calls all_gather, by which one rank's records could change another's gradients. "
        "Remove it, or gather what you want to log in on_train_batch_end."
    )

"""Makes the Trainer's FSDP2 serve on any device, for a model that came sharded, and with any checkpoint."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin, is_peft_model
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.overrides import TorchFunctionMode
from transformers import Trainer
from transformers.trainer import FSDP_MODEL_NAME, OPTIMIZER_NAME, SCHEDULER_NAME
from transformers.training_args import ParallelMode

from dpgrad import trees
from dpgrad.checkpoint.contents import parameters_of
from dpgrad.distributed import storage
from dpgrad.hf import fsdp_files


class ShardingTrainer(Trainer):
    """Knows nothing of privacy."""

    model: Any
    is_fsdp_enabled: bool

    def create_accelerator_and_postprocess(self) -> None:
        if self.args.fsdp and self.args.parallel_mode != ParallelMode.DISTRIBUTED:  # The Trainer would stop.
            warnings.warn("fsdp is turned off, as one process has nothing to shard over.", stacklevel=2)
            self.args.fsdp, self.args.fsdp_plugin_args = False, None
        super().create_accelerator_and_postprocess()
        # The Trainer has a path of its own for a model that `from_pretrained` sharded.
        self._by_user = is_sharded(self.model) and not _sharded_at_loading(self.model)
        if self._by_user and not isinstance(self.model, FSDPModule):
            raise ValueError(
                "Only a part of the model is sharded, as when an adapter is added after the sharding. Add "
                "it first and shard the whole model, or pass a plain model and set fsdp=True."
            )
        # Accelerate ignores `fsdp` on CPUs, and would wrap a model that is sharded already in DDP.
        if (self._by_user or (self.args.fsdp and self.args.world_size > 1)) and not self.is_fsdp_enabled:
            settings = self.args.fsdp_plugin_args or {"fsdp_version": 2, "state_dict_type": "FULL_STATE_DICT"}
            state, plugin = self.accelerator.state, FullyShardedDataParallelPlugin(**settings)
            if state.mixed_precision != "no":
                plugin.set_mixed_precision(state.mixed_precision)
            state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
            state.fsdp_plugin, self.is_fsdp_enabled = plugin, True
        if self.is_fsdp_enabled:
            self.accelerator.prepare = partial(_keeping_ties, self.accelerator.prepare)

    def compute_loss_context_manager(self) -> Any:
        """Accelerate leaves `bf16` to FSDP2's policy, which it can set only where it shards."""
        return self.accelerator.autocast() if self._by_user else super().compute_loss_context_manager()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """With a sharded `state_dict_type`, the Trainer would save nothing."""
        if not self.is_fsdp_enabled or _internal_call:
            return super().save_model(output_dir, _internal_call)
        plugin = self.accelerator.state.fsdp_plugin
        kind = plugin.state_dict_type
        plugin.state_dict_type = type(kind).FULL_STATE_DICT
        try:
            super().save_model(output_dir)
        finally:
            plugin.state_dict_type = kind

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """The Trainer would read only what a run in the same layout wrote."""
        folder = Path(resume_from_checkpoint)
        if fsdp_files.exists(folder, FSDP_MODEL_NAME):
            return self._load_fsdp_weights(folder)
        with self._loading_whole_weights(self.model):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        """It may be from before a resume, and so from another layout."""
        best = self.state.best_model_checkpoint
        if is_sharded(self.model) or fsdp_files.exists(Path(best), FSDP_MODEL_NAME):
            return ShardingTrainer._load_from_checkpoint(self, best)
        super()._load_best_model()

    def _load_fsdp_weights(self, folder: Path) -> None:
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        own = model.state_dict(keep_vars=True)
        stored = fsdp_files.read(folder, FSDP_MODEL_NAME, own)
        needed = [name for name, value in own.items() if value.requires_grad]
        load: Any = partial(model.load_state_dict, strict=False)
        if is_peft_model(model) and not stored.keys() >= set(needed):  # Accelerate may use PEFT's names.
            import peft

            adapter = {"adapter_name": model.active_adapter}
            needed = list(peft.get_peft_model_state_dict(model, save_embedding_layers=False, **adapter))
            load = partial(peft.set_peft_model_state_dict, model, **adapter)
        if missing := [name for name in needed if name not in stored]:
            raise ValueError(f"{folder} has no `{missing[0]}`. Build the model as that run did.")
        if getattr(model, "is_quantized", False):  # The entries that such weights add cannot be loaded.
            stored = {name: stored[name] for name in needed}
        with self._loading_whole_weights(model):
            load(stored)

    @contextlib.contextmanager
    def _loading_whole_weights(self, model: nn.Module) -> Iterator[None]:
        """Each rank takes its part of them. The Trainer would look for FSDP2's files."""

        def split(_: nn.Module, weights: dict[str, Any], *__: Any) -> None:
            own = model.state_dict()
            weights.update({name: storage.placed(value, own.get(name)) for name, value in weights.items()})

        enabled, self.is_fsdp_enabled = self.is_fsdp_enabled, False
        try:
            with model.register_load_state_dict_pre_hook(split):
                yield
        finally:
            self.is_fsdp_enabled = enabled

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Every layout lists the parameters in one order, whether by their numbers or by their names."""
        folder, name = Path(checkpoint or ""), Path(OPTIMIZER_NAME).stem
        if checkpoint is None or not (folder / SCHEDULER_NAME).is_file():
            return
        if fsdp_files.exists(folder, name):
            model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
            saved = fsdp_files.read(folder, name, model.state_dict())
        elif (folder / OPTIMIZER_NAME).is_file():
            saved = torch.load(folder / OPTIMIZER_NAME, "cpu", weights_only=True, mmap=True)
        else:
            return

        def placed(like: Tensor | None, value: Any) -> Any:  # As a copy, which no longer maps the file.
            return storage.placed(value, like).clone() if isinstance(value, Tensor) else value

        parameters, state = parameters_of(saved, self.optimizer), saved.get("state", {})
        state = {key: trees.mapped(partial(placed, parameters.get(key)), state[key]) for key in state}
        self.optimizer.load_state_dict({**saved, "state": state})
        self.lr_scheduler.load_state_dict(torch.load(folder / SCHEDULER_NAME, weights_only=True))


class ReadingWhole(TorchFunctionMode):
    """Gathers a sharded weight that is copied out. DPO does that to an adapter, and to hash a model."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.cpu or (func is Tensor.copy_ and not storage.is_sharded(args[0])):
            args = [value.full_tensor() if storage.is_sharded(value) else value for value in args]
        return func(*args, **(kwargs or {}))


def _keeping_ties(prepare: Callable[..., Any], *parts: Any, **options: Any) -> Any:
    """Accelerate shards the embedding and the head apart from the root, if the model names them.

    FSDP2 refuses that where further modules hold their weight, as T5's and BART's encoders and decoders do.
    """
    with contextlib.ExitStack() as stack:
        for model in (part for part in parts if hasattr(part, "get_input_embeddings")):
            with contextlib.suppress(NotImplementedError, AttributeError):
                ends = model.get_input_embeddings(), model.get_output_embeddings()
                weight = getattr(ends[0], "weight", None)
                others = (module for module in model.modules() if module not in ends)
                if any(own is weight for module in others for own in module.parameters(recurse=False)):
                    for name in ("get_input_embeddings", "get_output_embeddings"):
                        setattr(model, name, lambda: None)
                        stack.callback(delattr, model, name)
        return prepare(*parts, **options)


def finish_head(model: Any, _: Any, kwargs: dict[str, Any], __: Any) -> None:
    """A forward hook. Accelerate shards the head in a group, and TRL's fused head never calls it.

    torch 2.11 would wait for that call, and so never gather the group's weights again.
    """
    if kwargs.get("fused_lm_head") and not torch.is_grad_enabled():
        head = model.get_output_embeddings()
        if not storage.is_sharded(head.weight):
            head(head.weight.new_zeros(1, 1, head.in_features))


def is_sharded(model: nn.Module | None) -> bool:
    """With `model_init`, the Trainer has no model at first."""
    return model is not None and any(isinstance(module, FSDPModule) for module in model.modules())


def _sharded_at_loading(model: nn.Module) -> bool:
    flag = getattr(model, "is_distributed_loading_by_transformers", None)
    if flag is None and getattr(getattr(model, "config", None), "distributed_config", None):
        raise ValueError(
            "This version of transformers cannot save a model that from_pretrained has sharded. Upgrade it, "
            "or load a plain model and set fsdp=True."
        )
    return bool(flag)

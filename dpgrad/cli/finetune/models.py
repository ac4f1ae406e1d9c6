"""Loads and saves the model. Only the first rank ever holds all of it."""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import distribute_tensor

import dpgrad
from dpgrad.advice import facts_of
from dpgrad.cli.finetune.launch import is_first_rank, on_every_rank
from dpgrad.cli.finetune.output import keep_base
from dpgrad.cli.pretrained import float32_model, loading
from dpgrad.cli.problems import Problem


def checkpoint_activations(model: Any, options: dict[str, Any] | None = None) -> None:
    """transformers renamed the method after 5.17, and warns of the old name."""
    (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)(options)


class Model:
    """`module` is what trains: sharded, if there are ranks."""

    def __init__(self, options: argparse.Namespace, device: torch.device) -> None:
        self._options = options
        config = on_every_rank(self._load)
        if dist.is_initialized():
            with torch.device("meta"):
                skeleton = self._adapted(
                    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
                )
            self.module = self._sharded(self._tuned(skeleton), device)
        else:
            self.module = self._tuned(self._whole).to(device)
        self.module.train()

    def _load(self) -> Any:
        name = self._options.model
        with loading(self._options.model):
            config = transformers.AutoConfig.from_pretrained(name)
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(name)
            if is_first_rank():
                self._whole = self._adapted(float32_model(name))
        return config

    def facts(self) -> dict[str, Any]:
        """For the planner. On the first rank, before training."""
        return facts_of(self._whole)

    def vocabulary(self) -> list[int]:
        """The ids that stand for text."""
        tokenizer = self._tokenizer
        size = getattr(self.module.config.get_text_config(), "vocab_size", None) or len(tokenizer)
        markers = {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()}
        return [token for token in range(min(size, len(tokenizer))) if token not in markers]

    def _adapted(self, model: Any) -> Any:
        if not self._options.lora:
            return model
        import peft

        rank = self._options.lora
        return peft.get_peft_model(
            model, peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        )

    def _tuned(self, model: Any) -> Any:
        if self._options.checkpoint_activations:
            checkpoint_activations(model)
        if self._options.compile:
            for block in model.modules():
                if isinstance(block, transformers.GradientCheckpointingLayer):
                    # A block that checkpoints itself does not compile as a whole.
                    for part in block.children() if self._options.checkpoint_activations else [block]:
                        part.compile(dynamic=False)
        return model

    @torch.no_grad()
    def _sharded(self, skeleton: nn.Module, device: torch.device) -> Any:
        dtype = torch.bfloat16 if self._options.precision == "bf16" else None
        dpgrad.shard(
            skeleton, mp_policy=MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        )
        skeleton.to_empty(device=device)
        parameter: Any
        for name, parameter in skeleton.named_parameters():
            whole = torch.empty(parameter.shape, dtype=parameter.dtype, device=device)
            if is_first_rank():
                whole.copy_(self._whole.get_parameter(name))
            parameter.copy_(distribute_tensor(whole, parameter.device_mesh, parameter.placements))
        for name, buffer in skeleton.named_buffers():
            if is_first_rank():
                buffer.copy_(self._whole.get_buffer(name))
            dist.broadcast(buffer, 0)
        return skeleton

    @torch.no_grad()
    def gather(self) -> None:
        """Bring the trained weights to the first rank. Every rank calls it."""
        if dist.is_initialized():
            self.module.reshard()
            for name, parameter in self.module.named_parameters():
                if parameter.requires_grad:
                    whole = parameter.full_tensor()
                    if is_first_rank():
                        self._whole.get_parameter(name).copy_(whole)

    def save(self, folder: Path) -> None:
        """On the first rank, after `gather`."""
        model, options = self._whole, self._options
        if options.lora and not options.keep_adapter:
            model = model.merge_and_unload()
        for name, parameter in model.named_parameters():
            if not parameter.isfinite().all():
                raise Problem(
                    f"`{name}` holds NaN or inf after training, so no model was saved. Lower --lr, or check "
                    "the starting model, and give a new folder as --output."
                )
        if options.keep_adapter:
            config = model.active_peft_config
            config.task_type = "CAUSAL_LM"
            if os.path.isdir(options.model):  # It begins with a dot, so that it is never taken for an id.
                base = Path(options.model).absolute()
                near = base.is_relative_to(Path.cwd()) or not os.path.isabs(options.model)
                config.base_model_name_or_path = (
                    f"./{Path(os.path.relpath(base)).as_posix() if near else base.name}"
                )
                keep_base(options.output, base)
            model.save_pretrained(folder, save_embedding_layers=False)
        else:
            model.save_pretrained(folder)
        self._tokenizer.save_pretrained(folder)

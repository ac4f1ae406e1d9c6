"""Loads and saves the model. Only the first rank ever holds all of it."""

import argparse
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import distribute_tensor

import dpgrad
from dpgrad.cli.finetune.launch import is_first_rank, on_every_rank
from dpgrad.cli.problems import Problem


def checkpoint_activations(model: Any, options: dict[str, Any] | None = None) -> None:
    """transformers renamed the method after 5.17, and warns of the old name."""
    (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)(options)


class Model:
    """`module` is what trains: sharded, if there are ranks."""

    def __init__(self, options: argparse.Namespace, device: torch.device) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._options = options
        config = on_every_rank(self._load)
        self.positions = getattr(config, "max_position_embeddings", None)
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
        options = self._options
        try:
            config = transformers.AutoConfig.from_pretrained(options.model)
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
            if is_first_rank():
                whole = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
                self._whole = self._adapted(whole)
        except Exception as error:  # A damaged folder raises many kinds.
            cause = (str(error).strip() or repr(error)).splitlines()[0]
            raise Problem(
                f"Cannot load {options.model!r} as a causal language model. Give a Hugging Face id or a "
                f"folder as --model. ({cause})"
            ) from None
        return config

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
        """On the first rank, after `gather`. Adapters are merged into the weights."""
        (self._whole.merge_and_unload() if self._options.lora else self._whole).save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

"""The options of `Trainer` that would break the guarantee, each refused by name."""

from collections.abc import Iterator
from typing import Any

from torch.distributed.fsdp import CPUOffloadPolicy
from transformers import DataCollatorWithFlattening

from dpgrad.errors import PrivacyError

_FSDP2 = "Use FSDP2, with fsdp=True and fsdp_config={'version': 2}."
_OWN_LOOP = "Use DDP or FSDP2. For tensor parallelism, train with PrivacyEngine in your own loop."


def refuse(problems: Iterator[str]) -> None:
    if message := "\n".join(problems):
        raise PrivacyError(message)


def in_class(trainer: type) -> Iterator[str]:
    if bases := [base for base in trainer.__mro__ if base.__module__.startswith("trl.")]:
        yield (
            f"{trainer.__name__} joins PrivateTrainer with TRL's {bases[0].__name__}, whose packing, losses "
            "and metrics it does not guard. Use or subclass PrivateSFTTrainer, PrivateDPOTrainer or "
            "PrivateRewardTrainer."
        )


def in_arguments(args: Any) -> Iterator[str]:
    """What shows in `TrainingArguments` alone, before the Trainer acts on them."""
    optimizer = getattr(args.optim, "value", args.optim)
    if args.fp16 or args.mixed_precision not in (None, "no", "bf16"):
        yield (
            "fp16 (and fp8) training scales the loss and skips steps by what the records hold, without "
            "noise. Use bf16=True."
        )
    if args.deepspeed or args.deepspeed_plugin is not None:
        yield f"deepspeed reduces gradients and steps by itself, without clipping. {_FSDP2}"
    if args.fsdp and (args.fsdp_plugin_args or {}).get("fsdp_version") != 2:
        yield f"This fsdp_config asks for FSDP1 or XLA, which reduce gradients past the engine. {_FSDP2}"
    yield from _in_parallelism(args.parallelism_config)
    if args.ddp_static_graph:
        yield "ddp_static_graph makes DDP reduce gradients itself in the first step. Remove it."
    if args.auto_find_batch_size:
        yield (
            "auto_find_batch_size changes the sampling rate when a batch runs out of memory, which depends "
            "on its records. Lower per_device_train_batch_size, and raise gradient_accumulation_steps."
        )
    if args.train_sampling_strategy != "random":
        yield (
            f"train_sampling_strategy={args.train_sampling_strategy!r} (like group_by_length) chooses the "
            "batches, and private training draws its own. Remove it."
        )
    if args.accelerator_config.split_batches:
        yield "split_batches changes the meaning of the batch size, and so the sampling rate. Remove it."
    if args.use_liger_kernel:
        yield "use_liger_kernel fuses the output layer with a loss over all tokens of the batch. Remove it."
    if args.neftune_noise_alpha is not None:
        yield (
            "neftune_noise_alpha scales every record's embedding noise by the batch's longest record, which "
            "couples them. Remove it."
        )
    if optimizer in ("lomo", "adalomo") or optimizer.endswith("_layerwise"):
        yield f"optim={optimizer!r} updates weights during backward, before the noise. Choose another."
    if args.include_num_input_tokens_seen not in ("no", False):
        yield "include_num_input_tokens_seen stores an exact count of the sampled records' tokens. Remove it."
    if "underflow_overflow" in args.debug:
        yield "debug='underflow_overflow' prints activations, and stops by what the records hold. Remove it."


def in_trainer(trainer: Any) -> Iterator[str]:
    """What shows in the Trainer's other arguments, or came from `accelerate launch`."""
    args, accelerator, collator = trainer.args, trainer.accelerator, trainer.data_collator
    if trainer.is_deepspeed_enabled:
        yield f"deepspeed reduces gradients and steps by itself, without clipping. {_FSDP2}"
    if trainer.is_fsdp_enabled and not accelerator.is_fsdp2:
        yield f"Accelerate is set up for FSDP1, which reduces gradients past the engine. {_FSDP2}"
    if trainer.is_fsdp_enabled and isinstance(accelerator.state.fsdp_plugin.cpu_offload, CPUOffloadPolicy):
        yield "FSDP's cpu_offload is not supported. Remove it, and use activation checkpointing or LoRA."
    yield from _in_parallelism(accelerator.parallelism_config)
    if (getattr(trainer.model, "tp_size", None) or 1) > 1:
        yield f"The model was loaded with tensor parallelism, which the Trainer cannot serve. {_OWN_LOOP}"
    if accelerator.scaler is not None:
        yield "fp16 loss scaling skips steps by what the records hold, without noise. Use bf16=True."
    if args.n_gpu > 1:
        yield (
            f"One process sees {args.n_gpu} GPUs, so the Trainer would use DataParallel. Start it with "
            "torchrun, or show it one GPU with CUDA_VISIBLE_DEVICES."
        )
    if trainer.compute_loss_func is not None:
        yield (
            "compute_loss_func is meant to divide by the tokens of the whole batch, which couples the "
            "records. Remove it, or override compute_loss with a mean of per-record terms."
        )
    if isinstance(collator, DataCollatorWithFlattening) or getattr(collator, "padding_free", False):
        yield (
            f"The data_collator ({type(collator).__name__}) packs several records into one row, so they "
            "cannot be clipped apart. Use a collator that pads."
        )
    if trainer.privacy.private_eval and trainer.compute_metrics is not None:
        yield (
            "With private_eval only the loss is given, with noise, and compute_metrics would have none. "
            "Remove it, and call trainer.privacy_engine.evaluate for other metrics."
        )


def _in_parallelism(config: Any) -> Iterator[str]:
    if config is not None and getattr(config, "non_data_parallel_size", None) != 1:
        yield f"parallelism_config may only replicate and shard through the Trainer. {_OWN_LOOP}"

"""`dpgrad finetune` on a random Llama under FSDP2, with one rank on each GPU. It needs no network."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from safetensors import safe_open

from benchmarks.gpu.llama import FULL, LAYERS, NARROW, llama

_WEIGHT = "model.layers.0.mlp.up_proj.weight"


def save_model(folder: Path, device: torch.device) -> None:
    """With a tokenizer that takes each byte as a token."""
    sizes, layers = (FULL, LAYERS) if device.type == "cuda" else (NARROW | {"vocab_size": 272}, 1)
    with device:
        llama(sizes, layers, "bfloat16").save_pretrained(folder)
    symbols = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<end>"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({s: i for i, s in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")
    wrapped.save_pretrained(folder)


def weight_in(folder: Path) -> torch.Tensor:
    with safe_open(folder / "model.safetensors", "pt") as file:
        return file.get_tensor(_WEIGHT).float()


def run(device: torch.device, record: Callable[[str, Any], None]) -> None:
    ranks, steps = (torch.cuda.device_count(), 10) if device.type == "cuda" else (2, 2)
    with tempfile.TemporaryDirectory() as name:
        start, tuned = Path(name, "start"), Path(name, "tuned")
        save_model(start, device)
        # Under torchrun even a single rank is sharded, and has a process group.
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
        finetune = ["-m", "dpgrad", "finetune", "--model", start, "--output", tuned, "--precision", "bf16"]
        command = [sys.executable, *torchrun, "--nproc-per-node", ranks, *finetune, "--steps", steps]
        loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        began = time.monotonic()
        subprocess.run(list(map(str, command)), env=os.environ | loopback, check=True)
        report = json.loads((tuned / "privacy.json").read_text(encoding="utf-8"))
        moved = float((weight_in(tuned) - weight_in(start)).abs().mean())
    record(
        "finetune",
        {"ranks": ranks, "steps": steps, "epsilon": report["epsilon"], "seconds": time.monotonic() - began},
    )
    if not (0 < moved < 1 and report["epsilon"] <= 8):
        raise SystemExit(f"The weights moved by {moved} on average, at epsilon {report['epsilon']}.")

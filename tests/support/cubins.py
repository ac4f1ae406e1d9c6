"""Compiles the kernels for a card that is not there, and prints what each needs as JSON.

    python -m tests.support.cubins 90

The launchers run as they are, on empty CPU tensors of Llama's sizes and of ragged ones. So what is compiled
is what they would launch.
"""

import json
import re
import subprocess
import sys
import tempfile
import types
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import dpgrad.engine  # noqa: F401 - It imports every kernel.
from dpgrad import kernels
from dpgrad.forms import Total, Weights, ghost, normalised, sums
from dpgrad.forms.fused import launching
from dpgrad.mechanism.noise import philox

CARDS = {80: launching.Card(108, 163 << 10, 8), 90: launching.H100}


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def launch_all():
    for kernel in kernels.KERNELS:
        for arguments in (kernel.typical(empty), *kernel.awkward(empty)):
            kernel.by_triton(*arguments)
    weights = Weights(torch.ones(8))
    for rows, columns in [(8192, 2048), (1024, 2048), (512, 2048), (50257, 768), (768, 50257)]:
        left, right = empty(8, 512, rows), empty(8, 512, columns)
        for overwrite in (True, False):
            sums.OUTER_SUM.by_triton([torch.empty(rows, columns)], [left], [right], [weights], overwrite)
        sums.BUILT.by_triton(left[:1], right[:1])
        ghost.GHOST_NORMS.by_triton([left], [right])
    ghost.GHOST_NORMS.by_triton([empty(8, 48, 2048)], [empty(8, 48, 2048)])
    for width in (64, 768, 8192):
        for centred in (True, False):
            normalised.AFFINE.by_triton([empty(2, 64, width)], [empty(2, 64, width)], 1e-5, centred)
    sums.THIN.by_triton(*([empty(8, 512, width, dtype=torch.float32)] for width in (2048, 64)))
    rows = torch.empty(8, 4096), weights
    for total in (Total(torch.empty(4096)), Total(None, rows), Total(torch.empty(4096), rows)):
        philox.NOISE.by_triton([total], [([(1, 2, 3, 4)], 1.0)], torch.bfloat16)
    philox.NOISE.by_triton([total], [([(1, 2, 3, 4)], 1.0)] * 4, torch.bfloat16)


def compiled(capability):
    found, run = {}, triton.JITFunction.run

    def only_compile(self, *arguments, warmup, **options):
        kernel = run(self, *arguments, warmup=True, **options)
        found[kernel.hash] = kernel

    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        types.SimpleNamespace(
            get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )
    with (
        mock.patch.object(triton.JITFunction, "run", only_compile),
        mock.patch.object(launching, "H100", CARDS[capability]),
    ):
        launch_all()
    return list(found.values())


def needs(kernel):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
        code = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, path], text=True)
    figures = {name: int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK", "LOCAL")}
    return {
        "name": kernel.name,
        "registers": figures["REG"],
        "spilled": figures["STACK"] + figures["LOCAL"],
        "shared": kernel.metadata.shared,
        # The assembler may, without a word, wait for each of Hopper's products before it starts the next.
        "serialised": "HGMMA" in code and all("gsb0" in line for line in re.findall("HGMMA.*", code)),
        "tensor_cores": bool(re.search(r"mma\S*bf16", kernel.asm["ptx"])),
    }


if __name__ == "__main__":
    print(json.dumps([needs(kernel) for kernel in compiled(int(sys.argv[1]))]))

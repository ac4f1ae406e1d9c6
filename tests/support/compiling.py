"""Compiles a Llama's blocks, and counts the graphs."""

import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend


def compile_blocks(model, backend="aot_eager"):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    for block in model.model.layers:
        block.compile(fullgraph=True, dynamic=False, backend=counter)
    return counter


def with_fused_norms(model):
    for name, norm in list(model.named_modules()):
        if name.endswith("norm"):
            fused = nn.RMSNorm(len(norm.weight), norm.variance_epsilon)
            fused.weight = norm.weight
            model.set_submodule(name, fused)
    return model

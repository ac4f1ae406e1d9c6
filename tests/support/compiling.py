"""Compiles a Llama's blocks, and counts the graphs."""

import torch
from torch import nn


class Counter:
    """A backend that counts the graphs which it finished. AOTAutograd may restart one."""

    def __init__(self, backend):
        self.backend, self.frame_count = torch._dynamo.lookup_backend(backend), 0

    def __call__(self, graph, inputs):
        compiled = self.backend(graph, inputs)
        self.frame_count += 1
        return compiled


def compile_blocks(model, backend="aot_eager"):
    torch.compiler.reset()
    counter = Counter(backend)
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

"""Trial runs that leave no trace, and that chance does not disturb."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from dpgrad import torch_private
from dpgrad.grad_sample.taps.copies import OPENED, name_of

_DRAWS = {"rand", "rand_like", "randn", "randn_like", "uniform_", "normal_"}
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}


class WithoutChance(TorchFunctionMode):
    """Switches dropout off and makes common random draws constant, while the model stays in training mode."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), name_of(func)
        if func in OPENED:
            with self:
                return torch_private.body_of(func)(*args, **kwargs)
        if "dropout" in name or name in _RECURRENT or func is F.scaled_dot_product_attention:
            args = tuple(0.0 if isinstance(value, float) else value for value in args)
            kwargs.update((key, 0.0) for key in ("p", "dropout_p") if key in kwargs)
        if name in _DRAWS or name.startswith("bernoulli"):
            result = func(*args, **{**kwargs, "generator": None} if "generator" in kwargs else kwargs)
            result.detach().fill_(0.5 if name in _DRAWS else 1)
            return result
        return self.run(func, name, args, kwargs)

    def run(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)


@contextlib.contextmanager
def restoring(model: nn.Module, device: torch.device, seed: int = 0) -> Iterator[None]:
    """Seed every global random state, and put it and the model's buffers back afterwards."""
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    states = random.getstate(), np.random.get_state()
    accelerators = [] if device.type in ("cpu", "meta") else [device]
    try:
        with torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cuda"):
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            for accelerator in accelerators:
                state = torch.Generator(accelerator).manual_seed(seed).get_state()
                torch.get_device_module(accelerator).set_rng_state(state, accelerator)
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        for module, name, buffer, saved in buffers:
            if getattr(module, name) is not buffer:
                setattr(module, name, buffer)
            # An untouched buffer may be part of a graph that is still to be differentiated.
            if buffer.shape != saved.shape or not torch.equal(buffer, saved):
                buffer.data = saved

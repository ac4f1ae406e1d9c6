"""Models of a few lines, and data for them."""

import torch
from torch import nn


class Net(nn.Module):
    """A model made of a function `forward(self, ...)`, and the layers and parameters that it uses."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def sequences(records=5):
    generator = torch.Generator().manual_seed(3)
    return {"x": torch.randn(records, 6, 4, generator=generator, dtype=torch.float64)}


def squares(model, batch):
    """A mean of per-record terms, for any output with records in front."""
    return (model(*batch.values()) - 0.3).square().mean()

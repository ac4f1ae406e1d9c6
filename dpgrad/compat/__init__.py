"""Thin adapters that let a script written for Opacus 1.6 run with new import lines."""

from torch import nn

from dpgrad.compat.loaders import BatchMemoryManager, DPDataLoader, wrap_data_loader
from dpgrad.compat.parallel import DifferentiallyPrivateDistributedDataParallel, FSDP2Wrapper
from dpgrad.grad_sample.module import Hooks as Hooks  # Released pickles name it here.

__all__ = [
    "DPGRU",
    "DPLSTM",
    "DPRNN",
    "BatchMemoryManager",
    "DPDataLoader",
    "DPMultiheadAttention",
    "DifferentiallyPrivateDistributedDataParallel",
    "FSDP2Wrapper",
    "wrap_data_loader",
]

DPRNN, DPGRU, DPLSTM, DPMultiheadAttention = nn.RNN, nn.GRU, nn.LSTM, nn.MultiheadAttention

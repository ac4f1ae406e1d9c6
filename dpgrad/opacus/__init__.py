"""Thin adapters that let a script written for Opacus 1.6 run with new import lines."""

from torch.nn import GRU as DPGRU
from torch.nn import LSTM as DPLSTM
from torch.nn import RNN as DPRNN
from torch.nn import MultiheadAttention as DPMultiheadAttention

from dpgrad.opacus.loaders import BatchMemoryManager, DPDataLoader, wrap_data_loader
from dpgrad.opacus.parallel import DifferentiallyPrivateDistributedDataParallel, FSDP2Wrapper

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

"""Differentially private training for PyTorch."""

from dpgrad._version import __version__
from dpgrad.accounting import IAccountant, PLDAccountant, RDPAccountant, get_noise_multiplier
from dpgrad.distributed import clip_grad_norm_, shard
from dpgrad.engine import PrivacyEngine
from dpgrad.errors import PrivacyError
from dpgrad.forms import DenseForm, OuterForm, RowsForm
from dpgrad.grad_sample import GradSampleModule, ModuleValidator
from dpgrad.layers import (
    norm_grad_sample,
    register_form_sampler,
    register_grad_sampler,
    register_norm_sampler,
)
from dpgrad.optimizer import DPOptimizer

__all__ = [
    "DPOptimizer",
    "DenseForm",
    "GradSampleModule",
    "IAccountant",
    "ModuleValidator",
    "OuterForm",
    "PLDAccountant",
    "PrivacyEngine",
    "PrivacyError",
    "RDPAccountant",
    "RowsForm",
    "__version__",
    "clip_grad_norm_",
    "get_noise_multiplier",
    "norm_grad_sample",
    "register_form_sampler",
    "register_grad_sampler",
    "register_norm_sampler",
    "shard",
]

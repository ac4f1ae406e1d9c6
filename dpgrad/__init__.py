"""Differentially private training for PyTorch."""

from dpgrad._version import __version__
from dpgrad.accounting import *  # noqa: F403
from dpgrad.checking import check
from dpgrad.compat import *  # noqa: F403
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
from dpgrad.schedulers import *  # noqa: F403

__all__ = [
    "DPOptimizer",
    "DenseForm",
    "GradSampleModule",
    "ModuleValidator",
    "OuterForm",
    "PrivacyEngine",
    "PrivacyError",
    "RowsForm",
    "__version__",
    "check",
    "clip_grad_norm_",
    "norm_grad_sample",
    "register_form_sampler",
    "register_grad_sampler",
    "register_norm_sampler",
    "shard",
]

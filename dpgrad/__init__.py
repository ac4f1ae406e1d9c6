"""Differentially private training for PyTorch. Everything public is here, apart from frameworks' adapters.

Each name is imported when it is first used, so that the command starts without torch.
"""

from typing import TYPE_CHECKING

from dpgrad._version import __version__
from dpgrad.compat import lazy as _lazy
from dpgrad.compat import released as _released

if TYPE_CHECKING:
    from dpgrad.accounting import (
        IAccountant,
        PLDAccountant,
        PRVAccountant,
        RDPAccountant,
        create_accountant,
        get_noise_multiplier,
        register_accountant,
    )
    from dpgrad.accounting.auditing import audit
    from dpgrad.checking import check
    from dpgrad.compat import (
        DPGRU,
        DPLSTM,
        DPRNN,
        BatchMemoryManager,
        DifferentiallyPrivateDistributedDataParallel,
        DPDataLoader,
        DPMultiheadAttention,
        FSDP2Wrapper,
        wrap_data_loader,
    )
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
    from dpgrad.training.declared import declare_rows
    from dpgrad.training.optimizer import DPOptimizer
    from dpgrad.training.schedulers import (
        ExponentialGradClip,
        ExponentialNoise,
        LambdaGradClip,
        LambdaNoise,
        StepGradClip,
        StepNoise,
    )

__all__ = [
    "DPGRU",
    "DPLSTM",
    "DPRNN",
    "BatchMemoryManager",
    "DPDataLoader",
    "DPMultiheadAttention",
    "DPOptimizer",
    "DenseForm",
    "DifferentiallyPrivateDistributedDataParallel",
    "ExponentialGradClip",
    "ExponentialNoise",
    "FSDP2Wrapper",
    "GradSampleModule",
    "IAccountant",
    "LambdaGradClip",
    "LambdaNoise",
    "ModuleValidator",
    "OuterForm",
    "PLDAccountant",
    "PRVAccountant",
    "PrivacyEngine",
    "PrivacyError",
    "RDPAccountant",
    "RowsForm",
    "StepGradClip",
    "StepNoise",
    "__version__",
    "audit",
    "check",
    "clip_grad_norm_",
    "create_accountant",
    "declare_rows",
    "get_noise_multiplier",
    "norm_grad_sample",
    "register_accountant",
    "register_form_sampler",
    "register_grad_sampler",
    "register_norm_sampler",
    "shard",
    "wrap_data_loader",
]

_lazy.defer(
    __name__,
    {
        "dpgrad.accounting": "IAccountant PLDAccountant PRVAccountant RDPAccountant create_accountant "
        "get_noise_multiplier register_accountant",
        "dpgrad.accounting.auditing": "audit",
        "dpgrad.checking": "check",
        "dpgrad.compat": "DPGRU DPLSTM DPRNN BatchMemoryManager DifferentiallyPrivateDistributedDataParallel "
        "DPDataLoader DPMultiheadAttention FSDP2Wrapper wrap_data_loader",
        "dpgrad.distributed": "clip_grad_norm_ shard",
        "dpgrad.engine": "PrivacyEngine",
        "dpgrad.errors": "PrivacyError",
        "dpgrad.forms": "DenseForm OuterForm RowsForm",
        "dpgrad.grad_sample": "GradSampleModule ModuleValidator",
        "dpgrad.layers": "norm_grad_sample register_form_sampler register_grad_sampler register_norm_sampler",
        "dpgrad.training.declared": "declare_rows",
        "dpgrad.training.optimizer": "DPOptimizer",
        "dpgrad.training.schedulers": "ExponentialGradClip ExponentialNoise LambdaGradClip LambdaNoise "
        "StepGradClip StepNoise",
    },
)
_released.keep_old_names()

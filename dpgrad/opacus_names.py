"""Opacus's import lines, with the word `opacus` replaced: each gives our name, or says what to use.

Every module of Opacus is a view of all our public names here. Nothing is imported before it is asked for.
"""

import functools
import importlib
import sys
from fnmatch import fnmatchcase
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import wrapt

_ROOT = "dpgrad"
# Opacus's packages, and what lies in each.
_MODULES = {
    "": "accountants data_loader distributed grad_sample layers lightning optimizers privacy_engine "
    "schedulers utils validators version",
    ".accountants": "accountant analysis gdp prv rdp registry utils",
    ".accountants.analysis": "gdp prv rdp",
    ".accountants.analysis.prv": "compose domain prvs",
    ".grad_sample": "conv dp_multihead_attention dp_rnn embedding embedding_norm_sample functorch "
    "grad_sample_module grad_sample_module_fast_gradient_clipping "
    "grad_sample_module_fast_gradient_clipping_fsdp grad_sample_module_fast_gradient_clipping_tp group_norm "
    "gsm_base gsm_exp_weights gsm_no_op instance_norm layer_norm linear rms_norm utils",
    ".layers": "dp_multihead_attention dp_rnn param_rename",
    ".optimizers": "adaclipoptimizer ddp_perlayeroptimizer ddpoptimizer ddpoptimizer_fast_gradient_clipping "
    "fsdpoptimizer_fast_gradient_clipping optimizer optimizer_fast_gradient_clipping perlayeroptimizer utils",
    ".schedulers": "grad_clip_scheduler noise_scheduler",
    ".utils": "adaptive_clipping batch_memory_manager fast_gradient_clipping_utils fsdp_utils module_utils "
    "packed_sequences per_sample_gradients_utils tensor_utils uniform_sampler",
    ".utils.adaptive_clipping": "adaptive_clipping_utils",
    ".validators": "batch_norm errors gru instance_norm lstm module_validator multihead_attention utils",
}
_PATHS = {f"{_ROOT}{package}.{name}" for package, names in _MODULES.items() for name in names.split()}
_OURS_TOO = ("distributed", "grad_sample", "layers", "lightning")

# Opacus's names that we lack, as patterns, and what to do. The first that fits counts.
_INSTEAD = {
    "GaussianAccountant compute_mu_* compute_eps_* delta_eps_mu eps_from_mu": (
        "Use PLDAccountant, the default: the central-limit approximation can understate epsilon."
    ),
    "compute_rdp get_privacy_spent": "Set the history of an RDPAccountant, and call its get_privacy_spent.",
    "DiscretePRV *GaussianPRV Truncated*Variable Domain compose_heterogeneous compute_safe_domain_size "
    "discretize": "Use PLDAccountant.",
    "AdaClipDPOptimizer *AdaptiveClipping": 'Pass clipping="adaptive" to PrivacyEngine.make_private.',
    "*PerLayerOptimizer": 'Pass clipping="per_layer" to make_private or DPOptimizer.',
    "*DPOptimizer* get_optimizer_class average_gradients": (
        "Use DPOptimizer, which serves every mode, in one process or under DDP or FSDP2."
    ),
    "DPLossFastGradientClipping DPTensorFastGradientClipping": (
        'Use a plain loss, or the criterion that make_private(grad_sample_mode="ghost") returns.'
    ),
    "*NoOp create_or_accumulate_grad_sample promote_current_grad_sample create_norm_sample": (
        "Give your layer a rule with register_grad_sampler."
    ),
    "*GradSampleModule* *GradSampleHooks* prepare_module wrap_model get_gsm_class get_hooks_class "
    "make_functional prepare_layer ft_compute_*": (
        'Use GradSampleModule, with grad_sample_mode="hooks" or "ghost", or make_private(wrap_model=False).'
    ),
    "check_per_sample_* check_torch_version_for_ew_sample get_grad_sample_modes compute_microbatch_* "
    "compute_opacus_* compute_grad_samples_* ModelWithLoss is_batch_empty": "Use dpgrad.check.",
    "compute_*_grad_sample compute_*_gradsampler compute_*_norm_sample convolution2d_backward_* "
    "calc_sample_norms* sum_over_all_but_* unfold[23]d filter_dilated_rows": (
        "GradSampleModule leaves p.grad_sample and per_sample_gradient_norms, and norm_grad_sample runs one "
        "layer's rule."
    ),
    "*UniformWithReplacementSampler CollateFnWithEmpty wrap_collate_with_empty shape_safe dtype_safe "
    "switch_generator": "Give make_private a plain DataLoader, or use DPDataLoader(dataset, sample_rate=).",
    "BatchSplittingSampler": "Use BatchMemoryManager, or make_private(max_physical_batch_size=).",
    "DPRNN?* DPGRUCell DPLSTMCell RNNLinear SequenceBias RenameParamsMixin apply_permutation "
    "filter_out_old_keys compute_seq_lengths unpack_packedsequences": (
        "Use torch's own layers, such as nn.LSTMCell, which train as they are."
    ),
    "UnsupportedError *ModuleError IllegalModuleConfigurationError": "Catch PrivacyError.",
    "register_module_validator register_module_fixer validate fix": (
        "Use ModuleValidator's validate and fix, and replace any other layer yourself."
    ),
    "_NoiseScheduler _GradClipScheduler": "Use LambdaNoise or LambdaGradClip.",
    "_generate_noise _check_processed_flag* _mark_as_processed": (
        "DPOptimizer adds the noise itself. To change the noised p.grad, use its attach_step_hook."
    ),
    "DPLightningDataModule": "Use dpgrad.lightning.PrivacyCallback.",
    "clone_module": "Use copy.deepcopy.",
    "trainable_modules trainable_parameters parametrized_modules has_trainable_params has_params params "
    "requires_grad iterate_submodules get_submodule are_state_dict_equal": (
        "Use torch's named_modules, named_parameters, get_submodule and state_dict."
    ),
}


def _lacking(name: str) -> str | None:
    for patterns, remedy in _INSTEAD.items():
        if name not in sys.modules[_ROOT].__all__ and any(fnmatchcase(name, p) for p in patterns.split()):
            return f"dpgrad has no `{name}`, as Opacus has. {remedy}"
    return None


def attribute(module: str, name: str) -> Any:
    """What one of those modules has beyond its own contents."""
    root = sys.modules[_ROOT]
    if name in root.__all__:
        return getattr(root, name)
    if f"{module}.{name}" in _PATHS:
        return importlib.import_module(f"{module}.{name}")
    raise AttributeError(_lacking(name) or f"module {module!r} has no attribute {name!r}")


def _widen(module: ModuleType) -> None:
    vars(module).setdefault("__getattr__", functools.partial(attribute, module.__name__))


class _OpacusFinder:
    """It comes last, so a real module wins.

    `from package import name` drops the text of an `AttributeError`, but first tries the name as a submodule.
    So each view is a package, and the remedy is raised from here.
    """

    def find_spec(self, path: str, *_: Any) -> ModuleSpec | None:
        if path in _PATHS:
            return ModuleSpec(path, self, is_package=True)  # type: ignore[arg-type]
        package, _dot, name = path.rpartition(".")
        if (package == _ROOT or package in _PATHS) and (message := _lacking(name)):
            raise ImportError(message, name=package)
        return None

    def create_module(self, _: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__all__"] = sys.modules[_ROOT].__all__
        _widen(module)


def register() -> None:
    """Python has one list of finders for the whole process. Ours answers only for names in dpgrad."""
    sys.meta_path.append(_OpacusFinder())
    for name in _OURS_TOO:
        wrapt.register_post_import_hook(_widen, f"{_ROOT}.{name}")

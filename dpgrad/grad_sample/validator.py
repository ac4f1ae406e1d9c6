"""Problems that show in a model's layers alone, before any data is seen."""

import copy
import functools
import math
from typing import Any, TypeVar

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from dpgrad import torch_private
from dpgrad.errors import PrivacyError
from dpgrad.layers.registry import patched_forward
from dpgrad.opacus_members import Guarded

_M = TypeVar("_M", bound=nn.Module)
_FIX = "call `ModuleValidator.fix(model)`"
_FREEZE = (
    "freeze its statistics with `ModuleValidator.freeze_batch_norm(model)`, which keeps it in eval mode even "
    "after model.train()"
)


class ModuleValidator(Guarded):
    """Lists and repairs layers that break the guarantee. The first batch is checked for the rest."""

    @classmethod
    def validate(cls, module: nn.Module, *, strict: bool = False) -> list[PrivacyError]:
        """List every problem in the model's layers, each as a `PrivacyError`.

        Args:
            module: The model.
            strict: Raise them instead, together as one.
        """
        errors = [
            PrivacyError(f"{_label(name, layer)} {problem}")
            for name, layer in module.named_modules()
            for problem in _problems(layer)
        ]
        if strict and errors:
            raise PrivacyError("\n".join(map(str, errors)))
        return errors

    @classmethod
    def is_valid(cls, module: nn.Module) -> bool:
        """Whether `validate` finds no problem.

        Args:
            module: The model.
        """
        return not cls.validate(module)

    @classmethod
    def freeze_batch_norm(cls, module: _M) -> _M:
        """Put each layer with running statistics in eval mode for good, in place, and return the model.

        A BatchNorm then scales and shifts each record by itself, so a pretrained model keeps what it has
        learned. Its scale and shift still train, unless you freeze those too. `del layer.train` undoes it.

        Args:
            module: The model, before or after `make_private`.

        Example:
            >>> import torch, dpgrad
            >>> dpgrad.ModuleValidator.freeze_batch_norm(torch.nn.BatchNorm2d(8)).train().training
            False
        """
        for layer in filter(_has_statistics, module.modules()):
            vars(layer)["train"] = functools.partial(_train_around, layer)
            layer.training = False
        return module

    @classmethod
    def fix(cls, module: _M, *, num_groups: int | None = None) -> _M:
        """A copy with GroupNorm for BatchNorm, and without running statistics or leaking options.

        Each GroupNorm keeps the old scale and shift, but not what the statistics have learned. So for a
        pretrained model, use `freeze_batch_norm`, whose layers this leaves as they are. A BatchNorm with a
        `forward` or hooks of its own raises `PrivacyError`. Build the optimizer from the copy.

        Args:
            module: The model, which stays as it is.
            num_groups: For each GroupNorm. By default, the greatest common divisor of 32 and its channels,
                and 1 in the place of a `BatchNorm1d`.

        Example:
            >>> import torch, dpgrad
            >>> dpgrad.ModuleValidator.fix(torch.nn.BatchNorm2d(48)).num_groups
            16
        """
        holder = nn.ModuleList([copy.deepcopy(module)])
        replacements: dict[nn.Module, nn.Module] = {}
        for path, layer in list(holder.named_modules(remove_duplicate=False)):
            if getattr(vars(layer).get("train"), "func", None) is _train_around:
                continue
            if isinstance(layer, torch_private.BatchNorm):
                if not _only_normalises(layer):
                    raise PrivacyError(
                        f"{_label(path[2:], layer)} has a forward or hooks of its own, as an activation, "
                        f"which a GroupNorm in its place would lose. Instead, {_FREEZE}. Or build the model "
                        "with another norm."
                    )
                if layer not in replacements:
                    replacements[layer] = _group_norm(layer, num_groups)
                holder.set_submodule(path, replacements[layer])
            elif getattr(layer, "track_running_stats", False):
                for name in ("running_mean", "running_var", "num_batches_tracked"):
                    setattr(layer, name, None)
                layer.track_running_stats = False  # type: ignore[assignment]
            elif isinstance(layer, (nn.Embedding, nn.EmbeddingBag)):
                layer.max_norm, layer.scale_grad_by_freq = None, False
        return holder[0]  # type: ignore[return-value]

    @classmethod
    def fix_and_validate(cls, module: _M, *, num_groups: int | None = None) -> _M:
        """`fix`, which then raises `PrivacyError` for any problem that is left.

        Args:
            module: As for `fix`.
            num_groups: As for `fix`.
        """
        fixed = cls.fix(module, num_groups=num_groups)
        cls.validate(fixed, strict=True)
        return fixed


def guard_statistics(model: nn.Module) -> list[RemovableHandle]:
    """Refuse a call in training mode before it changes any running statistics, even without gradients."""
    layers = ((name, layer) for name, layer in model.named_modules() if _has_statistics(layer))
    return [layer.register_forward_pre_hook(_Guard(_label(name, layer))) for name, layer in layers]


class _Guard:
    """It does nothing in a copy or a pickle of the model. Pickled models name this class."""

    def __init__(self, label: str | None = None) -> None:
        self.label = label

    def __reduce__(self) -> tuple[Any, ...]:
        return _Guard, ()

    def __call__(self, layer: nn.Module, _: Any) -> None:
        if layer.training and self.label is not None:
            raise PrivacyError(f"{self.label} {_of_statistics(layer)}")


def _train_around(layer: nn.Module, mode: bool = True) -> nn.Module:
    """A frozen layer's `train`. A dropout inside it still follows. Pickled models name this function."""
    type(layer).train(layer, mode)
    layer.training = False
    return layer


def _label(name: str, layer: nn.Module) -> str:
    return f"{f'`{name}`' if name else 'The model'} ({type(layer).__name__})"


def _has_statistics(layer: nn.Module) -> bool:
    keeps = isinstance(layer, torch_private.BatchNorm) or getattr(layer, "track_running_stats", False)
    return bool(keeps) and getattr(layer, "running_mean", None) is not None


def _only_normalises(layer: nn.Module) -> bool:
    hooks = (hook for table in torch_private.forward_hooks(layer) for hook in table.values())
    return (
        type(layer).forward in (nn.BatchNorm1d.forward, nn.SyncBatchNorm.forward)
        and patched_forward(layer) is None
        and all(hook.__module__.startswith("dpgrad.") or isinstance(layer, LazyModuleMixin) for hook in hooks)
    )


def _of_statistics(layer: Any) -> str:
    """For a layer that takes statistics of the batch, or keeps some."""
    if isinstance(layer, torch_private.BatchNorm):
        harm = "mixes the records of a batch, so one record's influence cannot be bounded"
        change = f"replace it with GroupNorm, or {_FIX}" if _only_normalises(layer) else "use another norm"
    else:
        harm = "keeps unnoised running statistics of the records"
        change = f"set track_running_stats=False, or {_FIX}"
    if not _has_statistics(layer):
        return f"{harm}. Instead, {change}."
    mean = layer.running_mean
    if not (is_lazy(mean) or mean.is_meta) and (mean.any() or (layer.running_var != 1).any()):
        return f"{harm}. It is in training mode: {_FREEZE}. Only to train from scratch, {change}."
    return f"{harm}. It is in training mode: {change}. For a pretrained model, {_FREEZE}."


def _problems(layer: nn.Module) -> list[str]:
    problems = []
    normalises = isinstance(layer, torch_private.BatchNorm) or getattr(layer, "track_running_stats", False)
    if normalises and (layer.training or not _has_statistics(layer)):
        problems.append(_of_statistics(layer))
    if isinstance(layer, (nn.Embedding, nn.EmbeddingBag)):
        if layer.max_norm is not None:
            problems.append(
                "has a max_norm, which rescales the rows that a batch looks up, without noise. Set "
                f"max_norm=None, or {_FIX}."
            )
        if layer.scale_grad_by_freq and layer.weight.requires_grad:
            problems.append(
                "has scale_grad_by_freq, which scales one record's gradient by counts over the whole batch. "
                f"Set it to False, or {_FIX}."
            )
    for name, parameter in layer.named_parameters(recurse=False):
        if isinstance(parameter, nn.UninitializedParameter):
            problems.append(f"has not created `{name}` yet. Run the model once on made-up data first.")
        elif parameter.is_complex() and parameter.requires_grad:
            problems.append(f"has the complex parameter `{name}`. Store its two parts as real numbers.")
    return problems


def _group_norm(layer: torch_private.BatchNorm, num_groups: int | None) -> nn.GroupNorm:
    groups = num_groups or math.gcd(32, layer.num_features)
    if num_groups is None and isinstance(layer, nn.BatchNorm1d):
        groups = 1  # Its input may be [B, C], and a group of one value would normalise to zero.
    norm = nn.GroupNorm(groups, layer.num_features, layer.eps, affine=layer.affine)
    if layer.affine:
        norm.weight, norm.bias = layer.weight, layer.bias
    return norm.train(layer.training)

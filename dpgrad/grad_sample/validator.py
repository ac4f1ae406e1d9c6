"""Problems that show in a model's layers alone, before any data is seen."""

import copy
import math
from typing import TypeVar

from torch import nn

from dpgrad import torch_private
from dpgrad.errors import PrivacyError
from dpgrad.opacus_members import Guarded

_M = TypeVar("_M", bound=nn.Module)
_FIX = "call `ModuleValidator.fix(model)`"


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
            PrivacyError(f"{f'`{name}`' if name else 'The model'} ({type(layer).__name__}) {problem}")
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
    def fix(cls, module: _M, *, num_groups: int | None = None) -> _M:
        """A copy with GroupNorm for BatchNorm, and without running statistics or leaking options.

        Each GroupNorm keeps the old scale and shift. Build the optimizer from the copy.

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
            if isinstance(layer, torch_private.BatchNorm):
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


def _problems(layer: nn.Module) -> list[str]:
    problems = []
    if isinstance(layer, torch_private.BatchNorm):
        problems.append(
            "mixes the records of a batch, so one record's influence cannot be bounded. Replace it with "
            f"GroupNorm, or {_FIX}."
        )
    elif getattr(layer, "track_running_stats", False):
        problems.append(
            f"keeps unnoised running statistics of the records. Set track_running_stats=False, or {_FIX}."
        )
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

"""Running a layer again under autograd: to complete a norm sampler, and to verify any user's sampler."""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from dpgrad import torch_private
from dpgrad.errors import PrivacyError
from dpgrad.forms import Form, Weights, full_precision
from dpgrad.forms.products import widen
from dpgrad.layers.registry import Rule, is_tap, patched_forward


class Replay:
    """One call of a layer, with copies of its weights, which FSDP2 may free meanwhile."""

    def __init__(
        self, layer: nn.Module, activations: list[Any], backprops: Tensor, sampler: Callable[..., Any] | None
    ) -> None:
        self.layer, self.activations, self.backprops, self.sampler = layer, activations, backprops, sampler
        self.copies: dict[Tensor, Tensor] = {
            p: p.detach().clone().requires_grad_(p.requires_grad) for p in layer.parameters()
        }
        self.slots = [
            (module, name, self.copies[parameter])
            for module in layer.modules()
            for name, parameter in module.named_parameters(recurse=False)
        ]

    def gradient(self, parameter: Tensor, activations: list[Any], backprops: Tensor) -> Tensor:
        copy = self.copies[parameter]
        inputs = [a.detach().clone() if isinstance(a, Tensor) else a for a in activations]
        mixed = backprops.dtype in (torch.bfloat16, torch.float16) and copy.dtype != backprops.dtype
        with torch.enable_grad(), torch_private.substituted(self.slots), _untapped(self.layer):
            with torch.autocast(copy.device.type, backprops.dtype if mixed else None, enabled=mixed):
                output = type(self.layer).forward(self.layer, *inputs)
            if not output.requires_grad:
                return torch.zeros_like(widen(copy))
            return widen(torch.autograd.grad(output, copy, backprops, materialize_grads=True)[0])

    def by_autograd(self, parameter: Tensor) -> Tensor:
        count = len(self.backprops)
        rows = [slice(index, index + 1) for index in range(count)]
        return torch.stack(
            [self.gradient(parameter, _rows(self.activations, count, r), self.backprops[r]) for r in rows]
        )


class ReplayedForm(Form):
    """Norms from a user's sampler; the weighted sum from autograd, with weighted backprops."""

    def __init__(self, replay: Replay, parameter: Tensor, norms_B: Tensor) -> None:
        self._replay, self._parameter = replay, parameter
        self._measured = widen(norms_B).square(), widen(norms_B)

    def dense(self) -> Tensor:
        replay = self._replay
        if replay.sampler is None:
            return replay.by_autograd(self._parameter)
        with torch_private.substituted(replay.slots):
            grads = replay.sampler(replay.layer, replay.activations, replay.backprops)
        copy = replay.copies[self._parameter]
        return widen(grads[copy]) if copy in grads else replay.by_autograd(self._parameter)

    def _add_to(self, out: Tensor, weights: Weights, *, overwrite: bool) -> None:
        backprops = self._replay.backprops
        if not weights.finite or backprops.dtype != out.dtype:  # Only record by record is this safe.
            super()._add_to(out, weights, overwrite=overwrite)
            return
        scaled = backprops * weights.values_B.to(out.dtype).view(-1, *[1] * (backprops.ndim - 1))
        total = self._replay.gradient(self._parameter, self._replay.activations, scaled)
        (out.copy_ if overwrite else out.add_)(total)

    def _sketch(self) -> Tensor:
        return self._measures()[1][:, None]

    def _held(self) -> tuple[Tensor, ...]:
        return self._replay.backprops, *(a for a in self._replay.activations if isinstance(a, Tensor))


def verify(rule: Rule, label: str, layer: nn.Module, activations: list[Any], output: Tensor) -> list[Tensor]:
    """Compare a user's rule with autograd on a few records, and return the parameters that it covers."""
    count = len(output)
    activations = _rows(activations, count, slice(3))
    generator = torch.Generator().manual_seed(0)
    with torch_private.without_function_modes():  # One may make random values constant.
        backprops = torch.randn(output[:3].shape, generator=generator, device="cpu").to(output)
    tolerance = {torch.float64: 1e-6, torch.float32: 1e-3}.get(output.dtype, 5e-2)
    with full_precision(output.device):
        forms = rule.forms(layer, activations, backprops)
        replay = Replay(layer, activations, backprops, None)
        own = {id(parameter) for parameter in layer.parameters(recurse=False)}
        for name, parameter in layer.named_parameters():
            if parameter.requires_grad and (parameter in forms or id(parameter) in own):
                problem = _disagreement(forms.get(parameter), replay.by_autograd(parameter), tolerance)
                if problem:
                    raise PrivacyError(
                        f"The sampler for {label} disagrees with autograd on `{name}`: {problem}. Correct "
                        "it, or remove it to use the general fallback, which also handles dropout."
                    )
    return list(forms)


def _disagreement(form: Form | None, expected: Tensor, tolerance: float) -> str | None:
    expected_BN = expected.reshape(len(expected), -1)
    norms_B = expected_BN.norm(dim=1)
    usable_B = norms_B.isfinite()
    if form is None:
        return "it returns nothing for this parameter" if norms_B[usable_B].any() else None
    found, found_B = form.dense(), form.squared_norms().clamp(min=0).sqrt()
    if found.shape != expected.shape or found_B.shape != norms_B.shape:
        shapes = (found, expected) if found.shape != expected.shape else (found_B, norms_B)
        return f"it returns shape {list(shapes[0].shape)}, not {list(shapes[1].shape)}"
    errors_B = torch.maximum(
        (found.reshape(len(found), -1) - expected_BN).norm(dim=1), (found_B - norms_B).abs()
    )
    size = norms_B[usable_B].norm()
    if errors_B[usable_B].norm() <= tolerance * size:
        return None
    return f"the relative error is {errors_B[usable_B].norm() / size:.2g}"


def _rows(activations: list[Any], count: int, rows: slice) -> list[Any]:
    return [a[rows] if isinstance(a, Tensor) and a.shape[:1] == (count,) else a for a in activations]


@contextlib.contextmanager
def _untapped(layer: nn.Module) -> Iterator[None]:
    """Let the layer's children run as they would in a model that was never wrapped."""
    with contextlib.ExitStack() as stack:
        for module in layer.modules():
            forward = vars(module).get("forward")
            if is_tap(forward):
                stack.callback(setattr, module, "forward", forward)
                module.forward = patched_forward(module) or types.MethodType(type(module).forward, module)
        yield

"""RMSNorm, and the many look-alike classes that are no subclass of it. B records, T positions, D features."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from dpgrad import torch_private
from dpgrad.forms import DenseForm, Form, wide
from dpgrad.forms.normalised import affine_gradients
from dpgrad.layers.registry import RECOGNISERS, Rule, built_in, one_tensor


@built_in("RMS norm", nn.RMSNorm, input_dims=lambda layer: len(layer.normalized_shape) + 1, any_axis=True)
def rms_norm(layer: Any, activations: list[Any], backprops: Tensor, eps_name: str = "eps") -> dict[Any, Form]:
    eps = getattr(layer, eps_name)
    if eps is None:
        eps = torch.finfo(wide(activations[0].dtype)).eps
    weight, inputs = layer.weight, activations[0]
    usual = inputs.ndim == 3 and weight.ndim == 1
    if not usual:
        inputs, backprops = (t.reshape(len(t), -1, weight.numel()) for t in (inputs, backprops))
    (sums_BD,) = affine_gradients(inputs, backprops, eps, centred=False)
    return {weight: DenseForm(sums_BD if usual else sums_BD.view(-1, *weight.shape))}


def recognise(layer: nn.Module) -> Rule | None:
    """The RMSNorm rule, if the layer has one vector of weights and autograd confirms the formula.

    Scaling by `w` or by `1 + w`, and casts on the way, all give the same gradient.
    """
    if [name for name, _ in layer.named_parameters()] != ["weight"] or next(
        layer.buffers(), None
    ) is not None:
        return None
    weight = torch_private.own_parameters(layer)["weight"]
    if weight.ndim != 1 or any(isinstance(child, nn.Dropout) for child in layer.modules()):
        return None
    for name, value in vars(layer).items():
        if "eps" in name.lower() and isinstance(value, float) and _confirmed(layer, name, len(weight)):
            forms = functools.partial(rms_norm, eps_name=name)
            return Rule(
                "RMS norm",
                forms,
                lambda layer, activations: one_tensor(activations, 2),
                any_axis=True,
                compilable=True,
            )
    return None


RECOGNISERS.append(recognise)


def _confirmed(layer: nn.Module, eps_name: str, width: int) -> bool:
    with torch_private.real_tensors(), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        generator = torch.Generator().manual_seed(0)
        random = functools.partial(torch.randn, generator=generator, dtype=torch.float32, device="cpu")
        weight = random(width).requires_grad_()
        for shape in [(3, width), (3, 2, width), (3, 2, 5, width)]:
            # One record is so small that eps matters, and one so large that a clamp would.
            sizes = torch.tensor([getattr(layer, eps_name) ** 0.5 or 1.0, 1.0, 1e3], device="cpu")
            inputs = (random(shape) + 0.5) * sizes.float().view(3, *[1] * (len(shape) - 1))
            backprops = random(shape)
            with torch_private.substituted([(layer, "weight", weight)]), torch.random.fork_rng([]):
                try:
                    outputs = type(layer).forward(layer, inputs.clone())
                    (expected,) = torch.autograd.grad(outputs, weight, backprops)
                except Exception:  # Whatever cannot take such an input is no RMSNorm.
                    return False
                found = rms_norm(layer, [inputs], backprops, eps_name)[weight].dense().sum(0)
            if not (found - expected).norm() <= 1e-5 * expected.norm():
                return False
    return True

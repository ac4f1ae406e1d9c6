"""Experts whose weights are stacked in two tensors, as transformers has them.

The layer takes N tokens `[N, H]`, each one's K experts `[N, K]` and their weights `[N, K]`. An expert
projects up to M values, makes I of them, and projects down. There are S pairs of a token and an expert.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from dpgrad import torch_private
from dpgrad.forms import Form
from dpgrad.forms.routed import RoutedForm
from dpgrad.layers.confirming import LARGE, NARROW, on_bench, own_shapes, settings_of
from dpgrad.layers.registry import Rule, recogniser, trainable

Activation = Callable[[Any, Tensor], Tensor]


class _Build(NamedTuple):
    up: str
    down: str
    transposed: bool  # Whether each matrix is `[inputs, outputs]`.
    activation: Activation


def experts(build: _Build, layer: Any, activations: list[Any], backprops: Tensor) -> dict[Any, Form]:
    """What lies between the projections is computed again, so any of the layer's own kernels may have run."""
    tokens_NH, chosen_NK, shares_NK = activations
    up_EMH, down_EHI = (getattr(layer, name).detach() for name in (build.up, build.down))
    if build.transposed:
        up_EMH, down_EHI = up_EMH.mT, down_EHI.mT
    experts_S, pairs_S = chosen_NK.flatten().sort(stable=True)
    counts = experts_S.bincount(minlength=len(up_EMH)).tolist()[: len(up_EMH)]
    experts_S, pairs_S = experts_S[: sum(counts)], pairs_S[: sum(counts)]  # A higher number means no expert.
    owners_S = pairs_S // chosen_NK.shape[1]

    inputs_SH = tokens_NH.index_select(0, owners_S).to(up_EMH.dtype)
    backprops_SH = (
        backprops.index_select(0, owners_S).mul_(shares_NK.flatten()[pairs_S, None]).to(up_EMH.dtype)
    )
    raised_SM = _by_expert(inputs_SH, up_EMH.mT, counts)
    if (bias_EM := getattr(layer, f"{build.up}_bias", None)) is not None:
        raised_SM += bias_EM.detach()[experts_S]
    with torch.enable_grad():
        hidden_SI = build.activation(layer, raised_SM.requires_grad_())
    (backprops_SM,) = torch.autograd.grad(hidden_SI, raised_SM, _by_expert(backprops_SH, down_EHI, counts))

    routes = counts, owners_S, len(tokens_NH)
    forms = projection_forms(layer, build.up, build.transposed, inputs_SH, backprops_SM, *routes)
    forms |= projection_forms(layer, build.down, build.transposed, hidden_SI.detach(), backprops_SH, *routes)
    return {getattr(layer, name): form for name, form in forms.items()}


def projection_forms(
    layer: nn.Module,
    name: str,
    transposed: bool,
    inputs: Tensor,
    backprops: Tensor,
    counts: list[int],
    owners_S: Tensor,
    records: int,
) -> dict[str, Form]:
    """The forms of one stack and of its bias, by name. The rows are sorted by expert."""
    factors = {name: (inputs, backprops) if transposed else (backprops, inputs)}
    factors[f"{name}_bias"] = backprops, backprops.new_ones(len(backprops), 1)
    return {
        own: RoutedForm(left, right, counts, owners_S, (records, *getattr(layer, own).shape))
        for own, (left, right) in factors.items()
        if trainable(layer, own)
    }


def _by_expert(rows_SD: Tensor, matrices_EDP: Tensor, counts: list[int]) -> Tensor:
    results_SP = rows_SD.new_empty(len(rows_SD), matrices_EDP.shape[2])
    for rows, matrix, out in zip(rows_SD.split(counts), matrices_EDP, results_SP.split(counts), strict=True):
        if len(rows):
            torch.mm(rows, matrix, out=out)
    return results_SP


def _accepts(layer: Any, activations: Sequence[Any]) -> bool:
    if len(activations) != 3 or not all(isinstance(a, Tensor) and a.ndim == 2 for a in activations):
        return False
    tokens, chosen, shares = activations
    routed = chosen.shape == shares.shape and len(chosen) == len(tokens) and not chosen.is_floating_point()
    return routed and not any(isinstance(parameter, DTensor) for parameter in layer.parameters())


def _activations(layer: nn.Module, gated: bool) -> Iterator[Activation]:
    if gated and (gate := torch_private.experts_gate(layer)):
        yield lambda layer, raised_SM: gate(raised_SM)
    for name in (
        *dict(layer.named_children()),
        *(name for name, value in vars(layer).items() if callable(value)),
    ):
        if name != "forward":
            yield functools.partial(_gated if gated else _plain, name)


def _plain(name: str, layer: nn.Module, raised_SM: Tensor) -> Tensor:
    return getattr(layer, name)(raised_SM.clone())  # It may work in place.


def _gated(name: str, layer: nn.Module, raised_SM: Tensor) -> Tensor:
    gates_SI, values_SI = raised_SM.chunk(2, -1)
    return _plain(name, layer, gates_SI) * values_SI


@recogniser
def stacked_experts(layer: nn.Module) -> Rule | None:
    shapes = own_shapes(layer)
    stacks = [name for name, shape in shapes.items() if len(shape) == 3]
    if len(stacks) != 2 or not shapes.keys() <= {*stacks, *(f"{name}_bias" for name in stacks)}:
        return None
    for (up, down), transposed in itertools.product(itertools.permutations(stacks), (False, True)):
        turn = -1 if transposed else 1
        count, (raised, width), (same, inner) = (
            shapes[up][0],
            shapes[up][1:][::turn],
            shapes[down][1:][::turn],
        )
        if (count, width) != (shapes[down][0], same) or raised not in (inner, 2 * inner):
            continue
        gated = raised > inner
        if count * raised * width > LARGE:
            raised, inner = (1 + gated) * NARROW, NARROW
        tried = {up: (count, *(raised, width)[::turn]), down: (count, *(width, inner)[::turn])}
        tried |= {f"{up}_bias": (count, raised), f"{down}_bias": (count, width)}
        with on_bench(layer, {name: tried[name] for name in shapes}) as bench:
            # Each token goes to every expert, which is also more than any capacity allows.
            inputs = bench.records(width), bench.random(3, count).argsort(), bench.random(3, count).abs()
            builds = (_Build(up, down, transposed, activation) for activation in _activations(layer, gated))
            found = next((b for b in builds if bench.confirms(functools.partial(experts, b), *inputs)), None)
        if found is not None:
            return Rule(
                "experts",
                functools.partial(experts, found),
                _accepts,
                routes=True,
                settings=settings_of(layer),
            )
    return None

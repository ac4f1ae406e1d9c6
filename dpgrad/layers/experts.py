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
from dpgrad.errors import PrivacyError
from dpgrad.forms import Form
from dpgrad.forms.routed import routed_form
from dpgrad.kernels import uploaded
from dpgrad.layers.confirming import LARGE, NARROW, Bench, on_bench, own_shapes
from dpgrad.layers.reading import reads_of
from dpgrad.layers.registry import Rule, recogniser, trainable

# So many tokens are sent to one expert, to find a capacity; fewer if they have to be as wide as the layer's.
_CROWD, _CROWD_VALUES = 1 << 16, 1 << 22
Shapes = dict[str, tuple[int, ...]]
Activation = Callable[[Any, Tensor], Tensor]


class _Build(NamedTuple):
    up: str
    down: str
    transposed: bool  # Whether each matrix is `[inputs, outputs]`.
    activation: Activation
    skips: tuple[bool, bool] = True, True  # Whether numbers below 0, and beyond the last, mean no expert.


def experts(build: _Build, layer: Any, activations: list[Any], backprops: Tensor) -> dict[Any, Form]:
    """What lies between the projections is computed again, so any of the layer's own kernels may have run."""
    tokens_NH, chosen_NK, shares_NK = activations
    up_EMH, down_EHI = (getattr(layer, name).detach() for name in (build.up, build.down))
    if build.transposed:
        up_EMH, down_EHI = up_EMH.mT, down_EHI.mT
    experts_S, pairs_S = chosen_NK.flatten().sort(stable=True)
    below, *counts, beyond = (
        (experts_S.clamp(-1, len(up_EMH)) + 1).bincount(minlength=len(up_EMH) + 2).tolist()
    )
    if (below and not build.skips[0]) or (beyond and not build.skips[1]):
        raise PrivacyError(
            f"{type(layer).__name__} was given the number of an expert that it does not have. Route to 0 to "
            f"{len(up_EMH) - 1} only, with a weight of 0 where a token is to have no expert."
        )
    experts_S, pairs_S = (sorted_S[below : below + sum(counts)] for sorted_S in (experts_S, pairs_S))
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

    routes = uploaded([*itertools.accumulate(counts)], torch.int64, owners_S.device), owners_S, len(tokens_NH)
    forms = projection_forms(layer, build.up, build.transposed, inputs_SH, backprops_SM, *routes)
    forms |= projection_forms(layer, build.down, build.transposed, hidden_SI.detach(), backprops_SH, *routes)
    return {getattr(layer, name): form for name, form in forms.items()}


def projection_forms(
    layer: nn.Module,
    name: str,
    transposed: bool,
    inputs: Tensor,
    backprops: Tensor,
    ends_E: Tensor,
    owners_S: Tensor,
    records: int,
) -> dict[str, Form]:
    """The forms of one stack and of its bias, by name. The rows are sorted by expert."""
    factors = {name: (inputs, backprops) if transposed else (backprops, inputs)}
    factors[f"{name}_bias"] = backprops, backprops.new_ones(len(backprops), 1)
    return {
        own: routed_form(left, right, ends_E, owners_S, (records, *getattr(layer, own).shape))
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
        narrow = functools.partial(_shapes, shapes, up, down, turn, 1 + (raised > inner))
        with on_bench(layer, shapes if count * raised * width <= LARGE else narrow(width, NARROW)) as bench:
            builds = (_Build(up, down, transposed, own) for own in _activations(layer, raised > inner))
            found = _confirmed(bench, builds, count, width)
        if found is not None and _takes_a_crowd(layer, narrow, width):
            forms = functools.partial(experts, found)
            return Rule("experts", forms, _accepts, routes=True, settings=reads_of(layer).settings)
    return None


def _shapes(real: Shapes, up: str, down: str, turn: int, halves: int, width: int, inner: int) -> Shapes:
    count = real[up][0]
    tried = {up: (count, *(halves * inner, width)[::turn]), down: (count, *(width, inner)[::turn])}
    tried |= {f"{up}_bias": (count, halves * inner), f"{down}_bias": (count, width)}
    return {name: tried[name] for name in real}


def _confirmed(bench: Bench, builds: Iterator[_Build], count: int, width: int) -> _Build | None:
    """Each token goes to every expert."""
    tokens, chosen, shares = (
        bench.records(width),
        bench.random(3, count).argsort(),
        bench.records(count).abs(),
    )
    for build in builds:
        forms = functools.partial(experts, build)
        if bench.confirms(forms, tokens, chosen, shares.flip(0)):
            below, beyond = (bench.confirms(forms, tokens, chosen + shift, shares) for shift in (-1, 1))
            return None if bench.impure else build._replace(skips=(below, beyond))
    return None


def _takes_a_crowd(layer: nn.Module, shapes: Callable[[int, int], Shapes], width: int) -> bool:
    """Experts that drop tokens beyond a capacity mix the records, unless they are called once for each."""
    for tried, tokens in ((NARROW, _CROWD), (width, _CROWD_VALUES // width)):
        with on_bench(layer, shapes(tried, NARROW)) as bench, torch.no_grad():
            one = (
                bench.random(1, tried),
                torch.zeros(1, 1, dtype=torch.long, device="cpu"),
                bench.random(1, 1).abs(),
            )
            alone, crowd = (bench.output(*(t.expand(size, -1) for t in one)) for size in (1, tokens))
        if alone is not None:
            return crowd is not None and bool((crowd - alone).abs().max() <= 1e-4 * alone.abs().max())
    return False

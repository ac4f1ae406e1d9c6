"""Classes with a `forward` of their own that compute what a norm, a Linear or an Embedding does.

Each takes that layer's rule once autograd has confirmed it. B records, T positions, D features.
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dpgrad import torch_private
from dpgrad.forms import DenseForm, Form, wide
from dpgrad.forms.normalised import affine_gradients
from dpgrad.layers.confirming import LARGE, NARROW, Bench, on_bench, own_shapes, shaped
from dpgrad.layers.embedding import embedding
from dpgrad.layers.linear import linear, linears, transposed_linear
from dpgrad.layers.normalization import group_norm
from dpgrad.layers.reading import reads_of
from dpgrad.layers.registry import FormSampler, Rule, recogniser, trainable
from dpgrad.layers.rms_norm import rms_norm, rms_norms

# The dimensions that are tried between the records and the features.
_BETWEEN = [(), (2,), (2, 5), (2, 1, 3)]


class _Confirmed(NamedTuple):
    name: str
    forms: FormSampler
    ranks: list[int]
    sizes: dict[int, int]  # Of the input's dimensions that hold features.
    live: str = ""  # An attribute that the rule reads at each call.


def _rule(layer: nn.Module, found: _Confirmed | None, *benches: Bench) -> Rule | None:
    """None unless what was confirmed on a few inputs holds for all, and a change to it would be noticed."""
    if found is None or not found.ranks or (reads := reads_of(layer)).opaque:
        return None
    # An RMS norm may ask for the width that it divides by.
    is_rms_norm = getattr(found.forms, "func", None) is rms_norm
    if any(b.impure or b.glances.at_values or (b.glances.at_sizes and not is_rms_norm) for b in benches):
        return None
    return Rule(
        found.name,
        found.forms,
        shaped(found.ranks, found.sizes),
        any_axis=1 not in found.sizes,
        compilable=not reads.needs_self,  # A compiled graph calls `forward` on a stand-in for the layer.
        settings=tuple(own for own in reads.settings if own.name != found.live),
        together=rms_norms(found.live) if is_rms_norm else linears if found.forms is linear else None,
    )


def _weight_and_bias(layer: nn.Module) -> dict[str, tuple[int, ...]]:
    shapes = own_shapes(layer)
    return shapes if "weight" in shapes and shapes.keys() <= {"weight", "bias"} else {}


def _any_norm(
    layer: Any, activations: list[Any], backprops: Tensor, eps_name: str, centred: bool, features: str
) -> dict[Any, Form]:
    """It normalises over the "channels", the "last" dimension, or "all" that its weight has."""
    weight, pair = layer.weight, [activations[0], backprops]
    if features == "channels":
        pair = [tensor.movedim(1, -1) for tensor in pair]
    width = weight.shape[-1] if features == "last" else weight.numel()
    inputs_BTD, backprops_BTD = (
        t.reshape(len(t), -1, weight.numel() // width, width).transpose(1, 2).flatten(0, 1) for t in pair
    )
    sums = [*affine_gradients([inputs_BTD], [backprops_BTD], getattr(layer, eps_name), centred)[:, 0]]
    if not centred and trainable(layer, "bias"):
        sums.append(backprops_BTD.sum(1, dtype=wide(backprops.dtype)))
    named = ((name, sums_BD) for name, sums_BD in zip(("weight", "bias"), sums, strict=False))
    return {
        (parameter := getattr(layer, name)): DenseForm(sums_BD.view(len(backprops), *parameter.shape))
        for name, sums_BD in named
        if trainable(layer, name)
    }


@recogniser
def norm(layer: nn.Module) -> Rule | None:
    """Scaling by `w` or by `1 + w`, and casts on the way, all give the same gradient."""
    eps_names = [
        name for name, value in vars(layer).items() if "eps" in name.lower() and type(value) is float
    ]
    shapes = _weight_and_bias(layer) if eps_names else {}
    if not shapes or not 0 < math.prod(shape := shapes["weight"]) <= LARGE // 16 or not shape:
        return None
    best: _Confirmed | None = None
    spans = ["all", "channels"] if len(shape) == 1 else ["all", "last", "channels"]
    with on_bench(layer, shapes) as bench:
        for features, centred, eps_name in itertools.product(spans, (False, True), eps_names):
            forms = functools.partial(_any_norm, eps_name=eps_name, centred=centred, features=features)
            if (features, centred, len(shapes)) == ("all", False, 1):
                forms = functools.partial(rms_norm, eps_name=eps_name)
            sizes = [(math.prod(shape), *b) if features == "channels" else (*b, *shape) for b in _BETWEEN]
            inputs = (
                bench.records(*own, smallest=abs(getattr(layer, eps_name)) ** 0.5 or 1) for own in sizes
            )
            ranks = [tensor.ndim for tensor in inputs if bench.confirms(forms, tensor)]
            if len(ranks) > (len(best.ranks) if best else 0):
                own = {1: math.prod(shape)} if features == "channels" else dict(enumerate(shape, -len(shape)))
                best = _Confirmed("layer norm" if centred else "RMS norm", forms, ranks, own, eps_name)
            if len(ranks) == len(_BETWEEN):
                break
    return _rule(layer, best, bench)


@recogniser
def grouped_norm(layer: nn.Module) -> Rule | None:
    if not isinstance(layer, nn.GroupNorm) or not (shapes := _weight_and_bias(layer)):
        return None
    with on_bench(layer, shapes) as bench:
        inputs = [bench.records(layer.num_channels, *b, smallest=layer.eps**0.5 or 1) for b in _BETWEEN[1:]]
        ranks = [tensor.ndim for tensor in inputs if bench.confirms(group_norm, tensor)]
    return _rule(layer, _Confirmed("group norm", group_norm, ranks, {1: layer.num_channels}, "eps"), bench)


@recogniser
def projection(layer: nn.Module) -> Rule | None:
    shapes = _weight_and_bias(layer)
    if len(shapes.get("weight", ())) != 2:
        return None
    rows, columns = shapes["weight"]
    tried = [(rows, columns)] if rows * columns <= LARGE else [(rows, NARROW), (NARROW, columns)]
    for forms, outputs in ((linear, 0), (transposed_linear, 1)):
        if shapes.get("bias") not in (None, (shapes["weight"][outputs],)):
            continue
        between, benches = _BETWEEN, []
        for shape in tried:
            with on_bench(layer, dict.fromkeys(shapes, shape[outputs:][:1]) | {"weight": shape}) as bench:
                between = [b for b in between if bench.confirms(forms, bench.records(*b, shape[1 - outputs]))]
            benches.append(bench)
        if between:
            ranks, sizes = [len(b) + 2 for b in between], {-1: shapes["weight"][1 - outputs]}
            return _rule(layer, _Confirmed("linear", forms, ranks, sizes), *benches)
    return None


def _scaled_embedding(layer: Any, activations: list[Any], backprops: Tensor) -> dict[Any, Form]:
    """The scale is what the layer makes of a table of ones now, with its own rounding."""
    ids = activations[0]
    ones = backprops.new_ones((), dtype=layer.weight.dtype).expand(layer.num_embeddings, backprops.shape[-1])
    with torch_private.substituted([(layer, "weight", ones)]):
        scales = type(layer).forward(layer, ids.new_zeros((1,) * ids.ndim))
    return embedding(layer, activations, backprops * scales)


@recogniser
def scaled_embedding(layer: nn.Module) -> Rule | None:
    if not isinstance(layer, nn.Embedding) or (shapes := own_shapes(layer, scalars=True)).keys() != {
        "weight"
    }:
        return None
    count, width = shapes["weight"]
    if count != layer.num_embeddings or layer.max_norm is not None:
        return None
    with on_bench(layer, {"weight": (count, width if count * width <= LARGE else NARROW)}) as bench:
        # A layer that takes ids outside its table maps them somehow.
        outside = {-1, -100, count, 2 * count + 1} | {
            s.value for s in reads_of(layer).settings if type(s.value) is int
        }
        if any(
            bench.output(torch.tensor([[at]], device="cpu")) is not None
            for at in outside
            if not 0 <= at < count
        ):
            return None
        every = torch.randperm(3 * count, generator=bench.generator, device="cpu") % count
        inputs = [
            every[:3],
            every.view(3, count),
            *(every[:3].view(3, *[1] * r).expand(3, *[2] * r) for r in (2, 3)),
        ]
        ranks = [ids.ndim for ids in inputs if bench.confirms(_scaled_embedding, ids)]
    return _rule(layer, _Confirmed("embedding", _scaled_embedding, ranks, {}), bench) if 2 in ranks else None

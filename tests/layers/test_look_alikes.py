"""Classes with their own `forward` take a rule if they compute its formula, for as long as they do."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.bart.modeling_bart import BartScaledWordEmbedding
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.convnext.modeling_convnext import ConvNextLayerNorm
from transformers.models.falcon.modeling_falcon import FalconLinear
from transformers.models.gemma3.modeling_gemma3 import Gemma3TextScaledWordEmbedding

import dpgrad
from dpgrad.layers import rule_for
from tests.layers.test_rules import assert_rule
from tests.support import models, reference


def subclass(parent, forward, *arguments, **attributes):
    layer = type("Thin", (parent,), {"forward": forward})(*arguments)
    vars(layer).update(attributes)
    return layer


def ids(*shape):
    return torch.randint(9, (3, *shape))


ALIKE = {
    "Gemma": (lambda: Gemma3TextScaledWordEmbedding(9, 4, 0, 2.5), lambda: ids(6), "embedding"),
    "BART": (lambda: BartScaledWordEmbedding(9, 4, 1, 0.5), lambda: ids(2, 3), "embedding"),
    "Falcon": (lambda: FalconLinear(6, 6), lambda: torch.randn(3, 2, 6), "linear"),
    "transposed": (
        lambda: subclass(nn.Linear, lambda s, x: x @ s.weight + s.bias, 6, 6),
        lambda: torch.randn(3, 6),
        "linear",
    ),
    "Cohere": (lambda: CohereLayerNorm(6), lambda: torch.randn(3, 2, 6), "layer norm"),
    "Cohere's by head": (lambda: CohereLayerNorm((2, 6)), lambda: torch.randn(3, 4, 2, 6), "layer norm"),
    "ConvNeXt": (lambda: ConvNextLayerNorm(4), lambda: torch.randn(3, 4, 4, 4), "layer norm"),
    "ConvNeXt's by channel": (
        lambda: ConvNextLayerNorm(4, data_format="channels_first"),
        lambda: torch.randn(3, 4, 4, 4),
        "layer norm",
    ),
    "group norm": (
        lambda: subclass(nn.GroupNorm, lambda s, x: nn.GroupNorm.forward(s, x).to(x.dtype), 2, 6),
        lambda: torch.randn(3, 6, 4),
        "group norm",
    ),
}


@pytest.mark.parametrize("freeze", [None, "weight"])
@pytest.mark.parametrize("name", ALIKE)
def test_a_look_alike_takes_the_rule(name, freeze):
    torch.manual_seed(0)
    build, inputs, rule = ALIKE[name]
    assert rule_for(build()).name == rule
    assert_rule(build(), inputs(), freeze=freeze)


def linear(forward, size=6, **attributes):
    return subclass(nn.Linear, lambda s, x: forward(s, x, nn.Linear.forward), size, size, **attributes)


def table(forward):
    return subclass(nn.Embedding, lambda s, x: forward(x, lambda at: F.embedding(at, s.weight)), 9, 4)


UNLIKE = {
    "scaled": lambda: linear(lambda s, x, f: 1.001 * f(s, x)),
    "capped": lambda: linear(lambda s, x, f: 300 * (f(s, x) / 300).tanh()),
    "masked": lambda: linear(lambda s, x, f: F.linear(x, s.weight * s.mask, s.bias), mask=torch.ones(6, 6)),
    "large, with its last outputs off": lambda: linear(
        lambda s, x, f: f(s, x) * (torch.arange(len(s.weight)) < 1090), 1100
    ),
    "by length": lambda: linear(lambda s, x, f: f(s, x) * (1 + (x.shape[1] > 8))),
    "by position": lambda: linear(lambda s, x, f: f(s, torch.cat([x[:, :8], 2 * x[:, 8:]], 1))),
    "by value": lambda: linear(lambda s, x, f: f(s, x / 2 if x.max() > 1e9 else x)),
    "by chance": lambda: linear(lambda s, x, f: f(s, x) * (torch.rand(()) > 1e-6)),
    "by a config": lambda: linear(lambda s, x, f: f(s, s.config["gain"] * x), config={"gain": 1}),
    "with notes": lambda: linear(lambda s, x, f: setattr(s, "last", x) or f(s, x)),
    "shifted ids": lambda: table(lambda x, f: f((x + 2).clamp(max=8))),
    "hashed ids": lambda: table(lambda x, f: f(x % 9)),
    "one id apart": lambda: table(lambda x, f: f(x) * (1 + (x == 7))[..., None]),
    "normalised rows": lambda: table(lambda x, f: F.normalize(f(x), dim=-1)),
    "another eps": lambda: subclass(
        nn.LayerNorm, lambda s, x: F.layer_norm(x, (6,), s.weight, s.bias, 0.1), 6
    ),
    "unbiased": lambda: subclass(
        nn.LayerNorm, lambda s, x: s.weight * (x - x.mean(-1, True)) / x.std(-1, keepdim=True) + s.bias, 6
    ),
}


@pytest.mark.parametrize("name", UNLIKE)
def test_another_formula_does_not(name):
    assert rule_for(UNLIKE[name]()) is None


def test_check_does_not_mistake_a_square_weight_for_its_transpose():
    model = nn.Sequential(ALIKE["transposed"][0](), nn.Tanh(), nn.Linear(6, 2))
    result = dpgrad.check(model, F.cross_entropy, (torch.randn(4, 6), torch.tensor([0, 1, 1, 0])))
    assert result.ok and result.error < 1e-10


def test_a_layer_that_rebuilds_its_weight_in_a_trial_gets_its_own_back():
    def growing(self, ids):
        if ids.max() >= len(self.weight):
            self.weight = nn.Parameter(torch.zeros(int(ids.max()) + 1, 4))
        return F.embedding(ids, self.weight)

    layer = subclass(nn.Embedding, growing, 9, 4)
    weight = layer.weight
    assert rule_for(layer) is None and layer.weight is weight


def methods_of_exact_steps(layer, inputs, change, steps):
    """`change(layer, step)` comes before each step, each of which must equal the loop."""
    twin, batch, methods = copy.deepcopy(models.shaken(layer)), {"x": inputs}, []
    private, optimizer, loader = reference.made_private(layer, batch, 0.1)
    for step in range(1, steps + 1):
        for model in (twin, layer):
            change(model, step)
        reference.run_epoch(private, optimizer, loader, loss)
        found = {name: 3 * gradient for name, gradient in reference.gradients_of(private).items()}
        reference.assert_close(
            found, reference.clipped_sum(reference.record_gradients(twin, loss, batch), 0.1)
        )
        methods.append(private._tracker.plans.methods()[0][2])
    return methods


def loss(model, batch):
    return model(batch["x"]).sin().mean()


@pytest.mark.parametrize("kept", ["on the layer", "on the class", "as an empty buffer", "nowhere"])
def test_a_layer_whose_setting_changes_is_recognised_again(kept):
    def forward(self, x):
        gain = getattr(self, "gain", None)
        return F.linear(x if gain is None else gain * x, self.weight, self.bias)

    layer = subclass(nn.Linear, forward, 6, 6)
    if kept == "as an empty buffer":
        layer.register_buffer("gain", None)
    elif kept != "nowhere":
        (layer if kept == "on the layer" else type(layer)).gain = 1.0

    def change(model, step):
        if step == 3:
            model.gain = torch.tensor(2.0)

    methods = methods_of_exact_steps(layer, torch.randn(3, 6).double(), change, 3)
    assert [method == "linear" for method in methods] == [True, True, False]


def test_a_layer_that_counts_its_calls_ends_with_a_fallback():
    layer = linear(lambda s, x, f: f(s, x), calls=0)
    methods = methods_of_exact_steps(
        layer, torch.randn(3, 6).double(), lambda m, step: setattr(m, "calls", step), 3
    )
    assert [method == "linear" for method in methods] == [True, True, False]


def test_a_formula_that_changes_from_outside_the_layer_is_noticed_by_the_repeated_checks():
    outside = {}
    layer = linear(lambda s, x, f: F.linear(outside["gain"] * x, s.weight, s.bias))
    inputs = torch.randn(3, 6).double()
    methods = methods_of_exact_steps(layer, inputs, lambda _, step: outside.update(gain=step), 2)
    assert [method == "linear" for method in methods] == [True, False]


def test_a_layer_that_reaches_its_weight_through_a_method_stays_out_of_compiled_graphs():
    class Helped(nn.Linear):
        def project(self, x):
            return x @ self.weight.T + self.bias

        def forward(self, x):
            return self.project(x)

    assert [rule_for(cls(6, 6)).compilable for cls in (FalconLinear, Helped)] == [True, False]


def test_an_embeddings_scale_is_read_at_each_call():
    layer = Gemma3TextScaledWordEmbedding(9, 4, 0, 2.5)
    assert (
        methods_of_exact_steps(layer, ids(5), lambda m, step: m.embed_scale.fill_(step), 3)
        == ["embedding"] * 3
    )

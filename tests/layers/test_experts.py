"""Stacked experts and their routers, against the one-record loop."""

import copy
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import dpgrad
from dpgrad.cli.finetune.models import checkpoint_activations
from dpgrad.forms import Term, Weights, add_together, grouped, measures_of, sketch_of
from dpgrad.forms.routed import RoutedForm
from dpgrad.layers import experts, rule_for
from tests.support import models, reference
from tests.support.tiny import Net, squares

FAMILIES = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 24, "head_dim": 4},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 4},  # Transposed and interleaved, with biases and clamps.
}


def mixture(kind):
    return models.causal(kind, num_experts_per_tok=2, experts_implementation="eager", **FAMILIES[kind])


@pytest.mark.parametrize(
    ("kind", "implementation", "strategy"),
    [
        ("qwen3_moe", "eager", "one_pass"),
        ("qwen3_moe", "grouped_mm", "one_pass"),
        ("gpt_oss", "batched_mm", "one_pass"),
        ("gpt_oss", "eager", "two_pass"),
        ("gpt_oss", "grouped_mm", "two_pass"),
    ],
)
def test_transformers_experts_take_the_rule(kind, implementation, strategy):
    model, batch = mixture(kind), models.tokens()
    gradients = reference.record_gradients(model, models.own_loss, batch)
    bound = reference.norms_of(gradients).median().item()
    model.set_experts_implementation(implementation)
    if is_grouped := implementation == "grouped_mm":  # It has no float64.
        model.float()
    if strategy == "two_pass":
        checkpoint_activations(model)
    private, optimizer, loader = reference.made_private(model, batch, bound, strategy=strategy)
    reference.run_epoch(private, optimizer, loader, models.own_loss)
    found = {name: 5 * gradient for name, gradient in reference.gradients_of(private).items()}
    reference.assert_close(found, reference.clipped_sum(gradients, bound), 1e-4 if is_grouped else 1e-6)
    methods = {name.split(".")[-1]: method for name, _, method in private._tracker.plans.methods()}
    assert methods["experts"] == "experts"
    assert kind == "gpt_oss" or (methods["gate"] == "product" and "fallback" not in str(methods))
    reference.run_epoch(private, optimizer, loader, models.own_loss)  # This step repeats the checks.
    with mock.patch.object(experts, "_by_expert", side_effect=experts._by_expert) as recomputed:
        reference.run_epoch(private, optimizer, loader, models.own_loss)
    assert recomputed.called != is_grouped


class Stack(nn.Module):
    """Experts without a gate, in a user's own words."""

    def __init__(self, after=lambda rows: rows):
        super().__init__()
        self.second, self.first = nn.Parameter(torch.randn(3, 8, 12)), nn.Parameter(torch.randn(3, 12, 8))
        self.bend, self.afters = nn.Tanh(), [after]

    def forward(self, tokens, chosen, shares):
        out = torch.zeros_like(tokens)
        for expert in range(3):
            rows, ranks = (chosen == expert).nonzero(as_tuple=True)
            made = self.bend(tokens[rows] @ self.first[expert].T) @ self.second[expert].T
            out = out.index_add(0, rows, self.afters[0](made) * shares[rows, ranks, None])
        return out


def routed(stack, time_first=False, options=4):
    """The router may also choose a fourth expert, which does not exist."""

    def forward(self, x):
        x = x.transpose(0, 1) if time_first else x
        tokens = x.flatten(0, 1)
        shares, chosen = (tokens @ self.router).softmax(-1).topk(2)
        out = checkpoint(self.stack, tokens, chosen, shares, use_reentrant=False).view(x.shape)
        return out.transpose(0, 1) if time_first else out

    torch.manual_seed(0)
    return Net(forward, stack=stack, router=nn.Parameter(torch.randn(8, options))).double()


def tokens(records=5, length=4):
    return {"x": torch.randn(records, length, 8, dtype=torch.float64)}


@pytest.mark.parametrize("time_first", [False, True])
@pytest.mark.parametrize("length", [4, 40])  # Factored, and dense.
def test_a_users_own_stack_takes_the_rule(time_first, length):
    model, batch = routed(Stack(), time_first), tokens(5, length)
    result = dpgrad.check(copy.deepcopy(model), squares, batch, verbose=False)
    assert result.ok and [layer[2] for layer in result.layers] == ["product", "experts"]
    model.stack.first.requires_grad_(time_first)
    reference.assert_exact(model, squares, batch)


def test_experts_with_another_formula_are_exact_without_the_rule():
    stack = Stack(lambda rows: rows.clamp(max=1))
    assert rule_for(stack) is None
    reference.assert_exact(routed(stack), squares, tokens())


def test_experts_with_a_capacity_that_no_batch_has_reached_yet_do_not_take_the_rule():
    assert rule_for(Stack(lambda rows: rows * (torch.arange(len(rows)) < 5000)[:, None])) is None


def test_a_negative_number_means_no_expert_only_where_the_layer_skips_it():
    class Wrapping(Stack):
        def forward(self, tokens, chosen, shares):
            return super().forward(tokens, chosen % 3, shares)

    def loss(model, batch):
        x = batch["x"]
        return model(x, torch.tensor([[-1, 1]]).expand(len(x), 2), x[:, 2:4]).square().mean()

    batch = {"x": torch.randn(5, 8, generator=torch.Generator().manual_seed(0)).double()}
    reference.assert_exact(Stack().double(), loss, batch)
    with pytest.raises(dpgrad.PrivacyError, match="Wrapping was given the number of an expert"):
        reference.assert_exact(Wrapping().double(), loss, batch)


@given(
    st.integers(1, 4),
    st.integers(1, 2),
    st.lists(st.sampled_from([0, 1, 3, 20, 600]), min_size=1, max_size=3),
)
def test_the_form_equals_its_rows_added_up(units, size, counts):
    torch.manual_seed(0)
    records, total = units * size + 1, sum(counts)
    left, right = torch.randn(total, 3).double(), torch.randn(total, 2).double()
    owners = torch.randint(records, (total,))
    chosen = torch.repeat_interleave(torch.tensor(counts))
    expected = torch.zeros(records, len(counts), 3, 2).double()
    expected.index_put_((owners, chosen), left[:, :, None] * right[:, None], accumulate=True)
    order = torch.randperm(records)
    left[owners == order[0]] = torch.nan  # The record that is left out.
    form = RoutedForm(left, right, counts, owners, expected.shape)
    weights, out = torch.rand(records).double().index_fill(0, order[:1], 0), torch.ones_like(expected[0])
    add_together([Term(form, out, Weights(weights), True)])
    assert torch.allclose(out, torch.tensordot(weights, expected, 1))
    assert torch.allclose(measures_of(form)[0][order[1:]], expected[order[1:]].flatten(1).square().sum(1))
    joined, by_unit = grouped(form, size, order[1:]), expected[order[1:]].unflatten(0, (units, size)).sum(1)
    assert torch.allclose(joined.dense(), by_unit)
    assert torch.allclose(sketch_of(joined), sketch_of(form)[order[1:]].unflatten(0, (units, size)).sum(1))

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from dpgrad.cli.finetune.models import checkpoint_activations
from tests.support import losses, models, reference, units
from tests.support.compiling import compile_blocks, with_fused_norms
from tests.support.tiny import Net, sequences, squares


def graphs_of_an_exact_step(
    model, records, backend="aot_eager", assert_exact=reference.assert_exact, **options
):
    counters = []

    def compiled(model):
        counters.append(compile_blocks(model, backend))
        return model

    assert_exact(model, models.own_loss, records, parallelise=compiled, pad_batches=True, **options)
    return counters[0].frame_count


def assert_exact_compiled(model, backend="aot_eager", **options):
    graphs = graphs_of_an_exact_step(model, models.tokens(), backend, max_physical_batch_size=3, **options)
    assert graphs == 1  # Equal blocks share one graph.


@pytest.mark.parametrize(("fused", "strategy"), [(False, "two_pass"), (True, "one_pass")])
def test_blocks_compile_whole(fused, strategy):
    model = models.llama(use_cache=False)
    assert_exact_compiled(with_fused_norms(model) if fused else model, strategy=strategy)


def test_with_activation_checkpointing():
    model = models.llama(use_cache=False)
    checkpoint_activations(model)
    # transformers' attention sets a context variable, which a compiled checkpoint must be told to ignore.
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        assert_exact_compiled(model, strategy="two_pass")


def test_users_share_one_graph_however_their_records_are_grouped():
    options = {"max_physical_batch_size": 5, "assert_exact": units.assert_exact}
    assert graphs_of_an_exact_step(models.llama(use_cache=False), models.tokens(12), **options) == 1


def test_the_default_backend():
    """torch 2.11 declares a result of fused attention as float32, even where it is float64."""
    with sdpa_kernel(SDPBackend.MATH) if torch.__version__ < "2.12" else contextlib.nullcontext():
        assert_exact_compiled(models.llama(use_cache=False), "inductor")


def test_poisson_batches_cause_no_recompilation():
    model = models.llama(use_cache=False)
    counter = compile_blocks(model)
    options = {"batch_size": 3, "max_physical_batch_size": 4, "pad_batches": True}
    # Each record has padding, because transformers drops a mask that hides nothing: see the next test.
    records = models.tokens(61)
    padded = {key: values[records["attention_mask"][:, -1] == 0] for key, values in records.items()}
    private, optimizer, loader = reference.made_private(model, padded, **options)
    reference.run_epoch(private, optimizer, loader, models.own_loss)
    assert (optimizer.steps, counter.frame_count) == (20, 1)


def test_a_microbatch_without_padded_tokens_is_exact_in_a_graph_of_its_own():
    records = models.tokens()
    whole = {key: values[records["attention_mask"].all(1)] for key, values in records.items()}
    # Four records with padding cannot reach all five microbatches.
    records = {key: torch.cat([values, *[whole[key]] * 5]) for key, values in records.items()}
    assert graphs_of_an_exact_step(models.llama(use_cache=False), records, max_physical_batch_size=2) == 2


@pytest.mark.parametrize("order", ["before", "after", "in place"])
def test_a_whole_model_with_a_fallback_layer(order):
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 2), nn.PReLU()).double()
    expected = reference.clipped_sum(reference.record_gradients(model, squares, sequences()), 0.1)
    model = copy.deepcopy(model)
    if order == "in place":
        model.compile(backend="aot_eager")
    model = torch.compile(model, backend="aot_eager") if order == "before" else model
    private, optimizer, loader = reference.made_private(model, sequences(), 0.1)
    run = torch.compile(private, backend="aot_eager") if order == "after" else private
    for _ in range(2):
        reference.run_epoch(run, optimizer, loader, squares)
    reference.assert_close({name: 5 * g for name, g in reference.gradients_of(private).items()}, expected)


@pytest.mark.parametrize("whole", [False, True])
def test_a_model_with_its_own_mean_loss_stays_compiled(whole):
    torch.compiler.reset()
    graphs, batch = [], losses.batch_of()
    written, wanted = losses.MEANS["weighted tokens"]
    model = Net(
        lambda s, x, tokens: written(s.body(x), {"tokens": tokens}),
        body=Net(lambda s, x: s.layers(x), layers=losses.model_for()),
    )
    gradients = reference.record_gradients(model, lambda m, b: wanted(m.body(b["x"]), b), batch)

    def backend(graph, _):
        graphs.append(graph.code)
        return graph.forward

    (model if whole else model.body).compile(backend=backend)
    found = reference.private_sum(model, lambda m, b: m(b["x"], b["tokens"]), batch, 0.1, epochs=3)
    reference.assert_close(found, reference.clipped_sum(gradients, 0.1))
    assert [(code.count("tanh("), "cross_entropy" in code) for code in graphs] == [(1, whole)]

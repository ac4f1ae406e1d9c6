"""What dpgrad relies on in torch's private interfaces. tests/distributed covers FSDP2 and meshes."""

import datetime
import pickle
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
import torch._functorch.config
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import dpgrad
from dpgrad import torch_private, torch_trial
from dpgrad.checks.probe.repeatable import WithoutRandomness
from tests.support import models
from tests.support.ranks import run_on_ranks


def seen_in_backward(question, start):
    x, answers = torch.ones(2, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda _: answers.append(question()))
    start(y.sum(), x)
    return answers[0]


def test_the_state_of_backward():
    assert not torch_private.in_backward()
    assert len({seen_in_backward(torch_private.backward_number, torch.autograd.grad) for _ in range(2)}) == 2
    assert seen_in_backward(torch_private.in_backward, lambda y, x: y.backward())
    assert seen_in_backward(torch_private.accumulates, lambda y, x: y.backward())
    assert not seen_in_backward(torch_private.accumulates, torch.autograd.grad)
    assert seen_in_backward(torch_private.keeps_graph, lambda y, x: y.backward(retain_graph=True))
    assert not seen_in_backward(torch_private.keeps_graph, lambda y, x: y.backward())


def test_the_running_node_can_end_a_second_pass():
    x, nodes = torch.ones(2, requires_grad=True), []
    y = (inner := x * 2) * 3
    for tensor in (y, inner):
        tensor.grad_fn.register_hook(lambda *_: nodes.append(torch_private.running_node()))
    y.sum().backward(retain_graph=True)
    y.sum().backward(inputs=[torch.autograd.graph.GradientEdge(nodes[0], 0)])
    assert nodes == [y.grad_fn, inner.grad_fn, y.grad_fn]
    outputs = [checkpoint(torch.sin, x, use_reentrant=reentrant) for reentrant in (True, False)]
    assert [torch_private.is_reentrant_checkpoint(output.grad_fn) for output in outputs] == [True, False]


@torch._functorch.config.patch(donated_buffer=True)
def test_a_compiled_backward_that_ran_once_can_be_repeated():
    torch_private.let_compiled_backward_repeat()
    block = torch.compile(nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2)), backend="aot_eager")
    block(torch.ones(3, 2)).sum().backward()
    loss = block(torch.ones(3, 2)).sum()
    for _ in range(2):
        loss.backward(retain_graph=True)
    assert [*block.parameters()][-1].grad.tolist() == [9, 9]


def test_a_callback_runs_after_the_last_gradient():
    x, found = torch.ones(2, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda _: torch_private.after_backward(lambda: found.append(x.grad.tolist())))
    y.sum().backward()
    assert found == [[2, 2]]


def test_a_substitute_is_seen_and_then_removed():
    layer = nn.Linear(1, 1, bias=False)
    weight = layer.weight
    with torch_private.substituted([(layer, "weight", torch.full((1, 1), 5.0))]):
        assert layer(torch.ones(1)) == 5
    assert layer.weight is weight


def test_the_version_counts_changes():
    tensor = torch.ones(1)
    assert torch_private.version(tensor.add_(1).mul_(2)) == 2


def test_overrides_can_be_switched_off_or_skipped():
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            with torch_private.without_subclass_dispatch():
                return func(*args, **(kwargs or {}))

    x = torch.ones(2, 1, 2).as_subclass(Watched)
    with torch_private.without_torch_function():
        x.sin()
    assert not seen
    weights = torch.ones(6, 2), None, None, None, False, 0.0, torch.ones(2, 2), None
    torch_private.body_of(F.multi_head_attention_forward)(x, x, x, 2, 1, *weights)
    assert F.linear in seen
    assert F.multi_head_attention_forward not in seen


def test_every_batch_norm_has_one_base():
    kinds = nn.BatchNorm1d, nn.BatchNorm3d, nn.SyncBatchNorm, nn.LazyBatchNorm2d
    assert all(issubclass(kind, torch_private.BatchNorm) for kind in kinds)


def test_real_tensors_inside_a_simulation():
    with torch._subclasses.FakeTensorMode(), torch_private.real_tensors():
        assert torch.ones(2).sum().item() == 2


def test_function_modes_are_set_aside_and_come_back():
    with torch.device("meta"), WithoutRandomness():
        with torch_private.without_function_modes():
            assert torch.randn(9).unique().numel() == 9
            with WithoutRandomness():
                assert torch.randn(9).unique().numel() == 1
        assert torch.ones(1).is_meta and torch.randn(9, device="cpu").unique().numel() == 1


def test_what_is_not_plain_autograd():
    seen = [torch_private.is_plain_autograd()]

    def block(x):
        seen.append(torch_private.is_plain_autograd())
        return x.sin()

    checkpoint(block, torch.ones(2, requires_grad=True), use_reentrant=False).sum().backward()
    torch.vmap(block)(torch.ones(2))
    with torch.autograd.forward_ad.dual_level():
        block(torch.ones(2))
    assert seen == [True, False, False, False, False]


@pytest.mark.parametrize("viewed", [False, True])
def test_a_hook_on_the_filling_node_survives_a_change_in_place(viewed):
    y, seen = torch.ones(4, requires_grad=True) * 2, []
    y = y.view(2, 2) if viewed else y
    node, is_base = torch_private.node_that_filled(y)
    node.register_prehook(lambda gradients: seen.append(gradients[0].tolist()))
    y.mul_(3).sum().backward()
    assert (seen, is_base) == ([[3, 3, 3, 3]], viewed)


def test_no_node_stands_for_a_part_or_a_reordering():
    y = torch.ones(2, 2, requires_grad=True) * 2
    assert [torch_private.node_that_filled(view)[0] for view in (y[0], y.T)] == [None, None]


def test_the_table_of_children_is_live():
    model = nn.Sequential()
    table = torch_private.own_modules(model)
    model.append(nn.ReLU())
    assert list(table) == ["0"]


def test_a_precision_that_is_only_inherited_is_not_a_backends_own():
    with torch.backends.flags(fp32_precision="tf32"):
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
        assert torch_private.own_matmul_precision("cuda") == "none"
        assert torch.backends.fp32_precision == "tf32"


def test_a_cpu_tensor_has_no_stream():
    assert torch_private.stream_of(torch.ones(1)) is None


@pytest.mark.cuda
def test_the_current_stream():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert torch_private.stream_of(torch.ones(1, device="cuda")) == (0, stream.cuda_stream)


def test_vmap_loops_without_a_warning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with torch_private.quiet_vmap():
            torch.vmap(torch.histc)(torch.ones(2, 3))
        assert not caught
        torch.vmap(torch.histc)(torch.ones(2, 3))
    assert "performance drop" in str(caught[0].message)


def test_an_attribute_is_left_out_of_pickles():
    parameter = nn.Parameter(torch.ones(2))
    parameter.kept, parameter.secret = 1, 2
    undo = torch_private.leave_out_of_pickles(parameter, "secret")
    assert vars(pickle.loads(pickle.dumps(parameter))) == {"kept": 1}
    undo()
    assert vars(pickle.loads(pickle.dumps(parameter))) == {"kept": 1, "secret": 2}


def gloo_has_the_groups_timeout():
    group = torch.distributed.new_group(timeout=datetime.timedelta(seconds=123))
    link = torch_private.gloo_beside(group, torch.device("cpu"), "test")
    assert (link.rank(), link.size(), link.options._timeout.seconds) == (group.rank(), 2, 123)
    torch.distributed.barrier()  # Returning closes the link, on which the other rank may still be connecting.


def test_gloo_beside_a_group():
    run_on_ranks(gloo_has_the_groups_timeout, 2)


def long_named_collectives_end_together():
    """With two threads, torch 2.13 aborts within the first few hundred."""
    group, tensors = torch.distributed.new_group(), [torch.ones(400_000)] * 2 + [torch.ones(2)] * 400
    assert group._get_backend(torch.device("cpu")).options._threads == 1
    for _ in range(20):
        gathered = [torch.empty_like(tensor) for tensor in tensors]
        pairs = zip(gathered, tensors, strict=True)
        for work in [group.allgather_coalesced([[out]], [tensor]) for out, tensor in pairs]:
            work.wait()
        assert all(map(torch.equal, gathered, tensors))


def test_gloo_with_one_thread_keeps_the_heap_whole():
    run_on_ranks(long_named_collectives_end_together, 1)


def test_a_view_is_told_from_a_copy():
    x = torch.ones(2, 3)
    assert torch_private.is_view_of(x.T[1:].detach(), x) and not torch_private.is_view_of(x.clone(), x)


def test_a_dispatch_mode_sees_operators_with_their_schemas():
    seen = []

    class Watching(torch_private.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(torch_private.schema_of(func))
            return func(*args, **(kwargs or {}))

    x = torch.ones(2)
    with Watching():
        x.add_(x)
        with torch_private.without_dispatch_modes():
            x.sin()
    assert seen == [("add_", {"self": None, "other": None, "alpha": 1}, ["self"])]
    assert torch_private.base_of(x[:1]) is x
    types = torch_private.types_of(torch.ops.aten.sum.dim_IntList)
    assert "int" in types["dim"] and (types["self"], types["keepdim"]) == ("Tensor", "bool")


def test_compiled_code_can_be_run_eagerly_for_a_while():
    graphs = []
    compiled = torch.compile(lambda x: 2 * x, backend=lambda graph, _: graphs.append(graph) or graph)
    with torch_private.eagerly():
        compiled(torch.ones(2))
    assert not graphs
    compiled(torch.ones(2))
    assert len(graphs) == 1


def test_both_ways_of_compiling_a_module_are_known():
    in_place = nn.ReLU()
    in_place.compile(backend="eager")
    modules = torch.compile(nn.ReLU(), backend="eager"), in_place, nn.ReLU()
    assert [torch_private.is_compiled(module) for module in modules] == [True, True, False]


def test_modes_that_lie_lowest_may_come_and_go_inside_anothers_block():
    seen = []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(self)
            return func(*args, **(kwargs or {}))

    class Operators(torch_private.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert torch_private.is_operator(func) and not torch_private.is_operator(torch.neg)
            seen.append(self)
            return func(*args, **(kwargs or {}))

    def watchers():
        seen.clear()
        torch.neg(x)
        return list(seen)

    x, ours, theirs = torch.ones(2), (Functions(), Operators()), (Functions(), Operators())
    with torch.device("cpu"), theirs[0], theirs[1]:
        torch_private.put_modes(*ours, on=True)
        assert watchers() == [theirs[0], ours[0], theirs[1], ours[1]]
    assert watchers() == list(ours)
    with torch_private.without_mode(ours[1]):
        assert watchers() == [ours[0]]
    torch.set_default_device("cpu")
    torch_private.put_modes(*ours, on=True)
    torch.set_default_device(None)
    assert watchers() == list(ours)
    torch_private.put_modes(*ours, on=False)
    assert not watchers()


def test_a_global_hook_can_read_the_keywords():
    seen = []
    with nn.modules.module.register_module_forward_pre_hook(
        lambda *_: seen.append(torch_private.keywords_of_running_call())
    ):
        nn.Identity()(input=3)
    assert seen == [{"input": 3}]


def test_hooks_are_listed():
    layer = nn.Linear(2, 2)
    tables = torch_private.forward_hooks(layer)
    layer.register_forward_pre_hook(print), layer.register_forward_hook(print)
    assert [len(table) for table in tables] == [1, 1] and not torch_private.gradient_hooks(layer.weight)
    layer.weight.register_hook(abs), layer.weight.register_post_accumulate_grad_hook(print)
    assert torch_private.gradient_hooks(layer.weight) == [abs, print]


def test_autograds_nodes_are_counted():
    x, before = torch.ones(2, requires_grad=True), torch_private.autograd_nodes_so_far()
    x.sin().cos()
    assert torch_private.autograd_nodes_so_far() - before == 2


def test_a_mapped_tensor_is_told_from_a_plain_one():
    seen = []
    torch.vmap(lambda row: seen.append(torch_private.is_transformed(row)) or row)(x := torch.ones(2))
    assert seen == [True] and not torch_private.is_transformed(x)


def test_each_word_of_a_generators_state_counts():
    def draws(words):
        generator = torch.Generator().set_state(torch_private.mersenne_state(words))
        return tuple(torch.rand(1300, generator=generator).tolist())

    words = np.random.default_rng(0).integers(2**32, size=624, dtype=np.uint32)
    changed = [np.where(np.arange(624) == place, ~words, words) for place in (1, 300, 623)]
    assert len({draws(own) for own in (words, words, *changed)}) == 4


def test_a_transformers_models_loss_function_is_put_back():
    model = models.one_block()
    usual, names = model.loss_function, set(vars(model))
    with torch_private.with_loss_function(model, print):
        assert model.loss_function is print
    assert model.loss_function is usual and set(vars(model)) == names


def test_autocast_on_any_device_shows():
    with torch.autocast("cpu"):
        assert torch_private.autocasts_anywhere()
    assert not torch_private.autocasts_anywhere()


@pytest.mark.parametrize(
    ("name", "changed"),
    [
        ("version", lambda tensor: 0),
        ("keeps_graph", lambda: False),
        ("accumulates", lambda: True),
        ("autograd_nodes_so_far", lambda: 0),
        ("gradient_hooks", lambda parameter: []),
        ("forward_hooks", lambda module: module.hooks_of_another_name),
        ("put_modes", lambda *modes, on: None),
        ("mersenne_state", lambda words: torch.Generator().get_state()),
        ("BatchNorm", torch_private._found("torch.nn.modules.batchnorm:_Gone")),
        ("saving_hooks", torch_private._found("torch._C:_gone")),
    ],
)
def test_an_interface_that_has_changed_is_a_clear_error(name, changed, monkeypatch):
    monkeypatch.setattr(torch_private, name, changed)
    torch_trial.require_known_interfaces.cache_clear()
    with pytest.raises(dpgrad.PrivacyError, match="has changed its interface for .* install a torch from"):
        dpgrad.GradSampleModule(torch.nn.Linear(2, 2))


def test_the_library_is_imported_on_a_torch_that_lacks_some_names():
    program = """
import torch, torch.distributed.fsdp, torch.distributed.tensor, torch._dynamo
del torch.distributed.reduce_scatter_tensor, torch._C._current_graph_task_id
del torch.utils._python_dispatch.TorchDispatchMode, torch._subclasses.fake_tensor.unset_fake_temporarily
from dpgrad import PrivacyEngine, GradSampleModule
print("imported")
GradSampleModule(torch.nn.Linear(2, 2))
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.stdout == "imported\n" and "Upgrade dpgrad" in run.stderr.splitlines()[-1]

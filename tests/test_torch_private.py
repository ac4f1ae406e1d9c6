"""What dpgrad relies on in torch's private interfaces. tests/distributed covers FSDP2 and meshes."""

import torch
import torch.nn.functional as F
from torch import nn

from dpgrad import torch_private


def seen_in_backward(question, start):
    x, answers = torch.ones(2, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda _: answers.append(question()))
    start(y.sum(), x)
    return answers[0]


def test_the_state_of_backward():
    assert not torch_private.in_backward()
    assert seen_in_backward(torch_private.in_backward, lambda y, x: y.backward())
    assert seen_in_backward(torch_private.accumulates, lambda y, x: y.backward())
    assert not seen_in_backward(torch_private.accumulates, torch.autograd.grad)
    assert seen_in_backward(torch_private.keeps_graph, lambda y, x: y.backward(retain_graph=True))
    assert not seen_in_backward(torch_private.keeps_graph, lambda y, x: y.backward())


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

"""BatchNorm in eval mode is an affine map of each record, and is refused in training mode."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dpgrad
from dpgrad import ModuleValidator, PrivacyError
from tests.support import loops, reference
from tests.support.loops import Program, in_both_loops
from tests.support.tiny import squares


class NormAndActivation(nn.BatchNorm2d):
    def __init__(self, channels):
        super().__init__(channels)
        self.drop, self.activation = nn.Dropout(0.0), nn.ReLU(inplace=True)

    def forward(self, x):
        return self.activation(self.drop(super().forward(x)))


def trained(layer):
    layer.running_mean.normal_()
    layer.running_var.uniform_(0.5, 2)
    for parameter in layer.parameters():
        parameter.data.normal_()
    return layer.double()


def classifier():
    first, activation, last = loops.classifier()
    return nn.Sequential(first, trained(nn.BatchNorm1d(8)), activation, last)


@pytest.mark.parametrize("frozen", [(), ("weight",), ("weight", "bias")])
@pytest.mark.parametrize(
    ("make", "shape", "method"),
    [
        (nn.BatchNorm1d, (), "batch norm"),
        (nn.BatchNorm1d, (2,), "batch norm"),
        (nn.BatchNorm2d, (2, 3), "batch norm"),
        (nn.BatchNorm3d, (2, 1, 2), "batch norm"),
        (nn.SyncBatchNorm, (2, 3), "batch norm"),
        (NormAndActivation, (2, 3), "fallback: a copy per record"),
        (lambda n: nn.InstanceNorm1d(n, affine=True, track_running_stats=True), (3,), None),
    ],
)
def test_in_eval_mode_it_is_exact(make, shape, method, frozen):
    layer = trained(make(4))
    for name in frozen:
        getattr(layer, name).requires_grad_(False)
    before = nn.Linear(*[(*shape, 4)[len(shape) - 1]] * 2)
    model, batch = nn.Sequential(before, layer).double().eval(), {"x": torch.randn(5, 4, *shape).double()}
    if method and not frozen:
        assert dpgrad.check(model, squares, batch, verbose=False).layers[1][2] == method
    statistics = copy.deepcopy(list(layer.buffers()))
    reference.assert_exact(model, squares, batch)
    assert all(map(torch.equal, statistics, layer.buffers()))


@in_both_loops
def test_a_layer_that_train_wakes_is_refused_and_the_remedy_keeps_it_frozen(loop):
    program = Program(loop, model=classifier().eval()).train()
    statistics = copy.deepcopy(list(program.model.buffers()))
    program.model.train()
    with pytest.raises(PrivacyError, match=r"`1` \(BatchNorm1d\).*training mode: freeze .*freeze_batch_norm"):
        program.train()
    ModuleValidator.freeze_batch_norm(program.model).train()
    assert torch.equal(*program.train().sums) and program.model[0].training
    assert all(map(torch.equal, statistics, program.model.buffers()))


@pytest.mark.parametrize("call", [lambda model, x: model(x), lambda model, x: model[:2](x)])
def test_a_woken_layer_keeps_nothing_of_a_call_without_gradients(call):
    model = classifier().eval()
    statistics, private = copy.deepcopy(list(model.buffers())), dpgrad.GradSampleModule(model).train()
    with torch.no_grad(), pytest.raises(PrivacyError, match="training mode"):
        call(model, torch.randn(4, 5).double())
    assert all(map(torch.equal, statistics, model.buffers()))
    for free in (copy.deepcopy(model), private.to_standard_module()):
        call(free, torch.randn(4, 5).double())


@in_both_loops
def test_statistics_that_the_loss_would_update_are_refused(loop):
    model = classifier().eval()
    statistics = copy.deepcopy(list(model.buffers()))

    def loss_fn(m, batch):
        with torch.no_grad():
            F.batch_norm(m[0](batch["x"]), m[1].running_mean, m[1].running_var, training=True)
        return loops.cross_entropy(m, batch)

    with pytest.raises(PrivacyError, match=r"`1\.running_mean` would be updated"):
        Program(loop, model=model).train(loss_fn)
    assert all(map(torch.equal, statistics, model.buffers()))


def test_without_statistics_it_is_refused_in_eval_mode_too():
    (problem,) = ModuleValidator.validate(nn.BatchNorm1d(3, track_running_stats=False).eval())
    assert "mixes the records" in str(problem) and "freeze" not in str(problem)


def test_the_refusal_names_freezing_first_for_trained_statistics():
    for layer, first in ((nn.BatchNorm2d(3), "GroupNorm"), (trained(nn.BatchNorm2d(3)), "freeze_batch_norm")):
        message = str(ModuleValidator.validate(layer)[0])
        assert min(("GroupNorm", "freeze_batch_norm"), key=message.index) == first


def test_frozen_statistics_stay_so_in_copies_and_pickles():
    model, file = ModuleValidator.freeze_batch_norm(nn.Sequential(NormAndActivation(3))), io.BytesIO()
    torch.save(dpgrad.GradSampleModule(model), file)
    file.seek(0)
    for other in (copy.deepcopy(model), torch.load(file, weights_only=False), ModuleValidator.fix(model)):
        assert not other.eval().train()[0].training and other[0].drop.training
        assert not other.eval()[0].drop.training and model[0].drop.training


def hooked():
    layer = nn.BatchNorm2d(3)
    layer.register_forward_hook(lambda _, __, output: F.relu(output))
    return layer


@pytest.mark.parametrize("make", [lambda: NormAndActivation(3), hooked])
def test_fix_refuses_a_layer_that_computes_more(make):
    with pytest.raises(PrivacyError, match=r"`0` .* would lose. Instead, freeze"):
        ModuleValidator.fix(nn.Sequential(make()))
    assert "ModuleValidator.fix" not in str(ModuleValidator.validate(make())[0])


def test_fix_replaces_a_subclass_that_computes_the_same():
    class Slow(nn.BatchNorm2d):
        def __init__(self, channels):
            super().__init__(channels, momentum=0.01)

    assert isinstance(ModuleValidator.fix(Slow(4)), nn.GroupNorm)

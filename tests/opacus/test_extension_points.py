"""What a script overrides, assigns or reads is honoured, or refused with what to use."""

import abc
import copy
import inspect
import io
import pickle

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import dpgrad
from dpgrad import PrivacyError
from tests.support import reference
from tests.support.loops import told
from tests.support.runs import Run, dataset, network

pytestmark = pytest.mark.filterwarnings("ignore:Secure RNG")
NEVER = "would never use your `{}`"
# An override of these is called wherever Opacus would call it.
HONOURED = {
    "DPOptimizer": "step pre_step zero_grad attach_step_hook state_dict load_state_dict param_groups state "
    "defaults original_optimizer noise_multiplier max_grad_norm expected_batch_size loss_reduction",
    "GradSampleModule": "forward zero_grad to_standard_module per_sample_gradient_norms",
    "PrivacyEngine": "make_private make_private_with_epsilon validate is_compatible get_compatible_module "
    "get_epsilon save_checkpoint load_checkpoint accountant secure_mode",
    "ModuleValidator": "validate is_valid fix fix_and_validate",
    "DPDataLoader": "from_data_loader sample_rate distributed",
    "ExponentialNoise": "step state_dict load_state_dict optimizer gamma last_epoch",
    "StepGradClip": "step state_dict load_state_dict optimizer gamma last_epoch step_size",
}


def by_hand(model, kind=dpgrad.DPOptimizer):
    plain = torch.optim.SGD(model.parameters(), 0.1)
    return kind(plain, noise_multiplier=0.0, max_grad_norm=1.0, expected_batch_size=5)


BUILD = {
    "DPOptimizer": lambda library, kind: by_hand(library.GradSampleModule(network()), kind),
    "GradSampleModule": lambda library, kind: kind(network()),
    "PrivacyEngine": lambda library, kind: kind(),
    "ModuleValidator": lambda library, kind: kind(),
    "DPDataLoader": lambda library, kind: kind(dataset(), sample_rate=0.5),
    "ExponentialNoise": lambda library, kind: kind(Run().optimizer, gamma=0.5),
    "StepGradClip": lambda library, kind: kind(Run().optimizer, gamma=0.5, step_size=1),
}


def members_in_opacus(name):
    """Those of its class and of an instance, and of the class that its ghost mode uses."""
    import opacus
    from opacus import data_loader, optimizers, schedulers, validators

    homes = opacus, data_loader, optimizers, schedulers, validators
    found = {key: value for home in homes for key, value in vars(home).items()}
    kinds = [found[key] for key in (name, f"{name}FastGradientClipping") if key in found]
    bases = [base for kind in kinds for base in inspect.getmro(kind) if base.__module__.startswith("opacus")]
    names = {key for holder in (*bases, BUILD[name](opacus, kinds[0])) for key in vars(holder)}
    torchs = {*vars(nn.Module()), *vars(DataLoader([0])), "_abc_impl"} - {"generator"}
    unread = {"dataset", "generator"} if name in ("PrivacyEngine", "DPDataLoader") else set()
    return {key for key in names - torchs - unread if not key.startswith("__")}


@pytest.mark.parametrize("name", BUILD)
def test_each_member_of_opacus_is_honoured_or_refused(name):
    kind, honoured = getattr(dpgrad, name), HONOURED[name].split()
    ours, members = BUILD[name](dpgrad, kind), members_in_opacus(name)
    assert members >= set(honoured) and set(dir(ours)) >= set(honoured)
    for member in members.difference(honoured):
        with pytest.raises(PrivacyError, match=NEVER.format(member)):
            BUILD[name](dpgrad, type("Mine", (kind,), {member: print, "__module__": __name__}))
        for holder in (ours, kind):
            with pytest.raises(PrivacyError, match=NEVER.format(member)):
                setattr(holder, member, print)
            if not hasattr(holder, member):
                with pytest.raises(AttributeError, match=rf"no `{member}`, as Opacus's has\. \w"):
                    getattr(holder, member)


def test_other_ways_to_an_override_are_refused():
    class Laplace:
        def add_noise(self):
            pass

    class Mixed(Laplace, dpgrad.DPOptimizer, abc.ABC):
        pass

    run = Run(wrap_model=False)
    with pytest.raises(PrivacyError, match="`add_noise`.*attach_step_hook"):
        by_hand(dpgrad.GradSampleModule(network()), Mixed)
    with pytest.raises(PrivacyError, match="`add_noise`"):
        run.optimizer.__class__ = Mixed
    with pytest.raises(PrivacyError, match="`sample_rate`.*batch_size"):
        run.loader.batch_sampler.sample_rate = 0.5
    with pytest.raises(PrivacyError, match="`from_data_loader`"):
        dpgrad.DPDataLoader.from_data_loader = print
    with pytest.raises(AttributeError, match="no_grad"):
        run.model.disable_hooks()
    with pytest.raises(PrivacyError, match="max_physical_batch_size"):
        run.optimizer.signal_skip_step()


def changed(kind, member):
    def method(self, *args, **kwargs):
        return getattr(kind, member)(self, *args, **kwargs)

    return type("Mine", (kind,), {member: method, "__module__": __name__})


def test_make_private_drops_no_subclass_in_silence():
    engine, wrapped = dpgrad.PrivacyEngine(), dpgrad.GradSampleModule(network())
    engine.accountant = changed(dpgrad.RDPAccountant, "get_optimizer_hook_fn")()
    for member, options in {
        "forward": {"model": changed(dpgrad.GradSampleModule, "forward")(network())},
        "step": {"model": wrapped, "optimizer": by_hand(wrapped, changed(dpgrad.DPOptimizer, "step"))},
        "__iter__": {"loader": changed(dpgrad.DPDataLoader, "__iter__")(dataset(), sample_rate=0.5)},
        "get_optimizer_hook_fn": {"engine": engine},
    }.items():
        with pytest.raises(PrivacyError, match=f"would not use `{member}`"):
            Run(**options)
    with pytest.raises(PrivacyError, match="`__init__`"):
        changed(dpgrad.DPDataLoader, "__init__").from_data_loader(DataLoader(dataset(), 5))


def test_overrides_of_what_we_have_are_called():
    calls = []

    class Engine(dpgrad.PrivacyEngine):
        def validate(self, *, module, optimizer, data_loader):
            calls.append("validate")

    class Optimizer(dpgrad.DPOptimizer):
        def pre_step(self, closure=None):
            calls.append("pre_step")
            return super().pre_step(closure)

    run = Run(engine=Engine())
    run.optimizer = Optimizer(run.optimizer, noise_multiplier=2.0, max_grad_norm=1.0, expected_batch_size=5)
    assert run.train(2).history == [(2.0, 0.25, 2)] and calls == ["validate", "pre_step", "pre_step"]


def test_the_models_own_member_of_such_a_name_is_reached():
    model = network()
    model.validate = lambda: "mine"
    assert dpgrad.GradSampleModule(model).validate() == "mine"


def test_the_remedy_for_disable_hooks_lets_a_gradient_pass():
    run, x = Run(), torch.ones(2, 3, dtype=torch.float64, requires_grad=True)
    run.model.requires_grad_(False)
    run.model(x).sum().backward()
    run.model.requires_grad_(True)
    assert x.grad.any() and run.train(2).optimizer.steps == 2


def test_the_last_step_is_skipped_until_a_logical_batch_ends():
    run, skipped, waited = Run(max_physical_batch_size=2), [], []
    for batch in run.loader:
        before = run.optimizer.steps
        run.backward(batch)
        run.optimizer.step()
        run.optimizer.zero_grad()
        skipped.append(run.optimizer._is_last_step_skipped), waited.append(run.optimizer.steps == before)
    assert skipped == waited and any(skipped)


# What Opacus leaves on the parameters


@pytest.mark.parametrize(
    ("mode", "name", "ours"),
    [(None, "grad_sample", '"hooks"'), ("ghost", "_norm_sample", "norms"), ("hooks", "summed_grad", "hook")],
)
def test_what_is_not_kept_is_neither_read_nor_set_in_silence(mode, name, ours):
    model = network()
    made = reference.made_private(model, {"x": dataset().tensors[1]}, grad_sample_mode=mode)
    made[0](next(iter(made[-1]))["x"]).mean().backward()
    weight = model[0].weight
    for touch in (getattr, hasattr, lambda *at: getattr(*at, None), lambda *at: setattr(*at, weight.data)):
        with pytest.raises(PrivacyError, match=f"does not keep p.{name}.*{ours}"):
            touch(weight, name)
    torch.save(model, stream := io.BytesIO())
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model)), made[0].to_standard_module()
    for other in (*copies, torch.load(io.BytesIO(stream.getvalue()), weights_only=False)):
        assert not hasattr(other[0].weight, name)
        setattr(other[0].weight, name, 1)
        assert getattr(other[0].weight, name) == 1
        delattr(other[0].weight, name)
        assert name not in vars(other[0].weight)


@pytest.mark.parametrize("mode", [None, "ghost"])
def test_grad_sample_is_just_missing_where_opacus_has_none_either(mode):
    model = network()
    private, optimizer, *_, loader = reference.made_private(
        model, {"x": dataset().tensors[1]}, grad_sample_mode=mode
    )
    for batch in loader:
        assert not hasattr(model[0].weight, "grad_sample")
        private(batch["x"]).mean().backward()
        assert mode is None or not hasattr(model[0].weight, "grad_sample")
        optimizer.step()
    with pytest.raises(AttributeError, match='does not keep p.grad_sample.*"hooks"'):
        model[0].weight.grad_sample.norm()


def test_clearing_what_is_not_kept_does_no_harm():
    run = Run()
    for parameter in run.model.parameters():
        parameter.grad_sample = parameter.summed_grad = None
    assert run.train(1).optimizer.steps == 1


def test_an_edit_of_grad_sample_is_what_gets_clipped():
    def loss(model, rows):
        return model(rows["x"]).square().mean()

    model, batch = network(), {"x": dataset().tensors[1]}
    edited = {name: values.sign() for name, values in reference.record_gradients(model, loss, batch).items()}
    private, optimizer, loader = reference.made_private(model, batch, grad_sample_mode="hooks")
    loss(private, next(iter(loader))).backward()
    for parameter in model.parameters():
        if parameter.grad_sample is not None:
            parameter.grad_sample = parameter.grad_sample.sign()
    optimizer.step()
    found = {name: 20 * values for name, values in reference.gradients_of(model).items()}
    reference.assert_close(found, reference.clipped_sum(edited, 1.0))


# An optimizer that holds only a part


def head_only(model):
    return Run(model=model, optimizer=torch.optim.SGD(model[2].parameters(), 0.1))


def test_a_body_that_is_neither_frozen_nor_held_is_named_once_at_set_up():
    with pytest.warns(UserWarning, match=r"does not hold 2 .*`0.weight`.*requires_grad_\(False\)") as caught:
        run = head_only(network())
    assert caught[0].filename.endswith("runs.py")
    with told() as messages:
        run.train(2).optimizer.add_param_group({"params": run.model._module[0].parameters()})
        run.train(2)
    assert not messages


@pytest.mark.parametrize("added", [True, False])
def test_a_body_that_is_unfrozen_later_is_named_unless_it_joins_the_optimizer(added):
    model = network()
    model[0].requires_grad_(False)
    with told() as messages:
        run = head_only(model)
        list(run.optimizer.updates(lambda model, batch: model(batch[1]).square().mean()))
        model[0].requires_grad_(True)
        if added:
            run.optimizer.add_param_group({"params": model[0].parameters()})
        run.train(2)
    assert len(messages) == (not added) and all("does not hold" in message for message in messages)

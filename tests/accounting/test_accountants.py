import ast
import io
import json
import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import opacus.accountants
import pytest
import torch

import dpgrad
from dpgrad.accounting import registry

KINDS = [dpgrad.PLDAccountant, dpgrad.RDPAccountant]


def stepped(kind=dpgrad.PLDAccountant):
    accountant = kind()
    for sigma in (1.0, 1.0, np.float32(2), 1.0):
        accountant.step(noise_multiplier=sigma, sample_rate=0.25)
    return accountant


class Concentrated(dpgrad.IAccountant):
    def get_epsilon(self, delta):
        rho = sum(steps / (2 * sigma**2) for sigma, _, steps in self.history)
        return rho + 2 * math.sqrt(rho * math.log(1 / delta))


def test_steps_are_recorded_in_runs():
    assert stepped().history == [(1.0, 0.25, 2), (2.0, 0.25, 1), (1.0, 0.25, 1)]
    assert len(stepped()) == 4


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_spent_and_no_noise(kind):
    accountant = kind()
    assert (accountant.get_epsilon(1e-5), accountant.get_delta(0)) == (0, 0)
    assert accountant.get_tradeoff_curve([0.25]).tolist() == [0.75]
    accountant.step(noise_multiplier=0, sample_rate=1)
    assert (accountant.get_epsilon(1e-5), accountant.get_delta(100)) == (math.inf, 1)
    assert accountant.get_tradeoff_curve(0.25) == 0


@pytest.mark.parametrize("kind", [*KINDS, Concentrated])
@pytest.mark.parametrize("delta", [0.01, 1e-9, 1e-30])
def test_delta_inverts_epsilon(kind, delta):
    accountant = stepped(kind)
    assert accountant.get_delta(accountant.get_epsilon(delta)) == pytest.approx(delta, rel=0.01, abs=0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("bad", [math.nan, -1, math.inf, "1", None, True])
def test_bad_settings_are_refused(kind, bad):
    accountant = stepped(kind)
    for name, call in [
        ("noise_multiplier", lambda: accountant.step(noise_multiplier=bad, sample_rate=0.25)),
        ("sample_rate", lambda: accountant.step(noise_multiplier=1, sample_rate=bad)),
        ("delta", lambda: accountant.get_epsilon(bad)),
        ("delta", lambda: accountant.get_epsilon(1)),
        ("epsilon", lambda: accountant.get_delta(bad)),
        ("false_positive_rates", lambda: accountant.get_tradeoff_curve([0.5, math.nan])),
    ]:
        with pytest.raises(ValueError, match=name):
            call()
    assert accountant.history == stepped().history
    accountant.history = [(bad, 0.5, 1)]
    with pytest.raises(ValueError, match="Entry 0"):
        accountant.get_epsilon(1e-5)


def test_state_survives_torch_and_json():
    state, file = stepped().state_dict(), io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    for stored in (torch.load(file, weights_only=True), json.loads(json.dumps(state))):
        accountant = dpgrad.RDPAccountant()
        accountant.load_state_dict(stored)
        assert accountant.history == stepped().history
        accountant.step(noise_multiplier=1, sample_rate=0.25)
        assert stored == state


@pytest.mark.parametrize("mechanism", ["rdp", "prv", "gdp"])
@pytest.mark.filterwarnings("ignore:GDP")
def test_the_state_of_an_opacus_accountant_loads(mechanism):
    theirs, ours = opacus.accountants.create_accountant(mechanism), dpgrad.PLDAccountant()
    for _ in range(3):
        theirs.step(noise_multiplier=1.5, sample_rate=0.1)
    ours.load_state_dict(theirs.state_dict())
    assert ours.history == [(1.5, 0.1, 3)]


@pytest.mark.parametrize("method", ["load_state_dict", "compose"])
@pytest.mark.parametrize(
    ("state", "message"),
    [
        (None, "not an accountant's state"),
        ({"weight": 1}, "not an accountant's state"),
        ({"mechanism": "pld", "history": [], "format_version": 2}, "format version 2"),
        ({"mechanism": "pld", "history": 3}, "must be a list"),
        ({"mechanism": "pld", "history": [[1, 0.1, 1], [1, 0.1]]}, "Entry 1"),
        ({"mechanism": "pld", "history": [[1, 0.1, -4]]}, "steps"),
    ],
)
def test_bad_state_changes_nothing(method, state, message):
    accountant = stepped()
    with pytest.raises(ValueError, match=message):
        getattr(accountant, method)(state)
    assert accountant.history == stepped().history


def test_runs_compose():
    accountant, other = stepped(), stepped(dpgrad.RDPAccountant)
    accountant.compose(other)
    accountant.compose(other.state_dict())
    accountant.compose(accountant)
    assert (len(accountant), len(other)) == (24, 4)
    other = dpgrad.PLDAccountant()
    other.history = [(1.0, 0.25, 18), (2.0, 0.25, 6)]
    assert accountant.get_epsilon(1e-5) == other.get_epsilon(1e-5)


def test_a_users_accountant(monkeypatch):
    monkeypatch.setattr(registry, "_ACCOUNTANTS", dict(registry._ACCOUNTANTS))
    dpgrad.register_accountant("zcdp", Concentrated)
    assert registry.name_of(dpgrad.create_accountant("zcdp")) == "zcdp"
    with pytest.raises(ValueError, match="force=True"):
        dpgrad.register_accountant("zcdp", Concentrated)
    dpgrad.register_accountant("zcdp", Concentrated, force=True)
    for wrong in (Concentrated(), dpgrad.IAccountant, dict):
        with pytest.raises(TypeError, match="subclass"):
            dpgrad.register_accountant("other", wrong)
    sigma = dpgrad.get_noise_multiplier(
        target_epsilon=3, target_delta=math.exp(-1), sample_rate=1, steps=8, accountant="zcdp"
    )
    assert sigma == pytest.approx(2, rel=1e-3)
    assert 0 < stepped(Concentrated).get_tradeoff_curve(0.01) < stepped().get_tradeoff_curve(0.01)


def test_names():
    assert [dpgrad.create_accountant(name).mechanism() for name in ("pld", "prv", "rdp")] == [
        "pld",
        "pld",
        "rdp",
    ]
    with pytest.raises(ValueError, match="can understate"):
        dpgrad.create_accountant("gdp")
    with pytest.raises(ValueError, match="'pld', 'prv', 'rdp'"):
        dpgrad.create_accountant("pdl")


def test_the_calls_of_opacus():
    ours, theirs = stepped(dpgrad.RDPAccountant), opacus.accountants.RDPAccountant()
    theirs.history = list(ours.history)
    arguments = {"delta": 1e-5, "alphas": [1.5, 2, 4.5, 8, 32]}
    assert ours.get_privacy_spent(**arguments) == pytest.approx(theirs.get_privacy_spent(**arguments))
    assert ours.get_epsilon(**arguments) == pytest.approx(theirs.get_epsilon(**arguments))
    assert stepped(dpgrad.PRVAccountant).get_epsilon(delta=1e-5, eps_error=0.1) == stepped().get_epsilon(1e-5)
    with pytest.raises(ValueError, match="above 1"):
        ours.get_epsilon(1e-5, alphas=[1])
    hook = ours.get_optimizer_hook_fn(sample_rate=0.5)
    hook(SimpleNamespace(noise_multiplier=3))
    with pytest.raises(ValueError, match="sums 2 batches"):
        hook(SimpleNamespace(noise_multiplier=3, accumulated_iterations=2))
    assert ours.history[-1] == (3, 0.5, 1)


def test_accounting_does_not_import_torch():
    nodes = [
        node
        for path in Path(dpgrad.accounting.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
    ]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    outside = {name for name in modules if name.startswith(("torch", "dpgrad")) and ".accounting" not in name}
    assert outside == {"dpgrad.errors", "dpgrad._version"}

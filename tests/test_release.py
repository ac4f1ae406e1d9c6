"""Programs that were written against a release keep working, and what they stored still opens.

That release wrote the fixtures, after 3 of 5 steps toward epsilon 3. They are never regenerated.
"""

import importlib
import json
import shutil
from pathlib import Path

import pytest
import torch

import dpgrad
from dpgrad.cli import main
from tests.support import reference
from tests.support.interface import interface
from tests.support.runs import Run, dataset, network

STORED = Path(__file__).parent / "fixtures" / "release_3edbcde"
STATES = torch.load(STORED / "states.pt", weights_only=True)
HISTORY = [tuple(entry) for entry in STATES["report"]["history"]]
# Only the engine called it, and the manual never named it.
INTERNAL = {"criterion.watch"}


def test_every_name_argument_and_flag_remains():
    released, now = json.loads((STORED / "interface.json").read_text()), interface()
    assert len(released) > 200 and not released.keys() - now.keys() - INTERNAL
    for name in released.keys() - INTERNAL:
        before, after = released[name], now[name]
        assert before.items() <= after.items(), name
        by_position = [[key for key in side if "POSITIONAL" in side[key][0]] for side in (before, after)]
        assert by_position[1][: len(by_position[0])] == by_position[0], name
        added = [after[key] for key in after.keys() - before.keys()]
        assert not before or all(default != "required" or "VAR" in kind for kind, default in added), name


@pytest.mark.parametrize(
    ("module", "name"), [("optimizer", "DPOptimizer"), ("schedulers", "StepNoise"), ("compat", "DPLSTM")]
)
def test_a_public_name_is_still_in_the_module_that_defined_it(module, name):
    assert getattr(importlib.import_module(f"dpgrad.{module}"), name) is getattr(dpgrad, name)


@pytest.mark.parametrize("name", ["model.pt", "inner_model.pt", "handle.pt"])
def test_a_pickled_model_opens_and_trains(name):
    loaded = torch.load(STORED / name, weights_only=False)
    model, plain = loaded._module if name == "handle.pt" else loaded, network()
    assert isinstance(loaded, dpgrad.GradSampleModule) == (name == "model.pt")
    plain.load_state_dict(STATES["weights"])
    _, x, y = dataset().tensors
    assert torch.equal(model(x), plain(x))

    def loss(model, rows):
        return (model(rows["x"]) - rows["y"]).square().mean()

    expected = reference.clipped_sum(reference.record_gradients(plain, loss, {"x": x, "y": y}), 0.5)
    reference.assert_close(reference.private_sum(model, loss, {"x": x, "y": y}, 0.5), expected)


def test_a_pickled_engine_goes_on_within_its_budget():
    engine = torch.load(STORED / "engine.pt", weights_only=False)
    assert engine.report()["epsilon"] == pytest.approx(STATES["report"]["epsilon"], rel=1e-6)
    run = Run(engine=engine, noise_multiplier=HISTORY[0][0]).train(2)
    with pytest.raises(dpgrad.PrivacyError, match="budget"):
        run.train(1)


def test_the_states_of_an_optimizer_and_an_accountant():
    run, accountant = Run(engine=dpgrad.PrivacyEngine(), clipping="per_layer"), dpgrad.PLDAccountant()
    run.optimizer.load_state_dict(STATES["optimizer"])
    accountant.load_state_dict(STATES["accountant"])
    assert run.history == accountant.history == HISTORY
    saved, stored = (
        state["param_groups"][0]["dpgrad_privacy"] for state in (run.state(), STATES["optimizer"])
    )
    saved, stored = json.loads(saved), json.loads(stored)
    assert saved["spent"].pop("loss_checked") is False  # The release did not check it.
    assert saved["spent"].pop("setup").keys() == stored["spent"].pop("setup").keys() and saved == stored


def test_the_folder_of_a_finished_finetune(tmp_path, capsys):
    folder = shutil.copytree(STORED / "finetune", tmp_path / "out")
    assert main(["finetune", "--output", str(folder), "--steps", "3", "--resume"]) == 0
    assert "had finished" in capsys.readouterr().out
    assert main(["finetune", "--output", str(folder), "--steps", "4", "--resume"]) == 1

"""Programs that were written against a release keep working, and what they stored still opens.

Each release wrote its fixtures, after 3 of 5 steps toward epsilon 3. They are never regenerated.
"""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch

import dpgrad
from dpgrad.cli import main
from tests.support import reference
from tests.support.interface import interface
from tests.support.runs import Run, dataset, network

FIXTURES = Path(__file__).parent / "fixtures"
FIRST, SECOND = FIXTURES / "release_3edbcde", FIXTURES / "release_45236a4"
# Their defaults are now chosen for each run. CHANGELOG.md names the former ones.
PLANNED = {
    f"dpgrad finetune --{flag}"
    for flag in ("epochs", "lr", "warmup-steps", "lr-decay", "noise-bands", "micro-batch-size")
}
# Only the engine called it, and the manual never named it.
INTERNAL = {"criterion.watch"}
INHERITED = {f"dpgrad.hf.PrivateTrainer.{name}" for name in ("save_state", "save_metrics")}  # From Trainer.


@pytest.fixture(params=[FIRST, SECOND], ids=lambda folder: folder.name)
def stored(request):
    return request.param


@pytest.fixture
def states(stored):
    return torch.load(stored / "states.pt", weights_only=True)


def history_in(states):
    return [tuple(entry) for entry in states["report"]["history"]]


def test_every_name_argument_and_flag_remains(stored):
    released, now = json.loads((stored / "interface.json").read_text()), interface()
    assert len(released) > 200 and not released.keys() - now.keys() - INTERNAL - INHERITED
    for name in released.keys() & now.keys():
        before, after = released[name], now[name]
        if name in PLANNED:
            before = before | {"value": [before["value"][0], "None"]}
        assert before.items() <= after.items(), name
        by_position = [[key for key in side if "POSITIONAL" in side[key][0]] for side in (before, after)]
        assert by_position[1][: len(by_position[0])] == by_position[0], name
        added = [after[key] for key in after.keys() - before.keys()]
        assert not before or all(default != "required" or "VAR" in kind for kind, default in added), name


@pytest.mark.parametrize("module", ["dpgrad.compat", "dpgrad.compat.parallel"])
def test_a_pickle_finds_the_ddp_wrapper_where_each_release_had_it(module):
    wrapper = dpgrad.DifferentiallyPrivateDistributedDataParallel
    assert pickle.loads(f"c{module}\n{wrapper.__name__}\n.".encode()) is wrapper


@pytest.mark.parametrize("name", ["model.pt", "inner_model.pt", "handle.pt"])
def test_a_pickled_model_opens_and_trains(name, stored, states):
    loaded = torch.load(stored / name, weights_only=False)
    model, plain = loaded._module if name == "handle.pt" else loaded, network()
    assert isinstance(loaded, dpgrad.GradSampleModule) == (name == "model.pt")
    plain.load_state_dict(states["weights"])
    _, x, y = dataset().tensors
    assert torch.equal(model(x), plain(x))

    def loss(model, rows):
        return (model(rows["x"]) - rows["y"]).square().mean()

    expected = reference.clipped_sum(reference.record_gradients(plain, loss, {"x": x, "y": y}), 0.5)
    reference.assert_close(reference.private_sum(model, loss, {"x": x, "y": y}, 0.5), expected)


def test_a_pickled_engine_goes_on_within_its_budget(stored, states):
    engine = torch.load(stored / "engine.pt", weights_only=False)
    assert engine.report()["epsilon"] == pytest.approx(states["report"]["epsilon"], rel=1e-6)
    run = Run(engine=engine, noise_multiplier=history_in(states)[0][0]).train(2)
    with pytest.raises(dpgrad.PrivacyError, match="budget"):
        run.train(1)


def test_the_states_of_an_optimizer_and_an_accountant(states):
    run, accountant = Run(engine=dpgrad.PrivacyEngine(), clipping="per_layer"), dpgrad.PLDAccountant()
    run.optimizer.load_state_dict(states["optimizer"])
    accountant.load_state_dict(states["accountant"])
    assert run.history == accountant.history == history_in(states)
    saved, stored = (
        state["param_groups"][0]["dpgrad_privacy"] for state in (run.state(), states["optimizer"])
    )
    saved, stored = json.loads(saved), json.loads(stored)
    # The first release did not check it.
    assert saved["spent"].pop("loss_checked") is stored["spent"].pop("loss_checked", False)
    assert saved["spent"].pop("setup").keys() == stored["spent"].pop("setup").keys() and saved == stored


@pytest.mark.parametrize(
    ("name", "options"), [("", {"clipping": "per_layer"}), ("banded_", {"noise_bands": 2})]
)
def test_a_checkpoint_resumes_within_its_budget(name, options):
    steps = 8 if name else 5
    run = Run(engine=dpgrad.PrivacyEngine(), target_epsilon=3, steps=steps, **options)
    assert run.load(SECOND / f"{name}checkpoint.pt").optimizer.steps == 3
    assert 2.9 < run.train(steps - 3).engine.report()["epsilon"] <= 3


@pytest.mark.parametrize("folder", ["", "finetune", "generate"])
def test_a_report_is_confirmed(folder, tmp_path, capsys):
    main(["epsilon", str(shutil.copy(SECOND / folder / "privacy.json", tmp_path))])
    assert "is confirmed by its history" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("stored", "flags"),
    [
        (FIRST, ["--steps", "3"]),
        (SECOND, ["--steps", "1", "--lora", "2", "--batch-size", "4", "--max-length", "32"]),
    ],
)
def test_the_folder_of_a_finished_finetune(stored, flags, tmp_path, capsys):
    command = [
        "finetune",
        "--output",
        str(shutil.copytree(stored / "finetune", tmp_path / "out")),
        "--resume",
    ]
    assert main([*command, *flags]) == 0
    assert "had finished" in capsys.readouterr().out
    assert main([*command, *flags, "--steps", "4"]) == 1

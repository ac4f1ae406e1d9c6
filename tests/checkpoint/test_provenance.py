"""A report's ties to its weights and to earlier training, in a loop of the user's own."""

import datetime
import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import dpgrad
from dpgrad.accounting.report import read_report
from dpgrad.cli import main

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASED = FIXTURES / "release_3edbcde" / "finetune"


def trained(steps=2, engine=None, **options):
    engine, plain = engine or dpgrad.PrivacyEngine(), nn.Linear(2, 1)
    model, optimizer, loader = engine.make_private(
        module=plain,
        optimizer=torch.optim.SGD(plain.parameters(), lr=0.1),
        data_loader=DataLoader(torch.randn(8, 2), batch_size=8),
        noise_multiplier=2.0,
        max_grad_norm=1.0,
        **options,
    )
    for _ in range(steps):
        for batch in loader:
            optimizer.zero_grad()
            model(batch).mean().backward()
            optimizer.step()
    return engine


def saved(engine, folder, name="model.safetensors"):
    folder.mkdir(exist_ok=True)
    (folder / name).write_bytes(b"weights")
    (folder / "privacy.json").write_text(json.dumps(engine.report(1e-5, weights=folder / name)))
    return folder


def verdict(path, capsys):
    status = main(["epsilon", str(path), "--json"])
    return status, json.loads(capsys.readouterr().out)["weights_match"]


def test_a_report_names_the_model_the_date_and_the_weights(tmp_path, capsys):
    engine = trained()
    report = read_report(saved(engine, tmp_path, "model.pt"))
    assert report["weights"] == {"model.pt": hashlib.sha256(b"weights").hexdigest()}
    assert report["model"] == "Linear"
    assert abs(datetime.date.fromisoformat(report["date"]) - datetime.date.today()).days <= 1
    assert verdict(tmp_path, capsys) == verdict(tmp_path / "privacy.json", capsys) == (0, True)
    with pytest.raises(ValueError, match="Save the weights first"):
        engine.report(1e-5, weights=tmp_path / "nothing")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda folder: (folder / "model.safetensors").write_bytes(b"weightz"), "has another hash"),
        (lambda folder: (folder / "model.safetensors").unlink(), "is missing"),
        (lambda folder: (folder / "adapter_model.safetensors").touch(), "is not in the report"),
    ],
)
def test_other_weights_fail_the_check(change, reason, tmp_path, capsys):
    change(saved(trained(), tmp_path))
    assert verdict(tmp_path, capsys) == (1, False)
    assert main(["epsilon", str(tmp_path)]) == 1 and reason in capsys.readouterr().err


def test_a_report_without_its_weights_is_not_called_verified(tmp_path, capsys):
    shutil.copy(saved(trained(), tmp_path / "model") / "privacy.json", tmp_path)
    assert verdict(tmp_path / "privacy.json", capsys) == verdict(RELEASED, capsys) == (0, None)


@pytest.mark.parametrize(
    "changes",
    [
        *({"weights": {name: "0" * 64}} for name in ("../model.pt", "/model.pt", "..\\model.pt")),
        {"weights": {"model.pt": 1}},
        {"weights": ["model.pt"]},
        {"runs": None},
        {"runs": {"a": [[1, 2, 3]]}},
        {"other_data": "none"},
    ],
    ids=str,
)
def test_damaged_ties_are_refused(changes):
    with pytest.raises(ValueError, match="damaged"):
        dpgrad.PrivacyEngine().account_for(trained(0).report(1e-5) | changes)


def test_each_run_counts_once_however_often_it_is_named(tmp_path):
    first, twin = (saved(trained(), tmp_path / name) for name in ("first", "twin"))
    second = dpgrad.PrivacyEngine()
    second.account_for(first)
    later = saved(trained(3, second), tmp_path / "later")
    second.account_for(later)
    assert second.accountant.history == [(2.0, 1.0, 5)] and second.report(1e-5)["loss_checked"]
    engine = dpgrad.PrivacyEngine()
    for source in (first, later / "privacy.json", read_report(later), twin, str(twin)):
        engine.account_for(source)
    assert engine.accountant.history == [(2.0, 1.0, 7)]


def test_a_report_of_version_1_counts_once_for_each_model(tmp_path):
    engine, steps = dpgrad.PrivacyEngine(), read_report(RELEASED)["steps"]
    for name in ("one", "one", "another"):
        folder = shutil.copytree(RELEASED, tmp_path / name, dirs_exist_ok=True)
        (folder / "model.safetensors").write_text(name)
        engine.account_for(folder)
    assert len(engine.accountant) == 2 * steps and not trained(1, engine).report(1e-5)["loss_checked"]


def test_other_peoples_data_is_left_out_and_stays_on_record(tmp_path):
    earlier, engine = trained().report(1e-5), dpgrad.PrivacyEngine()
    engine.account_for(earlier, disjoint_data=True)
    report = trained(3, engine).report(1e-5)
    assert report["steps"] == 3 and [run["epsilon"] for run in report["other_data"]] == [earlier["epsilon"]]
    assert any("other_data" in line for line in report["not_covered"])
    engine = dpgrad.PrivacyEngine()
    with pytest.warns(UserWarning, match="still earlier training"):
        engine.account_for(report)
    engine.save_checkpoint(path=tmp_path / "saved.pt", module=nn.Linear(2, 1))
    (resumed := dpgrad.PrivacyEngine()).load_checkpoint(path=tmp_path / "saved.pt", module=nn.Linear(2, 1))
    assert resumed.report(1e-5)["other_data"] == report["other_data"]


def test_records_and_users_do_not_add_up():
    engine = dpgrad.PrivacyEngine()
    engine.account_for(trained().report(1e-5))
    with pytest.raises(dpgrad.PrivacyError, match="cannot be accounted together"):
        trained(1, engine, user_ids=range(8), max_records_per_user=1)

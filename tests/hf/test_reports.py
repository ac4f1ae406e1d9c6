"""The trainers' reports name their weights, and count what the starting model has spent."""

import json
import shutil
import warnings

import peft
import pytest
import transformers

import dpgrad
from dpgrad.accounting.report import read_report
from dpgrad.cli import main
from tests.support import models
from tests.support.trainers import KINDS, lora, trainer_for

NOISY = {"noise_multiplier": 2.0}
load = transformers.AutoModelForCausalLM.from_pretrained
pytestmark = pytest.mark.filterwarnings("ignore:The starting model's privacy.json")


def tuned_to(folder, model, kind="plain", privacy=NOISY, resume=None, **arguments):
    trainer = trainer_for(kind, folder, model, privacy=privacy, **arguments)
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model()
    return read_report(folder)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    tuned_to(folder, models.one_block(), max_steps=2, save_strategy="steps", save_steps=1)
    return folder


def matches(folder, capsys):
    capsys.readouterr()
    main(["epsilon", str(folder), "--json"])
    return json.loads(capsys.readouterr().out)["weights_match"]


def test_each_saved_folder_has_its_own_hash(first, capsys):
    assert matches(first, capsys) and matches(first / "checkpoint-1", capsys)
    assert list(read_report(first)["weights"]) == ["model.safetensors"]


def test_a_folder_with_weights_of_unknown_history_is_refused(tmp_path):
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(dpgrad.PrivacyError, match="pytorch_model.bin has no privacy history"):
        tuned_to(tmp_path, models.one_block())


def test_weights_that_were_saved_again_keep_their_history_and_are_not_vouched_for(first, tmp_path, capsys):
    models.shaken(load(first)).save_pretrained(tmp_path / "again")
    assert read_report(tmp_path / "again")["steps"] == 2 and matches(tmp_path / "again", capsys) is None
    assert "outside their private run" in (tmp_path / "again" / "README.md").read_text()
    assert tuned_to(tmp_path / "next", load(tmp_path / "again"))["steps"] == 3
    assert matches(tmp_path / "next", capsys)


@pytest.mark.parametrize("kind", KINDS)
def test_training_on_adds_to_the_history(kind, first, tmp_path):
    with pytest.warns(UserWarning, match="has 2 private steps.*disjoint_data"):
        report = tuned_to(tmp_path, load(first), kind)
    assert report["history"] == [[2.0, 1.0, 3]] and report["model"] == first.name


def test_a_reference_model_brings_its_history(first, tmp_path):
    assert tuned_to(tmp_path, models.one_block(), "dpo", given={"ref_model": load(first)})["steps"] == 3


def test_other_peoples_data(first, tmp_path):
    report = tuned_to(tmp_path, load(first), privacy=NOISY | {"disjoint_data": True})
    assert report["steps"] == 1 and [run["steps"] for run in report["other_data"]] == [2]


def test_the_target_covers_both_runs(first, tmp_path):
    spent = dpgrad.PrivacyEngine()
    spent.account_for(first)
    epsilon = spent.get_epsilon(1e-5)
    with pytest.raises(dpgrad.PrivacyError, match=r"Raise target_epsilon.*disjoint_data"):
        tuned_to(tmp_path, load(first), privacy={"target_epsilon": epsilon * 1.001})
    report = tuned_to(tmp_path, load(first), privacy={"target_epsilon": 2 * epsilon})
    assert report["steps"] == 3 and 1.99 * epsilon <= report["epsilon"] <= 2 * epsilon


@pytest.mark.parametrize(("version", "folder"), [(1, ""), (1, "checkpoint-1"), (2, "checkpoint-1")])
def test_a_resume_counts_no_step_twice(version, folder, first, tmp_path):
    start = shutil.copytree(first / folder, tmp_path / "start")
    if version == 1:
        report = {key: value for key, value in read_report(start).items() if key != "runs"}
        (start / "privacy.json").write_text(json.dumps(report | {"format_version": 1}))
    assert tuned_to(tmp_path, load(start), resume=str(first / "checkpoint-2"), max_steps=3)["steps"] == 3


@pytest.mark.parametrize("way", ["PeftModel", "AutoPeftModel", "AutoModel"])
def test_an_adapter_brings_its_history(way, first, tmp_path, capsys):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj"])
    adapter = tmp_path / "adapter"
    assert tuned_to(adapter, peft.get_peft_model(load(first), config))["steps"] == 3
    assert matches(adapter, capsys)
    model = {
        "PeftModel": lambda: peft.PeftModel.from_pretrained(load(first), adapter),
        "AutoPeftModel": lambda: peft.AutoPeftModelForCausalLM.from_pretrained(adapter),
        "AutoModel": lambda: load(adapter),
    }[way]()
    for name, weight in model.named_parameters():
        weight.requires_grad_("lora_" in name)
    assert tuned_to(tmp_path / "next", model)["steps"] == 4


@pytest.mark.filterwarnings("ignore:The budget has no room")
@pytest.mark.parametrize(("kind", "stop", "steps"), [("plain", 5, 4), ("sft", 1, 4), ("dpo", 2, 3)])
def test_banded_noise_resumes_within_the_budget(kind, stop, steps, tmp_path):
    privacy = {"target_epsilon": 8, "noise_bands": 2, "accountant": "pld"}
    options = {"max_steps": 6, "gradient_accumulation_steps": 1, "save_strategy": "steps", "save_steps": stop}
    whole = tuned_to(tmp_path, models.one_block(), kind, privacy, **options)
    assert whole["history"][0][1:] == [0.5, 3] and whole["noise_bands"] == 2
    resumed = tuned_to(
        tmp_path / "resumed",
        models.one_block(),
        kind,
        privacy,
        str(tmp_path / f"checkpoint-{stop}"),
        **options,
    )
    assert resumed["steps"] == steps and 7.97 <= resumed["epsilon"] <= 8


@pytest.mark.filterwarnings("ignore:The budget has no room")
@pytest.mark.parametrize(("stop", "rates"), [(4, {1}), (6, {1, 0.25})])
def test_a_window_resumes_within_the_budget(stop, rates, tmp_path):
    privacy = {"target_epsilon": 8, "noise_window": 3, "accountant": "pld"}
    options = {"max_steps": 8, "gradient_accumulation_steps": 1, "save_strategy": "steps", "save_steps": stop}
    whole = tuned_to(tmp_path, models.one_block(), "plain", privacy, **options)
    assert whole["history"][0][1:] == [1, 2] and (whole["noise_window"], whole["noise_bins"]) == (3, 4)
    checkpoint = str(tmp_path / f"checkpoint-{stop}")
    resumed = tuned_to(tmp_path / "resumed", models.one_block(), "plain", privacy, checkpoint, **options)
    assert {rate for _, rate, _ in resumed["history"]} == rates and 7.97 <= resumed["epsilon"] <= 8


def adapter_on(first, folder, **privacy):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj"])
    model = peft.get_peft_model(load(first), config)
    tuned_to(folder, model, privacy=NOISY | privacy, learning_rate=0.1)
    return peft.PeftModel.from_pretrained(load(first), folder, is_trainable=True)


def test_an_adapter_that_trained_on_is_saved_with_its_new_history(first, tmp_path):
    model = adapter_on(first, tmp_path / "adapter")
    tuned_to(tmp_path / "next", model)
    model.save_pretrained(tmp_path / "plain")
    again = peft.PeftModel.from_pretrained(load(first), tmp_path / "plain", is_trainable=True)
    assert tuned_to(tmp_path / "last", again)["steps"] == 5


def test_a_base_that_was_left_out_stays_left_out(first, tmp_path):
    model = adapter_on(first, tmp_path / "adapter", disjoint_data=True)
    with pytest.warns(UserWarning, match="still earlier training"):
        report = tuned_to(tmp_path / "next", model)
    assert report["steps"] == 2 and len(report["other_data"]) == 1


def test_a_model_that_is_swapped_in_later_counts(first, tmp_path):
    trainer = trainer_for("plain", tmp_path, models.one_block(), privacy=NOISY | {"unit": "patient"})
    trainer.model = trainer.model_wrapped = load(first)
    trainer.train()
    with pytest.warns(UserWarning, match="different units"):
        trainer.save_model()
    assert read_report(tmp_path)["steps"] == 3 and "different units" in read_report(tmp_path)["warnings"][-1]


def test_a_subfolder_is_pointed_out(first, tmp_path):
    shutil.copytree(first / "checkpoint-1", tmp_path / "inner")
    with pytest.warns(UserWarning, match="may be that in.*inner"):
        trainer_for("plain", tmp_path, load(tmp_path, subfolder="inner"))


def test_an_adapter_of_unknown_origin_is_pointed_out(first, tmp_path):
    with pytest.warns(UserWarning, match="trained adapter.*account_for"):
        tuned_to(tmp_path, lora())
    trainer = trainer_for("plain", tmp_path / "next", lora(), privacy=NOISY)
    trainer.privacy_engine.account_for(first)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*trained adapter")
        trainer.train()
    assert len(trainer.privacy_engine.accountant) == 3


def test_a_start_whose_history_cannot_be_used(first, tmp_path):
    with pytest.raises(dpgrad.PrivacyError, match=r"protect single records.*disjoint_data"):
        tuned_to(tmp_path, load(first), privacy=NOISY | {"user_ids": "who", "max_records_per_user": 1})
    start = shutil.copytree(first / "checkpoint-1", tmp_path / "start")
    models.shaken(models.one_block()).save_pretrained(tmp_path / "other")
    shutil.copy(tmp_path / "other" / "model.safetensors", start)
    with pytest.raises(dpgrad.PrivacyError, match="has changed since its report"):
        tuned_to(tmp_path, load(start))
    (start / "privacy.json").write_text("{")
    model = load(start)
    with pytest.raises(dpgrad.PrivacyError, match=r"is unknown.*damaged"):
        tuned_to(tmp_path, model)
    shutil.rmtree(start)
    with pytest.warns(UserWarning, match="that folder is gone"):
        trainer_for("plain", tmp_path, model)

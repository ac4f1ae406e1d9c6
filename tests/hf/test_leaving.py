"""Nothing leaves a trainer without noise or outside its report."""

import json
import shutil

import pytest
import torch
import transformers

from dpgrad import PrivacyError
from dpgrad.cli import main
from tests.support import leaks, models, trainers
from tests.support.loops import told
from tests.support.trainers import ALL_KINDS, KINDS, dataset, lora, lora_for, records, trainer_for

NOISE = {"noise_multiplier": 1.0}
HELD_OUT = trainers.held_out()


class Logger(transformers.TrainerCallback):
    def __init__(self):
        self.logs = []

    def on_log(self, *_, logs, **__):
        self.logs.append(dict(logs))


def report_in(folder):
    return json.loads((folder / "privacy.json").read_text())


@pytest.mark.parametrize(("kind", "dropout"), [*((kind, 0.0) for kind in ALL_KINDS), ("plain", 0.2)])
def test_no_entry_of_a_file_or_a_log_shows_a_record(tmp_path, kind, dropout):
    """Dropout would hide a raw loss, and without it the random state could show nothing."""

    def run(rows):
        shutil.rmtree(folder := tmp_path / "run", ignore_errors=True)
        logger, limit = Logger(), {} if kind in ("plain", "seq2seq") else {"max_length": 10}
        given = {"callbacks": [logger], "eval_dataset": dataset(kind, HELD_OUT[:1])}
        options = {
            "logging_steps": 1,
            "save_strategy": "steps",
            "eval_strategy": "steps",
            "lr_scheduler_type": "constant",
        }
        model = lora(models.one_block(attention_dropout=dropout)) if dropout else lora_for(kind)
        trainer = trainer_for(
            kind, folder, model, rows, privacy=NOISE, given=given, learning_rate=0.1, **options, **limit
        )
        result = trainer.train()
        trainer.save_model(), trainer.save_state(), trainer.save_metrics("train", result.metrics)
        trainer.create_model_card()
        assert "## Privacy" in (folder / "README.md").read_text() and main(["epsilon", str(folder)]) == 0
        # The clock, and the noised weights' accuracy on a public record, have too few values never to repeat.
        coarse = "runtime", "second", "eval_mean_token_accuracy", "eval_rewards/accuracies", "eval_accuracy"
        found = leaks.entries_in(folder) | leaks.entries_of([logger.logs, result], "logs")
        return {name: value for name, value in found.items() if not str(name[-1]).endswith(coarse)}

    rows = records((1, 2, 3, 4))
    changed = [
        *rows[:3],
        {"prompt": [7] * 12, "chosen": [8, 2], "rejected": [9, 2]},
    ]  # Its prompt fills TRL's limit.
    with told():
        noised = leaks.assert_none_shows_the_record(run(rows), run(rows), run(changed))
    assert ("logs", 0, 0, "loss") in noised and ("trainer_state.json", "log_history", 0, "loss") in noised


@pytest.mark.parametrize("kind", KINDS)
def test_without_noise_the_logged_loss_is_the_records_mean(tmp_path, kind):
    model, losses = lora(), []

    def loss(*parts):
        losses.append((trainers.preference_loss if kind == "dpo" else trainers.answer_loss)(*parts))
        return losses[-1]

    trainers.record_gradients(kind, model, loss=loss)
    trainer = trainer_for(kind, tmp_path, model, logging_steps=2, max_steps=2)
    expected = pytest.approx(torch.stack(losses).mean().item(), rel=1e-4)
    assert trainer.train().training_loss == trainer.state.log_history[0]["loss"] == expected


def test_what_a_subclass_logs_in_training_is_dropped_with_one_warning(tmp_path):
    trainer = trainer_for("plain", tmp_path, lora(), logging_steps=1, max_steps=2)
    usual, log = trainer.compute_loss, trainer.log
    trainer.compute_loss = lambda *given: (log({"loss": 123.0}), usual(*given))[1]
    trainer.log = lambda logs, *rest: log(logs | {"accuracy": 0.5}, *rest)
    with told() as messages:
        trainer.train()
    assert "123" not in str([entry.get("loss") // 1 for entry in trainer.state.log_history[:-1]])
    assert len(trainer.state.log_history) == 3 and "accuracy" not in str(trainer.state.log_history)
    assert sum("does not log" in message for message in messages) == 2


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_evaluating_on_training_records_is_refused(tmp_path, kind):
    overlapping = dataset(kind, [*HELD_OUT, records()[2]])
    with pytest.raises(PrivacyError, match="private_eval"):
        trainer_for(kind, tmp_path, lora_for(kind), given={"eval_dataset": {"a": overlapping}})
    trainer = trainer_for(kind, tmp_path, lora_for(kind))
    for call in (trainer.evaluate, trainer.predict):
        with pytest.raises(PrivacyError, match="private_eval"):
            call(trainer.train_dataset)


@pytest.mark.parametrize("kind", ["sft", "dpo", "reward"])
def test_training_texts_are_recognised_once_trl_has_ended_and_tokenised_them(tmp_path, kind):
    texts = dataset(kind, records()).map(lambda row: {k: v.removesuffix("</s>") for k, v in row.items()})
    trainer = trainer_for(kind, tmp_path, lora_for(kind), given={"train_dataset": texts})
    for given in (texts.select([1, 2]), {"a": texts.select([3])}):
        with pytest.raises(PrivacyError, match="private_eval"):
            trainer.evaluate(given)


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_a_private_held_out_set_has_noise_inside_the_budget(tmp_path, kind):
    privacy = {"target_epsilon": 3, "private_eval": True, "accountant": "pld"}
    options = {"eval_strategy": "steps", "eval_steps": 1, "max_steps": 2, "eval_on_start": True}
    given = {"eval_dataset": dataset(kind, records()[:2])}
    model = lora_for(kind)
    trainer = trainer_for(kind, tmp_path, model, records()[:4], privacy=privacy, given=given, **options)
    trainer.train()
    found = trainer.evaluate(dataset(kind, records()[:2]))
    trainer.save_model()
    report, logs = report_in(tmp_path), [entry for entry in trainer.state.log_history if "eval_loss" in entry]
    assert found.keys() == {"eval_loss", "eval_loss_error", "epsilon", "epoch"}
    assert (
        len({entry["eval_loss"] for entry in logs}) == report["evaluations"] == 4
    )  # The weights stay the same.
    assert report["steps"] == 2 and 2.9 < report["epsilon"] == found["epsilon"] <= 3


def test_what_a_subclass_logs_in_a_private_evaluation_is_dropped(tmp_path):
    trainer = trainer_for("plain", tmp_path, lora(), privacy=NOISE | {"private_eval": True})
    usual = trainer.compute_loss
    trainer.compute_loss = lambda *given, **named: (trainer.log({"eval_own": 1.0}), usual(*given, **named))[1]
    with told():
        trainer.evaluate(dataset("plain", HELD_OUT))
    assert [entry.keys() & {"eval_own", "eval_loss"} for entry in trainer.state.log_history] == [
        {"eval_loss"}
    ]


def run_in(folder, steps, resume=None, **privacy):
    options = {"max_steps": steps, "save_strategy": "steps", "save_steps": 2, "privacy": privacy or NOISE}
    trainer = trainer_for("plain", folder, models.one_block(), records()[:2], **options)
    trainer.train(resume_from_checkpoint=resume and str(folder / resume))
    trainer.save_model()
    return report_in(folder)["steps"]


def test_a_folders_report_covers_an_earlier_run_and_later_steps(tmp_path):
    assert run_in(tmp_path, 4) == 4 == run_in(tmp_path, 4, "checkpoint-4")
    with pytest.warns(UserWarning, match="holds weights with 2 private steps"):
        assert run_in(tmp_path, 3, "checkpoint-2") == 5
    with pytest.warns(UserWarning, match="holds weights with 5 private steps"):
        assert run_in(tmp_path, 1) == 6


def test_a_folder_that_the_budget_or_a_report_cannot_cover_is_refused(tmp_path):
    run_in(tmp_path / "used", 2, target_epsilon=3, accountant="pld")
    before = leaks.entries_in(tmp_path / "used")
    with pytest.raises(PrivacyError, match="another output_dir"):
        run_in(tmp_path / "used", 2, target_epsilon=3, accountant="pld")
    assert leaks.entries_in(tmp_path / "used") == before
    models.one_block().save_pretrained(tmp_path / "plain" / "checkpoint-7")
    with pytest.raises(PrivacyError, match="checkpoint-7.*no privacy history"):
        run_in(tmp_path / "plain", 1)


@pytest.mark.parametrize(("given", "delta"), [({}, 1e-7), ({"target_delta": 1e-5}, 1e-5)])
def test_the_default_delta_goes_by_the_number_of_records(tmp_path, given, delta):
    many = {"train_dataset": dataset("plain", records()[:1]) * 10**6}
    trainer = trainer_for("plain", tmp_path, lora(), privacy=NOISE | given, given=many)
    with told():
        trainer.train()
        trainer.save_model()
    assert report_in(tmp_path)["delta"] == pytest.approx(delta)

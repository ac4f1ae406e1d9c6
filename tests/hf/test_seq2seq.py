import pytest
import torch
import transformers
from transformers.trainer_pt_utils import LabelSmoother

from tests.support import models, trainers
from tests.support.trainers import assert_exact, bart, dataset, records, trainer_for

WHOLE = {"per_device_train_batch_size": 4, "max_steps": 3}


def t5_with_lora():
    return trainers.lora(models.t5(), "SEQ_2_SEQ_LM")


def smoothed(kind):
    """The Trainer's own formula, on one record."""

    def loss(model, row):
        batch = {name: torch.tensor([ids]) for name, ids in dataset(kind, [row])[0].items()}
        return LabelSmoother(0.2)(model(**batch), batch["labels"], shift_labels=kind == "plain")

    return loss


@pytest.mark.parametrize("build", [models.t5, bart, t5_with_lora])
def test_a_step_equals_the_loop(tmp_path, build):
    assert_exact("seq2seq", tmp_path, build(), **WHOLE)


def test_the_model_may_shift_the_labels_itself(tmp_path):
    collator = transformers.DataCollatorForSeq2Seq(trainers.tokenizer(), pad_to_multiple_of=8)
    assert_exact(
        "seq2seq", tmp_path, trainers.lora_for("seq2seq"), given={"data_collator": collator}, **WHOLE
    )


@pytest.mark.parametrize(
    ("kind", "build"), [("seq2seq", t5_with_lora), ("seq2seq", bart), ("plain", models.one_block)]
)
def test_label_smoothing_is_each_records_own(tmp_path, kind, build):
    gradients = trainers.gradients_by_row(build(), smoothed(kind))
    assert_exact(kind, tmp_path, build(), gradients=gradients, label_smoothing_factor=0.2, **WHOLE)


def test_generating_on_public_records_is_as_without_privacy_and_leaves_the_steps_exact(tmp_path):
    def total(prediction):
        return {"total": float(prediction.predictions.clip(0).sum())}

    held_out = dataset("seq2seq", trainers.held_out())
    given = {"eval_dataset": held_out, "compute_metrics": total}
    options = {"predict_with_generate": True, "generation_max_length": 5, "generation_num_beams": 2}
    options |= {"eval_strategy": "steps", "eval_steps": 1, "label_smoothing_factor": 0.2, **WHOLE}
    gradients = trainers.gradients_by_row(bart(), smoothed("seq2seq"))
    ours = assert_exact("seq2seq", tmp_path, bart(), gradients=gradients, given=given, **options)
    plain = transformers.Seq2SeqTrainer(bart(), ours.args, ours.data_collator, **given)
    wanted, logs = plain.evaluate(), [entry for entry in ours.state.log_history if "eval_total" in entry]
    assert [entry["eval_total"] for entry in logs] == [wanted["eval_total"]] * 3
    assert logs[-1]["eval_loss"] == pytest.approx(wanted["eval_loss"])
    found, wanted = (trainer.predict(held_out, max_length=3).predictions for trainer in (ours, plain))
    assert (found == wanted).all() and found.any()


def test_dropout_trains_in_whole_microbatches(tmp_path):
    model = models.t5()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.1
    trainer = trainer_for("seq2seq", tmp_path, model, records()[:4], **WHOLE)
    assert all(total.isfinite().all() for total in trainers.released_sum(trainer).values())

import pytest
import torch
import trl
from trl.trainer.reward_trainer import DataCollatorForPreference

from tests.support import models, reference, trainers
from tests.support.trainers import assert_exact, dataset, records, scorer, trainer_for

WHOLE = {"per_device_train_batch_size": 4, "max_steps": 3}


def encoder():
    return models.bert("AutoModelForSequenceClassification", num_labels=1, num_hidden_layers=1)


def with_lora():
    return trainers.lora_for("reward")


@pytest.mark.parametrize(("build", "multiple"), [(scorer, "auto"), (with_lora, None), (encoder, None)])
def test_a_step_equals_the_loop(tmp_path, build, multiple):
    options = trainers.NO_CHECKPOINTING if build is encoder else {}
    assert_exact("reward", tmp_path, build(), pad_to_multiple_of=multiple, **options, **WHOLE)


def test_margins_and_centering_give_what_trl_gives_for_each_pair_alone(tmp_path):
    data = dataset("reward", records()).add_column("margin", [row / 4 - 0.5 for row in range(8)])
    options = {"center_rewards_coefficient": 0.3}
    config = trl.RewardConfig(str(tmp_path), use_cpu=True, bf16=False, **options)
    plain = trl.RewardTrainer(scorer(), config, train_dataset=data, processing_class=trainers.tokenizer())

    def loss(model, batch):
        return plain.compute_loss(model, plain.data_collator([plain.train_dataset[batch["row"].item()]]))

    gradients = reference.record_gradients(plain.model, loss, {"row": torch.arange(8)})
    assert_exact(
        "reward", tmp_path, scorer(), gradients=gradients, given={"train_dataset": data}, **options, **WHOLE
    )


def by_length(items):
    return DataCollatorForPreference(0)(sorted(items, key=lambda item: -len(item["chosen_ids"])))


ALONE = pytest.mark.filterwarnings("ignore:The loss now runs on one unit")


@pytest.mark.parametrize("collator", [None, pytest.param(by_length, marks=ALONE)])
def test_a_pair_above_max_length_stays_and_has_no_gradient(tmp_path, collator):
    """The model has no positions for it."""
    rows = records((1, 2, 200, 4))

    def loss(model, row):
        if row is rows[2]:
            return 0 * loss(model, rows[0])
        return trainers.reward_loss(model, row) + 0.3 * sum(trainers.rewards(model, row)) ** 2

    gradients = trainers.gradients_by_row(encoder(), loss, rows)
    options = {"max_length": 12, "center_rewards_coefficient": 0.3, **trainers.NO_CHECKPOINTING, **WHOLE}
    given = {"data_collator": collator}
    trainer = assert_exact(
        "reward", tmp_path, encoder(), gradients=gradients, rows=rows, given=given, **options
    )
    assert trainer.privacy_engine.report(1e-5)["dataset_size"] == 4


@pytest.mark.parametrize("private", [False, True])
def test_a_long_pair_is_dropped_only_from_public_evaluation_records(tmp_path, private):
    given = {"eval_dataset": dataset("reward", records((7, 200))[::-1])}
    privacy = {"noise_multiplier": 1.0, "private_eval": private}
    rows = trainers.held_out()
    trainer = trainer_for("reward", tmp_path, encoder(), rows, privacy=privacy, given=given, max_length=12)
    assert (
        len(trainer.eval_dataset) == 1 + private and torch.tensor(trainer.evaluate()["eval_loss"]).isfinite()
    )

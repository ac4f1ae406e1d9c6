"""Nothing leaves a Lightning run without noise or outside its report."""

import shutil

import pytest
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

from tests.lightning import test_callback
from tests.lightning.test_callback import Tagger, loader, private, trainer_with, variant
from tests.support import leaks, reference
from tests.support.frameworks import WORDS, texts, token_mean
from tests.support.loops import told

pytestmark = test_callback.pytestmark


class Talkative(Tagger):
    def training_step(self, batch, batch_idx):
        loss = token_mean(scores := self.scores(batch), batch)
        self.log("train_loss", loss.detach(), on_epoch=True)
        self.log_dict({"largest": scores.max(), "words": batch["ids"].double().mean()})
        return {"loss": loss, "mean": scores.detach().mean(), "log": {"least": scores.detach().min()}}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("first", batch["ids"].double().sum())


def test_no_entry_of_a_file_or_a_log_shows_a_record(tmp_path):
    def run(records):
        shutil.rmtree(folder := tmp_path / "run", ignore_errors=True)
        seen = []
        listener = callbacks.LambdaCallback(
            on_train_batch_end=lambda trainer, _, outputs, *__: seen.append(
                outputs | trainer.callback_metrics
            )
        )
        others = private(noise_multiplier=1.0), callbacks.ModelCheckpoint(folder, monitor="train_loss_epoch")
        trainer = trainer_with(*others, listener, logger=CSVLogger(folder), log_every_n_steps=1)
        trainer.fit(Talkative(), reference.loader_over(records))
        return leaks.entries_in(folder) | leaks.entries_of(seen, "callbacks")

    changed = texts()
    changed["ids"][0] = (changed["ids"][0] + 1) % WORDS
    with told():
        noised = leaks.assert_none_shows_the_record(run(texts()), run(texts()), run(changed))
    assert ("callbacks", 0, "loss") in noised
    assert {"train_loss_step", "train_loss_epoch"} <= {
        name[-1] for name in noised if name[0].endswith(".csv")
    }


@pytest.mark.parametrize("weights_only", [False, True])
def test_load_from_checkpoint_brings_the_history(tmp_path, weights_only):
    (trainer := trainer_with(private(noise_multiplier=1.0))).fit(Tagger(), loader(8, 2))
    trainer.save_checkpoint(path := tmp_path / "run.ckpt", weights_only=weights_only)
    with pytest.warns(UserWarning, match="brings 4 private steps"):
        trainer_with(second := private(noise_multiplier=1.0)).fit(
            Tagger.load_from_checkpoint(path), loader(8, 2)
        )
    assert second.engine.accountant.history == [(1.0, 0.25, 8)]


def test_a_number_is_taken_for_the_loss_by_its_name_and_not_its_value():
    def training_step(self, batch):
        loss = token_mean(self.scores(batch), batch)
        self.log_dict({"main_loss": loss.item(), "train/loss": loss.item()})
        return loss

    with pytest.warns(UserWarning, match="'main_loss' is not logged"):
        (trainer := trainer_with(private())).fit(variant(training_step=training_step)(), loader())
    assert trainer.callback_metrics.keys() & {"main_loss", "train/loss"} == {"train/loss"}


def test_early_stopping_goes_by_the_noised_loss():
    stop = callbacks.EarlyStopping("train_loss_epoch", min_delta=1e9, patience=1)
    module = variant(validation_step=None)()
    (trainer := trainer_with(private(noise_multiplier=1.0), stop, max_epochs=5)).fit(module, loader())
    assert trainer.global_step == 2


@pytest.mark.parametrize(("given", "delta"), [({}, 1e-7), ({"target_delta": 1e-5}, 1e-5)])
def test_the_default_delta_goes_by_the_number_of_records(given, delta):
    many = DataLoader([loader().dataset[0]] * 10**6, 2)
    with told():
        trainer_with(privacy := private(noise_multiplier=1.0, **given), max_steps=1).fit(Tagger(), many)
        assert privacy.report()["delta"] == pytest.approx(delta)

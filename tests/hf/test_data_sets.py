"""Streams cannot be sampled, and rows of tokens need not be records."""

import re

import datasets
import pytest
import torch
import transformers
from torch.utils.data import DataLoader

from dpgrad import PrivacyError, hf
from dpgrad.accounting.report import read_report
from tests.support import models, trainers
from tests.support.runs import Run
from tests.support.trainers import ALL_KINDS, dataset, records, trainer_for

NOISE = {"noise_multiplier": 1.0}


class Unread(torch.utils.data.IterableDataset):
    def __len__(self):
        return 8

    def __iter__(self):
        raise AssertionError("The stream was read.")


def unread():
    yield from Unread()


STREAMS = {"torch": Unread, "datasets": lambda: datasets.IterableDataset.from_generator(unread)}


@pytest.mark.parametrize("source", STREAMS)
@pytest.mark.parametrize("kind", ALL_KINDS)
def test_a_trainer_refuses_a_stream_before_it_loads_a_model_or_reads_a_record(tmp_path, kind, source):
    for given, privacy in [("train_dataset", NOISE), ("eval_dataset", NOISE | {"private_eval": True})]:
        with pytest.raises(PrivacyError, match="streamed.*from_generator"):
            trainer_for(
                kind, tmp_path, str(tmp_path / "none"), privacy=privacy, given={given: STREAMS[source]()}
            )


def test_a_stream_is_also_refused_by_position_and_when_it_is_swapped_in(tmp_path):
    trainer = trainer_for("plain", tmp_path, models.one_block())
    with pytest.raises(PrivacyError, match="streamed"):
        hf.PrivateTrainer(trainer.model, trainer.args, None, Unread(), privacy=trainer.privacy)
    trainer.train_dataset = Unread()
    with pytest.raises(PrivacyError, match="streamed"):
        trainer.train()


@pytest.mark.parametrize("budget", [{}, {"target_epsilon": 3, "epochs": 1}])
@pytest.mark.parametrize("source", STREAMS)
def test_the_engine_refuses_a_stream(source, budget):
    with pytest.raises(PrivacyError, match="streamed.*from_generator"):
        Run(loader=DataLoader(STREAMS[source](), 2), **budget)


def test_each_way_that_the_refusal_names_gives_a_data_set_that_trains(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    stream = datasets.Dataset.from_list(dataset("plain", records())).to_iterable_dataset()
    with pytest.raises(PrivacyError) as refusal:
        trainer_for("plain", tmp_path, models.one_block(), given={"train_dataset": stream})
    ways = re.findall("`(.*?)`", str(refusal.value))
    assert len(ways) == 2
    for way in ways:
        stored = eval(way, {"datasets": datasets, "stream": stream})
        trainers.assert_exact("plain", tmp_path, models.one_block(), given={"train_dataset": stored})


def test_public_evaluation_records_may_stream(tmp_path):
    held_out = dataset("sft", trainers.held_out())
    trainer = trainer_for("sft", tmp_path, models.one_block())
    found, wanted = (
        trainer.evaluate(data)["eval_loss"] for data in (held_out.to_iterable_dataset(), held_out)
    )
    assert found == pytest.approx(wanted)


def texts(lengths=(1, 2, 3, 4, 5, 6, 2, 9)):
    return datasets.Dataset.from_dict({"text": dataset("sft", records(lengths))["completion"][:]})


def tokenised(data, **options):
    return data.map(lambda rows: trainers.tokenizer()(rows["text"]), batched=True, **options)


def group_texts(rows):
    joined = {name: [token for row in column for token in row] for name, column in rows.items()}
    return {name: [ids[at : at + 4] for at in range(0, len(ids) - 3, 4)] for name, ids in joined.items()}


def saved(kind, folder, data, **privacy):
    collator = transformers.DataCollatorForLanguageModeling(trainers.tokenizer(), mlm=False)
    given = {"train_dataset": data, **({"data_collator": collator} if kind == "plain" else {})}
    trainer = trainer_for(kind, folder, models.one_block(), privacy=NOISE | privacy, given=given)
    trainer.train()
    trainer.save_model()
    return read_report(folder)


@pytest.mark.parametrize("kind", ["plain", "sft"])
def test_the_report_of_texts_joined_into_blocks_says_that_a_block_is_the_unit(tmp_path, kind):
    blocks = tokenised(texts(), remove_columns="text").map(group_texts, batched=True)
    report, card = saved(kind, tmp_path, blocks), (tmp_path / "README.md").read_text()
    assert "a block" in report["unit"] and report["dataset_size"] == len(blocks) == 10
    assert "a block is the unit" in report["unit_statement"] and "claim" not in report["unit_statement"]
    assert f"for one {report['unit']}" in card and "epsilon does not hold for a text" in card


def test_the_unit_does_not_show_whether_a_row_is_shorter_than_the_others(tmp_path):
    even, uneven = (tokenised(texts([3] * 7 + [last]), remove_columns="text") for last in (3, 1))
    assert saved("plain", tmp_path / "a", even)["unit"] == saved("plain", tmp_path / "b", uneven)["unit"]


def test_rows_that_keep_their_text_are_records_and_a_given_unit_stands(tmp_path):
    assert saved("sft", tmp_path / "a", texts())["unit"] == "record"
    assert saved("plain", tmp_path / "b", tokenised(texts()))["unit"] == "record"
    bare = tokenised(texts(), remove_columns="text")
    assert saved("plain", tmp_path / "c", bare, unit="note")["unit"] == "note"

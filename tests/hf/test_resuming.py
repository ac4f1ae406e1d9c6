"""A checkpoint resumes in any layout and on any number of ranks, at its own sampling rate."""

import json
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.hf.test_sharding import BY_TRAINER, IN_SHARDS, afresh, weights
from tests.support import models, reference, trainers
from tests.support.loops import told
from tests.support.ranks import run_on_ranks
from tests.support.trainers import lora, records, trainer_for

BUILDERS = {"full": models.one_block, "lora": lora}
# Each checkpoint's model and optimizer, and the ranks and options that write it.
WRITTEN = {
    "alone": ("full", "adamw_torch", 1, {}),
    "whole": ("full", "adamw_torch", 2, BY_TRAINER),
    "shards": ("full", "adamw_torch", 2, IN_SHARDS),
    "adapter": ("lora", "sgd", 2, IN_SHARDS),
}


def run(folder, name, layout, checkpoint=None):
    """Without noise, and seeded, so that a run at the same rate draws the same records."""
    model, optimizer, ranks, _ = WRITTEN[name]
    trainer = trainer_for(
        *("plain", folder, BUILDERS[model](), records(range(1, 13))),
        privacy={"noise_multiplier": 0.0, "noise_generator": torch.Generator().manual_seed(0)},
        **{"gradient_accumulation_steps": 2 // ranks, "max_steps": -1, "num_train_epochs": 1},
        **{"optim": optimizer, "learning_rate": 0.01, "save_strategy": "steps", "save_steps": 2},
        **layout,
    )
    with told() as messages:
        trainer.train(checkpoint)
    assert trainer.privacy_engine.accountant.history == [(0.0, 1 / 3, 3)]
    said = any("keeps its checkpoint's batch of 4" in message for message in messages)
    assert said == (trainer.args.world_size != ranks) and not any("this run has" in m for m in messages)
    return weights(trainer.model)


def write(folder, name):
    ended = run(folder / name, name, WRITTEN[name][-1])
    if os.environ.get("RANK", "0") == "0":
        torch.save(ended, folder / f"{name}.pt")


def assert_resumes(folder, name, layout):
    print(name, layout, flush=True)
    output = folder / f"{name} on {os.environ.get('WORLD_SIZE')} {len(layout)}"
    ended = run(output, name, layout, str(folder / name / "checkpoint-2"))
    reference.assert_close(ended, torch.load(folder / f"{name}.pt"))


def on_two_ranks(folder):
    trainers.join_accelerate()
    for name in ("whole", "shards", "adapter"):
        afresh()
        write(Path(folder), name)
    for name, layout in [("alone", BY_TRAINER), ("alone", {}), ("whole", IN_SHARDS)]:
        afresh()
        assert_resumes(Path(folder), name, layout)


def on_three_ranks(folder):
    trainers.join_accelerate()
    for name, layout in [("whole", {}), ("shards", IN_SHARDS), ("adapter", BY_TRAINER)]:
        afresh()
        assert_resumes(Path(folder), name, layout)
    dist.barrier()


@pytest.mark.filterwarnings("ignore:fsdp is turned off")
def test_a_run_resumed_on_other_ranks_ends_as_the_unbroken_one(tmp_path):
    write(tmp_path, "alone")
    run_on_ranks(on_two_ranks, 2, str(tmp_path))
    run_on_ranks(on_three_ranks, 3, str(tmp_path))
    for name, layout in [("whole", BY_TRAINER), ("shards", {}), ("adapter", IN_SHARDS)]:
        assert_resumes(tmp_path, name, layout)


def stopped(folder, privacy):
    options = {"gradient_accumulation_steps": 1, "max_steps": 2, "save_strategy": "steps"}
    trainer_for("plain", folder, models.one_block(), privacy=privacy, save_only_model=True, **options).train()
    return folder / "checkpoint-2"


@pytest.mark.parametrize("bands", [1, 2])
def test_other_batch_sizes_keep_the_rate_also_from_an_earlier_releases_checkpoint(tmp_path, bands):
    """It stored no size, so its rate tells. That of banded noise is a multiple."""
    privacy = {"target_epsilon": 8.0, "noise_bands": bands, "accountant": "pld"}
    state = stopped(tmp_path, privacy) / "privacy_state.json"
    if bands == 1:
        state.write_text(
            json.dumps({k: v for k, v in json.loads(state.read_text()).items() if k != "batch_size"})
        )
    privacy["target_epsilon"] = 12.0
    trainer = trainer_for("plain", tmp_path, models.one_block(), privacy=privacy, max_steps=6)
    with pytest.warns(UserWarning, match="keeps its checkpoint's batch of 2.*would give 8"):
        trainer.train(resume_from_checkpoint=True)
    assert {rate for _, rate, _ in trainer.privacy_engine.accountant.history} == {bands / 4}


def test_a_rate_that_another_data_set_changes_is_pointed_out(tmp_path):
    checkpoint = stopped(tmp_path, privacy := {"noise_multiplier": 1.0})
    options = {"privacy": privacy, "gradient_accumulation_steps": 1, "max_steps": 3}
    trainer = trainer_for("plain", tmp_path, models.one_block(), records()[:4], **options)
    with pytest.warns(UserWarning, match="sampling rate 0.25, and this run has 0.5"):
        trainer.train(str(checkpoint))
    assert trainer.privacy_engine.accountant.history == [(1.0, 0.25, 2), (1.0, 0.5, 1)]

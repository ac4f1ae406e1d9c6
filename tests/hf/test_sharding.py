"""The trainers on two ranks. Each job holds many cases, because starting one takes seconds."""

import json
import os
from pathlib import Path
from unittest import mock

import accelerate
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor

import dpgrad
from dpgrad.checkpoint.weights import hashes_of
from dpgrad.hf.sharding import is_sharded
from tests.support import models, reference, trainers
from tests.support.ranks import run_on_ranks
from tests.support.trainers import KINDS, lora, records

BY_TRAINER = {"fsdp": True}
IN_SHARDS = {"fsdp": True, "fsdp_config": {"state_dict_type": "SHARDED_STATE_DICT"}}
WEIGHTS_ONLY = {"save_only_model": True, "optim": "sgd", "lr_scheduler_type": "constant"}


def afresh():
    os.environ.pop("ACCELERATE_USE_FSDP", None)  # Accelerate leaves it set for the next trainer.
    dist.barrier()


def same(model):
    return model


def assert_exact(kind, folder, model, shard=same, tolerance=1e-6, twin=None, **options):
    afresh()
    print(kind, shard, options, flush=True)
    gradients = trainers.record_gradients(kind, twin or model)
    trainer = trainers.assert_exact(
        kind, f"{folder}/run", shard(model), tolerance, gradients=gradients, **options
    )
    assert isinstance(trainer.model.get_input_embeddings().weight, DTensor)


def exact_on_ranks(folder):
    trainers.join_accelerate()
    for kind in KINDS:
        assert_exact(kind, folder, models.one_block(tied=kind != "sft"), **BY_TRAINER)
        assert_exact(kind, folder, lora() if kind == "dpo" else models.one_block(), dpgrad.shard)
        model, twin = trainers.four_bit(folder, bnb_4bit_quant_storage=torch.float32)
        assert_exact(kind, folder, model, same, 1e-4, twin, **BY_TRAINER)
    for kind in ("seq2seq", "reward"):
        assert_exact(kind, folder, trainers.model_for(kind), **BY_TRAINER)
    config = {"fsdp_config": {"activation_checkpointing": True}, **trainers.NO_CHECKPOINTING}
    assert_exact("dpo", folder, lora(), privacy={"strategy": "two_pass"}, **BY_TRAINER, **config)
    for shard, options in [(same, BY_TRAINER), (dpgrad.shard, {})]:
        model, dtypes = models.one_block().float(), set()
        twin = models.one_block()
        model.lm_head.register_forward_hook(lambda _, __, output, seen=dtypes: seen.add(output.dtype))
        assert_exact("sft", folder, model, shard, 0.1, twin, bf16=True, **options)
        assert dtypes == {torch.bfloat16}
    with taken_for_gpus():
        mesh = accelerate.ParallelismConfig(dp_shard_size=2)
        assert_exact("dpo", folder, models.one_block(), parallelism_config=mesh, **BY_TRAINER)


def taken_for_gpus():
    """Accelerate then turns FSDP2 on by itself."""
    build = accelerate.Accelerator.__init__

    def built(self, *args, **kwargs):
        accelerate.PartialState().distributed_type = accelerate.DistributedType.MULTI_GPU
        build(self, *args, **kwargs)
        assert self.is_fsdp2

    return mock.patch.object(accelerate.Accelerator, "__init__", built)


def test_a_sharded_step_equals_the_loop(tmp_path):
    run_on_ranks(exact_on_ranks, 2, str(tmp_path))


def weights(model):
    whole = {name: p.full_tensor() if isinstance(p, DTensor) else p for name, p in model.named_parameters()}
    return {
        name: p.detach().double()
        for name, p in whole.items()
        if ".ref." not in name and p.is_floating_point()
    }


def assert_resumes(kind, folder, build, shard=same, **options):
    """Without noise and at rate 1, a resumed run ends with the weights of an unbroken one."""
    options = {"max_steps": 2, "learning_rate": 0.01, "optim": "adamw_torch", **options}
    options = {
        "save_strategy": "steps",
        "save_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 1,
        **options,
    }
    ends = []
    for checkpoint in (None, str(folder / "whole" / "checkpoint-1")):
        afresh()
        print(kind, shard, options, checkpoint, flush=True)
        given = {"eval_dataset": trainers.dataset(kind, trainers.held_out()[:2])}
        output = folder if checkpoint else folder / "whole"
        trainer = trainers.trainer_for(kind, output, shard(build()), given=given, **options)
        released = trainers.Released(trainer)
        trainer.train(checkpoint)
        assert len(released.sums) == (1 if checkpoint else 2) and is_sharded(trainer.model)
        assert trainer.privacy_engine.accountant.history == [(0.0, 1.0, 2)]
        ends.append(weights(trainer.model))
    reference.assert_close(*ends)
    dist.barrier()
    assert_reported(folder / "checkpoint-2")
    if getattr(trainer.model, "is_quantized", False):
        return
    trainer.save_model(folder / "model")
    dist.barrier()
    if build is lora:
        saved = peft.PeftModel.from_pretrained(models.one_block(), folder / "model")
    else:
        saved = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    reference.assert_close(weights(saved), ends[0])
    assert_reported(folder / "model")


def assert_reported(folder):
    report = json.loads((folder / "privacy.json").read_text())
    assert report["steps"] == 2 and report["weights"] == hashes_of(folder)


def resuming_on_ranks(folder):
    trainers.join_accelerate()
    folder = Path(folder)
    assert_resumes("plain", folder / "1", models.one_block, optim="sgd", **BY_TRAINER)
    assert_resumes("sft", folder / "2", models.one_block, **IN_SHARDS)
    assert_resumes("dpo", folder / "3", lora, dpgrad.shard)
    assert_resumes("sft", folder / "4", lora, dpgrad.shard, **WEIGHTS_ONLY)
    # On some processors, an evaluation makes bitsandbytes repack its weights for inference alone.
    assert_resumes(
        "sft", folder / "6", lambda: trainers.four_bit(folder)[0], eval_strategy="no", **BY_TRAINER
    )
    if hasattr(transformers.PreTrainedModel, "is_distributed_loading_by_transformers"):  # Not in 5.17.
        config = transformers.distributed.DistributedConfig(fsdp_size=2)

        def loaded(model):
            model.save_pretrained(folder / "start")
            dist.barrier()
            return type(model).from_pretrained(folder / "start", distributed_config=config)

        assert_exact("sft", folder, models.one_block(), loaded)
        assert_resumes("plain", folder / "5", models.one_block, loaded, **WEIGHTS_ONLY)


def test_a_sharded_run_is_saved_and_resumed(tmp_path):
    run_on_ranks(resuming_on_ranks, 2, str(tmp_path))


def sampled_on_ranks(folder):
    """The ranks' microbatches differ in size, and some are padding."""
    trainers.join_accelerate()
    options = {"privacy": {"target_epsilon": 4.0}, "gradient_accumulation_steps": 1, "max_steps": 6}
    options |= {"save_strategy": "steps", "save_steps": 4, "logging_steps": 1, "learning_rate": 0.01}
    for kind, layout in [("dpo", {}), ("sft", BY_TRAINER)]:
        histories = []
        for checkpoint in (None, f"{folder}/{kind}/checkpoint-4"):
            afresh()
            output = f"{folder}/{kind}" + "/resumed" * bool(checkpoint)
            trainer = trainers.trainer_for(kind, output, models.one_block(), **options, **layout)
            trainer.train(checkpoint)
            histories.append(trainer.privacy_engine.accountant.history)
        report = trainer.privacy_engine.report()
        assert histories[0] == histories[1] and report["steps"] == 6
        assert 3.9 < report["epsilon"] <= 4 and report["loss_checked"]

    afresh()
    rows = records([3, 5])  # One for each rank, in a microbatch of its own.
    sizes = {"per_device_train_batch_size": 1, "logging_steps": 1}
    trainer = trainers.trainer_for("sft", folder, models.one_block(), rows, **sizes)
    trainer.train()
    model = models.one_block()
    losses = [trainers.answer_loss(trainers.log_probs(model, r["prompt"], r["chosen"])).item() for r in rows]
    assert trainer.state.log_history[0]["loss"] == pytest.approx(sum(losses) / 2, rel=1e-4)

    for name, config in [("FSDP1", {"version": 1}), ("cpu_offload", {"cpu_offload": True})]:
        afresh()
        with pytest.raises(dpgrad.PrivacyError, match=name):
            trainers.trainer_for("plain", folder, models.one_block(), fsdp=True, fsdp_config=config)
    afresh()
    with pytest.raises(ValueError, match="adapter is added after the sharding"):
        trainers.trainer_for("sft", folder, lora(dpgrad.shard(models.one_block())))


def test_poisson_draws_and_refusals_on_two_ranks(tmp_path):
    run_on_ranks(sampled_on_ranks, 2, str(tmp_path))

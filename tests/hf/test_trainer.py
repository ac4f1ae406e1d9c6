import copy
import json
import os
import shutil

import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch.utils.data import DataLoader, WeightedRandomSampler
from transformers import TrainerCallback, TrainingArguments

from dpgrad import PrivacyError
from dpgrad.checks import flow
from dpgrad.checks.flow import watch
from dpgrad.checks.tracker import first_tracker
from dpgrad.hf import PrivacyArguments, PrivateTrainer
from tests.checks.test_lengths import padder, texts
from tests.support import models, reference, units
from tests.support.ranks import run_on_ranks

RECORDS = 12
BATCH = models.tokens(RECORDS)
DATA = [{name: values[row] for name, values in BATCH.items()} for row in range(RECORDS)]
HELD_OUT = [record | {"input_ids": record["input_ids"].flip(0)} for record in DATA[:5]]


def trainer_for(folder, model=None, *, privacy=None, given=None, kind=PrivateTrainer, **arguments):
    arguments = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_steps": 4,
        "optim": "sgd",
        "max_grad_norm": 0,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": True,
        **arguments,
    }
    privacy = PrivacyArguments(**{"accountant": "rdp", **(privacy or {"noise_multiplier": 1.0})})
    given = {"train_dataset": DATA, **(given or {})}
    return kind(
        model or models.one_block(), TrainingArguments(str(folder), **arguments), privacy=privacy, **given
    )


class Steps(TrainerCallback):
    """Keeps each step's released gradient, and the real rows of each of its microbatches."""

    def __init__(self, trainer):
        self.trainer, self.gradients, self.microbatches = trainer, [], []
        compute_loss = trainer.compute_loss

        def watched(model, inputs, **options):
            if not first_tracker(model.parameters()).in_trial:
                with watch.paused():
                    real = flow.trace_of(inputs["input_ids"]).scope.microbatch.real
                    rows = [BATCH["input_ids"].tolist().index(ids) for ids in inputs["input_ids"].tolist()]
                self.microbatches[-1].append(rows[:real])
            return compute_loss(model, inputs, **options)

        trainer.compute_loss = watched
        trainer.add_callback(self)

    def on_step_begin(self, *_, **__):
        self.microbatches.append([])

    def on_optimizer_step(self, *_, **__):
        self.gradients.append(reference.gradients_of(self.trainer.model))


def assert_exact(folder, model, tolerance=1e-6, **arguments):
    """Each step releases the loop's clipped sum over the records drawn, over the expected batch size."""
    gradients = reference.record_gradients(model, models.own_loss, BATCH)
    bound = reference.norms_of(gradients).median().item()
    privacy = {"noise_multiplier": 0.0, "max_grad_norm": bound}
    trainer = trainer_for(folder, model, privacy=privacy, learning_rate=0.0, **arguments)
    steps, args = Steps(trainer), trainer.args
    trainer.train()
    expected_size = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
    assert trainer.privacy_engine.accountant.history == [(0.0, expected_size / RECORDS, args.max_steps)]
    assert len(steps.gradients) == args.max_steps
    draws = []
    for found, microbatches in zip(steps.gradients, steps.microbatches, strict=True):
        assert max(map(len, microbatches)) <= args.per_device_train_batch_size
        shares = [[row for rows in microbatches for row in rows]] * args.world_size
        if args.world_size > 1:
            dist.all_gather_object(shares, shares[0])
        draws.append(drawn := [row for share in shares for row in share])
        assert len(set(drawn)) == len(drawn)
        if drawn:
            expected = reference.clipped_sum({name: g[drawn] for name, g in gradients.items()}, bound)
            reference.assert_close(
                {name: g * expected_size for name, g in found.items()}, expected, tolerance
            )
        else:
            assert not any(gradient.any() for gradient in found.values())
    return trainer, draws


def lora():
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj"])
    return models.shaken(peft.get_peft_model(models.one_block(), config))


def test_poisson_steps_equal_the_loop(tmp_path):
    trainer, draws = assert_exact(tmp_path, models.one_block(), max_steps=20)
    assert len({len(draw) for draw in draws}) > 1
    assert trainer.state.epoch == pytest.approx(20 / 3)


def test_empty_draws_are_steps(tmp_path):
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1}
    _, draws = assert_exact(tmp_path, models.one_block(), max_steps=40, **sizes)
    assert [] in draws  # All 40 hold a record with probability 3e-8.


@pytest.mark.parametrize("build", [models.one_block, lora])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_peft_and_checkpointing(tmp_path, build, reentrant):
    known = hasattr(TrainingArguments, "activation_checkpointing")  # Renamed after 5.17.
    name = "activation_checkpointing" if known else "gradient_checkpointing"
    options = {name: True, f"{name}_kwargs": {"use_reentrant": reentrant}}
    trainer, _ = assert_exact(
        tmp_path,
        build(),
        gradient_accumulation_steps=6,
        max_steps=2,
        **({} if reentrant is None else options),
    )
    assert getattr(trainer.model, f"is_{name}") == (reentrant is not None)


def test_bfloat16(tmp_path):
    model, dtypes = models.one_block().float(), set()
    model.lm_head.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    assert_exact(tmp_path, model, 0.1, bf16=True, gradient_accumulation_steps=6, max_steps=2)
    assert torch.bfloat16 in dtypes


def test_torch_compile(tmp_path):
    assert_exact(tmp_path, models.one_block(), torch_compile_backend="eager", max_steps=2)


def test_batches_copied_to_a_device_are_recognised(tmp_path, monkeypatch):
    monkeypatch.setattr(PrivateTrainer, "_prepare_inputs", lambda _, inputs: copy.deepcopy(inputs))
    assert_exact(tmp_path, models.one_block(), dataloader_num_workers=1)


def on_ranks(folder):
    os.environ.update(LOCAL_RANK=str(dist.get_rank()), LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    trainer, _ = assert_exact(folder, models.one_block(), ddp_backend="gloo")
    assert trainer.args.world_size == 2 and trainer.privacy_engine.report(1e-5)["loss_checked"]
    padded = {"train_dataset": texts(0, range(2, 14)), "data_collator": padder()}
    trainer = trainer_for(folder, given=padded, ddp_backend="gloo", remove_unused_columns=False)
    trainer.train()
    assert trainer.privacy_engine.report(1e-5)["loss_checked"]
    options = {"save_strategy": "steps", "save_steps": 2, "ddp_backend": "gloo", "learning_rate": 0.1}
    trainer_for(folder, lora(), max_steps=2, **options).train()
    dist.barrier()
    trainer = trainer_for(folder, lora(), given={"eval_dataset": HELD_OUT}, eval_strategy="epoch", **options)
    trainer.evaluate()
    trainer.train(resume_from_checkpoint=True)
    assert trainer.privacy_engine.accountant.history == [(1.0, 8 / RECORDS, 4)]
    weights = [None, None]
    dist.all_gather_object(weights, torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach())
    assert torch.equal(*weights)


def test_two_ranks(tmp_path):
    run_on_ranks(on_ranks, 2, str(tmp_path))
    assert report(tmp_path / "checkpoint-4")["steps"] == 4


def report(folder):
    return json.loads((folder / "privacy.json").read_text())


def test_the_noise_has_its_size_and_trainer_clipping_follows_it(tmp_path):
    privacy = {"noise_multiplier": 1000.0, "max_grad_norm": 0.5}
    trainer = trainer_for(tmp_path, privacy=privacy, max_grad_norm=2.0, max_steps=1, logging_steps=1)
    steps = Steps(trainer)
    trainer.train()
    released = torch.cat([gradient.flatten() for gradient in steps.gradients[0].values()])
    assert released.norm() == pytest.approx(2.0)
    deviation = trainer.state.log_history[0]["grad_norm"] / len(released) ** 0.5
    assert deviation == pytest.approx(1000 * 0.5 / 4, rel=0.07)


@pytest.mark.parametrize("options", [{}, {"save_only_model": True}, {"ignore_data_skip": True}])
@pytest.mark.parametrize("privacy", [{"noise_multiplier": 1.0}, {"target_epsilon": 4.0}])
def test_every_step_is_accounted_across_a_resume(tmp_path, privacy, options):
    options = {"privacy": privacy, "max_steps": 7, "save_strategy": "steps", "save_steps": 4, **options}
    whole = trainer_for(tmp_path, **options)
    whole.train()
    shutil.rmtree(tmp_path / "checkpoint-7")
    resumed = trainer_for(tmp_path, **options)
    steps = Steps(resumed)
    resumed.train(str(tmp_path / "checkpoint-4"))
    history = resumed.privacy_engine.accountant.history
    assert len(steps.gradients) == 3 and history == whole.privacy_engine.accountant.history
    assert [report(tmp_path / f"checkpoint-{step}")["steps"] for step in (4, 7)] == [4, 7]
    if "target_epsilon" in privacy:
        assert 3.9 < report(tmp_path / "checkpoint-7")["epsilon"] <= 4.0
    finished = trainer_for(tmp_path, **options)
    finished.train(resume_from_checkpoint=True)
    assert finished.privacy_engine.accountant.history == history


def test_a_longer_run_shares_the_target_with_the_steps_so_far(tmp_path):
    trainer_for(tmp_path, privacy={"target_epsilon": 4.0}, save_strategy="steps", save_steps=2).train()
    longer = trainer_for(tmp_path / "longer", privacy={"target_epsilon": 4.0}, max_steps=8)
    longer.train(str(tmp_path / "checkpoint-2"))
    (first, _, before), (second, _, after) = longer.privacy_engine.accountant.history
    assert (before, after) == (2, 6) and second > first
    assert 3.9 < longer.privacy_engine.get_epsilon(1e-5) <= 4.0


def test_a_used_up_target_is_kept_and_pointed_out(tmp_path):
    trainer = trainer_for(tmp_path, privacy={"target_epsilon": 4.0, "accountant": "pld"})
    trainer.train()
    with pytest.warns(UserWarning, match="used up most of target_epsilon"):
        assert trainer.train().metrics["epsilon"] <= 4.0


def test_training_again_adds_up_and_leaves_a_plain_model(tmp_path):
    trainer = trainer_for(tmp_path, max_steps=-1, num_train_epochs=1, save_strategy="epoch")
    trainer.train()
    trainer.train()
    assert len(trainer.privacy_engine.accountant) == 6
    trainer.args.num_train_epochs = 2
    trainer.train(resume_from_checkpoint=True)
    assert len(trainer.privacy_engine.accountant) == 9
    trainer.model(**BATCH).loss.backward()
    assert all(parameter.grad is not None for parameter in trainer.model.parameters())


def test_a_checkpoint_without_a_history_is_refused(tmp_path):
    trainer_for(tmp_path, max_steps=1, save_strategy="steps").train()
    state = tmp_path / "checkpoint-1" / "privacy_state.json"
    state.write_text(state.read_text()[:40])
    with pytest.raises(ValueError, match="damaged"):
        trainer_for(tmp_path).train(resume_from_checkpoint=True)
    state.unlink()
    with pytest.raises(PrivacyError, match="privacy_state.json"):
        trainer_for(tmp_path).train(resume_from_checkpoint=True)


def test_logs_and_files_have_epsilon_and_the_plain_trainers_evaluation(tmp_path):
    options = {"eval_strategy": "steps", "save_strategy": "steps", "logging_steps": 2, "save_steps": 2}
    given = {"eval_dataset": HELD_OUT}
    trainer = trainer_for(tmp_path, given=given, load_best_model_at_end=True, **options)
    metrics = trainer.train().metrics
    trainer.save_model()
    trainer.save_state()
    trainer.save_metrics("train", metrics)
    trainer.create_model_card()
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    assert 0 < logs[0]["epsilon"] < logs[1]["epsilon"] == metrics["epsilon"] == report(tmp_path)["epsilon"]
    stored = "".join(path.read_text() for path in tmp_path.rglob("*") if path.suffix in (".json", ".md"))
    assert "train_loss" in stored and "eval_loss" in stored
    assert trainer.state.total_flos == 0
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float64)
    plain = transformers.Trainer(saved, trainer.args, **given)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(plain.evaluate()["eval_loss"])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("fp16", True),
        ("deepspeed", "config.json"),
        ("fsdp", True),  # Set this late, it has no version.
        ("parallelism_config", object()),
        ("ddp_static_graph", True),
        ("auto_find_batch_size", True),
        ("train_sampling_strategy", "group_by_length"),
        ("use_liger_kernel", True),
        ("neftune_noise_alpha", 5.0),
        ("optim", "lomo"),
        ("optim", "galore_adamw_layerwise"),
        ("include_num_input_tokens_seen", "all"),
        ("debug", ["underflow_overflow"]),
    ],
)
def test_options_are_refused_by_name(tmp_path, name, value):
    trainer = trainer_for(tmp_path)
    setattr(trainer.args, name, value)
    with pytest.raises(PrivacyError, match=name):
        trainer.train()
    with pytest.raises(PrivacyError, match=name):
        PrivateTrainer(trainer.model, trainer.args, privacy=trainer.privacy)


def test_data_parallel_is_refused_by_name(tmp_path):
    trainer = trainer_for(tmp_path)
    trainer.args._n_gpu = 2
    with pytest.raises(PrivacyError, match="DataParallel"):
        trainer.train()


class Weighted(PrivateTrainer):
    def _get_train_sampler(self, dataset=None):
        return WeightedRandomSampler(range(1, RECORDS + 1), RECORDS)


class OwnLoader(PrivateTrainer):
    def get_train_dataloader(self):
        return DataLoader(DATA, batch_size=2)


def packed(records):
    return {name: torch.cat([record[name] for record in records])[None] for name in records[0]}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("compute_loss_func", {"given": {"compute_loss_func": lambda *_, **__: 0}}),
        ("data_collator", {"given": {"data_collator": transformers.DataCollatorWithFlattening()}}),
        ("one row per record", {"given": {"data_collator": packed}, "gradient_accumulation_steps": 6}),
        ("private_eval", {"given": {"eval_dataset": DATA[3:5]}}),
        ("split_batches", {"accelerator_config": {"split_batches": True}}),
        ("WeightedRandomSampler", {"kind": Weighted}),
        ("get_train_dataloader", {"kind": OwnLoader}),
    ],
)
def test_other_arguments_are_refused_before_any_weight_changes(tmp_path, name, options):
    model = models.one_block()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(PrivacyError, match=name):
        trainer_for(tmp_path, model, **options).train()
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())


def test_model_init(tmp_path):
    args, privacy = trainer_for(tmp_path).args, PrivacyArguments(noise_multiplier=1.0)
    trainer = PrivateTrainer(
        None, args, model_init=lambda: models.one_block(), train_dataset=DATA, privacy=privacy
    )
    trainer.train()
    assert len(trainer.privacy_engine.accountant) == 4


def test_hyperparameter_search_is_refused(tmp_path):
    with pytest.raises(PrivacyError, match="hyperparameter_search"):
        trainer_for(tmp_path).hyperparameter_search()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("exactly one", {}),
        ("exactly one", {"noise_multiplier": 1, "target_epsilon": 1}),
        ("noise_multiplier", {"noise_multiplier": torch.nan}),
        ("target_epsilon", {"target_epsilon": 0}),
        ("target_delta", {"target_epsilon": 1, "target_delta": 1}),
        ("max_grad_norm", {"target_epsilon": 1, "max_grad_norm": -1}),
        ("unit", {"target_epsilon": 1, "unit": ""}),
    ],
)
def test_bad_privacy_arguments(name, settings):
    with pytest.raises(ValueError, match=name):
        PrivacyArguments(**settings)


def with_loss(loss):
    class Own(PrivateTrainer):
        def compute_loss(self, model, inputs, **_):
            logits = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
            return loss(logits[:, :-1].flatten(0, 1), inputs["labels"][:, 1:].flatten())

    return Own


def test_an_overridden_loss_is_followed_and_the_checks_are_announced(tmp_path, capsys):
    trainers = [trainer_for(tmp_path, kind=kind) for kind in (PrivateTrainer, with_loss(F.cross_entropy))]
    for trainer in trainers:
        trainer.train()
        assert capsys.readouterr().out.count("Checking that the model and its loss") == 1
        assert trainer.privacy_engine.report(1e-5)["loss_checked"]


def test_an_overridden_loss_over_all_tokens_is_refused(tmp_path):
    def loss(logits, labels):
        return F.cross_entropy(logits, labels, reduction="sum") / (labels != -100).sum()

    with pytest.raises(PrivacyError, match="couples the records.*test_trainer.py"):
        trainer_for(tmp_path, kind=with_loss(loss), gradient_accumulation_steps=6).train()


OWNED = [{**record, "owner": owner} for record, owner in zip(DATA, units.IDS, strict=True)]
BY_USERS = {"user_ids": "owner", "max_records_per_user": 4}


@pytest.mark.parametrize("remove", [True, False])
def test_a_column_of_user_ids_makes_users_the_units(remove, tmp_path):
    model = models.one_block()
    gradients = units.user_gradients(reference.record_gradients(model, models.own_loss, BATCH), units.IDS)
    trainer = trainer_for(
        *(tmp_path, model),
        privacy={"noise_multiplier": 0.0, **BY_USERS},
        given={"train_dataset": OWNED},
        **{"per_device_train_batch_size": 6, "gradient_accumulation_steps": 1, "max_steps": 1},
        remove_unused_columns=remove,
    )
    steps = Steps(trainer)
    trainer.train()
    found = {name: 6 * gradient for name, gradient in steps.gradients[0].items()}
    reference.assert_close(found, reference.clipped_sum(gradients, 1.0))
    assert len(steps.microbatches[0]) > 1


def test_epochs_and_the_stored_figures_count_users(tmp_path):
    arguments = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 1, "max_steps": -1}
    privacy = {"target_epsilon": 4.0, "user_ids": "owner", "max_records_per_user": 2}
    trainer = trainer_for(
        tmp_path, privacy=privacy, given={"train_dataset": OWNED}, num_train_epochs=2, **arguments
    )
    metrics = trainer.train().metrics
    trainer.save_model()
    report = json.loads((tmp_path / "privacy.json").read_text())
    assert (report["unit"], report["dataset_size"], report["steps"]) == ("user", 6, 6)
    assert metrics["train_samples_per_second"] / metrics["train_steps_per_second"] == pytest.approx(2, 0.01)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (DATA, "no values in such a column"),
        ([*OWNED[:5], DATA[5], *OWNED[6:]], "Row 5"),
        (OWNED, "per_device"),
    ],
)
def test_a_wrong_column_of_user_ids_is_refused(data, message, tmp_path):
    with pytest.raises(PrivacyError, match=message):
        trainer_for(
            tmp_path, privacy={"noise_multiplier": 1.0, **BY_USERS}, given={"train_dataset": data}
        ).train()

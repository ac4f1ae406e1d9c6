import copy
import json

import peft
import pytest
import torch
import torch.nn.functional as F
import trl
from trl.trainer.dpo_trainer import DataCollatorForPreference

from dpgrad import PrivacyError
from dpgrad.hf import PrivacyArguments, PrivateDPOTrainer, PrivateSFTTrainer, PrivateTrainer
from tests.support import models, reference, trainers, units
from tests.support.trainers import KINDS, assert_exact, lora, records, released_sum, trainer_for

TRL = ["sft", "dpo"]


@pytest.mark.parametrize("build", [models.one_block, lora])
@pytest.mark.parametrize("kind", TRL)
def test_a_step_equals_the_loop(tmp_path, kind, build):
    assert_exact(kind, tmp_path, build(), per_device_train_batch_size=4, max_steps=3)


@pytest.mark.parametrize("kind", TRL)
@pytest.mark.parametrize(
    "options",
    [
        {"privacy": {"strategy": "two_pass"}},
        {"per_device_train_batch_size": 1, **trainers.NO_CHECKPOINTING},
        {"pad_to_multiple_of": 8, "dataloader_num_workers": 1},
    ],
    ids=["two passes", "single records", "padded in a worker"],
)
def test_speed_settings_change_nothing(tmp_path, kind, options):
    assert_exact(kind, tmp_path, lora(), **options)


@pytest.mark.parametrize("kind", TRL)
def test_trls_default_of_bfloat16(tmp_path, kind):
    model, dtypes = models.one_block().float(), set()
    model.lm_head.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    given = {"ref_model": trainers.other_llama().float()} if kind == "dpo" else {}
    assert_exact(kind, tmp_path, model, 0.1, bf16=None, given=given)
    assert torch.bfloat16 in dtypes


@pytest.mark.parametrize("kind", TRL)
def test_experts_train_without_their_balancing_loss(tmp_path, kind):
    def build():
        return lora_on_attention(models.mixtral(output_router_logits=True))

    with pytest.raises(PrivacyError, match="router_aux_loss_coef"):
        trainer_for(kind, tmp_path, build())
    assert_exact(kind, tmp_path, build(), router_aux_loss_coef=0.0)


def lora_on_attention(model):
    return peft.get_peft_model(
        model, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    )


@pytest.mark.parametrize("kind", trainers.ALL_KINDS)
def test_one_long_record_among_short_ones_moves_the_sum_by_at_most_the_bound(tmp_path, kind):
    rows = records([1] * 31 + [100])
    norms = reference.norms_of(trainers.record_gradients(kind, trainers.model_for(kind), rows))
    bound = norms[:31].max().item()  # No short record is clipped, so a shared divisor would show.
    with_it, without = (
        released_sum(
            trainer_for(
                *(kind, tmp_path, trainers.model_for(kind), some),
                privacy={"noise_multiplier": 0.0, "max_grad_norm": bound},
                per_device_train_batch_size=len(some),
            )
        )
        for some in (rows, rows[:31])
    )
    assert reference.distance(with_it, without) == pytest.approx(min(bound, norms[31].item()), rel=1e-4)


@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-4), (True, 0.1)])
@pytest.mark.parametrize("kind", KINDS)
def test_lora_on_4_bit_weights(tmp_path, kind, bf16, tolerance):
    model, twin = trainers.four_bit(tmp_path)
    gradients = trainers.record_gradients(kind, twin)
    assert_exact(kind, tmp_path, model, tolerance, gradients=gradients, bf16=bf16, max_steps=2)


def test_dft(tmp_path):
    def loss(chosen, *_):
        return -(chosen * chosen.detach().exp()).mean()

    assert_exact("sft", tmp_path, models.one_block(), loss=loss, loss_type="dft")


def test_a_record_without_labels_adds_nothing(tmp_path):
    data = trainers.dataset("plain", records())
    data[2]["labels"] = [-100] * len(data[2]["labels"])
    gradients = trainers.record_gradients("sft", models.one_block())
    for values in gradients.values():
        values[2] = 0
    given = {"train_dataset": trainers.Dataset.from_list(data)}
    options = {"max_length": None, "per_device_train_batch_size": 1, "max_steps": 2}
    assert_exact("sft", tmp_path, models.one_block(), gradients=gradients, given=given, **options)


def test_dpos_sft_term_is_each_records_own(tmp_path):
    def loss(*answers):
        return trainers.preference_loss(*answers) + 0.3 * trainers.answer_loss(*answers)

    options = {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.3], "per_device_train_batch_size": 8}
    assert_exact("dpo", tmp_path, models.one_block(), loss=loss, **options)


PAIRWISE = (
    "hinge ipo exo_pair nca_pair robust bco_pair sppo_hard apo_zero apo_down discopop sigmoid_norm udpo"
)


@pytest.mark.parametrize(
    "options",
    [
        {"loss_type": PAIRWISE.split(), "label_smoothing": 0.1},
        {"use_weighting": True, "ld_alpha": 0.5, "f_divergence_type": "js_divergence"},
        {"precompute_ref_log_probs": True},
    ],
    ids=["loss types", "weights", "precomputed"],
)
def test_dpos_options_give_what_trl_gives_for_each_pair_alone(tmp_path, options):
    """TRL's own output layer computes in float32."""
    config = trl.DPOConfig(str(tmp_path), use_cpu=True, bf16=False, **options)
    data = trainers.dataset("dpo", records())
    plain = trl.DPOTrainer(
        models.one_block(), trainers.other_llama(), config, None, data, processing_class=trainers.tokenizer()
    )

    def loss(model, batch):
        return plain.compute_loss(model, plain.data_collator([plain.train_dataset[batch["row"].item()]]))

    gradients = reference.record_gradients(plain.model, loss, {"row": torch.arange(8)})
    options = {"gradients": gradients, "per_device_train_batch_size": 4, "max_steps": 3, **options}
    assert_exact("dpo", tmp_path, models.one_block(), 1e-4, **options)


@pytest.mark.parametrize("kind", [*TRL, "reward"])
def test_users_are_units(tmp_path, kind):
    rows, model = records(range(1, 13)), trainers.model_for(kind)
    gradients = units.user_gradients(trainers.record_gradients(kind, model, rows), units.IDS)
    data = trainers.dataset(kind, rows).add_column("owner", list(map(str, units.IDS)))
    privacy = {"user_ids": "owner", "max_records_per_user": 4}
    sizes = {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 1}
    given = {"train_dataset": data}
    assert_exact(kind, tmp_path, model, gradients=gradients, privacy=privacy, given=given, **sizes)


@pytest.mark.filterwarnings("ignore:The loss now runs on one unit")
def test_a_collator_of_pairs_may_sort_them_also_where_there_are_users(tmp_path):
    def collate(items):
        return DataCollatorForPreference(0)(sorted(items, key=lambda item: -len(item["chosen_ids"])))

    options = {"per_device_train_batch_size": 4, "given": {"data_collator": collate}}
    assert_exact("dpo", tmp_path, models.one_block(), **options)
    options["given"]["train_dataset"] = trainers.dataset("dpo", records()).add_column("owner", [*"aabbccdd"])
    privacy = {"noise_multiplier": 0.0, "user_ids": "owner", "max_records_per_user": 2}
    trained, options["learning_rate"] = [], 0.01
    for collator in (collate, DataCollatorForPreference(0)):
        options["given"]["data_collator"] = collator
        torch.manual_seed(0)
        model = models.one_block()
        trainer_for("dpo", tmp_path, model, privacy=privacy, gradient_accumulation_steps=1, **options).train()
        trained.append(model.state_dict())
    torch.testing.assert_close(*trained)
    assert not torch.equal(model.lm_head.weight, models.one_block().lm_head.weight)


def test_a_subclass_whose_loss_couples_records_is_refused(tmp_path):
    class OverTokens(PrivateSFTTrainer):
        def compute_loss(self, model, inputs, **_):
            logits, labels = model(inputs["input_ids"]).logits[:, :-1], inputs["labels"][:, 1:]
            return F.cross_entropy(logits.transpose(1, 2), labels, reduction="sum") / (labels >= 0).sum()

    trainer = trainer_for("sft", tmp_path, models.one_block())
    trainer.__class__ = OverTokens
    with pytest.raises(PrivacyError, match="couples the records"):
        trainer.train()


@pytest.mark.parametrize(
    ("kind", "build"),
    [
        *((kind, trainers.model_for) for kind in (*TRL, "seq2seq")),
        *((kind, trainers.lora_for) for kind in (*TRL, "reward")),
    ],
)
def test_a_resumed_run_accounts_for_every_step(tmp_path, kind, build):
    options = {"privacy": {"target_epsilon": 4.0}, "gradient_accumulation_steps": 1, "max_steps": 7}
    options |= {"save_strategy": "steps", "save_steps": 4, "learning_rate": 0.01}
    whole, resumed = (
        trainer_for(kind, folder, build(kind), **options) for folder in (tmp_path / "whole", tmp_path)
    )
    whole.train()
    released = trainers.Released(resumed)
    resumed.train(str(tmp_path / "whole" / "checkpoint-4"))
    assert len(released.sums) == 3
    assert resumed.privacy_engine.accountant.history == whole.privacy_engine.accountant.history
    report = json.loads((tmp_path / "checkpoint-7" / "privacy.json").read_text())
    assert report["steps"] == 7 and 3.9 < report["epsilon"] <= 4 and report["loss_checked"]


@pytest.mark.parametrize("kind", TRL)
def test_trls_metrics_of_the_training_set_are_dropped(tmp_path, kind):
    given = {"eval_dataset": trainers.dataset(kind, trainers.held_out())}
    trainer = trainer_for(
        kind, tmp_path, models.one_block(), given=given, logging_steps=1, eval_strategy="steps"
    )
    trainer.train()
    logged, evaluated, _ = trainer.state.log_history
    assert logged.keys() == {"loss", "epoch", "step", "epsilon", "learning_rate", "grad_norm"}
    assert "eval_entropy" in evaluated and "eval_num_tokens" not in evaluated


@pytest.mark.parametrize("kind", [*TRL, "reward"])
def test_the_evaluation_is_trls(tmp_path, kind):
    data = trainers.dataset(kind, trainers.held_out())
    ours = trainer_for(kind, tmp_path, trainers.model_for(kind), given={"eval_dataset": data})
    given = {"train_dataset": data, "eval_dataset": data, "processing_class": trainers.tokenizer()}
    given |= {"ref_model": trainers.other_llama()} if kind == "dpo" else {}
    plain = type(ours).__bases__[1](trainers.model_for(kind), args=ours.args, **given)
    found, wanted = ours.evaluate(), plain.evaluate()
    names = [name for name in wanted if not name.endswith(("time", "second", "tokens"))]
    assert len(names) >= 3
    for name in names:
        assert found[name] == pytest.approx(wanted[name], rel=1e-4, abs=1e-5), name


def test_a_report_covers_what_another_trainer_did_to_the_model(tmp_path):
    options = {"privacy": {"noise_multiplier": 1.0}, "max_steps": 2}
    first = trainer_for("sft", tmp_path, lora(), **options)
    first.train()
    second = trainer_for("dpo", tmp_path, first.model, **options)
    second.save_model(tmp_path / "before")
    second.train()
    first.save_model(tmp_path / "after")
    reports = [json.loads((tmp_path / name / "privacy.json").read_text()) for name in ("before", "after")]
    assert [report["steps"] for report in reports] == [2, 4]


def test_a_reference_brings_its_history(tmp_path):
    first = trainer_for("sft", tmp_path, models.one_block(), max_steps=2)
    first.train()
    second = trainer_for("dpo", tmp_path, models.one_block(), given={"ref_model": first.model})
    with pytest.warns(UserWarning, match="ref_model brings 2 private steps"):
        second.train()
    assert len(second.privacy_engine.accountant) == 3


def with_rope(kind, **more):
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 8.0, **more}
    return models.one_block(rope_parameters=rope)


def test_a_long_pair_does_not_change_the_others_precomputed_values(tmp_path):
    factors = {"short_factor": [1.0, 1.0], "long_factor": [8.0, 8.0], "original_max_position_embeddings": 16}
    options = {"precompute_ref_log_probs": True, "precompute_ref_batch_size": 4}
    with_it, without = (
        trainer_for(
            "dpo",
            tmp_path,
            models.one_block(),
            rows,
            given={"ref_model": with_rope("longrope", **factors)},
            **options,
        ).train_dataset[:3]["ref_chosen_logps"]
        for rows in (records([2, 3, 4, 40]), records([2, 3, 4]))
    )
    assert with_it == without


def test_prompt_tuning_has_trls_loss(tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    data = trainers.Dataset.from_list([{"text": "w5 w9 w7 "}])
    given = {"train_dataset": data, "peft_config": config}
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1}
    trainer = trainer_for("sft", tmp_path, models.one_block(), given=given, **sizes)
    loss = trainer.train().training_loss
    data, trainer.train_dataset = trainer.train_dataset, None
    assert loss == pytest.approx(trainer.evaluate(data)["eval_loss"], rel=1e-5)


def test_joining_the_plain_trainer_with_one_of_trls_is_refused():
    class Joined(PrivateTrainer, trl.SFTTrainer):
        pass

    with pytest.raises(PrivacyError, match="PrivateSFTTrainer"):
        Joined(models.one_block(), privacy=PrivacyArguments(noise_multiplier=1.0))


@pytest.mark.parametrize(
    ("kind", "name", "options"),
    [
        ("sft", "packing", {"packing": True}),
        ("sft", "packing", {"packing": True, "packing_strategy": "wrapped"}),
        ("sft", "padding_free", {"padding_free": True}),
        ("sft", "activation_offloading", {"activation_offloading": True}),
        ("sft", "label_smoothing_factor", {"label_smoothing_factor": 0.1}),
        ("sft", "compute_loss_func", {"given": {"compute_loss_func": lambda *_, **__: 0}}),
        (
            "sft",
            "eval_packing",
            {"eval_packing": True, "privacy": {"target_epsilon": 1, "private_eval": True}},
        ),
        ("reward", "activation_offloading", {"activation_offloading": True}),
        ("reward", "use_liger_kernel", {"use_liger_kernel": True}),
        ("seq2seq", "neftune_noise_alpha", {"neftune_noise_alpha": 5.0}),
        ("seq2seq", "compute_loss_func", {"given": {"compute_loss_func": lambda *_, **__: 0}}),
        ("dpo", "aot", {"loss_type": ["sigmoid", "aot"]}),
        ("dpo", "aot_unpaired", {"loss_type": "aot_unpaired"}),
        ("dpo", "use_weighting", {"loss_type": "sft", "use_weighting": True}),
        ("sft", "metric_for_best_model", {"metric_for_best_model": "num_tokens"}),
        ("dpo", "dynamic", {"given": {"ref_model": with_rope("dynamic")}, "precompute_ref_log_probs": True}),
        ("dpo", "ref_model", {"given": {"ref_model": models.gpt2()}}),
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_options_are_refused_by_name(tmp_path, kind, name, options):
    with pytest.raises(PrivacyError, match=name):
        trainer_for(kind, tmp_path, trainers.model_for(kind), **options)


def test_a_data_set_that_was_packed_beforehand_is_refused(tmp_path):
    data = trl.pack_dataset(trainers.Dataset.from_list(trainers.dataset("plain", records())), 32)
    with pytest.raises(PrivacyError, match="packing"):
        trainer_for("sft", tmp_path, models.one_block(), given={"train_dataset": data})


def test_a_models_name_and_a_peft_config_as_trl_takes_them(tmp_path):
    model, start = models.one_block().float(), str(tmp_path / "start")
    model.save_pretrained(start)
    trainers.tokenizer().save_pretrained(start)
    config = trl.DPOConfig(str(tmp_path), use_cpu=True, max_steps=2, learning_rate=0.1, save_strategy="no")
    trainer = PrivateDPOTrainer(
        *(start, None, config, None, trainers.dataset("dpo", records())),
        peft_config=peft.LoraConfig(r=2, task_type="CAUSAL_LM"),
        privacy=PrivacyArguments(noise_multiplier=1.0),
    )
    trainer.train()
    trainer.save_model()
    tuned, ids = peft.PeftModel.from_pretrained(copy.deepcopy(model), tmp_path), torch.tensor([[3, 4]])
    assert not torch.allclose(tuned(ids).logits, model(ids).logits)
    assert json.loads((tmp_path / "privacy.json").read_text())["steps"] == 2

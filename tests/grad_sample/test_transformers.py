"""Unmodified transformers models, with every parameter trained, on padded batches, with their own loss."""

import peft
import pytest
import torch

import dpgrad
from dpgrad.cli.finetune.models import checkpoint_activations
from tests.support import models, reference


def labelled(classes=2, dtype=torch.long):
    return models.tokens() | {"labels": (torch.arange(5) % classes).to(dtype)}


def masked():
    batch = models.tokens()
    hidden = (torch.rand(5, 7) < 0.5) | (torch.arange(7) == 0)
    return batch | {"labels": batch["labels"].masked_fill(~hidden, -100)}


def tagged():
    batch = models.tokens()
    return batch | {"labels": torch.where(batch["labels"] < 0, -100, batch["labels"] % 2)}


def answers():
    batch = models.tokens()
    del batch["labels"]
    return batch | {"start_positions": torch.arange(5) % 2, "end_positions": torch.ones(5, dtype=torch.long)}


def adapted(**options):
    config = peft.LoraConfig(r=2, **{"target_modules": "all-linear", **options})
    return models.shaken(peft.get_peft_model(models.llama(tied=False), config))


CASES = {
    "mistral": lambda: (models.causal("mistral", sliding_window=3), models.tokens(side="left")),
    "qwen3": lambda: (models.causal("qwen3", head_dim=4), models.tokens()),
    "gemma3": lambda: (models.causal("gemma3_text", head_dim=4), models.tokens()),
    "mixtral": lambda: (models.mixtral(), models.tokens()),
    "gpt2": lambda: (models.gpt2(), models.tokens()),
    "bert classifier": lambda: (models.bert("AutoModelForSequenceClassification"), labelled()),
    "bert regression": lambda: (
        models.bert("AutoModelForSequenceClassification", num_labels=1),
        labelled(3, torch.float64),
    ),
    "bert masked": lambda: (models.bert("AutoModelForMaskedLM"), masked()),
    "bert tagger": lambda: (models.bert("AutoModelForTokenClassification"), tagged()),
    "bert answers": lambda: (models.bert("AutoModelForQuestionAnswering"), answers()),
    "t5": lambda: (models.t5(), models.tokens()),
    "t5 square": lambda: (models.t5(), models.tokens(5, 5)),
    "vit": lambda: (models.vision(), models.images()),
    "beit": lambda: (
        models.vision("beit", drop_path_rate=0.0, use_relative_position_bias=True),
        models.images(),
    ),
    "lora": lambda: (adapted(), models.tokens()),
    "lora on embeddings": lambda: (adapted(target_modules=["embed_tokens", "q_proj"]), models.tokens()),
    "dora": lambda: (adapted(use_dora=True, target_modules=["q_proj", "down_proj"]), models.tokens()),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    "options",
    [{}, {"strategy": "two_pass", "loss_reduction": "sum", "max_physical_batch_size": 2}],
    ids=["plain", "two passes over microbatches"],
)
def test_equals_the_loop(name, options):
    model, batch = CASES[name]()
    reference.assert_exact(model, models.own_loss, batch, **options)


@pytest.mark.parametrize("name", ["gpt2", "t5", "vit", "beit", "mixtral", "lora", "dora"])
@pytest.mark.parametrize("reentrant", [True, False])
def test_with_activation_checkpointing(name, reentrant):
    model, batch = CASES[name]()
    checkpoint_activations(model, {"use_reentrant": reentrant})
    reference.assert_exact(model, models.own_loss, batch, strategy="two_pass" if reentrant else "one_pass")


@pytest.mark.parametrize("name", ["mistral", "qwen3", "gemma3", "mixtral", "gpt2", "bert masked", "lora"])
def test_every_layer_takes_a_hand_written_rule(name):
    model, batch = CASES[name]()
    result = dpgrad.check(
        model, models.own_loss, models.tokens() if name == "mistral" else batch, verbose=False
    )
    assert result.ok
    assert not [layer for layer in result.layers if "fallback" in layer[2]]


def test_an_auxiliary_loss_over_the_batch_is_refused():
    with pytest.raises(dpgrad.PrivacyError, match="auxiliary loss"):
        reference.private_sum(
            models.mixtral(output_router_logits=True), models.own_loss, models.tokens(), 1.0
        )


def test_a_record_without_labels_contributes_nothing():
    model, batch = models.llama(), models.tokens()
    gradients = {
        name: rows[1:] for name, rows in reference.record_gradients(model, models.own_loss, batch).items()
    }
    batch["labels"][0] = -100
    found = reference.private_sum(model, models.own_loss, batch, 1.0)
    reference.assert_close(found, reference.clipped_sum(gradients, 1.0))


def test_a_scaled_tied_embedding_never_becomes_dense():
    model = dpgrad.GradSampleModule(models.causal("gemma3_text", head_dim=4), grad_sample_mode="ghost")
    models.own_loss(model, models.tokens()).backward()
    assert {type(form) for form in model._tracker.latest.held[0]} == {dpgrad.RowsForm, dpgrad.OuterForm}


def test_experts_with_their_default_kernel_in_float32():
    gradients = reference.record_gradients(models.mixtral(), models.own_loss, models.tokens())
    model = models.causal("mixtral", num_local_experts=4).float()
    found = reference.private_sum(model, models.own_loss, models.tokens(), 1.0)
    reference.assert_close(found, reference.clipped_sum(gradients, 1.0), 1e-3)


@pytest.mark.parametrize("kind", ["t5", "bert"])
def test_dropout_is_not_taken_for_mixing(kind):
    model = models.t5() if kind == "t5" else models.bert("AutoModelForMaskedLM")
    for module in model.modules():
        for name in ("p", "dropout"):
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.3)
    assert dpgrad.check(model, models.own_loss, models.tokens(), verbose=False).ok

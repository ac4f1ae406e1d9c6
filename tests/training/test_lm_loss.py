"""`lm_loss` is the model's own loss, and the head makes no logits for it."""

import copy
from unittest import mock

import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

import dpgrad
from dpgrad import trees
from dpgrad.forms import RowsForm, Term, Weights, add_together, grouped, head, measure, sketch_of
from dpgrad.training.lm_loss import scored
from tests.support import models, reference, units

WORDS = 200
# transformers' own loss, which the reference takes, is in float32.
FLOAT32 = 1e-5


# The vocabulary takes four chunks, none of which is kept.
SMALL_CHUNKS = {"_CHUNK": 64, "_CHUNK_ON_CPU": 64, "_KEPT": 0}


@pytest.fixture(autouse=True)
def small_chunks():
    with mock.patch.multiple(head, **SMALL_CHUNKS):
        yield


@mock.patch.multiple(head, **SMALL_CHUNKS)
def in_small_chunks(test, *arguments):
    test(*arguments)


def llama(tied=True, **config):
    return models.one_block(tied, vocab_size=WORDS, **config)


def with_prompts(records=4, length=7, side="right"):
    batch = models.tokens(records, length, side)
    batch["input_ids"] *= 17
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    batch["labels"][1, 3] = -100
    return batch


def either(model, batch):
    """The reference takes the usual way."""
    return (dpgrad.lm_loss if isinstance(model, dpgrad.GradSampleModule) else models.own_loss)(model, batch)


def lora(model, **options):
    return models.shaken(
        peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", **options))
    )


def only_head():
    model = llama(tied=False).requires_grad_(False)
    model.lm_head.requires_grad_()
    return model


COVERED = {
    "tied": llama,
    "untied": lambda: llama(tied=False),
    "frozen": lambda: lora(llama()),
    "only the head": only_head,
    "gpt2": lambda: models.built(
        "AutoModelForCausalLM", "gpt2", n_embd=16, n_layer=1, n_head=2, vocab_size=WORDS
    ).eval(),
    "prompt tuning": lambda: peft.get_peft_model(
        llama(), peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")
    ),
}


@pytest.mark.parametrize("name", COVERED)
def test_a_step_equals_the_loop(name):
    model = COVERED[name]()
    reference.assert_exact(model, either, with_prompts(), FLOAT32)
    with torch.no_grad():
        assert scored(model, with_prompts()).logits.shape[-1] == 2


@pytest.mark.parametrize(
    ("length", "kept", "options"),
    [
        (40, 0, {}),  # Each chunk is dense.
        (40, 1 << 20, {}),
        (7, 1 << 20, {}),
        (7, 0, {"strategy": "two_pass"}),
        (7, 0, {"max_physical_batch_size": 1}),
        (7, 0, {"max_physical_batch_size": 3, "pad_batches": True}),
    ],
)
@pytest.mark.parametrize("tied", [True, False])
def test_each_way_to_its_form(tied, length, kept, options):
    with mock.patch.object(head, "_KEPT", kept):
        reference.assert_exact(llama(tied), either, with_prompts(4, length), FLOAT32, **options)


@pytest.mark.parametrize("ids", [[0, 1, 0, 1], [0, 1, 1, 1]], ids=["equal", "unequal"])
def test_users(ids):
    units.assert_exact(llama(), either, with_prompts(), ids, FLOAT32)


def test_updates_runs_whole_padded_microbatches():
    model, batch = llama(), with_prompts()
    gradients = reference.record_gradients(model, models.own_loss, batch)
    bound = reference.norms_of(gradients).median().item()
    records = [row[mask == 1] for row, mask in zip(batch["labels"], batch["attention_mask"], strict=True)]
    ids = [row[mask == 1] for row, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)]

    def collate(items):
        pad = torch.nn.utils.rnn.pad_sequence
        return {
            "input_ids": pad([i for i, _ in items], True),
            "labels": pad([t for _, t in items], True, -100),
        }

    private, optimizer, _ = dpgrad.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.0),
        data_loader=DataLoader(list(zip(ids, records, strict=True)), 4, collate_fn=collate),
        noise_multiplier=0.0,
        max_grad_norm=bound,
    )
    for _ in range(3):
        list(optimizer.updates(dpgrad.lm_loss))  # One record at a time would warn, and so fail.
        found = {name: 4 * gradient for name, gradient in reference.gradients_of(private).items()}
        reference.assert_close(found, reference.clipped_sum(gradients, bound), FLOAT32)


def test_a_summed_loss():
    model, batch = llama(), with_prompts()
    gradients = reference.record_gradients(model, models.own_loss, batch)
    found = reference.private_sum(model, dpgrad.lm_loss, batch, 1.0, loss_reduction="sum")
    reference.assert_close(found, reference.clipped_sum(gradients, 1.0), FLOAT32)


def hooked():
    model = llama()
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.mul_(2))
    return model


def with_other_loss():
    model = llama()
    usual = model.loss_function
    model.loss_function = lambda **given: 3 * usual(**given)
    return model


def decoder(kind, **config):
    return models.causal(kind, vocab_size=WORDS, num_hidden_layers=1, **config)


OTHERS = {
    "a soft cap": lambda: decoder("gemma2", final_logit_softcapping=2.0, head_dim=4),
    "a scale": lambda: decoder("cohere", logit_scale=0.3),
    "a bias": lambda: decoder("phi"),
    "an adapter on the head": lambda: models.shaken(
        peft.get_peft_model(llama(False), peft.LoraConfig(r=2, target_modules=["lm_head"]))
    ),
    "a hook": hooked,
    "another loss": with_other_loss,
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_heads_take_the_usual_way(name):
    model = OTHERS[name]()
    reference.assert_exact(model, either, with_prompts(), FLOAT32)
    assert scored(model, with_prompts()) is None


def test_a_model_that_takes_its_own_cross_entropy_never_gets_the_scores():
    sizes = {
        "d_model": 16,
        "d_kv": 4,
        "d_ff": 16,
        "num_layers": 1,
        "num_heads": 2,
        "decoder_start_token_id": 0,
    }
    model = models.built("AutoModelForSeq2SeqLM", "t5", vocab_size=WORDS, **sizes).eval()
    classes, usual = [], torch._C._nn.cross_entropy_loss
    with mock.patch.object(
        torch._C._nn, "cross_entropy_loss", lambda x, *rest: classes.append(x.shape[1]) or usual(x, *rest)
    ):
        assert dpgrad.lm_loss(model, with_prompts()) == model(**with_prompts()).loss
    assert set(classes) == {WORDS}


def test_a_soft_cap_that_is_switched_on_later():
    model, batch = decoder("gemma2", final_logit_softcapping=None, head_dim=4), with_prompts()
    capped = copy.deepcopy(model)
    made = reference.made_private(model, batch)
    reference.run_epoch(*made, dpgrad.lm_loss)
    assert scored(model, batch) is not None
    model.config.final_logit_softcapping = capped.config.final_logit_softcapping = 2.0
    reference.run_epoch(*made, dpgrad.lm_loss)
    expected = reference.clipped_sum(reference.record_gradients(capped, models.own_loss, batch), 1.0)
    reference.assert_close(
        {name: 4 * g for name, g in reference.gradients_of(made[0]).items()}, expected, FLOAT32
    )


class WithPenalty(torch.nn.Module):
    def __init__(self, when):
        super().__init__()
        self.lm, self.when, self.weight = llama(), when, 0.0

    def forward(self, input_ids, attention_mask, labels):
        output = self.lm(input_ids, attention_mask=attention_mask, labels=labels)
        if self.when(self, output.logits):
            output["loss"] = output.loss + output.logits[:, 0].logsumexp(1).square().mean()
        return output


@pytest.mark.parametrize(
    "when",
    [lambda s, _: s.training, lambda _, logits: logits.requires_grad, lambda s, _: s.weight],
    ids=["training", "gradient", "later"],
)
def test_a_model_that_reads_its_logits_only_in_some_calls(when):
    model, batch = WithPenalty(when), with_prompts()
    with torch.no_grad():
        assert scored(model.eval(), batch) is not None
    made = reference.made_private(model.train(), batch)
    reference.run_epoch(*made, dpgrad.lm_loss)
    model.weight = 1.0
    reference.run_epoch(*made, dpgrad.lm_loss)
    found = {name: 4 * gradient for name, gradient in reference.gradients_of(made[0]).items()}
    gradients = reference.record_gradients(made[0].to_standard_module(), models.own_loss, batch)
    reference.assert_close(found, reference.clipped_sum(gradients, 1.0), FLOAT32)


def test_a_model_that_changes_its_labels_for_some_batches():
    model, batch = llama(), with_prompts()
    model.forward = lambda labels, usual=model.forward, **given: usual(labels=labels.clamp(max=100), **given)
    assert scored(model, batch | {"labels": batch["labels"].clamp(max=100)}) is not None
    assert dpgrad.lm_loss(model, batch) == model(**batch).loss


def test_a_hook_on_the_model_gets_the_logits():
    model, seen = llama(), []
    dpgrad.lm_loss(model, with_prompts())
    model.register_forward_hook(lambda _, __, output: seen.append(output.logits))
    dpgrad.lm_loss(model, with_prompts())
    assert [logits.shape[-1] for logits in seen] == [WORDS]


def test_taking_the_usual_way_draws_no_other_dropout():
    model = decoder("gemma2", final_logit_softcapping=2.0, head_dim=4, attention_dropout=0.5)
    _, optimizer, _ = reference.made_private(model, with_prompts())
    assert len(list(optimizer.updates(dpgrad.lm_loss))) == 1  # It would seem to keep state.


def test_a_model_that_does_not_name_its_head():
    model = llama()
    model.get_output_embeddings = mock.Mock(side_effect=NotImplementedError)
    assert dpgrad.lm_loss(model, with_prompts()) == model(**with_prompts()).loss


def test_it_trains_a_plain_model_too_and_leaves_it_as_it_was():
    model, batch, found = llama(), with_prompts(), []
    names = [set(vars(module)) for module in model.modules()]
    for loss_fn in (dpgrad.lm_loss, models.own_loss):
        model.zero_grad()
        loss_fn(model, batch).backward()
        found.append(reference.gradients_of(model))
    reference.assert_close(*found, FLOAT32)
    assert names == [set(vars(module)) for module in model.modules()]
    assert model(**batch).logits.shape[-1] == WORDS


def test_a_weight_that_changes_before_the_step_does_not_change_the_sum():
    model, batch = llama(tied=False), with_prompts()
    expected = reference.clipped_sum(reference.record_gradients(model, models.own_loss, batch), 0.1)
    private, optimizer, loader = reference.made_private(model, batch, 0.1)
    for rows in loader:
        dpgrad.lm_loss(private, rows).backward()
        model.lm_head.weight.data *= 9
        optimizer.step()
    reference.assert_close(
        {name: 4 * g for name, g in reference.gradients_of(private).items()}, expected, FLOAT32
    )


def test_no_tensor_has_a_value_for_each_position_and_word():
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            sizes.extend(tensor.numel() for tensor in trees.tensors(result))
            return result

    model = models.one_block(vocab_size=4096, hidden_size=8)
    made = reference.made_private(model, with_prompts(4, 40))
    with (
        Sizes(),
        mock.patch.object(
            torch, "mm", lambda *pair, mm=torch.mm: sizes.append(len(pair[0]) * pair[1].shape[1]) or mm(*pair)
        ),
    ):
        reference.run_epoch(*made, dpgrad.lm_loss)
    assert max(sizes) <= model.lm_head.weight.numel()


def test_a_batch_without_labels_is_an_error():
    with pytest.raises(ValueError, match="with labels"):
        dpgrad.lm_loss(llama(), {"input_ids": torch.ones(1, 3).long()})


@settings(max_examples=15)
@given(st.integers(1, 3), st.sampled_from([1, 5, 30]), st.sampled_from([3, 64, 130]), st.integers(0, 99))
def test_the_form_is_autograds_gradient(records, count, words, seed):
    torch.manual_seed(seed)
    hidden, weight = torch.randn(2 * records, count, 6).double(), 3 * torch.randn(words, 6).double()
    targets = torch.randint(words, hidden.shape[:2]).masked_fill(torch.rand(hidden.shape[:2]) < 0.3, -100)
    scales, copies = torch.randn(targets.shape).double(), weight.repeat(len(hidden), 1, 1).requires_grad_()
    logits = hidden.requires_grad_() @ copies.mT
    losses = torch.nn.functional.cross_entropy(logits.mT, targets, reduction="none")
    expected, at_hidden = torch.autograd.grad((losses * scales).sum(), (copies, hidden))
    hidden, chances = hidden.detach(), logits.detach().softmax(2)
    scores, slopes = head.scores_of(
        hidden.flatten(0, 1), weight, targets.flatten(), metrics=True, slopes=True
    )
    others = (
        logits.logsumexp(2),
        torch.special.entr(chances).sum(2),
        logits.mean(2),
        logits.argmax(2) == targets,
    )
    wanted = torch.stack([losses, *others, chances.square().sum(2).log()], 2) * (targets != -100)[..., None]
    torch.testing.assert_close(scores, wanted.detach().flatten(0, 1))
    torch.testing.assert_close(slopes * scales.view(-1, 1), at_hidden.flatten(0, 1))

    def form():
        return head.head_form(hidden, weight, targets, scores[:, head.LOG_SUM].view_as(scales), scales)

    rows = RowsForm(torch.randint(words, targets.shape), torch.randn_like(hidden), words)
    total, weights = torch.ones_like(weight), torch.rand(len(hidden)).double()
    add_together([Term(form(), total, Weights(weights), False)])
    torch.testing.assert_close(total, 1 + torch.tensordot(weights, expected, 1))
    torch.testing.assert_close(measure([rows, form()])[0], (expected + rows.dense()).square().sum((1, 2)))
    torch.testing.assert_close(grouped(form(), 2).dense(), expected.unflatten(0, (-1, 2)).sum(1))
    torch.testing.assert_close(sketch_of(form()), sketch_of(dpgrad.DenseForm(expected)))

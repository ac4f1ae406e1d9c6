"""A model that is not entered through its `forward`, and inputs whose records lie in other places."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

import dpgrad
from dpgrad import PrivacyError
from tests.support import loops, reference
from tests.support.loops import ALONE, PLAIN, UPDATES, Program, assert_as_alone, in_both_loops
from tests.support.runs import flat
from tests.support.tiny import Net

WORDS, WIDTH, LENGTH = 11, 7, 8


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.positions = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.block = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.LayerNorm(WIDTH))
        self.head, self.rnn = nn.Linear(WIDTH, WORDS), nn.GRU(WIDTH, WIDTH)
        self.deep_head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS))
        self.attention = nn.MultiheadAttention(WIDTH, 1, batch_first=True)
        self.token, self.scale = nn.Parameter(torch.randn(1, 1, WIDTH)), nn.Parameter(torch.tensor(0.3))
        self.double()

    def body(self, ids):
        return self.block(self.embedding(ids))

    def forward(self, ids):
        return self.body(ids)

    def compute_loss(self, ids, tags):
        return tagged(self.head(self.body(ids)), tags)


def tagged(logits, tags, **options):
    return F.cross_entropy(logits.flatten(0, -2), tags.flatten(), **options)


def sentences(lengths=(LENGTH,) * 6):
    generator = torch.Generator().manual_seed(0)
    drawn = (torch.randint(1, WORDS, (2, length), generator=generator) for length in lengths)
    return [{"ids": ids, "tags": tags} for ids, tags in drawn]


def padded(records):
    fillers = {"ids": 0, "tags": -100}
    return {key: pad_sequence([one[key] for one in records], True, value) for key, value in fillers.items()}


def in_chunks(head, hidden, tags, count, dim):
    pairs = zip(hidden.chunk(count, dim), tags.chunk(count, dim), strict=True)
    return sum(tagged(head(part), own, reduction="sum") for part, own in pairs) / tags.numel()


def by_positions(head, hidden, tags):
    """Each record's mean over its own tags."""
    pairs = zip(hidden.split(3, 1), tags.split(3, 1), strict=True)
    totals = sum(F.cross_entropy(head(h).mT, own, reduction="none").sum(1) for h, own in pairs)
    return (totals / (tags >= 0).sum(1)).mean()


def with_a_token(m, b):
    hidden = torch.cat([m.token.expand(len(b["ids"]), 1, -1), m.embedding(b["ids"])], 1)
    return tagged(m.head(m.block(hidden).mean(1)), b["tags"][:, 0])


def added_in_place(m, b):
    hidden = m.embedding(b["ids"])
    hidden += m.positions.weight
    return tagged(m.head(hidden), b["tags"])


def mean_of_frozen_features(m, b):
    with torch.no_grad():
        hidden = m.body(b["ids"])
    mask = (b["ids"] > 0)[..., None].expand(hidden.size()).double()
    return tagged(m.head((hidden * mask).sum(1) / mask.sum(1).clamp(min=1e-9)), b["tags"][:, 0])


def pooled(pool):
    return lambda m, b: tagged(m.head(pool(m.body(b["ids"]), (b["ids"] > 0)[..., None])), b["tags"][:, 0])


def attended(m, b, hidden, fill):
    scores = (hidden @ hidden.mT).masked_fill((b["ids"] == 0)[:, None], fill)
    return by_positions(m.head, scores.softmax(-1) @ hidden, b["tags"])


def from_a_learned_state(m, b):
    state = m.token.expand(1, len(b["ids"]), -1).contiguous()
    return tagged(m.head(m.rnn(m.embedding(b["ids"].T), state)[0]), b["tags"].T)


def with_a_hook_on_a_view(m, b):
    weight = m.head.weight.T
    weight.register_hook(lambda gradient: gradient * torch.arange(WORDS))
    return tagged(m.body(b["ids"]) @ weight, b["tags"])


def picked(m, b):
    mask = b["tags"] >= 0
    return F.cross_entropy(m.head(m.body(b["ids"])[mask]), b["tags"][mask])


def checkpointed_chunks(m, b):
    def one(hidden, tags):
        return tagged(m.deep_head(hidden), tags, reduction="sum")

    pairs = zip(m.body(b["ids"]).chunk(2, 1), b["tags"].chunk(2, 1), strict=True)
    return sum(checkpoint(one, *pair, use_reentrant=False) for pair in pairs) / b["tags"].numel()


def weighted_by_a_parameter(m, b):
    losses = F.cross_entropy(m.head(m.body(b["ids"])).mT, b["tags"], reduction="none").mean(1)
    return (losses * torch.exp(-m.scale) + m.scale).mean()


PROGRAMS = {
    "a method": lambda m, b: m.compute_loss(b["ids"], b["tags"]),
    "forward, then a part": lambda m, b: tagged(m.head(m(b["ids"])), b["tags"]),
    "forward by name": lambda m, b: tagged(m.head.forward(m.block.forward(m.embedding(b["ids"]))), b["tags"]),
    "a part twice": lambda m, b: tagged(m.head(m.block(m.body(b["ids"]))), b["tags"]),
    "time first": lambda m, b: tagged(m.head(m.rnn(m.embedding(b["ids"].T))[0]), b["tags"].T),
    "chunks of positions": lambda m, b: in_chunks(m.head, m.body(b["ids"]), b["tags"], 3, 1),
    "chunks of records": lambda m, b: in_chunks(m.deep_head, m.body(b["ids"]), b["tags"], 4, 0),
    "chunks of tokens": lambda m, b: in_chunks(
        m.head, m.body(b["ids"]).flatten(0, 1), b["tags"].flatten(), 5, 0
    ),
    "a tied head in chunks": lambda m, b: in_chunks(
        lambda h: h @ m.embedding.weight.T, m.body(b["ids"]), b["tags"], 2, 1
    ),
    "chunks of the vocabulary": lambda m, b: tagged(
        torch.cat([F.linear(m.body(b["ids"]), part) for part in m.head.weight.chunk(2)], -1), b["tags"]
    ),
    "checkpointed chunks": checkpointed_chunks,
    "a block with and without a checkpoint": lambda m, b: tagged(
        m.head(m.block(checkpoint(m.block, m.embedding(b["ids"]), use_reentrant=False))), b["tags"]
    ),
    "a distribution": lambda m, b: (
        -torch.distributions.Normal(m.body(b["ids"]), m.scale.exp()).log_prob(b["tags"][..., None]).mean()
    ),
    "a table of positions": lambda m, b: tagged(
        m.head(m.embedding(b["ids"]) + m.positions(torch.arange(b["ids"].shape[1]))), b["tags"]
    ),
    "a bare scale": lambda m, b: tagged(m.head(m.body(b["ids"])) * m.scale.exp(), b["tags"]),
    "a bare table": lambda m, b: tagged(m.head(m.embedding.weight[b["ids"]]), b["tags"]),
    "self-attention": lambda m, b: tagged(m.head(m.attention(*[m.body(b["ids"])] * 3)[0]), b["tags"]),
    "a learned first state": from_a_learned_state,
    "a hook on a view": with_a_hook_on_a_view,
    "a class token": with_a_token,
    "added in place": added_in_place,
    "weighted by a parameter": weighted_by_a_parameter,
}
ON_PADDED = {
    "a method": PROGRAMS["a method"],
    "chunks of positions": lambda m, b: by_positions(m.deep_head, m.body(b["ids"]), b["tags"]),
    "a masked mean": pooled(lambda h, mask: (h * mask).sum(1) / mask.sum(1)),
    "a masked maximum": pooled(lambda h, mask: h.masked_fill(~mask, -1e9).amax(1)),
    "masked weights": pooled(lambda h, mask: (h[..., :1].masked_fill(~mask, -1e9).softmax(1) * h).sum(1)),
    "masked attention": lambda m, b: attended(m, b, m.body(b["ids"]), -torch.inf),
    "a masked mean of frozen features": mean_of_frozen_features,
    "picked tokens": picked,
}


@in_both_loops
@pytest.mark.parametrize("name", PROGRAMS)
def test_parts_train_in_whole_microbatches(loop, name):
    assert not assert_as_alone(loop, PROGRAMS[name], sentences(), Tagger())


@in_both_loops
@pytest.mark.parametrize("name", ON_PADDED)
def test_parts_train_on_padded_records(loop, name):
    records = sentences([8, 3, 5, 8, 2, 6])
    assert not assert_as_alone(loop, ON_PADDED[name], records, Tagger(), collate=padded, epochs=3)


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in PROGRAMS
        if "chunks of" in name or "state" in name or "token" in name or "posit" in name
    ],
)
def test_parts_train_on_sampled_batches_beside_a_log(name):
    """Batches of one record and empty ones take other ways through the parts."""
    records = [{**one, "number": number} for number, one in enumerate(sentences([LENGTH] * 24))]
    program, numbers = Program(PLAIN, records, Tagger(), batch_size=2), []

    def logged(m, b):
        loss = PROGRAMS[name](m, b)
        assert loss.item() > 0
        numbers.append(b["number"].tolist())
        return loss

    program.train(logged, epochs=2)
    assert len(program.sums) == 24 and {1, 2, 3} <= set(map(len, numbers))
    for own, found in zip(numbers, program.sums, strict=True):
        if found.any() or own != [0]:  # The first record stands in for an empty batch.
            expected = loops.as_alone(Tagger(), PROGRAMS[name], [records[number] for number in own])
            reference.assert_close({"": found}, {"": expected})


@in_both_loops
@pytest.mark.parametrize("name", ["a method", "chunks of tokens", "a bare scale"])
def test_parts_train_by_user(loop, name):
    records, model, users = sentences(), Tagger(), [0, 1, 0, 2, 2, 0]
    each = reference.record_gradients(model, PROGRAMS[name], torch.utils.data.default_collate(records))
    of_users = {
        key: torch.stack([values[torch.tensor(users) == user].mean(0) for user in range(3)])
        for key, values in each.items()
    }
    program = Program(loop, records, model, batch_size=3, user_ids=users, max_records_per_user=3)
    expected = flat(reference.clipped_sum(of_users, loops.BOUND).values())
    reference.assert_close({"": program.train(PROGRAMS[name]).sums[0]}, {"": expected})


@pytest.mark.parametrize(
    "options",
    [{"strategy": "two_pass"}, {"grad_sample_mode": "hooks"}, {"max_physical_batch_size": 4}],
    ids=str,
)
@pytest.mark.parametrize("name", ["a method", "a tied head in chunks"])
def test_speed_settings_change_nothing(name, options):
    assert_as_alone(PLAIN, PROGRAMS[name], sentences(), Tagger(), **options)


@in_both_loops
@pytest.mark.parametrize("kind", [nn.ModuleList, nn.Sequential, nn.ModuleDict])
def test_a_container_is_called_in_turn(loop, kind):
    body, head = loops.classifier()[:2], loops.classifier()[2]
    given = {nn.ModuleList: [[body, head]], nn.Sequential: [body, head]}.get(kind, [{"a": body, "b": head}])

    def loss_fn(model, batch):
        first, last = (model[key] for key in model) if kind is nn.ModuleDict else model
        return F.cross_entropy(last(first(batch["x"])), batch["y"])

    assert not assert_as_alone(loop, loss_fn, model=kind(*given))


@in_both_loops
def test_a_language_model_takes_its_tied_head_in_chunks(loop):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": WORDS}
    config = transformers.LlamaConfig(num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    model = transformers.LlamaForCausalLM(config).double()

    def loss_fn(m, b):
        hidden = m.model(input_ids=b["ids"], attention_mask=b["ids"] > 0, use_cache=False).last_hidden_state
        return by_positions(m.lm_head, hidden, b["tags"])

    assert not assert_as_alone(loop, loss_fn, sentences([8, 3, 5, 7]), model, collate=padded)


@pytest.mark.parametrize("count", [1, 5, 6])
@pytest.mark.parametrize("name", ["a method", "chunks of records", "chunks of tokens"])
def test_the_loss_is_known_however_the_chunks_fall(name, count):
    records = sentences([LENGTH] * count)
    (update,) = Program(UPDATES, records, Tagger()).optimizer.updates(PROGRAMS[name])
    assert update.loss == pytest.approx(PROGRAMS[name](Tagger(), padded(records)).item())


def test_a_frozen_part_runs_unwatched():
    model, modes = Tagger().requires_grad_(False), []
    model.head.requires_grad_()
    model.block[1].register_forward_hook(lambda *_: modes.append(torch._C._len_torch_dispatch_stack()))
    assert not assert_as_alone(PLAIN, PROGRAMS["a method"], sentences(), model) and not any(modes)


def test_the_call_that_sets_a_part_up_changes_no_input():
    class Shifting(nn.Linear):
        def forward(self, x):
            return super().forward(x.add_(1))

    def loss_fn(model, batch):
        return F.cross_entropy(model[0](x=batch["x"].clone()), batch["y"])

    assert_as_alone(PLAIN, loss_fn, model=nn.ModuleList([Shifting(5, 3)]).double(), epochs=1)


@in_both_loops
@pytest.mark.parametrize("name", ["a class token", "chunks of tokens"])
def test_a_record_with_nan_changes_no_other(loop, name):
    records, model = sentences(), Tagger()
    for one in records:
        one["ids"].clamp_(max=WORDS - 2)
    records[2]["ids"][0], model.embedding.weight.data[-1] = WORDS - 1, torch.nan
    expected = loops.as_alone(model, PROGRAMS[name], records[:2] + records[3:])
    reference.assert_close({"": Program(loop, records, model).train(PROGRAMS[name]).sums[0]}, {"": expected})


class Centred(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(0))


def centred_between(m, b):
    hidden = m.body(b["ids"])
    return tagged(m.head(hidden - hidden.mean(0)), b["tags"])


def centred_before_a_bare_weight(m, b):
    hidden = m.body(b["ids"])
    return tagged((hidden - hidden.mean(0)) @ m.head.weight.T, b["tags"])


def tokens_shared_by_all(m, b):
    hidden = torch.zeros(len(b["ids"]), LENGTH + 1, WIDTH).double()
    hidden[:, 1:] = m.embedding(b["ids"])
    hidden = hidden + m.token
    return tagged((hidden[:, 1:] * hidden[:, 0].mean(0)) @ m.head.weight.T, b["tags"])


COUPLING = {
    "between the parts": (centred_between, "depends on other records"),
    "before a bare weight": (centred_before_a_bare_weight, "couples the records"),
    "through a token of another row": (tokens_shared_by_all, "couples the records"),
    "in a part": (lambda m, b: tagged(m.centred(m.body(b["ids"])), b["tags"]), "mixes records"),
    "in a part, on a chunk": (
        lambda m, b: in_chunks(m.centred, m.body(b["ids"]), b["tags"], 2, 0),
        "couples the records",
    ),
    "a factor of the mean": (lambda m, b: m.compute_loss(**b) * m.scale, "belongs to no record"),
    "a penalty": (lambda m, b: m.compute_loss(**b) + m.head.weight.square().sum(), "belongs to no record"),
}


@in_both_loops
@pytest.mark.parametrize("name", COUPLING)
def test_coupling_is_refused_with_its_cause(loop, name):
    model, (loss_fn, cause) = Tagger(), COUPLING[name]
    model.centred = Centred(WIDTH, WORDS).double()
    program = Program(loop, sentences(), model)
    with pytest.raises(PrivacyError, match=cause):
        program.train(loss_fn)
    assert not program.sums


COUNTING_PADDING = {
    "in a sum": lambda m, b: tagged(m.head(m.body(b["ids"]).sum(1)), b["tags"][:, 0]),
    "in a maximum": lambda m, b: tagged(m.body(b["ids"]).amax(1) @ m.head.weight.T, b["tags"][:, 0]),
    "in the number of chunks": lambda m, b: (
        by_positions(m.head, m.body(b["ids"]), b["tags"]) / len(b["tags"].split(2, 1))
    ),
    "as zeros in a maximum": pooled(lambda h, mask: (h * mask).amax(1)),
    "in a sum of scores": pooled(
        lambda h, mask: h[:, 0] / (h[..., 0] * mask[..., 0]).exp().sum(1, keepdim=True)
    ),
    "as zeros in a deviation": pooled(lambda h, mask: (h * mask).std(1)),
    "as zeros in a softmax": pooled(lambda h, mask: ((h[..., :1] * mask).softmax(1) * h * mask).sum(1)),
    "as zeros in attention": lambda m, b: attended(m, b, m.body(b["ids"]) * (b["ids"] > 0)[..., None], 0),
    "in chunks": lambda m, b: sum(m.head(h).sum((1, 2)) for h in m.body(b["ids"]).split(5, 1)).mean(),
}


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("name", COUNTING_PADDING)
def test_padding_that_counts_between_the_parts_is_refused(name, frozen):
    model = Tagger()
    for part in (model.embedding, model.block):
        part.requires_grad_(not frozen)
    lengths = [8, 6, 7, 8] if name == "in chunks" else [8, 3, 5, 8]  # No chunk is only padding.
    with pytest.raises(PrivacyError, match="padded|padding"):
        Program(PLAIN, sentences(lengths), model, collate=padded).train(COUNTING_PADDING[name])


def on_the_left(records):
    return {key: value.flip(1) for key, value in padded(records).items()}


def placed(m, b):
    hidden = m.embedding(b["ids"]) + m.positions(torch.arange(b["ids"].shape[1]))
    return tagged(m.head(hidden), b["tags"])


@pytest.mark.parametrize(
    ("loss_fn", "collate"),
    [
        (placed, on_the_left),
        (lambda m, b: tagged((m(b["ids"]) * (b["ids"] > 0)[..., None]).std(1), b["tags"][:, 0] % 7), padded),
    ],
    ids=["positions on the left", "a deviation in the loss"],
)
def test_padding_that_counts_without_a_gradient_runs_one_record_at_a_time(loss_fn, collate):
    records = sentences([8, 3, 5, 8])
    with pytest.raises(PrivacyError, match="how far it was padded"):
        Program(PLAIN, records, Tagger(), collate=collate).train(loss_fn)
    assert ALONE in assert_as_alone(UPDATES, loss_fn, records, Tagger(), collate=collate)[0]


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient - gradient.mean(0) * (len(gradient) > 1)


UNPROVEN = {
    "left torch": lambda m, b: m.compute_loss(torch.from_numpy(b["ids"].numpy().copy()), b["tags"]),
    "backward of its own": lambda m, b: tagged(m.head(Reversed.apply(m.body(b["ids"]))), b["tags"]),
    "could not be split by record": lambda m, b: F.mse_loss(
        m.body(b["ids"]), m.token.expand(*b["ids"].shape, -1)
    ),
}


@pytest.mark.parametrize("cause", UNPROVEN)
def test_what_is_not_shown_runs_one_record_at_a_time(cause):
    with pytest.raises(PrivacyError, match=cause):
        Program(PLAIN, sentences(), Tagger()).train(UNPROVEN[cause])
    (warning,) = assert_as_alone(UPDATES, UNPROVEN[cause], sentences(), Tagger())
    assert ALONE in warning and cause in warning


def test_a_gradient_that_was_not_split_is_refused_though_the_loss_is_trusted():
    with pytest.raises(PrivacyError, match="could not be split"):
        Program(PLAIN, sentences(), Tagger(), trust_loss=True).train(UNPROVEN["could not be split by record"])


def test_a_part_on_a_batch_of_another_loader_is_refused():
    program = Program(PLAIN, sentences(), Tagger())
    program.model.compute_loss(**padded(sentences())).backward()
    with pytest.raises(PrivacyError, match="only on a batch of the loader"):
        program.optimizer.step()


def test_check_takes_a_loss_that_calls_parts():
    result = dpgrad.check(Tagger(), PROGRAMS["a method"], padded(sentences()), verbose=False)
    assert result.ok and ("head", "Linear", "linear") in result.layers
    assert not dpgrad.check(Tagger(), centred_between, padded(sentences()), verbose=False)


# Checkpoints and changes around the model


@in_both_loops
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_whole_model_is_refused(loop, reentrant):
    def loss_fn(model, batch):
        logits = checkpoint(model, batch["x"].requires_grad_(), use_reentrant=reentrant)
        return F.cross_entropy(logits, batch["y"])

    with pytest.raises(PrivacyError, match="whole model is called inside torch.utils.checkpoint"):
        Program(loop).train(loss_fn)


def test_dropout_in_a_checkpoint_outside_the_model_keeps_its_mask():
    masks = []

    def dropped(x):
        masks.append(F.dropout(torch.ones_like(x)))
        return (x * masks[-1]).sin()

    def loss_fn(model, batch):
        return F.cross_entropy(checkpoint(dropped, model(batch["x"]), use_reentrant=False), batch["y"])

    Program(UPDATES).train(loss_fn)
    first, again = [mask for mask in masks if len(mask) == 32]
    assert torch.equal(first, again)
    with pytest.raises(PrivacyError, match="draws inside a checkpoint"):
        Program(PLAIN).train(loss_fn)


@in_both_loops
@pytest.mark.parametrize("tied", [False, True])
def test_embeddings_that_are_resized_later_are_refused(loop, tied):
    sizes = {
        "n_embd": 8,
        "n_head": 2,
        "n_layer": 1,
        "vocab_size": WORDS,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(tie_word_embeddings=tied, **sizes))
    program = Program(loop, sentences(), model)
    program.model.resize_token_embeddings(WORDS + 2, mean_resizing=False)
    with pytest.raises(PrivacyError, match="resize embeddings .* first"):
        program.train(lambda m, b: m(b["ids"], labels=b["tags"]).loss)


# Inputs of other shapes


class WithState(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm, self.out = nn.LSTM(1, 4, 2, batch_first=True).double(), nn.Linear(4, 3).double()

    def forward(self, state, x):
        return self.out(self.lstm(x[..., None], state)[0][:, -1])


def zeros(batch):
    return batch["x"].new_zeros(2, len(batch["x"]), 4)


def own_state(batch):
    return batch["x"][:, :4].tanh().expand(2, -1, -1).contiguous()


@in_both_loops
@pytest.mark.parametrize("limit", [1, 2, 12])
@pytest.mark.parametrize("first", ["x", "state"])
@pytest.mark.parametrize("state", [zeros, own_state])
def test_a_state_has_its_records_along_another_dimension(loop, limit, first, state):
    def loss_fn(model, batch):
        given = {"x": batch["x"], "state": (state(batch), state(batch))}
        return F.cross_entropy(model(**{first: given.pop(first), **given}), batch["y"])

    assert not assert_as_alone(loop, loss_fn, loops.table(5), WithState(), max_physical_batch_size=limit)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * weight, (gradient * x).sum(0)


class Shuffled(nn.Module):
    """With `looped`, its own scale makes it run once for each record."""

    def __init__(self, draw, looped):
        super().__init__()
        self.layers, self.draw, self._orders = loops.classifier(), draw, []
        self.scale = nn.Parameter(torch.ones(5).double()) if looped else None

    def forward(self, x):
        self._orders.append(order := self.draw(x.shape[1]))
        return self.layers(x[:, order] if self.scale is None else Doubled.apply(x[:, order], self.scale))


@in_both_loops
@pytest.mark.parametrize("looped", [False, True])
@pytest.mark.parametrize("draw", [torch.randperm, lambda n: torch.rand(n).argsort()], ids=["perm", "sort"])
def test_columns_are_shuffled_in_one_order_for_all(loop, draw, looped):
    model, orders = Shuffled(draw, looped), []

    def loss_fn(m, batch):
        loss = loops.cross_entropy(m, batch)
        orders.append((batch["y"], model._orders[-1]))
        return loss

    found = Program(loop, loops.table(12), model).train(loss_fn).sums[0]
    twin = Shuffled(lambda _: next(order for labels, order in orders if len(labels) == 12), looped)
    reference.assert_close({"": found}, {"": loops.as_alone(twin, loops.cross_entropy, loops.table(12))})


@pytest.mark.parametrize("order", [lambda r: r.argsort(), lambda r: r.sort()[1], lambda r: r.topk(len(r))[1]])
def test_rows_that_are_mixed_in_a_drawn_order_are_refused(order):
    model = Net(lambda s, x: (z := s.body(x)) + z[order(torch.rand(len(z)))], body=loops.classifier())
    with pytest.raises(PrivacyError, match="mixes records"):
        Program(PLAIN, model=model).train()

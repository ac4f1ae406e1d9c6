"""Modules that no rule covers, and uses that no rule sees."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune, rnn
from torch.utils.checkpoint import checkpoint

import dpgrad
from tests.support import reference
from tests.support.tiny import Net, sequences, squares


def lengths_batch():
    return sequences() | {"lengths": torch.tensor([4, 6, 2, 6, 3])}


def packed_before(self, x, lengths):
    packed = rnn.pack_padded_sequence(self.first(x), lengths, batch_first=True, enforce_sorted=False)
    output, (hidden, _) = self.lstm(packed)
    return self.last(rnn.pad_packed_sequence(output, batch_first=True)[0]).sum(1) + hidden.sum(0)[:, :2]


def sorted_by_length(self, x, lengths):
    order = lengths.argsort(descending=True)
    return self.last(self.first(x[order]).tanh())[order.argsort()]


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(4, 3), nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        tokens = x.reshape(-1, 4)
        weights, chosen = self.router(tokens).softmax(-1).max(-1)
        out = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            if (mask := chosen == number).any():
                out[mask] = expert(tokens[mask]) * weights[mask, None]
        return out.view_as(x)


class Doubled(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


class Several(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(4))
        self.register_buffer("shift", torch.randn(4))

    def forward(self, x, *, power, kind="sine"):
        scaled = x * self.scale**power + self.shift
        return {"main": scaled.sin() if kind == "sine" else scaled, "rest": (scaled.sum(-1), None, 3)}


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight**3

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * weight**3, (3 * gradient * x * weight**2).sum((0, 1))


def several(self, x):
    found = self.layer(self.first(x), power=2)
    return found["main"] + found["rest"][0][..., None]


def vector(*shape):
    return nn.Parameter(torch.randn(shape))


def recurrent(cls, **options):
    layer = cls(4, 3, num_layers=2, **options)
    turned = (lambda x: x) if layer.batch_first else (lambda x: x.transpose(0, 1))
    return Net(lambda s, x: turned(s.layer(turned(s.first(x)))[0]), first=nn.Linear(4, 4), layer=layer)


def attention(batch_first, **options):
    def forward(self, x):
        h = self.first(x) if batch_first else self.first(x).transpose(0, 1)
        memory = h[..., :2] if "kdim" in options else h
        output, weights = self.layer(h, memory, memory, key_padding_mask=x[..., 0] > 1.5)
        return (output if batch_first else output.transpose(0, 1)) + weights[..., :4]

    layer = nn.MultiheadAttention(4, 2, batch_first=batch_first, **options)
    return Net(forward, first=nn.Linear(4, 4), layer=layer)


def pruned():
    layer = prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.3)
    layer.weight = layer.weight.detach()  # So that the reference can copy it.
    return nn.Sequential(layer, nn.Tanh())


def linears(forward):
    return Net(forward, first=nn.Linear(4, 4), last=nn.Linear(4, 2))


def time_first_flat(self, x):
    return self.last(self.first(x).transpose(0, 1).reshape(-1, 4)).view(x.shape[1], -1, 2).transpose(0, 1)


CASES = {
    "flattened tokens": lambda: linears(lambda s, x: s.last(s.first(x).flatten(0, 1)).view(len(x), -1)),
    "flattened, time first": lambda: linears(time_first_flat),
    "transposed inside": lambda: linears(lambda s, x: s.last(s.first(x.transpose(0, 1))).transpose(0, 1)),
    "called twice": lambda: linears(lambda s, x: s.last(s.first(s.first(x).tanh()))),
    "called on two layouts": lambda: linears(
        lambda s, x: s.last(s.first(x) + s.first(torch.eye(6, 4).to(x)))
    ),
    "called by keyword": lambda: linears(lambda s, x: s.last(input=s.first(x))),
    "called past its hooks": lambda: linears(lambda s, x: s.last.forward(s.first(x))),
    "unused layer": lambda: linears(lambda s, x: s.last(x)),
    "in-place ReLU": lambda: linears(lambda s, x: s.last(s.first(x).relu_())),
    "four dimensions": lambda: linears(lambda s, x: s.last(s.first(x.view(-1, 2, 3, 4)))),
    "weight used directly": lambda: linears(lambda s, x: F.linear(s.first(x), s.first.weight, s.first.bias)),
    "weight transposed": lambda: linears(lambda s, x: s.first(x) @ s.first.weight.T @ s.last.weight.t()),
    "class token": lambda: Net(
        lambda s, x: s.last(torch.cat([s.token.expand(len(x), -1, -1), x], 1) + s.places[:, :7]).tanh(),
        token=vector(1, 1, 4),
        places=vector(1, 9, 4),
        last=nn.Linear(4, 2),
    ),
    "added in place": lambda: Net(
        lambda s, x: s.first(x).add_(s.shift).sin(), first=nn.Linear(4, 4), shift=vector(4)
    ),
    "learned queries": lambda: Net(
        lambda s, x: torch.einsum("qd,btd->bqt", s.project(s.queries), x),
        project=nn.Linear(4, 4),
        queries=vector(5, 4),
    ),
    "scalar": lambda: Net(lambda s, x: s.first(x) * s.scale.exp(), first=nn.Linear(4, 4), scale=vector()),
    "positions": lambda: Net(lambda s, x: (x + s.places(torch.arange(6))).sin(), places=nn.Embedding(6, 4)),
    "custom autograd function": lambda: Net(lambda s, x: Cube.apply(x, s.weight), weight=vector(4)),
    "overriding subclass": lambda: nn.Sequential(Doubled(4, 4), nn.PReLU()),
    "keywords and several outputs": lambda: Net(several, first=nn.Linear(4, 4), layer=Several()),
    "weight norm": lambda: nn.Sequential(parametrizations.weight_norm(nn.Linear(4, 4)), nn.Tanh()),
    "orthogonal": lambda: nn.Sequential(parametrizations.orthogonal(nn.Linear(4, 4)), nn.Softplus()),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(4, 4)).eval(),
    "two views at once": lambda: linears(lambda s, x: torch.mul(*s.last(torch.cat([x, x.sin()])).chunk(2))),
    "pruned": pruned,
    "transposed convolution": lambda: nn.ConvTranspose1d(6, 2, 3, stride=2),
    "bilinear": lambda: Net(lambda s, x: s.layer(x, x.sin()), layer=nn.Bilinear(4, 4, 2)),
    "experts": lambda: nn.Sequential(nn.Linear(4, 4), Experts(), nn.Linear(4, 2)),
    "bidirectional LSTM": lambda: recurrent(nn.LSTM, bidirectional=True, batch_first=True),
    "GRU": lambda: recurrent(nn.GRU),
    "RNN": lambda: recurrent(nn.RNN, nonlinearity="relu"),
    "LSTM cell": lambda: Net(lambda s, x: s.cell(x[:, 1], s.cell(x[:, 0]))[0], cell=nn.LSTMCell(4, 3)),
    "attention": lambda: attention(True),
    "attention, time first": lambda: attention(False, kdim=2, vdim=2, add_bias_kv=True),
    "encoder layer": lambda: nn.TransformerEncoderLayer(
        4, 2, 8, dropout=0.0, batch_first=True, norm_first=True
    ),
    "checkpointed function": lambda: Net(
        lambda s, x: checkpoint(lambda h: (h * s.scale).sin(), s.first(x), use_reentrant=False),
        first=nn.Linear(4, 4),
        scale=vector(4),
    ),
    "reentrant checkpoint": lambda: Net(
        lambda s, x: checkpoint(lambda h: s.last(h * s.scale), s.first(x), use_reentrant=True),
        first=nn.Linear(4, 4),
        last=nn.Linear(4, 2),
        scale=vector(4),
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    "options", [{}, {"strategy": "two_pass", "max_physical_batch_size": 2}], ids=["one pass", "two passes"]
)
def test_equals_the_loop(name, options):
    reference.assert_exact(CASES[name]().double(), squares, sequences(), **options)


@pytest.mark.parametrize("name", ["class token", "experts", "attention", "weight used directly"])
def test_one_record_at_a_time(name):
    reference.assert_exact(CASES[name]().double(), squares, sequences(), max_physical_batch_size=1)


@pytest.mark.parametrize(
    "name", ["flattened, time first", "transposed inside", "positions", "attention, time first"]
)
def test_as_many_records_as_positions(name):
    reference.assert_exact(CASES[name]().double(), squares, sequences(6))


def test_packed_sequences():
    lstm = nn.LSTM(4, 2, bidirectional=True, batch_first=True)
    model = Net(packed_before, first=nn.Linear(4, 4), lstm=lstm, last=nn.Linear(4, 2, bias=False))
    reference.assert_exact(model.double(), squares, lengths_batch())


def test_a_model_that_sorts_its_records_even_if_the_first_batch_is_sorted():
    model, batch = linears(sorted_by_length).double(), lengths_batch()
    expected = reference.record_gradients(model, squares, batch)
    private = dpgrad.GradSampleModule(model)
    squares(private, batch | {"lengths": torch.full((5,), 6)}).backward()
    squares(private, batch).backward()
    reference.assert_close({name: p.grad_sample for name, p in model.named_parameters()}, expected)


@pytest.mark.parametrize("records", [5, 6])
def test_batch_first_false(records):
    def loss(model, batch):
        mask = nn.Transformer.generate_square_subsequent_mask(6, dtype=torch.float64)
        return model(batch["x"].transpose(0, 1), mask)[..., 0].square().mean()

    model = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0).double()
    reference.assert_exact(model, loss, sequences(records), batch_first=False)


def test_a_branch_that_the_first_batch_did_not_take():
    model = linears(lambda s, x: s.last(s.first(x) if s.deep else x)).double()
    model.deep = True
    expected = reference.record_gradients(model, squares, sequences())
    private = dpgrad.GradSampleModule(model)
    for model.deep in (False, True, False, True):
        squares(private, sequences()).backward()
    reference.assert_close({name: p.grad_sample for name, p in model.named_parameters()}, expected)


@pytest.mark.parametrize("name", ["class token", "experts", "flattened tokens"])
def test_dropout_keeps_its_masks_and_the_random_state(name):
    plain = nn.Sequential(nn.Dropout(0.3), CASES[name](), nn.Dropout(0.3)).double()
    private, batch = dpgrad.GradSampleModule(copy.deepcopy(plain)), sequences()
    for model in (plain, private):
        torch.manual_seed(1)
        squares(model, batch).backward()
    expected = {
        name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in plain.named_parameters()
    }
    reference.assert_close({name: p.grad_sample.mean(0) for name, p in private.named_parameters()}, expected)


def test_noise_of_an_unusual_kind_is_no_mixing():
    model = linears(lambda s, x: s.last(s.first(x) * torch.randint(1, 9, x.shape))).double()
    squares(dpgrad.GradSampleModule(model), sequences()).backward()
    assert model.first.weight.grad_sample.shape == (5, 4, 4)


def test_a_model_that_returns_only_its_loss():
    def forward(self, x):
        return self.first(x).square().mean() * self.weight.exp() + 0.1 * self.first.weight.square().sum()

    model = Net(forward, first=nn.Linear(4, 4), weight=vector()).double()
    reference.assert_exact(model, lambda model, batch: model(**batch), sequences())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_the_model_is_independent(duplicate):
    model = nn.Sequential(nn.Linear(4, 4), nn.PReLU()).double()
    private = dpgrad.GradSampleModule(model)
    squares(private, sequences()).backward()
    plain, wrapped = duplicate(model), duplicate(private)
    squares(plain, sequences()).backward()
    squares(wrapped, sequences()).backward()
    assert model[0].weight.grad is None
    assert torch.allclose(plain[0].weight.grad, wrapped._module[0].weight.grad_sample.mean(0))


def test_spectral_norm_iterates_once_per_batch():
    plain = parametrizations.spectral_norm(nn.Linear(4, 4)).double()
    private = dpgrad.GradSampleModule(copy.deepcopy(plain))
    for model in (plain, private, plain, private):
        model.zero_grad()
        squares(model, sequences()).backward()
    found = {name: p.grad_sample.mean(0) for name, p in private.named_parameters()}
    reference.assert_close(found, reference.gradients_of(plain))
    assert all(type(buffer) is torch.Tensor for buffer in private.buffers())


@pytest.mark.parametrize("strategy", ["one_pass", "two_pass"])
def test_a_model_that_returns_a_distribution(strategy):
    model = linears(lambda s, x: torch.distributions.Normal(s.last(x), s.last(s.first(x)).exp())).double()
    loss = lambda model, batch: -model(batch["x"]).log_prob(batch["x"][..., :2]).mean()  # noqa: E731
    reference.assert_exact(model, loss, sequences(), strategy=strategy)

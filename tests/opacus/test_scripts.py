"""Scripts in Opacus's style, run under both libraries."""

import copy
import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import dpgrad
from dpgrad import BatchMemoryManager, DPDataLoader, PrivacyError
from tests.support import reference
from tests.support.ranks import run_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:Secure RNG", "ignore:Full backward hook")
RECORDS, CLASSES = 12, 4


@pytest.fixture(scope="module")
def opacus():
    """The names that a script imports from Opacus's subpackages."""
    import opacus
    from opacus import data_loader, layers, optimizers, schedulers, validators
    from opacus.utils import batch_memory_manager

    modules = (opacus, data_loader, layers, optimizers, schedulers, validators, batch_memory_manager)
    return SimpleNamespace(**{name: value for module in modules for name, value in vars(module).items()})


def classifier():
    torch.manual_seed(0)
    layers = nn.Conv1d(2, 3, 3), nn.GroupNorm(1, 3), nn.Tanh(), nn.Flatten(), nn.Linear(9, CLASSES)
    return nn.Sequential(*layers).double()


def signals():
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(RECORDS, 2, 5, generator=generator, dtype=torch.float64)
    return TensorDataset(x, torch.randint(CLASSES, (RECORDS,), generator=generator))


def tagger():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(9, 6), nn.LayerNorm(6), nn.Linear(6, CLASSES)).double()


def sentences():
    generator = torch.Generator().manual_seed(1)
    ids, tags = (torch.randint(top, (RECORDS, 5), generator=generator) for top in (9, CLASSES))
    return TensorDataset(ids, tags.masked_fill(torch.arange(5) > torch.arange(RECORDS)[:, None] % 5, -100))


def private(library, model, data, *, batch_size=RECORDS, bound=2.0, **options):
    return library.PrivacyEngine(accountant="rdp").make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5),
        data_loader=data if isinstance(data, DataLoader) else DataLoader(data, batch_size=batch_size),
        noise_multiplier=0.0,
        max_grad_norm=bound,
        **options,
    )


def train(library, model, optimizer, loader, loss_of, limit=None, epochs=3):
    def epoch(batches):
        for x, y in batches:
            optimizer.zero_grad()
            loss_of(model(x), y).backward()
            optimizer.step()

    for _ in range(epochs):
        if limit is None:
            epoch(loader)
        else:
            with library.BatchMemoryManager(
                data_loader=loader, max_physical_batch_size=limit, optimizer=optimizer
            ) as microbatches:
                epoch(microbatches)


def assert_same_training(script, build, opacus):
    """Both libraries move the weights alike. Opacus adds 1e-6 to each norm before it divides."""
    moves = []
    for library in (dpgrad, opacus):
        model = build()
        before = copy.deepcopy(model.state_dict())
        script(library, model)
        moves.append({name: value - before[name] for name, value in model.state_dict().items()})
    reference.assert_close(*moves, 1e-5)


@pytest.mark.parametrize("limit", [None, 5])
@pytest.mark.parametrize("wrap", [True, False])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("mode", ["hooks", "ghost"])
def test_same_weights_as_opacus(opacus, mode, reduction, wrap, limit):
    def script(library, model):
        criterion = nn.CrossEntropyLoss(reduction=reduction)
        options = {"grad_sample_mode": mode, "loss_reduction": reduction, "wrap_model": wrap}
        first, optimizer, *rest, loader = private(library, model, signals(), criterion=criterion, **options)
        train(library, first if wrap else model, optimizer, loader, rest[0] if rest else criterion, limit)
        assert (first.to_standard_module() is model) if wrap else (first.cleanup() is None)
        assert not any(hasattr(p, "grad_sample") for p in model.parameters())

    assert_same_training(script, classifier, opacus)


def test_per_layer_bounds_as_opacus(opacus):
    def script(library, model):
        made = private(library, model, signals(), bound=[0.5, 0.1, 0.3, 0.2, 1, 0.4], clipping="per_layer")
        train(library, *made, F.cross_entropy)

    assert_same_training(script, classifier, opacus)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_token_loss_with_class_weights_as_opacus(opacus, reduction):
    def script(library, model):
        weighted = nn.CrossEntropyLoss(torch.arange(1.0, 1 + CLASSES).double(), reduction=reduction)
        options = {"grad_sample_mode": "ghost", "loss_reduction": reduction, "criterion": weighted}
        model, optimizer, criterion, loader = private(library, model, sentences(), bound=4.0, **options)

        def loss_of(logits, tags):
            return 2 * criterion(logits.view(-1, CLASSES), tags.view(-1), shape=logits.shape)

        train(library, model, optimizer, loader, loss_of, 5)

    assert_same_training(script, tagger, opacus)


@pytest.mark.parametrize("limit", [None, 5])
@pytest.mark.parametrize("poisson", [True, False])
def test_parts_joined_by_hand_as_opacus(opacus, poisson, limit):
    def script(library, model):
        model = library.GradSampleModule(model)
        optimizer = library.DPOptimizer(
            torch.optim.SGD(model.parameters(), lr=0.2),
            noise_multiplier=0.0,
            max_grad_norm=2.0,
            expected_batch_size=RECORDS,
        )
        loader = library.DPDataLoader(signals(), sample_rate=1.0) if poisson else DataLoader(signals(), 7)
        train(library, model, optimizer, loader, F.cross_entropy, limit)

    assert_same_training(script, classifier, opacus)


def test_a_run_begun_in_opacus_goes_on(opacus, tmp_path):
    def begin(library):
        engine, model = library.PrivacyEngine(accountant="rdp"), library.ModuleValidator.fix(classifier())
        model, optimizer, loader = engine.make_private(
            module=model,
            optimizer=torch.optim.Adam(model.parameters()),
            data_loader=DataLoader(signals(), batch_size=RECORDS),
            noise_multiplier=2.0,
            max_grad_norm=1.0,
        )
        return engine, model, optimizer, loader

    def scheduled(library, engine, model, optimizer, loader):
        schedule = library.ExponentialNoise(optimizer, gamma=0.5)
        for _ in range(2):
            train(library, model, optimizer, loader, F.cross_entropy, epochs=2)
            schedule.step()
        return engine.accountant.history

    theirs, ours = begin(opacus), begin(dpgrad)
    assert scheduled(opacus, *theirs) == scheduled(dpgrad, *begin(dpgrad)) == [(2, 1, 2), (1, 1, 2)]
    theirs[0].save_checkpoint(path=tmp_path / "run.pt", module=theirs[1], optimizer=theirs[2])
    ours[0].load_checkpoint(path=tmp_path / "run.pt", module=ours[1], optimizer=ours[2])
    assert all(map(torch.equal, ours[1].parameters(), theirs[1].parameters()))
    train(dpgrad, *ours[1:], F.cross_entropy, epochs=1)
    assert ours[0].accountant.history == [(2, 1, 2), (1, 1, 2), (2, 1, 1)]


class Reader(nn.Module):
    def __init__(self, library, kind, **attention):
        super().__init__()
        self.rnn = getattr(library, kind)(5, 4, num_layers=2, batch_first=True, bidirectional=True)
        self.attention = library.DPMultiheadAttention(8, 2, **attention)
        self.head = nn.Linear(8, CLASSES)

    def forward(self, x):
        h = self.rnn(x)[0].transpose(0, 1)
        keys = h[..., : self.attention.kdim]
        return self.head(self.attention(h, keys, h)[0].mean(0))


@pytest.mark.parametrize(
    ("kind", "attention"),
    [("DPLSTM", {}), ("DPGRU", {"kdim": 3, "bias": False}), ("DPRNN", {"add_bias_kv": True})],
)
def test_saved_weights_load(opacus, kind, attention):
    theirs = opacus.GradSampleModule(Reader(opacus, kind, **attention).double())
    ours = dpgrad.GradSampleModule(Reader(dpgrad, kind, **attention).double())
    ours.load_state_dict(theirs.state_dict())
    x = signals().tensors[0]
    with torch.no_grad():
        torch.testing.assert_close(ours(x), theirs(x))


def test_attention_that_opacus_computed_otherwise_loads_with_a_warning(opacus):
    theirs, ours = (
        nn.Sequential(lib.DPMultiheadAttention(8, 2, batch_first=True)) for lib in (opacus, dpgrad)
    )
    with pytest.warns(UserWarning, match="mixes up heads"):
        dpgrad.GradSampleModule(ours).load_state_dict(theirs.state_dict())
    x = torch.randn(3, 5, 8)
    with torch.no_grad():
        assert not torch.allclose(ours[0](x, x, x)[0], theirs[0](x, x, x)[0], atol=1e-3)


def test_recurrent_and_attention_layers_are_exact():
    batch = dict(zip("xy", signals().tensors, strict=True))
    model = Reader(dpgrad, "DPLSTM").double()
    reference.assert_exact(model, lambda model, rows: F.cross_entropy(model(rows["x"]), rows["y"]), batch)


def ghost(criterion=None, **options):
    return private(dpgrad, tagger(), sentences(), grad_sample_mode="ghost", criterion=criterion, **options)


@pytest.mark.parametrize("given", [None, F.cross_entropy, nn.CrossEntropyLoss(reduction="none")])
def test_criterion_is_a_mean_of_record_means(given):
    model, _, criterion, loader = ghost(given)
    ids, tags = next(iter(loader))
    logits = model(ids)
    expected = torch.stack([F.cross_entropy(*record) for record in zip(logits, tags, strict=True)]).mean()
    flat = criterion(logits.flatten(0, 1), target=tags.flatten(), shape=logits.shape)
    assert isinstance(flat, torch.Tensor)
    torch.testing.assert_close(flat, expected)
    torch.testing.assert_close(criterion(logits.transpose(1, 2), tags), expected)


def test_criteria_that_may_couple_records_are_refused():
    model, _, criterion, loader = ghost()
    ids, tags = next(iter(loader))
    with pytest.raises(PrivacyError, match="shape="):
        criterion(model(ids).flatten(0, 1), tags.flatten())
    with pytest.raises(PrivacyError, match="each record"):
        ghost(lambda logits, tags: logits.var())[2](model(ids), tags)
    with pytest.raises(ValueError, match="reduction='sum'"):
        ghost(nn.CrossEntropyLoss(reduction="sum"))


def test_engine_validates_and_fixes():
    engine, model = dpgrad.PrivacyEngine(), nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4))
    assert not engine.is_compatible(module=model, optimizer=None, data_loader=None)
    with pytest.raises(PrivacyError, match="BatchNorm1d"):
        engine.validate(module=model, optimizer=None, data_loader=None)
    assert engine.is_compatible(module=engine.get_compatible_module(model), optimizer=None, data_loader=None)


def test_microbatches_of_a_poisson_loader_are_accounted_once_a_draw():
    engine, model = dpgrad.PrivacyEngine(), classifier()
    model, optimizer, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        data_loader=DPDataLoader(signals(), sample_rate=0.3),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
    )
    train(dpgrad, model, optimizer, loader, F.cross_entropy, 2)
    assert engine.accountant.history == [(1.0, pytest.approx(0.3), 3 * 4)]


def test_a_loader_from_elsewhere_is_refused():
    _, optimizer, _ = private(dpgrad, classifier(), signals())
    others = DataLoader(signals(), 4), DPDataLoader(signals(), sample_rate=0.5)
    for loader in (*others, private(dpgrad, classifier(), signals())[2]):
        with pytest.raises(PrivacyError, match="same make_private"):
            dpgrad.wrap_data_loader(data_loader=loader, max_batch_size=2, optimizer=optimizer)


def by_hand():
    model = dpgrad.GradSampleModule(classifier())
    plain = torch.optim.SGD(model.parameters(), lr=0.0)
    return model, dpgrad.DPOptimizer(plain, noise_multiplier=0.0, max_grad_norm=1.0, expected_batch_size=1)


@pytest.mark.parametrize("limit", [None, 2])
def test_an_empty_draw_without_an_engine_has_no_gradient(limit):
    model, optimizer = by_hand()
    norms = []
    optimizer.attach_step_hook(lambda _: norms.append(dpgrad.clip_grad_norm_(model.parameters(), torch.inf)))
    loader = DPDataLoader(signals(), sample_rate=1e-9)
    if limit:
        loader = dpgrad.wrap_data_loader(data_loader=loader, max_batch_size=limit, optimizer=optimizer)
    train(dpgrad, model, optimizer, itertools.islice(loader, 2), F.cross_entropy, epochs=1)
    assert norms == [0, 0]


def test_an_empty_draw_holds_no_text():
    batch = next(iter(DPDataLoader([{"x": torch.ones(3), "text": "secret"}] * 4, sample_rate=1e-9)))
    assert batch["x"].shape == (0, 3) and batch["text"] == []


def test_a_half_done_logical_batch_is_dropped():
    model, optimizer = by_hand()
    loader = DataLoader(signals(), RECORDS)
    train(dpgrad, model, optimizer, loader, F.cross_entropy, epochs=1)
    expected = reference.gradients_of(model)
    with BatchMemoryManager(data_loader=loader, max_physical_batch_size=5, optimizer=optimizer) as parts:
        train(dpgrad, model, optimizer, itertools.islice(parts, 1), F.cross_entropy, epochs=1)
        train(dpgrad, model, optimizer, parts, F.cross_entropy, epochs=1)
    reference.assert_close(reference.gradients_of(model), expected, 1e-12)


def test_from_data_loader_keeps_the_records_and_the_batch_size():
    original = DataLoader(range(100), batch_size=4, sampler=SubsetRandomSampler(range(10)))
    loader = DPDataLoader.from_data_loader(original, generator=torch.Generator().manual_seed(0))
    draws = [batch.tolist() for _ in range(100) for batch in loader]
    assert loader.sample_rate == 0.4 and {record for draw in draws for record in draw} == set(range(10))
    assert sum(map(len, draws)) / len(draws) == pytest.approx(4, abs=0.3)


@pytest.mark.parametrize("options", [{"sample_rate": 0}, {"sample_rate": 1.5}, {"sample_rate": torch.nan}])
def test_bad_rates(options):
    with pytest.raises(ValueError, match="sample_rate"):
        DPDataLoader(signals(), **options)


def wrappers_on_ranks():
    batch = dict(zip("xy", signals().tensors, strict=True))

    def loss_fn(model, rows):
        return F.cross_entropy(model(rows["x"]), rows["y"])

    gradients = reference.record_gradients(classifier(), loss_fn, batch)
    bound = reference.norms_of(gradients).median().item()
    expected = reference.clipped_sum(gradients, bound)

    def precise(model):
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        model = dpgrad.FSDP2Wrapper(model, mp_policy=policy, opacus_high_precision_layers=(nn.GroupNorm,))
        model[1].register_forward_pre_hook(lambda layer, _: dtypes.add(layer.weight.dtype))
        assert isinstance(model, FSDPModule)
        return model

    dtypes = set()
    for wrap, mode, dtype, tolerance in (
        (dpgrad.DifferentiallyPrivateDistributedDataParallel, "ghost", torch.float64, 1e-6),
        (dpgrad.FSDP2Wrapper, "ghost_fsdp", torch.float64, 1e-6),
        (precise, "ghost_fsdp", torch.float32, 0.1),
    ):
        data = TensorDataset(batch["x"].to(dtype), batch["y"])
        made = private(dpgrad, wrap(classifier().to(dtype)), data, bound=bound, grad_sample_mode=mode)
        model, optimizer, criterion, loader = made
        train(dpgrad, model, optimizer, loader, criterion, 4, epochs=1)
        found = {name: value * RECORDS for name, value in reference.gradients_of(model).items()}
        reference.assert_close(found, expected, tolerance)
    assert dtypes == {torch.float32}

    shares = [None, None]
    loader = DPDataLoader(range(9), sample_rate=1.0, distributed=True)
    dist.all_gather_object(shares, next(iter(loader)).tolist())
    assert sorted(shares[0] + shares[1]) == list(range(9))
    # With keys of their own, both ranks would bring some records to one step.
    loader = DPDataLoader(range(400), sample_rate=0.1, distributed=True)
    dist.all_gather_object(shares, [batch.tolist() for batch in loader])
    assert all(ours and set(ours).isdisjoint(theirs) for ours, theirs in zip(*shares, strict=True))


def test_wrappers_on_two_ranks():
    run_on_ranks(wrappers_on_ranks, 2)

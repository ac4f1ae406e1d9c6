"""The private step: clipping styles, noise, and the order of calls that it accepts."""

import itertools
import math
import secrets
import warnings

import pytest
import torch
import torch.distributed as dist
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader

import dpgrad
from dpgrad.mechanism.clipping import STYLES
from tests.support import layouts, models, reference
from tests.support.pairwise import pairwise
from tests.support.ranks import run_on_ranks
from tests.support.runs import Run, dataset, flat, network

STRATEGIES = ["one_pass", "two_pass"]


def expected_sum(style, gradients, bound):
    if style == "per_layer":
        bounds = bound if isinstance(bound, list) else [bound / math.sqrt(len(gradients))] * len(gradients)
        pairs = zip(gradients.items(), bounds, strict=True)
        return {name: reference.clipped_sum({name: rows}, own)[name] for (name, rows), own in pairs}
    if style == "automatic":
        factors = bound / (reference.norms_of(gradients) + 0.01)
        return {name: torch.tensordot(factors, rows, 1) for name, rows in gradients.items()}
    return reference.clipped_sum(gradients, bound)


def check_style(style, strategy, parallelise=lambda model: model, **options):
    model, batch = models.one_block(), models.tokens(5)
    gradients = reference.record_gradients(model, models.own_loss, batch)
    norms = reference.norms_of(gradients)
    bound = norms.sort().values[:2].mean().item()  # One record of five is not clipped.
    if style == "listed":
        style, bound = "per_layer", [reference.norms_of({0: g}).mean().item() for g in gradients.values()]
    model, optimizer, loader = reference.made_private(
        parallelise(model),
        batch,
        bound,
        clipping=style,
        strategy=strategy,
        max_physical_batch_size=2,
        **options,
    )
    reference.run_epoch(model, optimizer, loader, models.own_loss)
    scale = 1 if options.get("loss_reduction") == "sum" else 5
    found = {name: gradient * scale for name, gradient in reference.gradients_of(model).items()}
    reference.assert_close(found, expected_sum(style, gradients, bound))
    if style == "adaptive":
        assert optimizer.max_grad_norm == pytest.approx(bound * math.exp(-0.2 * (1 / 5 - 0.5)))


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("style", [*STYLES, "listed"])
def test_each_style_equals_the_loop(style, strategy):
    check_style(style, strategy)


def check_on_ranks():
    for layout, style, strategy in pairwise(["ddp", "by_block", "tensor"], STYLES, STRATEGIES):
        print(layout, style, strategy)
        style = "listed" if (style, strategy) == ("per_layer", "two_pass") else style
        check_style(style, strategy, layouts.ALL[layout])
    # The pitfall of a divisor stored twice: FSDP2 with "sum", and with tied embeddings.
    check_style("flat", "one_pass", layouts.by_block, loss_reduction="sum")

    check_noise_on_ranks()


def check_noise_on_ranks():
    """The pitfall of one seed on every rank. The ranks also agree on the noised count and on the state."""
    for secure in (False, True):
        engine = dpgrad.PrivacyEngine(secure_mode=secure)
        loader, seed = DataLoader(dataset(200), 100), None if secure else 0
        model = dpgrad.shard(network())
        run = NoSignal(
            engine=engine, model=model, loader=loader, seed=seed, clipping="adaptive", noise_multiplier=1e9
        )
        both = [None, None]
        dist.all_gather_object(both, (run.train(1).draws[0], run.optimizer.state_dict()["param_groups"]))
        assert not set(both[0][0]) & set(both[1][0]) and both[0][1] == both[1][1]
        assert torch.pdist(run.gradients[0][:, None]).min() > 1e-3 and run.optimizer.max_grad_norm != 1


def test_each_style_and_the_pitfalls_on_two_ranks():
    run_on_ranks(check_on_ranks, 2)


class NoSignal(Run):
    """Every record's gradient is zero, so what is released is the noise."""

    def backward(self, batch):
        (0 * self.model(batch[1])).sum().backward()


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize(
    ("options", "std"),
    [
        ({}, 3 * 0.5 / 5),
        ({"loss_reduction": "sum", "max_physical_batch_size": 1}, 3 * 0.5),
        ({"clipping": "automatic"}, 3 * 0.5 / 5),
        ({"clipping": "per_layer", "max_grad_norm": [1, 2, 2, 4]}, 3 * 5 / 5),
        ({"clipping": "adaptive", "unclipped_num_std": 2.5}, (3**-2 - 5**-2) ** -0.5 * 0.5 / 5),
    ],
)
def test_the_noise_is_gaussian_and_has_its_scale(options, std, secure, monkeypatch):
    # A key of its own: the bound below is 3.5 standard errors, which one key in 2,000 misses by chance.
    monkeypatch.setattr(secrets, "token_bytes", lambda count: bytes(range(count)))
    engine, options = dpgrad.PrivacyEngine(secure_mode=secure), {"max_grad_norm": 0.5, **options}
    run = NoSignal(engine=engine, model=network(10_000), noise_multiplier=3, **options).train(1)
    noise = run.gradients[0] / std
    assert abs(noise.std() - 1) < 0.01 and stats.kstest(noise, "norm").pvalue > 1e-4
    assert len(noise.unique()) == len(noise) and run.history == [(3, 0.25, 1)]


def test_equal_layers_have_their_own_noise():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).double()
    noise = NoSignal(model=model).train(1).gradients[0]
    assert len(noise.unique()) == len(noise)


def test_the_adaptive_count_has_the_noise_that_is_accounted():
    options = {"clipping": "adaptive", "clipbound_learning_rate": 0.01, "unclipped_num_std": 2.5}
    run, bounds = NoSignal(seed=0, loader=DataLoader(dataset(), 20), noise_multiplier=3, **options), [1.0]
    run.train(200, lambda: bounds.append(run.optimizer.max_grad_norm))
    votes = -torch.tensor(bounds, dtype=torch.float64).log().diff() / 0.01 * 20
    assert stats.kstest(votes, "norm", (10, 2.5)).pvalue > 0.001 and abs(votes.std() / 2.5 - 1) < 0.15
    with pytest.raises(ValueError, match="unclipped_num_std"):
        run.optimizer.noise_multiplier = 5
    assert run.train(1).history == [(3, 1, 201)]


def test_the_adaptive_bound_finds_its_quantile():
    model, options = network(), {"clipping": "adaptive", "target_unclipped_quantile": 0.8}
    optimizer, loader = torch.optim.SGD(model.parameters(), 0), DataLoader(dataset(200), 200)
    run = Run(seed=0, model=model, optimizer=optimizer, loader=loader, **options).train(80)
    unclipped = (run.model.per_sample_gradient_norms <= run.optimizer.max_grad_norm).double().mean()
    assert abs(unclipped - 0.8) < 0.05


def test_pitfall_the_global_seed_repeats_the_noise():
    def noise(seed):
        run = NoSignal(seed=seed)
        torch.manual_seed(0)
        return run.train(2, lambda: torch.manual_seed(0)).gradients

    assert torch.pdist(torch.stack(noise(None) + noise(None) + noise(1) + noise(2))).min() > 0.1
    assert all(map(torch.equal, noise(1), noise(1)))


@pytest.mark.parametrize("secure", [False, True])
def test_pitfall_a_seed_of_32_bits(secure, monkeypatch):
    seen = []
    for flipped in [None, *range(32)]:  # Each byte of 256 bits from the system changes the noise.
        monkeypatch.setattr(secrets, "token_bytes", lambda n, at=flipped: bytes(i == at for i in range(n)))
        seen += NoSignal(engine=dpgrad.PrivacyEngine(secure_mode=secure)).train(1).gradients
    assert torch.pdist(torch.stack(seen)).min() > 0.1


def test_secure_mode_takes_no_generator():
    with pytest.raises(ValueError, match="Remove the generator"):
        Run(engine=dpgrad.PrivacyEngine(secure_mode=True), seed=0)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_pitfall_the_bound_is_lowered_mid_run(strategy):
    """Between two microbatches too: clipping and noise keep the old bound until the update."""

    def released(bound, sigma, change):
        model = network()
        options = {"max_grad_norm": bound, "noise_multiplier": sigma, "max_physical_batch_size": 10}
        optimizer, loader = torch.optim.SGD(model.parameters(), 0), DataLoader(dataset(), 20)
        run, gradients = (
            Run(seed=0, model=model, optimizer=optimizer, loader=loader, strategy=strategy, **options),
            [],
        )
        for _ in range(2):
            for batch in run.loader:
                run.backward(batch)
                run.optimizer.step()
                run.optimizer.max_grad_norm = change
            gradients.append(flat(p.grad for p in model.parameters()))
        return gradients

    for sigma in (0, 1):
        changed, high, low = released(1, sigma, 0.1), released(1, sigma, 1), released(0.1, sigma, 0.1)
        assert torch.equal(changed[0], high[0]) and torch.equal(changed[1], low[1])
        assert changed[1].norm() < changed[0].norm() / 5


@pytest.mark.parametrize("sigma", [0, 1])
@pytest.mark.parametrize("style", STYLES)
def test_an_empty_draw_is_a_step_of_noise_alone(style, sigma):
    run = Run(seed=0, loader=DataLoader(dataset(), 1), noise_multiplier=sigma, clipping=style).train(20)
    draws = Run(seed=0, loader=DataLoader(dataset(), 1)).loader._microbatches.source.epoch()
    empty = [not len(draw.units) for draw in draws]
    assert any(empty) and run.history == [(sigma, 0.05, 20)]
    assert [not gradient.any() for gradient in run.gradients] == [each and not sigma for each in empty]


@pytest.mark.parametrize("built", ["before", "after"])
def test_a_learning_rate_schedule_reaches_the_update(built):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) if built == "before" else None
    run = Run(model=model, optimizer=optimizer)
    schedule, start = schedule or torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.5), run.weights
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        run.train(3, schedule.step)
    torch.testing.assert_close(start - run.weights, sum(g / 2**n for n, g in enumerate(run.gradients)))


def pitfall_foreign_batch(run, batches):
    run.backward(dataset()[:5])


def foreign_batch_of_another_size(run, batches):
    next(batches)
    run.backward(dataset()[:19])


def accumulated_batches(run, batches):
    run.backward(next(batches))
    run.backward(next(batches))


def skipped_microbatch(run, batches):
    next(batches)
    run.backward(next(batches))


def no_backward(run, batches):
    run.model(next(batches)[1])


def gradients_by_hand(run, batches):
    run.optimizer.param_groups[0]["lr"] = 0
    for parameter in run.model.parameters():
        parameter.grad = torch.ones_like(parameter)


def outside_parameter(run, batches):
    run.optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    run.backward(next(batches))


def loss_scaling(run, batches):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(run.model(next(batches)[1]).mean()).backward()
    scaler.step(run.optimizer)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    ("misuse", "message", "limit"),
    [
        (pitfall_foreign_batch, "did not yield", None),
        (foreign_batch_of_another_size, "ran on 19 rows", None),
        (accumulated_batches, "several batches", None),
        (skipped_microbatch, "Microbatch 2", 2),
        (no_backward, "no backward", None),
        (gradients_by_hand, "no backward", None),
        (outside_parameter, "not in the private model", None),
        (loss_scaling, "GradScaler", None),
    ],
)
def test_a_misuse_is_refused_before_anything_changes(misuse, message, limit, strategy):
    run = Run(seed=0, loader=DataLoader(dataset(), 10), strategy=strategy, max_physical_batch_size=limit)
    weights = run.weights
    with pytest.raises(dpgrad.PrivacyError, match=message):
        misuse(run, iter(run.loader))
        run.optimizer.step()
    assert torch.equal(run.weights, weights) and run.history == [] and not run.optimizer.state
    if misuse is not outside_parameter:
        assert run.train(1).history == [(1.0, 0.5, 1)]


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("copied", [False, True])
def test_a_batch_is_not_stepped_on_twice(copied, strategy):
    run = Run(strategy=strategy)
    batch = next(iter(run.loader))
    run.backward(batch)
    run.optimizer.step()
    weights = run.weights
    with pytest.raises(dpgrad.PrivacyError, match="stepped on already"):
        run.optimizer.zero_grad()
        run.backward([rows.clone() for rows in batch] if copied else batch)
        run.optimizer.step()
    assert torch.equal(run.weights, weights) and run.history == [(1.0, 0.25, 1)]


def test_a_skipped_batch_is_refused_and_a_peek_is_not():
    run = Run()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(2):
            next(iter(run.loader))
            run.train(6)
    with pytest.raises(dpgrad.PrivacyError, match="skipped"):
        for batch in itertools.islice(run.loader, 0, 3, 2):
            run.backward(batch)
            run.optimizer.step()


def test_without_an_engine_a_seeded_resume_has_new_noise():
    def stepped(state=None):
        model = dpgrad.GradSampleModule(network())
        optimizer = dpgrad.DPOptimizer(
            torch.optim.SGD(model.parameters(), 0),
            noise_multiplier=1,
            max_grad_norm=1,
            expected_batch_size=5,
            generator=torch.Generator().manual_seed(0),
        )
        if state:
            optimizer.load_state_dict(state)
        model(dataset()[:5][1]).mean().backward()
        optimizer.step()
        return flat(p.grad for p in model.parameters()), optimizer.state_dict()

    first, state = stepped()
    assert torch.equal(stepped()[0], first) and (stepped(state)[0] - first).norm() > 0.1
    (run := Run()).optimizer.load_state_dict({**state, "state": {}})
    assert run.engine.accountant.history == [(1.0, 1.0, 1)]

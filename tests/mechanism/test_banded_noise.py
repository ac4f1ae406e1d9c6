import io
import itertools
import math
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg
from torch import nn
from torch.utils.data import DataLoader

import dpgrad
from dpgrad.accounting.bands import strategy
from dpgrad.distributed import Topology
from dpgrad.mechanism.noise import banded
from dpgrad.mechanism.randomness import Randomness
from dpgrad.mechanism.sampling import BatchIndex, Cyclic, Population
from dpgrad.training import correlation
from tests.support import reference
from tests.support.ranks import run_on_ranks

RECORDS, EPSILON, DELTA, BOUND = 44, 4.0, 1e-5, 0.5
pytestmark = pytest.mark.filterwarnings("ignore:A batch of the private loader was skipped")


class Run:
    """The records are numbers. With `signal=0` no gradient is left but the noise."""

    def __init__(self, bands=4, steps=16, width=4, size=4, *, signal=0.0, prepare=None, workers=0, **options):
        torch.manual_seed(0)
        self.plain, self.engine, self.signal = nn.Linear(1, width), dpgrad.PrivacyEngine(), signal
        module = (prepare and prepare(self.plain)) or self.plain
        self.model, self.optimizer, self.loader = self.engine.make_private_with_epsilon(
            module=module,
            optimizer=torch.optim.SGD(self.plain.parameters(), lr=0),
            data_loader=DataLoader(torch.arange(RECORDS)[:, None], size, num_workers=workers),
            target_epsilon=EPSILON,
            target_delta=DELTA,
            steps=steps,
            max_grad_norm=BOUND,
            noise_bands=bands,
            **options,
        )
        self.released, self.drawn = [], []
        self.optimizer.attach_step_hook(lambda _: self.released.append(reference.gradients_of(self.plain)))

    def step(self, batch):
        self.optimizer.zero_grad()
        (self.signal * self.model(batch.to(self.plain.weight.dtype))).mean().backward()
        self.optimizer.step()
        self.drawn.append(set(batch.flatten().tolist()) - {0})  # Record 0 also pads an empty draw.

    def until(self, steps):
        for batch in itertools.chain.from_iterable(itertools.repeat(self.loader)):
            self.step(batch)
            if self.optimizer.steps == steps:
                return self

    def fresh_values(self, steps, first=0):
        """The released noise, filtered by the strategy. If that is right, they are independent and normal."""
        released = np.array(
            [torch.cat([g.flatten() for g in each.values()]).numpy() for each in self.released]
        )
        entries, released = strategy(self.optimizer.noise_bands, steps), released[first:]
        matrix = linalg.toeplitz(np.pad(entries, (0, len(released) - len(entries))), np.zeros(len(released)))
        scale = self.optimizer.noise_multiplier * BOUND / self.optimizer.expected_batch_size
        return matrix @ released / scale

    def saved(self):
        self.engine.save_checkpoint(path=(file := io.BytesIO()), module=self.model, optimizer=self.optimizer)
        return file.getvalue()

    def load(self, saved):
        self.engine.load_checkpoint(path=io.BytesIO(saved), module=self.model, optimizer=self.optimizer)
        return self


def assert_white(values):
    covariance = values @ values.T / values.shape[1]
    assert np.abs(covariance - np.eye(len(values))).max() < 5 * math.sqrt(2 / values.shape[1])
    for part in (2, 4):  # Neither two parameters nor two shards have the same.
        first, second = np.split(values, part, axis=1)[:2]
        assert abs(np.mean(first * second)) < 5 / math.sqrt(first.size)


@pytest.mark.parametrize(("bands", "size"), [(2, 4), (3, 4), (8, 4), (4, 1)])
def test_the_covariance_is_the_strategys(bands, size):
    """At size 1, over a third of the draws are empty."""
    run = Run(bands, 20, 10_000, size).until(20)
    assert_white(run.fresh_values(20))
    assert run.engine.accountant.history == [
        (run.optimizer.noise_multiplier, pytest.approx(bands * size / RECORDS), math.ceil(20 / bands))
    ]
    assert 0.995 * EPSILON < run.engine.get_epsilon(DELTA) <= EPSILON


def covariance_on_ranks():
    for prepare in (dpgrad.shard, nn.parallel.DistributedDataParallel):
        run = Run(4, 12, 10_000, prepare=prepare).until(12)
        assert_white(values := run.fresh_values(12))
        torch.distributed.all_gather_object(everyones := [None, None], (values.tobytes(), run.drawn))
        assert everyones[0][0] == everyones[1][0]
        assert_apart(
            [ours | theirs for ours, theirs in zip(everyones[0][1], everyones[1][1], strict=True)], 4
        )
    run = Run(prepare=dpgrad.shard, width=10).until(1)
    buffers = run.optimizer._run.mechanism.noise._earlier.values()
    assert [buffer.shape for buffer in buffers] == [(3, 5), (3, 5)]
    with mock.patch.object(correlation, "free_bytes", lambda *_: (500, 10**9)[torch.distributed.get_rank()]):
        assert Run("auto", prepare=dpgrad.shard, width=10).optimizer.noise_bands == 4


def test_two_ranks():
    run_on_ranks(covariance_on_ranks, 2)


def test_the_gradient_under_the_noise_is_the_clipped_sum():
    seeded = (
        Run(signal=s, prepare=nn.Module.double, noise_generator=torch.Generator().manual_seed(0))
        for s in (0.0, 1.0)
    )
    noise, both = (run.until(6) for run in seeded)
    for alone, together, drawn in zip(noise.released, both.released, both.drawn, strict=True):
        batch = torch.tensor([*drawn, 0], dtype=torch.float64)[:, None]
        each = reference.record_gradients(
            nn.Linear(1, 4), lambda model, b: model(b["x"]).mean(), {"x": batch}
        )
        # Record 0 moves only the bias.
        expected = reference.clipped_sum(each, BOUND)["weight"] / 4
        torch.testing.assert_close(together["weight"] - alone["weight"], expected)


def assert_apart(draws, bands):
    assert sum(map(len, draws)) > len(draws)
    for step, units in enumerate(draws):
        assert not any(units & later for later in draws[step + 1 : step + bands])


@pytest.mark.parametrize("workers", [0, 1])
def test_no_record_comes_twice_within_the_bands(workers):
    """An epoch has 11 steps. The loop looks at batches, and leaves passes early, while workers draw ahead."""
    run = Run(8, 40, workers=workers)
    for stop in (3, 17, 18, 40):
        next(iter(run.loader))
        run.until(stop)
    assert_apart(run.drawn, 8)
    with pytest.raises(dpgrad.PrivacyError, match="used up"):
        run.until(41)
    assert_apart(
        [set(batch.flatten().tolist()) - {0} for loader in [Run(8).loader] * 3 for batch in loader], 8
    )


def test_no_user_comes_twice_within_the_bands():
    run = Run(4, 24, user_ids=[n // 2 for n in range(RECORDS)], max_records_per_user=1).until(24)
    assert_apart([{record // 2 for record in drawn} for drawn in run.drawn], 4)
    assert run.engine.accountant.history[0][1:] == (pytest.approx(16 / 22), 6)


@given(st.integers(2, 8), st.integers(0, 1000))
def test_groups_are_independent_and_sampled_at_the_accounted_rate(bands, seed):
    key = Randomness(seed.to_bytes(32), secure=False)
    whole, half = (Cyclic(Population(range(8000)), share * 8000 / bands, bands) for share in (1, 0.5))
    groups = [whole.sample(BatchIndex(tick, 0, 0, tick), key) for tick in range(bands)]
    assert sorted(np.concatenate(groups)) == list(range(8000))
    # One more unit changes no other's group.
    more = Cyclic(Population(range(8001)), 8001 / bands, bands).sample(BatchIndex(0, 0, 0, 0), key)
    assert set(more) - {8000} == set(groups[0])
    first, second = (set(half.sample(BatchIndex(number, 0, 0, 1), key)) for number in (1, 2))
    size = len(groups[1])
    assert half.rate == pytest.approx(0.5) and first | second <= set(groups[1])
    assert (
        abs(len(first) - size / 2) < 2.5 * size**0.5 and abs(len(first & second) - size / 4) < 2.5 * size**0.5
    )


def test_a_groups_size_is_binomial():
    """Groups that are dealt out evenly have one size, and removing a unit would then move the others."""
    sampling = Cyclic(Population(range(400)), 100, 4)
    keys = (Randomness(seed.to_bytes(32), secure=False) for seed in range(500))
    sizes = [len(sampling.sample(BatchIndex(0, 0, 0, 0), key)) for key in keys]
    assert np.mean(sizes) == pytest.approx(100, abs=2) and np.var(sizes) == pytest.approx(75, rel=0.3)


def test_a_skipped_batch_is_refused_and_a_new_loop_goes_on():
    run = Run(width=10_000)
    batches = iter(run.loader)
    run.step(next(batches))
    next(batches)
    with pytest.raises(dpgrad.PrivacyError, match="skipped"):
        run.step(next(batches))
    assert_apart(run.until(16).drawn, 4)
    assert_white(run.fresh_values(16))


@pytest.mark.parametrize("setting", ["noise_multiplier", "max_grad_norm"])
def test_the_scale_must_stay(setting):
    run = Run().until(2)
    before = getattr(run.optimizer, setting)
    setattr(run.optimizer, setting, 2 * before)
    with pytest.raises(dpgrad.PrivacyError, match="must stay"):
        run.until(3)
    setattr(run.optimizer, setting, before)
    assert len(run.until(4).engine.accountant) == 1


@pytest.mark.parametrize("place", [(banded, "noised"), (Topology, "as_gradient")])
def test_an_interruption_begins_a_new_cycle(place):
    run = Run(width=10_000).until(2)
    with mock.patch.object(*place, side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        run.until(3)
    assert len(run.until(3).engine.accountant) == 2
    assert_white(run.until(10).fresh_values(16, first=2))


def test_a_parameter_that_was_frozen_starts_afresh():
    run = Run(width=10_000).until(2)
    run.plain.bias.requires_grad_(False)
    run.until(3).plain.bias.requires_grad_(True)
    run.released = [{"bias": each["bias"]} for each in run.until(12).released[3:]]
    assert_white(run.fresh_values(16))


@pytest.mark.filterwarnings("ignore:A resume starts")
@pytest.mark.parametrize(("stops", "cycles"), [([8], 4), ([5], 5), ([1, 2, 3], 7), ([13], 7), ([13, 14], 7)])
def test_a_resume_is_accounted_afresh_and_ends_within_the_budget(stops, cycles):
    run = first = Run(width=10_000)
    for stop in stops:
        saved = run.until(stop).saved()
        assert len(saved) < 100_000  # The weights take 80,000 bytes, and so would each buffer.
        run = Run(width=10_000).load(saved)
    run.until(16)
    assert len(run.engine.accountant) == cycles and 0.995 * EPSILON < run.engine.get_epsilon(DELTA) <= EPSILON
    assert run.optimizer.noise_bands == (1 if stops[-1] > 12 else 4)
    assert_white(run.fresh_values(16))
    if stops == [8]:
        assert run.optimizer.noise_multiplier == pytest.approx(first.optimizer.noise_multiplier, rel=1e-3)


@pytest.mark.filterwarnings("ignore:A resume starts")
def test_a_resume_is_planned_also_if_the_history_came_first():
    first, run = Run().until(5), Run()
    run.engine.account_for(first.engine.report())
    assert len(run.load(first.saved()).until(16).engine.accountant) == 5


def test_a_seeded_run_repeats_no_noise_of_a_history_that_it_is_given():
    first, second = (Run(width=10_000, noise_generator=torch.Generator().manual_seed(0)) for _ in range(2))
    second.engine.accountant.compose(first.until(8).engine.accountant)
    assert_white(np.concatenate([first.fresh_values(16), second.until(8).fresh_values(16)]))


def test_loading_a_runs_own_state_changes_nothing():
    run = Run(width=10_000).until(2)
    run.load(run.saved()).optimizer.load_state_dict(run.optimizer.state_dict())
    assert_white(run.until(16).fresh_values(16))
    assert len(run.engine.accountant) == 4


def test_group_epsilon_is_refused_wherever_the_history_goes():
    run = Run().until(1)
    report, state = run.engine.report(), run.engine.accountant.state_dict()
    assert (report["mechanism"], report["noise_bands"]) == ("banded_gaussian", 4)
    loaded, composed, later = dpgrad.RDPAccountant(), dpgrad.PLDAccountant(), dpgrad.PrivacyEngine()
    loaded.load_state_dict(state)
    composed.compose(loaded)
    (plain := Run(1)).engine.accountant.load_state_dict(state)
    later.account_for(plain.engine.report())
    for holder in (
        run.engine,
        run.engine.accountant,
        loaded,
        composed,
        later,
        Run(1).load(plain.saved()).engine,
    ):
        with pytest.raises(dpgrad.PrivacyError, match="no group epsilon"):
            holder.get_epsilon(DELTA, group_size=2)


@pytest.mark.filterwarnings("ignore:With poisson_sampling=False")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bands": 12}, "at most 11"),
        ({"bands": 0}, "whole number"),
        ({"bands": True}, "whole number"),
        ({"bands": "best"}, '"auto"'),
        ({"clipping": "adaptive"}, "bound must stay"),
        ({"poisson_sampling": False}, "its own sampling"),
    ],
)
def test_refused_options(options, message):
    with pytest.raises(ValueError, match=message):
        Run(**options)


def test_schedulers_and_too_little_memory_are_refused(monkeypatch):
    for scheduler in (dpgrad.ExponentialNoise, dpgrad.ExponentialGradClip):
        with pytest.raises(dpgrad.PrivacyError, match="must stay"):
            scheduler(Run().optimizer, gamma=0.9)
    monkeypatch.setattr(correlation, "free_bytes", lambda *_: 70)
    with pytest.raises(ValueError, match="room for 2"):
        Run()
    assert Run("auto").optimizer.noise_bands == 1

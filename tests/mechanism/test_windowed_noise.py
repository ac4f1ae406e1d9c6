import math
import os
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from scipy import optimize, stats
from torch import nn
from torch.utils.data import DataLoader

import dpgrad
from dpgrad.accounting.window import tuned_window
from dpgrad.distributed import Topology
from dpgrad.forms import Total
from dpgrad.mechanism.metrics import MORE_NOISE
from dpgrad.mechanism.noise import noised
from dpgrad.mechanism.randomness import Randomness
from tests.mechanism import test_banded_noise
from tests.mechanism.test_banded_noise import BOUND, DELTA, EPSILON, RECORDS, assert_white
from tests.support import layouts, models, reference
from tests.support.ranks import run_on_ranks

EPOCH = 11
pytestmark = pytest.mark.filterwarnings("ignore:A batch of the private loader was skipped")


class Run(test_banded_noise.Run):
    def __init__(self, window=4, steps=22, width=10_000, **options):
        super().__init__(1, steps, width, noise_window=window, **options)

    def noise(self):
        """What was released, in bounds: a row for each step."""
        rows = [torch.cat([g.flatten() for g in each.values()]).numpy() for each in self.released]
        return np.array(rows) * self.optimizer.expected_batch_size / BOUND

    def fresh_values(self, steps, first=0, window=4):
        return fresh_values(self.noise()[first:] / self.optimizer.noise_multiplier, window, EPOCH, steps)


def fresh_values(noise, window, bins, steps):
    weights = tuned_window(window, bins, steps).weights
    return np.linalg.solve(sum(d * np.eye(len(noise), k=-lag) for lag, d in enumerate(weights)), noise)


def epsilon_of(noise, drawn):
    """From the noise's covariance and each record's steps alone. The best gradients may have any signs."""
    steps, values = noise.shape
    covariance = noise @ noise.T / (values - steps - 1)
    assert np.linalg.cond(covariance) < 1e6, "some sum of the steps has no noise"
    precision = np.abs(np.linalg.inv(covariance))
    turns = np.array([[record in batch for batch in drawn] for record in range(1, RECORDS)], float)
    mu = math.sqrt(np.einsum("rs,st,rt->r", turns, precision, turns).max())

    def excess(epsilon):
        cut = mu / 2 - epsilon / mu
        return stats.norm.cdf(cut) - math.exp(epsilon + stats.norm.logcdf(cut - mu)) - DELTA

    return optimize.brentq(excess, 0, 1e9)


def assert_epsilon(reported, noise, drawn, least=0.93):
    """2% is three standard errors of the estimate. The bin that costs most may be empty."""
    assert least * reported <= epsilon_of(noise, drawn) <= 1.02 * reported


@pytest.mark.parametrize(("window", "steps"), [(2, 11), (4, 33), (16, 44), (4, 7)])
def test_epsilon_follows_from_the_noise_and_from_who_took_part(window, steps):
    tuned_window.cache_clear()
    run = Run(window, steps, 25_000).until(steps)
    tuned_window.cache_clear()
    report = run.engine.report()
    assert 0.995 * EPSILON < report["epsilon"] <= EPSILON
    assert_epsilon(report["epsilon"], run.noise(), run.drawn)
    assert report["history"] == [[run.optimizer.noise_multiplier, 1, math.ceil(steps / EPOCH)]]
    assert (report["mechanism"], report["sampling"]) == ("windowed_gaussian", "random_bins")
    assert (report["noise_window"], report["noise_bins"]) == (window, EPOCH)


def test_the_error_of_the_released_noise_is_the_planned_one():
    run = Run().until(22)
    error = np.sqrt(np.square(run.noise().cumsum(0)).mean())
    assert error == pytest.approx(run.optimizer._run.correlation.goal.window_error(4), rel=0.02)


@pytest.mark.parametrize("options", [{}, {"workers": 1}, {"size": 5}, {"size": 44}], ids=str)
def test_each_record_keeps_one_bin(options):
    run = Run(steps=30, width=1, **options)
    for stop in (3, 17, 30):  # The loop looks at batches, and leaves passes early.
        next(iter(run.loader))
        run.until(stop)
    bins = len(run.loader)
    assert run.drawn[bins:] == run.drawn[:-bins] and run.optimizer.expected_batch_size == RECORDS / bins
    assert sorted(record for batch in run.drawn[:bins] for record in batch) == list(range(1, RECORDS))


def test_updates_and_users():
    run = Run(steps=12, user_ids=[n // 2 for n in range(RECORDS)], max_records_per_user=1)

    def loss(model, batch):
        return (0 * model(batch.float())).mean()

    source = run.optimizer._run.source
    with mock.patch.object(source, "stepped_on", side_effect=source.stepped_on) as stepped:
        assert [update.step for _ in range(2) for update in run.optimizer.updates(loss)][-1] == 12
    users = [set(call.args[0].units.tolist()) for call in stepped.call_args_list]
    assert users[:6] == users[6:] and sum(map(len, users[:6])) == len(set().union(*users)) == 22
    assert_white(fresh_values(run.noise() / run.optimizer.noise_multiplier / MORE_NOISE, 4, 6, 12))
    assert run.engine.report()["unit"] == "user" and len(run.engine.accountant) == 2


def test_a_change_of_the_loops_form_is_refused():
    run = Run(width=1).until(2)
    with pytest.raises(dpgrad.PrivacyError, match="one of the two"):
        next(run.optimizer.updates(lambda model, batch: model(batch.float()).mean()))


def test_the_gradient_under_the_noise_is_the_clipped_sum():
    noise, both = (
        Run(
            width=4,
            size=5,
            signal=s,
            prepare=nn.Module.double,
            noise_generator=torch.Generator().manual_seed(0),
        ).until(6)
        for s in (0.0, 1.0)
    )
    for alone, together, drawn in zip(noise.released, both.released, both.drawn, strict=True):
        batch = {"x": torch.tensor([*drawn, 0], dtype=torch.float64)[:, None]}
        each = reference.record_gradients(nn.Linear(1, 4), lambda model, b: model(b["x"]).mean(), batch)
        expected = reference.clipped_sum(each, BOUND)["weight"] / (RECORDS / 9)
        torch.testing.assert_close(together["weight"] - alone["weight"], expected)


def under_layouts(names):
    for name in names:
        torch.manual_seed(0)
        plain = models.one_block()
        _, optimizer, _ = dpgrad.PrivacyEngine().make_private_with_epsilon(
            module=layouts.ALL[name](plain),
            optimizer=torch.optim.SGD(plain.parameters(), lr=0),
            data_loader=DataLoader(torch.randint(8, (12, 4)), 4),
            target_epsilon=EPSILON,
            target_delta=DELTA,
            epochs=2,
            max_grad_norm=1.0,
            noise_window=3,
        )
        rows = [
            torch.cat([g.flatten() for g in reference.gradients_of(plain).values()]).numpy()
            for _ in range(2)
            for _ in optimizer.updates(lambda model, ids: 0 * model(ids, labels=ids).loss)
        ]
        noise = np.array(rows) * 4 / optimizer.noise_multiplier / MORE_NOISE
        assert_white(fresh_values(noise[:, : noise.shape[1] // 4 * 4], 3, 3, 6))
        dist.all_gather_object(everyones := [None] * dist.get_world_size(), noise.tobytes())
        assert len(set(everyones)) == 1, name


@pytest.mark.parametrize(("ranks", "names"), [(2, layouts.ON_TWO), (4, layouts.ON_FOUR)])
def test_every_layout(ranks, names):
    run_on_ranks(under_layouts, ranks, list(names))


def first_part_on_ranks(folder, stop):
    run = Run(steps=33, width=25_000, prepare=dpgrad.shard).until(stop)
    run.engine.save_checkpoint(path=folder / "checkpoint", module=run.model, optimizer=run.optimizer)
    dist.all_gather_object(everyones := [None, None], run.drawn)
    if dist.get_rank() == 0:
        torch.save((run.noise(), [a | b for a, b in zip(*everyones, strict=True)]), folder / "seen")


@pytest.mark.filterwarnings("ignore:A resume starts")
@pytest.mark.parametrize(("stop", "epochs"), [(11, 3), (15, 4)])
def test_a_resume_on_fewer_ranks_reuses_no_noise_and_overstates_nothing(stop, epochs, tmp_path):
    run_on_ranks(first_part_on_ranks, 2, tmp_path, stop)
    noise, drawn = torch.load(tmp_path / "seen", weights_only=False)
    run = Run(steps=33, width=25_000)
    run.engine.load_checkpoint(path=tmp_path / "checkpoint", module=run.model, optimizer=run.optimizer)
    later, epsilon = run.until(33).noise(), run.engine.get_epsilon(DELTA)
    assert len(run.engine.accountant) == epochs and 0.995 * EPSILON < epsilon <= EPSILON
    assert np.abs(np.corrcoef(noise, later)[:stop, stop:]).max() < 5 / math.sqrt(later.shape[1])
    assert_epsilon(epsilon, np.concatenate([noise, later]), drawn + run.drawn, least=0.7)


def test_after_a_resume_in_the_last_epoch_the_rest_has_independent_noise():
    saved = Run().until(15).saved()
    assert len(saved) < 100_000  # The weights take 80,000 bytes.
    with pytest.warns(UserWarning, match="have independent noise"):
        run = Run().load(saved)
    assert_white(run.until(22).noise() / run.optimizer.noise_multiplier)
    assert run.engine.accountant.history[-1][1:] == (pytest.approx(1 / EPOCH), 7)
    assert run.optimizer.noise_window == 1 and 0.999 * EPSILON < run.engine.get_epsilon(DELTA) <= EPSILON


def test_steps_beyond_the_plan_begin_afresh():
    """The weights are scaled for the planned steps, and more of them would cost more than an epoch does."""
    run = Run(steps=7).until(7)
    with pytest.raises(dpgrad.PrivacyError, match="used up"):
        run.until(8)
    run.engine._ledger.budget = None
    assert_white(run.until(14).fresh_values(7, first=7))
    assert len(run.engine.accountant) == 2


def test_a_forked_process_has_other_bins_and_pays_for_them():
    run = Run(width=1).until(2)
    with mock.patch.object(os, "getpid", return_value=-1):
        assert len(run.until(3).engine.accountant) == 2


def test_an_interruption_pays_for_a_new_epoch():
    run = Run().until(2)
    with (
        mock.patch.object(Topology, "as_gradient", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        run.until(3)
    assert_white(run.until(10).fresh_values(22, first=2))
    assert len(run.engine.accountant) == 2


def test_a_seeded_run_repeats_no_noise_of_a_history_that_it_is_given():
    first, second = (Run(noise_generator=torch.Generator().manual_seed(0)) for _ in range(2))
    second.engine.accountant.load_state_dict(first.until(8).engine.accountant.state_dict())
    assert_white(np.concatenate([first.fresh_values(22), second.until(8).fresh_values(22)]))


def test_a_group_costs_what_its_records_would_in_one_bin():
    run, double = Run(width=1).until(22), dpgrad.PLDAccountant()
    double.history = [(run.optimizer.noise_multiplier / 2, 1.0, 2)]
    assert run.engine.get_epsilon(DELTA, group_size=2) == pytest.approx(double.get_epsilon(DELTA))


def test_the_peak_memory_is_that_of_independent_noise():
    """A CPU's noise is made in NumPy, whose arrays are traced, and is added in place."""

    def peak(window):
        values = torch.zeros(1 << 21)
        tracemalloc.start()
        try:
            found = noised(
                [("a", Total(values), torch.float32)], 1.0, Randomness(bytes(32), secure=False), window
            )
            assert found["a"].data_ptr() == values.data_ptr()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    with mock.patch("dpgrad.mechanism.noise.host._threads", lambda: 1):
        assert peak([(step, 1.0) for step in range(16)]) < 1.05 * peak(())
    assert not any(
        torch.is_tensor(value) for value in vars(Run().until(5).optimizer._run.mechanism.noise).values()
    )


@pytest.mark.filterwarnings("ignore:With poisson_sampling=False")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 0}, "whole number"),
        ({"window": "auto"}, "whole number"),
        ({"window": 257}, "at most 256"),
        ({"clipping": "adaptive"}, "noise_window the bound must stay"),
        ({"poisson_sampling": False}, "noise_window needs its own sampling"),
    ],
)
def test_refused_options(options, message):
    with pytest.raises(ValueError, match=message):
        Run(**options)


def test_bands_beside_it_schedules_and_a_skipped_batch_are_refused():
    with pytest.raises(ValueError, match="Give one"):
        test_banded_noise.Run(2, noise_window=2)
    with pytest.raises(dpgrad.PrivacyError, match="noise_window.*must stay"):
        dpgrad.ExponentialNoise((run := Run(width=1)).optimizer, gamma=0.9)
    run.step(next(batches := iter(run.loader)))
    next(batches)
    with pytest.raises(dpgrad.PrivacyError, match="skipped"):
        run.step(next(batches))

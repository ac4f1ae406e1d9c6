"""The records that are drawn are those that were asked for, at the rate that is accounted."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.utils import data

import dpgrad
from dpgrad.mechanism.randomness import Randomness
from dpgrad.mechanism.sampling import Poisson, Population, poisson_sample
from dpgrad.training.loader import Cut, Microbatches, PrivateLoader, collated
from dpgrad.training.source import BatchSource
from tests.support.runs import Run, dataset

KEY = bytes(range(32))


@pytest.mark.parametrize("rate", [0.25, 0.75])
def test_records_are_drawn_independently_at_the_rate(rate):
    sampling, counts = Poisson(Population(range(4)), 4 * rate), np.zeros(16)
    supply = BatchSource(sampling, Randomness(KEY, secure=False), itertools.count().__next__)
    while counts.sum() < 4000:
        for draw in supply.epoch():
            counts[sum(1 << draw.units)] += 1
    sizes = np.array([subset.bit_count() for subset in range(16)])
    assert stats.chisquare(counts, 4000 * rate**sizes * (1 - rate) ** (4 - sizes)).pvalue > 0.001


@pytest.mark.parametrize("count", [10**14, 10**15])
def test_pitfall_a_tiny_rate_is_rounded_up(count):
    members = poisson_sample(count, 1e5 / count, Randomness(KEY, secure=False).uniforms("draw"))
    assert abs(len(members) - 1e5) < 4 * math.sqrt(1e5)
    assert stats.kstest(members / count, "uniform").pvalue > 0.001


@pytest.mark.parametrize(("batch_size", "records"), [(64, 100), (1, 49), (7, 7)])
def test_pitfall_the_rate_is_not_batch_size_over_n(batch_size, records):
    run = Run(seed=0, loader=data.DataLoader(dataset(records), batch_size)).train(2)
    assert run.history == [(1.0, batch_size / records, 2)]
    assert len(run.loader) == math.ceil(records / batch_size)
    supply = run.loader._microbatches.source
    sizes = [len(draw.units) for _ in range(1 + 400 // len(run.loader)) for draw in supply.epoch()]
    assert abs(np.mean(sizes) - batch_size) <= 4 * math.sqrt(batch_size * (1 - batch_size / records) / 400)


def test_pitfall_a_subset_sampler_is_discarded():
    loader = data.DataLoader(dataset(), 2, sampler=data.SubsetRandomSampler([3, 5, 7, 11]))
    run = Run(seed=0, loader=loader).train(30)
    assert {record for draw in run.draws for record in draw} == {3, 5, 7, 11}
    assert run.history == [(1.0, 0.5, 30)]


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(dataset())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": data.WeightedRandomSampler([1.0] * 20, 20)}, "WeightedRandomSampler"),
        ({"sampler": data.RandomSampler(range(20), replacement=True)}, "RandomSampler"),
        ({"sampler": data.RandomSampler(range(20), num_samples=10)}, "RandomSampler"),
        ({"sampler": data.SubsetRandomSampler([1, -19])}, "twice"),
        ({"sampler": data.DistributedSampler(range(20), 2, 0)}, "whole data set"),
        ({"batch_sampler": [[0, 1], [2]]}, "batch sampler"),
        ({"batch_size": None}, "batch sampler"),
        ({"dataset": Stream()}, "IterableDataset"),
    ],
)
def test_pitfall_other_samplers_are_discarded(options, message):
    with pytest.raises(dpgrad.PrivacyError, match=message):
        Run(loader=data.DataLoader(**{"dataset": dataset(), **options}))


def test_a_batch_above_the_data_is_refused():
    with pytest.raises(ValueError, match="above the number of records"):
        Run(loader=data.DataLoader(dataset(), 21))


def test_pitfall_the_global_seed_repeats_the_draws():
    def draws():
        loader = Run(loader=data.DataLoader(dataset(200), 100, shuffle=True)).loader
        torch.manual_seed(0)
        return [batch[0].tolist() for batch in loader]

    assert len({tuple(draw) for draw in draws() + draws()}) == 4


@given(st.integers(1, 30), st.integers(1, 4), st.none() | st.integers(1, 5), st.booleans())
def test_ranks_and_microbatches_split_each_draw_exactly(batch_size, ranks, limit, pad):
    def supply():
        sampling = Poisson(Population(range(30)), batch_size)
        return BatchSource(sampling, Randomness(KEY, secure=False), itertools.count().__next__)

    pad, found, schedules = pad and limit is not None, {}, set()
    for rank in range(ranks):
        microbatches = Microbatches(supply(), Cut(rank, ranks, limit, pad))
        batches = list(collated(PrivateLoader(data.DataLoader(range(30)), microbatches)))
        for made, microbatch in batches:
            rows = made.batch
            assert len(rows) == (limit if pad else max(microbatch.real, 1)) <= (limit or 30)
            found.setdefault(microbatch.logical_batch.index.number, []).extend(
                rows[: microbatch.real].tolist()
            )
        schedules.add(tuple(microbatch.last for _, microbatch in batches))
    assert len(schedules) == 1
    drawn = {draw.index.number: draw.units.tolist() for draw in supply().epoch()}
    assert {n: sorted(rows) for n, rows in found.items()} == drawn


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_change_nothing(persistent):
    options = {"seed": 0, "max_physical_batch_size": 2}
    loader = data.DataLoader(dataset(), 5, num_workers=2, persistent_workers=persistent)
    run = Run(loader=loader, **options).train(10)
    assert torch.equal(run.weights, Run(**options).train(10).weights)
    assert run.train(3).history == [(1.0, 0.25, 13)]  # After leaving an epoch with batches in flight.


@pytest.mark.filterwarnings("ignore:With poisson_sampling=False")
def test_fixed_batches_keep_shuffle_and_drop_last():
    loader = data.DataLoader(dataset(), 6, shuffle=True, drop_last=True)
    run = Run(seed=0, loader=loader, poisson_sampling=False).train(6)
    epochs = [[record for draw in run.draws[start : start + 3] for record in draw] for start in (0, 3)]
    assert [len(set(epoch)) for epoch in epochs] == [18, 18] and epochs[0] != epochs[1]

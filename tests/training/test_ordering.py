"""A logical batch is put in order of length, which spares padding and changes no sum."""

import datasets
import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Subset

import dpgrad
from dpgrad.mechanism import shares
from dpgrad.mechanism.sampling import LogicalBatch
from tests.support import layouts, loops
from tests.support.ranks import run_on_ranks
from tests.support.tiny import Net

LENGTHS = np.random.default_rng(0).integers(20, 100, 512).tolist()


class Computed(torch.utils.data.Dataset):
    def __init__(self, records):
        self.records, self.fetched = records, 0

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        self.fetched += 1
        return self.records[index]


def records(lengths=LENGTHS):
    return [{"ids": [1 + (place + at) % 9 for at in range(length)]} for place, length in enumerate(lengths)]


def padded(items):
    return {"ids": torch.nn.utils.rnn.pad_sequence([torch.as_tensor(item["ids"]) for item in items], True)}


def bag(masked=True):
    def forward(s, ids):
        values = s.table(ids)
        return (values * (ids > 0)[..., None]).sum(1) if masked else values.mean(1)

    torch.manual_seed(0)
    return Net(forward, table=torch.nn.Embedding(10, 3)).double()


def loss(model, batch):
    return model(batch["ids"]).square().mean()


def loader_over(dataset, model=None, batch_size=256, workers=0, **options):
    model = model or bag()
    return dpgrad.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.0),
        data_loader=DataLoader(dataset, batch_size, collate_fn=padded, num_workers=workers),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        max_physical_batch_size=16,
        **options,
    )[2]


def padding_in(loader):
    batches = [np.asarray(batch["ids"]) for batch in loader]
    return sum((ids == 0).sum() for ids in batches) / sum(ids.size for ids in batches)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (list, {"workers": 1}),
        (Computed, {}),
        (datasets.Dataset.from_list, {}),
        (lambda own: Subset(datasets.Dataset.from_list(own), torch.arange(400)), {}),
        (list, {"user_ids": list(range(512)), "max_records_per_user": 1}),
    ],
)
def test_little_is_padding(kind, options):
    assert padding_in(loader_over(kind(records()), **options)) < 0.07


def test_a_record_is_measured_once_and_pictures_or_sounds_are_not_read_twice():
    text, sounds = Computed(records()), Computed([{"ids": torch.ones(length)} for length in LENGTHS])
    for dataset, extra in ((text, 512), (sounds, 1)):
        loader = loader_over(dataset, batch_size=512)
        dataset.fetched = 0
        assert [sum(1 for _ in loader) for _ in range(2)] == [32, 32]
        assert dataset.fetched == 2 * 512 + extra


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_records_that_cannot_be_measured_stay_as_they_come():
    nested = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])
    assert (
        padding_in(loader_over([record | {"other": nested} for record in records()[:64]], batch_size=64))
        > 0.2
    )


def test_records_that_workers_compute_are_left_to_them():
    dataset = Computed(records())
    loader = loader_over(dataset, workers=1)
    dataset.fetched = 0
    assert padding_in(loader) > 0.2 and dataset.fetched == 0


@loops.in_both_loops
def test_the_sum_is_the_same(loop):
    assert not loops.assert_as_alone(
        loop, loss, records(LENGTHS[:9]), bag(), collate=padded, max_physical_batch_size=3
    )


def test_the_checks_see_the_most_padding_first():
    first, *others = (np.asarray(batch["ids"]) for batch in loader_over(records(), batch_size=512))
    assert first.shape[1] == max(LENGTHS) and np.count_nonzero(first, 1).min() == min(LENGTHS)
    assert [ids.shape[1] for ids in others] == sorted((ids.shape[1] for ids in others), reverse=True)


@loops.in_both_loops
def test_the_checks_see_padding_though_records_of_one_length_fill_microbatches(loop):
    program = loops.Program(
        loop, records([9] * 6 + [2] * 3), bag(masked=False), collate=padded, max_physical_batch_size=3
    )
    with pytest.raises(dpgrad.PrivacyError, match="padded"):
        program.train(loss)


@given(st.lists(st.integers(1, 5), max_size=40), st.integers(1, 4), st.integers(1, 6), st.booleans())
def test_each_record_lands_in_one_microbatch(lengths, ranks, limit, together):
    def measured(own):
        return [lengths[record] for record in own]

    found = []
    for rank in range(ranks):
        batch = LogicalBatch(None, np.arange(len(lengths)), None, "", 0)
        for _ in range(together * (1 + rank)):  # A batch that is run again is put in order again.
            shares.put_in_order(batch, measured, ranks)
        found += [
            r
            for share in shares.shares(batch, rank, ranks, limit, None if together else measured)
            for r in share.records
        ]
    assert sorted(found) == list(range(len(lengths)))


def check_ranks():
    work = [None, None]
    loader = loader_over(records([90, 10] * 32), layouts.ddp(bag()), batch_size=64)
    dist.all_gather_object(work, [batch["ids"].numel() for batch in loader])
    assert work[0] == work[1]
    for kind in (list, Computed):
        program = loops.Program(
            loops.UPDATES,
            kind(records(LENGTHS[:9])),
            layouts.ddp(bag()),
            collate=padded,
            max_physical_batch_size=2,
        )
        expected = loops.as_alone(bag(), loss, records(LENGTHS[:9]), padded)
        torch.testing.assert_close(program.train(loss).sums, [expected])
    other = records(LENGTHS[:9])[:: -1 if dist.get_rank() else 1]
    with pytest.raises(dpgrad.PrivacyError, match="the same records"):
        loops.Program(loops.UPDATES, other, layouts.ddp(bag()), collate=padded).train(loss)


def test_ranks_get_equal_work():
    run_on_ranks(check_ranks, 2)

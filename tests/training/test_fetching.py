"""A data set's `__getitems__` may return a whole batch."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import data

import dpgrad
from dpgrad.training.fetching import Fetcher, Request
from tests.support import reference


class Whole(data.Dataset):
    def __init__(self, count, kind):
        self.tensors, self.kind = (
            {"x": torch.randn(count, 3).double(), "y": torch.randn(count, 1).double()},
            kind,
        )

    def __len__(self):
        return len(self.tensors["x"])

    def __getitems__(self, indices):
        batch = {name: tensor[indices] for name, tensor in self.tensors.items()}
        return batch if self.kind is dict else self.kind(batch.values())


def named(batch):
    return batch if isinstance(batch, dict) else dict(zip("xy", batch, strict=True))


def loss_of(model, batch):
    return F.mse_loss(model(batch["x"]), batch["y"])


@pytest.mark.parametrize("kind", [tuple, list, dict])
@pytest.mark.parametrize("count", [2, 7])
@pytest.mark.parametrize(
    "options",
    [{}, {"max_physical_batch_size": 4, "pad_batches": True}, {"max_records_per_user": 2}],
    ids=["plain", "padded", "users"],
)
def test_a_step_equals_the_loop_over_records(kind, count, options):
    dataset, plain, engine = Whole(count, kind), nn.Linear(3, 1).double(), dpgrad.PrivacyEngine()
    expected = reference.clipped_sum(reference.record_gradients(plain, loss_of, dataset.tensors), 0.5)
    if "max_records_per_user" in options:  # Each user has their record twice.
        dataset.tensors = {name: values.repeat(2, 1) for name, values in dataset.tensors.items()}
        options = options | {"user_ids": [*range(count)] * 2}
    model, optimizer, loader = engine.make_private(
        module=plain,
        optimizer=torch.optim.SGD(plain.parameters(), lr=0),
        data_loader=data.DataLoader(dataset, count, collate_fn=named),
        noise_multiplier=0,
        max_grad_norm=0.5,
        **options,
    )
    for batch in loader:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
    reference.assert_close({name: count * g for name, g in reference.gradients_of(plain).items()}, expected)
    assert engine.report(1e-5)["loss_checked"]


def test_a_worker_reaches_the_data_set_that_it_fetches_from():
    fetcher = pickle.loads(pickle.dumps(Fetcher(Whole(4, tuple), named, None)))
    fetcher.tensors = {name: 0 * tensor for name, tensor in fetcher.tensors.items()}
    assert fetcher[Request([0, 1, 2], b"seed")].batch["x"].equal(torch.zeros(3, 3))

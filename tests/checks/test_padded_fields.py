"""A record with two padded fields, which may be equally wide."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from tests.checks.test_lengths import assert_as_alone, assert_refused, texts
from tests.support.tiny import Net


def pairs(lengths):
    return list(zip(*(texts(side, own) for side, own in enumerate(zip(*lengths, strict=True))), strict=True))


def collate(items):
    batch = {}
    for name, own in zip("ab", zip(*items, strict=True), strict=True):
        ids = pad_sequence(own, True)
        batch |= {name: ids, f"{name}_types": torch.zeros_like(ids), f"{name}_mask": ids != 0}
        batch[f"{name}_lengths"] = torch.tensor([len(one) for one in own])
    return batch


def field(batch, name, how):
    ids, types, mask = batch[name], batch[f"{name}_types"], batch[f"{name}_mask"]
    if how == "by lengths":
        mask = torch.arange(ids.shape[1]) < batch[f"{name}_lengths"][:, None]
    if how == "shifted":
        return ids[:, :-1], types[:, :-1], mask[:, 1:]
    return ids, types, mask.long() if how == "integers" else mask


def towers(masked=(True, True)):
    def forward(self, *fields):
        total = 0
        for (ids, types, mask), keeps in zip(fields, masked, strict=False):
            values = self.table(ids + types).cumsum(1).tanh()
            total = total + (values * mask[..., None] if keeps else values).sum(1)
        return total

    torch.manual_seed(0)
    return Net(forward, table=nn.Embedding(40, 3)).double()


def loss_for(how, joined):
    def loss(model, batch):
        first, second = (field(batch, name, how) for name in "ab")
        return F.softplus(model(first, second) if joined else model(first) - model(second)).mean()

    return loss


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize("how", ["booleans", "integers", "by lengths", "shifted"])
@settings(max_examples=10)
@given(lengths=st.lists(st.tuples(st.integers(4, 7), st.integers(4, 7)), min_size=2, max_size=3))
@example(lengths=[(6, 5), (4, 6)])
@example(lengths=[(3, 5), (6, 4)])
@example(lengths=[(4, 5), (4, 4), (5, 4)])  # One record is padded alike in both.
@example(lengths=[(6, 3), (5, 6), (2, 4), (4, 6)])
def test_each_field_has_its_own_padding(lengths, how, joined):
    # A single pad is shifted away, and a mask that is one narrower could be shifted. Neither can be tried.
    if how == "shifted" or (how == "by lengths" and joined):
        lengths = [(2 * first, 2 * second) for first, second in lengths]
    assert_as_alone(towers(), loss_for(how, joined), pairs(lengths), collate)


@pytest.mark.parametrize("masked", [(True, False), (False, True)])
@pytest.mark.parametrize("lengths", [[(6, 6), (3, 4)], [(6, 6), (4, 3)], [(6, 5), (4, 4)]])
def test_a_model_that_ignores_one_fields_mask_is_refused(lengths, masked):
    assert_refused(towers(masked), loss_for("booleans", True), pairs(lengths), collate)

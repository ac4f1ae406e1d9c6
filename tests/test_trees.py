"""Batches and records of the users' own classes keep their class and their attributes."""

import collections
import sys

import pytest
import torch

from dpgrad import trees
from tests.checks.test_rows import Attributes, Both, Noted

Pair = collections.namedtuple("Pair", "x count")
KINDS = [Both, Attributes, Noted, Pair]


@pytest.mark.parametrize("beside", [None, sys.stdout], ids=["alone", "beside a file"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_copy_shares_no_tensor(kind, beside):
    x = torch.ones(3)
    made = trees.copied({"own": kind(x, 3), "other": beside})["own"]
    x.zero_()
    assert type(made) is kind and made.x.tolist() == [1, 1, 1]


@pytest.mark.parametrize("kind", KINDS)
def test_tensors_are_replaced_in_a_copy(kind):
    original = kind(torch.ones(3), 3)
    made = trees.with_tensors(torch.neg, original)
    assert type(made) is kind and (made.x.sum(), original.x.sum()) == (-3, 3)


def test_torchs_named_results_keep_their_names():
    assert trees.with_tensors(torch.neg, torch.ones(2, 3).max(1)).values.tolist() == [-1, -1]

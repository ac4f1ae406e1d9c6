"""Users, and records with several rows, in each parallel layout."""

import pytest
import torch.distributed as dist

from dpgrad import PrivacyError
from tests.support import layouts, models, reference, units
from tests.support.pairwise import pairwise
from tests.support.ranks import run_on_ranks


def check_units(*names):
    cuts = [{}, {"max_physical_batch_size": 4, "strategy": "two_pass"}]
    pairs = units.stacked(models.tokens(5, 4), models.tokens(5, 4, seed=1))
    for name, loss, cut in pairwise(names, [None, units.flattened_views, units.joined_pairs], cuts):
        options = {"parallelise": layouts.ALL[name], **cut}
        if loss is None:
            units.assert_exact(models.one_block(), models.own_loss, models.tokens(12, 4), **options)
        else:
            reference.assert_exact(models.one_block(), loss, pairs, **options)


def check_one_user_and_other_ids():
    """A rank then has no user at all."""
    for parallelise in (layouts.ddp, layouts.by_block):
        units.assert_exact(
            models.one_block(), models.own_loss, models.tokens(3), [7] * 3, parallelise=parallelise
        )
    ids = units.IDS[::-1] if dist.get_rank() else units.IDS
    with pytest.raises(PrivacyError, match="ranks disagree.*user_ids"):
        units.assert_exact(
            models.one_block(), models.own_loss, models.tokens(12), ids, parallelise=layouts.ddp
        )


def check_two_ranks():
    check_units("ddp", "by_block", "tensor", "sequence")
    check_one_user_and_other_ids()


def test_two_ranks():
    run_on_ranks(check_two_ranks, 2)


def test_four_ranks():
    run_on_ranks(check_units, 4, *layouts.ON_FOUR)

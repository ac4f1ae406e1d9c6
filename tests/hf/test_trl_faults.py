"""Breaks the TRL trainers on purpose, and sees that a test notices."""

import pytest

from dpgrad.hf import trl_refusals, trl_trainers
from dpgrad.hf.metrics import LogFilter
from dpgrad.hf.scoring import Scores
from tests.hf import test_leaving, test_reward, test_trl
from tests.test_planted_faults import assert_caught

long_record = test_trl.test_one_long_record_among_short_ones_moves_the_sum_by_at_most_the_bound

FAULTS = {
    "the batch's tokens divide the loss": (
        *(
            Scores.record_means,
            "self.label_mask.sum(1)",
            "self.label_mask.sum(1).float().mean()",
        ),
        lambda folder: long_record(folder, "sft"),
    ),
    "any metric is logged": (
        *(LogFilter.apply, "or not is_safe", ""),
        test_leaving.test_what_a_subclass_logs_in_training_is_dropped_with_one_warning,
    ),
    "a long pair is dropped": (
        *(trl_trainers._PrivateTRL._prepare_dataset, "Dataset.filter = _same", "pass"),
        lambda folder: test_reward.test_a_long_pair_is_dropped_only_from_public_evaluation_records(
            folder, True
        ),
    ),
    "a long pair has a gradient": (
        *(trl_trainers._is_blank, "chosen == rejected", "chosen != rejected"),
        lambda folder: test_reward.test_a_pair_above_max_length_stays_and_has_no_gradient(folder, None),
    ),
    "packing is let through": (
        *(trl_refusals.in_arguments, '("packing", "padding_free")', "()"),
        lambda folder: test_trl.test_options_are_refused_by_name(
            folder, "sft", "packing", {"packing": True, "packing_strategy": "wrapped"}
        ),
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_caught(tmp_path, name):
    *fault, test = FAULTS[name]
    assert_caught(*fault, lambda: test(tmp_path))

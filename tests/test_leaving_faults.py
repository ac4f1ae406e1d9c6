"""Breaks the noised metrics and the history's roads on purpose, and sees that a test notices."""

import pytest

from dpgrad import marks
from dpgrad.checkpoint import folders, roads
from dpgrad.checks.flow import pooling
from dpgrad.checks.probe import kept
from dpgrad.lightning.logs import Logs
from dpgrad.mechanism.metrics import Meter
from dpgrad.mechanism.release import release
from dpgrad.training import evaluation, overlap
from tests.checkpoint import test_roads
from tests.hf import test_leaving as in_trainers
from tests.lightning import test_leaving as in_lightning
from tests.test_planted_faults import assert_caught
from tests.training import test_evaluation, test_metrics

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def cost(_):
    test_metrics.test_the_gradient_and_the_metrics_together_cost_what_is_accounted({})


def bounded(_):
    test_metrics.test_one_unit_moves_each_sum_by_its_bound_at_most.hypothesis.inner_test([1.0], 99.0, True)


def noised(_):
    test_evaluation.test_the_noise_is_the_standard_error_and_is_accounted()


# Each test runs unbroken in its own file.
FAULTS = {
    "the metrics have too little noise": (Meter.noised, "share**0.5", "share**0.4", cost),
    "steps share the metrics' noise": (Meter.noised, '("metrics", stream)', '"metrics"', cost),
    "a loss is not clipped": (Meter.noised, ".clamp(-1, 1)", "", bounded),
    "the gradient does not pay": (
        *(release, "noise_multiplier *= MORE_NOISE", "pass"),
        lambda _: test_metrics.test_the_gradient_has_that_much_more_noise_than_in_a_plain_loop(),
    ),
    "padding moves the others' losses": (
        *(pooling.note, "made.past |= Past.COUNTS_PADDING", "pass"),
        lambda _: test_metrics.test_padding_that_has_a_value_makes_units_run_alone(
            "a term without a gradient"
        ),
    ),
    "an evaluation is not clipped": (
        *(evaluation.evaluate, ".clip(-1, 1)", ""),
        lambda _: test_evaluation.test_each_value_is_clipped_and_each_user_counts_once(),
    ),
    "an evaluation has half its noise": (
        evaluation.evaluate,
        "total)], noise_multiplier",
        "total)], 2.5",
        noised,
    ),
    "evaluations are taken for one": (
        evaluation.evaluate,
        "ledger.spend(",
        "ledger.steps or ledger.spend(",
        noised,
    ),
    "equal records are not compared": (
        *(overlap.shared_records, "set(_digests(theirs))", "set()"),
        lambda _: test_evaluation.test_shared_records_are_found_by_place_and_by_value(),
    ),
    "a saved state dict has no history": (
        *(marks._OfTensors.__reduce__, "list(self)", "[]"),
        lambda _: test_roads.test_a_state_dict("saved"),
    ),
    "merging drops the history": (
        *(roads._merge, "marks.on(tuner)", "[]"),
        test_roads.test_an_adapter_and_its_merging,
    ),
    "a report leaves out the weights beside it": (
        *(folders._covering, "if not others", "if True"),
        test_roads.test_a_report_covers_the_weights_that_stay_in_its_folder,
    ),
    "kept records are pickled": (
        *(kept._Without.__call__, " | self.blanks(state)", ""),
        lambda _: test_roads.test_records_that_a_model_keeps_stay_out_of_its_pickles(),
    ),
    "a trainer's loss has no noise": (
        *(Meter.noised, ".add_(noises)", ""),
        lambda folder: in_trainers.test_no_entry_of_a_file_or_a_log_shows_a_record(folder, "plain", 0.0),
    ),
    "Lightning logs what a hook gives it": (
        *(Logs.passes, "if self._is_ours", "if True"),
        in_lightning.test_no_entry_of_a_file_or_a_log_shows_a_record,
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_caught(tmp_path, name):
    *fault, test = FAULTS[name]
    assert_caught(*fault, lambda: test(tmp_path))

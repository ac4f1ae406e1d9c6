"""Breaks the mechanism on purpose, one line at a time, and sees that a test notices."""

import contextlib
import functools
import inspect
import types

import pytest
import torch
from hypothesis import Phase

from dpgrad import PrivacyError, errors, searching
from dpgrad.accounting import auditing, groups, rdp, window
from dpgrad.checkpoint import earlier
from dpgrad.checks import matching, outputs, owned_loss, plain_loop
from dpgrad.checks.collation import Collation
from dpgrad.checks.flow import (
    by_place,
    calls,
    constants,
    follower,
    over_padding,
    places,
    random_draws,
    recipes,
    verdict,
    weights,
)
from dpgrad.checks.forward_passes import ForwardPasses
from dpgrad.checks.matching import Match
from dpgrad.checks.owned_loss import OwnedLoss
from dpgrad.checks.passes import Passes
from dpgrad.checks.placing import Placing
from dpgrad.checks.probe.contagion import Contagion
from dpgrad.checks.probe.plan_cache import PlanCache
from dpgrad.checks.probe.probe import Probe
from dpgrad.checks.probe.trials import Trials
from dpgrad.checks.side_modules import SideModules
from dpgrad.checks.weight_use import WeightUse
from dpgrad.distributed import Topology
from dpgrad.distributed.replicas import Replicas
from dpgrad.forms import measure_together
from dpgrad.forms.head import DELTAS, HeadForm, head_form
from dpgrad.forms.routed import RoutedForm, _Unread
from dpgrad.grad_sample import mean_losses, validator
from dpgrad.grad_sample.batch import Batch
from dpgrad.grad_sample.plan import Plan
from dpgrad.grad_sample.scattered import Scattered
from dpgrad.grad_sample.taps.tap import Taps
from dpgrad.grad_sample.taps.usual import Usual
from dpgrad.kernels import Kernel
from dpgrad.layers import experts
from dpgrad.layers.confirming import Bench
from dpgrad.mechanism import agreement, clipping, noise, sampling, shares
from dpgrad.mechanism.clipped_sum import ClippedSum
from dpgrad.mechanism.ledger import Ledger
from dpgrad.mechanism.noise import IndependentNoise, banded, host
from dpgrad.mechanism.noise.banded import BandedNoise
from dpgrad.mechanism.noise.cycles import InCycles
from dpgrad.mechanism.noise.windowed import WindowedNoise
from dpgrad.mechanism.randomness import Randomness
from dpgrad.mechanism.release import release
from dpgrad.mechanism.sampling import Cyclic
from dpgrad.training import lm_loss, step, two_pass
from dpgrad.training.retries import Retries
from dpgrad.training.secret_seeds import SecretSeeds
from dpgrad.training.step import Stepper
from dpgrad.training.strategy import ByLayer
from tests import test_engine, test_searching
from tests.accounting import test_auditing, test_groups
from tests.checkpoint import test_provenance
from tests.checks import (
    test_generated_programs,
    test_lengths,
    test_parts,
    test_plain_loops,
    test_probe,
    test_replaced_forwards,
    test_rows,
    test_several_rows,
    test_soundness,
)
from tests.checks.flow import test_losses
from tests.distributed import test_agreement, test_failures, test_layouts, test_traffic
from tests.gpu import test_rounding, test_steps
from tests.layers import test_batch_norm, test_experts, test_look_alikes
from tests.mechanism import test_banded_noise, test_noise, test_sampling, test_windowed_noise
from tests.support import layouts
from tests.support.interpreter import gpu_path
from tests.support.ranks import run_on_ranks
from tests.training import (
    test_careless_user,
    test_held_bytes,
    test_lm_loss,
    test_optimizer,
    test_ordering,
    test_spending,
    test_step,
    test_two_passes,
    test_users,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@contextlib.contextmanager
def planted(function, right, wrong):
    """Meanwhile the function runs with `wrong` in the place of `right` in its source."""
    function = inspect.unwrap(getattr(function, "fget", function))
    original, source = function.__code__, inspect.getsource(function)
    assert source.count(right) == 1, f"{function.__qualname__} no longer reads {right!r}"
    module = inspect.getsource(inspect.getmodule(function)).replace(source, source.replace(right, wrong))
    codes = [compile(module, original.co_filename, "exec")]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    function.__code__ = next(code for code in codes if code.co_qualname == original.co_qualname)
    try:
        yield
    finally:
        function.__code__ = original


def noise_has_its_scale(**options):
    with pytest.MonkeyPatch.context() as patch:
        std = (3**-2 - 5**-2) ** -0.5 / 10 if options else 0.3
        test_optimizer.test_the_noise_is_gaussian_and_has_its_scale(options, std, False, patch)


def case(test, *arguments, **named):
    return functools.partial(test, *arguments, **named)


def with_one_guard(other, test):
    """Where another guard would notice too, the test runs without that one."""

    def run():
        with planted(*other):
            test()

    return run


attributes_unwatched = PlanCache._is_as_checked, "return known is not None", "return True"
skips_unwatched = Passes.before_step, "raise _Skipped(self._skipped())", "pass"
steps_have_fresh_noise = test_optimizer.test_pitfall_the_global_seed_repeats_the_noise
sum_equals_the_loop = case(test_optimizer.test_each_style_equals_the_loop, "flat", "one_pass")
rate_is_right = case(test_sampling.test_records_are_drawn_independently_at_the_rate, 0.25)
rate_is_accounted = case(test_sampling.test_pitfall_the_rate_is_not_batch_size_over_n, 64, 100)
padding_is_left_out = case(test_rows.test_padding_with_a_collate_function_that_sorts, 0, "one_pass")
empty_draws = case(test_optimizer.test_an_empty_draw_is_a_step_of_noise_alone, "flat", 0)
skipping_is_refused = case(
    test_optimizer.test_a_misuse_is_refused_before_anything_changes,
    *(test_optimizer.skipped_microbatch, "Microbatch 2", 2, "one_pass"),
)
places_do_not_count = test_soundness.test_the_rows_places_and_number_never_count
window_is_right = case(test_windowed_noise.test_epsilon_follows_from_the_noise_and_from_who_took_part, 4, 33)
bands_are_right = case(test_banded_noise.test_the_covariance_is_the_strategys, 3, 4)

# The function, what it reads, what it is made to read, and the test that must then fail.
FAULTS = {
    "a head's chunks forget the tied embedding": (
        *(HeadForm._inner, "torch.stack(inners).sum(0)", "0 * inners[0]"),
        case(test_lm_loss.in_small_chunks, test_lm_loss.test_a_step_equals_the_loop, "tied"),
    ),
    "a head's form shares its weight": (
        *(head_form, "weight_VD.clone()", "weight_VD"),
        case(
            test_lm_loss.in_small_chunks,
            test_lm_loss.test_a_weight_that_changes_before_the_step_does_not_change_the_sum,
        ),
    ),
    "the scores are not sealed": (
        *(lm_loss._Scoring._seal, "scores.as_subclass(_Sealed)", "scores"),
        case(test_lm_loss.test_a_model_that_reads_its_logits_only_in_some_calls, lambda s, _: s.weight),
    ),
    "the first microbatch has no padding": (
        *(shares._by_length, "order[-ranks:] + order[:-ranks]", "order"),
        case(test_ordering.test_the_checks_see_the_most_padding_first),
    ),
    "a trial without memory passes": (
        *(errors.raise_if_out_of_memory, "raise error", "pass"),
        case(
            test_probe.test_a_trial_that_ran_out_of_memory_does_not_count_as_passed,
            5,
            1,
            torch.OutOfMemoryError(),
        ),
    ),
    "noise of zero": (
        *(host._add_fast, "radii *= UNIT", "radii *= 2.0**-32"),
        test_noise.test_no_word_gives_noise_of_zero,
    ),
    "bands in the wrong order": (BandedNoise.add, "(row - other - 1)", "(other - row)", bands_are_right),
    "banded noise too small": (BandedNoise.add, "named, 1 / first", "named, 1", bands_are_right),
    "banded noise reused": (BandedNoise.add, '"noise", step', '"noise", 0', bands_are_right),
    "a cycle unpaid": (InCycles.admit, "steps % self._cycle == 0", "steps == self._cycle", bands_are_right),
    "groups sampled above their rate": (
        *(Cyclic.sample, "len(group), self.rate", "len(group), 2 * self.rate"),
        test_banded_noise.test_groups_are_independent_and_sampled_at_the_accounted_rate,
    ),
    "groups dealt out evenly": (
        *(Cyclic._group, "(chances * self.groups)", "np.arange(len(chances))"),
        test_banded_noise.test_a_groups_size_is_binomial,
    ),
    "the sum doubled under bands": (
        *(BandedNoise.add, "total.summed()", "2 * total.summed()"),
        test_banded_noise.test_the_gradient_under_the_noise_is_the_clipped_sum,
    ),
    "groups go by the epoch": (
        *(Cyclic._group, "index.step", "index.position"),
        case(test_banded_noise.test_no_record_comes_twice_within_the_bands, 0),
    ),
    "a batch skipped under bands": (
        *(InCycles.admit, "if logical_batch.index.step !=", "if logical_batch.index.step <"),
        with_one_guard(
            skips_unwatched, test_banded_noise.test_a_skipped_batch_is_refused_and_a_new_loop_goes_on
        ),
    ),
    "a scale changed under bands": (
        *(InCycles.admit, "scale != so_far.scale", "False"),
        case(test_banded_noise.test_the_scale_must_stay, "max_grad_norm"),
    ),
    "a broken correlation goes on": (
        *(Stepper._release, "if source and source.correlation and", "if False and"),
        case(test_banded_noise.test_an_interruption_begins_a_new_cycle, (banded, "noised")),
    ),
    "a cycle's streams reused": (
        *(Ledger._updates, "(self.cycle - 1)", "0"),
        test_banded_noise.test_a_seeded_run_repeats_no_noise_of_a_history_that_it_is_given,
    ),
    "bands forgotten": (
        *(Ledger.note_cycles, "if cycles and", "if False and"),
        test_banded_noise.test_group_epsilon_is_refused_wherever_the_history_goes,
    ),
    "a window's weights in the wrong order": (
        *(WindowedNoise.add, "zip(self._streams,", "zip(self._streams[::-1],"),
        window_is_right,
    ),
    "a window's earlier noise drawn afresh": (
        *(noise.noised, '("window", step, name)', '("window", step, weight, name)'),
        case(test_windowed_noise.test_the_error_of_the_released_noise_is_the_planned_one),
    ),
    "a window's noise reused": (WindowedNoise.add, "= [step, ", "= [0, ", window_is_right),
    "the sum doubled under a window": (
        *(WindowedNoise.add, "*name), total, dtype)", "*name), type(total)(2 * total.summed()), dtype)"),
        test_windowed_noise.test_the_gradient_under_the_noise_is_the_clipped_sum,
    ),
    "a trial's weights moved wrongly": (
        *(searching._TrialEngine._own_weights, "tensor.data = data", "tensor.data = 2 * data"),
        test_searching.test_a_trials_step_equals_the_loop_over_single_records,
    ),
    "a window scaled for one epoch": (window._worst_case, ".cumsum(0)", "", window_is_right),
    "a window goes on past its plan": (
        *(InCycles.admit, "in (0, self._longest)", "== 0"),
        test_windowed_noise.test_steps_beyond_the_plan_begin_afresh,
    ),
    "another key's bins go on in a paid epoch": (
        *(InCycles.admit, "so_far.key_name != logical_batch.key_name", "False"),
        test_windowed_noise.test_a_forked_process_has_other_bins_and_pays_for_them,
    ),
    "metrics begin inside a window's run": (
        *(WindowedNoise.admit, "if metered != self.stretch.metered", "if False"),
        test_windowed_noise.test_a_change_of_the_loops_form_is_refused,
    ),
    "a search's choice is free": (
        *(rdp._selection, "(alphas - 1) * trials * bounds + ", ""),
        test_searching.test_one_epsilon_covers_the_search_and_goes_with_the_weights,
    ),
    "a search's trials may differ": (
        *(searching._Rule.require_same, "if plan != self.plan", "if False"),
        test_searching.test_candidates_that_plan_other_steps_are_refused_before_they_train,
    ),
    "a search's trials share their weights": (
        *(searching._TrialEngine._own_weights, "tensor.data = data", "pass"),
        lambda: test_searching.test_a_new_model_over_the_callers_memory_trains_a_copy(torch.zeros(1, 1)),
    ),
    "a search's trials follow the program's seed": (
        *(
            searching.search,
            'seeded(device, generators_of([]), secret.seed("trial", number))',
            "torch.enable_grad()",
        ),
        test_searching.test_the_programs_seed_shows_no_trials_place,
    ),
    "an early stop makes a search cheaper": (
        *(searching._Rule.tried, "range(count)", "range(0)"),
        test_searching.test_a_winner_that_stopped_early_pays_for_the_whole_plan,
    ),
    "a search has a fixed number of trials": (
        *(searching._drawn, "math.log(uniforms(1)[0])", "-1"),
        test_searching.test_the_number_of_trials_is_poisson_and_the_picks_are_uniform,
    ),
    "an earlier unit forgotten": (
        *(earlier.spent_by, 'report.get("max_records_per_user")', "1"),
        test_provenance.test_records_and_users_do_not_add_up,
    ),
    "an audit's trials uncorrected": (
        *(auditing.audit, "/ len(trials)", ""),
        test_auditing.test_searching_costs_some_of_the_bound,
    ),
    "noise halved": (release, "clipping.bound / total", "clipping.bound / 2 / total", noise_has_its_scale),
    "noise skipped": (IndependentNoise.add, "named, std,", "named, 0,", noise_has_its_scale),
    "noise ignores the bound": (release, "* clipping.bound / total", "/ total", noise_has_its_scale),
    "noise reused by steps": (IndependentNoise.add, '"noise", step', '"noise", 0', steps_have_fresh_noise),
    "noise reused by parameters": (
        Randomness.seeds,
        "repr(name)",
        "repr(name[0][0][:2])",
        test_optimizer.test_equal_layers_have_their_own_noise,
    ),
    "noise ignores the key": (Randomness.seeds, "key=key, ", "", steps_have_fresh_noise),
    "noise reused after a fork": (
        *(Randomness._secret, "self._process != os.getpid()", "False"),
        case(test_spending.test_a_forked_process_has_its_own_noise_and_draws, None),
    ),
    "votes without noise": (
        *(release, "(stream, votes_std, by.randomness)", "(stream, 0, by.randomness)"),
        test_optimizer.test_the_adaptive_count_has_the_noise_that_is_accounted,
    ),
    "votes not paid for": (
        *(release, "noise_multiplier, votes_std =", "_, votes_std ="),
        case(noise_has_its_scale, clipping="adaptive", unclipped_num_std=2.5),
    ),
    "bound doubled": (
        clipping.clip_factors,
        "(bound / norms_B)",
        "(2 * bound / norms_B)",
        sum_equals_the_loop,
    ),
    "rate off by one": (
        sampling.Poisson.rate,
        "population.size",
        "population.size.__sub__(1)",
        rate_is_accounted,
    ),
    "drawn above the rate": (sampling.Poisson.sample, "self.rate,", "1.1 * self.rate,", rate_is_right),
    "gaps off by one": (sampling.poisson_sample, "[], -1.0", "[], 0.0", rate_is_right),
    "one draw for ever": (sampling.Poisson.sample, "index.number", "index.position", rate_is_right),
    "microbatches overlap": (
        *(shares.shares, "own[len(own) * part // parts :", "own[:"),
        case(test_rows.test_copying_one_batch_ahead, "clone", {"max_physical_batch_size": 2}),
    ),
    "padding counted": (
        ForwardPasses._new_batch,
        "indices, found.real, ",
        "indices, None, ",
        padding_is_left_out,
    ),
    "padding comes first": (
        *(
            Collation.__call__,
            "[row % len(items) for",
            "[max(row - (self._rows or len(items)) + len(items), 0) for",
        ),
        padding_is_left_out,
    ),
    "an empty draw's filler counted": (
        ForwardPasses._new_batch,
        "indices, found.real, ",
        "indices, None, ",
        empty_draws,
    ),
    "reordering not followed": (
        *(matching.match, "(codes >> 1).tolist()", "range(rows)"),
        case(
            test_rows.test_rows_are_followed_when_the_loop_reorders_them, lambda x: x[torch.randperm(6)], None
        ),
    ),
    "step unrecorded": (
        *(Ledger.spend, "self.accountant.step(", "dict("),
        case(test_engine.test_the_report_says_what_was_done),
    ),
    "recorded at half the rate": (
        release,
        "batch.sampling.rate",
        "batch.sampling.rate / 2",
        rate_is_accounted,
    ),
    "budget ignored": (
        *(release, "ledger.require_budget(noise_multiplier, rate)", "pass"),
        case(test_engine.test_pitfall_training_past_the_plan, "rdp", {"steps": 5}, 5),
    ),
    "draw released twice": (
        *(release, "logical_batch.is_released = True", "pass"),
        case(test_optimizer.test_a_batch_is_not_stepped_on_twice, False, "one_pass"),
    ),
    "microbatch skipped": (ClippedSum.admit, "!= (self.added, self.parts)", "is ...", skipping_is_refused),
    "a loop that never ends a draw goes on": (
        *(Passes.begin, "self._restarts > 1", "False"),
        case(test_plain_loops.test_a_new_iterator_for_each_step_is_refused_with_microbatches, "one_pass"),
    ),
    "spending forgotten": (
        *(Ledger.inherit, "spent.streams or spent.history", "False"),
        test_spending.test_a_notebook_cell_that_is_run_again,
    ),
    "second pass trusted": (
        *(two_pass._differ, "if not second or", "if second or"),
        case(test_two_passes.test_a_block_that_does_not_repeat_itself_is_refused, "generator", 4),
    ),
    "each layer gets the whole bound": (
        *(ClippedSum.weigh, "indices, len(self.indices),", "indices, len(indices),"),
        test_held_bytes.test_per_layer_bounds_cover_both_uses_of_a_weight_and_both_backward_passes,
    ),
    "a late gradient is dropped": (
        *(ByLayer.__call__, "self._batch.refuse_late(index)", "pass"),
        test_held_bytes.test_a_second_gradient_for_a_layer_that_is_clipped_already_is_refused,
    ),
    "a partial second pass trusted": (
        *(two_pass._differ, "if not second or", "if second or"),
        test_held_bytes.test_a_part_that_does_not_repeat_itself_is_refused,
    ),
    "an expert's padding counted": (
        *(RoutedForm._segments, ".index_fill_(0, beyond_NT.flatten().nonzero()[:, 0], 0)", ""),
        case(test_experts.test_a_users_own_stack_takes_the_rule, False, 4),
    ),
    "a capacity is overlooked": (
        *(experts.stacked_experts, " and _takes_a_crowd(layer, narrow, width)", ""),
        test_experts.test_experts_with_a_capacity_that_no_batch_has_reached_yet_do_not_take_the_rule,
    ),
    "a look-alike is believed": (
        *(Bench.confirms, "error <= 1e-5", "True"),
        case(test_look_alikes.test_another_formula_does_not, "capped"),
    ),
    "a changed setting is not noticed": (
        *(Plan.with_other_settings, "not setting.holds", "False"),
        with_one_guard(
            attributes_unwatched,
            case(test_look_alikes.test_a_layer_whose_setting_changes_is_recognised_again, "on the layer"),
        ),
    ),
    "changed forward not noticed": (
        *(Taps.restore, "return changed", "return False"),
        with_one_guard(
            (PlanCache.after_forward, "if now.on_any_rank(is_new)", "if False"),
            test_replaced_forwards.test_a_new_forward_is_checked_like_the_first,
        ),
    ),
    "a coupling loss passes": (
        *(verdict.on, "trace.worst == COUPLED and", "False and"),
        case(
            test_losses.test_a_loss_that_couples_records_is_refused_whatever_the_batch_holds,
            "root_of_the_mean",
        ),
    ),
    "a value that left torch is forgotten": (
        *(constants.note_value, "caller, scope =", "return\n    caller, scope ="),
        case(
            test_soundness.test_a_value_that_went_through_python_moves_no_other_record,
            test_soundness.turned_by_a_tensor,
            None,
            "plain",
        ),
    ),
    "a changed recipe passes": (
        *(plain_loop.PlainLoop._through_python, "if last is not None and compared", "if False"),
        case(test_losses.test_a_loss_that_goes_by_the_batch_outside_torch_is_refused, "a branch"),
    ),
    "a branch runs in whole microbatches": (
        *(owned_loss._through_python, "if scope.branch is not None", "if False"),
        case(
            test_soundness.test_a_value_that_went_through_python_moves_no_other_record,
            test_soundness.damped_lines_later,
            None,
            "updates",
        ),
    ),
    "a doubtful loss runs in whole microbatches": (
        *(
            OwnedLoss.verdict,
            "if not self.one_unit and (unproven := traced",
            "if False and (unproven := traced",
        ),
        case(test_step.test_a_loss_that_cannot_be_followed_equals_the_reference, "a backward of its own"),
    ),
    "a constant may go by the rows' places": (
        *(by_place.differs_by_record, "return not bool(", "return False and bool("),
        case(places_do_not_count, "a ramp"),
    ),
    "some rows may be treated in another way": (
        *(by_place.unproven_behind, "if records != everyone", "if False"),
        case(places_do_not_count, "halves of two tensors"),
    ),
    "the number of rows may count": (
        *(recipes.Recipe.by_rows, "if values and", "if False and"),
        case(
            test_soundness.test_no_step_that_computes_with_the_number_of_rows_keeps_a_finite_epsilon, "a root"
        ),
    ),
    "an index may go by the number of rows": (
        *(recipes.Recipe.by_rows, "if not (mine <= theirs", "if False and not (mine <= theirs"),
        case(
            test_soundness.test_no_step_that_computes_with_the_number_of_rows_keeps_a_finite_epsilon,
            "an index",
        ),
    ),
    "a truth value is no number": (
        *(constants.uses_of, "and number not in computed", ""),
        case(test_soundness.test_a_truth_value_is_a_number_like_any_other, "the loss times it", "plain"),
    ),
    "any number nearby is a literal": (
        *(constants._is_literal, "(scope.left is None or caller is not frame)", "True"),
        case(test_soundness.test_a_truth_value_is_a_number_like_any_other, "a float of it", "plain"),
    ),
    "a count passes for a size": (
        *(constants._is_size, "scope.widths if cuts else", "scope.widths if False else"),
        case(test_soundness.test_sizes_and_text_leave_torch_as_values_do, "the classes that occur", "plain"),
    ),
    "an early change leaves the first step alone": (
        *(plain_loop.PlainLoop._through_python, "self._sizes.total() < _ENOUGH", "False"),
        test_soundness.test_a_recipe_that_changes_early_leaves_the_first_step_no_finite_epsilon,
    ),
    "a recipe has no functions": (
        *(recipes.Recipe.beyond, "use.call == known.call and", ""),
        case(test_soundness.test_what_a_truth_value_chooses_belongs_to_the_recipe, "a function"),
    ),
    "a factor passes for a weight": (
        *(recipes.uses_behind, "known in bent", "False"),
        case(places_do_not_count, "inputs over the rows"),
    ),
    "a first step has its epsilon at once": (
        *(release, "if total.unconfirmed:", "if False:"),
        test_soundness.test_it_has_no_finite_epsilon_wherever_it_goes,
    ),
    "a caught assertion is no branch": (
        *(places.only_asserts, "return not any(", "return True or any("),
        case(test_soundness.test_an_assertion_that_is_caught_is_a_branch, "plain"),
    ),
    "the user's generator draws by row": (
        *(random_draws.is_secret, "return scope.rows_read is not None and", "return False and"),
        test_soundness.test_draws_by_row_from_a_generator_of_the_users_are_secret_and_its_others_stay,
    ),
    "a weight of 1 / rows is rounded": (
        *(calls._boost, "if scope.boost and not leaves", "if False"),
        case(test_soundness.test_the_number_of_rows_rounds_no_other_records_gradient, 1000, "plain"),
    ),
    "a sum is read as a mean": (
        *(Probe._tell_sums_from_means, "if not scalars or", "if True or"),
        case(test_soundness.test_a_models_summed_loss_is_read_as_a_sum_under_autocast, 400, "plain"),
    ),
    "a teacher runs untried": (
        *(SideModules._unwatched, "if live or not (vouched or", "if live or not (True or"),
        case(test_soundness.test_a_helpers_batch_norm_is_refused_in_training_mode, "teacher", False, "plain"),
    ),
    "a loss may keep state": (
        *(OwnedLoss.by_dry_runs, "first.differs_from(second)", "False"),
        case(test_step.test_a_loss_that_keeps_state_is_refused, test_step.counting, 1),
    ),
    "a mixing collate function passes": (
        *(Placing._misplace, "self._fault(path, COUPLED,", "self._fault(path, own.NOBODY,"),
        case(
            test_soundness.test_a_collate_function_that_mixes_records_is_refused, "class weights", "updates"
        ),
    ),
    "a collate function's buffer is trained on": (
        *(Collation._together, "return trees.copied(self._collate(", "return (self._collate("),
        test_step.test_a_collate_function_may_reuse_its_buffer,
    ),
    "a refusal is passed over": (
        *(step.Updates._require, "if verdict.refusal", "if False"),
        case(test_step.test_a_loss_that_keeps_state_is_refused, test_step.counting, 1),
    ),
    "a retry keeps whole microbatches": (
        *(shares.single_units, "ranks, 1)\n", "ranks, None)\n"),
        case(places_do_not_count, "a ramp"),
    ),
    "a plain loop may be unproven": (
        *(Stepper._require_sound, "if verdict.unproven", "if False"),
        case(test_losses.test_a_loss_that_goes_by_the_batch_outside_torch_is_refused, "a branch"),
    ),
    "dropout follows the program's seed": (
        *(SecretSeeds.secret, "if self._inside:", "if True:"),
        case(
            test_soundness.test_random_draws_come_from_the_key_whatever_seed_the_program_set,
            "dropout",
            "plain",
        ),
    ),
    "a changed attribute goes unseen": (
        *attributes_unwatched,
        case(
            test_soundness.test_a_model_that_begins_to_mix_is_refused_at_that_step,
            test_soundness.by_attribute,
            9,
            "updates",
        ),
    ),
    "unsound steps keep their epsilon": (
        *(PlanCache._blaming, "earlier=earlier_steps", "earlier=False"),
        case(test_soundness.test_mixing_that_only_a_later_check_finds_leaves_no_finite_epsilon, "plain"),
    ),
    "a batch may be skipped": (
        *skips_unwatched,
        case(test_soundness.test_skipping_a_batch_is_refused_before_the_next_update, False),
    ),
    "a sum passes for a mean": (
        *(weights.judged, "if needed and memory.rows_vary and", "if False and"),
        case(test_losses.test_a_loss_that_couples_records_is_refused_whatever_the_batch_holds, "a_sum"),
    ),
    "targets are counted over the batch": (
        *(mean_losses.per_record, "counts_B.clamp(min=1)", "counts_B.double().mean()"),
        case(test_losses.test_torchs_means_are_taken_per_record, "flattened", {"strategy": "one_pass"}),
    ),
    "a loss that is vouched for is reported as checked": (
        *(release, "if total.vouched", "if False"),
        case(
            test_losses.test_a_loss_that_is_vouched_for_trains_and_the_report_says_so, "labels through NumPy"
        ),
    ),
    "a returned parameter is averaged": (
        *(outputs.pooled_copies_expanded, "if path in call.plan.outputs", "if True"),
        case(
            test_losses.test_a_returned_parameter_gets_each_records_own_gradient,
            "by hand",
            (),
            {"strategy": "one_pass"},
        ),
    ),
    "no record is tainted": (
        *(Contagion.refuse_mixing, "if culprit:", "if False:"),
        case(test_probe.test_mixing_is_refused_behind_zeros_and_among_equal_records, "a zero number", True),
    ),
    "checks are never repeated": (
        *(PlanCache.get, "now.step >= 2 * proved.checked_at", "False"),
        test_probe.test_mixing_that_begins_later_is_found_and_checks_grow_rare,
    ),
    "a written weight stays": (
        *(Trials._weights_watched, "changed.copy_(original)", "pass"),
        case(test_probe.test_a_weight_that_is_set_from_the_first_batch_is_refused_and_restored, "NumPy", {}),
    ),
    "a user's records are clipped apart": (
        *(Match.grouping, "None if alone", "None if True"),
        case(test_users.test_a_user_with_half_of_the_data_moves_the_sum_by_the_bound_at_most, {}),
    ),
    "a user brings the same records": (
        *(sampling.LogicalBatch.made.__func__, '"records", index.number', '"records", 0'),
        test_users.test_a_user_with_half_of_the_data_is_drawn_at_the_stated_rate_with_fresh_records,
    ),
    "a user's records are summed": (
        *(Batch.__init__, "scale / count", "scale"),
        case(test_users.test_rows_keep_their_users_when_the_loop_reorders_them, "a permutation"),
    ),
    "a sorting collate function is trusted": (
        *(
            Placing.contents,
            "own.along(order, leaf.whole.shape, leaf.dim)",
            "own.along(sorted(order), leaf.whole.shape, leaf.dim)",
        ),
        case(test_users.test_records_that_are_nearly_equal_are_told_apart, 0.0, 1.0),
    ),
    "records' steps count for users": (
        *(Ledger.require_unit, "!= by_users", "is ..."),
        test_users.test_one_engine_does_not_train_one_model_by_records_and_another_by_users,
    ),
    "rows go to records by their count": (
        *(matching.match, "(codes >> 1).tolist()", "sorted((codes >> 1).tolist())"),
        case(test_several_rows.test_rows_are_followed_however_they_are_made, "cat", "mean"),
    ),
    "a mean over unequal rows passes": (
        *(outputs.means_over_rows, "if call.is_even", "if True"),
        case(test_several_rows.test_a_mean_over_unequal_numbers_of_rows_is_refused, "in the model"),
    ),
    "a group counts as one unit": (
        *(groups.Group._mixture, "return ends / sigma", "return ends * 0.99 / sigma"),
        case(test_groups.test_known_figures, 2, 2, 1.332577, 1.3335, "pld"),
    ),
    "padding is not tested": (
        *(PlanCache._without_padding, "if not wider", "if True"),
        case(test_lengths.test_pooling_must_leave_the_padding_out, False),
    ),
    "a chunk's tokens go to other records": (
        *(Scattered._joined, "places_N[order_N] =", "places_N[np.roll(order_N, 1)] ="),
        case(test_parts.test_parts_train_in_whole_microbatches, "plain", "chunks of tokens"),
    ),
    "a class token is nobody's": (
        *(WeightUse._tapped, "filled or trace_of(like)", "trace_of(like)"),
        case(test_parts.test_coupling_is_refused_with_its_cause, "plain", "through a token of another row"),
    ),
    "a gradient that was not split is released": (
        *(WeightUse._tapped, "call.batch.refuse(fault)", "pass"),
        test_parts.test_a_gradient_that_was_not_split_is_refused_though_the_loss_is_trusted,
    ),
    "a backward between the parts is not seen": (
        *(follower.between_outputs, "outputs or start is loss", "start is loss"),
        case(test_parts.test_what_is_not_shown_runs_one_record_at_a_time, "backward of its own"),
    ),
    "a chunk's padding is not guarded": (
        *(WeightUse._tapped, "trace.has_padding", "False"),
        case(test_parts.test_padding_that_counts_between_the_parts_is_refused, "in chunks", True),
    ),
    "zeros hide in a softmax": (
        *(over_padding._counts_along, "not values.max() < real.max() - _NEGLIGIBLE", "False"),
        case(
            test_parts.test_padding_that_counts_between_the_parts_is_refused, "as zeros in a softmax", False
        ),
    ),
    "a woken BatchNorm stores a batch": (
        *(validator._Guard.__call__, "layer.training and", "False and"),
        case(test_batch_norm.test_a_woken_layer_keeps_nothing_of_a_call_without_gradients, lambda m, x: m(x)),
    ),
}


def on_the_gpu_path(test, *arguments):
    with gpu_path() as device:
        test(device, *arguments)


equal_layers = case(on_the_gpu_path, test_steps.test_equal_layers_that_share_their_launches, 5, 1, 0.5)
ON_THE_GPU_PATH = {
    "the experts' rows go to other records": (
        *(_Unread._by_kernel, "*self._rows, self", "*self._rows[:3], self._rows[3].flip(0), self"),
        case(on_the_gpu_path, test_steps.test_experts, [0, 1, 2]),
    ),
    "a user's rows at an expert are measured apart": (
        *(_Unread._grouped, "self._rows[3] // size", "self._rows[3] % size"),
        case(on_the_gpu_path, test_steps.test_experts, [0, 0, 1, 1]),
    ),
    "equal layers swap their forms": (
        Usual.deliver_all,
        "(indices, forms",
        "(indices[::-1], forms",
        equal_layers,
    ),
    "equal layers swap their norms": (
        measure_together,
        "for k in keys]",
        "for k in keys[::-1]]",
        equal_layers,
    ),
    "torch sums what a kernel has measured": (
        *(Kernel.attempt, "if self.repeats:", "if False:"),
        case(test_steps.test_a_kernel_that_fails_between_measuring_and_summing_releases_nothing, DELTAS),
    ),
    "a head's chunks have no allowance": (
        *(
            HeadForm._measure,
            "[measures_of(form) for",
            "[(form.squared_norms(), 0 * form.squared_norms()) for",
        ),
        case(
            test_rounding.test_a_heads_record_whose_terms_cancel_is_released_within_the_bound, "torch", False
        ),
    ),
}

same_noise_on_shards = Topology.shard_name, "index, shard,", "index, 0,"
ON_RANKS = {
    "replicas never compared": (
        *(Replicas.confirm, "if size(topology.replicas) == 1 or self._hosts.alone", "if True"),
        case(test_failures.check_replicas, "plain"),
    ),
    "steps are void on one rank only": (
        *(Retries._exchange, "if void:", "if False:"),
        test_failures.check_steps_that_are_void_on_all_ranks,
    ),
    "shards share their noise": (*same_noise_on_shards, case(test_layouts.check_noise, layouts.by_block)),
    "shards share it under one seed": (*same_noise_on_shards, test_optimizer.check_noise_on_ranks),
    "replicas differ in noise": (
        *(Topology.shard_name, "index, shard,", "index, self.rank,"),
        case(test_layouts.check_noise, layouts.ddp),
    ),
    "ranks take the same share": (
        *(shares.shares, "[rank::ranks]", "[::ranks]"),
        case(test_layouts.check_sampled, layouts.ddp),
    ),
    "ranks never compared": (
        *(agreement.confirm, "if hosts.alone", "if True"),
        test_agreement.noise_changed_after_backward_is_refused,
    ),
    "a collective is missing": (
        *(
            test_traffic.private_traffic,
            "return traffic.counts",
            "return traffic.counts - Counter(allgather=1)",
        ),
        test_traffic.check_sequence_parallelism,
    ),
}


def assert_caught(function, right, wrong, test):
    with (
        planted(function, right, wrong),
        pytest.raises((AssertionError, pytest.fail.Exception, PrivacyError)),
    ):
        test()


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_caught(name):
    FAULTS[name][-1]()
    assert_caught(*FAULTS[name])


@pytest.mark.parametrize(
    "name",
    ["noise halved", "noise reused by steps", "padding counted", "step unrecorded", "spending forgotten"],
)
def test_the_careless_user_finds_a_fault(name):
    assert_caught(*FAULTS[name][:3], case(test_careless_user.play, phases=[Phase.generate]))


@pytest.mark.parametrize("name", ON_THE_GPU_PATH)
def test_a_fault_on_the_gpu_path_is_caught(name):
    """Each test runs unbroken in tests/gpu."""
    pytest.importorskip("triton")
    assert_caught(*ON_THE_GPU_PATH[name])


def test_the_generated_programs_find_a_fault():
    assert_caught(
        *FAULTS["a value that left torch is forgotten"][:3],
        case(test_generated_programs.try_any, phases=[Phase.generate]),
    )


def caught_on_ranks():
    for name, fault in ON_RANKS.items():
        print(name)
        fault[-1]()
        assert_caught(*fault)


def test_faults_between_ranks_are_caught():
    run_on_ranks(caught_on_ranks, 2)

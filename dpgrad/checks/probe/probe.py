"""Trial runs on a batch and on parts of it: they make the plan, and prove it before it is used."""

from typing import Any, NamedTuple

from torch import nn

from dpgrad import trees
from dpgrad.checks.probe import contagion, independence
from dpgrad.checks.probe.methods import MethodChoice
from dpgrad.checks.probe.trials import Trials
from dpgrad.checks.probe.verification import Verifier
from dpgrad.errors import may_fail, raise_if_out_of_memory
from dpgrad.grad_sample.axes import Kind
from dpgrad.grad_sample.inputs import Inputs, Picker, dims_of_rows, sizes_per_row
from dpgrad.grad_sample.plan import Plan

# How many seeds are tried, to reach the layers that a model skips at random.
_SEEDS, _SEEDS_AFTER_A_MISS = 24, 256


class Examined(NamedTuple):
    pick: Picker
    outputs: independence.Outputs


class Probe:
    """`always_one_row` says that no larger batch will come, in which mixing would show."""

    def __init__(
        self, trials: Trials, inputs: Inputs, arguments: Any, rows: int, *, always_one_row: bool
    ) -> None:
        self.trials, self.inputs, self.arguments, self.rows = trials, inputs, arguments, rows
        self.always_one_row = always_one_row

    def plan(self, indices: list[int], unplanned: dict[int, nn.Module | None]) -> Plan:
        """A verified plan for such arguments. `unplanned` is where an earlier plan failed on them."""
        first = self.examined()
        if not first.outputs.survey.first.draws:
            return self._verified(first, indices, unplanned)
        plan = self._verified(first, indices, {})
        return self._with_skipped_layers(plan, first.pick, _SEEDS_AFTER_A_MISS if unplanned else _SEEDS)

    def _with_skipped_layers(self, plan: Plan, pick: Picker, seeds: int) -> Plan:
        """For a model that goes by chance: plan again under each seed that reaches a new layer."""
        trials, records = self.trials, [0, self.rows - 1][: self.rows]
        wanted = {owner for index in plan.indices for owner in trials.structure.owners(index)}
        for seed in range(1, seeds):
            if wanted <= plan.reached:
                break
            trials.seed = seed
            with trials.every_module_tapped():
                reached = trials.recorded(pick(records), len(records)).reached
            if (reached & wanted) - plan.reached:
                plan = self._verified(self.examined(), plan.indices, {}).with_branches_of(plan)
        return plan

    def _verified(
        self, examined: Examined, indices: list[int], unplanned: dict[int, nn.Module | None]
    ) -> Plan:
        (pick, outputs), trials = examined, self.trials
        survey = outputs.survey
        choice = MethodChoice(trials.structure, survey, indices, trials.mean_losses)
        unseen = [(i, module) for i, module in unplanned.items() if not survey.layouts["module"][module]]
        choice.loop_over(unseen, again=False)
        plan = Verifier(trials, outputs, pick, [0, self.rows - 1][: self.rows]).settled(choice)
        plan.rows, plan.saved_bytes = self.rows, survey.first.saved_bytes / survey.first.rows
        plan.half_precision, plan.outputs = survey.first.half_precision, outputs.planned()
        plan.unsplit, plan.input_sizes = trials.unsplit, sizes_per_row(self.arguments, self.rows)
        plan.input_dims = dims_of_rows(self.arguments, pick)
        plan.pools = outputs.pools if outputs.of_kind(Kind.MEAN, Kind.SUM) else {}
        return plan

    def examined(self) -> Examined:
        """Refuse a model that mixes records or stores them. This takes forward passes only."""
        with self.trials.every_module_tapped():
            pick, batches, survey = self.trials.survey(self.inputs, self.arguments, self.rows)
            if self.rows > 1:
                return Examined(pick, self._independent(pick, batches, independence.Outputs(survey)))
            contagion.refuse_stores(self.trials, survey, pick)
            if self.always_one_row:
                self._try_twice(pick)
            return Examined(pick, independence.Outputs(survey))

    def _try_twice(self, pick: Picker) -> None:
        """A model that was written for one record may fail on two, and then it mixes none."""
        batches = [[0, 0], [0], [0]]
        try:
            outputs = independence.Outputs(self.trials.surveyed(pick, batches))
            if outputs.batched and not outputs.survey.squeezes:
                self._independent(pick, batches, outputs)
        except independence.Unsound:
            raise
        except Exception as error:
            raise_if_out_of_memory(error)
            return

    def _independent(
        self, pick: Picker, batches: list[list[int]], outputs: independence.Outputs
    ) -> independence.Outputs:
        trials, pair = self.trials, next(records for records in batches if len(records) == 2)
        independence.refuse_leaks(trials.structure, [r.stored for r in outputs.survey.recordings])
        found = contagion.Contagion(trials, outputs.survey, pick, pair)
        if found.mean_losses != trials.mean_losses:  # The survey took them in another way.
            trials.mean_losses = found.mean_losses
            outputs = independence.Outputs(trials.surveyed(pick, batches))
        self._tell_sums_from_means(outputs, pick, pair)
        self._refuse_dependence(outputs, pick, batches)
        found.refuse_mixing(outputs)
        independence.refuse_batch_terms(outputs)
        return outputs

    def _tell_sums_from_means(self, outputs: independence.Outputs, pick: Picker, pair: list[int]) -> None:
        """Among many rows, the parts' sum may be within rounding of their mean. The pair twice over tells."""
        scalars = outputs.of_kind(Kind.MEAN, Kind.SUM)
        if not scalars or self.rows * outputs.survey.tolerance < 0.2:
            return
        doubled = trees.leaves(self.trials.recorded(pick(pair * 2), 4).output)
        for place in scalars:
            once, twice = (float(run[place].detach()) for run in (outputs.pair, doubled))
            if abs(once) > 0:
                outputs.roles[place] = outputs.all_roles[place] = (
                    Kind.SUM if twice / once > 1.5 else Kind.MEAN
                )

    def _refuse_dependence(
        self, outputs: independence.Outputs, pick: Picker, batches: list[list[int]]
    ) -> None:
        """By the values, which also show mixing through integers, such as an expert's capacity."""
        survey, trials = outputs.survey, self.trials
        place = outputs.depend_on_others()
        if place is None and self.rows > 2 and not trials.repeats:
            with may_fail():  # The model may need two records.
                place = outputs.differ_from(trees.leaves(trials.recorded(pick(batches[0][-1:]), 1).output))
        inner = independence.mixed_inside(survey, 10 * survey.tolerance, survey.first.rules, ("input",))
        if place is not None or inner is not None or outputs.of_kind(Kind.IRREGULAR):
            again = trials.recorded(pick(batches[0]), survey.rows[0], trials.seed + 1)
            outputs.repeatable = independence.agree(survey.first, again)
        if outputs.repeatable and (place is not None or inner is not None):
            culprit = independence.mixed_inside(survey, survey.tolerance / 10, survey.first.structure.names)
            independence.refuse_mixing(culprit or inner or outputs.name(place or 0))
        if not outputs.repeatable:  # Only batches of one size get the same random draws.
            kept, rows = survey.rows[1], survey.rows[0]
            outputs.seedable = independence.agree(survey.first, trials.recorded(pick(batches[0]), rows))
            varied = trees.leaves(trials.recorded(pick(batches[1] + [0] * (rows - kept)), rows).output)
            for place in outputs.batched if outputs.seedable else ():
                first, second = (outputs.rows_of(run, place, rows) for run in (outputs.runs[0], varied))
                if independence.differ(first[:kept], second[:kept], survey.tolerance):
                    independence.refuse_mixing(outputs.name(place))

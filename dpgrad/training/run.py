"""A run puts the step's parts together, and takes the batches that the tracker reports."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dpgrad import kernels, torch_private
from dpgrad.checks.flow import Program
from dpgrad.checks.followed import FollowedBatch, FollowedCall
from dpgrad.checks.forward_passes import ForwardPasses
from dpgrad.checks.matching import Mismatch
from dpgrad.checks.parts import Parts
from dpgrad.checks.passes import Passes
from dpgrad.checks.plain_loop import PlainLoop
from dpgrad.checks.probe.plan_cache import ForwardPass
from dpgrad.checks.side_modules import SideModules
from dpgrad.checks.tracker import Tracker
from dpgrad.distributed import Hosts
from dpgrad.distributed.replicas import Replicas
from dpgrad.errors import PrivacyError
from dpgrad.grad_sample.batch import Phase
from dpgrad.grad_sample.plan import Plan
from dpgrad.mechanism.clipped_sum import ClippedSum
from dpgrad.mechanism.ledger import Ledger
from dpgrad.mechanism.noise import IndependentNoise
from dpgrad.mechanism.randomness import Randomness
from dpgrad.mechanism.release import Mechanism
from dpgrad.mechanism.sampling import Microbatch
from dpgrad.training import spending, two_pass
from dpgrad.training.correlation import Correlation
from dpgrad.training.released import ReleasedGradients
from dpgrad.training.retries import Retries
from dpgrad.training.secret_seeds import SecretSeeds
from dpgrad.training.settings import Settings
from dpgrad.training.source import BatchSource
from dpgrad.training.step import Stage, Stepper
from dpgrad.training.strategy import ByLayer, Strategy


class Run(Stepper):
    """The tracker's `Owner`.

    With `as_written`, torch's mean losses outside the model are left as they are, no loss is refused, and
    forward passes before one backward pass share their records.
    """

    def __init__(
        self,
        tracker: Tracker,
        settings: Settings,
        randomness: Randomness,
        ledger: Ledger,
        source: BatchSource | None,
        *,
        strategy: str,
        max_held_bytes: float | None = None,
        defer_reduction: bool = False,
        largest_batch: int | None = None,
        as_written: bool = False,
        trust_loss: bool = False,
    ) -> None:
        topology, name = tracker.topology, randomness.name
        hosts = Hosts(topology, name)
        noise = source.correlation.noise() if source and source.correlation else IndependentNoise()
        passes, program = (Passes(), Program()) if source is None else (source.passes, source.program)
        super().__init__(
            tracker,
            settings,
            Mechanism(noise, randomness, ledger, hosts),
            source,
            passes,
            ForwardPasses(tracker, passes, program, source.made if source else None, as_written=as_written),
            None if as_written else PlainLoop(lambda: name in ledger.suspended, trusted=trust_loss),
            Strategy(strategy, max_held_bytes, tracker, hosts),
            Retries(hosts, topology, lambda: ledger.void(name)),
            Replicas(topology, hosts),
            SecretSeeds(tracker, randomness, ledger),
            defer_reduction,
            tied=tracker.trainable(),
        )
        if topology.groups and topology.parameters[0].is_cuda:
            kernels.settle(topology.device, topology.on_all_ranks)
        self.largest_batch = largest_batch
        self.planned_after = ledger.brought_steps  # The steps from elsewhere that its plan allows for.
        self.optimizer: Callable[[], Any] = lambda: None  # A weak reference to the one that users hold.
        self.side_modules, self.gradients = SideModules(), ReleasedGradients(topology.parameters)
        passes.keeps_waiting = trust_loss
        program.secret_seeds, program.shortcut = _weakly(self.seeds.secret), self.side_modules.shortcut
        self.parts = Parts(tracker, self.forward_passes)
        program.parts = weakref.ref(self.parts)
        tracker.serve(self)
        spending.tie(tracker.root, ledger)
        self.gradients.clear()

    @property
    def correlation(self) -> Correlation | None:
        return None if self.source is None else self.source.correlation

    def correlate(self, correlation: Correlation) -> None:
        """From the next step on, sample and noise by this plan, with no tie to the earlier noise."""
        assert self.source is not None
        before = self.source.sampling.batch_size
        self.source.correlation, self.source.sampling = (
            correlation,
            correlation.sampling(self.source.sampling),
        )
        self.mechanism = dataclasses.replace(self.mechanism, noise=correlation.noise())
        self.planned_after = self.ledger.brought_steps
        self.settings = dataclasses.replace(self.settings, noise_multiplier=correlation.spending[0])
        if (size := self.source.sampling.batch_size) != before:  # An epoch's bins share the units evenly.
            self.settings = dataclasses.replace(self.settings, expected_batch_size=size)

    # Forward

    def describe(self, arguments: Any, rows: int, now: ForwardPass) -> ForwardPass:
        alone = self.largest_batch == rows == 1
        now = now._replace(step=self.steps_here + 1, always_one_row=alone, refusal=self.refusal)
        if self.tracker.topology.in_lockstep:
            now = now._replace(on_any_rank=lambda flag: self.retries.on_any_rank(flag)[0])
        return self.forward_passes.begin(arguments, rows, now)

    def batch_for(self, rows: int, plan: Plan) -> tuple[FollowedBatch, Sequence[int] | None]:
        if self.stage is Stage.RELEASED:
            self.gradients.drop()
            self.stage = Stage.IDLE
        self.strategy.before_forward(self.tracker.plans.newest)
        earlier = self.forward_passes.open_batch
        batch, order = self.forward_passes.batch_for(rows, plan)
        if batch is not earlier:
            batch.timed = self._settings.noise_multiplier > 0 and not self.mechanism.randomness.seeded
            self._settle_earlier(batch.microbatch)
        return batch, order

    def _settle_earlier(self, microbatch: Microbatch | None) -> None:
        """Hold no forms longer than a step could use them."""
        if self._has_several_logical_batches():
            self._drop_pending()
            self._drop_sum()
            self.stage = Stage.SPOILED
        for batch in list(
            self.pending
        ):  # The loop did not step on this logical batch's earlier microbatches.
            same = (
                microbatch and batch.microbatch and batch.microbatch.logical_batch is microbatch.logical_batch
            )
            if same and self.stage is not Stage.SPOILED:
                with self.dropping_on_failure():
                    self._clip(batch, last=False)
        for batch in [batch for batch in self.pending if isinstance(batch.match, Mismatch)][1:]:
            self.pending.remove(batch)  # One is enough for the refusal.

    def forward_context(self) -> contextlib.AbstractContextManager[Any]:
        return self.seeds.secret("model")

    def output_for(self, call: FollowedCall, arguments: Any, output: Any) -> Any:
        per_layer = self._settings.clipping.style == "per_layer"
        allowance = self.strategy.allowance(call, arguments, self.largest_batch, per_layer=per_layer)
        if allowance is not None and per_layer:
            call.batch.by_layer = call.plan
        return output if allowance is None or per_layer else two_pass.gated(self, call, output, allowance)

    def refused(self, error: PrivacyError) -> None:
        """The other ranks will lose this logical batch at their step, and so this one loses it now."""
        if not (self.retries.is_local or self.forward_passes.owned):
            self.forward_passes.count_as_run()
            with self.dropping_on_failure():
                raise error

    # Backward

    def reached(self, batch: FollowedBatch) -> None:
        plan, batch.by_layer = batch.by_layer, None
        # Where more gradient may follow for these records, the forms are held.
        now = plan and batch.calls == 1 and not torch_private.keeps_graph() and self.can_sum_now(batch)
        self.pending.append(batch)
        self.passes.gradients(held=True)
        if plan and now:
            with self.summing_now(batch) as total:
                batch.receiver = ByLayer(batch, plan, total)

    def can_sum_now(self, batch: FollowedBatch) -> bool:
        """False where the step will be refused, or other batches come first."""
        return not (
            self.stage in (Stage.SPOILED, Stage.CLOSED) or self.pending or isinstance(batch.match, Mismatch)
        )

    @contextlib.contextmanager
    def summing_now(self, batch: FollowedBatch) -> Iterator[ClippedSum]:
        """The sum to which backward itself is to add the batch."""
        last, uncoordinated = (
            batch.microbatch is not None and batch.microbatch.last,
            self.strategy.uncoordinated,
        )
        with self.dropping_on_failure():
            total = self._sum_for(batch) if uncoordinated else self._agreed(self._sum_for(batch))
            total.begin(last=last and not uncoordinated)
            yield total
            batch.phase = Phase.SUMMED

    # Ending

    def discard(self) -> None:
        """Forget the gradients since the last step. A logical batch's earlier microbatches are kept."""
        if self.stage is Stage.SPOILED or any(batch.summed for batch in self.pending):
            self._drop_sum()
        self._drop_pending()

    def drop_logical_batch(self) -> bool:
        """Without a source, only the user knows that a loop has ended. True if a sum was half done."""
        self.skips.clear()
        if half_done := self.source is None and self.stage is Stage.SUMMING:
            self._drop_pending()
            self._drop_sum()
        return half_done

    def close(self) -> None:
        self.passes.warn_of_unfinished()
        self.passes.excuse()
        self._drop_sum()
        self.forward_passes.forget()
        del self.parts
        self.stage = Stage.CLOSED


def run_of(tracker: Tracker | None) -> Run | None:
    owner = None if tracker is None else tracker.owner
    return owner if isinstance(owner, Run) else None


def _weakly(method: Callable[[str], Any]) -> Callable[[str], Any]:
    """The loader must not keep the model alive."""
    reference = weakref.WeakMethod(method)
    return lambda purpose: (reference() or contextlib.nullcontext)(purpose)

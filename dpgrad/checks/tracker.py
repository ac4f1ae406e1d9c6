"""Follows a model's forward and backward passes, and collects each batch's forms."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn

from dpgrad import torch_private, torch_trial, trees
from dpgrad.checks import escape_guard, matching, outputs
from dpgrad.checks.flow import Scope, watch
from dpgrad.checks.flow.places import Expression, in_checkpoint
from dpgrad.checks.flow.recipes import Use
from dpgrad.checks.followed import FollowedBatch, FollowedCall
from dpgrad.checks.lengths import Trimmed
from dpgrad.checks.probe import kept
from dpgrad.checks.probe.plan_cache import ForwardPass, PlanCache
from dpgrad.distributed import Topology, tensor_parallel
from dpgrad.errors import PrivacyError
from dpgrad.grad_sample import inputs, pools
from dpgrad.grad_sample.batch import Phase
from dpgrad.grad_sample.call import Call
from dpgrad.grad_sample.grouping import Grouping
from dpgrad.grad_sample.plan import Plan, Structure
from dpgrad.grad_sample.taps.copies import RecordCopies, carrier
from dpgrad.grad_sample.taps.tap import Taps
from dpgrad.grad_sample.validator import ModuleValidator, guard_statistics

_CHECKPOINTED = (
    "The whole model is called inside torch.utils.checkpoint, so backward would run it again unchecked. That "
    "saves next to no memory: call the model directly, and checkpoint the blocks inside its forward."
)
# Global, because an optimizer has only its parameters by which to find their model.
# By the parameter's id, which holds while its tracker does. A weak reference to it would stop `model.to`.
_trackers: "weakref.WeakValueDictionary[int, Tracker]" = weakref.WeakValueDictionary()
_attached: "weakref.WeakSet[Tracker]" = weakref.WeakSet()  # The same, each once.


def tracker_of(parameter: Tensor) -> "Tracker | None":
    return _trackers.get(id(parameter))


def trackers_of(parameters: Sequence[Tensor]) -> "set[Tracker | None]":
    first = tracker_of(parameters[0]) if parameters else None
    if first is not None and set(map(id, first.topology.parameters)).issuperset(map(id, parameters)):
        return {first}
    return set(map(tracker_of, parameters))


def first_tracker(parameters: Iterable[Tensor]) -> "Tracker | None":
    return next(filter(None, map(tracker_of, parameters)), None)


def waiting_trackers() -> "list[Tracker]":
    """Those with per-record gradients that no step has taken."""
    return [t for t in _attached if t.latest is not None and t.latest.phase in (Phase.REACHED, Phase.SUMMED)]


class Owner(Protocol):
    """Whoever uses a tracker's batches up, and so decides which forward passes belong to one."""

    def describe(self, arguments: Any, rows: int, now: ForwardPass) -> ForwardPass:
        """A forward pass begins. The result is `now`, with what the owner knows of it."""

    def batch_for(self, rows: int, plan: Plan) -> tuple[FollowedBatch, Sequence[int] | None]:
        """That pass has a plan now. Also gives each row's record, if that is known."""

    def forward_context(self) -> contextlib.AbstractContextManager[Any]:
        """What the pass runs in."""

    def output_for(self, call: FollowedCall, arguments: Any, output: Any) -> Any:
        """What the forward pass is to return."""

    def refused(self, error: PrivacyError) -> None:
        """The forward pass is about to raise it."""

    def reached(self, batch: FollowedBatch) -> None:
        """The first gradient has come."""

    def discard(self) -> None:
        """`zero_grad` was called."""

    def close(self) -> None:
        """The tracker is detached, or serves another."""


class Tracker:
    def __init__(self, model: nn.Module, *, batch_first: bool, loss_reduction: str, dense: bool) -> None:
        with watch.paused():
            torch_trial.require_known_interfaces()
        ModuleValidator.validate(model, strict=True)
        self.topology = Topology(model)
        for earlier in {tracker_of(parameter) for parameter in self.topology.parameters}:
            if earlier is not None:
                earlier.detach()
        self.structure = Structure(self.topology)
        self.root, self.loss_reduction, self.dense = self.topology.root, loss_reduction, dense
        self.inputs = inputs.Inputs(self.root, 0 if batch_first else 1)
        self.taps = Taps(self.structure.callable)
        self.plans = PlanCache(self.structure, self.taps, loss_reduction)
        self.latest: FollowedBatch | None = None  # The last batch that backward reached.
        self._owner: Owner | None = None
        self._open: FollowedBatch | None = None  # That of the last forward pass, while there is no owner.
        self._arguments: Any = None  # Of the running forward pass, as they were given.
        self._trimmed: list[Trimmed] = []  # What that pass's batch gave without its padding.
        self._again = False  # Whether that pass has to be repeated.
        self._finishing = False
        self._inside = contextlib.ExitStack()  # Until that pass ends.
        self._now = ForwardPass(self.root, self.inputs)  # What is known of it.
        self._first_node = 0  # The autograd nodes before it.
        self._source: outputs.InputTrace | None = None
        self._dry_run: Scope | None = None
        self._on_weights = _Hook()
        self._undo = self._attach()

    def _attach(self) -> list[Callable[[], object]]:
        parameters = self.topology.parameters
        _trackers.update((id(parameter), self) for parameter in parameters)
        _attached.add(self)
        hooks = [
            self.root.register_forward_pre_hook(
                _Hook(self._telling(self._before)), with_kwargs=True, prepend=True
            ),
            self.root.register_forward_hook(
                _Hook(self._telling(self._after)), with_kwargs=True, always_call=True
            ),
            *guard_statistics(self.root),
        ]
        if self.topology.tensor is not None:
            hooks += tensor_parallel.await_embeddings(self.root)
        self.taps.install(self.root)  # Now, because a module looks `forward` up before its hooks run.
        self.topology.silence_wrapper()
        for parameter in parameters:  # From earlier training; the escape guard would object.
            parameter.grad = None
        unsaved = [torch_private.leave_out_of_pickles(p, "grad_sample") for p in parameters if self.dense]
        return [*(hook.remove for hook in hooks), *unsaved]

    def watch_weights(self, callback: Callable[..., None]) -> None:
        """Call it, in place of an earlier one, before the model's `state_dict` is taken or loaded."""
        if self._on_weights.method is None:
            self._undo.append(self.root.register_state_dict_pre_hook(self._on_weights).remove)
            self._undo.append(self.root.register_load_state_dict_pre_hook(self._on_weights).remove)
        self._on_weights.method = callback

    def detach(self) -> None:
        """Leave the model as it was before."""
        if not self._undo:
            return
        while self._undo:
            self._undo.pop()()
        self.taps.clear()
        for module in self.structure.names:
            kept.clear(module)
        _attached.discard(self)
        self.serve(None)
        for parameter in self.topology.parameters:
            _trackers.pop(id(parameter), None)
            vars(parameter).pop("grad_sample", None)
        self.topology.silence_wrapper(False)

    @property
    def owner(self) -> Owner | None:
        return self._owner

    def serve(self, owner: Owner | None) -> None:
        """From now on the batches are `owner`'s. Those of the last one are dropped."""
        self.discard()
        earlier, self._owner = self._owner, owner
        if earlier is not None:
            earlier.close()

    def trainable(self) -> list[int]:
        return [index for index, parameter in enumerate(self.topology.parameters) if parameter.requires_grad]

    def new_batch(
        self,
        rows: int,
        indices: list[int],
        real: slice | list[int] | None = None,
        grouping: Grouping | None = None,
    ) -> FollowedBatch:
        records = max(rows, 1) if grouping is None else grouping.record_count
        scale = records if self.loss_reduction == "mean" else 1
        return FollowedBatch(self.topology, indices, rows, scale, real, grouping)

    @torch.compiler.disable
    def restore_taps(self) -> None:
        if self._undo and self.taps.restore():
            self.plans.forget()

    @torch.compiler.disable
    def restore_root(self) -> None:
        """In time for this call of the model, unlike in its hook."""
        if self._undo and not self.taps.is_in_place(self.root):
            self.restore_taps()

    @property
    def in_trial(self) -> bool:
        """Whether the model is running to be checked, and not to be trained."""
        return self.plans.probing or self._dry_run is not None

    @property
    def in_dry_run(self) -> bool:
        return self._dry_run is not None

    @contextlib.contextmanager
    def dry_run(self, scope: Scope) -> Iterator[None]:
        """Meanwhile the model is a plain one, whose outputs are those of the scope's one record."""
        self._dry_run = scope
        try:
            yield
        finally:
            self._dry_run = None
            self._inside.close()
            self.topology.reshard()

    def end_forward(self) -> None:
        """The program has its own random state again, and is watched."""
        self._inside.close()

    def _telling(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        def told(*arguments: Any) -> Any:
            try:
                return hook(*arguments)
            except PrivacyError as error:
                if self._owner is not None and not self.in_trial:
                    self._owner.refused(error)
                raise

        return told

    def enter(self, part: nn.Module, arguments: Any) -> bool:
        """Run a call of a part that has just begun as a forward pass. False if it will be repeated."""

        def after(*given: Any) -> Any:
            hook.remove()
            return self._after(*given)

        try:
            self._telling(self._before)(part, *arguments)
        except BaseException:
            self._inside.close()
            raise
        hook = part.register_forward_hook(_Hook(self._telling(after)), with_kwargs=True, always_call=True)
        self._inside.callback(hook.remove)
        return not self._again

    def reader_for(self, entry: nn.Module, arguments: Any) -> inputs.Inputs:
        dim_of = functools.partial(matching.dim_of, usual=self.inputs.dim)
        return self.inputs.knowing(arguments, dim_of, any_dim=entry is not self.root)

    def _before(self, entry: nn.Module, *arguments: Any) -> None:
        if self.plans.probing or (self.taps.call is not None and torch_private.in_backward()):
            return
        self._inside.close()
        self.taps.activate(None)
        self._finishing = self._again = False
        self._arguments = self._source = None
        if not torch.is_grad_enabled():
            return
        if (torch_private.saving_hooks() is not None or torch_private.in_backward()) and in_checkpoint():
            raise PrivacyError(_CHECKPOINTED)
        self._inside.enter_context(watch.paused())
        if self._dry_run is not None:
            self._inside.enter_context(torch_private.eagerly())
            self._source = self.source_of(self._dry_run, arguments)
        elif indices := self.trainable():
            looked_up = vars(entry).get("forward")
            self.restore_taps()
            self.taps.install(entry)
            self._arguments, self._again = arguments, looked_up is not vars(entry)["forward"]
            if not self._again:  # Otherwise its `forward` was looked up before its tap was in place.
                self._begin(entry, arguments, indices)

    def _begin(self, entry: nn.Module, arguments: Any, indices: list[int]) -> None:
        now, owner = ForwardPass(entry, self.reader_for(entry, arguments)), self._owner
        rows = now.reader.rows(arguments)
        self._now = now = now if owner is None else owner.describe(arguments, rows, now)
        rows = 1 if now.one_unit else rows
        plan, self._trimmed = self.plans.get(arguments, rows, indices, now)
        batch, order = (
            (self._own_batch(rows, indices), None) if owner is None else owner.batch_for(rows, plan)
        )
        call = FollowedCall(self.structure, plan, batch, self.loss_reduction, self._on_backward)
        call.order, call.is_judged = order or call.order, batch.scope.memory is not None
        outputs.read_inputs(call, arguments)
        self._source = self.source_of(batch.scope, arguments)
        if owner is not None:
            self._inside.enter_context(owner.forward_context())
        call.metered = batch.scope.metered
        if call.metered and plan.pools:
            self._inside.enter_context(pools.InModel(plan.pools, call.order_to_mark))
        self.taps.activate(call)
        self._first_node = torch_private.autograd_nodes_so_far()

    def call_without_module(self, rows: int, *, half_precision: bool) -> FollowedCall:
        """For one operation outside the model. Its results are to get `at_result` as a hook."""
        assert self._owner is not None
        self.structure.refuse_changes()
        plan = Plan(self.trainable(), half_precision=half_precision)
        batch, order = self._owner.batch_for(rows, plan)
        call = FollowedCall(self.structure, plan, batch, self.loss_reduction, self._on_backward)
        call.order, call.running, call.returned = order or call.order, False, True
        batch.calls += 1
        return call

    def source_of(self, scope: Scope, arguments: Any) -> outputs.InputTrace:
        """A number that the loop hands over in an attribute is a constant of the loss like any other."""
        source, attributes = outputs.InputTrace.of(scope, arguments), self.plans.attributes
        if attributes is not None and not scope.owned:
            source.note.uses.append(Use(Expression("an attribute of the model"), attributes.numbers))
        return source

    def _after(self, entry: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        if self.plans.probing:
            return None
        call, given, again = cast("FollowedCall | None", self.taps.call), self._arguments, self._again
        if call is not None and not call.running:  # A checkpoint computes it again.
            return None
        source, self._source, self._arguments, self._again = self._source, None, None, False
        nodes = torch_private.autograd_nodes_so_far() - self._first_node
        with self._inside:
            if call is not None:
                call.running = False
                self.taps.activate(None)
            if output is None:  # The forward pass raised.
                return None
            if source is not None and self._dry_run is not None:
                return outputs.of_one_record(self._dry_run, source, output)
            if call is not None and source is not None and not call.failures:
                self.plans.after_forward(call.plan, given, call.rows, nodes, self._now)
                return self._returned(call, source, (args, kwargs), output)
        if again:
            return entry(*given[0], **given[1])
        return None if call is None else self._retried(entry, call, *given)

    def _returned(self, call: FollowedCall, source: outputs.InputTrace, arguments: Any, output: Any) -> Any:
        call.batch.calls += 1
        uneven = outputs.means_over_rows(call, output)
        output = outputs.pooled_copies_expanded(call, output)
        for tensor in map(carrier, trees.tensors(output)):
            if tensor.grad_fn is not None:
                tensor.register_hook(lambda _: self._at_output(call))
                call.returned = True
        for node in source.nodes if self._now.entry is not self.root else ():
            node.register_prehook(lambda _: self._past(call))
        inner = outputs.pools_behind(output) if call.metered else {}
        if self._owner is not None:
            output = self._owner.output_for(call, arguments, output)
        # Without a verdict to reach, only a parameter's copies need to know where the loss has the rows.
        if not call.is_judged and not any(isinstance(leaf, RecordCopies) for leaf in trees.leaves(output)):
            return output
        if not call.batch.scope.done:
            watch.begin(call.batch.scope)
        output = outputs.followed(call, source, output, self._trimmed, uneven) if call.rows else output
        for place, found in inner.items():
            pools.lead_to(trees.leaves(output)[place], found)
        return output

    def _retried(self, entry: nn.Module, call: FollowedCall, args: Any, kwargs: Any) -> Any:
        """The batch took a path that the plan does not know: plan again from this batch, and repeat it."""
        if self.plans.unplanned or self.topology.in_lockstep:
            raise PrivacyError(
                f"`{self.topology.names[next(iter(call.failures))]}` is used differently in this batch than "
                "in the one on which the model was checked, so its per-record gradient is unknown. Use it in "
                "the same way for every batch, or freeze it."
            )
        self.plans.unplanned = call.failures
        try:
            return entry(*args, **kwargs)
        finally:
            self.plans.unplanned = {}

    def _own_batch(self, rows: int, indices: list[int]) -> FollowedBatch:
        """Forward passes of one size before one backward pass are taken to be on the same records."""
        batch = self._open
        if batch is None or (batch.rows, batch.indices, batch.phase) != (rows, indices, Phase.OPEN):
            batch = self._open = self.new_batch(rows, indices)
        return batch

    def _at_output(self, call: FollowedCall) -> None:
        if call.recomputes:
            self.restore_taps()
        self.taps.activate(call)
        self.at_result(call)

    def _past(self, call: FollowedCall) -> None:
        """Backward has left a part, which a checkpoint before it may call again as a plain module."""
        if self.taps.call is call:
            self.taps.activate(None)

    def at_result(self, call: FollowedCall) -> None:
        call.wanted = call.accumulates()
        self._finish_later()
        if call.wanted:
            outputs.read_verdict(call)
            self._on_backward(call)

    def _on_backward(self, call: Call) -> None:
        assert isinstance(call, FollowedCall)
        batch = call.batch
        if not call.returned:
            batch.refuse(
                "The loss comes from tensors that the model did not return, so their independence could not "
                "be checked. Return them: by themselves, or in tuples, lists, dicts or dataclasses."
            )
        if batch.phase is Phase.OPEN:
            batch.phase, self.latest = Phase.REACHED, batch
            if self._owner is not None:
                self._owner.reached(batch)
        self._finish_later()

    def _finish_later(self) -> None:
        if not self._finishing:
            self._finishing = True
            torch_private.after_backward(self.finish_backward)

    def finish_backward(self) -> None:
        self._finishing = False
        self.taps.activate(None)
        batch = self.latest
        if batch is None or batch.phase is not Phase.REACHED:
            return
        batch.backlog.catch_up()
        for index, form in batch.scattered.forms():
            batch.add(index, form, only_use=False)
        if self._owner is None:
            watch.end(batch.scope)
            if fault := escape_guard.fault_in(batch, zeros_pass=True):
                raise PrivacyError(fault)
        batch.measure_groups()
        if self.dense:
            if self.topology.tensor is not None:
                batch.measures()
            for index in batch.indices:
                vars(self.topology.parameters[index])["grad_sample"] = batch.dense(index)

    def discard(self) -> None:
        """Forget the gradients that no step has taken, as `zero_grad` should."""
        self._inside.close()
        self._finishing = False  # A backward pass that raised has dropped its callbacks.
        if self._owner is not None:
            self._owner.discard()
        elif self.latest is not None:
            self.latest.clear()
        if self.dense:
            for parameter in self.topology.parameters:
                vars(parameter)["grad_sample"] = None


class _Hook:
    """A hook that stays out of compiled graphs, and does nothing in a copy or a pickle of the model.

    Pickled models name this class.
    """

    def __init__(self, method: Callable[..., Any] | None = None) -> None:
        self.method = method

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()

    @torch.compiler.disable
    def __call__(self, *arguments: Any) -> Any:
        return None if self.method is None else self.method(*arguments)

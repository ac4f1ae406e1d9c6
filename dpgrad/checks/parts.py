"""A model that is not entered through its `forward`: a method of it, or the loop, calls its parts.

A part that gets the whole microbatch is entered as the model would be, with a plan and trials of its own. Any
other call is followed, operation by operation. Wherever that has the records meet the model's weights, a
`WeightUse` splits the gradient by the traces.
"""

from typing import Any

import torch
from torch import Tensor, nn

from dpgrad import torch_private, trees
from dpgrad.checks.flow import Scope, Trace, places, set_trace, trace_of, watch
from dpgrad.checks.flow import owners as own
from dpgrad.checks.flow.follower import history
from dpgrad.checks.flow.recipes import Use, notes_behind
from dpgrad.checks.flow.trace import note_of
from dpgrad.checks.followed import FollowedCall
from dpgrad.checks.forward_passes import ForwardPasses
from dpgrad.checks.tracker import Tracker
from dpgrad.checks.weight_use import WeightUse
from dpgrad.errors import PrivacyError
from dpgrad.grad_sample import inputs


class Parts:
    """The watch asks it about each module's call, and each operation, outside a forward pass."""

    def __init__(self, tracker: Tracker, forward_passes: ForwardPasses) -> None:
        self._tracker, self._forward_passes = tracker, forward_passes
        self._indices = {id(parameter): i for i, parameter in enumerate(tracker.topology.parameters)}

    def include(self, scope: Scope, module: nn.Module, arguments: Any) -> bool:
        """Whether this is a part of the model, with weights, through which a gradient may go."""
        tracker = self._tracker
        if scope.done or type(module).__hash__ is not object.__hash__ or not torch.is_grad_enabled():
            return False
        if module is tracker.root or module not in tracker.structure.names:
            return False
        with torch_private.without_torch_function():
            weights = list(module.parameters())
            return bool(weights) and any(t.requires_grad for t in (*weights, *trees.tensors(arguments)))

    def call(self, scope: Scope, part: nn.Module, arguments: Any) -> Any:
        """From a pre-hook, which is to return the result."""
        tracker, kwargs = self._tracker, arguments[1]
        args, changed = arguments = self._with_own_weights(scope, arguments)
        kwargs.update(changed)
        with watch.paused():
            reader = tracker.reader_for(part, arguments)
            # Backward would call it again, where no hook of ours can enter it.
            plain = not places.in_checkpoint() and not any(map(self._sources, trees.tensors(arguments)))
            enters = plain and self._forward_passes.takes(scope, arguments, reader)
            if not (enters or tracker.topology.in_lockstep):
                self._follow(scope, part, arguments)
                return args
        if tracker.enter(part, (args, dict(kwargs))):
            return args
        args, copies = inputs.copied(arguments)  # This call is thrown away, and must change nothing.
        kwargs.update(copies)
        return args

    def _with_own_weights(self, scope: Scope, arguments: Any) -> Any:
        """A weight that is repeated for each row, as a learned first state is, becomes those rows' own."""
        with watch.paused():
            tensors = trees.tensors(arguments)
            traced = ((t, trace) for t in tensors if (trace := trace_of(t)) and trace.scope is scope)
            orders = (order for _, trace in traced for order in trace.records_along.values())
            order = [0] if scope.rows == 1 else next((each.tolist() for each in orders), [])
            ones = {}
            for weight in filter(self._sources, tensors) if order and scope.microbatch else ():
                dims = [dim for dim, size in enumerate(weight.shape) if size == len(order)]
                if dims := [dim for dim in dims if (weight == weight.narrow(dim, 0, 1)).all()]:
                    codes = own.along(order, weight.shape, min(dims, key=weight.stride))
                    ones[id(weight)] = factor = weight.new_ones(codes.shape)
                    set_trace(factor, Trace(scope, codes))
        owned = {id(t): t * ones[id(t)] for t in {id(t): t for t in tensors if id(t) in ones}.values()}
        for note in filter(None, map(note_of, owned.values())):
            note.uses.clear()  # The product is not the program's.
        return trees.with_tensors(lambda tensor: owned.get(id(tensor), tensor), arguments)

    def _follow(self, scope: Scope, part: nn.Module, arguments: Any) -> None:
        """The loss's recipe must not go by whether a part was entered, which a batch's size may decide."""
        numbers = self._tracker.plans.look_at_attributes().numbers
        call = self._tracker.source_of(scope, arguments).note

        def stays(use: Use) -> bool:
            """It may come from the batch, and neither from torch's own layers nor from an attribute."""
            doubtful = use.suspect or use.after_rows or use.by_row
            return bool(doubtful) and use.site != call.uses[0].site and use.value not in numbers

        def after(_: nn.Module, __: Any, output: Any) -> None:
            hook.remove()
            with watch.paused():
                last = [note for note in map(note_of, trees.tensors(output)) if note]
                inner = set(notes_behind(*last)).difference(notes_behind(call))
            for note in inner:
                note.uses = list(filter(stays, note.uses))
            for note in inner.intersection(last):
                note.uses += call.uses

        hook = part.register_forward_hook(torch.compiler.disable(after), always_call=True)

    def refuse_update_of(self, statistics: Tensor) -> None:
        for name, buffer in self._tracker.root.named_buffers():
            if buffer is statistics:
                raise PrivacyError(
                    f"`{name}` would be updated from the batch, without noise, so it would leak the records. "
                    "Keep its layer in eval mode, and pass training=False to batch_norm."
                )

    def use_of_weights(self, scope: Scope, func: Any, name: str, arguments: Any) -> WeightUse | None:
        """None for what has no record's rows, such as a penalty that is added to the mean."""
        if name == "broadcast_tensors":  # Its operands do not meet yet.
            return None
        with watch.paused():
            tensors = trees.tensors(arguments)
            if scope.microbatch is None or any(type(t).__module__.startswith("dpgrad.") for t in tensors):
                return None
            sources = {id(t): found for t in tensors if (found := self._sources(t))}
            traces = [trace for t in tensors if t.ndim and (trace := trace_of(t))]
            if not sources or not any(trace.scope is scope for trace in traces):
                return None
            alone = self._forward_passes.is_one_unit(scope)
        return WeightUse(scope, func, name, arguments, sources, self._call, one_unit=alone)

    def _sources(self, tensor: Tensor) -> list[int]:
        """The model's parameters, if it is made from those alone."""
        if not tensor.requires_grad or type(tensor) not in (Tensor, nn.Parameter) or trace_of(tensor):
            return []
        nodes = history(tensor.grad_fn)
        leaves = [tensor] if tensor.is_leaf else [n.variable for n in nodes if hasattr(n, "variable")]
        indices = [self._indices.get(id(leaf), -1) for leaf in leaves]
        return [] if -1 in indices else indices

    def _call(self, scope: Scope, half_precision: bool) -> tuple[FollowedCall, Tracker] | None:
        if self._tracker.in_dry_run:
            return None
        rows = self._forward_passes.begin_operation(scope)
        return self._tracker.call_without_module(rows, half_precision=half_precision), self._tracker

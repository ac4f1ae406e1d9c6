"""Gives the model's outputs their traces, so that the records are followed on to the loss."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge
from torch.nn.utils.rnn import PackedSequence

from dpgrad import torch_private, trees
from dpgrad.checks import flow
from dpgrad.checks.flow import by_place, constants
from dpgrad.checks.flow import owners as own
from dpgrad.checks.flow.follower import note_output
from dpgrad.checks.flow.places import Place
from dpgrad.checks.flow.recipes import Note, uses_behind
from dpgrad.checks.flow.scope import Verdict
from dpgrad.checks.flow.trace import Cause, Past, note_of, set_note
from dpgrad.checks.flow.weights import TermWeight
from dpgrad.checks.followed import FollowedCall
from dpgrad.checks.lengths import Trimmed
from dpgrad.grad_sample import inputs, pools
from dpgrad.grad_sample.axes import Kind
from dpgrad.grad_sample.plan import Output, Path
from dpgrad.grad_sample.taps.copies import RecordCopies, expanded


def named(path: Path) -> str:
    return f"model's output `{'.'.join(map(str, path))}`" if path else "model's output"


class InputTrace(NamedTuple):
    """What a forward pass's outputs take over from its inputs."""

    note: Note
    past: Past
    nodes: list[Node]

    @classmethod
    def of(cls, scope: flow.Scope, arguments: Any) -> "InputTrace":
        tensors, past = trees.tensors(arguments), Past.NOTHING
        for trace in filter(None, map(flow.trace_of, tensors)):
            past |= trace.past & Past.RECORDS
        nodes = [get_gradient_edge(tensor).node for tensor in tensors if tensor.requires_grad]
        return cls(constants.note_of_call(scope, arguments), past, nodes)

    def give(self, alias: Tensor, trace: flow.Trace | None) -> None:
        if trace is not None:
            trace.past |= self.past
        flow.set_trace(alias, trace)
        set_note(alias, self.note)


def read_inputs(call: FollowedCall, arguments: Any) -> None:
    """Note why the inputs may not be their records' own, where no trial can tell."""
    scope = call.batch.scope
    with_rows = inputs.with_rows(arguments, call.plan.input_dims) if scope.microbatch else []
    for tensor in trees.tensors(arguments):
        if (trace := flow.trace_of(tensor)) is not None:
            scope.unproven = (unproven_in(trace) if trace.scope is scope else None) or scope.unproven
            continue
        placed = any(t is tensor and by_place.input_differs(t, dim, call.order) for t, dim in with_rows)
        uses = (use for use in uses_behind(note_of(tensor)) if use.suspect and (use.by_row or placed))
        if use := next(uses, None):
            scope.unproven = f"{use.suspect}, and the model takes a tensor from Python, made at {use.site}"
        elif placed:
            scope.unproven = f"an input of the model goes by the rows' places. {by_place.REMEDY}"
    scope.unproven = constants.changed_outside(scope) or scope.unproven


def of_one_record(scope: flow.Scope, source: InputTrace, output: Any) -> Any:
    """The output of a plain forward pass, with traces."""

    def traced(tensor: Tensor) -> Tensor:
        alias = tensor.as_subclass(Tensor) if isinstance(tensor, torch.nn.Parameter) else tensor
        source.give(alias, flow.Trace(scope, own.everywhere(0, tensor.ndim)))
        return alias

    return trees.with_tensors(traced, output)


def unproven_in(trace: flow.Trace) -> str | None:
    """Why an input of the model may not be its records' own, where no trial can tell."""
    if trace.worst == own.LOST and trace.cause is not None:
        return f"the records were lost at {trace.cause.place}, before the model"
    if Past.OVER_PADDING in trace.past:
        return (
            "the loop computes an input of the model from padded positions and real ones, or by positions "
            "that padding moves, so a record's gradient may depend on how far it was padded"
        )
    return None


def read_verdict(call: FollowedCall) -> None:
    """Backward has reached an output."""
    batch = call.batch
    scope = batch.scope
    verdict = scope.running or Verdict(unproven="backward() began at a tensor that was made unwatched")
    batch.verdict, batch.judged = batch.verdict.joined(verdict) if batch.judged else verdict, True
    if scope.running is not None:
        batch.uses |= scope.uses
        batch.from_records |= scope.from_records


def means_over_rows(call: FollowedCall, output: Any) -> set[Path]:
    """The outputs that pool all rows alike, although some records have more rows than others."""
    if call.is_even:
        return set()
    means, call.record_means = call.record_means, []
    unchanged = {(id(mean), version) for mean, version in means}
    pooled = {path for path, known in call.plan.outputs.items() if known.role in (Kind.MEAN, Kind.SUM)}
    pairs = zip(trees.paths(output), trees.leaves(output), strict=True)
    return pooled - {
        path
        for path, leaf in pairs
        if isinstance(leaf, Tensor) and (id(leaf), torch_private.version(leaf)) in unchanged
    }


def pools_behind(output: Any) -> dict[int, list[Node] | None]:
    """For each scalar, by its place among the leaves."""
    leaves = enumerate(trees.leaves(output))
    return {at: pools.outermost(leaf) for at, leaf in leaves if type(leaf) is Tensor and leaf.numel() == 1}


def pooled_copies_expanded(call: FollowedCall, output: Any) -> Any:
    """A scalar that holds both the records' mean and a parameter's copies becomes an ordinary one."""
    if not any(isinstance(leaf, RecordCopies) for leaf in trees.leaves(output)):
        return output
    pairs = zip(trees.paths(output), trees.leaves(output), strict=True)
    return trees.rebuilt(
        output, [expanded(leaf) if path in call.plan.outputs else leaf for path, leaf in pairs]
    )


def followed(
    call: FollowedCall, source: InputTrace, output: Any, trials: list[Trimmed], uneven: set[Path]
) -> Any:
    """There are `trials` if this batch was used to test that padding does not matter.

    `uneven` is what `means_over_rows` found.
    """
    leaves, paths, made = trees.leaves(output), trees.paths(output), {}
    for trimmed in trials:
        call.batch.scope.unproven = trimmed.unproven or call.batch.scope.unproven
    call.batch.scope.tries_padding |= bool(trials)
    has_loss = any(isinstance(leaf, Tensor) and leaf.ndim == 0 for leaf in leaves)
    shapes = _shapes_in(output) if any(type(leaf) is int for leaf in leaves) else set()
    for place, (path, leaf) in enumerate(zip(paths, leaves, strict=True)):
        if type(leaf) in (int, float) and path[:-1] not in shapes:  # The count of its tokens, say.
            call.batch.scope.leave(Place(f"the {named(path)}", "", 0), {})
        tensor = leaf.data if isinstance(leaf, PackedSequence) else leaf
        if type(tensor).__name__ == "AsyncCollectiveTensor" and not has_loss:
            tensor = tensor.clone()  # Tensor parallelism's pending result.
        if isinstance(tensor, RecordCopies):
            note_output(tensor.copies, source.nodes)
        if not _is_dense(tensor) or tensor.layout != torch.strided or tensor.is_nested:
            continue
        known = call.plan.outputs.get(path)
        if known is not None and path in uneven:
            known = known._replace(coupled=Cause(Place(f"the {named(path)}", "", 0), kind="count"))
        trace = _trace(call, known, path, leaf)
        if trace is not None and id(leaf) not in made:
            alias = tensor.as_subclass(type(tensor))
            vars(alias).update(vars(tensor))
            note_output(tensor, source.nodes)
            if alias.requires_grad and (lists := [p for p in call.plan.unsplit if path[: len(p)] == p]):
                alias.register_hook(functools.partial(_refuse_list, call, lists[0]))
            for trimmed in (trimmed for trimmed in trials if path in trimmed.dims):
                trace = _with_padding(call, trace, alias, trimmed, *trimmed.dims[path])
            source.give(alias, trace)
            made[id(leaf)] = PackedSequence(alias, *leaf[1:]) if isinstance(leaf, PackedSequence) else alias
        leaves[place] = made.get(id(leaf), leaf)
    return trees.rebuilt(output, leaves)


def _is_dense(leaf: Any) -> bool:
    """A plain tensor, or one of a subclass that only adds methods and attributes, as MONAI's does."""
    own = isinstance(leaf, (RecordCopies, torch.nn.Parameter))
    return isinstance(leaf, Tensor) and not own and type(leaf).__torch_dispatch__ is Tensor.__torch_dispatch__


def _shapes_in(output: Any, path: Path = ()) -> set[Path]:
    """A distribution, say, holds its tensors' shapes."""
    if isinstance(output, torch.Size):
        return {path}
    parts = trees.children(output) or {}
    return {found for key, part in parts.items() for found in _shapes_in(part, (*path, key))}


def _refuse_list(call: FollowedCall, path: Path, gradient: Tensor | None) -> None:
    if gradient is None:  # DDP sends that to the outputs that the loss leaves out.
        return
    call.batch.refuse(
        f"The loss uses the {named(path)}, a list that grows with the number of records, whose independence "
        "cannot be checked. Return tensors with one row per record."
    )


def _trace(call: FollowedCall, known: Output | None, path: Path, leaf: Any) -> flow.Trace | None:
    scope, order = call.batch.scope, call.order
    if isinstance(leaf, PackedSequence):
        codes = own.packed(np.asarray(order), leaf.sorted_indices, leaf.batch_sizes, leaf.data.ndim)
        return flow.Trace(scope, codes, ragged=True)
    place = Place(f"the {named(path)}", "", 0)
    if call.rows == 1:
        return flow.Trace(scope, own.everywhere(0, leaf.ndim))
    if known is None and not leaf.requires_grad:
        return None
    role, code = Kind.IRREGULAR if known is None else known.role, own.LOST
    if known is not None and isinstance(role, int) and role < leaf.ndim and leaf.shape[role] % call.rows == 0:
        return flow.Trace(scope, own.along(order, leaf.shape, role, time_first=known.time_first))
    if known is not None and known.coupled is not None:
        return flow.Trace(scope, own.everywhere(own.COUPLED, leaf.ndim), cause=known.coupled)
    if role in (Kind.MEAN, Kind.SUM):
        code = own.TOTAL
    terms = (TermWeight(-(role is Kind.MEAN), (), place),)
    return flow.Trace(scope, own.everywhere(code, leaf.ndim), terms, Cause(place))


def _with_padding(
    call: FollowedCall, trace: flow.Trace, tensor: Tensor, trimmed: Trimmed, dim: int, count: int
) -> flow.Trace:
    """The padded positions of one record must get no gradient, and must not count in a mean."""
    padding, rows_dim = trimmed.padding, trace.dim_of(call.order, tensor.shape) if trace.is_clean else None
    scope = trace.scope
    if rows_dim is None:
        scope.unproven = "the padded positions of the model's outputs could not be found"
        return trace
    where = tensor.shape, rows_dim, padding.row, call.rows, dim, count
    flags = own.padded(np.zeros_like(trace.owners), *where, left=padding.left)

    spans = zip(flags.shape, flags.nonzero(), strict=True)
    positions = tuple(slice(None) if size == 1 else slice(at.min(), at.max() + 1) for size, at in spans)

    guard(call, tensor, positions)
    return flow.Trace(scope, trace.owners | flags)


def guard(call: FollowedCall, tensor: Tensor, positions: Any) -> None:
    """These padded `positions` must get no gradient."""

    def refuse_gradient(gradient: Tensor | None) -> None:
        if gradient is not None and gradient[positions].nan_to_num().any():
            call.batch.refuse(
                "The loss depends on how far a record was padded, which the batch's longest record decides: "
                "the model's outputs at padded positions get a gradient. Mask them out of the loss, as "
                "labels of -100 do. With padding on the left, also mask the first token, which is predicted "
                "from a pad; or pad on the right."
            )

    if tensor.requires_grad:
        tensor.register_hook(refuse_gradient)

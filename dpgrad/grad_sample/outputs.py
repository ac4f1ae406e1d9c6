"""Gives the model's outputs their traces, so that the records are followed on to the loss."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from dpgrad import flow, marks, torch_private, trees
from dpgrad.flow import owners as own
from dpgrad.flow.follower import note_output
from dpgrad.flow.places import Place
from dpgrad.flow.scope import Escape, Verdict
from dpgrad.flow.trace import Cause, Past
from dpgrad.flow.weights import Term
from dpgrad.grad_sample.axes import Kind
from dpgrad.grad_sample.call import Call
from dpgrad.grad_sample.lengths import Trimmed
from dpgrad.grad_sample.plan import Output, Path
from dpgrad.grad_sample.taps.copies import RecordCopies, expanded


def named(path: Path) -> str:
    return f"model's output `{'.'.join(map(str, path))}`" if path else "model's output"


def read_rows(call: Call, arguments: Any) -> None:
    """Take the rows' order from the inputs' traces, and let the loss be judged."""
    batch, problem, whole = call.batch, None, []
    for tensor in trees.tensors(arguments):
        trace = flow.trace_of(tensor) if type(tensor) is marks.Marked else None
        if trace is None or call.rows not in tensor.shape:
            continue
        if trace.scope.rows == call.rows and batch.scope.memory is None and not batch.calls:
            batch.scope = trace.scope
        if trace.scope is not batch.scope:
            continue
        batch.scope.doubt = _doubt_in(trace) or batch.scope.doubt
        if trace.scope.rows != call.rows or trace.ragged:
            continue
        # Integers with one dimension may be offsets, which say where each record's own entries are.
        if trace.cause and trace.worst != own.LOST and (tensor.ndim > 1 or tensor.is_floating_point()):
            if trace.cause.kind == "padding":
                problem = f"depends on how far the others have it padded, through {trace.cause.place}"
            elif call.rows > 1 or trace.cause.kind == "ranks":
                problem = f"depends on other records, through {trace.cause.pool or trace.cause.place}"
        elif trace.is_clean:
            rows = own.rows_in(trace.owners)
            whole.append(len(rows) >= batch.real_records)
            if (order := own.compact(trace.owners >> 1)).size == call.rows == len(rows):
                call.order = order.reshape(-1).tolist()
    if whole and not any(whole) and call.rows > 1:
        problem = "repeats another, in the place of its own record"
    if problem and call.memory:
        batch.refuse(
            f"A row of the model's inputs {problem}, so one record's influence is not bounded. Transform "
            "each record by itself, and with statistics from public data."
        )
    if not call.is_even:
        batch.scope.escapes.append(Escape(call.rows, Place("the number of rows", "", 0), "count"))
    batch.scope.memory = call.memory


def _doubt_in(trace: flow.Trace) -> str | None:
    """Why an input of the model may not be its records' own, where no trial can tell."""
    if trace.worst == own.LOST and trace.cause is not None:
        return f"the records were lost at {trace.cause.place}, before the model"
    if Past.OVER_PADDING in trace.past:
        return (
            "the loop computes an input of the model from padded positions and real ones, so a record's "
            "gradient may depend on how far it was padded"
        )
    return None


def read_verdict(call: Call) -> None:
    """Backward has reached an output."""
    batch = call.batch
    verdict = batch.scope.running or Verdict(
        doubt="backward() began at a plain tensor, such as compiled code makes"
    )
    if verdict.refusal:
        batch.refuse(verdict.refusal)
    batch.doubt, batch.judged = verdict.doubt or (batch.doubt if batch.judged else None), True


def means_over_rows(call: Call, output: Any) -> set[Path]:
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


def pooled_copies_expanded(call: Call, output: Any) -> Any:
    """A scalar that holds both the records' mean and a parameter's copies becomes an ordinary one."""
    if not any(isinstance(leaf, RecordCopies) for leaf in trees.leaves(output)):
        return output
    pairs = zip(trees.paths(output), trees.leaves(output), strict=True)
    return trees.rebuilt(
        output, [expanded(leaf) if path in call.plan.outputs else leaf for path, leaf in pairs]
    )


def followed(call: Call, output: Any, trials: list[Trimmed], uneven: set[Path]) -> Any:
    """There are `trials` if this batch was used to test that padding does not matter.

    `uneven` is what `means_over_rows` found.
    """
    leaves, paths, made = trees.leaves(output), trees.paths(output), {}
    for trimmed in trials:
        call.batch.scope.doubt = trimmed.doubt or call.batch.scope.doubt
    has_loss = any(isinstance(leaf, Tensor) and leaf.ndim == 0 for leaf in leaves)
    for place, (path, leaf) in enumerate(zip(paths, leaves, strict=True)):
        if type(leaf) in (int, float):  # The count of its tokens, say.
            call.batch.scope.escapes.append(Escape(leaf, Place(f"the {named(path)}", "", 0), "count"))
        tensor = leaf.data if isinstance(leaf, PackedSequence) else leaf
        if type(tensor).__name__ == "AsyncCollectiveTensor" and not has_loss:
            tensor = tensor.clone()  # Tensor parallelism's pending result.
        if isinstance(tensor, RecordCopies):
            note_output(tensor.copies)
        if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_nested:
            continue
        known = call.plan.outputs.get(path)
        if known is not None and path in uneven:
            known = known._replace(coupled=Cause(Place(f"the {named(path)}", "", 0), kind="count"))
        trace = _trace(call, known, path, leaf)
        if trace is not None and id(leaf) not in made:
            alias = tensor.as_subclass(Tensor)
            note_output(tensor)
            if not call.is_even and tensor.ndim > 1 and tensor.requires_grad:
                call.batch.scope.escapes.append(
                    Escape(tensor.numel(), Place("the outputs' size", "", 0), "count")
                )
            if alias.requires_grad and (lists := [p for p in call.plan.unsplit if path[: len(p)] == p]):
                alias.register_hook(functools.partial(_refuse_list, call, lists[0]))
            for trimmed in (trimmed for trimmed in trials if path in trimmed.dims):
                trace = _with_padding(call, trace, alias, trimmed, *trimmed.dims[path])
            marks.traced(alias, trace)
            made[id(leaf)] = PackedSequence(alias, *leaf[1:]) if isinstance(leaf, PackedSequence) else alias
        leaves[place] = made.get(id(leaf), leaf)
    return trees.rebuilt(output, leaves)


def _refuse_list(call: Call, path: Path, gradient: Tensor | None) -> None:
    if gradient is None:  # DDP sends that to the outputs that the loss leaves out.
        return
    call.batch.refuse(
        f"The loss uses the {named(path)}, a list that grows with the number of records, whose independence "
        "cannot be checked. Return tensors with one row per record."
    )


def _trace(call: Call, known: Output | None, path: Path, leaf: Any) -> flow.Trace | None:
    scope, order = call.batch.scope, call.order
    if isinstance(leaf, PackedSequence):
        rows = np.asarray(order)[slice(None) if leaf.sorted_indices is None else leaf.sorted_indices.tolist()]
        codes = 2 * np.concatenate([rows[:count] for count in leaf.batch_sizes.tolist()]).astype(np.int32)
        return flow.Trace(scope, codes.reshape(-1, *[1] * (leaf.data.ndim - 1)), ragged=True)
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
    terms = (Term(-(role is Kind.MEAN), (), place),)
    return flow.Trace(scope, own.everywhere(code, leaf.ndim), terms, Cause(place))


def _with_padding(
    call: Call, trace: flow.Trace, tensor: Tensor, trimmed: Trimmed, dim: int, count: int
) -> flow.Trace:
    """The padded positions of one record must get no gradient, and must not count in a mean."""
    padding, rows_dim = trimmed.padding, trace.dim_of(call.order, tensor.shape) if trace.is_clean else None
    scope, place = trace.scope, Place("the padded length", "", 0)
    if rows_dim is None:
        scope.doubt = "the padded positions of the model's outputs could not be found"
        return trace
    where = tensor.shape, rows_dim, padding.row, call.rows, dim, count
    flags = own.padded(np.zeros_like(trace.owners), *where, left=padding.left)
    scope.escapes += [Escape(padding.width - shift, place, "padding") for shift in (0, 1)]

    spans = zip(flags.shape, flags.nonzero(), strict=True)
    positions = tuple(slice(None) if size == 1 else slice(at.min(), at.max() + 1) for size, at in spans)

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
    return flow.Trace(scope, trace.owners | flags)

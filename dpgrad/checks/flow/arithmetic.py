"""Rules for the operators that compute: entry by entry, along dimensions, and as products of matrices."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from dpgrad.checks.flow import owners as own
from dpgrad.checks.flow import weights
from dpgrad.checks.flow.operation import Operation, rule_for
from dpgrad.checks.flow.owners import COUPLED, LOST, TOTAL, Owners
from dpgrad.checks.flow.trace import Trace
from dpgrad.checks.flow.weights import UNIT, Factor, Terms, TermWeight

_NONE, _MEAN = 0, 1  # Values of a loss operator's `reduction`.


@rule_for("zeros_like ones_like empty_like full_like rand_like randn_like randint_like zero resize resize_as")
@rule_for("new_zeros new_ones new_empty new_full new_empty_strided uniform random exponential")
def constant(op: Operation) -> None:
    return None


@rule_for("clone detach alias _to_copy _pin_memory lift_fresh lift_fresh_copy neg tril triu _conj")
@rule_for("_to_dense _to_sparse _to_sparse_csr _to_sparse_csc _coalesce")
def unchanged(op: Operation) -> Trace | None:
    return op.trace(op.first)


@rule_for("copy fill")
def overwritten(op: Operation) -> Trace | None:
    source = op["src"] if op.name == "copy" else op["value"]
    return op.trace(source) and op.moved(op.owners(source, op.out.ndim), source)


@rule_for("native_dropout log_sigmoid_forward _prelu_kernel hardswish hardtanh rrelu_with_noise floor_divide")
@rule_for("gelu complex polar poisson binomial _standard_gamma bernoulli normal isin bucketize threshold")
@rule_for("leaky_relu elu celu mish softplus hardsigmoid __and__ __or__ __xor__ __iand__ __ior__ __ixor__")
def entry_by_entry(op: Operation) -> Trace | None:
    if op.name in ("bernoulli", "normal") and op.out is op.first and len(op.traces) == 1 and op.trace(op.out):
        return None  # It is filled with draws.
    first = next(iter(op.traces.values()))
    if len(op.traces) == 1 and op.name == "pow" and first.root is not None and first.root == op["exponent"]:
        return Trace(op.scope, own.everywhere(TOTAL, op.out.ndim), first.terms, first.cause)
    if len(op.traces) == 1 and first.is_clean and first.owners.ndim == op.out.ndim:
        return first
    return op.result(own.bent(_met(op, op.out.ndim)))


def _met(op: Operation, ndim: int) -> Owners:
    return functools.reduce(own.added, (own.widened(trace.owners, ndim) for trace in op.traces.values()))


def summed(op: Operation, values: Sequence[Any]) -> tuple[list[Owners], Terms]:
    """The owners and terms of summands. One without a gradient only shifts the sum, whatever is in it."""
    followed = [(value, trace) for value in values if (trace := op.trace(value))]
    live = [trace for value, trace in followed if getattr(value, "requires_grad", False)]
    parts = [
        np.where(trace.owners == COUPLED, np.int32(TOTAL), trace.owners)
        if live and trace.worst == COUPLED and trace not in live
        else trace.owners
        for _, trace in followed
    ]
    return parts, weights.together(trace.terms for trace in live or [trace for _, trace in followed[:1]])


@rule_for("add sub rsub")
def addition(op: Operation) -> Trace:
    parts, terms = summed(op, [op["self"], op["other"]])
    owners = functools.reduce(own.added, (own.widened(part, op.out.ndim) for part in parts))
    if op["alpha"] not in (None, 1):
        terms = weights.times(terms, _as_terms(op, op["alpha"]))
    if owners.size == 1 and owners.item() == TOTAL and not all(term.pool for term in terms):
        place = op.place()  # A loop over the records.
        terms = weights.together([tuple(term._replace(pool=term.pool or place) for term in terms)])
    return op.result(owners, terms)


@rule_for("mul div")
def product(op: Operation) -> Trace | None:
    if op["rounding_mode"] is not None:
        return entry_by_entry(op)
    left, right, ndim = op["self"], op["other"], op.out.ndim
    divides = op.name == "div"
    second = own.bent(op.owners(right, ndim)) if divides else op.owners(right, ndim)
    terms = weights.times(_as_terms(op, left), _as_terms(op, right), -1 if divides else 1)
    return op.result(own.multiplied(op.owners(left, ndim), second), terms)


def _as_terms(op: Operation, value: Any) -> Terms:
    if trace := op.trace(value):
        return trace.terms
    scope = op.scope
    if scope.memory is None or isinstance(value, (bool, complex)):
        return UNIT
    if isinstance(value, Tensor):
        if value.requires_grad or value.is_complex() or not (value.is_floating_point() or value.ndim == 0):
            return UNIT
    elif value in op.literals and value != 0:
        return UNIT
    place = op.place()
    by_size, pooled = place[1:] in scope.size_reads, any(t.worst == TOTAL for t in op.traces.values())
    if by_size and pooled and not isinstance(value, Tensor) and value == scope.rows > 4:
        return (TermWeight(1),)  # As in `loss * len(x)`. A smaller number could be anything.
    return (TermWeight(0, ((Factor(value, place, by_size and pooled), 1),)),)


@rule_for("where masked_fill")
def choice(op: Operation) -> Trace:
    condition = op["condition"] if op.name == "where" else op["mask"]
    parts, terms = summed(op, [value for value in op.arguments.values() if value is not condition])
    ndim = op.out.ndim
    values = functools.reduce(own.added, (own.widened(p, ndim) for p in parts), op.owners(None, ndim))
    return op.result(own.multiplied(own.bent(op.owners(condition, ndim)), values), terms or UNIT)


def dropped(owners: Owners, dims: Sequence[int], ndim: int) -> Owners:
    """Folded owners, for an output that may lack the folded dimensions."""
    if owners.size == 1:
        return owners.reshape((1,) * ndim)
    return owners if owners.ndim == ndim else owners.squeeze(tuple(dims))


def reduced(op: Operation, source: Trace, dims: Sequence[int], *, mean: bool) -> Trace:
    """After a sum or a mean along `dims`."""
    cells, terms, ndim = source.owners, source.terms, op.out.ndim
    owners = own.folded(cells, dims, linear=True)
    crosses = any(cells.shape[dim] != 1 for dim in dims)
    ragged = source.ragged and not crosses and len(dims) < cells.ndim
    if mean and source.ragged and not ragged and source.worst != LOST:
        return op.result(own.everywhere(COUPLED, ndim), kind="count", ragged=False)
    if mean and crosses and source.is_clean and own.mixes_padding(cells, dims):
        return op.result(own.everywhere(COUPLED, ndim), kind="padding", ragged=False)
    pools = (crosses and (owners == TOTAL).any()) or (source.ragged and not ragged)
    if pools and not all(term.pool for term in terms):
        if mean and source.is_clean and not _is_even(op, cells):
            return op.result(own.everywhere(COUPLED, ndim), kind="count", ragged=False)
        terms = weights.pooled(terms, op.place(), mean=mean)
        owners = np.minimum(owners, np.int32(TOTAL))  # Even if one record alone was picked.
    return op.result(dropped(owners, dims, ndim), terms, ragged=ragged)


def _is_even(op: Operation, cells: Owners) -> bool:
    """Whether a mean's divisor is a fixed multiple of the number of rows."""
    counts = np.bincount(cells[cells >= 0] >> 1, minlength=op.scope.rows)
    has_a_row_each = cells.size == op.scope.rows and counts.max() == 1  # Some of them may be constants.
    if op.scope.memory is None or not op.scope.memory.rows_vary or has_a_row_each:
        counts = counts[counts > 0]
    return bool((counts == counts[0]).all())


@rule_for("sum nansum mean")
def total(op: Operation) -> Trace:
    source = op.traces[id(op.first)]
    return reduced(op, source, op.dims(op["dim"], op.first.ndim), mean=op.name == "mean")


@rule_for("max min amax amin aminmax argmax argmin prod logsumexp var std var_mean std_mean any all median")
@rule_for("nanmedian kthvalue mode count_nonzero norm linalg_vector_norm topk cummax cummin logcumsumexp")
@rule_for("_softmax _safe_softmax _log_softmax cumsum cumprod glu _fft_r2c _fft_c2c _fft_c2r _is_all_true")
@rule_for("_is_any_true bincount histc _unique _unique2 unique_dim unique_consecutive _pdist_forward trace")
def along_dimensions(op: Operation) -> Trace | None:
    if op["other"] is not None:
        return entry_by_entry(op)
    whole = op.name.lstrip("_").startswith(("unique", "bincount"))
    dims = op.dims(None if whole else op["dim"], op.first.ndim)
    cells = _met(op, op.first.ndim)
    owners = dropped(own.folded(cells, dims, linear=False), dims, op.out.ndim)
    source = next(iter(op.traces.values()))
    if whole and owners.min(initial=0) == COUPLED:  # The records' values decide its length.
        return op.result(owners, ragged=True)
    if source.ragged and len(dims) == cells.ndim and source.worst != LOST:
        return op.result(own.everywhere(COUPLED, op.out.ndim), ragged=False)
    power = op["ord"] if op.name == "linalg_vector_norm" else op["p"] if op.name == "norm" else None
    if power is not None and 0 < power < math.inf and source.is_clean and (owners == COUPLED).all():
        terms = weights.pooled(UNIT, op.place(), mean=False)
        return (
            op.result(owners, terms, root=power) if power != 1 else op.result(owners - COUPLED + TOTAL, terms)
        )
    return op.result(owners)


@rule_for("searchsorted multinomial _sample_dirichlet")
def along_the_last(op: Operation) -> Trace:
    owners = own.widened(own.folded(op.owners(op.first), [op.first.ndim - 1], linear=False), op.out.ndim)
    if op.name == "searchsorted":
        owners = own.bent(own.added(owners, op.owners(op["self"], op.out.ndim)))
    return op.result(owners)


def _as_loss(op: Operation, cells: Owners) -> Trace:
    """The result of a loss operator whose unreduced losses would have these owners."""
    each = op.result(own.bent(cells))
    if op["reduction"] == _NONE:
        return each
    return reduced(op, each, range(cells.ndim), mean=op["reduction"] == _MEAN)


@rule_for("mse_loss smooth_l1_loss huber_loss soft_margin_loss")
@rule_for("binary_cross_entropy binary_cross_entropy_with_logits")
def loss_by_entry(op: Operation) -> Trace:
    return _as_loss(op, _met(op, max(op["self"].ndim, op["target"].ndim)))


@rule_for("nll_loss_forward nll_loss2d_forward multi_margin_loss multilabel_margin_loss_forward")
def loss_over_classes(op: Operation) -> list[Trace | None]:
    scores, target = op["self"], op["target"]
    dim = min(1, scores.ndim - 1)
    by_target = op.owners(target)
    if target.ndim == scores.ndim:
        by_target = own.folded(by_target, [dim], linear=False).squeeze(dim)
    cells = own.added(own.folded(op.owners(scores), [dim], linear=False).squeeze(dim), by_target)
    if op.trace(op["weight"]):
        cells = own.added(cells, own.folded(op.owners(op["weight"]), [0], linear=False).reshape(()))
    loss = _as_loss(op, cells)
    if op.name.startswith("nll") and op["reduction"] == _MEAN and loss.worst == TOTAL:
        loss = op.result(own.everywhere(COUPLED, 0), kind="count")  # It divides by the targets' weights.
    count = own.folded(by_target, range(by_target.ndim), linear=True).reshape(())
    return [loss, op.result(count) if op.name.startswith("nll") else None][: len(op.outputs)]


@rule_for("_ctc_loss _cudnn_ctc_loss")
def connectionist_loss(op: Operation) -> list[Trace | None]:
    owners = own.folded(op.owners(op["log_probs"]), [0, 2], linear=False).reshape(-1)
    if op["targets"].ndim == 2:
        owners = own.bent(own.added(owners, own.folded(op.owners(op["targets"]), [1], linear=False)[:, 0]))
    return [op.result(owners, ragged=False), None]


@rule_for("mm bmm mv dot vdot addmm baddbmm addmv _cdist_forward _euclidean_dist")
def matrix_product(op: Operation) -> Trace:
    tensors = [value for value in op.arguments.values() if isinstance(value, Tensor)]
    *bias, left, right = tensors
    distance = "dist" in op.name
    first, second = op.owners(left, max(left.ndim, 2)), op.owners(right)
    second = second[:, None] if right.ndim == 1 else second.swapaxes(-1, -2) if distance else second
    first, second = first[..., :, :, None], second[..., None, :, :]
    if math.prod(np.broadcast_shapes(first.shape, second.shape)) > 1 << 24:
        return op.lost(op.out.ndim)
    cells = own.multiplied(first, second)
    owners = own.folded(cells, [cells.ndim - 2], linear=not distance).squeeze(-2)
    owners = owners.reshape(()) if left.ndim == 1 else owners[:, 0] if right.ndim == 1 else owners
    terms = UNIT
    if (owners == TOTAL).any():
        terms = weights.times(_as_terms(op, left), _as_terms(op, right))
        if cells.shape[-2] > 1 and not all(term.pool for term in terms):
            terms = weights.pooled(terms, op.place(), mean=False)
    return op.result(own.added(owners, op.owners(bias[0], op.out.ndim)) if bias else owners, terms)


@rule_for("native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training cudnn_batch_norm")
def batch_norm(op: Operation) -> list[Trace | None]:
    owners = op.owners(op.first)
    if op["training"]:
        owners = own.folded(owners, [dim for dim in range(owners.ndim) if dim != 1], linear=False)
    return [op.result(own.bent(owners)), *[None] * (len(op.outputs) - 1)]


@rule_for("native_layer_norm _fused_rms_norm linalg_cholesky_ex linalg_inv_ex")
@rule_for("_linalg_det _linalg_slogdet linalg_matrix_exp")
def along_the_last_few(op: Operation) -> list[Trace | None]:
    count = 2 if op["normalized_shape"] is None else len(op["normalized_shape"])
    ndim = max(value.ndim for value in op.arguments.values() if op.trace(value))
    parts = (own.widened(trace.owners, ndim) for trace in op.traces.values())
    folded = (own.folded(part, range(ndim - count, ndim), linear=False) for part in parts)
    owners = own.bent(functools.reduce(own.added, folded))
    leading = owners.shape[: ndim - count]
    return [op.result(owners.reshape(leading + (1,) * (out.ndim - len(leading)))) for out in op.outputs]


@rule_for(*(f"{kind}_pad{count}d" for kind in ("reflection", "replication") for count in (1, 2, 3)))
def padded_from_within(op: Operation) -> Trace:
    dims = range(op.out.ndim - len(op["padding"]) // 2, op.out.ndim)
    return op.result(own.folded(op.owners(op.first), dims, linear=False))


@rule_for("linalg_solve_triangular _linalg_solve_ex cholesky_solve")
def solution(op: Operation) -> list[Trace | None]:
    """Each column of the right-hand side is solved by itself."""
    matrix, sides = (op["input2"], op.first) if op.name == "cholesky_solve" else (op.first, op["B"])
    ndim, vectors = op.out.ndim, sides.ndim == 1 or sides.shape == matrix.shape[:-1]
    whole = own.folded(op.owners(matrix), [matrix.ndim - 2, matrix.ndim - 1], linear=False)
    is_vector = vectors and op.name == "_linalg_solve_ex"
    each = own.folded(
        op.owners(sides, ndim), [ndim - (1 if is_vector or op["left"] is False else 2)], linear=False
    )
    owners = own.bent(own.added(own.widened(whole[..., 0] if is_vector else whole, ndim), each))
    return [op.result(owners), *[None] * (len(op.outputs) - 1)]


# The operators that take each entry of the first dimension by itself, by a part of their names.
BY_FIRST_DIMENSION = (
    *("convolution", "pool", "upsample", "grid_sampler", "im2col", "col2im"),
    *("group_norm", "scaled_dot_product", "pixel_shuffle", "pixel_unshuffle", "affine_grid"),
)


def by_first_dimension(op: Operation) -> list[Trace | None]:
    if op.trace(op["weight"]):
        return [op.lost(out.ndim) for out in op.outputs]
    parts = [
        own.folded(t.owners, range(1, t.owners.ndim), linear=False).reshape(-1) for t in op.traces.values()
    ]
    owners = own.bent(functools.reduce(own.added, parts))
    if owners.min(initial=0) < TOTAL and all(trace.is_clean for trace in op.traces.values()):
        return [op.lost(out.ndim) for out in op.outputs]  # The rows lie elsewhere, as channels or groups.
    return [op.result(owners.reshape(-1, *(1,) * (out.ndim - 1))) if out.ndim else None for out in op.outputs]

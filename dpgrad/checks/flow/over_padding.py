"""Whether an operation outside the model makes a record's real entries depend on how far that is padded.

Padding that gets no gradient can still count, as a zero does in a softmax. So where it meets real entries,
its values must be such that the operation ignores them. Reading them waits for a GPU.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from dpgrad.checks.flow import arithmetic
from dpgrad.checks.flow import owners as own
from dpgrad.checks.flow.by_place import Constants
from dpgrad.checks.flow.operation import Operation, Rule
from dpgrad.checks.flow.trace import Past, Trace

# How loops find lengths and positions in a mask, or in ids.
_LENGTHS = ("sum", "cumsum", "any", "all", "count_nonzero", "argmax")
_SOFTMAXES = ("_softmax", "_safe_softmax")
_EXPONENTIAL, _NEGLIGIBLE = (*_SOFTMAXES, "_log_softmax", "logsumexp"), 50
_IGNORE_ZEROS = ("sum", "nansum", "norm", "linalg_vector_norm")
# A loss may mask what these give, and then backward shows whether the padding counts.
_LINEAR = ("cumsum", "_fft_r2c", "_fft_c2c", "_fft_c2r")
_BY_ENTRY = arithmetic.entry_by_entry, arithmetic.addition, arithmetic.product, arithmetic.choice


def noted(op: Operation, rule: Rule | None, trace: Trace, given: Constants) -> Trace:
    """The trace of a result that is computed, with what the operation has made of the padding."""
    padded = [t for t in op.tensors if id(t) in op.traces and op.traces[id(t)].has_padding]
    if not padded:
        return trace
    if rule in _BY_ENTRY and trace.has_padding:
        counts = any(_goes_by_position(op, trace, constant) for constant in given.values())
        return replace(trace, past=trace.past | Past.OVER_PADDING) if counts else trace
    owners, counts = trace.owners, not trace.has_padding
    if op.name in _LENGTHS and op.first.ndim == 2 and not trace.has_padding and not _may_pool_scores(op):
        return trace
    if trace.is_clean and not op.out.is_meta and rule is arithmetic.matrix_product and "dist" not in op.name:
        counts = _counts_in_product(op, trace)
    elif trace.is_clean and not op.out.is_meta and rule in (arithmetic.total, arithmetic.along_dimensions):
        counts, padding = _counts_along(op), own.is_padding(op.owners(op.first))
        if op.name in _SOFTMAXES:
            owners = np.where(padding, owners | 1, owners)
        elif op.name == "sum" and op.out.shape == (len(trace.records),) and not _at(op.first, padding).any():
            owners = np.where(owners > 0, owners & ~1, owners)  # Of a chunk that has only padding for one.
    bends = rule in (arithmetic.along_dimensions, arithmetic.along_the_last_few) or "attention" in op.name
    bends = bends and op.name not in _LINEAR and op.out.is_floating_point()
    past = Past.OVER_PADDING | (Past.BENT if bends and any(t.requires_grad for t in padded) else Past.NOTHING)
    return replace(trace, owners=owners, past=trace.past | past if counts else trace.past)


def _may_pool_scores(op: Operation) -> bool:
    """A sum of real numbers may be no length. Once the model has run, only a trial step waits to see."""
    return (
        op.name == "sum" and op.first.is_floating_point() and (op.scope.tries_padding or not op.scope.memory)
    )


def _at(tensor: Tensor, where: np.ndarray) -> Tensor:
    return tensor.detach().masked_select(torch.from_numpy(where).to(tensor.device))


def _beside_real(owners: own.Owners, dims: list[int]) -> np.ndarray:
    """The padded entries that meet real ones along `dims`."""
    padding = own.is_padding(owners)
    return padding & ~padding.all(tuple(dims), keepdims=True)


def _counts_along(op: Operation) -> bool:
    owners, dims = op.owners(op.first), op.dims(op["dim"], op.first.ndim)
    met = _beside_real(owners, dims)
    if op["other"] is not None or not met.any():
        return False
    values = _at(op.first, met)
    if op.name in _IGNORE_ZEROS:
        return bool(values.any())
    real = _at(op.first, met.any(tuple(dims), keepdims=True) & ~met)
    if op.name in _EXPONENTIAL:
        return not values.max() < real.max() - _NEGLIGIBLE
    if op.name in ("max", "amax"):
        return not values.max() <= real.min()
    return op.name not in ("min", "amin") or not values.min() >= real.max()


def _counts_in_product(op: Operation, trace: Trace) -> bool:
    *_, left, right = (value for value in op.arguments.values() if isinstance(value, Tensor))
    for side, (tensor, dim) in enumerate(((left, left.ndim - 1), (right, max(right.ndim - 2, 0)))):
        if (met := _beside_real(op.owners(tensor), [dim])).any():
            nonzero = [factor.detach() != 0 for factor in (left, right)]
            nonzero[side] = nonzero[side] & torch.from_numpy(met).to(tensor.device)
            if _at(nonzero[0].float() @ nonzero[1].float(), ~own.is_padding(trace.owners)).any():
                return True
    return False


def _goes_by_position(op: Operation, trace: Trace, constant: Tensor) -> bool:
    """Padding on the left moves a record along a table of positions."""
    if constant.numel() < 2 or constant.is_meta or not op.out.is_floating_point():
        return False
    for dim in own.padded_dims(trace.owners):
        if (along := dim - op.out.ndim) >= -constant.ndim and own.is_padding(trace.owners).take(0, dim).any():
            values = constant.detach()
            if not (values == values.narrow(along, 0, 1)).all():
                return True
    return False

"""A language model's head with its cross-entropy, computed in chunks so that the logits never exist at once.

B records, T positions (N of all records), D features, V words. With δ = softmax - one-hot, times the gradient
at each position's loss, a record's gradient is the sum over t of the outer product of δ and the hidden state.
Each chunk of the vocabulary is an ordinary form for some rows of the weight. Its δ is computed again whenever
it is needed, by the same operations on the same values, so the chunks that are measured are those released.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from dpgrad.forms.base import (
    EVERY_ROW,
    DenseForm,
    Form,
    Term,
    add_together,
    cheapest,
    in_runs,
    inner_products,
    measures_of,
    of_parts,
    sketched,
)
from dpgrad.forms.outer import OuterForm
from dpgrad.forms.products import signs, wide, widen
from dpgrad.forms.rows import RowsForm, within
from dpgrad.forms.sums import Weights
from dpgrad.kernels import Kernel, Random, on_gpu

IGNORED = -100
# What `scores_of` gives for each position. Only the loss has a gradient, and the last four are optional.
LOSS, LOG_SUM, ENTROPY, MEAN_LOGIT, IS_TOP, LOG_SUM_OF_SQUARES = range(6)
# The logits in a chunk. An accelerator takes more, to save launches.
_CHUNK, _CHUNK_ON_CPU = 1 << 26, 1 << 23
# A gradient or a δ of up to so many chunks' values is kept, and not computed again.
_KEPT = 4


def _chunk(like: Tensor) -> int:
    return _CHUNK_ON_CPU if like.is_cpu else _CHUNK


def _can_look(tensor: Tensor) -> bool:
    """Whether it costs nothing to ask which positions have a target."""
    return type(tensor) is Tensor and tensor.is_cpu


def scores_of(
    hidden_ND: Tensor, weight_VD: Tensor, targets_N: Tensor, *, metrics: bool, slopes: bool
) -> tuple[Tensor, Tensor]:
    """`[N, 2]`, or with `metrics` `[N, 6]`; and with `slopes` each loss's gradient at its hidden state.

    Both are zero where the target is `IGNORED`.
    """
    scores_NK = hidden_ND.new_zeros((len(targets_N), 6 if metrics else 2), dtype=wide(hidden_ND.dtype))
    slopes_ND, counted_N = hidden_ND.new_zeros(hidden_ND.shape if slopes else 0), targets_N != IGNORED
    places_N = (
        counted_N.nonzero()[:, 0]
        if _can_look(targets_N)
        else torch.arange(len(targets_N), device=targets_N.device)
    )
    for rows in places_N.split(max(_chunk(hidden_ND) // len(weight_VD), 1)) if len(places_N) else ():
        counted, logits = counted_N[rows], torch.mm(hidden_ND[rows], weight_VD.T)
        targets, found = targets_N[rows] * counted, _statistics(logits, metrics)
        losses = found[:, :1] - logits.gather(1, targets[:, None])
        if metrics:
            found[:, IS_TOP - 1] = found[:, IS_TOP - 1] == targets
        scores_NK[rows] = torch.cat([losses, found], 1).masked_fill_(~counted[:, None], 0)
        if slopes:
            slopes_ND[rows] = torch.mm(
                _deltas(logits, found[:, 0], targets, counted.to(found.dtype)), weight_VD
            )
    return scores_NK, slopes_ND


def head_form(
    hidden_BTD: Tensor, weight_VD: Tensor, targets_BT: Tensor, log_sums_BT: Tensor, scales_BT: Tensor
) -> Form:
    """The weight's form, where `scales_BT` is the gradient at each position's loss."""
    counted_BT = targets_BT != IGNORED
    parts = [targets_BT, log_sums_BT, scales_BT.masked_fill(~counted_BT, 0)]
    if _can_look(targets_BT):  # Prompts and padding are left out, as far as the longest answer allows.
        kept_BS = counted_BT.argsort(dim=1, descending=True, stable=True)[
            :, : max(int(counted_BT.sum(1).max()), 1)
        ]
        hidden_BTD = hidden_BTD.take_along_dim(kept_BS[..., None], 1)
        parts = [part.gather(1, kept_BS) for part in parts]
    (records, count, width), most = hidden_BTD.shape, _KEPT * _chunk(hidden_BTD)
    if width < count and records * weight_VD.numel() <= most:
        return DenseForm(HeadForm(weight_VD, hidden_BTD, *parts).dense())
    if records * count * len(weight_VD) <= most:
        return OuterForm(_deltas_for(weight_VD, 0, hidden_BTD, *parts), hidden_BTD)
    # A copy, because FSDP2 frees the weight, and because nothing may change it between measuring and summing.
    return HeadForm(weight_VD.clone(), hidden_BTD, *parts)


class HeadForm(Form):
    """The `parts` are the hidden states `[B, T, D]`, and the targets, log-sums and scales `[B, T]`."""

    _meets_rows = True

    def __init__(self, weight_VD: Tensor, *parts: Tensor) -> None:
        self._weight, self._by_position = weight_VD, parts

    def _deltas(self) -> Iterator[tuple[slice, Tensor]]:
        hidden_BTD, words = self._by_position[0], len(self._weight)
        width = max(_chunk(hidden_BTD) // hidden_BTD.shape[:2].numel() // 64, 1) * 64
        for start in range(0, words, width):
            rows = slice(start, min(start + width, words))
            yield rows, _deltas_for(self._weight[rows], start, *self._by_position)

    def _chunks(self) -> Iterator[tuple[slice, Form]]:
        return ((rows, cheapest(OuterForm(deltas, self._by_position[0]))) for rows, deltas in self._deltas())

    def dense(self) -> Tensor:
        hidden_BTD = self._by_position[0]
        values_BVD = hidden_BTD.new_empty(
            (len(hidden_BTD), *self._weight.shape), dtype=wide(hidden_BTD.dtype)
        )
        for rows, form in self._chunks():
            values_BVD[:, rows] = form.dense()
        return values_BVD

    def _measure(self) -> tuple[Tensor, Tensor]:
        return _of_all([measures_of(form) for _, form in self._chunks()])

    def _inner(self, other: Form) -> tuple[Tensor, Tensor | float]:
        """For a tied embedding. The same pass measures this form."""
        if not isinstance(other, RowsForm):
            return super()._inner(other)
        found = [
            (measures_of(form), *inner_products(within(other, rows), form)) for rows, form in self._chunks()
        ]
        measures, inners, losses = zip(*found, strict=True)
        self._measured = _of_all(measures)
        return torch.stack(inners).sum(0), sum(losses)

    def _add_to(self, out: Tensor, weights: Weights, *, overwrite: bool) -> None:
        for rows, form in self._chunks():
            add_together([Term(form, out[rows], weights, overwrite)])

    def _grouped(self, size: int, rows: slice | Tensor = EVERY_ROW) -> Form:
        return HeadForm(
            self._weight, *(in_runs(part, size, rows).flatten(1, 2) for part in self._by_position)
        )

    def _sketch(self) -> Tensor:
        signs_VK = signs(len(self._weight), self._weight, 0)
        left_BTK = torch.stack([widen(deltas @ signs_VK[rows]) for rows, deltas in self._deltas()]).sum(0)
        return sketched(left_BTK, self._by_position[0])

    def _held(self) -> tuple[Tensor, ...]:
        """Those that grow with the records."""
        return self._by_position


def _of_all(measures: Any) -> tuple[Tensor, Tensor]:
    squares_KB, magnitudes_KB = map(torch.stack, zip(*measures, strict=True))
    return of_parts(squares_KB, magnitudes_KB, 0)


def _deltas_for(
    weight_VD: Tensor,
    first: int,
    hidden_BTD: Tensor,
    targets_BT: Tensor,
    log_sums_BT: Tensor,
    scales_BT: Tensor,
) -> Tensor:
    """δ for the rows of the weight that begin at the word `first`."""
    logits_NV = torch.mm(hidden_BTD.flatten(0, 1), weight_VD.T)
    parts = (part.flatten() for part in (log_sums_BT, targets_BT - first, scales_BT))
    return _deltas(logits_NV, *parts).view(*targets_BT.shape, -1)


def _suits_kernels(logits_NV: Tensor) -> bool:
    return on_gpu(logits_NV) and logits_NV.dtype != torch.float64


def _statistics(logits_NV: Tensor, metrics: bool) -> Tensor:
    """Each row's scores from `LOG_SUM` on, with its likeliest word in the place of `IS_TOP`."""
    found = STATISTICS.attempt(logits_NV, logits_NV, metrics) if _suits_kernels(logits_NV) else None
    return _statistics_by_torch(logits_NV, metrics) if found is None else found


def _statistics_by_torch(logits_NV: Tensor, metrics: bool) -> Tensor:
    logs_NV = logits_NV.log_softmax(1, dtype=wide(logits_NV.dtype))
    largest_N = logs_NV.amax(1)
    found = [logits_NV.amax(1) - largest_N]
    if metrics:
        chances_NV = logs_NV.exp()
        found += [
            -logs_NV.mul_(chances_NV).sum(1),
            logits_NV.mean(1, dtype=logs_NV.dtype),
            logits_NV.argmax(1),
        ]
        found.append(2 * torch.linalg.vector_norm(chances_NV, dim=1).log())
    return torch.stack(found, 1)


def _deltas(logits_NV: Tensor, log_sums_N: Tensor, targets_N: Tensor, scales_N: Tensor) -> Tensor:
    """δ, in the place of the logits. A target may lie outside these words."""
    arguments = logits_NV, log_sums_N, targets_N, scales_N
    found = DELTAS.attempt(logits_NV, *arguments) if _suits_kernels(logits_NV) else None
    return _deltas_by_torch(*arguments) if found is None else found


def _deltas_by_torch(logits_NV: Tensor, log_sums_N: Tensor, targets_N: Tensor, scales_N: Tensor) -> Tensor:
    # A position without a target has no log-sum, and its chances must not overflow.
    values_NV = widen(logits_NV).sub_(log_sums_N.masked_fill(scales_N == 0, torch.inf)[:, None]).exp_()
    inside_N = (targets_N >= 0) & (targets_N < logits_NV.shape[1])
    values_NV.scatter_add_(1, (targets_N * inside_N)[:, None], -inside_N.to(values_NV.dtype)[:, None])
    return torch.mul(values_NV, scales_N[:, None], out=logits_NV)


def _example(
    random: Random, count: int, words: int, dtype: torch.dtype = torch.bfloat16
) -> tuple[Tensor, ...]:
    log_sums_N, scales_N = random(2, count, dtype=torch.float32)
    scales_N[0] = 0
    return (
        random(count, words, dtype=dtype),
        log_sums_N + 5,
        torch.arange(count, device=scales_N.device) * 401 - 100,
        scales_N,
    )


STATISTICS = Kernel(
    "softmax of a head",
    "dpgrad.forms.fused.head:statistics",
    _statistics_by_torch,
    lambda random: (random(512, 1 << 17), False),
    lambda random: [(3 * random(5, 5001), False), (3 * random(5, 5001, dtype=torch.float32), True)],
    lambda _, found, expected: found.shape == expected.shape and found.allclose(expected, 1e-4, 1e-4),
)
DELTAS = Kernel(
    "gradient at a head's logits",
    "dpgrad.forms.fused.head:deltas",
    _deltas_by_torch,
    lambda random: _example(random, 4096, 1 << 14),
    lambda random: [_example(random, 7, 2001), _example(random, 7, 2001, torch.float32)],
    repeats=True,
)

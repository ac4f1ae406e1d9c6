"""Refuses a model in which one record's output depends on the others, or that stores what it saw."""

import itertools
import math
from collections.abc import Container
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.utils import rnn

from dpgrad import trees
from dpgrad.checks.flow import Trace
from dpgrad.checks.flow.owners import COUPLED, LOST, TOTAL
from dpgrad.checks.flow.places import Place
from dpgrad.checks.outputs import named
from dpgrad.checks.probe.recording import Recording
from dpgrad.checks.probe.survey import Survey, tolerance_for
from dpgrad.errors import PrivacyError
from dpgrad.grad_sample.axes import CallAxes, Kind, Role
from dpgrad.grad_sample.plan import Output, Path, Structure


def by_record(leaf: Any, role: Role, rows: int, *, time_first: bool = False) -> Tensor:
    """`[B, ...]`: an output's values for each record."""
    if isinstance(leaf, rnn.PackedSequence):
        return rnn.pad_packed_sequence(leaf, batch_first=True)[0].detach()
    assert isinstance(role, int)
    whole = (leaf.full_tensor() if isinstance(leaf, DTensor) else leaf).detach()
    return CallAxes((), (), time_first=time_first).stacked(whole, role, rows)


def differ(first: Tensor, second: Tensor, tolerance: float) -> bool:
    return distance(first, second) > tolerance


def distance(first: Tensor, second: Tensor) -> float:
    """Relative to `first`, where both have entries. NaN equals NaN, and infinities equal each other."""
    common = tuple(slice(min(sizes)) for sizes in zip(first.shape, second.shape, strict=True))
    error = size = 0.0
    for ours, theirs in zip(
        *(tensor.detach()[common].flatten().split(1 << 20) for tensor in (first, second)), strict=True
    ):
        usable = ours.abs() < 1e15
        if not torch.equal(usable, theirs.abs() < 1e15):
            return math.inf
        dtype = torch.complex64 if ours.is_complex() else torch.float32
        ours, theirs = (piece.masked_fill(~usable, 0).to(dtype) for piece in (ours, theirs))
        error += float((ours - theirs).abs().square().sum())
        size += float(ours.abs().square().sum())
    return float(max(error**0.5 - 1e-12, 0) / (size**0.5 or 1e-300))


class Outputs:
    """The outputs of the model: their places among its leaves, and the roles of the differentiable ones."""

    def __init__(self, survey: Survey) -> None:
        self.survey = survey
        self.runs = [trees.leaves(recording.output) for recording in survey.recordings]
        if len({len(leaves) for leaves in self.runs}) > 1:
            raise PrivacyError(
                "The number of the model's outputs changes with the number of records. Return tensors "
                "with one row per record."
            )
        columns = dict(enumerate(zip(*self.runs, strict=True)))
        self.all_roles = {
            place: survey.role_of(leaves) for place, leaves in columns.items() if trees.tensors(leaves[0])
        }
        self.roles = {
            place: role
            for place, role in self.all_roles.items()
            if any(tensor.requires_grad for tensor in trees.tensors(columns[place][0]))
        }
        self.time_first: set[int] = set()
        self.repeatable = True  # False if the outputs are random even under `WithoutRandomness`.
        self.seedable = True  # False if they are random even under one seed.
        self.rearranges = True  # False if the traces show that no operation takes the rows apart.
        self.paths = trees.paths(survey.first.output)
        self.pair = self.runs[
            survey.rows.index(2) if 2 in survey.rows else 0
        ]  # Of the first and last record.
        # What the traces say of the outputs without rows, and the scalars that come from the others alone.
        self.traces: dict[int, Trace] = {}
        self.derived: set[int] = set()
        self.pools: dict[Any, int | None] = {}  # Where the model's own code sums over the records.

    def planned(self) -> dict[Path, Output]:
        found = {}
        for place, role in self.all_roles.items():
            trace = self.traces.get(place)
            if isinstance(role, int) or role is Kind.PACKED:
                found[self.paths[place]] = Output(role, place in self.time_first)
            elif trace is not None:
                if (
                    place not in self.roles or trace.worst == LOST
                ):  # A count, say; or only values vouch for it.
                    role = Kind.SUM if trace.worst == TOTAL else Kind.IRREGULAR
                elif trace.worst == TOTAL and not self.repeatable:  # Its values, being random, show nothing.
                    weights = {(term.power, *term.factors) for term in trace.terms}
                    role = Kind.MEAN if weights == {(-1,)} else Kind.SUM if weights == {(0,)} else role
                found[self.paths[place]] = Output(
                    role, coupled=trace.cause if trace.worst == COUPLED else None
                )
        return found

    def of_kind(self, *kinds: Kind) -> list[int]:
        return [place for place, role in self.roles.items() if role in kinds]

    @property
    def batched(self) -> list[int]:
        return [place for place, role in self.roles.items() if isinstance(role, int) or role is Kind.PACKED]

    def rows_of(self, leaves: list[Any], place: int, rows: int) -> Tensor:
        return by_record(leaves[place], self.roles[place], rows, time_first=place in self.time_first)

    def depend_on_others(self) -> int | None:
        """The first output that is not the same for a record in the whole batch and in a part of it."""
        for place in self.batched:
            if self._changes(place):
                self.time_first.add(place)
                if self._changes(place):
                    self.time_first.remove(place)
                    return place
        for place in self.of_kind(Kind.FIXED):
            if any(differ(self.runs[0][place], run[place], self.survey.tolerance) for run in self.runs[1:]):
                return place
        return None

    def differ_from(self, alone: list[Any]) -> int | None:
        """The first output that is not the same for the whole batch's last record when that runs alone."""
        for place in self.batched:
            if trees.tensors(alone[place])[0].ndim == trees.tensors(self.runs[0][place])[0].ndim:
                last = self.rows_of(self.runs[0], place, self.survey.rows[0])[-1:]
                if differ(last, self.rows_of(alone, place, 1), self.survey.tolerance):
                    return place
        return None

    def _changes(self, place: int) -> bool:
        whole, *parts = (
            self.rows_of(run, place, n) for run, n in zip(self.runs, self.survey.rows, strict=True)
        )
        pairs = zip(whole.split(self.survey.rows[1:]), parts, strict=True)
        return any(differ(expected, found, self.survey.tolerance) for expected, found in pairs)

    def name(self, place: int) -> str:
        return f"The {named(self.paths[place])}"


def mixed_inside(
    survey: Survey,
    tolerance: float,
    modules: Container[nn.Module],
    sides: tuple[str, ...] = ("input", "output"),
) -> str | None:
    """The first tensor at these modules whose absolute sum over the batch is not that over its parts."""
    whole, *parts = survey.recordings
    for (module, side), (count, total) in whole.absolute_sums.items():
        if module not in modules or side not in sides:
            continue
        counts, sums = zip(*(part.absolute_sums.get((module, side), (0, 0.0)) for part in parts), strict=True)
        layouts = survey.layouts["module"][module].values()
        regular = sum(counts) == count and not any(Kind.IRREGULAR in layout.inputs for layout in layouts)
        if regular and abs(sum(sums) - total) > min(tolerance, 0.1) * total:
            return f"The {side} of {whole.structure.label(module)}"
    return None


def agree(first: Recording, again: Recording) -> bool:
    """Whether a recording came out the same under another seed."""
    tolerance = tolerance_for(first) / 10
    sums = (
        (total, again.absolute_sums.get(key, (0, 0.0))[1]) for key, (_, total) in first.absolute_sums.items()
    )
    if any(abs(total - other) > tolerance * total for total, other in sums):
        return False
    pairs = zip(trees.tensors(first.output), trees.tensors(again.output), strict=True)
    return not any(differ(a.detach(), b.detach(), tolerance) for a, b in pairs if a.requires_grad)


class Unsound(PrivacyError):
    """The model mixes or stores records. No other number of them would change that."""


def refuse_mixing(culprit: str, crossing: Place | None = None) -> NoReturn:
    where = "at or just before that point" if crossing is None else f"(the first is {crossing})"
    raise Unsound(
        f"{culprit} for one record depends on the other records of the batch: the model mixes records, so "
        "one record's influence cannot be bounded. Remove the operation across the batch "
        f"{where}, or set batch_first=False if the records lie along dimension 1."
    )


def refuse_coupling(name: str) -> NoReturn:
    raise PrivacyError(
        f"{name} is not a mean or a sum of per-record terms, so it couples the records. A mean over all "
        "tokens, class weights and an auxiliary loss over the whole batch all do that. Average within each "
        "record first, and switch auxiliary losses off (in transformers, output_router_logits=False)."
    )


def refuse_batch_terms(outputs: Outputs) -> None:
    """Refuse outputs that belong to no one record."""
    for place, role in outputs.roles.items():
        leaf, name = outputs.runs[0][place], outputs.name(place)
        if isinstance(leaf, Tensor) and leaf.ndim == 0:
            # A balancing loss is nearly constant at first, so rounding could hide what it is.
            if (outputs.repeatable and role is Kind.IRREGULAR) or name.endswith("aux_loss`"):
                refuse_coupling(name)
        elif role is Kind.IRREGULAR:
            raise PrivacyError(
                f"{name} has no one dimension of records, so it mixes records or cannot be told apart by "
                "them. Return one row per record, or detach it."
            )


def refuse_leaks(structure: Structure, stores: list[dict[str, Tensor]]) -> None:
    """A buffer or a weight that ends up different after different records has stored something about them."""
    for first, other in itertools.pairwise(stores):
        for name in first | other:
            if name not in first or name not in other or not _equal(first[name], other[name]):
                refuse_store(structure, name)


def _equal(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, 0, 0, equal_nan=True)


def refuse_store(structure: Structure, name: str) -> NoReturn:
    what = (
        "is changed by the forward pass" if name in structure.topology.names else "is updated during forward"
    )
    raise Unsound(
        f"`{name}` {what}, from the batch and without noise, so it would leak the records. Remove that "
        "update, or make it on public data before make_private."
    )

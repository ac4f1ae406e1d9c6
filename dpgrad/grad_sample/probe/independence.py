"""Refuses a model in which one record's output depends on the others, or that stores what it saw."""

from collections.abc import Container
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.utils import rnn

from dpgrad import trees
from dpgrad.errors import PrivacyError
from dpgrad.grad_sample.axes import Kind, Layout, Role
from dpgrad.grad_sample.probe.recording import Recording
from dpgrad.grad_sample.probe.survey import Survey


def by_record(leaf: Any, role: Role, rows: int, *, time_first: bool = False) -> Tensor:
    """`[B, ...]`: an output's values for each record."""
    if isinstance(leaf, rnn.PackedSequence):
        return rnn.pad_packed_sequence(leaf, batch_first=True)[0].detach()
    assert isinstance(role, int)
    whole = (leaf.full_tensor() if isinstance(leaf, DTensor) else leaf).detach()
    return Layout((), (), time_first=time_first).stacked(whole, role, rows)


def differ(first: Tensor, second: Tensor, tolerance: float) -> bool:
    """Whether the tensors differ where both have entries. NaN equals NaN, and infinities equal each other."""
    common = tuple(slice(min(sizes)) for sizes in zip(first.shape, second.shape, strict=True))
    error = size = 0.0
    for ours, theirs in zip(
        *(tensor.detach()[common].flatten().split(1 << 20) for tensor in (first, second)), strict=True
    ):
        usable = ours.abs() < 1e15
        if not torch.equal(usable, theirs.abs() < 1e15):
            return True
        ours, theirs = (piece.masked_fill(~usable, 0).float() for piece in (ours, theirs))
        error, size = error + float((ours - theirs).square().sum()), size + float(ours.square().sum())
    return error**0.5 > tolerance * size**0.5 + 1e-12


class Outputs:
    """The differentiable outputs of the model: their places among its leaves, and their roles."""

    def __init__(self, survey: Survey) -> None:
        self.survey = survey
        self.runs = [trees.leaves(recording.output) for recording in survey.recordings]
        if len({len(leaves) for leaves in self.runs}) > 1:
            raise PrivacyError(
                "The number of the model's outputs changes with the number of records. Return tensors "
                "with one row per record."
            )
        self.roles = {
            place: survey.role_of(leaves)
            for place, leaves in enumerate(zip(*self.runs, strict=True))
            if any(tensor.requires_grad for tensor in trees.tensors(leaves[0]))
        }
        self.time_first: set[int] = set()
        self.repeatable = True  # False if the outputs are random even under `WithoutChance`.
        self._paths = trees.paths(survey.first.output)

    def keep_only_pair(self) -> None:
        """Free the outputs that verification does not compare with."""
        self.runs = [run if place == 1 else [] for place, run in enumerate(self.runs)]
        for recording in self.survey.recordings:
            recording.output = None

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

    def _changes(self, place: int) -> bool:
        whole, *parts = (
            self.rows_of(run, place, n) for run, n in zip(self.runs, self.survey.rows, strict=True)
        )
        pairs = zip(whole.split(self.survey.rows[1:]), parts, strict=True)
        return any(differ(expected, found, self.survey.tolerance) for expected, found in pairs)

    def name(self, place: int) -> str:
        path = self._paths[place]
        return f"The model's output `{'.'.join(map(str, path))}`" if path else "The model's output"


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


def agree(survey: Survey, again: Recording) -> bool:
    """Whether the first recording came out the same under another seed."""
    first, tolerance = survey.first, survey.tolerance / 10
    sums = (
        (total, again.absolute_sums.get(key, (0, 0.0))[1]) for key, (_, total) in first.absolute_sums.items()
    )
    if any(abs(total - other) > tolerance * total for total, other in sums):
        return False
    pairs = zip(trees.tensors(first.output), trees.tensors(again.output), strict=True)
    return not any(differ(a.detach(), b.detach(), tolerance) for a, b in pairs if a.requires_grad)


def refuse_mixing(culprit: str) -> NoReturn:
    raise PrivacyError(
        f"{culprit} for one record depends on the other records of the batch: the model mixes records, so "
        "one record's influence cannot be bounded. Remove the operation across the batch at or just before "
        "that point, or set batch_first=False if the records lie along dimension 1."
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


def refuse_leaks(survey: Survey) -> None:
    """A buffer that ends up different after different records has stored something about them."""
    for recording in survey.recordings[1:]:
        for name, values in survey.first.buffers.items():
            other = recording.buffers[name]
            if values.shape != other.shape or not torch.allclose(values, other, 0, 0, equal_nan=True):
                raise PrivacyError(
                    f"`{name}` is updated from the batch during forward, without noise, so it would leak "
                    "the records. Remove that update."
                )

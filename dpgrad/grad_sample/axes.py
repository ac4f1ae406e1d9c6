"""Where the records lie in a call's arguments and results, and how to take them apart there."""

import enum
import functools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils import rnn

from dpgrad import torch_private


class Kind(enum.Enum):
    """A leaf without a dimension of records."""

    FIXED = "the same size for any number of records"
    COUNT = "an integer proportional to the number of records"
    MEAN = "a scalar that is a mean over records"
    SUM = "a scalar that is a sum over records"
    PACKED = "a PackedSequence"
    OPAQUE = "an object that cannot be looked into"
    IRREGULAR = "none of these"


# A leaf's dimension of records, or its kind.
Role = int | Kind


class CallAxes(NamedTuple):
    """The role of each leaf of a call. `flat` says that some record spans several rows of its dimension.

    Those rows are adjacent, as in `[B*T, D]`, unless `time_first` is set, as in `[T*B, D]`.
    """

    inputs: tuple[Role, ...]
    outputs: tuple[Role, ...]
    flat: bool = False
    time_first: bool = False
    untracked: bool = False  # The module's own code made the call under no_grad.

    @property
    def has_records(self) -> bool:
        return any(isinstance(role, int) or role is Kind.PACKED for role in self.inputs + self.outputs)

    def stacked(self, tensor: Tensor, dim: int, rows: int) -> Tensor:
        """`[B, ...]`: for each record, the tensor as it would be in a batch of that record alone."""
        if self.time_first:
            return tensor.unflatten(dim, (-1, rows)).movedim(dim + 1, 0)
        return tensor.unflatten(dim, (rows, -1)).movedim(dim, 0)

    def joined(self, stacked: Tensor, dim: int) -> Tensor:
        """The inverse of `stacked`."""
        return stacked.movedim(0, dim + self.time_first).flatten(dim, dim + 1)

    def records_first(self, tensor: Tensor, dim: int, rows: int) -> Tensor:
        """The tensor with its dimension of records in front, and each record's rows adjacent."""
        if self.time_first:
            return self.stacked(tensor, dim, rows).movedim(dim + 1, 1).flatten(0, 1)
        return tensor.movedim(dim, 0) if dim else tensor

    def pieces(self, leaf: Any, role: Role, rows: int) -> Sequence[Any]:
        """What each record alone would pass in the place of `leaf`."""
        if isinstance(role, int):
            return self.stacked(leaf, role, rows).unbind()
        if role is Kind.PACKED:
            return [rnn.pack_sequence([sequence]) for sequence in unpacked(leaf)]
        return [leaf // rows if role is Kind.COUNT else leaf] * rows


def unpacked(packed: rnn.PackedSequence) -> list[Tensor]:
    padded, lengths = rnn.pad_packed_sequence(packed, batch_first=True)
    return [row[:length] for row, length in zip(padded.unbind(), lengths.tolist(), strict=True)]


def packed_like(sequences: Sequence[Tensor], model: rnn.PackedSequence) -> rnn.PackedSequence:
    """The sequences, packed in the same order as those of `model`."""
    order = range(len(sequences)) if model.sorted_indices is None else model.sorted_indices.tolist()
    packed = rnn.pack_sequence([sequences[index] for index in order])
    return rnn.PackedSequence(packed.data, packed.batch_sizes, *model[2:])


# The attributes of a tensor that hold its own values.
VALUE_GETTERS = {"T", "mT", "H", "mH", "data", "real", "imag"}
# Between a module's code and the tap or the trial that sees its call.
_TRANSPARENT = (
    "dpgrad.grad_sample.",
    "dpgrad.checks.probe.",
    "torch.functional",
    "torch.overrides",
    "torch._tensor",
    "torch._dynamo",
    "torch.nn.modules.module",
    "torch.nn.modules.loss",  # Models build those anew in each call.
    "torch.utils._",
)


def call_site() -> tuple[Any, ...]:
    """The module whose code is running, and the place in it: a call's name, the same in every batch."""
    places: dict[Any, None] = {}
    frame: Any = sys._getframe(1)
    while frame is not None and not frame.f_globals.get("__name__", "").startswith("torch.utils.checkpoint"):
        if not frame.f_globals.get("__name__", "").startswith(_TRANSPARENT):
            code = frame.f_code
            places[code, frame.f_lineno, _instruction(frame)] = None
            if code.co_argcount and isinstance(owner := frame.f_locals.get(code.co_varnames[0]), nn.Module):
                return (id(owner), *places)
        frame = frame.f_back
    return (None, *places)


def _instruction(frame: Any) -> Any:
    """The columns of the running expression. Python 3.11 moves its offset as the code warms up."""
    return _positions(frame.f_code)[frame.f_lasti // 2]


@functools.lru_cache(1024)
def _positions(code: Any) -> list[Any]:
    return list(code.co_positions())


def ranks_of(leaves: Sequence[Any]) -> tuple[int, ...]:
    with torch_private.without_subclass_dispatch():
        return tuple(leaf.ndim if isinstance(leaf, Tensor) else -1 for leaf in leaves)


def name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") if name == "__get__" else name

"""The forms that backward leaves for one batch of records. L parameters, B units."""

import contextlib
import enum
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dpgrad import torch_private
from dpgrad.distributed import Topology, tensor_parallel
from dpgrad.errors import PrivacyError
from dpgrad.forms import (
    DenseForm,
    Form,
    Measured,
    cheapest,
    full_precision,
    has_group,
    measure,
    measure_together,
    measures_of,
    merge_by_piece,
    shared_grams,
    tensors_of,
    wide,
)
from dpgrad.grad_sample.backlog import Backlog
from dpgrad.grad_sample.grouping import Grouping
from dpgrad.grad_sample.scattered import Scattered
from dpgrad.kernels import uploaded


class Phase(enum.Enum):
    OPEN = enum.auto()  # No gradient has come yet.
    REACHED = enum.auto()  # It holds forms, and more may come.
    SUMMED = enum.auto()  # Backward itself adds its forms to the sum, ahead of the step.
    TAKEN = enum.auto()  # A step has it.


class Batch:
    """Each of the `rows` is a unit, unless a `grouping` joins some. `real` picks those that are not padding.

    `scale` turns a record's share of the loss's gradient into its own gradient. A unit's is their mean.
    """

    def __init__(
        self,
        topology: Topology,
        indices: list[int],
        rows: int,
        scale: float,
        real: slice | list[int] | None = None,
        grouping: Grouping | None = None,
    ) -> None:
        self.topology, self.indices, self.rows, self.grouping = topology, indices, rows, grouping
        self.units, self.real = rows, slice(rows) if real is None else real
        self._scale: float | Tensor = scale  # One for all units, or `[B]`.
        if grouping is not None:
            self.units, self.real = len(grouping.records_each), grouping.real
            scales = [scale / count for count in grouping.records_each]
            self._scale = torch.tensor(scales, dtype=self._dtype, device="cpu").to(
                topology.device, non_blocking=True
            )
        self.calls = 0
        self.timed = False  # Whether the clock may choose between ways that round differently.
        self.backlog = Backlog(topology.parameters[0])
        self.clear()

    def clear(self) -> None:
        self.backlog.clear()
        self.phase = Phase.OPEN
        self.held: dict[int, list[Form]] = {}
        self.scattered = Scattered(self.rows)
        self.measured: dict[int, tuple[Tensor, Tensor]] = {}  # Of forms that were dropped.
        self.settled: dict[int, Tensor] = {}  # The final measures `[2, B]` of single parameters.
        self.receiver: Callable[[int, Form], None] | None = None  # If set, it gets each form to deal with.
        self.refusal: str | None = None
        self.grams: list[Any] = []
        self._groups: list[Measured[int]] | None = None  # Of the held forms that were measured together.
        self._measures_2LB: Tensor | None = None
        self._versions: dict[int, list[tuple[weakref.ref[Tensor], int]]] = {}

    @property
    def loss_scale(self) -> float:
        """The multiple of the loss from which backward started."""
        return 1

    @property
    def scale(self) -> float | Tensor:
        return self._scale / self.loss_scale

    @property
    def real_records(self) -> int:
        if self.grouping is not None:
            return self.grouping.real_records
        return len(range(self.rows)[self.real] if isinstance(self.real, slice) else self.real)

    @property
    def summed(self) -> bool:
        """Whether it is too late for another gradient."""
        return self.phase is Phase.SUMMED or self.phase is Phase.TAKEN

    @contextlib.contextmanager
    def diverted(self, receiver: Callable[[int, Form], None]) -> Iterator[None]:
        self.receiver = receiver
        try:
            yield
        finally:
            self.receiver = None

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason

    def refuse_late(self, index: int) -> None:
        self.refuse(
            f"A gradient reached `{self.topology.names[index]}` after its batch was clipped: from a second "
            "backward(), from a loss on activations that the model does not return, or from a use that the "
            "first batch did not show. Add the losses up and call backward() once before step(), with "
            'strategy="one_pass".'
        )

    def add(self, index: int, form: Form, *, only_use: bool) -> None:
        if self.grouping is not None:
            form = self.grouping.applied(form, self.topology.device)
        if self.receiver is not None:
            self.receiver(index, cheapest(form))
        elif self.summed:
            self.refuse_late(index)
        else:
            self.hold(index, cheapest(form), only_use=only_use)

    def hold(self, index: int, form: Form, *, only_use: bool = False) -> None:
        self.hold_all([index], [form])
        # Measure it while its factors are in the cache, and q, k and v are adjacent. A GPU takes all equal
        # layers at once instead.
        if only_use and not has_group(form):
            self.measure_now(form)

    @property
    def only_holds(self) -> bool:
        """Whether `add` has nothing else to do with a form that is the cheapest already."""
        return self.grouping is None and self.receiver is None and not self.summed

    def hold_all(self, indices: Sequence[int], forms: Sequence[Form], *, shared: bool = True) -> None:
        """The forms' tensors are `shared` unless nobody else has them."""
        self._groups = self._measures_2LB = None
        for index, form in zip(indices, forms, strict=True):
            self.held.setdefault(index, []).append(form)
            for tensor in tensors_of(form) if shared else ():
                self._versions.setdefault(index, []).append(
                    (weakref.ref(tensor), torch_private.version(tensor))
                )

    def let_go(self, index: int) -> list[Form]:
        self._groups = None
        self._versions.pop(index, None)
        return self.held.pop(index, [])

    def refuse_changed_factors(self) -> None:
        """A form may hold the user's own input, and must release the gradient that was measured."""
        for index, versions in self._versions.items():
            for reference, version in versions:
                if (tensor := reference()) is not None and torch_private.version(tensor) != version:
                    raise PrivacyError(
                        f"An input or a gradient of the layer of `{self.topology.names[index]}` was changed "
                        "in place between backward() and step(). Change a copy, or wait until after step()."
                    )

    def measure_now(self, form: Form) -> tuple[Tensor, Tensor]:
        with shared_grams(self.grams, timed=self.timed):
            return measures_of(form)

    def measure_groups(self) -> list[Measured[int]]:
        """Measure what `add` left for later."""
        if self._groups is None:
            alone = {i: forms[0] for i, forms in self.held.items() if len(forms) == 1}
            whole = {i: form for i, form in alone.items() if type(form) is not tensor_parallel.Summand}
            with full_precision(self.topology.device):
                self._groups = measure_together(whole)
        return self._groups

    def measures(self) -> Tensor:
        """`[2, L, B]`: the squared norms and squared magnitudes of the units' own gradients."""
        if self._measures_2LB is None:
            groups = self.measure_groups()
            rest = [index for index in self.indices if index not in self.settled]
            if len(rest) == len(self.indices):
                self._measures_2LB = self._measures_of(rest, groups)
            else:
                found = self._measures_of(rest, groups).unbind(1) if rest else ()
                others = dict(zip(rest, found, strict=True))
                others |= self.settled
                self._measures_2LB = torch.stack([others[index] for index in self.indices], 1)
            self.grams.clear()
        return self._measures_2LB * self.scale**2

    def settle(self, indices: list[int]) -> Tensor:
        """`measures` for some parameters, which must get no further form."""
        measures_2LB = self._measures_of(indices)
        self.settled.update(zip(indices, measures_2LB.unbind(1), strict=True))
        return measures_2LB * self.scale**2

    def _measures_of(self, indices: list[int], groups: Sequence[Measured[int]] = ()) -> Tensor:
        device, dtype = self.topology.device, self._dtype
        zeros_B = torch.zeros(self.units, dtype=dtype, device=device)
        order = [index for group in groups for index in group.keys]
        rest = sorted(set(indices).difference(order)) if groups else indices
        with full_precision(device), shared_grams(self.grams, timed=self.timed):
            pairs = [self._measure(index) or (zeros_B, zeros_B) for index in rest]
            if any(pair[0].device != device for pair in pairs):  # The model spans several devices.
                pairs = [(squares.to(device), magnitudes.to(device)) for squares, magnitudes in pairs]
            parts = [group[1:] for group in groups] + [
                tuple(map(torch.stack, zip(*pairs, strict=True)))
            ] * bool(rest)
            squares_LB, magnitudes_LB = (
                torch.cat([part.to(device, dtype) for part in side]) for side in zip(*parts, strict=True)
            )
            own_2LB = torch.stack([squares_LB, magnitudes_LB.square()])
            if groups:
                rows = {index: row for row, index in enumerate(order + rest)}
                own_2LB = own_2LB.index_select(1, uploaded([rows[i] for i in indices], torch.int64, device))
            return tensor_parallel.complete(self.topology, indices, own_2LB, self.held)

    @functools.cached_property
    def _dtype(self) -> torch.dtype:
        dtypes = {self.topology.parameters[index].dtype for index in self.indices}
        return torch.float64 if dtypes == {torch.float64} else torch.float32

    def _measure(self, index: int) -> tuple[Tensor, Tensor] | None:
        forms = self.held.get(index)
        if forms and len(forms) == 1 and type(forms[0]) is not tensor_parallel.Summand:
            return measures_of(forms[0])
        if not forms or any(isinstance(form, tensor_parallel.Summand) for form in forms):
            return self.measured.get(index)
        self.held[index] = merge_by_piece(forms)
        return measure(self.held[index])

    def norms(self) -> Tensor:
        return self.measures()[0].sum(0).clamp(min=0).sqrt()

    def dense(self, index: int) -> Tensor:
        """The units' own gradients for one parameter, `[B, *shape]`, with zeros for padding."""
        parameter = self.topology.parameters[index]
        forms = self.held.get(index)
        if not forms:
            shape = (self.units, *self.topology.places[index].shape)
            return torch.zeros(shape, dtype=wide(parameter.dtype), device=parameter.device)
        with full_precision(parameter.device):
            values = sum((form.dense() for form in forms[1:]), forms[0].dense())
            scale = self.scale
            values = values * (
                scale
                if not isinstance(scale, Tensor)
                else scale.to(values).view(-1, *[1] * (values.ndim - 1))
            )
        if isinstance(self.real, slice):
            values[self.real.stop :] = 0
        else:
            values[sorted(set(range(self.units)).difference(self.real))] = 0
        return values

    def read_grad_samples(self) -> None:
        """From now on its forms are what the user has left in `p.grad_sample`, the units' own gradients."""
        self.held, self._scale = {}, self.loss_scale
        for index in self.indices:
            values = getattr(self.topology.parameters[index], "grad_sample", None)
            shape = self.units, *self.topology.places[index].shape
            if not isinstance(values, Tensor) or values.shape != shape:
                raise PrivacyError(
                    f"The grad_sample of `{self.topology.names[index]}` was removed or reshaped. Leave it as "
                    "[records, *shape] until optimizer.step()."
                )
            self.hold(index, DenseForm(values))

"""Finds where the records lie in every call of a forward pass, by running it on a batch and on its parts.

A dimension holds the records if it grows with their number. Nothing is assumed from its position, so
flattened tokens, time-first tensors and a length equal to the batch size are all read correctly.
"""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from dpgrad.checks.probe.recording import Recording, Seen, Shape, described
from dpgrad.grad_sample.axes import CallAxes, Kind, Role


def tolerance_for(recording: Recording) -> float:
    fast_products = torch.backends.cuda.matmul.fp32_precision == "tf32"
    on_gpu = recording.structure.topology.device.type != "cpu"  # Convolutions use TF32 by default.
    return 5e-2 if recording.half_precision else 5e-3 if fast_products or on_gpu else 1e-4


class Survey:
    """The layouts that the recordings agree on. The first has the records of the others together."""

    def __init__(self, recordings: list[Recording]) -> None:
        self.recordings, self.first = recordings, recordings[0]
        self.rows = [recording.rows for recording in recordings]
        self.tolerance = tolerance_for(self.first)
        self.layouts: dict[str, dict[Any, dict[Any, CallAxes]]] = defaultdict(lambda: defaultdict(dict))
        for key in dict.fromkeys(key for recording in recordings for key in recording.seen):
            self.layouts[key[0]][key[1]][key[2]] = self._layout(
                [recording.seen.get(key, []) for recording in recordings]
            )

    def _layout(self, runs: list[list[Seen]]) -> CallAxes:
        model = next(run[0] for run in runs if run)
        layouts = set()
        flat = False
        with contextlib.suppress(ValueError):  # The runs made different calls.
            for calls in zip(*runs, strict=True):
                sides = [
                    [(self.role(leaf), leaf[0]) for leaf in zip(*side, strict=True)]
                    for side in ([seen.inputs for seen in calls], [seen.outputs for seen in calls])
                ]
                layout = CallAxes(*(tuple(role for role, _ in side) for side in sides))  # type: ignore[arg-type]
                # What is picked among equally many entries in every run, as columns are, moves no row.
                routed = calls[0].routed if len(calls) == 1 else len({seen.routed for seen in calls}) > 1
                layouts.add(None if layout.has_records and routed else layout)
                flat |= any(
                    isinstance(role, int) and leaf.sizes[role] != self.rows[0]
                    for side in sides
                    for role, leaf in side
                )
            if len(layouts) == 1 and (agreed := layouts.pop()) is not None:
                return agreed._replace(flat=flat, untracked=model.untracked)
        return CallAxes((Kind.IRREGULAR,) * len(model.inputs), (Kind.IRREGULAR,) * len(model.outputs))

    @property
    def squeezes(self) -> bool:
        """Whether a module's tensors have fewer dimensions for one record, as after `squeeze()`."""
        ranks: dict[nn.Module, set[frozenset[Any]]] = defaultdict(set)
        for recording in self.recordings:
            own = defaultdict(set)
            for (kind, module, _), run in recording.seen.items():
                for seen in run if kind == "module" else ():
                    leaves = (*seen.inputs[:1], *seen.outputs[:1])
                    own[module].add(tuple(len(leaf.sizes) for leaf in leaves if isinstance(leaf, Shape)))
            for module, found in own.items():
                ranks[module].add(frozenset(found))
        return any(len(found) > 1 for found in ranks.values())

    def input_roles(self) -> list[Role]:
        """Those of the model's arguments, even if its outputs have no layout."""
        return [self.role(leaves) for leaves in zip(*(r.arguments for r in self.recordings), strict=False)]

    def returns_unbatched(self, module: nn.Module) -> bool:
        """Whether the module returns a tensor with one row, whatever the number of records."""
        outputs = (seen.outputs for key, run in self.first.seen.items() if key[1] is module for seen in run)
        return any(
            isinstance(leaf, Shape) and leaf.sizes[:1] == (1,) for leaves in outputs for leaf in leaves
        )

    def role_of(self, leaves: Sequence[Any]) -> Role:
        return self.role(described(leaves, values=True))

    def role(self, leaves: Sequence[Any]) -> Role:
        first = leaves[0]
        if any(type(leaf) is not type(first) for leaf in leaves):
            return Kind.IRREGULAR
        if isinstance(first, Kind):
            return first
        if not isinstance(first, Shape):
            if all(leaf == first for leaf in leaves):
                return Kind.FIXED
            return Kind.COUNT if type(first) is int and self._proportional(leaves) else Kind.IRREGULAR
        if any(len(leaf.sizes) != len(first.sizes) for leaf in leaves):
            return Kind.IRREGULAR
        if first.value is not None:
            return self._scalar_role([leaf.value or 0.0 for leaf in leaves])
        columns = list(zip(*(leaf.sizes for leaf in leaves), strict=True))
        growing = [dim for dim, sizes in enumerate(columns) if self._proportional(sizes)]
        if len(growing) == 1:  # Another dimension may be as long as the longest record.
            others = (sizes for dim, sizes in enumerate(columns) if dim != growing[0])
            return growing[0] if all(sizes[0] == max(sizes[1:]) for sizes in others) else Kind.IRREGULAR
        return Kind.FIXED if all(leaf.sizes == first.sizes for leaf in leaves) else Kind.IRREGULAR

    def _proportional(self, sizes: Sequence[int]) -> bool:
        each = sizes[0] // self.rows[0]
        return len(sizes) > 1 and each > 0 and list(sizes) == [each * rows for rows in self.rows]

    def _scalar_role(self, values: list[float]) -> Kind:
        if len(values) == 1:
            return Kind.MEAN
        whole, *parts = values
        mean = sum(part * rows for part, rows in zip(parts, self.rows[1:], strict=True)) / self.rows[0]
        allowed = self.tolerance * max(map(abs, values))
        if not abs(whole - mean) > allowed:
            return Kind.MEAN
        return Kind.SUM if abs(whole - sum(parts)) <= allowed else Kind.IRREGULAR

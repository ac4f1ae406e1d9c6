"""What `training_step` logs, held back until its logical batch is done.

Lightning then gets one value for each update. It also gets none from a trial run, and reads or sends no
value of the batch while the loss is still to be judged.
"""

import inspect
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from dpgrad.lightning.entrance import in_trial


@dataclass
class _Entry:
    options: dict[str, Any]
    values: list[Any] = field(default_factory=list)
    weights: list[int] = field(default_factory=list)


class HeldLogs:
    def __init__(self, module: Any) -> None:
        self._module, self._signature = module, inspect.signature(module.log)
        self._entries: dict[str, _Entry] = {}
        self._calls: list[dict[str, Any]] = []  # Of the running microbatch.

    def log(self, *args: Any, **kwargs: Any) -> None:
        if not in_trial(self._module):
            self._calls.append(self._signature.bind(*args, **kwargs).arguments)

    def end_microbatch(self, real: int, rows: int) -> None:
        """Only `real` of its rows are records, and the rest padding."""
        calls, self._calls = self._calls, []
        for call in calls:
            name, value, size = call.pop("name"), call.pop("value"), call.pop("batch_size", None)
            entry = self._entries.setdefault(name, _Entry(call))
            entry.values.append(value.detach() if isinstance(value, Tensor) else value)
            entry.weights.append(real if size is None else size * real // rows)

    def clear(self) -> None:
        self._entries, self._calls = {}, []

    def write(self) -> None:
        entries, self._entries = self._entries, {}
        for name, entry in entries.items():
            self._module.log(name, _joined(entry), batch_size=int(sum(entry.weights)), **entry.options)


def _joined(entry: _Entry) -> Any:
    """An empty share has only its padding row's value, which gets no weight in the epoch's mean."""
    pairs = [pair for pair in zip(entry.values, entry.weights, strict=True) if pair[1]]
    if not pairs or isinstance(entry.values[-1], Metric):
        return entry.values[-1]
    reduction = entry.options.get("reduce_fx", "mean")
    kind = getattr(reduction, "__name__", reduction).lower()
    if kind in ("sum", "max", "min"):
        return getattr(torch, kind)(torch.stack([torch.as_tensor(value) for value, _ in pairs]))
    return sum(value * weight for value, weight in pairs) / sum(weight for _, weight in pairs)

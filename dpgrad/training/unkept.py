"""What Opacus leaves on parameters, and a private run here does not keep. To touch it is refused.

A missing attribute would let `hasattr(p, "grad_sample")` skip the script's code in silence, and an assignment
pass. Only the parameters' class can see those, so this changes it for the whole process. For any tensor that
is not being trained privately, these are ordinary attributes as before.
"""

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from dpgrad.checks.tracker import Tracker, tracker_of, waiting_trackers
from dpgrad.errors import PrivacyError

_INSTEAD = {
    "grad_sample": 'Pass grad_sample_mode="hooks" to make_private, which keeps it, and clips what you leave '
    "there. For the norms alone, read model.per_sample_gradient_norms.",
    "summed_grad": "The sum has no noise yet. Read or change the noised p.grad in a function that you give "
    "to optimizer.attach_step_hook.",
    "_norm_sample": "Read model.per_sample_gradient_norms.",
}
# Where no mode was named, an Opacus script expects `grad_sample` between backward and the step. In its ghost
# modes it has none either. Global, because a parameter is all that the attribute has to go by.
_by_default: "weakref.WeakSet[Tracker]" = weakref.WeakSet()


class _Unkept:
    def __init__(self, name: str) -> None:
        self._name = name

    def _is_unkept(self, parameter: Tensor) -> bool:
        tracker = tracker_of(parameter)
        if tracker is None or tracker.owner is None or not parameter.requires_grad:
            return False
        return not (tracker.dense and self._name == "grad_sample")

    def _explained(self) -> str:
        return f"This run does not keep p.{self._name}. {_INSTEAD[self._name]}"

    def _missing(self, parameter: Tensor) -> AttributeError:
        plain = f"{type(parameter).__name__!r} object has no attribute {self._name!r}"
        return AttributeError(self._explained() if self._is_unkept(parameter) else plain)

    def __get__(self, parameter: Tensor | None, _: type | None = None) -> Any:
        if parameter is None:
            return self
        tracker = tracker_of(parameter)
        expected = self._name != "grad_sample" or (tracker in waiting_trackers() and tracker in _by_default)
        if self._is_unkept(parameter) and expected:
            raise PrivacyError(self._explained())
        if self._name not in vars(parameter):
            raise self._missing(parameter)
        return vars(parameter)[self._name]

    def __set__(self, parameter: Tensor, value: Any) -> None:
        if value is not None and self._is_unkept(parameter):  # Clearing what is not there does no harm.
            raise PrivacyError(self._explained())
        vars(parameter)[self._name] = value

    def __delete__(self, parameter: Tensor) -> None:
        if self._name not in vars(parameter):
            raise self._missing(parameter)
        del vars(parameter)[self._name]


def guard(parameters: Iterable[Tensor]) -> None:
    for kind in set(map(type, parameters)):
        for name in _INSTEAD:
            if not hasattr(kind, name):
                setattr(kind, name, _Unkept(name))


def note_default_mode(tracker: Tracker) -> None:
    _by_default.add(tracker)

"""What Opacus leaves on parameters, and a private run here does not keep. To touch it is refused.

A missing attribute would let `hasattr(p, "grad_sample")` skip the script's code in silence, and an assignment
pass. Only the parameters' class can see those, so this changes it for the whole process. For any tensor that
is not being trained privately, these are ordinary attributes as before.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from dpgrad.checks.tracker import tracker_of
from dpgrad.errors import PrivacyError

_INSTEAD = {
    "grad_sample": 'Pass grad_sample_mode="hooks" to make_private, which keeps it, and clips what you leave '
    "there. For the norms alone, read model.per_sample_gradient_norms.",
    "summed_grad": "The sum has no noise yet. Read or change the noised p.grad in a function that you give "
    "to optimizer.attach_step_hook.",
    "_norm_sample": "Read model.per_sample_gradient_norms.",
}


class _Unkept:
    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse_if_private(self, parameter: Tensor) -> None:
        tracker = tracker_of(parameter)
        if tracker is None or tracker.owner is None or not parameter.requires_grad:
            return
        if not (tracker.dense and self._name == "grad_sample"):
            raise PrivacyError(f"This run does not keep p.{self._name}. {_INSTEAD[self._name]}")

    def _missing(self, parameter: Tensor | None) -> AttributeError:
        return AttributeError(f"{type(parameter).__name__!r} object has no attribute {self._name!r}")

    def __get__(self, parameter: Tensor | None, _: type | None = None) -> Any:
        if parameter is None:
            return self
        self._refuse_if_private(parameter)
        if self._name not in vars(parameter):
            raise self._missing(parameter)
        return vars(parameter)[self._name]

    def __set__(self, parameter: Tensor, value: Any) -> None:
        if value is not None:  # Clearing what is not there does no harm.
            self._refuse_if_private(parameter)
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

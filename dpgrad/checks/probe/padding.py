"""Tests that the model gives a record the same outputs, however far that is padded."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dpgrad import torch_private, trees
from dpgrad.checks import lengths
from dpgrad.checks.lengths import Trimmed
from dpgrad.checks.outputs import named
from dpgrad.checks.probe import independence
from dpgrad.checks.probe.recording import Recording
from dpgrad.checks.probe.survey import tolerance_for
from dpgrad.checks.probe.trials import Trials
from dpgrad.errors import PrivacyError, may_fail, raise_if_out_of_memory
from dpgrad.grad_sample.inputs import Inputs, Picker
from dpgrad.grad_sample.plan import Path
from dpgrad.grad_sample.taps.tap import Tap
from dpgrad.mechanism.sampling import Padding

_MOST_OTHERS = 2
# A small difference is rounding if it is within a few times the largest that other roundings make.
_MOST_ROUNDING, _OVER_ROUNDING, _ROUNDINGS = 1e-3, 4, 4
_UNSEEN = "so a record's gradient may depend on how far it was padded"


def tried(
    trials: Trials, inputs: Inputs, arguments: Any, rows: int, paddings: Sequence[Padding], *, seen: bool
) -> list[Trimmed]:
    """Tries the shortest record's paddings, and those of the longest padded records that a mask shows.

    `seen` says that the arguments are known to hold padding. Otherwise only the loss's targets may.
    """
    pick, trials.for_plan = next(inputs.pickers(arguments, rows)), False
    found = [trimmed for padding in paddings if (trimmed := _tried(trials, inputs, pick, padding, seen))]
    others = [other for other in lengths.by_mask(arguments) if other.row != paddings[0].row]
    for other in others[-_MOST_OTHERS:] if inputs.dim == 0 and not any(p.spared for p in paddings) else ():
        _tried(trials, inputs, pick, other, False)
    if seen and not found:
        return [Trimmed(paddings[0], {}, f"the padding could not be taken off the model's inputs, {_UNSEEN}")]
    return found


def _tried(trials: Trials, inputs: Inputs, pick: Picker, padding: Padding, seen: bool) -> Trimmed | None:
    """None if no argument shows this padding."""
    failed = None
    for records in ([padding.row], [padding.row] * 2):
        for shorter in lengths.without(padding, pick(records), inputs.dim, seen=seen):
            try:
                runs = [trials.recorded(given, len(records)) for given in (shorter, pick(records))]
            except PrivacyError:
                raise
            except Exception as error:
                raise_if_out_of_memory(error)
                failed = Trimmed(padding, {}, f"the model fails on a record without its padding, {_UNSEEN}")
                continue
            again = functools.partial(trials.recorded, pick(records), len(records), trials.seed + 1)
            rounded = functools.partial(_rounding, trials, pick(records), runs[1])
            return _compared(runs[0], runs[1], padding, again, functools.lru_cache(1)(rounded))
    return failed


def _rounding(trials: Trials, arguments: Any, plain: Recording) -> dict[Path, float]:
    """How far each output moves when the modules round otherwise. Large attention scores magnify that."""
    moved: dict[Path, float] = defaultdict(float)
    with may_fail():
        for number in range(1, _ROUNDINGS + 1):
            other = trials.recorded(arguments, plain.rows, kind=functools.partial(_Rerounded, number))
            for path, ours, theirs in _pairs(other.output, plain.output):
                moved[path] = max(moved[path], independence.distance(ours, theirs))
    # What moves further has been made to take another path, as by a length that is truncated.
    return defaultdict(float, {path: far for path, far in moved.items() if far <= 10 * _MOST_ROUNDING})


class _Rerounded(Recording):
    """Each module's result is off by up to its last digit, in a way that needs no random draw."""

    def __init__(self, number: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._number = number

    def through(self, tap: Tap, args: Any, kwargs: Any) -> Any:
        output = super().through(tap, args, kwargs)
        if type(output) is not Tensor or output.dtype != torch.float32 or output.layout != torch.strided:
            return output
        with torch_private.without_torch_function():
            scrambled = (output.detach() * (1e5 * self._number)).sin().nan_to_num()
            return output * (1 + torch.finfo(output.dtype).eps * scrambled)


def _pairs(first: Any, second: Any) -> Iterator[tuple[Path, Tensor, Tensor]]:
    """The differentiable outputs that two runs share."""
    known = dict(zip(trees.paths(first), trees.leaves(first), strict=True))
    for path, theirs in zip(trees.paths(second), trees.leaves(second), strict=True):
        ours: Any = known.get(path)
        if type(ours) is type(theirs) is Tensor and theirs.requires_grad and ours.ndim == theirs.ndim:
            yield path, ours, theirs


def _compared(
    short: Recording,
    long: Recording,
    padding: Padding,
    again: Callable[[], Recording],
    rounding: Callable[[], dict[Path, float]],
) -> Trimmed:
    tolerance = tolerance_for(long) / (1 if long.half_precision else 5)
    found: dict[tuple[Any, ...], tuple[int, int]] = {}
    culprit = "own loss" if short.targets != long.targets else None
    for path, ours, theirs in _pairs(short.output, long.output):
        dims = [dim for dim in range(ours.ndim) if ours.shape[dim] < theirs.shape[dim]]
        if len(dims) == 1:
            found[path] = dims[0], theirs.shape[dims[0]] - ours.shape[dims[0]]
        for dim in dims if padding.left else ():
            theirs = theirs.narrow(dim, theirs.shape[dim] - ours.shape[dim], ours.shape[dim])
        apart = 0 if culprit else independence.distance(ours, theirs)
        if apart > tolerance and (apart > _MOST_ROUNDING or apart > _OVER_ROUNDING * rounding()[path]):
            culprit = named(path).removeprefix("model's ")
    if culprit and not independence.agree(long, again()):
        return Trimmed(padding, found, f"the model's random draws differ with the length, {_UNSEEN}")
    if culprit:
        remedy = (
            "Pad on the right. With padding on the left, pass position ids, and give each record's first "
            "token the label -100, because it is predicted from a pad"
            if padding.left
            else "Mask the padding out wherever the model mixes positions, and let nothing in it go by the "
            "batch's length, as dynamic and longrope scaling do"
        )
        raise PrivacyError(
            f"The model's {culprit} for a record depends on how far that is padded, which the batch's "
            f"longest record decides. {remedy}. Or pad every record to one fixed length."
        )
    return Trimmed(padding, found)

"""Runs the plain model on parts of a batch, and leaves no trace of that."""

import contextlib
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from dpgrad import trees
from dpgrad.checks.probe.recording import Observer, Recording, described
from dpgrad.checks.probe.repeatable import refuse_replacements
from dpgrad.checks.probe.survey import Survey
from dpgrad.distributed.topology import local_part
from dpgrad.errors import PrivacyError, raise_if_out_of_memory
from dpgrad.grad_sample.inputs import Inputs, Picker
from dpgrad.grad_sample.plan import Path, Structure
from dpgrad.grad_sample.taps.head import NotCovered
from dpgrad.grad_sample.taps.tap import Taps
from dpgrad.layers import rule_for

# Parameters of up to this many values in all are copied, to undo even a write that torch does not see.
_COPIED_VALUES = 1 << 22
# Of an output with more values than this, such as logits, only every so many of the last dimension are kept.
_LARGE, _STRIDE = 1 << 16, 61


class Trials:
    def __init__(
        self,
        structure: Structure,
        taps: Taps,
        indices: list[int],
        reduction: str,
        unruly: Container[nn.Module],
    ) -> None:
        """The `unruly` modules get no rule."""
        self.structure, self.taps, self.reduction, self.seed = structure, taps, reduction, 0
        self.topology = structure.topology
        trainable = set(indices)
        self.rules = {
            module: rule
            for module in structure.names
            if module not in unruly
            and any(slot[2] in trainable for slot in structure.slots(module))
            and (rule := rule_for(module)) is not None
        }
        self.mean_losses: dict[nn.Module, list[str | None]] = {}  # Where the default is wrong.
        self.repeats = 0  # Which repeat of the checks this is.
        self.for_plan = True  # Otherwise less is recorded.
        self.unsplit: set[Path] = set()  # The outputs that are lists with an entry for each record.
        self._thinned: dict[Path, bool] = {}

    @contextlib.contextmanager
    def set_up(self) -> Iterator[None]:
        kept = [parameter.grad for parameter in self.topology.parameters]
        for parameter in self.topology.parameters:
            parameter.grad = None
        try:
            with torch.compiler.set_stance("force_eager"), self._weights_watched():
                yield
        finally:
            self.taps.activate(None)
            for parameter, gradient in zip(self.topology.parameters, kept, strict=True):
                parameter.grad = gradient

    @contextlib.contextmanager
    def every_module_tapped(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for module in set(self.structure.callable) - self.taps.installed.keys():
                self.taps.install(module)
                stack.callback(self.taps.remove, module)
            yield

    @contextlib.contextmanager
    def _weights_watched(self) -> Iterator[None]:
        def weights() -> list[Tensor]:
            return [local_part(parameter.data) for parameter in self.topology.parameters]

        small = sum(weight.numel() for weight in weights()) <= _COPIED_VALUES
        originals = [weight.clone() for weight in weights()] if small else []
        sums = [weight.sum().nan_to_num() for weight in weights()]
        try:
            yield
        finally:
            self.topology.reshard()
            for name, before, weight in zip(self.topology.names, sums, weights(), strict=True):
                if not torch.equal(before, weight.sum().nan_to_num()):
                    for changed, original in zip(weights(), originals, strict=False):
                        changed.copy_(original)
                    raise PrivacyError(
                        f"`{name}` is changed by the forward pass, without noise, so it would leak the "
                        "records. Remove that update, or make it after optimizer.step()."
                    )

    def observed(self, observer: Observer, arguments: Any, seed: int | None = None) -> Any:
        """The model's output. Nothing is kept for backward."""
        args, kwargs = arguments
        self.taps.observer = observer.observe
        try:
            hooks = saved_tensors_hooks(observer.count_and_drop, lambda _: torch.empty(0))
            with hooks, observer.trial(self.seed if seed is None else seed), observer.around_call():
                return self.structure.entry(*args, **kwargs)
        finally:
            self.taps.observer = None
            refuse_replacements(self.structure)

    def recorded(
        self, arguments: Any, rows: int, seed: int | None = None, kind: Callable[..., Recording] = Recording
    ) -> Recording:
        recording = kind(self.structure, self.rules, rows, self.reduction, self.mean_losses)
        recording.for_plan = self.for_plan and not self.repeats
        recording.arguments = described(trees.leaves(arguments))
        recording.output = self.thinned(self.observed(recording, arguments, seed), rows)
        return recording

    def pruned(self, output: Any, path: Path = ()) -> Any:
        """The output with its `unsplit` lists emptied, so that its leaves are the same in every run."""
        if not any(list_path[: len(path)] == path for list_path in self.unsplit):
            return output
        if path in self.unsplit:
            return []
        parts = trees.children(output) or {}
        return trees.changed(output, {key: self.pruned(part, (*path, key)) for key, part in parts.items()})

    def thinned(self, output: Any, rows: int) -> Any:
        """The output without its graph, and with few values of a last dimension as long as a vocabulary."""
        leaves = trees.leaves(output := self.pruned(output))
        for place, (path, leaf) in enumerate(zip(trees.paths(output), leaves, strict=True)):
            if type(leaf) is Tensor and leaf.ndim > 1 and leaf.layout == torch.strided:
                wide = leaf.shape[-1] > 16 * _STRIDE and leaf.numel() > _LARGE and leaf.shape[0] % rows == 0
                thin = self._thinned.setdefault(path, wide and leaf.shape[-1] != rows)
                values = leaf.detach()[..., ::_STRIDE].clone() if thin else leaf.detach()
                leaves[place] = values.requires_grad_(leaf.requires_grad)
        return trees.rebuilt(output, leaves)

    def survey(self, inputs: Inputs, arguments: Any, rows: int) -> tuple[Picker, list[list[int]], Survey]:
        """Recordings of the whole batch and of its parts, with the records of each."""
        first_error = None
        for pick in inputs.pickers(arguments, rows):
            for batches in _partitions(rows):
                try:
                    survey = self.surveyed(pick, batches)
                except (PrivacyError, NotCovered):
                    raise
                except Exception as error:
                    raise_if_out_of_memory(error)
                    first_error = first_error or error
                    continue
                if rows == 1 or min(survey.rows) > 1 or not survey.squeezes:
                    return pick, batches, survey
        try:
            self.recorded(arguments, rows)
        except Exception as error:  # The model's own. Its first failure may have left it unable to run.
            raise error from (first_error if repr(first_error) != repr(error) else error.__cause__)
        raise PrivacyError(
            f"The model runs on this batch of {rows} records, but fails on a part of them with "
            f"{first_error!r}, so their independence cannot be checked. Let it take any number of records "
            "along dimension 0 of its tensors, or along dimension 1 with batch_first=False."
        ) from first_error

    def surveyed(self, pick: Picker, batches: list[list[int]]) -> Survey:
        recordings = [self.recorded(pick(records), len(records)) for records in batches]
        self.unsplit |= set(_growing_lists([recording.output for recording in recordings], ())) - {()}
        for recording in recordings:
            recording.output = self.pruned(recording.output)
        return Survey(recordings)


def _growing_lists(outputs: list[Any], path: Path) -> Iterator[Path]:
    parts = [trees.children(output) or {} for output in outputs]
    if any(part.keys() != parts[0].keys() for part in parts):
        yield from [path] * isinstance(outputs[0], (list, tuple))
    else:
        for key in parts[0]:
            yield from _growing_lists([part[key] for part in parts], (*path, key))


def _partitions(rows: int) -> list[list[list[int]]]:
    """Each is a whole and its parts. The second, of five rows, is for a model that cannot take one."""
    if rows == 1:
        return [[[0]]]
    pair, others = [0, rows - 1], list(range(1, rows - 1))
    whole = [pair + others, pair, others] if others else [pair, [0], [1]]
    repeated = (others + pair + pair)[:3]
    return [whole] if rows > 3 else [whole, [pair + repeated, pair, repeated]]

"""`check`: tests a model together with its loss, by their values."""

import contextlib
import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from dpgrad import kernels, trees
from dpgrad.checks import lengths
from dpgrad.checks.flow import watch
from dpgrad.checks.probe.repeatable import WithoutRandomness, restoring
from dpgrad.errors import PrivacyError
from dpgrad.grad_sample.inputs import Inputs
from dpgrad.grad_sample.validator import ModuleValidator
from dpgrad.mechanism.clipping import Clipping
from dpgrad.mechanism.ledger import Ledger
from dpgrad.mechanism.randomness import Randomness, new_secret
from dpgrad.mechanism.sampling import Padding
from dpgrad.training.module import GradSampleModule, tracker_in
from dpgrad.training.run import Run
from dpgrad.training.settings import Settings

_MOST_REMOVALS = 32
_TOLERANCES = {torch.float64: 1e-5, torch.float32: 1e-3}


@dataclass
class CheckResult:
    """What `check` found. It is true if there is no problem.

    Attributes:
        error: The distance of the clipped sum from the one-record loop's, relative to its size.
        sensitivity: The most that removing one record moved the sum, in units of the clipping bound.
        layers: Each layer's name, class and method.
        problems: What failed, in words.
        kernels: Each operation that has a GPU kernel, with the path that it takes on the model's device and
            the reason. See docs/gpu.md#kernels.
    """

    error: float = float("nan")
    sensitivity: float = float("nan")
    layers: list[tuple[str, str, str]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    kernels: list[tuple[str, str]] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether there is no problem."""
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        lines = []
        if self.layers:
            rows = [("Layer", "Class", "Rule"), *self.layers]
            widths = [max(len(row[column]) for row in rows) for column in (0, 1)]
            lines += [f"{name:{widths[0]}}  {cls:{widths[1]}}  {rule}" for name, cls, rule in rows]
            lines.append(f"Relative error against the one-record loop: {self.error:.1e}")
            lines.append(f"Removing one record moves the sum by at most {self.sensitivity:.3f} of the bound.")
        if len(paths := {path for _, path in self.kernels}) == 1:
            lines.append(f"Kernels: all by {paths.pop()}")
        else:
            lines += [f"Kernel for the {name}: by {path}" for name, path in self.kernels]
        return "\n".join([*lines, *(f"FAILED: {problem}" for problem in self.problems)] + ["OK"] * self.ok)


def check(
    model: nn.Module,
    loss_fn: Callable[..., Tensor],
    batch: Any,
    *,
    batch_first: bool | None = None,
    loss_reduction: str | None = None,
    verbose: bool = True,
) -> CheckResult:
    """Compare a private step on one batch with a loop over its single records.

    It works on a copy of the model, in float64 if the model allows that, and with dropout off. It goes by
    values, so it is a test and no proof. See docs/checks.md#testing-a-loss.

    Args:
        model: The model, before any sharding.
        loss_fn: `loss_fn(model, batch)` returns the loss that you train with. If `batch` is a pair of inputs
            and targets, it may also be a criterion, called as `loss_fn(model(inputs), targets)`.
        batch: Two records or more, best of different lengths and classes.
        batch_first: As for `GradSampleModule`, and by default that of `model` if it is one.
        loss_reduction: As for `GradSampleModule`, and by default that of `model` if it is one.
        verbose: Print the result.

    Returns:
        A `CheckResult`.

    Example:
        >>> import torch, dpgrad
        >>> model, batch = torch.nn.Linear(4, 3), (torch.randn(6, 4), torch.tensor([0, 1, 2, 0, 0, 0]))
        >>> dpgrad.check(model, torch.nn.CrossEntropyLoss(), batch, verbose=False).ok
        True
    """
    first, reduction = True, "mean"
    if isinstance(model, GradSampleModule):
        first, reduction = tracker_in(model).inputs.dim == 0, tracker_in(model).loss_reduction
    while isinstance(model, (GradSampleModule, DistributedDataParallel)):
        model = model._module if isinstance(model, GradSampleModule) else model.module
    if any(isinstance(parameter, DTensor) for parameter in model.parameters()):
        raise ValueError("check needs a whole copy of the model. Call it before you shard the model.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError("The model has no trainable parameter. Unfreeze the ones to train.")
    result = CheckResult(problems=[str(error) for error in ModuleValidator.validate(model)])
    if result.ok:
        with restoring(model, next(model.parameters()).device), torch.enable_grad():
            batch = _without_traces(batch)
            trial = _Trial(model, loss_fn, batch, first if batch_first is None else batch_first)
            try:
                trial.measure(result, loss_reduction or reduction)
            except PrivacyError as error:
                result.problems.append(str(error))
    result.kernels = kernels.paths(next(model.parameters()).device)
    if verbose:
        print(result)
    return result


def _without_traces(batch: Any) -> Any:
    """A batch of the private loader is not being trained on here."""
    with watch.paused():
        return trees.with_tensors(
            lambda tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad), batch
        )


class _WholeLoss(nn.Module):
    """For a loss that calls the model's parts. Without a loader, no trace follows the rows between them."""

    def __init__(self, model: nn.Module, loss_fn: Callable[..., Tensor]) -> None:
        super().__init__()
        self._checked, self._compute = model, lambda batch: loss_fn(model, batch)

    def forward(self, batch: Any) -> Tensor:
        return self._compute(batch)


class _Trial:
    def __init__(
        self, model: nn.Module, loss_fn: Callable[..., Tensor], batch: Any, batch_first: bool
    ) -> None:
        self.batch_first = batch_first
        inputs = Inputs(model, 0 if batch_first else 1)
        self.rows = inputs.rows(((batch,), {}))
        if self.rows < 2:
            raise ValueError("check needs a batch of at least two records, to remove one of them.")
        styles = [loss_fn]
        if isinstance(batch, (tuple, list)) and len(batch) == 2:
            styles.append(lambda model, pair: loss_fn(model(pair[0]), pair[1]))
        errors: list[Exception] = []
        for double in (True, False):
            self.model = copy.deepcopy(model).double() if double else copy.deepcopy(model)
            self.parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
            data = (
                trees.with_tensors(lambda t: t.double() if t.is_floating_point() else t, batch)
                if double
                else batch
            )
            for pick in inputs.pickers(data, self.rows):
                for style in styles:
                    self.pick, self.loss_fn = pick, style
                    try:
                        self._plain_gradient([0])
                        return
                    except Exception as error:
                        errors.append(error)
        raise ValueError(
            f"loss_fn(model, batch) must return one loss for any part of the batch, but gave {errors[0]!r}."
        ) from errors[0]

    def _backward(self, batch: Any) -> None:
        self.model.zero_grad()
        with restoring(self.model, self.parameters[0].device), WithoutRandomness():
            loss = self.loss_fn(self.model, batch)
            torch.autograd.backward([get_gradient_edge(loss)], [loss.new_ones(())])

    def _gradient(self) -> Tensor:
        parts = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in self.parameters]
        return torch.cat([part.flatten().double() for part in parts])

    def _plain_gradient(self, records: list[int]) -> Tensor:
        self._backward(self.pick(records))
        return self._gradient().nan_to_num(torch.inf)

    def _moved_by_padding(self) -> float:
        """The most that a record's gradient changes without its padding, relative to its size."""
        paddings = lengths.by_mask(self.pick(list(range(self.rows)))) if self.batch_first else []
        return max(map(self._moved_by, paddings[:_MOST_REMOVALS]), default=0.0)

    def _moved_by(self, padding: Padding) -> float:
        for shorter in lengths.without(padding, self.pick([padding.row]), 0):
            with contextlib.suppress(Exception):  # The model may take one length only.
                self._backward(shorter)
                bare, padded = self._gradient(), self._plain_gradient([padding.row])
                return float(((bare - padded).norm() / bare.norm().clamp(min=1e-30)).nan_to_num())
        return 0.0

    def _goes_through_forward(self) -> bool:
        calls: list[Any] = []
        with self.model.register_forward_pre_hook(lambda *_: calls.append(None)):
            self._backward(self.pick([0]))
        return bool(calls)

    def measure(self, result: CheckResult, reduction: str) -> None:
        records, tolerance = list(range(self.rows)), _TOLERANCES.get(self.parameters[0].dtype, 5e-2)
        if (moved := self._moved_by_padding()) > max(tolerance, 1e-4):
            result.problems.append(
                f"A record's gradient changes by {moved:.2%} when it is not padded, and the batch's longest "
                "record decides how far it is. Keep the padding out of the model's outputs and the loss: pad "
                "on the right, with a mask and labels of -100. This does not matter if all records are "
                "padded to one fixed length."
            )
        norms = torch.stack([self._plain_gradient([record]).norm() for record in records])
        usable = norms.isfinite() & (norms > 0)
        bound = float(norms[usable].median()) if usable.any() else 1.0  # So that only some are clipped.
        expected = torch.zeros_like(self._gradient())
        for record in usable.nonzero().flatten().tolist():
            expected += self._plain_gradient([record]) * min(1.0, bound / float(norms[record]))
        if not self._goes_through_forward():
            self.model, self.loss_fn = _WholeLoss(self.model, self.loss_fn), lambda whole, batch: whole(batch)
        private = GradSampleModule(self.model, self.batch_first, reduction, grad_sample_mode="ghost")
        tracker = tracker_in(private)
        settings = Settings(0.0, Clipping("flat", bound), 1, reduction == "mean")
        randomness = Randomness(*new_secret(), secure=False)
        run = Run(tracker, settings, randomness, Ledger(), None, strategy="one_pass", as_written=True)

        def private_sum(members: list[int]) -> Tensor:
            self._backward(self.pick(members))
            run.step()
            return self._gradient()

        found = private_sum(records)
        inner = "_checked." * isinstance(self.model, _WholeLoss)
        methods = [(name.removeprefix(inner), cls, how) for name, cls, how in tracker.plans.methods()]
        removed = records[:: -(-self.rows // _MOST_REMOVALS)]
        moves = [(found - private_sum(records[:row] + records[row + 1 :])).norm() for row in removed]
        result.layers, result.sensitivity = methods, float(max(moves)) / bound
        result.error = float((found - expected).norm() / expected.norm().clamp(min=bound))
        if not (result.error <= tolerance and result.sensitivity <= 1 + tolerance):
            result.problems.append(
                f"As written, the loss is not a {reduction} of per-record terms, so one record changes the "
                "others' gradients. A mean over all tokens, class weights, and contrastive or other "
                "batch-level terms all do that. Training takes torch's own mean losses per record, and "
                "refuses any other such loss that it can follow. Compute one loss per record, then take "
                f"their {reduction}; or set loss_reduction to match."
            )

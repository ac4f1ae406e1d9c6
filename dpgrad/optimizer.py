"""The private step: clip, sum, noise once, account, update."""

import dataclasses
import secrets
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dpgrad import kernels, privacy_state, torch_private
from dpgrad.clipping import AdaptiveBound, split_bound
from dpgrad.distributed.topology import local_part
from dpgrad.errors import PrivacyError, require_choice, require_number
from dpgrad.grad_sample.clipped_sum import ClippedSum, Partial
from dpgrad.grad_sample.tickets import Draw
from dpgrad.grad_sample.tracker import Tracker, tracker_of
from dpgrad.ledger import Ledger
from dpgrad.noise import add_noise, noised
from dpgrad.randomness import Randomness, new_key
from dpgrad.sampling import Sampler

_optimizers: "weakref.WeakKeyDictionary[Tracker, weakref.ref[DPOptimizer]]" = weakref.WeakKeyDictionary()


class DPOptimizer(Optimizer):
    """Wraps an optimizer over the parameters of a `GradSampleModule`, and makes its steps private.

    Each record's gradient is clipped to `max_grad_norm`. Their sum gets Gaussian noise with a standard
    deviation of `noise_multiplier * max_grad_norm`, and is divided by `expected_batch_size` if the loss
    is a mean. Used without a `PrivacyEngine`, it neither samples nor accounts.
    """

    # GradScaler then hands over its scale instead of looking for gradients, and is refused by name.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        noise_multiplier: float,
        max_grad_norm: float | Sequence[float],
        expected_batch_size: float | None,
        loss_reduction: str = "mean",
        generator: torch.Generator | None = None,
        secure_mode: bool = False,
        clipping: str = "flat",
        strategy: str = "auto",
        defer_reduction: bool = False,
        _ledger: Ledger | None = None,
        **adaptive: float,
    ) -> None:
        require_choice("loss_reduction", loss_reduction, ("mean", "sum"))
        if secure_mode and generator is not None:
            raise ValueError("secure_mode takes its key from the system. Remove the generator.")
        if adaptive and clipping != "adaptive":
            raise TypeError(
                f"Unexpected keyword argument {next(iter(adaptive))!r} for clipping={clipping!r}."
            )
        self.original_optimizer = plain_optimizer(optimizer)
        self._tracker = _tracker_for(self.original_optimizer, loss_reduction)
        self._sum = ClippedSum(self._tracker, clipping, strategy, defer_reduction=defer_reduction)
        self._adaptive = AdaptiveBound(**adaptive) if clipping == "adaptive" else None
        self.expected_batch_size = expected_batch_size
        self.noise_multiplier, self.max_grad_norm = noise_multiplier, max_grad_norm  # type: ignore[assignment]
        _, (key, self._name) = self._tracker.topology.best(0, (new_key(generator), secrets.token_hex(8)))
        self._randomness = Randomness(key, secure=secure_mode)
        if (topology := self._tracker.topology).groups and topology.parameters[0].is_cuda:
            kernels.settle(topology.device, topology.on_all_ranks)
        self._ledger = _ledger or Ledger()
        self._sampler: Sampler | None = None  # Set by the engine.
        self.steps = 0  # The updates made so far.
        self._position = 0  # Those made in this epoch.
        self._draw: Draw | None = None  # That of the last update.
        self._skips: deque[bool] = deque()
        self._hooks: list[Callable[[DPOptimizer], None]] = []
        privacy_state.adopt(self)
        self._tracker.consumer = self._sum
        _optimizers[self._tracker] = weakref.ref(self)

    @property
    def noise_multiplier(self) -> float:
        return self._noise_multiplier

    @noise_multiplier.setter
    def noise_multiplier(self, value: float) -> None:
        self._noise_multiplier = self._check_noise(value)

    def _check_noise(self, value: float) -> float:
        value = require_number("noise_multiplier", value, zero=True)
        if self._adaptive is not None:
            self._adaptive.split_noise(value, self.expected_batch_size or 1)
        return value

    @property
    def max_grad_norm(self) -> float:
        """The bound on a record's whole gradient. A change takes effect with the next logical batch."""
        return self._sum.bound

    @max_grad_norm.setter
    def max_grad_norm(self, value: float | Sequence[float]) -> None:
        bound, shares = split_bound(self._sum.style, value)
        if shares is not None:
            indices = self._tracker.trainable()
            if len(shares) != len(indices):
                raise ValueError(
                    f"max_grad_norm lists {len(shares)} bounds, but the model has {len(indices)} trainable "
                    "parameters. Give one for each, in the order of model.parameters()."
                )
            self._sum.shares = dict(zip(indices, shares, strict=True))
        self._sum.bound = bound

    @property
    def expected_batch_size(self) -> float | None:
        return self._sum.expected_batch_size

    @expected_batch_size.setter
    def expected_batch_size(self, value: float | None) -> None:
        needed = value is not None or self.loss_reduction == "mean" or self._adaptive is not None
        self._sum.expected_batch_size = require_number("expected_batch_size", value) if needed else None

    @property
    def loss_reduction(self) -> str:
        return self._tracker.loss_reduction

    @property
    def params(self) -> list[nn.Parameter]:
        """The optimizer's trainable parameters."""
        return [p for group in self.param_groups for p in group["params"] if p.requires_grad]

    def attach_step_hook(self, fn: Callable[["DPOptimizer"], None]) -> None:
        """Call `fn(optimizer)` after the noise and before each update. What it does costs no privacy."""
        self._hooks.append(fn)

    def signal_skip_step(self, do_skip: bool = True) -> None:
        """Without a private loader: let the next `step()` only add its batch to the logical batch."""
        self._skips.append(do_skip)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the gradients since the last `step()`. A logical batch's earlier microbatches are kept."""
        self._tracker.discard()
        self.original_optimizer.zero_grad(set_to_none=True)
        for parameter in self._tracker.topology.parameters:
            parameter.grad = None

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if self._only_creates_state():
            self.original_optimizer.step()
        elif self.pre_step():
            self.original_optimizer.step()
            self._note_released()
        return loss

    @torch.no_grad()
    def pre_step(self) -> bool:
        """All of `step()` but the update. True if the logical batch is complete, and `p.grad` is noised."""
        try:
            if not self._collect():
                return False
            partial, self._sum.partial = self._sum.partial, None
            assert partial is not None
            stream = self._spend(partial)
        except BaseException:
            self._tracker.discard()
            self._sum.reset()
            raise
        self._release(partial, stream)
        for hook in self._hooks:
            hook(self)
        self._note_released()
        return True

    def _collect(self) -> bool:
        """Add the batches since the last call to the clipped sum, and say whether it is complete."""
        self._refuse_misuse()
        batches = list(self._tracker.reached)
        draws = {batch.ticket.draw if batch.ticket else batch for batch in batches if not batch.unmatched}
        if len(draws) > 1:
            raise PrivacyError(
                "backward() ran on several batches since the last step. A record may be in more than one "
                "of them, so its influence would not be bounded. Step after each batch; for a larger one, "
                "raise batch_size and set max_physical_batch_size."
            )
        last = not (self._skips and self._skips.popleft())
        for batch in batches:
            last = last if batch.ticket is None else batch.ticket.last
            self._sum.take(batch, last=last)
        return last

    def _spend(self, partial: Partial) -> int:
        """Account for the step before anything of it is released, and return its noise stream's number."""
        ledger, draw = self._ledger, partial.draw
        rate, number = (1.0, -1) if draw is None else (draw.rate, draw.number)
        _warn_of_skipped(self._draw, draw)
        stream = ledger.spend(self._name, self.noise_multiplier, rate, number)
        self.steps, self._draw = self.steps + 1, draw
        if ledger.setup is not None:
            ledger.setup = dataclasses.replace(ledger.setup, max_grad_norm=partial.bound)
        if draw is not None and self._sampler is not None:
            self._position, self._sampler.start = draw.position + 1, 0
        if draw is not None:
            draw.spent = True
        return stream

    def _release(self, partial: Partial, stream: int) -> None:
        topology, multiplier = self._tracker.topology, self.noise_multiplier
        if self._adaptive is not None:
            assert partial.votes is not None and self.expected_batch_size is not None
            multiplier, votes_std = self._adaptive.split_noise(multiplier, self.expected_batch_size)
            votes = topology.total(partial.votes[None]).cpu()
            add_noise([(("votes", stream), votes)], votes_std, self._randomness)
            self._sum.bound = self._adaptive.updated(self._sum.bound, float(votes), self.expected_batch_size)
        names = {index: ("noise", stream, *topology.shard_name(index)) for index in partial.indices}
        named = ((names[i], total, topology.parameters[i].dtype) for i, total in partial.sums.results())
        gradients = noised(named, multiplier * partial.bound / partial.divisor, self._randomness)
        for index, name in names.items():
            topology.parameters[index].grad = topology.as_gradient(index, gradients[name])

    def _note_released(self) -> None:
        self._tracker.released = {
            index: (weakref.ref(parameter.grad), torch_private.version(parameter.grad))
            for index, parameter in enumerate(self._tracker.topology.parameters)
            if parameter.grad is not None
        }

    def _only_creates_state(self) -> bool:
        """torch.distributed.checkpoint steps a new optimizer at lr 0 on zero gradients: on no data."""
        if self._tracker.reached or self.state or any(group.get("lr", 1) != 0 for group in self.param_groups):
            return False
        return all(p.grad is not None and not local_part(p.grad).any() for p in self.params)

    def _refuse_misuse(self) -> None:
        if "grad_scale" in vars(self):
            del self.grad_scale, self.found_inf  # type: ignore[attr-defined]
            raise PrivacyError(
                "GradScaler (float16 loss scaling) skips steps and changes its scale by what the records "
                "hold, without noise. Train in bfloat16, which needs no scaler."
            )
        if not self._tracker.attached or self._tracker.consumer is not self._sum:
            raise PrivacyError(
                "This optimizer's model was unwrapped, or made private again with another optimizer. Use "
                "the optimizer that the latest make_private returned."
            )
        _tracker_for(self.original_optimizer, self.loss_reduction)
        if not self._tracker.reached:
            raise PrivacyError(
                "step() was called, but no backward() has gone through the model since the last step or "
                "zero_grad(). Call the model itself (not its .forward), then loss.backward(), then step()."
            )

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.original_optimizer.param_groups

    @param_groups.setter
    def param_groups(self, value: list[dict[str, Any]]) -> None:
        self.original_optimizer.param_groups = value

    @property
    def state(self) -> Any:
        return self.original_optimizer.state

    @state.setter
    def state(self, value: Any) -> None:
        self.original_optimizer.state = value

    @property
    def defaults(self) -> dict[str, Any]:
        return self.original_optimizer.defaults

    @defaults.setter
    def defaults(self, value: dict[str, Any]) -> None:
        self.original_optimizer.defaults = value

    def __getattr__(self, name: str) -> Any:
        """Hooks, and whatever else the wrapped optimizer has, are its own."""
        if name == "original_optimizer" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.original_optimizer, name)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.original_optimizer.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimizer's state, and with it the privacy spent, the settings and the position."""
        return privacy_state.state_dict(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes a plain optimizer's state. What has been spent already stays spent."""
        privacy_state.load_state_dict(self, state_dict)

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("A DPOptimizer cannot be pickled or copied. Save its state_dict() instead.")

    def __repr__(self) -> str:
        return f"DPOptimizer({self.original_optimizer!r})"


def optimizer_of(module: nn.Module) -> DPOptimizer | None:
    """The private optimizer that trains `module`, if there is one."""
    tracker = next(filter(None, map(tracker_of, module.parameters())), None)
    return _optimizers[tracker]() if tracker is not None and tracker in _optimizers else None


def _warn_of_skipped(last: Draw | None, draw: Draw | None) -> None:
    if last and draw and draw.number - last.number == draw.position - last.position > 1:
        warnings.warn(
            "A batch of the private loader was skipped. Epsilon holds only if that choice did not depend on "
            "the records, their number or their loss. Step on every batch: a record with NaN does no harm.",
            stacklevel=2,
        )


def plain_optimizer(optimizer: Optimizer) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch optimizer, but is a {type(optimizer).__name__}.")
    if isinstance(optimizer, (torch.optim.LBFGS, torch.optim.SparseAdam)):
        raise PrivacyError(
            f"{type(optimizer).__name__} cannot work from one dense, noised gradient a step. Use SGD, Adam "
            "or another optimizer of that kind."
        )
    return optimizer.original_optimizer if isinstance(optimizer, DPOptimizer) else optimizer


def _tracker_for(optimizer: Optimizer, loss_reduction: str) -> Tracker:
    parameters: list[Tensor] = [p for group in optimizer.param_groups for p in group["params"]]
    trackers = {tracker_of(parameter) for parameter in parameters if parameter.requires_grad}
    if not trackers:
        raise PrivacyError("The optimizer has no trainable parameter. Unfreeze the ones to train.")
    tracker = trackers.pop()
    if trackers or tracker is None:
        raise PrivacyError(
            "The optimizer holds a trainable parameter that is not in the private model, so its gradient "
            "would be neither clipped nor noised. Put every parameter in one model, and build the optimizer "
            "from it after `fully_shard` or `ModuleValidator.fix`."
        )
    if tracker.loss_reduction != loss_reduction:
        raise PrivacyError(
            f"The model has loss_reduction={tracker.loss_reduction!r}, but the optimizer {loss_reduction!r}. "
            "Pass the same to both."
        )
    return tracker

"""The optimizer that users hold: a face of the run, in torch's interface."""

import dataclasses
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dpgrad import accelerated, torch_private
from dpgrad.checks.flow import watch
from dpgrad.checks.tracker import Tracker, first_tracker, trackers_of
from dpgrad.distributed.topology import local_part
from dpgrad.errors import PrivacyError, require_choice
from dpgrad.kernels import downloading
from dpgrad.mechanism.clipping import Clipping
from dpgrad.mechanism.ledger import Ledger, Setup
from dpgrad.mechanism.randomness import Randomness, is_seeded, new_secret
from dpgrad.mechanism.sampling import Poisson, Sampling
from dpgrad.opacus_members import Guarded, forwarded
from dpgrad.training import privacy_state, saved_state, spending, unkept
from dpgrad.training.loader import PrivateLoader
from dpgrad.training.run import Run, run_of
from dpgrad.training.settings import Settings
from dpgrad.training.source import BatchSource
from dpgrad.training.step import Loss, Stage, Updates
from dpgrad.training.update import Update


class FromEngine(NamedTuple):
    ledger: Ledger
    sampling: Sampling
    largest_batch: int | None
    model: nn.Module


class DPOptimizer(Optimizer, Guarded):
    """Wraps an optimizer over the parameters of a `GradSampleModule`, and makes its steps private.

    Each record's gradient is clipped, and their sum gets Gaussian noise with a standard deviation of
    `noise_multiplier * max_grad_norm`. `make_private` builds one for you. One that you build does
    not sample, so an engine that has the model before or after counts its steps at rate 1. See
    docs/checkpoints.md#spending-stays-with-the-model.

    Args:
        optimizer: It makes the updates, and stays at hand as `original_optimizer`.
        noise_multiplier: As for `make_private`.
        max_grad_norm: As for `make_private`.
        expected_batch_size: The divisor of the noised sum. It may be None for a loss that is a sum.
        loss_reduction: The same as the `GradSampleModule`'s.
        generator: As `noise_generator` of `make_private`.
        secure_mode: As for `PrivacyEngine`.
        clipping: As for `make_private`.
        strategy: As for `make_private`.
        max_held_bytes: As for `make_private`.
        defer_reduction: As for `make_private`.
        trust_loss: As for `make_private`.
        **adaptive: As for `make_private`.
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
        max_held_bytes: float | None = None,
        defer_reduction: bool = False,
        trust_loss: bool = False,
        _engine: FromEngine | None = None,
        **adaptive: float,
    ) -> None:
        require_choice("loss_reduction", loss_reduction, ("mean", "sum"))
        require_choice("trust_loss", trust_loss, (True, False))
        if secure_mode and generator is not None:
            raise ValueError("secure_mode takes its key from the system. Remove the generator.")
        self.original_optimizer = plain_optimizer(optimizer)
        tracker = _tracker_for(self.original_optimizer, loss_reduction)
        bounded = Clipping.named(clipping, **adaptive).with_bound(max_grad_norm, tracker.trainable())
        settings = Settings(noise_multiplier, bounded, expected_batch_size, loss_reduction == "mean")
        group = self.original_optimizer.param_groups[0]
        # A state that was loaded before the optimizer became private. The settings given here stay.
        loaded = privacy_state.decoded(text) if (text := group.get(privacy_state.KEY)) else (None, None)
        secret, seeded = tracker.topology.from_first((new_secret(generator), is_seeded(generator)))
        randomness = Randomness(*secret, secure=secure_mode, seeded=seeded)
        earlier = optimizer_of(tracker.root) if _engine is None else None
        ledger, source, largest_batch = _books_for(tracker, _engine, randomness)
        self._run = Run(
            tracker,
            settings,
            randomness,
            ledger,
            source,
            strategy=strategy,
            max_held_bytes=max_held_bytes,
            defer_reduction=defer_reduction,
            largest_batch=largest_batch,
            trust_loss=trust_loss,
        )
        saved_state.resume(self._run, *loaded)
        if source is not None:
            kind = "poisson" if isinstance(source.sampling, Poisson) else "fixed"
            units = source.sampling.population
            most = units.most_records if units.by_users else None
            ledger.begin(Setup(kind, units.size, bounded.bound, clipping, bool(secure_mode), True, most))
        group[privacy_state.KEY] = ""  # A flattened state is read back only under the keys that groups have.
        self._hooks: list[Callable[[DPOptimizer], None]] = []
        self._run.optimizer = weakref.ref(self)
        self._private_model: nn.Module = (
            _engine.model if _engine else tracker.topology.wrapper or tracker.root
        )
        self._loader: PrivateLoader | None = earlier._loader if earlier else None  # The engine's.
        self._updates: Updates | None = None
        if accelerated.is_optimizer(self.original_optimizer):  # `save_state` knows only that one.
            saved_state.carry_in(self.original_optimizer.optimizer, self._run)  # type: ignore[attr-defined]
        saved_state.carry_beside_weights(self._run)
        unkept.guard(tracker.topology.parameters)
        self._only_added = False
        self._warn_of_left_out(tracker.trainable())

    def _warn_of_left_out(self, trainable: list[int]) -> None:
        """It may be meant: a group may follow, or another optimizer may take their noised gradients."""
        topology, held, self._trainable = self._run.tracker.topology, set(map(id, self.params)), trainable
        if names := [topology.names[i] for i in trainable if id(topology.parameters[i]) not in held]:
            warnings.warn(
                f"The optimizer does not hold {len(names)} of the model's trainable parameters, such as "
                f"`{names[0]}`. They still count in each record's norm, unlike in Opacus, so the others are "
                "clipped more. Freeze them with requires_grad_(False) until an optimizer takes them.",
                stacklevel=4,
            )

    @property
    def noise_multiplier(self) -> float:
        """You may set it during a run. The accountant records what each step really had."""
        return self._run.settings.noise_multiplier

    @noise_multiplier.setter
    def noise_multiplier(self, value: float) -> None:
        self._change(noise_multiplier=value)

    @property
    def noise_bands(self) -> int:
        """The bands in use, or 1 without any."""
        return 1 if self._run.correlation is None else self._run.correlation.bands

    @property
    def noise_window(self) -> int:
        """The window in use, or 1 without one."""
        return 1 if self._run.correlation is None else self._run.correlation.draws

    @property
    def max_grad_norm(self) -> float:
        """The bound on a record's whole gradient. A new one applies from the next logical batch."""
        return self._run.settings.clipping.bound

    @max_grad_norm.setter
    def max_grad_norm(self, value: float | Sequence[float]) -> None:
        self._change(clipping=self._run.settings.clipping.with_bound(value, self._run.tracker.trainable()))

    @property
    def expected_batch_size(self) -> float | None:
        """What the noised sum is divided by, if the loss is a mean."""
        return self._run.settings.expected_batch_size

    @expected_batch_size.setter
    def expected_batch_size(self, value: float | None) -> None:
        self._change(expected_batch_size=value)

    def _change(self, **changes: Any) -> None:
        self._run.settings = dataclasses.replace(self._run.settings, **changes)

    @property
    def steps(self) -> int:
        """The updates made so far."""
        return self._run.steps

    @steps.setter
    def steps(self, value: int) -> None:
        self._run.steps = value

    @property
    def loss_reduction(self) -> str:
        """Whether the loss is a `"mean"` or a `"sum"`."""
        return self._run.tracker.loss_reduction

    @property
    def params(self) -> list[nn.Parameter]:
        """The optimizer's trainable parameters."""
        return [p for group in self.param_groups for p in group["params"] if p.requires_grad]

    @property
    def _is_last_step_skipped(self) -> bool:
        """Opacus scripts ask this before they step a scheduler."""
        return self._only_added

    def attach_step_hook(self, fn: Callable[["DPOptimizer"], None]) -> None:
        """Have a function called after the noise and before each update.

        What it computes from the noised gradients costs no privacy. The records' norms have no noise.

        Args:
            fn: Called with this optimizer.
        """
        self._hooks.append(fn)

    def updates(self, loss_fn: Callable[[Any, Any], Tensor]) -> Iterator[Update]:
        """Train for one pass of the private loader, and yield an `Update` after each update.

        It draws the batches, and runs backward, the step and `zero_grad`. In the loop's body, `p.grad` holds
        the noised gradient, which has 3.5% more noise than in a plain loop, to pay for the update's metrics.
        You may leave the loop at any update. After an exception, the next pass begins with the same batch.

        A record's gradient is that of `loss_fn` on the record alone, except that torch's class weights stay
        out of the divisor. Whole microbatches run while that is shown to give the same, and otherwise one
        record or user at a time. A loss that couples records, or keeps state between calls, raises
        `PrivacyError`. See docs/guarantee.md#your-loss.

        Out of memory, the logical batch starts again in microbatches of half the size, on every rank, with a
        warning. The update is the same. A rank that fails while others wait for it in a collective raises
        its error after a minute.

        Args:
            loss_fn: `loss_fn(model, batch)` gets the batch on the model's device. It returns the mean of
                the records' losses, or their sum with `loss_reduction="sum"`. Checks may call it too.

        Example:
            >>> import torch, dpgrad
            >>> data = torch.utils.data.TensorDataset(torch.randn(60, 4), torch.randint(3, (60,)))
            >>> model = torch.nn.Linear(4, 3)
            >>> model, optimizer, loader = dpgrad.PrivacyEngine().make_private(
            ...     module=model,
            ...     optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
            ...     data_loader=torch.utils.data.DataLoader(data, batch_size=20),
            ...     noise_multiplier=1.0,
            ...     max_grad_norm=1.0,
            ... )
            >>> scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            >>> def loss_fn(model, batch):
            ...     return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])
            >>> for update in optimizer.updates(loss_fn):
            ...     scheduler.step()
            >>> update.step, scheduler.get_last_lr()
            (3, [0.0125])
        """
        if not callable(loss_fn) or str(getattr(loss_fn, "__module__", "")).startswith("torch.nn."):
            raise TypeError(
                f"updates calls loss_fn(model, batch), but got a {type(loss_fn).__name__}. Pass a function "
                "such as `lambda model, batch: criterion(model(batch[0]), batch[1])`."
            )
        if self._loader is None:
            raise PrivacyError(
                "updates draws its batches from the private loader, and this optimizer has none. Use the "
                "optimizer that PrivacyEngine.make_private returns."
            )
        self._updates = self._updates or Updates(self._run, self._loader)
        function = getattr(loss_fn, "func", loss_fn)
        key = getattr(function, "__code__", type(function))
        return self._pass(self._updates, Loss(lambda batch: loss_fn(self._private_model, batch), key))

    def _pass(self, updates: Updates, loss: Loss) -> Iterator[Update]:
        is_finalizing = sys.is_finalizing  # Python ends an unfinished pass after it has emptied the modules.
        try:
            while True:
                self.zero_grad()
                logical_batch = updates.sum(loss)
                self.step()
                assert self._run.metrics is not None
                yield Update(self.steps, downloading(self._run.metrics))
                if logical_batch.index.position + 1 >= logical_batch.sampling.steps_per_epoch:
                    return
        finally:
            if not is_finalizing():
                updates.batches.close()

    def signal_skip_step(self, do_skip: bool = True) -> None:
        """Without a private loader: say whether the next `step()` ends a logical batch.

        Args:
            do_skip: True if that step is only to add its batch to the sum.
        """
        if do_skip and self._run.source is not None:
            raise PrivacyError(
                "signal_skip_step cannot join batches of the private loader, since a record may be in "
                "several. Raise batch_size, and set max_physical_batch_size."
            )
        self._run.skips.append(do_skip)

    @torch.compiler.disable
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the gradients since the last `step()`. A logical batch's earlier microbatches are kept.

        Args:
            set_to_none: Has no effect: `p.grad` always becomes None.
        """
        self._run.tracker.discard()
        with watch.paused():
            self.original_optimizer.zero_grad(set_to_none=True)
            self._run.gradients.clear()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """In a plain loop: add the last backward pass's clipped gradients to the logical batch's sum.

        If that completes it, add the noise, account for the step and update the weights. `p.grad` then holds
        the noised gradient. A step that is not shown to be sound raises `PrivacyError` instead. See
        docs/guarantee.md#your-loop.

        Args:
            closure: Called first, to run forward and backward. Its result is returned.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update()
        return loss

    @torch.compiler.disable(recursive=False)
    def _update(self) -> None:
        with watch.paused():
            if self._only_creates_state():
                self.original_optimizer.step()
            elif self.pre_step():
                try:
                    self.original_optimizer.step()
                finally:
                    self._run.gradients.note()

    @torch.compiler.disable
    @torch.no_grad()
    @watch.paused()
    def pre_step(self, closure: Callable[[], Any] | None = None) -> bool:
        """All of `step()` but the update. True if the logical batch is complete, and `p.grad` is noised.

        Args:
            closure: Accepted for Opacus scripts. As there, only `step` calls one.
        """
        prepared = accelerated.optimizers_with(self, self.original_optimizer)
        with self._run.dropping_on_failure():
            self._refuse_misuse(prepared)
        released = self._run.step([group.get("lr") for group in self.param_groups])
        self._only_added = not released
        for optimizer in prepared:  # A prepared scheduler then waits for the update.
            torch_private.set_step_skipped(optimizer, not released)
        if not released:
            return False
        if self._run.tied is not None and self._run.tied != self._trainable:
            self._warn_of_left_out(self._run.tied)
        try:
            for hook in self._hooks:
                hook(self)
        finally:
            self._run.gradients.note()
        return True

    def _only_creates_state(self) -> bool:
        """torch.distributed.checkpoint steps a new optimizer at lr 0 on zero gradients: on no data."""
        if (
            self._run.pending
            or self._run.stage in (Stage.SUMMING, Stage.SPOILED)
            or self.state
            or any(group.get("lr", 1) != 0 for group in self.param_groups)
        ):
            return False
        return all(p.grad is not None and not local_part(p.grad).any() for p in self.params)

    def _refuse_misuse(self, prepared: list[Optimizer]) -> None:
        if "grad_scale" in vars(self):
            del self.grad_scale, self.found_inf  # type: ignore[attr-defined]
            raise PrivacyError(
                "GradScaler (float16 loss scaling) skips steps and changes its scale by what the records "
                "hold, without noise. Train in bfloat16, which needs no scaler."
            )
        source = self._run.source
        if prepared or accelerated.is_prepared(self._private_model) or (source and source.passes.prepared):
            accelerated.refuse_settings(self._run.tracker.topology, prepared)
        if self._run.stage is not Stage.CLOSED:
            _tracker_for(self.original_optimizer, self.loss_reduction)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The wrapped optimizer's."""
        return self.original_optimizer.param_groups

    @param_groups.setter
    def param_groups(self, value: list[dict[str, Any]]) -> None:
        self.original_optimizer.param_groups = value

    @property
    def state(self) -> Any:
        """The wrapped optimizer's."""
        return self.original_optimizer.state

    @state.setter
    def state(self, value: Any) -> None:
        self.original_optimizer.state = value

    @property
    def defaults(self) -> dict[str, Any]:
        """The wrapped optimizer's."""
        return self.original_optimizer.defaults

    @defaults.setter
    def defaults(self, value: dict[str, Any]) -> None:
        self.original_optimizer.defaults = value

    def __getattr__(self, name: str) -> Any:
        """Hooks, and whatever else the wrapped optimizer has, are its own."""
        if name in ("original_optimizer", "_run") or name.startswith("__"):
            raise AttributeError(name)
        return forwarded(self, self.original_optimizer, name)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.original_optimizer.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimizer's state, with the privacy spent, the settings and the position.

        See docs/checkpoints.md#your-own-checkpoint-code.
        """
        return saved_state.with_privacy(self.original_optimizer.state_dict(), self._run)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a saved state. What has been spent already stays spent.

        Args:
            state_dict: That of a private optimizer, or of a plain one.
        """
        plain, resume = saved_state.taken_apart(state_dict, self._run)
        self.original_optimizer.load_state_dict(plain)
        resume()

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("A DPOptimizer cannot be pickled or copied. Save its state_dict() instead.")

    def __repr__(self) -> str:
        return f"DPOptimizer({self.original_optimizer!r})"


def give_loader(optimizer: DPOptimizer, loader: PrivateLoader) -> None:
    optimizer._loader = loader


def run_behind(optimizer: DPOptimizer) -> Run:
    return optimizer._run


def optimizer_of(module: nn.Module) -> DPOptimizer | None:
    """The private optimizer that trains `module`, if there is one."""
    run = run_of(first_tracker(module.parameters()))
    return None if run is None else run.optimizer()


def _books_for(
    tracker: Tracker, engine: FromEngine | None, randomness: Randomness
) -> tuple[Ledger, BatchSource | None, int | None]:
    """The ledger, the source and the largest batch: the engine's, or else those that the model has."""
    if engine is not None:
        return (
            engine.ledger,
            BatchSource(engine.sampling, randomness, engine.ledger.next_batch_number),
            engine.largest_batch,
        )
    earlier = run_of(tracker)
    if earlier is not None and earlier.source is not None:
        return earlier.ledger, earlier.source, earlier.largest_batch
    return spending.ledger_for(tracker.root), None, None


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
    trackers = trackers_of([parameter for parameter in parameters if parameter.requires_grad])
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

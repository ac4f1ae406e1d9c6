"""The wrapper that users hold."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from dpgrad.checks import idle_steps
from dpgrad.checks.tracker import Tracker, first_tracker
from dpgrad.errors import PrivacyError, require_choice
from dpgrad.grad_sample.batch import Phase
from dpgrad.opacus_members import Guarded, forwarded
from dpgrad.training import spending
from dpgrad.training.opacus_keys import torch_keys


class GradSampleModule(nn.Module, Guarded):
    """Computes each record's gradient during the model's ordinary backward pass.

    The gradients are exact, or `PrivacyError` says why they cannot be. `p.grad` stays None until a
    `DPOptimizer` steps. The wrapper has the model's attributes, parameter names and `state_dict` keys, and
    under `torch.no_grad()` the model runs as it would unwrapped. See docs/layers.md.

    Args:
        m: The model, which stays at hand as `_module`.
        batch_first: False if its inputs have their records along dimension 1.
        loss_reduction: Whether your loss is the `"mean"` or the `"sum"` of the records' losses.
        grad_sample_mode: With `"hooks"`, backward leaves `p.grad_sample`, `[B, *p.shape]`, on each trainable
            parameter. It is not pickled with `p`. With `"ghost"` there are only the norms.

    Example:
        >>> import torch, dpgrad
        >>> model = dpgrad.GradSampleModule(torch.nn.Linear(4, 2))
        >>> model(torch.randn(8, 4)).square().mean().backward()
        >>> model.weight.grad_sample.shape, model.per_sample_gradient_norms.shape
        (torch.Size([8, 2, 4]), torch.Size([8]))
    """

    def __init__(
        self,
        m: nn.Module,
        batch_first: bool = True,
        loss_reduction: str = "mean",
        *,
        grad_sample_mode: str = "hooks",
    ) -> None:
        super().__init__()
        if not isinstance(m, nn.Module):
            raise TypeError(f"Expected a torch.nn.Module, but got {type(m).__name__}.")
        require_choice("batch_first", batch_first, (True, False))
        require_choice("loss_reduction", loss_reduction, ("mean", "sum"))
        require_choice("grad_sample_mode", grad_sample_mode, ("hooks", "ghost"))
        self._module: nn.Module = m._module if isinstance(m, GradSampleModule) else m
        self.training = m.training
        self._settings = batch_first, loss_reduction, grad_sample_mode
        self._tracker = Tracker(
            self._module,
            batch_first=batch_first,
            loss_reduction=loss_reduction,
            dense=grad_sample_mode == "hooks",
        )
        self.register_load_state_dict_pre_hook(_before_loading_as_part)
        self.register_load_state_dict_post_hook(_after_loading_as_part)
        self._prefix = ""  # Of its keys, in the state that a module around it is loading.
        idle_steps.watch()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._tracker.restore_root()
        try:
            return self._module(*args, **kwargs)
        except KeyboardInterrupt:  # torch calls no hook for it.
            self._tracker.end_forward()
            raise

    @property
    def per_sample_gradient_norms(self) -> Tensor:
        """Each record's gradient norm before clipping, `[B]`, from the last backward pass. Not private."""
        batch = self._tracker.latest
        if batch is None or batch.phase is Phase.OPEN:
            raise PrivacyError("There are no per-sample gradient norms yet. Call backward() first.")
        return batch.norms()[batch.real]

    def to_standard_module(self) -> nn.Module:
        """Unwrap the model and return it. It then trains as it did before it was wrapped."""
        was_private = first_tracker(self._module.parameters()) is self._tracker
        self._tracker.detach()
        if was_private:
            spending.seal(self._module)
        return self._module

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._tracker.discard()
        super().zero_grad(set_to_none=True)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__") or "_module" not in vars(self).get("_modules", {}):
                raise
            model = self._module
            return forwarded(self, model if hasattr(model, name) else self._tracker.root, name)

    # A container's layers may be called in turn.

    @property
    def _container(self) -> Any:
        return self._tracker.root

    def __getitem__(self, key: Any) -> Any:
        return self._container[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._container)

    def __len__(self) -> int:
        return len(self._container)

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        return _wrapped, (self._module, *self._settings)

    def children(self) -> Iterator[nn.Module]:
        return iter([self._module])

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        # The model's own, so that torch.distributed.checkpoint finds the names that `state_dict` has.
        return self._module.named_children()

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        return self._module.named_parameters(*args, **kwargs)

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
        return self._module.named_buffers(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._module.state_dict(*args, **kwargs)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Load weights into the model.

        Args:
            state_dict: Its keys may also begin with `_module.`, as Opacus saves them.
            strict: As in torch.
            assign: As in torch.
        """
        return self._module.load_state_dict(torch_keys(state_dict, self._module), strict, assign)


def _before_loading_as_part(wrapper: GradSampleModule, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A module around the wrapper saves through its `state_dict`, but loads past its `load_state_dict`."""
    own = {key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(prefix)}
    state.update({f"{prefix}_module.{key}": value for key, value in torch_keys(own, wrapper._module).items()})
    wrapper._prefix = prefix


def _after_loading_as_part(wrapper: GradSampleModule, incompatible: Any) -> None:
    inner = f"{wrapper._prefix}_module."
    for keys in (incompatible.missing_keys, incompatible.unexpected_keys):
        keys[:] = [
            wrapper._prefix + key.removeprefix(inner) if key.startswith(inner) else key for key in keys
        ]


class Hooks(Guarded):
    """What `make_private(wrap_model=False)` returns in the model's place. Go on calling the model itself."""

    def __init__(self, wrapper: GradSampleModule) -> None:
        self._wrapper, self._module = wrapper, wrapper._module

    @property
    def per_sample_gradient_norms(self) -> Tensor:
        """As for `GradSampleModule`."""
        return self._wrapper.per_sample_gradient_norms

    def set_grad_sample_to_none(self) -> None:
        """Forget the gradients that no step has taken."""
        self._wrapper._tracker.discard()

    def cleanup(self) -> None:
        """Leave the model as it was before `make_private`."""
        self._wrapper.to_standard_module()

    remove_hooks = cleanup


def tracker_in(wrapper: GradSampleModule) -> Tracker:
    return wrapper._tracker


def _wrapped(model: nn.Module, batch_first: bool, loss_reduction: str, mode: str) -> GradSampleModule:
    """Pickled models name this function."""
    return GradSampleModule(model, batch_first, loss_reduction, grad_sample_mode=mode)

"""The wrapper that users hold."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from dpgrad.errors import PrivacyError, require_choice
from dpgrad.grad_sample.stock_keys import stock_keys
from dpgrad.grad_sample.tracker import Tracker


class GradSampleModule(nn.Module):
    """Computes each record's gradient during the model's ordinary backward pass.

    With `grad_sample_mode="hooks"`, backward leaves `p.grad_sample`, `[B, *p.shape]`, on each trainable
    parameter. With `"ghost"` it leaves only `per_sample_gradient_norms`. `p.grad` stays None until a
    `DPOptimizer` steps. `loss_reduction` says whether the loss is a mean or a sum of per-record terms.

    The wrapper has the model's attributes, parameter names and `state_dict` keys.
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

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._module(*args, **kwargs)

    @property
    def per_sample_gradient_norms(self) -> Tensor:
        """Each record's gradient norm before clipping, `[B]`, from the last backward pass. Not private."""
        batch = self._tracker.latest
        if batch is None or not batch.reached:
            raise PrivacyError("There are no per-sample gradient norms yet. Call backward() first.")
        return batch.norms()[: batch.real]

    def to_standard_module(self) -> nn.Module:
        """The model itself, with nothing of the wrapper left on it."""
        self._tracker.detach()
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
            return getattr(model if hasattr(model, name) else self._tracker.root, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _wrapped, (self._module, *self._settings)

    def children(self) -> Iterator[nn.Module]:
        return iter([self._module])

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        """The model's own, so that torch.distributed.checkpoint finds the names that `state_dict` has."""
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
        """Also takes weights whose keys begin with `_module.`, as Opacus saves them."""
        return self._module.load_state_dict(stock_keys(state_dict, self._module), strict, assign)


def _wrapped(model: nn.Module, batch_first: bool, loss_reduction: str, mode: str) -> GradSampleModule:
    return GradSampleModule(model, batch_first, loss_reduction, grad_sample_mode=mode)

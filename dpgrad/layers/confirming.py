"""Whether a layer that has no rule computes what a rule assumes. Autograd decides, on made-up values."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dpgrad import torch_private
from dpgrad.forms import full_precision
from dpgrad.layers.registry import FormSampler, Setting

# Weights of more values than this are tried with some dimensions cut to `NARROW`.
LARGE, NARROW = 1 << 20, 8
_OF_EVERY_MODULE = vars(nn.Module()).keys()
_PLAIN = (bool, int, float, str, type(None))


def own_shapes(layer: nn.Module, *, scalars: bool = False) -> dict[str, tuple[int, ...]]:
    """The shapes of its parameters. None of them if it holds what could change its formula unseen.

    `scalars` admits tensors of one value, for a rule that reads their effect at each call.
    """
    for module in layer.modules():
        tensors = (
            *module.buffers(recurse=False),
            *(v for v in vars(module).values() if isinstance(v, Tensor)),
        )
        inner = module is not layer and (
            isinstance(module, nn.Dropout) or any(True for _ in module.parameters())
        )
        if inner or any(not (scalars and module is layer and tensor.numel() == 1) for tensor in tensors):
            return {}
    return {name: tuple(parameter.shape) for name, parameter in layer.named_parameters()}


def settings_of(layer: nn.Module, *but: str) -> tuple[Setting, ...]:
    """The numbers and flags with which the formula is confirmed."""
    return tuple(
        Setting(module, name, value)
        for module in layer.modules()
        for name, value in vars(module).items()
        if type(value) in _PLAIN and name not in _OF_EVERY_MODULE and name not in but
    )


class Bench:
    """The layer with random parameters of these shapes. A trial's three records differ much in size."""

    def __init__(self, layer: nn.Module, shapes: dict[str, tuple[int, ...]]) -> None:
        self.layer, self.generator = layer, torch.Generator().manual_seed(0)
        self.parameters = {name: self.random(*shape).requires_grad_() for name, shape in shapes.items()}

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu")

    def records(self, *shape: int, smallest: float = 1e-3) -> Tensor:
        """One is so small that an eps matters, and one so large that a clamp would."""
        sizes = torch.tensor([smallest, 1.0, 1e3], dtype=torch.float32, device="cpu")
        return (self.random(3, *shape) + 0.5) * sizes.view(3, *[1] * len(shape))

    def output(self, *inputs: Tensor) -> Tensor | None:
        try:
            return type(self.layer).forward(self.layer, *(tensor.clone() for tensor in inputs))
        except Exception:  # Whatever cannot take such an input is another kind of layer.
            return None

    def confirms(self, forms: FormSampler, *inputs: Tensor) -> bool:
        output, parameters = self.output(*inputs), list(self.parameters.values())
        if type(output) is not Tensor or not output.requires_grad or output.shape[:1] != inputs[0].shape[:1]:
            return False
        backprops = self.random(*output.shape)
        try:
            with torch.no_grad():
                made = forms(self.layer, list(inputs), backprops)
                found = [made[parameter].dense().flatten(1) for parameter in parameters]
            # Each record then counts alike, however large it is.
            weights_B = 1 / torch.cat(found, 1).norm(dim=1).clamp(min=1e-20)
            seed = backprops * weights_B.view(-1, *[1] * (output.ndim - 1))
            expected = torch.autograd.grad(output, parameters, seed)
            errors = [
                (weights_B @ f - e.flatten()).norm() / e.norm() for f, e in zip(found, expected, strict=True)
            ]
        except Exception:  # The formula does not fit the layer's shapes, or its attributes.
            return False
        return all(error <= 1e-5 for error in errors)


@contextlib.contextmanager
def on_bench(layer: nn.Module, shapes: dict[str, tuple[int, ...]]) -> Iterator[Bench]:
    """The trials run on the CPU. Afterwards the layer and the random state are as they were."""
    with contextlib.ExitStack() as stack:
        for context in (
            torch_private.real_tensors(),
            full_precision(torch.device("cpu")),
            torch.enable_grad(),
        ):
            stack.enter_context(context)
        stack.enter_context(torch.random.fork_rng([]))
        stack.callback(_restore, vars(layer), dict(vars(layer)))
        for name, tensor in (*layer.named_buffers(), *vars(layer).items()):
            if isinstance(tensor, Tensor) and not tensor.is_meta:
                stack.callback(setattr, layer, name, tensor)
                setattr(layer, name, tensor.detach().to("cpu", copy=True))
        bench = Bench(layer, shapes)
        stack.enter_context(torch_private.substituted((layer, *pair) for pair in bench.parameters.items()))
        yield bench


def _restore(attributes: dict[str, Any], earlier: dict[str, Any]) -> None:
    attributes.clear()
    attributes.update(earlier)


def of_rank(ranks: Sequence[int]) -> Callable[[Any, Sequence[Any]], bool]:
    """A rule's `accepts`, for one tensor with one of the confirmed numbers of dimensions."""
    return functools.partial(_has_rank, frozenset(ranks))


def _has_rank(ranks: frozenset[int], layer: Any, activations: Sequence[Any]) -> bool:
    first, *rest = activations or [None]
    return isinstance(first, Tensor) and first.ndim in ranks and all(other is None for other in rest)

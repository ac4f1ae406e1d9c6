"""Whether a layer that has no rule computes what a rule assumes. Autograd decides, on made-up values."""

import contextlib
import functools
import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dpgrad import torch_private
from dpgrad.errors import raise_if_out_of_memory
from dpgrad.forms import full_precision
from dpgrad.layers.registry import FormSampler

# Weights of more values than this are tried with some dimensions cut to `NARROW`.
LARGE, NARROW = 1 << 20, 8
# What lets a forward pass do one thing for one input, and another for the next.
_SIZES = {"shape", "size", "numel", "nelement", "__len__", "stride", "unbind", "__iter__"}
_VALUES = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy", "equal", "allclose"}
_PARTS = {"__getitem__", "__setitem__", "narrow", "split", "chunk", "tensor_split"}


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


class _Glances(TorchFunctionMode):
    """Notes whether Python is told the sizes or the values of anything but the parameters."""

    def __init__(self) -> None:
        super().__init__()
        self.parameters: list[Tensor] = []
        self.at_sizes = self.at_values = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        self.at_values |= name in _VALUES
        if args and not any(args[0] is parameter for parameter in self.parameters):
            self.at_sizes |= name in _SIZES or (name in _PARTS and not _takes_all(args[1:2]))
        return func(*args, **(kwargs or {}))


def _takes_all(index: Any) -> bool:
    if isinstance(index, tuple):
        return bool(index) and all(map(_takes_all, index))
    return index is None or index is ... or (isinstance(index, slice) and index == slice(None))


def _state(layer: nn.Module) -> list[Any]:
    """What a forward pass that draws random numbers, or keeps notes, would change."""
    chance = pickle.dumps([torch.get_rng_state().numpy(), random.getstate(), np.random.get_state()])
    return [chance, *({name: id(value) for name, value in table.items()} for table in _tables(layer))]


class Bench:
    """The layer with random parameters of these shapes. A trial's three records differ much in size."""

    def __init__(self, layer: nn.Module, shapes: dict[str, tuple[int, ...]]) -> None:
        self.layer, self.generator = layer, torch.Generator().manual_seed(0)
        self.parameters = {name: self.random(*shape).requires_grad_() for name, shape in shapes.items()}
        self.impure, self.glances = False, _Glances()
        self.glances.parameters += self.parameters.values()

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu")

    def records(self, *shape: int, smallest: float = 1e-3) -> Tensor:
        """One is so small that an eps matters, and one so large that a clamp would."""
        sizes = torch.tensor([smallest, 1.0, 1e3], dtype=torch.float32, device="cpu")
        return (self.random(3, *shape) + 0.5) * sizes.view(3, *[1] * len(shape))

    def output(self, *inputs: Tensor) -> Tensor | None:
        """None if the layer cannot take these inputs, or is no function of them alone."""
        before, copies = _state(self.layer), [tensor.clone() for tensor in inputs]
        try:
            with self.glances:
                output = type(self.layer).forward(self.layer, *copies)
        except Exception as error:  # Whatever cannot take such an input is another kind of layer.
            raise_if_out_of_memory(error)
            return None
        self.impure |= _state(self.layer) != before
        return None if self.impure else output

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
        except Exception as error:  # The formula does not fit the layer's shapes, or its attributes.
            raise_if_out_of_memory(error)
            return False
        return all(error <= 1e-5 for error in errors)


@contextlib.contextmanager
def on_bench(layer: nn.Module, shapes: dict[str, tuple[int, ...]]) -> Iterator[Bench]:
    """The trials run on the CPU. Afterwards the layer and the random state are as they were."""
    with contextlib.ExitStack() as stack:
        for context in (
            torch_private.without_function_modes(),  # One may make random values constant.
            torch_private.without_dispatch_modes(),
            full_precision(torch.device("cpu")),
            torch.enable_grad(),
        ):
            stack.enter_context(context)
        stack.enter_context(torch.random.fork_rng([]))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for table in _tables(layer):
            stack.callback(_restore, table, dict(table))
        for name, tensor in (*layer.named_buffers(recurse=False), *vars(layer).items()):
            if isinstance(tensor, Tensor) and not tensor.is_meta:
                setattr(layer, name, tensor.detach().to("cpu", copy=True))
        bench = Bench(layer, shapes)
        stack.enter_context(torch_private.substituted((layer, *pair) for pair in bench.parameters.items()))
        yield bench


def _tables(layer: nn.Module) -> list[dict[Any, Any]]:
    """Each module's attributes, and the dicts among them, which hold its parameters, buffers and children."""
    tables = [vars(module) for module in layer.modules()]
    return tables + [value for table in tables for value in table.values() if type(value) is dict]


def _restore(attributes: dict[str, Any], earlier: dict[str, Any]) -> None:
    attributes.clear()
    attributes.update(earlier)


def shaped(ranks: Sequence[int], sizes: dict[int, int]) -> Callable[[Any, Sequence[Any]], bool]:
    """A rule's `accepts`, for one tensor with a confirmed number of dimensions, and these sizes in some."""
    return functools.partial(_is_shaped, frozenset(ranks), tuple(sizes.items()))


def _is_shaped(ranks: frozenset[int], sizes: Any, layer: Any, activations: Sequence[Any]) -> bool:
    first, *rest = activations or [None]
    alone = isinstance(first, Tensor) and first.ndim in ranks and all(other is None for other in rest)
    return alone and first is not None and all(first.shape[dim] == size for dim, size in sizes)

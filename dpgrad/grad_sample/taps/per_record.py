"""The last fallback: a module runs once per record, each time with its own view of the parameters.

It serves modules in which the records' rows cannot be followed, such as routed experts and packed
sequences. The module's `forward` is called as it is.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dpgrad import torch_private, trees
from dpgrad.generators import rewinder, undisturbed
from dpgrad.grad_sample.axes import CallAxes, Kind, call_site, name_of, packed_like
from dpgrad.grad_sample.call import Call
from dpgrad.grad_sample.plan import Slot
from dpgrad.grad_sample.taps.copies import RecordCopies, combined

_DRAWS = ("rand", "bernoulli", "multinomial", "normal_", "uniform_", "exponential_", "poisson", "gumbel")


def live_copies(call: Call, slots: list[Slot]) -> dict[int, Tensor]:
    """Each parameter's per-record copies, `[B, *shape]`."""
    copies: dict[int, Tensor] = {}
    for module, name, index in slots:
        current = torch_private.own_parameters(module)[name]
        if index not in copies:
            copies[index] = (
                current.copies if isinstance(current, RecordCopies) else call.copies(index, current)
            )
    return copies


def run(
    call: Call,
    module: nn.Module,
    slots: list[Slot],
    layout: CallAxes,
    forward: Callable[..., Any],
    arguments: Any,
) -> Any:
    leaves = trees.leaves(arguments)
    columns = [
        leaf.copies.unbind() if isinstance(leaf, RecordCopies) else layout.pieces(leaf, role, call.rows)
        for leaf, role in zip(leaves, layout.inputs, strict=True)
    ]
    views = {index: copies.unbind() for index, copies in live_copies(call, slots).items()}
    results, draws = [], _SharedDraws(call.plan.shared_draws, call.structure.topology.device)
    with without_cudnn(module):
        for record in range(call.rows):
            # A copy, because the module may change its input in place, which `unbind` forbids.
            own = (
                c[record].clone() if isinstance(r, int) else c[record]
                for c, r in zip(columns, layout.inputs, strict=True)
            )
            args, kwargs = trees.rebuilt(arguments, own)
            with (
                torch_private.substituted((m, name, views[index][record]) for m, name, index in slots),
                draws.of_next_record(),
            ):
                results.append(forward(*args, **kwargs))
    sources = frozenset(views).union(*(leaf.sources for leaf in leaves if isinstance(leaf, RecordCopies)))
    outputs: list[Any] = []
    for role, *parts in zip(layout.outputs, *map(trees.leaves, results), strict=True):
        if role is Kind.PACKED:
            model = leaves[layout.inputs.index(Kind.PACKED)]
            outputs.append(packed_like([part.data for part in parts], model))
        elif isinstance(parts[0], Tensor):
            outputs.append(combined(call, sources, layout, _stacked(parts), role))
        else:
            outputs.append(sum(parts) if role is Kind.COUNT else None if role is Kind.OPAQUE else parts[0])
    return trees.rebuilt(results[0], outputs)


def is_draw(name: str) -> bool:
    return name.startswith(_DRAWS) or name == "normal" or "dropout" in name


class _SharedDraws(TorchFunctionMode):
    """What the batch would draw once at these `sites`, as an order of columns, is the same for all."""

    def __init__(self, sites: set[Any], device: torch.device) -> None:
        super().__init__()
        self._sites, self._device = sites, device
        self._rewinds: dict[Any, Callable[[], None]] = {}  # By site, and by how often that has drawn.
        self._counts = Counter[Any]()

    def of_next_record(self) -> contextlib.AbstractContextManager[Any]:
        self._counts.clear()
        return self if self._sites else contextlib.nullcontext()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not is_draw(name_of(func)) or (site := call_site()) not in self._sites:
            return func(*args, **kwargs)
        self._counts[site] += 1
        key, generators = (site, self._counts[site]), list(filter(None, [kwargs.get("generator")]))
        if key not in self._rewinds:
            self._rewinds[key] = rewinder(self._device, generators)
            return func(*args, **kwargs)
        with undisturbed(self._device, generators):
            self._rewinds[key]()
            return func(*args, **kwargs)


def _stacked(parts: list[Tensor]) -> Tensor:
    """Shorter results are padded with zeros, as `pad_packed_sequence` pads them."""
    shape = [max(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]
    gaps = [
        [side for a, b in zip(shape[::-1], part.shape[::-1], strict=True) for side in (0, a - b)]
        for part in parts
    ]
    return torch.stack(
        [F.pad(part, gap) if any(gap) else part for part, gap in zip(parts, gaps, strict=True)]
    )


@contextlib.contextmanager
def without_cudnn(module: nn.Module) -> Iterator[None]:
    """cuDNN would move a recurrent layer's weights into a buffer of its own at every call.

    `cudnn.flags` would reset the user's other settings, and raises once `fp32_precision` was set.
    """
    cudnn: Any = torch.backends.cudnn
    recurrent = torch.cuda.is_available() and any(isinstance(m, nn.RNNBase) for m in module.modules())
    with contextlib.ExitStack() as stack:
        if recurrent and cudnn.enabled:
            stack.callback(setattr, cudnn, "enabled", True)
            cudnn.enabled = False
        yield

"""Tensor parallelism: each rank applies a layer's rule to its own part, and the norms are added up.

| Layer                  | Weight   | Input        | Backprop     |
|------------------------|----------|--------------|--------------|
| column-wise Linear     | Shard(0) | whole        | split by last|
| row-wise Linear        | Shard(1) | split by last| whole        |
| column-wise Embedding  | Shard(1) | whole        | split by last|
| row-wise Embedding     | Shard(0) | whole        | whole        |
| sequence-parallel norm | whole    | split by T   | split by T   |

In the last row a rank has only a summand of each record's gradient, and a norm needs the total.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from dpgrad.distributed.topology import Topology, on_card, part, size
from dpgrad.errors import PrivacyError
from dpgrad.forms import DenseForm, Form, RowsForm, measure, merge, tensors_of


class Summand(DenseForm):
    """This rank's share of per-record gradients, which the tensor-parallel group adds up."""

    def _like(self, values: Tensor) -> DenseForm:
        return Summand(values)


class Split(NamedTuple):
    """The dimensions along which a rank holds a part of a layer's input and backprop; None for all."""

    inputs: int | None
    backprops: int | None
    summand: bool = False


def split_of(label: str, layer: nn.Module, inputs: Any, output: Any) -> Split | None:
    """How the layer's call is divided between ranks, or None if it is not."""
    weight = getattr(layer, "weight", None)
    if not isinstance(weight, DTensor):
        return None
    dim = getattr(weight.placements[-1], "dim", None)
    if isinstance(inputs, DTensor) and isinstance(output, DTensor):
        along = getattr(inputs.placements[-1], "dim", None)
        if dim is not None and isinstance(layer, nn.Linear):
            return Split(None, -1) if dim == 0 else Split(-1, None)
        if dim is not None and isinstance(layer, nn.Embedding):
            return Split(None, None if dim == 0 else -1)
        if dim is None and along is None:
            return Split(None, None)
        if dim is None and along is not None and along < inputs.ndim - max(weight.ndim, 1):
            return Split(along, along, summand=True)
    raise PrivacyError(
        f"{label} is split by a kind of tensor parallelism that is not supported. Use ColwiseParallel or "
        "RowwiseParallel on Linear and Embedding layers, and SequenceParallel on norms."
    )


def localised(tensor: Tensor, dim: int | None) -> Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    placement = Replicate() if dim is None else Shard(dim % tensor.ndim)
    return tensor.redistribute(placements=[placement]).to_local()


def local_form(topology: Topology, index: int, form: Form, split: Split) -> Form:
    """A rule's form for localised tensors, as a form of this rank's part of the parameter."""
    if split.summand:
        return Summand(form.dense())
    if isinstance(form, RowsForm) and topology.places[index].tensor_dim == 0:
        rows = part(len(topology.parameters[index]), topology.tensor)
        ids, values = tensors_of(form)
        foreign = (ids < rows.start) | (ids >= rows.stop)
        ids = (ids - rows.start).masked_fill(foreign, 0)
        return RowsForm(ids, values.masked_fill(foreign[..., None], 0), len(rows))
    return form


def complete(
    topology: Topology, indices: list[int], measures_2LB: Tensor, held: dict[int, list[Form]]
) -> Tensor:
    """Whole parameters' measures from each rank's own, in one all-reduce that also totals the summands.

    A parameter of which every rank holds all counts once. `held` is updated in place.
    """
    ranks = size(topology.tensor)
    if ranks == 1:
        return measures_2LB
    for row, index in enumerate(indices):
        if topology.places[index].tensor_dim is None:
            measures_2LB[:, row] /= ranks
    summands = [(i, form) for i in indices for form in held.get(i, ()) if isinstance(form, Summand)]
    parts = [measures_2LB, *(form.dense() for _, form in summands)]
    flat = torch.cat([tensor.flatten() for tensor in parts])
    dist.all_reduce(flat, group=topology.tensor)
    pieces = flat.split([tensor.numel() for tensor in parts])
    measures_2LB, *totals = (piece.view_as(tensor) for piece, tensor in zip(pieces, parts, strict=True))
    for (index, summand), total in zip(summands, totals, strict=True):
        held[index] = [DenseForm(total) if form is summand else form for form in held[index]]
    for index in dict.fromkeys(index for index, _ in summands):
        held[index] = merge(held[index])
        squares_B, magnitudes_B = measure(held[index])
        measures_2LB[:, indices.index(index)] = torch.stack([squares_B, magnitudes_B.square()])
    return measures_2LB


def await_embeddings(model: nn.Module) -> list[Any]:
    """Hooks that finish each split Embedding's all-reduce before its result goes on.

    A compiled block that is given the pending result sends no gradient back to it (torch 2.13).
    """
    split = (m for m in model.modules() if isinstance(m, nn.Embedding) and isinstance(m.weight, DTensor))
    return [module.register_forward_hook(_awaited) for module in split]


def _awaited(module: nn.Module, args: Any, output: Tensor) -> Tensor:
    return output.clone() if type(output).__name__ == "AsyncCollectiveTensor" else output


def refuse_diverging_copies(topology: Topology, held: dict[int, list[Form]]) -> None:
    """A plain parameter that works on split activations would get another gradient on each rank."""
    if size(topology.tensor) == 1:
        return
    own = {
        index: float(measure(merge(forms))[0].nansum())
        for index, forms in held.items()
        if topology.places[index].tensor_dim is None and not any(isinstance(f, Summand) for f in forms)
    }
    everyone: list[Any] = [None] * size(topology.tensor)
    with on_card(topology.device):
        dist.all_gather_object(everyone, own, group=topology.tensor)
    for index in own:
        values = [found.get(index, 0.0) for found in everyone]
        if max(values) - min(values) > 1e-3 * max(values):
            raise PrivacyError(
                f"`{topology.names[index]}` gets a different gradient on each tensor-parallel rank, because "
                "it works on split activations. Apply SequenceParallel to its layer (with the split "
                "dimension as `sequence_dim`), or freeze it."
            )

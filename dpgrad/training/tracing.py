"""Gives the tensors of a collated batch their traces."""

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from dpgrad import flow
from dpgrad.flow import owners as own
from dpgrad.flow import places
from dpgrad.flow.places import Place
from dpgrad.flow.trace import Cause, Past, set_note
from dpgrad.training.collation import Collated
from dpgrad.training.placing import leaves_of


def trace(collated: Collated, scope: flow.Scope) -> None:
    """Whatever else it holds of the records, such as text, has left torch from the start."""
    layout, python = collated.layout, collated.layout and collated.layout.python
    for path, leaf in leaves_of(collated.batch):
        tensor = leaf.data if isinstance(leaf, PackedSequence) else leaf
        if not isinstance(tensor, Tensor):
            python = python or (None if layout else path[:-1] or (0,))
        elif layout is None:
            _set(tensor, flow.Trace(scope, own.along(range(scope.rows), tensor.shape, 0)))
        elif (codes := layout.owners.get(path)) is not None:
            fault = layout.faults.get(path, "collate_fn")
            cause = Cause(Place(fault, "", 0), kind="collate") if codes.min(initial=0) < own.NOBODY else None
            _set(
                tensor,
                flow.Trace(scope, codes, cause=cause, ragged=path in layout.ragged),
                path in layout.listed,
            )
    now = places.offsets(places.users_frame()) if python or (layout and layout.longest) else {}
    if layout and layout.longest:
        scope.longest = layout.longest
        scope.leave(Place("the sizes of the tensors that collate_fn lists", "", 0), now)
    if python:
        scope.leave(
            Place(f"collate_fn's entry `{'.'.join(map(str, python))}`, which is no tensor", "", 0), now
        )
        scope.own_values += layout.own_values if layout else []


def _set(tensor: Tensor, found: flow.Trace, listed: bool = False) -> None:
    found.past = Past.RECORDS | (Past.LISTED if listed else Past.NOTHING)
    flow.set_trace(tensor, found)
    set_note(tensor, None)

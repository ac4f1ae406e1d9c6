"""Clipping of the noised gradient, wherever its parts lie."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from dpgrad.errors import require_number


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float | str = 2.0
) -> Tensor:
    """Scale sharded, replicated and plain gradients together, so that their joint norm is bounded.

    Call it from `optimizer.attach_step_hook`, after the noise, where it costs no privacy. Before that point
    there is no gradient to clip.

    Args:
        parameters: Those whose `.grad` is scaled.
        max_norm: The bound.
        norm_type: The norm's order: any p above 0, or `inf`.

    Returns:
        The norm before scaling, the same on every rank.
    """
    order = float(norm_type)
    if not order > 0:
        raise ValueError(f"norm_type must be above 0, or inf, but is {norm_type!r}.")
    if max_norm != torch.inf:
        require_number("max_norm", max_norm, zero=True)
    members = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    # torch's own function takes one layout at a time.
    layouts: dict[Any, list[Tensor]] = {}
    for grad in (parameter.grad for parameter in members if parameter.grad is not None):
        split = isinstance(grad, DTensor) and tuple(place.is_replicate() for place in grad.placements)
        layouts.setdefault((getattr(grad, "device_mesh", None), split), []).append(grad)
    if not layouts:
        return torch.zeros((), device=members[0].device if members else None)
    norms = [_norm(grads, order) for grads in layouts.values()]
    total = torch.nn.utils.get_total_norm(norms, order)
    factor = (max_norm / (total + 1e-6)).clamp(max=1)
    for grads in layouts.values():
        for grad in grads:
            (grad.to_local() if isinstance(grad, DTensor) else grad).mul_(factor.to(grad.device))
    return total


def _norm(grads: list[Tensor], order: float) -> Tensor:
    first = grads[0]
    if not isinstance(first, DTensor):
        return torch.nn.utils.get_total_norm(grads, order)
    shards = [shard for grad in grads if (shard := grad.to_local()).numel()]  # type: ignore[attr-defined]
    norm = torch.nn.utils.get_total_norm(shards or [first.to_local().new_zeros(1)], order)
    for dim, placement in enumerate(first.placements):
        if not placement.is_replicate():
            parts = [torch.empty_like(norm[None]) for _ in range(first.device_mesh.size(dim))]
            torch.distributed.all_gather(parts, norm[None], group=first.device_mesh.get_group(dim))
            norm = torch.linalg.vector_norm(torch.cat(parts), order)
    return norm

"""Ending a rank without a crash.

gloo's threads outlive `destroy_process_group()` once a mesh refers to the group. A thread that is the last to
let go of a collective frees its tensors, for which it needs the interpreter. If that has begun to shut down,
the process aborts. A barrier owns the collectives that the threads still held when it began, so keeping the
barrier leaves them nothing to free.
"""

from typing import Any

import torch.distributed as dist

from dpgrad import torch_private

_kept: list[Any] = []  # Global, so that it lasts until the process ends.


def leave_job() -> None:
    """Wait for all ranks, and destroy the process groups."""
    if "gloo" in dist.get_backend_config():
        _kept.append(torch_private.gloo_barrier(dist.group.WORLD))
        _kept[-1].wait()
    else:
        dist.barrier()
    dist.destroy_process_group()

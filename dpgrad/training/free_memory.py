"""How many more bytes this process can take on a device."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For each version of Linux's control groups: the files of the limit and the use, and the name of the cache.
_LIMITS = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def free_bytes(device: torch.device, ranks: int) -> int:
    """A GPU is taken to be this rank's own, and the host to be shared by all `ranks`."""
    if device.type != "cuda":
        on_host = min(psutil.virtual_memory().available, *_left_in_groups(), _left_of_addresses()) // ranks
        return on_host if device.type in ("cpu", "mps") else 0
    unreserved, total = torch.cuda.mem_get_info(device)
    permitted = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(unreserved + torch.cuda.memory_reserved(device), permitted) - torch.cuda.memory_allocated(
        device
    )


def _left_in_groups() -> Iterator[int]:
    """A container or a cluster's job is killed at its own limit, however much the machine has."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controller, own = line.split(":", 2)
        if controller not in _LIMITS:
            continue
        limit, used, cache = _LIMITS[controller]
        for group in (path := Path(own.lstrip("/")), *path.parents):
            folder = _GROUPS / controller / group
            with contextlib.suppress(OSError, ValueError):  # It is hidden from us, or has no limit.
                counts = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                left = int((folder / limit).read_text()) - int((folder / used).read_text())
                yield left + int(counts.get(cache, 0))


def _left_of_addresses() -> int:
    """Under `ulimit -v`."""
    process = psutil.Process()
    limit = process.rlimit(psutil.RLIMIT_AS)[0] if psutil.LINUX else -1
    return (limit if limit >= 0 else 1 << 62) - process.memory_info().vms

"""Measures one workload, in a process of its own, and writes the result as JSON."""

import gc
import json
import os
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from benchmarks.first_step import runs_checks
from benchmarks.flops import Flops
from benchmarks.step.contenders import OURS, PEERS, stepper
from benchmarks.step.workloads import WORKLOADS, Workload
from dpgrad.distributed.leaving import leave_job


def seconds(
    workload: Workload, contenders: list[str], device: torch.device, rounds: int, peer_rounds: int
) -> Any:
    """The contenders take turns, so that a slow spell of the machine hits them alike."""
    steps: dict[str, Callable[[], None]] = {}
    results: dict[str, Any] = {}
    for name in contenders:
        try:
            step = stepper(name, workload, device)
            step()
            steps[name], results[name] = step, []
        except Exception as error:
            if name not in PEERS:
                raise
            results[name] = f"{type(error).__name__}: {str(error).splitlines()[0][:160]}"
    taken = dict.fromkeys(steps, 1)
    for turn in range(rounds):
        for name in list(steps)[:: -1 if turn % 2 else 1]:
            if name in PEERS and turn >= peer_rounds:
                continue
            while name.startswith(OURS) and runs_checks(taken[name], 1):
                steps[name]()
                taken[name] += 1
            taken[name] += 1
            gc.collect()
            if dist.is_initialized():
                dist.barrier()
            start = time.perf_counter()
            steps[name]()
            results[name].append(time.perf_counter() - start)
    return results


def footprint(workload: Workload, contender: str, device: torch.device) -> dict[str, int]:
    """Peak bytes from building the model to the end of its third step, and that step's FLOPs."""
    import peft  # noqa: F401  # Imports are no part of a step's memory.
    import transformers.modeling_utils  # noqa: F401

    before = _resident("VmRSS")
    step = stepper(contender, workload, device)
    step()
    step()  # It repeats the checks.
    with Flops() as counter:
        step()
    peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else _resident("VmHWM") - before
    return {"bytes": peak, "flops": counter.flops}


def _resident(field: str) -> int:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


def main(request: dict[str, Any], path: Path) -> None:
    workload, rank = WORKLOADS[request["workload"]], int(os.environ["RANK"])
    device = torch.device("cuda", rank) if request["device"] == "cuda" else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    else:  # A contender that needs more memory than there is gets an error, and the others go on.
        resource.setrlimit(
            resource.RLIMIT_DATA, (psutil.virtual_memory().total * 9 // 10 // workload.ranks,) * 2
        )
    if workload.ranks > 1:
        torch.set_num_threads(max(torch.get_num_threads() // workload.ranks, 1))
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(
            backend, path.with_name("ranks").as_uri(), rank=rank, world_size=workload.ranks
        )
    if "rounds" in request:
        result = seconds(workload, request["contenders"], device, *request["rounds"])
    else:
        result = footprint(workload, request["contender"], device)
    if rank == 0:
        path.write_text(json.dumps(result))
    if dist.is_initialized():
        leave_job()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), Path(sys.argv[2]))

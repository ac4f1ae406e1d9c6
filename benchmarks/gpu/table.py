"""A step of one microbatch in a plain loop, with kernels and without."""

import torch

from benchmarks.gpu.timing import Note, contenders, in_turns, note_time, without_kernels
from benchmarks.gpu.workloads import ONE_MICROBATCH
from dpgrad import kernels


def run(device: torch.device, note: Note) -> None:
    # Two have both shapes and both precisions.
    for workload in ONE_MICROBATCH if device.type == "cuda" else ONE_MICROBATCH[::3]:
        with contenders(workload, device) as (plain, private):
            note_time(plain, private, 7, 5, note)
            with without_kernels(device):
                private.step()
                note(f"{workload.title}: time on the torch path", in_turns(plain, private, 3, 1))
    note("paths in use", dict(kernels.paths(device)))

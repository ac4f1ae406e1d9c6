"""A step of several microbatches through `updates`, on several kinds of model."""

import torch

from benchmarks.gpu.timing import Note, contenders, note_time
from benchmarks.gpu.workloads import BY_UPDATES


def run(device: torch.device, note: Note) -> None:
    for workload in BY_UPDATES:
        with contenders(workload, device) as (plain, private):
            note_time(plain, private, 5, 1, note)

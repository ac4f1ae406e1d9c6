"""Where a private step's time on the card goes."""

import torch

from benchmarks.gpu.timing import Note, contenders, note_profile
from benchmarks.gpu.workloads import BY_UPDATES, ONE_MICROBATCH


def run(device: torch.device, note: Note) -> None:
    for workload in [*ONE_MICROBATCH, *BY_UPDATES] if device.type == "cuda" else ONE_MICROBATCH[:1]:
        with contenders(workload, device) as (plain, private):
            note_profile(plain, private, note)

"""The learning rate. It follows from the number of updates alone, so a resumed run needs no state for it."""

import argparse
import math
from collections.abc import Callable

DECAYS: dict[str, Callable[[float], float]] = {
    "none": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


def learning_rate(options: argparse.Namespace, highest: float, done: int, steps: int) -> float:
    """For the update after `done` of `steps`. It is never 0, since every update costs privacy."""
    warmup = options.warmup_steps
    if done < warmup:
        return float(highest * (done + 1) / warmup)
    return float(highest * DECAYS[options.lr_decay]((done - warmup) / (steps - warmup)))

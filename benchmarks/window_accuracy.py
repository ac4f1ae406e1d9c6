"""Softmax regression on Fashion-MNIST with a noise window and with independent noise, at equal compute."""

import argparse
import dataclasses
import statistics
from pathlib import Path

from benchmarks.banded_accuracy import SEEDS, fit, search, softmax_regression
from benchmarks.fashion_mnist import accuracy

# Epsilon, epochs and batch size.
RUNS = [(8, 1, 60), (8, 1, 240), (8, 1, 2000), (1, 1, 60), (1, 16, 2000)]
NOISES = {"independent": {}, "window of 4": {"noise_window": 4}}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.window_accuracy", description=__doc__)
    parser.add_argument("data", type=Path, help="Fashion-MNIST's folder")
    try:
        task = softmax_regression(parser.parse_args().data)
    except OSError as error:
        parser.error(f"Cannot read the data: {error}")
    for epsilon, epochs, size in RUNS:
        steps = epochs * len(task.train) // size
        task = dataclasses.replace(
            task, epsilon=epsilon, steps_by_batch_size={size: steps}, schedules=("decaying",), first_rate=4.0
        )
        for name, noise in NOISES.items():
            settings = search(task, noise)
            scores = [accuracy(fit(task, noise, *settings, seed)[0], task.test) for seed in SEEDS]
            run = f"epsilon {epsilon}, {steps} steps of {size}, {name}, lr {settings[2]:g}"
            print(
                f"{run}: {statistics.mean(scores):.2%} ({min(scores):.2%} to {max(scores):.2%})", flush=True
            )


if __name__ == "__main__":
    main()

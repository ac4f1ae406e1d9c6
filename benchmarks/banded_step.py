"""What 8 bands add to the 3-layer Llama's step at 16x128, as a ratio to the non-private step."""

import argparse
import statistics
import time

import torch

from benchmarks.step.contenders import BANDED, OURS, PLAIN, stepper
from benchmarks.step.workloads import WORKLOADS

WARM_UP = 9  # Until every buffer is in use, and the checks of steps 1, 2, 4 and 8 are over.


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.banded_step", description=__doc__)
    parser.add_argument("--rounds", type=int, default=33)
    rounds = parser.parse_args().rounds
    workload = WORKLOADS["llama-16x128"]
    steps = {name: stepper(name, workload, torch.device("cpu")) for name in (PLAIN, OURS, BANDED)}
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for turn in range(WARM_UP + rounds):
        for name in [*steps, *steps][turn % 3 : turn % 3 + 3]:
            start = time.perf_counter()
            steps[name]()
            seconds[name].append(time.perf_counter() - start)
    plain, ours, banded = (times[WARM_UP:] for times in seconds.values())
    print(f"{PLAIN}: {statistics.median(plain):.3f} s")
    for name, times in ((OURS, ours), (BANDED, banded)):
        print(f"{name}: {statistics.median(t / p for t, p in zip(times, plain, strict=True)):.3f}")
    added = [(b - o) / p for p, o, b in zip(plain, ours, banded, strict=True)]
    low, median, high = statistics.quantiles(added, n=4)
    print(f"added: {median:.3f}, with quartiles {low:.3f} and {high:.3f}")


if __name__ == "__main__":
    main()

"""Times the search for a noise multiplier against dp-accounting and Opacus, in one run.

python -m benchmarks.calibration
"""

import argparse
import platform
import statistics
import sys
import time
import warnings
from collections.abc import Callable

import dp_accounting
from opacus.accountants.utils import get_noise_multiplier as opacus_noise_multiplier

import dpgrad
from dpgrad.accounting import rdp

EPSILON, DELTA, RATE, STEPS = 3.0, 1e-5, 256 / 60000, 14063
SETTING = {"target_epsilon": EPSILON, "target_delta": DELTA, "sample_rate": RATE, "steps": STEPS}
LEAST_SPEEDUP = 10


def event(sigma: float) -> dp_accounting.DpEvent:
    step = dp_accounting.PoissonSampledDpEvent(RATE, dp_accounting.GaussianDpEvent(sigma))
    return dp_accounting.SelfComposedDpEvent(step, STEPS)


def ours() -> float:
    rdp._log_moments.cache_clear()  # A repeat must not profit from the one before it.
    rdp._binomial_terms.cache_clear()
    return dpgrad.get_noise_multiplier(**SETTING)


def google() -> float:
    return dp_accounting.calibrate_dp_mechanism(dp_accounting.pld.PLDAccountant, event, EPSILON, DELTA)


def opacus() -> float:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Its search starts at noise for which its Rényi orders are too few.
        return opacus_noise_multiplier(**SETTING, accountant="prv")


CONTENDERS: dict[str, Callable[[], float]] = {
    "dpgrad": ours,
    "dp-accounting (PLD)": google,
    "Opacus (PRV)": opacus,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=3, help="the median is shown (default: 3)")
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, for a busy machine")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be 1 or more")
    clock = time.process_time if options.cpu_time else time.perf_counter
    sigmas, times = {}, {name: [] for name in CONTENDERS}
    for _ in range(options.repeats):
        for name, calibrate in CONTENDERS.items():
            start = clock()
            sigmas[name] = calibrate()
            times[name].append(clock() - start)
    seconds = {name: statistics.median(values) for name, values in times.items()}
    print(f"Epsilon {EPSILON:g}, delta {DELTA:g}, rate {RATE:.6f}, {STEPS} steps, on {platform.machine()}.\n")
    print("| Library | Seconds | Times dpgrad's | Noise multiplier | Its epsilon, by dp-accounting |")
    print("|---|---|---|---|---|")
    for name, sigma in sigmas.items():
        epsilon = dp_accounting.pld.PLDAccountant().compose(event(sigma)).get_epsilon(DELTA)
        ratio = seconds[name] / seconds["dpgrad"]
        print(f"| {name} | {seconds[name]:.3f} | {ratio:.1f} | {sigma:.5f} | {epsilon:.4f} |")
    if seconds["dp-accounting (PLD)"] < LEAST_SPEEDUP * seconds["dpgrad"]:
        print(f"dpgrad is less than {LEAST_SPEEDUP} times as fast as dp-accounting.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())

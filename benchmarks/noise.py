"""Times the noise for 20 million parameters on the CPU, by default and with secure_mode."""

import statistics
import timeit

import torch

from dpgrad.mechanism.noise import add_noise
from dpgrad.mechanism.randomness import Randomness, new_secret

if __name__ == "__main__":
    values = torch.zeros(20_000_000)
    for secure in (False, True):
        randomness = Randomness(*new_secret(), secure=secure)
        times = timeit.repeat(lambda r=randomness: add_noise([("", values)], 1.0, r), number=1, repeat=5)
        print(f"secure_mode={secure}: {statistics.median(times) / len(values) * 1e9:.1f} ns per parameter")
